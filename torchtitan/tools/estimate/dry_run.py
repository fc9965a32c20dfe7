"""The dry run: one rank runs one real training step on fake tensors, to check a large job on a small machine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan._compat.process_groups import fake_tensors, start_fake_group
from torchtitan._compat.settings import restoring_settings, temporary_override
from torchtitan._compat.tracing import (
    DATA_DEPENDENT_ERRORS,
    AnyDtypeGroupedMM,
    fake_item_as_one,
    fused_norms,
    track_memory,
)
from torchtitan.batch import Batch
from torchtitan.build import build_executor, build_model, build_parts, materialize
from torchtitan.checkpoint.state import ModelState
from torchtitan.config.schema import Config
from torchtitan.distributed.world import World
from torchtitan.errors import UserError
from torchtitan.models.shape import Shape
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.ema import Ema
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.rules import adam
from torchtitan.plan import Plan
from torchtitan.run import Run
from torchtitan.utils.files import GIB
from torchtitan.utils.log import logger


@restoring_settings()
def dry_run(config: Config, rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise UserError(f"RANK is {rank}, but the world size (NGPU) is {world_size}.")
    # It always runs on the CPU, because a GPU's attention kernels do not accept fake tensors. It uses a GPU's defaults.
    gpu_defaults = {
        "training.mixed_precision_param": config.training.compute_dtype("cuda"),
        "training.loss_chunk_tokens": config.training.chunk_tokens("cuda"),
    }
    run = Run(config.with_values(gpu_defaults))
    config = run.config
    plan = run.plan(world_size, "cuda")
    plan = plan.with_batch_size(max(plan.batch_sizes))

    logger.info(f"Dry run of rank {rank} of {world_size}: {plan.layout.describe()}. No data or checkpoint is opened.")
    logger.info(f"Clipping: {plan.clipping.description}")
    for notice in plan.stages.notices():
        logger.warning(notice)
    if plan.layout.expert > 1:
        logger.info("The dry run assumes that routing is balanced. A rank with busier experts needs more memory.")
    if config.compile.enable:
        logger.info("Fake tensors cannot run compiled code, so the dry run ignores compile.enable.")
        config = config.with_values({"compile.enable": False})

    start_fake_group(rank, world_size)
    try:
        _run_step(config, run.shape, plan)
    finally:
        dist.destroy_process_group()


def _run_step(config: Config, shape: Shape, plan: Plan) -> None:
    layout, device = plan.layout, torch.device("cpu")
    world = _FakeWorld(layout, device, config.comm)
    model = build_model(config, shape, device)
    parts = build_parts(config, plan, model, world)
    groups = ParamGroups(config)  # this tests a plugin's update rule, which needs real tensors
    with _faking_tensors(groups), track_memory() as memory:
        materialize(parts, config, device, seed=None)
        executor = build_executor(config, plan, parts, world)
        # With offload, the optimizer would step on a worker thread, and fake tensors work only on this one.
        without_offload = config.with_values({"training.enable_cpu_offload": False}).training
        optimizers = OptimizerContainer(parts, groups, without_offload, plan.clipping, world)
        ema = Ema(ModelState(parts), config.ema.decay) if config.ema.decay else None
        rows = layout.local_batch_size * min(2, layout.accumulation_steps)  # later passes need no more memory
        tokens = torch.zeros(rows, layout.seq_len, dtype=torch.long, device=device)
        batch = Batch(tokens, tokens, tokens if config.training.mask_documents else None)
        optimizers.step(lambda on_final: executor.forward_backward(batch, on_final))
        if ema:
            ema.update()
        optimizers.close()

    stepped = sum(weight.values.numel() for weight in optimizers.weights.values())
    where = ", on the device and the host together" if config.training.enable_cpu_offload else ""
    logger.info(f"Peak memory: {memory.peak_bytes / GIB:,.4g} GiB of tensors on this rank{where}.")
    logger.info(f"The dry run passed: this rank stepped {stepped:,} of {model.parameter_count():,} parameters.")


class _FakeWorld(World):
    def read(self, values: Tensor) -> list[float]:
        """Returns zeros. The gradient norm is then zero, so the step is not clipped."""
        return [0.0] * len(values)


@contextmanager
def _faking_tensors(groups: ParamGroups) -> Iterator[None]:
    """Makes new tensors fake. An update rule that reads a value, such as its step count, gets 1; a model, an error."""
    with ExitStack() as stack:
        for rule in {group.rule for group in groups.all}:
            for method in ("make_state", "apply"):
                stack.enter_context(temporary_override(rule, method, fake_item_as_one()(getattr(rule, method))))
        # A GPU's chunks, of which an 8B model has hundreds. The CPU's would be 60,000, and take minutes to trace.
        stack.enter_context(temporary_override(adam, "CPU_CHUNK_SIZE", adam.LARGE_CHUNK_SIZE))
        stack.enter_context(fake_tensors())
        stack.enter_context(AnyDtypeGroupedMM())
        stack.enter_context(fused_norms())
        try:
            yield
        except DATA_DEPENDENT_ERRORS as error:
            raise UserError(
                f"The dry run's tensors hold no values, and the model or the update rule needs them for {error.func}."
            ) from error
