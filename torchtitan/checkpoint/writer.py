"""Writes a DCP folder, with next to no work in Python, since that would take the GIL from the training thread.

Each rank writes one file. Tensors come first, where a plan puts them, which holds for as long as every rank has the
same shards. Other values may appear and change size, so they have no plan: each rank writes all of its own, and pickles
their part of `.metadata`. Rank 0 only joins the parts.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from torchtitan._compat.checkpoint import framing, pickled_items, pickled_metadata, stored_at
from torchtitan.checkpoint.exchange import by_first, collect, on_any_rank, together
from torchtitan.checkpoint.manifest import DCP_METADATA_FILE, data_file, write_with_checksum
from torchtitan.checkpoint.state import as_tensor
from torchtitan.checkpoint.write_plan import Key, Shard, divide, entry_of
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import local_shard
from torchtitan.errors import JobError


@dataclass(frozen=True)
class Snapshot:
    """This rank's state."""

    shards: dict[Key, Shard]
    tensors: Mapping[Key, Tensor | memoryview]  # the local shards, or their bytes once they are copied
    values: dict[Key, Tensor]  # all else, encoded

    @staticmethod
    def of(state: Mapping[Key, Any]) -> "Snapshot":
        tensors = {key: item.detach() for key, item in state.items() if isinstance(item, Tensor)}
        shards = {key: Shard.of(tensor) for key, tensor in tensors.items()}
        values = {key: as_tensor(item) for key, item in state.items() if key not in tensors}
        return Snapshot(shards, {key: local_shard(tensor) for key, tensor in tensors.items()}, values)

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Snapshot":
        """A snapshot that training cannot change. `copy` gives a contiguous tensor on the host."""
        live = ((key, tensor) for key, tensor in self.tensors.items() if isinstance(tensor, Tensor))
        return replace(self, tensors={key: _bytes_of(copy(tensor)) for key, tensor in live if tensor.numel()})


@dataclass(frozen=True)
class _Plan:
    held: dict[Key, Shard]
    written: dict[Key, Shard]  # by this rank, in the order of its file
    end: int  # of the tensors in that file
    # On rank 0, the pickled items of `.metadata`.
    entries: bytes
    paths: bytes
    places: bytes


class Writer:
    def __init__(self, host: HostGroup) -> None:
        self.host, self._file_name = host, data_file(host.rank)
        self._plan: _Plan | None = None

    def write(self, snapshot: Snapshot, folder: Path) -> dict[str, list[int]]:
        """Write all ranks' state. Returns, on rank 0, the size and checksum of each file that any rank wrote."""
        host, files = self.host, {}
        if on_any_rank(host, not self._plan or self._plan.held != snapshot.shards) or not self._plan:
            self._plan = self._make_plan(snapshot.shards)
        plan, values = self._plan, {key: Shard.of(tensor) for key, tensor in snapshot.values.items()}

        def write_file(name: str, blocks: Iterable[bytes | memoryview]) -> None:
            try:
                files[name] = write_with_checksum(folder / name, blocks)
            except OSError as error:
                raise JobError(f"rank {host.rank} could not write {name}: {error.strerror}") from None

        stored = _stored(plan.written | values, {**snapshot.tensors, **snapshot.values})
        together(host, lambda: write_file(self._file_name, stored))
        own = (*_described({key: entry_of([shard]) for key, shard in values.items()}), self._placed(values, plan.end))
        # Reversed, so that rank 0's copy of a value is the one that holds.
        entries, paths, places = (b"".join(reversed(collect(host, items))) for items in own)
        metadata = pickled_metadata((plan.entries, entries), (plan.paths, paths), (plan.places, places))
        by_first(host, lambda: write_file(DCP_METADATA_FILE, metadata))
        reports = collect(host, json.dumps(files).encode())
        return {name: record for report in reports for name, record in json.loads(report).items()}

    def _make_plan(self, held: dict[Key, Shard]) -> _Plan:
        host = self.host
        everyone: list[Any] = [held] * host.size
        if host.size > 1:
            with host.explaining_lost_ranks():
                dist.gather_object(held, everyone if host.rank == 0 else None, dst=0, group=host.group)
        shares: list[list[Key]] = []
        entries: dict[Key, TensorStorageMetadata] = {}

        def plan_for_all() -> None:
            nonlocal shares, entries
            shares, entries = divide(everyone)

        by_first(host, plan_for_all)
        own: list[Any] = shares[:1] or [None]
        if host.size > 1:
            with host.explaining_lost_ranks():
                dist.scatter_object_list(own, shares or None, src=0, group=host.group)
        written = {key: held[key] for key in own[0]}
        places = b"".join(collect(host, self._placed(written, 0)))
        return _Plan(held, written, sum(map(_stored_length, written.values())), *_described(entries), places)

    def _placed(self, shards: Mapping[Key, Shard], offset: int) -> bytes:
        """The pickled places of shards that follow one another in this rank's file."""
        places = {}
        for key, shard in shards.items():
            index, length = MetadataIndex(".".join(key), shard.offsets), _stored_length(shard)
            places[index] = stored_at(self._file_name, offset, length)
            offset += length
        return pickled_items(places)


def _described(entries: Mapping[Key, TensorStorageMetadata]) -> tuple[bytes, bytes]:
    """The pickled entries, and their paths, from which torch's tools rebuild the nested state."""
    names = {".".join(key): key for key in entries}
    return pickled_items({name: entries[key] for name, key in names.items()}), pickled_items(names)


def _stored(shards: Mapping[Key, Shard], contents: Mapping[Key, Tensor | memoryview]) -> Iterator[bytes | memoryview]:
    for key, shard in shards.items():
        content, (head, tail) = contents[key], framing(shard.sizes, shard.dtype)
        content = _bytes_of(content.cpu()) if isinstance(content, Tensor) else content
        if len(content) != shard.nbytes:
            raise RuntimeError(f"This rank's shard of {'.'.join(key)} has {len(content)} bytes, and is not {shard}.")
        yield from (head, content, tail)


def _stored_length(shard: Shard) -> int:
    return shard.nbytes + sum(map(len, framing(shard.sizes, shard.dtype)))


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])  # a single element may have any stride
    return flat.view(torch.uint8).numpy().data
