"""A source of training windows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchtitan.data.order import shuffled
from torchtitan.data.segments import Corpus


@dataclass(frozen=True)
class Draw:
    """One source's part in one step."""

    position: int  # windows that the job took before this step, from all sources
    batch_size: int
    rows: np.ndarray  # the rows of the global batch that this source fills
    turns: np.ndarray  # for each, how many windows the source gave before it
    wanted: range  # the rows that this reader is responsible for


class Source(ABC):
    name: str
    identity: str  # changes with the content, and not with where it is stored

    @abstractmethod
    def windows(self, draw: Draw) -> Iterator[tuple[int, np.ndarray]]:
        """Each wanted row that this source fills, with its seq_len + 1 tokens."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def passes(self, turns: int, states: Iterable[Any]) -> str:
        """How far this many windows have taken the source, for the log."""

    def state(self, rows: range, batch_size: int) -> dict[str, Any]:
        """JSON values for what a reader of these rows must know, beyond the count of turns."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from what `state` returned."""


class ShuffledCorpus(Source):
    """Each pass visits every whole window once."""

    def __init__(self, name: str, corpus: Corpus, seq_len: int, key: str) -> None:
        self.name, self.corpus, self.seq_len, self.key = name, corpus, seq_len, key
        self.identity = corpus.digest
        self.count = (len(corpus) - 1) // seq_len

    def windows(self, draw: Draw) -> Iterator[tuple[int, np.ndarray]]:
        is_wanted = (draw.rows >= draw.wanted.start) & (draw.rows < draw.wanted.stop)
        indices = shuffled(draw.turns[is_wanted], self.count, self.key)
        for row, index in zip(draw.rows[is_wanted].tolist(), indices.tolist(), strict=True):
            yield row, self.corpus.window(index, self.seq_len)

    def describe(self) -> str:
        return f"{len(self.corpus):,} tokens in {self.count:,} windows"

    def passes(self, turns: int, states: Iterable[Any]) -> str:
        return f"{turns / self.count:.3g} passes"
