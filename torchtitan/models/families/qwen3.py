"""Qwen3: Llama with QK-norm, an RMSNorm on each head of the queries and keys. Imports no torch."""

from typing import Any

from torchtitan.models.families import Family
from torchtitan.models.families.qwen2 import QwenFormat, QwenShape

_QWEN_3 = {"n_kv_heads": 8, "head_dim": 128, "vocab_size": 151_936}

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16, "head_dim": 32},
    "0.6B": {**_QWEN_3, "dim": 1024, "n_layers": 28, "n_heads": 16, "ffn_hidden_dim": 3072, "tie_embeddings": True},
    "1.7B": {**_QWEN_3, "dim": 2048, "n_layers": 28, "n_heads": 16, "ffn_hidden_dim": 6144, "tie_embeddings": True},
    "4B": {**_QWEN_3, "dim": 2560, "n_layers": 36, "n_heads": 32, "ffn_hidden_dim": 9728, "tie_embeddings": True},
    "8B": {**_QWEN_3, "dim": 4096, "n_layers": 36, "n_heads": 32, "ffn_hidden_dim": 12_288},
    "14B": {**_QWEN_3, "dim": 5120, "n_layers": 40, "n_heads": 40, "ffn_hidden_dim": 17_408},
    "32B": {**_QWEN_3, "dim": 5120, "n_layers": 64, "n_heads": 64, "ffn_hidden_dim": 25_600},
}
_REFUSED_FLAVORS = {
    "debugmodel_moe": (
        "Qwen3 with experts is a family of its own here. The nearest model is model.name = qwen3_moe with the flavor "
        "debugmodel, whose sizes differ from upstream's, and which balances its experts with model.balance_loss."
    ),
    "30B-A3B": "Qwen3 with experts is a family of its own here. Set model.name = qwen3_moe.",
}


class Qwen3Format(QwenFormat):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    defaults = QwenFormat.defaults | {"head_dim": 128}
    fixed = QwenFormat.fixed | {"attention_bias": False}
    block_names = QwenFormat.block_names | {f"attention.{x}_norm.weight": f"self_attn.{x}_norm.weight" for x in "qk"}
    rotated = (*QwenFormat.rotated, "q_norm.weight", "k_norm.weight")

    def default_context_length(self) -> int:
        return 40_960


FAMILY = Family("torchtitan.models.transformer:Qwen3", FLAVORS, QwenShape, Qwen3Format, _REFUSED_FLAVORS)
