"""Opens a data file, whatever its compression and encoding."""

import codecs
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from xopen import xopen

from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE, refuse_lfs_pointer

# Bytes that do not decode are marked and not refused, so that their line can be named later.
codecs.register_error("torchtitan.mark", lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009

OnRead = Callable[[int], None]


def uncounted(count: int) -> None:
    """The OnRead of a reader that shows no progress."""


class _CountingReader(io.RawIOBase):
    """Reads another stream, with no name for xopen to go by, and with every fault as an OSError."""

    def __init__(self, stream: IO[bytes], on_read: OnRead = uncounted) -> None:
        self.stream, self.on_read = stream, on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def tell(self) -> int:
        return self.stream.tell()

    def readinto(self, buffer: Any) -> int:
        try:
            content = self.stream.read(len(buffer))
        except OSError:
            raise
        except Exception as error:  # each codec has its own kind
            raise OSError(str(error)) from error
        buffer[: len(content)] = content
        self.on_read(len(content))
        return len(content)


@contextmanager
def decompressed(
    file: IO[bytes], name: str, on_read: OnRead = uncounted, *, seekable: bool = False
) -> Iterator[IO[bytes]]:
    """Decompresses by what the content is, as downloads are often misnamed. `on_read` counts bytes as stored."""
    with io.BufferedReader(_CountingReader(file, on_read), MEBIBYTE) as stored:
        head, suffix = stored.peek(4)[:4], Path(name).suffix.lower()
        # xopen does not know pzstd's first frame or the lzma format, and takes any text that starts "BZh" for bzip2.
        codec: Literal["zst", "xz"] | None = (
            "zst" if head[1:] == b"\x2a\x4d\x18" else "xz" if suffix == ".lzma" else None
        )
        is_plain = head.startswith(b"BZh") and suffix != ".bz2"
        with stored if is_plain else xopen(stored, "rb", threads=0, format=codec) as stream:
            if stream is stored:
                yield stored
            elif seekable:
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(_CountingReader(stream), copy)
                    copy.seek(0)
                    yield copy
            else:
                yield io.BufferedReader(_CountingReader(stream), MEBIBYTE)


def text_stream(stream: IO[bytes]) -> IO[str]:
    """The decoded text, without a byte-order mark and with every kind of line end as a line feed."""
    encoding = _encoding_of(stream.peek(256))  # type: ignore[attr-defined]
    return io.TextIOWrapper(stream, encoding, errors="torchtitan.mark")


def _encoding_of(head: bytes) -> str:
    """By the byte-order mark. Without one, the library needs a first character in ASCII, which prose may not have."""
    if (encoding := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return encoding
    even, odd = head[0:256:2], head[1:256:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 10:
            return name
    return "utf-8"


@contextmanager
def open_bytes(path: Path, on_read: OnRead, *, seekable: bool = False) -> Iterator[IO[bytes]]:
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file, decompressed(file, path.name, on_read, seekable=seekable) as stream:
            yield stream
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def open_text(path: Path, on_read: OnRead) -> Iterator[IO[str]]:
    with open_bytes(path, on_read) as stream, text_stream(stream) as text:
        yield text
