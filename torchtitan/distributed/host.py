"""Collectives on Python objects, through which ranks agree on things such as the outcome of file operations."""

import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtitan.distributed.failures import explain_lost_ranks
from torchtitan.errors import JobError
from torchtitan.utils.store import JobStore, sharing_through

T = TypeVar("T")


class HostGroup:
    """A gloo process group of all ranks. Every method is collective, and each thread needs a group of its own.

    Unpickling one object per rank holds the GIL, and in a large job that stalls training. Code that runs at every
    checkpoint should therefore use only `any_rank`, `gather_bytes`, and work that returns None: these send tensors.
    """

    def __init__(self, timeout_seconds: int, *, single_process: bool = False) -> None:
        """The group has its own timeout, because ranks can drift far apart while some of them read or write files."""
        self.timeout_seconds = timeout_seconds
        self.rank, self.size = 0, 1
        self.group = None
        if not single_process and dist.get_backend() != "fake":  # a dry run has no real peers
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))

    @staticmethod
    def single_process() -> "HostGroup":
        """A group of one, for commands that run without torch.distributed."""
        return HostGroup(timeout_seconds=0, single_process=True)

    def on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and returns all results. If it fails on any rank, every rank raises that error."""
        outcome = _result_or_error(work)
        outcomes = self.gather(outcome) if self.any_rank(outcome is not None) else [outcome] * self.size
        return [_raise_if_error(each) for each in outcomes]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. Every rank returns its result, or raises its error."""
        message: list[Any] = [_result_or_error(work) if self.rank == 0 else None]
        if self.any_rank(message[0] is not None):
            self._communicate(dist.broadcast_object_list, message, src=0)
        return _raise_if_error(message[0])

    def on_rank_zero_without_timeout(self, work: Callable[[], T]) -> T:
        """Like `on_rank_zero`, for work of any length. Meanwhile, a thread tells the others that rank 0 is alive."""
        is_done = threading.Event()

        def send_heartbeats() -> None:
            while not is_done.wait(self.timeout_seconds / 4):
                self.any_rank(True)

        outcome: Any = None
        if self.rank == 0:
            thread = threading.Thread(target=send_heartbeats, daemon=True)
            thread.start()
            try:
                outcome = _result_or_error(work)
            finally:
                is_done.set()
            thread.join()
        while self.any_rank(False):
            pass
        return self.on_rank_zero(lambda: outcome)

    def barrier(self) -> None:
        self._communicate(dist.barrier)

    def any_rank(self, condition: bool) -> bool:
        """Whether the condition holds on at least one rank."""
        count = torch.tensor([int(condition)], device="cpu")
        self._communicate(dist.all_reduce, count)
        return bool(count)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        self._communicate(dist.all_gather_object, values, value)
        return values

    def gather_on_rank_zero(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the other ranks."""
        values = [value] * self.size if self.rank == 0 else []
        self._communicate(dist.gather_object, value, values or None, dst=0)
        return values

    def gather_bytes(self, content: bytes) -> list[bytes]:
        """Like `gather_on_rank_zero`, but without pickling."""
        if self.size == 1:
            return [content]
        lengths = torch.zeros(self.size, dtype=torch.long, device="cpu")
        lengths[self.rank] = len(content)
        self._communicate(dist.all_reduce, lengths)
        padded_length = max(1, int(lengths.max()))  # frombuffer refuses an empty buffer
        padded = torch.frombuffer(bytearray(content.ljust(padded_length)), dtype=torch.uint8)
        received = padded.new_empty(self.size if self.rank == 0 else 0, padded_length)
        self._communicate(dist.gather, padded, list(received) or None, dst=0)
        return [row[:length].tobytes() for row, length in zip(received.numpy(), lengths.tolist(), strict=False)]

    def scatter(self, values: Sequence[T]) -> T:
        """Rank 0 passes one value for each rank, and each rank returns its own. Other ranks' `values` are unused."""
        received: list[Any] = [values[0] if self.rank == 0 else None]
        self._communicate(dist.scatter_object_list, received, values if self.rank == 0 else None, src=0)
        return received[0]

    def deduplicate_work(self) -> AbstractContextManager[None]:
        """Inside this context, work passed to `once` runs on only one rank, and the others reuse its result."""
        if self.size == 1 or self.group is None:
            return nullcontext()
        prefix = self.on_rank_zero(lambda: uuid.uuid4().hex)  # torchrun can keep a store's keys across restarts
        store = dist.PrefixStore(prefix, self.group.get_group_store())
        return sharing_through(JobStore(store, self.rank, self.size), self.timeout_seconds)

    def _communicate(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        if self.size > 1:
            with explain_lost_ranks(lambda: ("comm.file_timeout_seconds", self.timeout_seconds)):
                collective(*args, **kwargs, group=self.group)


def _result_or_error(work: Callable[[], T]) -> T | Exception:
    """Catches the errors that users can cause. Any other is a bug, and ends this rank with its traceback."""
    try:
        return work()
    except (JobError, OSError) as error:
        return error


def _raise_if_error(outcome: T | Exception) -> T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
