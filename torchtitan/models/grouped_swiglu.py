"""The experts' SwiGLUs as grouped GEMMs, over rows that are sorted by expert.

rows [rows, dim], row_weights [rows, 1], w1 and w3 [experts, hidden, dim], w2 [experts, dim, hidden], and ends
[experts], which says where each expert's rows end.

Both forms save their tensors before the last GEMM, so a checkpoint around the block stops recomputing there.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchtitan._compat.compiler import concatenating_in_place

_ALIGNMENT_BYTES = 16  # of the strides of a grouped GEMM's operands


def grouped_swiglu(rows: Tensor, row_weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, ends: Tensor) -> Tensor:
    def project(gate: Tensor, up: Tensor, row_weights: Tensor) -> Tensor:
        return grouped_linear(_activation(gate, up, row_weights), w2, ends)

    gate, up = grouped_linear(rows, w1, ends), grouped_linear(rows, w3, ends)
    return checkpoint(project, gate, up, row_weights, use_reentrant=False, preserve_rng_state=False)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix of [groups, outputs, inputs], as one operation."""
    weight = weight.to(rows.dtype)
    groups, outputs, inputs = weight.shape
    if not len(rows):  # a GPU's kernel needs some memory to point at
        return (rows.view(groups, 0, inputs) @ weight.mT).view(0, outputs)
    more_outputs, more_inputs = _padding(weight, rows.dtype)
    if not (more_outputs or more_inputs):
        return F.grouped_mm(rows, weight.mT, offs=ends)
    padded = F.pad(weight, (0, more_inputs, 0, more_outputs))
    return F.grouped_mm(F.pad(rows, (0, more_inputs)), padded.mT, offs=ends)[:, :outputs]


def _padding(weight: Tensor, dtype: torch.dtype) -> list[int]:
    return [-size % (_ALIGNMENT_BYTES // dtype.itemsize) for size in weight.shape[1:]]


def _activation(gate: Tensor, up: Tensor, row_weights: Tensor) -> Tensor:
    """w2 is linear, so weighting its input weights its output, which backward then need not keep."""
    return F.silu(gate) * up * row_weights


def _activation_backward(gate: Tensor, up: Tensor, row_weights: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    """The activation again, the gradients of the gate and of up side by side, and that of the weights."""
    activation, backward = torch.func.vjp(_activation, gate, up, row_weights)  # type: ignore[misc]
    gate_gradient, up_gradient, weights_gradient = backward(gradient)
    return activation, torch.cat([gate_gradient, up_gradient], dim=1), weights_gradient


class FusedGroupedSwiGLU:
    """grouped_swiglu with compiled kernels. Its backward is one node, which a pipeline could not split."""

    def __init__(self, compiler: Callable[[Any], Any]) -> None:
        self.activation, self.activation_backward = compiler(_activation), compiler(_activation_backward)

    def __call__(self, rows: Tensor, row_weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, ends: Tensor) -> Tensor:
        if not len(rows) or any(_padding(w1, rows.dtype)):
            return grouped_swiglu(rows, row_weights, w1, w2, w3, ends)
        w1, w2, w3 = (weight.to(rows.dtype) for weight in (w1, w2, w3))
        with torch.no_grad():
            gate, up = grouped_linear(rows, w1, ends), grouped_linear(rows, w3, ends)
        return _FusedBackward.apply(self, *_SaveFirst.apply(rows, row_weights, w1, w2, w3, gate, up, ends))


class _SaveFirst(torch.autograd.Function):
    """Saves its inputs for the next node. That node's own save_for_backward would take effect only after its GEMM."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        aliases = tuple(tensor.detach() for tensor in tensors)
        constants = (alias for alias, tensor in zip(aliases, tensors, strict=True) if not tensor.requires_grad)
        ctx.mark_non_differentiable(*constants)
        return aliases

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


class _FusedBackward(torch.autograd.Function):
    """One kernel recomputes the activation and differentiates it, and one GEMM gives the rows' gradient."""

    @staticmethod
    def forward(ctx: Any, kernels: FusedGroupedSwiGLU, *tensors: Tensor) -> Tensor:
        _, row_weights, _, w2, _, gate, up, ends = tensors
        ctx.kernels, ctx.saving_node = kernels, next((each.grad_fn for each in tensors if each.grad_fn), None)
        return grouped_linear(kernels.activation(gate, up, row_weights), w2, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, row_weights, w1, w2, w3, gate, up, ends = ctx.saving_node.saved_tensors
        trains_w1, trains_w2, trains_w3 = ctx.needs_input_grad[3:6]
        with concatenating_in_place():
            activation, gate_and_up_gradient, weights_gradient = ctx.kernels.activation_backward(
                gate, up, row_weights, F.grouped_mm(gradient, w2, offs=ends)
            )
        gate_gradient, up_gradient = gate_and_up_gradient.chunk(2, dim=1)
        w2_gradient = F.grouped_mm(gradient.T, activation, offs=ends) if trains_w2 else None
        del activation
        w1_gradient = F.grouped_mm(gate_gradient.T, rows, offs=ends) if trains_w1 else None
        w3_gradient = F.grouped_mm(up_gradient.T, rows, offs=ends) if trains_w3 else None
        rows_gradient = F.grouped_mm(gate_and_up_gradient, torch.cat([w1, w3], dim=1), offs=ends)
        return None, rows_gradient, weights_gradient, w1_gradient, w2_gradient, w3_gradient, None, None, None
