"""Exact clipping while stepping in backward.

The route speculates that a step will not need clipping:

1. During backward, each weight is updated with its unclipped gradient, for as long as the norm of this rank's gradients
   so far is within the limit. Once it is over the limit or NaN, the remaining updates are skipped on the device.
2. After backward, one collective gives the global norm. If that is within the limit, the step is the ordinary one.
3. Otherwise the updates are undone, and made again with the clip factor. If the gradients were freed, a *replay* of
   forward and backward recomputes them.
"""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from torchtitan._compat.compiler import compile_with_dynamic_rows
from torchtitan.config.routes import ROUTE_TRAITS
from torchtitan.optim.norm import combine_norms
from torchtitan.optim.route import Backward, GradientBuckets, Route, RouteSetup, StepOutcome
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update
from torchtitan.utils.log import logger

_REPLAY_WINDOW = 20  # warn if more than half of this many consecutive steps were replayed


class Exact(Route):
    traits = ROUTE_TRAITS["exact"]

    def __init__(self, setup: RouteSetup) -> None:
        super().__init__(setup)
        self.max_norm = setup.max_norm or torch.finfo(torch.float64).max
        # Replicas over TP or PP see different running norms. If only some took and undid an update, they would round
        # differently and drift apart. So those weights wait for the global norm.
        self.speculative = [weight for weight in setup.weights if not weight.is_replicated_over_tp_or_pp]
        self.buckets = GradientBuckets(weight for weight in self.speculative if weight.rule.needs_whole_matrix)
        self._recent_replays: deque[bool] = deque(maxlen=_REPLAY_WINDOW)
        self._has_warned = False

    def step(self, backward: Backward) -> StepOutcome:
        speculation = _Speculation()
        shares, n_skipped = self._speculate(backward, speculation)
        n_updated = len(self.speculative) - n_skipped
        grad_norm, (updated_anywhere, skipped_anywhere, *sums) = self.norm.total(n_updated, n_skipped, shares)
        outcome, factor = self.setup.decide(grad_norm, sums)

        if factor == 1 and not skipped_anywhere:  # the speculation was right, so only the weights that waited are left
            kept = speculation.gradients
            update({weight: gradient for weight, gradient in kept.items() if weight.is_replicated_over_tp_or_pp})
        elif factor is not None or updated_anywhere:  # a skipped step that updated nothing needs no repair
            self._undo_and_redo(backward, speculation, factor)
            outcome = replace(outcome, replayed=self.setup.frees_gradients)
        self._warn_of_frequent_replays(outcome)
        return outcome

    def _speculate(self, backward: Backward, speculation: "_Speculation") -> tuple[Tensor, Tensor]:
        """Runs backward and updates without clipping. Returns backward's result and the count of skipped updates."""
        running_norm = self.norm.shard_norms.new_zeros(())
        limit = torch.full_like(running_norm, min(self.max_norm, self.setup.spike_limit.current()))
        exceeds_limit = compile_with_dynamic_rows(_exceeds_limit, self.setup.compile_backend)

        def on_bucket(gradients: dict[Weight, Tensor]) -> None:
            norms = [self.norm.measure(weight, gradient) for weight, gradient in gradients.items()]
            first = next(iter(gradients))  # a bucket is one weight, or speculative weights that need whole matrices
            if not first.is_replicated_over_tp_or_pp:
                found_inf = exceeds_limit(running_norm, norms, limit, p=self.norm.p)
                if first.stage_group:  # all shards of a whole-matrix update must make the same decision
                    found_inf = self.norm.world.gather(found_inf, first.stage_group).amax()
                for weight in gradients:
                    speculation.record(weight, found_inf)
                update(gradients, found_inf=found_inf)
            if not self.setup.frees_gradients:
                speculation.gradients.update(gradients)
            elif first.is_replicated_over_tp_or_pp:
                # A copy, because FSDP's shard is a view that would keep its whole block's buffer alive.
                speculation.gradients[first] = gradients[first].clone()

        shares = backward(self.buckets.collecting(on_bucket))
        zero = limit.new_zeros((), dtype=torch.float32)  # for a rank without speculative weights
        return shares, torch.stack([zero, *speculation.found_inf.values()]).sum()

    def _undo_and_redo(self, backward: Backward, speculation: "_Speculation", factor: float | None) -> None:
        """Undoes the speculative updates, and then updates every weight with `factor`, unless that is None."""
        steps = speculation.updated_weights()
        undo_weights(steps)  # first, so that a replay runs on the same weights as the first pass

        def on_bucket(gradients: dict[Weight, Tensor]) -> None:
            for weight, gradient in gradients.items():
                if self.setup.frees_gradients:
                    gradient.nan_to_num_(0, 0, 0)  # only the first pass was checked for non-finite values
                if weight in steps:
                    undo_state(weight, gradient, steps[weight])
                    speculation.restore_zero_rows(weight)
            if factor is not None:
                update(gradients, factor)

        if self.setup.frees_gradients:
            backward(self.buckets.collecting(on_bucket))
        else:
            on_bucket(speculation.gradients)

    def _warn_of_frequent_replays(self, outcome: StepOutcome) -> None:
        self._recent_replays.append(outcome.replayed and not outcome.is_spike)
        n_replays = sum(self._recent_replays)
        if not self._has_warned and len(self._recent_replays) == _REPLAY_WINDOW and n_replays > _REPLAY_WINDOW / 2:
            self._has_warned = True
            logger.warning(
                f"{n_replays} of the last {_REPLAY_WINDOW} steps clipped, and each ran forward and backward twice. "
                "Raise training.max_norm, or change optimizer.early_step_clipping: deferred never replays but saves no "
                "memory; running and adaptive save memory without replays but change the update."
            )


def _exceeds_limit(running_norm: Tensor, norms: list[Tensor], limit: Tensor, *, p: float) -> Tensor:
    """Adds `norms` to `running_norm`, a lower bound of the global norm. Returns 1 if it is over the limit or NaN."""
    total = combine_norms(torch.stack([running_norm, *norms]), p)
    running_norm.copy_(total)
    return (~(total <= limit)).float()


class _Speculation:
    """What the first backward pass records, so that its updates can be undone."""

    def __init__(self) -> None:
        self.gradients: dict[Weight, Tensor] = {}  # those that were not freed
        self.found_inf: dict[Weight, Tensor] = {}  # 1 if the weight's update was skipped, on the device
        self._zero_rows: dict[Weight, dict[str, Tensor]] = {}  # for each state tensor, a mask of [..., rows, 1]

    def record(self, weight: Weight, found_inf: Tensor) -> None:
        """Must be called before the weight's update."""
        self.found_inf[weight] = found_inf
        if weight.rule.amplifies_residue:
            state = {key: shard for key, shard in weight.local_state.items() if shard.ndim}
            self._zero_rows[weight] = {key: ~shard.any(-1, keepdim=True).bool() for key, shard in state.items()}

    def updated_weights(self) -> dict[Weight, int]:
        """The weights whose update was not skipped, in the model's order, each with that update's step number."""
        if not self.found_inf:
            return {}
        steps = torch.stack([weight.step for weight in self.found_inf])
        was_updated = 1 - torch.stack(list(self.found_inf.values()))
        step_or_zero = dict(zip(self.found_inf, (steps * was_updated).tolist(), strict=True))  # one host sync
        in_order = sorted(step_or_zero, key=lambda weight: weight.index)
        return {weight: int(step_or_zero[weight]) for weight in in_order if step_or_zero[weight]}

    def restore_zero_rows(self, weight: Weight) -> None:
        """On a GPU a replayed gradient differs slightly, so no inverse can return an idle expert's state to zero."""
        for key, was_zero in self._zero_rows.get(weight, {}).items():
            weight.local_state[key].masked_fill_(was_zero, 0)
