"""Causal attention, with document masks and a sliding window. Tensors are [rows, positions, heads, head_dim]."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Mask = Tensor | BlockMask

_CPU_QUERY_BLOCK, _CPU_BLOCKED_UP_TO = 128, 1024
# Under 128 queries FlexAttention would pick its decoding kernel, which has no configuration for some grouped KV heads.
_FLEX_OPTIONS = {"FORCE_USE_FLEX_ATTENTION": True}


class CausalAttention:
    """Made once for each forward pass, and shared by its layers."""

    def __init__(self, positions: Tensor, documents: Tensor | None, window: int = 0) -> None:
        is_plain = documents is None and not 0 < window < len(positions)
        self.mask = None if is_plain else attention_mask(positions, positions, documents, window)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attention(queries, keys, values, self.mask, is_causal=True)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask | None, *, is_causal: bool = False) -> Tensor:
    """Fused attention, with KV heads shared and not copied. No mask means causal, and a single query is the last.

    `is_causal` says that the mask hides every key whose index is past the query's.
    """
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    if isinstance(mask, BlockMask):
        kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
        output: Any = kernel(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=_FLEX_OPTIONS)
        return output.transpose(1, 2)
    if _takes_gpu_path(q) and q.dtype == torch.float32:
        # The one fused float32 kernel cannot share heads, and the unfused one takes quadratic memory.
        k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    if (mask is None or is_causal) and not _takes_gpu_path(q) and cpu_attends_in_blocks(q.shape[2]):
        return _in_query_blocks(q, k, v, mask)
    return _fused(q, k, v, mask)


def cpu_attends_in_blocks(n_queries: int) -> bool:
    return _CPU_QUERY_BLOCK < n_queries <= _CPU_BLOCKED_UP_TO


def _takes_gpu_path(tensor: Tensor) -> bool:
    """The one place that asks for the device, so that tests can send CPU tensors down a GPU's path."""
    return tensor.is_cuda


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    shares_heads = k.shape[1] != q.shape[1]
    is_causal = mask is None and q.shape[2] > 1  # PyTorch would take a single query for the first
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=shares_heads)
    return output.transpose(1, 2)


def _in_query_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """The CPU kernel skips hidden keys only 512 at a time, so on a short sequence it computes them all."""
    outputs, stop = [], 0
    for block in q.split(_CPU_QUERY_BLOCK, dim=2):
        start, stop = stop, stop + block.shape[2]
        if mask is None:
            own_mask = q.new_full((stop - start, stop), -torch.inf).triu_(start + 1)
        else:
            own_mask = mask[..., start:stop, :stop]
        outputs.append(_fused(block, k[:, :, :stop], v[:, :, :stop], own_mask))
    return torch.cat(outputs, dim=1)


def attention_mask(query_positions: Tensor, key_positions: Tensor, documents: Tensor | None, window: int = 0) -> Mask:
    """Which keys each query sees. `documents` is [rows, seq_len], indexed by position. A window of 0 is none."""
    if _takes_gpu_path(query_positions):
        return block_mask(query_positions, key_positions, documents, window)
    visible = _is_in_reach(query_positions[:, None], key_positions, window)
    if documents is None:
        return visible
    return visible & (documents[:, None, query_positions, None] == documents[:, None, None, key_positions])


def block_mask(query_positions: Tensor, key_positions: Tensor, documents: Tensor | None, window: int = 0) -> BlockMask:
    """The same for FlexAttention, which never holds the whole mask and skips the hidden blocks."""

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        asking, seen = query_positions[query], key_positions[key]
        visible = _is_in_reach(asking, seen, window)
        return visible if documents is None else visible & (documents[row, asking] == documents[row, seen])

    rows = None if documents is None else len(documents)
    sizes = (rows, None, len(query_positions), len(key_positions))
    return _compiled(create_block_mask)(sees, *sizes, device=query_positions.device)


def _is_in_reach(query: Tensor, key: Tensor, window: int) -> Tensor:
    return (query >= key) & (query - window < key) if window else query >= key


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Uncompiled, both of FlexAttention's functions build the whole matrix."""
    return torch.compile(function, dynamic=False)
