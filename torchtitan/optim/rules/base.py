"""`UpdateRule`, the interface of an optimizer's arithmetic."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchtitan.optim.rules.dispatch import for_each_weight

if TYPE_CHECKING:
    from torchtitan.distributed.world import World
    from torchtitan.optim.weight import Gradients, Weight

State = Mapping[str, Tensor]  # one weight's optimizer state
Group = Mapping[str, Any]  # its parameter group: "name", "lr" and the rule's options

_UNDO_METHODS = ("undo_weight", "undo_state")
_BATCHED_METHODS = ("apply", "revert_weights", "revert_state")


class UpdateRule:
    """An optimizer. Implement `make_state` and `update`; add `undo_weight` and `undo_state` for the route `exact`.

    The methods change plain float32 tensors in place. These are this rank's shards, or the whole tensors if
    `needs_whole_matrix` is set. A rule must keep nothing on `self` between steps, since only its state is checkpointed.
    """

    # What it reads from its group besides "lr": betas, eps, weight_decay, momentum, state_dtype, or any dotted key.
    options: tuple[str, ...] = ()
    # Set this if an element's update depends on other elements, for example through a norm.
    needs_whole_matrix = False
    # Keys of the state that every update overwrites before it reads them, so that an undo need not restore them.
    scratch_state: tuple[str, ...] = ()
    # If set, this rule gets only the blocks' matrices, and the optimizer of that name gets the other weights.
    rule_for_the_rest: str | None = None
    # An undo leaves rounding error in state that was zero, and a rule that normalizes its update would blow that up to
    # full size. Unless this is false, the route `exact` therefore records zero rows of the state and restores them.
    amplifies_residue = True
    # "AdamW" or "Muon": the optimizer whose learning rate factors suit this rule under muP. None refuses muP.
    mup_like: str | None = None

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """Returns scalars, and tensors made by torch.zeros_like(weight), which are sharded like the weight.

        With `needs_whole_matrix`, tensors may have any other shape too. Those are replicated on every rank.
        """
        return {}

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        """Takes one step with a clipped gradient. state["step"] counts the updates, including this one."""
        raise NotImplementedError

    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        """Reverts the weight's update number `step`, from the state after it. The gradient has been freed by now."""
        raise NotImplementedError

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        """Reverts the state, after `undo_weight`. The gradient comes from a replay, so its last bits may differ."""
        raise NotImplementedError

    def why_no_undo(self, group: Group) -> str | None:
        """The reason why an update with these options cannot be undone, or None if it can."""
        if type(self).undo_weight is UpdateRule.undo_weight:
            return f"{group['name']} has no undo_weight and undo_state"
        if group.get("state_dtype") == torch.bfloat16:
            return f"{group['name']}'s state is rounded to bfloat16 after it has moved the weight"
        return None

    def state_bytes(self, weight: Tensor, group: Group) -> int:
        """For the estimator: the size of the state, given a whole weight on the meta device."""
        return sum(tensor.nbytes for tensor in self.make_state(weight, group).values() if tensor.ndim)

    def flops(self, weight: Tensor) -> float:
        """For the estimator: the FLOPs of an update's matmuls, if it has any."""
        return 0.0

    # A training step calls only the batched methods below. By default they call the methods above for each weight.
    # Adam and Muon override them to compute the same result with fused kernels and less communication.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Gives up inherited batched kernels if a subclass overrides a method that they would bypass."""
        super().__init_subclass__(**kwargs)
        if cls.apply is UpdateRule.apply:
            return
        kernel_class = next(base for base in cls.__mro__ if "apply" in vars(base))
        overridden = [
            name for name in ("update", *_UNDO_METHODS) if getattr(cls, name) is not getattr(kernel_class, name)
        ]
        to_reset = list(_BATCHED_METHODS) if overridden else []
        if overridden == ["update"]:  # the inherited inverse is that of another update
            to_reset += _UNDO_METHODS
        for name in to_reset:
            setattr(cls, name, getattr(UpdateRule, name))

    @property
    def has_batched_kernels(self) -> bool:
        return type(self).apply is not UpdateRule.apply

    def bind(self, weights: Sequence["Weight"], world: "World", compute_dtype: torch.dtype) -> "UpdateRule":
        """The instance that will step `weights`, which are all of this rank's weights that use this rule."""
        return self

    def apply(self, gradients: "Gradients", clip_factor: float, found_inf: Tensor | None) -> None:
        """Updates weights of one parameter group. If `found_inf` is 1, nothing may change; reading it would sync."""

        def update(weight: "Weight", values: Tensor, state: State, gradient: Tensor | None) -> None:
            assert gradient is not None
            clipped = gradient * clip_factor  # always a copy, since the route may need the gradient again
            tensors = [values, *state.values()]
            backups = []
            if found_inf is not None:
                clipped = torch.where(found_inf.bool(), 0, clipped)
                backups = [tensor.clone() for tensor in tensors]
            state["step"].add_(1)
            self.update(values, clipped, state, weight.group)
            if found_inf is not None:
                for tensor, backup in zip(tensors, backups, strict=True):
                    tensor.copy_(torch.where(found_inf.bool(), backup, tensor))

        for_each_weight(gradients, update)

    def revert_weights(self, steps: Mapping["Weight", int]) -> None:
        """`undo_weight` for weights of one parameter group, each with the number of the update to revert."""

        def undo(weight: "Weight", values: Tensor, state: State, gradient: Tensor | None) -> None:
            self.undo_weight(values, state, weight.group, steps[weight])

        for_each_weight(dict.fromkeys(steps), undo)

    def revert_state(self, weight: "Weight", gradient: Tensor, step: int) -> None:
        """`undo_state` for one weight, given this rank's shard of its gradient."""

        def undo(weight: "Weight", values: Tensor, state: State, gradient: Tensor | None) -> None:
            assert gradient is not None
            self.undo_state(values, gradient, state, weight.group, step)

        for_each_weight({weight: gradient}, undo)
