"""The history of a run's data mix, which determines the source and the sample for every row of every step.

A run starts with one phase, and gains another whenever a resume changes the sources, their weights or the batch size,
or training.batch_schedule changes the batch size. Checkpoints store the history as JSON, in the format that
docs/formats.md describes. Imports no torch.

Three kinds of number appear here:

- `consumed_samples` counts the samples that the whole job has read from all sources. It is the data position.
- A *sample index* counts the samples of one source, and keeps growing across epochs.
- A *row* is an index into one step's global batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from torchtitan.data.order import MixPattern
from torchtitan.data.reading_rules import FIRST_RULES
from torchtitan.errors import UserError

HistoryJson = list[dict[str, Any]]  # one dict for each phase

# The fields that checkpoints store under another name.
_JSON_NAMES = {"first_sample": "first_row", "pattern_offset": "pattern_row", "start_index": "taken"}
_FIELD_NAMES = {json_name: name for name, json_name in _JSON_NAMES.items()}


@dataclass(frozen=True)
class SourceEntry:
    """What a phase records about one of its sources."""

    number: int  # identifies the source in all phases, even if the list of sources is reordered
    name: str
    identity: str  # a digest of its content
    key: str  # the seed of its shuffle
    settings: dict[str, int]  # the config keys that its saved position depends on, with their values
    weight: int  # its samples in one period of the mix pattern
    start_index: int = 0  # the samples that it supplied before this phase
    reading_rules: int = FIRST_RULES.version  # the first releases did not record it


@dataclass(frozen=True)
class AssignedRows:
    """The rows of one step's global batch that one source fills."""

    consumed_samples: int  # before this step
    rows: np.ndarray  # [rows of this source]
    sample_indices: np.ndarray  # [rows of this source]


@dataclass(frozen=True)
class MixPhase:
    """A range of steps with the same sources, weights and batch size."""

    first_step: int  # counted from 1
    first_sample: int  # consumed_samples before the first step; 0 if the data position was reset there
    pattern_offset: int  # the position of the first sample in the mix pattern
    global_batch_size: int
    seq_len: int
    sources: tuple[SourceEntry, ...]

    @cached_property
    def pattern(self) -> MixPattern:
        return _pattern_of(tuple(source.weight for source in self.sources))

    @cached_property
    def _index_offsets(self) -> np.ndarray:
        """For each source, what turns its count in the pattern into its sample index."""
        start_indices = np.array([source.start_index for source in self.sources])
        return start_indices - self.pattern.counts_before(self.pattern_offset)

    def pattern_position(self, consumed_samples: int) -> int:
        return self.pattern_offset + consumed_samples - self.first_sample

    def locate(self, consumed_samples: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of the next `count` samples: the index of its source in `sources`, and its sample index."""
        source_indices, counts = self.pattern.locate(self.pattern_position(consumed_samples) + np.arange(count))
        return source_indices, counts + self._index_offsets[source_indices]

    def assign_rows(self, consumed_samples: int) -> list[AssignedRows]:
        """Divides the next global batch among the sources."""
        source_indices, sample_indices = self.locate(consumed_samples, self.global_batch_size)
        rows_by_source = (np.flatnonzero(source_indices == index) for index in range(len(self.sources)))
        return [AssignedRows(consumed_samples, rows, sample_indices[rows]) for rows in rows_by_source]

    def consumed_by_source(self, consumed_samples: int) -> list[int]:
        """How many samples each source has supplied at this position, earlier phases included."""
        return (self._index_offsets + self.pattern.counts_before(self.pattern_position(consumed_samples))).tolist()

    def sources_at(self, consumed_samples: int) -> tuple[SourceEntry, ...]:
        """The entries that these sources would have in a phase that starts at this position."""
        pairs = zip(self.sources, self.consumed_by_source(consumed_samples), strict=True)
        return tuple(replace(source, start_index=consumed) for source, consumed in pairs)

    def has_same_weights(self, sources: Sequence[SourceEntry]) -> bool:
        """Whether `sources` are this phase's sources, in the same order and with the same weights."""
        return [(old.number, old.weight) for old in self.sources] == [(new.number, new.weight) for new in sources]


@dataclass(frozen=True)
class MixHistory:
    """A run's phases, oldest first. It is immutable: the methods that extend it return a new history."""

    phases: tuple[MixPhase, ...] = ()

    @staticmethod
    def from_json(history: HistoryJson) -> "MixHistory":
        phases = []
        for phase in history:
            fields = _rename(phase, _FIELD_NAMES)
            fields["sources"] = tuple(SourceEntry(**_rename(source, _FIELD_NAMES)) for source in phase["sources"])
            phases.append(MixPhase(**fields))
        return MixHistory(tuple(phases))

    def to_json(self) -> HistoryJson:
        history = [_rename(asdict(phase), _JSON_NAMES) for phase in self.phases]
        return [phase | {"sources": [_rename(source, _JSON_NAMES) for source in phase["sources"]]} for phase in history]

    @property
    def current(self) -> MixPhase:
        return self.phases[-1]

    def with_phase(self, phase: MixPhase) -> "MixHistory":
        return MixHistory((*self.phases, phase))

    def locate_step(self, step: int) -> tuple[int, int]:
        """The index of the step's phase, and consumed_samples before the step.

        The search runs backwards, because step numbers repeat in a run whose step count was reset.
        """
        for index, phase in reversed(list(enumerate(self.phases))):
            if phase.first_step <= step:
                return index, phase.first_sample + (step - phase.first_step) * phase.global_batch_size
        raise UserError(f"The checkpoint does not record what step {step} trained on.")

    def completed_steps(self, consumed_samples: int) -> int:
        """The step count at this position in the current phase."""
        phase = self.current
        return phase.first_step - 1 + (consumed_samples - phase.first_sample) // phase.global_batch_size

    def consumed_tokens(self, step: int, identity: str | None = None) -> int:
        """The tokens in the batches of steps 1 to `step`, with padding. `identity` counts only that source's."""
        tokens = 0
        end_step = step + 1
        for index, phase in reversed(list(enumerate(self.phases))):
            # A history that comes from format 1 can start after step 1. Its first phase covers those steps too.
            if phase.first_step > end_step or (phase.first_step == end_step and index > 0):
                continue
            end_sample = phase.first_sample + (end_step - phase.first_step) * phase.global_batch_size
            for source, consumed in zip(phase.sources, phase.consumed_by_source(end_sample), strict=True):
                counted_elsewhere = source.start_index if index > 0 else 0
                if identity in (None, source.identity):
                    tokens += (consumed - counted_elsewhere) * phase.seq_len
            end_step = phase.first_step
        return tokens

    def starting_at(self, consumed_samples: int, step: int) -> "MixHistory":
        """A history that records only the steps after `step`, which continue the current phase from this position."""
        phase = replace(
            self.current,
            first_step=step + 1,
            first_sample=consumed_samples,
            pattern_offset=self.current.pattern_position(consumed_samples),
            sources=self.current.sources_at(consumed_samples),
        )
        return MixHistory((phase,))

    def with_batch_size(self, global_batch_size: int, step: int) -> "MixHistory":
        """The history in which the steps after `step` continue the current mix with this batch size."""
        if global_batch_size == self.current.global_batch_size:
            return self
        _, consumed_samples = self.locate_step(step + 1)
        continued = self.starting_at(consumed_samples, step).current
        return self.with_phase(replace(continued, global_batch_size=global_batch_size))

    def known_sources(self, consumed_samples: int | None = None) -> list[SourceEntry]:
        """Every source since the data position was last reset, including dropped ones. The current ones come first.

        Their start_index is as of `consumed_samples`, by default the start of the current phase.
        """
        known: dict[int, SourceEntry] = {}
        end_sample = self.current.first_sample if consumed_samples is None else consumed_samples
        for phase in reversed(self.phases):
            if any(source.number not in known for source in phase.sources):
                for source in phase.sources_at(end_sample):
                    known.setdefault(source.number, source)
            if phase.first_sample == 0:
                break
            end_sample = phase.first_sample
        return list(known.values())

    def resume_errors(self, configured: Sequence[SourceEntry]) -> Iterator[str]:
        """The reasons, if any, why a run with the configured sources cannot resume from this history."""
        known = self.known_sources()
        matches = _match_sources(known, configured)
        unmatched_names = {old.name for old in known if old not in matches}
        changed_names = [
            new.name for new, old in zip(configured, matches, strict=True) if not old and new.name in unmatched_names
        ]
        prefix = "The dataset (training.dataset, dataset_path) changed"
        if changed_names:
            yield f"{prefix}: the tokens of {' + '.join(changed_names)} are not the same"
        elif not any(matches):
            before = " + ".join(source.name for source in self.current.sources)
            after = " + ".join(source.name for source in configured)
            yield f"{prefix}: it was {before} and is now {after}, with no source kept"
        for new, old in zip(configured, matches, strict=True):
            for name, value in new.settings.items():
                if old and old.settings.get(name) != value:
                    yield f"{name} was {old.settings.get(name)} and is now {value}"

    def resumed_with(self, configured: MixPhase, consumed_samples: int) -> "MixHistory":
        """The history of a run that resumes at this position with the configured mix, at configured.first_step.

        Known sources keep their shuffle and their position. A phase is added only if something has changed.
        """
        if consumed_samples == 0:  # the current phase has supplied nothing, so it is replaced
            return MixHistory((*self.phases[:-1], configured))
        known = self.known_sources(consumed_samples)
        next_number = len(known)
        sources = []
        for new, old in zip(configured.sources, _match_sources(known, configured.sources), strict=True):
            if old:
                sources.append(replace(new, number=old.number, key=old.key, start_index=old.start_index))
            else:
                sources.append(replace(new, number=next_number, key=f"{new.key}+{next_number}"))
                next_number += 1
        current = self.current
        has_same_weights = current.has_same_weights(sources)
        if (
            has_same_weights
            and [source.name for source in sources] == [source.name for source in current.sources]
            and configured.global_batch_size == current.global_batch_size
            and configured.first_step == self.completed_steps(consumed_samples) + 1
        ):
            return self
        pattern_offset = current.pattern_position(consumed_samples) if has_same_weights else 0
        return self.with_phase(
            replace(configured, first_sample=consumed_samples, pattern_offset=pattern_offset, sources=tuple(sources))
        )

    def describe_last_change(self) -> Iterator[str]:
        """Log lines that compare the current mix with the one before it, or none if the mix is the same."""
        earlier = MixHistory(self.phases[:-1])
        phase = self.current
        if earlier.current.has_same_weights(phase.sources):
            return
        yield f"The mix changes at step {phase.first_step}:"
        known = earlier.known_sources(phase.first_sample)
        total_weight = sum(source.weight for source in phase.sources)
        for source in phase.sources:
            is_new = source.number >= len(known)
            start = (
                "is new, and starts at its beginning" if is_new else f"resumes after {source.start_index:,} sequences"
            )
            yield f"  {source.name} {start}, with {100 * source.weight / total_weight:.4g}% of the rows"
        kept_numbers = {source.number for source in phase.sources}
        for old in known[: len(earlier.current.sources)]:
            if old.number not in kept_numbers:
                yield f"  {old.name} is dropped after {old.start_index:,} sequences, and keeps its position"


def rows_of_step(history: HistoryJson, step: int) -> list[tuple[dict[str, Any], int]]:
    """For each row of the step's global batch: its source's entry in `history`, and its sample index in that source."""
    parsed = MixHistory.from_json(history)
    phase_index, consumed_samples = parsed.locate_step(step)
    phase = parsed.phases[phase_index]
    source_indices, sample_indices = phase.locate(consumed_samples, phase.global_batch_size)
    sources = [history[phase_index]["sources"][index] for index in source_indices.tolist()]
    return list(zip(sources, sample_indices.tolist(), strict=True))


@lru_cache(maxsize=8)
def _pattern_of(weights: tuple[int, ...]) -> MixPattern:
    """A pattern can take megabytes, and a batch schedule can make hundreds of phases with the same weights."""
    return MixPattern(weights)


def _match_sources(known: Sequence[SourceEntry], configured: Sequence[SourceEntry]) -> list[SourceEntry | None]:
    """For each configured source, the known source that it continues, or None if it is new.

    Sources are matched by content. Those with the same content are told apart by name, and then by their order.
    """
    unmatched = list(known)
    matches: list[SourceEntry | None] = [None] * len(configured)
    for must_match_name in (True, False):
        for index, new in enumerate(configured):
            if matches[index]:
                continue
            for old in unmatched:
                if old.identity == new.identity and (old.name == new.name or not must_match_name):
                    matches[index] = old
                    unmatched.remove(old)
                    break
    return matches


def _rename(fields: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in fields.items()}
