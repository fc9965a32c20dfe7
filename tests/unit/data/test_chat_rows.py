"""The rows that other tools accept load, and nothing in a row is lost or changed without a count."""

import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import chat
from tests.support.chat import STYLES, read_chat, talk, write_rows, write_table
from torchtitan.config.schema import DatasetConfig
from torchtitan.data.chat import examples, packing
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.files.documents import DocumentReader, kind_of_files
from torchtitan.data.reading_rules import FIRST_RULES, LATEST_RULES
from torchtitan.data.streaming.hub_dataset import StreamedDataset
from torchtitan.data.tokens.encoders import ConversationEncoder, TokenIdsEncoder
from torchtitan.errors import UserError
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tokenizers.tiktoken import byte_tokenizer

TOOL = {"name": "tide", "description": "Times."}
CALL = {"name": "tide", "arguments": {"port": "Leith"}}
TRAINED_CALL = '(tide {"port": "Leith"})$⟧'


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answered(content="", **fields):
    return [*talk("Q?"), {"role": "assistant", "content": content, **fields}]


def calling(arguments=CALL["arguments"], content=None, **fields):
    return answered(content, tool_calls=[{"function": {"name": "tide", "arguments": arguments}}], **fields)


def part(text, kind="text", **fields):
    return {"type": kind, "value": text, **fields}


def read(row, style="plain", rules=LATEST_RULES):
    """One row's examples, and the phrases of its notes."""
    reader, texts = read_chat(write_rows(Path("a.jsonl"), [row]), style, rules)
    return texts, list(reader.notes)


SHAPES = {
    "alpaca": ({"instruction": "Add.", "input": "4, 5", "output": "9"}, "user:Add.\n4, 5$assistant:⟦9$⟧"),
    "alpaca, no input": ({"instruction": "Q?", "input": "", "output": "A."}, "user:Q?$assistant:⟦A.$⟧"),
    "history": (
        {"instruction": "Q?", "output": "A.", "system": "S.", "history": [["P?", "B."]]},
        "system:S.$user:P?$assistant:⟦B.$⟧user:Q?$assistant:⟦A.$⟧",
    ),
    "dolly": ({"instruction": "Q?", "context": "C.", "response": "A."}, "user:Q?\nC.$assistant:⟦A.$⟧"),
    "orca": ({"system_prompt": "S.", "question": "Q?", "response": "A."}, "system:S.$user:Q?$assistant:⟦A.$⟧"),
    "upper case": ({"INSTRUCTION": "Q?", "RESPONSE": "A."}, "user:Q?$assistant:⟦A.$⟧"),
    "numbers": ({"question": 7, "answer": 0.5}, "user:7$assistant:⟦0.5$⟧"),
    "boolean answer": ({"question": "Q?", "answer": True}, "user:Q?$assistant:⟦True$⟧"),
    "boolean completion": ({"prompt": "Q?", "completion": False}, "user:Q?$assistant:⟦False$⟧"),
    "zero": ({"prompt": "Q?", "completion": 0}, "user:Q?$assistant:⟦0$⟧"),
    "lists": ({"prompt": talk("Q?"), "completion": answered("A.")[1:], "label": True}, "user:Q?$assistant:⟦A.$⟧"),
    "value parts": ({"conversation": talk([part("Q"), part("?")], [part("A.")])}, "user:Q?$assistant:⟦A.$⟧"),
    "masked part": (
        {"messages": talk([part("Q?")], [part("No.", train=False), part(" A.")])},
        "user:Q?$assistant:No.⟦ A.$⟧",
    ),
    "train_detail": (
        {"messages": answered("ab cd ef", train_detail=[{"begin_offset": 3, "end_offset": 4, "train": True}])},
        "user:Q?$assistant:ab ⟦cd⟧ ef⟦$⟧",
    ),
    "carriage returns": ({"prompt": "Q\r\n?", "completion": "A\r."}, "user:Q\r\n?$assistant:⟦A\r.$⟧"),
    "the word text": ({"prompt": "Q\ntext\n?", "completion": "A."}, "user:Q\ntext\n?$assistant:⟦A.$⟧"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_row_is_the_same_conversation_in_every_format(shape):
    row, expected = SHAPES[shape]
    tables = [write_table(Path(name), [row]) for name in ("a.parquet", "a.arrow", "a.csv")]
    for path in (write_rows(Path("a.jsonl"), [row]), *tables):
        reader, texts = read_chat(path, "plain")
        assert (texts, reader.notes, kind_of_files([path], "text")) == ([expected], {}, "conversations"), path


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_one_table_may_mix_the_shapes(name):
    rows, expected = zip(
        *(SHAPES[shape] for shape in ("history", "dolly", "the word text", "value parts")), strict=True
    )
    reader, texts = read_chat(write_table(Path(name), rows), "plain")
    assert (texts, reader.notes) == (list(expected), {})


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_row_with_text_stays_text_unless_that_is_null(name):
    write = write_rows if name == "a.jsonl" else write_table
    row = {"instruction": "Q?", "output": "A."}
    reader = DocumentReader("text", False)
    assert list(reader.read_file(write(Path(name), [row | {"text": "T."}, {"text": "U."}]))) == [("T.",), ("U.",)]
    assert [(phrase[:16], note.count) for phrase, note in reader.notes.items()] == [("have both 'text'", 1)]
    for text in (None, ""):
        assert read_chat(write(Path(name), [row | {"text": text}]), "plain")[1] == ["user:Q?$assistant:⟦A.$⟧"]
    assert list(reader.read_file(write(Path(name), [row | {"text": "", "output": ""}]))) == [("",)]


def test_an_empty_text_is_counted_and_an_array_in_json_lines_is_explained():
    reader = DocumentReader("text", False)
    assert list(reader.read_file(write_rows(Path("a.jsonl"), [{"text": "T."}, {"text": ""}]))) == [("T.",), ("",)]
    assert list(reader.notes.values()) == [(1, "a.jsonl, line 2", False)]
    Path("a.jsonl").write_text(json.dumps([{"text": "T."}], indent=1))
    with pytest.raises(UserError, match=r"line 1: .*one JSON array must end in \.json"):
        list(reader.read_file(Path("a.jsonl")))


def test_arrows_nulls_maps_and_json_values_mean_what_json_would():
    write_table(Path("a.parquet"), [{"messages": calling()}, {"messages": calling({"day": 3})}])
    _, texts = read_chat(Path("a.parquet"), "tojson")
    assert texts == [f"user:Q?$assistant:⟦{TRAINED_CALL}", 'user:Q?$assistant:⟦(tide {"day": 3})$⟧']

    contents = pyarrow.array(['"Q?"', json.dumps([part("A.")])], pyarrow.json_())
    turns = pyarrow.StructArray.from_arrays([["user", "assistant"], contents], ["role", "content"])
    variables = pyarrow.array([[("enable_thinking", False)]], pyarrow.map_(pyarrow.string(), pyarrow.bool_()))
    columns = {"messages": pyarrow.ListArray.from_arrays([0, 2], turns), "chat_template_kwargs": variables}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert read_chat(Path("a.parquet"), "last thinks")[1] == ["user:Q?$assistant:<think></think>⟦A.$⟧"]


def test_a_streamed_csv_file_keeps_its_cells_as_text():
    write_table(Path("a.csv"), [{"prompt": "NA", "completion": "007"}])
    streamed = StreamedDataset(DatasetConfig(dataset="hf:csv", dataset_path="a.csv"), "train")
    (conversation,) = streamed.documents(DocumentReader("text", False, lambda content: content))
    assert conversation.messages == talk("NA", "007")


@pytest.mark.parametrize("field", ["weight", "loss_weight", "train", "training"])
def test_a_weight_means_the_same_however_it_is_written(field):
    for weight in (0, 0.0, "0", False, "false", 1, "1.0", True):
        expected = "⟦A.$⟧" if weight in (1, "1.0") else "A.$"
        row = answered("A.", **{field: weight}) + talk("R?", "B.")
        assert read(row) == ([f"user:Q?$assistant:{expected}user:R?$assistant:⟦B.$⟧"], [])


@pytest.mark.parametrize("style", ["tojson", "blocks"])
def test_a_masked_part_is_found_after_trimming_and_escaping(style):
    parts = [part(" a<|end_of_text|>"), part("<|end_of_text|>b", weight=0), part("c")]
    space = " " * (style == "blocks")
    assert read(answered(parts), style)[0] == [f"user:Q?$assistant:⟦{space}a$⟧$b⟦c$⟧"]


CALL_FORMS = {
    "object": calling(),
    "text": calling(json.dumps(CALL["arguments"])),
    "bare": answered(None, tool_calls=[CALL]),
    "json": answered(None, tool_calls=json.dumps([CALL])),
    "older": answered(None, function_call=CALL),
    "role": [{"from": "human", "value": "Q?"}, {"from": "function_call", "value": json.dumps(CALL)}],
    "part": answered([part(json.dumps(CALL), "tool_call")]),
}


@pytest.mark.parametrize("form", CALL_FORMS)
def test_a_tool_call_takes_the_form_that_the_template_needs(form):
    row = CALL_FORMS[form]
    assert read(row, "tojson") == ([f"user:Q?$assistant:⟦{TRAINED_CALL}"], [])
    assert read(row, "opens think")[0] == [f"user:Q?$assistant:<think>\n⟦\n</think>\n\n{TRAINED_CALL}"]
    printed = STYLES["tojson"].replace("arguments | tojson", "arguments")  # an object would print as a Python dict
    assert read(row, printed)[0] == [f"user:Q?$assistant:⟦{TRAINED_CALL}"]
    with pytest.raises(UserError, match=r"a.jsonl, line 1: the chat template leaves out a tool call"):
        read(row, "plain")


def test_calls_get_short_ids_that_their_results_share_and_bare_tools_are_wrapped():
    messages = [*answered(None, tool_calls=[CALL, CALL]), *({"role": "tool", "content": text} for text in "XY")]
    texts, notes = read({"messages": messages + answered("A.")[1:], "functions": [TOOL]}, "moves system")
    first, second = (piece[:9] for piece in texts[1].split("(")[1:])
    assert first != second and texts[1].endswith(f"[{first}=X][{json.dumps(TOOL)}{second}=Y]⟦ A.$⟧")
    assert notes == ["have tool calls that got new ids, as the chat template needs 9 characters"]


def test_each_answer_follows_the_system_message_where_inference_would_put_it():
    texts, notes = read(talk("Q?", "A.", "R?", "B.", system="S."), "moves system")
    assert (texts, notes) == (["[S.|Q?]⟦ A.$⟧", "[Q?] A.$[S.|R?]⟦ B.$⟧"], [])


@pytest.mark.parametrize("keeps_reasoning", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        answered("<think>\nHm.\n</think>\n\nA."),
        answered("<think>Hm.\n</think>\n\nA."),
        answered("Hm.\n</think>\n\nA."),
        answered("A.", reasoning="Hm."),
        answered([part("Hm.", "reasoning"), part("A.")]),
    ],
)
def test_reasoning_continues_the_thinking_block_that_the_prompt_opens(row, keeps_reasoning):
    template = STYLES["opens think"].replace(".split('</think>') | last", "") if keeps_reasoning else "opens think"
    assert read(row, template) == (["user:Q?$assistant:<think>\n⟦Hm.\n</think>\n\nA.$⟧"], [])


def test_the_tags_around_reasoning_are_special_tokens_if_the_tokenizer_has_them():
    raw = chat.tokenizers.byte_level(300, ("<s>", "</s>"))
    raw.add_special_tokens(["<think>", "</think>"])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    folder = chat.tokenizers.write_folder(Path("base"), {"tokenizer.json": raw, "tokenizer_config.json": settings})
    tokenizer = find_tokenizer(str(folder), "")
    path = write_rows(Path("a.jsonl"), [talk("Is </think> text?", "<think>Hm.</think>A.")])
    for style in ("plain", "opens think"):
        encoder = ConversationEncoder(ChatTemplate("", {"default": STYLES[style]}, tokenizer, None))
        (example,) = next(DocumentReader("text", False, encoder.convert).read_file(path))
        ((tokens, _),) = encoder.template.encode([example])
        assert [tokens.tolist().count(raw.token_to_id(tag)) for tag in ("<think>", "</think>")] == [1, 1]


@pytest.mark.parametrize("value", [False, "false", 0])
def test_a_row_sets_the_templates_variables(value):
    row = {"messages": talk("Q?", "A."), "chat_template_kwargs": {"enable_thinking": value}}
    assert read(row, "last thinks") == (["user:Q?$assistant:<think></think>⟦A.$⟧"], [])
    row = {"messages": talk("Q?", "A."), "documents": [{"text": "D."}]}
    assert read(row, "{{ documents[0].text if documents }}" + STYLES["plain"]) == (["D.user:Q?$assistant:⟦A.$⟧"], [])


USERS_ONLY = STYLES["plain"].replace("in messages", "in messages if m.role in ('user', 'assistant')")
STRIPS_REASONING = STYLES["plain"].replace("m.content", "m.content.split('</think>') | last")
QA = {"messages": talk("Q?", "A.")}
WITHOUT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("row", "style", "phrase", "is_warning"),
    [
        (answered("<think>Hm.</think>A."), STRIPS_REASONING, "reasoning that the chat template drops", True),
        (answered("Same.", reasoning_content="Same."), "plain", "that the chat template drops", True),
        ({"messages": answered("A.", thinking="Hm."), **WITHOUT_THINKING}, "last thinks", "have reasoning that", True),
        (calling(content="Leith"), "tojson", "an answer's text that", True),
        (answered("A."), "opens think", "an answer without reasoning", True),
        (talk("Q?", "A.", system="S."), USERS_ONLY, "a system message that", True),
        ([*talk("4?", "A."), {"role": "tool", "content": 4}, *answered("B.")[1:]], USERS_ONLY, "a tool's result", True),
        (calling(weight=0) + talk("R?", "B."), "plain", "a tool call that", True),
        (QA | {"tools": [TOOL]}, "plain", "a tool definition", True),
        ({"messages": talk("Q?", "A.", system="S."), "system": "T."}, "plain", "different 'system' field", True),
        (answered(""), "plain", "an empty answer", True),
        (answered("A.", weight=0.5), "plain", "weight other than 0 or 1", True),
        ([{**talk("Q?")[0], "train": True}, *answered("A.")[1:]], "plain", "not the assistant's", True),
        (answered("A.")[1:] + talk("Q?", "B."), "plain", "open with an answer", True),
        (QA | {"label": "False"}, "plain", "undesirable", True),
        (QA | WITHOUT_THINKING, "plain", "template variable 'enable_thinking'", True),
        (QA | {"images": ["a.png"]}, "plain", "field 'images'", True),
        (answered("A.", masked_ranges=[1]), "plain", "message field 'masked_ranges'", True),
        (QA | {"id": 0}, "plain", "field 'id'", False),
        (answered("A.", name="Ada"), "tojson", "message field 'name'", False),
        (talk("Q?", "A.", "R?"), "last thinks", "after the last answer", False),
    ],
)
def test_what_does_not_reach_the_tokens_is_counted(row, style, phrase, is_warning):
    ordinary = answered("<think>Hm.</think>A.") if style == "opens think" else talk("Q?", "A.")
    reader, _ = read_chat(write_rows(Path("a.jsonl"), [ordinary, row, ordinary, row]), style)
    ((found, note),) = reader.notes.items()
    assert phrase in found and note == (2, "a.jsonl, line 2", is_warning)


def test_an_undesirable_answer_is_not_trained_on_and_notes_are_limited():
    assert read(QA | {"kto_tag": False})[0] == [""]
    reader, _ = read_chat(write_rows(Path("a.jsonl"), [QA | {f"key{number}": 1} for number in range(50)]), "plain")
    assert len(reader.notes) == 21 and reader.notes["have other fields that are not used"].count == 30


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (calling("{'port': 1}"), "arguments of the call to 'tide' are not a JSON object"),
        (answered(None, tool_calls=[{"arguments": {}}]), "should be a JSON object with a 'name'"),
        (answered("A.", weight="no"), "'weight' of message 2 should be true, false or a number"),
        (answered("A.", train_detail=[1]), "train_detail of message 2"),
        (answered("A.", reasoning={"a": 1}), "reasoning of message 2 should be text"),
        (answered([part("a.png", "image_url")]), "content part that is not text"),
        ({"instruction": "Q?", "output": None}, "'output' should be text, not null"),
        ({"instruction": "Q?", "output": "A.", "history": ["P?"]}, "'history' should be a list of"),
        (QA | {"functions": "tide"}, "'functions' should be a list"),
        (QA | {"chat_template_kwargs": "yes"}, "should be a JSON object, not str"),
        (QA | {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_a_malformed_option_is_an_error_with_its_line(row, reason):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{reason}"):
        read(row, "tojson")


@pytest.mark.parametrize("field", ["completion_mask", "assistant_masks"])
def test_trls_masks_on_token_ids_are_refused_except_in_a_run_that_ignored_them(field):
    path = write_table(Path("a.parquet"), [{"input_ids": [5, 6], field: [0, 1]}])
    with pytest.raises(UserError, match=f"row 1: '{field}' masks some tokens"):
        list(DocumentReader("text", True, TokenIdsEncoder(9).convert).read_file(path))
    (ids,) = DocumentReader("text", False, TokenIdsEncoder(9).convert, rules=FIRST_RULES).read_file(path)
    assert ids.tolist() == [5, 6]


@pytest.mark.parametrize("style", ["plain", "last thinks"])
def test_a_long_conversation_never_has_all_its_prefixes_in_memory(style, monkeypatch):
    path = write_rows(Path("a.jsonl"), [talk(*(f"{number} " * 500 for number in range(100)))])
    encoder = ConversationEncoder(ChatTemplate("", {"default": STYLES[style]}, byte_tokenizer(), None))

    def example_hashes():
        (found,) = DocumentReader("text", False, encoder.convert).read_file(path)
        return [hash(repr(example)) for example in found]

    monkeypatch.setattr(examples, "_MAX_KEPT_CHARACTERS", 1 << 30)
    expected = example_hashes()
    monkeypatch.setattr(examples, "_MAX_KEPT_CHARACTERS", 20_000)
    tracemalloc.start()
    try:
        assert example_hashes() == expected
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 25 * path.stat().st_size  # the prefixes alone would be 25 times the file


@pytest.mark.parametrize(
    "answer", [[{"from": "Paris", "to": "Rome"}], [{"role": "user", "name": "Ann"}], talk("Hi.", "Hello.")]
)
def test_an_answer_in_json_stays_text_though_it_resembles_messages(answer):
    text = json.dumps(answer)
    assert read({"prompt": "Q?", "completion": text}, "plain") == ([f"user:Q?$assistant:⟦{text}$⟧"], [])


@pytest.mark.parametrize("zero", [0, "0", 0.0])
def test_a_verdict_of_zero_is_never_passed_over(zero):
    assert read(QA | {"kto_tag": zero})[0] == [""]
    reader, _ = read_chat(write_rows(Path("a.jsonl"), [QA | {"label": zero}]), "plain")
    assert [note.is_warning for note in reader.notes.values()] == [True]


@pytest.mark.parametrize("blank", ["null", "[]", {}, {"name": None, "arguments": ""}])
def test_a_placeholder_for_a_list_or_an_object_is_absent(blank):
    messages = answered("A.", **dict.fromkeys(("tool_calls", "function_call", "train_detail"), blank))
    row = {"messages": messages, **dict.fromkeys(("tools", "documents"), blank), "chat_template_kwargs": "null"}
    assert read(row, "tojson") == (["user:Q?$assistant:⟦A.$⟧"], [])
    greeting = "{{ greeting | default('Hi.') }}" + STYLES["plain"]
    assert read(row | {"chat_template_kwargs": {"greeting": ""}}, greeting)[0] == ["user:Q?$assistant:⟦A.$⟧"]


def test_a_short_masked_answer_is_not_found_inside_the_end_token():
    assert read(answered([part("en", weight=0), part("d")]), "plain")[0] == ["user:Q?$assistant:en⟦d$⟧"]


def test_a_negative_offset_does_not_mask_the_whole_answer():
    with pytest.raises(UserError, match="negative offset"):
        read(answered("A.", train_detail=[{"begin_offset": 0, "end_offset": -1, "train": True}]))


@pytest.mark.parametrize(
    "row", [{"question": None, "answer": "A."}, {"instruction": "Be brief.", "question": "Q?", "output": "A."}]
)
def test_an_answer_without_its_question_is_a_warning(row):
    reader, _ = read_chat(write_rows(Path("a.jsonl"), [row]), "plain")
    assert [note.is_warning for note in reader.notes.values()] == [True]


OWN_BLOCK = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def test_inline_reasoning_moves_to_the_field_that_the_template_reads():
    row = answered("<think>\nHm.\n</think>\n\nA.")
    assert read(row, OWN_BLOCK) == (["user:Q?$assistant:⟦<think>Hm.</think>A.$⟧"], [])
    as_written = f"{row[1]['content']}$⟧"
    assert read(row, OWN_BLOCK, FIRST_RULES) == ([f"user:Q?$assistant:⟦<think></think>{as_written}"], [])
    assert read(row, "blocks") == ([f"user:Q?$assistant:⟦{as_written}"], [])


@pytest.mark.parametrize(
    ("row", "template"),
    [
        (answered("<think>Hm.</think>A."), OWN_BLOCK.replace("{{ m.reasoning_content }}", "")),
        (answered("<think>Hm.</think>A."), STYLES["blocks"].replace("{{ m.reasoning_content }}", "<think></think>")),
        (answered("<think>Hm.</think>A.", reasoning="So."), OWN_BLOCK),
        (answered([part("<think>Hm.</think>", weight=0), part("A.")]), OWN_BLOCK),
        (answered("Hm.</think>A."), OWN_BLOCK),
    ],
)
def test_inline_reasoning_that_stays_after_the_templates_block_is_counted(row, template):
    (note,) = read(row, template)[1]
    assert "after the template's own </think>" in note


@pytest.mark.parametrize(
    "row",
    [
        answered("A.", weight=math.nan),
        answered([part("A.", weight=math.nan)]),
        {"instruction": "Q?", "input": math.nan, "output": "A.", "system": math.nan, "text": math.nan},
    ],
)
def test_pandas_missing_value_is_absent(row):
    assert read(row) == (["user:Q?$assistant:⟦A.$⟧"], [])


def test_the_error_for_nothing_to_train_on_names_the_label():
    with pytest.raises(UserError, match=r"2 with nothing to train on .*a false 'label'"):
        packing.Examples([], np.zeros(2, packing._EXAMPLE_DTYPE)).packed(8, "a.jsonl", "training")


def test_in_a_csv_file_with_a_text_column_only_the_text_loses_its_carriage_returns():
    row, expected = SHAPES["carriage returns"]
    assert read_chat(write_table(Path("a.csv"), [row | {"text": None}]), "plain")[1] == [expected]
    path = write_table(Path("a.csv"), [row | {"text": "T\r\nU\rV"}])
    assert list(DocumentReader("text", False).read_file(path)) == [("T\nU\nV",)]
