"""Gemma 3's text model, with Hugging Face import and export.

torchtitan train --experimental.custom_import examples/gemma3.py --model.name gemma3 --model.flavor auto \\
    --model.hf_assets_path google/gemma-3-270m --checkpoint.initial_load_in_hf
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle, SequenceParallel

from torchtitan import register_model
from torchtitan.errors import UserError
from torchtitan.models.attention import Attend
from torchtitan.models.decoder import Decoder
from torchtitan.models.hugging_face import HuggingFaceFormat, read_positive_int, read_sliding_window
from torchtitan.models.init import InitialValue, Normal
from torchtitan.models.mup import WeightClass
from torchtitan.models.shape import Shape, model_key
from torchtitan.models.transformer import Attention, FeedForward, block_plan

FULL, SLIDING = "full_attention", "sliding_attention"  # the layer types of config.json


@dataclass(frozen=True)
class GemmaShape(Shape):
    norm_eps: float = 1e-6
    rope_theta: float = 1_000_000.0
    rope_scaling: float = 1.0
    tie_embeddings: bool = True
    local_rope_theta: float = model_key(10_000.0, "RoPE's base in sliding-window layers.", gt=0, change="adjustable")
    query_pre_attn_scalar: int = model_key(256, "Attention scores are divided by its square root.", gt=0)
    logit_cap: float = model_key(0.0, "The soft cap of the logits. 0: none.", ge=0)

    def rope_of(self, layer: int) -> Shape:
        """Sliding-window layers see only short distances, so their RoPE is never scaled."""
        if not self.window_of(layer):
            return self
        return replace(self, rope_type="llama3", rope_scaling=1.0, rope_theta=self.local_rope_theta)


class Norm(nn.RMSNorm):
    """Scales by 1 + weight, in float32. Weight decay therefore pulls the scale to 1."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class GeGLU(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.gelu(self.w1(x), approximate="tanh") * self.w3(x))


class Block(nn.Module):
    """Llama's block with QK-norm, and a second norm on the output of each sublayer."""

    def __init__(self, shape: GemmaShape) -> None:
        super().__init__()
        self.attention_scale = shape.query_pre_attn_scalar**-0.5
        self.attention_norm = Norm(shape.dim, shape.norm_eps)
        self.attention = Attention(shape)
        self.attention.q_norm = Norm(shape.head_dim, shape.norm_eps)
        self.attention.k_norm = Norm(shape.head_dim, shape.norm_eps)
        self.post_attention_norm = Norm(shape.dim, shape.norm_eps)
        self.ffn_norm = Norm(shape.dim, shape.norm_eps)
        self.feed_forward = GeGLU(shape)
        self.post_ffn_norm = Norm(shape.dim, shape.norm_eps)

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        attended = self.attention(self.attention_norm(x), rotations, partial(attend, scale=self.attention_scale))
        x = x + self.post_attention_norm(attended)  # [batch, seq, dim]
        return x + self.post_ffn_norm(self.feed_forward(self.ffn_norm(x)))


class GemmaFormat(HuggingFaceFormat):
    shape: GemmaShape
    model_type = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }
    fixed = HuggingFaceFormat.fixed | {
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }
    block_names = HuggingFaceFormat.block_names | {
        "attention.q_norm.weight": "self_attn.q_norm.weight",
        "attention.k_norm.weight": "self_attn.k_norm.weight",
        "post_attention_norm.weight": "post_attention_layernorm.weight",
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "post_ffn_norm.weight": "post_feedforward_layernorm.weight",
    }
    rotated = (*HuggingFaceFormat.rotated, "q_norm.weight", "k_norm.weight")

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        config = with_flat_rope(cls.with_defaults(stated), path)
        sizes = super().read_sizes(config, path)
        layers = range(sizes["n_layers"])
        period = read_positive_int(config, "sliding_window_pattern", path)
        layer_types = config.get("layer_types", [SLIDING if (layer + 1) % period else FULL for layer in layers])
        if len(layer_types) != len(layers) or set(layer_types) - {FULL, SLIDING}:
            raise UserError(f"{path}: layer_types must give each layer {FULL} or {SLIDING}.")
        return sizes | {
            "sliding_window": read_sliding_window(config, path),
            "full_attention_layers": tuple(layer for layer in layers if layer_types[layer] == FULL),
            "local_rope_theta": float(config["rope_local_base_freq"]),
            "query_pre_attn_scalar": read_positive_int(config, "query_pre_attn_scalar", path),
            "logit_cap": float(config.get("final_logit_softcapping", 0)),
        }

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.shape.dim % self.shape.n_heads:
            yield f"{self.class_name} needs model.n_heads to divide model.dim, whatever model.head_dim is."

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        shape = self.shape
        config = super().write_config(seq_len, base and with_flat_rope(base, Path("config.json")))
        return config | {
            "sliding_window": shape.sliding_window or self.defaults["sliding_window"],  # transformers needs one
            "layer_types": [SLIDING if shape.window_of(layer) else FULL for layer in range(shape.n_layers)],
            "rope_local_base_freq": shape.local_rope_theta,
            "query_pre_attn_scalar": shape.query_pre_attn_scalar,
            "final_logit_softcapping": shape.logit_cap or None,
        }


def with_flat_rope(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Rewrites transformers 5's RoPE for each layer type as the keys of transformers 4, which both versions read."""
    flat = dict(config)
    by_layer_type = flat.pop("rope_parameters", None) or {}
    if full := by_layer_type.get(FULL):
        flat["rope_scaling"] = full | (flat.get("rope_scaling") or {})
    sliding = by_layer_type.get(SLIDING) or {}
    if sliding.get("rope_type", "default") != "default":
        raise UserError(f"{path} scales the RoPE of its sliding-window layers, which is not supported.")
    if "rope_theta" in sliding:
        flat["rope_local_base_freq"] = sliding["rope_theta"]
    return flat


class Gemma3(Decoder):
    shape: GemmaShape
    shape_type = GemmaShape
    hugging_face = GemmaFormat

    def __init__(self, shape: GemmaShape) -> None:
        super().__init__(shape)
        self.norm = Norm(shape.dim, shape.norm_eps)

    def make_block(self) -> nn.Module:
        return Block(self.shape)

    def transform_embeddings(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x * self.shape.dim**0.5

    def transform_logits(self, logits: Tensor) -> Tensor:
        cap = self.shape.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    def initial_value(self, name: str) -> InitialValue:
        return 0.0 if name.endswith("norm.weight") else Normal(0.02)

    def mup_class(self, name: str, default: WeightClass) -> WeightClass:
        """The embedding must shrink as its multiplier of √dim grows."""
        return WeightClass("scaled input", -0.5, -0.5, -0.5) if name == "tok_embeddings.weight" else default

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan(qk_norm=True) | {
            "post_attention_norm": SequenceParallel(use_local_output=True),
            "post_ffn_norm": SequenceParallel(use_local_output=True),
        }


DEBUG_MODEL = {
    "dim": 256,
    "n_layers": 6,
    "n_heads": 4,
    "query_pre_attn_scalar": 64,
    "sliding_window": 64,
    "full_attention_layers": (5,),
}
register_model("gemma3", Gemma3, {"debugmodel": DEBUG_MODEL})
