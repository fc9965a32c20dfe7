"""Packs whole examples into rows. The rows depend on the data and seq_len alone, so they are the same in any layout."""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchtitan.data.chat.entry import read_index
from torchtitan.data.order import shuffled
from torchtitan.data.row import Row
from torchtitan.data.tokens.corpus import TokenShard
from torchtitan.data.tokens.flagged import FlaggedShard
from torchtitan.errors import UserError
from torchtitan.utils.log import logger

_VERSION = 1  # of the packing, which saved positions rest on
_EXAMPLE = np.dtype([(name, np.int64) for name in ("shard", "start", "length", "trained", "is_first")])


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each item's row. From the longest on, an item goes where it leaves the least room."""
    mixed = shuffled(np.arange(len(lengths)), max(1, len(lengths)), "ties")  # neighbours in a file are often alike
    order = mixed[np.argsort(-lengths[mixed], kind="stable")]
    rows_with: dict[int, list[int]] = defaultdict(list)  # by the room that is left in them
    rooms: list[int] = []  # those that some row has, in order
    chosen, count = [], 0
    for length in lengths[order].tolist():
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        if not rows_with[room - length]:
            bisect.insort(rooms, room - length)
        rows_with[room - length].append(row)
        chosen.append(row)
    # Shuffled, so that the first rows, which validation.steps takes, are a fair sample.
    rows = np.empty(len(lengths), np.int64)
    rows[order] = shuffled(np.array(chosen, np.int64), max(1, count), "rows")
    return rows


class Examples:
    """The examples in some cache entries, or a stretch of them."""

    def __init__(self, shards: Sequence[FlaggedShard], table: np.ndarray) -> None:
        self.shards, self.table = shards, table

    @staticmethod
    def of(shards: Sequence[TokenShard]) -> "Examples":
        flagged = [shard for shard in shards if isinstance(shard, FlaggedShard)]
        tables = [np.empty(0, _EXAMPLE)]
        for number, shard in enumerate(flagged):
            lengths, trained, is_first = read_index(shard).T
            columns = [np.full(len(lengths), number), lengths.cumsum() - lengths, lengths, trained, is_first]
            tables.append(np.stack(columns, axis=1).view(_EXAMPLE)[:, 0])
        return Examples(flagged, np.concatenate(tables))

    def __len__(self) -> int:
        """The number of tokens."""
        return int(self.table["length"].sum())

    @property
    def digest(self) -> str:
        parts = [_VERSION, [shard.digest for shard in self.shards], len(self.table)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def split(self, last_share: float) -> tuple["Examples", "Examples"]:
        """By whole conversations."""
        starts = [*np.flatnonzero(self.table["is_first"]).tolist(), len(self.table)]
        cut = starts[-1 - round((len(starts) - 1) * last_share)]
        return Examples(self.shards, self.table[:cut]), Examples(self.shards, self.table[cut:])

    def packed(self, seq_len: int, name: str, role: str) -> "PackedExamples":
        """Leaves out, with a warning, the examples that are too long or have nothing to train on."""
        lengths, is_idle = self.table["length"], self.table["trained"] == 0
        is_long = (lengths > seq_len + 1) & ~is_idle
        reasons = []
        if is_long.any():
            longest = lengths[is_long].max()
            reasons.append(f"{is_long.sum():,} too long for {role}.seq_len = {seq_len:,} (up to {longest:,} tokens)")
        if is_idle.any():
            reasons.append(f"{is_idle.sum():,} with nothing to train on (no assistant's turn)")
        kept = self.table[~(is_long | is_idle)]
        if reasons and not len(kept):
            raise UserError(f"{name} has no example for {role}: {' and '.join(reasons)}.")
        if reasons:
            logger.warning(f"Of the {len(self.table):,} {role} examples in {name}, left out: {' and '.join(reasons)}.")
        return PackedExamples(self.shards, kept, seq_len, self.digest)


class PackedExamples:
    """Rows of seq_len + 1 tokens at most, in which each example is a document."""

    def __init__(self, shards: Sequence[FlaggedShard], table: np.ndarray, seq_len: int, digest: str) -> None:
        rows = best_fit(table["length"], seq_len + 1)
        self.shards, self.seq_len, self.digest = shards, seq_len, digest
        self.table = table[np.argsort(rows, kind="stable")]
        self._starts = np.concatenate([[0], np.bincount(rows).cumsum()])

    def __len__(self) -> int:
        """The number of tokens."""
        return int(self.table["length"].sum())

    @property
    def count(self) -> int:
        return len(self._starts) - 1

    @property
    def padding(self) -> float:
        """The share of the rows' positions that no example fills."""
        filled = np.add.reduceat(self.table["length"], self._starts[:-1]).clip(max=self.seq_len)
        return float(1 - filled.mean() / self.seq_len)

    def describe(self) -> str:
        return (
            f"{len(self.table):,} examples of {len(self):,} tokens, {self.table['trained'].sum():,} of them trained "
            f"on, in {self.count:,} sequences with {self.padding:.1%} padding"
        )

    def row(self, index: int, seq_len: int) -> Row:
        parts = [shard.read_flagged(start, stop) for shard, start, stop in self._parts(index, seq_len)]
        tokens, is_trained = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        documents = np.repeat(np.arange(len(parts)), [len(own) for own, _ in parts])
        return Row(tokens, documents, is_trained, self.files(index, seq_len))

    def files(self, index: int, seq_len: int) -> list[Path]:
        paths = (path for shard, start, stop in self._parts(index, seq_len) for path in shard.files(start, stop))
        return list(dict.fromkeys(paths))

    def _parts(self, index: int, seq_len: int) -> list[tuple[FlaggedShard, int, int]]:
        assert seq_len == self.seq_len, "the rows were packed for another length"
        examples = self.table[self._starts[index] : self._starts[index + 1]].tolist()
        return [(self.shards[shard], start, start + length) for shard, start, length, *_ in examples]
