"""Serves this rank's rows of each step. Step s takes the next global_batch_size windows, in any layout."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan.batch import Batch
from torchtitan.config.layout import Layout
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.batches import Boundaries, make_batch, to_device
from torchtitan.data.mixture import Mixture
from torchtitan.data.source import Source
from torchtitan.distributed.shards import chunk_of
from torchtitan.distributed.signals import leave_signals_to_parent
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
            yield error  # raised in a worker, it would reach the user wrapped in a traceback

    def _read(self, position: int, rows: range) -> _Rows:
        windows = np.empty((len(rows), self.layout.seq_len + 1), np.int64)
        for index, source in enumerate(self.sources):
            followed = np.array(source.rows_to_follow(rows), np.int64)
            owners, turns = self.mixture.locate(position + followed)
            drawn = followed[owners == index]
            for row, window in zip(drawn.tolist(), source.windows(turns[owners == index], drawn), strict=True):
                if row in rows:
                    windows[row - rows.start] = window
        return _Rows(make_batch(windows, self.boundaries), [source.state(rows) for source in self.sources])


def _unchanged(item: Any) -> Any:
    return item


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
        self.source_states = [source.state(self.rows) for source in sources]
        self._readers: Iterator[_Rows | JobError] | None = None

    def next_batch(self) -> Batch:
        if self._readers is None:
            self._readers = self._start_readers()
        batches = []
        for _ in range(max(1, self.config.num_workers)):
            rows = next(self._readers)
            if isinstance(rows, JobError):
                raise rows
            batches.append(to_device(rows.batch, self.device))
            for known, reported in zip(self.source_states, rows.states, strict=True):
                known.update(reported)
        self.position += self.layout.global_batch_size
        return Batch.join(batches)

    def _start_readers(self) -> Iterator[_Rows | JobError]:
        sources = [copy.copy(source) for source in self.sources]
        for source, state in zip(sources, self.source_states, strict=True):
            source.restore(state)
        reader = _RowReader(sources, self.mixture, self.layout, self.rows, self.boundaries, self.position)
        workers = self.config.num_workers
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital.*")  # torchdata's call, deprecated by torch
            loader = StatefulDataLoader(
                reader,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=workers,
                worker_init_fn=leave_signals_to_parent,
                persistent_workers=self.config.persistent_workers and workers > 0,
                prefetch_factor=self.config.prefetch_factor if workers else None,
                pin_memory=self.config.pin_memory and self.device.type == "cuda",
                snapshot_every_n_steps=None,  # its snapshots depend on the number of workers; ours do not
                generator=torch.Generator(),
            )
            return iter(loader)

    def progress(self) -> Iterator[str]:
        taken = self.mixture.taken(self.position)
        for source, turns, state in zip(self.sources, taken, self.source_states, strict=True):
            yield f"{source.name}: {turns * self.layout.seq_len:,} tokens, {source.passes(turns, state.values())}"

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
