"""Reads a field's value in the same way, however its file format spells it."""

import json
import math
from typing import Any


class BadConversation(Exception):
    """A conversation cannot be parsed or rendered. The message gives the reason, and the caller adds the location."""


def is_absent(value: Any) -> bool:
    """A table has a null, and CSV an empty cell, where a JSON row simply lacks the field."""
    return value is None or value == ""


def is_blank(value: Any) -> bool:
    """Whether a field for a list or an object holds nothing, as a table or `json.dumps` may spell that."""
    value = decode_if_json(value)
    if isinstance(value, dict):
        return all(is_absent(item) for item in value.values())
    return is_absent(value) or value in ("null", [])


def decode_if_json(value: Any) -> Any:
    """Decodes a list or dict that a table stores as a JSON string. Any other value is returned unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value


def text_if_number(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def text_if_bool(value: Any) -> Any:
    """CSV cannot tell a boolean answer from its text, so every format spells it as Python and pandas do there."""
    return str(value) if isinstance(value, bool) else value


def bool_if_spelled(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


def as_weight(value: Any, name: str) -> float:
    """Accepts a number or a boolean, or either as text."""
    try:
        weight = float(bool_if_spelled(value))
    except (TypeError, ValueError, OverflowError):
        weight = -1
    if not weight >= 0:
        raise BadConversation(f"{name} should be true, false or a number of at least 0, not {str(value)[:40]!r}")
    return weight


def without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def with_nan_as_null(mapping: dict[str, Any]) -> dict[str, Any]:
    """pandas gives NaN for a missing value."""
    return {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in mapping.items()}


def type_name(value: Any) -> str:
    return "null" if value is None else type(value).__name__
