"""Initial weights that depend on the seed and the weight's name, and on nothing else.

A matrix is a grid of fixed tiles, each with a generator of its own, so a rank draws only the tiles that
its shard touches. NumPy draws them on the CPU: its keys are wide enough that no two tiles share one.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchtitan.distributed.shards import local_ranges, local_shard

TILE_ROWS, TILE_COLUMNS = 32, 2048


@dataclass(frozen=True)
class Normal:
    std: float
    limit: float = float("inf")  # values beyond ± this are drawn again


InitialValue = Normal | float | Tensor  # draws, a constant, or the whole tensor


def initialize(weight: Tensor, name: str, values: InitialValue, seed: int) -> None:
    """Fill this rank's shard of a weight or a buffer."""
    with torch.no_grad():
        shard = local_shard(weight).detach()
    if isinstance(values, Tensor):
        shard.copy_(values.expand(weight.shape)[tuple(slice(span.start, span.stop) for span in local_ranges(weight))])
    elif not isinstance(values, Normal):
        shard.fill_(values)
    elif weight.ndim == 1:
        fill_normal(shard[None], [range(1), *local_ranges(weight)], (1, len(weight)), name, values, seed)
    elif weight.ndim == 2:
        fill_normal(shard, local_ranges(weight), tuple(weight.shape), name, values, seed)
    elif weight.ndim == 3:  # a stack of matrices
        matrices, *within = local_ranges(weight)
        for matrix, index in zip(shard, matrices, strict=True):
            fill_normal(matrix, within, tuple(weight.shape[1:]), f"{name}/{index}", values, seed)
    else:
        raise ValueError(f"{name} has {weight.ndim} dimensions; only vectors, matrices and their stacks can be drawn")


def fill_normal(
    shard: Tensor, ranges: list[range], shape: tuple[int, ...], name: str, normal: Normal, seed: int
) -> None:
    rows, columns = ranges
    if shard.shape != (len(rows), len(columns)):
        raise ValueError(f"{name}: this rank holds {tuple(shard.shape)}, which is not {ranges}")

    def fill_band(top: int) -> None:
        for left in range(columns.start // TILE_COLUMNS * TILE_COLUMNS, columns.stop, TILE_COLUMNS):
            size = (min(TILE_ROWS, shape[0] - top), min(TILE_COLUMNS, shape[1] - left))
            tile = torch.from_numpy(_draw(f"{seed}/{name}/{top}/{left}", size, normal))
            row, column = max(top, rows.start), max(left, columns.start)
            part = tile[row - top : rows.stop - top, column - left : columns.stop - left]
            shard[row - rows.start :, column - columns.start :][: len(part), : part.shape[1]] = part

    if shard.numel():
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill_band, range(rows.start // TILE_ROWS * TILE_ROWS, rows.stop, TILE_ROWS)))


def _draw(key: str, size: tuple[int, int], normal: Normal) -> np.ndarray:
    digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))
    values = generator.standard_normal(size, dtype=np.float32)
    while (outside := np.abs(values) > normal.limit / normal.std).any():
        values[outside] = generator.standard_normal(outside.sum(), dtype=np.float32)
    return values * np.float32(normal.std)
