"""A GPT in the style of the nanoGPT speedruns. Compared with Llama, it has:

- a ReLU² feed-forward, and queries and keys that are normalized;
- value embeddings: each block adds an embedding of the token to its attention's values;
- an embedding shortcut: each block mixes the first hidden state into its input;
- soft-capped logits, and output projections that start at zero.

torchtitan train --experimental.custom_import examples/speedrun.py --model.name speedrun --optimizer.name Muon
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from torchtitan import carry, register_model
from torchtitan.models.attention import Attend
from torchtitan.models.carried import Carrying
from torchtitan.models.decoder import Decoder
from torchtitan.models.init import InitialValue, Normal
from torchtitan.models.layers import Linear
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape, model_key

QUERY_GAIN = 2.0  # without it, normalized queries and keys could not attend sharply


@dataclass(frozen=True)
class SpeedrunShape(Shape):
    rope_theta: float = 10_000.0
    rope_scaling: float = 1.0
    logit_cap: float = model_key(15.0, "The soft cap of the logits.", gt=0)

    def flops_per_token(self, parameters: int, seq_len: int) -> int:
        value_embeddings = self.n_layers * self.vocab_size * self.n_kv_heads * self.head_dim
        return super().flops_per_token(parameters - value_embeddings, seq_len)  # a lookup is not a matmul


def normalize(x: Tensor, shape: Shape) -> Tensor:
    """RMSNorm without a weight."""
    return F.rms_norm(x, (x.shape[-1],), eps=shape.norm_eps)


class Scale(nn.Module):
    """A learned factor for each channel."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(dim))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.wq = Linear(shape.dim, shape.n_heads * shape.head_dim)
        self.wk = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wv = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wo = Linear(shape.n_heads * shape.head_dim, shape.dim)
        self.value_embeddings = nn.Embedding(shape.vocab_size, shape.n_kv_heads * shape.head_dim)
        self.value_gate = Linear(shape.dim, shape.n_kv_heads)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend, tokens: Tensor) -> Tensor:
        # Each is [batch, seq, heads, head_dim]. A tensor-parallel rank holds only some of the heads.
        heads = (-1, self.shape.head_dim)
        queries = normalize(self.wq(x).unflatten(-1, heads), self.shape)
        keys = normalize(self.wk(x).unflatten(-1, heads), self.shape)
        values = self.wv(x).unflatten(-1, heads)
        token_values = self.value_embeddings(tokens).to(x.dtype).unflatten(-1, heads)

        gate = 2 * self.value_gate(x).sigmoid()  # [batch, seq, heads], which starts at 1
        values = values + gate[..., None] * token_values
        scale = QUERY_GAIN * self.shape.head_dim**-0.5
        output = attend(rotate(queries, rotations), rotate(keys, rotations), values, scale=scale)
        return self.wo(output.flatten(2))  # [batch, seq, dim]


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.residual_scale = Scale(shape.dim)
        self.shortcut_scale = Scale(shape.dim)
        self.attention = Attention(shape)
        self.up = Linear(shape.dim, shape.ffn_hidden_dim)
        self.down = Linear(shape.ffn_hidden_dim, shape.dim)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Naming `tokens` and `embedded` here is what makes the model pass them, on any pipeline stage."""
        x = self.residual_scale(x) + self.shortcut_scale(embedded)  # [batch, seq, dim]
        x = x + self.attention(normalize(x, self.shape), rotations, attend, tokens)
        return x + self.down(F.relu(self.up(normalize(x, self.shape))).square())


class Speedrun(Decoder):
    shape: SpeedrunShape
    shape_type = SpeedrunShape

    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def carried_widths(self) -> dict[str, int]:
        return {"embedded": self.shape.dim}

    def transform_embeddings(self, x: Tensor, tokens: Tensor) -> Carrying:
        x = normalize(x, self.shape)
        return carry(x, embedded=x)

    def transform_logits(self, logits: Tensor) -> Tensor:
        return self.shape.logit_cap * torch.tanh(logits / self.shape.logit_cap)

    def initial_value(self, name: str) -> InitialValue:
        return 0.0 if name == "output.weight" else super().initial_value(name)

    def block_init(self, layer: int, name: str) -> InitialValue:
        exceptions = {
            "residual_scale.weight": 1.0,
            "shortcut_scale.weight": 0.1,
            "attention.value_embeddings.weight": Normal(1.0),
            "attention.value_gate.weight": 0.0,
            "attention.wo.weight": 0.0,
            "down.weight": 0.0,
        }
        return exceptions.get(name, Normal(self.shape.dim**-0.5))

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        by_sequence = Shard(1)  # a block's hidden states and token ids are sharded along the sequence
        return {
            "residual_scale": SequenceParallel(use_local_output=True),
            "shortcut_scale": SequenceParallel(use_local_output=True),
            "attention": PrepareModuleInput(
                input_layouts=(by_sequence, None, None, by_sequence),
                desired_input_layouts=(Replicate(), None, None, Replicate()),
            ),
            "attention.wq": ColwiseParallel(),
            "attention.wk": ColwiseParallel(),
            "attention.wv": ColwiseParallel(),
            "attention.value_embeddings": ColwiseParallel(),
            "attention.value_gate": ColwiseParallel(),
            "attention.wo": RowwiseParallel(output_layouts=by_sequence),
            "up": ColwiseParallel(input_layouts=by_sequence, use_local_output=False),  # allows uneven shards
            "down": RowwiseParallel(output_layouts=by_sequence),
        }


register_model("speedrun", Speedrun, {"debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 4}})
