"""One-pass routes: they clip each tensor as it arrives and never replay, so they differ from ordinary clipping."""

import math
import statistics
from abc import abstractmethod
from collections import deque
from typing import Any

import torch
from torch import Tensor

from torchtitan.config.routes import ROUTE_TRAITS
from torchtitan.optim.clipping.exact import Exact
from torchtitan.optim.norm import clip_factor, combine_norms, tensor_norm
from torchtitan.optim.route import Backward, Deferred, GradientBuckets, Route, RouteSetup, StepOutcome
from torchtitan.optim.weight import Weight, update
from torchtitan.utils.log import logger


class OnePass(Route):
    """Clips and applies each gradient as it arrives, and skips those that are not finite. Subclasses implement `clip`.

    Ranks first all-gather the norms of a tensor's shards, so that all its shards and replicas are clipped alike.
    """

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.norm.whole_tensors()  # creates the process group now, which cannot be done from a backward hook
        needs_collectives = self.norm.world.stage_group.size() > 1
        self.buckets = GradientBuckets(setup.weights if needs_collectives else ())

    @abstractmethod
    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor | bool:
        """Changes this rank's shard of a gradient in place, and returns whether it was clipped.

        `norm` is the whole tensor's, and may not be finite. Keep it on the device, since reading it stalls a GPU.
        """

    def step(self, backward: Backward) -> StepOutcome:
        n_clipped, n_updated = self.norm.shard_norms.new_zeros(2)

        def on_bucket(gradients: dict[Weight, Tensor]) -> None:
            for weight, gradient in gradients.items():
                self.norm.measure(weight, gradient)
            norms = self.norm.whole_tensors(list(gradients))
            for (weight, gradient), norm in zip(gradients.items(), norms, strict=True):
                is_finite = norm.isfinite()
                n_clipped.add_(is_finite & self.clip(weight, gradient, norm))
                n_updated.add_(is_finite)
                update({weight: gradient}, found_inf=(~is_finite).float())

        shares = backward(self.buckets.collecting(on_bucket))
        grad_norm, (clipped_anywhere, updated_anywhere, *sums) = self.norm.total(n_clipped, n_updated, shares)
        is_partial = updated_anywhere > 0 and not math.isfinite(grad_norm)
        return StepOutcome(grad_norm, sums, clipped=clipped_anywhere > 0, partial=is_partial)

    def true_clipping(self) -> Route:
        """A route that clips by the global norm, for the first steps of a route that needs a history."""
        return Exact(self.setup) if self.setup.can_undo else Deferred(self.setup)

    def comparable_history(self, state: dict[str, Any]) -> dict[str, Any]:
        """A loaded state, or an empty one if its norms are of another type than the run's."""
        if state and state["norm_type"] != self.norm.p:
            logger.info("The clipping route's history is reset, because training.norm_type has changed")
            return {}
        return state


def scale_down(gradient: Tensor, factor: Tensor) -> Tensor:
    """Multiplies the gradient in place by min(factor, 1), and returns whether that changed it."""
    gradient.mul_(factor.clamp(max=1).float())
    return factor < 1


class Off(OnePass):
    """Does not clip."""

    traits = ROUTE_TRAITS["off"]

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> bool:
        return False


class Value(OnePass):
    """Clamps each element."""

    traits = ROUTE_TRAITS["value"]

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        limit = min(self.setup.config.clip_value, torch.finfo(gradient.dtype).max)
        is_clipped = tensor_norm(gradient, math.inf) > limit
        gradient.clamp_(-limit, limit)
        return is_clipped


class Running(OnePass):
    """Estimates the global norm from this rank's gradients so far, extrapolated by their share of all elements."""

    traits = ROUTE_TRAITS["running"]

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        world = self.norm.world
        stage_elements = sum(weight.parameter.numel() for weight in setup.weights if not weight.is_second_copy)
        # Every rank of a stage reports the same whole tensors, so divide by the ranks per stage.
        self.model_elements = sum(world.host.gather(stage_elements)) * world.layout.pipeline // world.size

    def step(self, backward: Backward) -> StepOutcome:
        self.seen_norm, self.seen_elements = self.norm.shard_norms.new_zeros(2)
        return super().step(backward)

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        elements = torch.full_like(norm, weight.parameter.numel())
        # The two copies of a tied weight follow different gradients, so each is clipped by its own norm alone.
        if not weight.on_two_stages:
            self.seen_norm.copy_(combine_norms(torch.stack([self.seen_norm, norm.nan_to_num(0, 0)]), self.norm.p))
            self.seen_elements.add_(elements * norm.isfinite())
            norm = self.seen_norm
            elements = self.seen_elements
        estimate = norm * (self.model_elements / elements) ** (1 / self.norm.p)
        return scale_down(gradient, self.setup.max_norm / (estimate + 1e-6))


class Median(OnePass):
    """Estimates the global norm as the median of the last `clip_window` steps' norms."""

    traits = ROUTE_TRAITS["median"]

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.norms: deque[float] = deque(maxlen=setup.config.clip_window)

    def step(self, backward: Backward) -> StepOutcome:
        if self.norms:
            self.factor = clip_factor(statistics.median(self.norms), self.setup.max_norm)
            outcome = super().step(backward)
        else:
            outcome = self.true_clipping().step(backward)
        if not outcome.skipped:
            self.norms.append(outcome.grad_norm)
        return outcome

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> bool:
        if self.factor < 1:
            gradient.mul_(self.factor)
        return self.factor < 1

    def state_dict(self) -> dict[str, Any]:
        return {"norms": list(self.norms), "norm_type": self.norm.p}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.norms = deque(self.comparable_history(state).get("norms", ()), maxlen=self.norms.maxlen)


class Adaptive(OnePass):
    """AdaGC: limits each tensor's norm by a moving average of its own clipped norms."""

    traits = ROUTE_TRAITS["adaptive"]
    HEADROOM = 1.04
    DECAY = 0.99

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.warmup_done = 0  # steps
        self.averages = torch.full_like(self.norm.shard_norms, math.inf)  # inf until a weight has had a gradient

    def step(self, backward: Backward) -> StepOutcome:
        if self.warmup_done >= self.setup.config.clip_warmup:
            return super().step(backward)
        # Warm-up clips by the global norm, and starts each average at the tensor's smallest clipped norm.
        outcome = self.true_clipping().step(backward)
        if not outcome.skipped:
            self.warmup_done += 1
            norms = self.norm.whole_tensors() * clip_factor(outcome.grad_norm, self.setup.max_norm)
            # Ignore norms of zero, since a limit of zero would freeze the tensor forever.
            self.averages.copy_(self.averages.minimum(norms.where(norms > 0, math.inf)))
        return outcome

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        average = self.averages[weight.index]
        limit = self.HEADROOM * average
        updated = self.DECAY * average + (1 - self.DECAY) * norm.minimum(limit)
        is_usable = norm.isfinite() & (norm > 0)
        updated = torch.where(average.isfinite(), updated, norm)  # a first norm starts the average
        average.copy_(torch.where(is_usable, updated, average))
        return scale_down(gradient, limit / norm)

    def state_dict(self) -> dict[str, Any]:
        averages = {f"average.{weight.name}": self.averages[weight.index] for weight in self.setup.weights}
        return {"warmup_done": self.warmup_done, "norm_type": self.norm.p, **averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history = self.comparable_history(state)
        self.warmup_done = history.get("warmup_done", 0)
        for weight in self.setup.weights:
            self.averages[weight.index] = history.get(f"average.{weight.name}", math.inf)
