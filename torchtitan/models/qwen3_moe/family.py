"""Qwen3-MoE's sizes, flavors and Hugging Face format. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchtitan.errors import UserError
from torchtitan.models.hugging_face import CONTEXT_KEY, read_window
from torchtitan.models.qwen3.family import Qwen3Format
from torchtitan.models.sparse.hugging_face import SparseFormat, read_count
from torchtitan.models.sparse.shape import SparseShape

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16, "head_dim": 32, "expert_hidden_dim": 384},
    "30B-A3B": {
        **{"dim": 2048, "n_layers": 48, "n_heads": 32, "n_kv_heads": 4, "head_dim": 128, "ffn_hidden_dim": 6144},
        **{"vocab_size": 151_936, "n_experts": 128, "n_active_experts": 8, "expert_hidden_dim": 768},
    },
}


@dataclass(frozen=True)
class Qwen3MoeShape(SparseShape):
    norm_eps: float = 1e-6


class Qwen3MoeFormat(SparseFormat):
    model_type, class_name = "qwen3_moe", "Qwen3MoeForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        **{CONTEXT_KEY: 32_768, "num_key_value_heads": 4, "sliding_window": 4096},
        **{"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1},
    }
    fixed, block_names, rotated = Qwen3Format.fixed, Qwen3Format.block_names, Qwen3Format.rotated
    module_name = "mlp"
    expert_names: ClassVar[dict[str, str]] = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        sizes, config = super().read_sizes(stated, path), cls.with_defaults(stated)
        return sizes | {
            "expert_hidden_dim": read_count(config, "moe_intermediate_size", path),
            "dense_layers": _dense_layers(config, path),
            "normalize_top_k": bool(config.get("norm_topk_prob")),
            "sliding_window": read_window(config, path) if config.get("use_sliding_window") else 0,
        }

    def new_context(self) -> int:
        return 40_960

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        config, shape = super().write_config(seq_len, base), self.shape
        config |= {"num_experts": shape.n_experts, "moe_intermediate_size": shape.expert_hidden_dim}
        config |= {"norm_topk_prob": shape.normalize_top_k, "use_sliding_window": bool(shape.sliding_window)}
        if shape.sliding_window:
            config["sliding_window"] = shape.sliding_window
        if _dense_layers(self.with_defaults(config), Path("config.json")) != shape.dense_layers:
            config |= {"mlp_only_layers": list(shape.dense_layers), "decoder_sparse_step": 1}
        return config


def _dense_layers(config: Mapping[str, Any], path: Path) -> tuple[int, ...]:
    listed, step = config.get("mlp_only_layers", []), read_count(config, "decoder_sparse_step", path)
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise UserError(f"{path}: mlp_only_layers must be a list of integers.")
    return tuple(layer for layer in range(config["num_hidden_layers"]) if layer in listed or (layer + 1) % step)
