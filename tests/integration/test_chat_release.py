"""The first version of the reading rules gives the tokens that the release before it did, however it misread a row."""

import json
import os
import random
import subprocess
import sys

import pytest

from tests.integration.test_releases import SECOND, check_out
from tests.support.chat import STYLES, talk, write_rows
from tests.support.random_chats import random_row, write_every_format
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.reading_rules import FIRST_RULES, LATEST_RULES
from torchtitan.data.tokens.encoders import ConversationEncoder
from torchtitan.tokenizers.tiktoken import byte_tokenizer

pytestmark = pytest.mark.not_on_mock("no model runs")

PREPARE_ALL = """
import json, sys
from torchtitan.commands.prepare import main
for flags in json.loads(sys.argv[1]):
    main(flags)
"""
# Rows that the release skipped, or read in part.
OTHER_SHAPES = [
    {"instruction": "Q?", "output": "A."},
    {"prompt": "Q?", "completion": 4},
    {"prompt": json.dumps(talk("Q?")), "completion": "A.", "label": False, "system_prompt": "S."},
    {"text": None, "messages": talk("Q?", "A.")},
    {"messages": talk("Q?", [{"type": "text", "text": "A.", "train": False}]), "functions": [{"name": "f"}]},
    talk("Q?", [{"type": "text", "value": "A."}]),
    [*talk("Q?"), {"role": "assistant", "content": "A.", "train": False, "tool_calls": []}],
    [*talk("Q?"), {"role": "function_call", "content": '{"name": "f"}'}],
]


def cache_content(path, style, rules):
    encoder = ConversationEncoder(ChatTemplate("", {"default": STYLES[style]}, byte_tokenizer(), None), rules)
    reader = DocumentReader("text", True, encoder.convert, rules=rules)
    return b"".join(words.tobytes() for _, words in encoder.encode([reader.read_file(path)]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))])
def test_the_first_rules_give_the_releases_tokens(tmp_path, seed):
    check_out(SECOND, tmp_path)
    generator = random.Random(seed)
    rows = [random_row(generator) for _ in range(20)]
    paths = [*write_every_format(tmp_path, rows), write_rows(tmp_path / "shapes.jsonl", rows + OTHER_SHAPES)]
    styles = [style for style in STYLES if style != "opens think"]  # the release refused that template
    cases = {(path, style): tmp_path / f"cache of {path.name} {style}" for path in paths for style in styles}
    for style in styles:
        (tmp_path / f"{style}.jinja").write_text(STYLES[style])
    commands = [
        [
            *(f"--training.dataset_path={path}", f"--model.chat_template={style}.jinja"),
            *(f"--training.data_cache_path={cache}", "--training.skip_bad_documents"),
        ]
        for (path, style), cache in cases.items()
    ]
    line = [sys.executable, "-c", PREPARE_ALL, json.dumps(commands)]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    prepared = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert prepared.returncode == 0, prepared.stderr[-2000:]

    for (path, style), cache in cases.items():
        (entry,) = cache.glob("*.tokens")
        assert cache_content(path, style, FIRST_RULES) == entry.read_bytes(), (path.name, style)
        if path.stem == "shapes":
            assert cache_content(path, style, LATEST_RULES) != entry.read_bytes()
