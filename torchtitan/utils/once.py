"""Work that one rank does for all, such as asking the hub.

The first rank to want a result works it out and leaves it in the job's store, where the others find it. Unlike a
collective, this needs no rank to take part. Outside a job, the work is simply done.
"""

import hashlib
import pickle
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torchtitan.errors import JobError

T = TypeVar("T")

_CHUNK_BYTES = 4 << 20  # a TCPStore takes 8 MiB at most in one value
_LONGEST_PAUSE_SECONDS = 0.5


@dataclass
class _Results:
    store: Any
    timeout_seconds: int

    def work_if_first(self, key: str, work: Callable[[], object]) -> None:
        if self.store.add(f"{key}/asked", 1) > 1:
            return
        try:
            self._put(key, work())
        except BaseException as error:
            is_explained = isinstance(error, JobError | OSError)
            self._put(key, error if is_explained else JobError(f"Another rank failed.\n{traceback.format_exc()}"))
            raise

    def _put(self, key: str, result: object) -> None:
        content = pickle.dumps(result)
        starts = range(0, len(content), _CHUNK_BYTES)
        for index, start in enumerate(starts):
            self.store.set(f"{key}/{index}", content[start : start + _CHUNK_BYTES])
        self.store.set(key, str(len(starts)))

    def get(self, key: str) -> Any:
        deadline, pause = time.monotonic() + self.timeout_seconds, 0.005
        while not self.store.check([key]):  # the store's own wait would block its other users
            if time.monotonic() > deadline:
                raise JobError(
                    "Another rank did not finish downloading or reading within comm.file_timeout_seconds = "
                    f"{self.timeout_seconds:,}, so the job ends. If it was only slow, raise that key."
                )
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        chunks = (self.store.get(f"{key}/{index}") for index in range(int(self.store.get(key))))
        result = pickle.loads(b"".join(chunks))
        if isinstance(result, Exception):
            raise result
        return result


_results: _Results | None = None


@contextmanager
def sharing_through(store: Any, timeout_seconds: int) -> Iterator[None]:
    """Share the results of `once` through a torch.distributed.Store with nothing from an earlier attempt."""
    global _results
    before, _results = _results, _Results(store, timeout_seconds)
    try:
        yield
    finally:
        _results = before


def is_sharing() -> bool:
    return _results is not None


def once(name: object, work: Callable[[], T]) -> T:
    """The work's result, or its error. Ranks whose `name` has the same repr get the same. Not for a loader's worker."""
    return once_each({repr(name): work})[0]


def once_each(works: Mapping[str, Callable[[], T]]) -> list[T]:
    """The same for several pieces of work, which the ranks divide as they come."""
    if _results is None:
        return [work() for work in works.values()]
    keys = [hashlib.sha256(ascii(name).encode()).hexdigest() for name in works]
    for key, work in zip(keys, works.values(), strict=True):
        _results.work_if_first(key, work)
    return [_results.get(key) for key in keys]
