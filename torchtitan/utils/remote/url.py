"""`Url`: an object or a prefix in object storage, with the parts of `pathlib.Path` that make sense there.

Nothing is cached. Failures are OSErrors whose `filename` is the URL. All calls are safe in threads and after a fork.
"""

import errno
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from torchtitan.errors import UserError
from torchtitan.utils.files import user_path
from torchtitan.utils.remote.credentials import HAS_CREDENTIALS, has_credentials

URL_PREFIX = re.compile(r"([\w+.-]+::)*[A-Za-z][\w+.-]*://")  # fsspec chains too, such as simplecache::s3://
DEFAULT_TIMEOUT_SECONDS = 300
TIMEOUT_VARIABLE = "TORCHTITAN_STORAGE_TIMEOUT_SECONDS"

Block = bytes | bytearray | memoryview


def set_timeout(seconds: float) -> None:
    """Sets how long a request may take with all its retries. It is kept in the environment, which workers inherit."""
    os.environ[TIMEOUT_VARIABLE] = str(seconds)


@dataclass(frozen=True)
class Info:
    """What the server says about an object, or about a prefix in a listing of one level."""

    url: "Url"
    size: int = 0
    etag: str = ""  # changes whenever the content does
    is_dir: bool = False


class Driver(Protocol):
    """The requests behind the methods of `Url`, which document them."""

    def stat(self, url: "Url") -> Info: ...
    def scan(self, url: "Url", recursive: bool, limit: int | None = None) -> list[Info]: ...
    def read(self, url: "Url") -> bytes: ...
    def read_range(self, url: "Url", first: int, stop: int, etag: str | None) -> bytes: ...
    def write(self, url: "Url", blocks: Iterable[Block]) -> str: ...
    def write_if(self, url: "Url", data: bytes, etag: str | None) -> str: ...
    def delete(self, urls: Sequence["Url"]) -> None: ...


@dataclass(frozen=True, order=True)
class Url:
    text: str

    def __post_init__(self) -> None:
        if has_credentials(self.text):
            raise UserError(f"A location {HAS_CREDENTIALS}")
        prefix = URL_PREFIX.match(self.text)
        if not prefix:
            raise ValueError(f"{self.text!r} is not a URL")
        object.__setattr__(self, "text", prefix[0] + self.text[prefix.end() :].rstrip("/"))

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str | os.PathLike[str]) -> "Url":
        return Url(f"{self.text}/{os.fspath(name)}")

    @property
    def protocol(self) -> str:
        return self.text.partition("://")[0]

    @property
    def path(self) -> str:
        """All that follows the protocol. In S3 it starts with the bucket."""
        return self.text.partition("://")[2]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        """A bucket is its own parent."""
        return Url(self.text.rpartition("/")[0]) if "/" in self.path else self

    def relative_to(self, prefix: "Url") -> PurePosixPath:
        return PurePosixPath(self.path).relative_to(prefix.path)

    @property
    def _driver(self) -> Driver:
        from torchtitan.utils.remote import generic, s3

        return s3 if self.protocol in ("s3", "s3a") else generic

    # Looking

    def stat(self) -> Info:
        """Raises FileNotFoundError unless an object has exactly this name."""
        return self._driver.stat(self)

    def is_file(self) -> bool:
        try:
            self.stat()
        except FileNotFoundError:
            return False
        return True

    def is_dir(self) -> bool:
        """Whether any object is under this prefix."""
        return bool(self.scan(recursive=True, limit=1))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def scan(self, *, recursive: bool = False, limit: int | None = None) -> list[Info]:
        """The objects and prefixes directly under this prefix, or all the objects under it. Sorted, and maybe empty.

        Some servers go on listing a prefix for a while after its last object is deleted.
        """
        return sorted(self._driver.scan(self, recursive, limit), key=lambda info: info.url)[:limit]

    def iterdir(self) -> list["Url"]:
        return [info.url for info in self.scan()]

    def check_access(self, subject: str, *, write: bool = False) -> None:
        """Raises a UserError that names the missing driver, bucket or permission. `subject` is the key or argument."""
        action = "list"
        try:
            self.is_dir()
            if write:
                probe = self / f".access-{uuid.uuid4().hex}"
                action = "write to"
                probe.create(b"")
                try:
                    action = "read from"
                    probe.stat()
                finally:
                    # Always delete the probe. If that works, an error that is being raised keeps its own action.
                    failed, action = action, "delete from"
                    probe.unlink()
                    action = failed
        except TimeoutError:
            raise  # no mistake of the user's, so a restart may help
        except OSError as error:
            raise UserError(f"{subject}: cannot {action} {self}. {error.strerror}.") from None

    # Reading

    def read_bytes(self) -> bytes:
        return self._driver.read(self)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def read_range(self, start: int, stop: int, *, etag: str | None = None) -> bytes:
        """Like a slice, this is shorter only at the object's end. Fails with ESTALE if `etag` is out of date."""
        return self._driver.read_range(self, start, stop, etag)

    # Writing. Each method returns the new etag.

    def write(self, blocks: Iterable[Block]) -> str:
        """Streams the blocks through a bounded buffer. If this raises, no partial object exists."""
        return self._driver.write(self, blocks)

    def write_bytes(self, data: Block) -> str:
        return self.write([data])

    def create(self, data: bytes) -> str:
        """Writes a small object, or raises FileExistsError if someone else has."""
        return self._driver.write_if(self, data, None)

    def update(self, data: bytes, etag: str) -> str:
        """Replaces a small object, or raises FileExistsError if it has changed or gone since it had this etag."""
        return self._driver.write_if(self, data, etag)

    def unlink(self) -> None:
        delete([self])


Location = Path | Url


def is_url(text: object) -> bool:
    return bool(URL_PREFIX.match(str(text)))


def user_location(text: str | Location) -> Location:
    """A `Url` for a URL, and otherwise a local path in which a leading ~ is expanded."""
    return Url(str(text)) if is_url(text) else user_path(str(text))


def delete(urls: Iterable[Url]) -> None:
    """Deletes objects of one bucket in few requests, in no particular order. A missing object is no error."""
    if batch := list(urls):
        batch[0]._driver.delete(batch)


def changed_error(url: Url) -> OSError:
    return OSError(errno.ESTALE, "The object changed while it was in use", str(url))
