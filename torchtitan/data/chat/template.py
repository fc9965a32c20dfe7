"""A chat template with its tokenizer: from a conversation to examples, each with the text that is trained on."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.chat.rendering import ANSWER_END, ANSWER_START, compiled
from torchtitan.data.files.conversations import BadConversation, Conversation, Message
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import SPECIAL_MARK, Tokenizer
from torchtitan.tokenizers.settings import TokenizerSettings, listed_ids, token_text
from torchtitan.utils.files import read_text

TEMPLATE_FILE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"

_SPELLED = "\U0010fffe"  # while rendering, before a special token that a message spells
_SPELLED_AS_PRINTED = (json.dumps(_SPELLED)[1:-1], repr(_SPELLED)[1:-1])  # within JSON, or a dict
_RESERVED = re.compile(f"[{_SPELLED}{SPECIAL_MARK}{ANSWER_START}{ANSWER_END}]")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_QUESTION, _ANSWER = {"role": "user", "content": "Which?"}, {"role": "assistant", "content": "Zebras"}


class Example(NamedTuple):
    text: str  # with SPECIAL_MARK before each special token
    spans: list[tuple[int, int]]  # the characters to train on


def templates_in(folder: Path) -> dict[str, str]:
    """A tokenizer folder's templates by name, as AutoTokenizer finds them."""
    files = {"default": folder / TEMPLATE_FILE} | {
        path.stem: path for path in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")
    }
    if found := {name: read_text(path) for name, path in files.items() if path.is_file()}:
        return found
    stated = TokenizerSettings(folder).values.get("chat_template")
    if isinstance(stated, list):
        return {str(each.get("name")): each.get("template", "") for each in stated if isinstance(each, dict)}
    return {"default": stated} if stated else {}


class ChatTemplate:
    """Renders and encodes conversations. A template that does not show the answer's place in a trial is refused."""

    def __init__(self, name: str, sources: Mapping[str, str], tokenizer: Tokenizer, settings: Path | None) -> None:
        """`sources` has "default", and may have "tool_use". `settings` is the folder that names the special tokens."""
        self.name, self.tokenizer = name, tokenizer
        self.sources = {key: sources[key] for key in ("default", "tool_use") if key in sources}
        if "default" not in self.sources:
            raise UserError(f"{name} has several chat templates, and no default. Name one with model.chat_template.")
        stated = TokenizerSettings(settings).values if settings else {}
        tokens = tokenizer.markers() | {key: token_text(stated[key]) for key in stated if key.endswith("_token")}
        self.variables = {key: token for key, token in tokens.items() if token is not None}
        longest_first = sorted(tokenizer.special, key=len, reverse=True)
        self._special = re.compile(f"({_SPELLED}?)({'|'.join(map(re.escape, longest_first))})")
        try:
            self.ending = self._find_ending()
        except BadConversation as error:
            raise UserError(f"The chat template of {name} cannot be used: {error}.") from None

    @property
    def fingerprint(self) -> list[Any]:
        return [self.tokenizer.fingerprint, self.sources, sorted(self.variables.items())]

    @property
    def end_of_turn_id(self) -> int | None:
        """The first special token that follows an answer."""
        found = self._special.match(self.ending.partition(SPECIAL_MARK)[2])
        return self.tokenizer.special[found[2]] if found else None

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of a user's turn, and of the start of the answer."""
        try:
            rendered = self._render(self._escaped([{"role": "user", "content": text}]), None, as_prompt=True)
        except BadConversation as error:
            raise UserError(f"The prompt cannot be sent: {error}.") from None
        return self.tokenizer.encode_marked([rendered.text])[0][0].tolist()

    def stream_answer(self, prompt: list[int], tokens: Iterable[int], stop_ids: Collection[int]) -> Iterator[str]:
        """The text of the assistant's turn, as it arrives. A template may end the turn with plain text."""
        ending, answer, shown = self.ending.partition(SPECIAL_MARK)[0].strip(), "", 0
        for text in self.tokenizer.stream_text(prompt, tokens, [*stop_ids, *listed_ids(self.end_of_turn_id)]):
            answer = (answer + text).lstrip()
            if ending and ending in answer:
                answer = answer.partition(ending)[0]
                break
            safe = max(shown, len(answer) - len(ending))
            yield answer[shown:safe]
            shown = safe
        yield answer[shown:]

    def encode(self, examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each example's tokens, and whether each is trained on: it is if any of its characters is."""
        encoded = self.tokenizer.encode_marked([example.text for example in examples])
        for example, (tokens, offsets) in zip(examples, encoded, strict=True):
            starts, stops = offsets[:, 0], np.maximum(offsets[:, 1], offsets[:, 0] + 1)
            is_trained = np.zeros(len(tokens), bool)
            for start, stop in example.spans:
                is_trained |= np.maximum(starts, start) < np.minimum(stops, stop)
            is_trained[:1] = False  # nothing predicts it
            yield tokens, is_trained

    def examples(self, conversation: Conversation) -> list[Example]:
        """One, unless the template rewrites earlier turns as it goes on. Then one for each answer."""
        for role in conversation.unusual_roles:
            if not any(re.search(f"['\"]{re.escape(role)}['\"]", source) for source in self.sources.values()):
                raise BadConversation(f"the chat template does not know the role {role[:40]!r}")
        if not conversation.answers:
            return [Example("", [])]
        messages, tools = self._escaped([_with_reasoning(message) for message in conversation.messages]), None
        if conversation.tools:
            tools = self._escaped(conversation.tools)
        whole = self._render(messages, tools)
        if whole.spans:
            return [_marked_answers(whole, conversation)]
        # An answer that opens the conversation has no prompt to be told from.
        turns = [self._turn(messages[: place + 1], tools) for place in conversation.answers if place > 0]
        if all(whole.text.startswith(turn.text) for turn in turns):
            return [Example(whole.text, [span for turn in turns for span in turn.spans])]
        return turns

    def _turn(self, messages: list[Message], tools: list[Any] | None) -> Example:
        """The example for the last message, whose span is what the message adds to its prompt."""
        prompt, text = self._render(messages[:-1], tools, as_prompt=True).text, self._render(messages, tools).text
        if not text.startswith(prompt):
            raise BadConversation(
                f"the assistant's turn cannot be found, as the template's text through message {len(messages)} does "
                "not start with its prompt for that message; mark the turn with {% generation %} in model.chat_template"
            )
        return Example(text, [(len(prompt), len(text))])

    def _render(self, messages: list[Message], tools: list[Any] | None, *, as_prompt: bool = False) -> Example:
        """The template's text, with the spans of its `generation` blocks."""
        source = self.sources["tool_use" if tools and "tool_use" in self.sources else "default"]
        try:
            text = compiled(source).render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=as_prompt, **self.variables
            )
        except Exception as error:  # a template is a program, and can fail as any does
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadConversation(f"the template failed{line} ({str(error)[:300]})") from None
        for form in _SPELLED_AS_PRINTED:
            text = text.replace(form, _SPELLED)
        text = self._special.sub(lambda found: found[2] if found[1] else SPECIAL_MARK + found[2], text)
        parts = re.split(f"[{ANSWER_START}{ANSWER_END}]", text.replace(_SPELLED, ""))
        ends = np.cumsum([len(part) for part in parts]).tolist()
        return Example("".join(parts), list(zip(ends[::2], ends[1::2], strict=False)))

    def _escaped(self, value: Any) -> Any:
        """A copy in which the special tokens that the text spells can be told from the template's own."""
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value if isinstance(value, int | float | None) else str(value)
        if found := _RESERVED.search(value):
            raise BadConversation(f"the text holds U+{ord(found[0]):X}, which is not a character")
        return self._special.sub(rf"{_SPELLED}\2", value)

    def _find_ending(self) -> str:
        """What follows an answer, from a trial."""
        example, *_ = self.examples(Conversation([_QUESTION, _ANSWER], [1]))
        trained, answer = "".join(example.text[start:stop] for start, stop in example.spans), _ANSWER["content"]
        if answer not in trained or _QUESTION["content"] in trained or _QUESTION["content"] not in example.text:
            raise BadConversation("it does not write a user's message, and then the assistant's in a turn of its own")
        has_prompt = self._render([_QUESTION], None, as_prompt=True) != self._render([_QUESTION], None)
        header = trained.partition(answer)[0].replace(SPECIAL_MARK, "").strip()
        if header and not has_prompt and not self._render([_QUESTION, _ANSWER], None).spans:
            raise BadConversation(
                f"it ignores add_generation_prompt, so the assistant's turn cannot be told from its header {header!r}"
            )
        return example.text.rpartition(answer)[2]


def _marked_answers(whole: Example, conversation: Conversation) -> Example:
    """Leaves out the blocks of those assistant's messages that are not to be trained on."""
    places = [place for place, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    if places == conversation.answers:
        return whole
    if len(places) != len(whole.spans):
        raise BadConversation("only some answers are to be trained on, and the template's blocks are not one for each")
    pairs = zip(places, whole.spans, strict=True)
    return Example(whole.text, [span for place, span in pairs if place in conversation.answers])


def _with_reasoning(message: Message) -> Message:
    """Templates know a message's reasoning by two names, and transformers fills both."""
    reasoning = next((message[key] for key in _REASONING_FIELDS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}
