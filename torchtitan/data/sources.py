"""The interface between the loader and the datasets of a mix, and its implementation for data on disk.

The other implementation is the stream, in streaming/stream.py. Imports no torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchtitan.data.mix_history import AssignedRows, MixPhase
from torchtitan.data.order import shuffled
from torchtitan.data.read_ahead import BATCHES_AHEAD, ReadAhead
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules

ReaderState = Mapping[str, Any]  # JSON values


class Row(NamedTuple):
    """One sample. Its arrays are [seq_len + 1], or shorter if the rest of the row is padding."""

    tokens: np.ndarray
    documents: np.ndarray | None = None  # each token's document number; None: derive it from BOS and EOS
    trained: np.ndarray | None = None  # the loss mask, true for the tokens that are labels; None: all of them
    files: Sequence[Path] = ()  # the user's files that the tokens came from, if they are known


class RowDataset(Protocol):
    """Samples with random access. `Corpus` cuts them from text, and `PackedExamples` packs them from conversations."""

    has_conversations: bool
    is_remote: bool  # each `row` waits for a network, so it is called ahead of time, from several threads

    @property
    def digest(self) -> str:
        """A hash of the content."""

    def __len__(self) -> int:
        """The number of tokens."""

    def count_rows(self, seq_len: int, *, drop_last: bool) -> int:
        """The number of samples. `drop_last` leaves out the end of a text if it is too short for a whole sample."""

    def row(self, index: int, seq_len: int) -> Row: ...

    def describe(self, seq_len: int) -> str:
        """Its size, for the log."""


class SourceReader(Protocol):
    """Reads one source for one rank or worker, within one phase of the mix."""

    def read(self, assigned: AssignedRows) -> Iterator[tuple[int, Row]]:
        """Yields (row index, sample) for those assigned rows that belong to this reader. Called once for each step."""

    def state_dict(self) -> dict[str, Any]:
        """The JSON values that are needed to resume, besides the sample index.

        The dicts of all readers are merged in a checkpoint, so readers that share a key must agree on its value.
        """


class Source(ABC):
    """One dataset of the mix. It holds no position: that belongs to its readers."""

    name: str
    identity: str  # a digest that changes with the content, but not with its location
    key: str  # the seed of its shuffle in a new run; a resumed run takes the key from its history
    rules: ReadingRules = LATEST_RULES  # with which its files were chosen and read
    has_conversations = False
    is_stream = False  # a stream has no random access, so its readers have state

    @property
    def settings(self) -> dict[str, int]:
        """The config keys that a saved position depends on, besides seq_len and the seed, with their values."""
        return {}

    @abstractmethod
    def reader(self, phase: MixPhase, index: int, rows: range, state: ReaderState | None) -> SourceReader:
        """A reader for `rows` of each global batch. This source is phase.sources[index].

        `state` comes from the `state_dict` of earlier readers, in any layout. None starts at the beginning.
        """

    @abstractmethod
    def describe_progress(self, num_samples: int, state: ReaderState) -> str:
        """How many passes over the data the first `num_samples` samples amount to, for the log."""


class ShuffledCorpus(Source):
    """A source on disk. Each epoch visits every whole sample once, in a new order."""

    def __init__(self, name: str, corpus: RowDataset, seq_len: int, key: str) -> None:
        self.name = name
        self.corpus = corpus
        self.seq_len = seq_len
        self.key = key
        self.identity = corpus.digest
        self.has_conversations = corpus.has_conversations
        self.count = corpus.count_rows(seq_len, drop_last=True)  # samples in one epoch

    def reader(self, phase: MixPhase, index: int, rows: range, state: ReaderState | None) -> SourceReader:
        return _ShuffledReader(self, phase, index, rows)

    def describe_progress(self, num_samples: int, state: ReaderState) -> str:
        return f"{num_samples / self.count:.3g} passes"


class _ShuffledReader:
    def __init__(self, source: ShuffledCorpus, phase: MixPhase, index: int, rows: range) -> None:
        self.source = source
        self.phase = phase
        self.index = index
        self.rows = rows
        self._read_sample = partial(source.corpus.row, seq_len=source.seq_len)
        self._read_ahead = ReadAhead(self._read_sample) if source.corpus.is_remote else None

    def read(self, assigned: AssignedRows) -> Iterator[tuple[int, Row]]:
        is_own = self._is_own(assigned)
        indices = self._corpus_indices(assigned.sample_indices[is_own])
        if self._read_ahead:
            samples = self._read_ahead.take(indices, self._upcoming_indices(assigned.consumed_samples))
        else:
            samples = list(map(self._read_sample, indices))
        return zip(assigned.rows[is_own].tolist(), samples, strict=True)

    def _is_own(self, assigned: AssignedRows) -> np.ndarray:
        return (assigned.rows >= self.rows.start) & (assigned.rows < self.rows.stop)

    def _corpus_indices(self, sample_indices: np.ndarray) -> list[int]:
        return shuffled(sample_indices, self.source.count, self.phase.sources[self.index].key).tolist()

    def _upcoming_indices(self, consumed_samples: int) -> list[int]:
        """What this reader will take in the steps after the one that starts at this position."""
        starts = (consumed_samples + step * self.phase.global_batch_size for step in range(1, 1 + BATCHES_AHEAD))
        steps = (self.phase.assign_rows(start)[self.index] for start in starts)
        return self._corpus_indices(np.concatenate([step.sample_indices[self._is_own(step)] for step in steps]))

    def state_dict(self) -> dict[str, Any]:
        return {}
