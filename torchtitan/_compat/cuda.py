"""CUDA's memory history and async tensor parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed import ProcessGroup


@contextmanager
def record_memory_history() -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=100_000)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def dump_memory_history(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)


def enable_async_tensor_parallel(group: ProcessGroup) -> None:
    """Inductor then splits each collective and its matrix product into overlapping pieces."""
    from torch._inductor import config
    from torch.distributed import _symmetric_memory

    config._micro_pipeline_tp = True
    if torch.__version__ < "2.12":  # later releases enable every group themselves
        _symmetric_memory.enable_symm_mem_for_group(group.group_name)
