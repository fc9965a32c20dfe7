"""The folder of a run's checkpoints: which steps it holds, how one appears, and how old ones go.

A save is written under a draft's name and renamed when whole. Only files that a manifest lists, and our
own drafts, are ever deleted.
"""

import itertools
import re
import shutil
from contextlib import suppress
from pathlib import Path

from torchtitan.checkpoint.manifest import MANIFEST_FILE, TOKENIZER_FOLDER, Manifest
from torchtitan.errors import UserError
from torchtitan.files import flush_to_disk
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
            names = (target.with_name(f"{target.name}.replaced-{number}") for number in itertools.count(1))
            aside = target.rename(next(name for name in names if not name.exists()))
            logger.warning(f"{target} held files that are not known to be ours; they are now in {aside}.")
        draft.rename(target)
        flush_to_disk(self.path)

    def prune(self, keep: int, newest: int, damaged: set[int]) -> None:
        """Damaged saves do not count as kept. Later steps, left by a run that went back, are not touched."""
        ours = [step for step in self.steps() if step <= newest and (self.of_step(step) / MANIFEST_FILE).exists()]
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
