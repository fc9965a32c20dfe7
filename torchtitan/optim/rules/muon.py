"""Muon: momentum, orthogonalized by a Newton-Schulz iteration, at the scale of an AdamW update.

It has no Nesterov term. The direction then follows from the new momentum alone, so an update can be undone after its
gradient has been freed.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from torchtitan.distributed.world import World
from torchtitan.optim.rounding import SLOWEST_DECAY, drawn, rounding_error, store
from torchtitan.optim.rules.adam import MIN_BETA, why_decay_is_final
from torchtitan.optim.rules.base import Group, UpdateRule
from torchtitan.optim.rules.matrix_owners import MatrixOwners
from torchtitan.optim.weight import Gradients, Weight

ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
ADAM_RMS = 0.2  # about the size of an element of AdamW's update, so that its rate and decay carry over


class Muon(UpdateRule):
    options = ("momentum", "weight_decay", "state_dtype")
    needs_whole_matrix = True
    rule_for_the_rest = "AdamW"
    owners: MatrixOwners

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(weight, dtype=group["state_dtype"])}

    def flops(self, weight: Tensor) -> float:
        short, long = sorted(weight.shape[-2:])
        return math.prod(weight.shape[:-2]) * ITERATIONS * (4 * short**2 * long + 2 * short**3)

    def for_run(self, weights: Sequence[Weight], world: World, compute_dtype: torch.dtype) -> "Muon":
        rule = copy.copy(self)
        rule.owners = MatrixOwners({weight: self.flops(weight.parameter) for weight in weights}, world, compute_dtype)
        return rule

    def _directions(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Tensor]]:
        """This rank's shard of each update at a rate of 1, from the momentum as it is stored."""
        momenta = {weight: weight.local_state["momentum_buffer"] for weight in weights}
        for weight, shard in self.owners.transform(momenta, orthogonalize):
            yield weight, shard.float().mul_(ADAM_RMS * math.sqrt(max(weight.parameter.shape[-2:])))

    def apply(self, gradients: Gradients, factor: float, found_inf: Tensor | None) -> None:
        group = next(iter(gradients)).group
        taken = 1.0 if found_inf is None else 1 - found_inf
        for weight, gradient in gradients.items():
            weight.step.add_(taken)
            stored = weight.local_state["momentum_buffer"]
            momentum, target = stored.float(), gradient.float() if factor == 1 else gradient.float().mul_(factor)
            if found_inf is not None:
                target = torch.where(found_inf.bool(), momentum, target)
            bits = weight.random_bits("momentum_buffer") if group["momentum"] > SLOWEST_DECAY else None
            store(stored, momentum.lerp_(target, 1 - group["momentum"]), drawn(bits))
        rate = group["lr"] * taken
        for weight, direction in self._directions(list(gradients)):
            stored = weight.values
            values = stored.float().mul_(1 - rate * group["weight_decay"]).sub_(direction.mul_(rate))
            store(stored, values, drawn(weight.random_bits()))

    def why_no_undo(self, group: Group) -> str | None:
        if group["momentum"] < MIN_BETA:
            return f"an update with a momentum under {MIN_BETA} cannot be undone safely"
        return why_decay_is_final(group)

    def revert_weights(self, steps: Mapping[Weight, int]) -> None:
        for weight, direction in self._directions(list(steps)):
            lr = weight.group["lr"]
            weight.values.add_(direction.mul_(lr)).div_(1 - lr * weight.group["weight_decay"])

    def revert_state(self, weight: Weight, gradient: Tensor, step: int) -> None:
        stored, momentum = weight.local_state["momentum_buffer"], weight.group["momentum"]
        if step == 1:
            stored.zero_()
            return
        noise = stored.float().abs().mul_(rounding_error(stored.dtype))
        earlier = stored.float().sub_(gradient, alpha=1 - momentum)
        # What was zero must be zero again, since orthogonalizing gives any residue the full size of an update.
        store(stored, earlier.masked_fill_(earlier.abs() <= noise, 0).div_(momentum))


def orthogonalize(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Bring each matrix's singular values near 1. Those of one shape, but for a transpose, go as one batch."""
    wide = [matrix.mT if matrix.shape[-2] > matrix.shape[-1] else matrix for matrix in matrices]
    results: dict[int, Tensor] = {}
    for shape in dict.fromkeys(matrix.shape for matrix in wide):
        indices = [index for index, matrix in enumerate(wide) if matrix.shape == shape]
        batch = torch.stack([wide[index] for index in indices])
        results.update(zip(indices, _newton_schulz(batch.flatten(0, -3)).view(batch.shape), strict=True))
    return [results[index] if wide[index] is matrix else results[index].mT for index, matrix in enumerate(matrices)]


def _newton_schulz(x: Tensor) -> Tensor:
    """For [matrices, short, long], which it overwrites."""
    a, b, c = COEFFICIENTS
    rows = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)  # one long sum would lose digits
    x.div_(torch.linalg.vector_norm(rows, dim=-2, keepdim=True).clamp_(min=1e-7))
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
