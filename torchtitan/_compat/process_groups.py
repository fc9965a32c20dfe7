"""Process groups."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def set_timeout(group: dist.ProcessGroup | None, seconds: float) -> None:
    setter = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout
    if dist.get_backend(group) != "fake":
        setter(timedelta(seconds=seconds), group)


def wait_for_transfers(transfers: Iterable[dist.Work | None]) -> None:
    """Gloo's sends and receives keep the timeout that their group was made with, unless the wait names another."""
    for transfer in filter(None, transfers):
        if dist.get_backend() == "gloo":
            backend: Any = distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
            transfer.wait(backend.options._timeout)
        else:
            transfer.wait()


def start_fake_group(rank: int, world_size: int) -> None:
    """A default group whose collectives return at once, so that one process can play one rank of many."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def fake_tensors() -> AbstractContextManager[object]:
    """Tensors made inside have shapes and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it was made under `fake_tensors`."""
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)
