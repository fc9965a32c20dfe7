"""A Shampoo-like optimizer: a rule that needs whole matrices, and has state that is not shaped like the weight.

torchtitan train --experimental.custom_import examples/shampoo.py --optimizer.name Shampoo --optimizer.lr 3e-3
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchtitan import UpdateRule, register_optimizer

State, Group = Mapping[str, Tensor], Mapping[str, float]
DAMPING = 0.01  # added as a fraction of the mean eigenvalue, to keep the inverse root well conditioned
UPDATE_RMS = 0.2  # about the RMS of AdamW's update, so that AdamW's learning rate carries over


def inverse_fourth_root(factor: Tensor) -> Tensor:
    eigenvalues, eigenvectors = torch.linalg.eigh(factor.double())
    eigenvalues = eigenvalues.clamp(min=0)
    damped = eigenvalues + DAMPING * eigenvalues.mean(-1, keepdim=True) + 1e-30
    return ((eigenvectors * damped[..., None, :] ** -0.25) @ eigenvectors.mT).float()


class Shampoo(UpdateRule):
    """Preconditions the momentum M as L^-1/4 M R^-1/4, where L averages G Gᵀ and R averages Gᵀ G."""

    options = ("momentum", "weight_decay")
    needs_whole_matrix = True  # each matrix is then gathered and updated on one owner rank
    rule_for_the_rest = "AdamW"  # for embeddings, the head and vectors

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        *experts, rows, columns = weight.shape
        left, right = (torch.zeros(*experts, size, size, device=weight.device) for size in (rows, columns))
        return {"momentum": torch.zeros_like(weight), "left": left, "right": right}  # only the momentum is sharded

    def statistics(self, gradient: Tensor) -> dict[str, Tensor]:
        return {"momentum": gradient, "left": gradient @ gradient.mT, "right": gradient.mT @ gradient}

    def direction(self, state: State) -> Tensor:
        direction = inverse_fourth_root(state["left"]) @ state["momentum"] @ inverse_fourth_root(state["right"])
        rms = direction.square().mean((-2, -1), keepdim=True).sqrt()
        return UPDATE_RMS * direction / rms.clamp(min=1e-12)

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        for key, value in self.statistics(gradient).items():
            state[key].lerp_(value, 1 - group["momentum"])
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(self.direction(state), alpha=group["lr"])

    # The direction depends on the state alone, so an update can be undone after its gradient is freed.
    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        weight.add_(self.direction(state), alpha=group["lr"]).div_(1 - group["lr"] * group["weight_decay"])

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        for key, value in self.statistics(gradient).items():
            state[key].sub_(value, alpha=1 - group["momentum"]).div_(group["momentum"])


register_optimizer("Shampoo", Shampoo)
