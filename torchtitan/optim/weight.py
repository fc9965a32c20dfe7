"""One parameter as the optimizer sees it: this rank's piece, its moments, and the update."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from torchtitan.distributed.shards import local_piece, replicated_axes


@dataclass(eq=False)
class Weight:
    name: str
    parameter: nn.Parameter
    group: dict[str, Any]  # the optimizer's parameter group
    state: dict[str, Tensor]  # the optimizer's own: step, exp_avg, exp_avg_sq
    index: int  # among this rank's weights
    on_two_stages: bool = False  # tied, in a pipeline
    is_second_copy: bool = False  # the last stage's copy of such a weight

    def __post_init__(self) -> None:
        replicas = replicated_axes(self.parameter)
        self.is_first_replica = not any(replicas.values())
        # Data-parallel replicas see the same gradients in the same order; these other copies do not.
        self.has_unlike_twin = "tensor" in replicas or self.on_two_stages
        self.step = self.state["step"]
        self.exp_avg, self.exp_avg_sq = (local_piece(self.state[key]) for key in ("exp_avg", "exp_avg_sq"))

    @property
    def block(self) -> str:
        """The top-level module that holds it, such as layers.3."""
        return ".".join(self.name.split(".")[: 2 if self.name.startswith("layers.") else 1])

    @property
    def values(self) -> Tensor:
        """Not cached: FSDP moves a piece into padded or pinned memory at its first forward."""
        return local_piece(self.parameter)


Gradients = Mapping[Weight, Tensor]
SMALLEST_FACTOR = 1 / torch.finfo(torch.float32).max  # the fused kernel takes the inverse, as a float32


@torch.no_grad()
def update(gradients: Gradients, factor: float = 1.0, unless: Tensor | None = None) -> None:
    """Step the weights with their gradients times `factor`, which may overwrite the gradients.

    `unless`, a float32 zero or one, lets the fused kernel decline without the host having to look.
    """
    by_group: dict[int, list[Weight]] = {}
    for weight in gradients:
        by_group.setdefault(id(weight.group), []).append(weight)
    for weights in by_group.values():
        group, divisor = weights[0].group, None
        if factor != 1.0 and group["fused"] and factor >= SMALLEST_FACTOR:
            divisor = torch.full_like(weights[0].step, 1 / factor)
        elif factor != 1.0:
            for weight in weights:
                gradients[weight].mul_(factor)
        adam(
            [weight.values for weight in weights],
            [gradients[weight] for weight in weights],
            [weight.exp_avg for weight in weights],
            [weight.exp_avg_sq for weight in weights],
            [],
            [weight.step for weight in weights],
            grad_scale=divisor,
            found_inf=unless,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{option: group[option] for option in _GROUP_OPTIONS},
        )


_GROUP_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "fused", "foreach", "amsgrad", "maximize")
