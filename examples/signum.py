"""Two custom optimizers: Signum as an update rule, and RMSprop from torch.optim.

torchtitan train --experimental.custom_import examples/signum.py --optimizer.name Signum --optimizer.lr 2e-4 \
    --optimizer.early_step_in_backward
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtitan import UpdateRule, register_optimizer

State, Group = Mapping[str, Tensor], Mapping[str, Any]


class Signum(UpdateRule):
    """Moves each element by the sign of its momentum, softened near zero by eps."""

    options = ("eps", "weight_decay")
    mup_like = "AdamW"  # each element moves by about lr, whatever the size of the gradient

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        return {"momentum": torch.zeros_like(weight)}

    def direction(self, state: State, group: Group) -> Tensor:
        return state["momentum"] / (state["momentum"].abs() + group["eps"])

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        state["momentum"].lerp_(gradient, 1 - self.beta)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(self.direction(state, group), alpha=group["lr"])

    # These two methods invert `update`. They are optional, and let the rule step in backward with exact clipping.
    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        weight.add_(self.direction(state, group), alpha=group["lr"]).div_(1 - group["lr"] * group["weight_decay"])

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        state["momentum"].sub_(gradient, alpha=1 - self.beta).div_(self.beta)


register_optimizer("Signum", Signum, beta=0.9)
register_optimizer("RMSprop", torch.optim.RMSprop, momentum=0.9)
