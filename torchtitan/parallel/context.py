"""Context parallelism: ranks shard every sequence's positions, and communicate only in attention."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torchtitan.config.schema import ParallelismConfig
from torchtitan.distributed.world import World
from torchtitan.models.attention import Attend, CausalAttention, Mask, attention, attention_mask
from torchtitan.parallel.all_to_all import all_to_all

_FLEX_BLOCK_SIZE = 128
_SEQ_DIM, _HEAD_DIM = 1, 2  # of queries, keys and values, which are [batch, seq, heads, head_dim]


def shard_positions(seq_len: int, ranks: int, balancer: str) -> Tensor:
    """Each rank's positions, [ranks, seq_len / ranks].

    Late positions attend to more keys. To give every rank the same work, a load balancer assigns chunks of positions in
    zigzag order: to ranks 0, 1, 2, then 2, 1, 0. "headtail" does so once, and "ptrr" repeatedly with small chunks.
    """
    positions = torch.arange(seq_len)
    if ranks == 1 or balancer == "none":
        return positions.view(ranks, -1)
    half_shard = seq_len // (2 * ranks)
    chunk_size = half_shard if balancer == "headtail" else math.gcd(half_shard, _FLEX_BLOCK_SIZE)
    chunks = positions.view(-1, 2, ranks, chunk_size)  # [repeats, direction, ranks, chunk_size]
    zigzag = torch.stack([chunks[:, 0], chunks[:, 1].flip(1)], dim=1)
    return zigzag.permute(2, 0, 1, 3).flatten(1)


class SequenceSharding:
    """This rank's positions, and the attention that goes with them. Without context parallelism it has them all."""

    def __init__(self, world: World, parallelism: ParallelismConfig) -> None:
        self.device = world.device
        self.mesh = world.context_mesh
        self.ranks = world.layout.context
        self.rank = self.mesh.get_local_rank() if self.mesh else 0
        self.is_ulysses = parallelism.context_parallel_rotate_method == "alltoall"
        # With Ulysses every rank attends over whole sequences, so the load is balanced already.
        self.balancer = "none" if self.is_ulysses else parallelism.context_parallel_load_balancer
        self._positions_by_length: dict[int, Tensor] = {}

    def all_positions(self, seq_len: int) -> Tensor:
        """[ranks, seq_len / ranks], on the device."""
        if seq_len not in self._positions_by_length:
            self._positions_by_length[seq_len] = shard_positions(seq_len, self.ranks, self.balancer).to(self.device)
        return self._positions_by_length[seq_len]

    def positions(self, seq_len: int) -> Tensor:
        return self.all_positions(seq_len)[self.rank]

    def make_attention(self, positions: Tensor, documents: Tensor | None, window: int = 0) -> Attend:
        if self.mesh is None:
            return CausalAttention(positions, documents, window)
        all_positions = self.all_positions(len(positions) * self.ranks).flatten()
        if self.is_ulysses:
            return _UlyssesAttention(self.mesh.get_group(), CausalAttention(all_positions, documents, window))
        return _AllGatherAttention(self.mesh, attention_mask(positions, all_positions, documents, window))


class _AllGatherAttention:
    """Attends from this rank's queries to all ranks' keys and values."""

    def __init__(self, mesh: DeviceMesh, mask: Mask) -> None:
        self.mesh = mesh
        self.mask = mask

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        # One all-gather carries both: [2, batch, seq / cp, kv_heads, head_dim], or side by side if their sizes differ.
        if keys.shape == values.shape:
            keys, values = self._all_gather(torch.stack([keys, values]), 1 + _SEQ_DIM)
        else:
            sizes = [keys.shape[-1], values.shape[-1]]
            keys, values = self._all_gather(torch.cat([keys, values], dim=-1), _SEQ_DIM).split(sizes, dim=-1)
        return attention(queries, keys, values, self.mask, scale=scale)

    def _all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        # Partial makes backward a reduce-scatter. Not full_tensor, whose grad_placements torch 2.11 cannot compile.
        gathered = DTensor.from_local(tensor, self.mesh, [Shard(dim)]).redistribute(placements=[Replicate()])
        return gathered.to_local(grad_placements=[Partial()])


class _UlyssesAttention:
    """An all-to-all turns a shard of the positions into a shard of the heads, and another turns the output back."""

    def __init__(self, group: dist.ProcessGroup, attend: Attend) -> None:
        self.group = group
        self.ranks = group.size()
        self.attend = attend

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        repeats = self.ranks // math.gcd(self.ranks, keys.shape[_HEAD_DIM])
        if repeats > 1:  # so that the ranks can divide the key-value heads
            keys = keys.repeat_interleave(repeats, dim=_HEAD_DIM)
            values = values.repeat_interleave(repeats, dim=_HEAD_DIM)
        # Each is [batch, seq, heads / cp, head_dim] in between.
        queries, keys, values = (self._exchange(tensor, _HEAD_DIM, _SEQ_DIM) for tensor in (queries, keys, values))
        output = self.attend(queries, keys, values, scale)
        return self._exchange(output, _SEQ_DIM, _HEAD_DIM)

    def _exchange(self, tensor: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
        received = all_to_all(torch.stack(tensor.chunk(self.ranks, scatter_dim)), self.group)
        return torch.cat(received.unbind(), gather_dim)
