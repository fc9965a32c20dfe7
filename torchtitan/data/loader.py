"""Serves this rank's rows of each step. Step s takes the next global_batch_size sequences, in any layout."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchtitan.batch import Batch
from torchtitan.config.layout import Layout
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.batches import Boundaries, make_batch, to_device
from torchtitan.data.mix_history import (
    Phase,
    RowAssignment,
    SourceInPhase,
    continued,
    describe_change,
    part_of,
    state_prefix,
    steps_done,
)
from torchtitan.data.mixture import Mixture
from torchtitan.data.row import Row
from torchtitan.data.sequences import Source, draws_of_step, reader_in_phase
from torchtitan.data.workers import Workers
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import chunk_of
from torchtitan.errors import JobError
from torchtitan.utils.log import logger

POSITION_KEY = "windows"  # in saved state, the count of sequences taken


@dataclass
class _Rows:
    """One reader's rows of a step, with the state that its sources were left in."""

    batch: Batch
    states: list[dict[str, Any]]

    def pin_memory(self) -> "_Rows":
        return _Rows(self.batch.pin_memory(), self.states)


@dataclass
class _RowReader(IterableDataset):
    """Reads each step's rows. Workers divide the rows, not the steps, so that each follows streams of its own."""

    sources: Sequence[Source]
    states: list[dict[str, Any]]
    phase: Phase
    rows: range
    boundaries: Boundaries | None
    start: int

    def __iter__(self) -> Iterator[_Rows | JobError]:
        worker = get_worker_info()
        rows = chunk_of(self.rows, worker.num_workers, worker.id) if worker else self.rows
        readers, order = _readers_of(self.sources, self.phase, rows), RowAssignment(self.phase)
        for reader, state in zip(readers, self.states, strict=True):
            reader.restore(state)
        try:
            for position in itertools.count(self.start, self.phase["global_batch_size"]):
                yield self._read(readers, order, position, rows)
        except JobError as error:
            yield error

    def _read(self, readers: list[Source], order: RowAssignment, position: int, wanted: range) -> _Rows:
        filled: dict[int, Row] = {}
        for reader, draw in zip(readers, draws_of_step(order, position, wanted), strict=True):
            filled.update(reader.sequences(draw))
        batch = make_batch([filled[row] for row in wanted], self.phase["seq_len"], self.boundaries)
        return _Rows(batch, [reader.state() for reader in readers])


def _readers_of(sources: Sequence[Source], phase: Phase, rows: range) -> list[Source]:
    order = RowAssignment(phase)
    return [reader_in_phase(source, order, owner, rows) for owner, source in enumerate(sources)]


class Loader:
    """This rank's batches, from a position in the mix that can be saved and resumed in any layout."""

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
        self.device, self.config, self.data_rank = device, config, data_rank
        self.has_conversations = any(source.has_conversations for source in sources)
        # Examples are always kept apart, and then every batch has documents, whichever rows it holds.
        self.boundaries = boundaries or (Boundaries() if self.has_conversations else None)
        self.rows = chunk_of(range(layout.global_batch_size), layout.data, data_rank)
        self.history: list[Phase] = []  # changed in place, as the run's identity shares it
        self._readers: Iterator[_Rows] | None = None
        self.start_afresh([], step=0)

    def _first_phase(self, step: int) -> Phase:
        members = [
            SourceInPhase(
                number=number,
                name=source.name,
                identity=source.identity,
                key=source.key,
                settings=source.settings,
                weight=weight,
                taken=0,
            )
            for number, (source, weight) in enumerate(zip(self.sources, self.mixture.counts.tolist(), strict=True))
        ]
        size, seq_len = self.layout.global_batch_size, self.layout.seq_len
        return Phase(
            first_step=step + 1, first_row=0, pattern_row=0, global_batch_size=size, seq_len=seq_len, sources=members
        )

    def start_afresh(self, history: Sequence[Phase], step: int) -> None:
        """Start every source at its beginning, after `step`. The history stays as a record."""
        self.close()
        self.history[:] = [*history, self._first_phase(step)]
        self.position = 0  # sequences that the whole job has taken
        self.source_states = [reader.state() for reader in _readers_of(self.sources, self.history[-1], self.rows)]
        self._dropped_state: dict[str, Any] = {}

    def resume(
        self,
        history: Sequence[Phase],
        position: int,
        step: int,
        saved: Collection[str],
        read: Callable[[list[str]], Mapping[str, Any]],
    ) -> None:
        """Go on after `step`, with this loader's mix. Of the `saved` names, it reads those that this rank needs."""
        if position == 0:
            self.start_afresh(history[:-1], step)
            return
        self.close()
        self.history[:] = continued(history, position, step, self._first_phase(step))
        self.position, phase = position, self.history[-1]
        readers, prefixes = _readers_of(self.sources, phase, self.rows), tuple(map(state_prefix, phase["sources"]))
        own = [prefix + key for prefix, reader in zip(prefixes, readers, strict=True) for key in reader.state()]
        # The ranks divide the state of dropped sources among them, and carry it into each save.
        dropped = sorted(name for name in saved if name.startswith("source.") and not name.startswith(prefixes))
        dropped = dropped[self.data_rank :: self.layout.data]
        values = read([name for name in own if name in saved] + dropped)
        for member, prefix, reader in zip(phase["sources"], prefixes, readers, strict=True):
            if any(name.startswith(prefix) for name in saved) or member["taken"]:
                reader.restore({name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)})
        self.source_states = [reader.state() for reader in readers]
        self._dropped_state = {name: values[name] for name in dropped}
        for line in describe_change(self.history) if len(self.history) > len(history) else ():
            logger.info(line)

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
        states = [dict(state) for state in self.source_states]
        reader = _RowReader(self.sources, states, self.history[-1], self.rows, self.boundaries, self.position)
        return iter(Workers(reader, self.config, self.device))

    def progress(self, host: HostGroup) -> Iterator[str]:
        """A line for each source. Collective, as each rank knows only its own lanes."""
        ranks = host.gather(self.source_states)
        taken = RowAssignment(self.history[-1]).taken(self.position)
        for index, (source, turns) in enumerate(zip(self.sources, taken, strict=True)):
            states = {key: value for rank in ranks for key, value in rank[index].items()}
            yield f"{source.name}: {turns * self.layout.seq_len:,} tokens, {source.passes(turns, states)}"

    def state_dict(self) -> dict[str, Any]:
        state = {POSITION_KEY: self.position, "history": list(self.history), **self._dropped_state}
        for member, own in zip(self.history[-1]["sources"], self.source_states, strict=True):
            state |= {state_prefix(member) + key: value for key, value in own.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """From the states of all ranks, merged. One without a history is taken to be of this loader's mix."""
        history, position = state.get("history") or [self._first_phase(0)], state[POSITION_KEY]
        if "history" not in state and position % self.layout.global_batch_size:
            history = [part_of(history[0], position, position // self.layout.global_batch_size)]
        self.resume(history, position, steps_done(history, position), state, lambda _: state)

    def close(self) -> None:
        self._readers = None  # the workers end with their iterator
