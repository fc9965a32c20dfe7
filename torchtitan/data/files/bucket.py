"""Lets the code that finds and reads token files treat objects in a bucket as local files.

A `BucketPath` has the methods of `pathlib.Path` that this code uses, and is passed to it in place of one. It answers
questions about names and sizes from a listing, without a request. Each read is checked against the ETag in that
listing, so a job never sees two versions of an object.
"""

import errno
import glob
import io
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from torchtitan.errors import JobError, UserError
from torchtitan.utils.remote import Info, Url
from torchtitan.utils.threads import map_concurrently

R = TypeVar("R")

_HEAD_BYTES = 4096  # covers every look at a file's first bytes


class ObjectStamp(NamedTuple):
    """The metadata that changes when an object is replaced."""

    size: int
    etag: str


def is_remote(path: Path) -> bool:
    return isinstance(path, BucketPath)


def entry_exists(path: Path) -> bool:
    """Like `exists`, but also true for a broken symbolic link."""
    return path.exists() if is_remote(path) else os.path.lexists(path)


def map_files(function: Callable[[Path], R], paths: Collection[Path]) -> list[R]:
    """Calls a function that reads from each file, concurrently if they are in a bucket."""
    return map_concurrently(function, paths) if any(map(is_remote, paths)) else list(map(function, paths))


class _Listing:
    """What one dataset path has seen of a bucket. Each folder is listed at most once."""

    def __init__(self) -> None:
        self.folders: dict[Url, dict[str, Info]] = {}  # the entries of each, by name
        self.heads: dict[Url, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"folders": self.folders, "heads": {}}  # other ranks and workers need no heads

    def entries(self, folder: Url, *, recursive: bool = False) -> dict[str, Info]:
        """`recursive` lists the subfolders in the same requests, for a caller that will visit them."""
        if folder not in self.folders:
            found: dict[Url, dict[str, Info]] = {folder: {}}
            with _explaining_errors("list", folder):
                infos = folder.scan(recursive=recursive)
            for info in infos:
                while info.url != folder:
                    # A name may be both an object and a prefix, because some tools mark a folder with an object.
                    parent = info.url.parent
                    entries = found.setdefault(parent, {})
                    if info.is_dir or info.url.name not in entries:
                        entries[info.url.name] = info
                    info = Info(parent, is_dir=True)
            self.folders = found | self.folders
        return self.folders[folder]


@dataclass(frozen=True, order=True)
class BucketPath:
    url: Url
    _listing: _Listing = field(compare=False, repr=False)

    @staticmethod
    def at(url: Url) -> "BucketPath":
        """A file, a folder or a glob, with a listing of its own."""
        listing = _Listing()
        listing.entries(url, recursive=True)  # a folder then needs no permission to list its parent
        return BucketPath(url, listing)

    # Names

    def __str__(self) -> str:
        return str(self.url)

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.url / name, self._listing)

    @property
    def name(self) -> str:
        return self.url.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parts(self) -> list[str]:
        return self.url.path.split("/")

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.url.parent, self._listing)

    @property
    def parents(self) -> list["BucketPath"]:
        parent = self.parent
        return [] if parent == self else [parent, *parent.parents]

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "BucketPath":
        return self.with_name(self.stem + suffix)

    def relative_to(self, folder: "BucketPath") -> PurePosixPath:
        return self.url.relative_to(folder.url)

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    # The listing

    @property
    def _info(self) -> Info | None:
        parent = self.url.parent
        if self._listing.folders.get(self.url) or parent == self.url:
            return Info(self.url, is_dir=True)
        return self._listing.entries(parent).get(self.name)

    def exists(self) -> bool:
        return self._info is not None

    def is_dir(self) -> bool:
        return bool((info := self._info) and info.is_dir)

    def is_file(self) -> bool:
        return bool((info := self._info) and not info.is_dir)

    def stamp(self) -> ObjectStamp:
        if (info := self._info) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return ObjectStamp(info.size, info.etag)

    def stat(self) -> os.stat_result:
        """Only `st_size` is set."""
        return os.stat_result((0, 0, 0, 0, 0, 0, self.stamp().size, 0, 0, 0))

    def iterdir(self, *, recursive: bool = True) -> list["BucketPath"]:
        return [self / name for name in self._listing.entries(self.url, recursive=recursive)]

    def expand(self) -> Iterator["BucketPath"]:
        """The files and folders that this path matches as a pattern, by the rules of `glob.glob`."""
        fixed = next((folder for folder in self.parents if not glob.has_magic(folder.url.path)), None)
        return fixed._matches(self.parts[len(fixed.parts) :]) if fixed else iter(())

    def _matches(self, patterns: Sequence[str]) -> Iterator["BucketPath"]:
        pattern, *rest = patterns
        if pattern == "**":
            yield from self._matches(rest) if rest else [self]
        for child in self.iterdir(recursive=bool(rest) or pattern == "**"):
            is_hidden = child.name.startswith(".") and not pattern.startswith(".")
            if is_hidden or not fnmatchcase(child.name, pattern):
                continue
            if child.is_dir() and (remaining := patterns if pattern == "**" else rest):
                yield from child._matches(remaining)
            elif not rest:
                yield child

    # Reading

    def read_range(self, start: int, stop: int) -> bytes:
        """Like a slice, this is shorter only at the object's end."""
        size, etag = self.stamp()
        if start >= (stop := min(stop, size)):
            return b""
        with _explaining_errors("read", self.url):
            return self.url.read_range(start, stop, etag=etag)

    def read_header(self, start: int, stop: int) -> bytes:
        """Like `read_range`, but the first bytes are fetched only once, however many formats are tried on them."""
        if stop > _HEAD_BYTES:
            return self.read_range(start, stop)
        if self.url not in self._listing.heads:
            self._listing.heads[self.url] = self.read_range(0, _HEAD_BYTES)
        return self._listing.heads[self.url][start:stop]

    def open(self, mode: str, buffering: int = 0) -> "_HeaderFile":
        return _HeaderFile(self)


class _HeaderFile(io.RawIOBase):
    """A binary file for reading headers. It does not read ahead."""

    def __init__(self, path: BucketPath) -> None:
        self._path = path
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert whence == os.SEEK_SET
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        end = self._path.stamp().size
        content = self._path.read_header(self._position, end if size < 0 else min(self._position + size, end))
        self._position += len(content)
        return content


@contextmanager
def _explaining_errors(action: str, url: Url) -> Iterator[None]:
    """Raises no OSError, which discovery would take for a file that lacks a header, and so choose other files."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ESTALE:
            advice = "Restore the original object, and run the same command again."
            raise UserError(f"{url} changed while the run was reading it. {advice}") from None
        is_mistake = isinstance(error, FileNotFoundError | PermissionError) or error.errno == errno.ENXIO  # no bucket
        raise (UserError if is_mistake else JobError)(f"Cannot {action} {url}: {error.strerror}.") from None
