"""A source of training windows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchtitan.data.order import shuffled
from torchtitan.data.segments import Corpus


class Source(ABC):
    name: str
    identity: str  # changes with the content, and not with where it is stored

    @abstractmethod
    def windows(self, turns: np.ndarray, rows: np.ndarray) -> Sequence[np.ndarray]:
        """For each of this source's turns, and its row in the global batch, seq_len + 1 tokens."""

    def rows_to_follow(self, rows: range) -> range:
        """The rows that a reader must draw, in every step, to be able to draw these."""
        return rows

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def passes(self, turns: int, states: Iterable[Any]) -> str:
        """How far this many windows have taken the source, for the log."""

    def state(self, rows: range) -> dict[str, Any]:
        """JSON values for what the count of turns does not tell."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from what `state` returned."""


class ShuffledCorpus(Source):
    """Each pass visits every whole window once."""

    def __init__(self, name: str, corpus: Corpus, seq_len: int, key: str) -> None:
        self.name, self.corpus, self.seq_len, self.key = name, corpus, seq_len, key
        self.identity = corpus.digest
        self.count = (len(corpus) - 1) // seq_len

    def windows(self, turns: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        indices = shuffled(turns, self.count, self.key).tolist()
        return [self.corpus.window(index, self.seq_len) for index in indices]

    def describe(self) -> str:
        return f"{len(self.corpus):,} tokens in {self.count:,} windows"

    def passes(self, turns: int, states: Iterable[Any]) -> str:
        return f"{turns / self.count:.3g} passes"
