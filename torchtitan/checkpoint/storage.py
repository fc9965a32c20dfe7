"""Where checkpoints are stored: two interfaces, and their implementation for a file system. Imports no torch.

`CheckpointFiles` reads and writes the files of one checkpoint. `CheckpointStorage` manages all checkpoints of a run.
Neither exposes renames, file locks or folders, so that an object store can implement them too.

The commit protocol:
1. Rank 0 calls `new_attempt`, which returns an empty location that readers do not see.
2. Every rank writes its files there.
3. Rank 0 calls `commit` with the manifest. Only from then on does the checkpoint exist.

The layout on a file system:
    step-N/                       a committed checkpoint
    .step-N.draft/                an attempt; `commit` renames it
    .step-N.trash/                a checkpoint that is being deleted
    set-aside/branch-K/           checkpoints that were archived together, and their record, branch.json
    set-aside/.branch.draft/      the same, while they are being moved
    set-aside/step-N.K            whatever was already at step-N when that step was committed
"""

import json
import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from torchtitan.errors import UserError
from torchtitan.utils.files import commit, flush_to_disk, locked_folder, read_json_object, unused_name, write_atomically
from torchtitan.utils.log import logger

MANIFEST_FILE = "manifest.json"
DCP_METADATA_FILE = ".metadata"
_ARCHIVE_FOLDER = "set-aside"
_BRANCH_FILE = "branch.json"
_BRANCH_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Branch:
    """The record of checkpoints that were archived together, for example by a rollback. It is stored as JSON."""

    saves: list[int]  # the steps of the archived checkpoints
    loaded_step: int | None  # the checkpoint that the run resumed from instead, if any
    excluded: list[str]  # the state that was reset at that point
    reason: str
    rollbacks: list[dict[str, Any]] = field(default_factory=list)  # the automatic rollbacks that apply from here on
    config: dict[str, Any] | None = None  # of the job, if it rolled back automatically
    time: str = field(default_factory=lambda: time.strftime("%Y-%m-%dT%H:%M:%S%z"))
    format_version: int = _BRANCH_FORMAT_VERSION


class CheckpointFiles(ABC):
    """The files of one checkpoint, named by relative paths. Failures are OSErrors, such as FileNotFoundError."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def list_names(self) -> list[str]:
        """The top-level names. The list is empty if nothing is stored at this location."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """A seekable stream. Ranks use it to read small byte ranges of large files, so it must not read far ahead."""

    @abstractmethod
    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        """Write a new file durably. If this raises, the file may be incomplete."""

    @abstractmethod
    def write_manifest(self, content: bytes) -> None:
        """Create or replace the manifest atomically."""

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def is_committed(self) -> bool:
        """We write the manifest last. Other trainers have none, and write DCP's metadata last."""
        return self.exists(MANIFEST_FILE) or self.exists(DCP_METADATA_FILE)


class CheckpointStorage(ABC):
    """The checkpoints of one run. Only rank 0 calls the methods that change something."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def lease(self) -> AbstractContextManager[None]:
        """Keep other jobs from writing here. Raises UserError if another job holds the lease."""

    @abstractmethod
    def steps(self) -> list[int]:
        """The steps of the committed checkpoints that are not archived, newest first."""

    @abstractmethod
    def uncommitted_steps(self) -> list[int]:
        """The steps that have something under a checkpoint's name which is not one, such as an incomplete copy."""

    @abstractmethod
    def checkpoint(self, step: int) -> CheckpointFiles: ...

    @abstractmethod
    def new_attempt(self, step: int) -> Path:
        """An empty location for the files of this step. Also cleans up after jobs that were killed while saving."""

    @abstractmethod
    def commit(self, attempt: Path, step: int, manifest: bytes) -> None:
        """Atomically make the attempt the checkpoint of this step. Nothing that is already stored may be lost."""

    @abstractmethod
    def discard(self, attempt: Path) -> None:
        """Delete an attempt that failed, as far as possible. Never raises."""

    @abstractmethod
    def delete(self, step: int, names: Collection[str]) -> None:
        """Delete a checkpoint's manifest and the named files. Any other file is the user's, and stays."""

    @abstractmethod
    def archive(self, branch: Branch, attachments: Mapping[str, bytes]) -> None:
        """Atomically remove the branch's checkpoints from `steps`, but keep them, with the attached files."""

    @abstractmethod
    def finish_archiving(self) -> None:
        """Complete an `archive` call that was interrupted. Readers see no difference."""

    @abstractmethod
    def last_branch(self) -> Branch | None:
        """The record of the latest `archive` call."""

    @abstractmethod
    def archived_checkpoint(self, step: int) -> CheckpointFiles | None:
        """The checkpoint of this step that was archived last. The user may have deleted its files since."""


def open_checkpoint(path: Path) -> CheckpointFiles:
    """The files at a checkpoint's or an attempt's location. This does no I/O."""
    return LocalFiles(path)


def open_storage(path: Path) -> CheckpointStorage:
    """The storage for a value of checkpoint.folder. This does no I/O."""
    return LocalStorage(path)


class LocalFiles(CheckpointFiles):
    def list_names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()] if self.path.is_dir() else []

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        path = self.path / name
        # Only subfolders are created. If the attempt's own folder is missing, this rank does not share rank 0's disk.
        if path.parent != self.path:
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())

    def write_manifest(self, content: bytes) -> None:
        write_atomically(self.path / MANIFEST_FILE, content)


class LocalStorage(CheckpointStorage):
    """Checkpoints in a folder that all ranks share."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._archive = path / _ARCHIVE_FOLDER
        self._staged_branch = self._archive / ".branch.draft"

    def lease(self) -> AbstractContextManager[None]:
        return locked_folder(self.path, "checkpoint.folder")

    def steps(self) -> list[int]:
        return [step for step in self._step_folders() if self.checkpoint(step).is_committed()]

    def uncommitted_steps(self) -> list[int]:
        return [step for step in self._step_folders() if not self.checkpoint(step).is_committed()]

    def _step_folders(self) -> list[int]:
        # Not a glob, which would report an unreadable folder as empty.
        names = [path.name for path in self.path.iterdir() if path.is_dir()] if self.path.is_dir() else []
        matches = (re.fullmatch("step-(0|[1-9][0-9]*)", name) for name in names)
        steps = {int(match[1]) for match in matches if match}
        if being_archived := _read_branch(self._staged_branch):
            steps -= set(being_archived.saves)
        return sorted(steps, reverse=True)

    def checkpoint(self, step: int) -> CheckpointFiles:
        return LocalFiles(self.path / f"step-{step}")

    def new_attempt(self, step: int) -> Path:
        for leftover in self.path.glob(".step-*"):
            if re.fullmatch(r"\.step-[0-9]+\.(draft|trash)", leftover.name):
                self.discard(leftover)
        attempt = self.path / f".step-{step}.draft"
        attempt.mkdir(parents=True)
        return attempt

    def commit(self, attempt: Path, step: int, manifest: bytes) -> None:
        for subfolder in attempt.glob("*/**/"):
            flush_to_disk(subfolder)
        LocalFiles(attempt).write_manifest(manifest)
        target = self.checkpoint(step).path
        if os.path.lexists(target):
            self._archive.mkdir(exist_ok=True)
            moved = target.rename(unused_name(self._archive / target.name))
            logger.warning(f"{target} was in the way of a new checkpoint, and has been moved to {moved}.")
        commit({attempt: target})

    def discard(self, attempt: Path) -> None:
        shutil.rmtree(attempt, ignore_errors=True)  # NFS keeps a deleted file for as long as any program reads it

    def delete(self, step: int, names: Collection[str]) -> None:
        folder = self.checkpoint(step).path
        if folder.is_symlink():
            return
        files = [Path(name) for name in (*names, MANIFEST_FILE)]
        ours = {folder / path for file in files for path in (file, *file.parents[:-1])}
        present = set(folder.rglob("*"))
        if present <= ours:
            # Rename first, so that a crash cannot leave half a checkpoint under a step's name.
            shutil.rmtree(folder.rename(self.path / f".{folder.name}.trash"))
            return
        # Delete each folder after its files, and the manifest last, so that an interrupted deletion is retried.
        manifest = folder / MANIFEST_FILE
        for path in [*sorted((present & ours) - {manifest}, reverse=True), manifest]:
            with suppress(OSError):  # as when a folder holds a file of the user's
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()

    def archive(self, branch: Branch, attachments: Mapping[str, bytes]) -> None:
        """The record is written first and takes effect at once. If the job dies, the next one finishes the move."""
        self.finish_archiving()
        self._staged_branch.mkdir(parents=True, exist_ok=True)
        for name, content in attachments.items():
            write_atomically(self._staged_branch / name, content)
        write_atomically(self._staged_branch / _BRANCH_FILE, json.dumps(asdict(branch), indent=1).encode())
        flush_to_disk(self._archive)
        flush_to_disk(self.path)
        self.finish_archiving()

    def finish_archiving(self) -> None:
        branch = _read_branch(self._staged_branch)
        if branch is None:
            return
        for step in branch.saves:
            source = self.checkpoint(step).path
            destination = self._staged_branch / source.name
            if not source.exists():
                continue
            if source.is_symlink():  # a relative link would be broken in its new place
                destination.unlink(missing_ok=True)
                destination.symlink_to(source.resolve())
                source.unlink()
            else:
                source.rename(destination)
        flush_to_disk(self.path)
        target = self._archive / f"branch-{max(self._branch_numbers(), default=0) + 1}"
        commit({self._staged_branch: target})
        names = ", ".join(f"step-{step}" for step in sorted(branch.saves)) or "no checkpoint"
        logger.warning(f"Archived in {target}, with the metrics so far: {names} ({branch.reason}).")

    def last_branch(self) -> Branch | None:
        folders = self._branch_folders()
        return _read_branch(folders[0]) if folders else None

    def archived_checkpoint(self, step: int) -> CheckpointFiles | None:
        for folder in self._branch_folders():
            branch = _read_branch(folder)
            if branch and step in branch.saves:
                path = folder / f"step-{step}"
                is_not_moved_yet = folder == self._staged_branch and not path.exists()
                return self.checkpoint(step) if is_not_moved_yet else LocalFiles(path)
        return None

    def _branch_folders(self) -> list[Path]:
        """Newest first, including a branch whose checkpoints are still being moved."""
        staged = [self._staged_branch] if (self._staged_branch / _BRANCH_FILE).exists() else []
        return staged + [self._archive / f"branch-{number}" for number in sorted(self._branch_numbers(), reverse=True)]

    def _branch_numbers(self) -> list[int]:
        suffixes = (path.name.removeprefix("branch-") for path in self._archive.glob("branch-*"))
        return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def _read_branch(folder: Path) -> Branch | None:
    path = folder / _BRANCH_FILE
    if not path.exists():
        return None
    record = read_json_object(path)
    if record.get("format_version") != _BRANCH_FORMAT_VERSION:
        raise UserError(f"{path} is not of format version {_BRANCH_FORMAT_VERSION}, which this release reads.")
    return Branch(**record)
