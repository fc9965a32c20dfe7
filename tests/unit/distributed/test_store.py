"""Communication through the rendezvous store. Threads act as the ranks, and the store is a real one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist

from torchtitan.data.tokens import digests
from torchtitan.data.tokens.corpus import TokenShard
from torchtitan.data.tokens.formats import read_token_file
from torchtitan.errors import JobError, UserError
from torchtitan.utils.store import JobStore, MissingRanksError, once, sharing_through


def on_ranks(work, count=4):
    with sharing_through(JobStore(dist.HashStore(), 0, count), 60), ThreadPoolExecutor(count) as ranks:
        return [ranks.submit(work, rank) for rank in range(count)]


def test_all_gather_returns_every_ranks_value_also_in_a_store_kept_from_a_restart():
    store = dist.HashStore()

    def gather_twice(rank):
        job_store = JobStore(store, rank, 4)
        return job_store.all_gather(rank, 60), job_store.all_gather(-rank, 60)

    assert [rank.result() for rank in on_ranks(gather_twice)] == [([0, 1, 2, 3], [0, -1, -2, -3])] * 4
    assert JobStore(store, 2, 4).all_gather("restarted", 60)[2] == "restarted"


def test_all_gather_names_the_ranks_that_did_not_take_part():
    with pytest.raises(MissingRanksError) as caught:
        JobStore(dist.HashStore(), 1, 3).all_gather("value", 0)
    assert caught.value.ranks == [0, 2]


@pytest.mark.parametrize(("error", "others"), [(UserError("gone"), "^gone"), (KeyError("bug"), "Another rank failed")])
def test_all_ranks_get_the_error_of_the_one_that_worked(error, others):
    tries = []

    def fail():
        tries.append(1)
        raise error

    errors = [rank.exception() for rank in on_ranks(lambda rank: once("name", fail))]
    assert len(tries) == 1 and errors.count(error) == 1
    for other in set(errors) - {error}:
        with pytest.raises(JobError, match=others):
            raise other


def test_waiting_for_a_result_times_out():
    with sharing_through(JobStore(dist.HashStore(), 0, 1), 0), pytest.raises(JobError, match="file_timeout_seconds"):
        once("name", lambda: once("name", int))


def test_a_result_may_be_larger_than_a_value_of_the_store(tmp_path):
    content = bytes(range(256)) * 40_000
    with sharing_through(JobStore(dist.FileStore(str(tmp_path / "store"), 1), 0, 1), 60):
        assert once("name", lambda: content) == once("name", bytes) == content


def test_ranks_without_a_common_cache_hash_each_token_file_once(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.npy" for number in range(7)]
    for number, path in enumerate(paths):
        np.save(path, np.arange(number, 50, dtype=np.uint16))
    expected = [read_token_file(path).content_digest(50) for path in paths]
    content_digest = TokenShard.content_digest
    hashed = []
    all_at_work = threading.Barrier(4)

    def counted(file, vocab_size):
        hashed.append(file.path)
        if file.path in paths[::2]:
            all_at_work.wait(60)
        return content_digest(file, vocab_size)

    def digests_on(rank):
        files = [read_token_file(path) for path in paths]
        digests.add_digests(files, 50, tmp_path / f"cache-{rank}", {})
        return [file.digest for file in files]

    monkeypatch.setattr(TokenShard, "content_digest", counted)
    monkeypatch.setattr(digests, "_MAX_BATCHES", 4)
    assert [rank.result() for rank in on_ranks(digests_on)] == [expected] * 4
    assert sorted(hashed) == paths
