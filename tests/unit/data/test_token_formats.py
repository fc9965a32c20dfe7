"""Other frameworks' token files give the tokens and documents that were written, or are refused by name."""

import gzip
import os
import pickle
import re
import struct
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import token_files as write
from tests.support.loaders import make_loaders
from tests.unit.data.test_cache import bytes_read_by
from torchtitan.config.manager import load_config
from torchtitan.config.schema import DatasetConfig
from torchtitan.data.batches import Boundaries, ValidationBatches
from torchtitan.data.catalog import find_dataset
from torchtitan.data.files.discovery import find_files
from torchtitan.data.tokens.loading import EncodingOptions
from torchtitan.errors import UserError
from torchtitan.run import Run

BOS, EOS = 256, 257
DOCUMENTS = [[BOS, *range(length, 2 * length), EOS] for length in (3, 0, 17, 1, 9, 30, 5, 15)]  # 96 tokens


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(location, token_dtype=None, *, masks=False, markers=None, vocab_size=200_000):
    tokenizer = markers and SimpleNamespace(name="mine", bos_id=markers[0], eos_id=markers[1])
    options = EncodingOptions(tokenizer, vocab_size, Path("cache"), False, masks)
    config = DatasetConfig(dataset="local", dataset_path=str(location), token_dtype=token_dtype)
    return find_dataset(config, "training").open(options)


def documents_of(corpus):
    row = corpus.row(0, len(corpus))
    return [row.tokens[row.documents == number].tolist() for number in range(row.documents[-1] + 1)]


def data_of(training, validation=None):
    training = {"seq_len": 7, "data_cache_path": "cache", **training}
    config = load_config(overrides={"training": training, "validation": validation or {}})
    return Run(config).open_data(4)


def batches(path, token_dtype, masks):
    """Two passes of training and all of validation."""
    keys = {"dataset_path": str(path)} | ({"token_dtype": token_dtype} if token_dtype else {})
    data = data_of({"sources": [keys], "mask_documents": masks}, keys | {"enable": True})
    boundaries = Boundaries(BOS, EOS) if masks else None
    sources = pickle.loads(pickle.dumps(data.sources))  # as a spawned worker gets them
    (loader,) = make_loaders(sources, seq_len=7, batch=26, boundaries=boundaries)
    both = loader.next_batch(), ValidationBatches(data.validation, 7, 16, None, 0, 1, boundaries)[0]
    counted = [(batch, batch.labels >= 0) for batch in both]
    return [tensor[where].tolist() for batch, where in counted for tensor in vars(batch).values() if tensor is not None]


FORMATS = {
    "megatron.bin": (write.megatron, None),
    "megatron-sentences.bin": (partial(write.megatron, dtype="<i4", sentence=4), None),
    "llm_c.bin": (write.llm_c, "uint16"),
    "llm_c-llama.bin": (partial(write.llm_c, dtype="<u4"), None),
    "nanogpt.bin": (write.headerless, "uint16"),
    "datatrove.ds": (write.datatrove, None),
    "only-index.ds": (partial(write.datatrove, dtype="<u4", metadata=False), None),
    "only-metadata.ds": (partial(write.datatrove, dtype="<u4", index=False), None),
    "headerless.ds": (write.headerless, "uint16"),
    "olmo.npy": (partial(write.headerless, dtype="<u4"), "uint32"),
    "rows.npy": (partial(write.numpy, dtype="<i8", shape=(2, 48)), None),
}


@pytest.mark.parametrize("masks", [False, True])
def test_the_same_tokens_give_the_same_batches_in_every_format(masks):
    documents = [*DOCUMENTS[:5], [BOS, 1, 2, 3, 4, 5, 6, EOS]]  # 48 tokens, so that a row ends with a document
    documents += documents[::-1]
    expected = batches(write.numpy("plain.npy", documents), None, masks)
    for name, (writer, token_dtype) in FORMATS.items():
        assert batches(writer(name, documents), token_dtype, masks) == expected, name
    assert not Path("cache").exists()  # nothing was copied


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.integers(0, 9), max_size=9), min_size=1, max_size=12).filter(lambda d: sum(map(len, d)) > 1),
    st.integers(1, 12),
    st.integers(1, 9),
)
def test_an_index_gives_the_documents_with_no_marker_and_no_tokenizer(documents, seq_len, sentence):
    numbers = np.repeat(np.arange(2 * len(documents)), [len(document) for document in documents] * 2)
    for writer, name in ((partial(write.megatron, sentence=sentence), "{}.bin"), (write.datatrove, "{}.ds")):
        writer(name.format("a"), documents), writer(name.format("b"), documents)
        _, corpus = opened(name.format("*"), masks=True).split(0.75)
        for index in range(-(-(len(corpus) - 1) // seq_len)):
            expected = numbers[corpus.span.start :][index * seq_len :][: seq_len + 1]
            assert corpus.row(index, seq_len).documents.tolist() == np.unique(expected, return_inverse=True)[1].tolist()


@pytest.mark.parametrize(
    ("first", "dtype", "markers"),
    [(50256, "<u2", None), (128000, "<u4", None), (9, "<u2", (9, 9)), (9, "<u2", (None, 9)), (8, "<u4", (8, 9))],
)
def test_llm_c_puts_its_marker_before_each_document(first, dtype, markers):
    write.llm_c("a.bin", [[first, 1, 2], [first, 3]], dtype), write.llm_c("b.bin", [[4], [first, 5]], dtype)
    assert documents_of(opened(".", masks=True, markers=markers)) == [[first, 1, 2], [first, 3, 4], [first, 5]]


def test_rows_of_an_array_and_files_of_other_kinds_do_not_attend_to_one_another():
    write.numpy("a.npy", [[1, 2, 3], [4, 9, 5]], shape=(2, 3))
    assert documents_of(opened("a.npy", masks=True)) == [[1, 2, 3], [4, 9, 5]]
    write.numpy("b.npy", [[6, 9], [9, 7]])
    assert documents_of(opened(".", masks=True, markers=(9, 9))) == [[1, 2, 3], [4, 9], [5], [6, 9], [9, 7]]
    assert opened(".").row(0, 9).documents is None
    with pytest.raises(UserError, match=r"marks documents in b\.npy.*model\.tokenizer_path"):
        opened(".", masks=True)


def test_masks_need_no_tokenizer_where_there_is_an_index():
    write.megatron("a.bin", [[1, 2, 3], [4, 5]])
    training = {"dataset_path": "a", "seq_len": 4, "mask_documents": True}
    config = load_config(overrides={"training": training, "model": {"vocab_size": 10}})
    run = Run(config)
    assert run.inputs.tokenizer is None
    assert documents_of(run.open_data(1).sources[0].corpus) == [[1, 2, 3], [4, 5]]


def patch(name, start, content):
    with Path(name).open("r+b") as file:
        file.seek(start)
        file.write(content)


def resize(name, change):
    os.truncate(name, Path(name).stat().st_size + change)


def compress(name):
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    Path(name).unlink()


REFUSED = [
    (write.megatron, "a.bin", None, lambda: resize("a.bin", -2), "a.bin has 190 bytes, but a.idx describes 96 uint16"),
    (write.megatron, "a.bin", None, lambda: resize("a.bin", 2), "a.bin has 194 bytes"),
    (write.megatron, "a.bin", None, lambda: resize("a.idx", -8), "a.idx has 194 bytes, but its header describes 202"),
    (write.megatron, "a.bin", None, lambda: patch("a.idx", 18, b"\xff" * 8), "a.idx has 202 bytes"),
    (write.megatron, "a.bin", None, lambda: patch("a.idx", 0, b"TNT"), "a.idx is not a Megatron index"),
    (write.megatron, "a.bin", None, lambda: patch("a.idx", 17, b"\6"), "a.idx has the dtype code 6"),
    (write.megatron, "a.bin", None, lambda: patch("a.idx", 98, bytes(8)), "a.idx is corrupt"),
    (write.megatron, "a.bin", None, Path("a.idx").unlink, "put a.idx beside it"),
    (write.megatron, "a.bin", "uint32", None, "training.token_dtype is uint32, but a.bin is marked as uint16"),
    (write.llm_c, "a.bin", None, lambda: resize("a.bin", -2), "a.bin has 1,214 bytes, but its header describes 96"),
    (write.llm_c, "a.bin", None, lambda: patch("a.bin", 4, b"\7"), "a.bin has an llm.c header of version 7"),
    (write.llm_c, "a.bin", "uint32", None, "a.bin is marked as uint16"),
    (write.datatrove, "a.ds", None, lambda: resize("a.ds", 192), "a.ds has 384 bytes, but a.ds.index describes 96"),
    (write.datatrove, "a.ds", None, lambda: resize("a.ds.index", -8), "a.ds.index describes 79"),
    (write.datatrove, "a.ds", None, lambda: resize("a.ds.index", -1), "a.ds.index has 63 bytes"),
    (write.datatrove, "a.ds", None, lambda: patch("a.ds.metadata", 5, b"3"), "a token has 3 bytes"),
    (write.datatrove, "a.ds", "uint32", None, "a.ds is marked as uint16"),
    (partial(write.datatrove, metadata=False), "a.ds", "uint32", None, "a.ds.index describes 96 uint32"),
    (write.numpy, "a.npy", None, lambda: resize("a.npy", 2), "a.npy has 322 bytes, but its header describes 96"),
    (write.numpy, "a.npy", "uint32", None, "a.npy is marked as uint16"),
    (write.numpy, "a.npy", None, lambda: np.save("a.npy", np.ones((2, 3), int).T), "a.npy is stored in column-major"),
    (
        write.headerless,
        "a.npy",
        None,
        None,
        "a.npy has no header that gives the dtype of its tokens. Set training.token_dtype",
    ),
    (
        write.headerless,
        "a.bin",
        "uint16",
        lambda: resize("a.bin", -1),
        "a.bin has 191 bytes, which is not a whole number",
    ),
    (write.headerless, "a.bin", "uint16", lambda: resize("a.bin", -192), "a.bin is empty"),
    (write.headerless, "a.bin", "uint16", lambda: compress("a.bin"), "a.bin.gz is compressed"),
    (write.headerless, "a.bin", "uint32", None, "If both are right, token_dtype is wrong"),
]


@pytest.mark.parametrize(("writer", "name", "token_dtype", "corrupt", "message"), REFUSED)
def test_a_file_that_would_be_misread_is_refused(writer, name, token_dtype, corrupt, message):
    writer(name, DOCUMENTS)
    if corrupt:
        corrupt()
    with pytest.raises(UserError, match=re.escape(message)):
        opened(".", token_dtype, masks=True, markers=(BOS, EOS))


def test_a_token_dtype_that_is_missing_unused_or_too_narrow_is_reported(logged):
    write.headerless("a.bin", DOCUMENTS), write.headerless("wide.bin", DOCUMENTS, "<u4")
    with pytest.raises(UserError, match=r"Set validation\.token_dtype"):
        data_of({"dataset_path": "a.bin", "token_dtype": "uint16"}, {"enable": True, "dataset_path": "wide.bin"})
    assert "warning" not in logged()
    opened("wide.bin", "uint16")
    assert "wide.bin looks like uint32" in logged()
    Path("a.txt").write_text("plain text")
    data_of({"dataset_path": "a.txt", "token_dtype": "uint16"})
    assert "training.token_dtype has no effect" in logged()


@pytest.mark.parametrize(("writer", "name"), [(write.megatron, "a.bin"), (write.datatrove, "a.ds")])
def test_the_digest_changes_with_the_tokens_or_the_boundaries(writer, name):
    def digest(documents, **options):
        return opened(writer(name, documents), **options).digest

    first = digest([[1, 2], [3]])
    assert first == digest([[1, 2], [3]], masks=True)
    assert len({first, digest([[1], [2, 3]]), digest([[1, 2], [4]])}) == 3
    corpus = opened(name, masks=True)
    index = corpus.shards[0].index.path
    os.utime(index, (1, 1))
    assert documents_of(corpus) == [[1, 2], [4]]
    writer(f"other-{name}", [[1], [2, 4]])
    Path(f"other-{index}").replace(index)
    with pytest.raises(UserError, match=f"{index} changed while"):
        documents_of(corpus)


def test_a_cached_digest_is_specific_to_the_dtype():
    np.full(1 << 18, 70_000, "<u4").tofile("a.bin")
    narrow, wide = (opened("a.bin", token_dtype).shards[0] for token_dtype in ("uint16", "uint32"))
    assert narrow.digest != wide.digest == wide.content_digest(200_000)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
def test_an_index_of_a_billion_documents_is_not_read_whole():
    count = 10**9  # all but the last two are empty, so that the file is sparse
    write.headerless("a.bin", [[1, 2, 3, 4, 5]])
    Path("a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, 3))
    patch("a.idx", 34 + 4 * count - 8, struct.pack("<2i", 3, 2))
    patch("a.idx", 34 + 12 * count - 8, struct.pack("<4q", 6, 0, count - 1, count))
    assert bytes_read_by(lambda: opened("a")) < 2 << 20
    corpus = opened("a")
    begins = []
    assert bytes_read_by(lambda: begins.extend(corpus.shards[0].index.document_start_mask(1, np.zeros(4)))) < 1 << 12
    assert begins == [False, False, True, False]
    Path("a.idx").unlink()


def names(location, section="training"):
    return [path.name for path in find_files(location, section).taken]


def test_a_megatron_dataset_is_found_by_its_prefix_or_either_file():
    Path("data/v1.0_text/cache").mkdir(parents=True)
    write.megatron("data/v1.0_text.bin", DOCUMENTS)
    for order in (f"v1.0_text/cache/{'0' * 32}-GPTDataset-train-sample_index", "v1.0_text_indexmap_1s_doc_idx"):
        np.save(f"data/{order}.npy", np.arange(9))
    for location in ("data", "data/v1.0_text", "data/v1.0_text.bin", "data/v1.0_text.idx", "data/*.idx", "d*/*_text"):
        assert names(location) == ["v1.0_text.bin"] and find_files(location, "training").warning() is None


def test_sidecar_files_are_not_data():
    Path("olmo").mkdir()
    write.headerless("olmo/a.npy", DOCUMENTS), write.datatrove("b.ds", DOCUMENTS)
    Path("olmo/a.csv.gz").write_bytes(gzip.compress(b"0,5,first"))
    assert names("olmo") == ["a.npy"] and names("b*") == names("b.ds.index") == ["b.ds"]
    assert find_files("olmo", "training").warning() is find_files("b*", "training").warning() is None
    assert names("olmo/*.gz") == names("olmo/a.csv.gz") == ["a.csv.gz"]
    write.numpy("olmo/a.npy", DOCUMENTS)
    assert names("olmo") == ["a.csv.gz", "a.npy"]


def test_a_folder_with_other_data_yields_that_and_names_its_token_files():
    write.megatron("a.bin", DOCUMENTS)
    Path("input.txt").write_text("text")
    assert names(".") == ["input.txt"]
    (pattern,) = re.findall(r"left out: a\.bin.*'(.*)'", find_files(".", "training").warning())
    assert names(pattern) == ["a.bin"]


def test_the_validation_files_of_a_folder_stay_out_of_training(logged):
    Path("data").mkdir()
    for name in ("train", "val", "web_val_0", "interval"):
        write.megatron(f"data/{name}.bin", DOCUMENTS)
    assert names("data") == names("d*") == ["interval.bin", "train.bin"]
    assert names("data", "validation") == ["val.bin", "web_val_0.bin"] and names("data/val") == ["val.bin"]
    data_of({"dataset_path": "data"}, {"enable": True, "dataset_path": "data"})
    assert "in the other split: data/val.bin" in logged() and "warning" not in logged()
    data_of({"dataset_path": "data/*.bin"})
    assert "data/val.bin, data/web_val_0.bin is named like validation data" in logged()
    Path("data/train.bin").unlink(), Path("data/interval.bin").unlink()
    with pytest.raises(UserError, match="only validation data"):
        names("data")


def test_a_glob_may_name_several_extensions_but_not_a_wildcard():
    for name in ("a.c", "a.h", "a.o"):
        Path(name).write_text("code")
    assert names("*.[ch]") == ["a.c", "a.h"]
    with pytest.raises(UserError, match="no data file"):
        names("a.*")
