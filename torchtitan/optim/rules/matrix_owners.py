"""Gives each sharded matrix to one of the ranks that share it, for work that needs it whole."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.distributed.shards import local_ranges, mesh_coordinates, replica_coordinates
from torchtitan.distributed.world import World
from torchtitan.optim.weight import Weight

Transform = Callable[[Sequence[Tensor]], list[Tensor]]
Shards = dict[Weight, Tensor]


class MatrixOwners:
    """Ranks are numbered within the stage, whose order is that of a weight's mesh."""

    def __init__(self, costs: Mapping[Weight, float], world: World, dtype: torch.dtype) -> None:
        self.device, self.dtype = world.device, dtype
        self.group = next(iter(costs)).stage_group
        self.rank, self.ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.owner: dict[Weight, int] = {}
        # Block by block, the costliest matrix goes to the least loaded rank, so that any few blocks are even too.
        loads = [(0.0, rank) for rank in range(self.ranks)]
        for block in _by_block(list(costs)):
            for weight in sorted(block, key=costs.__getitem__, reverse=True):
                load, self.owner[weight] = loads[0]
                heapq.heapreplace(loads, (load + costs[weight], self.owner[weight]))
        self._place = cache(self._find_place)

    def transform(self, shards: Mapping[Weight, Tensor], work: Transform) -> Iterator[tuple[Weight, Tensor]]:
        """This rank's shard of what `work` makes of each whole matrix. Collective within the stage.

        `work` gets one block's matrices at a time, so a result is the same whichever others are asked for.
        """
        blocks = _by_block(list(shards))
        # Enough blocks at once to give every rank work, and no more, as the exchange takes memory.
        at_once = -(-self.ranks // len(blocks[0]))
        for start in range(0, len(blocks), at_once):
            weights = list(itertools.chain(*blocks[start : start + at_once]))
            sent = {weight: shards[weight].to(self.device, self.dtype) for weight in weights}
            whole = self._to_owners(sent) if self.group else sent
            done: Shards = {}
            for block in _by_block(list(whole)):
                done.update(zip(block, work([whole.pop(weight) for weight in block]), strict=True))
            results = self._from_owners(done, sent) if self.group else done
            for weight in weights:
                yield weight, results.pop(weight).to(shards[weight].device)

    def _find_place(self, weight: Weight, rank: int) -> tuple[tuple[slice, ...], bool]:
        """Where a rank's shard lies, and whether it is the replica that the owner takes."""
        theirs, owners = (mesh_coordinates(weight.parameter, each) for each in (rank, self.owner[weight]))
        is_sent = replica_coordinates(weight.parameter, theirs) == replica_coordinates(weight.parameter, owners)
        return tuple(slice(span.start, span.stop) for span in local_ranges(weight.parameter, theirs)), is_sent

    def _to_owners(self, shards: Shards) -> Shards:
        owned = [weight for weight in shards if self.owner[weight] == self.rank]
        whole = {weight: shards[weight].new_empty(weight.parameter.shape) for weight in owned}
        sent = [(self.owner[weight], shards[weight]) for weight in shards if self._place(weight, self.rank)[1]]
        places = ((rank, weight, *self._place(weight, rank)) for weight in owned for rank in range(self.ranks))
        self._exchange(sent, [(rank, whole[weight][place]) for rank, weight, place, is_sent in places if is_sent])
        return whole

    def _from_owners(self, whole: Shards, like: Shards) -> Shards:
        """Every replica gets the same bits."""
        shards = {weight: torch.empty_like(shard) for weight, shard in like.items()}
        ranks = range(self.ranks)
        sent = [(rank, whole[weight][self._place(weight, rank)[0]]) for weight in whole for rank in ranks]
        self._exchange(sent, [(self.owner[weight], shard) for weight, shard in shards.items()])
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


def _by_block(weights: list[Weight]) -> list[list[Weight]]:
    """In the model's order, whatever the order in which their gradients came."""
    in_order = sorted(weights, key=lambda weight: weight.index)
    return [list(block) for _, block in itertools.groupby(in_order, lambda weight: weight.block)]
