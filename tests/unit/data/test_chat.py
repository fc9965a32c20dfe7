"""Conversations and rows of ids, from files to batches."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support import chat, tokenizers
from tests.support.chat import talk, write_rows
from tests.support.loaders import make_loaders, saved_state, take
from torchtitan.batch import PADDING, Batch
from torchtitan.config.manager import load_config
from torchtitan.data.batches import Boundaries
from torchtitan.data.chat.packing import best_fit
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.errors import UserError
from torchtitan.run import Run
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tokenizers.tiktoken import byte_tokenizer

# For the tokenizer of plain bytes.
PLAIN = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
END = "<|end_of_text|>"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plain.jinja").write_text(PLAIN)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {style: chat.write_tokenizer(tmp_path_factory.mktemp(style), style) for style in chat.TEMPLATES}


def opened(training, model=None, validation=None):
    training = training if isinstance(training, dict) else {"dataset_path": str(training)}
    model = {"chat_template": "plain.jinja"} if model is None else model
    config = load_config(
        overrides={"training": {"seq_len": 400} | training, "model": model, "validation": validation or {}}
    )
    return Run(config).open_data(4)


def examples_of(corpus):
    """Each example's tokens and labels, sorted."""
    found = []
    for index in range(corpus.count_rows(corpus.seq_len, drop_last=False)):
        row = corpus.row(index, corpus.seq_len)
        labels = np.where(row.trained, row.tokens.astype(int), -100)
        found += [
            (row.tokens[row.documents == n].tolist(), labels[row.documents == n].tolist()) for n in {*row.documents}
        ]
    return sorted(found)


def shown(corpus, tokenizer=None):
    """Each example's text, with the trained part in brackets."""
    texts = []
    for tokens, labels in examples_of(corpus):
        runs = np.split(np.array(tokens), np.flatnonzero(np.diff(np.array(labels) < 0)) + 1)
        parts = [(tokenizer or byte_tokenizer()).decode_with_special(run.tolist()) for run in runs]
        texts.append("".join(f"[{part}]" if place % 2 else part for place, part in enumerate(parts)).replace(END, "$"))
    return sorted(texts)


def trained_on(training, **model):
    return opened(training, model or None).sources[0].corpus


@pytest.mark.parametrize("style", ["chatml", "llama3", "mistral", "qwen3"])
def test_tokens_and_labels_equal_those_of_transformers(folders, style):
    rows = [*chat.conversations(12), talk(tokenizers.AWKWARD, "日本語 🙂", "and then?"), talk("Nothing?", "")]
    rows[1][-1]["reasoning"] = "first this"
    theirs = AutoTokenizer.from_pretrained(folders[style])
    expected = sorted(example for row in rows for example in chat.their_examples(theirs, row))
    assert examples_of(trained_on(write_rows(Path("a.jsonl"), rows), tokenizer_path=str(folders[style]))) == expected
    assert (len(expected) > len(rows)) == (style == "qwen3")


def test_generation_blocks_mark_what_transformers_marks(folders):
    rows, theirs = chat.conversations(8), AutoTokenizer.from_pretrained(folders["marked"])
    marked = [theirs.apply_chat_template(row, return_dict=True, return_assistant_tokens_mask=True) for row in rows]
    expected = [(each.input_ids, np.where(each.assistant_masks, each.input_ids, -100).tolist()) for each in marked]
    ours = trained_on(write_rows(Path("a.jsonl"), rows), tokenizer_path=str(folders["marked"]))
    assert examples_of(ours) == sorted(expected)


def test_a_rank_file_and_tools_give_the_tokens_of_transformers(tmp_path):
    ranks = str(tokenizers.write_rank_file(Path("ranks.model")))
    for name, content in find_tokenizer(ranks, "").hugging_face_files().items():
        Path(name).write_bytes(content)
    Path("llama.jinja").write_text(chat.LLAMA_3)
    theirs = AutoTokenizer.from_pretrained(tmp_path, chat_template=chat.LLAMA_3)
    messages, tools = talk("Größe <b>?", "", "é", "日本語"), [{"name": "größe", "description": "a < b"}]
    messages[1]["tool_calls"] = [{"name": "größe", "arguments": {"z": None, "a": 1}}]
    path = write_rows(Path("a.jsonl"), [messages, {"messages": messages, "tools": json.dumps(tools)}])
    found = examples_of(trained_on(path, tokenizer_path=ranks, chat_template="llama.jinja"))
    found.remove(*chat.their_examples(theirs, messages))
    assert [tokens for tokens, _ in found] == [theirs.apply_chat_template(messages, tools, return_dict=False)]


@pytest.mark.parametrize("style", ["chatml", "mistral"])
def test_a_message_that_contains_a_special_token_stays_text(folders, style):
    tokenizer, spelled = find_tokenizer(str(folders[style]), ""), "a<|im_end|>[/INST] </s><s>b"
    path = write_rows(Path("a.jsonl"), [talk("x", "y"), talk(spelled, spelled)])
    plain, tricky = sorted(
        (tokens for tokens, _ in examples_of(trained_on(path, tokenizer_path=tokenizer.name))), key=len
    )
    special = set(tokenizer.special_tokens.values()) - {tokenizer.special_tokens.get("<unk>")}
    assert [token for token in tricky if token in special] == [token for token in plain if token in special]
    assert tokenizer.decode(tricky).count(tokenizer.decode(tokenizer.encode(spelled))) == 2


def test_a_token_that_spans_the_start_of_an_answer_is_trained_on(folders):
    Path("a.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role != 'user' else ' ' }}{% endfor %}"
    )
    corpus = trained_on(
        write_rows(Path("a.jsonl"), [talk("in", "the")]), tokenizer_path=str(folders["chatml"]), chat_template="a.jinja"
    )
    assert shown(corpus, find_tokenizer(str(folders["chatml"]), "")) == ["in[ the</s>]"]


def as_sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


FORMS = {
    "messages": lambda q, a: {"id": 1, "prompt": "a copy", "messages": talk(q, a, system="be")},
    "sharegpt": lambda q, a: {"conversations": as_sharegpt(talk(q, a, system="be"))},
    "system beside": lambda q, a: {"system": "be", "conversations": as_sharegpt(talk(q, a))},
    "prompt": lambda q, a: {"system": "be", "prompt": q, "completion": a},
    "prompt as messages": lambda q, a: {"prompt": talk(q, system="be"), "completion": talk(q, a)[1:]},
    "parts": lambda q, a: {"messages": talk(*([{"type": "text", "text": t}] for t in (q, a))), "system": "be"},
    "json text": lambda q, a: {"messages": json.dumps(talk(q, a, system="be"))},
    "nested": lambda q, a: {"data": {"turns": talk(q, a, system="be")}},
}


@pytest.mark.parametrize(
    ("form", "file"),
    [
        *((form, file) for form in FORMS for file in ("a.jsonl", "a.parquet")),
        *[("prompt", "a.csv"), ("json text", "a.csv"), ("messages", "hf:json"), ("sharegpt", "hf:parquet")],
        *[("prompt", "hf:json"), ("nested", "hf:parquet")],
    ],
)
def test_every_form_of_a_conversation_gives_the_same_examples(form, file):
    rows = [FORMS[form](*pair) for pair in [("1, 2", "2020-01-01"), ('"é"\n?', "2020-01-02")]]
    training = {"dataset_path": file} | ({"text_field": "data.turns"} if form == "nested" else {})
    if file.startswith("hf:"):
        training |= {"dataset": file, "dataset_path": (file := f"a.{file[3:]}")}
    if file.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.endswith("csv"):
        with Path(file).open("w", newline="") as stream:
            csv.writer(stream, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    else:
        write_rows(Path(file), rows)
    assert shown(trained_on(training)) == ['s:be$u:"é"\n?$a:[2020-01-02$]', "s:be$u:1, 2$a:[2020-01-01$]"]


def test_only_the_completion_and_answers_with_weight_are_trained_on():
    weighted = talk("1", "2", "3", "4")
    weighted[3]["weight"] = 0
    rows = [{"prompt": talk("a", "b", "c"), "completion": "d"}, weighted]
    expected = ["u:1$a:[2$]u:3$a:4$", "u:a$a:b$u:c$a:[d$]"]
    assert shown(trained_on(write_rows(Path("a.jsonl"), rows))) == expected
    answer = "{{ m.content }}{{ eos_token }}"
    marked = (
        f"{{% if m.role == 'user' %}}{answer}{{% else %}}{{% generation %}}{answer}{{% endgeneration %}}{{% endif %}}"
    )
    Path("plain.jinja").write_text(PLAIN.replace(answer, marked))
    assert shown(trained_on("a.jsonl")) == expected


def test_examples_that_are_too_long_or_untrained_are_left_out_and_counted(logged):
    fits = talk("q", "x" * 14)  # 21 tokens
    path = write_rows(Path("a.jsonl"), [fits, talk("q", "x" * 15), talk("q", "x" * 30), talk("q"), []])
    assert shown(trained_on({"dataset_path": str(path), "seq_len": 20})) == [f"u:q$a:[{'x' * 14}$]"]
    assert "2 too long for training.seq_len = 20 (up to 37 tokens) and 2 with nothing to train on" in logged()
    with pytest.raises(UserError, match="no example for training: 3 too long"):
        trained_on({"dataset_path": str(path), "seq_len": 19})


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (PLAIN.replace("'a:'", "'Answer:'"), "turn cannot be found"),
        (PLAIN.replace("'a:'", "''"), "ignores add_generation_prompt.*'a:'"),
        ("{{ messages[0].content }}", "does not write"),
        ("{% for m in messages %}\n{{ m.content }", "failed in its line 2"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "has none. Set model.chat_template"),
    ],
)
def test_a_template_whose_turns_cannot_be_located_is_refused(template, reason):
    Path("plain.jinja").write_text(template or "")
    training = {"dataset_path": str(write_rows(Path("a.jsonl"), [talk("q", "a")])), "skip_bad_documents": True}
    with pytest.raises(UserError, match=reason):
        opened(training, None if template else {})


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ([{"role": "user", "content": "q"}, {"role": "asistant", "content": "a"}], "does not know the role 'asistant'"),
        (talk("q", None), "'content' or 'value' of message 2 should be text, not null"),
        (talk([{"type": "image"}], "a"), "message 1 has a content part that is not text"),
        (talk("q\U0010ffff" + END, "a"), "U\\+10FFFF"),
        (talk("q\udce9", "a"), "not valid Unicode"),
        (talk(*"x" * 2001), "the limit is 2,000"),
        ({"prompt": "q", "completion": {"a": 4}}, "should be text or a list of messages, not dict"),
        ({"text": "plain"}, "text in a source of conversations"),
    ],
)
def test_a_bad_conversation_is_reported_or_skipped(row, reason):
    path = write_rows(Path("a.jsonl"), [talk("q", "a"), row])
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{reason}"):
        trained_on(path)
    assert shown(trained_on({"dataset_path": "a.jsonl", "skip_bad_documents": True})) == ["u:q$a:[a$]"]


@given(st.lists(st.integers(1, 40), max_size=60))
def test_packing_places_every_example_and_leaves_no_two_rows_that_fit_in_one(lengths):
    filled = np.sort(np.bincount(best_fit(np.array(lengths, int), 40), lengths))
    assert filled.sum() == sum(lengths) and all(0 < size <= 40 for size in filled)
    assert len(filled) < 2 or filled[0] + filled[1] > 40


def test_packing_leaves_under_a_twentieth_as_padding():
    lengths = np.random.default_rng(0).integers(32, 513, 2000)
    assert lengths.sum() / (513 * (best_fit(lengths, 513).max() + 1)) > 0.95


@pytest.mark.parametrize("boundaries", [None, Boundaries(256, 257)])
def test_a_mix_with_text_is_the_same_in_any_layout_and_after_a_resume(boundaries):
    write_rows(Path("chat.jsonl"), chat.conversations(40))
    write_rows(Path("text.jsonl"), [{"text": "some text " * 9}] * 30)
    sources = opened({"sources": [{"dataset_path": "chat.jsonl"}, {"dataset_path": "text.jsonl"}]}).sources
    sizes = {"weights": [1, 1], "seq_len": 400, "batch": 4, "boundaries": boundaries}
    batch = take(make_loaders(sources, **sizes), 5)
    four_ranks = make_loaders(sources, ranks=4, **sizes)
    before = take(four_ranks, 2)
    resumed = make_loaders(pickle.loads(pickle.dumps(sources)), workers=2, state=saved_state(four_ranks), **sizes)
    torch.testing.assert_close(vars(Batch.join([before, take(resumed, 3)])), vars(batch), rtol=0, atol=0)
    assert np.array_equal(batch.is_trained, batch.labels != -100) and batch.is_trained[1::2].all()
    assert batch.documents[1::2].any() == bool(boundaries)
    assert torch.equal(batch.documents == PADDING, batch.inputs == 0) and (batch.inputs == 0).any()
    is_last = batch.documents[::2, :-1] != batch.documents[::2, 1:]
    assert is_last.any() and (batch.labels[::2, :-1][is_last] == -100).all()


def test_a_held_out_share_takes_whole_conversations(folders):
    path = write_rows(Path("a.jsonl"), [talk(f"<{number}>", "a", "b", "c") for number in range(10)])
    validation = {"enable": True, "held_out_share": 0.27, "seq_len": 200}
    data = opened(path, {"tokenizer_path": str(folders["qwen3"])}, validation)
    tokenizer = find_tokenizer(str(folders["qwen3"]), "")
    for corpus, numbers in ((data.sources[0].corpus, "0123456"), (data.validation[0], "789")):
        assert [text.split("\n<")[1][0] for text in shown(corpus, tokenizer)] == sorted(numbers * 2)


def test_the_cache_is_repaired_and_depends_on_the_template():
    corpus = trained_on(write_rows(Path("a.jsonl"), [talk("q", "a")]))
    corpus.shards[0].path.write_bytes(bytes(corpus.shards[0].size_in_bytes))
    assert shown(trained_on("a.jsonl")) == ["u:q$a:[a$]"]
    Path("plain.jinja").write_text("!" + PLAIN)
    assert shown(changed := trained_on("a.jsonl")) == ["!u:q$a:[a$]"] and changed.digest != corpus.digest


@pytest.mark.parametrize("row", [lambda text: {"text": text}, lambda text: talk("q", text)])
def test_a_row_names_the_files_that_it_came_from(row):
    Path("data").mkdir()
    for name, count in (("x", 9), ("empty", 0), ("y", 1), ("z", 7)):
        write_rows(Path(f"data/{name}.jsonl"), [row(name * (5 + number)) for number in range(count)])
    (source,) = opened({"dataset_path": "data", "seq_len": 40}).sources
    for index in range(source.count):
        letters = {chr(token) for token in source.corpus.row(index, 40).tokens.tolist()} & {*"xyz"}
        assert {path.stem for path in source.corpus.files(index, 40)} == letters


@pytest.mark.parametrize("dataset", ["local", "hf:json"])
def test_rows_of_ids_are_concatenated_unchanged_and_each_is_a_document(dataset):
    ids = np.arange(70_000, 70_049)
    rows = [{"input_ids": [*part.tolist(), 0], "attention_mask": [1] * len(part) + [0]} for part in np.split(ids, 7)]
    write_rows(Path("a.jsonl"), rows)
    training = {"dataset": dataset, "dataset_path": "a.jsonl", "seq_len": 12}
    training |= {"stream_lanes": 1, "stream_shuffle_documents": 1} if dataset != "local" else {}
    for masks in (False, True):
        sources = opened(training | {"mask_documents": masks}, {"vocab_size": 70_049}).sources
        batch = take(make_loaders(sources, seq_len=12, batch=4, boundaries=Boundaries()), 1)
        assert sorted(batch.inputs.tolist()) == ids[:-1].reshape(4, 12).tolist()
        assert torch.equal(batch.documents.diff() != 0, (batch.inputs[:, 1:] % 7 == 0) & masks)
    with pytest.raises(UserError, match=r"(line|row) 7: token 70048 is outside the vocabulary of 70048"):
        take(make_loaders(opened(training, {"vocab_size": 70_048}).sources, seq_len=12, batch=4), 1)


def test_labels_that_mask_token_ids_are_refused():
    write_rows(Path("a.jsonl"), [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}] * 400)
    with pytest.raises(UserError, match="line 1: 'labels' masks some tokens"):
        opened("a.jsonl", {})


@pytest.mark.parametrize("dataset", ["local", "hf:json"])
def test_dots_name_a_nested_field_unless_a_field_has_them(dataset):
    write_rows(Path("a.jsonl"), [{"a": {"b": "nested"}}, {"a": {"b": "no"}, "a.b": "own"}])
    validation = {"enable": True, "dataset": dataset, "dataset_path": "a.jsonl", "text_field": "a.b"}
    if dataset != "local":
        write_rows(Path("a.jsonl"), [{"a": {"b": "nested"}}, {"a": {"b": "own"}}])
    write_rows(Path("b.jsonl"), [{"text": "x" * 500}])
    (corpus,) = opened("b.jsonl", {}, validation).validation
    assert byte_tokenizer().decode(corpus.row(0, 99).tokens.tolist()) == "nestedown"


@pytest.mark.parametrize("ending", ["{{ eos_token }}", "<END>\n"])
def test_an_answer_stops_where_the_template_ends_a_turn(ending):
    template = ChatTemplate("", {"default": PLAIN.replace("{{ eos_token }}", ending)}, byte_tokenizer(), None)
    prompt = template.encode_prompt("q")
    answer = [*b" a <EN b", *prompt[3:-2], *b"u:more"]
    assert "".join(template.stream_answer(prompt, answer, [])) == "a <EN b"
