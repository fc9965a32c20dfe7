"""Muon: momentum, orthogonalized by a Newton-Schulz iteration and scaled to the size of an AdamW update.

There is no Nesterov term. The direction then depends on the new momentum alone, so an update can be undone after its
gradient has been freed.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from torchtitan.distributed.world import World
from torchtitan.optim.rounding import MAX_BETA_FOR_NEAREST, bits_of_rows, rounding_error, store
from torchtitan.optim.rules.adam import MIN_BETA, why_weight_decay_is_irreversible
from torchtitan.optim.rules.base import Group, State, UpdateRule
from torchtitan.optim.rules.dispatch import MatrixOwners
from torchtitan.optim.weight import Gradients, Weight

ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ADAM_RMS = 0.2  # about the RMS of AdamW's update, so that AdamW's learning rate and weight decay carry over


class Muon(UpdateRule):
    options = ("momentum", "weight_decay", "state_dtype")
    needs_whole_matrix = True
    rule_for_the_rest = "AdamW"
    mup_like = "Muon"
    compute_dtype = torch.float32  # of the Newton-Schulz iteration; `bind` sets the run's
    owners: MatrixOwners

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(weight, dtype=group["state_dtype"])}

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        _descend(weight, self._direction(state), group["lr"], group["weight_decay"])

    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        _undo_descent(weight, self._direction(state), group["lr"], group["weight_decay"])

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        stored = state["momentum_buffer"]
        if step == 1:
            stored.zero_()
            return
        noise = stored.float().abs().mul_(rounding_error(stored.dtype))
        decayed = stored.float().sub_(gradient, alpha=1 - group["momentum"])
        # Momentum that was zero must become exactly zero again, or orthogonalization would turn the rounding error
        # into a full-size update.
        store(stored, decayed.masked_fill_(decayed.abs() <= noise, 0).div_(group["momentum"]))

    def why_no_undo(self, group: Group) -> str | None:
        # The batched kernels move the weight by the momentum as it is stored, so bfloat16 state is no obstacle.
        if not self.has_batched_kernels and (reason := super().why_no_undo(group)):
            return reason
        if group["momentum"] < MIN_BETA:
            return f"an update with a momentum under {MIN_BETA} cannot be undone safely"
        return why_weight_decay_is_irreversible(group)

    def flops(self, weight: Tensor) -> float:
        short, long = sorted(weight.shape[-2:])
        return math.prod(weight.shape[:-2]) * ITERATIONS * (4 * short**2 * long + 2 * short**3)

    def _direction(self, state: State) -> Tensor:
        """The update at a learning rate of 1, from a whole momentum."""
        (orthogonal,) = orthogonalize([state["momentum_buffer"].to(self.compute_dtype)])
        return _scale_like_adam(orthogonal, orthogonal.shape)

    # The batched methods take the same steps on shards. Only the orthogonalization runs on owner ranks.

    def bind(self, weights: Sequence[Weight], world: World, compute_dtype: torch.dtype) -> "Muon":
        rule = copy.copy(self)
        rule.compute_dtype = compute_dtype
        costs = {weight: self.flops(weight.parameter) for weight in weights}
        rule.owners = MatrixOwners(costs, world.device, compute_dtype)
        return rule

    def apply(self, gradients: Gradients, clip_factor: float, found_inf: Tensor | None) -> None:
        group = next(iter(gradients)).group
        applies = 1.0 if found_inf is None else 1 - found_inf
        for weight, gradient in gradients.items():
            weight.step.add_(applies)
            stored = weight.local_state["momentum_buffer"]
            momentum = stored.float()
            clipped = gradient.float() if clip_factor == 1 else gradient.float().mul_(clip_factor)
            if found_inf is not None:
                clipped = torch.where(found_inf.bool(), momentum, clipped)  # which leaves the momentum unchanged
            bits = weight.random_bits("momentum_buffer") if group["momentum"] > MAX_BETA_FOR_NEAREST else None
            store(stored, momentum.lerp_(clipped, 1 - group["momentum"]), bits_of_rows(bits))
        lr = group["lr"] * applies
        for weight, direction in self._sharded_directions(list(gradients)):
            stored = weight.values
            values = _descend(stored.float(), direction, lr, group["weight_decay"])
            store(stored, values, bits_of_rows(weight.random_bits()))

    def revert_weights(self, steps: Mapping[Weight, int]) -> None:
        for weight, direction in self._sharded_directions(list(steps)):
            _undo_descent(weight.values, direction, weight.group["lr"], weight.group["weight_decay"])

    def revert_state(self, weight: Weight, gradient: Tensor, step: int) -> None:
        self.undo_state(weight.values, gradient, weight.local_state, weight.group, step)  # elementwise, so on shards

    def _sharded_directions(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Tensor]]:
        """This rank's shard of each `_direction`, from the momentum as it is stored. Collective within the stage."""
        momenta = {weight: weight.local_state["momentum_buffer"] for weight in weights}
        for weight, shard in self.owners.transform(momenta, orthogonalize):
            yield weight, _scale_like_adam(shard, weight.parameter.shape)


def _scale_like_adam(orthogonal: Tensor, whole_shape: torch.Size) -> Tensor:
    """An orthogonal matrix has an RMS of 1 / √max(rows, columns)."""
    return orthogonal.float().mul_(ADAM_RMS * math.sqrt(max(whole_shape[-2:])))


def _descend(weight: Tensor, direction: Tensor, lr: float | Tensor, weight_decay: float) -> Tensor:
    return weight.mul_(1 - lr * weight_decay).sub_(direction.mul_(lr))


def _undo_descent(weight: Tensor, direction: Tensor, lr: float, weight_decay: float) -> None:
    weight.add_(direction.mul_(lr)).div_(1 - lr * weight_decay)


def orthogonalize(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Brings each matrix's singular values near 1. Matrices of the same shape, up to a transpose, form one batch."""
    wide = [matrix.mT if matrix.shape[-2] > matrix.shape[-1] else matrix for matrix in matrices]
    results: dict[int, Tensor] = {}
    for shape in dict.fromkeys(matrix.shape for matrix in wide):
        indices = [index for index, matrix in enumerate(wide) if matrix.shape == shape]
        batch = torch.stack([wide[index] for index in indices])  # [matrices, (experts,) short, long]
        results.update(zip(indices, _newton_schulz(batch.flatten(0, -3)).view(batch.shape), strict=True))
    return [results[index] if wide[index] is matrix else results[index].mT for index, matrix in enumerate(matrices)]


def _newton_schulz(x: Tensor) -> Tensor:
    """`x` is [matrices, short, long], and is overwritten."""
    a, b, c = COEFFICIENTS
    # The Frobenius norm, by rows first because one long sum would lose precision.
    row_norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    x.div_(torch.linalg.vector_norm(row_norms, dim=-2, keepdim=True).clamp_(min=1e-7))
    for _ in range(ITERATIONS):
        gram = x @ x.mT  # [matrices, short, short]
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)  # a x + (b G + c G²) x
    return x
