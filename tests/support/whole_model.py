"""One small family that uses everything a model can customize, and the same model as a plain function."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tests.support.reference import rope_angles
from torchtitan import add_loss, carry, register_model
from torchtitan.models.decoder import Decoder
from torchtitan.models.init import Normal
from torchtitan.models.layers import Linear, Replicated, RMSNorm, weight_for
from torchtitan.models.rope import rotate
from torchtitan.models.shape import Shape, model_key
from torchtitan.models.transformer import Llama

SKIP_WIDTH = 6


@dataclass(frozen=True)
class EverythingShape(Shape):
    v_dim: int = model_key(16, "The size of a value head.", gt=0)
    logit_cap: float = model_key(30.0, "The soft cap.", change="adjustable", gt=0)
    penalty: float = model_key(0.1, "The coefficient of the size loss.", change="training_only")
    local_layers: tuple[int, ...] = ()
    activation: Literal["tanh", "none"] = "tanh"

    @property
    def value_head_dim(self):
        return self.v_dim

    def rope_of(self, layer):
        return replace(self, rope_theta=50.0, rope_scaling=1.0) if layer in self.local_layers else self


class EverythingBlock(nn.Module):
    def __init__(self, shape, layer):
        super().__init__()
        self.shape, self.sets_skip = shape, layer % 2 == 0
        self.mix = nn.Parameter(torch.empty(3))  # has several uses, which a split backward must count once each
        self.norm = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.wq = Linear(shape.dim, shape.n_heads * shape.head_dim)
        self.wk = Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.wv = Linear(shape.dim, shape.n_kv_heads * shape.v_dim)
        self.table = nn.Embedding(shape.vocab_size, shape.n_kv_heads * shape.v_dim)
        self.wo = Linear(shape.n_heads * shape.v_dim, shape.dim)
        self.skip = Linear(shape.dim, SKIP_WIDTH) if self.sets_skip else Linear(SKIP_WIDTH, shape.dim)

    def forward(self, x, rotations, attend, tokens, x0, skip):
        mix = weight_for(x, self.mix)
        x = mix[0] * x + mix[1] * x0
        normed = self.norm(x)
        q, k = (rotate(w(normed).unflatten(-1, (-1, self.shape.head_dim)), rotations) for w in (self.wq, self.wk))
        v = (self.wv(normed) + self.table(tokens).to(x.dtype)).unflatten(-1, (-1, self.shape.v_dim))
        x = x + mix[2] * self.wo(attend(q, k, v, scale=0.4).flatten(2))
        output = carry(x, skip=self.skip(x) + skip) if self.sets_skip else x + self.skip(skip)
        return add_loss(output, "size", x.float().square().mean(-1), self.shape.penalty)


class Everything(Decoder):
    shape_type = EverythingShape
    loss_term_names = ("size",)

    def __init__(self, shape):
        super().__init__(shape)
        self.second_table = nn.Embedding(shape.vocab_size, shape.dim)
        self.last_mix = Linear(shape.dim, shape.dim)

    def make_layer(self, layer):
        return EverythingBlock(self.shape, layer)

    def carried_widths(self):
        return {"x0": self.shape.dim, "skip": SKIP_WIDTH}

    def transform_embeddings(self, x, tokens):
        return carry(x * 0.5, x0=x + self.second_table(tokens))

    def transform_hidden(self, x, carried):
        return x + self.last_mix(carried["x0"]) + carried["skip"].mean(-1, keepdim=True)

    def transform_logits(self, logits):
        if self.shape.activation == "none":
            return logits
        return self.shape.logit_cap * torch.tanh(logits / self.shape.logit_cap)

    def module_stages(self):
        return {"second_table": "tok_embeddings", "last_mix": "norm"}

    def tensor_plan(self):
        by_vocabulary = RowwiseParallel(input_layouts=Shard(1), output_layouts=Shard(1))
        return {"second_table": by_vocabulary, "last_mix": Replicated()}

    def block_tensor_plan(self):
        plan = {name: ColwiseParallel(input_layouts=Shard(1)) for name in ("wq", "wk", "wv", "table")}
        return {"": Replicated(), **plan, "wo": RowwiseParallel(output_layouts=Shard(1))}

    def block_init(self, layer, name):
        return {"mix": torch.tensor([0.9, 0.2, 0.7]), "norm.weight": 1.0}.get(name, Normal(0.1))

    def initial_value(self, name):
        return Normal(0.1) if name.startswith(("second_table", "last_mix")) else super().initial_value(name)


def everything_logits(weights, tokens, shape, end_token=None):
    """Returns the logits and the sum of the blocks' size terms."""

    def norm(x, name):
        return x * (x.pow(2).mean(-1, keepdim=True) + shape.norm_eps).rsqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x, size):
        x = x.unflatten(-1, (-1, size)).transpose(1, 2)
        return x.repeat_interleave(shape.n_heads // x.shape[1], 1)

    def turn(x, angles):
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.cat([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1)

    rows, length = tokens.shape
    hidden = torch.ones(rows, 1, length, length).triu(1).bool()
    if end_token is not None:
        for row, end in (tokens == end_token).nonzero().tolist():
            hidden[row, :, end + 1 :, : end + 1] = True
    embedded = weights["tok_embeddings.weight"][tokens]
    x, x0, skip, size = embedded / 2, embedded + weights["second_table.weight"][tokens], 0, 0
    for layer in range(shape.n_layers):
        at = f"layers.{layer}"
        angles = rope_angles(length, shape.head_dim, *((50, 1) if layer in shape.local_layers else (500_000, 8)))
        mix = weights[f"{at}.mix"]
        x = mix[0] * x + mix[1] * x0
        normed = norm(x, f"{at}.norm")
        q, k = (turn(heads(linear(normed, f"{at}.w{p}"), shape.head_dim), angles) for p in "qk")
        v = heads(linear(normed, f"{at}.wv") + weights[f"{at}.table.weight"][tokens], shape.v_dim)
        scores = (0.4 * q @ k.transpose(2, 3)).masked_fill(hidden, -math.inf)
        x = x + mix[2] * linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), f"{at}.wo")
        size = size + x.square().mean()
        if layer % 2 == 0:
            skip = skip + linear(x, f"{at}.skip")
        else:
            x = x + linear(skip, f"{at}.skip")
    x = x + linear(x0, "last_mix") + skip.mean(-1, keepdim=True)
    logits = linear(norm(x, "norm"), "output")
    return shape.logit_cap * (logits / shape.logit_cap).tanh(), size


def plain_loop(initial, batches, shape, max_norm, end_token=None):
    """Each step's loss and gradient norm, and the first gradients, at a constant learning rate."""
    weights = {name: weight.clone().requires_grad_() for name, weight in initial.items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0.1)
    losses, norms, first = [], [], None
    for inputs, labels in batches:
        logits, size = everything_logits(weights, inputs, shape, end_token)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        (loss + 0.01 * logits.logsumexp(-1).square().mean() + shape.penalty * size).backward()
        first = first or {name: weight.grad.clone() for name, weight in weights.items()}
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), max_norm).item())
        losses.append(loss.item())
        optimizer.step()
    return losses, norms, first


@dataclass(frozen=True)
class GatedShape(Shape):
    gate_rank: int = 2


class Gated(Llama):
    """Llama with two more weights, of which one starts at zero."""

    shape_type = GatedShape

    def __init__(self, shape):
        super().__init__(shape)
        self.gate = nn.Sequential(Linear(shape.dim, shape.gate_rank), Linear(shape.gate_rank, shape.dim))

    def transform_hidden(self, x, carried):
        return x + self.gate(x)

    def module_stages(self):
        return {"gate": "norm"}

    def tensor_plan(self):
        return {"gate": Replicated()}

    def initial_value(self, name):
        return (
            {"gate.0.weight": Normal(0.1), "gate.1.weight": 0.0}.get(name)
            if "gate" in name
            else super().initial_value(name)
        )


class Renamed(Llama):
    pass


class Hooked(Llama):
    def __init__(self, shape):
        super().__init__(shape)
        self.output.register_forward_hook(lambda module, inputs, logits: logits / 4)


class Ungathered(Everything):
    def block_tensor_plan(self):
        return super().block_tensor_plan() | {"table": ColwiseParallel()}


class Unplanned(Everything):
    def tensor_plan(self):
        return {"last_mix": Replicated()}


FLAVORS = {"debugmodel": {"dim": 32, "n_layers": 2, "n_heads": 2}}
register_model("everything", Everything, FLAVORS)
register_model("gated", Gated, FLAVORS)
register_model("renamed", Renamed, FLAVORS)
for faulty in (Hooked, Ungathered, Unplanned):
    register_model(faulty.__name__, faulty, FLAVORS)
