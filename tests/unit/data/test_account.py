"""The log accounts for each source, in the same words from a cold and from a warm cache."""

import json
from pathlib import Path

import pytest

from tests.support import chat, producer_folders
from torchtitan.config.manager import load_config
from torchtitan.data.tokens import loading
from torchtitan.run import Run


@pytest.fixture
def account(tmp_path, monkeypatch, logged):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "_ENTRY_BYTES", 1)  # an entry for each file, so that their counts have to be added
    Path("data").mkdir()

    def account(**keys):
        before = len(logged())
        values = {"training.dataset_path": "data", "training.seq_len": 8, "training.data_cache_path": "cache"}
        Run(load_config(overrides=values | keys)).open_data(1)
        lines = [line.split(" ", 2)[2] for line in logged()[before:].splitlines()]  # without the time
        return [line for line in lines if not line.startswith(("Tokenizing", "Chat template"))]

    return account


def test_the_account_of_text(account):
    rows = '{"text": "12345678"}\n' * 2
    producer_folders.put(
        Path("data"), {"a.jsonl": rows + "{\n", "b.jsonl": rows, "bad.jsonl": "{\n", "c.jsonl": "", "d.png": ""}
    )
    keys = {"training.skip_bad_documents": True, "validation.held_out_share": 0.25, "validation.enable": True}
    cold = account(**keys)
    assert cold[:3] == [
        "Data: data, 30 tokens in 3 sequences",
        "  Files for training: data/a.jsonl, data/b.jsonl, data/bad.jsonl, data/c.jsonl; "
        "of these, empty: data/c.jsonl; not data: data/d.png",
        "  6 rows gave 40 tokens, of which 60.0% are trained on and 25.0% are held out",
    ]
    assert "Skipped 2 bad rows" in cold[3] and "a.jsonl, line 3" in cold[3]
    assert cold[4:] == ["Validation: held out of data, 10 tokens"]
    assert account(**keys) == cold

    for path in Path("cache").glob("*.tokens.json"):  # as an earlier release wrote them
        record = json.loads(path.read_text())
        path.write_text(json.dumps({key: value for key, value in record.items() if key not in ("rows", "notes")}))
    assert account(**keys)[2].startswith("  40 tokens, of which")


def test_the_account_of_token_files(account):
    producer_folders.dolma(Path("data"))
    assert account(**{"training.token_dtype": "uint16"})[1:] == [
        "  Files for training: data/part-0-00000.npy, data/part-1-00000.npy; "
        "side files: data/meta/0.done, data/meta/1.done, data/meta/2.done; only zeros: data/part-2-00000.npy",
        "  40 tokens, of which 80.0% are trained on",
    ]


def test_the_account_of_conversations(account):
    question, answer = chat.talk("a", "b")
    rows = [[question, answer], [question, answer | {"reasoning_content": "because"}], chat.talk("a", "long " * 99)]
    for name in ("a", "b"):
        chat.write_rows(Path(f"data/{name}.jsonl"), rows)
    keys = {"model.tokenizer_path": str(chat.write_tokenizer(Path("tokenizer"), "chatml")), "training.seq_len": 64}
    cold = account(**keys)
    assert cold[2].startswith("  6 rows gave ")
    assert "2 of 6 rows" in cold[3] and "reasoning" in cold[3] and "first: data/a.jsonl, line 2" in cold[3]
    assert "Dropped from the 6 training examples in data: 2 too long" in cold[4]
    assert account(**keys) == cold
