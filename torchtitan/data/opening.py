"""Opens a data file, whatever its compression and encoding."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torchtitan.errors import UserError
from torchtitan.files import refuse_lfs_pointer, text_encoding

# Bytes that do not decode are marked and not refused, so that their line can be named later.
codecs.register_error("torchtitan.mark", lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009

READ_ERRORS = (OSError, EOFError, zlib.error)
OnRead = Callable[[int], None]


class _CountingFile(io.FileIO):
    on_read: OnRead

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self.on_read(count)
        return count


@contextmanager
def open_bytes(path: Path, on_read: OnRead, *, seekable: bool = False) -> Iterator[IO[bytes]]:
    """Decompressed by what the content is, not by the name. `on_read` counts bytes as stored."""
    try:
        refuse_lfs_pointer(path)
        raw = _CountingFile(path)
        raw.on_read = on_read
        with io.BufferedReader(raw, 1 << 20) as stored:
            stream = _decompressed(stored)
            if seekable and stream is not stored:
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy)
                    copy.seek(0)
                    yield copy
            else:
                yield stream
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _decompressed(stored: Any) -> Any:
    magic = stored.peek(4)[:4]
    if magic[:2] == b"\x1f\x8b":
        return io.BufferedReader(gzip.GzipFile(fileobj=stored), 1 << 20)
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(stored, "zstd"), 1 << 20)
    return stored


@contextmanager
def open_text(path: Path, on_read: OnRead) -> Iterator[IO[str]]:
    """Without a byte-order mark, and with every kind of line end as a line feed."""
    with open_bytes(path, on_read) as stream:
        encoding = text_encoding(stream.peek(256))  # type: ignore[attr-defined]
        with io.TextIOWrapper(stream, encoding, errors="torchtitan.mark") as text:
            yield text
