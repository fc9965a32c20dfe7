"""Whether the run's folders can be written, are shared, and have room for its checkpoints."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.manifest import MANIFEST_FILE
from torchtitan.checkpoint.start import Start
from torchtitan.config.schema import Config
from torchtitan.tools.check.findings import Finding
from torchtitan.tools.check.meeting import Meeting, within
from torchtitan.utils.files import GIB

_PREFIX = ".torchtitan-check-"


def check_shared(meeting: Meeting, folder: Path, key: str) -> Iterator[Finding]:
    """Rank 0 leaves a marker for a moment, and the others look for it."""
    is_first, marker = meeting.ranks.rank == 0, _PREFIX + secrets.token_hex(8)
    fix = f"Check the mount and its permissions, or choose another {key}."

    def write() -> str:
        place = _nearest_existing(folder)
        try:
            with tempfile.TemporaryFile(dir=place, prefix=_PREFIX, buffering=0) as file:
                file.write(b"test")
                os.fsync(file.fileno())
            if is_first:
                (place / marker).touch()
        except OSError as error:
            raise OSError(f"cannot write to {place}: {error.strerror}") from None
        return marker

    try:
        first_marker = meeting.ask(write, fix)[0]
        sees = meeting.ask(lambda: (_nearest_existing(folder) / first_marker).exists(), fix)
    finally:
        if is_first:
            with suppress(OSError):
                within(meeting.timeout, lambda: (_nearest_existing(folder) / marker).unlink())
    if apart := [rank for rank, found in enumerate(sees) if not found]:
        yield Finding(
            "FAULT",
            f"{folder} is not shared: what rank 0 writes there is not seen by {meeting.name(apart)}. "
            f"Set {key} to an absolute path on a file system that all machines mount.",
        )
    else:
        yield Finding("ok", f"{folder} can be written, and is the same folder on all ranks.")


def check_room(meeting: Meeting, config: Config, start: Start, save_bytes: int, export_bytes: int) -> Iterator[Finding]:
    options, folder = config.checkpoint, config.checkpoint_folder
    fix = "Check the mount and its permissions, or choose another checkpoint.folder."
    free, present = meeting.ask(lambda: _free_and_saved(folder, start) if meeting.ranks.rank == 0 else (0, []), fix)[0]
    sizes = f"A save takes {_gib(save_bytes)}, and {_gib(free)} are free"
    if not options.saves:
        yield Finding("ok", f"{sizes}. This run saves nothing (checkpoint.enable, checkpoint.load_only).")
        return

    if keep := options.keep_latest_k:
        needed = room_needed(present, keep, save_bytes)
        what = f"keep_latest_k = {keep} saves and the one being written"
        what += f" need {_gib(needed + export_bytes)}" + (f" beyond the {len(present)} there" if present else "")
    else:
        count = -(-config.training.steps // options.interval) + options.enable_first_step_checkpoint
        needed = max(1, count - len(present)) * save_bytes
        what = f"all {count:,} saves are kept, and need {_gib(needed + export_bytes)} more"
    if needed + export_bytes > free:
        fitting = (free + sum(present) - export_bytes) // save_bytes - 1
        lower = f"Set checkpoint.keep_latest_k to {fitting}, free" if 2 <= fitting < (keep or fitting + 1) else "Free"
        yield Finding("FAULT", f"{sizes}, but {what}. {lower} some space, or put checkpoint.folder on a larger disk.")
    elif not keep and options.interval_seconds:
        fix = "Set checkpoint.keep_latest_k."
        yield Finding("warning", f"{sizes}; {what}. checkpoint.interval_seconds adds saves without a limit. {fix}")
    else:
        yield Finding("ok", f"{sizes}; {what}.")


def room_needed(present: list[int], keep: int, save_bytes: int) -> int:
    """The most that the folder grows by. An old save goes only after a new one is whole."""
    # While each of the present saves is the oldest one left, and when all have gone.
    moments = [(keep + 1 - left, sum(present[left:])) for left in range(min(keep - 1, len(present)) + 1)]
    return max(save_bytes, *(new * save_bytes - freed for new, freed in moments))


def _nearest_existing(folder: Path) -> Path:
    """Where the folder would be made, so that the check need not make it."""
    folder = folder.resolve()
    return next(path for path in (folder, *folder.parents) if path.exists())


def _free_and_saved(folder: Path, start: Start) -> tuple[int, list[int]]:
    """The free bytes, and the sizes of the checkpoints that the run would prune, newest first. Archived ones stay."""
    checkpoints = CheckpointFolder(folder)
    archived = start.steps_to_archive(checkpoints)
    saves = [checkpoints.of_step(step) for step in start.saved_steps if step not in archived]
    sizes = [
        0 if save.is_symlink() else sum(path.lstat().st_size for path in save.rglob("*") if not path.is_dir())
        for save in saves
        if (save / MANIFEST_FILE).exists()
    ]
    return shutil.disk_usage(_nearest_existing(folder)).free, sizes


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / GIB:.2g} GiB"
