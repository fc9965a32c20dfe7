"""A callback's sharded tensors resume in any layout, and other state must be equal on all ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.jobs import read_metrics
from tests.support.scenarios import full, run_scenario

AVERAGING = """
import torch, torchtitan

class Average(torchtitan.Callback):
    def on_build(self, trainer):
        self.weights = {weight.name: weight.parameter for weight in trainer.optimizers.weights.values()}
        self.averages = {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def after_step(self, trainer, record):
        for name, weight in self.weights.items():
            self.averages[name].lerp_(weight, 0.25)

    @torch.no_grad()
    def swap(self, *_):
        for name, weight in self.weights.items():
            held = weight.clone()
            weight.copy_(self.averages[name])
            self.averages[name].copy_(held)

    before_validation = after_validation = swap

    def state_dict(self):
        return self.averages

    def load_state_dict(self, state):
        self.averages = state

torchtitan.register_callback("average", Average)
"""
BY_RANK = """
import torchtitan

class Own(torchtitan.Callback):
    total = 0

    def after_step(self, trainer, record):
        self.total += trainer.world.rank

    def state_dict(self):
        return {"total": self.total}

torchtitan.register_callback("own", Own)
"""


def saved_average(job, name):
    state = {f"callbacks.average.{name}": torch.empty_like(job.whole("weights")[name])}
    dcp.load(state, checkpoint_id=job.dump / "checkpoint/step-4", no_dist=True)
    return state


@pytest.mark.filterwarnings("ignore:.*assuming the intent")
@pytest.mark.parametrize("layouts", [("fsdp=2", "pp=2"), *full(("fsdp=2 tp=2", "tp=2"), ("", "ddp=2 fsdp=2"))], ids=str)
def test_sharded_state_resumes_in_another_layout_and_can_be_validated(jobs, tmp_path, layouts):
    (tmp_path / "average.py").write_text(AVERAGING)
    plain = {"model.n_layers": 2, "training.steps": 4, "lr_scheduler.total_steps": 4, "checkpoint.enable": True}
    plain |= {"validation.enable": True, "validation.dataset_path": jobs.tokens, "validation.steps": 1}
    settings = plain | {"experimental.custom_import": tmp_path / "average.py"}
    unbroken, without = jobs.run(settings), jobs.run(plain)
    first = run_scenario(jobs, layouts[0], settings | {"training.steps": 2})
    resumed = run_scenario(jobs, layouts[1], settings | {"job.dump_folder": first.dump})
    for name in ("tok_embeddings.weight", "layers.1.feed_forward.w2.weight", "norm.weight"):
        torch.testing.assert_close(saved_average(resumed, name), saved_average(unbroken, name), rtol=0, atol=1e-4)
    ours, expected, unaveraged = (
        read_metrics(job.dump, "validation_loss")[-1]["validation_loss"] for job in (resumed, unbroken, without)
    )
    assert ours == pytest.approx(expected, abs=1e-4) and abs(ours - unaveraged) > 1e-2
    assert unbroken.column("loss") == without.column("loss")


def test_state_that_differs_by_rank_is_refused_at_the_first_step(jobs, tmp_path):
    (tmp_path / "own.py").write_text(BY_RANK)
    settings = {"experimental.custom_import": tmp_path / "own.py", "checkpoint.enable": True, "model.n_layers": 1}
    output = run_scenario(jobs, "fsdp=2", settings, status=2).output
    assert "own.total differs on rank 1" in output and " loss " not in output


def test_sharded_state_of_two_stages_under_one_key_is_refused(jobs, tmp_path):
    same_keys = AVERAGING.replace(
        "return self.averages", 'return {"one": [v for k, v in self.averages.items() if "wq" in k]}'
    )
    (tmp_path / "same.py").write_text(same_keys.replace("self.averages = state", "pass"))
    settings = {"experimental.custom_import": tmp_path / "same.py", "checkpoint.enable": True, "model.n_layers": 2}
    assert "average.one differs on rank 1" in run_scenario(jobs, "pp=2 bf16", settings, status=2).output
