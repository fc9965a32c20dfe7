"""Basic layers that cast their weights to the dtype of their input.

Mixed precision therefore needs only one cast, after the embedding, and works the same with and without FSDP.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils.checkpoint import checkpoint

from torchtitan.distributed.device import has_float32_output_gemm
from torchtitan.distributed.shards import to_local_with_partial_grad


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else weight_for(input, self.bias)
        return F.linear(input, weight_for(input, self.weight), bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = weight_for(x, self.weight)
        # torch.compile and DTensor work best with the built-in operation.
        if x.is_cpu and x.dtype == torch.float32 and not (torch.compiler.is_compiling() or isinstance(x, DTensor)):
            return _MemoryEfficientRMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


class Replicated(ParallelStyle):
    """Replicates all parameters within a module that have no style yet. Its inputs and outputs stay as they are.

    Read such a parameter through `weight_for`, which makes it a plain tensor where the input is one.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for owner in module.modules():
            for name, weight in owner.named_parameters(recurse=False):
                if not isinstance(weight, DTensor):
                    setattr(owner, name, nn.Parameter(DTensor.from_local(weight.detach(), device_mesh, [Replicate()])))
        return module


def weight_for(x: Tensor, weight: Tensor) -> Tensor:
    """The weight as an operand for `x`: in its dtype and, under tensor parallelism, a plain tensor if `x` is one.

    Each rank then applies the weight to its own positions or heads, and the gradients are summed over the ranks.
    """
    return (weight if isinstance(x, DTensor) else to_local_with_partial_grad(weight)).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor, down: nn.Module) -> Tensor:
    """down(silu(gate) * up). To save memory, backward recomputes the input of `down`, but not its matmul."""

    def project(gate: Tensor, up: Tensor) -> Tensor:
        return down(F.silu(gate) * up)

    if torch.compiler.is_compiling() or not isinstance(down, Linear):  # float8 would repeat its matmul too
        return project(gate, up)
    return checkpoint(project, gate, up, use_reentrant=False, preserve_rng_state=False)


def linear_to_float32(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear with a float32 result, which is never rounded to the dtype of its operands."""
    return F.linear(x, weight) if x.dtype == torch.float32 else _LinearToFloat32.apply(x, weight)


class _LinearToFloat32(torch.autograd.Function):
    """On a GPU, a GEMM can write float32 from bfloat16 operands, but PyTorch has no backward for that."""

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


class _MemoryEfficientRMSNorm(torch.autograd.Function):
    """A CPU has no fused RMSNorm kernel, and autograd would save the normalized input as well as the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        # scale = 1 / sqrt(mean(x²) + eps), [..., 1]
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        scaled = gradient * scale
        per_token_weight_gradient = scaled * x
        # `scale` depends on x too, which removes this multiple of x from the input's gradient.
        along_x = (per_token_weight_gradient @ weight)[..., None] * scale.square() / x.shape[-1]
        x_gradient = scaled.mul_(weight).addcmul_(x, along_x, value=-1)
        return x_gradient, per_token_weight_gradient.flatten(0, -2).sum(0), None
