"""The checkpoints of a run in a bucket, where nothing can be renamed. Imports no torch.

Each save goes to a new attempt, whose files are never moved or rewritten. Small records say what each attempt is:

    step-N/attempt-K-ID/            an attempt. It is committed once it has a manifest
    step-N/attempt-K-ID.archived    marks it as archived
    step-N/                         may also hold a checkpoint's files directly, if the user copied them in
    set-aside/branch-K/branch.json  archives its attempts all at once. Their marks are written afterwards
    .pending/step-N.ATTEMPT.draft   the attempt is being written
    .pending/step-N.ATTEMPT.trash   the attempt no longer counts, and its files are being deleted
    .lease.json                     see lease.py

The checkpoint of a step is its last committed attempt that is neither archived nor trash.
"""

import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

from torchtitan.checkpoint.bucket_files import BucketFiles
from torchtitan.checkpoint.lease import Lease
from torchtitan.checkpoint.storage import (
    ARCHIVE_FOLDER,
    ATTEMPT_NAME,
    BRANCH_FILE,
    MANIFEST_FILE,
    RECORD_FORMAT_VERSION,
    STEP_NAME,
    Branch,
    CheckpointStorage,
    open_checkpoint,
    parse_record,
)
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location, Url, delete
from torchtitan.utils.threads import map_concurrently

_ARCHIVED = ".archived"
_PENDING_NAME = re.compile(rf"{STEP_NAME.pattern}\.(?P<attempt>{ATTEMPT_NAME.pattern}|)\.(?P<state>draft|trash)")


class _Attempt(NamedTuple):
    step: int
    name: str  # empty for files that are directly in the step folder


def find_attempt(folder: Location) -> Location:
    """Resolve a step folder that is in a bucket, or was downloaded from one. Any other location stays as it is."""
    if isinstance(folder, Url) and (match := STEP_NAME.fullmatch(folder.name)) and folder.parent != folder:
        return BucketStorage(folder.parent).checkpoint(int(match[1])).path
    attempts = (folder / name for name in _unarchived(open_checkpoint(folder).list_names()) if name)
    return next((attempt for attempt in attempts if open_checkpoint(attempt).exists(MANIFEST_FILE)), folder)


def _attempt_number(name: str) -> int:
    match = ATTEMPT_NAME.fullmatch(name.removesuffix(_ARCHIVED))
    return int(match[1]) if match else 0


def _unarchived(names: Collection[str]) -> list[str]:
    """The attempts among the names in a step folder that are not marked as archived, the last one first."""
    attempts = sorted(filter(ATTEMPT_NAME.fullmatch, names), key=_attempt_number, reverse=True)
    if not all(map(_attempt_number, names)):
        attempts.append("")
    return [attempt for attempt in attempts if attempt + _ARCHIVED not in names]


class BucketStorage(CheckpointStorage):
    path: Url

    def __init__(self, path: Url) -> None:
        super().__init__(path)
        self._lease = Lease(path)
        self._known: dict[int, _Attempt] = {}  # what `steps` last found, which saves `checkpoint` its requests

    # Keeping other jobs out

    def check_access(self) -> None:
        self.path.check_access("checkpoint.folder", write=True)

    def wait_for_lease(self) -> bool:
        return self._lease.wait()

    @contextmanager
    def lease(self, seconds: float) -> Iterator[None]:
        with self._lease.hold(seconds):
            self._known = {}
            self._clean_up_after_earlier_jobs()
            yield

    def _clean_up_after_earlier_jobs(self) -> None:
        drafts, trash = self._pending()
        for attempt in trash:
            self._delete_files(attempt, self._read(self._record(attempt, "trash"))["files"])
            self._record(attempt, "trash").unlink()
        for attempt in drafts:
            if not self._files(attempt).exists(MANIFEST_FILE):
                # This record stays until the next job starts. If the attempt's writer is still alive, and its manifest
                # is on the way, that manifest commits nothing.
                self._write(self._record(attempt, "trash"), {"files": None})
                self._delete_files(attempt, None)
            self._record(attempt, "draft").unlink()

    # Finding checkpoints

    def steps(self) -> list[int]:
        self._known = {step: live for step, (live, _) in self._survey(self._step_folders()).items() if live}
        return list(self._known)

    def uncommitted_steps(self) -> list[int]:
        steps = [step for step, (live, others) in self._survey(self._step_folders()).items() if others and not live]
        # Some servers go on listing a prefix after its last object is deleted.
        return [step for step in steps if self._files(_Attempt(step, "")).path.is_dir()]

    def checkpoint(self, step: int) -> BucketFiles:
        return self._files(self._live_attempt(step) or _Attempt(step, ""))

    def _live_attempt(self, step: int) -> _Attempt | None:
        return self._known.get(step) or self._survey([step])[step][0]

    def _step_folders(self) -> list[int]:
        matches = (STEP_NAME.fullmatch(info.url.name) for info in self.path.scan() if info.is_dir)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _survey(self, steps: list[int]) -> dict[int, tuple[_Attempt | None, bool]]:
        """For each step, the attempt that is its checkpoint, and whether it has files that no record explains."""
        drafts, trash = self._pending()
        hidden = {*trash, *self._last_archived()}

        def is_committed(attempt: _Attempt) -> bool:
            # Only a draft may lack its manifest. Any other attempt without one is a corrupt checkpoint.
            files = self._files(attempt)
            return files.exists(MANIFEST_FILE) if attempt in drafts else files.is_committed()

        def look_at(step: int) -> tuple[_Attempt | None, bool]:
            names = _unarchived(self._files(_Attempt(step, "")).list_names())
            attempts = [attempt for name in names if (attempt := _Attempt(step, name)) not in hidden]
            return next(filter(is_committed, attempts), None), not drafts.issuperset(attempts)

        return dict(zip(steps, map_concurrently(look_at, steps), strict=True))  # a run may keep thousands of steps

    def _pending(self) -> tuple[set[_Attempt], set[_Attempt]]:
        """The drafts, and the trash."""
        found: dict[str, set[_Attempt]] = {"draft": set(), "trash": set()}
        for url in (self.path / ".pending").iterdir():
            if match := _PENDING_NAME.fullmatch(url.name):
                found[match["state"]].add(_Attempt(int(match[1]), match["attempt"]))
        return found["draft"], found["trash"]

    # Saving and deleting

    def new_attempt(self, step: int) -> Url:
        self._lease.require()
        number = 1 + max(map(_attempt_number, self._files(_Attempt(step, "")).list_names()), default=0)
        attempt = _Attempt(step, f"attempt-{number}-{uuid.uuid4().hex[:8]}")
        self._write(self._record(attempt, "draft"), {})
        return self._files(attempt).path

    def commit(self, attempt: Location, step: int, manifest: bytes) -> None:
        self._known = {}
        replaced = self._live_attempt(step)
        self._lease.require()
        if replaced:
            self._mark_as_archived(replaced)
            logger.warning(f"{self._files(replaced).path} is archived, because a new checkpoint has its step.")
        open_checkpoint(attempt).write_manifest(manifest)
        self._lease.require()  # if another job has taken over meanwhile, this may not count as saved
        self._record(_Attempt(step, attempt.name), "draft").unlink()

    def committed_path(self, attempt: Location, step: int) -> Location:
        return attempt

    def discard(self, attempt: Location) -> None:
        """Left to the next job. The storage has just failed, and the attempt may be committed in spite of the error."""

    def delete(self, step: int, names: Collection[str]) -> None:
        attempt, files = self._live_attempt(step), [*names, MANIFEST_FILE]
        if attempt:
            self._lease.require()
            self._known.pop(step, None)
            self._write(self._record(attempt, "trash"), {"files": files})
            self._delete_files(attempt, files)
            self._record(attempt, "trash").unlink()

    def _delete_files(self, attempt: _Attempt, names: list[str] | None) -> None:
        """None means all of them."""
        folder = self._files(attempt).path
        if names is None:
            delete(info.url for info in folder.scan(recursive=True))
        else:
            delete(folder / name for name in names)

    # Archiving

    def archive(self, branch: Branch, attachments: Mapping[str, bytes]) -> None:
        self._lease.require()
        self.finish_archiving()
        self._known = {}
        attempts = [live for live, _ in self._survey(branch.saves).values() if live]
        folder = self.path / ARCHIVE_FOLDER / f"branch-{max(self._branch_numbers(), default=0) + 1}"
        for name, content in attachments.items():
            (folder / name).write_bytes(content)
        self._lease.require()
        self._write(folder / BRANCH_FILE, asdict(branch) | {"attempts": dict(attempts)})
        self.finish_archiving()
        locations = "".join(f"\n  {self._files(attempt).path}" for attempt in sorted(attempts))
        logger.warning(f"Archived in {folder}, with the metrics so far ({branch.reason}).{locations}")

    def finish_archiving(self) -> None:
        """With the marks, readers need only the last record, and deleting set-aside/ brings no checkpoint back."""
        for attempt in self._last_archived():
            if not self._archive_mark(attempt).is_file():
                self._mark_as_archived(attempt)

    def last_branch(self) -> Branch | None:
        return next((branch for branch, _ in self._branches()), None)

    def archived_checkpoint(self, step: int) -> BucketFiles | None:
        attempts = (attempt for _, attempts in self._branches() for attempt in attempts)
        return next((self._files(attempt) for attempt in attempts if attempt.step == step), None)

    def _last_archived(self) -> list[_Attempt]:
        return next((attempts for _, attempts in self._branches()), [])

    def _branches(self) -> Iterator[tuple[Branch, list[_Attempt]]]:
        """Each record and the attempts that it archives, newest first."""
        for number in sorted(self._branch_numbers(), reverse=True):
            try:
                record = self._read(self.path / ARCHIVE_FOLDER / f"branch-{number}" / BRANCH_FILE)
            except FileNotFoundError:
                continue  # its job died after it wrote the attachments
            # A record that was copied from a local folder names no attempts.
            attempts = [_Attempt(int(step), name) for step, name in record.pop("attempts", {}).items()]
            yield Branch(**record), attempts

    def _branch_numbers(self) -> list[int]:
        matches = (re.fullmatch("branch-([0-9]+)", url.name) for url in (self.path / ARCHIVE_FOLDER).iterdir())
        return [int(match[1]) for match in matches if match]

    def _mark_as_archived(self, attempt: _Attempt) -> None:
        self._write(self._archive_mark(attempt), {})

    # Locations and records

    def _files(self, attempt: _Attempt) -> BucketFiles:
        return BucketFiles(self.path / f"step-{attempt.step}" / attempt.name)

    def _archive_mark(self, attempt: _Attempt) -> Url:
        return self.path / f"step-{attempt.step}" / (attempt.name + _ARCHIVED)

    def _record(self, attempt: _Attempt, state: str) -> Url:
        return self.path / ".pending" / f"step-{attempt.step}.{attempt.name}.{state}"

    @staticmethod
    def _read(url: Url) -> dict[str, Any]:
        return parse_record(url, url.read_bytes())

    @staticmethod
    def _write(url: Url, record: dict[str, Any]) -> None:
        url.write_bytes(json.dumps({"format_version": RECORD_FORMAT_VERSION} | record, indent=1).encode())
