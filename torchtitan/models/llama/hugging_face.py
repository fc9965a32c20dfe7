"""How our Llama and transformers' LlamaForCausalLM name the same things. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError, refuse
from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape
from torchtitan.utils.files import read_json_object

CONTEXT_KEY = "max_position_embeddings"
_DEFAULT_CONTEXT = 2048  # LlamaConfig's
_PUBLISHED_CONTEXTS = {8.0: 131_072, 32.0: 131_072}  # of Llama 3.1 and 3.2, by their RoPE scaling
_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "ffn_hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_LLAMA_3_ROPE = {
    "low_freq_factor": LOW_FREQUENCY_FACTOR,
    "high_freq_factor": HIGH_FREQUENCY_FACTOR,
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
}
_ENDS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_BLOCK = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}


def their_name(name: str) -> str:
    module = name.removesuffix(".weight")
    if module in _ENDS:
        return f"{_ENDS[module]}.weight"
    _, layer, inner = module.split(".", 2)
    return f"model.layers.{layer}.{_IN_BLOCK[inner]}.weight"


def is_rotated(name: str) -> bool:
    """RoPE pairs adjacent rows of these weights here, and rows half a head apart there."""
    return name.endswith(("wq.weight", "wk.weight"))


def read_sizes(folder: Path) -> dict[str, Any]:
    """The fields of a Shape, from config.json."""
    path = folder / "config.json"
    config = {key: value for key, value in read_json_object(path).items() if value is not None}
    if config.get("model_type") != "llama":
        names = config.get("architectures", "")
        raise UserError(f"{path} describes model_type {config.get('model_type')!r} {names}; only llama can be loaded.")
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    rope = _rope_of(config)
    if not isinstance(rope, dict):
        raise UserError(f"{path}: rope_scaling must be an object.")
    kind: Any = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        key = "original_max_position_embeddings"
        rope = rope | {key: config.get(key, rope.get(key, context_of(config)))}  # in transformers' order
    counts: dict[str, Any] = {theirs: config.get(theirs) for theirs in _SIZES.values()}
    numbers: dict[str, Any] = {
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        "rope_scaling": rope.get("factor") if kind == "llama3" else 1.0,
    }
    refuse(
        f"{path}: {key} must be a positive {'integer' if key in counts else 'number'}, not {value!r}."
        for key, value in (counts | numbers).items()
        if type(value) not in ((int,) if key in counts else (int, float)) or not value > 0
    )
    refuse(f"{path} has {feature}, which this Llama cannot represent." for feature in _foreign(config, rope, kind))
    sizes = {ours: counts[theirs] for ours, theirs in _SIZES.items()}
    floats = {name: float(value) for name, value in numbers.items()}
    return {**sizes, **floats, "tie_embeddings": bool(config.get("tie_word_embeddings"))}


def context_of(config: dict[str, Any]) -> int:
    stated = config.get(CONTEXT_KEY)
    return int(stated) if isinstance(stated, int | float) else _DEFAULT_CONTEXT


def _rope_of(config: dict[str, Any]) -> Any:
    """transformers 4 writes the first key and 5 the second. Both obey the first."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _foreign(config: dict[str, Any], rope: dict[str, Any], rope_kind: str) -> Iterator[str]:
    ours = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
        "quantization_config": None,
        "transformers_weights": None,
        "is_causal": True,
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        **(_LLAMA_3_ROPE if rope_kind == "llama3" else {}),
    }
    for key, value in ours.items():
        if (stated := rope.get(key, config.get(key, value))) != value:
            yield f"{key} = {stated!r}"
    if rope_kind not in ("default", "llama3"):
        yield f"rope_type = {rope_kind!r}"


def their_config(shape: Shape, seq_len: int, base: dict[str, Any] | None = None) -> dict[str, Any]:
    """The base model's config.json, if there is one, with the shape's values."""
    context = _PUBLISHED_CONTEXTS.get(shape.rope_scaling, int(ORIGINAL_CONTEXT * shape.rope_scaling))
    new = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", CONTEXT_KEY: context}
    config = dict(base or new)
    config |= {theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()}
    config |= {"rms_norm_eps": shape.norm_eps, "tie_word_embeddings": shape.tie_embeddings}
    if "head_dim" in config:
        config["head_dim"] = shape.head_dim
    if seq_len > context_of(config):
        config[CONTEXT_KEY] = seq_len
    return config | _their_rope(shape, config)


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
