"""Writes a checkpoint's tensors in DCP's format, doing as little as possible in Python to leave the GIL to training.

`dcp.save` is not used because, even with plan caching and a background process, rank 0 rebuilds and pickles the whole
`.metadata` at every save, and the training process unpickles it. docs/benchmarks.md has the timings on 512 ranks.

Each rank writes one file, which has two sections:
1. Tensors. A plan says which rank writes which shard, and it is reused for as long as no rank's shards change.
2. Other values, such as the data loader's state. They can appear and change size between saves, so they have no plan:
   each rank writes all of its own.

`.metadata` is a pickle of three dictionaries. Each rank pickles its own items, and rank 0 only concatenates the bytes.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from torchtitan._compat.checkpoint import pickled_items, pickled_metadata, storage_info, torch_save_framing
from torchtitan.checkpoint.manifest import FileRecord, tensor_file_name, write_with_checksum
from torchtitan.checkpoint.state import encode_value
from torchtitan.checkpoint.storage import DCP_METADATA_FILE, open_checkpoint
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import local_ranges, local_shard
from torchtitan.errors import JobError
from torchtitan.utils.remote import Location

Key = tuple[str, ...]  # a path into the nested state dict; joined by dots, it is DCP's fully qualified name
# Every rank loads tiny replicated tensors such as step counts. Up to this size, they are kept together in one file.
_TINY_BYTES = 64


class Shard(NamedTuple):
    """The block of a tensor that one rank holds."""

    dtype: torch.dtype
    global_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Shard":
        ranges = local_ranges(tensor)
        offsets = tuple(indices.start for indices in ranges)
        return _interned_shard(tensor.dtype, tuple(tensor.shape), offsets, tuple(map(len, ranges)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


# Layers repeat their shapes. If equal shards are the same object, pickle stores them only once.
_interned_shard = lru_cache(maxsize=1024)(Shard)


@dataclass(frozen=True)
class Snapshot:
    """This rank's share of the state to save."""

    shards: dict[Key, Shard]
    tensors: Mapping[Key, Tensor | memoryview]  # the local shards, or their bytes after `copied`
    values: dict[Key, Tensor]  # everything that was not a tensor, encoded as one

    @staticmethod
    def of(state: Mapping[Key, Any]) -> "Snapshot":
        tensors = {key: item.detach() for key, item in state.items() if isinstance(item, Tensor)}
        return Snapshot(
            shards={key: Shard.of(tensor) for key, tensor in tensors.items()},
            tensors={key: local_shard(tensor) for key, tensor in tensors.items()},
            values={key: encode_value(item) for key, item in state.items() if key not in tensors},
        )

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Snapshot":
        """A snapshot that shares no memory with training. `copy` must return a contiguous CPU tensor."""
        live = ((key, tensor) for key, tensor in self.tensors.items() if isinstance(tensor, Tensor))
        return replace(self, tensors={key: _bytes_of(copy(tensor)) for key, tensor in live if tensor.numel()})


class _PickledMetadata(NamedTuple):
    """Pickled items for each of the three dictionaries in DCP's Metadata."""

    state_dict_metadata: bytes  # each tensor's dtype, shape and chunks
    planner_data: bytes  # each tensor's Key, from which torch's tools rebuild the nested state dict
    storage_data: bytes  # each chunk's file, offset and length


@dataclass(frozen=True)
class _Plan:
    held: dict[Key, Shard]  # the plan is valid while this rank holds exactly these shards
    to_write: dict[Key, Shard]  # those that this rank writes, in file order
    end_offset: int  # where they end in the file, and the other values begin
    metadata: _PickledMetadata  # for all ranks' tensors; empty except on rank 0


class Writer:
    """One rank's writer. It keeps its plan from one save to the next."""

    def __init__(self, host: HostGroup) -> None:
        self.host = host
        self._plan: _Plan | None = None

    def write(self, snapshot: Snapshot, attempt: Location) -> dict[str, FileRecord]:
        """Write every rank's snapshot. Collective. On rank 0, returns the size and checksum of all ranks' files."""
        host, checkpoint = self.host, open_checkpoint(attempt)
        own_records: dict[str, FileRecord] = {}

        def write_file(name: str, blocks: Iterable[bytes | memoryview]) -> None:
            try:
                own_records[name] = write_with_checksum(checkpoint, name, blocks)
            except OSError as error:
                raise JobError(f"rank {host.rank} could not write {name}: {error.strerror}") from None

        plan = self._plan_for(snapshot.shards, checkpoint.balances_replicas)
        value_shards = {key: Shard.of(tensor) for key, tensor in snapshot.values.items()}
        blocks = _serialize(plan.to_write | value_shards, {**snapshot.tensors, **snapshot.values})
        host.on_all_ranks(lambda: write_file(tensor_file_name(host.rank), blocks))

        own_items = _PickledMetadata(
            *_pickle_entries({key: _metadata_entry([shard]) for key, shard in value_shards.items()}),
            storage_data=pickle_storage_data(value_shards, host.rank, plan.end_offset),
        )
        # If several ranks have the same key, the last item wins. Reverse the order so that rank 0's does.
        value_items = [b"".join(reversed(host.gather_bytes(items))) for items in own_items]
        metadata = pickled_metadata(*zip(plan.metadata, value_items, strict=True))
        host.on_rank_zero(lambda: write_file(DCP_METADATA_FILE, metadata))

        records_by_rank = map(json.loads, host.gather_bytes(json.dumps(own_records).encode()))
        return {name: record for records in records_by_rank for name, record in records.items()}

    def _plan_for(self, held: dict[Key, Shard], balance: bool) -> _Plan:
        is_outdated = self.host.any_rank(self._plan is None or self._plan.held != held)
        if is_outdated or self._plan is None:
            self._plan = self._make_plan(held, balance)
        return self._plan

    def _make_plan(self, held: dict[Key, Shard], balance: bool) -> _Plan:
        host = self.host
        held_by_rank = host.gather_on_rank_zero(held)
        keys_by_rank: list[list[Key]] = []
        entries: dict[Key, TensorStorageMetadata] = {}

        def plan_on_rank_zero() -> None:  # returns nothing, because a result would be broadcast to every rank
            nonlocal keys_by_rank, entries
            keys_by_rank, entries = assign_writers(held_by_rank, balance)

        host.on_rank_zero(plan_on_rank_zero)
        to_write = {key: held[key] for key in host.scatter(keys_by_rank)}
        storage_data = b"".join(host.gather_bytes(pickle_storage_data(to_write, host.rank, offset=0)))
        end_offset = sum(map(_serialized_length, to_write.values()))
        return _Plan(held, to_write, end_offset, _PickledMetadata(*_pickle_entries(entries), storage_data))


def assign_writers(
    held_by_rank: Sequence[dict[Key, Shard]], balance: bool = True
) -> tuple[list[list[Key]], dict[Key, TensorStorageMetadata]]:
    """Choose one writer for each shard: the first rank that holds it, or with `balance` the one with the fewest bytes.

    Returns the keys that each rank writes, and DCP's metadata entry for each tensor.
    """
    replicas: dict[Key, dict[Shard, list[int]]] = defaultdict(dict)
    for rank, shards in enumerate(held_by_rank):
        for key, shard in shards.items():
            replicas[key].setdefault(shard, []).append(rank)

    keys_by_rank: list[list[Key]] = [[] for _ in held_by_rank]
    bytes_by_rank = [0] * len(held_by_rank)
    entries = {}
    entry_by_sharding: dict[tuple[Shard, ...], TensorStorageMetadata] = {}  # many tensors are sharded alike
    for key, ranks_by_shard in replicas.items():
        for shard, ranks in ranks_by_shard.items():
            if size := shard.nbytes:
                writer = min(ranks, key=bytes_by_rank.__getitem__) if balance and size > _TINY_BYTES else ranks[0]
                keys_by_rank[writer].append(key)
                bytes_by_rank[writer] += size
        sharding = tuple(ranks_by_shard)
        if sharding not in entry_by_sharding:
            if not _tile_one_tensor(sharding):
                raise JobError(f"the ranks' shards of {'.'.join(key)} do not make up one tensor")
            entry_by_sharding[sharding] = _metadata_entry(sharding)
        entries[key] = entry_by_sharding[sharding]
    return keys_by_rank, entries


def _tile_one_tensor(shards: Sequence[Shard]) -> bool:
    """Whether the shards agree on the dtype and the global shape, and cover it with no gap and no overlap."""
    if len({(shard.dtype, shard.global_shape) for shard in shards}) > 1:
        return False
    starts = np.array([shard.offsets for shard in shards], dtype=np.int64)  # [shards, dims]
    sizes = np.array([shard.sizes for shard in shards], dtype=np.int64)  # [shards, dims]
    ends = starts + sizes
    for start, end in zip(starts, ends, strict=True):
        intersects = (np.minimum(end, ends) > np.maximum(start, starts)).all(axis=1)  # [shards], including itself
        if intersects.sum() > 1:
            return False
    return sizes.prod(axis=1).sum() == math.prod(shards[0].global_shape)


def _metadata_entry(shards: Sequence[Shard]) -> TensorStorageMetadata:
    non_empty = (shard for shard in shards if shard.nbytes)
    chunks = [ChunkStorageMetadata(torch.Size(shard.offsets), torch.Size(shard.sizes)) for shard in non_empty]
    return TensorStorageMetadata(TensorProperties(shards[0].dtype), torch.Size(shards[0].global_shape), chunks)


def _pickle_entries(entries: Mapping[Key, TensorStorageMetadata]) -> tuple[bytes, bytes]:
    """The pickled items of state_dict_metadata and of planner_data."""
    keys = {".".join(key): key for key in entries}
    return pickled_items({name: entries[key] for name, key in keys.items()}), pickled_items(keys)


def pickle_storage_data(shards: Mapping[Key, Shard], rank: int, offset: int) -> bytes:
    """The pickled items of storage_data, for shards that follow one another from `offset` on in this rank's file."""
    file_name = tensor_file_name(rank)
    items = {}
    for key, shard in shards.items():
        length = _serialized_length(shard)
        items[MetadataIndex(".".join(key), shard.offsets)] = storage_info(file_name, offset, length)
        offset += length
    return pickled_items(items)


def _serialize(
    shards: Mapping[Key, Shard], contents: Mapping[Key, Tensor | memoryview]
) -> Iterator[bytes | memoryview]:
    """Each shard in the format of torch.save. Tensors that are still on a GPU are copied one at a time."""
    for key, shard in shards.items():
        content = contents[key]
        if isinstance(content, Tensor):
            content = _bytes_of(content.cpu())
        if len(content) != shard.nbytes:
            raise RuntimeError(f"This rank's shard of {'.'.join(key)} has {len(content)} bytes, and is not {shard}.")
        header, footer = torch_save_framing(shard.sizes, shard.dtype)
        yield from (header, content, footer)


def _serialized_length(shard: Shard) -> int:
    header, footer = torch_save_framing(shard.sizes, shard.dtype)
    return len(header) + shard.nbytes + len(footer)


def _bytes_of(tensor: Tensor) -> memoryview:
    # A single element counts as contiguous whatever its stride is, but the uint8 view needs a stride of 1.
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
