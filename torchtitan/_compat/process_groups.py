"""Timeouts and collectives of process groups, and the fake group and fake tensors of a dry run."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


def all_gather_stacked(values: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """All-gathers into one tensor of shape [ranks, *values.shape]. `dist.all_gather` would copy once for each rank."""
    num_ranks = dist.get_world_size(group)
    if num_ranks == 1:
        return values[None]
    gathered = values.new_empty(num_ranks * values.numel())
    _all_gather(gathered, values.contiguous().view(-1), group)
    return gathered.view(num_ranks, *values.shape)


def set_timeout(group: dist.ProcessGroup | None, seconds: float) -> None:
    setter = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout
    if dist.get_backend(group) != "fake":
        setter(timedelta(seconds=seconds), group)


def wait_for_p2p(works: Iterable[dist.Work | None]) -> None:
    """Waits for sends and receives. Gloo's ignore `set_timeout`, so we pass the current timeout to each wait."""
    for work in filter(None, works):
        if dist.get_backend() == "gloo":
            backend: Any = distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
            work.wait(backend.options._timeout)
        else:
            work.wait()


def start_fake_group(rank: int, world_size: int) -> None:
    """Initializes a default group whose collectives return immediately, so one process can simulate any rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def fake_tensors() -> AbstractContextManager[object]:
    """Tensors created inside this context have shapes and dtypes, but no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor was created under `fake_tensors`."""
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)
