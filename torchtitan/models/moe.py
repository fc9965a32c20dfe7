"""The mixture-of-experts transformer: Llama's block with experts instead of the feed-forward, and its families.

The router and the experts themselves are in `experts.py`.
"""

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle, SequenceParallel

from torchtitan.models.attention import Attend
from torchtitan.models.experts import Experts, Router
from torchtitan.models.families import mixtral, qwen3_moe
from torchtitan.models.init import InitialValue
from torchtitan.models.layers import Replicated, RMSNorm
from torchtitan.models.loss_terms import BlockOutput
from torchtitan.models.shape import Shape, SparseShape
from torchtitan.models.transformer import Attention, Block, Llama, block_plan, matrix_init


class MixtureOfExperts(nn.Module):
    """Returns the experts' output together with the router's auxiliary losses and its choices."""

    def __init__(self, shape: SparseShape) -> None:
        super().__init__()
        self.shape = shape
        self.router = Router(shape.dim, shape.n_experts, shape.n_active_experts, normalize=shape.normalize_top_k)
        self.experts = Experts(shape.dim, shape.expert_hidden_dim, shape.n_experts)

    def forward(self, x: Tensor) -> BlockOutput:
        routing = self.router(x)
        # The losses save tensors for backward. If they came after the experts, activation checkpointing would have to
        # recompute all of the experts' work to get those tensors back.
        terms = {}  # each a loss [batch, seq] and its coefficient
        if coefficient := self.shape.balance_loss:
            terms["balance_loss"] = self.router.balance_loss(routing), coefficient
        if coefficient := self.shape.router_z_loss:
            terms["router_z_loss"] = routing.logits.logsumexp(-1).square(), coefficient
        output = self.experts.mix(x, routing)  # [batch, seq, dim]
        return BlockOutput(output, terms, routing.choices)


class SparseBlock(nn.Module):
    def __init__(self, shape: SparseShape, *, qk_norm: bool = False) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape, qk_norm=qk_norm)
        self.ffn_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.moe = MixtureOfExperts(shape)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> BlockOutput:
        x = x + self.attention(self.attention_norm(x), rotations, attend)  # [batch, seq, dim]
        output, terms, choices = self.moe(self.ffn_norm(x))
        return BlockOutput(x + output, terms, choices)


class SparseLlama(Llama):
    """The base class of the mixture-of-experts families."""

    shape: SparseShape
    shape_type: type[Shape] = SparseShape
    loss_term_names = ("balance_loss", "router_z_loss")
    qk_norm = False

    def make_layer(self, layer: int) -> nn.Module:
        block_type = Block if layer in self.shape.dense_layers else SparseBlock
        return block_type(self.shape, qk_norm=self.qk_norm)

    def block_init(self, layer: int, name: str) -> InitialValue:
        if name == "moe.router.previous_counts":
            return 0.0
        if name.startswith("moe.experts."):
            return matrix_init(layer, f"{name}.weight")
        return super().block_init(layer, name)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan(self.qk_norm)

    def layer_tensor_plan(self, layer: int) -> dict[str, ParallelStyle]:
        """Each rank routes its own shard of the sequence, so for the experts, TP acts as more data parallelism."""
        plan = self.block_tensor_plan()
        if layer in self.shape.dense_layers:
            return plan
        plan = {name: style for name, style in plan.items() if not name.startswith("feed_forward")}
        return plan | {"ffn_norm": SequenceParallel(use_local_output=True), "moe.router": Replicated()}

    def end_step(self, counts: Tensor, *, applied: bool) -> dict[str, float]:
        """Gives each router its tokens per expert, by which it balances the next step, and reports the imbalance."""
        if applied:
            for layer, block in self.layers.items():
                for router in _routers(block):
                    router.end_step(counts[int(layer)])
        if not counts.any():
            return {}
        layers = self.shape.sparse_layers
        imbalances = (counts[layers].amax(1) / counts[layers].mean(1)).tolist()  # the busiest expert over the mean
        metrics = {"expert_imbalance": max(imbalances)}
        for index, imbalance in zip(layers, imbalances, strict=True):
            metrics[f"expert_imbalance/layers.{index}"] = imbalance
        return metrics

    def reset_training_state(self) -> None:
        for router in _routers(self):
            router.previous_counts.zero_()


class Mixtral(SparseLlama, family=mixtral.FAMILY):
    pass


class Qwen3Moe(SparseLlama, family=qwen3_moe.FAMILY):
    qk_norm = True


def _routers(parent: nn.Module) -> list[Router]:
    return [module for module in parent.modules() if isinstance(module, Router)]
