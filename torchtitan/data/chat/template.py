"""A chat template with its tokenizer: it turns conversations into tokens and loss masks, and prompts for `generate`."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.data.chat.examples import ExampleBuilder
from torchtitan.data.chat.rendering import Example, Renderer, SpecialTokens
from torchtitan.data.chat.tool_calls import ToolForms
from torchtitan.data.chat.turns import PROBE_ANSWER, PROBE_QUESTION, needs_reasoning_field, with_reasoning_field
from torchtitan.data.files.conversations import Conversation
from torchtitan.data.files.remarks import unused
from torchtitan.data.files.values import BadConversation
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import SPECIAL_MARK, Tokenizer
from torchtitan.tokenizers.settings import TokenizerSettings, listed_ids, token_text
from torchtitan.utils.files import read_text

TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"  # a folder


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
        self._special_tokens = SpecialTokens(tokenizer.special_tokens)
        self._tool_forms: dict[str, ToolForms] = {}  # by source. They are probed only once a row has tools or calls
        self._needs_reasoning_field = {
            source: needs_reasoning_field(self._renderer(source, {})) for source in self.sources.values()
        }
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
        match = self._special_tokens.pattern.match(from_first_special)
        return self.tokenizer.special_tokens[match[0]] if match else None

    def examples(self, conversation: Conversation, rules: ReadingRules = LATEST_RULES) -> Iterable[Example]:
        """Usually one example. A template that rewrites earlier turns, as Qwen3's does, gives one for each answer."""
        for role in conversation.nonstandard_roles:
            if not any(re.search(f"['\"]{re.escape(role)}['\"]", source) for source in self.sources.values()):
                raise BadConversation(f"the chat template does not know the role {role[:40]!r}")
        if not conversation.answers:
            return [Example("", [])]  # packing drops it, and counts it in a warning
        source = self.sources["tool_use" if conversation.tools and "tool_use" in self.sources else "default"]
        if rules.adapts_to_templates:
            if self._needs_reasoning_field[source]:
                conversation = replace(conversation, messages=list(map(with_reasoning_field, conversation.messages)))
            conversation = self._with_adapted_tools(conversation, source)
        renderer = self._renderer(source, {"tools": conversation.tools, **conversation.variables})
        for name in conversation.variables:
            if not renderer.mentions(name):
                conversation.remarks.add(unused("template variable", name, is_warning=True))
        rendered = ExampleBuilder(conversation, renderer, self._special_tokens, rules).build()
        return map(self._special_tokens.to_example, rendered)

    def encode(self, examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each example's tokens and loss mask. A token is trained on if any of its characters is."""
        encoded = self.tokenizer.encode_marked([example.text for example in examples])
        for example, (tokens, offsets) in zip(examples, encoded, strict=True):
            token_starts = offsets[:, 0]  # offsets: [tokens, 2]
            token_stops = np.maximum(offsets[:, 1], token_starts + 1)  # a token may have an empty range
            is_trained = np.zeros(len(example.text) + 2, np.int32)  # [characters], shifted by one and padded
            for start, stop in example.spans:
                is_trained[start + 1 : stop + 1] = 1
            trained_before = is_trained.cumsum(out=is_trained)
            loss_mask = trained_before[token_stops] > trained_before[token_starts]
            loss_mask[:1] = False  # nothing predicts the first token
            yield tokens, loss_mask

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of one user message, followed by the generation prompt."""
        try:
            messages = self._special_tokens.escape([{"role": "user", "content": text}])
            prompt = self._renderer(self.sources["default"], {}).render(messages, add_generation_prompt=True)
        except BadConversation as error:
            raise UserError(f"The prompt cannot be rendered: {error}.") from None
        ((tokens, _),) = self.tokenizer.encode_marked([self._special_tokens.to_example(prompt).text])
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

    def _renderer(self, source: str, row_variables: dict[str, Any]) -> Renderer:
        variables = {"tools": None, "documents": None, **self.variables}
        return Renderer(source, variables | self._special_tokens.escape(row_variables))

    def _with_adapted_tools(self, conversation: Conversation, source: str) -> Conversation:
        if not (conversation.tools or any("tool_calls" in message for message in conversation.messages)):
            return conversation
        if source not in self._tool_forms:
            self._tool_forms[source] = ToolForms(self._renderer(source, {}))
        forms = self._tool_forms[source]
        tools = forms.adapt_tools(conversation.tools) if conversation.tools else None
        return replace(conversation, messages=forms.adapt_messages(conversation), tools=tools)

    def _probe_ending(self) -> str:
        """Renders a short conversation to check the template, and returns the text that follows the answer."""
        question, answer = PROBE_QUESTION["content"], PROBE_ANSWER["content"]
        (example,) = self.examples(Conversation([PROBE_QUESTION, PROBE_ANSWER], answers=[1]))
        trained = "".join(example.text[start:stop] for start, stop in example.spans)
        if answer not in trained or question in trained or question not in example.text:
            raise BadConversation("it does not write a user's message, and then the assistant's in a turn of its own")

        renderer = self._renderer(self.sources["default"], {})
        has_generation_prompt = renderer.prompt([PROBE_QUESTION]) != renderer.render([PROBE_QUESTION]).text
        has_generation_blocks = bool(renderer.render([PROBE_QUESTION, PROBE_ANSWER]).spans)
        header = trained.partition(answer)[0].replace(SPECIAL_MARK, "").strip()
        if header and not has_generation_prompt and not has_generation_blocks:
            raise BadConversation(
                f"it ignores add_generation_prompt, so the assistant's turn cannot be told from its header {header!r}"
            )
        return example.text.rpartition(answer)[2]
