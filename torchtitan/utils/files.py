"""Reading small text files as people save them, and writing files that survive a crash."""

import errno
import fcntl
import itertools
import json
import os
import re
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError
from torchtitan.utils.log import logger

MEBIBYTE, GIB = 1 << 20, 1 << 30
_SURROGATE = re.compile("[\ud800-\udfff]")


def user_path(text: str | Path) -> Path:
    """Expands ~. Unlike Path.expanduser, leaves a ~name that is no user's as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def is_unicode(text: str) -> bool:
    """Whether the text is free of lone surrogates, which stand for bytes that did not decode."""
    return text.isascii() or not _SURROGATE.search(text)


def read_text(path: Path, limit: int = MEBIBYTE) -> str:
    """A whole file, whatever its byte-order mark and line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > limit:
        raise UserError(f"{path} is over the limit of {limit // MEBIBYTE} MiB. Is it the right file?")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid {error.encoding}. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path, limit: int = 64 * MEBIBYTE) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Where this machine writes a file before it is whole. On some shared disks a lock keeps out no other machine."""
    return path.with_name(f".{path.name}.{zlib.crc32(os.fsencode(socket.gethostname())):08x}.draft")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file so that readers see the old content or the new, never a part."""
    draft = draft_of(path)
    draft.write_bytes(content)
    flush_to_disk(draft)
    draft.replace(path)


@contextmanager
def owning(folder: Path, key: str) -> Iterator[None]:
    """Create a folder and keep other jobs out of it. The system drops the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another {key}.") from None
    with lock:
        try:
            # A POSIX lock, unlike flock, is not inherited by loader workers that may outlive us.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another job is writing to {folder}. Stop it, or choose another {key}.") from None
        except OSError as error:
            logger.warning(f"Cannot lock {folder} ({error.strerror}): make sure no other job writes there.")
        yield


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def unused_name(path: Path) -> Path:
    """The path with the first free number appended."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
