"""The index files in which Megatron and datatrove say where documents start. They are searched on disk."""

import bisect
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan.data.tokens.corpus import ReadBytes, TokenShard
from torchtitan.errors import UserError

MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1


class _Column(NamedTuple):
    """Ascending 64-bit integers in a file."""

    offset: int
    size: int


@dataclass
class DocumentIndex(TokenShard, ABC):
    """An index is a shard of bytes, so that it is hashed, and watched for changes, as tokens are."""

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        return super().read(start, stop, 256)

    def starts_among(self, start: int, tokens: np.ndarray) -> np.ndarray:
        with self._opened(256) as read:
            places = self._starts(read, start, start + len(tokens))
        begins = np.zeros(len(tokens), bool)
        begins[places - start] = True
        return begins

    @abstractmethod
    def _starts(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        """The places, in tokens, at which documents start within this range."""

    def _between(self, read: ReadBytes, column: _Column, low: int, high: int) -> tuple[int, np.ndarray]:
        """The column's values from `low` to below `high`, after the position of the first."""
        seen: dict[int, int] = {}

        def value_at(position: int) -> int:
            if position not in seen:
                place = column.offset + 8 * position
                seen[position] = int.from_bytes(read(place, place + 8), "little", signed=True)
            return seen[position]

        first, last = (bisect.bisect_left(range(column.size), bound, key=value_at) for bound in (low, high))
        values = np.frombuffer(read(column.offset + 8 * first, column.offset + 8 * last), "<i8")
        seen.update(enumerate(values.tolist(), first))
        if (np.diff([seen[position] for position in sorted(seen)]) < 0).any():
            raise UserError(f"{self.path} is damaged: its entries do not ascend. Copy it, or make it, again.")
        return first, values


@dataclass(kw_only=True)
class MegatronIndex(DocumentIndex):
    """Each sequence's length and byte offset, then each document's first sequence."""

    sequences: int
    documents: int
    token_bytes: int

    def _starts(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        offsets = _Column(MEGATRON_HEADER.size + 4 * self.sequences, self.sequences)
        documents = _Column(MEGATRON_HEADER.size + 12 * self.sequences, self.documents)
        first, places = self._between(read, offsets, start * self.token_bytes, stop * self.token_bytes)
        _, sequences = self._between(read, documents, first, first + len(places))
        return places[sequences - first] // self.token_bytes


class DatatroveIndex(DocumentIndex):
    """Where each document ends."""

    def _starts(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        _, ends = self._between(read, _Column(0, self.length // 8), start, stop)
        return np.append(ends, 0) if start == 0 else ends
