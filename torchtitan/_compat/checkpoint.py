"""DCP's files from the inside: where a shard lies in its tensor, how it is stored, and how `.metadata` is pickled."""

import io
import pickle
import pickletools
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import planner_helpers
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata
from torch.distributed.tensor import DTensor

from torchtitan._compat.settings import require

_DCP_VERSION = "1.0.0"
# The last protocol that numbers its memo explicitly, so that pickles which were made apart can be joined.
_PROTOCOL = 3
_DICT_OPENING = pickle.dumps({}, _PROTOCOL).removesuffix(pickle.STOP)


def placed_at(tensor: Tensor, ranges: list[range]) -> Tensor:
    """An alias of the tensor that tells DCP's loader which indices its local shard covers.

    DTensor's own answer is wrong where FSDP cuts a tensor-parallel shard and the sizes do not divide.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    require(DTensor, "__create_chunk_list__")
    offsets, sizes = torch.Size(span.start for span in ranges), torch.Size(map(len, ranges))
    chunks = [ChunkStorageMetadata(offsets, sizes)] if all(sizes) else []
    alias = tensor.detach()
    vars(alias).update(__create_chunk_list__=lambda: chunks)
    require(planner_helpers, "_create_chunk_list")
    if planner_helpers._create_chunk_list(alias) is not chunks:
        raise RuntimeError(f"torch {torch.__version__}'s DCP no longer asks a tensor where its shard lies.")
    return alias


def stored_at(file_name: str, offset: int, length: int) -> Any:
    """DCP's record of where a shard is stored."""
    return _StorageInfo(relative_path=file_name, offset=offset, length=length)


class _Gaps:
    """A stream that keeps what is written, in parts that end where the writer skips ahead."""

    def __init__(self) -> None:
        self.parts, self.gaps = [b""], list[int]()

    def write(self, content: bytes) -> None:
        self.parts[-1] += bytes(content)

    def seek(self, distance: int, origin: int) -> None:
        self.gaps.append(distance if origin == io.SEEK_CUR else -1)
        self.parts.append(b"")

    def flush(self) -> None:
        pass


@lru_cache(maxsize=1024)
def framing(sizes: tuple[int, ...], dtype: torch.dtype) -> tuple[bytes, bytes]:
    """What torch.save writes before and after the bytes of such a tensor, less a CRC that torch.load ignores."""
    stream: Any = _Gaps()
    tensor = torch.empty(sizes, dtype=dtype, device="cpu")
    with torch.serialization.skip_data():
        torch.save(tensor, stream)
    if stream.gaps != [tensor.nbytes]:
        raise RuntimeError(f"torch {torch.__version__}'s skip_data no longer leaves one gap for a tensor's bytes.")
    head, tail = stream.parts
    return head, tail


def pickled_items(items: dict[Any, Any]) -> bytes:
    """The part of a pickle that adds these items to a dictionary."""
    return pickle.dumps(items, _PROTOCOL)[len(_DICT_OPENING) : -len(pickle.STOP)]


def pickled_metadata(entries: Iterable[bytes], paths: Iterable[bytes], places: Iterable[bytes]) -> Iterator[bytes]:
    """The blocks of a `.metadata`, from pickled items of its three dictionaries. Of equal keys, the last holds."""
    *openings, ending = _metadata_around_items()
    for opening, items in zip(openings, (entries, paths, places), strict=True):
        yield opening
        yield from items
    yield ending


@cache
def _metadata_around_items() -> list[bytes]:
    mark: dict[str, Any] = {"<items>": None}
    marked = Metadata(dict(mark), planner_data=dict(mark), storage_data=dict(mark), version=_DCP_VERSION)
    # Without a memo, which the items would overwrite.
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, _PROTOCOL)
    pickler.fast = True
    pickler.dump(marked)
    parts = stream.getvalue().split(pickletools.optimize(pickle.dumps(mark, _PROTOCOL))[3:-1])
    filled = Metadata({"a": 1}, planner_data={"b": 2}, storage_data={"c": 3}, version=_DCP_VERSION)  # type: ignore[dict-item]
    items = [*map(pickled_items, (filled.state_dict_metadata, filled.planner_data, filled.storage_data)), b""]
    if len(parts) != len(items) or pickle.loads(b"".join(map(bytes.__add__, parts, items))) != filled:
        raise RuntimeError(f"torch {torch.__version__} pickles DCP's metadata in a new way.")
    return parts
