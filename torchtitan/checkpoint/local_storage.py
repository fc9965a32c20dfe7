"""Checkpoints in a folder that all ranks share. Imports no torch.

The layout:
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
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.storage import (
    ARCHIVE_FOLDER,
    BRANCH_FILE,
    MANIFEST_FILE,
    STEP_NAME,
    Branch,
    CheckpointFiles,
    CheckpointStorage,
    parse_record,
)
from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE, commit, flush_to_disk, locked_folder, unused_name, write_atomically
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location


class LocalFiles(CheckpointFiles):
    path: Path

    def list_names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()] if self.path.is_dir() else []

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str, ranges: Sequence[range] = ()) -> BinaryIO:
        return (self.path / name).open("rb")

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def blocks(self, name: str) -> Iterator[bytes]:
        with self.open(name) as file:
            while block := file.read(4 * MEBIBYTE):
                yield block

    def local_path(self, name: str) -> Path:
        return self.path / name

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
    path: Path

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._archive = path / ARCHIVE_FOLDER
        self._staged_branch = self._archive / ".branch.draft"

    def lease(self, seconds: float) -> AbstractContextManager[None]:
        return locked_folder(self.path, "checkpoint.folder")

    def steps(self) -> list[int]:
        return [step for step in self._step_folders() if self.checkpoint(step).is_committed()]

    def uncommitted_steps(self) -> list[int]:
        steps = [step for step in self._step_folders() if not self.checkpoint(step).is_committed()]
        for folder in (self.checkpoint(step).path for step in steps):
            if (attempt := find_attempt(folder)) != folder:
                raise UserError(
                    f"{folder} is a copy from a bucket. To resume from it, move the files of {attempt.name} up into "
                    "it. Or start a new run from it with checkpoint.initial_load_path."
                )
        return steps

    def _step_folders(self) -> list[int]:
        # Not a glob, which would report an unreadable folder as empty.
        names = [path.name for path in self.path.iterdir() if path.is_dir()] if self.path.is_dir() else []
        matches = (STEP_NAME.fullmatch(name) for name in names)
        steps = {int(match[1]) for match in matches if match}
        if being_archived := _read_branch(self._staged_branch):
            steps -= set(being_archived.saves)
        return sorted(steps, reverse=True)

    def checkpoint(self, step: int) -> LocalFiles:
        return LocalFiles(self.path / f"step-{step}")

    def new_attempt(self, step: int) -> Path:
        for leftover in self.path.glob(".step-*"):
            if re.fullmatch(r"\.step-[0-9]+\.(draft|trash)", leftover.name):
                self.discard(leftover)
        attempt = self.path / f".step-{step}.draft"
        attempt.mkdir(parents=True)
        return attempt

    def commit(self, attempt: Location, step: int, manifest: bytes) -> None:
        assert isinstance(attempt, Path)
        for subfolder in attempt.glob("*/**/"):
            flush_to_disk(subfolder)
        LocalFiles(attempt).write_manifest(manifest)
        target = self.checkpoint(step).path
        if os.path.lexists(target):
            self._archive.mkdir(exist_ok=True)
            moved = target.rename(unused_name(self._archive / target.name))
            logger.warning(f"{target} was in the way of a new checkpoint, and has been moved to {moved}.")
        commit({attempt: target})

    def committed_path(self, attempt: Location, step: int) -> Path:
        return self.checkpoint(step).path

    def discard(self, attempt: Location) -> None:
        assert isinstance(attempt, Path)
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
        write_atomically(self._staged_branch / BRANCH_FILE, json.dumps(asdict(branch), indent=1).encode())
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
        staged = [self._staged_branch] if (self._staged_branch / BRANCH_FILE).exists() else []
        return staged + [self._archive / f"branch-{number}" for number in sorted(self._branch_numbers(), reverse=True)]

    def _branch_numbers(self) -> list[int]:
        suffixes = (path.name.removeprefix("branch-") for path in self._archive.glob("branch-*"))
        return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def _read_branch(folder: Path) -> Branch | None:
    path = folder / BRANCH_FILE
    if not path.exists():
        return None
    record = parse_record(path, path.read_bytes())
    record.pop("attempts", None)  # in a record that was downloaded from a bucket
    return Branch(**record)
