"""Routes that never replay, at the price of an update that differs from ordinary clipping's."""

import math
import statistics
from abc import abstractmethod
from collections import deque
from typing import Any

import torch
from torch import Tensor

from torchtitan.optim.bundles import Bundles
from torchtitan.optim.clipping.exact import Exact
from torchtitan.optim.norm import clip_factor, combine, tensor_norm
from torchtitan.optim.route import Backward, Deferred, Route, RouteSetup, StepOutcome
from torchtitan.optim.weight import Weight, update
from torchtitan.utils.log import logger


class OnePass(Route):
    """Steps each tensor as it arrives, and leaves out those that are not finite.

    Ranks first agree on the whole tensor's norm, so that all shards and replicas decide alike.
    """

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.norm.whole_tensors()  # makes the process group now, which a hook cannot do
        is_alone = self.norm.world.stage_group.size() == 1
        self.bundles = Bundles(() if is_alone else setup.weights)

    @abstractmethod
    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor | bool:
        """Change this rank's shard in place, and say whether that did anything.

        `norm` is the whole tensor's, and may not be finite. Reading it on the host would stall a GPU.
        """

    def step(self, backward: Backward) -> StepOutcome:
        clipped, stepped = self.norm.pieces.new_zeros(2)

        def step_at_once(gradients: dict[Weight, Tensor]) -> None:
            for weight, gradient in gradients.items():
                self.norm.measure(weight, gradient)
            norms = self.norm.whole_tensors(list(gradients))
            for (weight, gradient), norm in zip(gradients.items(), norms, strict=True):
                finite = norm.isfinite()
                clipped.add_(finite & self.clip(weight, gradient, norm))
                stepped.add_(finite)
                update({weight: gradient}, found_inf=(~finite).float())

        shares = backward(self.bundles.collecting(step_at_once))
        norm, (any_clipped, any_stepped, *sums) = self.norm.total(clipped, stepped, shares)
        partial = any_stepped > 0 and not math.isfinite(norm)
        return StepOutcome(norm, sums, clipped=any_clipped > 0, partial=partial)

    def true_clipping(self) -> Route:
        """For the steps in which a route has no history to go by."""
        return Exact(self.setup) if self.setup.can_undo else Deferred(self.setup)

    def is_of_this_norm(self, history: dict[str, Any]) -> bool:
        if history["norm_type"] != self.norm.p:
            logger.info("The clipping route starts without a history, as training.norm_type has changed")
        return history["norm_type"] == self.norm.p


def scale_down(gradient: Tensor, factor: Tensor) -> Tensor:
    gradient.mul_(factor.clamp(max=1).float())
    return factor < 1


class Off(OnePass):
    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> bool:
        return False


class Value(OnePass):
    """Clamps each element."""

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        limit = min(self.setup.config.clip_value, torch.finfo(gradient.dtype).max)
        beyond = tensor_norm(gradient, math.inf) > limit
        gradient.clamp_(-limit, limit)
        return beyond


class Running(OnePass):
    """Scales a tensor by the norm of this rank's tensors so far, extrapolated by their share of elements."""

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        world = self.norm.world
        own = sum(weight.parameter.numel() for weight in setup.weights if not weight.is_second_copy)
        self.model_elements = sum(world.host.gather(own)) * world.layout.pipeline // world.size

    def step(self, backward: Backward) -> StepOutcome:
        self.seen_norm, self.seen_elements = self.norm.pieces.new_zeros(2)
        return super().step(backward)

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        elements = torch.full_like(norm, weight.parameter.numel())
        if not weight.on_two_stages:  # its copies have different pasts, so each goes by itself alone
            self.seen_norm.copy_(combine(torch.stack([self.seen_norm, norm.nan_to_num(0, 0)]), self.norm.p))
            self.seen_elements.add_(elements * norm.isfinite())
            norm, elements = self.seen_norm, self.seen_elements
        estimate = norm * (self.model_elements / elements) ** (1 / self.norm.p)
        return scale_down(gradient, self.setup.max_norm / (estimate + 1e-6))


class Median(OnePass):
    """Scales all tensors by the median norm of the last steps."""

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
        if self.is_of_this_norm(state):
            self.norms = deque(state["norms"], maxlen=self.norms.maxlen)


class Adaptive(OnePass):
    """AdaGC: limits each tensor's norm by a moving average of its own clipped norms."""

    HEADROOM, DECAY = 1.04, 0.99

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.warmup_done = 0
        self.averages = torch.full_like(self.norm.pieces, math.inf)  # inf: no gradient seen yet

    def step(self, backward: Backward) -> StepOutcome:
        if self.warmup_done >= self.setup.config.clip_warmup:
            return super().step(backward)
        outcome = self.true_clipping().step(backward)
        if not outcome.skipped:
            self.warmup_done += 1
            norms = self.norm.whole_tensors() * clip_factor(outcome.grad_norm, self.setup.max_norm)
            # A limit of zero would freeze the tensor for good.
            self.averages.copy_(self.averages.minimum(norms.where(norms > 0, math.inf)))
        return outcome

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        average = self.averages[weight.index]
        limit = self.HEADROOM * average
        moved = self.DECAY * average + (1 - self.DECAY) * norm.minimum(limit)
        counts = norm.isfinite() & (norm > 0)
        average.copy_(moved.where(average.isfinite(), norm).where(counts, average))
        return scale_down(gradient, limit / norm)

    def state_dict(self) -> dict[str, Any]:
        averages = {f"average.{weight.name}": self.averages[weight.index] for weight in self.setup.weights}
        return {"warmup_done": self.warmup_done, "norm_type": self.norm.p, **averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self.is_of_this_norm(state):
            return
        self.warmup_done = state["warmup_done"]
        for weight in self.setup.weights:
            self.averages[weight.index] = state[f"average.{weight.name}"]
