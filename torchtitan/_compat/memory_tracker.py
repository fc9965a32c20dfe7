"""Counts the bytes of live tensors, fake ones included."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves


class MemoryTracker(TorchDispatchMode):
    """Keeps a running total, so an operation costs the same however many tensors are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.is_paused = False
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operations on local tensors
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or is_traceable_wrapper_subclass(tensor)):
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        if self.is_paused:
            return
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        growth, self._sizes[key] = size - self._sizes.get(key, 0), size
        self.live_bytes += growth
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)


@contextmanager
def tracking_memory() -> Iterator[MemoryTracker]:
    """Counts the tensors that this thread makes inside. Enter it after `fake_tensors`."""
    tracker = MemoryTracker()
    resize, infer_shapes = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

    def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
        """FSDP frees and refills gathered weights this way, which is no operation that a mode sees."""
        resized = resize(storage, size)
        tracker.count(storage)
        return resized

    def uncounted_inference(*args: Any, **kwargs: Any) -> Any:
        """DTensor finds an operation's shapes by running it on fake tensors of the unsharded size."""
        was_paused, tracker.is_paused = tracker.is_paused, True
        try:
            return infer_shapes(*args, **kwargs)
        finally:
            tracker.is_paused = was_paused

    with (
        patch.object(torch.UntypedStorage, "resize_", counted_resize),
        patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted_inference),
        tracker,
    ):
        yield tracker
