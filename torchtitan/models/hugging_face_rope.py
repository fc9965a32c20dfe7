"""Maps the RoPE fields of a Shape to and from the keys of config.json. Imports no torch."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError, refuse
from torchtitan.models.shape import HIGH_FREQUENCY_FACTOR, LOW_FREQUENCY_FACTOR, ORIGINAL_CONTEXT, Shape

_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_LLAMA_3_CONSTANTS = {"low_freq_factor": LOW_FREQUENCY_FACTOR, "high_freq_factor": HIGH_FREQUENCY_FACTOR}
# YaRN's optional numbers. Each is a field of Shape with the prefix yarn_.
_YARN_NUMBERS = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")


def rope_parameters(config: Mapping[str, Any]) -> Any:
    """transformers 4 writes rope_scaling, and transformers 5 rope_parameters. Both prefer rope_scaling if it is set."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(config: Mapping[str, Any], context: int, path: Path) -> dict[str, Any]:
    """Returns the RoPE fields of a Shape. `context` is the config's max_position_embeddings."""
    rope = rope_parameters(config)
    if not isinstance(rope, dict):
        raise UserError(f"{path}: rope_scaling must be an object.")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    refuse(f"{path} has {feature}, which is not supported." for feature in _unsupported_features(rope, rope_type))

    def number(key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < 2**63:
            raise UserError(f"{path}: {key} must be a positive number, not {value!r}.")
        return float(value)

    theta = number("rope_theta", rope.get("rope_theta", config.get("rope_theta", 10_000.0)))
    fields: dict[str, Any] = {"rope_type": "llama3", "rope_theta": theta, "rope_scaling": 1.0}
    if rope_type == "default":
        return fields
    factor = rope.get("factor")
    if rope_type != "linear":
        stated = config.get(_ORIGINAL_CONTEXT_KEY, rope.get(_ORIGINAL_CONTEXT_KEY, context))  # in transformers' order
        fields["rope_original_context"] = math.ceil(number(_ORIGINAL_CONTEXT_KEY, stated))
    if rope_type == "yarn":
        if factor is None:
            factor = context / fields["rope_original_context"]
        fields |= {f"yarn_{key}": number(key, rope[key]) for key in _YARN_NUMBERS if rope.get(key)}
        fields["yarn_truncate"] = bool(rope.get("truncate", True))
    return fields | {"rope_type": rope_type, "rope_scaling": number("RoPE's factor", factor)}


def _unsupported_features(rope: dict[str, Any], rope_type: Any) -> Iterator[str]:
    if rope_type not in ("default", "linear", "llama3", "yarn"):
        yield f"rope_type = {rope_type!r}"
    if layer_types := [key for key in ("full_attention", "sliding_attention") if key in rope]:
        yield f"rope_parameters of its own for {layer_types[0]}"
    if rope_type == "llama3":
        yield from (f"{key} = {rope[key]!r}" for key, ours in _LLAMA_3_CONSTANTS.items() if rope.get(key, ours) != ours)
    if rope_type == "yarn" and rope.get("attention_factor") == 0:
        yield "attention_factor = 0"
    if rope_type in ("linear", "llama3") and rope.get("mscale_all_dim"):
        yield "mscale_all_dim without YaRN"


def write_rope(shape: Shape, config: Mapping[str, Any], context: int) -> dict[str, Any]:
    """Returns the keys to update `config` with. It keeps its own spelling of the scaling if that has not changed.

    The keys of transformers 4 are always included, because it and other tools silently ignore rope_parameters.
    """
    scaling = _scaling_of(shape)
    stated = Shape(1, 1, 1, 1, 1, 1, **read_rope(config, context, Path("config.json")))  # the sizes do not matter
    keys: dict[str, Any] = {}
    if scaling == _scaling_of(stated):
        scaling = scaling and {key: value for key, value in rope_parameters(config).items() if key != "rope_theta"}
    elif _ORIGINAL_CONTEXT_KEY in config and _ORIGINAL_CONTEXT_KEY in scaling:
        keys[_ORIGINAL_CONTEXT_KEY] = scaling[_ORIGINAL_CONTEXT_KEY]  # it would override the one in rope_scaling
    keys |= {"rope_theta": shape.rope_theta, "rope_scaling": scaling or None}
    if "rope_parameters" in config:
        rope_type = shape.rope_type if scaling else "default"
        keys["rope_parameters"] = {"rope_type": rope_type, **scaling, "rope_theta": shape.rope_theta}
    return keys


def _scaling_of(shape: Shape) -> dict[str, Any]:
    """The value of rope_scaling in config.json, which is empty if RoPE is not scaled."""
    scaling: dict[str, Any] = {"rope_type": shape.rope_type, "factor": shape.rope_scaling}
    if shape.rope_type == "yarn":
        numbers = {key: getattr(shape, f"yarn_{key}") for key in _YARN_NUMBERS}
        scaling |= {key: value for key, value in numbers.items() if value}
        scaling |= {} if shape.yarn_truncate else {"truncate": False}
        # The modeling code that comes with DeepSeek's folders reads `type`.
        return scaling | {"type": "yarn", _ORIGINAL_CONTEXT_KEY: shape.rope_original_context}
    if shape.rope_scaling == 1:
        return {}
    if shape.rope_type == "linear":
        return scaling
    return scaling | _LLAMA_3_CONSTANTS | {_ORIGINAL_CONTEXT_KEY: shape.rope_original_context or ORIGINAL_CONTEXT}
