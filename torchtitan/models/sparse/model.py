"""Llama's block with a mixture of experts in place of the feed-forward."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ParallelStyle, SequenceParallel

from torchtitan.models.attention import Attend
from torchtitan.models.experts import Experts, Router
from torchtitan.models.init import InitialValue
from torchtitan.models.layers import RMSNorm
from torchtitan.models.llama.model import Attention, Block, Llama, matrix_init
from torchtitan.models.llama.tensor_plan import block_plan
from torchtitan.models.loss_terms import BlockOutput
from torchtitan.models.shape import Shape
from torchtitan.models.sparse.shape import SparseShape


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: SparseShape) -> None:
        super().__init__()
        self.shape = shape
        self.router = Router(shape.dim, shape.n_experts, shape.n_active_experts, normalize=shape.normalize_top_k)
        self.experts = Experts(shape.dim, shape.expert_hidden_dim, shape.n_experts)

    def forward(self, x: Tensor) -> BlockOutput:
        routing = self.router(x)
        # The losses come first. They save tensors, so after the experts they would make recomputation repeat those.
        terms = {}
        if coefficient := self.shape.balance_loss:
            terms["balance_loss"] = self.router.balance_loss(routing), coefficient
        if coefficient := self.shape.router_z_loss:
            terms["router_z_loss"] = routing.logits.logsumexp(-1).square(), coefficient
        return BlockOutput(self.experts.mix(x, routing), terms, routing.choices)


class SparseBlock(nn.Module):
    def __init__(self, shape: SparseShape, *, qk_norm: bool = False) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape, qk_norm=qk_norm)
        self.ffn_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.moe = MixtureOfExperts(shape)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> BlockOutput:
        x = x + self.attention(self.attention_norm(x), rotations, attend)
        mixed, terms, choices = self.moe(self.ffn_norm(x))
        return BlockOutput(x + mixed, terms, choices)


class SparseLlama(Llama):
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
        """A rank routes its own positions, so the experts see tensor-parallel ranks as data-parallel ones."""
        plan = self.block_tensor_plan()
        if layer in self.shape.dense_layers:
            return plan
        plan = {name: style for name, style in plan.items() if not name.startswith("feed_forward")}
        return plan | {"ffn_norm": SequenceParallel(use_local_output=True), "moe.router": _Replicated()}

    def reset_training_state(self) -> None:
        for router in (module for module in self.modules() if isinstance(module, Router)):
            router.previous_counts.zero_()

    def end_step(self, counts: Tensor, *, applied: bool) -> dict[str, float]:
        if applied:
            for layer, block in self.layers.items():
                for router in (module for module in block.modules() if isinstance(module, Router)):
                    router.previous_counts.copy_(counts[int(layer)], non_blocking=True)
        if not counts.any():
            return {}
        layers = self.shape.sparse_layers
        imbalances = (counts[layers].amax(1) / counts[layers].mean(1)).tolist()
        by_layer = {f"expert_imbalance/layers.{layer}": each for layer, each in zip(layers, imbalances, strict=True)}
        return {"expert_imbalance": max(imbalances), **by_layer}


class _Replicated(ParallelStyle):
    """Every rank has the weights whole. The module takes plain tensors, and its weights by `for_own_tokens`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(DTensor.from_local(weight.detach(), device_mesh, [Replicate()])))
        return module
