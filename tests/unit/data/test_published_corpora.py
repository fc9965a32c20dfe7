"""A corpus trains as it is published: in any compression, with any metadata, and with the odd broken line."""

import bz2
import gzip
import json
import lzma
import shutil
import subprocess

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from torchtitan.config.schema import DatasetConfig
from torchtitan.data.files.discovery import find_files
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.streaming.hub_dataset import BlockReader, StreamedDataset
from torchtitan.errors import UserError

TEXTS = [f"document {number}" for number in range(30)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


LINES = lines({"text": text} for text in TEXTS)


def local(path):
    (found,) = find_files(str(path), "training").taken
    return ["".join(document) for document in DocumentReader("text", False).read_file(found)]


def dataset_at(path, kind="json"):
    return StreamedDataset(DatasetConfig(dataset=f"hf:{kind}", dataset_path=str(path)), "train")


def streamed(path, reader=None, kind="json"):
    source = dataset_at(path, kind)
    source.identity()
    return [text for (text,) in source.documents(reader or DocumentReader("text", False))]


COMPRESSORS = {
    "gzip": ".gz",
    "bzip2": ".bz2",
    "xz": ".xz",
    "xz --format=lzma": ".lzma",
    "zstd": ".zst",
    "zstd --long=31": ".zst",
    "pzstd -p1 -c": ".zst",
}


@pytest.mark.parametrize("command", COMPRESSORS)
def test_what_the_compressors_write_is_read_and_streamed(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command}")
    path, parts = (
        tmp_path / f"a.jsonl{COMPRESSORS[command]}",
        [LINES] if "lzma" in command else [LINES[:99], LINES[99:]],
    )
    path.write_bytes(b"".join(subprocess.check_output(command.split(), input=part) for part in parts))
    assert local(path) == TEXTS
    assert streamed(path) == TEXTS
    path.write_bytes(path.read_bytes()[:-9])
    for read in (local, streamed):
        with pytest.raises(UserError, match=f"Cannot read .*{path.name}"):
            read(path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("plain.jsonl.gz", LINES, TEXTS),
        ("gzip.jsonl.zst", gzip.compress(LINES), TEXTS),
        ("padded.jsonl", gzip.compress(LINES) + bytes(512), TEXTS),
        ("bzip2.jsonl.bz2", bz2.compress(LINES), TEXTS),
        ("words.txt", b"BZh9 starts a bzip2 file", ["BZh9 starts a bzip2 file"]),
        ("empty.txt.gz", b"", [""]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_compression_is_detected_from_the_content(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert local(tmp_path / name) == expected


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_only_the_text_field_of_a_stream_matters(tmp_path, kind):
    others = [{"meta": {"lines": 1}}, {"meta": {"lines": 1, "link": "a"}}, {"meta": ["a"], "more": 1}]
    for number, other in enumerate(others):
        rows = [{"text": text, **other} for text in TEXTS[10 * number :][:10]]
        if kind == "json":
            (tmp_path / f"{number}.jsonl").write_bytes(lines(rows))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{number}.parquet")
    assert streamed(tmp_path / "*", kind=kind) == TEXTS


@pytest.mark.parametrize(("file", "line"), [(0, 1), (1, 7), (1, 31)])
def test_a_truncated_line_in_a_stream_is_reported_or_skipped_and_counted(tmp_path, file, line):
    for number in range(2):
        rows = LINES.splitlines(keepends=True)
        rows[line - 1 : line - 1] = [b'{"text": "cut o\n'] * (number == file)
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(b"".join(rows)))
    with pytest.raises(UserError, match=rf"{file}\.jsonl\.gz, line {line}: not valid JSON.*skip_bad_documents"):
        streamed(tmp_path / "*")
    reader = DocumentReader("text", True)
    assert streamed(tmp_path / "*", reader) == TEXTS * 2 and reader.skipped == 1


def test_bytes_that_are_not_text_in_a_stream_are_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES + b'{"text": "caf\xe9"}\n' + LINES)
    assert streamed(tmp_path / "a.jsonl", DocumentReader("text", True)) == TEXTS * 2


@pytest.mark.parametrize("form", ["lines", "array", "parquet"])
def test_a_position_saved_by_the_unmodified_library_resumes_exactly(tmp_path, form):
    """Version 0.1.0 saved such positions. The lines fill two of the library's tables, and the second is broken."""
    rows = [{"text": f"{number}", "padding": "x" * 9000 * (form == "lines")} for number in range(1300)]
    kind, path = ("parquet", tmp_path / "a.parquet") if form == "parquet" else ("json", tmp_path / "a.json")
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=130)
    else:
        path.write_bytes(lines(rows) + b'{"text": "cut' if form == "lines" else json.dumps(rows).encode())
    library = datasets.load_dataset(kind, data_files=str(path), split="train", streaming=True).shard(1, 0)
    batches, source = library.iter(400), dataset_at(path, kind)
    for done in (400, 800):
        next(batches)
        state, texts = library.state_dict(), []
        while block := (blocks := BlockReader(source, 1, 0, 400, json.loads(json.dumps(state)))).read():
            state, texts = blocks.state, texts + [row["text"] for row in block if isinstance(row, dict)]
        assert texts == [row["text"] for row in rows[done:]]


def test_a_stream_keeps_the_identity_that_checkpoints_store(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one", "id": 1}\n{"text": null}\n')
    (tmp_path / "b.jsonl.xz").write_bytes(lzma.compress(b'{"text": "two"}\n'))
    assert dataset_at(tmp_path / "*").identity() == "acf228157e62942f95780c9351dd2b7d"
