"""Reads this process's rank and the world size from the variables that the launcher or torchrun sets."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass

from torchtitan.errors import UserError

# Our launcher sets this variable to a private folder, which holds the rendezvous file and the ranks' error reports.
LAUNCH_FOLDER = "TORCHTITAN_LAUNCH_FOLDER"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the number of ranks on this machine

    @staticmethod
    def from_environment() -> "Ranks":
        if "WORLD_SIZE" not in os.environ:
            return Ranks()
        values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
        values.append(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if not all(value.isdecimal() for value in values):
            raise UserError("WORLD_SIZE is set, so RANK and LOCAL_RANK must be too. Start with torchrun.")
        return Ranks(*map(int, values))


def int_from_environment(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and len(text) < 8):
        raise UserError(f"{variable} must be a whole number, not {text!r}.")
    return int(text) if text else default


def world_size_from_environment(default: int) -> int:
    """For a command that starts no ranks. WORLD_SIZE comes first, because NGPU counts the ranks of one node only."""
    return int_from_environment("WORLD_SIZE", 0) or int_from_environment("NGPU", default)


def dry_run_rank_and_world_size() -> tuple[int, int]:
    """Returns the rank that a dry run simulates, and the size of the simulated job."""
    rank = int_from_environment("RANK", 0)
    world_size = int_from_environment("NGPU", default=int_from_environment("WORLD_SIZE", 1))
    return rank, world_size


def logging_ranks() -> set[int]:
    """Returns the ranks that print their log to the console."""
    text = os.environ.get("LOG_RANK") or "0"
    try:
        return {int(word) for word in text.split(",")}
    except ValueError:
        raise UserError(f"LOG_RANK takes a comma-separated list of ranks, such as 0,3, not {text!r}.") from None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def format_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks for a message, as in "ranks 0-7, 12"."""
    ordered = sorted(ranks)
    spans = []
    # Consecutive ranks have the same difference between their value and their index.
    for _, consecutive in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in consecutive)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(spans)}"
