"""Runs a model on fake or meta tensors as if on a GPU, and counts its FLOPs and memory. `estimate` is built on it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from torchtitan._compat.settings import temporary_override

# What fake tensors raise when code needs their values.
DATA_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)
_GROUPED_MM = torch.ops.aten._grouped_mm.default
_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default
_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
_MAX_ITEM_CALLS = 100_000  # ends a loop that would wait forever for a value to change


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _flops(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    # We count attention ourselves, because torch 2.11's formula refuses fewer KV heads than query heads.
    if operation is _ATTENTION:  # two matmuls
        queries, keys = args[:2]  # [batch, heads, seq_len, head_dim]
        return 4 * queries.numel() * keys.shape[2]
    if operation is _ATTENTION_BACKWARD:  # four matmuls; by convention, the kernel's recomputation does not count
        queries, keys = args[1:3]
        return 8 * queries.numel() * keys.shape[2]
    if operation is _GROUPED_MM:  # each element of the jagged operand multiplies one row or column of the other
        return 2 * args[0].numel() * args[1].shape[-1]
    count = flop_registry.get(operation.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0


class OperationObserver(TorchDispatchMode):
    """Calls `on_operation(inputs, outputs, flops)` after each operation. Only matmuls and attention have FLOPs."""

    def __init__(self, on_operation: Callable[[list[Tensor], list[Tensor], int], None]) -> None:
        super().__init__()
        self.on_operation = on_operation

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self.on_operation(_tensors_in(args), _tensors_in(result), _flops(operation, args, kwargs or {}, result))
        return result


class AnyDtypeGroupedMM(TorchDispatchMode):
    """torch's meta kernel for grouped_mm accepts only bfloat16. This accepts any dtype, for the experts' two forms."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not _GROUPED_MM:
            return operation(*args, **(kwargs or {}))
        left, right, offsets = args[:3]
        if right.ndim == 2:  # the weights' gradient: [m, tokens] @ [tokens, n] -> [groups, m, n]
            return left.new_empty(len(offsets), len(left), right.shape[-1])
        return left.new_empty(len(left), right.shape[-1])  # [tokens, k] @ [groups, k, n] -> [tokens, n]


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Flash attention on [batch, seq_len, heads, head_dim]. On the meta device, SDPA would pick unfused attention."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    return _ATTENTION(q, k, v)[0].transpose(1, 2)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if saved is None else torch.empty_like(saved) for saved in ctx.saved_tensors)


@contextmanager
def fused_norms(on_norm: Callable[[Tensor], None] = lambda _: None) -> Iterator[None]:
    """Makes F.rms_norm save only its input and weight for backward, as a GPU's kernel does. It computes nothing."""

    def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
        on_norm(input)
        return _FusedNorm.apply(input, weight)

    with temporary_override(F, "rms_norm", rms_norm):
        yield


class _ItemAsOne(TorchDispatchMode):
    num_calls = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not torch.ops.aten._local_scalar_dense.default or self.num_calls >= _MAX_ITEM_CALLS:
            return operation(*args, **(kwargs or {}))
        self.num_calls += 1
        if args[0].is_floating_point():
            return 1.0
        return True if args[0].dtype == torch.bool else 1


@contextmanager
def fake_item_as_one() -> Iterator[None]:
    """Makes `item()` return 1, where a fake tensor would raise. Unlike a dispatch mode, it works as a decorator too."""
    with _ItemAsOne():
        yield


class MemoryTracker(TorchDispatchMode):
    """Counts the bytes of live tensors, including fake ones.

    It keeps a running total, so tracking an operation costs the same however many tensors are alive.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.is_paused = False
        self._bytes_by_storage: dict[int, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then dispatches operations on its local tensors, which we do see
        result = operation(*args, **(kwargs or {}))
        for tensor in _tensors_in(result):
            if not (tensor.is_meta or is_traceable_wrapper_subclass(tensor)):
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        if self.is_paused:
            return
        key = id(storage)
        if key not in self._bytes_by_storage:
            weakref.finalize(storage, self._on_free, key)
        growth = storage.nbytes() - self._bytes_by_storage.get(key, 0)
        self._bytes_by_storage[key] = storage.nbytes()
        self.live_bytes += growth
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _on_free(self, key: int) -> None:
        self.live_bytes -= self._bytes_by_storage.pop(key)


@contextmanager
def track_memory() -> Iterator[MemoryTracker]:
    """Tracks the tensors that this thread creates inside the context. Enter it after `fake_tensors`."""
    tracker = MemoryTracker()
    resize = torch.UntypedStorage.resize_
    infer_shapes = ShardingPropagator._propagate_tensor_meta_non_cached

    def tracked_resize(storage: torch.UntypedStorage, size: int) -> Any:
        """FSDP frees and reallocates unsharded weights by resizing their storage, which no dispatch mode sees."""
        resized = resize(storage, size)
        tracker.count(storage)
        return resized

    def untracked_infer_shapes(*args: Any, **kwargs: Any) -> Any:
        """DTensor infers an operation's output shapes by running it on fake tensors of the unsharded size."""
        was_paused = tracker.is_paused
        tracker.is_paused = True
        try:
            return infer_shapes(*args, **kwargs)
        finally:
            tracker.is_paused = was_paused

    with (
        temporary_override(torch.UntypedStorage, "resize_", tracked_resize),
        temporary_override(ShardingPropagator, "_propagate_tensor_meta_non_cached", untracked_infer_shapes),
        tracker,
    ):
        yield tracker
