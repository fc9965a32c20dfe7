"""Normalizes the formats in which chat datasets are published to one `Conversation` type."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtitan.utils.files import is_unicode

Message = dict[str, Any]  # "role", "content", and whatever else the dataset gave, such as "tool_calls"

INVALID_UNICODE = "the text is not valid Unicode; save the file as UTF-8"
MAX_MESSAGES = 2000  # locating the answers renders the conversation twice for each, which takes quadratic time
# The role that chat templates expect, for each name that datasets use.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}


class BadConversation(Exception):
    """A conversation cannot be parsed or rendered. The message gives the reason, and the caller adds the location."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the indices of the assistant messages to train on
    tools: list[Any] | None = None

    @property
    def nonstandard_roles(self) -> list[str]:
        return [message["role"] for message in self.messages if message["role"] not in _ROLES]


def parse_conversation(row: Mapping[str, Any], prompt: Any, completion: Any) -> Conversation:
    """Joins `prompt` and `completion`, each a string or a list of messages, with the row's `system` and `tools`.

    Only the assistant messages in the completion are trained on, except those with a `weight` of 0.
    """
    prompt_messages = _parse_messages(prompt, "user")
    completion_messages = _parse_messages(completion, "assistant")
    messages = prompt_messages + completion_messages
    if row.get("system") and not any(message["role"] == "system" for message in messages):
        messages = _parse_messages(row["system"], "system") + messages
    if len(messages) > MAX_MESSAGES:
        raise BadConversation(f"the conversation has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")

    tools = decode_if_json(row.get("tools")) or None
    if not (tools is None or isinstance(tools, list)):
        raise BadConversation("'tools' should be a list")
    if not is_unicode(json.dumps([messages, tools], ensure_ascii=False, default=str)):
        raise BadConversation(INVALID_UNICODE)

    completion_start = len(messages) - len(completion_messages)
    answers = [
        index
        for index, message in enumerate(completion_messages, completion_start)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return Conversation(messages, answers, [decode_if_json(tool) for tool in tools] if tools else None)


def decode_if_json(value: Any) -> Any:
    """Decodes a list or dict that a table stores as a JSON string. Any other value is returned unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value


def type_name(value: Any) -> str:
    return "null" if value is None else type(value).__name__


def _parse_messages(value: Any, role: str) -> list[Message]:
    """A list of messages, or a plain string as one message with the given role."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise BadConversation(f"the {role}'s turn should be text or a list of messages, not {type_name(value)}")
    return [_parse_message(decode_if_json(item), f"message {number}") for number, item in enumerate(value, 1)]


def _parse_message(item: Any, name: str) -> Message:
    """Accepts both OpenAI's keys (role, content) and ShareGPT's (from, value)."""
    if not isinstance(item, dict):
        raise BadConversation(f"{name} should have a role and content, but is {type_name(item)}")
    message = {key: value for key, value in item.items() if value is not None}  # Arrow fills absent keys with null

    role = message.get("role", message.get("from"))
    if not isinstance(role, str) or not role.strip():
        raise BadConversation(f"{name} has no 'role' or 'from'")

    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadConversation(f"{name} has a content part that is not text")
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadConversation(f"the 'content' or 'value' of {name} should be text, not {type_name(content)}")

    extra = {key: value for key, value in message.items() if key not in ("role", "from", "content", "value")}
    return {"role": _ROLES.get(role.strip().lower(), role), "content": content, **extra}
