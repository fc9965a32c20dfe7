"""CUDA's memory history, NCCL's flight recorder and async tensor parallelism."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


def flight_recorder_environment(entries: int, file_prefix: Path) -> dict[str, str]:
    """Read when a process group is made. On a timeout, each rank writes its last collectives to a file."""
    return {
        "TORCH_FR_BUFFER_SIZE": str(entries),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1" if entries else "0",
        "TORCH_FR_DUMP_TEMP_FILE": os.fspath(file_prefix),
    }


def enable_async_tensor_parallel(group: ProcessGroup) -> None:
    """Inductor then splits each collective and its matrix product into overlapping pieces."""
    from torch._inductor import config
    from torch.distributed import _symmetric_memory

    config._micro_pipeline_tp = True
    if torch.__version__ < "2.12":  # later releases enable every group themselves
        _symmetric_memory.enable_symm_mem_for_group(group.group_name)
