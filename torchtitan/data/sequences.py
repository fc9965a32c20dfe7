"""A source of training sequences."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchtitan.data.chat.packing import PackedExamples
from torchtitan.data.mix_history import RowAssignment
from torchtitan.data.order import shuffled
from torchtitan.data.row import Row
from torchtitan.data.tokens.corpus import Corpus


@dataclass(frozen=True)
class RowPattern:
    """The rows that one source fills, from some step on."""

    position: int  # sequences that the job took before that step, from all sources
    batch_size: int
    fills: np.ndarray  # for each row from there on, whether it is this source's; it repeats


@dataclass(frozen=True)
class SourceRows:
    """One source's part in one step."""

    position: int  # sequences that the job took before this step, from all sources
    rows: np.ndarray  # the rows of the global batch that this source fills
    turns: np.ndarray  # for each, how many sequences the source gave before it
    wanted: range  # the rows that this reader is responsible for


class Source(ABC):
    """One dataset of the mix."""

    name: str
    identity: str  # changes with the content, and not with where it is stored
    key: str  # of its shuffle
    has_conversations = False

    @property
    def settings(self) -> dict[str, int]:
        """The keys of the configuration, beyond seq_len and the seed, that its position depends on."""
        return {}

    def reader(self, key: str, pattern: RowPattern, rows: range) -> "Source":
        """A copy that serves these rows of each step, from the source's beginning, in the order that `key` gives."""
        reader = copy.copy(self)
        reader.key = key
        return reader

    @abstractmethod
    def sequences(self, draw: SourceRows) -> Iterator[tuple[int, Row]]:
        """Each wanted row that this source fills, after its place in the global batch."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def passes(self, turns: int, state: Mapping[str, Any]) -> str:
        """How far this many sequences have taken the source, for the log."""

    def state(self) -> dict[str, Any]:
        """JSON values for what this reader must know, beyond the count of turns."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Go on from what `state` returned, here or in other readers."""


def reader_in_phase(source: Source, order: RowAssignment, owner: int, rows: range) -> Source:
    """A reader of these rows of each step. `owner` is the source's place in the phase's list."""
    phase = order.phase
    pattern = RowPattern(phase["first_row"], phase["global_batch_size"], order.pattern == owner)
    return source.reader(phase["sources"][owner]["key"], pattern, rows)


def draws_of_step(order: RowAssignment, position: int, wanted: range) -> list[SourceRows]:
    """Each source's part in the step that starts after `position` sequences."""
    owners, turns = order.locate(position + np.arange(order.phase["global_batch_size"]))
    filled = (np.flatnonzero(owners == owner) for owner in range(len(order.phase["sources"])))
    return [SourceRows(position, rows, turns[rows], wanted) for rows in filled]


class ShuffledCorpus(Source):
    """A source of tokens on disk. Each pass visits every whole sequence once, in a new order."""

    def __init__(self, name: str, corpus: Corpus | PackedExamples, seq_len: int, key: str) -> None:
        self.name, self.corpus, self.seq_len, self.key = name, corpus, seq_len, key
        self.identity, self.has_conversations = corpus.digest, isinstance(corpus, PackedExamples)
        self.count = corpus.count if isinstance(corpus, PackedExamples) else (len(corpus) - 1) // seq_len

    def sequences(self, draw: SourceRows) -> Iterator[tuple[int, Row]]:
        is_wanted = (draw.rows >= draw.wanted.start) & (draw.rows < draw.wanted.stop)
        indices = shuffled(draw.turns[is_wanted], self.count, self.key)
        for row, index in zip(draw.rows[is_wanted].tolist(), indices.tolist(), strict=True):
            yield row, self.corpus.row(index, self.seq_len)

    def describe(self) -> str:
        if isinstance(self.corpus, PackedExamples):
            return self.corpus.describe()
        return f"{len(self.corpus):,} tokens in {self.count:,} sequences"

    def passes(self, turns: int, state: Mapping[str, Any]) -> str:
        return f"{turns / self.count:.3g} passes"
