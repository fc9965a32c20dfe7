"""One parameter as the optimizer sees it, and the three things done to it: update, and the two halves of an undo."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan.distributed.shards import local_ranges, local_shard, replicated_axes
from torchtitan.errors import UserError
from torchtitan.optim.rules.base import State, UpdateRule

SMALLEST_FACTOR = 1 / torch.finfo(torch.float32).max  # a fused kernel takes the inverse, as a float32


@dataclass(eq=False)
class Weight:
    name: str
    parameter: nn.Parameter
    group: dict[str, Any]  # its parameter group: lr, and the options of the rule
    rule: UpdateRule
    index: int = 0  # among this rank's weights
    on_two_stages: bool = False  # tied, in a pipeline
    is_second_copy: bool = False  # the last stage's copy of such a weight
    stage_group: dist.ProcessGroup | None = None  # the ranks that share it, if its rule needs the whole matrix

    def __post_init__(self) -> None:
        replicas = replicated_axes(self.parameter)
        self.is_first_replica = not any(replicas.values())
        self.is_counted = self.is_first_replica and not self.is_second_copy  # these shards make up the model once
        # Data-parallel replicas see the same gradients in the same order; these other copies do not.
        self.is_replicated_over_tp_or_pp = "tensor" in replicas or self.on_two_stages
        # Made now and not at the first step, so that it can be saved and loaded as it is.
        self.state: State = MappingProxyType(self.fresh_state())
        self.local_state: State = MappingProxyType({key: local_shard(tensor) for key, tensor in self.state.items()})
        self.step = self.state["step"]

    @torch.no_grad()
    def fresh_state(self) -> dict[str, Tensor]:
        weight = self.parameter.detach()
        state = {"step": torch.zeros((), device=weight.device), **self.rule.make_state(weight, self.group)}
        for key, tensor in state.items():
            is_like_the_weight = type(tensor) is type(weight) and tensor.shape == weight.shape
            if tensor.ndim and not (is_like_the_weight or self.rule.needs_whole_matrix):
                raise UserError(
                    f"{self.group['name']}'s {key} must be a scalar or be made with torch.zeros_like(weight), so that "
                    "it is sharded as the weight is. Other shapes need needs_whole_matrix = True."
                )
        return state

    def __getattr__(self, key: str) -> Any:
        """This rank's shard of a state tensor, such as weight.exp_avg."""
        if key == "has_unlike_twin":  # the released name
            return self.is_replicated_over_tp_or_pp
        if key not in vars(self).get("local_state", ()):
            raise AttributeError(f"neither a Weight nor its state has {key!r}")
        return self.local_state[key]

    @property
    def block(self) -> str:
        """The top-level module that holds it, such as layers.3."""
        return ".".join(self.name.split(".")[: 2 if self.name.startswith("layers.") else 1])

    @property
    def values(self) -> Tensor:
        """This rank's shard. Not cached: FSDP moves it into padded or pinned memory at its first forward."""
        return local_shard(self.parameter)

    @contextmanager
    def as_its_rule_needs(self, *gradients: Tensor) -> Iterator[tuple[Tensor, State, list[Tensor]]]:
        """The values, state and gradients as shards, or whole. Whole tensors are collective, and are written back."""
        if self.stage_group is None:
            yield self.values, self.local_state, list(gradients)
            return
        own = tuple(slice(span.start, span.stop) for span in local_ranges(self.parameter))

        def gathered(shard: Tensor) -> Tensor:
            # A sum of shards padded with zeros, as DTensor misplaces those that FSDP and TP both cut unevenly.
            whole = shard.new_zeros(self.parameter.shape)
            if self.is_first_replica:
                whole[own] = shard
            dist.all_reduce(whole, group=self.stage_group)
            return whole

        sharded = [key for key, tensor in self.state.items() if type(tensor) is not Tensor]
        values, state = gathered(self.values), {key: gathered(self.local_state[key]) for key in sharded}
        yield values, MappingProxyType({**self.local_state, **state}), list(map(gathered, gradients))
        self.values.copy_(values[own])
        for key in sharded:
            self.local_state[key].copy_(state[key][own])


Gradients = Mapping[Weight, Tensor]


@torch.no_grad()
def update(
    gradients: Gradients, factor: float = 1.0, found_inf: Tensor | None = None, *, unless: Tensor | None = None
) -> None:
    """Step the weights with their gradients times `factor`. A factor other than 1 may overwrite the gradients.

    `found_inf`, a float32 zero or one, declines the update without the host having to look. `unless` is the same.
    """
    by_group: dict[int, dict[Weight, Tensor]] = {}
    for weight, gradient in gradients.items():
        by_group.setdefault(id(weight.group), {})[weight] = gradient
    for of_group in by_group.values():
        next(iter(of_group)).rule.apply(of_group, factor, unless if found_inf is None else found_inf)


@torch.no_grad()
def undo_weight(weight: Weight, step: int) -> None:
    with weight.as_its_rule_needs() as (values, state, _):
        weight.rule.undo_weight(values, state, weight.group, step)


@torch.no_grad()
def undo_state(weight: Weight, gradient: Tensor, step: int) -> None:
    """After undo_weight."""
    with weight.as_its_rule_needs(gradient) as (values, state, (seen,)):
        weight.rule.undo_state(values, seen, state, weight.group, step)
    weight.step.sub_(1)
