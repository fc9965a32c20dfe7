"""Maps a family's sizes and weights to and from those of transformers. Imports no torch.

`HuggingFaceFormat` covers dense models, and `SparseFormat` adds experts. `hf/` reads and writes the files.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchtitan.errors import UserError, refuse
from torchtitan.models.hugging_face_rope import read_rope, rope_parameters, write_rope
from torchtitan.models.shape import Shape, SparseShape

if TYPE_CHECKING:
    from torch import Tensor

CONTEXT_KEY = "max_position_embeddings"
# The key in config.json for each field of Shape.
_SIZE_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "ffn_hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_MAX_LAYERS = 10_000  # the same limit as for model.n_layers
_MAX_EXPERTS = 2**16  # the same limit as for model.n_experts
_ROUTER_COUNTS = "moe.router.previous_counts"  # a buffer that transformers does not have


class HuggingFaceFormat:
    """The mapping for a Llama-like model. A subclass names its transformers class, and overrides what differs."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]
    # The values that transformers assumes for keys that config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {CONTEXT_KEY: 2048}
    # The keys of config.json for which only this value is supported.
    fixed: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "attention_dropout": 0,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
        "quantization_config": None,
        "transformers_weights": None,
        "is_causal": True,
    }
    # The name in transformers for each of our weights: outside the blocks, and within a block.
    top_level_names: ClassVar[dict[str, str]] = {
        "tok_embeddings.weight": "model.embed_tokens.weight",
        "norm.weight": "model.norm.weight",
        "output.weight": "lm_head.weight",
    }
    block_names: ClassVar[dict[str, str]] = {
        "attention_norm.weight": "input_layernorm.weight",
        "ffn_norm.weight": "post_attention_layernorm.weight",
        **{f"attention.w{letter}.weight": f"self_attn.{letter}_proj.weight" for letter in "qkvo"},
        "feed_forward.w1.weight": "mlp.gate_proj.weight",
        "feed_forward.w2.weight": "mlp.down_proj.weight",
        "feed_forward.w3.weight": "mlp.up_proj.weight",
    }
    # The rows of these weights are permuted on import and export. Our RoPE rotates pairs of adjacent channels, while
    # that of transformers pairs channel i with channel i + head_dim / 2.
    rotated: ClassVar[tuple[str, ...]] = ("wq.weight", "wk.weight")
    # The tensors whose names end like this are exported in float32, whatever the export's dtype.
    float32_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.names = dict(self.top_level_names)  # maps each of our full names to the one in transformers
        for layer in range(shape.n_layers):
            for name, hf_name in self.names_in_block(layer).items():
                self.names[f"layers.{layer}.{name}"] = f"model.layers.{layer}.{hf_name}"

    def names_in_block(self, layer: int) -> Mapping[str, str]:
        return self.block_names

    def merged_weights(self, name: str) -> tuple[str, ...]:
        """The full names of the weights that an export merges into the weight `name`, such as LoRA's adapters."""
        return ()

    def merge(self, name: str, weight: "Tensor", *merged: "Tensor") -> "Tensor":
        """Returns the weight to export. All are full float32 tensors, and `merged` follows `merged_weights(name)`."""
        raise NotImplementedError

    def is_ignored(self, hf_name: str) -> bool:
        """Whether a folder may hold this tensor although the model has no use for it. The import logs these."""
        return False

    def export_weight(self, name: str, weight: "Tensor") -> dict[str, "Tensor"]:
        """Converts a full weight to the tensors that transformers stores. With a meta tensor, it gives their sizes."""
        if name.endswith(self.rotated):
            # [heads, head_dim / 2, 2, ...] -> [heads, 2, head_dim / 2, ...]
            weight = weight.unflatten(0, (-1, self.shape.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return {self.names[name]: weight}

    def import_shard(self, name: str, ranges: list[range], stored: Mapping[str, Any]) -> "Tensor":
        """Reads one range in each dimension of a weight. The `stored` tensors load only the slices that are taken."""
        tensor = stored[self.names[name]]
        slices = [slice(span.start, span.stop) for span in ranges]
        if not name.endswith(self.rotated):
            return tensor[tuple(slices)]
        # Rows are permuted within a head, so read whole heads, and cut the shard out of them afterwards.
        head_dim = self.shape.head_dim
        rows, *other_slices = slices
        start = rows.start // head_dim * head_dim
        stop = math.ceil(rows.stop / head_dim) * head_dim
        heads = tensor[(slice(start, stop), *other_slices)]
        # [heads, 2, head_dim / 2, ...] -> [heads, head_dim / 2, 2, ...]
        permuted = heads.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return permuted[rows.start - start : rows.stop - start]

    def as_exported(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Presents a folder's tensors as `export_weight` would write them, where transformers also has other forms."""
        return dict(stored)

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """Returns the fields of a Shape. `stated` is the content of the config.json at `path`."""
        config = cls.with_defaults(stated)
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        rope = read_rope(config, cls.context_of(config), path)

        integers: dict[str, Any] = {key: config.get(key) for key in _SIZE_KEYS.values()}
        integers["head_dim"] = config.get("head_dim", 1)
        floats: dict[str, Any] = {"norm_eps": config.get("rms_norm_eps", 1e-6)}
        refuse(
            f"{path}: {key} must be a positive {'integer' if key in integers else 'number'}, not {value!r}."
            for key, value in (integers | floats).items()
            if type(value) not in ((int,) if key in integers else (int, float)) or not 0 < value < math.inf
        )
        if integers["num_hidden_layers"] > _MAX_LAYERS:
            raise UserError(f"{path}: num_hidden_layers is over the limit of {_MAX_LAYERS:,}.")
        refuse(f"{path} has {feature}, which is not supported." for feature in cls._unsupported_features(config))

        sizes = {name: integers[key] for name, key in _SIZE_KEYS.items()}
        head_dim = config.get("head_dim", sizes["dim"] // sizes["n_heads"])
        if head_dim * sizes["n_heads"] != sizes["dim"]:  # otherwise left unset, to follow model.dim and model.n_heads
            sizes["head_dim"] = head_dim
        sizes |= {name: float(value) for name, value in floats.items()}
        return sizes | rope | {"tie_embeddings": bool(config.get("tie_word_embeddings"))}

    @classmethod
    def with_defaults(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """Fills in the defaults. A null in config.json removes a default, such as Mistral's sliding window."""
        return {key: value for key, value in {**cls.defaults, **stated}.items() if value is not None}

    @classmethod
    def context_of(cls, config: Mapping[str, Any]) -> int:
        """The context length that a config.json states, or else the default of transformers."""
        stated = config.get(CONTEXT_KEY)
        return int(stated if isinstance(stated, int | float) else cls.defaults[CONTEXT_KEY])

    @classmethod
    def _unsupported_features(cls, config: dict[str, Any]) -> Iterator[str]:
        for key, supported in cls.fixed.items():
            stated = rope_parameters(config).get(key, config.get(key, supported))
            if stated != supported:
                yield f"{key} = {stated!r}"

    def problems(self) -> Iterator[str]:
        """The reasons why the transformers class cannot represent this shape."""
        yield from ()

    def default_context_length(self) -> int:
        """The context length to export for a model that was trained from scratch."""
        return self.defaults[CONTEXT_KEY]

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns the config.json to export: that of the `base` model, if there is one, updated with our sizes."""
        shape = self.shape
        yarn_context = int(shape.rope_scaling * shape.rope_original_context) if shape.rope_type == "yarn" else 0
        from_scratch = {
            "architectures": [self.class_name],
            "model_type": self.model_type,
            **{key: value for key, value in self.fixed.items() if key == "hidden_act"},
            CONTEXT_KEY: yarn_context or self.default_context_length(),
        }
        config: dict[str, Any] = dict(base or from_scratch)
        config |= {key: getattr(shape, name) for name, key in _SIZE_KEYS.items()}
        config |= {"rms_norm_eps": shape.norm_eps, "tie_word_embeddings": shape.tie_embeddings}
        if "head_dim" in self.defaults | config or shape.head_dim * shape.n_heads != shape.dim:
            config["head_dim"] = shape.head_dim
        if seq_len > self.context_of(config):
            config[CONTEXT_KEY] = seq_len
        return config | write_rope(shape, config, self.context_of(config))


class SparseFormat(HuggingFaceFormat):
    """Adds experts. We stack all experts in one tensor, and transformers stores them one by one, or fused."""

    shape: SparseShape
    module_name: ClassVar[str]  # the name of the MoE module within a block of transformers
    expert_names: ClassVar[dict[str, str]]  # the names in transformers for w1, w2 and w3
    # transformers accepts either key for the number of experts. `defaults` has the second.
    expert_count_keys: ClassVar[tuple[str, str]] = ("num_experts", "num_local_experts")

    def names_in_block(self, layer: int) -> Mapping[str, str]:
        if layer in self.shape.dense_layers:
            return self.block_names
        names = {name: hf_name for name, hf_name in self.block_names.items() if not name.startswith("feed_forward.")}
        for name, hf_name in self.expert_names.items():
            names[f"moe.experts.{name}"] = f"{self.module_name}.experts.{{}}.{hf_name}.weight"  # {} is the expert
        return names | {"moe.router.weight": f"{self.module_name}.gate.weight", _ROUTER_COUNTS: ""}

    def export_weight(self, name: str, weight: "Tensor") -> dict[str, "Tensor"]:
        if name.endswith(_ROUTER_COUNTS):
            return {}
        if ".moe.experts." not in name:
            return super().export_weight(name, weight)
        return {self.names[name].format(expert): matrix for expert, matrix in enumerate(weight)}

    def import_shard(self, name: str, ranges: list[range], stored: Mapping[str, Any]) -> "Tensor":
        import torch

        if name.endswith(_ROUTER_COUNTS):
            return torch.zeros(len(ranges[0]))
        if ".moe.experts." not in name:
            return super().import_shard(name, ranges, stored)
        experts, *matrix_ranges = ranges
        slices = tuple(slice(span.start, span.stop) for span in matrix_ranges)
        return torch.stack([stored[self.names[name].format(expert)][slices] for expert in experts])

    def as_exported(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Splits fused experts into one matrix for each expert. Every family stores fused experts under `mlp`."""
        tensors = dict(stored)
        n_experts, dim, hidden_dim = self.shape.n_experts, self.shape.dim, self.shape.expert_hidden_dim
        fused_sizes = {"gate_up_proj": [n_experts, 2 * hidden_dim, dim], "down_proj": [n_experts, dim, hidden_dim]}
        fused_rows = {
            "w1": ("gate_up_proj", range(hidden_dim)),
            "w3": ("gate_up_proj", range(hidden_dim, 2 * hidden_dim)),
            "w2": ("down_proj", range(dim)),
        }
        for layer in self.shape.sparse_layers:
            prefix, hf_prefix = f"layers.{layer}.moe", f"model.layers.{layer}.mlp"
            fused = {name: stored.get(f"{hf_prefix}.experts.{name}") for name in fused_sizes}
            if any(tensor is None or tensor.get_shape() != fused_sizes[name] for name, tensor in fused.items()):
                continue
            for name in fused:
                del tensors[f"{hf_prefix}.experts.{name}"]
            if f"{hf_prefix}.gate.weight" in tensors:
                tensors[self.names[f"{prefix}.router.weight"]] = tensors.pop(f"{hf_prefix}.gate.weight")
            for weight, (name, rows) in fused_rows.items():
                pattern = self.names[f"{prefix}.experts.{weight}"]
                for expert in range(n_experts):
                    tensors[pattern.format(expert)] = _ExpertSlice(fused[name], expert, rows)
        return tensors

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        config = cls.with_defaults(stated)
        keys = [key for key in cls.expert_count_keys if stated.get(key) is not None]
        if len(keys) == 2 and stated[keys[0]] != stated[keys[1]]:
            raise UserError(f"{path}: {keys[0]} and {keys[1]} disagree.")
        n_experts = read_positive_int(config, keys[0] if keys else cls.expert_count_keys[1], path, _MAX_EXPERTS)
        n_active = read_positive_int(config, "num_experts_per_tok", path, n_experts)
        return super().read_sizes(stated, path) | {"n_experts": n_experts, "n_active_experts": n_active}

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Leaves router_aux_loss_coef unchanged, because the balancing loss of transformers has another formula."""
        config = super().write_config(seq_len, base)
        for key in config.keys() & self.expert_count_keys:
            config[key] = self.shape.n_experts
        return config | {"num_experts_per_tok": self.shape.n_active_experts}


@dataclass(frozen=True)
class _ExpertSlice:
    """One expert's matrix within a stored, fused tensor. Like that tensor, it loads only the slices that are taken."""

    fused: Any  # [experts, rows, columns]
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.fused.get_shape()[2]]

    def __getitem__(self, slices: tuple[slice, slice]) -> "Tensor":
        rows = self.rows[slices[0]]
        return self.fused[self.expert : self.expert + 1, rows.start : rows.stop, slices[1]][0]


def read_positive_int(config: Mapping[str, Any], key: str, path: Path, maximum: int = 2**31) -> int:
    value = config.get(key)
    if type(value) is not int or not 0 < value <= maximum:
        raise UserError(f"{path}: {key} must be an integer from 1 to {maximum:,}, not {value!r}.")
    return value


def read_sliding_window(config: Mapping[str, Any], path: Path) -> int:
    """Returns 0 for full attention. `config` must have its defaults filled in."""
    window = config.get("sliding_window")
    if window is not None and (type(window) is not int or not 0 < window < 2**63):
        raise UserError(f"{path}: sliding_window must be a positive integer or null, not {window!r}.")
    return window or 0
