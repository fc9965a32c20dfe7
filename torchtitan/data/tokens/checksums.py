"""Checksums by block, so that any part of a cache entry can be checked without reading the rest.

The table holds a little-endian CRC-32 for each block, XORed with the CRC-32 of the entry's digest: tokens and a
table that fit each other, but belong to other content, do not pass.
"""

import hashlib
import os
import struct
import weakref
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from torchtitan.data.tokens.corpus import read_range
from torchtitan.utils.files import MEBIBYTE

BLOCK_BYTES = 1 << 14
_CRC_BYTES = 4


def _crcs(content: bytes) -> list[int]:
    view = memoryview(content)
    return [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]


def _table(crcs: list[int], digest: str) -> bytes:
    salt = zlib.crc32(digest.encode())
    return struct.pack(f"<{len(crcs)}I", *(crc ^ salt for crc in crcs))


class Checksummer:
    """Computes the digest and the table of content that arrives in parts."""

    def __init__(self) -> None:
        self._hash, self._rest = hashlib.sha256(), b""
        self._crcs: list[int] = []

    def add(self, content: bytes) -> None:
        self._hash.update(content)
        content = self._rest + content
        whole = len(content) - len(content) % BLOCK_BYTES
        self._crcs += _crcs(content[:whole])
        self._rest = content[whole:]

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def table(self) -> bytes:
        return _table(self._crcs + _crcs(self._rest), self.digest)


def of_file(path: Path, digest: str) -> bytes | None:
    """The table of a whole file, or None if the file does not have this digest."""
    sums = Checksummer()
    with path.open("rb") as file:
        while content := file.read(MEBIBYTE):
            sums.add(content)
    return sums.table() if sums.digest == digest else None


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, stop: int) -> bytes:
        return read_range(self._descriptor, start, stop)


_kept_open = lru_cache(maxsize=256)(_OpenFile)  # opening costs more than reading and checking a block


def read_checked(path: Path, table: Path | bytes, digest: str, start: int, stop: int) -> bytes | None:
    """These bytes of a file, or None if a block that holds some of them is not as it was written."""
    first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
    low, high = first * _CRC_BYTES, last * _CRC_BYTES
    with suppress(OSError):
        blocks = _kept_open(path).read(first * BLOCK_BYTES, last * BLOCK_BYTES)
        expected = table[low:high] if isinstance(table, bytes) else _kept_open(table).read(low, high)
        content = blocks[start - first * BLOCK_BYTES : stop - first * BLOCK_BYTES]
        if len(content) == stop - start and _table(_crcs(blocks), digest) == expected:
            return content
    _kept_open.cache_clear()  # the next try must see a file that was replaced
    return None
