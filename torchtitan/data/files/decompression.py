"""Opens a data file as bytes or text, whatever its compression and encoding."""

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

ProgressCallback = Callable[[int], None]  # receives the size of each read from disk, before decompression

# Undecodable bytes become a lone surrogate instead of raising, so that the reader can report their line.
codecs.register_error("torchtitan.mark", lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009


class _StreamWrapper(io.RawIOBase):
    """Reports progress, raises every error as an OSError, and hides the file's name so that xopen uses its content."""

    def __init__(self, stream: IO[bytes], on_progress: ProgressCallback | None = None) -> None:
        self.stream = stream
        self.on_progress = on_progress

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
        except Exception as error:  # each codec has its own exception type
            raise OSError(str(error)) from error
        buffer[: len(content)] = content
        if self.on_progress:
            self.on_progress(len(content))
        return len(content)


@contextmanager
def decompressed(
    file: IO[bytes], name: str, on_progress: ProgressCallback | None = None, *, seekable: bool = False
) -> Iterator[IO[bytes]]:
    """Detects the compression from the content, because downloads are often misnamed.

    With `seekable`, a compressed file is first unpacked into a temporary file.
    """
    with io.BufferedReader(_StreamWrapper(file, on_progress), MEBIBYTE) as raw:
        magic = raw.peek(4)[:4]
        suffix = Path(name).suffix.lower()
        # xopen recognizes neither the skippable frame that pzstd writes first nor the lzma format.
        codec: Literal["zst", "xz"] | None = None
        if magic[1:] == b"\x2a\x4d\x18":
            codec = "zst"
        elif suffix == ".lzma":
            codec = "xz"
        is_text_like_bzip2 = magic.startswith(b"BZh") and suffix != ".bz2"  # xopen would try to decompress it
        with raw if is_text_like_bzip2 else xopen(raw, "rb", threads=0, format=codec) as stream:
            if stream is raw:
                yield raw
            elif seekable:
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(_StreamWrapper(stream), copy)
                    copy.seek(0)
                    yield copy
            else:
                yield io.BufferedReader(_StreamWrapper(stream), MEBIBYTE)


def text_stream(stream: IO[bytes]) -> IO[str]:
    """The decoded text, without a byte-order mark and with every line ending converted to a line feed."""
    encoding = _detect_encoding(stream.peek(256))  # type: ignore[attr-defined]
    return io.TextIOWrapper(stream, encoding, errors="torchtitan.mark")


def _detect_encoding(head: bytes) -> str:
    if (encoding := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return encoding  # from the byte-order mark
    # Without a mark, json.detect_encoding assumes that the first character is ASCII, which prose may not satisfy.
    # Recognize UTF-16 instead by its high bytes, which are mostly zero.
    even, odd = head[0:256:2], head[1:256:2]
    for name, high_bytes, low_bytes in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high_bytes.count(0) > len(high_bytes) / 2 and low_bytes.count(0) <= len(low_bytes) / 10:
            return name
    return "utf-8"


@contextmanager
def open_bytes(path: Path, on_progress: ProgressCallback | None, *, seekable: bool = False) -> Iterator[IO[bytes]]:
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file, decompressed(file, path.name, on_progress, seekable=seekable) as stream:
            yield stream
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def open_text(path: Path, on_progress: ProgressCallback | None) -> Iterator[IO[str]]:
    with open_bytes(path, on_progress) as stream, text_stream(stream) as text:
        yield text
