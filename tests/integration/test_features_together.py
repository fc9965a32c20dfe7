"""muP, a batch size schedule, an EMA and tasks in one run, through layouts, a resume, a rollback and a bucket."""

import os
import signal
from functools import partial

import pytest
import torch

from tests.integration.test_ema import saved
from tests.integration.test_rollback import ON, SKIPPED, TINY, location, storage_of, wreck  # noqa: F401
from tests.support import tokenizers
from tests.support.jobs import read_metrics
from tests.support.scenarios import full_rows, run_scenario
from tests.support.tasks import write_tasks
from torchtitan import Callback, register_callback

# The size changes after step 22, so the rollback from step 30 to step 20 crosses the change, and skips larger batches.
SCHEDULE = [{"tokens": 0, "global_batch_size": 8}, {"tokens": 22 * 8 * 8, "global_batch_size": 16}]
STEP_FIELDS = ("global_batch_size", "tokens_seen", "flops_seen", "lr")
SCORES = ("validation_loss", "validation_loss_ema", "tasks/pages/bits_per_byte")


@pytest.fixture(scope="module")
def features(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tokenizers.byte_level(259).save(str(folder / "tokenizer.json"))
    values = TINY | write_tasks(folder / "tasks") | {"validation.tasks": ["pages"], "validation.seq_len": 24}
    values |= {"model.tokenizer_path": folder / "tokenizer.json", "model.dim": 32, "model.base_dim": 16}
    values |= {"model.tie_embeddings": True}
    values |= {"training.global_batch_size": None, "training.batch_schedule": SCHEDULE, "ema.decay": 0.8}
    values |= {"validation.enable": True, "validation.dataset_path": jobs.tokens, "validation.steps": 1}
    return values | {"validation.freq": 14, "checkpoint.enable": True}


@pytest.fixture(scope="module")
def expected(jobs, features):
    """One rank, never interrupted, and told in advance which steps to skip."""
    return jobs.run(features | {"training.local_batch_size": 8, "training.skip_steps": SKIPPED})


def in_layout(jobs, scenario, values, **options):
    local_batch = {"training.local_batch_size": 4 if "fsdp" in scenario else 8}
    microbatch = {"parallelism.pipeline_parallel_microbatch_size": 2} if "pp" in scenario else {}
    return run_scenario(jobs, scenario, values | local_batch | microbatch, **options)


def stop_after(last_step):
    class Stop(Callback):
        def before_step(self, trainer, step):
            if step == last_step:
                os.kill(os.getpid(), signal.SIGTERM)

    register_callback("stop", Stop)


@pytest.mark.parametrize(
    ("first", "second", "location"),
    [
        ("early", "pp=2 early", "local"),
        *full_rows(
            ("pp=2 ZBVZeroBubble", "fsdp=2 early", "bucket"),
            ("fsdp=2 tp=2", "cp=2", "local"),
            ("cp=2 early", "tp=2 early offload", "local"),
        ),
    ],
    indirect=["location"],
)
def test_they_give_the_same_run(jobs, features, expected, first, second, location):  # noqa: F811
    values = ON | features | location
    stopped = in_layout(jobs, first, values, prepare=partial(stop_after, 16))
    job = in_layout(jobs, second, values, prepare=wreck)  # in a new dump folder
    assert stopped.column("step")[-1] == 16 and job.column("step") == [*range(17, 31), *range(21, 35)]

    def logged(run, key):
        return {line["step"]: line[key] for line in read_metrics(run.dump, key)}

    for key in STEP_FIELDS:
        assert logged(job, key) == logged(expected, key), key
    assert logged(job, "loss") == pytest.approx(logged(expected, "loss"), abs=1e-4)
    for key in SCORES:
        assert list(logged(expected, key)) == [14, 28, 34]
        assert logged(job, key) == pytest.approx(logged(expected, key), abs=1e-4), key
    found = saved(storage_of(job.values).checkpoint(34).path)
    torch.testing.assert_close(found, saved(expected.dump / "checkpoint/step-34"), rtol=0, atol=1e-4)
