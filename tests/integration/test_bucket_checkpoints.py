"""Training and the other commands with checkpoints in a bucket. Each job gets a new, empty dump folder."""

from pathlib import Path

import pytest

from tests.support.jobs import read_metrics
from tests.support.scenarios import full

SAVING = {"checkpoint.enable": True, "checkpoint.interval": 2, "lr_scheduler.total_steps": 20, "model.n_layers": 1}


def dump(job):
    return Path(job.values["job.dump_folder"])


def losses(job):
    return [line["loss"] for line in read_metrics(dump(job))]


@pytest.mark.parametrize("mode", ["async", *full("disabled")])
def test_a_run_resumes_on_empty_disks_as_if_it_had_not_stopped(jobs, bucket, mode):
    run = SAVING | {"checkpoint.folder": bucket / "run", "checkpoint.async_mode": mode, "checkpoint.keep_latest_k": 2}
    unbroken = jobs.run(SAVING | {"training.steps": 6})
    jobs.run(run | {"training.steps": 3})
    resumed = jobs.run(run | {"training.steps": 6})
    assert f"Resumed from {bucket}/run/step-3/" in resumed.output and "lease" not in resumed.output
    assert losses(resumed) == losses(unbroken) and not (dump(resumed) / "checkpoint").exists()
    assert [url.name for url in (bucket / "run").iterdir()] == [".lease.json", "step-4", "step-6"]
    assert losses(jobs.run(run | {"training.steps": 6})) == losses(unbroken), "a finished run restores its metrics too"
