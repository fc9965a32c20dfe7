"""A run has one history: its checkpoints and metrics agree, and only training changes them."""

import errno
import json
import math
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.integration.test_durability import saves
from tests.support.jobs import as_flags, command, read_metrics
from tests.support.scenarios import full, settings_of
from torchtitan.checkpoint import saver
from torchtitan.checkpoint.writer import Writer
from torchtitan.distributed.signals import stop_signals
from torchtitan.metrics.reporter import Reporter
from torchtitan.optim.container import OptimizerContainer

SAVING = {"checkpoint.enable": True, "checkpoint.interval": 4, "lr_scheduler.total_steps": 30, "training.steps": 12}
SAVING |= {"model.n_layers": 1, "training.global_batch_size": 2, "training.local_batch_size": 2}


@pytest.fixture(scope="module")
def finished(jobs):
    return jobs.run(SAVING).dump


@pytest.fixture
def dump(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "dump"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in ("train.log", ".lock"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def steps_in(folder):
    return [line["step"] for line in read_metrics(folder)]


def die_after(step):
    def report(reporter, record, *args, real=Reporter.step, **options):
        real(reporter, record, *args, **options)
        if record.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    Reporter.step = report


def run_until_killed(jobs, settings, step):
    return jobs.run(settings, prepare=partial(die_after, step), status=-signal.SIGKILL)


def test_a_rollback_happens_once_and_archives_all_later_checkpoints_intact(jobs, finished, dump):
    back = SAVING | {"job.dump_folder": dump, "checkpoint.load_step": 4, "optimizer.lr": 1e-4}
    back |= {"checkpoint.exclude_from_loading": ["optimizer"], "checkpoint.keep_latest_k": 2, "training.steps": 20}
    run_until_killed(jobs, back, 17)
    assert saves(dump) == ["set-aside", "step-12", "step-16"]
    branch = dump / "checkpoint/set-aside/branch-1"
    for name in ("checkpoint/step-8", "checkpoint/step-12"):
        assert contents(branch / Path(name).name) == contents(finished / name)
    assert read_metrics(branch) == read_metrics(finished)
    assert json.loads((branch / "branch.json").read_text())["loaded_step"] == 4

    restarted = jobs.run(back)
    assert restarted.column("step") == [17, 18, 19, 20] and "--checkpoint.branch" in restarted.output
    assert set(map(int, restarted.whole("step").values())) == {16}, "the optimizer was reset only at step 4"
    assert steps_in(dump) == list(range(1, 21)) and read_metrics(dump)[:4] == read_metrics(finished)[:4]


def test_another_learning_rate_or_branch_name_rolls_back_again(jobs, dump):
    back = SAVING | {"job.dump_folder": dump, "checkpoint.load_step": 8, "training.steps": 9}
    for changes in ({}, {"optimizer.lr": 1e-4}, {"optimizer.lr": 1e-4, "checkpoint.branch": "again"}):
        assert jobs.run(back | changes).column("step") == [9]
    assert len(list(dump.glob("checkpoint/set-aside/branch-*/step-*/manifest.json"))) == 3


def test_a_branch_that_died_before_its_first_checkpoint_is_still_the_history(jobs, dump):
    settings = SAVING | {"job.dump_folder": dump}
    run_until_killed(jobs, settings | {"checkpoint.load_step": 4}, 6)
    assert jobs.run(settings | {"training.steps": 7}).column("step") == [5, 6, 7]
    assert steps_in(dump) == list(range(1, 8))


def test_a_run_whose_step_count_was_reset_keeps_its_weights_through_a_kill(jobs, dump):
    reset = SAVING | {"job.dump_folder": dump, "checkpoint.exclude_from_loading": ["train_state"], "training.steps": 3}
    run_until_killed(jobs, reset, 2)
    before = read_metrics(dump)
    assert saves(dump) == ["set-aside"] and [line["step"] for line in before] == [1, 2]
    assert jobs.run(reset).column("loss")[:2] == [line["loss"] for line in before]


def test_a_start_that_trains_nothing_changes_nothing(jobs, finished, dump):
    settings = SAVING | {"job.dump_folder": dump, "optimizer.lr": 1e-4, "metrics.enable_tensorboard": True}
    for changes in ({}, {"checkpoint.load_only": True}, {"checkpoint.load_step": 4, "training.steps": 4}):
        assert "Nothing to train" in jobs.run(settings | changes).output
        assert contents(dump) == contents(finished)


def test_runs_that_save_nothing_keep_their_records_apart(jobs, finished, dump):
    trials = [{"checkpoint.load_only": True, "training.steps": 14}, {"checkpoint.enable": False, "training.steps": 2}]
    for number, changes in enumerate(trials, 1):
        trial = jobs.run(SAVING | {"job.dump_folder": dump} | changes)
        assert [line["loss"] for line in read_metrics(dump / f"unsaved.{number}")] == trial.column("loss")
        assert contents(finished).items() < contents(dump).items()


def test_metrics_under_their_format_1_name_are_restored(jobs, finished, dump):
    (dump / "metrics.jsonl").rename(dump / "metrics.checkpointed.jsonl")
    (dump / "metrics.jsonl").write_text('{"step": 1, "loss": 0}\n')
    jobs.run(SAVING | {"job.dump_folder": dump, "training.steps": 13})
    assert read_metrics(dump)[:12] == read_metrics(finished)
    assert sorted(path.name for path in dump.glob("metrics*")) == ["metrics.jsonl", "metrics.jsonl.1"]


def test_step_folders_that_are_not_checkpoints_are_named(jobs, dump):
    for path in [*dump.glob("checkpoint/*/.metadata"), *dump.glob("checkpoint/*/manifest.json")]:
        path.unlink()
    output = jobs.run(SAVING | {"job.dump_folder": dump, "training.steps": 1}).output
    assert any("warning" in line and "step-4, step-8, step-12" in line for line in output.splitlines())


def fail_to_open(name):
    def open_file(path, *args, real=Path.open, **options):
        if path.match(f"step-12/{name}"):
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return real(path, *args, **options)

    Path.open = open_file


@pytest.mark.parametrize("name", ["manifest.json", "*.distcp"])
def test_a_checkpoint_with_an_io_error_is_not_skipped(jobs, finished, dump, name):
    settings = SAVING | {"job.dump_folder": dump, "training.steps": 13}
    output = jobs.run(settings, prepare=partial(fail_to_open, name), status=1).output
    assert "Input/output error" in output and "CORRUPT" not in output
    assert contents(dump) == contents(finished)


def put_nan_in_a_weight_at_step(step):
    steps_taken = 0

    def step_with_nan(container, *arguments, real=OptimizerContainer.step):
        nonlocal steps_taken
        outcome, steps_taken = real(container, *arguments), steps_taken + 1
        if steps_taken == step and container.world.rank == container.world.size - 1:
            next(iter(container.weights.values())).values.detach().view(-1)[-1] = math.nan
        return outcome

    OptimizerContainer.step = step_with_nan


@pytest.mark.parametrize(("scenario", "saving"), [("fsdp=2", True), ("single", False)])
def test_weights_that_are_not_finite_are_never_saved_and_fail_the_job(jobs, scenario, saving):
    changes, ranks = settings_of(scenario)
    settings = SAVING | changes | {"training.local_batch_size": 1, "training.steps": 8, "checkpoint.enable": saving}
    job = jobs.run(
        settings | {"checkpoint.interval": 2}, ranks, prepare=partial(put_nan_in_a_weight_at_step, 7), status=1
    )
    assert "tok_embeddings.weight holds values that are not finite" in job.output
    assert sorted(path.name for path in job.dump.glob("checkpoint/*step*")) == ["step-2", "step-4", "step-6"] * saving


def fail_to_export():
    def export(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saver.export_checkpoint = export


def test_a_failed_export_leaves_the_checkpoint(jobs):
    settings = SAVING | {"checkpoint.last_save_in_hf": True, "training.steps": 1}
    failed = jobs.run(settings, prepare=fail_to_export, status=1)
    assert "step-1 is saved" in failed.output and "No space left" in failed.output
    again = jobs.run(settings | {"job.dump_folder": failed.dump}).output
    assert "Resumed from" in again and "holds no Hugging Face model" in again


def stop_in_a_save():
    if os.environ["RANK"] == "1":
        Writer.write = lambda *arguments: os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("mode", ["disabled", *full("async")])
def test_a_rank_that_stops_in_a_save_ends_the_job_by_a_named_timeout(jobs, mode):
    settings = SAVING | {"training.local_batch_size": 1, "training.steps": 1, "checkpoint.async_mode": mode}
    job = jobs.start(settings | {"comm.file_timeout_seconds": 4}, ranks=2, prepare=stop_in_a_save)
    job.processes[0].join(120)
    job.kill()
    assert job.statuses[0] == 1 and "comm.file_timeout_seconds = 4" in job.output and "Traceback" not in job.output


def fill_the_disk_after_step_2(dump):
    def report(reporter, record, *args, real=Reporter.step, **options):
        if record.step == 3:
            (dump / "metrics.jsonl").unlink()
            (dump / "metrics.jsonl").symlink_to("/dev/full")
        real(reporter, record, *args, **options)

    Reporter.step = report


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
def test_a_full_disk_under_the_metrics_and_the_log_gives_a_message(jobs, tmp_path):
    (tmp_path / "train.log").symlink_to("/dev/full")
    settings = SAVING | {"job.dump_folder": tmp_path}
    output = jobs.run(settings, prepare=partial(fill_the_disk_after_step_2, tmp_path), status=1).output
    assert "metrics.jsonl: No space left on device" in output and "Traceback" not in output


def test_a_hang_up_stops_the_run_except_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert signal.SIGHUP in stop_signals()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert signal.SIGHUP not in stop_signals()
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.full
def test_a_restart_continues_the_same_weights_and_biases_run_and_a_branch_gets_its_own(jobs):
    values, ids = jobs.values(SAVING | {"metrics.enable_wandb": True}), []
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for changes in ({"training.steps": 4}, {"training.steps": 5}, {"training.steps": 5, "checkpoint.load_step": 4}):
        assert command("train", *as_flags(values | changes), environment=environment).returncode == 0
        ids.append({path.name for path in values["job.dump_folder"].glob("wandb/offline-run-*/*.wandb")})
    assert list(map(len, ids)) == [1, 1, 2]
