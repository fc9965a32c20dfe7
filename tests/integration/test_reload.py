"""A callback can ask for a rollback in the middle of a run, and the run then equals one that was never disturbed."""

import pytest
import torch

from tests.support.jobs import read_metrics
from tests.support.scenarios import full, run_scenario
from tests.unit.optim.test_container import trainer_for
from torchtitan.errors import UserError

# It corrupts the weights before step 5, and asks for a reload of step 3 after step 6.
WRECK_AND_RELOAD = """
import torch, torchtitan

class Reloading(torchtitan.Callback):
    has_reloaded = False
    steps_seen = 0

    def before_step(self, trainer, step):
        if step == 5 and not self.has_reloaded:
            for weight in trainer.optimizers.weights.values():
                weight.values.detach().mul_(3)

    def after_step(self, trainer, record):
        self.steps_seen += 1
        if record.step == 6 and not self.has_reloaded:
            trainer.request_reload(3)
        return {"steps_seen": self.steps_seen}

    def after_reload(self, trainer):
        self.has_reloaded = True

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

torchtitan.register_callback("reloading", Reloading)
"""
PLAIN = {"model.n_layers": 2, "training.steps": 6, "checkpoint.enable": True, "checkpoint.interval": 2}
PLAIN |= {"checkpoint.async_mode": "async"}


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("step-*"))


@pytest.mark.parametrize("scenario", ["pp=2 early", *full("single", "fsdp=2 tp=2")])
def test_a_reload_discards_the_later_steps_and_archives_their_checkpoints(jobs, tmp_path, scenario):
    (tmp_path / "reloading.py").write_text(WRECK_AND_RELOAD)
    undisturbed = run_scenario(jobs, scenario, PLAIN)
    job = run_scenario(jobs, scenario, PLAIN | {"experimental.custom_import": tmp_path / "reloading.py"})

    assert job.column("step") == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6]
    assert job.column("loss")[4] != undisturbed.column("loss")[4]
    lines = read_metrics(job.dump)
    assert [line["loss"] for line in lines] == undisturbed.column("loss")
    assert [line["steps_seen"] for line in lines] == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(job.whole("weights"), undisturbed.whole("weights"), rtol=0, atol=0)

    archive = job.dump / "checkpoint/set-aside/branch-1"
    assert checkpoints_in(job.dump / "checkpoint") == ["step-2", "step-4", "step-6"]
    assert checkpoints_in(archive) == ["step-4"]
    assert [line["loss"] for line in read_metrics(archive)] == job.column("loss")[:6]


def test_the_profiler_follows_the_step_through_a_reload(jobs, tmp_path):
    profiling = {"enable_profiling": True, "profile_freq": 5, "profiler_active": 1, "profiler_warmup": 0}
    values = PLAIN | {f"profiling.{name}": value for name, value in profiling.items()} | {"job.dump_folder": tmp_path}
    with trainer_for(jobs, values) as trainer:
        for _ in trainer.steps():
            if trainer.steps_trained == 6:
                trainer.request_reload(2)
    assert [path.name for path in tmp_path.glob("*/iteration_*")] == ["iteration_5"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({}, "Set checkpoint.enable"), ({"checkpoint.enable": True}, "no intact checkpoint .* at or before step 1")],
)
def test_a_reload_with_no_checkpoint_to_load_is_refused(jobs, changes, message):
    with pytest.raises(UserError, match=message), trainer_for(jobs, changes | {"model.n_layers": 1}) as trainer:
        for record in trainer.steps():
            trainer.request_reload(record.step)
