"""Custom optimizers follow a plain loop, in any layout, through spikes and a resume."""

import math
from functools import partial

import pytest
import torch

from tests.support import reference
from tests.support.jobs import ROOT
from tests.support.probe import Spike
from tests.support.scenarios import full_rows, run_scenario

SIGNUM, WHOLE = ROOT / "examples/signum.py", ROOT / "tests/support/whole_matrix_rule.py"
SETTINGS = {"training.steps": 6, "optimizer.eps": 1e-3, "optimizer.lr": 1e-3, "model.n_layers": 2}
SPIKES = (Spike(2, "tok_embeddings.weight", 100), Spike(4, "layers.0.feed_forward.w1.weight", math.nan, 60))


class PlainMomentum(torch.optim.Optimizer):
    def __init__(self, groups, signum, lr, eps, weight_decay, **unused):
        super().__init__(groups, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.signum = signum

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                m = self.state[weight]["m"] = 0.9 * self.state[weight].get("m", 0) + 0.1 * weight.grad
                if self.signum:
                    weight -= group["lr"] * (m / (m.abs() + group["eps"]) + group["weight_decay"] * weight)
                else:
                    weight -= group["lr"] * m / (m.norm(dim=-1, keepdim=True) + m.norm() / 10)


class PlainShampoo(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        def root(factor):
            damped = factor + 0.01 * factor.trace() / len(factor) * torch.eye(len(factor))
            left, values, right = torch.linalg.svd(damped)
            return left @ torch.diag(values**-0.25) @ right

        for group in self.param_groups:
            (weight,) = group["params"]
            if weight.grad is None or not group["weight_name"].startswith("layers.") or weight.ndim == 1:
                continue
            g, weight.grad = weight.grad.double(), None
            for key, value in (("m", g), ("l", g @ g.T), ("r", g.T @ g)):
                group[key] = 0.95 * group.get(key, 0) + 0.05 * value
            direction = root(group["l"]) @ group["m"] @ root(group["r"])
            weight *= 1 - group["lr"] * group["weight_decay"]
            weight -= group["lr"] * 0.2 * direction / direction.pow(2).mean().sqrt()
        super().step()


def plain_rmsprop(groups, betas, **options):
    return torch.optim.RMSprop(groups, momentum=0.9, **options)


RULES = {
    "Signum": (SIGNUM, partial(PlainMomentum, signum=True), "route exact:"),
    "RMSprop": (SIGNUM, plain_rmsprop, "rerouted from exact, because RMSprop has no undo"),
    "RowNormalized": (WHOLE, partial(PlainMomentum, signum=False), "No effect with RowNormalized: optimizer.eps"),
    "Shampoo": (ROOT / "examples/shampoo.py", PlainShampoo, "route exact:"),
}


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        *(("Signum", "single"), ("RMSprop", "fsdp=2"), ("Shampoo", "fsdp=2")),
        *full_rows(("Signum", "pp=2 tp=2"), ("RowNormalized", "fsdp=2 tp=2")),
        *full_rows(*(("Shampoo", each) for each in ("single", "fsdp=2 tp=2", "ddp=2 fsdp=2", "pp=2 tp=2"))),
        *full_rows(("RMSprop", "single"), ("RMSprop", "pp=2 tp=2"), ("Signum", "fsdp=2 offload")),
        *full_rows(*(("RowNormalized", each) for each in ("single", "pp=2 tp=2 tied", "ddp=2 fsdp=2", "cp=2 offload"))),
    ],
)
def test_a_custom_rule_steps_in_backward_as_in_a_plain_loop(jobs, name, scenario):
    module, plain, logged = RULES[name]
    settings = SETTINGS | {"experimental.custom_import": module, "optimizer.name": name, "checkpoint.enable": True}
    settings["lr_scheduler.total_steps"] = 6
    first = run_scenario(jobs, f"{scenario} early", settings | {"training.steps": 4}, spikes=SPIKES)
    second = run_scenario(jobs, "tied" if "tied" in scenario else "", settings | {"job.dump_folder": first.dump})
    initial, batches = first.whole("initial"), first.batches + second.batches
    oracle = reference.train(initial, batches, second.values, SPIKES, make_optimizer=plain)
    assert first.column("loss") + second.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-5)
    torch.testing.assert_close(second.whole("weights"), oracle.weights, rtol=0, atol=1e-5)
    assert logged in first.output and first.column("clipped")[1] and first.column("skipped")[3]


def test_another_rule_at_a_resume_is_refused_and_the_error_names_the_fix(jobs):
    settings = SETTINGS | {"experimental.custom_import": SIGNUM, "checkpoint.enable": True}
    settings["job.dump_folder"] = jobs.run(settings | {"training.steps": 1}).dump
    settings["optimizer.param_groups"] = [{"pattern": "layers.1.*", "name": "Signum"}]
    assert "--checkpoint.exclude_from_loading optimizer" in jobs.run(settings, status=2).output
    job = jobs.run(settings | {"checkpoint.exclude_from_loading": ["optimizer"]})
    assert {name[:8] for name in job.whole("momentum")} == {"layers.1"} and len(job.whole("exp_avg")) == 12


COUNTING_RULE = """
import os, torch, torchtitan

class RowScaled(torchtitan.UpdateRule):
    needs_whole_matrix, rule_for_the_rest = True, "AdamW"

    def make_state(self, weight, group):
        return {"rows": torch.zeros_like(weight[:, :1])}

    def update(self, weight, gradient, state, group):
        if weight.shape != (4, 6):  # not the trial
            print("updated on rank", os.environ["RANK"], flush=True)
        state["rows"].add_(gradient.square().mean(1, keepdim=True))
        weight.sub_(gradient / (state["rows"].sqrt() + 1e-3), alpha=group["lr"])

torchtitan.register_optimizer("RowScaled", RowScaled)
torchtitan.register_optimizer("Adafactor", torch.optim.Adafactor)
"""


def test_each_whole_matrix_is_updated_on_one_rank_with_state_of_any_shape(jobs, tmp_path):
    (tmp_path / "rule.py").write_text(COUNTING_RULE)
    settings = {"experimental.custom_import": tmp_path / "rule.py", "training.steps": 2, "model.n_layers": 2}
    settings |= {"optimizer.eps": 1e-5}  # or AdamW would magnify the rounding of one gradient of the head, at 1e-9
    single, sharded = (
        run_scenario(jobs, words, settings | {"optimizer.name": "RowScaled"}) for words in ("", "fsdp=2")
    )
    assert [sharded.output.count(f"updated on rank {rank}") for rank in (0, 1)] == [14, 14]
    for key in ("weights", "rows"):
        torch.testing.assert_close(sharded.whole(key), single.whole(key), rtol=0, atol=1e-6)
    # Assembling the weights checks that the replicas have rounded identically.
    replicated = run_scenario(jobs, "ddp=2 bf16-weights", settings | {"optimizer.name": "RowScaled"})
    assert replicated.whole("weights")["norm.weight"].dtype == torch.bfloat16
    refused = jobs.run(settings | {"optimizer.name": "Adafactor"}, status=2).output
    assert "Adafactor failed in a trial step" in refused and "Traceback" not in refused
