"""A run keeps the tokens that it began with, though its tokenizer's folder is read more exactly today."""

import pytest

from tests.support import tokenizers as made
from tests.support.manifests import write_manifest
from torchtitan.config.manager import load_config
from torchtitan.run import Run
from torchtitan.tokenizers.loading import find_tokenizer

TEXT = "a <formula>"


@pytest.fixture
def tokens_of_run(tmp_path):
    raw = made.byte_level(300)
    folder = made.write_folder(tmp_path / "base", {"tokenizer.json": raw, "added_tokens.json": {"<formula>": 300}})
    earlier = find_tokenizer(str(folder), "", "format 1")
    assert earlier.encode(TEXT) == raw.encode(TEXT).ids
    write_manifest(tmp_path / "old/checkpoint", 10, fingerprint=earlier.fingerprint)
    made.write_folder(tmp_path / "old/checkpoint", {"step-20/manifest.json": "{"})

    def tokens(dump, *flags):
        flags = [flag.replace("STEP", str(tmp_path / "old/checkpoint/step-10")) for flag in flags]
        paths = ["--model.tokenizer_path", str(folder), "--job.dump_folder", str(tmp_path / dump)]
        config = load_config(["--checkpoint.enable", *paths, *flags])
        return Run(config).inputs.tokenizer.encode(TEXT)

    return tokens


@pytest.mark.parametrize(
    ("arguments", "is_earlier"),
    [
        ("new", False),
        ("old", True),
        ("old --checkpoint.allow_tokenizer_change", True),
        ("new --checkpoint.initial_load_path STEP", True),
        ("new --checkpoint.initial_load_path STEP --checkpoint.allow_tokenizer_change", False),
    ],
)
def test_only_a_run_that_began_with_the_earlier_reading_keeps_it(tokens_of_run, logged, arguments, is_earlier):
    assert (300 not in tokens_of_run(*arguments.split())) == is_earlier == ("earlier reading" in logged())
