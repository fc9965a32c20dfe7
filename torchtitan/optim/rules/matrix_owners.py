"""Gives each sharded matrix to one of the ranks that share it, for work that needs it whole."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.distributed.shards import chunk_of, local_ranges, mesh_coordinates, replica_coordinates
from torchtitan.distributed.world import World
from torchtitan.optim.weight import Weight

Transform = Callable[[Sequence[Tensor]], list[Tensor]]
Shards = dict[Weight, Tensor]
Region = list[range]  # of a whole weight


class _Sharing(NamedTuple):
    """For a matrix; or, in a stack of matrices, for those of which this rank holds a part. All are by rank."""

    held: dict[int, Region]
    owned: dict[int, Region]  # whole matrices
    replica: dict[int, list[int]]  # an owner takes the shards of its own replica


class MatrixOwners:
    """Ranks are numbered within the stage, whose order is that of a weight's mesh."""

    def __init__(self, costs: Mapping[Weight, float], world: World, dtype: torch.dtype) -> None:
        self.device, self.dtype = world.device, dtype
        self.group = next(iter(costs)).stage_group
        self.rank, self.ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.owner: dict[Weight, int] = {}
        # Block by block, the costliest matrix goes to the least loaded rank, so that any few blocks are even too.
        loads = [(0.0, rank) for rank in range(self.ranks)]
        for block in _by_block([weight for weight in costs if weight.parameter.ndim == 2]):
            for weight in sorted(block, key=costs.__getitem__, reverse=True):
                load, self.owner[weight] = loads[0]
                heapq.heapreplace(loads, (load + costs[weight], self.owner[weight]))
        self._sharing = cache(self._find_sharing)

    def transform(self, shards: Mapping[Weight, Tensor], work: Transform) -> Iterator[tuple[Weight, Tensor]]:
        """This rank's shard of what `work` makes of each whole matrix. Collective within the stage.

        `work` gets one block's matrices at a time, so a result is the same whichever others are asked for.
        """
        blocks = _by_block(list(shards))
        # Enough blocks at once to give every rank work, and no more, as the exchange takes memory.
        at_once = -(-self.ranks // sum(math.prod(weight.parameter.shape[:-2]) for weight in blocks[0]))
        for start in range(0, len(blocks), at_once):
            weights = list(itertools.chain(*blocks[start : start + at_once]))
            own = {weight: shards[weight].to(self.device, self.dtype) for weight in weights}
            sent = {weight: own.pop(weight) for weight in weights if self.group and len(self._sharing(weight).held) > 1}
            whole = own | self._to_owners(sent) if self.group else own
            done: Shards = {}
            for block in _by_block(list(whole)):
                done.update(zip(block, work([whole.pop(weight) for weight in block]), strict=True))
            results = done | self._from_owners(done, sent) if self.group else done
            for weight in weights:
                yield weight, results.pop(weight).to(shards[weight].device)

    def _find_sharing(self, weight: Weight) -> _Sharing:
        parameter, owner = weight.parameter, self.owner.get(weight)
        whole = [range(size) for size in parameter.shape]
        peers = range(self.ranks) if owner in (None, self.rank) else (owner, self.rank)
        places = {rank: mesh_coordinates(parameter, rank) for rank in peers}
        held = {rank: local_ranges(parameter, place) for rank, place in places.items()}
        replica = {rank: replica_coordinates(parameter, place) for rank, place in places.items()}
        if owner is not None:
            return _Sharing(held, {owner: whole}, replica)
        # The ranks that hold parts of the same matrices divide them. Where those are few, the ranks take turns.
        matrices = held[self.rank][0]
        held = {rank: region for rank, region in held.items() if region[0] == matrices}
        turns = enumerate(held, start=weight.index * len(matrices))
        shares = {rank: chunk_of(matrices, len(held), turn % len(held)) for turn, rank in turns}
        return _Sharing(held, {rank: [share, *whole[1:]] for rank, share in shares.items() if share}, replica)

    def _in_shards(self, shards: Shards, *, all_replicas: bool) -> Iterator[tuple[int, Tensor]]:
        """Each owner, with its part of this rank's shard."""
        for weight, shard in shards.items():
            held, owned, replica = self._sharing(weight)
            for rank, region in owned.items():
                if all_replicas or replica[rank] == replica[self.rank]:
                    yield rank, _overlap(shard, held[self.rank], region)

    def _in_owned(self, matrices: Shards, *, all_replicas: bool) -> Iterator[tuple[int, Tensor]]:
        """Each holder, with its part of the matrices that this rank owns."""
        for weight, whole in matrices.items():
            held, owned, replica = self._sharing(weight)
            for rank, region in held.items():
                if all_replicas or replica[rank] == replica[self.rank]:
                    yield rank, _overlap(whole, owned[self.rank], region)

    def _to_owners(self, shards: Shards) -> Shards:
        regions = {weight: self._sharing(weight).owned.get(self.rank) for weight in shards}
        whole = {weight: shards[weight].new_empty([*map(len, region)]) for weight, region in regions.items() if region}
        self._exchange([*self._in_shards(shards, all_replicas=False)], [*self._in_owned(whole, all_replicas=False)])
        return whole

    def _from_owners(self, done: Shards, like: Shards) -> Shards:
        """Every replica gets the same bits."""
        whole = {weight: done[weight] for weight in like if weight in done}
        shards = {weight: torch.empty_like(shard) for weight, shard in like.items()}
        self._exchange([*self._in_owned(whole, all_replicas=True)], [*self._in_shards(shards, all_replicas=True)])
        return shards

    def _exchange(self, sent: list[tuple[int, Tensor]], received: list[tuple[int, Tensor]]) -> None:
        """One all-to-all. Each entry names its peer, and those of one peer are in the same order on both sides."""

        def buffer_for(entries: list[tuple[int, Tensor]]) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
            tensors, counts = [tensor for _, tensor in sorted(entries, key=lambda entry: entry[0])], [0] * self.ranks
            for peer, tensor in entries:
                counts[peer] += math.prod(tensor.shape)
            buffer = torch.empty(sum(counts), dtype=self.dtype, device=self.device)
            slots = buffer.split([tensor.numel() for tensor in tensors]) if tensors else ()
            return (
                buffer,
                counts,
                [(tensor, slot.view(tensor.shape)) for tensor, slot in zip(tensors, slots, strict=True)],
            )

        outgoing, sent_counts, sources = buffer_for(sent)
        incoming, received_counts, targets = buffer_for(received)
        for tensor, slot in sources:
            slot.copy_(tensor)
        dist.all_to_all_single(incoming, outgoing, received_counts, sent_counts, group=self.group)
        for tensor, slot in targets:
            tensor.copy_(slot)


def _overlap(tensor: Tensor, region: Region, other: Region) -> Tensor:
    """A view of what `other` covers of a tensor that holds `region`."""
    pairs = zip(region, other, strict=True)
    return tensor[tuple(slice(max(0, b.start - a.start), max(0, b.stop - a.start)) for a, b in pairs)]


def _by_block(weights: list[Weight]) -> list[list[Weight]]:
    """In the model's order, whatever the order in which their gradients came."""
    in_order = sorted(weights, key=lambda weight: weight.index)
    return [list(block) for _, block in itertools.groupby(in_order, lambda weight: weight.block)]
