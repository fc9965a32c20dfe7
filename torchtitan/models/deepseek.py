"""DeepSeek-V3: multi-head latent attention (MLA), shared experts, and sigmoid routing that a bias keeps balanced.

It is `moe.py`'s model with another attention and another router. Its sizes are in `families/deepseek_v3.py`.
"""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from torchtitan.models.attention import Attend
from torchtitan.models.experts import Router, Routing
from torchtitan.models.families import deepseek_v3
from torchtitan.models.families.deepseek_v3 import DeepSeekV3Shape
from torchtitan.models.init import InitialValue
from torchtitan.models.layers import Linear, Replicated, RMSNorm
from torchtitan.models.loss_terms import BlockOutput
from torchtitan.models.moe import MixtureOfExperts, SparseBlock, SparseLlama
from torchtitan.models.rope import rotate, yarn_mscale
from torchtitan.models.transformer import FeedForward

_LATENT_NORM_EPS = 1e-6  # whatever model.norm_eps is, as in transformers


class LatentAttention(nn.Module):
    """Computes keys and values, and with `q_lora_rank` also queries, from a small latent vector for each token.

    A query or key head is [channels without RoPE, channels with RoPE]. All heads share the keys' second part.
    """

    def __init__(self, shape: DeepSeekV3Shape) -> None:
        super().__init__()
        self.shape = shape
        self.scale = shape.head_dim**-0.5 * yarn_mscale(shape, shape.yarn_mscale_all_dim) ** 2
        if shape.q_lora_rank:
            self.wq_a = Linear(shape.dim, shape.q_lora_rank)
            self.q_norm = RMSNorm(shape.q_lora_rank, eps=_LATENT_NORM_EPS)
            self.wq_b = Linear(shape.q_lora_rank, shape.n_heads * shape.head_dim)
        else:
            self.wq = Linear(shape.dim, shape.n_heads * shape.head_dim)
        self.wkv_a = Linear(shape.dim, shape.kv_lora_rank + shape.qk_rope_head_dim)
        self.kv_norm = RMSNorm(shape.kv_lora_rank, eps=_LATENT_NORM_EPS)
        self.wkv_b = Linear(shape.kv_lora_rank, shape.n_heads * (shape.qk_nope_head_dim + shape.v_head_dim))
        self.shared_key = nn.Identity()  # where tensor parallelism all-gathers the part that the heads share
        self.wo = Linear(shape.n_heads * shape.v_head_dim, shape.dim)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        shape = self.shape
        nope, rope = shape.qk_nope_head_dim, shape.qk_rope_head_dim

        queries = self.wq_b(self.q_norm(self.wq_a(x))) if shape.q_lora_rank else self.wq(x)
        # The number of heads is inferred, because a tensor-parallel rank holds only some of them.
        q_nope, q_rope = queries.unflatten(-1, (-1, nope + rope)).split([nope, rope], -1)
        queries = torch.cat([q_nope, self._rotate(q_rope, rotations)], -1)  # [batch, seq, n_heads, nope + rope]

        latent, k_rope = self.wkv_a(x).split([shape.kv_lora_rank, rope], -1)
        k_rope = self._rotate(self.shared_key(k_rope)[:, :, None], rotations)  # [batch, seq, 1, rope]
        heads = self.wkv_b(self.kv_norm(latent)).unflatten(-1, (-1, nope + shape.v_head_dim))
        k_nope, values = heads.split([nope, shape.v_head_dim], -1)
        keys = torch.cat([k_nope, k_rope.expand_as(q_rope)], -1)  # [batch, seq, n_heads, nope + rope]

        output = attend(queries, keys, values, scale=self.scale)  # [batch, seq, n_heads, v_head_dim]
        return self.wo(output.flatten(2))

    def _rotate(self, heads: Tensor, rotations: Tensor) -> Tensor:
        if not self.shape.rope_interleave:  # queries and keys are reordered alike, so their products are unchanged
            heads = heads.unflatten(-1, (2, -1)).mT.flatten(-2)
        # A slice may start at an odd offset, where it cannot be viewed as complex numbers.
        return rotate(heads.clone(memory_format=torch.contiguous_format), rotations)


class SigmoidRouter(Router):
    """Chooses experts by their sigmoid score plus a bias, within the best groups, and weights them without the bias."""

    expert_bias: Tensor

    def __init__(self, shape: DeepSeekV3Shape) -> None:
        super().__init__(shape.dim, shape.n_experts, shape.n_active_experts, normalize=shape.normalize_top_k)
        self.shape = shape
        self.register_buffer("expert_bias", torch.empty(shape.n_experts))

    def forward(self, x: Tensor) -> Routing:
        logits = self.logits(x)
        scores = logits.sigmoid()  # [batch, seq, n_experts]
        choices = self._in_best_groups(scores.detach() + self.expert_bias).topk(self.n_active).indices
        weights = scores.gather(-1, choices)  # [batch, seq, k]
        if self.normalize:
            weights = _normalized(weights)
        return Routing(logits, _normalized(scores), choices, (weights * self.shape.routed_scaling_factor).to(x.dtype))

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """Sets the scores outside each token's `topk_group` best groups to -inf."""
        if self.shape.topk_group == self.shape.n_group:
            return scores
        groups = scores.unflatten(-1, (self.shape.n_group, -1))  # [batch, seq, n_group, experts in a group]
        group_scores = groups.topk(2).values.sum(-1)  # [batch, seq, n_group]
        best = group_scores.topk(self.shape.topk_group).indices
        penalties = torch.full_like(group_scores, -torch.inf).scatter(-1, best, 0.0)
        return (groups + penalties[..., None]).flatten(-2)

    def end_step(self, counts: Tensor) -> None:
        """Raises the bias of each expert that got fewer tokens than the mean, and lowers it for those that got more."""
        super().end_step(counts)
        directions = (counts.mean() - counts).sign().to(self.expert_bias, non_blocking=True)
        self.expert_bias.add_(directions, alpha=self.shape.router_bias_rate)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class SharedAndRoutedExperts(MixtureOfExperts):
    """Every token also goes through the shared experts, which are one feed-forward network of their total width."""

    def __init__(self, shape: DeepSeekV3Shape) -> None:
        super().__init__(shape)
        self.router = SigmoidRouter(shape)
        width = shape.n_shared_experts * shape.expert_hidden_dim
        self.shared_experts = FeedForward(shape, width) if width else None

    def forward(self, x: Tensor) -> BlockOutput:
        if self.shared_experts is None:
            return super().forward(x)
        # The routed experts come last, so that activation checkpointing can stop before their last GEMM.
        shared = self.shared_experts(x)
        routed, terms, choices = super().forward(x)
        return BlockOutput(routed + shared, terms, choices)


class DeepSeekV3(SparseLlama, family=deepseek_v3.FAMILY):
    shape: DeepSeekV3Shape

    def make_layer(self, layer: int) -> nn.Module:
        block = super().make_layer(layer)
        block.attention = LatentAttention(self.shape)
        if isinstance(block, SparseBlock):
            block.moe = SharedAndRoutedExperts(self.shape)
        return block

    def block_init(self, layer: int, name: str) -> InitialValue:
        return 0.0 if name == "moe.router.expert_bias" else super().block_init(layer, name)

    def materialize(self, device: torch.device, seed: int | None, buffer_device: torch.device | None = None) -> None:
        """Keeps the routing bias in float32 whatever the weights' dtype is, as bfloat16 would round its steps away."""
        for module in self.modules():
            if isinstance(module, SigmoidRouter):
                module.expert_bias = module.expert_bias.float()
        super().materialize(device, seed, buffer_device)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        """A rank computes the latent vectors of its own positions. They are all-gathered for its shard of the heads."""
        plan = {name: style for name, style in super().block_tensor_plan().items() if not name.startswith("attention")}
        plan |= {
            "attention_norm": SequenceParallel(use_local_output=True),
            "attention.wkv_a": Replicated(),
            "attention.kv_norm": Replicated(),
            "attention.wkv_b": ColwiseParallel(input_layouts=Shard(1)),
            "attention.shared_key": _GatherSequence(),
            "attention.wo": RowwiseParallel(output_layouts=Shard(1)),
        }
        if not self.shape.q_lora_rank:
            return plan | {"attention.wq": ColwiseParallel(input_layouts=Shard(1))}
        return plan | {
            "attention.wq_a": Replicated(),
            "attention.q_norm": Replicated(),
            "attention.wq_b": ColwiseParallel(input_layouts=Shard(1)),
        }

    def layer_tensor_plan(self, layer: int) -> dict[str, ParallelStyle]:
        """Like the routed experts, the shared ones work on each rank's own positions, with no communication."""
        plan = super().layer_tensor_plan(layer)
        if layer in self.shape.dense_layers or not self.shape.n_shared_experts:
            return plan
        return plan | {"moe.shared_experts": Replicated()}


class _GatherSequence(ParallelStyle):
    """All-gathers a module's output along the sequence. Each rank uses it for other heads, so gradients are summed."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def gather(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            whole = DTensor.from_local(output.contiguous(), device_mesh, [Shard(1)]).redistribute(None, [Replicate()])
            return whole.to_local(grad_placements=[Partial()])

        module.register_forward_hook(gather)
        return module
