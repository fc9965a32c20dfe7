"""Layers that compute in their input's type, whatever the type of their weights.

Mixed precision is then one cast, after the embedding, and works alike with and without FSDP.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.to(input.dtype))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        if _is_plain_eager(x) and x.device.type == "cpu" and x.dtype == torch.float32:
            return _LeanRMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _LeanSwiGLU.apply(gate, up) if _is_plain_eager(gate) else F.silu(gate) * up


def _is_plain_eager(x: Tensor) -> bool:
    """The compiler, and DTensor's rules, do best with the ordinary operations."""
    return not torch.compiler.is_compiling() and not isinstance(x, DTensor)


class _LeanRMSNorm(torch.autograd.Function):
    """A CPU has no fused kernel, and autograd would keep the normalized input beside the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        scaled = gradient * scale
        product = scaled * x
        along_x = (product @ weight)[..., None] * scale.square() / x.shape[-1]
        return scaled.mul_(weight).addcmul_(x, along_x, value=-1), product.flatten(0, -2).sum(0), None


class _LeanSwiGLU(torch.autograd.Function):
    """Recomputes the activation in backward, in place of keeping one more tensor of the full width."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), F.silu(gate).mul_(gradient)
