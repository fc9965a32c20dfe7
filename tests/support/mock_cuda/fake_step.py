"""Counts one step of rank 0 at full width, on fake CUDA tensors and a fake process group.

It needs a process of its own, with the mock device and Triton.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

from tests.support.mock_cuda import sm90, streams
from tests.support.mock_cuda.counting import bytes_of, counting
from torchtitan._compat.process_groups import fake_tensors, start_fake_group
from torchtitan._compat.settings import restoring_settings
from torchtitan.batch import Batch
from torchtitan.build import build_executor, build_model, build_parts, materialize
from torchtitan.distributed.world import World
from torchtitan.models.registry import resolve_shape
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.weight import undo_state, undo_weights
from torchtitan.plan import make_plan

GPU = torch.device("cuda", 0)
LATER_STEP = 7  # what the host reads as a weight's step count: undoing the first step is a shortcut


class WorldWithNorm(World):
    """Fake tensors hold no values, so the step's gradient norm is given."""

    norm = 0.0

    def read(self, values):
        return [self.norm] + [0.0] * (len(values) - 1)


def cudnn_attention(queries, keys, values, mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    kernel = torch.ops.aten._scaled_dot_product_cudnn_attention
    return kernel(queries, keys, values, mask, True, 0.0, is_causal, scale=scale)[0]


@contextmanager
def as_on_a_gpu(counter):
    """The CPU build would pick unfused attention and RMSNorm, and fake tensors cannot be read."""
    rms_norm = F.rms_norm

    class FusedRMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            counter.add("kernel", "rms_norm", 2 * bytes_of(x))
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx, gradient):
            counter.add("kernel", "rms_norm_backward", 3 * bytes_of(gradient))
            return tuple(map(torch.empty_like, ctx.saved_tensors))

    def fused_rms_norm(x, shape, weight, eps):
        is_eager = not torch.compiler.is_compiling() and isinstance(x, FakeTensor)
        return FusedRMSNorm.apply(x, weight) if is_eager else rms_norm(x, shape, weight, eps)

    def read_step_counts(tensor):
        counter.add("sync", "tolist")
        return [LATER_STEP] * len(tensor)

    with (
        patch.object(F, "scaled_dot_product_attention", cudnn_attention),
        patch.object(F, "rms_norm", fused_rms_norm),
        patch.object(FakeTensor, "tolist", read_step_counts),
        patch.object(sm90, "on_launch", counter.add_triton_kernel),
        patch.object(sm90, "builds_binaries", False),
    ):
        yield


class FakeRank:
    def __init__(self, config, world_size, stack, change_model):
        shape = resolve_shape(config.model, None)
        plan = make_plan(config, shape, world_size)
        start_fake_group(0, world_size)
        stack.callback(dist.destroy_process_group)
        self.world = WorldWithNorm(plan.layout, GPU, config.comm)
        model = build_model(config, shape, GPU)
        change_model(model)
        parts, groups = build_parts(config, plan, model, self.world), plan.groups
        stack.enter_context(fake_tensors())
        self.counter = stack.enter_context(counting())
        stack.enter_context(as_on_a_gpu(self.counter))
        materialize(parts, config, GPU, seed=None)
        self.executor = build_executor(config, plan, parts, self.world)
        self.optimizers = OptimizerContainer(parts, groups, config.training, plan.clipping, self.world)
        rows = plan.layout.local_batch_size * plan.layout.accumulation_steps
        tokens = torch.zeros(rows, plan.layout.seq_len, dtype=torch.long, device=GPU)
        self.batch = Batch(tokens, tokens)

    def count(self, work):
        """The work of the second call, as the first one compiles and sets up."""
        work()
        self.counter.work, streams.compute_waits = [], []
        work()
        return list(self.counter.work)

    def step(self, *, clips=False):
        """With `clips`, the norm turns out too large only after every weight has stepped."""
        self.world.norm = 1e9 if clips else 0.0
        self.optimizers.step(lambda on_final: self.executor.forward_backward(self.batch, on_final))

    def forward_backward(self):
        self.executor.forward_backward(self.batch, lambda weight: setattr(weight, "grad", None))


@contextmanager
def fake_rank(config, world_size, change_model=lambda model: None):
    with restoring_settings(), ExitStack() as stack:
        yield FakeRank(config, world_size, stack, change_model)


class ExpertsAlone(torch.nn.Module):
    def forward(self, x, rotations, attend):
        return self.moe(x)


def keep_only_experts(model):
    """Makes each block its mixture of experts alone: the router, the dispatch, the experts and the combine."""
    for block in model.layers.values():
        del block.attention, block.attention_norm, block.ffn_norm
        block.__class__ = ExpertsAlone


def undo(rank):
    """Takes an update out of every weight and its state."""
    weights = rank.optimizers.weights.values()
    undo_weights(dict.fromkeys(weights, LATER_STEP))
    for weight in weights:
        undo_state(weight, torch.empty_like(weight.values), LATER_STEP)
