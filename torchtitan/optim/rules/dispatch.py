"""Runs a rule's arithmetic on sharded weights. Work that needs a whole matrix is done once, on an owner rank.

`for_each_weight` serves any rule: it sends an owner the weight, its state and its gradient, and stores the results on
every rank. `MatrixOwners` serves a rule such as Muon, which needs only one tensor whole and does the rest on shards.
It moves a fraction of the bytes, by two all-to-alls for a whole block.

Ranks are numbered within the pipeline stage, in the order of a weight's device mesh.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.distributed.shards import chunk_range, local_ranges, mesh_coordinates, replica_coordinates
from torchtitan.optim.rounding import bits_of_rows, store

if TYPE_CHECKING:
    from torchtitan.optim.weight import Weight

# Gets a weight with its float32 values, state and gradient, and changes the values and the state in place.
WeightFunction = Callable[["Weight", Tensor, Mapping[str, Tensor], Tensor | None], None]
Region = list[range]  # a block of a whole weight: its indices in each dimension
Transfer = tuple[int, Tensor]  # a peer, and what is sent to it or received from it

_VALUES = ""  # the key of the weight's own values, among the keys of its state


def for_each_weight(gradients: Mapping[Weight, Tensor | None], function: WeightFunction) -> None:
    """Calls `function` on each weight's local shards or, if its rule needs whole matrices, on one rank of the stage.

    In that case this is a collective, and works in rounds in which each rank owns one weight. All ranks store the
    results, so an owner keeps nothing between rounds.
    """
    group = next(iter(gradients)).stage_group
    rank, n_ranks = (group.rank(), group.size()) if group else (0, 1)
    # Weights of similar size share a round, so that its owners finish together.
    weights = sorted(gradients, key=lambda weight: (-weight.parameter.numel(), weight.index))
    for start in range(0, len(weights), n_ranks):
        in_round = weights[start : start + n_ranks]
        owned: dict[str, Tensor] = {}
        for owner, weight in enumerate(in_round):
            tensors = {key: _gather(weight, key, shard, owner) for key, shard in _stored_tensors(weight).items()}
            gradient = gradients[weight]
            if gradient is not None:
                gradient = _gather(weight, _VALUES, gradient, owner)
            if owner == rank:
                owned, owned_gradient = tensors, gradient
        if owned:
            state = MappingProxyType({key: tensor for key, tensor in owned.items() if key != _VALUES})
            function(in_round[rank], owned[_VALUES], state, owned_gradient)
        for owner, weight in enumerate(in_round):
            # The step count is stored first, because it seeds the stochastic rounding of the others.
            for key in sorted(_stored_tensors(weight), key=lambda key: key != "step"):
                _store_result(weight, key, owned[key] if owner == rank else None, owner)


def _stored_tensors(weight: Weight) -> dict[str, Tensor]:
    return {_VALUES: weight.values, **weight.local_state}


def _is_sharded(weight: Weight, key: str) -> bool:
    """Whether the tensor has to be gathered. State that is a plain Tensor is replicated."""
    return weight.stage_group is not None and (key == _VALUES or type(weight.state[key]) is not Tensor)


def _local_slices(weight: Weight) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in local_ranges(weight.parameter))


def _compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype


def _gather(weight: Weight, key: str, shard: Tensor, owner: int) -> Tensor:
    """Returns the whole tensor on the owner. What other ranks get is not to be used."""
    shard = shard.to(_compute_dtype(shard))
    if not _is_sharded(weight, key):
        return shard
    # Sum zero-padded shards, because DTensor's full_tensor misplaces those that FSDP and TP both split unevenly.
    whole = shard.new_zeros(weight.parameter.shape)
    if weight.is_first_replica:
        whole[_local_slices(weight)] = shard
    dist.reduce(whole, group=weight.stage_group, group_dst=owner)
    return whole


def _store_result(weight: Weight, key: str, result: Tensor | None, owner: int) -> None:
    """Broadcasts the owner's result and stores each rank's shard of it, so that replicas stay bit-identical."""
    stored = _stored_tensors(weight)[key]
    is_sharded = _is_sharded(weight, key)
    if result is None:
        result = stored.new_empty(weight.parameter.shape if is_sharded else stored.shape, dtype=_compute_dtype(stored))
    if weight.stage_group is not None:
        result = result.contiguous()
        dist.broadcast(result, group=weight.stage_group, group_src=owner)
    if is_sharded:
        result = result[_local_slices(weight)].contiguous()
    store(stored, result, bits_of_rows(weight.random_bits(key)))


class _Placement(NamedTuple):
    """Where a matrix is, by rank. For a stack of matrices, it covers those of which this rank holds a shard."""

    held: dict[int, Region]  # each rank's shard
    owned: dict[int, Region]  # the whole matrices that each owner works on
    replica: dict[int, list[int]]  # an owner gathers from the ranks that have its own replica coordinates


class MatrixOwners:
    """Assigns each matrix to one of the ranks that share it, and applies a function to the whole matrices there."""

    def __init__(self, costs: Mapping[Weight, float], device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.group = next(iter(costs)).stage_group
        self.rank, self.n_ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        # Within each block, the costliest matrix goes to the least loaded rank. Then any few blocks are balanced too.
        self.owner: dict[Weight, int] = {}
        loads = [(0.0, rank) for rank in range(self.n_ranks)]  # a heap
        for block in _by_block([weight for weight in costs if weight.parameter.ndim == 2]):
            for weight in sorted(block, key=costs.__getitem__, reverse=True):
                load, rank = loads[0]
                self.owner[weight] = rank
                heapq.heapreplace(loads, (load + costs[weight], rank))
        self._placement = cache(self._find_placement)

    def transform(
        self, shards: Mapping[Weight, Tensor], function: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> Iterator[tuple[Weight, Tensor]]:
        """Yields this rank's shard of `function`'s result for each whole matrix. Collective within the stage.

        `function` gets one block's matrices per call, so a result does not depend on which other blocks are passed.
        """
        blocks = _by_block(list(shards))
        # Take enough blocks at once to give every rank a matrix, and no more, because the exchange costs memory.
        matrices_per_block = sum(math.prod(weight.parameter.shape[:-2]) for weight in blocks[0])
        blocks_at_once = math.ceil(self.n_ranks / matrices_per_block)
        for start in range(0, len(blocks), blocks_at_once):
            weights = list(itertools.chain(*blocks[start : start + blocks_at_once]))
            whole = {weight: shards[weight].to(self.device, self.dtype) for weight in weights}
            if self.group:
                sent = {weight: whole.pop(weight) for weight in weights if len(self._placement(weight).held) > 1}
                whole |= self._send_to_owners(sent)
            results: dict[Weight, Tensor] = {}
            for block in _by_block(list(whole)):
                results.update(zip(block, function([whole.pop(weight) for weight in block]), strict=True))
            if self.group:
                results |= self._receive_from_owners(results, sent)
            for weight in weights:
                yield weight, results.pop(weight).to(shards[weight].device)

    def _find_placement(self, weight: Weight) -> _Placement:
        parameter = weight.parameter
        owner = self.owner.get(weight)  # None for a stack of matrices
        whole = [range(size) for size in parameter.shape]
        peers = range(self.n_ranks) if owner in (None, self.rank) else (owner, self.rank)
        coordinates = {rank: mesh_coordinates(parameter, rank) for rank in peers}
        held = {rank: local_ranges(parameter, coordinates[rank]) for rank in peers}
        replica = {rank: replica_coordinates(parameter, coordinates[rank]) for rank in peers}
        if owner is not None:
            return _Placement(held, {owner: whole}, replica)

        # The ranks that hold shards of the same matrices of a stack divide those among themselves. The assignment
        # rotates with the weight's index, so that it stays balanced when there are fewer matrices than ranks.
        matrices = held[self.rank][0]
        held = {rank: region for rank, region in held.items() if region[0] == matrices}
        owned = {}
        for position, rank in enumerate(held, start=weight.index * len(matrices)):
            if share := chunk_range(matrices, len(held), position % len(held)):
                owned[rank] = [share, *whole[1:]]
        return _Placement(held, owned, replica)

    def _send_to_owners(self, shards: dict[Weight, Tensor]) -> dict[Weight, Tensor]:
        """Returns the whole matrices that this rank owns."""
        whole = {}
        for weight, shard in shards.items():
            if region := self._placement(weight).owned.get(self.rank):
                whole[weight] = shard.new_empty([len(indices) for indices in region])
        self._all_to_all(self._split_shards(shards, all_replicas=False), self._split_owned(whole, all_replicas=False))
        return whole

    def _receive_from_owners(self, results: dict[Weight, Tensor], sent: dict[Weight, Tensor]) -> dict[Weight, Tensor]:
        """Returns this rank's shards of the results. Owners send to every replica, so replicas stay bit-identical."""
        whole = {weight: results[weight] for weight in sent if weight in results}
        shards = {weight: torch.empty_like(shard) for weight, shard in sent.items()}
        self._all_to_all(self._split_owned(whole, all_replicas=True), self._split_shards(shards, all_replicas=True))
        return shards

    def _split_shards(self, shards: dict[Weight, Tensor], *, all_replicas: bool) -> list[Transfer]:
        """For each owner, the view of this rank's shard that lies in the owner's matrices."""
        transfers = []
        for weight, shard in shards.items():
            held, owned, replica = self._placement(weight)
            for rank, region in owned.items():
                if all_replicas or replica[rank] == replica[self.rank]:
                    transfers.append((rank, _overlap(shard, held[self.rank], region)))
        return transfers

    def _split_owned(self, matrices: dict[Weight, Tensor], *, all_replicas: bool) -> list[Transfer]:
        """For each rank, the view of this rank's whole matrices that lies in that rank's shard."""
        transfers = []
        for weight, whole in matrices.items():
            held, owned, replica = self._placement(weight)
            for rank, region in held.items():
                if all_replicas or replica[rank] == replica[self.rank]:
                    transfers.append((rank, _overlap(whole, owned[self.rank], region)))
        return transfers

    def _all_to_all(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        """Fills the tensors of `receives`. Two peers must list the transfers between them in the same order."""
        send_buffer, send_sizes, send_slots = self._flat_buffer(sends)
        receive_buffer, receive_sizes, receive_slots = self._flat_buffer(receives)
        for tensor, slot in send_slots:
            slot.copy_(tensor)
        dist.all_to_all_single(receive_buffer, send_buffer, receive_sizes, send_sizes, group=self.group)
        for tensor, slot in receive_slots:
            tensor.copy_(slot)

    def _flat_buffer(self, transfers: list[Transfer]) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        """An empty buffer that is ordered by peer, each peer's element count, and each tensor with its slot."""
        sizes = [0] * self.n_ranks
        for peer, tensor in transfers:
            sizes[peer] += tensor.numel()
        buffer = torch.empty(sum(sizes), dtype=self.dtype, device=self.device)
        tensors = [tensor for _, tensor in sorted(transfers, key=lambda transfer: transfer[0])]
        slots = buffer.split([tensor.numel() for tensor in tensors]) if tensors else ()
        return buffer, sizes, [(tensor, slot.view(tensor.shape)) for tensor, slot in zip(tensors, slots, strict=True)]


def _overlap(tensor: Tensor, region: Region, other: Region) -> Tensor:
    """Given a tensor that holds `region` of a weight, returns the view of it that also lies in `other`."""
    slices = (
        slice(max(0, wanted.start - held.start), max(0, wanted.stop - held.start))
        for held, wanted in zip(region, other, strict=True)
    )
    return tensor[tuple(slices)]


def _by_block(weights: list[Weight]) -> list[list[Weight]]:
    """Groups weights by their block, in the model's order and not in the order in which their gradients arrived."""
    in_order = sorted(weights, key=lambda weight: weight.index)
    return [list(block) for _, block in itertools.groupby(in_order, lambda weight: weight.block)]
