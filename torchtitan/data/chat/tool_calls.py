"""Gives tool calls the form that a chat template needs. Templates disagree, so probes find that form."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchtitan.data.chat.rendering import Renderer
from torchtitan.data.files.conversations import Conversation
from torchtitan.data.files.messages import Message, function_of, wrapped
from torchtitan.data.files.remarks import Remark
from torchtitan.data.files.values import BadConversation, decode_if_json

_SHORT_ID_LENGTH = 9  # Mistral's templates accept no other
_PROBE_TOOL = {
    "name": "find_zebras",
    "description": "Finds zebras.",
    "parameters": {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}},
}
_PROBE_QUESTION = {"role": "user", "content": "Where?"}
_PROBE_ARGUMENTS = {"place": "Serengeti"}


class CallStyle(NamedTuple):
    """One way to write a call. All defaults together are transformers' documented form."""

    needs_short_ids: bool = False
    needs_null_content: bool = False  # the R1 distills write calls only for a message whose content is None
    needs_text_arguments: bool = False  # DeepSeek's templates concatenate them, where others apply tojson
    is_bare: bool = False  # {"name": ...} instead of {"type": "function", "function": {"name": ...}}


class ToolForms:
    """The forms of tools and calls that one template renders correctly."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._takes_bare_tools = self._writes_tool(_PROBE_TOOL) or not self._writes_tool(wrapped(_PROBE_TOOL))
        styles = itertools.starmap(CallStyle, itertools.product((False, True), repeat=len(CallStyle._fields)))
        working = [style for style in styles if self._writes_call(style)]
        self._style = working[0] if working else None
        self._takes_both_shapes = bool(working) and working[0]._replace(is_bare=True) in working[1:]

    def adapt_tools(self, tools: list[Any]) -> list[Any]:
        if self._takes_bare_tools:
            return tools
        return [wrapped(tool) if isinstance(tool, dict) and "function" not in tool else tool for tool in tools]

    def adapt_messages(self, conversation: Conversation) -> list[Message]:
        """If no style works, the calls stay as written, and the coverage check decides whether they are lost."""
        if self._style is None:
            return conversation.messages
        messages = conversation.messages
        if self._style.needs_short_ids:
            messages = list(_with_short_ids(messages, conversation.remarks))
        return [self._adapt(message, self._style) if "tool_calls" in message else message for message in messages]

    def _adapt(self, message: Message, style: CallStyle) -> Message:
        calls = [
            _in_style(call, style._replace(is_bare="function" not in call) if self._takes_both_shapes else style)
            for call in message["tool_calls"]
        ]
        content = None if style.needs_null_content and not message["content"] else message["content"]
        return {**message, "content": content, "tool_calls": calls}

    def _render_probe(self, messages: list[Message], tool: dict[str, Any]) -> str:
        renderer = self._renderer._replace(variables={**self._renderer.variables, "tools": [tool]})
        try:
            return renderer.render(messages).text
        except BadConversation:
            return ""

    def _writes_tool(self, tool: dict[str, Any]) -> bool:
        return "find_zebras" in self._render_probe([_PROBE_QUESTION], tool)

    def _writes_call(self, style: CallStyle) -> bool:
        call_id = "a" * _SHORT_ID_LENGTH if style.needs_short_ids else "call_probe"
        call = _in_style({"id": call_id, **wrapped({"name": "count_herds", "arguments": _PROBE_ARGUMENTS})}, style)
        answer = {"role": "assistant", "content": None if style.needs_null_content else "", "tool_calls": [call]}
        text = self._render_probe([_PROBE_QUESTION, answer], wrapped(_PROBE_TOOL))
        is_garbled = str(_PROBE_ARGUMENTS) in text or '\\"Serengeti' in text  # a Python dict, or JSON inside JSON
        return "count_herds" in text and "Serengeti" in text and not is_garbled


def _in_style(call: dict[str, Any], style: CallStyle) -> dict[str, Any]:
    function = function_of(call)
    arguments = function["arguments"]
    if not style.needs_text_arguments:
        arguments = decode_if_json(arguments)
        if isinstance(arguments, str):
            raise BadConversation(f"the arguments of the call to {function['name'][:40]!r} are not a JSON object")
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)

    if function is call:
        if style.is_bare:
            return {**call, "arguments": arguments}
        outer = {key: value for key, value in call.items() if key not in ("name", "arguments")}
        return outer | wrapped({"name": call["name"], "arguments": arguments})
    function = {**function, "arguments": arguments}
    if style.is_bare:
        return {key: value for key, value in call.items() if key != "function"} | function
    return {**call, "function": function, "type": call.get("type", "function")}


def _with_short_ids(messages: list[Message], remarks: set[Remark]) -> Iterator[Message]:
    """Replaces ids that are missing or of another length. A result without an id answers the oldest open call."""

    def shortened(written: Any, seed: Any) -> str:
        if isinstance(written, str) and len(written) == _SHORT_ID_LENGTH:
            return written
        remarks.add(
            Remark("have tool calls that got new ids, as the chat template needs 9 characters", is_warning=False)
        )
        return hashlib.sha256(ascii(written or seed).encode()).hexdigest()[:_SHORT_ID_LENGTH]

    open_ids: deque[str] = deque()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                {**call, "id": shortened(call.get("id"), (index, number, messages[index - 1]["content"]))}
                for number, call in enumerate(message["tool_calls"])
            ]
            open_ids = deque(call["id"] for call in calls)
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            oldest = open_ids.popleft() if open_ids else None
            yield {**message, "tool_call_id": shortened(message.get("tool_call_id", oldest), index)}
        else:
            yield message
