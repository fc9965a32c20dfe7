"""Llama's block: RMSNorm, grouped-query attention with RoPE, and SwiGLU."""

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from torchtitan.models.attention import Attend
from torchtitan.models.decoder import Decoder
from torchtitan.models.init import Normal
from torchtitan.models.layers import Linear, RMSNorm, swiglu
from torchtitan.models.llama.tensor_plan import block_plan
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.wq = Linear(shape.dim, shape.dim)
        self.wk = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wv = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wo = Linear(shape.dim, shape.dim)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        heads = (-1, self.head_dim)  # the count is inferred, as a rank may hold only some heads
        queries = rotate(self.wq(x).unflatten(-1, heads), rotations)
        keys = rotate(self.wk(x).unflatten(-1, heads), rotations)
        values = self.wv(x).unflatten(-1, heads)
        return self.wo(attend(queries, keys, values).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.w1 = Linear(shape.dim, shape.ffn_hidden_dim)
        self.w2 = Linear(shape.ffn_hidden_dim, shape.dim)
        self.w3 = Linear(shape.dim, shape.ffn_hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        return swiglu(self.w1(x), self.w3(x), self.w2)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotations, attend)
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(Decoder):
    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def block_init(self, layer: int, name: str) -> Normal | float:
        if name.endswith("norm.weight"):
            return 1.0
        shrinks_with_depth = name.endswith(("wo.weight", "w2.weight", "w3.weight"))
        return Normal(0.02 / (2 * (layer + 1)) ** 0.5 if shrinks_with_depth else 0.02, limit=2.0)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan()
