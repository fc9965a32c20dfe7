"""The failures that end a job with a message and no traceback, and the hints that those messages give."""

import difflib
import errno
import signal
from collections.abc import Callable, Iterable

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JobError(Exception):
    """The job cannot go on, and the message says why."""

    exit_status = 1


class UserError(JobError):
    """A fault in the configuration or the input. The message names the cause and the fix."""

    exit_status = 2


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and the exit status of a failure that needs no traceback."""
    if isinstance(error, JobError):
        return str(error), error.exit_status
    if isinstance(error, PermissionError):
        return f"Permission denied: {error.filename}.", UserError.exit_status
    if isinstance(error, OSError) and error.strerror and (error.filename or error.errno in _DISK_FULL):
        status = UserError.exit_status if error.errno == errno.ENAMETOOLONG else JobError.exit_status
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}.", status
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 128 + signal.SIGINT
    return None


def refuse(problems: Iterable[str]) -> None:
    """Raise one error that lists all the problems, if there are any."""
    found = list(dict.fromkeys(problems))
    if len(found) == 1:
        raise UserError(found[0])
    if found:
        raise UserError(f"{len(found)} problems:\n" + "\n".join(f"  - {problem}" for problem in found))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=0.6)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def nearest_values(value: int, works: Callable[[int], bool]) -> str:
    """A sentence that offers the closest working values below and above."""
    reach = 100_000
    below = next((n for n in range(value - 1, max(0, value - reach), -1) if works(n)), None)
    above = next((n for n in range(value + 1, value + reach) if works(n)), None)
    found = [str(n) for n in (below, above) if n is not None]
    return f"Nearest that work: {' or '.join(found)}." if found else "No value near it works."


def nearest_multiples(value: int, unit: int) -> str:
    below = value // unit * unit
    return f"Nearest that work: {f'{below} or ' if below else ''}{below + unit}."
