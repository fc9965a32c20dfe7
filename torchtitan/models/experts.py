"""A mixture of experts: a router that chooses k experts for each token, and the experts' stacked SwiGLUs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan.distributed.shards import for_own_tokens
from torchtitan.models.grouped_swiglu import FusedGroupedSwiGLU, grouped_swiglu
from torchtitan.models.layers import linear_to_float32
from torchtitan.models.routing import Permutation, sum_rows


class Routing(NamedTuple):
    logits: Tensor  # [..., experts], in float32
    probabilities: Tensor
    choices: Tensor  # [..., k]
    weights: Tensor  # of the chosen experts' outputs


class Router(nn.Module):
    previous_counts: Tensor

    def __init__(self, dim: int, n_experts: int, n_active: int, *, normalize: bool) -> None:
        super().__init__()
        self.n_active, self.normalize = n_active, normalize
        self.weight = nn.Parameter(torch.empty(n_experts, dim))
        # Each expert's tokens in the last step that was applied, over the whole job.
        self.register_buffer("previous_counts", torch.empty(n_experts, dtype=torch.long))

    def forward(self, x: Tensor) -> Routing:
        logits = linear_to_float32(x, for_own_tokens(self.weight).to(x.dtype))
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(self.n_active)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return Routing(logits, probabilities, choices, weights.to(x.dtype))

    def balance_loss(self, routing: Routing) -> Tensor:
        """For each token, E · Σ share × probability.

        The shares are the previous step's. This microbatch's would make the loss depend on the layout.
        """
        counts = self.previous_counts.float()
        load = torch.where(counts.sum() > 0, counts / counts.mean(), 1)
        return (routing.probabilities * load).sum(-1)


class Experts(nn.Module):
    """One tensor holds all experts, so one that gets no token has a gradient of zero, not none."""

    def __init__(self, dim: int, hidden_dim: int, n_experts: int) -> None:
        super().__init__()
        self.n_experts = n_experts
        self.w1 = nn.Parameter(torch.empty(n_experts, hidden_dim, dim))
        self.w2 = nn.Parameter(torch.empty(n_experts, dim, hidden_dim))
        self.w3 = nn.Parameter(torch.empty(n_experts, hidden_dim, dim))
        # Expert parallelism sends the tokens to the ranks that hold their experts.
        self.dispatch: Callable[[Experts, Tensor, Tensor, Tensor], Tensor] = Experts.compute
        self.swiglu: Callable[..., Tensor] = grouped_swiglu
        self.sum_rows = sum_rows

    def compile_kernels(self, compiler: Callable[[Any], Any]) -> None:
        """The number of rows depends on the routing, so these are compiled apart from the block."""
        self.swiglu, self.sum_rows = FusedGroupedSwiGLU(compiler), compiler(sum_rows)

    @torch.compiler.disable  # the sizes depend on the routing
    def mix(self, x: Tensor, routing: Routing) -> Tensor:
        """The weighted sum of each token's chosen experts. It is not `forward`, which FSDP takes for its hooks."""
        tokens, choices, weights = (each.flatten(0, -2) for each in (x, routing.choices, routing.weights))
        return self.dispatch(self, tokens, choices, weights).view(x.shape)

    def compute(self, tokens: Tensor, choices: Tensor, weights: Tensor, n_assignments: int | None = None) -> Tensor:
        """The same for this rank's experts, with tokens [tokens, dim], and choices and weights [tokens, k].

        A choice that equals the number of this rank's experts is unused. `n_assignments` counts the others.
        """
        w1, w2, w3 = (for_own_tokens(weight) for weight in (self.w1, self.w2, self.w3))
        n_rows = choices.numel() if n_assignments is None else n_assignments
        by_expert = Permutation(choices, len(w1), n_rows, self.sum_rows)
        row_weights = weights.reshape(-1, 1).index_select(0, by_expert.slot_of_row)
        return by_expert.unpermute(self.swiglu(by_expert.permute(tokens), row_weights, w1, w2, w3, by_expert.ends))
