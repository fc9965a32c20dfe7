"""The shards of tensors that ranks hold, and the plan of which rank writes which."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

from torchtitan.distributed.shards import local_ranges
from torchtitan.errors import JobError

Key = tuple[str, ...]  # a path into the nested state; DCP's name for it is these joined by dots
# Every rank reads shards such as step counts, so up to this size they stay together in one file.
_SMALL_BYTES = 64


class Shard(NamedTuple):
    dtype: torch.dtype
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Shard":
        spans = local_ranges(tensor)
        return _shared(tensor.dtype, tuple(tensor.shape), tuple(span.start for span in spans), tuple(map(len, spans)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


# Layers repeat their shapes, and equal shards that are one object are pickled once.
_shared = lru_cache(maxsize=1024)(Shard)


def divide(held: Sequence[dict[Key, Shard]]) -> tuple[list[list[Key]], dict[Key, TensorStorageMetadata]]:
    """From the shards that each rank holds: what each rank writes, and DCP's entry for each tensor."""
    holders: dict[Key, dict[Shard, list[int]]] = defaultdict(dict)
    for rank, shards in enumerate(held):
        for key, shard in shards.items():
            holders[key].setdefault(shard, []).append(rank)
    shares: list[list[Key]] = [[] for _ in held]
    loads, entries = [0] * len(held), {}
    alike: dict[tuple[Shard, ...], TensorStorageMetadata] = {}
    for key, copies in holders.items():
        for shard, ranks in copies.items():
            if size := shard.nbytes:
                writer = min(ranks, key=loads.__getitem__) if size > _SMALL_BYTES else ranks[0]
                shares[writer].append(key)
                loads[writer] += size
        if (cut := tuple(copies)) not in alike:
            if not _make_one_tensor(cut):
                raise JobError(f"the ranks' shards of {'.'.join(key)} do not make up one tensor")
            alike[cut] = entry_of(cut)
        entries[key] = alike[cut]
    return shares, entries


def entry_of(shards: Sequence[Shard]) -> TensorStorageMetadata:
    filled = (shard for shard in shards if shard.nbytes)
    chunks = [ChunkStorageMetadata(torch.Size(shard.offsets), torch.Size(shard.sizes)) for shard in filled]
    return TensorStorageMetadata(TensorProperties(shards[0].dtype), torch.Size(shards[0].whole), chunks)


def _make_one_tensor(shards: Sequence[Shard]) -> bool:
    if len({(shard.dtype, shard.whole) for shard in shards}) > 1:
        return False
    starts, sizes = np.array([(shard.offsets, shard.sizes) for shard in shards], dtype=np.int64).swapaxes(0, 1)
    ends = starts + sizes
    overlaps = (
        (np.minimum(end, ends) > np.maximum(start, starts)).all(1) for start, end in zip(starts, ends, strict=True)
    )
    return sizes.prod(1).sum() == math.prod(shards[0].whole) and all(met.sum() <= 1 for met in overlaps)
