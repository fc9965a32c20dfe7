"""Checks that what a conversation holds is in the rendered text, and adds a remark for what a template left out.

Each piece of a message must have an occurrence of its own, as written or as JSON or Python would quote it. White space
at the ends of a piece does not count, because most templates trim it.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchtitan.data.chat.rendering import Renderer, restore_escapes
from torchtitan.data.chat.turns import split_inline_reasoning
from torchtitan.data.files.messages import REASONING_FIELDS, THINK_END, Message, function_of
from torchtitan.data.files.remarks import Remark, unused
from torchtitan.data.files.values import BadConversation

_TOOL_CALL = "a tool call"
_MESSAGE_FIELDS = frozenset(("role", "content", "tool_calls", *REASONING_FIELDS))
_CALL_FIELDS = ("name", "arguments", "function", "type")
_CONTENT_NAMES = {"assistant": "an answer's text", "tool": "a tool's result"}


class _Piece(NamedTuple):
    what: str
    text: str


class Coverage(NamedTuple):
    """The checks for one conversation. Messages and tools are escaped, like the text."""

    renderer: Renderer
    remarks: set[Remark]

    def check_answers(self, messages: list[Message], trained_text: str) -> None:
        lost = self._lost(messages, [], trained_text)
        if _TOOL_CALL in lost:
            raise BadConversation(
                "the chat template leaves out a tool call, so the answer would be trained without it; set "
                "model.chat_template to one that writes tool_calls, or write the calls in the message's content"
            )
        self.remarks.update(Remark(f"have {what} that the chat template drops or changes") for what in lost)
        if not all(message["content"] or "tool_calls" in message for message in messages):
            self.remarks.add(Remark("have an empty answer, which is trained on"))

    def check_inline_reasoning(self, messages: list[Message], text: str) -> None:
        """`text` includes the prompt, which may be what closes the template's own thinking block."""
        for content in (message["content"] or "" for message in messages):
            if THINK_END in content and text.rpartition(content.strip())[0].rstrip().endswith(THINK_END):
                self.remarks.add(
                    Remark("have reasoning in an answer's text, which is trained on after the template's own </think>")
                )

    def check_context(self, messages: list[Message], text: str, *, with_tools: bool) -> None:
        tools = (self.renderer.variables["tools"] or []) if with_tools else []
        for what in self._lost(messages, tools, text):
            self.remarks.add(Remark(f"have {what} that the chat template drops from the prompt, or changes"))

    def _lost(self, messages: list[Message], tools: list[Any], text: str) -> set[str]:
        pieces = [piece for message in messages for piece in _pieces_of(message)]
        for function in (function_of(tool) if isinstance(tool, dict) else {"name": tool} for tool in tools):
            described = [function.get("name"), function.get("description")]
            pieces += [_Piece("a tool definition", leaf) for leaf in _leaves(described)]
        lost = set()
        # Longest first, so that a short piece does not take its occurrence from within a longer one.
        for piece in sorted(pieces, key=lambda piece: -len(piece.text)):
            if (rest := _without(piece.text, text)) is None:
                lost.add(piece.what)
            else:
                text = rest
        for message in messages:
            if len(message) > 2:  # it has more than a role and content
                self._check_other_fields(message, text)
        return lost

    def _check_other_fields(self, message: Message, text: str) -> None:
        fields = [("message field", key, message[key]) for key in message.keys() - _MESSAGE_FIELDS]
        for call in message.get("tool_calls", ()):
            items = (call | function_of(call)).items()
            fields += [("tool call field", key, value) for key, value in items if key not in _CALL_FIELDS]
        for kind, key, value in fields:
            is_named = self.renderer.mentions(key) or f'"{key}"' in text
            if not (is_named and all(_without(leaf, text) is not None for leaf in _leaves(value))):
                self.remarks.add(unused(kind, key))


def _pieces_of(message: Message) -> Iterator[_Piece]:
    for call in message.get("tool_calls", ()):
        function = function_of(call)
        yield from (_Piece(_TOOL_CALL, leaf) for leaf in _leaves([function["name"], function["arguments"]]))
    role = message["role"]
    content = message["content"] or ""
    if len(message) > 2:  # it has more than a role and content
        reasonings = {message[key].strip() for key in REASONING_FIELDS if key in message}
        yield from (_Piece("reasoning", reasoning) for reasoning in sorted(reasonings) if reasoning)
    if role == "assistant":
        reasoning, content = split_inline_reasoning(content)
        if reasoning := reasoning.strip():
            yield _Piece("reasoning", reasoning)
    if content := content.strip():
        yield _Piece(_CONTENT_NAMES.get(role) or f"a {role} message", content)


def _leaves(value: Any) -> Iterator[str]:
    """The keys, strings and numbers in a JSON value. Templates spell booleans and nulls in too many ways."""
    if isinstance(value, dict | list):
        items: Iterable[Any] = [*value, *value.values()] if isinstance(value, dict) else value
        for item in items:
            yield from _leaves(item)
    elif not isinstance(value, bool | None) and (text := str(value).strip()):
        yield text


def _without(piece: str, text: str) -> str | None:
    """The text with a gap in place of the piece's last occurrence, or None if it has none."""
    for spelling in _spellings(piece):
        before, found, after = text.rpartition(spelling)
        if found:
            return f"{before}\0{after}"
    return None


def _spellings(piece: str) -> Iterator[str]:
    yield piece
    for quoted in (json.dumps(piece, ensure_ascii=False), json.dumps(piece), repr(piece)):
        yield restore_escapes(quoted[1:-1])
