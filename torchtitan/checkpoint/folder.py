"""The folder of a run's checkpoints: which steps it holds, how one appears, and how old ones go.

A save is written under a draft's name and renamed when whole. Only files that a manifest lists, and our
own drafts, are ever deleted.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from torchtitan.checkpoint.manifest import DCP_METADATA_FILE, MANIFEST_FILE, Manifest
from torchtitan.errors import JobError
from torchtitan.utils.files import flush_to_disk, unused_name
from torchtitan.utils.log import logger

SET_ASIDE_FOLDER = "set-aside"


def was_finished(path: Path) -> bool:
    """Whether the save of a step folder ended. Either of these files is written last."""
    return (path / MANIFEST_FILE).exists() or (path / DCP_METADATA_FILE).exists()


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        """The step folders, newest first, whether whole or not."""
        # Listed and not globbed, since a glob takes a folder that cannot be read for an empty one.
        names = [path.name for path in self.path.iterdir() if path.is_dir()] if self.path.is_dir() else []
        found = (re.fullmatch("step-(0|[1-9][0-9]*)", name) for name in names)
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def draft_of(self, step: int) -> Path:
        return self.path / f".step-{step}.draft"

    def new_draft(self, step: int) -> None:
        """Make the draft's folder, and clear up after a job that died while it saved or pruned."""
        for stale in self.path.glob(".step-*"):
            if re.fullmatch(r"\.step-[0-9]+\.(draft|trash)", stale.name):
                shutil.rmtree(stale, ignore_errors=True)  # NFS keeps a file for as long as any program reads it
        self.draft_of(step).mkdir(parents=True)

    def commit(self, draft: Path, step: int) -> None:
        flush_to_disk(draft)
        target = self.of_step(step)
        if target.exists() or target.is_symlink():
            (self.path / SET_ASIDE_FOLDER).mkdir(exist_ok=True)
            moved = target.rename(unused_name(self.path / SET_ASIDE_FOLDER / target.name))
            logger.warning(f"{target} was in the way of a new save; it is now {moved}.")
        draft.rename(target)
        flush_to_disk(self.path)

    def prune(self, keep: int) -> None:
        ours = [step for step in self.steps() if (self.of_step(step) / MANIFEST_FILE).exists()]
        for step in ours[keep:] if keep else ():
            try:
                self._delete(self.of_step(step))
            except OSError as error:
                logger.warning(f"Could not remove the old {self.of_step(step)}: {error}")

    def _delete(self, folder: Path) -> None:
        """Remove what we wrote there."""
        if folder.is_symlink():
            return
        try:
            names = [Path(name) for name in (*Manifest.read(folder).files, MANIFEST_FILE)]
        except JobError:
            return
        listed = {folder / path for name in names for path in (name, *name.parents[:-1])}
        present = set(folder.rglob("*"))
        if present <= listed:
            # Renamed first, so that a crash cannot leave half a checkpoint under a step's name.
            shutil.rmtree(folder.rename(self.path / f".{folder.name}.trash"))
            return
        for path in sorted(present & listed, key=lambda path: (path.name != MANIFEST_FILE, path), reverse=True):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
