"""Mistral: Llama with sliding-window attention. Imports no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchtitan.errors import UserError
from torchtitan.models.families import Family
from torchtitan.models.hugging_face import CONTEXT_KEY, HuggingFaceFormat, read_sliding_window
from torchtitan.models.shape import Shape

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16, "sliding_window": 64},
    "7B": {  # v0.1
        "dim": 4096,
        "n_layers": 32,
        "n_heads": 32,
        "n_kv_heads": 8,
        "ffn_hidden_dim": 14_336,
        "vocab_size": 32_000,
        "sliding_window": 4096,
    },
}


@dataclass(frozen=True)
class MistralShape(Shape):
    rope_theta: float = 10_000.0
    rope_scaling: float = 1.0


class MistralFormat(HuggingFaceFormat):
    model_type = "mistral"
    class_name = "MistralForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {CONTEXT_KEY: 131_072, "num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        if "layer_types" in stated:
            raise UserError(f"{path} has layer_types, so transformers loads it as a Ministral, which is not supported.")
        sizes = super().read_sizes(stated, path)
        return sizes | {"sliding_window": read_sliding_window(cls.with_defaults(stated), path)}

    def problems(self) -> Iterator[str]:
        if self.shape.sliding_window and self.shape.full_attention_layers:
            yield f"{self.class_name} has one sliding window for all layers, and so no full_attention_layers."

    def default_context_length(self) -> int:
        return 32_768

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return super().write_config(seq_len, base) | {"sliding_window": self.shape.sliding_window or None}


FAMILY = Family("torchtitan.models.transformer:Mistral", FLAVORS, MistralShape, MistralFormat)
