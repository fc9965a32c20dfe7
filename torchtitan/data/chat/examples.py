"""Turns one conversation into the rendered examples to train on.

The text to train on is what the template's `{% generation %}` blocks enclose. Without such blocks, it is each assistant
message, after the prompt that inference would send for it.
"""

import itertools
from collections.abc import Iterable, Iterator

from torchtitan.data.chat.coverage import Coverage
from torchtitan.data.chat.rendering import ESCAPE, Rendered, Renderer, Span, SpecialTokens
from torchtitan.data.chat.turns import Turn, answer_after_other_prompt, turn_not_found
from torchtitan.data.files.conversations import Conversation
from torchtitan.data.files.messages import MASKED, REASONING_FIELDS, THINK_END, THINK_START, Message
from torchtitan.data.files.remarks import Remark
from torchtitan.data.files.values import BadConversation
from torchtitan.data.reading_rules import ReadingRules

# The separate examples of a conversation repeat its history, so together they are quadratic in its length. Those beyond
# this size are not kept, and are rendered again when they are tokenized.
_MAX_KEPT_CHARACTERS = 1 << 20


class ExampleBuilder:
    def __init__(
        self, conversation: Conversation, renderer: Renderer, special_tokens: SpecialTokens, rules: ReadingRules
    ) -> None:
        self.conversation = conversation
        self.renderer = renderer
        self.special_tokens = special_tokens
        self.rules = rules
        self.coverage = Coverage(renderer, conversation.remarks) if rules.checks_rendered_text else None
        self.messages = [self._for_template(message) for message in conversation.messages]
        self.full = renderer.render(self.messages)

    def build(self) -> Iterable[Rendered]:
        """Raises every error and adds every remark before it returns, even if the result is an iterator."""
        return [self._from_generation_blocks()] if self.full.spans else self._from_turns()

    def _for_template(self, message: Message) -> Message:
        # Templates read the reasoning from `thinking` or `reasoning_content`. Fill both, as transformers does.
        reasoning = next((message[key] for key in REASONING_FIELDS if key in message), None)
        if reasoning is not None:
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if not self.rules.adapts_to_templates or message["role"] != "assistant":
            return self.special_tokens.escape(message)
        escaped = self.special_tokens.escape({key: message[key] for key in message if key not in ("weight", MASKED)})
        if ESCAPE in (escaped["content"] or "") and THINK_END in escaped["content"]:
            # These tags are the structure of the answer, so they remain special tokens if the tokenizer has them.
            for tag in (THINK_START, THINK_END):
                escaped["content"] = escaped["content"].replace(ESCAPE + tag, tag, 1)
        return escaped

    def _from_generation_blocks(self) -> Rendered:
        text, spans = self.full
        answers = self.conversation.answers
        assistant = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if assistant != answers or any(self._masked_ranges(index) for index in answers):
            if len(assistant) != len(spans):
                raise BadConversation(
                    "only some answers are to be trained on, but the template does not have one generation block "
                    "for each"
                )
            span_of = dict(zip(assistant, spans, strict=True))
            spans = [span_of[index] for index in answers]

        if self.coverage:
            trained = "\0".join(text[start:stop] for start, stop in spans)
            self.coverage.check_answers([self.messages[index] for index in answers], trained)
            self.coverage.check_inline_reasoning([self.messages[index] for index in answers], text)
            bounds = [0, *itertools.chain(*spans), len(text)]
            context = "\0".join(text[start:stop] for start, stop in zip(bounds[::2], bounds[1::2], strict=True))
            others = sorted(set(range(len(self.messages))) - set(answers))
            self.coverage.check_context([self.messages[index] for index in others], context, with_tools=True)
        if len(spans) == len(answers):
            spans = [
                part for index, span in zip(answers, spans, strict=True) for part in self._unmasked(index, text, span)
            ]
        return Rendered(text, spans)

    def _from_turns(self) -> Iterable[Rendered]:
        """One example if each turn is a prefix of the whole conversation, and otherwise one for each answer."""
        answers = [index for index in self.conversation.answers if index > 0]
        if len(answers) < len(self.conversation.answers):
            self.conversation.remarks.add(Remark("open with an answer, which has no prompt and is not trained on"))
        kept: list[Rendered] = []
        spans: list[Span] = []
        characters = 0
        are_prefixes = True
        checked_messages, checked_text = 0, ""
        for index in answers:
            turn = self._turn(index)
            example = self._example(index, turn)
            if self.coverage:
                new_text = turn.prompt.removeprefix(checked_text)
                new_messages = self.messages[checked_messages:index]
                self.coverage.check_context(new_messages, new_text, with_tools=checked_messages == 0)
                self.coverage.check_answers([self.messages[index]], turn.answer)
                self.coverage.check_inline_reasoning([self.messages[index]], example.text)
                checked_messages, checked_text = index + 1, example.text
            are_prefixes = are_prefixes and self.full.text.startswith(example.text)
            spans += example.spans
            characters += len(example.text)
            if characters <= _MAX_KEPT_CHARACTERS:
                kept.append(example)

        trailing = self.messages[checked_messages:]
        if are_prefixes:
            if self.coverage and trailing:
                self.coverage.check_context(trailing, self.full.text.removeprefix(checked_text), with_tools=False)
            return [Rendered(self.full.text, spans)]
        if trailing:
            self.conversation.remarks.add(
                Remark("have messages after the last answer to train on, which are left out", is_warning=False)
            )
        if len(kept) == len(answers):
            return kept
        return itertools.chain(kept, (self._example(index, self._turn(index)) for index in answers[len(kept) :]))

    def _turn(self, index: int) -> Turn:
        messages = self.messages[: index + 1]
        prompt = self.renderer.prompt(messages[:-1])
        text = self.full.text if len(messages) == len(self.messages) else self.renderer.render(messages).text
        if text.startswith(prompt):
            return Turn(prompt, text[len(prompt) :])
        if not self.rules.adapts_to_templates:
            raise turn_not_found(messages)
        return Turn(prompt, answer_after_other_prompt(self.renderer, messages, self.conversation.remarks))

    def _example(self, index: int, turn: Turn) -> Rendered:
        text = turn.prompt + turn.answer
        return Rendered(text, list(self._unmasked(index, text, (len(turn.prompt), len(text)))))

    def _masked_ranges(self, index: int) -> list[tuple[str, int, int]]:
        return self.conversation.messages[index].get(MASKED, []) if self.rules.normalizes_rows else []

    def _find(self, piece: str, text: str, span: Span, *, last: bool) -> int:
        """Where the span has the piece, or -1. An occurrence within a special token, as in <|im_end|>, is not it."""
        tokens = [match.span() for match in self.special_tokens.pattern.finditer(text, *span)]
        start, stop = span
        while (found := (text.rfind if last else text.find)(piece, start, stop)) >= 0:
            end = found + len(piece)
            if not any(first < edge < after for first, after in tokens for edge in (found, end)):
                break
            start, stop = (start, end - 1) if last else (found + 1, stop)
        return found

    def _unmasked(self, index: int, text: str, span: Span) -> Iterator[Span]:
        """The parts of an answer's span that remain without the ranges that its message masks."""
        gaps = []
        for field, start, stop in self._masked_ranges(index):
            written = self.conversation.messages[index][field]
            escaped = self.messages[index][field]
            # The reasoning comes before the content, and either may repeat the other.
            found = self._find(escaped.strip(), text, span, last=field == "content")
            if found < 0:
                raise BadConversation(
                    f"only parts of message {index + 1} are to be trained on, but the template changes its {field!r}"
                )
            origin = found - (len(escaped) - len(escaped.lstrip()))
            # Where each character of the written text starts in the escaped text, counting its ESCAPE with it.
            positions = [0, *(end for end, character in enumerate(escaped, 1) if character != ESCAPE)]
            gap_start, gap_stop = (origin + positions[min(offset, len(written))] for offset in (start, stop))
            gaps.append((max(gap_start, found), min(gap_stop, found + len(escaped.strip()))))
        position = span[0]
        for gap_start, gap_stop in sorted(gap for gap in gaps if gap[0] < gap[1]):
            if gap_start > position:
                yield position, gap_start
            position = max(position, gap_stop)
        yield position, span[1]
