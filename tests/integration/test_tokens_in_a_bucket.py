"""Jobs and commands on token files in a bucket."""

import json
import math
import os
from functools import partial

import numpy as np
import pytest

from tests.support.jobs import as_flags, command

TINY = {"model.n_layers": 1, "training.global_batch_size": 4, "training.local_batch_size": 2, "training.steps": 4}
SHARD_BYTES = 1 << 20  # so large that the token cache would keep its digest


def use_an_empty_cache(folder):
    """Each rank is a node with a disk of its own."""
    os.environ["XDG_CACHE_HOME"] = f"{folder}/{os.environ['RANK']}"


def upload_shards(bucket, folder, seed=0):
    folder.mkdir()
    for name in ("train_0.npy", "train_1.npy", "val_0.npy"):
        np.save(folder / name, np.random.default_rng([seed, *name.encode()]).integers(0, 259, SHARD_BYTES // 2, "u2"))
        (bucket / "tokens" / name).write_bytes((folder / name).read_bytes())


def data_at(location):
    keys = {"training.dataset_path": location, "validation.dataset_path": location}
    return TINY | keys | {"validation.enable": True, "validation.steps": 2, "lr_scheduler.total_steps": 6}


def shards_downloaded(proxy):
    """Since the last call, to the nearest shard."""
    received = sum(request.received for request in proxy.requests if request.range)
    proxy.requests.clear()
    return round(received / SHARD_BYTES)


def test_nodes_hash_the_corpus_once_and_a_restart_on_empty_disks_not_at_all(jobs, bucket, proxy, tmp_path):
    upload_shards(bucket, tmp_path / "copy")
    unbroken = jobs.run(data_at(tmp_path / "copy") | {"training.steps": 6})
    saving = {"job.dump_folder": tmp_path / "dump", "checkpoint.enable": True, "checkpoint.interval": 2}
    values = data_at(bucket / "tokens") | saving | {"checkpoint.last_save_model_only": False}

    first = jobs.run(values | {"training.steps": 2}, ranks=2, prepare=partial(use_an_empty_cache, tmp_path / "a"))
    assert sum("list-type" in request.query for request in proxy.requests) == 2  # for training and for validation
    assert shards_downloaded(proxy) == 3
    second = jobs.run(values, prepare=partial(use_an_empty_cache, tmp_path / "b"))
    assert shards_downloaded(proxy) == 0
    third = jobs.run(values | data_at(tmp_path / "copy") | {"training.steps": 6})
    losses = [loss for job in (first, second, third) for loss in job.column("loss")]
    assert losses == pytest.approx(unbroken.column("loss"), rel=1e-5)


@pytest.mark.full
def test_commands_take_urls_and_a_resume_refuses_replaced_tokens(jobs, bucket, tmp_path):
    def output(name, location, *arguments):
        flags = as_flags(jobs.values(data_at(location) | saving))
        result = command(name, *arguments, *flags)
        assert result.returncode == 0, result.stderr
        return result.stdout.replace(str(location), "")

    upload_shards(bucket, tmp_path / "copy")
    url, saving = bucket / "tokens", {"job.dump_folder": tmp_path / "dump", "checkpoint.enable": True}
    saving |= {"checkpoint.last_save_model_only": False, "training.data_cache_path": tmp_path / "cache"}
    assert "Data: , 1,048,576 tokens" in output("prepare", url)
    jobs.run(data_at(url) | saving | {"training.dataloader.num_workers": 2, "validation.dataloader.num_workers": 2})
    assert output("data", url, "--step=3", "--json") == output("data", tmp_path / "copy", "--step=3", "--json")
    step = tmp_path / "dump/checkpoint/step-4"
    scores = [
        command("eval", step, "--json", "--validation.dataset_path", location, "--validation.steps=3")
        for location in (url, tmp_path / "copy")
    ]
    assert json.loads(scores[0].stdout)["loss"] == json.loads(scores[1].stdout)["loss"]

    upload_shards(bucket, tmp_path / "other", seed=1)
    job = jobs.run(data_at(url) | saving | {"training.steps": 6}, status=2)
    assert f"the tokens of {url} are not the same" in job.output


@pytest.mark.full
@pytest.mark.parametrize("workers", [0, 1])
def test_a_read_that_keeps_failing_on_one_rank_ends_both(jobs, bucket, proxy, tmp_path, workers):
    upload_shards(bucket, tmp_path / "copy")
    values = TINY | {"training.dataset_path": bucket / "tokens", "training.steps": 500}
    values |= {"comm.storage_timeout_seconds": 10, "training.dataloader.num_workers": workers}
    proxy.inject("denied", "GET", r"\.npy", times=1, after=100)
    job = jobs.start(values, ranks=2).wait(120)
    assert all(status > 0 for status in job.statuses) and f"Cannot read {bucket}/tokens/train_" in job.output
    proxy.inject("stall", "GET", r"\.npy", times=math.inf, after=100)
    job = jobs.start(values, ranks=2).wait(120)
    assert all(status > 0 for status in job.statuses) and "kept failing for 10 s" in job.output


@pytest.mark.full
def test_the_other_ranks_wait_out_a_stall_that_is_longer_than_a_step_may_take(jobs, bucket, proxy, tmp_path):
    upload_shards(bucket, tmp_path / "copy")
    values = TINY | {"training.dataset_path": bucket / "tokens", "training.steps": 20}
    stall = proxy.inject("stall", "GET", r"\.npy", after=50)
    jobs.run(values | {"comm.train_timeout_seconds": 4, "comm.storage_timeout_seconds": 40}, ranks=2)
    assert stall.fired
