"""The failures that end a job with a message and no traceback."""

import difflib
from collections.abc import Iterable


class JobError(Exception):
    """The job cannot go on, and the message says why."""

    exit_status = 1


class UserError(JobError):
    """A fault in the configuration or the input. The message names the cause and the fix."""

    exit_status = 2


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
