"""Agreement between ranks on Python objects, such as the outcome of work on files."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from torchtitan.errors import JobError

T = TypeVar("T")

# Ranks can be far apart while some read or write files. A dead peer is noticed at once regardless.
_FILE_WORK_TIMEOUT = timedelta(hours=2)


class HostGroup:
    """All ranks. Each thread that communicates needs one of its own."""

    def __init__(self) -> None:
        is_alone = dist.get_backend() == "fake"  # a dry run has no peers
        self.rank, self.size = (0, 1) if is_alone else (dist.get_rank(), dist.get_world_size())
        self.group = None if is_alone else dist.new_group(backend="gloo", timeout=_FILE_WORK_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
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
