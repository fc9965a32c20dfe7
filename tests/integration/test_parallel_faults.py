"""Bugs that other trainers have had under parallelism, and how a failing rank ends the job."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support import reference
from tests.support.jobs import ROOT, as_flags
from tests.support.scenarios import SCHEDULES, assert_same_training, full, full_rows, run_scenario
from torchtitan.data.loader import Loader
from torchtitan.models.layers import RMSNorm

SHORT = {"training.steps": 3}


@pytest.mark.parametrize(
    "scenario",
    [
        *("pp=2 unclipped", "ddp=2 fsdp=2", "tp=2", "fsdp=2 offload"),
        *full("ddp=4", "fsdp=4", "pp=2 ddp=2 ZBVZeroBubble", "fsdp=3 tp=2"),
    ],
)
def test_initial_weights_gradients_norms_and_replicas_are_right(jobs, scenario):
    job = run_scenario(jobs, scenario, SHORT)
    assert_same_training(jobs, job)
    rows = [row for weight in job.whole("initial").values() if weight.ndim == 2 for row in weight[:, :8].tolist()]
    assert len(set(map(tuple, rows))) == len(rows), "two shards or layers have identical initial values"


@pytest.mark.parametrize("scenario", ["pp=2", "pp=2 Interleaved1F1B"])
def test_stages_clip_by_the_whole_models_norm(jobs, scenario):
    job = run_scenario(jobs, scenario, {"training.max_norm": 0.01, "training.steps": 1})
    oracle = jobs.baseline(job.values)[1]
    clipped = {name: moment / 0.1 for name, moment in job.whole("exp_avg").items()}
    expected = {name: gradient * 0.01 / oracle.norms[0] for name, gradient in oracle.gradients.items()}
    torch.testing.assert_close(clipped, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("schedule", [SCHEDULES[-1], *full(*SCHEDULES[:-1])])
def test_four_pipeline_ranks_do_not_stall(jobs, schedule):
    assert_same_training(jobs, run_scenario(jobs, f"pp=4 {schedule}", SHORT | {"model.n_layers": 7}))


def print_linear_types():
    def report(module, inputs, output):
        if isinstance(module, nn.Linear) and output.ndim:
            print("linear", output.dtype)

    nn.modules.module.register_module_forward_hook(report)


@pytest.mark.parametrize("scenario", ["single", "tp=2", "pp=2", *full("ddp=2", "cp=2")])
def test_mixed_precision_is_honoured_in_every_layout(jobs, scenario):
    job = run_scenario(jobs, f"{scenario} bf16", {"training.steps": 1}, prepare=print_linear_types)
    assert {line for line in job.output.splitlines() if line.startswith("linear")} == {"linear torch.bfloat16"}
    assert {weight.dtype for weight in job.whole("weights").values()} == {torch.float32}


def mask_labels_unevenly():
    next_batch = Loader.next_batch

    def masked(loader):
        batch = next_batch(loader)
        for labels, row in zip(batch.labels, loader.rows, strict=True):
            labels[(1, 5, 11, 16)[row] :] = -100
        return batch

    Loader.next_batch = masked


@pytest.mark.parametrize("scenario", ["fsdp=2", *full("fsdp=2 tp=2", "ddp=2 cp=2 early")])
def test_unequal_counts_of_valid_tokens_weigh_each_token_equally(jobs, scenario):
    sizes = SHORT | {"training.global_batch_size": 4, "training.local_batch_size": 1}
    job = run_scenario(jobs, scenario, sizes, prepare=mask_labels_unevenly)
    assert (job.batches[0][1] != -100).sum() == 33
    oracle = reference.train(job.whole("initial"), job.batches, job.values)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-5)
    torch.testing.assert_close(job.whole("gradients"), oracle.gradients, rtol=0, atol=1e-6)


class NormInPieces(torch.autograd.Function):
    """As a fused kernel, one node with several outputs: the first gets no gradient, and the others do."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        ctx.mark_non_differentiable(scale)
        return scale, *(piece.clone() for piece in (x * scale * weight).tensor_split([20], -1))

    @staticmethod
    def backward(ctx, _, *pieces):
        x, weight, scale = ctx.saved_tensors
        gradient, normed = torch.cat(pieces, -1), x * scale
        inner = gradient * weight
        return (inner - normed * (inner * normed).mean(-1, keepdim=True)) * scale, (gradient * normed).sum((0, 1))


def use_norm_in_pieces():
    RMSNorm.forward = lambda self, x: torch.cat(NormInPieces.apply(x, self.weight)[1:], -1)


@pytest.mark.parametrize(
    "scenario", ["pp=2 ZBVZeroBubble early", *full("pp=2 InterleavedZeroBubble", "pp=2 DualPipeV")]
)
def test_a_split_backward_passes_through_nodes_with_several_outputs(jobs, scenario):
    job = run_scenario(jobs, scenario, SHORT, prepare=use_norm_in_pieces)
    assert "does not split backward" not in job.output
    assert_same_training(jobs, job)


SABOTAGE = """
import itertools, os, signal, sys
from torchtitan import train
from torchtitan.parallel.executor import Executor
real, earlier_steps = Executor._model_inputs, itertools.count()
def model_inputs(executor, batch):
    if os.environ["RANK"] == "1" and next(earlier_steps):
        {failure}
    return real(executor, batch)
Executor._model_inputs = model_inputs
sys.exit(train.main(sys.argv[1:]))
"""


PIPELINE, SHARDED = {"parallelism.pipeline_parallel_degree": 2}, {"training.local_batch_size": 12}
NO_ANSWER = "error: Another rank did not answer", "comm.train_timeout_seconds = 3"


@pytest.mark.parametrize(
    ("failure", "layout", "status", "first_line", "cause"),
    [
        ("raise ValueError('bad luck')", PIPELINE, 1, "error: Rank 1 failed.", "ValueError: bad luck"),
        *full_rows(("os.kill(os.getpid(), signal.SIGKILL)", PIPELINE, 137, "error: Rank 1 was killed by SIGKILL", "")),
        ("os.kill(os.getpid(), signal.SIGSTOP)", PIPELINE, 1, *NO_ANSWER),
        *full_rows(("os.kill(os.getpid(), signal.SIGSTOP)", SHARDED, 1, *NO_ANSWER)),
    ],
)
@pytest.mark.not_on_mock("it has no NCCL watchdog")
def test_one_ranks_failure_in_mid_step_ends_the_job_and_is_shown_first(
    jobs, failure, layout, status, first_line, cause
):
    values = jobs.values(layout | {"comm.train_timeout_seconds": 3})
    rank = [sys.executable, "-c", SABOTAGE.format(failure=failure), *as_flags(values)]
    script = f"import sys; from torchtitan.distributed.launcher import launch; sys.exit(launch({rank!r}, 2))"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert result.returncode == status
    assert result.stderr.startswith(first_line) and re.search(cause, result.stderr, re.IGNORECASE)


INIT_405B = """
import sys, torch, torch.distributed as dist
from torchtitan._compat.process_groups import start_fake_group
from torchtitan.build import build_model, build_parts, materialize
from torchtitan.config.manager import load_config
from torchtitan.distributed.device import peak_memory_gib
from torchtitan.distributed.world import World
from torchtitan.plan import make_plan
from torchtitan.run import Run
config = load_config(sys.argv[1:])
shape, cpu = Run(config).shape, torch.device("cpu")
plan = make_plan(config, shape, 512)
start_fake_group(301, 512)
world, model = World(plan.layout, cpu, config.comm), build_model(config, shape, cpu)
parts, before = build_parts(config, plan, model, world), peak_memory_gib(cpu)
materialize(parts, config, cpu, 0)
pieces = [weight.to_local() for weight in parts[0].parameters()]
assert all(0 < piece.abs().max() < 7 for piece in pieces)
print(peak_memory_gib(cpu) - before - sum(piece.nbytes for piece in pieces) / 2**30)
"""


@pytest.mark.parametrize("layers", full(2, 126))
def test_a_rank_of_405b_initializes_its_shards_with_little_extra_memory(layers):
    flags = ["--model.flavor=405B", f"--model.n_layers={layers}", "--parallelism.tensor_parallel_degree=8"]
    result = subprocess.run([sys.executable, "-c", INIT_405B, *flags], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.3  # GiB; a whole wq is 1.0, a whole w1 is 3.25, and the embedding 7.8
