"""One step of one rank's real code on fake tensors, which checks a large job on a small machine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan._compat.memory_tracker import tracking_memory
from torchtitan._compat.process_groups import fake_tensors, start_fake_group
from torchtitan._compat.settings import restoring_settings
from torchtitan._compat.tracing import NEEDS_VALUES, GroupedProductsOfAnyType, fused_norms, reading_ones
from torchtitan.batch import Batch
from torchtitan.build import build_executor, build_model, build_parts, materialize
from torchtitan.config.schema import Config
from torchtitan.distributed.world import World
from torchtitan.errors import UserError
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.groups import ParamGroups
from torchtitan.run import Run
from torchtitan.utils.files import GIB
from torchtitan.utils.log import logger


class _FakeWorld(World):
    def read(self, values: Tensor) -> list[float]:
        """With a norm of zero, the step counts as one that does not clip."""
        return [0.0] * len(values)


@contextmanager
def _without_values(groups: ParamGroups) -> Iterator[None]:
    """Fake tensors. An update rule may read numbers, such as its step count; a model may not."""
    with ExitStack() as stack:
        for rule in {group.rule for group in groups.all}:
            for method in ("make_state", "apply"):
                stack.enter_context(patch.object(rule, method, reading_ones()(getattr(rule, method))))
        stack.enter_context(fake_tensors())
        stack.enter_context(GroupedProductsOfAnyType())
        stack.enter_context(fused_norms())
        try:
            yield
        except NEEDS_VALUES as error:
            raise UserError(
                f"The dry run's tensors hold no values, and the model or the update rule needs them for {error.func}."
            ) from error


@restoring_settings()
def dry_run(config: Config, rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise UserError(f"RANK is {rank}, but the world size (NGPU) is {world_size}.")
    # On the CPU even where there is a GPU, whose attention kernels cannot take fake tensors; but sized as for one.
    training = config.training
    as_on_a_gpu = {"training.mixed_precision_param": training.compute_dtype("cuda")}
    config = config.with_values(as_on_a_gpu | {"training.loss_chunk_tokens": training.chunk_tokens("cuda")})
    run = Run(config)
    config, shape, plan, device = run.config, run.shape, run.plan(world_size, "cuda"), torch.device("cpu")
    logger.info(f"Dry run of rank {rank} of {world_size}: {plan.layout.describe()}. No data or checkpoint is opened.")
    logger.info(f"Clipping: {plan.clipping.description}")
    for notice in plan.stages.notices():
        logger.warning(notice)
    if plan.layout.expert > 1:
        logger.info("The dry run takes the routing to be even. A rank with busier experts needs more memory.")
    if config.compile.enable:
        logger.info("Fake tensors cannot run compiled code, so the dry run leaves out compile.enable.")
        config = config.with_values({"compile.enable": False})
    start_fake_group(rank, world_size)
    try:
        world = _FakeWorld(plan.layout, device, config.comm)
        model = build_model(config, shape, device)
        parts = build_parts(config, plan, model, world)
        groups = ParamGroups(config)  # a user's rule is tried here, on real tensors
        with _without_values(groups), tracking_memory() as memory:
            materialize(parts, config, device, seed=None)
            executor = build_executor(config, plan, parts, world)
            on_one_thread = config.with_values({"training.enable_cpu_offload": False}).training  # as fake tensors need
            optimizers = OptimizerContainer(parts, groups, on_one_thread, plan.clipping, world)
            rows = plan.layout.local_batch_size * min(2, plan.layout.accumulation_steps)
            tokens = torch.zeros(rows, plan.layout.seq_len, dtype=torch.long, device=device)
            batch = Batch(tokens, tokens, tokens if config.training.mask_documents else None)
            optimizers.step(lambda on_final: executor.forward_backward(batch, on_final))
            optimizers.close()
    finally:
        dist.destroy_process_group()
    own = sum(weight.values.numel() for weight in optimizers.weights.values())
    where = ", on the device and the host together" if training.enable_cpu_offload else ""
    logger.info(f"Peak memory: {memory.peak_bytes / GIB:,.4g} GiB of tensors on this rank{where}.")
    logger.info(f"The dry run passed: this rank stepped {own:,} of {model.parameter_count():,} parameters.")
