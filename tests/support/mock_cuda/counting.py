"""Counts what a GPU would be asked to do: FLOPs, bytes, kernel launches, collectives and host syncs.

An eager operation is one launch, and so is a Triton kernel. A launch reads each input once and writes each output
once, so bytes are a lower bound. The operands of GEMMs, attention and collectives are not among the bytes.
"""

import math
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._prims import rng_prims
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

import torchtitan
from tests.support.mock_cuda import streams

_PRODUCT = str(Path(torchtitan.__file__).parent)
_GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm", "_scaled_mm"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_LAUNCH = {"_unsafe_view", "wait_tensor", "_wrap_tensor_autograd", "lift_fresh", "set_", "resize_", "detach_"}
_READ_ONLY_SIZES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "index_put_"}
_SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}


class Work(NamedTuple):
    kind: str  # gemm, attention, kernel, collective, sync or allocation
    name: str
    where: str  # the product's line that asked for it
    amount: int = 0  # FLOPs of a GEMM or attention; otherwise bytes
    dtype: str = ""  # of an allocation


def bytes_of(tensor):
    """A broadcast dimension is read once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _calling_line():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PRODUCT):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_PRODUCT)[1:]}:{frame.f_lineno}" if frame else ""


def _attention_flops(name, args):
    """Causal, so half of the scores. Backward has five matmuls to forward's two."""
    queries, keys = args[1:3] if name.endswith("backward") else args[:2]
    return (5 if name.endswith("backward") else 2) * queries.numel() * keys.shape[2]


def _waits_for_device(name, args, kwargs, result):
    if name in _SYNCS:
        return True
    if name not in ("_to_copy", "copy_"):
        return False
    source, non_blocking = (args[0], kwargs.get("non_blocking")) if name == "_to_copy" else (args[1], any(args[2:]))
    return source.device != result.device and not non_blocking


def _bytes_moved(name, operation, args, kwargs, result):
    values = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs
    written = [each for each in operation._schema.arguments if each.alias_info and each.alias_info.is_write]
    outputs = _tensors([values.get(argument.name) for argument in written] or result)
    only_written = {each.name for each in written if each.kwarg_only or name in _OVERWRITES}
    read = [bytes_of(each) for each in _tensors([value for key, value in values.items() if key not in only_written])]
    if name == "all_gather_copy_in":  # it fills only this rank's slice of the buffer
        return 2 * sum(map(bytes_of, args[0]))
    if name in _SCATTERS:
        return sum(read[1:]) + 2 * read[-1]
    if name in _GATHERS:
        read[0] = min(read[0], bytes_of(result))
    return sum(map(bytes_of, outputs)) + (0 if name in _READ_ONLY_SIZES else sum(read))


class Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.work, self.is_paused = [], False

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would fall back to eager mode

    def add(self, kind, name, amount=0, dtype=""):
        if not self.is_paused:
            self.work.append(Work(kind, name, _calling_line(), amount, dtype))
            streams.current_stream().latest_work = len(self.work) - 1

    def add_triton_kernel(self, name, arguments):
        tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
        self.add(
            "kernel", name, sum(bytes_of(value) * (1 + key.startswith("in_out")) for key, value in tensors.items())
        )

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # a DTensor's operation comes back as operations on local tensors
        kwargs = kwargs or {}
        # A compiled activation checkpoint wraps attention in these, in case it has dropout.
        if operation is rng_prims.run_and_save_rng_state:
            return torch.get_rng_state(), self.__torch_dispatch__(args[0], types, args[1:], kwargs)
        if operation is rng_prims.run_with_rng_state:
            return self.__torch_dispatch__(args[1], types, args[2:], kwargs)
        result = operation(*args, **kwargs)
        name, tensors = operation.overloadpacket.__name__, _tensors((args, kwargs, result))
        is_free = operation.is_view or operation.namespace in ("prim", "profiler") or name in _NO_LAUNCH
        if is_free or not any(tensor.is_cuda for tensor in tensors):
            return result
        if name in _ALLOCATIONS:
            self.add("allocation", name, bytes_of(result), str(result.dtype))
        elif "c10d" in operation.namespace:
            self.add("collective", name, max(map(bytes_of, tensors)))
        elif name in _GEMMS:
            left, right = args[1:3] if "add" in name else args[:2]
            self.add("gemm", name, 2 * left.numel() * right.shape[-1])
        elif name.startswith("_scaled_dot_product"):
            self.add("attention", name, _attention_flops(name, args))
        elif _waits_for_device(name, args, kwargs, result):
            self.add("sync", name)
        else:
            self.add("kernel", name, _bytes_moved(name, operation, args, kwargs, result))
        return result


@contextmanager
def counting():
    """Yields a Counter, whose `work` lists all that is asked of the device inside."""
    counter, infer_shapes = Counter(), ShardingPropagator._propagate_tensor_meta_non_cached

    def infer_uncounted(*args, **kwargs):
        """DTensor finds an operation's shapes by running it on fake tensors of the unsharded size."""
        with patch.object(counter, "is_paused", True):
            return infer_shapes(*args, **kwargs)

    with patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", infer_uncounted), counter:
        yield counter
