"""Threads for calls that may stall and cannot be interrupted, such as requests to a bucket."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 32


class DaemonThreads:
    """A thread pool for one process. Unlike ThreadPoolExecutor, it never makes an exit wait for a stalled call."""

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
                threading.Thread(target=self._run_until_idle, daemon=True).start()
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
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. If several calls fail, the error is that of the first item."""
    threads = DaemonThreads()
    futures = [threads.submit(partial(function, item)) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        threads.cancel_queued()
