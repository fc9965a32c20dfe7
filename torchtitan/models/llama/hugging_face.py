"""How our Llama and transformers' LlamaForCausalLM name the same things. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError, refuse
from torchtitan.files import read_json_object
from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape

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
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}  # transformers 5, then 4
    if not isinstance(rope, dict):
        raise UserError(f"{path}: rope_scaling must be an object.")
    kind: Any = rope.get("rope_type", rope.get("type", "default"))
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


def _foreign(config: dict[str, Any], rope: dict[str, Any], rope_kind: str) -> Iterator[str]:
    ours = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
        "quantization_config": None,
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        **(_LLAMA_3_ROPE if rope_kind == "llama3" else {}),
    }
    for key, value in ours.items():
        if (stated := rope.get(key, config.get(key, value))) != value:
            yield f"{key} = {stated!r}"
    if rope_kind not in ("default", "llama3"):
        yield f"rope_type = {rope_kind!r}"


def their_config(shape: Shape, seq_len: int) -> dict[str, Any]:
    """In transformers 4's spelling, which version 5 and other tools also read."""
    is_scaled = shape.rope_scaling != 1
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()},
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": {"rope_type": "llama3", "factor": shape.rope_scaling, **_LLAMA_3_ROPE} if is_scaled else None,
        "max_position_embeddings": max(seq_len, int(ORIGINAL_CONTEXT * shape.rope_scaling)),
        "tie_word_embeddings": shape.tie_embeddings,
    }
