"""The plan of a run: its layout, pipeline stages and clipping, checked against the model's sizes. Imports no torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from torchtitan.config.checks import unregistered_names
from torchtitan.config.layout import Layout, resolve_layout
from torchtitan.config.schema import Config, ParallelismConfig, TrainingConfig
from torchtitan.errors import nearest_multiples, nearest_values, refuse
from torchtitan.models.registry import export_problems
from torchtitan.models.shape import Shape
from torchtitan.parallel.stages import Stages, plan_stages

if TYPE_CHECKING:
    from torchtitan.optim.clipping.routes import Clipping
    from torchtitan.optim.groups import ParamGroups

_MAX_GEMM_GROUPS = 1023
_MIN_FLEX_HEAD_DIM = 16


@dataclass(frozen=True)
class Plan:
    """`groups` and `clipping` import torch, so they are computed on first use. The launcher never uses them."""

    config: Config
    layout: Layout
    stages: Stages
    batch_sizes: Sequence[int]  # the global batch sizes that the run has yet to use

    def with_batch_size(self, global_batch_size: int) -> "Plan":
        """The plan of the steps to which a batch schedule gives this size."""
        return replace(self, layout=replace(self.layout, global_batch_size=global_batch_size))

    @cached_property
    def groups(self) -> "ParamGroups":
        from torchtitan.optim.groups import ParamGroups

        return ParamGroups(self.config)

    @cached_property
    def clipping(self) -> "Clipping":
        from torchtitan.optim.clipping.routes import decide_clipping

        return decide_clipping(self.groups, self.config.training, self.layout)


def make_plan(
    config: Config, shape: Shape, world_size: int, device_type: str = "cuda", batch_sizes: Sequence[int] = ()
) -> Plan:
    """If the layout does not fit the model or the batch, raises one error that lists all the problems.

    `batch_sizes` are those that a resumed run has yet to use. By default, they are all that the config gives.
    """
    layout = replace(resolve_layout(config, world_size), has_experts=shape.experts_in_a_layer > 0)
    scheduled_sizes = [entry.global_batch_size for entry in config.training.batch_schedule]
    batch_sizes = batch_sizes or scheduled_sizes or [layout.global_batch_size]
    problems = [*_size_problems(config, shape, layout), *batch_problems(config.training, layout, batch_sizes)]
    refuse([*unregistered_names(config), *problems])
    if config.checkpoint.last_save_in_hf:
        name = config.model.name
        refuse(f"checkpoint.last_save_in_hf cannot export {name}: {why}" for why in export_problems(name, shape))
    return Plan(config, layout, plan_stages(config, layout, shape, device_type), batch_sizes)


def gpu_problems(config: Config, shape: Shape, layout: Layout, *, has_conversations: bool = False) -> Iterator[str]:
    """The sizes that work on a CPU, but that a GPU's kernels would reject in the first step."""
    tokens = layout.microbatch_size * layout.seq_len // layout.context
    if config.model.converters and not config.quantize.linear.float8.emulate and tokens % 16:
        yield (
            f"float8 needs a multiple of 16 tokens in a rank's microbatch, and training.seq_len = {layout.seq_len} "
            f"gives {tokens}. Make it a multiple of {16 * layout.context}."
        )

    local_experts = shape.experts_in_a_layer // layout.expert
    if local_experts > _MAX_GEMM_GROUPS and config.training.compute_dtype("cuda") == "bfloat16":
        yield (
            f"A GPU's grouped GEMM takes at most {_MAX_GEMM_GROUPS:,} experts, and each rank would compute "
            f"{local_experts:,}. Raise parallelism.expert_parallel_degree, or lower model.n_experts."
        )

    gathers_keys = layout.context > 1 and config.parallelism.context_parallel_rotate_method != "alltoall"
    features_with_masks = {
        "training.mask_documents": config.training.mask_documents,
        "a source of conversations": has_conversations,
        "context parallelism by allgather": gathers_keys,
        "model.sliding_window": 0 < shape.sliding_window < max(layout.seq_len, config.validation.seq_len or 0),
    }
    feature = next((name for name, is_used in features_with_masks.items() if is_used), None)
    head_dim = min(shape.head_dim, shape.value_head_dim)
    if feature and head_dim < _MIN_FLEX_HEAD_DIM:
        yield (
            f"On a GPU, {feature} uses FlexAttention, which needs heads of size {_MIN_FLEX_HEAD_DIM} or more, not "
            f"{head_dim}. Raise model.head_dim or model.dim, or lower model.n_heads."
        )


def _size_problems(config: Config, shape: Shape, layout: Layout) -> Iterator[str]:
    yield from shape.problems()
    yield from _head_problems(config.parallelism, layout, shape)
    yield from _sequence_problems(config.parallelism, layout, "training.seq_len", layout.seq_len)
    if (config.validation.enable or config.validation.tasks) and config.validation.seq_len:
        yield from _sequence_problems(config.parallelism, layout, "validation.seq_len", config.validation.seq_len)
    yield from _expert_problems(layout, shape.experts_in_a_layer)
    for name in ("vocab_size", "ffn_hidden_dim"):
        size = getattr(shape, name)
        shard_size = -(-size // layout.tensor)  # rounded up, as torch.chunk does
        if shard_size * (layout.tensor - 1) >= size:
            yield f"model.{name} = {size} leaves one of {layout.tensor} tensor-parallel ranks with an empty shard."


def _head_problems(parallelism: ParallelismConfig, layout: Layout, shape: Shape) -> Iterator[str]:
    if shape.n_kv_heads % layout.tensor:
        yield (
            f"parallelism.tensor_parallel_degree = {layout.tensor} must divide the model's {shape.n_heads} heads "
            f"and {shape.n_kv_heads} KV heads. " + nearest_values(layout.tensor, lambda n: shape.n_kv_heads % n == 0)
        )
    elif parallelism.context_parallel_rotate_method == "alltoall":
        heads = shape.n_heads // layout.tensor
        if heads % layout.context:
            yield (
                f"With alltoall, parallelism.context_parallel_degree = {layout.context} must divide a rank's "
                f"{heads} heads. {nearest_values(layout.context, lambda n: heads % n == 0)} "
                'context_parallel_rotate_method = "allgather" works with any degree.'
            )


def _sequence_problems(parallelism: ParallelismConfig, layout: Layout, key: str, seq_len: int) -> Iterator[str]:
    """CP splits the sequence, with two chunks for each rank if it balances the load. TP splits it further."""
    is_balanced = layout.context > 1 and parallelism.context_parallel_load_balancer != "none"
    multiple = layout.context * math.lcm(layout.tensor, 2 if is_balanced else 1)
    if seq_len % multiple:
        yield (
            f"{key} = {seq_len} must be a multiple of {multiple} to split evenly under {layout.describe()}. "
            + nearest_multiples(seq_len, multiple)
        )


def batch_problems(training: TrainingConfig, layout: Layout, batch_sizes: Sequence[int]) -> Iterator[str]:
    """Only the number of accumulation steps varies, so each global batch must consist of whole local batches."""
    local_size, data_ranks = layout.local_batch_size, layout.data
    key = "training.batch_schedule: global_batch_size" if training.batch_schedule else "training.global_batch_size"
    common = math.gcd(*batch_sizes)
    if misfits := [size for size in batch_sizes if size % (local_size * data_ranks)]:
        other_fix = ""
        if common % data_ranks == 0:
            smaller = max(size for size in range(1, local_size) if common % (size * data_ranks) == 0)
            other_fix = f" To keep it, set training.local_batch_size = {smaller}."
        for size in misfits:
            yield (
                f"{key} = {size} is not a multiple of local_batch_size {local_size} × {data_ranks} data-parallel "
                f"ranks. {nearest_multiples(size, local_size * data_ranks)}{other_fix}"
            )
    if local_size % layout.microbatch_size:
        yield (
            f"parallelism.pipeline_parallel_microbatch_size = {layout.microbatch_size} does not divide "
            f"training.local_batch_size = {local_size}. "
            + nearest_values(layout.microbatch_size, lambda size: local_size % size == 0)
        )


def _expert_problems(layout: Layout, n_experts: int) -> Iterator[str]:
    degree = layout.expert
    ranks = layout.weight_shards * layout.tensor
    setting = f"parallelism.expert_parallel_degree = {degree}"
    if degree > 1 and not n_experts:
        yield f"{setting}, but the model has no experts. Set it to 1."
    elif n_experts % degree or ranks % degree:
        yield (
            f"{setting} must divide both the {n_experts} experts and the {ranks} ranks of FSDP × CP × TP, as it adds "
            "no ranks. " + nearest_values(degree, lambda other: n_experts % other == 0 and ranks % other == 0)
        )
