"""The files of one checkpoint in a bucket, read with few requests. Imports no torch."""

import bisect
import errno
import functools
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

from torchtitan.checkpoint.storage import MANIFEST_FILE, CheckpointFiles
from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE
from torchtitan.utils.remote import Url

_READ_BYTES = 64 * MEBIBYTE  # the most that is fetched at once, unless one shard is larger
_GAP_BYTES = MEBIBYTE  # fetching this many unwanted bytes is quicker than another request


class BucketFiles(CheckpointFiles):
    path: Url
    balances_replicas = False  # otherwise a rank's requests at a resume would grow with the number of replicas

    def __init__(self, path: Url) -> None:
        super().__init__(path)
        self._sizes: dict[str, int] = {}

    def list_names(self) -> list[str]:
        return [url.name for url in self.path.iterdir()]

    def exists(self, name: str) -> bool:
        return (self.path / name).is_file()

    def size(self, name: str) -> int:
        """One listing answers for all ranks' files. It stays valid, because a file is never rewritten."""
        if name not in self._sizes:
            self._sizes = {str(info.url.relative_to(self.path)): info.size for info in self.path.scan(recursive=True)}
        if name not in self._sizes:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path / name))
        return self._sizes[name]

    def open(self, name: str, ranges: Sequence[range] = ()) -> BinaryIO:
        if not ranges:
            return io.BytesIO(self.read(name))
        return cast(BinaryIO, _RangeReader(self.path / name, coalesce(ranges)))

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def blocks(self, name: str) -> Iterator[bytes]:
        info = (self.path / name).stat()
        for start in range(0, info.size, _READ_BYTES):
            yield info.url.read_range(start, min(start + _READ_BYTES, info.size), etag=info.etag)

    def local_path(self, name: str) -> Path:
        return _download(self.path, name)

    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        (self.path / name).write(blocks)

    def write_manifest(self, content: bytes) -> None:
        (self.path / MANIFEST_FILE).write_bytes(content)


def coalesce(ranges: Iterable[range]) -> list[range]:
    """Merge byte ranges that are close together, in file order. Each input lies within one output."""
    merged: list[range] = []
    for wanted in sorted(set(ranges), key=lambda each: each.start):
        if merged and wanted.start - merged[-1].stop <= _GAP_BYTES and wanted.stop - merged[-1].start <= _READ_BYTES:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, wanted.stop))
        else:
            merged.append(wanted)
    return merged


class _RangeReader(io.RawIOBase):
    """A stream over some ranges of an object. It fetches a whole range at a time, and keeps only the latest."""

    def __init__(self, url: Url, ranges: list[range]) -> None:
        self._url = url
        self._ranges = ranges
        self._position = 0
        self._fetched = range(0)
        self._content = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        if target and self._position not in self._fetched:
            wanted = self._ranges[bisect.bisect(self._ranges, self._position, key=lambda each: each.start) - 1]
            assert self._position in wanted
            self._fetched, self._content = range(0), b""  # freed before the next one arrives
            self._content = self._url.read_range(wanted.start, wanted.stop)
            self._fetched = wanted
        content = memoryview(self._content)[self._position - self._fetched.start :][: len(target)]
        target[: len(content)] = content
        self._position += len(content)
        return len(content)


@functools.cache
def _download_folder(checkpoint: Url) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the process exits."""
    return tempfile.TemporaryDirectory(prefix="torchtitan-")


@functools.cache
def _download(checkpoint: Url, name: str) -> Path:
    folder, source = Path(_download_folder(checkpoint).name), checkpoint / name
    for url in [source] if source.is_file() else [info.url for info in source.scan(recursive=True)]:
        relative = url.relative_to(checkpoint)
        if ".." in relative.parts:
            raise UserError(f"{url} has .. in its name, so it is not downloaded.")
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(url.read_bytes())
    return folder / name
