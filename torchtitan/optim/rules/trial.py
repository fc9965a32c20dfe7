"""Tries a user's rule on a small matrix, for the faults that would train on in silence."""

import torch
from torch import Tensor

from torchtitan.errors import UserError
from torchtitan.optim.rules.adam import Adam
from torchtitan.optim.rules.base import Group, UpdateRule
from torchtitan.optim.rules.muon import Muon
from torchtitan.optim.rules.torch_optim import TorchOptimizer
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update

_STEPS = 3
_PER_WEIGHT = ("update", "undo_weight", "undo_state")


def try_rule(rule: UpdateRule, options: Group) -> None:
    if isinstance(rule, Adam | Muon):
        if unused := [name for name in _PER_WEIGHT if getattr(type(rule), name) is not getattr(UpdateRule, name)]:
            raise UserError(
                f"{options['name']}'s {' and '.join(unused)} would never be called, since Adam and Muon step many "
                "weights at once. Subclass UpdateRule instead."
            )
        return
    group = {**options, "lr": 0.01}  # a run's own rate may be too small to show anything
    start, *gradients = torch.randn(1 + _STEPS, 4, 6, generator=torch.Generator().manual_seed(0), device="cpu")

    def trained(index: tuple[slice, slice] = (slice(None), slice(None)), steps: int = _STEPS) -> Weight:
        weight = Weight("trial", torch.nn.Parameter(start[index].clone()), group, rule)
        for gradient in gradients[:steps]:
            update({weight: gradient[index].clone()})
        return weight

    whole, corner = trained(), (slice(2), slice(3))
    if not _agree(whole.values, trained().values):
        raise UserError(
            f"{group['name']} gives two results for the same gradients, so ranks would drift apart. A rule must draw "
            "no random numbers, and keep nothing outside its state."
        )
    if not rule.needs_whole_matrix and not _agree(whole.values[corner], trained(corner).values):
        raise UserError(
            f"{group['name']} moves a part of a matrix differently from the whole, so its result would depend on "
            "the layout. Write it as an UpdateRule with needs_whole_matrix = True."
        )
    if isinstance(rule, TorchOptimizer) and not _agree(whole.values, rule.train_alone(start, gradients, group)):
        raise UserError(
            f"{group['name']} keeps something outside its `state`, such as a step count in its group, which would be "
            "neither kept nor saved. Write it as an UpdateRule."
        )
    if rule.why_no_undo(group) is None:
        undo_weights({whole: _STEPS})
        undo_state(whole, gradients[-1], _STEPS)
        earlier = trained(steps=_STEPS - 1)
        found, expected = ({"the weight": each.values, **each.local_state} for each in (whole, earlier))
        if wrong := [key for key in found if key not in rule.scratch_state and not _agree(found[key], expected[key])]:
            raise UserError(
                f"{group['name']}'s undo_weight and undo_state do not restore {' or '.join(wrong)}. Mend them; or list "
                "what every update overwrites in scratch_state; or remove both, and it steps after backward."
            )


def _agree(first: Tensor, second: Tensor) -> bool:
    rounding = max(1e-6, 4 * torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return (first - second).abs().max().item() <= rounding * max(1, second.abs().max().item())
