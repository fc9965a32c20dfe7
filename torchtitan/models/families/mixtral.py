"""Mixtral: Mistral with a mixture of experts in every layer. Imports no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchtitan.models.families import Family
from torchtitan.models.hugging_face import CONTEXT_KEY, SparseFormat, read_sliding_window
from torchtitan.models.shape import SparseShape

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16, "ffn_hidden_dim": 384},
    "8x7B": {
        "dim": 4096,
        "n_layers": 32,
        "n_heads": 32,
        "n_kv_heads": 8,
        "ffn_hidden_dim": 14_336,
        "vocab_size": 32_000,
        "n_experts": 8,
        "n_active_experts": 2,
    },
}


@dataclass(frozen=True)
class MixtralShape(SparseShape):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dense_layers:  # Mixtral's config.json has a single intermediate_size, which is the experts'
            object.__setattr__(self, "ffn_hidden_dim", self.expert_hidden_dim)


class MixtralFormat(SparseFormat):
    model_type = "mixtral"
    class_name = "MixtralForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        CONTEXT_KEY: 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    fixed = SparseFormat.fixed | {"router_jitter_noise": 0}
    module_name = "block_sparse_moe"
    expert_names: ClassVar[dict[str, str]] = {"w1": "w1", "w2": "w2", "w3": "w3"}

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        sizes = super().read_sizes(stated, path)
        return sizes | {"sliding_window": read_sliding_window(cls.with_defaults(stated), path)}

    def problems(self) -> Iterator[str]:
        if self.shape.dense_layers:
            yield f"{self.class_name} has no model.dense_layers. The family qwen3_moe has them."
        if not self.shape.normalize_top_k:
            yield f"{self.class_name} needs model.normalize_top_k. The family qwen3_moe can turn it off."
        if self.shape.sliding_window and self.shape.full_attention_layers:
            yield f"{self.class_name} has one sliding window for all layers, and so no full_attention_layers."

    def default_context_length(self) -> int:
        return 32_768

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return super().write_config(seq_len, base) | {
            "num_local_experts": self.shape.n_experts,
            "sliding_window": self.shape.sliding_window or None,
        }


FAMILY = Family("torchtitan.models.moe:Mixtral", FLAVORS, MixtralShape, MixtralFormat)
