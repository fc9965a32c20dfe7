"""A run that is wrecked at a known step recovers by itself, and equals a run that was given the same skip_steps."""

import itertools
import math
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.jobs import as_flags, read_metrics
from tests.support.scenarios import full_rows, run_scenario, settings_of
from tests.unit.optim.test_container import trainer_for
from torchtitan import Callback, build_trainer, load_config, register_callback
from torchtitan.callbacks.base import CALLBACKS
from torchtitan.checkpoint.storage import open_storage
from torchtitan.errors import JobError, UserError
from torchtitan.tools.inspection import RunData

TINY = {"model.dim": 16, "model.n_layers": 2, "model.ffn_hidden_dim": 16, "training.seq_len": 8, "training.steps": 34}
TINY |= {"job.sample_tokens": 0}
ON = TINY | {"checkpoint.enable": True, "checkpoint.interval": 4, "checkpoint.keep_latest_k": 2}
ON |= {"rollback.max_attempts": 1, "rollback.patience": 5, "rollback.lead": 3}
# Wrecked by step 25, the loss is too high in steps 26-30. By then keep_latest_k alone would have deleted step-20.
WRECKED, SKIPPED, LOADED = 25, "23-30", 20


def wreck(steps=(WRECKED,), factor=50.0):
    """Training on one of these steps ruins the model. Skipping it does not."""

    class Wreck(Callback):
        def after_step(self, trainer, record):
            if record.step in steps and not record.skipped_listed:
                for weight in trainer.optimizers.weights.values():
                    if weight.name == "norm.weight":
                        weight.values.detach().mul_(factor)

    register_callback("wreck", Wreck)


@pytest.fixture(autouse=True)
def no_wreck_afterwards():
    yield
    CALLBACKS.pop("wreck", None)


def losses(records):
    """By step, of the last time that each was taken. A skipped step has None, as in metrics.jsonl."""
    return {record.step: None if record.skipped_listed else record.loss for record in records}


def logged_losses(folder):
    return {line["step"]: line["loss"] for line in read_metrics(folder)}


def skipped(by_step):
    return sorted(step for step, loss in by_step.items() if loss is None)


def train(values, stop=lambda trainer: False):
    """The losses of a job in this process, which is abandoned at the first step after which `stop` is true."""
    records = []
    with build_trainer(load_config(as_flags(values))) as trainer:
        for record in trainer.steps():
            records.append(record)
            if stop(trainer):
                break
    return losses(records)


def has_rolled_back(trainer):
    return bool(trainer.rollbacks)


@pytest.fixture
def values(jobs):
    return jobs.values(ON | {"debug.deterministic": None})


@pytest.fixture(scope="module")
def expected(jobs):
    return train(jobs.values(TINY | {"training.skip_steps": SKIPPED, "debug.deterministic": None}))


def storage_of(values):
    return open_storage(load_config(as_flags(values)).checkpoint_folder)


@pytest.fixture
def location(request, tmp_path):
    if request.param == "local":
        return {"checkpoint.folder": str(tmp_path / "checkpoints")}
    return {"checkpoint.folder": str(request.getfixturevalue("bucket") / "run"), "checkpoint.lease_seconds": 2}


FIRST_WRECK, *OTHER_WRECKS = itertools.product(("pp=2 early", "pp=2", "single", "early"), ("local", "bucket"))


@pytest.mark.parametrize(
    ("scenario", "location"), [FIRST_WRECK, *full_rows(*OTHER_WRECKS, ("fsdp=2 early", "local"))], indirect=["location"]
)
def test_a_wrecked_run_equals_one_that_was_given_the_same_skip_steps(jobs, scenario, location):
    by_hand = run_scenario(jobs, scenario, TINY | {"training.skip_steps": SKIPPED})
    job = run_scenario(jobs, scenario, ON | location | {"checkpoint.async_mode": "async"}, prepare=wreck)

    assert job.column("step") == [*range(1, 31), *range(LOADED + 1, 35)]
    assert logged_losses(job.dump) == logged_losses(by_hand.dump)
    for key in ("weights", "exp_avg_sq"):
        torch.testing.assert_close(job.whole(key), by_hand.whole(key), rtol=0, atol=0)
    assert "The run has diverged in steps 26-30: the loss was more than 0.5 above its baseline" in job.output
    assert "Rolling back from step 30 to step 20, to skip steps 23-30." in job.output
    branch = storage_of(job.values).last_branch()
    assert (branch.saves, branch.loaded_step) == ([28, 24], LOADED)
    assert branch.reason.endswith("in 5 steps in a row, so the run rolled back to step 20 and skips steps 23-30")


def wreck_and_die(moment):
    from torchtitan.trainer import Trainer

    def die(*arguments):
        os.kill(os.getpid(), signal.SIGKILL)

    def rolling_back(trainer):
        storage = trainer.saver.storage
        archive, finish = storage.archive, storage.finish_archiving
        if trainer.state.step == 30:
            if moment == "before the record":
                storage.archive = die
            elif moment == "before the move":
                storage.finish_archiving = lambda: die() if storage.last_branch() else finish()
            elif moment == "before the metrics are cut":
                storage.archive = lambda *arguments: die(archive(*arguments))
            else:
                trainer.saver.save = lambda step, is_last: die()
        reload(trainer)

    reload, Trainer._reload_if_requested = Trainer._reload_if_requested, rolling_back
    wreck()


MOMENTS = ("before the move", "before the record", "before the metrics are cut", "before the next save")
FIRST_KILL, *OTHER_KILLS = itertools.product(("bucket", "local"), MOMENTS)


@pytest.mark.parametrize(("location", "moment"), [FIRST_KILL, *full_rows(*OTHER_KILLS)], indirect=["location"])
def test_a_kill_in_the_rollback_changes_nothing_even_if_the_dump_folder_is_lost(jobs, expected, location, moment):
    killed = jobs.run(ON | location, prepare=partial(wreck_and_die, moment), status=-signal.SIGKILL)
    shutil.rmtree(killed.dump)
    job = jobs.run(killed.values, prepare=wreck)
    assert logged_losses(job.dump) == expected
    assert job.column("step")[0] == (29 if moment == "before the record" else LOADED + 1)
    assert len(storage_of(job.values).last_branch().rollbacks) == 1


@pytest.mark.full
def test_a_streak_resumes_in_another_layout(jobs, values, expected):
    wreck()
    train(values, stop=lambda trainer: trainer.state.step == 29)
    job = jobs.run(values | settings_of("pp=2")[0], ranks=2, prepare=wreck)
    assert job.column("step")[:3] == [29, 30, LOADED + 1]
    assert logged_losses(job.dump) == pytest.approx(expected, abs=1e-4)


def test_the_history_keeps_the_skipped_steps_until_load_step_undoes_them(jobs, values, expected):
    wreck()
    values |= {"checkpoint.keep_latest_k": 0}
    train(values, stop=has_rolled_back)
    data = RunData(load_config(as_flags(values)), range(19, 35), None)
    assert [step.step for step in data if step.is_skipped] == skipped(expected)

    off = values | {"rollback.max_attempts": 0}
    assert train(off) == {step: expected[step] for step in range(21, 35)}
    inherited = {"checkpoint.initial_load_path": storage_of(values).checkpoint(24).path}
    inherited |= {"checkpoint.initial_load_model_only": False}
    assert train(jobs.values(TINY | inherited)) == {step: expected[step] for step in range(25, 35)}

    train(off | {"checkpoint.load_step": LOADED}, stop=lambda trainer: True)
    assert skipped(train(off)) == []


def test_a_restart_does_not_apply_load_step_again_after_a_rollback_to_before_it(values, expected):
    values |= {"checkpoint.keep_latest_k": 0}
    train(values, stop=lambda trainer: trainer.state.step == 24)
    wreck()
    values |= {"checkpoint.load_step": 24}
    train(values, stop=has_rolled_back)
    assert train(values) == {step: expected[step] for step in range(21, 35)}


def test_a_rollback_with_no_checkpoint_to_archive_is_recorded_too(values, expected):
    wreck()
    values |= {"checkpoint.interval": 20}
    train(values, stop=has_rolled_back)
    assert storage_of(values).last_branch().saves == []
    assert skipped(train(values, stop=lambda trainer: trainer.state.step == 23)) == [23]
    train(values | {"checkpoint.load_step": LOADED}, stop=lambda trainer: True)
    assert storage_of(values).last_branch().rollbacks == []


def test_a_run_with_no_attempt_left_fails_at_each_restart_until_it_gets_another(values):
    wreck(steps=(WRECKED, 36))
    values |= {"training.steps": 44, "checkpoint.async_mode": "async"}
    for _restart in range(2):
        with pytest.raises(JobError, match=r"diverged in steps 37-41: .* No attempt is left .* skipped steps 23-30\."):
            train(values)
    by_step = train(values | {"rollback.max_attempts": 2})
    assert (min(by_step), skipped(by_step)) == (33, [*range(34, 42)])


@pytest.mark.parametrize(
    ("wrecked", "last_skipped"),
    [(10, 16), pytest.param(12, 12, id="at a checkpoint"), pytest.param(18, 18, id="at the end")],
)
def test_weights_that_are_not_finite_are_rolled_back_and_never_saved(values, wrecked, last_skipped):
    wreck(steps=(wrecked,), factor=math.nan)
    by_step = train(values | {"training.steps": 18, "training.max_skipped_steps": 6})
    onset = min(wrecked + 1, last_skipped)
    assert skipped(by_step) == [*range(onset - 3, last_skipped + 1)]
    assert all(math.isfinite(loss) for loss in by_step.values() if loss is not None)


def test_steps_in_skip_steps_neither_count_nor_end_a_streak(values):
    wreck()
    assert skipped(train(values | {"training.skip_steps": "28-29"})) == [*range(23, 33)]


@pytest.mark.parametrize(("margin", "expected_skips"), [(0.5, [*range(23, 31)]), (1000, [])])
def test_the_margin_decides_whether_a_wreck_counts(values, margin, expected_skips):
    wreck()
    assert skipped(train(values | {"rollback.margin": margin})) == expected_skips


def test_a_run_with_nothing_to_go_back_to_says_so(values):
    wreck()
    with pytest.raises(JobError, match=r"diverged in steps 26-30: .* no checkpoint before step 23\."):
        train(values | {"checkpoint.interval": 23})
    assert storage_of(values).steps() == [23]


def test_a_rollback_does_not_undo_a_reset(values):
    train(values, stop=lambda trainer: trainer.state.step == LOADED)
    wreck()
    with pytest.raises(JobError, match=r"step 20 would undo what checkpoint\.exclude_from_loading has reset"):
        train(values | {"checkpoint.exclude_from_loading": ["optimizer"]})


@pytest.mark.parametrize("change", ["mix", "batch"])
def test_a_new_mix_or_batch_size_starts_a_new_baseline(jobs, values, tmp_path, change):
    np.save(tmp_path / "same.npy", np.full(2000, 7, dtype=np.uint16))
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).integers(259, size=9000).astype(np.uint16))
    easy, hard = ({"dataset_path": str(tmp_path / name)} for name in ("same.npy", "noise.npy"))
    del values["training.dataset_path"]
    values |= {"training.sources": [easy], "optimizer.lr": 0.02}
    before = train(values, stop=lambda trainer: trainer.state.step == 24)
    if change == "mix":
        after = train(values | {"training.sources": [easy, hard | {"weight": 9}]})
    else:
        wreck(steps=(25,), factor=-1.0)
        after = train(values | {"training.global_batch_size": 48})
    assert skipped(after) == []
    assert min(after[step] for step in range(26, 31)) > np.median(list(before.values())) + 0.5


def test_a_scheduled_batch_size_keeps_the_baseline(values):
    wreck()
    entries = [{"tokens": 0, "global_batch_size": 24}, {"tokens": 27 * 24 * 8, "global_batch_size": 48}]
    by_step = train(values | {"training.global_batch_size": -1, "training.batch_schedule": entries})
    assert skipped(by_step) == list(range(23, 31))
    assert [line["global_batch_size"] for line in read_metrics(values["job.dump_folder"])] == [24] * 27 + [48] * 7


def test_it_adds_no_collective_to_a_step(jobs):
    def collectives(changes):
        changes = ON | changes | {"checkpoint.interval": 100, "debug.deterministic": None}
        with trainer_for(jobs, changes) as trainer, pytest.MonkeyPatch.context() as patches:
            steps, calls = trainer.steps(), []
            next(steps)
            world = trainer.world
            for owner, name in [(world, "sum"), (world, "gather"), (world.host, "_communicate")]:
                real = getattr(owner, name)
                patches.setattr(owner, name, lambda *given, real=real: calls.append(real.__qualname__) or real(*given))
            next(steps)
            steps.close()
            return calls

    assert collectives({}) == collectives({"rollback.max_attempts": 0}) != []


@pytest.mark.parametrize("flags", [[], ["--checkpoint.enable", "--checkpoint.load_only"]])
def test_it_is_refused_without_checkpoints(flags):
    with pytest.raises(UserError, match=r"rollback\.max_attempts needs checkpoints"):
        load_config(["--rollback.max_attempts", "1", *flags])
