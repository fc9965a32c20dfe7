"""Exact clipping inside backward: speculate that the step will not clip, validate, and repair if it does."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from torchtitan.optim.bundles import Bundles
from torchtitan.optim.norm import combine
from torchtitan.optim.route import Backward, Route, RouteSetup, StepOutcome
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update
from torchtitan.utils.log import logger

_WATCHED_STEPS = 20


class Exact(Route):
    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.limit = setup.max_norm or torch.finfo(torch.float64).max
        # Copies of one weight that decided differently would round differently and drift apart,
        # so those that cannot decide alike wait for the verdict.
        self.speculating = [weight for weight in setup.weights if not weight.is_replicated_over_tp_or_pp]
        self.bundles = Bundles(weight for weight in self.speculating if weight.rule.needs_whole_matrix)
        self.recent_replays: deque[bool] | None = deque(maxlen=_WATCHED_STEPS)

    def step(self, backward: Backward) -> StepOutcome:
        outcome = self._speculate_and_validate(backward)
        self._warn_once_of_many(outcome.replayed and not outcome.is_spike)
        return outcome

    def _warn_once_of_many(self, replayed: bool) -> None:
        if self.recent_replays is not None:
            self.recent_replays.append(replayed)
            if len(self.recent_replays) == _WATCHED_STEPS and sum(self.recent_replays) > _WATCHED_STEPS / 2:
                logger.warning(
                    f"{sum(self.recent_replays)} of the last {_WATCHED_STEPS} steps clipped, and each ran twice. "
                    "Raise training.max_norm, or change optimizer.early_step_clipping: deferred never replays but "
                    "saves no memory; running and adaptive save it in one pass but change the update."
                )
                self.recent_replays = None

    def _speculate_and_validate(self, backward: Backward) -> StepOutcome:
        limit = min(self.limit, self.setup.spike_limit.current())
        running = self.norm.pieces.new_zeros(())
        stepped = torch.zeros_like(self.norm.pieces, dtype=torch.bool)
        kept: dict[Weight, Tensor] = {}

        def speculate(gradients: dict[Weight, Tensor]) -> None:
            norms = [self.norm.measure(weight, gradient) for weight, gradient in gradients.items()]
            first = next(iter(gradients))  # a bundle's weights are all of one kind
            if not first.is_replicated_over_tp_or_pp:
                # A lower bound of the true norm. Once past the limit or NaN, it stays so.
                running.copy_(combine(torch.stack([running, *norms]), self.norm.p))
                found_inf = (~(running <= limit)).float()
                if first.stage_group:  # the shards of a whole-matrix update must decide alike
                    found_inf = self.norm.world.gather(found_inf, first.stage_group).amax()
                for weight in gradients:
                    stepped[weight.index] = found_inf == 0
                update(gradients, found_inf=found_inf)
            if not self.setup.frees_gradients:
                kept.update(gradients)
            elif first.is_replicated_over_tp_or_pp:
                kept[first] = gradients[first].clone()  # FSDP's shard is a view that holds its whole block's

        shares = backward(self.bundles.collecting(speculate))
        count = stepped.sum()
        norm, (taken, declined, *sums) = self.norm.total(count, len(self.speculating) - count, shares)
        outcome, factor = self.setup.judge(norm, sums)
        if factor == 1 and not declined:
            update({weight: gradient for weight, gradient in kept.items() if weight.is_replicated_over_tp_or_pp})
        elif factor is not None or taken:
            self._repair(backward, stepped, kept, factor)
            return replace(outcome, replayed=self.setup.frees_gradients)
        return outcome

    def _repair(self, backward: Backward, stepped: Tensor, kept: dict[Weight, Tensor], factor: float | None) -> None:
        """Undo what has stepped, then step everything by the factor. With no factor, only undo."""
        weights = self.setup.weights
        counts = torch.stack([weight.step for weight in weights]).mul(stepped).tolist() if weights else []
        undone = {weight: int(count) for weight, count in zip(weights, counts, strict=True) if count}
        undo_weights(undone)

        def redo(gradients: dict[Weight, Tensor]) -> None:
            for weight, gradient in gradients.items():
                if self.setup.frees_gradients:
                    gradient.nan_to_num_(0, 0, 0)  # the verdict was on the first pass, not on this one
                if weight in undone:
                    undo_state(weight, gradient, undone[weight])
            if factor is not None:
                update(gradients, factor)

        if self.setup.frees_gradients:
            backward(self.bundles.collecting(redo))
        else:
            redo(kept)
