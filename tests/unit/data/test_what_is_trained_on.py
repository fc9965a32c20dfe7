"""A run trains on the data that the user meant, and warns where it may not."""

import json
import lzma
import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.manifests import write_manifest
from torchtitan.config.manager import load_config
from torchtitan.data.files.documents import DocumentReader
from torchtitan.errors import UserError
from torchtitan.run import Run


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()


def sources(training, **sections):
    training = {"dataset_path": training} if isinstance(training, str) else training
    config = load_config(overrides={"training": {"seq_len": 2, "data_cache_path": "cache", **training}, **sections})
    return Run(config).open_data(4).sources


def words(source):
    if hasattr(source, "streamed"):
        return [text for (text,) in source.streamed.documents(DocumentReader("text", False))]
    tokens = source.corpus.row(0, len(source.corpus)).tokens.tolist()
    return bytes(token if token < 256 else 32 for token in tokens).decode().split()


@pytest.fixture
def splits():
    for name in ("test", "train", "validation"):
        Path(f"corpus/{name}.jsonl").write_text(json.dumps({"text": name}) + "\n")
    Path("other.txt").write_text("other")
    Path("soft.jsonl").symlink_to("corpus/validation.jsonl")
    os.link("corpus/validation.jsonl", "hard.jsonl")


STREAM = {"dataset": "hf:json", "dataset_path": "corpus/*.jsonl"}
VALIDATION = {"enable": True, "dataset_path": "corpus/validation.jsonl"}


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        ("corpus", VALIDATION),
        ("corpus", VALIDATION | {"enable": False}),
        ("corpus/*.jsonl", VALIDATION | {"dataset_path": "soft.jsonl"}),
        ("corpus", VALIDATION | {"dataset_path": "h*.jsonl"}),
        ("corpus", VALIDATION | {"dataset": "hf:json"}),
        ({"sources": [{"dataset_path": "other.txt"}, {"dataset_path": "corpus"}]}, VALIDATION),
        (STREAM, VALIDATION),
    ],
)
def test_a_validation_file_is_left_out_of_training(splits, training, validation, logged):
    assert words(sources(training, validation=validation)[-1]) == ["test", "train"]
    assert re.search(r"Left out of training.*corpus/validation\.jsonl", logged())


def test_validating_on_all_of_a_source_warns(splits, logged):
    assert words(sources("soft.jsonl", validation=VALIDATION)[0]) == ["validation"]
    assert "soft.jsonl is also trained on" in logged()


@pytest.mark.parametrize("training", [{"dataset_path": "corpus"}, STREAM])
def test_a_run_that_trained_on_the_validation_file_resumes_with_it(splits, training, logged):
    def save(step, source):
        write_manifest(Path("outputs/checkpoint"), step, phases=[[source.identity]])

    def start(cache="cache", **checkpoint):
        return sources(training | {"data_cache_path": cache}, validation=VALIDATION, checkpoint=checkpoint)[0]

    (saved,) = sources(training)
    save(9, saved)
    assert start(enable=True).identity == start("lost", enable=True).identity == saved.identity
    assert "validation.jsonl is also trained on" in logged()
    initial = {"initial_load_path": "outputs/checkpoint/step-9"}
    assert start(**initial, initial_load_model_only=False).identity == saved.identity != start(**initial).identity
    save(10, start(enable=True, exclude_from_loading=["dataloader"]))
    assert words(start(enable=True)) == ["test", "train"]


def test_source_code_that_is_left_out_is_reported_with_the_glob_that_includes_it(logged):
    Path("corpus/package").mkdir()
    for name, text in {"NOTES.md": "notes", "a.py": "a" * 45, "package/b.py": "b" * 50, "README.md": "no"}.items():
        Path("corpus", name).write_text(text)
    assert words(sources("corpus")[0]) == ["notes"]
    (pattern,) = re.findall(r"warning: .*95\.0% of the bytes are left out.*'(.*)'", logged())
    assert words(sources(pattern)[0]) == ["a" * 45, "b" * 50] and logged().count("warning") == 1
    assert words(sources("corpus/**/*")[0]) == ["notes"]
    with pytest.raises(UserError, match=r"no data file.*package/\*\*/\*\.py"):
        sources("corpus/package")
    Path("corpus/a.pyc").write_bytes(b"a\r\r\n\0\0\0\0code")
    with pytest.raises(UserError, match=r"a\.pyc is not plain text"):
        sources("corpus/*.pyc")


def test_a_newer_format_does_not_change_what_a_folder_yields(logged):
    Path("corpus/b.txt.xz").write_bytes(lzma.compress(b"packed"))
    assert words(sources("corpus")[0]) == ["packed"]
    Path("corpus/a.txt").write_text("plain")
    assert words(sources("corpus")[0]) == ["plain"]
    (pattern,) = re.findall(r"left out: corpus/b\.txt\.xz.*'(.*)'", logged())
    assert words(sources(pattern)[0]) == ["packed"]


@pytest.mark.parametrize("dataset", ["local", "hf:json"])
@pytest.mark.parametrize("skip", [False, True])
def test_rows_that_are_all_lists_get_no_advice_to_skip_them(dataset, skip):
    Path("a.jsonl").write_text('{"text": ["a", "b"]}\n' * 20)
    with pytest.raises(UserError, match="1: 'text' should be text, not list; join it") as error:
        sources({"dataset": dataset, "dataset_path": "a.jsonl", "skip_bad_documents": skip})
    assert "add --training.skip_bad_documents" not in str(error.value)


def test_skipping_is_advised_where_it_leaves_text():
    Path("a.jsonl").write_text('{"text": ["a"]}\n{"text": "b"}\n')
    with pytest.raises(UserError, match=r"line 1: .*add --training\.skip_bad_documents"):
        sources("a.jsonl")


@pytest.mark.parametrize(
    ("training", "warning"),
    [
        ({"dataset_path": "endless.npy", "mask_documents": True}, "mask_documents may have no effect on endless.npy"),
        ({"dataset_path": "a.txt", "mask_documents": True}, "mask_documents may have no effect on a.txt"),
        ({"dataset_path": "ends.npy", "mask_documents": True}, None),
        ({"dataset_path": "a.txt", "text_field": "body"}, "text_field = 'body' has no effect"),
        ({"dataset_path": "ends.npy", "text_field": "body"}, "text_field = 'body' has no effect"),
        ({"dataset_path": "a.*", "text_field": "body"}, None),
        ({"dataset_path": "ends.npy", "skip_bad_documents": True}, "skip_bad_documents has no effect"),
    ],
)
def test_an_option_that_has_no_effect_on_the_data_warns(training, warning, logged):
    np.save("endless.npy", np.arange(999) % 256)
    np.save("ends.npy", np.arange(999) % 258)
    Path("a.txt").write_text("one document")
    Path("a.jsonl").write_text('{"body": "a row"}')
    sources(training)
    assert warning in logged() if warning else "warning" not in logged()
