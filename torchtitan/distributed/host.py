"""Agreement between ranks on Python objects, such as the outcome of work on files."""

import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from torchtitan.distributed.lost_ranks import explaining_lost_ranks
from torchtitan.errors import JobError
from torchtitan.utils.once import sharing_through

T = TypeVar("T")


class HostGroup:
    """A gloo group of all ranks. Each thread that communicates needs one of its own."""

    def __init__(self, timeout_seconds: int) -> None:
        """Ranks can be far apart while some read or write files, so this group has a timeout of its own."""
        is_alone = dist.get_backend() == "fake"  # a dry run has no peers
        self.rank, self.size = (0, 1) if is_alone else (dist.get_rank(), dist.get_world_size())
        self.timeout_seconds = timeout_seconds
        self.group = None if is_alone else dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))

    def explaining_lost_ranks(self) -> AbstractContextManager[None]:
        return explaining_lost_ranks(lambda: ("comm.file_timeout_seconds", self.timeout_seconds))

    def sharing_work(self) -> AbstractContextManager[None]:
        """Collective. Inside, what `torchtitan.utils.once` is asked for is done by one rank."""
        if self.size == 1 or self.group is None:
            return nullcontext()
        attempt = self.on_first(lambda: uuid.uuid4().hex)  # torchrun can keep a store through restarts
        return sharing_through(dist.PrefixStore(attempt, self.group.get_group_store()), self.timeout_seconds)

    def barrier(self) -> None:
        if self.size > 1:
            with self.explaining_lost_ranks():
                dist.barrier(self.group)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self.explaining_lost_ranks():
                dist.all_gather_object(values, value, self.group)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work fails on one rank, all ranks raise that error."""
        outcome: T | Exception
        try:
            outcome = work()
        except (JobError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all ranks get its result or its error."""
        result: Any = self.on_all(lambda: work() if self.rank == 0 else None)[0]
        return result
