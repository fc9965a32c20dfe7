"""Decides what a run starts from. It never falls back to random weights where some were meant to load.

Imports no torch, so that the commands which only predict a run can use it.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan.checkpoint.candidates import Candidate, candidates
from torchtitan.checkpoint.folder import SET_ASIDE_FOLDER, CheckpointFolder, was_finished
from torchtitan.checkpoint.history import History
from torchtitan.checkpoint.manifest import CONFIG_FILE, DCP_METADATA_FILE, MANIFEST_FILE, Damaged, Manifest, reading
from torchtitan.config.schema import CheckpointConfig, Config
from torchtitan.data.mix_history import known_sources
from torchtitan.errors import UserError
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger

if TYPE_CHECKING:
    from torchtitan.checkpoint.state import SavedTensors
    from torchtitan.distributed.host import HostGroup


@dataclass(frozen=True)
class Start:
    """The folder that a run loads, and what it takes from there."""

    path: Path | None = None  # None: from the seed
    manifest: Manifest | None = None  # None: weights that another program wrote
    weights_only: bool = True
    is_own: bool = False  # from the run's own checkpoint folder
    is_hugging_face: bool = False
    excluded: list[str] = field(default_factory=list)  # the state that is reset
    rolls_back: bool = False  # checkpoint.load_step applies
    saved_steps: list[int] = field(default_factory=list)  # of the checkpoints in the run's history, newest first
    # Where they had to be opened to check them. Loading takes them out, as a large model's metadata takes gigabytes.
    opened_tensors: "list[SavedTensors]" = field(default_factory=list)

    @property
    def is_resume(self) -> bool:
        """A seed checkpoint is the run's own too, but training starts with it."""
        return self.is_own and self.path is not None and self.path.name != "step-0"

    @property
    def step(self) -> int:
        """The steps that the run has behind it."""
        keeps_the_count = self.is_own if self.weights_only else "train_state" not in self.excluded
        return self.manifest.step if self.manifest and keeps_the_count else 0

    @property
    def has_data_position(self) -> bool:
        return self.manifest is not None and not self.weights_only and "dataloader" not in self.excluded

    def resumed_sources(self) -> set[str]:
        """The identities of the data sources whose positions the run takes from the checkpoint."""
        history = self.manifest.run.history if self.manifest and self.has_data_position else None
        return {source["identity"] for source in known_sources(history)} if history else set()

    def steps_to_archive(self, folder: CheckpointFolder) -> list[int]:
        """The checkpoints that leave the run's history once it trains: all but those that it continues."""
        continues = self.path == folder.of_step(self.step)
        return [step for step in self.saved_steps if step > self.step or not continues]


def choose_start(config: Config, host: "HostGroup") -> Start:
    """The first candidate that matches its checksums, or else Hugging Face weights or the seed. Collective."""
    steps = _finished_steps(History(config.checkpoint_folder), config.checkpoint, host)
    for candidate in host.on_first(lambda: list(candidates(config))):
        try:
            start = _own(candidate, host) if candidate.is_own else _initial(candidate, config.checkpoint, host)
        except Damaged as error:
            if not candidate.may_be_skipped:
                raise
            logger.warning(f"CHECKPOINT {candidate.path.name} IS DAMAGED and is passed over: {error}")
        else:
            _explain(candidate, config, steps)
            return _as_candidate(start, candidate, config.checkpoint, steps)
    return replace(_without_checkpoint(config, host, steps), saved_steps=steps)


def preview_start(config: Config) -> Start:
    """What `choose_start` will choose, unless a tensor file has the right size and the wrong checksum.

    It reads no tensor, downloads nothing and refuses nothing, so it suits the commands that do not train. It
    leaves out weights that another program wrote, which tell nothing about the run.
    """
    history = History(config.checkpoint_folder)
    steps = [step for step in history.steps() if was_finished(history.folder.of_step(step))]
    for candidate in candidates(config):
        with suppress(Damaged):
            manifest = Manifest.read(candidate.path)
            manifest.verify_without_tensors(candidate.path)
            start = Start(candidate.path, manifest, manifest.weights_only)
            return _as_candidate(start, candidate, config.checkpoint, steps)
    return Start(saved_steps=steps)


def _as_candidate(start: Start, candidate: Candidate, options: CheckpointConfig, steps: list[int]) -> Start:
    return replace(
        start,
        weights_only=start.weights_only if candidate.is_own else options.initial_load_model_only,
        is_own=candidate.is_own,
        excluded=candidate.excluded,
        rolls_back=candidate.reason == "load_step",
        saved_steps=steps,
    )


def _finished_steps(history: History, options: CheckpointConfig, host: "HostGroup") -> list[int]:
    """The steps that the run has saves of. Warns of folders that will not be used."""
    folder = history.folder
    found = host.on_first(lambda: {step: was_finished(folder.of_step(step)) for step in history.steps()})
    steps = [step for step, is_finished in found.items() if is_finished]
    unfinished = [f"step-{step}" for step in sorted(found) if step not in steps]
    if steps and not options.enable:
        logger.warning(f"{folder.path} holds checkpoints, but checkpoint.enable is off: not resuming.")
    if unfinished and options.enable:
        logger.warning(
            f"Passed over in {folder.path}, with neither {MANIFEST_FILE} nor {DCP_METADATA_FILE}: "
            f"{', '.join(unfinished)}. If they are copies of checkpoints, copy them again, hidden files included."
        )
    return steps


def _explain(chosen: Candidate, config: Config, steps: list[int]) -> None:
    options = config.checkpoint
    if chosen.reason == "request applied":
        keys = [key for key in ("checkpoint.load_step", "checkpoint.exclude_from_loading") if config.sets(key)]
        logger.warning(
            f"This command has applied {' and '.join(keys)} already, so the run goes on from {chosen.path}. "
            "To apply it once more, add --checkpoint.branch with a new name."
        )
    elif chosen.reason == "load_step" and steps[0] > options.load_step and not options.load_only:
        logger.warning(
            f"Going back from step {steps[0]} to {options.load_step}. Once a step is trained, the later saves and "
            "their metrics are set aside. The same command then goes on from its newest save; to go back once more, "
            "add --checkpoint.branch with a new name."
        )


def _without_checkpoint(config: Config, host: "HostGroup", steps: list[int]) -> Start:
    options, folder = config.checkpoint, config.checkpoint_folder
    if (step := options.load_step) >= 0:
        held = f"It has steps {', '.join(map(str, sorted(steps)))}" if steps else "It has none"
        aside = sorted(folder.glob(f"{SET_ASIDE_FOLDER}/branch-*/step-{step}"))
        hint = f" A new run can start from {aside[-1]} with checkpoint.initial_load_path." if aside else ""
        raise UserError(f"checkpoint.load_step: {folder} has no checkpoint of step {step}. {held}.{hint}")
    if options.initial_load_in_hf:
        from torchtitan.hf.importing import HUB_FILES  # imports torch

        key = "checkpoint.initial_load_path" if options.initial_load_path else "model.hf_assets_path"
        paths = host.on_all(lambda: local_folder(config.value_of(key), key, HUB_FILES))
        return Start(paths[host.rank], is_hugging_face=True, excluded=options.exclude_from_loading)
    if steps and options.enable:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one, or move the folder away to start from "
            "random weights."
        )
    if options.load_only:
        raise UserError(f"checkpoint.load_only is set, but {folder} holds no checkpoint.")
    return Start()


def _verified(path: Path, host: "HostGroup") -> Start:
    if host.on_first(lambda: (path / MANIFEST_FILE).exists() or (path / CONFIG_FILE).exists()):
        manifest = host.on_first(lambda: Manifest.read(path))
        host.on_all(lambda: manifest.verify(path, host.rank, host.size))
        return Start(path, manifest, manifest.weights_only)
    opened: list[SavedTensors] = []
    host.on_all(lambda: opened.append(_open_foreign(path)))
    return Start(path, opened_tensors=opened)


def _open_foreign(path: Path) -> "SavedTensors":
    """Open a DCP folder that another program wrote, which has no checksums."""
    from torchtitan.checkpoint.state import SavedTensors  # imports torch

    with reading(path / DCP_METADATA_FILE), (path / DCP_METADATA_FILE).open("rb") as file:
        file.read(1)  # so that a file that cannot be read is not taken for one that does not unpickle
    try:
        return SavedTensors(path)
    except UserError as error:
        raise Damaged(str(error)) from None


def _own(candidate: Candidate, host: "HostGroup") -> Start:
    path = candidate.path
    start = _verified(path, host)
    if start.manifest is None and path.name != "step-0":
        raise UserError(
            f"{path} was written by another trainer, whose data position cannot be carried over. Start from "
            f"its weights with --checkpoint.initial_load_path {path} and a new job.dump_folder."
        )
    if start.manifest and path.name != (name := f"step-{start.manifest.step}"):
        raise UserError(
            f"{path} holds the checkpoint of step {start.manifest.step}. Rename it to {name}; or move it away, and "
            "start a new run from it with checkpoint.initial_load_path."
        )
    return start


def _initial(candidate: Candidate, options: CheckpointConfig, host: "HostGroup") -> Start:
    path = candidate.path

    def check() -> None:
        if not was_finished(path):
            steps = CheckpointFolder(path).steps()
            if steps:
                hint = f"Name one step, such as {path / f'step-{steps[0]}'}."
            elif any(path.glob("*.safetensors")):
                hint = "For a Hugging Face folder, add --checkpoint.initial_load_in_hf."
            else:
                hint = f"It has no {DCP_METADATA_FILE}." if path.exists() else "It does not exist."
            raise UserError(f"checkpoint.initial_load_path: {path} is not a checkpoint. {hint}")

    host.on_first(check)
    start = _verified(path, host)
    if start.weights_only and not options.initial_load_model_only:
        raise UserError(f"Only weights can be loaded from {path}: leave checkpoint.initial_load_model_only on.")
    return start
