"""A folder, as a tokenizing tool leaves it, gives its training tokens once, or is refused with the choices."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import producer_folders as producers
from tests.support import token_files as write
from tests.support.producer_folders import ROWS, TRAINING, UINT16, VALIDATION, put
from torchtitan.config.manager import load_config
from torchtitan.data.files.discovery import find_files
from torchtitan.data.reading_rules import FIRST_RULES
from torchtitan.data.tokens import corpus as corpus_module
from torchtitan.data.tokens import digests
from torchtitan.data.tokens.formats import read_token_file
from torchtitan.errors import UserError
from torchtitan.run import Run

FOLDER = Path("data")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir()


def opened(keys, path="data", *, validate=False):
    keys = {"dataset_path": path, **keys}
    validation = keys | {"enable": True} if validate else {}
    training = keys | {"seq_len": 4, "data_cache_path": "cache"}
    return Run(load_config(overrides={"training": training, "validation": validation})).open_data(1)


def tokens_of(corpus):
    return sorted(corpus.row(0, len(corpus)).tokens.tolist())


def trained(keys, path="data"):
    return tokens_of(opened(keys, path).sources[0].corpus)


def flat(documents):
    return sorted(token for document in documents for token in document)


def taken(path="data", **keys):
    return [file.name for file in find_files(path, "training", **keys).taken]


@pytest.mark.parametrize("path", ["data", "dat?"])
@pytest.mark.parametrize("producer", producers.ALL)
def test_a_folder_gives_its_training_tokens_once_without_a_warning(producer, path, logged):
    has_validation = producer in producers.WITH_VALIDATION
    data = opened(producer(FOLDER), path, validate=has_validation)
    assert tokens_of(data.sources[0].corpus) == flat(TRAINING)
    assert [tokens_of(corpus) for corpus in data.validation] == [flat(VALIDATION)] * has_validation
    assert "warning" not in logged()


@pytest.mark.parametrize("producer", producers.WITH_VALIDATION)
def test_validation_tokens_stay_out_even_if_nothing_validates(producer):
    assert trained(producer(FOLDER)) == flat(TRAINING)


@pytest.mark.parametrize(
    ("producer", "pattern"),
    [
        (producers.megatron_partitions, "data/*.bin"),
        (producers.megatron_partitions, "data/*.idx"),
        (producers.megatron_after_training, "data/**/*"),
        (producers.datatrove_merged, "data/**/*.ds"),
        (producers.dolma, "data/*.npy"),
        (producers.olmo_fine_tuning, "data/*.npy"),
    ],
)
def test_a_glob_takes_no_side_files_or_copies(producer, pattern):
    assert trained(producer(FOLDER), pattern) == flat(TRAINING)


def test_the_keys_choose_between_text_and_tokens():
    put(FOLDER, {"in.jsonl": "".join(ROWS)})
    write.megatron(FOLDER / "web_text_document.bin", TRAINING)
    assert taken() == taken(sets_text_field=True) == ["in.jsonl"]
    assert taken(sets_token_dtype=True) == ["web_text_document.bin"]
    producers.megatron_partitions(FOLDER)
    assert taken() == ["web_text_document.bin"]
    assert taken(sets_text_field=True) == taken("data/*.jsonl") == ["in.jsonl"]
    with pytest.raises(UserError, match=r"token_dtype asks for its token files.*'data/web_\*.*'data/in\*\.jsonl'"):
        taken(sets_text_field=True, sets_token_dtype=True)


def test_dolmas_input_is_not_read_with_its_tokens(logged):
    put(FOLDER, {"documents/in.jsonl": "".join(ROWS)})
    assert trained(producers.dolma(FOLDER)) == flat(TRAINING)
    assert "left out: data/documents/in.jsonl" in logged()


def test_nanogpts_folder_needs_a_choice_without_token_dtype():
    producers.nanogpt(FOLDER)
    with pytest.raises(UserError, match=r"set training\.token_dtype to uint16.*give data/input\.txt"):
        taken()


def test_files_that_only_look_like_leftovers_are_data():
    put(FOLDER, {"a.jsonl": ROWS[0] + ROWS[1], "a_0.jsonl": ROWS[2], "a_1.jsonl": ROWS[3], "vocab.json": '["a"]'})
    put(FOLDER, {"stats.json": '["a"]', "a_val.jsonl": ROWS[0]})
    assert len(taken()) == 6
    Path("tokens").mkdir()
    for name in ("wiki", "wiki_2023", "test", "interval"):
        write.megatron(f"tokens/{name}_text_document.bin", TRAINING)
    assert len(taken("tokens")) == 4


def interrupted_merge():
    producers.megatron_partitions(FOLDER)
    write.headerless(FOLDER / "web_text_document.bin", TRAINING[::2])


def interrupted_shuffle():
    producers.datatrove_tasks(FOLDER)
    write.datatrove(FOLDER / "00001_unshuffled.ds", TRAINING[2:])


def interrupted_shuffle_with_a_name():
    for name in ("web_00000_unshuffled", "web_00000_00000_doc_shuffled"):
        write.datatrove(FOLDER / f"{name}.ds", TRAINING)


def merged_in_part():
    producers.datatrove_merged(FOLDER)
    write.datatrove(FOLDER / "merged/001_web.ds", [[1]])


def shuffled_contexts():
    for name, has_index in {"merged": True, "contexts": False}.items():
        (FOLDER / name).mkdir()
        write.datatrove(FOLDER / name / "000_web.ds", TRAINING, index=has_index, metadata=has_index)


def both_levels():
    write.megatron(FOLDER / "web_text_document.bin", TRAINING)
    write.megatron(FOLDER / "web_text_sentence.bin", TRAINING, sentence=4)


def stray_array():
    write.headerless(FOLDER / "train.bin", TRAINING)
    write.numpy(FOLDER / "offsets.npy", [[0, 9]])


@pytest.mark.parametrize(
    "make",
    [
        interrupted_merge,
        interrupted_shuffle,
        interrupted_shuffle_with_a_name,
        merged_in_part,
        shuffled_contexts,
        both_levels,
        stray_array,
    ],
)
def test_what_cannot_be_decided_is_refused_with_choices_that_work(make):
    make()
    with pytest.raises(UserError, match="data is ambiguous") as error:
        taken(sets_token_dtype=True)
    choices = re.search(r"Give either '?(\S+?)'? or '?(\S+?)'?, or move", str(error.value)).groups()
    first, second = (set(find_files(choice, "training", sets_token_dtype=True).taken) for choice in choices)
    assert first.isdisjoint(second)


def test_a_glob_of_megatron_prefixes_can_be_ambiguous_too():
    both_levels()
    with pytest.raises(UserError, match="is ambiguous"):
        taken("data/web_text_*[te]")


@pytest.mark.parametrize("path", ["data", "data/token_ids_part_0000.npy"])
def test_a_loss_mask_is_refused_unless_it_masks_nothing(path):
    with pytest.raises(UserError, match=r"labels_mask_part_0000\.npy leaves token 17 of token_ids_part_0000\.npy out"):
        opened(producers.olmo_fine_tuning(FOLDER, masked=[17]), path)


def test_a_loss_mask_that_fits_no_token_file_is_refused():
    producers.olmo_fine_tuning(FOLDER)
    put(FOLDER, {"labels_mask_part_0000.npy": b"\1" * 39})
    with pytest.raises(UserError, match="has 39 bytes, and not one for each of the 40"):
        opened(UINT16)
    (FOLDER / "token_ids_part_0000.npy").rename(FOLDER / "mine.npy")
    with pytest.raises(UserError, match=r"labels_mask_part_0000\.npy looks like a loss mask"):
        opened(UINT16)


def test_a_cached_or_sampled_digest_does_not_hide_a_loss_mask(monkeypatch):
    monkeypatch.setattr(digests, "MEBIBYTE", 0)
    write.datatrove(FOLDER / "a.ds", TRAINING)
    opened({})
    put(FOLDER, {"a.ds.loss": b"\1" * 39 + b"\0"})
    with pytest.raises(UserError, match=r"a\.ds\.loss leaves token 39"):
        opened({})
    monkeypatch.setattr(corpus_module, "_MAX_FULLY_HASHED_TOKENS", 8)
    monkeypatch.setattr(corpus_module, "_SAMPLE_TOKENS", 1)
    (source,) = opened({}).sources
    with pytest.raises(UserError, match=r"a\.ds\.loss leaves token 39"):
        tokens_of(source.corpus)


def test_a_dolma_shard_of_zeros_is_never_trained_on():
    producers.dolma(FOLDER)
    with pytest.raises(UserError, match=r"no data file.*part-2-00000\.npy \(only zeros\)"):
        taken("data/part-2-00000.npy")
    write.headerless(FOLDER / "part-2-00000.npy", [[5, 6, 0], [0] * 20])
    with pytest.raises(UserError, match=r"part-2-00000\.npy ends in zeros"):
        taken()
    write.headerless(FOLDER / "part-2-00000.npy", [[5] * 20, [0]])  # GPT-NeoX's EOS is 0
    assert len(taken()) == 3


def test_an_empty_file_does_not_displace_the_corpus():
    put(FOLDER, {"done.txt": ""})
    write.megatron(FOLDER / "web.bin", TRAINING)
    assert find_files("data", "training").describe() == "data/web.bin; not data: data/done.txt"


def test_a_multimodal_megatron_index_is_refused_as_such():
    write.megatron(FOLDER / "web.bin", TRAINING)
    put(FOLDER, {"web.idx": (FOLDER / "web.idx").read_bytes() + bytes(len(TRAINING))})
    with pytest.raises(UserError, match="multimodal"):
        opened({})


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_npy_header_is_read(version):
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array(file, np.arange(12, dtype=">i4").reshape(3, 4), version)
    file = read_token_file(Path("a.npy"))
    assert file.read(0, 12, 12).tolist() == list(range(12)) and file.row_length == 4


@given(st.integers(6, 127), st.binary(max_size=4) | st.just(bytes(200)))
def test_a_torn_npy_header_is_an_error_that_names_the_file(position, patch):
    content = write.numpy("a.npy", TRAINING).read_bytes()
    put(Path(), {"a.npy": content[:position] + patch + content[position + len(patch) :] * bool(patch)})
    try:
        assert read_token_file(Path("a.npy")).length == len(flat(TRAINING))
    except UserError as error:
        assert "a.npy" in str(error)


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_files_need_no_address_space_beyond_what_is_read():
    np.lib.format.open_memmap("large.npy", "w+", np.uint16, (10**10,))  # sparse
    put(Path(), {"metrics.jsonl": '{"step": 1, "loss": 1.0}\n'})
    script = (
        "from pathlib import Path; from torchtitan.data.tokens.formats import read_token_file;"
        "from torchtitan.tools.compare.runs import read_run;"
        "print(read_token_file(Path('large.npy')).length, read_run(Path('metrics.jsonl')).values['loss'])"
    )
    done = subprocess.run(["prlimit", f"--as={1 << 30}", sys.executable, "-c", script], capture_output=True, text=True)
    Path("large.npy").unlink()
    assert done.stdout == "10000000000 {1: 1.0}\n", done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("writer", "packages", "keys"),
    [
        ("datatrove", ["datatrove"], {}),
        ("megatron", ["megatron"], {}),
        ("dolma", ["dolma"], UINT16),
        ("olmo", ["olmo", "dolma"], UINT16),
    ],
)
def test_the_folder_of_a_real_writer(writer, packages, keys, logged):
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        pytest.skip(f"{missing[0]} is not installed; tests/support/real_producers.py says how to install it")
    line = [sys.executable, "-m", "tests.support.real_producers", writer, str(FOLDER.resolve())]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(line, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert trained(keys) == flat(TRAINING)
    assert "warning" not in logged()


def test_a_number_may_follow_the_name_of_a_split():
    for name in ("train0", "val0", "interval0"):
        np.save(FOLDER / f"{name}.npy", np.arange(9))
    assert taken() == ["interval0.npy", "train0.npy"]


@pytest.mark.parametrize("pattern", ["data/*", "data/**/*.ds"])
def test_a_glob_that_matches_a_validation_folder_gets_a_warning(pattern, logged):
    for split in ("train", "val"):
        (FOLDER / split).mkdir()
        write.datatrove(FOLDER / split / "000_web.ds", TRAINING)
    opened({}, pattern)
    assert "data/val/000_web.ds is named like validation data" in logged()


def put_arrays(*names):
    put(FOLDER, dict.fromkeys(names, np.arange(9)))


@pytest.mark.parametrize("names", [("train/0.npy", "val/0.npy"), ("train/a/0.npy", "dev.npy")])
def test_the_input_is_recognized_beside_a_folder_for_each_split(names):
    put_arrays(*names)
    put(FOLDER, {"input.txt": "text"})
    assert taken() == ["0.npy"]
    assert find_files("data", "training", FIRST_RULES).taken.count(FOLDER / "input.txt") == 1


@pytest.mark.parametrize("folder", [".", "tokens"])
def test_data_in_another_folder_than_split_tokens_needs_a_choice(folder):
    put_arrays(f"{folder}/train.npy", f"{folder}/val.npy")
    put(FOLDER, {"books/a.jsonl": ROWS[0]})
    with pytest.raises(UserError, match=r"input or more data\. Give either \S+/train\.npy or data/books/a\.jsonl,"):
        taken()
    assert taken(sets_text_field=True) == ["a.jsonl"]
    files = find_files("data", "training", sets_token_dtype=True)
    assert files.taken == [FOLDER / folder / "train.npy"] and "left out: data/books/a.jsonl" in files.warning()


@pytest.mark.parametrize("name", ["dev.npy", "eval.npy"])
def test_dev_and_eval_are_held_out_beside_a_training_split_and_are_otherwise_a_warning(name, logged):
    put_arrays("web.npy", name)
    opened({})
    assert f"data/{name} is named like validation data" in logged()
    put_arrays("train.npy", "test.npy")
    assert taken() == ["train.npy", "web.npy"]
    assert find_files("data", "validation").taken == [FOLDER / name]


@pytest.mark.parametrize("name", ["val/x_train.npy", "train/unit_test.npy", "train_val.npy"])
def test_a_file_that_is_named_for_both_sides_is_refused_unless_a_glob_matches_it(name, logged):
    put_arrays("train/0.npy", "0.npy", name)
    with pytest.raises(UserError, match=f"data/{name} is named both for training and for a held-out split"):
        taken()
    assert len(find_files("data", "training", FIRST_RULES).taken) == 3
    opened({}, "data/**/*.npy")
    assert f"data/{name} is named like validation data" in logged()
