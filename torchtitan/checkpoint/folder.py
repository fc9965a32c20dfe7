"""The folder of a run's checkpoints: which steps it holds, how one appears, and how old ones go.

A save is written under a draft's name and renamed when whole. Only files that a manifest lists, and our
own drafts, are ever deleted.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from torchtitan.checkpoint.manifest import MANIFEST_FILE, TOKENIZER_FOLDER, Manifest
from torchtitan.errors import UserError
from torchtitan.files import flush_to_disk, unused_name
from torchtitan.log import logger


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first, whether whole or not."""
        found = (re.fullmatch("step-(0|[1-9][0-9]*)", path.name) for path in self.path.glob("step-*/"))
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def new_draft(self, step: int) -> Path:
        """Also clears up after a job that died while it saved or pruned."""
        for stale in self.path.glob(".step-*"):
            if re.fullmatch(r"\.step-[0-9]+\.(draft|trash)", stale.name):
                shutil.rmtree(stale)
        draft = self.path / f".step-{step}.draft"
        draft.mkdir(parents=True)
        return draft

    def commit(self, draft: Path, step: int) -> None:
        flush_to_disk(draft)
        target = self.of_step(step)
        if target.exists() and not self._delete(target):
            self._set_aside(target, "holds files that are not known to be ours")
        draft.rename(target)
        # After going back, the next resume must find this save, and not the branch that was left.
        for later in (self.of_step(other) for other in self.steps() if other > step):
            if (later / MANIFEST_FILE).exists():
                self._set_aside(later, f"is from before the run went back to step {step}")
        flush_to_disk(self.path)

    def _set_aside(self, folder: Path, reason: str) -> None:
        (self.path / "set-aside").mkdir(exist_ok=True)
        logger.warning(
            f"{folder} {reason}; it is now {folder.rename(unused_name(self.path / 'set-aside' / folder.name))}."
        )

    def prune(self, keep: int, damaged: set[int]) -> None:
        """Damaged saves do not count as kept."""
        ours = [step for step in self.steps() if (self.of_step(step) / MANIFEST_FILE).exists()]
        good = [step for step in ours if step not in damaged]
        if 0 < keep <= len(good):
            for step in ours[ours.index(good[keep - 1]) + 1 :]:
                self._delete(self.of_step(step))

    def _delete(self, folder: Path) -> bool:
        """Remove what we wrote there, and say whether the folder is gone."""
        if folder.is_symlink():
            return False
        try:
            listed = {folder / name for name in (*Manifest.read(folder).files, MANIFEST_FILE, TOKENIZER_FOLDER)}
        except UserError:
            listed = set()
        present = set(folder.rglob("*"))
        if folder.is_dir() and present <= listed:
            # Renamed first, so that a crash cannot leave half a checkpoint under a step's name.
            shutil.rmtree(folder.rename(self.path / f".{folder.name}.trash"))
            return True
        for path in sorted(present & listed, key=lambda path: (path.name == MANIFEST_FILE, path.is_dir())):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        return False
