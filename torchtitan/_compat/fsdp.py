"""FSDP's internals: the references that it keeps to gradients, and faster collectives for a few CPU ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from torchtitan._compat.process_groups import wait_for_p2p

# `use_p2p_collectives` takes a send and a receive for each peer, so larger groups keep FSDP's own collectives.
MAX_P2P_COLLECTIVE_RANKS = 4


def parameter_groups(model: nn.Module) -> Iterator[Any]:
    """Yields the model's FSDPParamGroups."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)  # before torch 2.12, a module has at most one group
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def release_all_reduced_gradients(groups: list[Any]) -> None:
    """Drops the references that HSDP keeps to reduced gradients until backward ends. Call it from a gradient hook.

    Otherwise freeing a gradient in backward would save no memory. FSDP keeps the references so that the allocator does
    not reuse memory that the all-reduce stream is still reading. Gradient hooks run on that stream, so `record_stream`
    gives the same protection.
    """
    for group in groups:
        if group._all_reduce_state is not None:
            gradients = group._all_reduce_state.all_reduce_input
            if gradients.is_cuda:
                gradients.record_stream(torch.cuda.current_stream())
            group._all_reduce_state = None


def allow_two_reduce_scatters(module: FSDPModule) -> None:
    """Lets compute continue while two reduce-scatters are in flight. Before torch 2.13, FSDP allows only one."""
    if hasattr(module, "set_reduce_scatter_max_input_buffers"):
        module.set_reduce_scatter_max_input_buffers(2)


def use_p2p_collectives(module: FSDPModule) -> None:
    """Replaces FSDP's all-gather and reduce-scatter with sends and receives, which take half the time on gloo.

    Gloo's all-gather goes through a buffer of its own, and its reduce-scatter all-reduces a copy of the input. Those
    copies run on the same cores as training.
    """
    module.set_custom_all_gather(_P2PAllGather())
    module.set_custom_reduce_scatter(_P2PReduceScatter())


class _P2PAllGather(DefaultAllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        shards = output_tensor.view(group.size(), len(input_tensor))  # [ranks, shard elements]
        shards[group.rank()] = input_tensor  # a no-op when FSDP gathers in place
        _exchange(group, [input_tensor for _ in _peers(group)], [shards[peer] for peer in _peers(group)])


class _P2PReduceScatter(DefaultReduceScatter):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> Any:
        if op != dist.ReduceOp.SUM:
            raise NotImplementedError(f"FSDP asked for {op}, but gradients are only ever summed.")
        shards = input_tensor.view(group.size(), len(output_tensor))  # [ranks, shard elements]
        received = torch.empty_like(shards[1:])  # [peers, shard elements]
        _exchange(group, [shards[peer] for peer in _peers(group)], received.unbind())
        output_tensor.copy_(shards[group.rank()])
        for shard in received:
            output_tensor += shard


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


def _exchange(group: dist.ProcessGroup, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
    """Sends one tensor to each peer, and receives one from each."""
    works = []
    for peer, sent, received in zip(_peers(group), outgoing, incoming, strict=True):
        works.append(dist.irecv(received, group=group, group_src=peer))
        works.append(dist.isend(sent, group=group, group_dst=peer))
    wait_for_p2p(works)
