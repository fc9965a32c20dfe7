"""Weight initialization that depends only on the seed and the weight's name, and so is the same in every layout.

A matrix is divided into fixed tiles, each with its own random generator, so a rank generates only the tiles that
overlap its shard. NumPy generates them on the CPU, because its seeds are wide enough that no two tiles share one.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchtitan.distributed.shards import local_ranges, local_shard

TILE_ROWS = 32
TILE_COLUMNS = 2048


@dataclass(frozen=True)
class Normal:
    """A normal distribution with a mean of zero, truncated to ± `limit`."""

    std: float
    limit: float = float("inf")


InitialValue = Normal | float | Tensor  # a distribution, a constant, or the full tensor


def initialize(weight: Tensor, name: str, values: InitialValue, seed: int) -> None:
    """Fills this rank's shard of a parameter or buffer."""
    with torch.no_grad():
        shard = local_shard(weight).detach()
    if isinstance(values, Tensor):
        slices = tuple(slice(span.start, span.stop) for span in local_ranges(weight))
        shard.copy_(values.expand(weight.shape)[slices])
    elif not isinstance(values, Normal):
        shard.fill_(values)
    elif weight.ndim == 1:
        fill_normal(shard[None], [range(1), *local_ranges(weight)], (1, len(weight)), name, values, seed)
    elif weight.ndim == 2:
        fill_normal(shard, local_ranges(weight), tuple(weight.shape), name, values, seed)
    elif weight.ndim == 3:  # a stack of matrices, such as the experts' weights
        indices, *matrix_ranges = local_ranges(weight)
        for matrix, index in zip(shard, indices, strict=True):
            fill_normal(matrix, matrix_ranges, tuple(weight.shape[1:]), f"{name}/{index}", values, seed)
    else:
        raise ValueError(f"{name} has {weight.ndim} dimensions, but Normal can initialize only 1, 2 or 3")


def fill_normal(
    shard: Tensor, ranges: list[range], shape: tuple[int, ...], name: str, normal: Normal, seed: int
) -> None:
    """Fills `shard`, which holds these `ranges` of rows and columns of a matrix of size `shape`."""
    rows, columns = ranges
    if shard.shape != (len(rows), len(columns)):
        raise ValueError(f"{name}: this rank's shard has the shape {tuple(shard.shape)}, which does not match {ranges}")

    def fill_row_of_tiles(top: int) -> None:
        for left in range(columns.start // TILE_COLUMNS * TILE_COLUMNS, columns.stop, TILE_COLUMNS):
            size = (min(TILE_ROWS, shape[0] - top), min(TILE_COLUMNS, shape[1] - left))
            tile = torch.from_numpy(_sample_tile(f"{seed}/{name}/{top}/{left}", size, normal))
            # The first element that is in both the tile and the shard, by its place in the full matrix.
            row, column = max(top, rows.start), max(left, columns.start)
            overlap = tile[row - top : rows.stop - top, column - left : columns.stop - left]
            shard[row - rows.start :, column - columns.start :][: len(overlap), : overlap.shape[1]] = overlap

    if shard.numel():
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill_row_of_tiles, range(rows.start // TILE_ROWS * TILE_ROWS, rows.stop, TILE_ROWS)))


def _sample_tile(key: str, size: tuple[int, int], normal: Normal) -> np.ndarray:
    digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))
    values = generator.standard_normal(size, dtype=np.float32)
    while (outside := np.abs(values) > normal.limit / normal.std).any():
        values[outside] = generator.standard_normal(outside.sum(), dtype=np.float32)
    return values * np.float32(normal.std)
