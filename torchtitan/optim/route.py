"""The interface between the container and a way of clipping, and the ordinary way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torchtitan.config.routes import ROUTE_TRAITS, RouteTraits
from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim.norm import GradientNorm, clip_factor
from torchtitan.optim.spikes import SpikeLimit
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
    is_spike: bool = False  # skipped, as the norm is finite but past the spike limit

    @property
    def skipped(self) -> bool:
        return self.is_spike or not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class RouteSetup:
    weights: Sequence[Weight]
    norm: GradientNorm
    config: OptimizerConfig
    max_norm: float
    frees_gradients: bool  # false where they stay in memory anyway, so that keeping them costs nothing
    can_undo: bool
    spike_limit: SpikeLimit
    compile_backend: str | None = None  # where compile.components has optimizer

    def judge(self, norm: float, sums: list[float]) -> tuple[StepOutcome, float | None]:
        """What ordinary clipping makes of the whole model's norm, with the gradients' factor, or None to skip."""
        outcome = StepOutcome(norm, sums, is_spike=self.spike_limit.current() < norm < math.inf)
        if outcome.skipped:
            return outcome, None
        factor = clip_factor(norm, self.max_norm)
        return replace(outcome, clipped=factor < 1), factor


class Route(ABC):
    traits = RouteTraits()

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

    traits = ROUTE_TRAITS["deferred"]

    def step(self, backward: Backward) -> StepOutcome:
        gradients: dict[Weight, Tensor] = {}

        def keep(weight: Weight, gradient: Tensor) -> None:
            self.norm.measure(weight, gradient)
            gradients[weight] = gradient

        outcome, factor = self.setup.judge(*self.norm.total(backward(keep)))
        if factor is not None:
            update(gradients, factor)
        return outcome
