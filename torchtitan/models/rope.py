"""Rotary position embeddings over adjacent pairs of channels, with Llama 3.1's scaling."""

import math
from functools import cache

import torch
from torch import Tensor

from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape


@cache
def _frequencies(shape: Shape, device: torch.device) -> Tensor:
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device="cpu") / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    # Short wavelengths keep their frequency, long ones are slowed, and those between are blended.
    turns = ORIGINAL_CONTEXT * frequencies / (2 * math.pi)
    kept = ((turns - LOW_FREQUENCY_FACTOR) / (HIGH_FREQUENCY_FACTOR - LOW_FREQUENCY_FACTOR)).clamp(0, 1)
    return (frequencies * (kept + (1 - kept) / shape.rope_scaling)).to(device)


def rotations(shape: Shape, positions: Tensor) -> Tensor:
    """Cosines and sines, [positions, 1, head_dim / 2, 2]."""
    angles = positions.float()[:, None, None] * _frequencies(shape, positions.device)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Rotate [rows, positions, heads, head_dim], in float32."""
    pairs = heads.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # The compiler fuses real arithmetic only; without it, one complex product is the faster form.
        (x, y), (cos, sin) = pairs.unbind(-1), rotations.unbind(-1)
        rotated = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotations))
    return rotated.flatten(-2).to(heads.dtype)
