"""Per-block checksums, so that any range of a cache entry can be verified without reading the rest.

The table holds a little-endian CRC-32 for each block, XORed with the CRC-32 of the entry's digest. Because of that
salt, another entry's tokens are rejected even if they come with their own table.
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

_BLOCK_BYTES = 1 << 14
_CRC_BYTES = 4


class Checksummer:
    """Computes the digest and the checksum table incrementally."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._crcs: list[int] = []
        self._partial_block = b""

    def update(self, content: bytes) -> None:
        self._hash.update(content)
        content = self._partial_block + content
        end_of_full_blocks = len(content) - len(content) % _BLOCK_BYTES
        self._crcs += _block_crcs(content[:end_of_full_blocks])
        self._partial_block = content[end_of_full_blocks:]

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def table(self) -> bytes:
        return _pack_table(self._crcs + _block_crcs(self._partial_block), self.digest)


def table_for_file(path: Path, digest: str) -> bytes | None:
    """Reads the whole file and returns its checksum table, or None if it does not have this digest."""
    checksummer = Checksummer()
    with path.open("rb") as file:
        while content := file.read(MEBIBYTE):
            checksummer.update(content)
    return checksummer.table() if checksummer.digest == digest else None


def read_verified(path: Path, table: Path | bytes, digest: str, start: int, stop: int) -> bytes | None:
    """Bytes `start` to `stop` of a file, or None if a block that they touch does not match its checksum."""
    first_block = start // _BLOCK_BYTES
    end_block = -(-stop // _BLOCK_BYTES)
    blocks_start = first_block * _BLOCK_BYTES
    table_start, table_stop = first_block * _CRC_BYTES, end_block * _CRC_BYTES
    with suppress(OSError):
        blocks = _open_cached(path).read(blocks_start, end_block * _BLOCK_BYTES)
        if isinstance(table, bytes):
            expected = table[table_start:table_stop]
        else:
            expected = _open_cached(table).read(table_start, table_stop)
        content = blocks[start - blocks_start : stop - blocks_start]
        if len(content) == stop - start and _pack_table(_block_crcs(blocks), digest) == expected:
            return content
    _open_cached.cache_clear()  # a repair replaces the files, and the next attempt must open the new ones
    return None


def _block_crcs(content: bytes) -> list[int]:
    view = memoryview(content)
    return [zlib.crc32(view[start : start + _BLOCK_BYTES]) for start in range(0, len(view), _BLOCK_BYTES)]


def _pack_table(crcs: list[int], digest: str) -> bytes:
    salt = zlib.crc32(digest.encode())
    return struct.pack(f"<{len(crcs)}I", *(crc ^ salt for crc in crcs))


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, stop: int) -> bytes:
        return read_range(self._descriptor, start, stop)


_open_cached = lru_cache(maxsize=256)(_OpenFile)  # opening a file costs more than reading and verifying a block
