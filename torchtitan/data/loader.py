"""Serves this rank's rows of each step. Step s takes the next global_batch_size windows, in any layout."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchtitan.batch import Batch
from torchtitan.config.layout import Layout
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.batches import Boundaries, make_batch, to_device
from torchtitan.data.mixture import Mixture
from torchtitan.data.source import Draw, Source
from torchtitan.data.workers import Workers
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import chunk_of
from torchtitan.errors import JobError


@dataclass
class _Rows:
    """One reader's rows of a step, with the state that its sources were left in."""

    batch: Batch
    states: list[dict[str, Any]]

    def pin_memory(self) -> "_Rows":
        return _Rows(self.batch.pin_memory(), self.states)


@dataclass
class _RowReader(IterableDataset):
    """Workers divide the rows of each step, not the steps, so that each can follow streams of its own."""

    sources: Sequence[Source]
    mixture: Mixture
    layout: Layout
    rows: range
    boundaries: Boundaries | None
    start: int

    def __iter__(self) -> Iterator[_Rows | JobError]:
        worker = get_worker_info()
        rows = chunk_of(self.rows, worker.num_workers, worker.id) if worker else self.rows
        position = self.start
        try:
            while True:
                yield self._read(position, rows)
                position += self.layout.global_batch_size
        except JobError as error:
            yield error

    def _read(self, position: int, wanted: range) -> _Rows:
        batch_size = self.layout.global_batch_size
        owners, turns = self.mixture.locate(position + np.arange(batch_size))
        windows = np.empty((len(wanted), self.layout.seq_len + 1), np.int64)
        for index, source in enumerate(self.sources):
            rows = np.flatnonzero(owners == index)
            for row, window in source.windows(Draw(position, batch_size, rows, turns[rows], wanted)):
                windows[row - wanted.start] = window
        states = [source.state(wanted, batch_size) for source in self.sources]
        return _Rows(make_batch(windows, self.boundaries), states)


class Loader:
    def __init__(
        self,
        sources: Sequence[Source],
        mixture: Mixture,
        layout: Layout,
        data_rank: int,
        device: torch.device,
        config: DataLoaderConfig,
        boundaries: Boundaries | None = None,
    ) -> None:
        self.sources, self.mixture, self.layout = sources, mixture, layout
        self.device, self.config, self.boundaries = device, config, boundaries
        self.rows = chunk_of(range(layout.global_batch_size), layout.data, data_rank)
        self.position = 0  # windows that the whole job has taken
        self.source_states = [source.state(self.rows, layout.global_batch_size) for source in sources]
        self._readers: Iterator[_Rows] | None = None

    def next_batch(self) -> Batch:
        if self._readers is None:
            self._readers = self._start_readers()
        batches = []
        for _ in range(max(1, self.config.num_workers)):
            rows = next(self._readers)
            batches.append(to_device(rows.batch, self.device))
            for known, reported in zip(self.source_states, rows.states, strict=True):
                known.update(reported)
        self.position += self.layout.global_batch_size
        return Batch.join(batches)

    def _start_readers(self) -> Iterator[_Rows]:
        sources = [copy.copy(source) for source in self.sources]
        for source, state in zip(sources, self.source_states, strict=True):
            source.restore(state)
        reader = _RowReader(sources, self.mixture, self.layout, self.rows, self.boundaries, self.position)
        return iter(Workers(reader, self.config, self.device))

    def progress(self, host: HostGroup) -> Iterator[str]:
        """A line for each source. Collective, as each rank knows only its own lanes."""
        ranks = host.gather(self.source_states)
        for index, (source, turns) in enumerate(zip(self.sources, self.mixture.taken(self.position), strict=True)):
            states = {key: value for rank in ranks for key, value in rank[index].items()}
            yield f"{source.name}: {turns * self.layout.seq_len:,} tokens, {source.passes(turns, states.values())}"

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"windows": self.position}
        for index, own in enumerate(self.source_states):
            state |= {f"source.{index}.{key}": value for key, value in own.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.position = state["windows"]
        self.source_states = [
            {key: state[f"source.{index}.{key}"] for key in own} for index, own in enumerate(self.source_states)
        ]

    def close(self) -> None:
        self._readers = None  # the workers end with their iterator
