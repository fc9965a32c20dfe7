"""`Route`, the interface between the optimizer container and a way of clipping, and `Deferred`, the ordinary way."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torchtitan.config.routes import ROUTE_TRAITS, RouteTraits
from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim.norm import GradientNorm, clip_factor
from torchtitan.optim.spikes import SpikeLimit
from torchtitan.optim.weight import Weight, update

# Gets this rank's shard of a final gradient. The gradient is freed unless the function keeps a reference.
OnGradient = Callable[[Weight, Tensor], None]
# Runs the step's forward and backward, and calls its argument once for each weight. It returns a vector of this rank's
# shares of values that must be summed over all ranks, such as the loss. Pass that to `GradientNorm.total`.
Backward = Callable[[OnGradient], Tensor]


@dataclass(frozen=True)
class StepOutcome:
    grad_norm: float  # before clipping
    sums: list[float]  # what `Backward` returned, summed over all ranks
    clipped: bool = False
    replayed: bool = False  # forward and backward ran twice
    partial: bool = False  # the norm was not finite, but the weights with finite gradients were updated
    is_spike: bool = False  # the norm was finite but over the spike limit

    @property
    def skipped(self) -> bool:
        return self.is_spike or not math.isfinite(self.grad_norm)


@dataclass
class RouteSetup:
    weights: Sequence[Weight]  # this rank's trainable weights
    norm: GradientNorm
    config: OptimizerConfig
    max_norm: float
    # False if gradients stay in memory anyway, so that keeping them costs nothing. It may change between steps.
    frees_gradients: bool
    can_undo: bool  # every update rule has a safe inverse
    spike_limit: SpikeLimit
    compile_backend: str | None = None  # set if compile.components has "optimizer"

    def decide(self, grad_norm: float, sums: list[float]) -> tuple[StepOutcome, float | None]:
        """What ordinary clipping does at this global norm: the outcome, and the clip factor or None to skip."""
        outcome = StepOutcome(grad_norm, sums, is_spike=self.spike_limit.current() < grad_norm < math.inf)
        if outcome.skipped:
            return outcome, None
        factor = clip_factor(grad_norm, self.max_norm)
        return replace(outcome, clipped=factor < 1), factor


class Route(ABC):
    """Decides how a step's gradients are clipped, and when each weight is updated."""

    traits = RouteTraits()  # what the config checks, the estimator and the choice of a route may assume

    def __init__(self, setup: RouteSetup) -> None:
        self.setup = setup
        self.norm = setup.norm

    @abstractmethod
    def step(self, backward: Backward) -> StepOutcome:
        """Calls `backward`, and updates every weight once. All ranks must return the same outcome."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, under keys that do not depend on the layout."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Replaces all of the route's state with what `state_dict` returned. It may be called in mid-run."""


class Deferred(Route):
    """Ordinary clipping: keeps every gradient until the global norm is known, and clips within the update."""

    traits = ROUTE_TRAITS["deferred"]

    def step(self, backward: Backward) -> StepOutcome:
        gradients: dict[Weight, Tensor] = {}

        def keep(weight: Weight, gradient: Tensor) -> None:
            self.norm.measure(weight, gradient)
            gradients[weight] = gradient

        shares = backward(keep)
        grad_norm, sums = self.norm.total(shares)
        outcome, factor = self.setup.decide(grad_norm, sums)
        if factor is not None:
            update(gradients, factor)
        return outcome


class GradientBuckets:
    """Holds gradients back until their whole block has arrived, so that one collective can serve them all.

    Under FSDP a block's gradients arrive together and share one buffer, so the wait costs no memory.
    """

    def __init__(self, bucketed: Iterable[Weight]) -> None:
        """Any weight that is not in `bucketed` is a bucket by itself."""
        self._block_of = {weight: weight.block for weight in bucketed}
        self._bucket_sizes = Counter(self._block_of.values())

    def collecting(self, on_bucket: Callable[[dict[Weight, Tensor]], None]) -> OnGradient:
        """The gradient callback for one backward pass. A bucket keeps the order in which its gradients arrived."""
        buckets: dict[str, dict[Weight, Tensor]] = {}

        def collect(weight: Weight, gradient: Tensor) -> None:
            block = self._block_of.get(weight)
            if block is None:
                on_bucket({weight: gradient})
                return
            buckets.setdefault(block, {})[weight] = gradient
            if len(buckets[block]) == self._bucket_sizes[block]:
                on_bucket(buckets.pop(block))

        return collect
