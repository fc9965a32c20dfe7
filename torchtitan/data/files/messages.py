"""Rewrites one message, as TRL, axolotl, LLaMA-Factory or OpenAI's files spell it, in a single standard form.

In that form `content` and the reasoning are strings, `tool_calls` is a list of dicts, and `weight` is 0 or absent.
"""

import json
from typing import Any, NamedTuple

from torchtitan.data.files.remarks import Remark, unused
from torchtitan.data.files.values import (
    BadConversation,
    as_weight,
    decode_if_json,
    is_absent,
    is_blank,
    text_if_number,
    with_nan_as_null,
    without_nulls,
)

Message = dict[str, Any]  # "role", "content", and whatever else the dataset gave, such as "tool_calls"

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK_START, THINK_END = "<think>", "</think>"
MASKED = "masked_ranges"  # the key of a message's list of MaskedRange

_WEIGHT_FIELDS = ("weight", "loss_weight", "train", "training")
_DETAIL_FIELDS = ("train_detail", "training_detail")
_PART_TEXT_FIELDS = ("text", "value", "content", "thinking")
# The field of the message to which each type of content part belongs.
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    "tool_call": "tool_calls",
}


class MaskedRange(NamedTuple):
    """Characters of an answer that are not to be trained on."""

    field: str
    start: int
    stop: int


def standard_message(written: Message, role: str, name: str, remarks: set[Remark]) -> Message:
    """`written` has no nulls, and its role and content are under those two keys. `name` is for error messages."""
    message = {key: value for key, value in written.items() if key == "content" or not (value == "" or value == [])}
    for key in ("tool_calls", "function_call", *_DETAIL_FIELDS):
        if key in message and is_blank(message[key]):
            del message[key]
    if message.pop(MASKED, None) is not None:  # the key is ours, and the dataset's value may mean anything
        remarks.add(unused("message field", MASKED, is_warning=True))
    message["role"] = "assistant" if role == "function_call" else role
    is_answer = message["role"] == "assistant"
    weight = _pop_weight(message, name, remarks)

    masked = []
    if role in ("tool", "function", "ipython") and not _is_text_or_parts(message.get("content", "")):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    for field in (*REASONING_FIELDS, "content"):
        if isinstance(message.get(field), list):
            masked += _join_parts(message, field, name, remarks)
        elif field in message:
            message[field] = text_if_number(message[field])
    if not all(isinstance(message.get(field, ""), str) for field in REASONING_FIELDS):
        raise BadConversation(f"the reasoning of {name} should be text")
    masked += _pop_train_detail(message, name)

    if role == "function_call":  # LLaMA-Factory writes the calls as the message's text, after any reasoning
        content = message.get("content", "")
        reasoning, end, calls = content.rpartition(THINK_END) if isinstance(content, str) else ("", "", content)
        message |= {"content": reasoning + end, "tool_calls": _wrapped_calls(calls, name)}
    if "function_call" in message and "tool_calls" not in message:  # OpenAI's older form
        message["tool_calls"] = _wrapped_calls(message.pop("function_call"), name)
    if calls := _parse_calls(message.pop("tool_calls", []), name):
        message["tool_calls"] = calls
    if "tool_call_id" in message:
        message["tool_call_id"] = text_if_number(message["tool_call_id"])
    if any(field in message for field in REASONING_FIELDS):
        message.setdefault("content", "")

    if is_answer and weight == 0:
        message["weight"] = 0
    elif is_answer and masked:
        message[MASKED] = masked
    elif not is_answer and weight:
        remarks.add(Remark("mark a message for training that is not the assistant's, which is not trained on"))
    return message


def function_of(item: dict[str, Any]) -> dict[str, Any]:
    """The dict with the name of a tool or a call. OpenAI's form wraps it as {"type": "function", "function": ...}."""
    function = item.get("function")
    return function if isinstance(function, dict) else item


def wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _pop_weight(item: dict[str, Any], name: str, remarks: set[Remark]) -> float | None:
    """Removes and returns the weight of a message or of a content part."""
    weights = [as_weight(item.pop(key), f"{key!r} of {name}") for key in _WEIGHT_FIELDS if key in item]
    if any(weight not in (0, 1) for weight in weights):
        remarks.add(Remark("have a weight other than 0 or 1, which counts as 1"))
    return min(weights, default=None)


def _is_text_or_parts(content: Any) -> bool:
    """A tool's result may be any JSON value, including a list that only resembles content parts."""
    if isinstance(content, list) and content:
        types = [part.get("type") if isinstance(part, dict) else None for part in content]
        return all(kind in (*_PART_TYPES, "image", "image_url") for kind in types)
    return isinstance(content, str)


def _join_parts(message: Message, field: str, name: str, remarks: set[Remark]) -> list[MaskedRange]:
    """Replaces the list of parts in a field with text, and moves reasoning and tool calls to their own fields."""
    parts = message.pop(field)
    masked = []
    joined: dict[str, Any] = {field: ""}
    for written in parts:
        part = without_nulls(with_nan_as_null(written)) if isinstance(written, dict) else {"text": written}
        target = _PART_TYPES.get(str(part.pop("type", "text")))
        text = text_if_number(next((part.pop(key) for key in _PART_TEXT_FIELDS if key in part), None))
        if target is None or not isinstance(text, str):
            raise BadConversation(f"{name} has a content part that is not text")
        is_masked = _pop_weight(part, name, remarks) == 0
        remarks.update(unused("content part field", key) for key in part)
        if target == "tool_calls":
            if is_masked:
                raise BadConversation(f"a tool call of {name} has a weight of 0; give the whole message that weight")
            joined.setdefault(target, []).extend(_wrapped_calls(text, name))
            continue
        target = field if target == "content" else target
        before = joined.get(target, "")
        joined[target] = before + text
        if is_masked:
            masked.append(MaskedRange(target, len(before), len(before) + len(text)))
    for key, value in joined.items():
        if message.setdefault(key, value) != value:
            raise BadConversation(f"{name} has {key!r} both as a field and as content parts")
    return masked


def _pop_train_detail(message: Message, name: str) -> list[MaskedRange]:
    """axolotl's ranges of the content to train on, whose ends are inclusive. All other characters are masked."""
    details = next((decode_if_json(message.pop(key)) for key in _DETAIL_FIELDS if key in message), None)
    if details is None:
        return []
    try:
        trained = [item for item in details if as_weight(item["train"], f"'train' of {name}")]
        ranges = sorted((int(item["begin_offset"]), int(item["end_offset"]) + 1) for item in trained)
        length = len(message["content"])
    except (TypeError, KeyError, ValueError, OverflowError):
        raise BadConversation(f"the train_detail of {name} should list begin_offset, end_offset and train") from None
    if any(not 0 <= start < stop for start, stop in ranges):
        raise BadConversation(
            f"the train_detail of {name} has a negative offset, or a range that ends before it begins"
        )
    masked = []
    position = 0
    for start, stop in (*ranges, (length, length)):
        if start > position:
            masked.append(MaskedRange("content", position, start))
        position = max(position, stop)
    return masked


def _wrapped_calls(value: Any, name: str) -> list[dict[str, Any]]:
    return [call if "function" in call else wrapped(call) for call in _parse_calls(value, name)]


def _parse_calls(value: Any, name: str) -> list[dict[str, Any]]:
    """The arguments stay text or a dict, as written, because only the chat template can say which it needs."""
    value = decode_if_json(value)
    calls = []
    for item in value if isinstance(value, list) else [value]:
        item = decode_if_json(item)
        call = without_nulls(item) if isinstance(item, dict) else {}
        if "function" in call and isinstance(function := decode_if_json(call["function"]), dict):
            call["function"] = without_nulls(function)
        function = function_of(call)
        if not isinstance(function.get("name"), str) or not function["name"].strip():
            raise BadConversation(f"a tool call of {name} should be a JSON object with a 'name' and 'arguments'")
        if is_absent(function.get("arguments")):
            function["arguments"] = function.pop("parameters", {})  # Llama's name for them
        if "id" in call:
            call["id"] = text_if_number(call["id"])
        calls.append(call)
    return calls
