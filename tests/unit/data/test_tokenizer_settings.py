"""The files beside a tokenizer.json, with transformers' AutoTokenizer as the independent reference."""

import json
from functools import cache

import pytest
from transformers import AutoTokenizer

from tests.support import tokenizers as made
from tests.support.manifests import write_manifest
from tests.support.tokenizers import added_token, write_folder
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError
from torchtitan.run import Run
from torchtitan.tokenizers.loading import find_tokenizer

TEXTS = [made.TEXT[:1500], " led by a space", "a <formula> b<formula>c  <other> é  12345 e\u0301", made.AWKWARD]
END, FORMULA = added_token("<|endoftext|>", special=True), added_token("<formula>")
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>"}
BYTES, SPACES = made.byte_level, made.sentencepiece_style


def listing(*tokens, first=400):
    return {"added_tokens_decoder": {"0": END} | {str(index): token for index, token in enumerate(tokens, first)}}


# The tokenizer, its settings, other files, and whether tokenizer.json alone gives the same tokens.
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
def test_a_folder_is_loaded_and_exported_as_transformers_loads_it(tmp_path, name):
    make, settings, others, same_as_file_alone = FOLDERS[name]
    files = {"tokenizer.json": trained(make), "tokenizer_config.json": settings, "config.json": {"model_type": "llama"}}
    folder = write_folder(tmp_path / "base", files | others)
    ours = find_tokenizer(str(folder), "")
    exported = {name: content.decode() for name, content in ours.hugging_face_files().items()}
    out = write_folder(tmp_path / "out", exported | {"config.json": {"model_type": "llama"}})
    for theirs in map(AutoTokenizer.from_pretrained, (folder, out)):
        assert [ours.encode_prompt(text) for text in TEXTS] == theirs(TEXTS).input_ids
        assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
    made.save(ours, tmp_path / "saved")
    assert {find_tokenizer(str(path), "").fingerprint for path in (out, tmp_path / "saved")} == {ours.fingerprint}
    if name not in ("new EOS", "special_tokens_map.json"):  # which format 1 could not read
        assert (find_tokenizer(str(folder), "", "format 1").fingerprint == ours.fingerprint) == same_as_file_alone


def test_naming_the_file_uses_its_own_pipeline_and_exports_it(tmp_path):
    folder = write_folder(tmp_path / "base", {"tokenizer.json": trained(SPACES), "tokenizer_config.json": LLAMA})
    ours, text = find_tokenizer(str(folder / "tokenizer.json"), ""), " led by a space"
    assert ours.encode(text) == trained(SPACES).encode(text).ids != find_tokenizer(str(folder), "").encode(text)
    out = write_folder(tmp_path / "out", {name: data.decode() for name, data in ours.hugging_face_files().items()})
    assert AutoTokenizer.from_pretrained(out)(text).input_ids == ours.encode(text)


def test_the_format_1_mode_exports_the_tokens_that_it_trained_on(tmp_path):
    files = {"tokenizer.json": trained(BYTES), "tokenizer_config.json": PLAIN | listing(FORMULA)}
    folder = write_folder(tmp_path / "base", files | {"added_tokens.json": {"<formula>": 400}})
    ours = find_tokenizer(str(folder), "", "format 1")
    out = write_folder(tmp_path / "out", {name: data.decode() for name, data in ours.hugging_face_files().items()})
    assert AutoTokenizer.from_pretrained(out)(TEXTS).input_ids == [ours.encode(text) for text in TEXTS]


def test_a_pad_token_that_the_model_has_no_row_for_is_dropped(tmp_path):
    files = {"tokenizer.json": trained(BYTES), "tokenizer_config.json": PLAIN | {"pad_token": "[PAD]"}}
    assert find_tokenizer(str(write_folder(tmp_path, files)), "").vocab_size == 401
    assert find_tokenizer(str(write_folder(tmp_path, {"config.json": {"vocab_size": 400}})), "").vocab_size == 400


@pytest.mark.parametrize("listed", [[], {"x": FORMULA}, {"400": "<formula>"}, {"400": {"content": 3}}], ids=json.dumps)
def test_malformed_added_tokens_are_refused_with_the_file_name(tmp_path, listed):
    write_folder(
        tmp_path, {"tokenizer.json": trained(BYTES), "tokenizer_config.json": {"added_tokens_decoder": listed}}
    )
    with pytest.raises(UserError, match=r"added tokens in .*tokenizer_config\.json"):
        find_tokenizer(str(tmp_path), "")


@pytest.mark.parametrize(
    ("dump_folder", "flags", "keeps_format_1"),
    [
        ("new", "", False),
        ("old", "", True),
        ("old", "--checkpoint.allow_tokenizer_change", True),
        ("new", "--checkpoint.initial_load_path {step}", True),
        ("new", "--checkpoint.initial_load_path {step} --checkpoint.allow_tokenizer_change", False),
    ],
)
def test_only_a_run_that_began_in_the_format_1_mode_keeps_it(tmp_path, logged, dump_folder, flags, keeps_format_1):
    text, raw = "a <formula>", trained(BYTES)
    folder = write_folder(tmp_path / "base", {"tokenizer.json": raw, "added_tokens.json": {"<formula>": 400}})
    legacy = find_tokenizer(str(folder), "", "format 1")
    assert legacy.encode(text) == raw.encode(text).ids
    write_manifest(tmp_path / "old/checkpoint", 10, fingerprint=legacy.fingerprint)
    write_folder(tmp_path / "old/checkpoint", {"step-20/manifest.json": "{"})  # corrupt, so it must be skipped

    arguments = [
        "--checkpoint.enable",
        f"--model.tokenizer_path={folder}",
        f"--job.dump_folder={tmp_path / dump_folder}",
    ]
    arguments += flags.format(step=tmp_path / "old/checkpoint/step-10").split()
    tokens = Run(load_config(arguments)).inputs.tokenizer.encode(text)
    assert (400 not in tokens) == keeps_format_1
    assert ("as an earlier release loaded it" in logged()) == keeps_format_1
