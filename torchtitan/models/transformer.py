"""The dense transformer: Llama's block and model, followed by the families that vary them.

`Decoder` supplies the embedding, the final norm, the output head and the loop over the blocks.
"""

from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from torchtitan.models.attention import Attend
from torchtitan.models.decoder import Decoder
from torchtitan.models.families import llama, mistral, qwen2, qwen3
from torchtitan.models.init import InitialValue, Normal
from torchtitan.models.layers import Linear, RMSNorm, swiglu
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape


class Attention(nn.Module):
    """Grouped-query attention with RoPE."""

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
        # The number of heads is inferred, because a tensor-parallel rank holds only some of them.
        heads = (-1, self.head_dim)

        queries = self.wq(x).unflatten(-1, heads)  # [batch, seq, n_heads, head_dim]
        if self.q_norm is not None:
            queries = self.q_norm(queries)
        queries = rotate(queries, rotations)

        keys = self.wk(x).unflatten(-1, heads)  # [batch, seq, n_kv_heads, head_dim]
        if self.k_norm is not None:
            keys = self.k_norm(keys)
        keys = rotate(keys, rotations)

        values = self.wv(x).unflatten(-1, heads)  # [batch, seq, n_kv_heads, head_dim]
        output = attend(queries, keys, values).flatten(2)  # [batch, seq, n_heads * head_dim]
        return self.wo(output)  # [batch, seq, dim]


class FeedForward(nn.Module):
    """SwiGLU: w2(silu(w1(x)) * w3(x))."""

    def __init__(self, shape: Shape, hidden_dim: int | None = None) -> None:
        super().__init__()
        hidden_dim = hidden_dim or shape.ffn_hidden_dim
        self.w1 = Linear(shape.dim, hidden_dim)  # the gate projection
        self.w2 = Linear(hidden_dim, shape.dim)  # the down projection
        self.w3 = Linear(shape.dim, hidden_dim)  # the up projection

    def forward(self, x: Tensor) -> Tensor:
        return swiglu(self.w1(x), self.w3(x), self.w2)


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, shape: Shape, *, qkv_bias: bool = False, qk_norm: bool = False) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape, qkv_bias=qkv_bias, qk_norm=qk_norm)
        self.ffn_norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotations, attend)  # [batch, seq, dim]
        return x + self.feed_forward(self.ffn_norm(x))


def matrix_init(layer: int, name: str) -> Normal:
    """A standard deviation of 0.02, which for wo, w2 and w3 is scaled down with the layer's depth."""
    is_depth_scaled = name.endswith(("wo.weight", "w2.weight", "w3.weight"))
    std = 0.02 / (2 * (layer + 1)) ** 0.5 if is_depth_scaled else 0.02
    return Normal(std, limit=2.0)


def block_plan(qk_norm: bool = False) -> dict[str, ParallelStyle]:
    """Megatron's tensor parallelism with sequence parallelism, for a `Block`.

    The norms work on a shard of the sequence. Attention and the feed-forward all-gather the sequence, compute a shard
    of the heads or hidden units, and reduce-scatter their output.
    """
    sequence_sharded = Shard(1)
    plan: dict[str, ParallelStyle] = {
        "attention_norm": SequenceParallel(),
        "attention": PrepareModuleInput(
            input_layouts=(sequence_sharded, None, None), desired_input_layouts=(Replicate(), None, None)
        ),
        "attention.wq": ColwiseParallel(),
        "attention.wk": ColwiseParallel(),
        "attention.wv": ColwiseParallel(),
        "attention.wo": RowwiseParallel(output_layouts=sequence_sharded),
        "ffn_norm": SequenceParallel(),
        "feed_forward": PrepareModuleInput(input_layouts=sequence_sharded, desired_input_layouts=Replicate()),
        # These outputs stay DTensors, which keep track of uneven shards if the degree does not divide the width.
        "feed_forward.w1": ColwiseParallel(use_local_output=False),
        "feed_forward.w3": ColwiseParallel(use_local_output=False),
        "feed_forward.w2": RowwiseParallel(output_layouts=sequence_sharded),
    }
    if qk_norm:
        # Each rank normalizes its own heads (dimension 2) with a replicated weight, whose gradient is then Partial.
        plan["attention.q_norm"] = SequenceParallel(sequence_dim=2, use_local_output=True)
        plan["attention.k_norm"] = SequenceParallel(sequence_dim=2, use_local_output=True)
    return plan


class Llama(Decoder, family=llama.FAMILY):
    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def block_init(self, layer: int, name: str) -> InitialValue:
        if name.endswith("norm.weight"):
            return 1.0
        if name.endswith(("wq.bias", "wk.bias", "wv.bias")):
            return 0.0
        if name.endswith(".weight") and self.layers[str(layer)].state_dict(keep_vars=True)[name].ndim == 2:
            return matrix_init(layer, name)
        return super().block_init(layer, name)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan()


class Mistral(Llama, family=mistral.FAMILY):
    """Has Llama's block. `Decoder.forward` applies the sliding window."""


class Qwen2(Llama, family=qwen2.FAMILY):
    def make_block(self) -> nn.Module:
        return Block(self.shape, qkv_bias=True)


class Qwen3(Llama, family=qwen3.FAMILY):
    def make_block(self) -> nn.Module:
        return Block(self.shape, qk_norm=True)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan(qk_norm=True)
