"""How a family and transformers name the same sizes and weights. Imports no torch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchtitan.errors import UserError, refuse
from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape

if TYPE_CHECKING:
    from torch import Tensor

CONTEXT_KEY = "max_position_embeddings"
_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "ffn_hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_MAX_LAYERS = 10_000  # as for model.n_layers
_LLAMA_3_ROPE = {
    "low_freq_factor": LOW_FREQUENCY_FACTOR,
    "high_freq_factor": HIGH_FREQUENCY_FACTOR,
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
}


class HuggingFaceFormat:
    """What the built-in families share. A subclass names its transformers class, and adds what differs."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]
    # What transformers assumes for a key that config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {CONTEXT_KEY: 2048}
    # Keys of config.json for which we can represent only this value.
    fixed: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "attention_dropout": 0,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
        "quantization_config": None,
        "transformers_weights": None,
        "is_causal": True,
    }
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
    # RoPE pairs adjacent rows of these weights here, and rows half a head apart there.
    rotated: ClassVar[tuple[str, ...]] = ("wq.weight", "wk.weight")

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.names = dict(self.top_level_names)  # theirs by ours, for the whole model
        for layer in range(shape.n_layers):
            for ours, theirs in self.names_in_block(layer).items():
                self.names[f"layers.{layer}.{ours}"] = f"model.layers.{layer}.{theirs}"

    def names_in_block(self, layer: int) -> Mapping[str, str]:
        return self.block_names

    def export_weight(self, name: str, weight: "Tensor") -> dict[str, "Tensor"]:
        """The tensors that transformers stores for a whole weight. On the meta device, this gives their sizes."""
        if name.endswith(self.rotated):
            weight = weight.unflatten(0, (-1, self.shape.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return {self.names[name]: weight}

    def import_shard(self, name: str, ranges: list[range], stored: Mapping[str, Any]) -> "Tensor":
        """Reads these ranges of a weight from the stored tensors, which load only what is sliced out of them."""
        tensor, head_dim = stored[self.names[name]], self.shape.head_dim
        spans = [slice(span.start, span.stop) for span in ranges]
        if not name.endswith(self.rotated):
            return tensor[tuple(spans)]
        rows, *others = spans
        first, last = rows.start // head_dim * head_dim, -(-rows.stop // head_dim) * head_dim  # whole heads
        heads = tensor[(slice(first, last), *others)]
        paired = heads.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return paired[rows.start - first : rows.stop - first]

    def as_exported(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The stored tensors under the names that `export_weight` gives, where transformers has other layouts too."""
        return dict(stored)

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """The fields of a Shape, from the content of the config.json at `path`."""
        config = cls.with_defaults(stated)
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        rope = _rope_of(config)
        if not isinstance(rope, dict):
            raise UserError(f"{path}: rope_scaling must be an object.")
        kind: Any = rope.get("rope_type", rope.get("type", "default"))
        if kind == "llama3":
            key = "original_max_position_embeddings"
            rope = rope | {key: config.get(key, rope.get(key, cls.context_of(config)))}  # in transformers' order
        counts: dict[str, Any] = {theirs: config.get(theirs) for theirs in _SIZES.values()}
        counts["head_dim"] = config.get("head_dim", 1)
        numbers: dict[str, Any] = {
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
            "rope_scaling": rope.get("factor") if kind == "llama3" else 1.0,
        }
        refuse(
            f"{path}: {key} must be a positive {'integer' if key in counts else 'number'}, not {value!r}."
            for key, value in (counts | numbers).items()
            if type(value) not in ((int,) if key in counts else (int, float)) or not 0 < value < float("inf")
        )
        if counts["num_hidden_layers"] > _MAX_LAYERS:
            raise UserError(f"{path}: num_hidden_layers is over the limit of {_MAX_LAYERS:,}.")
        refuse(f"{path} has {feature}, which we cannot represent." for feature in cls._foreign(config, rope, kind))
        sizes = {ours: counts[theirs] for ours, theirs in _SIZES.items()}
        head_dim = config.get("head_dim", sizes["dim"] // sizes["n_heads"])
        if head_dim * sizes["n_heads"] != sizes["dim"]:  # otherwise it follows model.dim and model.n_heads
            sizes["head_dim"] = head_dim
        sizes |= {name: float(value) for name, value in numbers.items()}
        return sizes | {"tie_embeddings": bool(config.get("tie_word_embeddings"))}

    @classmethod
    def with_defaults(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """A null turns a default off, as with Mistral's sliding window."""
        return {key: value for key, value in {**cls.defaults, **stated}.items() if value is not None}

    @classmethod
    def context_of(cls, config: Mapping[str, Any]) -> int:
        stated = config.get(CONTEXT_KEY)
        return int(stated if isinstance(stated, int | float) else cls.defaults[CONTEXT_KEY])

    @classmethod
    def _foreign(cls, config: dict[str, Any], rope: dict[str, Any], rope_kind: str) -> Iterator[str]:
        for key, value in (cls.fixed | (_LLAMA_3_ROPE if rope_kind == "llama3" else {})).items():
            if (stated := rope.get(key, config.get(key, value))) != value:
                yield f"{key} = {stated!r}"
        if rope_kind not in ("default", "llama3"):
            yield f"rope_type = {rope_kind!r}"
        if nested := [key for key in ("full_attention", "sliding_attention") if key in rope]:
            yield f"rope_parameters of its own for {nested[0]}"

    def problems(self) -> Iterator[str]:
        """What the transformers class cannot represent of this shape."""
        yield from ()

    def new_context(self) -> int:
        """The context of a model without a base."""
        return self.defaults[CONTEXT_KEY]

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The base model's config.json, if there is one, with the shape's values."""
        shape = self.shape
        new = {"architectures": [self.class_name], "model_type": self.model_type, "hidden_act": "silu"}
        config: dict[str, Any] = dict(base or {**new, CONTEXT_KEY: self.new_context()})
        config |= {theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()}
        config |= {"rms_norm_eps": shape.norm_eps, "tie_word_embeddings": shape.tie_embeddings}
        if "head_dim" in self.defaults | config or shape.head_dim * shape.n_heads != shape.dim:
            config["head_dim"] = shape.head_dim
        if seq_len > self.context_of(config):
            config[CONTEXT_KEY] = seq_len
        return config | _their_rope(shape, config)


def read_window(config: Mapping[str, Any], path: Path) -> int:
    """From a config with its defaults. 0 means none."""
    window = config.get("sliding_window")
    if window is not None and (type(window) is not int or not 0 < window < 2**63):
        raise UserError(f"{path}: sliding_window must be a positive integer or null, not {window!r}.")
    return window or 0


def _rope_of(config: dict[str, Any]) -> Any:
    """transformers 4 writes the first key and 5 the second. Both obey the first."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _their_rope(shape: Shape, config: dict[str, Any]) -> dict[str, Any]:
    """Always in transformers 4's spelling too, since it and other tools ignore rope_parameters in silence."""
    rope = dict(_rope_of(config))
    is_scaled = rope.get("rope_type", rope.get("type")) == "llama3"
    if (rope["factor"] if is_scaled else 1) != shape.rope_scaling:
        is_scaled = shape.rope_scaling != 1
        rope = {"rope_type": "llama3", "factor": shape.rope_scaling, **_LLAMA_3_ROPE} if is_scaled else {}
    rope.pop("rope_theta", None)
    keys: dict[str, Any] = {"rope_theta": shape.rope_theta, "rope_scaling": rope if is_scaled else None}
    if "rope_parameters" in config:
        keys["rope_parameters"] = {
            "rope_type": "llama3" if is_scaled else "default",
            **rope,
            "rope_theta": shape.rope_theta,
        }
    return keys
