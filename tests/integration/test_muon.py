"""Muon follows a whole-matrix reference in every layout, also with bfloat16 state and weights."""

import math

import pytest
import torch

from tests.support import reference
from tests.support.probe import Spike
from tests.support.scenarios import full, full_rows, run_scenario

# With FSDP=2 and TP=2, a width of 3 leaves one rank an empty shard.
MUON = {"optimizer.name": "Muon", "model.n_layers": 2, "model.ffn_hidden_dim": 3, "training.max_norm": 1.2}
WIDE = {"model.ffn_hidden_dim": 67}
SPIKES = (
    Spike(3, "tok_embeddings.weight", 100),
    Spike(6, "layers.1.attention.wq.weight", 1e4, 60),
    Spike(9, "layers.0.attention.wo.weight", math.nan, 60),
    Spike(12, "tok_embeddings.weight", math.nan),
)


class PlainMuon(torch.optim.AdamW):
    """Expects the reference's parameter groups, which hold one weight each."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (weight,) = group["params"]
            name = group["weight_name"]
            if weight.grad is None or not name.startswith("layers.") or weight.ndim == 1 or "router" in name:
                continue
            group["b"] = 0.95 * group.get("b", 0) + 0.05 * weight.grad
            for matrix, b in zip(weight, group["b"], strict=True) if weight.ndim == 3 else [(weight, group["b"])]:
                is_tall = matrix.shape[0] > matrix.shape[1]
                x = (b.T if is_tall else b) / b.norm().clamp(min=1e-7)
                for _ in range(5):
                    a = x @ x.T
                    x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
                matrix *= 1 - group["lr"] * group["weight_decay"]
                matrix -= group["lr"] * 0.2 * max(matrix.shape) ** 0.5 * (x.T if is_tall else x)
            weight.grad = None
        super().step()


LAYOUTS = ("single", "fsdp=3", "ddp=2 fsdp=2", "ddp=2", "tp=2", "fsdp=2 tp=2", "cp=2", "offload", "fsdp=2 offload")
LAYOUTS += ("pp=2 ZBVZeroBubble fsdp=2", "pp=2 tp=2")
QUICK = ("single early", "tp=2 early", "pp=2")


@pytest.mark.parametrize(
    "scenario",
    [*QUICK, *full(*(each + mode for each in LAYOUTS for mode in ("", " early") if each + mode not in QUICK))],
)
def test_muon_follows_a_whole_matrix_reference_through_spikes(jobs, scenario):
    job = run_scenario(
        jobs, scenario, MUON | ({} if "tp=2" in scenario and "fsdp" in scenario else WIDE), spikes=SPIKES
    )
    oracle = reference.train(job.whole("initial"), job.batches, job.values, SPIKES, make_optimizer=PlainMuon)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-4)
    assert job.column("grad_norm") == pytest.approx(oracle.norms, rel=1e-3, nan_ok=True)
    torch.testing.assert_close(job.whole("weights"), oracle.weights, rtol=0, atol=1e-4)  # and replicas are identical
    assert len(job.whole("momentum_buffer")) == 14 and {"tok_embeddings.weight"} < job.whole("exp_avg").keys()
    assert set(map(int, job.whole("step").values())) == {18} and 2 <= sum(job.column("clipped")) < 18


@pytest.mark.parametrize("scenario", ["single", *full("fsdp=2", "pp=2")])
def test_with_nothing_clipped_muon_in_backward_is_the_same_bit_for_bit(jobs, scenario):
    settings = MUON | WIDE | {"training.max_norm": 100, "training.steps": 3, "optimizer.state_dtype": "bfloat16"}
    ordinary, early = (run_scenario(jobs, scenario + word, settings) for word in ("", " early"))
    assert "route exact:" in early.output
    torch.testing.assert_close(early.whole("weights"), ordinary.whole("weights"), rtol=0, atol=0)


def test_state_resumes_in_another_layout_and_dtype_but_not_under_another_rule(jobs):
    settings = MUON | WIDE | {"checkpoint.enable": True, "lr_scheduler.total_steps": 6, "training.steps": 6}
    unbroken, settings["job.dump_folder"] = jobs.run(settings), jobs.new_folder("dump")
    for steps, scenario, dtype in ((2, "fsdp=2 early", "float32"), (4, "tp=2", "bfloat16"), (5, "early", "float32")):
        job = run_scenario(jobs, scenario, settings | {"training.steps": steps, "optimizer.state_dtype": dtype})
        stored = [*job.whole("momentum_buffer").values(), *job.whole("exp_avg_sq").values()]
        assert {tensor.dtype for tensor in stored} == {getattr(torch, dtype)}
        assert job.column("loss")[-1] == pytest.approx(unbroken.column("loss")[steps - 1], rel=0, abs=1e-4)
    refused = jobs.run(settings | {"optimizer.name": "AdamW"}, status=2).output
    assert "another optimizer than AdamW" in refused and "--checkpoint.exclude_from_loading optimizer" in refused


@pytest.mark.parametrize(
    ("name", "scenario"), [("AdamW", "fsdp=2"), *full_rows(("Muon", "fsdp=2 tp=2"), ("Adam", "pp=2"))]
)
def test_exact_with_bfloat16_state_follows_ordinary_clipping(jobs, name, scenario):
    settings = MUON | WIDE | {"optimizer.name": name, "optimizer.state_dtype": "bfloat16", "training.steps": 14}
    ordinary, early = (run_scenario(jobs, words, settings, spikes=SPIKES) for words in ("", f"{scenario} early"))
    assert "route exact:" in early.output and sum(early.column("skipped")) == 2
    # Rounding the state twice is a bfloat16 rounding, 2⁻⁹, of an update that changes the loss by about 0.1.
    assert early.column("loss") == pytest.approx(ordinary.column("loss"), rel=0, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "scenario"), [("AdamW", "ddp=2"), *full_rows(("Muon", "ddp=2 tp=2"), ("Adam", "pp=2 tied"))]
)
def test_bfloat16_norms_learn_and_replicas_round_identically(jobs, name, scenario):
    settings = {"optimizer.name": name, "model.n_layers": 1, "training.steps": 8, "optimizer.lr": 8e-4}
    weights = run_scenario(jobs, f"{scenario} bf16-weights", settings).whole("weights")  # checks the replicas
    assert all((weight != 1).any() for name, weight in weights.items() if "norm" in name)
