"""Where checkpoints are stored: the two interfaces that local_storage.py and bucket_storage.py implement.

`CheckpointFiles` reads and writes the files of one checkpoint. `CheckpointStorage` manages all checkpoints of a run.
Neither exposes renames, file locks or folders, because a bucket has none. Imports no torch.

The commit protocol:
1. Rank 0 calls `new_attempt`, which returns an empty location that readers do not see.
2. Every rank writes its files there.
3. Rank 0 calls `commit` with the manifest. Only from then on does the checkpoint exist.
"""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from torchtitan.errors import UserError
from torchtitan.utils.remote import Location

MANIFEST_FILE = "manifest.json"
DCP_METADATA_FILE = ".metadata"
ARCHIVE_FOLDER = "set-aside"
BRANCH_FILE = "branch.json"
RECORD_FORMAT_VERSION = 1  # of branch.json, and of a bucket's other records
STEP_NAME = re.compile("step-(0|[1-9][0-9]*)")
ATTEMPT_NAME = re.compile("attempt-([0-9]+)-[0-9a-f]{8}")  # within a step folder of a bucket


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
    format_version: int = RECORD_FORMAT_VERSION


def parse_record(path: Location, content: bytes) -> dict[str, Any]:
    try:
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(record, dict) or record.get("format_version") != RECORD_FORMAT_VERSION:
        raise UserError(f"{path} is not of format version {RECORD_FORMAT_VERSION}, which this release reads.")
    return record


class CheckpointFiles(ABC):
    """The files of one checkpoint, named by relative paths. Failures are OSErrors, such as FileNotFoundError."""

    # Whether replicas share the writing. That is faster, but then each of them loads from all the others' files.
    balances_replicas = True

    def __init__(self, path: Location) -> None:
        self.path = path

    @abstractmethod
    def list_names(self) -> list[str]:
        """The top-level names. The list is empty if nothing is stored at this location."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def open(self, name: str, ranges: Sequence[range] = ()) -> BinaryIO:
        """A seekable stream. If `ranges` are given, only those bytes will be read, one range after another."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def blocks(self, name: str) -> Iterator[bytes]:
        """The whole file, in pieces that take little memory."""

    @abstractmethod
    def local_path(self, name: str) -> Path:
        """A small file or subfolder on this node's disk, for code that needs a path. It exists if the original does."""

    @abstractmethod
    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        """Write a new file durably. If this raises, the file may be incomplete."""

    @abstractmethod
    def write_manifest(self, content: bytes) -> None:
        """Create or replace the manifest atomically."""

    def is_committed(self) -> bool:
        """We write the manifest last. Other trainers have none, and write DCP's metadata last."""
        return self.exists(MANIFEST_FILE) or self.exists(DCP_METADATA_FILE)


class CheckpointStorage(ABC):
    """The checkpoints of one run. Only rank 0 calls the methods that change something."""

    def __init__(self, path: Location) -> None:
        self.path = path

    @abstractmethod
    def lease(self, seconds: float) -> AbstractContextManager[None]:
        """Keep other jobs from writing here. Raises UserError if another job holds the lease.

        If this job is killed, its lease ends within `seconds`.
        """

    def wait_for_lease(self) -> bool:
        """Wait for a moment if a killed job's lease has yet to expire, and return whether `lease` would still wait."""
        return False

    def check_access(self) -> None:  # noqa: B027
        """Raise UserError if this rank lacks a driver or a permission that saving needs. All ranks call this."""

    @abstractmethod
    def steps(self) -> list[int]:
        """The steps of the committed checkpoints that are not archived, newest first."""

    @abstractmethod
    def uncommitted_steps(self) -> list[int]:
        """The steps that have something under a checkpoint's name which is not one, such as an incomplete copy."""

    @abstractmethod
    def checkpoint(self, step: int) -> CheckpointFiles: ...

    @abstractmethod
    def new_attempt(self, step: int) -> Location:
        """An empty location for the files of this step. This or `lease` deletes the attempts of killed jobs."""

    @abstractmethod
    def commit(self, attempt: Location, step: int, manifest: bytes) -> None:
        """Atomically make the attempt the checkpoint of this step. Nothing that is already stored may be lost."""

    @abstractmethod
    def committed_path(self, attempt: Location, step: int) -> Location:
        """Where the attempt's files are after `commit`. This does no I/O."""

    @abstractmethod
    def discard(self, attempt: Location) -> None:
        """Delete an attempt that failed, or leave that to the next job. Never raises."""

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


def open_checkpoint(path: Location) -> CheckpointFiles:
    """The files at a checkpoint's or an attempt's location. This does no I/O."""
    from torchtitan.checkpoint.bucket_files import BucketFiles  # the implementations import this module
    from torchtitan.checkpoint.local_storage import LocalFiles

    return LocalFiles(path) if isinstance(path, Path) else BucketFiles(path)


def open_storage(path: Location) -> CheckpointStorage:
    """The storage for a value of checkpoint.folder. This does no I/O."""
    from torchtitan.checkpoint.bucket_storage import BucketStorage
    from torchtitan.checkpoint.local_storage import LocalStorage

    return LocalStorage(path) if isinstance(path, Path) else BucketStorage(path)
