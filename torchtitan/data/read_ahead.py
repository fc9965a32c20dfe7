"""Overlaps reads from a bucket with one another and with training. Imports no torch."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from torchtitan.utils.threads import DaemonThreads

R = TypeVar("R")

BATCHES_AHEAD = 4


class ReadAhead(Generic[R]):
    """Reads samples by index, on threads. Create it in the process that uses it, because threads do not survive a fork.

    It holds no position, and a read's error is raised only when its sample is taken. So reading ahead can change when a
    sample arrives, and nothing else.
    """

    def __init__(self, read: Callable[[int], R]) -> None:
        self._read = read
        self._threads = DaemonThreads()
        self._started: dict[int, Future[R]] = {}
        weakref.finalize(self, self._threads.cancel_queued)

    def take(self, indices: Sequence[int], upcoming: Iterable[int]) -> list[R]:
        """The samples at `indices`. Also starts reading those that the next calls are expected to take."""

        def start(index: int) -> Future[R]:
            if index not in self._started:
                self._started[index] = self._threads.submit(partial(self._read, index))
            return self._started[index]

        futures = list(map(start, indices))
        self._started = {index: start(index) for index in upcoming}
        return [future.result() for future in futures]
