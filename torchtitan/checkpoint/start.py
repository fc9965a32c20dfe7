"""Decides what a run starts from. It never falls back to random weights where some were meant to load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torchtitan.checkpoint.candidates import Candidate, candidates
from torchtitan.checkpoint.folder import SET_ASIDE_FOLDER, CheckpointFolder, was_finished
from torchtitan.checkpoint.history import History
from torchtitan.checkpoint.hugging_face.importing import HUB_FILES
from torchtitan.checkpoint.manifest import CONFIG_FILE, DCP_METADATA_FILE, MANIFEST_FILE, Damaged, Manifest, reading
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.config.schema import CheckpointConfig, Config
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import UserError
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger


@dataclass(frozen=True)
class Start:
    path: Path | None = None  # None: from the seed
    manifest: Manifest | None = None  # None: weights that another program wrote
    weights_only: bool = True
    is_resume: bool = False  # from the run's own folder
    is_hugging_face: bool = False
    excluded: list[str] = field(default_factory=list)  # the state that starts afresh
    goes_back: bool = False  # checkpoint.load_step applies
    saves: list[int] = field(default_factory=list)  # in the run's history, newest first
    tensors: SavedTensors | None = None  # where they had to be opened to check them


def choose_start(config: Config, host: HostGroup) -> Start:
    """The first candidate that matches its checksums, or else Hugging Face weights or the seed. Collective."""
    steps = _finished_steps(History(config.checkpoint_folder), config.checkpoint, host)
    for candidate in host.on_first(lambda: list(candidates(config))):
        try:
            start = _resume(candidate, host) if candidate.is_own else _initial(candidate, config.checkpoint, host)
        except Damaged as error:
            if not candidate.may_be_passed_over:
                raise
            logger.warning(f"CHECKPOINT {candidate.path.name} IS DAMAGED and is passed over: {error}")
        else:
            _explain(candidate, config, steps)
            return replace(start, excluded=candidate.excluded, saves=steps)
    return replace(_without_checkpoint(config, host, steps), saves=steps)


def _finished_steps(history: History, options: CheckpointConfig, host: HostGroup) -> list[int]:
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


def _without_checkpoint(config: Config, host: HostGroup, steps: list[int]) -> Start:
    options, folder = config.checkpoint, config.checkpoint_folder
    if (step := options.load_step) >= 0:
        held = f"It has steps {', '.join(map(str, sorted(steps)))}" if steps else "It has none"
        aside = sorted(folder.glob(f"{SET_ASIDE_FOLDER}/branch-*/step-{step}"))
        hint = f" A new run can start from {aside[-1]} with checkpoint.initial_load_path." if aside else ""
        raise UserError(f"checkpoint.load_step: {folder} has no checkpoint of step {step}. {held}.{hint}")
    if options.initial_load_in_hf:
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


def _verified(path: Path, host: HostGroup) -> Start:
    if host.on_first(lambda: (path / MANIFEST_FILE).exists() or (path / CONFIG_FILE).exists()):
        manifest = host.on_first(lambda: Manifest.read(path))
        host.on_all(lambda: manifest.verify(path, host.rank, host.size))
        return Start(path, manifest, manifest.weights_only)
    opened: list[SavedTensors] = []
    host.on_all(lambda: opened.append(_open_foreign(path)))
    return Start(path, tensors=opened[0])


def _open_foreign(path: Path) -> SavedTensors:
    """Open a DCP folder that another program wrote, which has no checksums."""
    with reading(path / DCP_METADATA_FILE), (path / DCP_METADATA_FILE).open("rb") as file:
        file.read(1)  # so that a file that cannot be read is not taken for one that does not unpickle
    try:
        return SavedTensors(path)
    except UserError as error:
        raise Damaged(str(error)) from None


def _resume(candidate: Candidate, host: HostGroup) -> Start:
    path = candidate.path
    start, is_seed = _verified(path, host), path.name == "step-0"
    if start.manifest is None and not is_seed:
        raise UserError(
            f"{path} was written by another trainer, whose data position cannot be carried over. Start from "
            f"its weights with --checkpoint.initial_load_path {path} and a new job.dump_folder."
        )
    return replace(start, is_resume=not is_seed, goes_back=candidate.reason == "load_step")


def _initial(candidate: Candidate, options: CheckpointConfig, host: HostGroup) -> Start:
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
    return replace(start, weights_only=options.initial_load_model_only)
