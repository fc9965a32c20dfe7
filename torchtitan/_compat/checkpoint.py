"""What we rely on from the internals of PyTorch's distributed checkpoint (DCP).

That is how the loader locates a shard, how torch.save frames a tensor's bytes, and how `.metadata` is pickled. Each
helper checks its assumption, and raises if the installed torch behaves differently.
"""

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
# The last pickle protocol with explicit memo indices, which lets separately made pickles be concatenated.
_PROTOCOL = 3
_DICT_OPENING = pickle.dumps({}, _PROTOCOL).removesuffix(pickle.STOP)


def with_shard_position(tensor: Tensor, ranges: list[range]) -> Tensor:
    """An alias of the tensor that tells DCP's loader which global indices its local shard covers.

    DTensor's own answer is wrong when FSDP shards a tensor-parallel shard again and the sizes do not divide evenly.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    require(DTensor, "__create_chunk_list__")
    offsets = torch.Size(indices.start for indices in ranges)
    sizes = torch.Size(map(len, ranges))
    chunks = [ChunkStorageMetadata(offsets, sizes)] if all(sizes) else []
    alias = tensor.detach()
    vars(alias).update(__create_chunk_list__=lambda: chunks)
    require(planner_helpers, "_create_chunk_list")
    if planner_helpers._create_chunk_list(alias) is not chunks:
        raise RuntimeError(f"torch {torch.__version__}'s DCP no longer asks a tensor where its shard lies.")
    return alias


def storage_info(file_name: str, offset: int, length: int) -> Any:
    """DCP's record of the byte range in which a shard is stored."""
    return _StorageInfo(relative_path=file_name, offset=offset, length=length)


class _GapRecorder:
    """A write-only stream that starts a new segment at every seek, and records how many bytes the seek skipped."""

    def __init__(self) -> None:
        self.segments = [b""]
        self.gaps: list[int] = []

    def write(self, content: bytes) -> None:
        self.segments[-1] += bytes(content)

    def seek(self, distance: int, origin: int) -> None:
        self.gaps.append(distance if origin == io.SEEK_CUR else -1)
        self.segments.append(b"")

    def flush(self) -> None:
        pass


@lru_cache(maxsize=1024)
def torch_save_framing(sizes: tuple[int, ...], dtype: torch.dtype) -> tuple[bytes, bytes]:
    """What torch.save writes before and after the bytes of such a tensor, except for a CRC that torch.load ignores."""
    stream: Any = _GapRecorder()
    tensor = torch.empty(sizes, dtype=dtype, device="cpu")
    with torch.serialization.skip_data():
        torch.save(tensor, stream)
    if stream.gaps != [tensor.nbytes]:
        raise RuntimeError(f"torch {torch.__version__}'s skip_data no longer leaves one gap for a tensor's bytes.")
    header, footer = stream.segments
    return header, footer


def pickled_items(items: dict[Any, Any]) -> bytes:
    """The pickle opcodes that add these items to the dictionary on top of the stack."""
    return pickle.dumps(items, _PROTOCOL)[len(_DICT_OPENING) : -len(pickle.STOP)]


def pickled_metadata(
    state_dict_metadata: Iterable[bytes], planner_data: Iterable[bytes], storage_data: Iterable[bytes]
) -> Iterator[bytes]:
    """The bytes of `.metadata`, from `pickled_items` for its three dictionaries. For a repeated key, the last wins."""
    *openings, ending = _metadata_skeleton()
    for opening, items in zip(openings, (state_dict_metadata, planner_data, storage_data), strict=True):
        yield opening
        yield from items
    yield ending


@cache
def _metadata_skeleton() -> list[bytes]:
    """A pickled Metadata, split into four segments at the places where the items of its three dictionaries go."""
    marker: dict[str, Any] = {"<items>": None}
    marked = Metadata(dict(marker), planner_data=dict(marker), storage_data=dict(marker), version=_DCP_VERSION)
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, _PROTOCOL)
    pickler.fast = True  # disables the memo, whose entries the inserted items would overwrite
    pickler.dump(marked)
    without_memo = pickletools.optimize(pickle.dumps(marker, _PROTOCOL))
    marker_items = without_memo[3:-1]  # after PROTO, its argument and EMPTY_DICT, and before STOP
    segments = stream.getvalue().split(marker_items)

    # Check that a Metadata which is assembled in this way unpickles correctly.
    sample = Metadata({"a": 1}, planner_data={"b": 2}, storage_data={"c": 3}, version=_DCP_VERSION)  # type: ignore[dict-item]
    items = [*map(pickled_items, (sample.state_dict_metadata, sample.planner_data, sample.storage_data)), b""]
    if len(segments) != len(items) or pickle.loads(b"".join(map(bytes.__add__, segments, items))) != sample:
        raise RuntimeError(f"torch {torch.__version__} pickles DCP's metadata in a new way.")
    return segments
