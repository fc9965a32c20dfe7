"""A differentiable all-to-all, for context parallelism and expert parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

SplitSizes = list[int] | None


def all_to_all(rows: Tensor, group: dist.ProcessGroup, sent: SplitSizes = None, received: SplitSizes = None) -> Tensor:
    """`sent` and `received` give the number of rows to and from each rank. Without them, the rows are split evenly."""
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup, sent: SplitSizes, received: SplitSizes) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return _all_to_all(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, ctx.group, sent=ctx.received, received=ctx.sent), None, None, None


def _all_to_all(rows: Tensor, group: dist.ProcessGroup, sent: SplitSizes, received: SplitSizes) -> Tensor:
    output = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows.contiguous(), received, sent, group=group)
    return output
