"""Copies tokens to their destinations, which are experts or ranks, and sums the results back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_rows(source: Tensor, rows: Tensor, starts: Tensor, *, max_rows: int) -> Tensor:
    """For each token t, the sum of `source[rows[starts[t] : starts[t + 1]]]`, which are 1 to `max_rows` rows."""
    if not torch.compiler.is_compiling():
        return F.embedding_bag(rows, source, starts, mode="sum", include_last_offset=True)
    # embedding_bag's CUDA kernel is slow. The compiler fuses this loop into one pass over the source.
    first, last = starts[:-1], starts[1:] - 1
    total = source[rows[first]].float()
    for offset in range(1, max_rows):
        row, exists = rows[torch.minimum(first + offset, last)], first + offset <= last
        total = total + source[row].where(exists[:, None], 0)
    return total.to(source.dtype)


class Permutation:
    """One row for each pair of a token and a destination, sorted by destination. Nothing here waits for the device."""

    def __init__(self, destinations: Tensor, n_destinations: int, n_rows: int, sum_rows: Callable[..., Tensor]) -> None:
        """`destinations` is [tokens, k], where `n_destinations` marks an unused slot. `n_rows` slots are used."""
        tokens, self.slots_per_token = destinations.shape
        self.sum_rows = sum_rows
        self.destination_of_row, self.slot_of_row = (each[:n_rows] for each in destinations.flatten().sort(stable=True))
        self.token_of_row = self.slot_of_row // self.slots_per_token
        all_destinations = torch.arange(n_destinations, device=destinations.device)
        self.ends = torch.searchsorted(self.destination_of_row, all_destinations, right=True, out_int32=True)
        sorted_tokens, self.rows_by_token = self.token_of_row.sort(stable=True)
        self.starts = torch.searchsorted(sorted_tokens, torch.arange(tokens + 1, device=destinations.device))

    def permute(self, tokens: Tensor) -> Tensor:
        """[tokens, width] to [rows, width]."""
        return _Permute.apply(tokens, self)

    def unpermute(self, rows: Tensor) -> Tensor:
        """[rows, width] to the sum of each token's rows, [tokens, width]."""
        return _Unpermute.apply(rows, self)


# Each is the other's backward. Autograd's own would add with atomics, in an order that differs from run to run.
class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.save_for_backward(permutation.rows_by_token, permutation.starts)
        ctx.sum_rows, ctx.max_rows = permutation.sum_rows, permutation.slots_per_token
        return tokens.index_select(0, permutation.token_of_row)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.sum_rows(gradient, *ctx.saved_tensors, max_rows=ctx.max_rows), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation) -> Tensor:
        # Not save_for_backward: activation checkpointing would then recompute the whole layer to get it back.
        ctx.token_of_row = permutation.token_of_row
        indices = permutation.rows_by_token, permutation.starts
        return permutation.sum_rows(rows.detach(), *indices, max_rows=permutation.slots_per_token)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, ctx.token_of_row), None
