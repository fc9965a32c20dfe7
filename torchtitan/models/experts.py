"""A mixture of experts: a router that chooses k experts for each token, and the experts' stacked SwiGLUs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtitan.distributed.shards import for_own_tokens
from torchtitan.models.routing import ByExpert

_ALIGNMENT_BYTES = 16  # of the strides of a grouped product's operands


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
        logits = F.linear(x, for_own_tokens(self.weight).to(x.dtype)).float()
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
        # Expert parallelism sends the rows to the ranks that hold their experts.
        self.dispatch: Callable[[Experts, Tensor, Tensor, Tensor], Tensor] = Experts.compute

    @torch.compiler.disable  # the sizes depend on the routing
    def mix(self, x: Tensor, routing: Routing) -> Tensor:
        """The weighted sum of each token's chosen experts. It is not `forward`, which FSDP takes for its hooks."""
        by_expert = ByExpert(routing.choices.flatten(0, -2), self.n_experts)
        weights = routing.weights.reshape(-1, 1)[by_expert.order]
        outputs = self.dispatch(self, by_expert.spread(x.flatten(0, -2)), weights, by_expert.ends)
        return by_expert.collect(outputs).view(x.shape)

    def compute(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """For rows that are sorted by this rank's experts. `ends` says where each expert's rows end."""
        w1, w2, w3 = (for_own_tokens(weight).to(rows.dtype) for weight in (self.w1, self.w2, self.w3))
        ends = ends.int()

        def project(gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
            # w2 is linear, so weighting its input weights its output, which backward then need not keep.
            return grouped_linear(F.silu(gate) * up * weights, w2, ends)

        gate, up = grouped_linear(rows, w1, ends), grouped_linear(rows, w3, ends)
        return checkpoint(project, gate, up, weights, use_reentrant=False, preserve_rng_state=False)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix of [groups, outputs, inputs], as one operation."""
    groups, outputs, inputs = weight.shape
    if not len(rows):  # a GPU's kernel needs some memory to point at
        return (rows.view(groups, 0, inputs) @ weight.mT).view(0, outputs)
    more_outputs, more_inputs = (-size % (_ALIGNMENT_BYTES // rows.element_size()) for size in (outputs, inputs))
    if not (more_outputs or more_inputs):
        return F.grouped_mm(rows, weight.mT, offs=ends)
    padded = F.pad(weight, (0, more_inputs, 0, more_outputs))
    return F.grouped_mm(F.pad(rows, (0, more_inputs)), padded.mT, offs=ends)[:, :outputs]
