"""The order of the sequences, computed and never stored, so that any position is reached at once."""

import hashlib

import numpy as np

_ROUNDS = 8


def shuffled(positions: np.ndarray, count: int, key: str) -> np.ndarray:
    """Which of `count` items stands at each position. Every `count` positions are a new permutation."""
    passes, offsets = np.divmod(positions, count)
    items = np.empty_like(offsets)
    for number in np.unique(passes):
        items[passes == number] = _permute(offsets[passes == number], count, f"{key}/{number}")
    return items


def _permute(offsets: np.ndarray, count: int, key: str) -> np.ndarray:
    """A Feistel network permutes a power of four; what lands beyond `count` goes through it again."""
    round_keys = np.frombuffer(hashlib.blake2b(key.encode(), digest_size=8 * _ROUNDS).digest(), "<u8")
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = offsets.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
