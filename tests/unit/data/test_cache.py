"""Tokens that change on disk are never trained on, and verifying them does not require reading them all."""

import json
import multiprocessing
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.reading_rules import FIRST_RULES
from torchtitan.data.tokens import cache
from torchtitan.data.tokens.cache import CacheEntry, DocumentSource
from torchtitan.data.tokens.encoders import TextEncoder, TokenIdsEncoder
from torchtitan.data.tokens.loading import EncodingOptions, open_documents, open_files
from torchtitan.errors import UserError
from torchtitan.tokenizers.tiktoken import byte_tokenizer

TEXT = " ".join(map(str, range(20_000)))
TOKENS = [256, *TEXT.encode(), 257]


def opened(*paths):
    return open_files(paths, "text", EncodingOptions(byte_tokenizer(), 258, paths[0].parent / "cache", False))


def all_tokens(corpus):
    return corpus.row(0, len(corpus)).tokens.tolist()


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    return tmp_path / "a.txt"


CORRUPTIONS = {
    "half zeroed": lambda path: overwrite(path, len(TOKENS), bytes(len(TOKENS))),
    "truncated": lambda path: os.truncate(path, 1 << 14),
    "moved": lambda path: path.rename(path.with_name("elsewhere")),
    "folder removed": lambda path: shutil.rmtree(path.parent),
    "checksums zeroed": lambda path: overwrite(path.with_suffix(".tokens.crc"), 0, bytes(8)),
}


@pytest.mark.parametrize("mid_run", [False, True])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_entry_is_rebuilt_before_it_is_used(text, corruption, mid_run, logged):
    corpus = opened(text)
    path, digest = corpus.shards[0].path, corpus.digest
    CORRUPTIONS[corruption](path)
    corpus = corpus if mid_run else opened(text)
    assert all_tokens(corpus) == TOKENS == np.fromfile(path, "<u2").tolist() and corpus.digest == digest
    assert logged().count("Tokenizing") == 2 and (not mid_run or f"{path} is corrupt" in logged())


@settings(max_examples=20)
@given(st.integers(0, 2 * len(TOKENS) - 1), st.integers(0, 7), st.integers(1, 20_000))
def test_any_flipped_bit_is_noticed_by_the_sequence_that_holds_it(text, place, bit, seq_len):
    corpus = opened(text)
    path, index = corpus.shards[0].path, min(place // 2, len(TOKENS) - 2) // seq_len
    overwrite(path, place, bytes([path.read_bytes()[place] ^ 1 << bit]))
    assert corpus.row(index, seq_len).tokens.tolist() == TOKENS[index * seq_len : (index + 1) * seq_len + 1]


def test_processes_that_find_the_same_corruption_rebuild_it_once(text, logged):
    corpus, context = opened(text), multiprocessing.get_context("fork")
    CORRUPTIONS["half zeroed"](corpus.shards[0].path)
    together = context.Barrier(3)

    def read():
        together.wait()
        assert all_tokens(corpus) == TOKENS

    processes = [context.Process(target=read) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3 and logged().count("is corrupt") == 1


@pytest.mark.parametrize("change", [lambda path: path.write_text(TEXT[::-1]), Path.unlink])
def test_an_entry_is_not_rebuilt_from_other_text(text, change):
    corpus = opened(text)
    CORRUPTIONS["half zeroed"](corpus.shards[0].path)
    change(text)
    with pytest.raises(UserError, match=f"{corpus.shards[0].path.name} is corrupt or missing, and cannot be rebuilt"):
        all_tokens(corpus)


def test_another_entrys_tokens_are_rejected_even_with_their_own_checksums(text):
    other = text.with_name("b.txt")
    other.write_text(TEXT[::-1])
    corpus, theirs = opened(text), opened(other).shards[0].path
    for suffix in (".tokens", ".tokens.crc"):
        shutil.copy(theirs.with_suffix(suffix), corpus.shards[0].path.with_suffix(suffix))
    assert all_tokens(corpus) == TOKENS


@pytest.mark.parametrize("is_corrupt", [False, True])
@pytest.mark.parametrize("is_writable", [True, False])
def test_an_entry_of_format_1_is_verified_and_kept(tmp_path, is_writable, is_corrupt):
    """The names, bytes and digests are those that version 0.1.0 gave."""
    path, reads = tmp_path / "5360004b18710e7ab4dc709a22ab3214.tokens", []
    path.write_bytes(bytes.fromhex(f"0001{'00' if is_corrupt else '6f'}006e00650001010001740077006f000101"))
    record = path.with_suffix(".tokens.json")
    record.write_text(
        '{"format_version": 1, "segment": {"dtype": "<u2", "length": 10, '
        '"digest": "210e3b04eb3c3f374f8fe4a2a7c1ad28", "has_text": true, "skipped": 0}}'
    )
    if not is_writable:
        path.with_suffix(".lock").mkdir()  # permissions would not stop root

    def read(reader):
        reads.append(1)
        return [("one",), ("two",)]

    source = DocumentSource(["notes", 1], "text", False, read_documents=read)
    corpus = open_documents(source, EncodingOptions(byte_tokenizer(), 258, tmp_path, False))
    assert corpus.digest == "9f9661df62a93a2b4fabc549ac0255f7"
    if is_corrupt and not is_writable:
        with pytest.raises(UserError, match=f"{path.name} is corrupt.*training.data_cache_path"):
            all_tokens(corpus)
        return
    assert all_tokens(corpus) == [256, *b"one", 257, 256, *b"two", 257] and len(reads) == is_corrupt
    assert json.loads(record.read_text())["format_version"] == (2 if is_writable else 1)
    assert (CacheEntry(tmp_path, TextEncoder(byte_tokenizer()), source).find() is not None) == is_writable


@pytest.mark.parametrize(
    ("kind", "row", "key", "content"),
    [
        ("text", {"text": "one"}, "63746c673646c7bb8ff0f01c40599d6e", "0001 6f00 6e00 6500 0101"),
        ("token ids", {"input_ids": [1, 2]}, "5dcb1760fd777110753994866525b505", "01000080 02000000"),
        (
            "conversations",
            {"prompt": "q", "completion": "a"},
            "66708629ffc236e298bdaa3b68604ec9",
            "71000000 01010000 61000080 01010080 04000000 02000000 01000000 01000000",
        ),
    ],
)
def test_each_encoder_keeps_the_released_cache_key_and_bytes(tmp_path, kind, row, key, content):
    jinja = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    template = ChatTemplate("", {"default": jinja}, byte_tokenizer(), None)
    options = EncodingOptions(
        byte_tokenizer(), 258, tmp_path, False, get_chat_template=lambda: template, rules=FIRST_RULES
    )
    source = DocumentSource(
        "notes", "text", False, FIRST_RULES, read_documents=lambda reader: reader.read_rows([(1, row)], "row")
    )
    open_documents(source, options, kind)
    assert (tmp_path / f"{key}.tokens").read_bytes() == bytes.fromhex(content)


def test_a_second_machine_that_builds_the_same_entry_does_not_corrupt_it(tmp_path, monkeypatch):
    """On some shared disks a lock holds only within one machine, as with NFS's nolock or Lustre's localflock."""
    monkeypatch.setattr(cache, "FileLock", lambda path, timeout: nullcontext())
    ids, has_started, may_finish, second = np.full(20_000, 7), threading.Event(), threading.Event(), []

    def build(read):
        source = DocumentSource("source", "text", False, read_documents=read)
        return CacheEntry(tmp_path, TokenIdsEncoder(8), source).build(wait=True)

    def on_the_first_machine(reader):
        yield ids
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        second.append(second_machine.submit(build, on_the_second_machine))
        assert has_started.wait(60)
        yield ids

    def on_the_second_machine(reader):
        has_started.set()
        assert may_finish.wait(60)
        yield from (ids, ids)

    with ThreadPoolExecutor(1) as second_machine:
        first = build(on_the_first_machine)
        written = np.fromfile(first.path, "<u4") % 2**31
        may_finish.set()
    assert written.tolist() == [7] * 40_000
    assert second[0].result().digest == first.digest and not list(tmp_path.glob("*.draft"))


def rewrite_and_restore_times(path):
    before = path.stat()
    overwrite(path, 5000, b"\7\0")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def tokens(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(600_000, dtype="u2") % 251)
    return tmp_path / "a.npy"


@pytest.mark.parametrize(
    "change",
    [
        lambda path: np.save(path, np.ones(600_000, "u2")),
        lambda path: os.truncate(path, 5000),
        lambda path: path.rename(path.with_name("b.npy")),
        rewrite_and_restore_times,
    ],
)
def test_a_token_file_that_changes_during_a_run_is_reported(tokens, change):
    corpus = opened(tokens)
    corpus.row(0, 8)
    change(tokens)
    with pytest.raises(UserError, match=r"a\.npy (changed while|can no longer)"):
        corpus.row(1, 8)


def test_a_token_file_may_be_touched_and_linked_during_a_run(tokens):
    corpus = opened(tokens)
    os.utime(tokens, (1, 1))
    os.link(tokens, tokens.with_name("backup"))
    assert corpus.row(1, 2).tokens.tolist() == [2, 3, 4]


def test_token_files_keep_the_digests_that_checkpoints_store(tokens):
    assert opened(tokens).digest == opened(tokens).digest == "6f15eabcee53e132a30ca3c797632a98"
    sampled = np.lib.format.open_memmap(tokens, "w+", "u2", (2**27 + 5,))
    sampled[2**23 + 7] = 9
    sampled.flush()
    assert opened(tokens).digest == "8bdd8322988277a7bf070d57d006aa6e"


def bytes_read_by(work):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    work()
    return so_far() - before


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
def test_opening_a_terabyte_reads_little_of_it(text, tokens):
    path = opened(text).shards[0].path
    record = json.loads(path.with_suffix(".tokens.json").read_text())
    record["segment"]["length"] = 2**39
    path.with_suffix(".tokens.json").write_text(json.dumps(record))
    os.truncate(path, 2**40)
    huge = tokens.with_name("huge.npy")
    np.lib.format.open_memmap(huge, "w+", "u2", (2**39,))
    assert tokens.stat().st_size < bytes_read_by(lambda: opened(text, huge, tokens)) < 8 << 20
    assert bytes_read_by(lambda: opened(text, huge, tokens).row(5, 2048)) < 1 << 18  # digests are cached
    assert len(opened(text, huge, tokens)) > 2**40
    path.unlink()
    huge.unlink()
