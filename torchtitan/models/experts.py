"""The layers of a mixture of experts: a top-k router, and SwiGLU experts that run as grouped GEMMs.

The experts' forward pass has three steps:

1. Permute: copy each token once for each of its k experts, and sort these *rows* by expert.
2. Compute: apply each expert to its rows, with one grouped GEMM for each of w1, w3 and w2.
3. Unpermute: sum the k output rows of each token.

`parallel/experts.py` adds expert parallelism by replacing `Experts.dispatch`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtitan._compat.compiler import fuse_cat_into_producers
from torchtitan.distributed.shards import to_local_with_partial_grad
from torchtitan.models.layers import linear_to_float32

_ALIGNMENT_BYTES = 16  # a grouped GEMM requires this of its operands' strides


class Routing(NamedTuple):
    logits: Tensor  # [batch, seq, n_experts], in float32
    probabilities: Tensor  # [batch, seq, n_experts], in float32
    choices: Tensor  # [batch, seq, k], the indices of each token's experts
    weights: Tensor  # [batch, seq, k], the weights of those experts' outputs


class Router(nn.Module):
    """Sends each token to the `n_active` experts with the highest softmax probability."""

    previous_counts: Tensor

    def __init__(self, dim: int, n_experts: int, n_active: int, *, normalize: bool) -> None:
        super().__init__()
        self.n_active = n_active
        self.normalize = normalize
        self.weight = nn.Parameter(torch.empty(n_experts, dim))
        # The tokens per expert, summed over all ranks, in the last step whose update was applied.
        self.register_buffer("previous_counts", torch.empty(n_experts, dtype=torch.long))

    def forward(self, x: Tensor) -> Routing:
        logits = self.logits(x)
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(self.n_active)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return Routing(logits, probabilities, choices, weights.to(x.dtype))

    def logits(self, x: Tensor) -> Tensor:
        """[batch, seq, n_experts], in float32."""
        return linear_to_float32(x, to_local_with_partial_grad(self.weight).to(x.dtype))

    def end_step(self, counts: Tensor) -> None:
        """Receives the tokens per expert [n_experts] of a step that was applied, summed over all ranks."""
        self.previous_counts.copy_(counts, non_blocking=True)

    def balance_loss(self, routing: Routing) -> Tensor:
        """The load-balancing loss of each token, [batch, seq]: n_experts × Σ (fraction of tokens × probability).

        The fractions are those of the previous step. Those of this microbatch would make the loss depend on the layout.
        """
        counts = self.previous_counts.float()
        relative_load = torch.where(counts.sum() > 0, counts / counts.mean(), 1)  # [n_experts]
        return (routing.probabilities * relative_load).sum(-1)


class Experts(nn.Module):
    """All experts' weights are stacked, so an expert that gets no tokens has a gradient of zeros instead of None."""

    def __init__(self, dim: int, hidden_dim: int, n_experts: int) -> None:
        super().__init__()
        self.n_experts = n_experts
        self.w1 = nn.Parameter(torch.empty(n_experts, hidden_dim, dim))  # the gate projection
        self.w2 = nn.Parameter(torch.empty(n_experts, dim, hidden_dim))  # the down projection
        self.w3 = nn.Parameter(torch.empty(n_experts, hidden_dim, dim))  # the up projection
        # Expert parallelism replaces this with a function that sends each token to the ranks that hold its experts.
        self.dispatch: Callable[[Experts, Tensor, Tensor, Tensor], Tensor] = Experts.compute
        self.swiglu: Callable[..., Tensor] = grouped_swiglu
        self.sum_rows = sum_rows

    def compile_kernels(self, compiler: Callable[[Any], Any]) -> None:
        """The number of rows depends on the routing, so these kernels are compiled separately from the block."""
        self.swiglu = FusedGroupedSwiGLU(compiler)
        self.sum_rows = compiler(sum_rows)

    @torch.compiler.disable  # tensor sizes depend on the routing
    def mix(self, x: Tensor, routing: Routing) -> Tensor:
        """Returns the weighted sum of the outputs of each token's experts, in the shape of x.

        This is not named `forward`, because FSDP replaces `forward` to run its hooks around the whole block.
        """
        tokens = x.flatten(0, -2)  # [tokens, dim]
        choices = routing.choices.flatten(0, -2)  # [tokens, k]
        weights = routing.weights.flatten(0, -2)  # [tokens, k]
        return self.dispatch(self, tokens, choices, weights).view(x.shape)

    def compute(self, tokens: Tensor, choices: Tensor, weights: Tensor, n_assignments: int | None = None) -> Tensor:
        """Applies this rank's experts to tokens [tokens, dim], given choices and weights [tokens, k].

        A choice that equals the number of local experts is ignored. `n_assignments` is the number of other choices.
        """
        w1, w2, w3 = (to_local_with_partial_grad(weight) for weight in (self.w1, self.w2, self.w3))
        n_rows = choices.numel() if n_assignments is None else n_assignments
        by_expert = Permutation(choices, len(w1), n_rows, self.sum_rows)
        row_weights = weights.reshape(-1, 1).index_select(0, by_expert.slot_of_row)  # [rows, 1]
        rows = self.swiglu(by_expert.permute(tokens), row_weights, w1, w2, w3, by_expert.ends)  # [rows, dim]
        return by_expert.unpermute(rows)


class Permutation:
    """Copies tokens to their destinations, which are experts or ranks, and sums the results. It needs no host sync.

    There is one row for each pair of a token and a destination, and the rows are sorted by destination.
    """

    def __init__(self, destinations: Tensor, n_destinations: int, n_rows: int, sum_rows: Callable[..., Tensor]) -> None:
        """`destinations` is [tokens, k]. `n_rows` of its slots are used, and the others hold `n_destinations`."""
        n_tokens, self.slots_per_token = destinations.shape
        device = destinations.device
        self.sum_rows = sum_rows

        sorted_destinations, sorted_slots = destinations.flatten().sort(stable=True)  # the unused slots come last
        self.destination_of_row = sorted_destinations[:n_rows]
        self.slot_of_row = sorted_slots[:n_rows]  # indexes the flattened `destinations`
        self.token_of_row = self.slot_of_row // self.slots_per_token
        # Where each destination's rows end, [n_destinations].
        all_destinations = torch.arange(n_destinations, device=device)
        self.ends = torch.searchsorted(self.destination_of_row, all_destinations, right=True, out_int32=True)
        # The rows of token t are rows_by_token[starts[t] : starts[t + 1]].
        sorted_tokens, self.rows_by_token = self.token_of_row.sort(stable=True)
        self.starts = torch.searchsorted(sorted_tokens, torch.arange(n_tokens + 1, device=device))

    def permute(self, tokens: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        return _Permute.apply(tokens, self)

    def unpermute(self, rows: Tensor) -> Tensor:
        """[rows, width] -> [tokens, width], by summing each token's rows."""
        return _Unpermute.apply(rows, self)


def sum_rows(source: Tensor, rows: Tensor, starts: Tensor, *, max_rows: int) -> Tensor:
    """For each token t, sums `source[rows[starts[t] : starts[t + 1]]]`. Every token has from 1 to `max_rows` rows."""
    if not torch.compiler.is_compiling():
        return F.embedding_bag(rows, source, starts, mode="sum", include_last_offset=True)
    # embedding_bag's CUDA kernel is slow. The compiler fuses this loop into one pass over the source.
    first, last = starts[:-1], starts[1:] - 1
    total = source[rows[first]].float()
    for offset in range(1, max_rows):
        row = rows[torch.minimum(first + offset, last)]
        exists = first + offset <= last
        total = total + source[row].where(exists[:, None], 0)
    return total.to(source.dtype)


# Each of these two is the backward of the other. Autograd's own backward would use atomic adds, which are not
# deterministic.
class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.save_for_backward(permutation.rows_by_token, permutation.starts)
        ctx.sum_rows = permutation.sum_rows
        ctx.max_rows = permutation.slots_per_token
        return tokens.index_select(0, permutation.token_of_row)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.sum_rows(gradient, *ctx.saved_tensors, max_rows=ctx.max_rows), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation) -> Tensor:
        # With save_for_backward, activation checkpointing would recompute the whole layer to get this index back.
        ctx.token_of_row = permutation.token_of_row
        indices = permutation.rows_by_token, permutation.starts
        return permutation.sum_rows(rows.detach(), *indices, max_rows=permutation.slots_per_token)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, ctx.token_of_row), None


def grouped_swiglu(rows: Tensor, row_weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, ends: Tensor) -> Tensor:
    """Applies each expert's SwiGLU to its rows [rows, dim], and scales the result by row_weights [rows, 1].

    `ends` [experts] says where each expert's rows end. All tensors for backward are saved before the last GEMM, so
    activation checkpointing of the block can stop recomputing there.
    """

    def down_projection(gate: Tensor, up: Tensor, row_weights: Tensor) -> Tensor:
        return grouped_linear(_activation(gate, up, row_weights), w2, ends)

    gate = grouped_linear(rows, w1, ends)  # [rows, hidden_dim]
    up = grouped_linear(rows, w3, ends)  # [rows, hidden_dim]
    return checkpoint(down_projection, gate, up, row_weights, use_reentrant=False, preserve_rng_state=False)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of rows [rows, in_features] by its matrix in weight [groups, out_features, in_features]."""
    weight = weight.to(rows.dtype)
    groups, out_features, in_features = weight.shape
    if not len(rows):  # the CUDA kernel does not accept an empty tensor
        return (rows.view(groups, 0, in_features) @ weight.mT).view(0, out_features)
    out_padding, in_padding = _padding(weight, rows.dtype)
    if not (out_padding or in_padding):
        return F.grouped_mm(rows, weight.mT, offs=ends)
    padded = F.pad(weight, (0, in_padding, 0, out_padding))
    return F.grouped_mm(F.pad(rows, (0, in_padding)), padded.mT, offs=ends)[:, :out_features]


def _padding(weight: Tensor, dtype: torch.dtype) -> list[int]:
    """How many elements to add to out_features and to in_features to align them."""
    return [-size % (_ALIGNMENT_BYTES // dtype.itemsize) for size in weight.shape[1:]]


def _activation(gate: Tensor, up: Tensor, row_weights: Tensor) -> Tensor:
    """Scaling the input of w2 is the same as scaling its output, and backward then does not need that output."""
    return F.silu(gate) * up * row_weights


def _activation_backward(gate: Tensor, up: Tensor, row_weights: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    """Returns the recomputed activation, the concatenated gradients of gate and up, and the gradient of row_weights."""
    activation, backward = torch.func.vjp(_activation, gate, up, row_weights)  # type: ignore[misc]
    gate_gradient, up_gradient, weights_gradient = backward(gradient)
    return activation, torch.cat([gate_gradient, up_gradient], dim=1), weights_gradient


class FusedGroupedSwiGLU:
    """`grouped_swiglu` with compiled kernels.

    Its backward is a single autograd node, which a zero-bubble pipeline cannot split into input and weight gradients.
    """

    def __init__(self, compiler: Callable[[Any], Any]) -> None:
        self.activation = compiler(_activation)
        self.activation_backward = compiler(_activation_backward)

    def __call__(self, rows: Tensor, row_weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, ends: Tensor) -> Tensor:
        if not len(rows) or any(_padding(w1, rows.dtype)):
            return grouped_swiglu(rows, row_weights, w1, w2, w3, ends)
        w1, w2, w3 = (weight.to(rows.dtype) for weight in (w1, w2, w3))
        with torch.no_grad():
            gate = grouped_linear(rows, w1, ends)
            up = grouped_linear(rows, w3, ends)
        return _FusedBackward.apply(self, *_SaveForNextNode.apply(rows, row_weights, w1, w2, w3, gate, up, ends))


class _SaveForNextNode(torch.autograd.Function):
    """An identity that saves its inputs for `_FusedBackward`.

    That node's own save_for_backward would take effect only after its GEMM, which recomputation would then repeat.
    """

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
    """In backward, one kernel recomputes and differentiates the activation, and one GEMM gives the input gradient."""

    @staticmethod
    def forward(ctx: Any, kernels: FusedGroupedSwiGLU, *tensors: Tensor) -> Tensor:
        _, row_weights, _, w2, _, gate, up, ends = tensors
        ctx.kernels = kernels
        ctx.saving_node = next((tensor.grad_fn for tensor in tensors if tensor.grad_fn), None)  # _SaveForNextNode
        return grouped_linear(kernels.activation(gate, up, row_weights), w2, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, row_weights, w1, w2, w3, gate, up, ends = ctx.saving_node.saved_tensors
        trains_w1, trains_w2, trains_w3 = ctx.needs_input_grad[3:6]
        with fuse_cat_into_producers():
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
