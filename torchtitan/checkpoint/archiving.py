"""Archives the checkpoints that a run abandons, as when it rolls back or resets its step count."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.storage import Branch, CheckpointStorage


def archive_abandoned_checkpoints(start: Start, storage: CheckpointStorage, attachments: Iterable[Path]) -> bool:
    """Archive `start.steps_to_archive()` with copies of the attached files, and return whether it did.

    Rank 0 calls this once the run has trained a step, so that a job which trains nothing changes nothing. A change in
    the automatic rollbacks is in the same record, so the two take effect together. It is written even with no steps.
    """
    storage.finish_archiving()
    steps = start.steps_to_archive()
    if not (steps or start.automatic_config or _undoes_a_rollback(start, storage.last_branch())):
        return False
    if start.automatic_config:
        reason = str(start.rollbacks[-1])
    elif start.rolls_back:
        reason = f"the run rolled back to step {start.stored_step}"
    elif start.is_resume and "train_state" in start.excluded:
        reason = "the step count was reset"
    else:
        reason = "corrupt" if steps else "a new run started"
    loaded_step = start.stored_step if start.is_resume else None
    copies = {path.name: path.read_bytes() for path in attachments if path.exists()}
    rollbacks = [asdict(rollback) for rollback in start.rollbacks]
    storage.archive(Branch(steps, loaded_step, start.excluded, reason, rollbacks, start.automatic_config), copies)
    return True


def _undoes_a_rollback(start: Start, last_branch: Branch | None) -> bool:
    return last_branch is not None and len(last_branch.rollbacks) > len(start.rollbacks)
