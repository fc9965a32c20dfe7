"""The interface of an optimizer's arithmetic."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchtitan.optim.rules.dispatch import for_each_weight

if TYPE_CHECKING:
    from torchtitan.distributed.world import World
    from torchtitan.optim.weight import Gradients, Weight

State = Mapping[str, Tensor]
Group = Mapping[str, Any]


class UpdateRule:
    """Write `make_state` and `update`. With `undo_weight` and `undo_state` too, it steps in backward under `exact`.

    The methods change plain float32 tensors in place: this rank's shards, or with `needs_whole_matrix` the whole
    tensors. A rule keeps nothing on itself, since only its state is saved.
    """

    # What it reads of its group beside "lr": betas, eps, weight_decay, momentum, state_dtype, or any dotted key.
    options: tuple[str, ...] = ()
    # An element's update depends on other elements, as through a norm.
    needs_whole_matrix = False
    # Keys of the state that every update overwrites before it reads them, so that an undo need not restore them.
    scratch_state: tuple[str, ...] = ()
    # If set, this rule takes only the blocks' matrices, and the rule of that name takes the rest.
    rule_for_the_rest: str | None = None
    # It may turn what an undo leaves in state that was zero into a full-size update, so `exact` restores the zeros.
    amplifies_residue = True

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """Scalars, and tensors made by torch.zeros_like(weight), which are sharded as the weight is.

        With `needs_whole_matrix`, tensors of any other shape too. Every rank holds those whole.
        """
        return {}

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        """Take one step with a clipped gradient. state["step"] counts the updates, this one included."""
        raise NotImplementedError

    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        """Take update number `step` out of the weight, by the state that it left. The gradient is gone by now."""
        raise NotImplementedError

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        """Then take the gradient out of the state. It comes from a replay, so its last bits may differ."""
        raise NotImplementedError

    def why_no_undo(self, group: Group) -> str | None:
        if type(self).undo_weight is UpdateRule.undo_weight:
            return f"{group['name']} has no undo_weight and undo_state"
        is_rounded = group.get("state_dtype") == torch.bfloat16
        return f"{group['name']}'s state is rounded to bfloat16 after it has moved the weight" if is_rounded else None

    def state_bytes(self, weight: Tensor, group: Group) -> int:
        """For the estimate, from a whole weight on the meta device."""
        return sum(tensor.nbytes for tensor in self.make_state(weight, group).values() if tensor.ndim)

    def flops(self, weight: Tensor) -> float:
        """For the estimate: the arithmetic in an update's matrix products, if it has any."""
        return 0.0

    # A step calls only the methods below, and they call those above.
    # A rule that works on many weights at once overrides them.

    def for_run(self, weights: Sequence["Weight"], world: "World", compute_dtype: torch.dtype) -> "UpdateRule":
        """The rule that steps these weights, which are all that this rank has of it."""
        return self

    def revert_weights(self, steps: Mapping["Weight", int]) -> None:
        def undo(weight: "Weight", values: Tensor, state: State, _: list[Tensor]) -> None:
            self.undo_weight(values, state, weight.group, steps[weight])

        for_each_weight(dict.fromkeys(steps, ()), undo)

    def revert_state(self, weight: "Weight", gradient: Tensor, step: int) -> None:
        def undo(weight: "Weight", values: Tensor, state: State, gradients: list[Tensor]) -> None:
            self.undo_state(values, gradients[0], state, weight.group, step)

        for_each_weight({weight: [gradient]}, undo)

    def apply(self, gradients: "Gradients", factor: float, found_inf: Tensor | None) -> None:
        """Step weights of one group.

        Where `found_inf` is 1 nothing may change, and the host must not have to read it.
        """

        def update(weight: "Weight", values: Tensor, state: State, gradients: list[Tensor]) -> None:
            clipped = gradients[0] * factor  # a copy in any case, as the gradient may be needed again
            changed, before = [values, *state.values()], []
            if found_inf is not None:
                clipped = torch.where(found_inf.bool(), 0, clipped)
                before = [tensor.clone() for tensor in changed]
            state["step"].add_(1)
            self.update(values, clipped, state, weight.group)
            if found_inf is not None:
                for tensor, old in zip(changed, before, strict=True):
                    tensor.copy_(torch.where(found_inf.bool(), old, tensor))

        for_each_weight({weight: [gradient] for weight, gradient in gradients.items()}, update)
