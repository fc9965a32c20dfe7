"""Moves tokens into the order of their experts, and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class ByExpert:
    """The assignments of [tokens, k] choices, sorted by expert. Nothing here waits for the device."""

    def __init__(self, choices: Tensor, n_experts: int) -> None:
        experts, self.order = choices.flatten().sort(stable=True)
        self.ends = torch.searchsorted(experts, torch.arange(n_experts, device=choices.device), right=True)
        self._tokens = self.order // choices.shape[1]  # of each assignment
        self._places = self.order.argsort().view(choices.shape)  # of each token's assignments

    def spread(self, tokens: Tensor) -> Tensor:
        """A copy of a token's row for each of its assignments."""
        return _Spread.apply(tokens, self._tokens, self._places)

    def collect(self, assignments: Tensor) -> Tensor:
        """The sum of each token's rows."""
        return _Collect.apply(assignments, self._tokens, self._places)


# Each is the other's backward. Autograd's own would add with atomics, in an order that differs from run to run.
class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return rows.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Collect.apply(gradient, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return F.embedding_bag(places, rows.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Spread.apply(gradient, *ctx.saved_tensors), None, None
