"""Qwen2's sizes, flavors and Hugging Face format, of which Qwen3 shares most. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchtitan.errors import UserError
from torchtitan.models.hugging_face import CONTEXT_KEY, HuggingFaceFormat, read_window
from torchtitan.models.shape import Shape

FLAVORS: dict[str, dict[str, Any]] = {"debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 16}}
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class QwenShape(Shape):
    norm_eps: float = 1e-6
    rope_theta: float = 1_000_000.0
    rope_scaling: float = 1.0


class QwenFormat(HuggingFaceFormat):
    """Adds a sliding window that only some layers have."""

    defaults: ClassVar[dict[str, Any]] = {CONTEXT_KEY: 32_768, "num_key_value_heads": 32, "sliding_window": 4096}

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        sizes, windows = super().read_sizes(stated, path), cls._windows(stated, path)
        if not any(windows):
            return sizes
        full = tuple(layer for layer, window in enumerate(windows) if not window)
        return sizes | {"sliding_window": max(windows), "full_attention_layers": full}

    @classmethod
    def _windows(cls, stated: Mapping[str, Any], path: Path) -> list[int]:
        """Each layer's window, as transformers decides it."""
        config = cls.with_defaults(stated)
        window = read_window(config, path) if config.get("use_sliding_window") else 0
        n_layers, first = config["num_hidden_layers"], config.get("max_window_layers", 28)
        if type(first) is not int:
            raise UserError(f"{path}: max_window_layers must be an integer, not {first!r}.")
        kinds = config.get("layer_types", [_SLIDING if window and at >= first else _FULL for at in range(n_layers)])
        if not isinstance(kinds, list) or len(kinds) != n_layers:
            raise UserError(f"{path}: layer_types must list {n_layers} layers.")
        for kind in kinds:
            if kind == _SLIDING and not window:
                raise UserError(f"{path}: {_SLIDING} in layer_types needs use_sliding_window and a sliding_window.")
            if kind not in (_FULL, _SLIDING):
                raise UserError(f"{path} has {kind!r} in layer_types, which we cannot represent.")
        return [window if kind == _SLIDING else 0 for kind in kinds]

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        config = super().write_config(seq_len, base)
        windows = [self.shape.window_of(layer) for layer in range(self.shape.n_layers)]
        if base and self._windows(base, Path("config.json")) == windows:
            return config
        return config | {
            "use_sliding_window": any(windows),
            "sliding_window": max(windows) or None,
            "max_window_layers": windows.index(max(windows)),  # all that transformers 4 and other tools read
            "layer_types": [_SLIDING if window else _FULL for window in windows],
        }


class Qwen2Format(QwenFormat):
    model_type, class_name = "qwen2", "Qwen2ForCausalLM"
    block_names = QwenFormat.block_names | {f"attention.w{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}
    rotated = (*QwenFormat.rotated, "wq.bias", "wk.bias")
