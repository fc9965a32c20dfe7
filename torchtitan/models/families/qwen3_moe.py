"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers. Imports no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchtitan.errors import UserError
from torchtitan.models.families import Family
from torchtitan.models.families.qwen3 import Qwen3Format
from torchtitan.models.hugging_face import CONTEXT_KEY, SparseFormat, read_positive_int, read_sliding_window
from torchtitan.models.shape import SparseShape

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16, "head_dim": 32, "expert_hidden_dim": 384},
    "30B-A3B": {
        "dim": 2048,
        "n_layers": 48,
        "n_heads": 32,
        "n_kv_heads": 4,
        "head_dim": 128,
        "ffn_hidden_dim": 6144,
        "vocab_size": 151_936,
        "n_experts": 128,
        "n_active_experts": 8,
        "expert_hidden_dim": 768,
    },
}


@dataclass(frozen=True)
class Qwen3MoeShape(SparseShape):
    norm_eps: float = 1e-6


class Qwen3MoeFormat(SparseFormat):
    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        CONTEXT_KEY: 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
    }
    fixed = Qwen3Format.fixed
    block_names = Qwen3Format.block_names
    rotated = Qwen3Format.rotated
    module_name = "mlp"
    expert_names: ClassVar[dict[str, str]] = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        config = cls.with_defaults(stated)
        return super().read_sizes(stated, path) | {
            "expert_hidden_dim": read_positive_int(config, "moe_intermediate_size", path),
            "dense_layers": _read_dense_layers(config, path),
            "normalize_top_k": bool(config.get("norm_topk_prob")),
            "sliding_window": read_sliding_window(config, path) if config.get("use_sliding_window") else 0,
        }

    def problems(self) -> Iterator[str]:
        if self.shape.sliding_window and self.shape.full_attention_layers:
            yield f"{self.class_name} has one sliding window for all layers, and so no full_attention_layers."

    def default_context_length(self) -> int:
        return 40_960

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        shape = self.shape
        config = super().write_config(seq_len, base) | {
            "num_experts": shape.n_experts,
            "moe_intermediate_size": shape.expert_hidden_dim,
            "norm_topk_prob": shape.normalize_top_k,
            "use_sliding_window": bool(shape.sliding_window),
        }
        if shape.sliding_window:
            config["sliding_window"] = shape.sliding_window
        if _read_dense_layers(self.with_defaults(config), Path("config.json")) != shape.dense_layers:
            config |= {"mlp_only_layers": list(shape.dense_layers), "decoder_sparse_step": 1}
        return config


def _read_dense_layers(config: Mapping[str, Any], path: Path) -> tuple[int, ...]:
    """Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it. The others are dense."""
    listed = config.get("mlp_only_layers", [])
    sparse_step = read_positive_int(config, "decoder_sparse_step", path)
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise UserError(f"{path}: mlp_only_layers must be a list of integers.")
    return tuple(layer for layer in range(config["num_hidden_layers"]) if layer in listed or (layer + 1) % sparse_step)


FAMILY = Family("torchtitan.models.moe:Qwen3Moe", FLAVORS, Qwen3MoeShape, Qwen3MoeFormat)
