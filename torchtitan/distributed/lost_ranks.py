"""Turns a collective that failed for want of a peer into a message that names the timeout."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from torchtitan.errors import JobError

# Gloo raises plain RuntimeErrors, which only their text tells apart.
_TIMED_OUT = re.compile(r"Timed out waiting|Application timeout|[Ww]ait timeout|Timed out after|timed out after")
_CLOSED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Connection was likely closed")


class LostRank(JobError):
    """A peer is gone or silent, so no further collective can succeed."""


@contextmanager
def explaining_lost_ranks(timeout: Callable[[], tuple[str, int]]) -> Iterator[None]:
    """Turn a lost peer into LostRank. `timeout` gives the key that limits a wait just now, and its value."""
    try:
        yield
    except RuntimeError as failure:
        text = f"{failure} {failure.__cause__}"  # a pipeline stage wraps it
        if isinstance(failure, dist.DistStoreError) or _TIMED_OUT.search(text):
            key, seconds = timeout()
            raise LostRank(
                f"Another rank did not answer within {key} = {seconds:,}, so the job ends. Look for a rank that "
                "has stopped or hangs on a file; if it was only slow, raise that key."
            ) from None
        if _CLOSED.search(text):
            raise LostRank("The connection to another rank was lost. That rank's output has the cause.") from None
        raise
