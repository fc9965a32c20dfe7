"""Overlaps reads from a bucket with one another and with training. Imports no torch."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

BATCHES_AHEAD = 4
MAX_THREADS = 32


class _Threads:
    """A thread pool for one process. Unlike ThreadPoolExecutor, it never makes an exit wait for a stalled read."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()
        self._num_running = 0

    def submit(self, work: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            self._queue.append((future, work))
            if self._num_running < MAX_THREADS:
                self._num_running += 1
                threading.Thread(target=self._run_until_idle, name="read-ahead", daemon=True).start()
        return future

    def cancel_queued(self) -> None:
        with self._lock:
            while self._queue:
                self._queue.popleft()[0].cancel()

    def _run_until_idle(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._num_running -= 1
                    return
                future, work = self._queue.popleft()
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. If several calls fail, the error is that of the first item."""
    threads = _Threads()
    futures = [threads.submit(partial(function, item)) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        threads.cancel_queued()


class ReadAhead(Generic[R]):
    """Reads samples by index, on threads. Create it in the process that uses it, because threads do not survive a fork.

    It holds no position, and a read's error is raised only when its sample is taken. So reading ahead can change when a
    sample arrives, and nothing else.
    """

    def __init__(self, read: Callable[[int], R]) -> None:
        self._read = read
        self._threads = _Threads()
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
