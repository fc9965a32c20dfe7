"""Checks that the run's folders are writable and shared by all ranks, and that its checkpoints fit on the disk."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.storage import MANIFEST_FILE, open_storage
from torchtitan.config.schema import Config
from torchtitan.tools.check.probes import Finding, Prober, call_with_timeout
from torchtitan.utils.files import GIB
from torchtitan.utils.remote import Location, Url

FILE_PREFIX = ".torchtitan-check-"


def check_folder(prober: Prober, folder: Location, config_key: str, *, shared: bool) -> Iterator[Finding]:
    """Every rank writes a temporary file. Rank 0 also creates a marker file, which the other ranks look for."""
    is_rank_zero = prober.ranks.rank == 0
    marker = FILE_PREFIX + secrets.token_hex(8)
    fix = f"Check the mount and its permissions, or choose another {config_key}."

    def place() -> Location:
        return folder if isinstance(folder, Url) else _nearest_existing(folder)

    def write() -> str:
        parent = place()
        try:
            if isinstance(parent, Path):  # the access to a bucket has its own check
                with tempfile.TemporaryFile(dir=parent, prefix=FILE_PREFIX, buffering=0) as file:
                    file.write(b"test")
                    os.fsync(file.fileno())
            if is_rank_zero and shared:
                (parent / marker).write_bytes(b"")
        except OSError as error:
            raise OSError(f"cannot write to {parent}: {error.strerror}") from None
        return marker

    try:
        rank_zero_marker = prober.run(write, fix)[0]
        sees_marker = prober.run(lambda: not shared or (place() / rank_zero_marker).is_file(), fix)
    finally:
        if is_rank_zero and shared:
            with suppress(OSError):
                call_with_timeout(prober.timeout, lambda: (place() / marker).unlink())
    if isolated_ranks := [rank for rank, sees in enumerate(sees_marker) if not sees]:
        fix = f"Set {config_key} to an absolute path on a file system that all machines mount"
        if isinstance(folder, Url):
            fix = "Give every machine the same endpoint, as in AWS_ENDPOINT_URL"
        elif config_key == "checkpoint.folder":
            fix += ", or to a URL such as s3://bucket/run"
        unseen = f"what rank 0 writes there is not seen by {prober.describe(isolated_ranks)}"
        yield Finding("ERROR", f"{folder} is not shared: {unseen}. {fix}.")
    elif shared:
        yield Finding("ok", f"{folder} is writable, and is the same folder on all ranks.")
    elif isinstance(folder, Path):
        yield Finding("ok", f"{folder} is writable on all ranks. They need not share it.")


def check_disk_space(
    prober: Prober, config: Config, start: Start, checkpoint_bytes: int, export_bytes: int
) -> Iterator[Finding]:
    options, folder = config.checkpoint, config.checkpoint_folder

    def measure() -> tuple[int, list[int]]:
        if prober.ranks.rank != 0 or isinstance(folder, Url):
            return 0, []
        return shutil.disk_usage(_nearest_existing(folder)).free, _prunable_checkpoint_sizes(folder, start)

    free, existing = prober.run(measure, "Check the mount and its permissions, or choose another checkpoint.folder.")[0]
    if isinstance(folder, Url):
        return
    sizes = f"A checkpoint takes {gibibytes(checkpoint_bytes)}, and {gibibytes(free)} are free"
    if not options.saves:
        yield Finding("ok", f"{sizes}. This run writes no checkpoints (checkpoint.enable, checkpoint.load_only).")
        return

    for_rollback = checkpoints_for_rollback(config)
    keep = options.keep_latest_k and max(options.keep_latest_k, for_rollback)
    if keep:
        needed = peak_disk_growth(existing, keep, checkpoint_bytes) + export_bytes
        kept = f"keep_latest_k = {keep}" if keep == options.keep_latest_k else f"automatic rollback's {keep}"
        need = f"{kept} checkpoints and the one being written need {gibibytes(needed)}"
        if existing:
            need += f" beyond the {len(existing)} there"
    else:
        count = -(-config.training.steps // options.interval) + options.enable_first_step_checkpoint
        needed = max(1, count - len(existing)) * checkpoint_bytes + export_bytes
        need = f"all {count:,} checkpoints are kept, and need {gibibytes(needed)} more"

    if needed > free:
        max_keep = (free + sum(existing) - export_bytes) // checkpoint_bytes - 1
        can_keep_fewer = max_keep >= max(2, for_rollback) and (not keep or max_keep < keep)
        fix = f"Set checkpoint.keep_latest_k to {max_keep}, free" if can_keep_fewer else "Free"
        yield Finding("ERROR", f"{sizes}, but {need}. {fix} some space, or put checkpoint.folder on a larger disk.")
    elif not keep and options.interval_seconds:
        warning = "checkpoint.interval_seconds adds checkpoints without a limit. Set checkpoint.keep_latest_k."
        yield Finding("warning", f"{sizes}; {need}. {warning}")
    else:
        yield Finding("ok", f"{sizes}; {need}.")


def checkpoints_for_rollback(config: Config) -> int:
    """Returns the most checkpoints that pruning keeps for an automatic rollback, at checkpoint.interval."""
    options = config.rollback
    if not options.max_attempts:
        return 0
    steps_in_doubt = options.lead + max(options.patience, config.training.max_skipped_steps) - 1
    return -(-steps_in_doubt // config.checkpoint.interval) + 1


def peak_disk_growth(existing: list[int], keep: int, checkpoint_bytes: int) -> int:
    """Returns the most that the checkpoint folder grows by. `existing` has its checkpoints' sizes, newest first.

    An old checkpoint is deleted only after the new one is complete, so the folder briefly holds `keep + 1` of them.
    """
    growth = checkpoint_bytes  # the first new checkpoint is written before anything is deleted
    for num_old in range(min(keep - 1, len(existing)) + 1):
        num_new = keep + 1 - num_old
        freed_bytes = sum(existing[num_old:])
        growth = max(growth, num_new * checkpoint_bytes - freed_bytes)
    return growth


def _nearest_existing(folder: Path) -> Path:
    """Returns the folder or its nearest existing ancestor, so that the check does not have to create it."""
    folder = folder.resolve()
    return next(path for path in (folder, *folder.parents) if path.exists())


def _prunable_checkpoint_sizes(folder: Path, start: Start) -> list[int]:
    """Returns the sizes of the checkpoints that the run may delete, newest first. It never deletes archived ones."""
    storage = open_storage(folder)
    archived = start.steps_to_archive()
    paths = [storage.checkpoint(step).path for step in start.saved_steps if step not in archived]
    return [_size_on_disk(path) for path in paths if isinstance(path, Path) and (path / MANIFEST_FILE).exists()]


def _size_on_disk(folder: Path) -> int:
    if folder.is_symlink():  # deleting it frees nothing
        return 0
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / GIB:.2g} GiB"
