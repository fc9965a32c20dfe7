"""Process groups."""

from contextlib import AbstractContextManager
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d


def set_timeout(group: dist.ProcessGroup | None, seconds: float) -> None:
    setter = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout
    if dist.get_backend(group) != "fake":
        setter(timedelta(seconds=seconds), group)


def start_fake_group(rank: int, world_size: int) -> None:
    """A default group whose collectives return at once, so that one process can play one rank of many."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def fake_tensors() -> AbstractContextManager[object]:
    """Tensors made inside have shapes and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)
