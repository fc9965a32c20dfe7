"""The interface between the container and a way of clipping, and the ordinary way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim.norm import GradientNorm, clip_factor
from torchtitan.optim.weight import Weight, update

OnGradient = Callable[[Weight, Tensor], None]
# Runs the step's forward and backward, and hands over each gradient's local shard once, to keep or drop.
# It returns this rank's shares of values that are to be summed over all ranks, such as the loss.
Backward = Callable[[OnGradient], Tensor]


@dataclass(frozen=True)
class StepOutcome:
    grad_norm: float
    sums: list[float]
    clipped: bool = False
    replayed: bool = False
    partial: bool = False  # skipped, yet the finite tensors had stepped

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class RouteSetup:
    weights: Sequence[Weight]
    norm: GradientNorm
    config: OptimizerConfig
    max_norm: float
    frees_gradients: bool  # they would be resident anyway otherwise
    can_undo: bool


class Route(ABC):
    def __init__(self, setup: RouteSetup) -> None:
        self.setup, self.norm = setup, setup.norm

    @abstractmethod
    def step(self, backward: Backward) -> StepOutcome:
        """Run backward, and update every weight once. All ranks must return the same outcome."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, under keys that do not depend on the layout."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take up what state_dict returned."""


class Deferred(Route):
    """Ordinary clipping: keep every gradient, then fold the factor into one update."""

    def step(self, backward: Backward) -> StepOutcome:
        gradients: dict[Weight, Tensor] = {}

        def keep(weight: Weight, gradient: Tensor) -> None:
            self.norm.measure(weight, gradient)
            gradients[weight] = gradient

        norm, sums = self.norm.total(backward(keep))
        if not math.isfinite(norm):
            return StepOutcome(norm, sums)
        factor = clip_factor(norm, self.setup.max_norm)
        update(gradients, factor)
        return StepOutcome(norm, sums, clipped=factor < 1)
