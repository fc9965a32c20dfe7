"""Rotary position embeddings (RoPE) that rotate adjacent pairs of channels, with Llama 3.1's frequency scaling."""

import math
from functools import cache

import torch
from torch import Tensor

from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape


def rotations(shape: Shape, positions: Tensor) -> Tensor:
    """The cosines and sines for positions [seq], as [seq, 1, head_dim / 2, 2]."""
    angles = positions.float()[:, None, None] * _frequencies(shape, positions.device)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Applies RoPE to queries or keys [batch, seq, heads, head_dim]. It computes in float32."""
    pairs = heads.float().unflatten(-1, (-1, 2))  # [batch, seq, heads, head_dim / 2, 2]
    if torch.compiler.is_compiling():  # the compiler can fuse only real arithmetic
        x, y = pairs.unbind(-1)
        cos, sin = rotations.unbind(-1)
        rotated = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:  # in eager mode, one complex multiplication is faster
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotations))
    return rotated.flatten(-2).to(heads.dtype)


@cache
def _frequencies(shape: Shape, device: torch.device) -> Tensor:
    """Each pair's angle per position, [head_dim / 2]."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device="cpu") / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    # High frequencies are unchanged, low ones are divided by rope_scaling, and those in between are interpolated.
    periods_in_context = ORIGINAL_CONTEXT * frequencies / (2 * math.pi)
    unscaled = (periods_in_context - LOW_FREQUENCY_FACTOR) / (HIGH_FREQUENCY_FACTOR - LOW_FREQUENCY_FACTOR)
    unscaled = unscaled.clamp(0, 1)
    return (frequencies * (unscaled + (1 - unscaled) / shape.rope_scaling)).to(device)
