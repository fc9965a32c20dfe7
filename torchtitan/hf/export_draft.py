"""Adds files to a folder all together or not at all, even if the process is killed."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchtitan.errors import UserError
from torchtitan.utils.files import flush_to_disk, write_atomically

_PREFIX = ".export-"
_MOVING = ".moving.json"  # in a draft: the names that are being moved out of it


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, of which nothing stays unless it is published."""
    clear_killed_exports(out)
    with _locked(out):
        draft = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=out))
        try:
            yield draft
        finally:
            _take_back(draft)


def clear_killed_exports(out: Path) -> None:
    """Remove their drafts, and the files that they had moved into place."""
    with _locked(out):
        for draft in filter(Path.is_dir, list(out.glob(f"{_PREFIX}*"))):
            _take_back(draft)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another export is writing to {out}.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)


def publish(draft: Path, last: str) -> None:
    """Move the draft's files beside it, `last` at the end. Their writers have flushed them to disk."""
    out = draft.parent
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: (name == last, name))
    if taken := [name for name in names if os.path.lexists(out / name)]:
        raise UserError(f"{out} has {', '.join(taken)} already, and nothing is overwritten.")
    write_atomically(draft / _MOVING, json.dumps(names).encode())
    for name in names:
        (draft / name).rename(out / name)
    flush_to_disk(out)
    (draft / _MOVING).unlink()


def _take_back(draft: Path) -> None:
    if (draft / _MOVING).exists():
        for name in reversed(json.loads((draft / _MOVING).read_bytes())):
            if not (draft / name).exists():
                with suppress(FileNotFoundError):
                    (draft.parent / name).rename(draft / name)
        (draft / _MOVING).unlink()
    shutil.rmtree(draft, ignore_errors=True)
