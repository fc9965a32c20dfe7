"""Renders conversations with a Jinja chat template, as transformers does, and finds the text to train on.

The text to train on is what the template's `{% generation %}` blocks enclose. Without such blocks, it is what each
assistant message adds to the prompt that inference would send for that message.

Special tokens that the template writes must become special tokens, while the same strings inside a message must stay
text. So `_escape` marks those in the messages before rendering, and `_render` puts SPECIAL_MARK before all others.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import numpy as np

from torchtitan.data.files.conversations import BadConversation, Conversation, Message
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import SPECIAL_MARK, Tokenizer
from torchtitan.tokenizers.settings import TokenizerSettings, listed_ids, token_text
from torchtitan.utils.files import read_text

TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"  # a folder

# The markers are Unicode noncharacters, which do not occur in text.
_GENERATION_START, _GENERATION_END = "\U000ffffe", "\U000fffff"  # around the output of a `generation` block
_ESCAPE = "\U0010fffe"  # before a special token's string inside a message
_SERIALIZED_ESCAPES = (json.dumps(_ESCAPE)[1:-1], repr(_ESCAPE)[1:-1])  # where a template prints JSON, or a dict
_ANY_MARKER = re.compile(f"[{_ESCAPE}{SPECIAL_MARK}{_GENERATION_START}{_GENERATION_END}]")

_TEMPLATE_DATE = datetime(2024, 7, 26)  # what strftime_now returns; the real date would change the tokens overnight
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PROBE_QUESTION = {"role": "user", "content": "Which?"}
_PROBE_ANSWER = {"role": "assistant", "content": "Zebras"}


class Example(NamedTuple):
    """A rendered conversation, or a prefix of one."""

    text: str  # with SPECIAL_MARK before each special token
    spans: list[tuple[int, int]]  # the character ranges to train on


def templates_in(folder: Path) -> dict[str, str]:
    """The chat templates in a tokenizer's folder, by name, as AutoTokenizer finds them."""
    paths = {"default": folder / TEMPLATE_FILE}
    paths |= {path.stem: path for path in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
    if from_files := {name: read_text(path) for name, path in paths.items() if path.is_file()}:
        return from_files
    from_config = TokenizerSettings(folder).values.get("chat_template")
    if isinstance(from_config, list):
        return {str(item.get("name")): item.get("template", "") for item in from_config if isinstance(item, dict)}
    return {"default": from_config} if from_config else {}


class ChatTemplate:
    """A chat template with its tokenizer. It is refused if the answer cannot be located in a probe conversation."""

    def __init__(self, name: str, sources: Mapping[str, str], tokenizer: Tokenizer, settings: Path | None) -> None:
        """`sources` holds the Jinja source named "default", and optionally one named "tool_use".

        `settings` is the folder whose tokenizer config defines template variables such as `eos_token`.
        """
        self.name = name
        self.tokenizer = tokenizer
        self.sources = {key: sources[key] for key in ("default", "tool_use") if key in sources}
        if "default" not in self.sources:
            raise UserError(f"{name} has several chat templates, and no default. Name one with model.chat_template.")

        config = TokenizerSettings(settings).values if settings else {}
        tokens = tokenizer.bos_eos_tokens() | {key: token_text(config[key]) for key in config if key.endswith("_token")}
        self.variables = {key: token for key, token in tokens.items() if token is not None}
        longest_first = sorted(tokenizer.special_tokens, key=len, reverse=True)
        self._special_token = re.compile(f"(?P<escape>{_ESCAPE}?)(?P<token>{'|'.join(map(re.escape, longest_first))})")
        try:
            self.ending = self._probe_ending()  # the text that follows an answer
        except BadConversation as error:
            raise UserError(f"The chat template of {name} cannot be used: {error}.") from None

    @property
    def fingerprint(self) -> list[Any]:
        return [self.tokenizer.fingerprint, self.sources, sorted(self.variables.items())]

    @property
    def end_of_turn_id(self) -> int | None:
        """The first special token that follows an answer."""
        _, _, from_first_special = self.ending.partition(SPECIAL_MARK)
        match = self._special_token.match(from_first_special)
        return self.tokenizer.special_tokens[match["token"]] if match else None

    def examples(self, conversation: Conversation) -> list[Example]:
        """Usually one example. A template that rewrites earlier turns, as Qwen3's does, gives one for each answer."""
        for role in conversation.nonstandard_roles:
            if not any(re.search(f"['\"]{re.escape(role)}['\"]", source) for source in self.sources.values()):
                raise BadConversation(f"the chat template does not know the role {role[:40]!r}")
        if not conversation.answers:
            return [Example("", [])]  # packing drops it, and counts it in a warning
        messages = self._escape([_with_reasoning_aliases(message) for message in conversation.messages])
        tools = self._escape(conversation.tools) if conversation.tools else None
        full = self._render(messages, tools)
        if full.spans:
            return [_keep_trained_generation_blocks(full, conversation)]

        # An answer that opens the conversation is not trained on, as it has no prompt to be compared with.
        turns = [self._render_turn(messages[: index + 1], tools) for index in conversation.answers if index > 0]
        if all(full.text.startswith(turn.text) for turn in turns):
            return [Example(full.text, [span for turn in turns for span in turn.spans])]
        return turns

    def encode(self, examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each example's tokens and loss mask. A token is trained on if any of its characters is."""
        encoded = self.tokenizer.encode_marked([example.text for example in examples])
        for example, (tokens, offsets) in zip(examples, encoded, strict=True):
            token_starts = offsets[:, 0]  # offsets: [tokens, 2]
            token_stops = np.maximum(offsets[:, 1], token_starts + 1)  # a token may have an empty range
            loss_mask = np.zeros(len(tokens), bool)
            for start, stop in example.spans:
                loss_mask |= np.maximum(token_starts, start) < np.minimum(token_stops, stop)
            loss_mask[:1] = False  # nothing predicts the first token
            yield tokens, loss_mask

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of one user message, followed by the generation prompt."""
        try:
            messages = self._escape([{"role": "user", "content": text}])
            prompt = self._render(messages, None, add_generation_prompt=True)
        except BadConversation as error:
            raise UserError(f"The prompt cannot be rendered: {error}.") from None
        ((tokens, _),) = self.tokenizer.encode_marked([prompt.text])
        return tokens.tolist()

    def stream_answer(self, prompt: list[int], tokens: Iterable[int], stop_ids: Collection[int]) -> Iterator[str]:
        """Yields the text of a generated answer as it arrives, up to the end of the turn."""
        stop_ids = [*stop_ids, *listed_ids(self.end_of_turn_id)]
        stop_text = self.ending.partition(SPECIAL_MARK)[0].strip()  # a template may end a turn with plain text
        answer = ""
        yielded = 0
        for text in self.tokenizer.stream_text(prompt, tokens, stop_ids):
            answer = (answer + text).lstrip()
            if stop_text and stop_text in answer:
                answer = answer.partition(stop_text)[0]
                break
            end = max(yielded, len(answer) - len(stop_text))  # hold back what could be the start of stop_text
            yield answer[yielded:end]
            yielded = end
        yield answer[yielded:]

    def _render_turn(self, messages: list[Message], tools: list[Any] | None) -> Example:
        """The example that trains on the last message only. Its span is what that message adds to its prompt."""
        prompt = self._render(messages[:-1], tools, add_generation_prompt=True).text
        text = self._render(messages, tools).text
        if not text.startswith(prompt):
            raise BadConversation(
                f"the assistant's turn cannot be found, as the template's text through message {len(messages)} does "
                "not start with its prompt for that message; mark the turn with {% generation %} in model.chat_template"
            )
        return Example(text, [(len(prompt), len(text))])

    def _render(
        self, messages: list[Message], tools: list[Any] | None, *, add_generation_prompt: bool = False
    ) -> Example:
        """The template's output for escaped messages, with the spans of its `generation` blocks."""
        source = self.sources["tool_use" if tools and "tool_use" in self.sources else "default"]
        try:
            text = _compile(source).render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self.variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadConversation(f"the template failed{line} ({str(error)[:300]})") from None

        for serialized in _SERIALIZED_ESCAPES:
            text = text.replace(serialized, _ESCAPE)
        text = self._special_token.sub(_mark_unless_escaped, text).replace(_ESCAPE, "")
        # The segments alternate between text outside and inside `generation` blocks.
        segments = re.split(f"[{_GENERATION_START}{_GENERATION_END}]", text)
        ends = list(itertools.accumulate(map(len, segments)))
        return Example("".join(segments), list(zip(ends[::2], ends[1::2], strict=False)))

    def _escape(self, value: Any) -> Any:
        """A deep copy with _ESCAPE before every special token's string, to tell it from those the template writes."""
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value if isinstance(value, int | float | None) else str(value)
        if match := _ANY_MARKER.search(value):
            raise BadConversation(f"the text contains U+{ord(match[0]):X}, which is a Unicode noncharacter")
        return self._special_token.sub(rf"{_ESCAPE}\g<token>", value)

    def _probe_ending(self) -> str:
        """Renders a short conversation to check the template, and returns the text that follows the answer."""
        question, answer = _PROBE_QUESTION["content"], _PROBE_ANSWER["content"]
        example = self.examples(Conversation([_PROBE_QUESTION, _PROBE_ANSWER], answers=[1]))[0]
        trained = "".join(example.text[start:stop] for start, stop in example.spans)
        if answer not in trained or question in trained or question not in example.text:
            raise BadConversation("it does not write a user's message, and then the assistant's in a turn of its own")

        with_generation_prompt = self._render([_PROBE_QUESTION], None, add_generation_prompt=True)
        has_generation_prompt = with_generation_prompt != self._render([_PROBE_QUESTION], None)
        has_generation_blocks = bool(self._render([_PROBE_QUESTION, _PROBE_ANSWER], None).spans)
        header = trained.partition(answer)[0].replace(SPECIAL_MARK, "").strip()
        if header and not has_generation_prompt and not has_generation_blocks:
            raise BadConversation(
                f"it ignores add_generation_prompt, so the assistant's turn cannot be told from its header {header!r}"
            )
        return example.text.rpartition(answer)[2]


def _mark_unless_escaped(match: re.Match[str]) -> str:
    return match["token"] if match["escape"] else SPECIAL_MARK + match["token"]


def _keep_trained_generation_blocks(example: Example, conversation: Conversation) -> Example:
    """Drops the spans of the assistant messages that are not to be trained on."""
    assistant = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    if assistant == conversation.answers:
        return example
    if len(assistant) != len(example.spans):
        raise BadConversation(
            "only some answers are to be trained on, but the template does not have one generation block for each"
        )
    spans = [span for index, span in zip(assistant, example.spans, strict=True) if index in conversation.answers]
    return Example(example.text, spans)


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read a message's reasoning from `thinking` or `reasoning_content`. Fills both, as transformers does."""
    reasoning = next((message[key] for key in _REASONING_FIELDS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


@cache
def _compile(source: str) -> jinja2.Template:
    """Compiles a template in the Jinja environment that transformers gives it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _TEMPLATE_DATE.strftime}
    return environment.from_string(source)


class _GenerationTag(jinja2.ext.Extension):
    """Implements `{% generation %}` by putting markers around the block's output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_enclose"), [], [], body).set_lineno(line)

    def _enclose(self, caller: Callable[[], str]) -> str:
        return _GENERATION_START + caller() + _GENERATION_END


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
