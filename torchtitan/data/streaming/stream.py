"""A streamed source whose order does not depend on the number of ranks or workers.

The dataset is divided into a fixed number of *lanes* (training.stream_lanes), which are virtual data-parallel readers.
Each lane has its own files and position, and fills one slice of the global batch. A rank reads only the lanes that fill
its rows, and a checkpoint stores each lane's position, so that any rank can resume any lane.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchtitan.config.schema import TrainingConfig
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.mix_history import AssignedRows, MixPhase
from torchtitan.data.order import shuffled
from torchtitan.data.sources import ReaderState, Row, Source, SourceReader
from torchtitan.data.streaming.hub_dataset import BlockReader, StreamedDataset
from torchtitan.data.tokens.encoders import TextEncoder, TokenIdsEncoder
from torchtitan.errors import UserError
from torchtitan.utils.log import logger

_MIN_FILES_PER_LANE = 8  # with this many files for each lane, it hardly matters that some lanes get one more
_MAX_SIMULATED_ROWS = 1 << 20


@dataclass(frozen=True)
class LanePosition:
    """The token at which a lane's next sample starts. Checkpoints store these fields by name.

    A lane reads a block of documents at a time and shuffles it. To resume, it reads and shuffles that block again.
    """

    passes: int = 0  # completed passes over a shard of the dataset
    block: int = 0  # within the pass
    before_block: Any = None  # the `datasets` library's state_dict at the start of the block
    document: int = 0  # within the shuffled block
    offset: int = 0  # in tokens, within the document
    skipped: int = 0  # bad rows before this block, in all passes


class Stream(Source):
    """A source that tokenizes a streamed dataset on the fly."""

    is_stream = True

    def __init__(
        self, streamed: StreamedDataset, encoder: TextEncoder | TokenIdsEncoder, config: TrainingConfig, key: str
    ) -> None:
        self.streamed = streamed
        self.encoder = encoder
        self.config = config
        self.key = key
        self.name = streamed.name
        self.identity = streamed.identity()
        self.num_files = streamed.open().num_shards
        self.num_lanes = config.stream_lanes
        # If a few files cannot be divided evenly among the lanes, several lanes read the same group of files, and each
        # of them takes every n-th row.
        has_many_files = self.num_files >= _MIN_FILES_PER_LANE * self.num_lanes
        self.num_file_groups = self.num_lanes if has_many_files else math.gcd(self.num_files, self.num_lanes)

    @property
    def settings(self) -> dict[str, int]:
        return {
            "training.stream_lanes": self.num_lanes,
            "training.stream_shuffle_documents": self.config.stream_shuffle_documents,
        }

    def reader(self, phase: MixPhase, index: int, rows: range, state: ReaderState | None) -> SourceReader:
        return _StreamReader(self, phase.sources[index].key, LaneSchedule(self.num_lanes, phase, index), rows, state)

    def lane_samples(self, lane: int, key: str, start: LanePosition) -> Iterator[tuple[Row, LanePosition]]:
        """Concatenates a lane's documents and cuts them into samples. Yields each with the position after it."""
        sample_length = self.config.seq_len + 1
        pieces: list[np.ndarray] = []  # of the next sample, one from each document
        missing = sample_length
        offset = start.offset
        for document, position in self._lane_documents(lane, key, start):
            tokens = self.encoder.encode_document(document)
            while len(tokens) - offset >= missing:
                pieces.append(tokens[offset : offset + missing])
                offset += missing - 1  # a sample's last token is also the first token of the next one
                yield self._join(pieces), replace(position, offset=offset)
                pieces = []
                missing = sample_length
            pieces.append(tokens[offset:])
            missing -= len(pieces[-1])
            offset = 0

    def _join(self, pieces: list[np.ndarray]) -> Row:
        """Documents that were given as token ids may lack BOS and EOS, so their boundaries are recorded here."""
        if not (self.encoder.kind == "token ids" and self.config.mask_documents):
            return Row(np.concatenate(pieces))
        documents = np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces])
        return Row(np.concatenate(pieces), documents)

    def _lane_documents(self, lane: int, key: str, position: LanePosition) -> Iterator[tuple[Any, LanePosition]]:
        """Yields a lane's documents endlessly, each with its own position."""
        reader = DocumentReader(
            self.streamed.config.text_field,
            self.config.skip_bad_documents,
            self.encoder.convert,
            rules=self.streamed.rules,
        )
        reader.skipped = position.skipped
        lanes_per_group = self.num_lanes // self.num_file_groups
        block_rows = self.config.stream_shuffle_documents * lanes_per_group
        empty_passes = 0
        while empty_passes <= self.num_lanes:
            # A lane moves to the next shard after each pass, so that short shards are not repeated more than long ones.
            shard = (lane + position.passes) % self.num_lanes
            first_row, group = divmod(shard, self.num_file_groups)
            blocks = BlockReader(self.streamed, self.num_file_groups, group, block_rows, position.before_block)
            location = f"{self.name}, file {group + 1} of every {self.num_file_groups}, row"
            empty_passes += 1
            while rows := blocks.read():
                numbered_rows = list(enumerate(rows, position.block * block_rows + 1))[first_row::lanes_per_group]
                documents = [document for document in reader.read_rows(numbered_rows, location) if len(document)]
                block_key = f"{key}/{lane}/{position.passes}/{position.block}"
                order = shuffled(np.arange(len(documents)), max(1, len(documents)), block_key)
                for index in range(position.document, len(documents)):
                    empty_passes = 0
                    yield documents[order[index]], replace(position, document=index)
                position = LanePosition(position.passes, position.block + 1, blocks.state, skipped=reader.skipped)
            position = LanePosition(position.passes + 1, skipped=reader.skipped)
        cause = f" The first row that was skipped: {reader.first_skipped}." if reader.first_skipped else ""
        raise UserError(f"{self.name} has no usable document.{cause}")

    def describe(self) -> str:
        return f"streamed from {self.num_files:,} files in {self.num_lanes} lanes"

    def describe_progress(self, num_samples: int, state: ReaderState) -> str:
        positions = [LanePosition(**state[f"lane.{lane}"]) for lane in range(self.num_lanes)]
        passes = [position.passes for position in positions]
        skipped = sum(position.skipped for position in positions)
        progress = f"its lanes have completed {min(passes)} to {max(passes)} passes"
        return f"{progress}, {skipped:,} rows skipped" if skipped else progress


class LaneSchedule:
    """Decides which lane fills which row, so that all lanes advance evenly and each rank needs only a few of them.

    Each lane fills a contiguous slice of the rows. If there are more lanes than rows, the lanes that share a row
    alternate by step. With 4 lanes, a batch of 8 rows has the lanes 0 0 1 1 2 2 3 3, and a batch of 2 rows has 0 2 in
    one step and 1 3 in the next.

    The slices are those of the whole global batch (`spans_batch`) if that is balanced, as it always is when the stream
    is the only source. In a mix, the stream's rows may fall mostly into some of those slices. The lanes then divide
    only the rows that the stream fills in each step.
    """

    def __init__(self, num_lanes: int, phase: MixPhase, source_index: int) -> None:
        self.num_lanes = num_lanes
        self.batch_size = phase.global_batch_size
        source_indices, _ = phase.locate(phase.first_sample, phase.pattern.period)
        self._is_stream_row = source_indices == source_index  # [period], repeating from the phase's first sample
        # After this many steps, the stream fills the same rows again.
        self._period_steps = phase.pattern.period // math.gcd(phase.pattern.period, self.batch_size)
        self.spans_batch = bool(self._is_stream_row.all()) or self._is_balanced_over_batch(phase.first_sample)

    def lanes_of_step(self, assigned: AssignedRows, rotations: dict[str, int]) -> list[int]:
        """The lane of each assigned row.

        Unless the lanes span the batch, this advances `rotations`. It says which of the lanes that share a row is next,
        separately for each number of rows that the stream can have in a step.
        """
        num_rows = len(assigned.rows)
        if self.spans_batch or not num_rows:
            return self._lanes_over_batch(assigned.rows, assigned.consumed_samples).tolist()
        rotation = rotations.get(str(num_rows), 0)
        rotations[str(num_rows)] = (rotation + 1) % self.num_lanes
        return ((np.arange(num_rows) * self.num_lanes + rotation) // num_rows).tolist()

    def lanes_for(self, rows: range) -> list[int]:
        """Every lane that fills one of these rows in some step. Over the whole batch, that is all lanes."""
        if not rows:
            return []
        if self.spans_batch:
            first_lane = rows.start * self.num_lanes // self.batch_size
            last_lane = (rows.stop * self.num_lanes - 1) // self.batch_size
            return list(range(first_lane, last_lane + 1))
        cumulative = np.concatenate([[0], np.cumsum(self._is_stream_row)])  # [period + 1]

        def stream_rows_before(row: int) -> np.ndarray:
            """For each step of one period: the stream's rows since the start of the phase, up to this row."""
            positions = np.arange(self._period_steps) * self.batch_size + row
            periods, offsets = np.divmod(positions, len(self._is_stream_row))
            return periods * cumulative[-1] + cumulative[offsets]

        # In each step the stream has `total` rows, of which those from `start` to `stop` are within `rows`.
        in_earlier_steps = stream_rows_before(0)
        start = stream_rows_before(rows.start) - in_earlier_steps  # [period_steps]
        stop = stream_rows_before(rows.stop) - in_earlier_steps
        total = stream_rows_before(self.batch_size) - in_earlier_steps
        has_rows = start < stop
        first_lanes = start[has_rows] * self.num_lanes // total[has_rows]
        last_lanes = (stop[has_rows] * self.num_lanes - 1) // total[has_rows]
        # The union of those ranges of lanes: a running count of the ranges that have begun and not yet ended.
        begun = np.bincount(first_lanes, minlength=self.num_lanes + 1)
        ended = np.bincount(last_lanes + 1, minlength=self.num_lanes + 1)
        return np.flatnonzero(np.cumsum(begun - ended)).tolist()

    def _lanes_over_batch(self, rows: np.ndarray, consumed_samples: np.ndarray | int) -> np.ndarray:
        rotation = consumed_samples // self.batch_size % self.num_lanes
        return (rows * self.num_lanes + rotation) // self.batch_size

    def _is_balanced_over_batch(self, first_sample: int) -> bool:
        """Simulates one whole cycle of steps with lanes that span the batch.

        All lanes must supply equally many samples, and none may run further ahead or behind than it could in a stream
        that is the only source.
        """
        cycle_rows = math.lcm(self._period_steps, self.num_lanes) * self.batch_size
        if cycle_rows > _MAX_SIMULATED_ROWS:
            return False
        steps, rows = np.divmod(np.flatnonzero(np.resize(self._is_stream_row, cycle_rows)), self.batch_size)
        lanes = self._lanes_over_batch(rows, first_sample + steps * self.batch_size)
        if np.ptp(np.bincount(lanes, minlength=self.num_lanes)):
            return False
        sample_indices = np.argsort(lanes, kind="stable").reshape(self.num_lanes, -1)  # [lanes, samples of a lane]
        round_robin = np.arange(sample_indices.shape[1]) * self.num_lanes
        max_drift = np.ptp(sample_indices - round_robin, axis=1).max()
        return bool(max_drift <= min(self.batch_size, self.num_lanes) * self.num_lanes + self.batch_size)


class _StreamReader:
    """Reads the lanes that fill `rows`. Its state has a "lane.L" for each of them, and the rotations as "rounds"."""

    def __init__(
        self, stream: Stream, key: str, schedule: LaneSchedule, rows: range, state: ReaderState | None
    ) -> None:
        self.schedule = schedule
        self.rows = rows
        lanes = schedule.lanes_for(rows)
        if state is None:
            self.positions = dict.fromkeys(lanes, LanePosition())
            self.rotations: dict[str, int] = {}
        else:
            if missing := [lane for lane in lanes if f"lane.{lane}" not in state]:
                raise UserError(f"The saved data position lacks lane {missing[0]} of the stream {stream.name}.")
            self.positions = {lane: LanePosition(**state[f"lane.{lane}"]) for lane in lanes}
            self.rotations = dict(state.get("rounds", {}))
            if "rounds" not in state and not schedule.spans_batch:
                logger.warning(
                    f"{stream.name}: a checkpoint of format 1 ties each lane to fixed rows, which can read the lanes "
                    "unevenly in this mix. Each lane resumes from its saved position, and the lanes now advance evenly."
                )
        # These generators open no file until their first sample is needed.
        self._samples = {lane: stream.lane_samples(lane, key, start) for lane, start in self.positions.items()}

    def read(self, assigned: AssignedRows) -> Iterator[tuple[int, Row]]:
        lanes = self.schedule.lanes_of_step(assigned, self.rotations)
        for row, lane in zip(assigned.rows.tolist(), lanes, strict=True):
            if lane in self.positions:
                # A lane that is shared with another reader must also advance for that reader's rows.
                sample, self.positions[lane] = next(self._samples[lane])
                if row in self.rows:
                    yield row, sample

    def state_dict(self) -> dict[str, Any]:
        lanes = {f"lane.{lane}": vars(position) for lane, position in self.positions.items()}
        return {"rounds": dict(self.rotations), **lanes}
