"""Stochastic rounding to bfloat16, with random bits that do not depend on the layout.

Rounded to nearest, a bfloat16 value loses every change under about 2⁻⁹ of itself: a norm's weight at 1.0 never moves,
and a moment with a slow decay stops decaying.
"""

import hashlib
import math

import torch
from torch import Tensor

SLOWEST_DECAY = 0.995  # a moving average up to this still decays when it is rounded to nearest
# SplitMix64's constants, as signed integers.
_GOLDEN, _FIRST_MIX, _SECOND_MIX = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


class RandomBits:
    """16 bits for each element of a shard, from a key, the step and the element's place in the whole tensor.

    They are the sum of a hash of its row and one of its column. That is uniform, independent between steps and
    between any two elements, and costs one addition.
    """

    def __init__(self, key: str, step: Tensor, shape: torch.Size, ranges: list[range], device: torch.device) -> None:
        salt = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little", signed=True)
        salted = _scramble(step.long() * _GOLDEN + salt).to(device)
        places = [torch.arange(span.start, span.stop, device=device) for span in ranges]
        rows = torch.zeros(1, dtype=torch.long, device=device)
        for size, indices in zip(shape[:-1], places[:-1], strict=True):
            rows = (rows[:, None] * size + indices).flatten()
        columns = -1 - places[-1] if places else rows - 1
        bits = (_scramble(torch.cat([rows, columns]) * _GOLDEN + salted) & 0xFFFF).int()
        self.rows, self.columns = bits.split([len(rows), len(columns)])

    def of_rows(self, rows: slice = slice(None)) -> Tensor:
        return (self.rows[rows, None] + self.columns).bitwise_and_(0xFFFF)


def drawn(bits: RandomBits | None, rows: slice = slice(None)) -> Tensor | None:
    return None if bits is None else bits.of_rows(rows)


def _scramble(values: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST_MIX), (27, _SECOND_MIX)):
        values = (values ^ (values >> shift & (1 << 64 - shift) - 1)) * factor
    return values ^ (values >> 31 & (1 << 33) - 1)


def as_rows(shard: Tensor) -> Tensor:
    """A view with two dimensions, in the order of RandomBits."""
    return shard.view(math.prod(shard.shape[:-1]), shard.shape[-1] if shard.ndim else 1)


def rounding_error(dtype: torch.dtype) -> float:
    """The relative error of state that was computed in float32 and stored in this type."""
    return max(4 * torch.finfo(torch.float32).eps, torch.finfo(dtype).eps)


def store(target: Tensor, values: Tensor, bits: Tensor | None = None) -> None:
    """Write float32 values to the target. Without bits, they are rounded to nearest."""
    if bits is None and target.dtype == torch.bfloat16 and torch.compiler.is_compiling():
        # Within a fused kernel, a later read of the target would skip a plain cast's rounding. Ties go to even.
        bits = 0x7FFF + (values.view(torch.int32) >> 16 & 1)
    if bits is not None:
        rounded = (bits.view(values.shape) + values.view(torch.int32)).bitwise_and_(-0x10000).view(torch.float32)
        values = torch.where(rounded.isfinite() & values.isfinite(), rounded, values)
    if values is not target:
        target.copy_(values)
