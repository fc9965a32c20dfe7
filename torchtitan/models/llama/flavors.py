"""The published shapes, and one for a laptop."""

from typing import Any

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
