"""What ranks tell one another at every save. It travels as tensors, as an object from each rank would hold the GIL."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from torchtitan.distributed.host import HostGroup
from torchtitan.errors import JobError


class Alone(HostGroup):
    """Stands in for the ranks, in a process that belongs to no job."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1


def on_any_rank(host: HostGroup, holds: bool) -> bool:
    return bool(_summed(host, torch.tensor([int(holds)])))


def together(host: HostGroup, work: Callable[[], object]) -> None:
    """Every rank does the work. If it fails on one, all raise that error."""
    failure = None
    try:
        work()
    except (JobError, OSError) as error:
        failure = error
    if on_any_rank(host, failure is not None):
        raise next(filter(None, host.gather(failure)))


def by_first(host: HostGroup, work: Callable[[], object]) -> None:
    """Rank 0 does the work. If it fails, all raise that error."""
    together(host, work if host.rank == 0 else lambda: None)


def collect(host: HostGroup, content: bytes) -> list[bytes]:
    """On rank 0, every rank's content. Elsewhere, nothing."""
    if host.size == 1:
        return [content]
    own = torch.zeros(host.size, dtype=torch.long)
    own[host.rank] = len(content)
    lengths = _summed(host, own).tolist()
    padded = torch.frombuffer(bytearray(content.ljust(max(1, *lengths))), dtype=torch.uint8)
    rows = padded.new_empty(host.size if host.rank == 0 else 0, len(padded))
    with host.explaining_lost_ranks():
        dist.gather(padded, list(rows) or None, dst=0, group=host.group)
    return [row[:length].tobytes() for row, length in zip(rows.numpy(), lengths, strict=False)]


def _summed(host: HostGroup, values: torch.Tensor) -> torch.Tensor:
    if host.size > 1:
        with host.explaining_lost_ranks():
            dist.all_reduce(values, group=host.group)
    return values
