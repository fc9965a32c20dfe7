"""The rows of any step, from the history of the mix: at once for local data, and by reading for a stream."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchtitan.data.mix_history import Phase, RowAssignment, SourceInPhase, place_of_step
from torchtitan.data.row import Row
from torchtitan.data.sequences import ShuffledCorpus, Source, draws_of_step, reader_in_phase
from torchtitan.errors import UserError
from torchtitan.utils.log import logger


@dataclass(frozen=True)
class SavedPosition:
    """Where a checkpoint's data stands."""

    history: list[Phase]
    row: int
    state_of: Callable[[SourceInPhase], dict[str, Any]]


@dataclass
class Replay:
    """Steps are asked for in rising order, so that a stream is read once."""

    history: Sequence[Phase]
    find_source: Callable[[Phase, SourceInPhase], Source]
    saves_before: Callable[[int], Iterable[SavedPosition]]  # a step; the latest first
    _readers: dict[tuple[int, int], Source] = field(default_factory=dict)  # by phase and source

    def rows(self, step: int) -> list[tuple[str, Row]]:
        """The step's global batch, each row after the name of its source."""
        index, position = place_of_step(self.history, step)
        phase = self.history[index]
        draws = draws_of_step(RowAssignment(phase), position, _all_rows(phase))
        filled: dict[int, tuple[str, Row]] = {}
        for owner, draw in enumerate(draws):
            if len(draw.rows):
                if (index, owner) not in self._readers:
                    self._readers[index, owner] = self._reader_at(step, owner)
                reader = self._readers[index, owner]
                filled |= {place: (reader.name, row) for place, row in reader.sequences(draw)}
        return [filled[place] for place in sorted(filled)]

    def _reader_at(self, step: int, owner: int) -> Source:
        last, position = place_of_step(self.history, step)
        phase = self.history[last]
        member = phase["sources"][owner]
        source = self.find_source(phase, member)
        if isinstance(source, ShuffledCorpus):
            return reader_in_phase(source, RowAssignment(phase), owner, _all_rows(phase))
        # The phases since the data last started afresh, each with the row at which it ends.
        first = max((index for index in range(last + 1) if self.history[index]["first_row"] == 0), default=0)
        ends = {index: self.history[index + 1]["first_row"] for index in range(first, last)} | {last: position}
        saved = next((saved for saved in self.saves_before(step) if self._lies_within(saved, ends)), None)
        if saved is None and self.history[first]["first_row"]:
            raise UserError(f"No checkpoint records where the stream {source.name} stood before step {step}.")
        start, state = (saved.row, saved.state_of(member)) if saved else (0, {})
        logger.info(f"Reading {source.name} through the {position - start:,} rows of all sources before step {step:,}")
        for index, end in ends.items():
            phase, numbers = self.history[index], [each["number"] for each in self.history[index]["sources"]]
            if member["number"] in numbers:
                owner, order = numbers.index(member["number"]), RowAssignment(phase)
                reader = reader_in_phase(source, order, owner, _all_rows(phase))
                if state:
                    reader.restore(state)
                for earlier in range(max(start, phase["first_row"]), end, phase["global_batch_size"]):
                    list(reader.sequences(draws_of_step(order, earlier, _all_rows(phase))[owner]))
                state = reader.state()
        return reader

    def _lies_within(self, saved: SavedPosition, ends: dict[int, int]) -> bool:
        """A save that the run is about to leave by going back can be of another history."""
        count = len(saved.history)
        return saved.history == list(self.history[:count]) and saved.row <= ends.get(count - 1, -1)


def _all_rows(phase: Phase) -> range:
    return range(phase["global_batch_size"])
