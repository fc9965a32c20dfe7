"""The files beside a tokenizer.json, with transformers' AutoTokenizer as the independent reference."""

import json
from functools import cache

import pytest
from transformers import AutoTokenizer

from tests.support import tokenizers as made
from tests.support.tokenizers import added_token, write_folder
from torchtitan.errors import UserError
from torchtitan.tokenizers.conversion import hugging_face_files
from torchtitan.tokenizers.loading import find_tokenizer

TEXTS = [made.TEXT[:1500], " led by a space", "a <formula> b<formula>c  <other> é  12345 e\u0301", made.AWKWARD]
END, FORMULA = added_token("<|endoftext|>", special=True), added_token("<formula>")
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>"}
BYTES, SPACES = made.byte_level, made.sentencepiece_style


def listing(*tokens, first=400):
    return {"added_tokens_decoder": {"0": END} | {str(index): token for index, token in enumerate(tokens, first)}}


# The tokenizer, its settings, other files, and whether all this leaves its tokens as tokenizer.json alone gives them.
FOLDERS = {
    "plain": (BYTES, PLAIN | listing(), {}, True),
    "listed": (BYTES, PLAIN | listing(added_token("<pad>", special=True), FORMULA), {}, False),
    "listed with a gap": (BYTES, PLAIN | listing(FORMULA, first=410), {}, False),
    "stripping": (BYTES, PLAIN | listing(FORMULA | {"lstrip": True, "rstrip": True}), {}, False),
    "added_tokens.json": (BYTES, PLAIN, {"added_tokens.json": {"<other>": 401, "<formula>": 400}}, False),
    "superseded": (BYTES, PLAIN | listing(), {"added_tokens.json": {"<formula>": 400}}, True),
    "new EOS": (BYTES, PLAIN | {"eos_token": "<end>", "additional_special_tokens": ["<a>", "<b>"]}, {}, False),
    "special_tokens_map.json": (BYTES, PLAIN, {"special_tokens_map.json": {"eos_token": {"content": "<end>"}}}, False),
    "GPT-2": (BYTES, {"tokenizer_class": "GPT2Tokenizer"}, {}, True),
    "GPT-2 by its model": (BYTES, {"add_prefix_space": True}, {"config.json": {"model_type": "gpt2"}}, False),
    "NeoX": (BYTES, {"tokenizer_class": "GPTNeoXTokenizer", "pad_token": "<|endoftext|>"}, {}, False),
    "Qwen": (BYTES, {"tokenizer_class": "Qwen2Tokenizer"} | listing(FORMULA), {}, False),
    "byte-level Llama": (BYTES, PLAIN | {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, {}, True),
    "Llama": (SPACES, LLAMA | {"add_bos_token": True}, {"added_tokens.json": {"<formula>": 400}}, False),
    "legacy Llama": (SPACES, LLAMA | {"legacy": True}, {"added_tokens.json": {"<formula>": 400}}, False),
    "Llama without a space": (SPACES, LLAMA | {"add_prefix_space": False}, {}, False),
    "Mistral": (SPACES, LLAMA, {"config.json": {"model_type": "mistral"}}, False),
    "Unigram": (made.unigram, PLAIN | {"eos_token": "</s>"}, {"added_tokens.json": {"<formula>": 400}}, False),
    "WordPiece": (made.word_piece, PLAIN | {"eos_token": "[SEP]"}, {"added_tokens.json": {"<formula>": 500}}, False),
}
trained = cache(lambda make: make())


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_read_and_written_as_transformers_reads_it(tmp_path, name):
    make, settings, others, is_as_written = FOLDERS[name]
    files = {"tokenizer.json": trained(make), "tokenizer_config.json": settings, "config.json": {"model_type": "llama"}}
    folder = write_folder(tmp_path / "base", files | others)
    ours = find_tokenizer(str(folder), "")
    exported = {name: content.decode() for name, content in hugging_face_files(ours).items()}
    out = write_folder(tmp_path / "out", exported | {"config.json": {"model_type": "llama"}})
    for theirs in map(AutoTokenizer.from_pretrained, (folder, out)):
        assert [ours.encode_prompt(text) for text in TEXTS] == theirs(TEXTS).input_ids
        assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
    ours.save(tmp_path / "saved")
    assert {find_tokenizer(str(path), "").fingerprint for path in (out, tmp_path / "saved")} == {ours.fingerprint}
    if name not in ("new EOS", "special_tokens_map.json"):  # which format 1 could not read
        assert (find_tokenizer(str(folder), "", "format 1").fingerprint == ours.fingerprint) == is_as_written


def test_naming_the_file_takes_its_own_rules_and_exports_them(tmp_path):
    folder = write_folder(tmp_path / "base", {"tokenizer.json": trained(SPACES), "tokenizer_config.json": LLAMA})
    ours, text = find_tokenizer(str(folder / "tokenizer.json"), ""), " led by a space"
    assert ours.encode(text) == trained(SPACES).encode(text).ids != find_tokenizer(str(folder), "").encode(text)
    out = write_folder(tmp_path / "out", {name: data.decode() for name, data in hugging_face_files(ours).items()})
    assert AutoTokenizer.from_pretrained(out)(text).input_ids == ours.encode(text)


def test_the_format_1_reading_exports_the_tokens_that_it_trained_on(tmp_path):
    files = {"tokenizer.json": trained(BYTES), "tokenizer_config.json": PLAIN | listing(FORMULA)}
    folder = write_folder(tmp_path / "base", files | {"added_tokens.json": {"<formula>": 400}})
    ours = find_tokenizer(str(folder), "", "format 1")
    out = write_folder(tmp_path / "out", {name: data.decode() for name, data in hugging_face_files(ours).items()})
    assert AutoTokenizer.from_pretrained(out)(TEXTS).input_ids == [ours.encode(text) for text in TEXTS]


def test_a_pad_token_that_the_model_has_no_row_for_stays_out(tmp_path):
    files = {"tokenizer.json": trained(BYTES), "tokenizer_config.json": PLAIN | {"pad_token": "[PAD]"}}
    assert find_tokenizer(str(write_folder(tmp_path, files)), "").vocab_size == 401
    assert find_tokenizer(str(write_folder(tmp_path, {"config.json": {"vocab_size": 400}})), "").vocab_size == 400


@pytest.mark.parametrize("listed", [[], {"x": FORMULA}, {"400": "<formula>"}, {"400": {"content": 3}}], ids=json.dumps)
def test_malformed_added_tokens_are_refused_by_file(tmp_path, listed):
    write_folder(
        tmp_path, {"tokenizer.json": trained(BYTES), "tokenizer_config.json": {"added_tokens_decoder": listed}}
    )
    with pytest.raises(UserError, match=r"added tokens in .*tokenizer_config\.json"):
        find_tokenizer(str(tmp_path), "")
