"""A custom model with a tensor-parallel plan. It has a norm before and after each sublayer, and a ReLU² feed-forward.

torchtitan train --experimental.custom_import examples/sandwich.py --model.name sandwich
"""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from torchtitan import register_model
from torchtitan.models.attention import Attend
from torchtitan.models.decoder import Decoder
from torchtitan.models.init import Normal
from torchtitan.models.layers import Linear, RMSNorm
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        width = shape.n_heads * shape.head_dim
        self.norms = nn.ModuleList(RMSNorm(shape.dim, shape.norm_eps) for _ in range(4))
        self.wq, self.wo = Linear(shape.dim, width), Linear(width, shape.dim)
        self.wk, self.wv = (Linear(shape.dim, shape.n_kv_heads * shape.head_dim) for _ in range(2))
        self.up, self.down = Linear(shape.dim, shape.ffn_hidden_dim), Linear(shape.ffn_hidden_dim, shape.dim)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        normed = self.norms[0](x)
        # [batch, seq, heads, head_dim]. The number of heads is inferred, because a rank holds only some of them.
        q, k, v = (layer(normed).unflatten(-1, (-1, self.head_dim)) for layer in (self.wq, self.wk, self.wv))
        x = x + self.norms[1](self.wo(attend(rotate(q, rotations), rotate(k, rotations), v).flatten(2)))
        return x + self.norms[3](self.down(F.relu(self.up(self.norms[2](x))).square()))


class Sandwich(Decoder):
    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def block_init(self, layer: int, name: str) -> Normal | float:
        return 1.0 if name.startswith("norms.") else Normal(0.02)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        by_sequence = Shard(1)  # a block's input and output are sharded along the sequence
        return {
            **{f"norms.{index}": SequenceParallel(use_local_output=True) for index in range(4)},
            **{name: ColwiseParallel(input_layouts=by_sequence) for name in ("wq", "wk", "wv")},
            "up": ColwiseParallel(input_layouts=by_sequence, use_local_output=False),  # allows uneven shards
            **{name: RowwiseParallel(output_layouts=by_sequence) for name in ("wo", "down")},
        }


register_model("sandwich", Sandwich, {"debugmodel": {"dim": 256, "n_layers": 4, "n_heads": 8}})
