"""A row's conversation in one form, from the forms that datasets are published in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtitan.utils.files import is_unicode

Message = dict[str, Any]

MAX_MESSAGES = 2000  # finding the turns renders a conversation twice for each answer
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    "observation": "tool",
}


class BadConversation(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the places of the messages to train on
    tools: list[Any] | None = None

    @property
    def unusual_roles(self) -> list[str]:
        return [message["role"] for message in self.messages if message["role"] not in _ROLES]


def read_conversation(row: Mapping[str, Any], prompt: Any, completion: Any) -> Conversation:
    """Only the completion's answers are trained on. The row may add `system` and `tools`."""
    before, after = _messages(prompt, "user"), _messages(completion, "assistant")
    if row.get("system") and not any(message["role"] == "system" for message in before + after):
        before = _messages(row["system"], "system") + before
    messages, tools = before + after, decoded(row.get("tools")) or None
    if len(messages) > MAX_MESSAGES:
        raise BadConversation(f"the conversation has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    if not (tools is None or isinstance(tools, list)):
        raise BadConversation("'tools' should be a list")
    if not is_unicode(json.dumps([messages, tools], ensure_ascii=False, default=str)):
        raise BadConversation("the text is not valid Unicode; save the file as UTF-8")
    answers = [
        place
        for place, message in enumerate(after, len(before))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return Conversation(messages, answers, tools and [decoded(tool) for tool in tools])


def decoded(value: Any) -> Any:
    """A list or object that a table holds as JSON text. Any other value is returned as it is."""
    try:
        is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        return json.loads(value, strict=False) if is_json else value
    except (ValueError, RecursionError):
        return value


def type_name(value: Any) -> str:
    return "null" if value is None else type(value).__name__


def _messages(value: Any, role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise BadConversation(f"the {role}'s turn should be text or a list of messages, not {type_name(value)}")
    return [_message(decoded(item), f"message {number}") for number, item in enumerate(value, 1)]


def _message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise BadConversation(f"{name} should have a role and content, but is {type_name(item)}")
    message = {key: value for key, value in item.items() if value is not None}  # a table fills absent keys with null
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if not isinstance(role, str) or not role.strip():
        raise BadConversation(f"{name} has no 'role' or 'from'")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadConversation(f"{name} has a part that is not text")
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadConversation(f"the 'content' or 'value' of {name} should be text, not {type_name(content)}")
    others = {key: value for key, value in message.items() if key not in ("role", "from", "content", "value")}
    return {"role": _ROLES.get(role.strip().lower(), role), "content": content, **others}
