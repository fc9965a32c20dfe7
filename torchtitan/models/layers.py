"""Layers that compute in their input's type, whatever the type of their weights.

Mixed precision is then one cast, after the embedding, and works alike with and without FSDP.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from torchtitan.distributed.device import has_float32_output_gemm


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return F.linear(input, self.weight.to(input.dtype), bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        # The compiler, and DTensor's rules, do best with the ordinary operation.
        if x.is_cpu and x.dtype == torch.float32 and not (torch.compiler.is_compiling() or isinstance(x, DTensor)):
            return _LeanRMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


def swiglu(gate: Tensor, up: Tensor, down: nn.Module) -> Tensor:
    """Backward recomputes the activation and the product, and stops short of `down`'s own matrix product."""

    def project(gate: Tensor, up: Tensor) -> Tensor:
        return down(F.silu(gate) * up)

    if torch.compiler.is_compiling() or not isinstance(down, Linear):  # float8's layer would run whole again
        return project(gate, up)
    return checkpoint(project, gate, up, use_reentrant=False, preserve_rng_state=False)


def linear_to_float32(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear whose result is never rounded to the type of its operands."""
    return F.linear(x, weight) if x.dtype == torch.float32 else _LinearToFloat32.apply(x, weight)


class _LinearToFloat32(torch.autograd.Function):
    """On a GPU, the GEMM writes float32 from bfloat16 operands. PyTorch has no backward for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if has_float32_output_gemm(x.device):
            return torch.mm(x.flatten(0, -2), weight.T, out_dtype=torch.float32).unflatten(0, x.shape[:-1])
        return F.linear(x.float(), weight.float())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        gradient = gradient.to(x.dtype)
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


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
