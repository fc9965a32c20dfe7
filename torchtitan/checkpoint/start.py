"""Chooses what a run starts from. Imports no torch.

In order of preference, a run starts from one of its own checkpoints, checkpoint.initial_load_path, Hugging Face
weights, or the seed. It never falls back to random weights when other weights were meant to be loaded.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.manifest import BASE_FOLDER, CONFIG_FILE, CorruptCheckpoint, Manifest
from torchtitan.checkpoint.one_time_keys import is_same_request
from torchtitan.checkpoint.rollbacks import Rollback
from torchtitan.checkpoint.storage import (
    DCP_METADATA_FILE,
    MANIFEST_FILE,
    Branch,
    CheckpointStorage,
    open_checkpoint,
    open_storage,
)
from torchtitan.checkpoint.verification import find_initial_checkpoint, open_foreign_checkpoint, verified_manifest
from torchtitan.config.render import to_table
from torchtitan.config.schema import Config
from torchtitan.errors import UserError
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location, user_location

if TYPE_CHECKING:
    from torchtitan.checkpoint.state import CheckpointReader
    from torchtitan.distributed.host import HostGroup

Reason = Literal[
    "initial",  # not one of the run's checkpoints: initial_load_path, Hugging Face weights or the seed
    "resume",  # the newest checkpoint
    "request_applied",  # the newest checkpoint, written by this same command after it applied its one-time request
    "rollback",  # a step that was asked for
    "archived_origin",  # the checkpoint at which the step count was reset, until the run has written a new one
]


@dataclass(frozen=True)
class Start:
    """What a run loads before its first step, and which state it takes from there."""

    path: Location | None = None  # None: the weights are initialized from the seed
    manifest: Manifest | None = None  # None: another program wrote the weights
    weights_only: bool = True
    is_hugging_face: bool = False
    excluded: list[str] = field(default_factory=list)  # the state that is reset instead of loaded
    reason: Reason = "initial"
    stored_step: int | None = None  # the step under which the run's own storage holds this checkpoint
    saved_steps: list[int] = field(default_factory=list)  # of all the run's checkpoints, newest first
    rollbacks: list[Rollback] = field(default_factory=list)  # the automatic ones that apply from here on
    automatic_config: dict[str, Any] | None = None  # the job's config, if this start is itself an automatic rollback
    takes_ema: bool = False  # load the checkpoint's EMA as the weights
    # The reader that verified another program's checkpoint. Loading removes it, to free gigabytes of metadata.
    open_readers: "list[CheckpointReader]" = field(default_factory=list)

    @property
    def is_own(self) -> bool:
        return self.reason != "initial"

    @property
    def is_resume(self) -> bool:
        """A seed checkpoint (step 0) is the run's own too, but it begins training rather than resuming it."""
        return self.is_own and self.stored_step != 0

    @property
    def rolls_back(self) -> bool:
        return self.reason == "rollback"

    @property
    def step(self) -> int:
        """The number of steps that count as done."""
        keeps_step_count = self.is_own if self.weights_only else "train_state" not in self.excluded
        return self.manifest.step if self.manifest and keeps_step_count else 0

    def as_automatic_rollback(self, rollback: Rollback, config: Config) -> "Start":
        rollbacks = [*self.rollbacks, replace(rollback, loaded_step=self.step)]
        return replace(self, rollbacks=rollbacks, automatic_config=to_table(config))

    @property
    def has_data_position(self) -> bool:
        return self.manifest is not None and not self.weights_only and "dataloader" not in self.excluded

    @property
    def hugging_face_folder(self) -> Path:
        """The weights' own folder if they are Hugging Face's. Otherwise the checkpoint's base/, which may not exist."""
        assert self.path is not None
        return open_checkpoint(self.path).local_path("" if self.is_hugging_face else BASE_FOLDER)

    def steps_to_archive(self) -> list[int]:
        """The checkpoints that this start abandons: the later ones, or all if it does not continue their step count."""
        continues_history = self.stored_step == self.step
        return [step for step in self.saved_steps if step > self.step or not continues_history]


def choose_start(config: Config, host: "HostGroup") -> Start:
    """The first candidate that matches its checksums, or else Hugging Face weights or the seed. Collective."""
    storage = open_storage(config.checkpoint_folder)
    steps, uncommitted = host.on_rank_zero(lambda: (storage.steps(), storage.uncommitted_steps()))
    if steps and not config.checkpoint.enable:
        logger.warning(f"{storage.path} holds checkpoints, but checkpoint.enable is off: not resuming.")
    if uncommitted and config.checkpoint.enable:
        names = ", ".join(f"step-{step}" for step in sorted(uncommitted))
        logger.warning(
            f"Skipping folders in {storage.path} that have neither {MANIFEST_FILE} nor {DCP_METADATA_FILE}: {names}. "
            "If they are copies of checkpoints, copy them again, including hidden files."
        )
    for candidate in host.on_rank_zero(lambda: list(_candidates(config, storage, steps))):
        can_skip = candidate.reason in ("resume", "request_applied")  # the user did not ask for this very checkpoint
        if start := _verify_or_skip(candidate, host) if can_skip else _verify(candidate, host):
            _explain_one_time_request(start, config)
            return _with_rollbacks(start, host.on_rank_zero(storage.last_branch) if start.is_own else None)
    return _start_without_checkpoint(config, storage, steps, host)


def preview_start(config: Config) -> Start:
    """What `choose_start` will return, unless a tensor file has the right size but the wrong checksum.

    This is for commands that do not train: it reads no tensors, downloads nothing and refuses nothing. It ignores
    weights that another program wrote, because they say nothing about the run.
    """
    storage = open_storage(config.checkpoint_folder)
    steps = storage.steps()
    for candidate in _candidates(config, storage, steps):
        assert candidate.path is not None
        path = candidate.path if candidate.is_own else find_attempt(candidate.path)
        with suppress(CorruptCheckpoint):
            manifest = Manifest.read(path)
            manifest.verify_without_tensors(path)
            weights_only = manifest.weights_only if candidate.is_own else candidate.weights_only
            start = replace(candidate, path=path, manifest=manifest, weights_only=weights_only)
            return _with_rollbacks(start, storage.last_branch() if start.is_own else None)
    return Start(saved_steps=steps)


def _with_rollbacks(start: Start, last_branch: Branch | None) -> Start:
    """Add the automatic rollbacks that led to the checkpoint, and any later one, which only its branch record has.

    checkpoint.load_step abandons the later ones, along with everything else that came after its checkpoint.
    """
    if start.manifest is None or start.step == 0:
        return start
    saved = start.manifest.run.rollbacks
    recorded = [Rollback(**record) for record in last_branch.rollbacks] if last_branch else []
    if not start.rolls_back:
        return replace(start, rollbacks=max(saved, recorded, key=len))
    for rollback in recorded[len(saved) :]:
        logger.warning(f"checkpoint.load_step undoes an automatic rollback: {rollback}.")
    return replace(start, rollbacks=saved)


def choose_rollback(storage: CheckpointStorage, step: int, host: "HostGroup") -> Start:
    """The newest intact checkpoint with full training state at or before `step`, whatever the config says. Collective.

    This is for rolling back in the middle of a run. No asynchronous save may be in progress.
    """
    steps = host.on_rank_zero(storage.steps)
    earlier = [saved for saved in steps if saved <= step]
    for candidate in host.on_rank_zero(
        lambda: [_own_candidate(storage, saved, "rollback", steps) for saved in earlier]
    ):
        start = _verify_or_skip(candidate, host)
        if start and not start.weights_only:
            return start
    raise UserError(
        f"Cannot roll back: {storage.path} has no intact checkpoint with full training state at or before step "
        f"{step}. {_describe_steps(steps)}"
    )


def _candidates(config: Config, storage: CheckpointStorage, steps: list[int]) -> Iterator[Start]:
    """The possible starts in order of preference. They are not verified yet, and so have no manifest."""
    options = config.checkpoint
    if options.enable:
        yield from _own_candidates(config, storage, steps)
    if options.initial_load_path and not options.initial_load_in_hf and options.load_step < 0:
        yield Start(
            user_location(options.initial_load_path),
            weights_only=options.initial_load_model_only,
            excluded=options.exclude_from_loading,
            saved_steps=steps,
        )


def _own_candidates(config: Config, storage: CheckpointStorage, steps: list[int]) -> Iterator[Start]:
    options = config.checkpoint
    load_step, excluded = options.load_step, options.exclude_from_loading
    has_request = load_step >= 0 or bool(excluded)
    applied = list(_steps_written_by_same_request(config, storage, steps)) if has_request and options.saves else []
    for step in applied:
        yield _own_candidate(storage, step, "request_applied", steps)

    origin = None if steps else _archived_origin(storage, excluded)
    if origin and load_step in (-1, origin.stored_step):
        yield origin
    elif load_step < 0:
        yield from (_own_candidate(storage, step, "resume", steps, excluded) for step in steps if step not in applied)
    elif load_step in steps:
        yield _own_candidate(storage, load_step, "rollback", steps, excluded)


def _own_candidate(
    storage: CheckpointStorage, step: int, reason: Reason, saved_steps: list[int], excluded: Iterable[str] = ()
) -> Start:
    path = storage.checkpoint(step).path
    return Start(path, excluded=list(excluded), reason=reason, stored_step=step, saved_steps=saved_steps)


def _archived_origin(storage: CheckpointStorage, excluded: list[str]) -> Start | None:
    """Resetting the step count archives every checkpoint, even the loaded one. A restart must load that one again."""
    branch = storage.last_branch()
    if branch is None or branch.loaded_step is None or branch.loaded_step not in branch.saves:
        return None
    checkpoint = storage.archived_checkpoint(branch.loaded_step)
    assert checkpoint is not None
    all_excluded = list(dict.fromkeys(branch.excluded + excluded))
    return Start(checkpoint.path, excluded=all_excluded, reason="archived_origin", stored_step=branch.loaded_step)


def _steps_written_by_same_request(config: Config, storage: CheckpointStorage, steps: list[int]) -> Iterator[int]:
    """The newest steps, back to the first whose checkpoint has other one-time keys or other training keys."""
    branch = storage.last_branch()
    if branch and branch.config and steps[:1] == [branch.loaded_step] and is_same_request(branch.config, config):
        yield from steps  # an automatic rollback has archived whatever this request wrote
        return
    for step in steps:
        manifest = Manifest.find(storage.checkpoint(step).path)
        if manifest is None:
            continue
        if not is_same_request(manifest.config, config):
            return
        yield step


def _verify_or_skip(candidate: Start, host: "HostGroup") -> Start | None:
    try:
        return _verify(candidate, host)
    except CorruptCheckpoint as error:
        logger.warning(f"CHECKPOINT step-{candidate.stored_step} IS CORRUPT and is skipped: {error}")
        return None


def _verify(candidate: Start, host: "HostGroup") -> Start:
    """Check the candidate's files, with the ranks sharing the reading, and return it with its manifest."""
    named = candidate.path
    assert named is not None
    path = named if candidate.is_own else host.on_rank_zero(lambda: find_initial_checkpoint(named))
    checkpoint = open_checkpoint(path)
    readers: list[CheckpointReader] = []
    manifest = None
    # A config.toml without a manifest is a corrupt checkpoint of ours, and not another program's.
    if host.on_rank_zero(lambda: checkpoint.exists(MANIFEST_FILE) or checkpoint.exists(CONFIG_FILE)):
        manifest = verified_manifest(path, host)
    else:
        host.on_all_ranks(lambda: readers.append(open_foreign_checkpoint(path)))
    has_only_weights = manifest is None or manifest.weights_only

    if not candidate.is_own:
        if has_only_weights and not candidate.weights_only:
            raise UserError(f"Only weights can be loaded from {path}: leave checkpoint.initial_load_model_only on.")
        return replace(candidate, path=path, manifest=manifest, open_readers=readers)
    if manifest is None and candidate.stored_step != 0:
        raise UserError(
            f"{path} was written by another trainer, whose data position cannot be carried over. Start from "
            f"its weights with --checkpoint.initial_load_path {path} and a new job.dump_folder."
        )
    if manifest and manifest.step != candidate.stored_step:
        raise UserError(
            f"{path} holds the checkpoint of step {manifest.step}. Rename it to step-{manifest.step}; or move it "
            "away, and start a new run from it with checkpoint.initial_load_path."
        )
    return replace(candidate, manifest=manifest, weights_only=has_only_weights, open_readers=readers)


def _explain_one_time_request(start: Start, config: Config) -> None:
    options = config.checkpoint
    if start.reason == "request_applied":
        keys = [key for key in ("checkpoint.load_step", "checkpoint.exclude_from_loading") if config.sets(key)]
        logger.warning(
            f"This command has already applied {' and '.join(keys)}, so the run resumes from {start.path}. "
            "To apply the request again, add --checkpoint.branch with a new name."
        )
    elif start.rolls_back and start.saved_steps[0] > options.load_step and not options.load_only:
        logger.warning(
            f"Rolling back from step {start.saved_steps[0]} to {options.load_step}. After the first new step, the "
            "later checkpoints and their metrics are archived. Rerunning this command then resumes from its newest "
            "checkpoint; to roll back again, add --checkpoint.branch with a new name."
        )


def _start_without_checkpoint(config: Config, storage: CheckpointStorage, steps: list[int], host: "HostGroup") -> Start:
    """No candidate is left. Start from Hugging Face weights or the seed, unless a checkpoint was expected."""
    options = config.checkpoint
    if options.load_step >= 0:
        message = f"checkpoint.load_step: {storage.path} has no checkpoint of step {options.load_step}. "
        message += _describe_steps(steps)
        archived = storage.archived_checkpoint(options.load_step)
        if archived and archived.is_committed():
            message += f" A new run can start from {archived.path} with checkpoint.initial_load_path."
        raise UserError(message)
    if options.initial_load_in_hf:
        from torchtitan.hf.importing import HUB_FILES  # imports torch

        key = "checkpoint.initial_load_path" if options.initial_load_path else "model.hf_assets_path"
        paths = host.on_all_ranks(lambda: local_folder(config.value_of(key), key, HUB_FILES))
        return Start(paths[host.rank], is_hugging_face=True, excluded=options.exclude_from_loading, saved_steps=steps)
    if steps and options.enable:
        raise UserError(
            f"Every checkpoint in {storage.path} is corrupt. Restore one, or move the folder away to start from "
            "random weights."
        )
    if options.load_only:
        raise UserError(f"checkpoint.load_only is set, but {storage.path} holds no checkpoint.")
    return Start(saved_steps=steps)


def _describe_steps(steps: list[int]) -> str:
    return f"It has steps {', '.join(map(str, sorted(steps)))}." if steps else "It has none."
