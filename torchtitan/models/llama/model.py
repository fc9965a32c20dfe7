"""Llama's block, which other families share: RMSNorm, grouped-query attention with RoPE, and SwiGLU."""

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from torchtitan.models.attention import Attend
from torchtitan.models.decoder import Decoder
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.init import InitialValue, Normal
from torchtitan.models.layers import Linear, RMSNorm, swiglu
from torchtitan.models.llama.family import LlamaFormat
from torchtitan.models.llama.tensor_plan import block_plan
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape


class Attention(nn.Module):
    def __init__(self, shape: Shape, *, qkv_bias: bool = False, qk_norm: bool = False) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.wq = Linear(shape.dim, shape.n_heads * shape.head_dim, qkv_bias)
        self.wk = Linear(shape.dim, shape.n_kv_heads * shape.head_dim, qkv_bias)
        self.wv = Linear(shape.dim, shape.n_kv_heads * shape.head_dim, qkv_bias)
        self.wo = Linear(shape.n_heads * shape.head_dim, shape.dim)
        self.q_norm = RMSNorm(shape.head_dim, eps=shape.norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, eps=shape.norm_eps) if qk_norm else None

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        heads = (-1, self.head_dim)  # the count is inferred, as a rank may hold only some heads
        queries = _norm_and_rotate(self.wq(x).unflatten(-1, heads), self.q_norm, rotations)
        keys = _norm_and_rotate(self.wk(x).unflatten(-1, heads), self.k_norm, rotations)
        values = self.wv(x).unflatten(-1, heads)
        return self.wo(attend(queries, keys, values).flatten(2))


def _norm_and_rotate(heads: Tensor, norm: nn.Module | None, rotations: Tensor) -> Tensor:
    return rotate(heads if norm is None else norm(heads), rotations)


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.w1 = Linear(shape.dim, shape.ffn_hidden_dim)
        self.w2 = Linear(shape.ffn_hidden_dim, shape.dim)
        self.w3 = Linear(shape.dim, shape.ffn_hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        return swiglu(self.w1(x), self.w3(x), self.w2)


class Block(nn.Module):
    def __init__(self, shape: Shape, *, qkv_bias: bool = False, qk_norm: bool = False) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape, qkv_bias=qkv_bias, qk_norm=qk_norm)
        self.ffn_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotations, attend)
        return x + self.feed_forward(self.ffn_norm(x))


def matrix_init(layer: int, name: str) -> Normal:
    shrinks_with_depth = name.endswith(("wo.weight", "w2.weight", "w3.weight"))
    return Normal(0.02 / (2 * (layer + 1)) ** 0.5 if shrinks_with_depth else 0.02, limit=2.0)


class Llama(Decoder):
    hugging_face: type[HuggingFaceFormat] | None = LlamaFormat

    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def block_init(self, layer: int, name: str) -> InitialValue:
        if name.endswith("norm.weight"):
            return 1.0
        if name.endswith(("wq.bias", "wk.bias", "wv.bias")):
            return 0.0
        if not name.endswith(".weight") or self.layers[str(layer)].state_dict(keep_vars=True)[name].ndim != 2:
            return super().block_init(layer, name)
        return matrix_init(layer, name)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan()
