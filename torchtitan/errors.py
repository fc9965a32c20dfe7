"""Errors that end a job with a message instead of a traceback, and helpers that build those messages."""

import difflib
import errno
import signal
from collections.abc import Callable, Iterable

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JobError(Exception):
    """The job cannot continue, for a reason that the message explains."""

    exit_status = 1


class UserError(JobError):
    """The configuration or the input is invalid. The message names the cause and the fix."""

    exit_status = 2


def explain(error: BaseException) -> tuple[str, int] | None:
    """Returns the message and the exit status for an expected error, or None for a bug, which needs its traceback."""
    if isinstance(error, JobError):
        return str(error), error.exit_status
    if isinstance(error, PermissionError):
        cause = error.strerror if error.errno == errno.EACCES else "Permission denied"  # a bucket says more
        return f"{cause}: {error.filename}.", UserError.exit_status
    if isinstance(error, OSError) and error.strerror and (error.filename or error.errno in _DISK_FULL):
        status = UserError.exit_status if error.errno == errno.ENAMETOOLONG else JobError.exit_status
        return f"{cause_of(error)}.", status
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 128 + signal.SIGINT
    return None


def cause_of(error: BaseException) -> str:
    """The error as a clause of a longer message. Unlike `str`, it has no "[Errno N]" and no final period."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error).rstrip(".")


def refuse(problems: Iterable[str]) -> None:
    """Raises one UserError that lists all the problems. Does nothing if there are none."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise UserError(distinct[0])
    if distinct:
        raise UserError(f"{len(distinct)} problems:\n" + "\n".join(f"  - {problem}" for problem in distinct))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice that is most similar to `word`, or "" if none is similar."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=0.6)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def nearest_values(value: int, works: Callable[[int], bool]) -> str:
    """Returns a sentence that suggests the closest valid values below and above `value`."""
    max_distance = 100_000
    below = next((n for n in range(value - 1, max(0, value - max_distance), -1) if works(n)), None)
    above = next((n for n in range(value + 1, value + max_distance) if works(n)), None)
    found = [str(n) for n in (below, above) if n is not None]
    return f"Nearest that work: {' or '.join(found)}." if found else "No value near it works."


def nearest_multiples(value: int, unit: int) -> str:
    """Returns a sentence that suggests the closest positive multiples of `unit` below and above `value`."""
    below = value // unit * unit
    above = below + unit
    return f"Nearest that work: {below} or {above}." if below else f"Nearest that work: {above}."
