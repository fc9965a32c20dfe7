"""Causal attention, with optional document masking and a sliding window.

Queries, keys and values are [batch, seq, heads, head_dim], and values may have a head size of their own. Plain causal
attention uses scaled_dot_product_attention. With any other mask, a GPU uses FlexAttention, and a CPU a boolean mask.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

Attend = Callable[..., Tensor]  # attend(queries, keys, values, scale=None), which each block is given
Mask = Tensor | BlockMask

_CPU_QUERY_BLOCK = 128
_CPU_MAX_BLOCKED_QUERIES = 1024
# Under 128 queries FlexAttention would pick its decoding kernel, which has no configuration for some grouped KV heads.
_FLEX_OPTIONS = {"FORCE_USE_FLEX_ATTENTION": True}


class CausalAttention:
    """The default `Attend`. It is created once for each forward pass, so that the layers share the mask."""

    def __init__(self, positions: Tensor, documents: Tensor | None, window: int = 0) -> None:
        needs_mask = documents is not None or 0 < window < len(positions)
        self.mask = attention_mask(positions, positions, documents, window) if needs_mask else None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        return attention(queries, keys, values, self.mask, is_causal=True, scale=scale)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Mask | None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Fused grouped-query attention. Without a mask it is causal, and a single query attends to all keys.

    `is_causal` promises that the mask hides every key whose index is greater than the query's. `scale` multiplies the
    scores, and is 1 / sqrt(head_dim) by default.
    """
    key_size, value_size = keys.shape[-1], values.shape[-1]
    if key_size != value_size and not isinstance(mask, BlockMask):
        scale = key_size**-0.5 if scale is None else scale
        queries, keys, values = pad_heads(queries, keys, values)
        return attention(queries, keys, values, mask, is_causal=is_causal, scale=scale)[..., :value_size]
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, keys, values))  # [batch, heads, seq, head_dim]
    if isinstance(mask, BlockMask):
        kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
        output: Any = kernel(q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=_FLEX_OPTIONS)
        return output.transpose(1, 2)
    if _takes_gpu_path(q) and q.dtype == torch.float32:
        # The only fused float32 kernel needs as many KV heads as query heads. The unfused one takes quadratic memory.
        k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    if (mask is None or is_causal) and not _takes_gpu_path(q) and cpu_attends_in_blocks(q.shape[2]):
        return _in_query_blocks(q, k, v, mask, scale)
    return _fused(q, k, v, mask, scale)


def pad_heads(*tensors: Tensor) -> list[Tensor]:
    """Pads heads with zeros to one size. Flash attention needs that, and the unfused kernel takes quadratic memory."""
    size = max(tensor.shape[-1] for tensor in tensors)
    return [F.pad(tensor, (0, size - tensor.shape[-1])) if tensor.shape[-1] < size else tensor for tensor in tensors]


def cpu_attends_in_blocks(n_queries: int) -> bool:
    return _CPU_QUERY_BLOCK < n_queries <= _CPU_MAX_BLOCKED_QUERIES


def _takes_gpu_path(tensor: Tensor) -> bool:
    """The only device check in this module, so that tests can run the GPU's code path on CPU tensors."""
    return tensor.is_cuda


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    is_grouped = k.shape[1] != q.shape[1]
    is_causal = mask is None and q.shape[2] > 1  # PyTorch would treat a single query as the first position
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped)
    return output.transpose(1, 2)


def _in_query_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attends one block of queries at a time, to only the keys up to the block's end.

    The CPU kernel skips masked keys only in groups of 512, so on a short sequence it would compute all of them.
    """
    outputs = []
    stop = 0
    for block in q.split(_CPU_QUERY_BLOCK, dim=2):
        start, stop = stop, stop + block.shape[2]
        if mask is None:
            visible = q.new_full((stop - start, stop), -torch.inf).triu_(start + 1)
        else:
            visible = mask[..., start:stop, :stop]
        outputs.append(_fused(block, k[:, :, :stop], v[:, :, :stop], visible, scale))
    return torch.cat(outputs, dim=1)


def attention_mask(query_positions: Tensor, key_positions: Tensor, documents: Tensor | None, window: int = 0) -> Mask:
    """Says which keys each query attends to. A `window` of 0 means no sliding window.

    `documents` is [batch, seq_len], and is indexed by position.
    """
    if _takes_gpu_path(query_positions):
        return block_mask(query_positions, key_positions, documents, window)
    visible = _is_in_causal_window(query_positions[:, None], key_positions, window)  # [queries, keys]
    if documents is None:
        return visible
    return visible & (documents[:, None, query_positions, None] == documents[:, None, None, key_positions])


def block_mask(query_positions: Tensor, key_positions: Tensor, documents: Tensor | None, window: int = 0) -> BlockMask:
    """`attention_mask` for FlexAttention, which never stores the full mask, and skips blocks that are fully masked."""

    def mask_mod(batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        query, key = query_positions[query_index], key_positions[key_index]
        visible = _is_in_causal_window(query, key, window)
        return visible if documents is None else visible & (documents[batch, query] == documents[batch, key])

    batch_size = None if documents is None else len(documents)
    sizes = (batch_size, None, len(query_positions), len(key_positions))
    return _compiled(create_block_mask)(mask_mod, *sizes, device=query_positions.device)


def _is_in_causal_window(query: Tensor, key: Tensor, window: int) -> Tensor:
    return (query >= key) & (query - window < key) if window else query >= key


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unless they are compiled, flex_attention and create_block_mask allocate the full [queries, keys] matrix."""
    return torch.compile(function, dynamic=False)
