"""Runs a Jinja chat template as transformers does, and keeps a message's text apart from the special tokens.

Special tokens that the template writes must become special tokens, while the same strings inside a message must stay
text. So `escape` marks those in the messages before rendering, and `to_example` puts SPECIAL_MARK before all others.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from torchtitan.data.files.messages import Message
from torchtitan.data.files.values import BadConversation
from torchtitan.tokenizers.base import SPECIAL_MARK

Span = tuple[int, int]  # a range of characters

# The markers are Unicode noncharacters, which do not occur in text.
ESCAPE = "\U0010fffe"  # before a special token's string inside a message
_GENERATION_START, _GENERATION_END = "\U000ffffe", "\U000fffff"  # around the output of a `generation` block
_SERIALIZED_ESCAPES = (json.dumps(ESCAPE)[1:-1], repr(ESCAPE)[1:-1])  # where a template prints JSON, or a dict
_MARKERS = (ESCAPE, SPECIAL_MARK, _GENERATION_START, _GENERATION_END)

_TEMPLATE_DATE = datetime(2024, 7, 26)  # what strftime_now returns; the real date would change the tokens overnight


class Rendered(NamedTuple):
    """A template's output, which still has the messages' ESCAPE markers."""

    text: str
    spans: list[Span]  # to train on


class Example(NamedTuple):
    """A rendered conversation, or a prefix of one, that is ready for the tokenizer."""

    text: str  # with SPECIAL_MARK before each special token
    spans: list[Span]  # to train on


class SpecialTokens:
    """Tells the special tokens that a template wrote from the same strings in the user's data."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

    def escape(self, value: Any) -> Any:
        """A deep copy with ESCAPE before every special token's string."""
        if isinstance(value, str):
            if not value.isascii() and (marker := next((marker for marker in _MARKERS if marker in value), None)):
                raise BadConversation(f"the text contains U+{ord(marker):X}, which is a Unicode noncharacter")
            return self.pattern.sub(_with_escape, value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value if isinstance(value, int | float | None) else str(value)

    def to_example(self, rendered: Rendered) -> Example:
        cuts = sorted({0, len(rendered.text), *itertools.chain(*rendered.spans)})
        segments = [self._mark(rendered.text[start:stop]) for start, stop in itertools.pairwise(cuts)]
        moved = dict(zip(cuts, itertools.accumulate(map(len, segments), initial=0), strict=True))
        return Example("".join(segments), [(moved[start], moved[stop]) for start, stop in rendered.spans])

    def _mark(self, text: str) -> str:
        return self.pattern.sub(_with_mark, text).replace(ESCAPE + SPECIAL_MARK, "").replace(ESCAPE, "")


class Renderer(NamedTuple):
    """A template, with everything that it gets for one conversation except the messages."""

    source: str
    variables: Mapping[str, Any]  # escaped, unless they are the tokenizer's own

    def render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> Rendered:
        """The output for escaped messages. Its spans are those of the template's `generation` blocks."""
        try:
            text = _compile(self.source).render(
                self.variables, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and can raise anything
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadConversation(f"the template failed{line} ({str(error)[:300]})") from None
        text = restore_escapes(text)
        if _GENERATION_START not in text:
            return Rendered(text, [])
        # The segments alternate between text outside and inside `generation` blocks.
        segments = re.split(f"[{_GENERATION_START}{_GENERATION_END}]", text)
        ends = list(itertools.accumulate(map(len, segments)))
        return Rendered("".join(segments), list(zip(ends[::2], ends[1::2], strict=False)))

    def prompt(self, messages: list[Message]) -> str:
        """What inference would send to get the next answer."""
        return self.render(messages, add_generation_prompt=True).text

    def mentions(self, name: str) -> bool:
        return name in _words_in(self.source)


def restore_escapes(text: str) -> str:
    for serialized in _SERIALIZED_ESCAPES:
        text = text.replace(serialized, ESCAPE)
    return text


def _with_escape(match: re.Match[str]) -> str:
    return ESCAPE + match[0]


def _with_mark(match: re.Match[str]) -> str:
    return SPECIAL_MARK + match[0]


@cache
def _words_in(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))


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
