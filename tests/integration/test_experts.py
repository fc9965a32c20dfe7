"""Experts train as in a plain loop at every expert-parallel degree, and with every other feature."""

import itertools
import math

import pytest
import torch

from tests.integration.test_muon import PlainMuon
from tests.support import reference
from tests.support.jobs import ROOT
from tests.support.probe import Spike
from tests.support.scenarios import SCHEDULES, assert_same_training, full, full_rows, run_scenario, settings_of
from torchtitan.parallel.executor import Executor

SPARSE = {
    **{"experimental.custom_import": "tests.support.idle_experts", "model.name": "idle_experts"},
    **{"model.n_layers": 3, "model.dense_layers": "1", "model.head_dim": 16},
    **{"model.n_experts": 12, "model.n_active_experts": 2, "model.expert_hidden_dim": 18},
    **{"model.balance_loss": 0.05, "model.router_z_loss": 0.001, "training.seq_len": 8, "training.max_norm": 0.96},
    **{"model.rope_theta": 1e6, "model.rope_scaling": 1, "model.norm_eps": 1e-6},
    "debug.seed": 2,  # with this seed, no two experts are nearly tied
}
# One step is replayed after the experts have stepped, and one is skipped for a NaN on a single rank.
SPIKES = (Spike(3, "tok_embeddings.weight", 100), Spike(5, "layers.2.moe.experts.w2", math.nan, 11))

QUICK = ["single", "fsdp=2 ep=2 ac early"]
SLOW = [
    *("tp=2 accumulate", "pp=2 ZBVZeroBubble tp=2 ep=2 early"),
    *("early", "fsdp=2", "fsdp=2 ep=2", "fsdp=4 ep=4", "fsdp=4 ep=4 early", "fsdp=4 ep=2 early", "fsdp=8 ep=4"),
    *("ddp=2 fsdp=2 ep=2 early", "ddp=2 accumulate", "tp=2 ep=2", "fsdp=2 tp=2 ep=2 early", "fsdp=2 tp=2 ep=4 masked"),
    *("cp=2 ep=2 masked early", "cp=2 alltoall fsdp=2 ep=4", "fsdp=2 ep=2 accumulate early"),
    *(f"pp=2 {schedule} fsdp=2 ep=2{' early' * (index % 2)}" for index, schedule in enumerate(SCHEDULES)),
    *("pp=2 DualPipeV", "fsdp=2 ep=2 ac-op", "fsdp=2 ep=2 compile ac early", "tp=2 ep=2 compile", "inductor"),
    *("fsdp=2 ep=2 offload early", "offload", "fsdp=2 ep=2 never", "fsdp=2 ep=2 bf16 early"),
]


def assert_same_routing(job, experts):
    for name in ("balance_loss", "router_z_loss", "expert_imbalance"):
        ours, theirs = ([step[name] for step in each] for each in (job.column("metrics"), experts.metrics))
        assert ours == pytest.approx(theirs, rel=1e-4), name


@pytest.mark.parametrize("scenario", [*QUICK, *full(*SLOW)])
def test_experts_follow_the_reference(jobs, scenario):
    job = run_scenario(jobs, scenario, SPARSE, spikes=SPIKES)
    assert_same_training(jobs, job, SPIKES)
    experts = jobs.baseline(job.values, SPIKES)[1].experts
    # With a smaller margin, another order of summation could choose another expert.
    assert experts.smallest_margin > 2e-5
    assert experts.metrics[0]["idle"] == 10 and not job.whole("gradients")["layers.0.moe.experts.w1"][6:].any()
    if "bf16" not in scenario:
        assert_same_routing(job, experts)
    assert 2 <= sum(job.column("clipped")) < 18


@pytest.mark.parametrize(
    ("scenario", "frozen"),
    [
        ("compile ac early", []),
        *full_rows(("fsdp=2 ep=2 compile ac early", [])),
        *full_rows(("inductor", []), ("compile ac", ["*.experts.w1", "*.experts.w2"])),
    ],
)
def test_the_fused_backward_follows_the_reference(jobs, scenario, frozen):
    """The fused backward runs only for widths that need no padding."""
    settings = SPARSE | {"model.expert_hidden_dim": 20, "training.steps": 4, "model.frozen": frozen or None}
    job = run_scenario(jobs, scenario, settings)
    initial = jobs.baseline(job.values | {"model.frozen": None})[0].whole("initial")
    oracle = reference.train(initial, job.batches, job.values, frozen=set(initial) - set(job.whole("initial")))
    torch.testing.assert_close(job.whole("gradients"), oracle.gradients, rtol=0, atol=1e-6)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-4)


# With eight shards, or four at degree 2, FSDP shards each expert's rows. At a width of 19 it pads instead.
@pytest.mark.parametrize(
    ("scenario", "width"),
    [
        ("fsdp=2 ep=2", 18),
        *full_rows(("single", 18), ("fsdp=2 tp=2 ep=4 early", 18), ("fsdp=8 ep=4 early", 18), ("fsdp=8 ep=4", 19)),
        *full_rows(("ddp=2 fsdp=2 ep=2 early", 18), ("tp=2", 18), ("pp=2 fsdp=2 ep=2", 18)),
    ],
)
def test_muon_orthogonalizes_each_expert_separately(jobs, scenario, width):
    settings = SPARSE | {"optimizer.name": "Muon", "model.expert_hidden_dim": width}
    job = run_scenario(jobs, scenario, settings, spikes=SPIKES)
    oracle = reference.train(job.whole("initial"), job.batches, job.values, SPIKES, make_optimizer=PlainMuon)
    assert oracle.experts.smallest_margin > 2e-5
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-4)
    torch.testing.assert_close(job.whole("gradients"), oracle.gradients, rtol=0, atol=1e-6)
    torch.testing.assert_close(job.whole("weights"), oracle.weights, rtol=0, atol=1e-4)
    assert "layers.0.moe.router.weight" in job.whole("exp_avg")


@pytest.mark.parametrize("scenario", full("fsdp=2 ep=2 early", "fsdp=2 tp=2 ep=4"))
def test_bfloat16_state_is_the_same_at_every_degree(jobs, scenario):
    settings = SPARSE | {"optimizer.state_dtype": "bfloat16"}
    # A replay rounds the state twice, at any degree, so both runs step in the same way.
    alone = "early" if "early" in scenario else "single"
    single, divided = (run_scenario(jobs, words, settings, spikes=SPIKES) for words in (alone, scenario))
    assert divided.whole("exp_avg")["layers.0.moe.experts.w1"].dtype == torch.bfloat16
    assert divided.column("loss") == pytest.approx(single.column("loss"), rel=0, abs=1e-4)


@pytest.mark.parametrize("scenarios", [("tp=2 ep=2", "early"), *full(("fsdp=8 ep=4", "fsdp=3 ep=3", "pp=2"))], ids=str)
def test_a_checkpoint_resumes_at_another_degree_with_its_tokens_per_expert(jobs, scenarios):
    settings = SPARSE | {"checkpoint.enable": True, "lr_scheduler.total_steps": 20}
    settings |= {"job.dump_folder": jobs.new_folder("dump"), "validation.enable": True, "validation.freq": 1}
    settings |= {"validation.dataset_path": jobs.tokens, "validation.steps": 1}
    _, oracle = jobs.baseline(jobs.values(settings_of("single")[0] | SPARSE), SPIKES)
    for leg, scenario in enumerate(scenarios):
        job = run_scenario(jobs, scenario, settings | {"training.steps": 2 * leg + 2}, spikes=SPIKES)
        steps = slice(2 * leg, 2 * leg + 2)
        assert job.column("loss") == pytest.approx(oracle.losses[steps], rel=0, abs=1e-4)
        balance = [metrics["balance_loss"] for metrics in oracle.experts.metrics[steps]]
        assert [metrics["balance_loss"] for metrics in job.column("metrics")] == pytest.approx(balance, rel=1e-5)


def make_replays_differ():
    """As on a GPU, whose attention backward is not deterministic."""
    forward_backward, passes = Executor.forward_backward, itertools.count()

    def perturbed(self, batch, on_final):
        factor = 1 + 1e-3 * next(passes)
        return forward_backward(self, batch, lambda weight: (weight.grad.mul_(factor), on_final(weight)))

    Executor.forward_backward = perturbed


@pytest.mark.parametrize(("name", "state_dtype"), [("Muon", "bfloat16"), ("Muon", "float32"), ("Signum", None)])
def test_an_expert_that_only_a_skipped_step_used_is_unchanged(jobs, name, state_dtype):
    settings = {"model.name": "qwen3_moe", "model.n_layers": 2, "model.n_experts": 32, "model.n_active_experts": 2}
    settings |= {"model.expert_hidden_dim": 24, "training.seq_len": 4, "training.steps": 3, "training.max_norm": 0}
    settings |= {"training.global_batch_size": 1, "training.local_batch_size": 1, "optimizer.weight_decay": 0}
    settings |= {"optimizer.name": name, "optimizer.state_dtype": state_dtype, "optimizer.early_step_in_backward": True}
    settings |= {"experimental.custom_import": ROOT / "examples/signum.py"}
    spikes = [Spike(2, "tok_embeddings.weight", math.nan)]
    job = jobs.run(settings, spikes=spikes, prepare=make_replays_differ)
    assert job.column("replayed") == job.column("skipped") == [False, True, False]
    name = "layers.1.moe.experts.w1"
    moved = (job.whole("weights")[name] - job.whole("initial")[name]).flatten(1).abs().amax(1) > 1e-6
    ordinary = jobs.run(settings | {"optimizer.early_step_in_backward": False}, spikes=spikes)
    expected = (ordinary.whole("weights")[name] != ordinary.whole("initial")[name]).flatten(1).any(1)
    assert moved.tolist() == expected.tolist() and not expected.all()
