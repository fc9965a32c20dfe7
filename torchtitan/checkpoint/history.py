"""Going back: the saves after a step leave the run's history together, and a record says why.

They move to set-aside/branch-N. Its record is written first, under a draft's name, so a job that dies while it
moves them has gone back all the same, and the next job finishes the move.
"""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torchtitan.checkpoint.folder import SET_ASIDE_FOLDER, CheckpointFolder
from torchtitan.errors import UserError
from torchtitan.utils.files import flush_to_disk, read_json_object, write_atomically
from torchtitan.utils.log import logger

FORMAT_VERSION = 1
RECORD_FILE = "branch.json"


@dataclass(frozen=True)
class Branch:
    """What the run left behind."""

    saves: list[int]
    loaded_step: int | None  # the save that the run went on from, if any
    excluded: list[str]  # the state that started afresh there
    reason: str
    time: str = field(default_factory=lambda: time.strftime("%Y-%m-%dT%H:%M:%S%z"))
    format_version: int = FORMAT_VERSION

    @staticmethod
    def read(folder: Path) -> "Branch":
        record = read_json_object(folder / RECORD_FILE)
        if record.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{folder / RECORD_FILE} is not of format version {FORMAT_VERSION}, which this release reads."
            )
        return Branch(**record)


class History:
    """The saves that a run may go on from, and the branches that it has left."""

    def __init__(self, path: Path) -> None:
        self.folder, self._aside = CheckpointFolder(path), path / SET_ASIDE_FOLDER
        self._draft = self._aside / ".branch.draft"

    def steps(self) -> list[int]:
        """The step folders that belong to the run's history, newest first."""
        leaving = Branch.read(self._draft).saves if self._is_moving() else []
        return [step for step in self.folder.steps() if step not in leaving]

    def origin(self) -> tuple[Path, Branch] | None:
        """The save that the history starts from, where it had to leave too because the step count began anew."""
        newest = self._draft if self._is_moving() else self._branch_folder(self._branch_count())
        if not (newest / RECORD_FILE).exists():
            return None
        branch = Branch.read(newest)
        if branch.loaded_step is None or branch.loaded_step not in branch.saves:
            return None
        moved = CheckpointFolder(newest).of_step(branch.loaded_step)
        return moved if moved.exists() or newest != self._draft else self.folder.of_step(branch.loaded_step), branch

    def set_aside(self, branch: Branch, copies: Iterable[Path]) -> None:
        """Move the branch's saves out of the history, with a copy of the files that describe them."""
        self.finish_moving()
        self._draft.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, copies):
            write_atomically(self._draft / path.name, path.read_bytes())
        write_atomically(self._draft / RECORD_FILE, json.dumps(asdict(branch), indent=1).encode())
        for folder in (self._draft, self._aside, self.folder.path):
            flush_to_disk(folder)
        self.finish_moving()

    def finish_moving(self) -> None:
        if not self._is_moving():
            return
        branch = Branch.read(self._draft)
        for save in filter(Path.exists, map(self.folder.of_step, branch.saves)):
            target = self._draft / save.name
            if save.is_symlink():  # a relative link would lead nowhere from its new place
                target.unlink(missing_ok=True)
                target.symlink_to(save.resolve())
                save.unlink()
            else:
                save.rename(target)
        for folder in (self._draft, self.folder.path):
            flush_to_disk(folder)
        target = self._draft.rename(self._branch_folder(self._branch_count() + 1))
        flush_to_disk(self._aside)
        names = ", ".join(f"step-{step}" for step in sorted(branch.saves))
        logger.warning(f"Set aside in {target}, with the metrics so far: {names} ({branch.reason}).")

    def _is_moving(self) -> bool:
        return (self._draft / RECORD_FILE).exists()

    def _branch_folder(self, number: int) -> Path:
        return self._aside / f"branch-{number}"

    def _branch_count(self) -> int:
        numbers = (path.name.removeprefix("branch-") for path in self._aside.glob("branch-*"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)
