"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value projections. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchtitan.errors import UserError
from torchtitan.models.families import Family
from torchtitan.models.hugging_face import CONTEXT_KEY, HuggingFaceFormat, read_sliding_window
from torchtitan.models.shape import Shape

FLAVORS: dict[str, dict[str, Any]] = {"debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16}}

# The values of `layer_types` in config.json.
_FULL = "full_attention"
_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class QwenShape(Shape):
    norm_eps: float = 1e-6
    rope_theta: float = 1_000_000.0
    rope_scaling: float = 1.0


class QwenFormat(HuggingFaceFormat):
    """What Qwen2 and Qwen3 share: a sliding window that applies to only some of the layers."""

    defaults: ClassVar[dict[str, Any]] = {CONTEXT_KEY: 32_768, "num_key_value_heads": 32, "sliding_window": 4096}

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        sizes = super().read_sizes(stated, path)
        windows = cls._layer_windows(stated, path)
        if not any(windows):
            return sizes
        full_attention_layers = tuple(layer for layer, window in enumerate(windows) if not window)
        return sizes | {"sliding_window": max(windows), "full_attention_layers": full_attention_layers}

    @classmethod
    def _layer_windows(cls, stated: Mapping[str, Any], path: Path) -> list[int]:
        """Each layer's sliding window, or 0 for full attention, by the same rules as in transformers."""
        config = cls.with_defaults(stated)
        window = read_sliding_window(config, path) if config.get("use_sliding_window") else 0
        n_layers = config["num_hidden_layers"]
        first_sliding = config.get("max_window_layers", 28)
        if type(first_sliding) is not int:
            raise UserError(f"{path}: max_window_layers must be an integer, not {first_sliding!r}.")
        implied_types = [_SLIDING if window and layer >= first_sliding else _FULL for layer in range(n_layers)]
        layer_types = config.get("layer_types", implied_types)
        if not isinstance(layer_types, list) or len(layer_types) != n_layers:
            raise UserError(f"{path}: layer_types must list {n_layers} layers.")
        for layer_type in layer_types:
            if layer_type == _SLIDING and not window:
                raise UserError(f"{path}: {_SLIDING} in layer_types needs use_sliding_window and a sliding_window.")
            if layer_type not in (_FULL, _SLIDING):
                raise UserError(f"{path} has {layer_type!r} in layer_types, which is not supported.")
        return [window if layer_type == _SLIDING else 0 for layer_type in layer_types]

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        config = super().write_config(seq_len, base)
        windows = [self.shape.window_of(layer) for layer in range(self.shape.n_layers)]
        if base and self._layer_windows(base, Path("config.json")) == windows:
            return config
        return config | {
            "use_sliding_window": any(windows),
            "sliding_window": max(windows) or None,
            "max_window_layers": windows.index(max(windows)),  # transformers 4 and other tools ignore layer_types
            "layer_types": [_SLIDING if window else _FULL for window in windows],
        }


class Qwen2Format(QwenFormat):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    block_names = QwenFormat.block_names | {f"attention.w{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}
    rotated = (*QwenFormat.rotated, "wq.bias", "wk.bias")


FAMILY = Family("torchtitan.models.transformer:Qwen2", FLAVORS, QwenShape, Qwen2Format)
