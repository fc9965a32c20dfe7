"""A shared disk whose locks hold only within a machine, as with NFS's nolock or Lustre's localflock."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np

from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.tokens import cache
from torchtitan.tokenizers.tiktoken import byte_tokenizer

TOKENS = np.full(20_000, 7, np.uint16)


def test_a_machine_that_starts_the_same_entry_later_does_not_damage_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FileLock", lambda path, timeout: nullcontext())
    monkeypatch.setattr(cache, "encode_documents", lambda tokens, tokenizer: tokens)
    has_started, may_finish, later = threading.Event(), threading.Event(), []

    def build(read):
        entry = cache.TextEntry(tmp_path, byte_tokenizer(), DocumentReader("text", False), "source", read)
        return entry.build(wait=True)

    def on_the_first_machine(reader):
        yield TOKENS[:-1]
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        later.append(second_machine.submit(build, on_the_second_machine))
        assert has_started.wait(60)
        yield TOKENS[-1:]

    def on_the_second_machine(reader):
        has_started.set()
        assert may_finish.wait(60)
        yield TOKENS

    with ThreadPoolExecutor(1) as second_machine:
        first = build(on_the_first_machine)
        written = np.fromfile(first.path, np.uint16)
        may_finish.set()
    assert np.array_equal(written, TOKENS)
    assert later[0].result().digest == first.digest and not list(tmp_path.glob("*.draft"))
