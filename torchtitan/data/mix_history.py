"""The history of a run's mix, which says where each source stands at any step. docs/mixing.md has the format."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypedDict

import numpy as np

from torchtitan.data.mixture import Mixture
from torchtitan.errors import UserError


class SourceInPhase(TypedDict):
    """A source's part in a phase."""

    number: int  # its own for the whole run, wherever it stands in the list
    name: str
    identity: str
    key: str  # of its shuffle
    settings: dict[str, int]  # those that its saved position depends on
    weight: int  # its turns in one period of the pattern
    taken: int  # sequences that it gave before the phase


class Phase(TypedDict):
    """Steps with the same sources, weights and batch size."""

    first_step: int
    first_row: int  # sequences that all sources gave before it; 0 where the data starts afresh
    pattern_row: int  # how far into the pattern it starts
    global_batch_size: int
    seq_len: int
    sources: list[SourceInPhase]


class RowAssignment:
    """Which source fills each row of a phase. Rows count on from the phase's first_row."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self.mixture = Mixture.of_counts([member["weight"] for member in phase["sources"]])
        self._shift = phase["pattern_row"] - phase["first_row"]
        taken = np.array([member["taken"] for member in phase["sources"]])
        self._earlier = taken - self.mixture.taken(phase["pattern_row"])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place in the phase's list of sources, and how many sequences that source gave before it."""
        owners, turns = self.mixture.locate(rows + self._shift)
        return owners, turns + self._earlier[owners]

    @cached_property
    def pattern(self) -> np.ndarray:
        """The source of each row in one period, from the phase's first row on."""
        return self.locate(self.phase["first_row"] + np.arange(self.mixture.counts.sum()))[0]

    def taken(self, row: int) -> list[int]:
        """How many sequences each source gave before this row."""
        return (self._earlier + self.mixture.taken(row + self._shift)).tolist()


def state_prefix(member: SourceInPhase) -> str:
    """Of the source's names in the loader's saved state."""
    return f"source.{member['number']}."


def place_of_step(history: Sequence[Phase], step: int) -> tuple[int, int]:
    """The index of the step's phase, and how many sequences all sources gave before the step."""
    for index, phase in reversed(list(enumerate(history))):
        if phase["first_step"] <= step:
            return index, phase["first_row"] + (step - phase["first_step"]) * phase["global_batch_size"]
    raise UserError(f"The checkpoint does not record what step {step} trained on.")


def rows_of_step(history: Sequence[Phase], step: int) -> list[tuple[SourceInPhase, int]]:
    """For each row of the step's global batch: its source, and how many sequences that gave before it."""
    index, row = place_of_step(history, step)
    phase = history[index]
    owners, turns = RowAssignment(phase).locate(row + np.arange(phase["global_batch_size"]))
    return [(phase["sources"][owner], turn) for owner, turn in zip(owners.tolist(), turns.tolist(), strict=True)]


def tokens_taken(history: Sequence[Phase], step: int, identity: str | None = None) -> int:
    """The positions in the batches up to a step: all of them, or those of the source with this content."""
    tokens, end = 0, step + 1
    for phase in reversed(history):
        if phase["first_step"] >= end:
            continue
        rows = (end - phase["first_step"]) * phase["global_batch_size"]
        for member, taken in zip(phase["sources"], RowAssignment(phase).taken(phase["first_row"] + rows), strict=True):
            # After format 1, the first phase can start late. It then stands for the steps before it too.
            earlier = 0 if phase is history[0] else member["taken"]
            if identity in (None, member["identity"]):
                tokens += (taken - earlier) * phase["seq_len"]
        end = phase["first_step"]
    return tokens


def steps_done(history: Sequence[Phase], row: int) -> int:
    last = history[-1]
    return last["first_step"] - 1 + (row - last["first_row"]) // last["global_batch_size"]


def part_of(phase: Phase, row: int, step: int) -> Phase:
    """The rest of a phase from `row` on, as the steps after `step`."""
    pairs = zip(phase["sources"], RowAssignment(phase).taken(row), strict=True)
    members: list[SourceInPhase] = [{**member, "taken": taken} for member, taken in pairs]
    pattern_row = phase["pattern_row"] + row - phase["first_row"]
    return {**phase, "first_step": step + 1, "first_row": row, "pattern_row": pattern_row, "sources": members}


def known_sources(history: Sequence[Phase], row: int | None = None) -> list[SourceInPhase]:
    """Each source since the data last started afresh, latest first, with what it gave before `row`."""
    known: dict[int, SourceInPhase] = {}
    row = history[-1]["first_row"] if row is None else row
    for phase in reversed(history):
        if any(member["number"] not in known for member in phase["sources"]):
            for member, taken in zip(phase["sources"], RowAssignment(phase).taken(row), strict=True):
                known.setdefault(member["number"], {**member, "taken": taken})
        row = phase["first_row"]
        if row == 0:
            break
    return list(known.values())


def match(known: Sequence[SourceInPhase], wanted: Sequence[SourceInPhase]) -> list[SourceInPhase | None]:
    """The known source that each wanted one continues. Among those of one content, the name decides, then the order."""
    free = list(known)
    found: list[SourceInPhase | None] = [None] * len(wanted)
    for needs_name in (True, False):
        for index, member in enumerate(wanted):
            for old in free if found[index] is None else ():
                if old["identity"] == member["identity"] and (old["name"] == member["name"] or not needs_name):
                    found[index] = old
                    free.remove(old)
                    break
    return found


def obstacles(history: Sequence[Phase], wanted: Sequence[SourceInPhase]) -> Iterator[str]:
    """Why these sources cannot go on from the history."""
    known = known_sources(history)
    found = match(known, wanted)
    left = [old for old in known if old not in found]
    changed = [
        member["name"]
        for member, continued in zip(wanted, found, strict=True)
        if not continued and any(old["name"] == member["name"] for old in left)
    ]
    start = "The dataset (training.dataset, dataset_path) changed"
    if changed:
        yield f"{start}: the tokens of {' + '.join(changed)} are not the same"
    elif not any(found):
        before, after = (" + ".join(member["name"] for member in mix) for mix in (history[-1]["sources"], wanted))
        yield f"{start}: it was {before} and is now {after}, with no source kept"
    for member, old in zip(wanted, found, strict=True):
        for name, value in member["settings"].items():
            if old and old["settings"].get(name) != value:
                yield f"{name} was {old['settings'].get(name)} and is now {value}"


def continued(history: Sequence[Phase], row: int, step: int, wanted: Phase) -> list[Phase]:
    """The history with which the wanted mix goes on after `step`, at `row`. It grows only if something changed."""
    last, known = history[-1], known_sources(history, row)
    members: list[SourceInPhase] = []
    unused_number = len(known)
    for member, old in zip(wanted["sources"], match(known, wanted["sources"]), strict=True):
        if old:
            members.append({**member, "number": old["number"], "key": old["key"], "taken": old["taken"]})
        else:
            members.append({**member, "number": unused_number, "key": f"{member['key']}+{unused_number}"})
            unused_number += 1
    is_same_mix = mix_of(members) == mix_of(last["sources"])
    if (
        is_same_mix
        and [member["name"] for member in members] == [member["name"] for member in last["sources"]]
        and wanted["global_batch_size"] == last["global_batch_size"]
        and step == steps_done(history, row)
    ):
        return list(history)
    pattern_row = last["pattern_row"] + row - last["first_row"] if is_same_mix else 0
    return [
        *history,
        {**wanted, "first_step": step + 1, "first_row": row, "pattern_row": pattern_row, "sources": members},
    ]


def mix_of(members: Sequence[SourceInPhase]) -> list[tuple[int, int]]:
    return [(member["number"], member["weight"]) for member in members]


def describe_change(history: Sequence[Phase]) -> Iterator[str]:
    """For the log: what goes on from where in the last phase, if its mix is another than before."""
    before, now = history[-2]["sources"], history[-1]["sources"]
    if mix_of(before) == mix_of(now):
        return
    yield f"The mix changes at step {history[-1]['first_step']}:"
    total, numbers = sum(member["weight"] for member in now), {member["number"] for member in now}
    known = known_sources(history[:-1], history[-1]["first_row"])
    for member in now:
        is_new = member["number"] >= len(known)
        how = "is new, and starts at its beginning" if is_new else f"goes on after its {member['taken']:,} sequences"
        yield f"  {member['name']} {how}, with {100 * member['weight'] / total:.4g}% of the rows"
    for old in known[: len(before)]:
        if old["number"] not in numbers:
            yield f"  {old['name']} is dropped after {old['taken']:,} sequences, and keeps its position"
