"""The order of the training data: each source's shuffle, and the pattern in which sources are interleaved.

Both are functions of a sample's index, so any position can be looked up without iterating up to it. Checkpoints store
only the index, so the results must stay the same in every release. Imports no torch.
"""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from torchtitan.errors import UserError

MAX_PERIOD = 1_000_000
_FEISTEL_ROUNDS = 8


def shuffled(positions: np.ndarray, count: int, key: str) -> np.ndarray:
    """The index of the item at each position, in an endless shuffle of `count` items that is seeded by `key`.

    Each epoch of `count` positions is a different permutation.
    """
    epochs, offsets = np.divmod(positions, count)
    items = np.empty_like(offsets)
    for epoch in np.unique(epochs):
        items[epochs == epoch] = _permute(offsets[epochs == epoch], count, f"{key}/{epoch}")
    return items


def _permute(offsets: np.ndarray, count: int, key: str) -> np.ndarray:
    """Applies a pseudorandom permutation of range(count).

    A Feistel network permutes the integers below a power of four. A result that is out of range goes through the
    network again until it is in range, which is known as cycle walking.
    """
    round_keys = np.frombuffer(hashlib.blake2b(key.encode(), digest_size=8 * _FEISTEL_ROUNDS).digest(), "<u8")
    half_bits = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = offsets.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_hash(right + round_key) & mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def _hash(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def integer_weights(weights: Sequence[float]) -> list[int]:
    """The smallest integers with the same ratios as `weights`, rounded if their sum would exceed MAX_PERIOD."""
    exact = [Fraction(str(weight)) for weight in weights]  # via str, so that 0.1 is exactly one tenth
    shares = [weight / sum(exact) for weight in exact]
    period = min(MAX_PERIOD, math.lcm(*(share.denominator for share in shares)))
    counts = [round(share * period) for share in shares]
    if 0 in counts:
        raise UserError(
            f"training.sources: a source whose weight is under 1/{MAX_PERIOD:,} of the total would never be sampled."
        )
    return counts


class MixPattern:
    """A repeating sequence of source indices. In each period, source i appears weights[i] times, evenly spaced.

    For example, the weights [3, 1] give 0 0 1 0, 0 0 1 0, and so on.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self.weights = np.array(weights)
        self.period = sum(weights)
        source_indices = np.repeat(np.arange(len(weights)), self.weights)
        sample_indices = np.concatenate([np.arange(weight) for weight in weights])
        # Sample k of a source with weight w is due at the fraction (k + 0.5) / w of the period.
        order = np.argsort((sample_indices + 0.5) / self.weights[source_indices], kind="stable")
        self._source_indices = source_indices[order]  # [period]
        self._sample_indices = sample_indices[order]  # [period]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position in the pattern: its source, and how many earlier positions have the same source."""
        periods, offsets = np.divmod(positions, self.period)
        source_indices = self._source_indices[offsets]
        return source_indices, periods * self.weights[source_indices] + self._sample_indices[offsets]

    def counts_before(self, position: int) -> np.ndarray:
        """How often each source appears before this position."""
        periods, offset = divmod(position, self.period)
        return periods * self.weights + np.bincount(self._source_indices[:offset], minlength=len(self.weights))
