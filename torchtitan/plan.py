"""How ranks divide a run's work, and the sizes that they cannot divide. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from torchtitan.config.checks import unregistered_names
from torchtitan.config.layout import (
    Layout,
    batch_problems,
    expert_problems,
    head_problems,
    resolve_layout,
    sequence_problems,
)
from torchtitan.config.schema import Config
from torchtitan.errors import refuse
from torchtitan.models.portability import export_problems
from torchtitan.models.shape import Shape
from torchtitan.parallel.stages import Stages, plan_stages

if TYPE_CHECKING:
    from torchtitan.optim.groups import ParamGroups
    from torchtitan.optim.guard import Clipping

_MAX_GEMM_GROUPS = 1023


@dataclass(frozen=True)
class Plan:
    """How the work is divided. The optimizer's part needs torch, so the launcher does not ask for it."""

    config: Config
    layout: Layout
    stages: Stages

    @cached_property
    def groups(self) -> "ParamGroups":
        from torchtitan.optim.groups import ParamGroups

        return ParamGroups(self.config)

    @cached_property
    def clipping(self) -> "Clipping":
        from torchtitan.optim.guard import decide_clipping

        return decide_clipping(self.groups, self.config.training, self.layout)


def make_plan(config: Config, shape: Shape, world_size: int, device_type: str = "cuda") -> Plan:
    layout = replace(resolve_layout(config, world_size), has_experts=shape.experts_in_a_layer > 0)
    refuse([*unregistered_names(config), *_size_problems(config, shape, layout)])
    if config.checkpoint.last_save_in_hf:
        name = config.model.name
        refuse(f"checkpoint.last_save_in_hf cannot export {name}: {why}" for why in export_problems(name, shape))
    stages = plan_stages(config, layout, shape, device_type)
    return Plan(config, layout, stages)


def gpu_problems(config: Config, shape: Shape, layout: Layout, *, has_conversations: bool = False) -> Iterator[str]:
    """What a CPU runs, and a GPU's kernels would refuse only in the first step."""
    tokens = layout.microbatch_size * layout.seq_len // layout.context
    if config.model.converters and not config.quantize.linear.float8.emulate and tokens % 16:
        yield (
            f"float8 needs a multiple of 16 tokens in a rank's microbatch, and training.seq_len = {layout.seq_len} "
            f"gives {tokens}. Make it a multiple of {16 * layout.context}."
        )
    experts_on_a_rank = shape.experts_in_a_layer // layout.expert
    if experts_on_a_rank > _MAX_GEMM_GROUPS and config.training.compute_dtype("cuda") == "bfloat16":
        yield (
            f"A GPU's grouped GEMM takes at most {_MAX_GEMM_GROUPS:,} experts, and each rank would compute "
            f"{experts_on_a_rank:,}. Raise parallelism.expert_parallel_degree, or lower model.n_experts."
        )
    gathers_keys = layout.context > 1 and config.parallelism.context_parallel_rotate_method != "alltoall"
    masks = {
        "training.mask_documents": config.training.mask_documents,
        "a source of conversations": has_conversations,
        "context parallelism by allgather": gathers_keys,
        "model.sliding_window": 0 < shape.sliding_window < max(layout.seq_len, config.validation.seq_len or 0),
    }
    feature = next((name for name, is_used in masks.items() if is_used), None)
    if feature and shape.head_dim < 16:
        yield (
            f"On a GPU, {feature} uses FlexAttention, which needs heads of size 16 or more, not {shape.head_dim}. "
            "Raise model.head_dim or model.dim, or lower model.n_heads."
        )


def _size_problems(config: Config, shape: Shape, layout: Layout) -> Iterator[str]:
    yield from shape.problems()
    yield from head_problems(config, layout, shape.n_heads, shape.n_kv_heads)
    yield from sequence_problems(config, layout, "training.seq_len", layout.seq_len)
    if config.validation.enable and config.validation.seq_len:
        yield from sequence_problems(config, layout, "validation.seq_len", config.validation.seq_len)
    yield from batch_problems(layout)
    yield from expert_problems(layout, shape.experts_in_a_layer)
    for name in ("vocab_size", "ffn_hidden_dim"):
        size = getattr(shape, name)
        if -(-size // layout.tensor) * (layout.tensor - 1) >= size:
            yield f"model.{name} = {size} leaves one of {layout.tensor} tensor-parallel ranks without a share."
