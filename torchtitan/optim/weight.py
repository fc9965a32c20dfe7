"""`Weight`, one parameter with its optimizer state, and what a route does to weights: update them, or undo that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan.distributed.shards import local_ranges, local_shard, replicated_axes
from torchtitan.errors import UserError
from torchtitan.optim.rounding import RandomBits
from torchtitan.optim.rules.base import State, UpdateRule

T = TypeVar("T")
MIN_CLIP_FACTOR = 1 / torch.finfo(torch.float32).max  # the fused Adam kernel takes its inverse, as a float32


@dataclass(eq=False)
class Weight:
    name: str
    parameter: nn.Parameter
    group: dict[str, Any]  # its parameter group: "lr", and the rule's options
    rule: UpdateRule
    index: int = 0  # among this rank's trainable weights
    seed: int = 0  # for stochastic rounding
    on_two_stages: bool = False  # a tied embedding, of which the first and the last pipeline stage each hold a copy
    is_second_copy: bool = False  # the last stage's copy of that weight
    stage_group: dist.ProcessGroup | None = None  # the ranks that share it, if its rule needs the whole matrix
    on_update: Callable[["Weight", Tensor], None] | None = None  # gets old − new values of the local shard

    def __post_init__(self) -> None:
        replica_index = replicated_axes(self.parameter)
        self.is_first_replica = not any(replica_index.values())
        # Over all ranks, the shards for which this is true contain each element of the model exactly once.
        self.is_counted = self.is_first_replica and not self.is_second_copy
        # Data-parallel replicas see the same gradients in the same order. Replicas over TP or PP do not.
        self.is_replicated_over_tp_or_pp = "tensor" in replica_index or self.on_two_stages
        # The state is created now and not at the first step, so that a checkpoint can be loaded into it.
        self.state: State = MappingProxyType(self.initial_state())
        self.local_state: State = MappingProxyType({key: local_shard(tensor) for key, tensor in self.state.items()})
        self.step = self.state["step"]

    @torch.no_grad()
    def initial_state(self) -> dict[str, Tensor]:
        """New optimizer state, which a rule may derive from the weight's current values."""
        weight = self.parameter.detach()
        state = {"step": torch.zeros((), device=weight.device), **self.rule.make_state(weight, self.group)}
        for key, tensor in state.items():
            is_like_weight = type(tensor) is type(weight) and tensor.shape == weight.shape
            if tensor.ndim and not (is_like_weight or self.rule.needs_whole_matrix):
                raise UserError(
                    f"{self.group['name']}'s {key} must be a scalar or be made with torch.zeros_like(weight), so that "
                    "it is sharded like the weight. Other shapes need needs_whole_matrix = True."
                )
            if isinstance(tensor, DTensor) and not is_like_weight:
                state[key] = tensor.full_tensor()  # state of another shape is replicated
        return state

    def __getattr__(self, key: str) -> Any:
        """This rank's shard of a state tensor, such as weight.exp_avg."""
        if key not in vars(self).get("local_state", ()):
            raise AttributeError(f"neither a Weight nor its state has {key!r}")
        return self.local_state[key]

    @property
    def has_unlike_twin(self) -> bool:
        """The former name of `is_replicated_over_tp_or_pp`, kept for users' routes."""
        return self.is_replicated_over_tp_or_pp

    @property
    def block(self) -> str:
        """The top-level module that holds the weight, such as layers.3 or output."""
        depth = 2 if self.name.startswith("layers.") else 1
        return ".".join(self.name.split(".")[:depth])

    @property
    def values(self) -> Tensor:
        """This rank's shard. Not cached, because FSDP moves it into padded or pinned memory in the first forward."""
        return local_shard(self.parameter)

    def random_bits(self, key: str = "") -> RandomBits | None:
        """This step's bits for rounding the values or state[key]. None unless that is bfloat16 and weight-shaped."""
        shard = self.local_state[key] if key else self.values
        if shard.dtype != torch.bfloat16 or shard.shape != self.values.shape:
            return None
        ranges = local_ranges(self.parameter)
        return RandomBits(f"{self.seed}/{self.name}/{key}", self.step, self.parameter.shape, ranges, shard.device)


Gradients = Mapping[Weight, Tensor]  # local shards


@torch.no_grad()
def update(
    gradients: Gradients, factor: float = 1.0, found_inf: Tensor | None = None, *, unless: Tensor | None = None
) -> None:
    """Steps the weights with their gradients times `factor`. A factor other than 1 may overwrite the gradients.

    `found_inf` is a float32 scalar, as in PyTorch's fused optimizers: if it is 1, the update is skipped without a host
    sync. `unless` is its former name, kept for users' routes.
    """
    if found_inf is None:
        found_inf = unless
    for rule, batch in _batches(gradients):
        old_values = {weight: weight.values.clone() for weight in batch if weight.on_update}
        rule.apply(batch, factor, found_inf)
        for weight in batch:
            if weight.on_update:
                weight.on_update(weight, old_values.pop(weight).sub_(weight.values))


@torch.no_grad()
def undo_weights(steps: Mapping[Weight, int]) -> None:
    """The first half of an undo: restores the values. `steps` holds the number of each weight's latest update."""
    for rule, batch in _batches(steps):
        rule.revert_weights(batch)


@torch.no_grad()
def undo_state(weight: Weight, gradient: Tensor, step: int) -> None:
    """The second half of an undo: restores the optimizer state, given the gradient of update number `step`."""
    weight.rule.revert_state(weight, gradient, step)
    weight.step.sub_(1)


def _batches(items: Mapping[Weight, T]) -> list[tuple[UpdateRule, dict[Weight, T]]]:
    """Splits weights by parameter group. Those with `on_update` are also split by block, to copy less at a time."""
    batches: dict[tuple[int, str], tuple[UpdateRule, dict[Weight, T]]] = {}
    for weight, item in items.items():
        key = id(weight.group), weight.block if weight.on_update else ""
        _, batch = batches.setdefault(key, (weight.rule, {}))
        batch[weight] = item
    return list(batches.values())
