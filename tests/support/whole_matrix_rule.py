"""A plug-in whose rule needs whole matrices: momentum, scaled by its norm over the last dimension."""

import torch

from torchtitan import UpdateRule, register_optimizer


class RowNormalized(UpdateRule):
    needs_whole_matrix = True
    scratch_state = ("norm",)

    def make_state(self, weight, group):
        return {"momentum": torch.zeros_like(weight), "norm": weight.new_zeros(())}

    def direction(self, state):
        return state["momentum"] / (state["momentum"].norm(dim=-1, keepdim=True) + state["norm"] / 10)

    def update(self, weight, gradient, state, group):
        state["momentum"].mul_(0.9).add_(gradient)
        state["norm"].copy_(state["momentum"].norm())
        weight.sub_(self.direction(state), alpha=group["lr"])

    def undo_weight(self, weight, state, group, step):
        weight.add_(self.direction(state), alpha=group["lr"])

    def undo_state(self, weight, gradient, state, group, step):
        state["momentum"].sub_(gradient).div_(0.9)


register_optimizer("RowNormalized", RowNormalized)
