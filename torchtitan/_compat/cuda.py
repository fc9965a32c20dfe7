"""CUDA's memory history."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def record_memory_history() -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=100_000)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def dump_memory_history(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)
