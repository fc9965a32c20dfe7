"""A custom model, as in GPT-J: LayerNorm, with attention and a GELU feed-forward in parallel.

torchtitan train --experimental.custom_import examples/parallel_gpt.py --model.name parallel_gpt
"""

import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan import register_model
from torchtitan.models.attention import Attend
from torchtitan.models.decoder import Decoder
from torchtitan.models.init import Normal
from torchtitan.models.layers import Linear
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.heads = [shape.n_heads, shape.n_kv_heads, shape.n_kv_heads]  # of the queries, keys and values
        self.norm = nn.LayerNorm(shape.dim, eps=shape.norm_eps)
        self.qkv = Linear(shape.dim, sum(self.heads) * shape.head_dim)
        self.out = Linear(shape.n_heads * shape.head_dim, shape.dim)
        self.up = Linear(shape.dim, shape.ffn_hidden_dim)
        self.down = Linear(shape.ffn_hidden_dim, shape.dim)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        # x is [batch, seq, dim] in the compute dtype. Unlike our layers, nn.LayerNorm does not cast its weight to it.
        normed = self.norm(x.to(self.norm.weight.dtype)).to(x.dtype)
        # Each of q, k and v is [batch, seq, heads, head_dim].
        q, k, v = self.qkv(normed).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)
        attended = attend(rotate(q, rotations), rotate(k, rotations), v).flatten(2)  # [batch, seq, n_heads * head_dim]
        return x + self.out(attended) + self.down(F.gelu(self.up(normed)))


class ParallelGPT(Decoder):
    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def block_init(self, layer: int, name: str) -> Normal | float:
        return {"norm.weight": 1.0, "norm.bias": 0.0}.get(name, Normal(0.02))


register_model("parallel_gpt", ParallelGPT, {"debugmodel": {"dim": 256, "n_layers": 4, "n_heads": 8}})
