"""Runs code on tensors that hold no values, and watches its operations."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)  # what fake tensors raise
_GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default
_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
_MOST_READS = 100_000  # ends a loop that waits for a value to change


def _flops(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    # Attention is counted here, since torch 2.11's formula refuses fewer KV heads than query heads.
    if operation is _ATTENTION:  # two products
        queries, keys = args[:2]
        return 4 * queries.numel() * keys.shape[2]
    if operation is _ATTENTION_BACKWARD:  # four: by convention, the kernel's own recomputation does not count
        queries, keys = args[1:3]
        return 8 * queries.numel() * keys.shape[2]
    if operation is _GROUPED_PRODUCT:  # each element of the jagged operand meets one row or column of the other
        return 2 * args[0].numel() * args[1].shape[-1]
    count = flop_registry.get(operation.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0


class Watching(TorchDispatchMode):
    """Calls `on_operation(inputs, outputs, flops)` after each operation. Only products and attention have FLOPs."""

    def __init__(self, on_operation: Callable[[list[Tensor], list[Tensor], int], None]) -> None:
        super().__init__()
        self.on_operation = on_operation

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = ([leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)] for tree in (args, result))
        self.on_operation(inputs, outputs, _flops(operation, args, kwargs or {}, result))
        return result


class GroupedProductsOfAnyType(TorchDispatchMode):
    """Without values, torch takes only bfloat16 for a grouped product. These are the two that experts make."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not _GROUPED_PRODUCT:
            return operation(*args, **(kwargs or {}))
        left, right, ends = args[:3]
        groups = [len(ends)] if right.ndim == 2 else []  # the weights' gradient
        return left.new_empty(*groups, len(left), right.shape[-1])


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A GPU's kernel for [rows, positions, heads, head_dim]. The meta device would pick the unfused one."""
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


def fused_norms(on_norm: Callable[[Tensor], None] = lambda _: None) -> AbstractContextManager[object]:
    """Inside, F.rms_norm computes nothing, and keeps only its input, as a GPU's kernel does."""

    def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
        on_norm(input)
        return _FusedNorm.apply(input, weight)

    return patch.object(F, "rms_norm", rms_norm)


class _ReadingOnes(TorchDispatchMode):
    reads = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and self.reads < _MOST_READS:
            self.reads += 1
            return 1.0 if args[0].is_floating_point() else True if args[0].dtype == torch.bool else 1
        return operation(*args, **(kwargs or {}))


@contextmanager
def reading_ones() -> Iterator[None]:
    """Inside, a fake tensor's item() is 1. Unlike the mode itself, this also serves as a decorator."""
    with _ReadingOnes():
        yield
