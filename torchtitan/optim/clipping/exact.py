"""Exact clipping inside backward: speculate that the step will not clip, validate, and repair if it does."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from torchtitan._compat.compiler import compile_for_any_rows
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
        running_norm = self.norm.pieces.new_zeros(())
        limit = torch.full_like(running_norm, min(self.limit, self.setup.spike_limit.current()))
        exceeds_limit = compile_for_any_rows(_exceeds_limit, self.setup.compile_backend)
        speculation = _Speculation()

        def speculate(gradients: dict[Weight, Tensor]) -> None:
            norms = [self.norm.measure(weight, gradient) for weight, gradient in gradients.items()]
            first = next(iter(gradients))  # a bundle's weights are all of one kind
            if not first.is_replicated_over_tp_or_pp:
                found_inf = exceeds_limit(running_norm, norms, limit, p=self.norm.p)
                if first.stage_group:  # the shards of a whole-matrix update must decide alike
                    found_inf = self.norm.world.gather(found_inf, first.stage_group).amax()
                for weight in gradients:
                    speculation.record(weight, found_inf)
                update(gradients, found_inf=found_inf)
            if not self.setup.frees_gradients:
                speculation.gradients.update(gradients)
            elif first.is_replicated_over_tp_or_pp:
                # FSDP's shard is a view that holds its whole block's.
                speculation.gradients[first] = gradients[first].clone()

        shares = backward(self.bundles.collecting(speculate))
        n_declined = torch.stack([limit.new_zeros((), dtype=torch.float32), *speculation.found_inf.values()]).sum()
        norm, (taken, declined, *sums) = self.norm.total(len(self.speculating) - n_declined, n_declined, shares)
        outcome, factor = self.setup.judge(norm, sums)
        if factor == 1 and not declined:
            kept = speculation.gradients
            update({weight: gradient for weight, gradient in kept.items() if weight.is_replicated_over_tp_or_pp})
        elif factor is not None or taken:
            self._repair(backward, speculation, factor)
            return replace(outcome, replayed=self.setup.frees_gradients)
        return outcome

    def _repair(self, backward: Backward, speculation: "_Speculation", factor: float | None) -> None:
        """Undo what has stepped, then step everything by the factor. With no factor, only undo."""
        stepped = speculation.stepped()
        undo_weights(stepped)

        def redo(gradients: dict[Weight, Tensor]) -> None:
            for weight, gradient in gradients.items():
                if self.setup.frees_gradients:
                    gradient.nan_to_num_(0, 0, 0)  # the verdict was on the first pass, not on this one
                if weight in stepped:
                    undo_state(weight, gradient, stepped[weight])
                    speculation.restore_zero_rows(weight)
            if factor is not None:
                update(gradients, factor)

        if self.setup.frees_gradients:
            backward(self.bundles.collecting(redo))
        else:
            redo(speculation.gradients)


def _exceeds_limit(running_norm: Tensor, norms: list[Tensor], limit: Tensor, *, p: float) -> Tensor:
    """Adds the norms to the running one, a lower bound of the model's. Once past the limit or NaN, it stays so."""
    total = combine(torch.stack([running_norm, *norms]), p)
    running_norm.copy_(total)
    return (~(total <= limit)).float()


class _Speculation:
    """What one backward pass leaves for a repair."""

    def __init__(self) -> None:
        self.gradients: dict[Weight, Tensor] = {}  # those that were not freed
        self.found_inf: dict[Weight, Tensor] = {}  # 1 where the update was declined
        self._zero_rows: dict[Weight, dict[str, Tensor]] = {}

    def record(self, weight: Weight, found_inf: Tensor) -> None:
        """Call it before the weight's update."""
        self.found_inf[weight] = found_inf
        if weight.rule.amplifies_residue:
            state = {key: shard for key, shard in weight.local_state.items() if shard.ndim}
            self._zero_rows[weight] = {key: ~shard.any(-1, keepdim=True).bool() for key, shard in state.items()}

    def stepped(self) -> dict[Weight, int]:
        """The weights that took their update, each with that update's number."""
        if not self.found_inf:
            return {}
        steps = torch.stack([weight.step for weight in self.found_inf])
        numbers = (steps * (1 - torch.stack(list(self.found_inf.values())))).tolist()
        pairs = sorted(zip(self.found_inf, numbers, strict=True), key=lambda pair: pair[0].index)
        return {weight: int(number) for weight, number in pairs if number}

    def restore_zero_rows(self, weight: Weight) -> None:
        """A replayed gradient differs a little on a GPU, so no inverse can return an idle expert's state to zero."""
        for key, was_zero in self._zero_rows.get(weight, {}).items():
            weight.local_state[key].masked_fill_(was_zero, 0)
