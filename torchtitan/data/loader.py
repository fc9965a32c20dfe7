"""The training data loader. Each step consumes the next global_batch_size samples of the mix, in any parallel layout.

The data position is an immutable value, `LoaderState`. Everything else is built on one iterator:

    read_steps   yields the samples of each step, together with the state after that step
    seek         moves a state forward to any later step; only streamed sources have to be read for that
    Loader       runs `read_steps` for this rank's rows, in worker processes, and collates them
"""

import copy
import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchtitan.batch import Batch
from torchtitan.config.layout import Layout
from torchtitan.config.schema import BatchScheduleEntry, DataLoaderConfig
from torchtitan.data.batch_schedule import BatchSizes
from torchtitan.data.batches import Boundaries, Workers, boundaries_for, collate, to_device
from torchtitan.data.mix_history import HistoryJson, MixHistory, MixPhase, SourceEntry
from torchtitan.data.order import integer_weights
from torchtitan.data.sources import ReaderState, Row, Source, SourceReader
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import chunk_range
from torchtitan.errors import JobError
from torchtitan.utils.log import logger

# The keys of the state dict. A stream's keys are "source.NUMBER.KEY", with its number in the history.
CONSUMED_SAMPLES_KEY = "windows"
HISTORY_KEY = "history"
STREAM_KEY_PREFIX = "source."

SourcesByNumber = Mapping[int, Source]  # by SourceEntry.number
StreamStates = Mapping[int, ReaderState]  # by SourceEntry.number


@dataclass(frozen=True)
class LoaderState:
    """A position in the data, within the current phase of `history`."""

    history: MixHistory
    consumed_samples: int = 0  # by the whole job, from all sources
    # Includes streams that were dropped from the mix, so that they can resume if they return.
    stream_states: StreamStates = field(default_factory=dict)

    @staticmethod
    def from_state_dict(state_dict: Mapping[str, Any]) -> "LoaderState":
        stream_states: dict[int, dict[str, Any]] = {}
        for name, value in state_dict.items():
            if name.startswith(STREAM_KEY_PREFIX):
                number, key = _parse_stream_key(name)
                stream_states.setdefault(number, {})[key] = copy.deepcopy(value)
        history = MixHistory.from_json(state_dict[HISTORY_KEY])
        return LoaderState(history, state_dict[CONSUMED_SAMPLES_KEY], stream_states)

    def state_dict(self) -> dict[str, Any]:
        state_dict = {CONSUMED_SAMPLES_KEY: self.consumed_samples, HISTORY_KEY: self.history.to_json()}
        for number, state in self.stream_states.items():
            state_dict |= {f"{STREAM_KEY_PREFIX}{number}.{key}": copy.deepcopy(value) for key, value in state.items()}
        return state_dict


def read_steps(
    sources: SourcesByNumber, state: LoaderState, rows: range
) -> Iterator[tuple[dict[int, Row], LoaderState]]:
    """Yields, for each step from `state` on, its samples by row index and the state after it. It never ends.

    Only `rows` of the global batch are read, and of those only the rows that one of `sources` fills.
    """
    phase = state.history.current
    readers = _open_readers(sources, state, rows)
    for consumed_samples in itertools.count(state.consumed_samples, phase.global_batch_size):
        samples: dict[int, Row] = {}
        for entry, assigned in zip(phase.sources, phase.assign_rows(consumed_samples), strict=True):
            if entry.number in readers:
                samples.update(readers[entry.number].read(assigned))
        stream_states = {**state.stream_states, **_reader_states(readers)}
        yield samples, LoaderState(state.history, consumed_samples + phase.global_batch_size, stream_states)


def seek(sources: SourcesByNumber, state: LoaderState, history: MixHistory, step: int) -> LoaderState:
    """The state from which `read_steps` yields `step` of `history` for these sources, over the whole global batch.

    `state` must be an earlier position in the same history, with no reset of the data position in between. Data on disk
    costs nothing. A stream is read through all the steps in between.
    """
    last_index, target = history.locate_step(step)
    streams = {number: source for number, source in sources.items() if source.is_stream}
    for index in range(len(state.history.phases) - 1, last_index + 1):
        phase = history.phases[index]
        end = target if index == last_index else history.phases[index + 1].first_sample
        state = replace(state, history=MixHistory(history.phases[: index + 1]))
        if any(entry.number in streams for entry in phase.sources):
            steps = read_steps(streams, state, range(phase.global_batch_size))
            while state.consumed_samples < end:
                _, state = next(steps)
        state = replace(state, consumed_samples=end)
    return state


class Loader:
    """Serves this rank's share of each global batch. It can resume with any number of ranks and workers."""

    state: LoaderState  # after the last batch that was served
    batch_sizes: BatchSizes  # of every step, past and future

    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[float],
        layout: Layout,
        data_rank: int,
        device: torch.device,
        config: DataLoaderConfig,
        boundaries: Boundaries | None = None,
        batch_schedule: Sequence[BatchScheduleEntry] = (),
        host: HostGroup | None = None,
    ) -> None:
        """With a `batch_schedule` and a stream, `next_batch` is a collective over `host` when the size changes."""
        self.sources = sources
        self.weights = integer_weights(weights)
        self.layout = layout
        self.data_rank = data_rank
        self.device = device
        self.config = config
        self.has_conversations = any(source.has_conversations for source in sources)
        self.boundaries = boundaries_for(boundaries, has_conversations=self.has_conversations)
        self.batch_schedule = batch_schedule
        self.host = host or HostGroup.single_process()
        self._worker_outputs: Generator[_WorkerOutput, None, None] | None = None
        self.reset([], step=0)

    @property
    def rows(self) -> range:
        """This rank's rows of the last global batch."""
        return self._rows_in(self.state.history.current)

    def next_batch(self) -> Batch:
        step = self.state.history.completed_steps(self.state.consumed_samples)
        batch_size = self.batch_sizes.at(step + 1)
        if batch_size != self.state.history.current.global_batch_size:
            self._change_batch_size(batch_size, step)
        if self._worker_outputs is None:
            dataset = _WorkerDataset(self._sources_by_number(self.state), self.state, self.rows, self.boundaries)
            self._worker_outputs = iter(Workers(dataset, self.config, self.device))
        # The DataLoader visits its workers in order, and each returns its slice of this rank's rows.
        outputs = [next(self._worker_outputs) for _ in range(max(1, self.config.num_workers))]
        # The state advances only here, so it never includes batches that the workers have prefetched.
        self.state = replace(
            self.state,
            consumed_samples=self.state.consumed_samples + batch_size,
            stream_states={**self.state.stream_states, **_merge([output.stream_states for output in outputs])},
        )
        return Batch.join([to_device(output.batch, self.device) for output in outputs])

    def state_dict(self) -> dict[str, Any]:
        """JSON values. Each rank has the state of only its own stream lanes, so a checkpoint merges all ranks."""
        return self.state.state_dict()

    def keys_to_load(
        self, position: Mapping[str, Any], saved_keys: Collection[str], step: int | None = None
    ) -> list[str]:
        """Which of a checkpoint's stream keys this rank needs for `load_state_dict`, so that no rank reads them all.

        `position` holds the checkpoint's values for HISTORY_KEY and CONSUMED_SAMPLES_KEY.
        """
        state = self._resumed(LoaderState.from_state_dict(position), step)
        phase = state.history.current
        readers = {
            entry.number: source.reader(phase, index, self._rows_in(phase), None)
            for index, (entry, source) in enumerate(zip(phase.sources, self.sources, strict=True))
        }
        own_keys = replace(state, stream_states=_reader_states(readers)).state_dict()
        stream_keys = sorted(name for name in saved_keys if name.startswith(STREAM_KEY_PREFIX))
        # No rank reads a dropped stream. The ranks divide its keys among them, to write them into later checkpoints.
        dropped_keys = [name for name in stream_keys if _parse_stream_key(name)[0] not in readers]
        return [name for name in stream_keys if name in own_keys] + dropped_keys[self.data_rank :: self.layout.data]

    def load_state_dict(self, state_dict: Mapping[str, Any], step: int | None = None) -> None:
        """Resumes from a saved position with this loader's sources, weights and batch size. May be called at any time.

        `step` is the trainer's step count, which differs from the saved one if train_state was not loaded.
        """
        saved = LoaderState.from_state_dict(state_dict)
        self._set_state(self._resumed(saved, step))
        if len(self.state.history.phases) > len(saved.history.phases):
            for line in self.state.history.describe_last_change():
                logger.info(line)

    def reset(self, history: HistoryJson, step: int) -> None:
        """Starts every source from its beginning, after `step`. `history` is kept as the record of earlier steps."""
        earlier = MixHistory.from_json(history)
        self._set_state(LoaderState(earlier.with_phase(self.configured_phase(step, earlier))))

    def configured_phase(self, step: int, history: MixHistory | None = None) -> MixPhase:
        """The configured mix, as a phase that starts every source from its beginning after `step` of `history`."""
        sizes = BatchSizes.of(self.batch_schedule, self.layout, history or MixHistory(), step)
        entries = tuple(
            SourceEntry(
                number, source.name, source.identity, source.key, source.settings, weight, 0, source.rules.version
            )
            for number, (source, weight) in enumerate(zip(self.sources, self.weights, strict=True))
        )
        return MixPhase(
            first_step=step + 1,
            first_sample=0,
            pattern_offset=0,
            global_batch_size=sizes.at(step + 1),
            seq_len=self.layout.seq_len,
            sources=entries,
        )

    def progress(self, host: HostGroup) -> Iterator[str]:
        """A log line for each source. This is a collective, because a rank knows only its own lanes of a stream."""
        stream_states = _merge(host.gather(self.state.stream_states))
        phase = self.state.history.current
        consumed = phase.consumed_by_source(self.state.consumed_samples)
        for source, entry, num_samples in zip(self.sources, phase.sources, consumed, strict=True):
            passes = source.describe_progress(num_samples, stream_states.get(entry.number, {}))
            yield f"{source.name}: {num_samples * phase.seq_len:,} tokens, {passes}"

    def close(self) -> None:
        """Stops the workers and discards what they prefetched. `next_batch` starts new ones."""
        if self._worker_outputs is not None:
            self._worker_outputs.close()
            self._worker_outputs = None

    def _resumed(self, saved: LoaderState, step: int | None) -> LoaderState:
        if step is None:
            step = saved.history.completed_steps(saved.consumed_samples)
        history = saved.history.resumed_with(self.configured_phase(step, saved.history), saved.consumed_samples)
        # At position 0 the sources are numbered anew, so the saved stream states would no longer belong to them.
        return LoaderState(history, saved.consumed_samples, saved.stream_states if saved.consumed_samples else {})

    def _change_batch_size(self, batch_size: int, step: int) -> None:
        """Continues as a run would that resumed here with this batch size. What was prefetched is discarded."""
        state = self.state
        logger.info(
            f"The global batch size goes from {state.history.current.global_batch_size} to {batch_size} at step "
            f"{step + 1:,}, with {self.batch_sizes.tokens_after(step):,} tokens seen"
        )
        if any(source.is_stream for source in self.sources):
            # This rank's new rows may be filled by lanes that other ranks have read so far.
            state = replace(state, stream_states=_merge(self.host.gather(state.stream_states)))
        self._set_state(replace(state, history=state.history.with_batch_size(batch_size, step)))

    def _rows_in(self, phase: MixPhase) -> range:
        return chunk_range(range(phase.global_batch_size), self.layout.data, self.data_rank)

    def _set_state(self, state: LoaderState) -> None:
        self.close()
        step = state.history.completed_steps(state.consumed_samples)
        self.batch_sizes = BatchSizes.of(self.batch_schedule, self.layout, state.history, step)
        # The readers add the state of new streams, and leave out the lanes of other ranks, which would become stale.
        readers = _open_readers(self._sources_by_number(state), state, self._rows_in(state.history.current))
        self.state = replace(state, stream_states={**state.stream_states, **_reader_states(readers)})

    def _sources_by_number(self, state: LoaderState) -> SourcesByNumber:
        return {entry.number: source for entry, source in zip(state.history.current.sources, self.sources, strict=True)}


@dataclass
class _WorkerOutput:
    """One worker's rows of a step, and the state of the streams that it read them from."""

    batch: Batch
    stream_states: StreamStates

    def pin_memory(self) -> "_WorkerOutput":
        """Called by the DataLoader."""
        return _WorkerOutput(self.batch.pin_memory(), self.stream_states)


@dataclass
class _WorkerDataset(IterableDataset):
    """Workers divide the rows of each step rather than the steps, so that each one reads only its own stream lanes."""

    sources: SourcesByNumber
    state: LoaderState
    rows: range
    boundaries: Boundaries | None

    def __iter__(self) -> Iterator[_WorkerOutput | JobError]:
        worker = get_worker_info()
        rows = chunk_range(self.rows, worker.num_workers, worker.id) if worker else self.rows
        seq_len = self.state.history.current.seq_len
        try:
            for samples, state in read_steps(self.sources, self.state, rows):
                batch = collate([samples[row] for row in rows], seq_len, self.boundaries)
                active_states = {number: own for number, own in state.stream_states.items() if number in self.sources}
                yield _WorkerOutput(batch, active_states)
        except JobError as error:
            yield error  # Workers raises it in the main process


def _open_readers(sources: SourcesByNumber, state: LoaderState, rows: range) -> dict[int, SourceReader]:
    """A reader for each of `sources` that is in the current phase, by source number."""
    phase = state.history.current
    consumed = phase.consumed_by_source(state.consumed_samples)
    readers = {}
    for index, entry in enumerate(phase.sources):
        if entry.number in sources:
            # None starts from the beginning. A stream that was read but has no state gets {}, which its reader refuses.
            reader_state = state.stream_states.get(entry.number, {} if consumed[index] else None)
            readers[entry.number] = sources[entry.number].reader(phase, index, rows, reader_state)
    return readers


def _reader_states(readers: Mapping[int, SourceReader]) -> StreamStates:
    return {number: state for number, reader in readers.items() if (state := reader.state_dict())}


def _merge(partial_states: Sequence[StreamStates]) -> StreamStates:
    """Combines the stream states of several workers or ranks, each of which has some of the lanes."""
    merged: dict[int, dict[str, Any]] = {}
    for states in partial_states:
        for number, state in states.items():
            merged.setdefault(number, {}).update(state)
    return merged


def _parse_stream_key(name: str) -> tuple[int, str]:
    number, _, key = name.removeprefix(STREAM_KEY_PREFIX).partition(".")
    return int(number), key
