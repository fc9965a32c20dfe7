"""Stochastic rounding to bfloat16, with random bits that do not depend on the layout.

Rounded to nearest, a bfloat16 value loses every change smaller than about 2⁻⁹ of itself: a norm's weight at 1.0 never
moves, and a moving average with a high beta stops decaying.
"""

import hashlib
import math

import torch
from torch import Tensor

MAX_BETA_FOR_NEAREST = 0.995  # a moving average with a beta up to this still decays when it is rounded to nearest

# SplitMix64's constants, as signed integers.
_GOLDEN_GAMMA = -0x61C8864680B583EB
_FIRST_MIX = -0x40A7B892E31B1A47
_SECOND_MIX = -0x6B2FB644ECCEEE15


class RandomBits:
    """16 random bits for each element of a shard, from a key, the step and the element's index in the whole tensor.

    An element's bits are the sum of a hash of its row and a hash of its column. They are uniform, independent between
    steps and between any two elements, and cost one addition per element.
    """

    def __init__(self, key: str, step: Tensor, shape: torch.Size, ranges: list[range], device: torch.device) -> None:
        """`shape` is the whole tensor's, and `ranges` are the shard's indices in each dimension."""
        salt = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little", signed=True)
        seed = _splitmix(step.long() * _GOLDEN_GAMMA + salt).to(device)
        indices = [torch.arange(span.start, span.stop, device=device) for span in ranges]
        # Rows are numbered over all dimensions but the last. Columns get negative numbers, so the two never collide.
        rows = torch.zeros(1, dtype=torch.long, device=device)
        for size, in_dimension in zip(shape[:-1], indices[:-1], strict=True):
            rows = (rows[:, None] * size + in_dimension).flatten()
        columns = -1 - indices[-1] if indices else rows - 1
        hashes = (_splitmix(torch.cat([rows, columns]) * _GOLDEN_GAMMA + seed) & 0xFFFF).int()
        self.rows, self.columns = hashes.split([len(rows), len(columns)])


def bits_of_rows(bits: RandomBits | None, rows: slice = slice(None)) -> Tensor | None:
    """The random bits for these rows of `as_matrix(shard)`, as int32 of [rows, columns]. None stays None."""
    return None if bits is None else (bits.rows[rows, None] + bits.columns).bitwise_and_(0xFFFF)


def _splitmix(values: Tensor) -> Tensor:
    """SplitMix64's finalizer, on int64."""
    values = (values ^ _logical_shift_right(values, 30)) * _FIRST_MIX
    values = (values ^ _logical_shift_right(values, 27)) * _SECOND_MIX
    return values ^ _logical_shift_right(values, 31)


def _logical_shift_right(values: Tensor, shift: int) -> Tensor:
    return (values >> shift) & ((1 << (64 - shift)) - 1)


def as_matrix(shard: Tensor) -> Tensor:
    """A [rows, columns] view, with the rows and columns of `RandomBits`."""
    return shard.view(math.prod(shard.shape[:-1]), shard.shape[-1] if shard.ndim else 1)


def rounding_error(dtype: torch.dtype) -> float:
    """The relative error of state that was computed in float32 and stored in `dtype`."""
    return max(4 * torch.finfo(torch.float32).eps, torch.finfo(dtype).eps)


def store(target: Tensor, values: Tensor, bits: Tensor | None = None) -> None:
    """Writes float32 values to `target`. They are rounded stochastically with `bits`, and to nearest without."""
    if bits is None and target.dtype == torch.bfloat16 and torch.compiler.is_compiling():
        # Round to nearest even by hand. In a fused kernel, a later read of the target would skip a cast's rounding.
        bits = 0x7FFF + ((values.view(torch.int32) >> 16) & 1)
    if bits is not None:
        # bfloat16 is the upper half of a float32: add the bits to the lower half, and then drop that half.
        rounded = (bits.view(values.shape) + values.view(torch.int32)).bitwise_and_(-0x10000).view(torch.float32)
        values = torch.where(rounded.isfinite() & values.isfinite(), rounded, values)
    if values is not target:
        target.copy_(values)
