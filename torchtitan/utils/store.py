"""Communication between ranks through the job's rendezvous store (a torch.distributed.Store). Imports no torch.

The store covers the two cases that `HostGroup`'s collectives cannot:

- There is no process group yet, or it may be broken. Start-up and `torchtitan check` use `JobStore.all_gather`.
- Ranks do not all reach the same code at the same time. With `once`, the first rank that needs a result, such as the
  answer to a Hub request, computes it and leaves it in the store for the others.
"""

import hashlib
import pickle
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from torchtitan.errors import JobError

T = TypeVar("T")

_CHUNK_BYTES = 4 << 20  # a TCPStore value holds at most 8 MiB
_MIN_POLL_SECONDS = 0.01
_MAX_POLL_SECONDS = 0.5


class MissingRanksError(Exception):
    """An all-gather timed out. `ranks` lists the ranks that did not take part."""

    def __init__(self, ranks: list[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks


class JobStore:
    """Exchanges Python objects through a torch.distributed.Store. Every wait has a timeout."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self._num_all_gathers = 0

    def all_gather(self, value: T, timeout_seconds: float) -> list[T]:
        """Returns every rank's value. All ranks must call it, in the same order."""
        self._num_all_gathers += 1
        prefix = f"all_gather/{self._num_all_gathers}"
        keys = [f"{prefix}/rank/{rank}" for rank in range(self.world_size)]
        self.store.set(keys[self.rank], pickle.dumps(value))

        # The last rank to arrive combines the values, so that each of the others reads one key instead of one per rank.
        # The count can exceed the world size, because torchrun can keep a store's keys across restarts.
        if self.store.add(f"{prefix}/arrived", 1) >= self.world_size:
            pickles = self.store.multi_get(keys)
            self._write(f"{prefix}/all", zlib.compress(pickle.dumps(pickles)))
        elif _poll(lambda: self.store.check([f"{prefix}/all"]), timeout_seconds):
            pickles = pickle.loads(zlib.decompress(self._read(f"{prefix}/all")))
        elif missing := [rank for rank, key in enumerate(keys) if not self.store.check([key])]:
            raise MissingRanksError(missing)
        else:  # the last rank arrived just at the deadline
            pickles = self.store.multi_get(keys)
        return [pickle.loads(each) for each in pickles]

    def leave(self, timeout_seconds: float) -> None:
        """Call this before exiting. Rank 0 may be the store's server, so it waits until all ranks have called it."""
        self.store.add("left", 1)
        if self.rank == 0:
            _poll(lambda: self.store.add("left", 0) >= self.world_size, timeout_seconds)

    def compute_if_first(self, key: str, work: Callable[[], object]) -> None:
        """Runs `work` and stores its result or its error, unless another rank has already claimed `key`."""
        if self.store.add(f"{key}/claimed", 1) > 1:
            return
        try:
            self._write(key, pickle.dumps(work()))
        except BaseException as error:
            is_expected = isinstance(error, JobError | OSError)
            for_others = error if is_expected else JobError(f"Another rank failed.\n{traceback.format_exc()}")
            self._write(key, pickle.dumps(for_others))
            raise

    def wait_for_result(self, key: str, timeout_seconds: int) -> Any:
        """Returns the result that `compute_if_first` stored on any rank, or raises its error."""
        if not _poll(lambda: self.store.check([key]), timeout_seconds):
            raise JobError(
                "Another rank did not finish downloading or reading within comm.file_timeout_seconds = "
                f"{timeout_seconds:,}, so the job ends. If that rank was only slow, increase the timeout."
            )
        result = pickle.loads(self._read(key))
        if isinstance(result, Exception):
            raise result
        return result

    def _write(self, key: str, content: bytes) -> None:
        """Writes the chunks first and `key` last, so that the content is complete once `key` exists."""
        offsets = range(0, len(content), _CHUNK_BYTES)
        for index, offset in enumerate(offsets):
            self.store.set(f"{key}/{index}", content[offset : offset + _CHUNK_BYTES])
        self.store.set(key, str(len(offsets)))

    def _read(self, key: str) -> bytes:
        num_chunks = int(self.store.get(key))
        return b"".join(self.store.get(f"{key}/{index}") for index in range(num_chunks))


def _poll(is_ready: Callable[[], bool], timeout_seconds: float) -> bool:
    """Returns False on a timeout. We poll because `Store.wait` would block the other threads that use the store."""
    started = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - started
        if waited > timeout_seconds:
            return False
        time.sleep(min(max(waited / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))  # prolongs a long wait by at most 2%
    return True


_sharing: tuple[JobStore, int] | None = None  # the store and the timeout that `once` uses


@contextmanager
def sharing_through(store: JobStore, timeout_seconds: int) -> Iterator[None]:
    """Inside this context, `once` shares its results through `store`, which must hold none from an earlier run."""
    global _sharing
    previous = _sharing
    _sharing = store, timeout_seconds
    try:
        yield
    finally:
        _sharing = previous


def is_sharing() -> bool:
    """Whether `once` shares results with other ranks. Outside a distributed job it simply runs the work."""
    return _sharing is not None


def once(name: object, work: Callable[[], T]) -> T:
    """Runs `work` on one rank. Every rank that passes a `name` with the same repr gets that result, or that error.

    Do not call it in a data loader worker.
    """
    return once_each({repr(name): work})[0]


def once_each(works: Mapping[str, Callable[[], T]]) -> list[T]:
    """Like `once`, for several tasks. Each rank takes the next unclaimed task, so the ranks work in parallel."""
    if _sharing is None:
        return [work() for work in works.values()]
    store, timeout_seconds = _sharing
    keys = [hashlib.sha256(ascii(name).encode()).hexdigest() for name in works]
    for key, work in zip(keys, works.values(), strict=True):
        store.compute_if_first(key, work)
    return [store.wait_for_result(key, timeout_seconds) for key in keys]
