"""Context parallelism: ranks share a sequence's positions, and meet only in attention."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torchtitan.config.schema import ParallelismConfig
from torchtitan.distributed.world import World
from torchtitan.models.attention import Attend, CausalAttention, Mask, attention, attention_mask
from torchtitan.parallel.all_to_all import all_to_all

_DEALT_RUN = 128  # FlexAttention's block


def deal_positions(seq_len: int, ranks: int, balancer: str) -> Tensor:
    """Each rank's positions, [ranks, seq_len / ranks].

    Late positions attend to more keys. Dealing runs forth and back gives every rank the same work.
    """
    positions = torch.arange(seq_len)
    if ranks == 1 or balancer == "none":
        return positions.view(ranks, -1)
    half = seq_len // (2 * ranks)
    runs = positions.view(-1, 2, ranks, half if balancer == "headtail" else math.gcd(half, _DEALT_RUN))
    return torch.stack([runs[:, 0], runs[:, 1].flip(1)], dim=1).permute(2, 0, 1, 3).flatten(1)


class SequenceSplit:
    """This rank's positions, and the attention that goes with them. One rank has them all."""

    def __init__(self, world: World, parallelism: ParallelismConfig) -> None:
        self.device, self.ranks = world.device, world.layout.context
        self.mesh = world.context_mesh
        self.is_ulysses = parallelism.context_parallel_rotate_method == "alltoall"
        # With Ulysses, every rank attends over whole sequences, which is balanced as it is.
        self.balancer = "none" if self.is_ulysses else parallelism.context_parallel_load_balancer
        self.rank = self.mesh.get_local_rank() if self.mesh else 0
        self._dealt: dict[int, Tensor] = {}

    def all_positions(self, seq_len: int) -> Tensor:
        if seq_len not in self._dealt:
            self._dealt[seq_len] = deal_positions(seq_len, self.ranks, self.balancer).to(self.device)
        return self._dealt[seq_len]

    def positions(self, seq_len: int) -> Tensor:
        return self.all_positions(seq_len)[self.rank]

    def make_attention(self, positions: Tensor, documents: Tensor | None, window: int = 0) -> Attend:
        if self.mesh is None:
            return CausalAttention(positions, documents, window)
        all_positions = self.all_positions(len(positions) * self.ranks).flatten()
        if self.is_ulysses:
            return _UlyssesAttention(self.mesh.get_group(), CausalAttention(all_positions, documents, window))
        return _GatheredAttention(self.mesh, attention_mask(positions, all_positions, documents, window))


class _GatheredAttention:
    """This rank's queries against everyone's keys and values."""

    def __init__(self, mesh: Any, mask: Mask) -> None:
        self.mesh, self.mask = mesh, mask

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # Stacked so that one collective carries both; Partial makes backward a reduce-scatter.
        pair = DTensor.from_local(torch.stack([keys, values]), self.mesh, [Shard(2)])
        # Not full_tensor, whose grad_placements torch 2.11 cannot compile.
        keys, values = pair.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return attention(queries, keys, values, self.mask)


class _UlyssesAttention:
    """An all-to-all turns a shard of the positions into a shard of the heads, and another turns it back."""

    def __init__(self, group: dist.ProcessGroup, attend: Attend) -> None:
        self.group, self.ranks, self.attend = group, group.size(), attend

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        copies = self.ranks // math.gcd(self.ranks, keys.shape[2])
        if copies > 1:
            keys, values = keys.repeat_interleave(copies, dim=2), values.repeat_interleave(copies, dim=2)
        output = self.attend(*(self._exchange(tensor, 2, 1) for tensor in (queries, keys, values)))
        return self._exchange(output, 1, 2)

    def _exchange(self, tensor: Tensor, split_dim: int, join_dim: int) -> Tensor:
        received = all_to_all(torch.stack(tensor.chunk(self.ranks, split_dim)), self.group)
        return torch.cat(received.unbind(), join_dim)
