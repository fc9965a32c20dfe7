"""Llama 3: RMSNorm, grouped-query attention with RoPE, and a SwiGLU feed-forward. Imports no torch."""

from collections.abc import Iterator
from typing import Any

from torchtitan.models.families import Family
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.shape import ORIGINAL_CONTEXT, Shape

_LLAMA_3 = {"n_kv_heads": 8, "vocab_size": 128_256}
_LLAMA_3_2 = {**_LLAMA_3, "ffn_hidden_dim": 8192, "rope_scaling": 32.0, "tie_embeddings": True}

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16},
    "1B": {**_LLAMA_3_2, "dim": 2048, "n_layers": 16, "n_heads": 32},
    "3B": {**_LLAMA_3_2, "dim": 3072, "n_layers": 28, "n_heads": 24},
    "8B": {**_LLAMA_3, "dim": 4096, "n_layers": 32, "n_heads": 32, "ffn_hidden_dim": 14_336},
    "70B": {**_LLAMA_3, "dim": 8192, "n_layers": 80, "n_heads": 64, "ffn_hidden_dim": 28_672},
    "405B": {**_LLAMA_3, "dim": 16_384, "n_layers": 126, "n_heads": 128, "ffn_hidden_dim": 53_248},
}
# The context lengths of Llama 3.1 and 3.2, by their original context and their RoPE scaling factor.
_PUBLISHED_CONTEXT_LENGTHS = {(ORIGINAL_CONTEXT, 8.0): 131_072, (ORIGINAL_CONTEXT, 32.0): 131_072}


class LlamaFormat(HuggingFaceFormat):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    fixed = HuggingFaceFormat.fixed | {"attention_bias": False, "mlp_bias": False}

    def problems(self) -> Iterator[str]:
        if window := self.shape.sliding_window:
            yield f"{self.class_name} has no model.sliding_window = {window}. The family mistral has one."
        if self.shape.dim % self.shape.n_heads:
            yield f"{self.class_name} needs model.n_heads to divide model.dim, whatever model.head_dim is."

    def default_context_length(self) -> int:
        original, scaling = self.shape.rope_original_context or ORIGINAL_CONTEXT, self.shape.rope_scaling
        return _PUBLISHED_CONTEXT_LENGTHS.get((original, scaling), int(original * scaling))


FAMILY = Family("torchtitan.models.transformer:Llama", FLAVORS, Shape, LlamaFormat)
