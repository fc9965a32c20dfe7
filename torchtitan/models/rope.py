"""Rotary position embeddings (RoPE) that rotate adjacent pairs of channels, with linear, Llama 3.1 or YaRN scaling."""

import math
from functools import cache

import torch
from torch import Tensor

from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape


def rotations(shape: Shape, positions: Tensor) -> Tensor:
    """The cosines and sines for positions [seq], as [seq, 1, rotated_channels / 2, 2]."""
    angles = positions.float()[:, None, None] * _frequencies(shape, positions.device)
    table = torch.stack([angles.cos(), angles.sin()], dim=-1)
    return table * _yarn_attention_factor(shape) if shape.rope_type == "yarn" else table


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


def yarn_mscale(shape: Shape, mscale: float) -> float:
    """How much YaRN enlarges queries and keys, to keep attention as sharp in the longer context. 1 without YaRN."""
    return 1 + 0.1 * mscale * math.log(max(shape.rope_scaling, 1)) if shape.rope_type == "yarn" else 1.0


def _yarn_attention_factor(shape: Shape) -> float:
    if shape.yarn_attention_factor:
        return shape.yarn_attention_factor
    if shape.yarn_mscale and shape.yarn_mscale_all_dim:
        return yarn_mscale(shape, shape.yarn_mscale) / yarn_mscale(shape, shape.yarn_mscale_all_dim)
    return yarn_mscale(shape, 1)


@cache
def _frequencies(shape: Shape, device: torch.device) -> Tensor:
    """Each pair's angle per position, [rotated_channels / 2]. It does not depend on the sequence length."""
    exponents = torch.arange(0, shape.rotated_channels, 2, dtype=torch.float32, device="cpu") / shape.rotated_channels
    frequencies = 1.0 / shape.rope_theta**exponents
    # `unscaled` is 1 for the high frequencies, which are unchanged, and 0 for those that are divided by rope_scaling.
    if shape.rope_type == "yarn":
        unscaled = 1 - _yarn_ramp(shape)
    elif shape.rope_type == "linear":
        unscaled = torch.zeros_like(frequencies)
    else:
        periods_in_context = (shape.rope_original_context or ORIGINAL_CONTEXT) * frequencies / (2 * math.pi)
        unscaled = (periods_in_context - LOW_FREQUENCY_FACTOR) / (HIGH_FREQUENCY_FACTOR - LOW_FREQUENCY_FACTOR)
        unscaled = unscaled.clamp(0, 1)
    return (frequencies * (unscaled + (1 - unscaled) / shape.rope_scaling)).to(device)


def _yarn_ramp(shape: Shape) -> Tensor:
    """Rises from 0 at the pair with beta_fast periods in the original context, to 1 at the pair with beta_slow."""

    def pair_with(periods: float) -> float:
        inverse_frequency = shape.rope_original_context / (2 * math.pi * periods)
        return shape.rotated_channels * math.log(inverse_frequency) / (2 * math.log(shape.rope_theta))

    low, high = pair_with(shape.yarn_beta_fast), pair_with(shape.yarn_beta_slow)
    if shape.yarn_truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, shape.rotated_channels - 1)
    pairs = torch.arange(shape.rotated_channels // 2, dtype=torch.float32, device="cpu")
    return ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
