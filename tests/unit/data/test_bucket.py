"""Token files in a bucket give what their local copy gives, in few requests, or end the run with the cause."""

import glob
import math
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import producer_folders as producers
from tests.support import token_files as write
from tests.support.loaders import make_loaders, saved_state, take
from tests.unit.data.test_token_formats import BOS, DOCUMENTS, EOS, FORMATS, batches, data_of, opened
from torchtitan.checkpoint.storage import open_storage
from torchtitan.config.manager import load_config
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.batches import ValidationBatches, Workers
from torchtitan.data.files.bucket import BucketPath
from torchtitan.data.files.discovery import find_files
from torchtitan.data.read_ahead import BATCHES_AHEAD
from torchtitan.data.tokens import corpus as corpus_module
from torchtitan.data.tokens import formats
from torchtitan.data.tokens.digests import add_digests
from torchtitan.errors import JobError, UserError
from torchtitan.utils.remote import Url, set_timeout

FOLDER = Path("data")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir()


def upload(bucket):
    for path in FOLDER.rglob("*"):
        if path.is_file():
            (bucket / path).write_bytes(path.read_bytes())


def as_url(path):
    """Through fsspec's driver for local files, which is many times quicker than an S3 server."""
    return f"file://{Path.cwd()}/{path}"


def reads(proxy):
    return [request for request in proxy.requests if request.range]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("storage", ["file", pytest.param("s3", marks=pytest.mark.full)])
def test_every_format_gives_the_batches_and_the_digest_of_its_local_copy(name, storage, request):
    writer, token_dtype = FORMATS[name]
    path = writer(FOLDER / name, DOCUMENTS)
    url = as_url(path)
    if storage == "s3":
        upload(bucket := request.getfixturevalue("bucket"))
        url = bucket / path
    assert batches(url, token_dtype, True) == batches(path, token_dtype, True)
    assert opened(url, token_dtype).digest == opened(path, token_dtype).digest


@pytest.mark.parametrize("producer", producers.ALL)
@pytest.mark.parametrize("storage", ["file", pytest.param("s3", marks=pytest.mark.full)])
def test_a_producers_folder_is_recognized_as_it_is_locally(producer, storage, request):
    def outcome(location, section):
        try:
            found = find_files(location, section, sets_token_dtype="token_dtype" in keys)
            return found.describe(), found.warning()
        except UserError as error:
            return str(error)

    keys, root = producer(FOLDER), as_url("")
    if storage == "s3":
        upload(bucket := request.getfixturevalue("bucket"))
        root = f"{bucket}/"
    for path, section in (("data", "training"), ("data", "validation"), ("dat?", "training")):
        assert repr(outcome(root + path, section)).replace(root, "") == repr(outcome(path, section))


def test_checkpoints_under_the_dataset_path_are_not_data():
    write.megatron(FOLDER / "a.bin", DOCUMENTS)
    storage = open_storage(Url(as_url("data/run")))
    with storage.lease(60):
        (storage.new_attempt(1) / "metrics.jsonl").write_bytes(b'{"step": 1}')
    assert [file.name for file in find_files(as_url("data"), "training").taken] == ["a.bin"]


@given(st.lists(st.sampled_from(["*", "**", "a", "b", "?", "[!a]", "*.bin", ".*", "c.bin"]), min_size=1, max_size=3))
def test_a_glob_matches_what_it_matches_locally(parts):
    for name in ("a/a/c.bin", "a/b", "a/.d/c.bin", "b/c.bin", "c.bin", ".e.bin"):
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).touch()
    pattern = "/".join(["data", *parts])
    matches = BucketPath.at(Url(as_url(pattern))).expand()
    expected = [Path(path) for path in glob.glob(pattern, recursive=True) if Path(path).exists()]  # noqa: PTH207
    assert set(map(str, matches)) == set(map(as_url, expected))


def test_a_mix_resumes_between_a_bucket_and_a_local_copy_with_any_workers(bucket):
    def sources(root):
        paths = [f"{root}data/a", f"{root}data/*.npy"]
        return data_of({"sources": [{"dataset_path": path} for path in paths]}, {"held_out_share": 0.2}).sources

    write.megatron(FOLDER / "a.bin", DOCUMENTS)
    write.numpy(FOLDER / "b.npy", DOCUMENTS[:3]), write.numpy(FOLDER / "c.npy", DOCUMENTS[3:])
    upload(bucket)
    shape = {"weights": (2, 1), "seq_len": 7, "batch": 4}
    local = make_loaders(sources(""), **shape)
    remote = make_loaders(pickle.loads(pickle.dumps(sources(f"{bucket}/"))), ranks=2, **shape)
    assert take(remote, 2).inputs.equal(take(local, 2).inputs)
    moved = make_loaders(sources(""), state=saved_state(remote), **shape)
    forked = make_loaders(remote[0].sources, workers=2, state=saved_state(local), **shape)
    expected = take(local, 3).inputs
    assert take(moved, 3).inputs.equal(expected) and take(forked, 3).inputs.equal(expected)
    forked[0].close()


def test_training_and_validation_read_ahead_and_read_nothing_twice(bucket, proxy):
    def wait_for_reads(count):
        deadline = time.monotonic() + 30
        while len(reads(proxy)) < count and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len({request.range for request in reads(proxy)}) == len(reads(proxy)) == count
        proxy.requests.clear()

    write.numpy(FOLDER / "a.npy", [list(range(200))])
    upload(bucket)
    keys = {"dataset_path": f"{bucket}/data"}
    data = data_of(keys, keys | {"enable": True})
    proxy.requests.clear()
    loaders = make_loaders(data.sources, seq_len=7, batch=2)
    take(loaders, 3)
    wait_for_reads(2 * (3 + BATCHES_AHEAD))
    assert loaders[0].state.consumed_samples == 6

    validation = iter(Workers(ValidationBatches(data.validation, 7, 2, 12, 0, 1, None), DataLoaderConfig(), None))
    assert next(validation).inputs.flatten().tolist() == list(range(14))
    wait_for_reads(2 * (1 + BATCHES_AHEAD))
    assert [batch.inputs[0, 0] for batch in validation] == [14, 28, 42, 56, 70]
    wait_for_reads(2)


def test_validation_files_and_held_out_tokens_stay_out_of_training(logged):
    for name, documents in (("a", DOCUMENTS), ("b", DOCUMENTS[:3])):
        write.numpy(FOLDER / f"{name}.npy", documents)
    data = data_of({"dataset_path": as_url("data")}, {"dataset_path": as_url("data/b.npy")})
    assert len(data.sources[0].corpus) == 96 and "Left out of training" in logged()
    data = data_of({"dataset_path": as_url("data/a.npy")}, {"enable": True, "held_out_share": 0.25})
    assert (len(data.sources[0].corpus), len(data.validation[0])) == (72, 24)


def test_the_files_are_opened_concurrently_with_one_listing(bucket, proxy, monkeypatch):
    read_range, at_once, most = BucketPath.read_range, [], []

    def counted(path, start, stop):
        at_once.append(path)
        most.append(len(at_once))
        try:
            return read_range(path, start, stop)
        finally:
            at_once.remove(path)

    for number in range(8):
        (bucket / f"data/{number}/a.bin").write_bytes(write.llm_c("a.bin", DOCUMENTS).read_bytes())
    monkeypatch.setattr(BucketPath, "read_range", counted)
    proxy.requests.clear()
    proxy.latency = 0.1
    assert len(opened(bucket / "data")) == 8 * 96
    assert len(reads(proxy)) == 2 * 8 == len(proxy.requests) - 1  # a header and the tokens of each
    assert max(most[:8]) > 1 and max(most[8:]) > 1


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([1, 4, 64]))
def test_an_index_is_searched_correctly_however_its_documents_are_spread(seed, block_size):
    generator = np.random.default_rng(seed)
    ends = np.cumsum(generator.pareto(0.7, 3000).astype("<i8"))
    ends.tofile("a.index")
    index = formats.DatatroveIndex(Path("a.index"), "|u1", ends.nbytes, num_tokens=int(ends[-1]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_LOCAL_BLOCK_ENTRIES", block_size)
        for start in np.maximum(1, generator.choice(ends, 20) + generator.integers(-60, 5, 20)).tolist():
            expected = np.isin(np.arange(start, start + 50), ends)
            assert index.document_start_mask(start, np.zeros(50)).tolist() == expected.tolist()


def test_finding_the_documents_of_a_sequence_takes_few_requests(bucket, proxy):
    ends = np.cumsum(np.random.default_rng(0).lognormal(6, 1, 200_000).astype("<i8"))
    (bucket / "a.index").write_bytes(ends.tobytes())
    path = BucketPath.at(bucket / "a.index")
    index = formats.DatatroveIndex(path, "|u1", ends.nbytes, num_tokens=int(ends[-1]))
    for start in ends[::20_001].tolist():
        assert index.document_start_mask(start, np.zeros(2048))[0]
    assert len(reads(proxy)) <= 2 * 10


def test_a_replaced_deleted_or_unreachable_object_ends_the_run(bucket, proxy):
    def next_batch():
        return make_loaders(sources, seq_len=7, batch=1)[0].next_batch()

    path = write.numpy(FOLDER / "a.npy", DOCUMENTS)
    upload(bucket)
    sources = data_of({"dataset_path": f"{bucket}/data"}).sources
    upload(bucket)  # the same bytes again
    proxy.inject("truncate", "GET", times=2)
    expected = make_loaders(data_of({"dataset_path": "data"}).sources, seq_len=7, batch=1)[0].next_batch()
    assert next_batch().inputs.equal(expected.inputs)

    write.numpy(path, DOCUMENTS[::-1])
    upload(bucket)
    with pytest.raises(UserError, match=f"{bucket}/data/a.npy changed while the run was reading it"):
        next_batch()
    (bucket / path).unlink()
    with pytest.raises(UserError, match=f"Cannot read {bucket}/data/a.npy"):
        next_batch()
    set_timeout(0.5)
    proxy.inject("stall", times=math.inf)
    with pytest.raises(JobError, match=rf"Cannot read {bucket}/data/a.npy.*comm\.storage_timeout_seconds"):
        next_batch()


def test_a_large_object_that_was_replaced_between_jobs_is_hashed_again_or_reported(bucket, monkeypatch, logged):
    def digest(tokens):
        (bucket / "a.npy").write_bytes(write.numpy("a.npy", [tokens]).read_bytes())
        file = formats.read_token_file(BucketPath.at(bucket / "a.npy"))
        add_digests([file], 258, Path("cache"), saved)
        return file.digest

    monkeypatch.setattr(corpus_module, "_MAX_FULLY_HASHED_TOKENS", 8)
    monkeypatch.setattr(corpus_module, "_SAMPLE_TOKENS", 1)
    monkeypatch.setattr(corpus_module, "_NUM_SAMPLES", 2)
    saved = {}
    assert digest([BOS] * 10) != digest([EOS] * 10) and "warning" not in logged()
    assert digest([EOS] * 10) == digest([EOS] * 9 + [0]) and "a.npy was uploaded again" in logged()


def test_what_cannot_be_read_from_a_bucket_is_refused_with_the_cause(bucket, proxy):
    (bucket / "text/a.jsonl").write_bytes(b'{"text": "a"}')
    (bucket / "packed/a.npy.gz").write_bytes(b"a")
    (bucket / "cut/a.npy").write_bytes(write.numpy("a.npy", DOCUMENTS).read_bytes()[:-2])
    (bucket / "secret/a.npy").write_bytes(b"a")
    proxy.inject("denied", "GET", "secret/a.npy", times=math.inf)
    for location, cause in {
        bucket / "text": "only token files are read from a bucket.*hf:json",
        bucket / "packed": "is compressed",
        bucket / "cut": "Copy or generate it again",
        bucket / "nothing/*.bin": "does not exist, and matches no file",
        bucket / "secret": "Cannot read .*secret/a.npy.*[Dd]enied",
        "s3://no-such-bucket/data": "Cannot list s3://no-such-bucket/data.*bucket",
    }.items():
        with pytest.raises(UserError, match=cause):
            opened(location)
    with pytest.raises(UserError, match=r"training\.dataset_path.*hf:json"):
        load_config(["--training.dataset_path=http://127.0.0.1:1/a.jsonl"])
