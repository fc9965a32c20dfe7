"""Turns a flag's words, and the looser spellings of a file, into a value of the key's type."""

from typing import Any, get_origin

import tomli

from torchtitan.config.fields import Key
from torchtitan.config.settings import Words
from torchtitan.config.step_ranges import as_step_list

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def typed_value(key: Key, value: Any) -> Any:
    """Convert a value, or leave it for the schema to refuse. Raises ValueError on bad words or steps."""
    if isinstance(value, Words):
        value = _from_words(key, value)
    if key.name == "training.skip_steps":
        return as_step_list(value)
    if isinstance(value, str):
        if key.item_kind is str:
            return _comma_list(value)
        if key.item_kind in (int, float):
            return [_number(item) for item in _comma_list(value)]
        if key.name == "training.norm_type" and value == "inf":
            return float("inf")
        return next((choice for choice in key.choices if choice.lower() == value.lower()), value)
    if key.kind is int and isinstance(value, float) and value.is_integer():
        return int(value)  # 1e4 is a float in TOML, but a fine way to write a count
    if key.name == "activation_checkpoint.selective_ac_option" and type(value) is int:
        return str(value)
    return value


def _from_words(key: Key, words: Words) -> Any:
    if not words:
        if key.kind is bool:
            return True
        raise ValueError("needs a value")
    if (words == ("None",) and "none" not in key.choices) or (words == ("none",) and key.optional):
        return key.default
    if get_origin(key.item_kind) is list:
        return [_comma_list(word) for word in words]
    if len(words) > 1:
        fix = "join a list with commas" if key.item_kind else "quote a value that has spaces"
        raise ValueError(f"takes one value but got {len(words)} ({' '.join(words)}); {fix}")
    (word,) = words
    if not word and key.name.endswith("_path"):
        raise ValueError("is empty, as from a shell variable that is not set; write None to unset it")
    if key.holds_tables:
        try:
            return tomli.loads(f"value = {word}")["value"]
        except (ValueError, RecursionError):
            raise ValueError("takes TOML tables, as in '[{key = \"value\"}]'") from None
    if key.kind is bool:
        return _BOOLEANS.get(word.lower(), word)
    if key.kind in (int, float):
        return _number(word)
    return word


def _number(word: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            continue
    return word


def _comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
