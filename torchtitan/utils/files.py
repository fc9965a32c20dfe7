"""File helpers: reading small user-written text files, atomic and durable writes, and folder locks."""

import errno
import fcntl
import itertools
import json
import os
import re
import socket
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError
from torchtitan.utils.log import logger

MEBIBYTE, GIB = 1 << 20, 1 << 30
_SURROGATE = re.compile("[\ud800-\udfff]")


def user_path(text: str | Path) -> Path:
    """Expand a leading ~. Unlike Path.expanduser, this does not raise for a ~name that is not a user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def is_unicode(text: str) -> bool:
    """Whether the text has no lone surrogates, which Python uses for bytes that failed to decode."""
    return text.isascii() or not _SURROGATE.search(text)


def read_text(path: Path, limit: int = MEBIBYTE) -> str:
    """Read a text file of at most `limit` bytes, detecting its UTF encoding and normalizing its line endings."""
    try:
        with path.open("rb") as file:
            # In blocks, because read(limit) would allocate the whole limit, even for a tiny file.
            blocks = iter(lambda: file.read(MEBIBYTE), b"")
            raw = b"".join(itertools.islice(blocks, limit // MEBIBYTE + 1))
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


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, 64 * MEBIBYTE))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def commit(renames: Mapping[Path, Path]) -> None:
    """Publish finished files or folders, given as {staging path: final path}.

    This is the one way in which the package commits to a local disk. All staged paths are synced, then renamed in
    order, and then their new parent folders are synced. Each rename is atomic, and replaces an existing file. To
    publish several files as a unit, put last the one that readers look for, such as a manifest. Syncing a staged
    folder does not sync the files in it, so their writers must do that.
    """
    for staged in renames:
        flush_to_disk(staged)
    for staged, final in renames.items():
        staged.replace(final)
    for folder in {final.parent for final in renames.values()}:
        flush_to_disk(folder)


@contextmanager
def staging(final: Path) -> Iterator[Path]:
    """A hidden path next to `final`, to write a file to and then `commit`. If it is not committed, it is deleted."""
    # The name depends on the host, because on some shared file systems a lock does not exclude other hosts.
    host_hash = zlib.crc32(os.fsencode(socket.gethostname()))
    staged = final.with_name(f".{final.name}.{host_hash:08x}.draft")
    try:
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file so that readers see either the old content or the new, even after a crash."""
    with staging(path) as staged:
        staged.write_bytes(content)
        commit({staged: path})


@contextmanager
def locked_folder(folder: Path, key: str) -> Iterator[None]:
    """Create a folder and lock it against other jobs. The OS releases the lock if the process dies.

    `key` is the config key that names the folder, for error messages.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another {key}.") from None
    with lock:
        try:
            # A POSIX lock, unlike flock, is not inherited by loader workers that may outlive this process.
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
    """The first of PATH.1, PATH.2, ... that does not exist."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
