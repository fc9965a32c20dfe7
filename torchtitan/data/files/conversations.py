"""Normalizes the rows in which chat datasets are published to one `Conversation` type."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchtitan.data.files.messages import Message, function_of, standard_message
from torchtitan.data.files.remarks import Remark, unused
from torchtitan.data.files.values import (
    BadConversation,
    as_weight,
    bool_if_spelled,
    decode_if_json,
    is_absent,
    is_blank,
    text_if_bool,
    text_if_number,
    type_name,
    with_nan_as_null,
    without_nulls,
)
from torchtitan.data.reading_rules import ReadingRules
from torchtitan.utils.files import is_unicode

INVALID_UNICODE = "the text is not valid Unicode; save the file as UTF-8"
MAX_MESSAGES = 2000  # locating the answers renders the conversation twice for each, which takes quadratic time

# The fields of a row that can accompany its messages.
_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOLS_FIELDS = ("tools", "functions")
_VERDICT_FIELDS = ("label", "kto_tag")  # false marks an undesirable answer in unpaired preference data
_BOOLEANS_AS_NUMBERS = {"0": False, "0.0": False, "1": True, "1.0": True}
_JSON_FIELDS = (*_TOOLS_FIELDS, "chat_template_kwargs", "documents")
OPTION_FIELDS = (*_SYSTEM_FIELDS, *_VERDICT_FIELDS, *_JSON_FIELDS)
# Without these, an answer is trained on without its question, or not at all.
_ESSENTIAL_FIELDS = ("images", "image", "videos", "audios", "chosen", "rejected", "choices", "input", "context")

# The role that chat templates expect, for each name that datasets use.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_BODY_FIELDS = ("content", "value", "tool_calls", "function_call")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the indices of the assistant messages to train on
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    remarks: set[Remark] = field(default_factory=set)  # the chat template adds its own

    @property
    def nonstandard_roles(self) -> list[str]:
        return [message["role"] for message in self.messages if message["role"] not in _ROLES]


def parse_conversation(options: Mapping[str, Any], prompt: Any, completion: Any, rules: ReadingRules) -> Conversation:
    """Joins `prompt` and `completion`, each a string or a list of messages. `options` are the row's other fields.

    Only the assistant messages in the completion are trained on, except those with a `weight` of 0.
    """
    remarks: set[Remark] = set()
    prompt_messages = _parse_messages(prompt, "user", rules, remarks)
    completion_messages = _parse_messages(completion, "assistant", rules, remarks)
    messages = prompt_messages + completion_messages

    unread = {key: value for key, value in options.items() if not is_absent(value)}
    for name in _JSON_FIELDS if rules.normalizes_rows else ():
        # An empty text is a value for a template variable.
        has_variables = name == "chat_template_kwargs" and isinstance(decode_if_json(unread.get(name)), dict)
        if name in unread and is_blank(unread[name]) and not has_variables:
            del unread[name]
    system = _pop_first(unread, _SYSTEM_FIELDS) if rules.normalizes_rows else options.get("system") or None
    own_systems = [message["content"] for message in messages if message["role"] == "system"]
    if system is not None and not own_systems:
        messages = _parse_messages(system, "system", rules, remarks) + messages
    elif system is not None and system not in own_systems:
        remarks.add(Remark("have a system message, so their different 'system' field is not used"))
    if len(messages) > MAX_MESSAGES:
        raise BadConversation(f"the conversation has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")

    completion_start = len(messages) - len(completion_messages)
    answers = [
        index
        for index, message in enumerate(completion_messages, completion_start)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    tools = _pop_tools(unread, _TOOLS_FIELDS if rules.normalizes_rows else ("tools",))
    conversation = Conversation(messages, answers, tools, remarks=remarks)
    if rules.normalizes_rows:
        conversation = _with_options(conversation, unread)
    everything = [conversation.messages, conversation.tools, conversation.variables]
    if not is_unicode(json.dumps(everything, ensure_ascii=False, default=str)):
        raise BadConversation(INVALID_UNICODE)
    return conversation


def is_message_list(value: Any) -> bool:
    first = decode_if_json(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _pop_first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _pop_tools(fields: dict[str, Any], names: tuple[str, ...]) -> list[Any] | None:
    name = next((name for name in names if name in fields), names[0])
    tools = decode_if_json(fields.pop(name, None)) or None
    if not (tools is None or isinstance(tools, list)):
        raise BadConversation(f"{name!r} should be a list")
    return [decode_if_json(tool) for tool in tools] if tools else None


def _with_options(conversation: Conversation, unread: dict[str, Any]) -> Conversation:
    """Applies the remaining fields of the row, and adds a remark for each that has no meaning here."""
    variables = decode_if_json(unread.pop("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise BadConversation(f"'chat_template_kwargs' should be a JSON object, not {type_name(variables)}")
    variables = {key: bool_if_spelled(value) for key, value in without_nulls(variables).items()}
    if reserved := variables.keys() & {"messages", "add_generation_prompt"}:
        raise BadConversation(f"'chat_template_kwargs' cannot set {min(reserved)!r}")
    if "enable_thinking" in variables:  # templates test it with `is false`, which 0 is not
        variables["enable_thinking"] = bool(as_weight(variables["enable_thinking"], "'enable_thinking'"))
    if "documents" in unread and "documents" not in variables:
        variables["documents"] = decode_if_json(unread.pop("documents"))

    tools = _pop_tools(variables, ("tools",)) or conversation.tools
    if conversation.tools not in (None, tools):
        conversation.remarks.add(unused("field", "tools", is_warning=True))
    for function in (function_of(tool) for tool in tools or () if isinstance(tool, dict)):
        if "parameters" in function:  # axolotl stores each schema as a JSON string, so that Arrow keeps it intact
            function["parameters"] = decode_if_json(function["parameters"])

    answers = conversation.answers
    for name in _VERDICT_FIELDS:
        verdict = bool_if_spelled(unread.get(name))
        number = _BOOLEANS_AS_NUMBERS.get(str(verdict).strip())
        if name == "kto_tag" and number is not None:
            verdict = number
        elif number is False:  # it may also be the number of a class
            del unread[name]
            conversation.remarks.add(Remark(f"have a {name!r} of 0, and are trained on: only false leaves a row out"))
        if isinstance(verdict, bool):
            del unread[name]
        if verdict is False:
            answers = []
            conversation.remarks.add(Remark(f"are marked as undesirable by {name!r}, and are not trained on"))
    for name, value in unread.items():
        if value not in ([], "[]"):
            conversation.remarks.add(unused("field", name, is_warning=name in _ESSENTIAL_FIELDS))
    return replace(conversation, answers=answers, tools=tools, variables=variables)


def _parse_messages(value: Any, role: str, rules: ReadingRules, remarks: set[Remark]) -> list[Message]:
    """A list of messages, or a plain string as one message with the given role."""
    if rules.normalizes_rows:
        decoded = decode_if_json(value)
        value = decoded if _holds_turns(decoded, role) else text_if_number(value)
        value = text_if_bool(value) if role == "assistant" else value
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise BadConversation(f"the {role}'s turn should be text or a list of messages, not {type_name(value)}")
    items = enumerate(map(decode_if_json, value), 1)
    return [_parse_message(item, f"message {number}", rules, remarks) for number, item in items]


def _holds_turns(decoded: Any, role: str) -> bool:
    """Whether JSON in a prompt or a completion is its messages. A text may also be JSON, with similar keys."""
    if not is_message_list(decoded):
        return False
    items = [without_nulls(item) for item in map(decode_if_json, decoded) if isinstance(item, dict)]
    written = [str(item.get("role", item.get("from"))).strip().lower() for item in items]
    roles = ["assistant" if name == "function_call" else _ROLES.get(name) for name in written]
    if role == "assistant" and roles[0] in ("system", "developer", "user"):
        return False  # an answer that spells out a dialogue
    return any(known and not item.keys().isdisjoint(_BODY_FIELDS) for known, item in zip(roles, items, strict=True))


def _parse_message(item: Any, name: str, rules: ReadingRules, remarks: set[Remark]) -> Message:
    """Accepts both OpenAI's keys (role, content) and ShareGPT's (from, value)."""
    if not isinstance(item, dict):
        raise BadConversation(f"{name} should have a role and content, but is {type_name(item)}")
    message = without_nulls(with_nan_as_null(item) if rules.normalizes_rows else item)
    for sharegpt_key, key in _SHAREGPT_KEYS.items():
        if sharegpt_key in message and message.setdefault(key, value := message.pop(sharegpt_key)) != value:
            remarks.add(unused("message field", sharegpt_key))

    role = message.get("role")
    if not isinstance(role, str) or not role.strip():
        raise BadConversation(f"{name} has no 'role' or 'from'")
    message["role"] = _ROLES.get(role.strip().lower(), role)
    is_plain = len(message) == 2 and isinstance(message.get("content"), str) and message["role"] in _ROLES
    if rules.normalizes_rows and not is_plain:
        message = standard_message(message, message["role"], name, remarks)

    content = message.pop("content", None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadConversation(f"{name} has a content part that is not text")
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadConversation(f"the 'content' or 'value' of {name} should be text, not {type_name(content)}")
    return {"role": message.pop("role"), "content": content, **message}
