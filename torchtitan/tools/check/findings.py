"""What a check reports."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "FAULT"]
    text: str  # unless all is well, it ends with the fix


def ranks_by_value(values: Mapping[int, str | None]) -> dict[str, list[int]]:
    """Leaves out the ranks that have None."""
    groups: dict[str, list[int]] = {}
    for rank, value in values.items():
        if value is not None:
            groups.setdefault(value, []).append(rank)
    return groups


def spell_ranks(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-7, 12"."""
    ordered, spans = sorted(ranks), []
    for _, run in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"
