"""An all-to-all that autograd can go back through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Sizes = list[int] | None


def all_to_all(rows: Tensor, group: dist.ProcessGroup, sent: Sizes = None, received: Sizes = None) -> Tensor:
    """`sent` and `received` count the rows for and from each rank. Without them, all counts are equal."""
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup, sent: Sizes, received: Sizes) -> Tensor:
        ctx.way_back = group, received, sent
        return _exchange(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.way_back), None, None, None


def _exchange(rows: Tensor, group: dist.ProcessGroup, sent: Sizes, received: Sizes) -> Tensor:
    arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
