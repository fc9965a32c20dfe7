"""A shared disk whose locks hold only within a machine, as with NFS's nolock or Lustre's localflock."""

import socket
from contextlib import nullcontext

from torchtitan.data import cache
from torchtitan.data.documents import DocumentReader
from torchtitan.data.tokenizers.ranks import byte_tokenizer


def test_two_machines_that_build_one_entry_at_once_both_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FileLock", lambda path, timeout: nullcontext())
    built, real_record = [], cache.CacheEntry._record

    def build(read):
        entry = cache.CacheEntry(tmp_path, byte_tokenizer(), DocumentReader("text", False), "source", read)
        built.append(entry.build(wait=True))

    def while_the_other_machine_builds(reader):
        with monkeypatch.context() as other:
            other.setattr(socket, "gethostname", lambda: "other")
            build(lambda reader: [("text",)])
        monkeypatch.setattr(cache.CacheEntry, "_record", record_while_the_other_reads)
        yield ("text",)

    def record_while_the_other_reads(entry, *arguments):
        assert built[0].entry.find()
        return real_record(entry, *arguments)

    build(while_the_other_machine_builds)
    assert [segment.read(0, 9, 258).tolist() for segment in built] == [[256, *b"text", 257]] * 2
    assert not list(tmp_path.glob("*.draft"))
