"""Qwen3's flavors and Hugging Face format. Imports no torch."""

from typing import Any

from torchtitan.models.qwen2.family import QwenFormat

_QWEN_3 = {"n_kv_heads": 8, "head_dim": 128, "vocab_size": 151_936}

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16, "head_dim": 32},
    "0.6B": {**_QWEN_3, "dim": 1024, "n_layers": 28, "n_heads": 16, "ffn_hidden_dim": 3072, "tie_embeddings": True},
    "8B": {**_QWEN_3, "dim": 4096, "n_layers": 36, "n_heads": 32, "ffn_hidden_dim": 12_288},
}


class Qwen3Format(QwenFormat):
    model_type, class_name = "qwen3", "Qwen3ForCausalLM"
    defaults = QwenFormat.defaults | {"head_dim": 128}
    fixed = QwenFormat.fixed | {"attention_bias": False}
    block_names = QwenFormat.block_names | {f"attention.{x}_norm.weight": f"self_attn.{x}_norm.weight" for x in "qk"}
    rotated = (*QwenFormat.rotated, "q_norm.weight", "k_norm.weight")

    def new_context(self) -> int:
        return 40_960
