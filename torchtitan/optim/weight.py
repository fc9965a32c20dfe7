"""One parameter as the optimizer sees it, and the three things done to it: update, and the two halves of an undo."""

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
SMALLEST_FACTOR = 1 / torch.finfo(torch.float32).max  # a fused kernel takes the inverse, as a float32


@dataclass(eq=False)
class Weight:
    name: str
    parameter: nn.Parameter
    group: dict[str, Any]  # its parameter group: lr, and the options of the rule
    rule: UpdateRule
    index: int = 0  # among this rank's weights
    seed: int = 0  # for stochastic rounding
    on_two_stages: bool = False  # tied, in a pipeline
    is_second_copy: bool = False  # the last stage's copy of such a weight
    stage_group: dist.ProcessGroup | None = None  # the ranks that share it, if its rule needs the whole matrix
    on_change: Callable[["Weight", Tensor], None] | None = None  # gets what each update takes from this rank's shard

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
            if isinstance(tensor, DTensor) and not is_like_the_weight:
                state[key] = tensor.full_tensor()  # state of another shape is whole on every rank
        return state

    def __getattr__(self, key: str) -> Any:
        """This rank's shard of a state tensor, such as weight.exp_avg."""
        if key not in vars(self).get("local_state", ()):
            raise AttributeError(f"neither a Weight nor its state has {key!r}")
        return self.local_state[key]

    @property
    def has_unlike_twin(self) -> bool:
        """The older name of is_replicated_over_tp_or_pp."""
        return self.is_replicated_over_tp_or_pp

    @property
    def block(self) -> str:
        """The top-level module that holds it, such as layers.3."""
        return ".".join(self.name.split(".")[: 2 if self.name.startswith("layers.") else 1])

    @property
    def values(self) -> Tensor:
        """This rank's shard. Not cached: FSDP moves it into padded or pinned memory at its first forward."""
        return local_shard(self.parameter)

    def random_bits(self, key: str = "") -> RandomBits | None:
        """For rounding this step's values, or a state tensor of the same shape. None where that is float32."""
        shard = self.local_state[key] if key else self.values
        if shard.dtype != torch.bfloat16 or shard.shape != self.values.shape:
            return None
        ranges = local_ranges(self.parameter)
        return RandomBits(f"{self.seed}/{self.name}/{key}", self.step, self.parameter.shape, ranges, shard.device)


Gradients = Mapping[Weight, Tensor]


@torch.no_grad()
def update(
    gradients: Gradients, factor: float = 1.0, found_inf: Tensor | None = None, *, unless: Tensor | None = None
) -> None:
    """Step the weights with their gradients times `factor`. A factor other than 1 may overwrite the gradients.

    `found_inf`, a float32 zero or one, declines the update without the host having to look.
    `unless` is its older name.
    """
    for of_group in _by_group(gradients):
        before = {weight: weight.values.clone() for weight in of_group if weight.on_change}
        next(iter(of_group)).rule.apply(of_group, factor, unless if found_inf is None else found_inf)
        for weight in of_group:
            if weight.on_change:
                weight.on_change(weight, before.pop(weight).sub_(weight.values))


@torch.no_grad()
def undo_weights(steps: Mapping[Weight, int]) -> None:
    """Take each weight's update of that number out of its values."""
    for of_group in _by_group(steps):
        next(iter(of_group)).rule.revert_weights(of_group)


@torch.no_grad()
def undo_state(weight: Weight, gradient: Tensor, step: int) -> None:
    """After undo_weights."""
    weight.rule.revert_state(weight, gradient, step)
    weight.step.sub_(1)


def _by_group(items: Mapping[Weight, T]) -> list[dict[Weight, T]]:
    """Weights whose change is watched go block by block, so that no more than one block is copied at once."""
    groups: dict[tuple[int, str], dict[Weight, T]] = {}
    for weight, item in items.items():
        groups.setdefault((id(weight.group), weight.block if weight.on_change else ""), {})[weight] = item
    return list(groups.values())
