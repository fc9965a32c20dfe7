"""FSDP's two collectives as direct exchanges between a few CPU ranks.

Gloo gathers into a buffer of its own and copies, and its reduce-scatter is an all-reduce of a copy. The cores that
train do that work, and it takes them twice as long as this.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from torchtitan._compat.process_groups import wait_for_transfers

MOST_RANKS = 4  # a rank makes two transfers for each peer, so larger groups keep FSDP's own collectives


def exchange_directly(module: FSDPModule) -> None:
    module.set_custom_all_gather(_AllGather())
    module.set_custom_reduce_scatter(_SumScatter())


class _AllGather(DefaultAllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        rows = output_tensor.view(group.size(), len(input_tensor))
        rows[group.rank()] = input_tensor  # costs nothing where FSDP gathers in place
        _exchange(group, [input_tensor for _ in _peers(group)], [rows[peer] for peer in _peers(group)])


class _SumScatter(DefaultReduceScatter):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> Any:
        if op != dist.ReduceOp.SUM:
            raise NotImplementedError(f"FSDP asked for {op}, but gradients are only ever summed.")
        rows = input_tensor.view(group.size(), len(output_tensor))
        received = torch.empty_like(rows[1:])
        _exchange(group, [rows[peer] for peer in _peers(group)], received.unbind())
        output_tensor.copy_(rows[group.rank()])
        for share in received:
            output_tensor += share


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


def _exchange(group: dist.ProcessGroup, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
    transfers = []
    for peer, sent, received in zip(_peers(group), outgoing, incoming, strict=True):
        transfers += [dist.irecv(received, group=group, group_src=peer), dist.isend(sent, group=group, group_dst=peer)]
    wait_for_transfers(transfers)
