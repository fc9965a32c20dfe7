"""Local files give the same documents in every format, and bad rows and files are reported by location."""

import csv
import gzip
import io
import json
import os

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.data.files import parsers
from torchtitan.data.files.discovery import find_files
from torchtitan.data.tokens.loading import EncodingOptions, open_files
from torchtitan.errors import UserError
from torchtitan.tokenizers.tiktoken import byte_tokenizer

TEXTS = ['Ünïcode, "quoted"; text', "two\nlines", " <|end_of_text|> 007"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def tokens_of(texts):
    return [token for text in texts for token in (256, *text.encode(), 257)]


def as_csv(texts, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([("id", "text"), *enumerate(texts)])
    return buffer.getvalue()


def as_table(write):
    buffer = io.BytesIO()
    write(pyarrow.table({"id": range(3), "text": TEXTS}), buffer)
    return buffer.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def as_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, field="text", skip_bad=False):
        path = tmp_path / "mes données [1]" / name
        if content is not None:
            path.parent.mkdir(exist_ok=True, parents=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        options = EncodingOptions(byte_tokenizer(), 258, tmp_path / "cache", skip_bad)
        corpus = open_files(find_files(str(path), "training").taken, field, options)
        return corpus.row(0, len(corpus)).tokens.tolist() if len(corpus) else []

    return read


SAME_DOCUMENTS = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
    "UPPER.JSONL.GZ": gzip.compress(LINES.encode()),
    "two-frames.jsonl.zst": zstd(LINES[:20]) + zstd(LINES[20:]),
    "lines.json": LINES,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "clean.csv": as_csv(TEXTS),
    "excel.csv": ("sep=;\n" + as_csv(TEXTS, ";") + ";\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "My corpus\n\n" + as_csv(TEXTS).replace("id,text", "ID,Text "),
    "tabs.tsv": as_csv(TEXTS, "\t").encode("utf-16"),
    "table.parquet": as_table(pyarrow.parquet.write_table),
    "table.parquet.gz": gzip.compress(as_table(pyarrow.parquet.write_table)),
    "table.arrow": as_table(pyarrow.feather.write_feather),
    "tokens.npy": as_npy(np.array(tokens_of(TEXTS), ">u2")),
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_every_format_gives_the_same_tokens(read, name):
    assert read(name, SAME_DOCUMENTS[name]) == tokens_of(TEXTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_one_document(read, encoding):
    assert read("a.TXT", "één\r\n\r\ntwo".encode(encoding)) == tokens_of(["één\n\ntwo"])


@pytest.mark.parametrize(
    ("text", "encoding"), [("“Quoted” words", "utf-16-le"), ("“Quoted” words", "utf-16-be"), ("a\0bcdef", "utf-8")]
)
def test_the_first_character_does_not_decide_the_encoding(read, text, encoding):
    assert read("a.txt", text.encode(encoding)) == tokens_of([text])


BAD = {
    "broken.jsonl": ('{"text": "a"}\n\n{"text": \n{"text": "b"}', "line 3: not valid JSON"),
    "missing.jsonl": ('{"text": "a"}\n{"body": "x"}\n{"text": "b"}', "line 2: no field 'text' (it has body)"),
    "null.jsonl": ('{"text": "a"}\n{"text": null}\n{"text": "b"}', "line 2: 'text' should be text, not null"),
    "latin.jsonl": (b'{"text": "a"}\n{"text": "\xe9"}\n{"text": "b"}', "line 2: the text is not valid Unicode"),
    "deep.jsonl": ('{"text": "a"}\n' + "[" * 200_000 + '\n{"text": "b"}', "line 2: not valid JSON (nested"),
    "number.json": ('[\n"a",\n3,\n"b"]', "line 3: 'text' should be text, not int"),
    "unquoted.csv": ("id,text\n1,a\n2,x,y\n3,b", "line 3: 3 cells under 2 columns"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_row_is_reported_or_skipped_and_counted(read, name, tmp_path):
    content, message = BAD[name]
    with pytest.raises(UserError) as error:
        read(name, content)
    assert f"{name}, {message}" in str(error.value)
    assert read(name, skip_bad=True) == tokens_of("ab")
    records = [json.loads(path.read_text()) for path in tmp_path.glob("cache/*.tokens.json")]
    assert [record["segment"]["skipped"] for record in records] == [1]


REFUSED = {
    "latin.txt": (b"fine\n" * 300_000 + b"caf\xe9", "line 300001"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
    "cut.txt.gz": (gzip.compress(os.urandom(9999).hex().encode())[:-99], "Cannot read"),
    "cut.jsonl.zst": (zstd(LINES * 99)[:-9], "Cannot read"),
    "cut.parquet": (SAME_DOCUMENTS["table.parquet"][:-9], "not a valid Parquet"),
    "no-column.csv": ("a,b\n1,2", "no single column 'text'"),
    "name-as-value.csv": ("id,type,body\n1,text,a\n2,code,b", "no single column 'text'"),
    "open-quote.csv": ('id,text\n1,"a\n2,b', "line 2: not valid CSV"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "beyond.npy": (as_npy(np.array([1, 2, 300], np.uint16)), "index 2: token 300 is outside the vocabulary"),
    "negative.npy": (as_npy(np.array([1, -100])), "index 1: token -100"),
    "cube.npy": (as_npy(np.zeros((2, 2, 2), np.uint8)), "one or two dimensions"),
    "floats.npy": (as_npy(np.zeros(2)), "integers"),
    "cut.npy": (SAME_DOCUMENTS["tokens.npy"][:-9], "its header describes"),
    "slides.pdf": ("x", "no data file"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_name(read, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError) as error:
        read(name, content)
    assert name in str(error.value) and message in str(error.value)


def test_a_folder_gives_its_data_files_in_order(read, tmp_path):
    folder = tmp_path / "corpus"
    for name in ("b.txt", "a/z.txt", "README.md", "readme.txt", ".hidden.txt", ".git/x.txt", "plot.png"):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(name)
    (folder / "a" / "loop").symlink_to(folder)
    assert read(folder) == tokens_of(["a/z.txt", "b.txt"])
    assert read(folder / "*.txt") == tokens_of(["b.txt"])
    assert "not data: " in find_files(str(folder), "training").describe()


def test_the_cache_is_reused_until_the_source_changes(read, tmp_path, logged):
    assert read("a.txt", "one") == read("a.txt") == tokens_of(["one"])
    assert logged().count("Tokenizing") == 1
    (path,) = tmp_path.glob("*/a.txt")
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read("a.txt") == tokens_of(["two"])
    for entry in tmp_path.glob("cache/*.tokens"):
        entry.unlink()
        entry.write_bytes(b"\0\0")  # truncated
    assert read("a.txt") == tokens_of(["two"])


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1), min_size=1, max_size=6))
def test_any_texts_round_trip_through_any_format(read, monkeypatch, texts):
    monkeypatch.setattr(parsers, "_BLOCK_SIZE", 7)  # so that values straddle the blocks
    rows = [{"n": -1.5e3, "body": text} for text in texts]
    assert read("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "body") == tokens_of(texts)
    assert read("a.json", json.dumps(rows, indent=1), "body") == tokens_of(texts)
    assert read("a.csv", as_csv(texts, ";")) == tokens_of(texts)
