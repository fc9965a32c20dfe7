"""Seeded random conversations, through every file format and style of template."""

import json
import random
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chat import STYLES, read_chat, write_rows
from tests.support.random_chats import random_row, write_every_format
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.tokenizers.tiktoken import byte_tokenizer

NOTE_FOR_LETTER = {"A": "an answer's text", "R": "reasoning", "C": "a tool call", "S": "a system message"}
NOTE_FOR_LETTER |= {"U": "a user message", "T": "a tool's result", "D": "a tool definition"}
WORD = re.compile(r"[A-Z]\d+x")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 10))]


def words_in(value):
    return set(WORD.findall(json.dumps(value)))


def template_of(style):
    return ChatTemplate("", {"default": STYLES[style]}, byte_tokenizer(), None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("style", STYLES)
def test_every_format_gives_the_same_tokens_and_counts(tmp_path, style, seed):
    generator = random.Random(seed)
    template = template_of(style)
    results = []
    for path in write_every_format(tmp_path, [random_row(generator) for _ in range(25)]):
        reader, texts = read_chat(path, template, skip_bad=True)
        results.append((texts, reader.rows, reader.skipped, {key: note.count for key, note in reader.notes.items()}))
        assert results[-1] == results[0], path.name
    assert len(results[0][0]) >= 10


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("style", STYLES)
def test_every_piece_is_trained_on_or_reported_and_follows_the_prompt_of_inference(tmp_path, style, seed):
    generator = random.Random(seed)
    template = template_of(style)
    for row in (random_row(generator) for _ in range(60)):
        messages = row["messages"]
        answers = [
            i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1)
        ]
        reader, texts = read_chat(write_rows(tmp_path / "a.jsonl", [row]), template, skip_bad=True)
        if reader.skipped:
            assert "leaves out a tool call" in reader.first_skipped and style in ("plain", "opens think")
            assert any("tool_calls" in messages[index] for index in answers)
            continue

        def is_reported(word, ending, notes=reader.notes):
            return f"have {NOTE_FOR_LETTER[word[0]]} that the chat template drops {ending}" in notes

        wanted = words_in([messages[index] for index in answers])
        spans = [match for text in texts for match in re.finditer("⟦(.*?)⟧", text, re.DOTALL)]
        trained = [word for span in spans for word in WORD.findall(span[1])]
        assert len(trained) == len(set(trained)) and set(trained) <= wanted, "each answer once, and nothing else"
        lost = {word[0] for word in wanted - set(trained)}
        assert lost == {letter for letter in "ARC" if is_reported(letter, "or changes")}, row
        if not answers:
            continue
        context = words_in([messages[: answers[-1]], row.get("tools")]) - wanted
        assert all(is_reported(word, "from the prompt, or changes") for word in context - words_in(texts)), row

        if style == "opens think" and "tools" in row:
            continue  # transformers cannot render calls whose arguments are objects with this template
        variables = {"tools": row.get("tools"), "eos_token": "$", **row.get("chat_template_kwargs", {})}
        for index, span in zip(answers, spans, strict=True):
            (prompt,), _ = render_jinja_template(
                [messages[:index]], chat_template=STYLES[style], add_generation_prompt=True, **variables
            )
            assert re.sub("[⟦⟧]", "", span.string[: span.start()]) == prompt
