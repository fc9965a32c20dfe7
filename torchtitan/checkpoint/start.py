"""Decides what a run starts from. It never falls back to random weights where some were meant to load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.hf_import import HUB_FILES
from torchtitan.checkpoint.manifest import CONFIG_FILE, DCP_METADATA_FILE, MANIFEST_FILE, Damaged, Manifest
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.config.schema import CheckpointConfig, Config
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import UserError
from torchtitan.files import user_path
from torchtitan.hub import local_folder
from torchtitan.log import logger


@dataclass(frozen=True)
class Start:
    path: Path | None = None  # None: from the seed
    manifest: Manifest | None = None  # None: weights that another program wrote
    weights_only: bool = True
    is_resume: bool = False  # from the run's own folder
    damaged_steps: set[int] = field(default_factory=set)
    is_hugging_face: bool = False
    is_guest: bool = False  # saves nothing, in the folder of a run that may yet resume


def choose_start(config: Config, folder: CheckpointFolder, host: HostGroup) -> Start:
    options = config.checkpoint
    steps = host.on_first(lambda: [step for step in folder.steps() if _was_finished(folder.of_step(step))])
    if steps and not options.enable:
        logger.warning(f"{folder.path} holds checkpoints, but checkpoint.enable is off: not resuming.")
    start = _from_saves(config, folder, host, steps) if options.enable else _first_start(config, folder, host, {})
    return replace(start, is_guest=bool(steps) and (options.load_only or not options.enable))


def _from_saves(config: Config, folder: CheckpointFolder, host: HostGroup, steps: list[int]) -> Start:
    options = config.checkpoint
    if options.load_step >= 0:
        if options.load_step not in steps:
            held = f"It has steps {', '.join(map(str, sorted(steps)))}" if steps else "It has none"
            raise UserError(
                f"checkpoint.load_step: {folder.path} has no checkpoint of step {options.load_step}. {held}."
            )
        if steps[0] > options.load_step and not options.load_only:
            logger.warning(f"Saves after step {options.load_step} will be set aside as this run saves.")
        return _resume(folder, options.load_step, host, set())

    damaged: dict[int, Damaged] = {}
    for step in steps:
        try:
            return _resume(folder, step, host, set(damaged))
        except Damaged as error:
            damaged[step] = error
            logger.warning(f"CHECKPOINT step-{step} IS DAMAGED and is passed over: {error}")
    return _first_start(config, folder, host, damaged)


def _first_start(config: Config, folder: CheckpointFolder, host: HostGroup, damaged: dict[int, Damaged]) -> Start:
    """Where there is nothing to resume."""
    options = config.checkpoint
    if options.initial_load_in_hf:
        key = "checkpoint.initial_load_path" if options.initial_load_path else "model.hf_assets_path"
        paths = host.on_all(lambda: local_folder(config.value_of(key), key, HUB_FILES))
        return Start(paths[host.rank], damaged_steps=set(damaged), is_hugging_face=True)
    if options.initial_load_path:
        return _initial(user_path(options.initial_load_path), options, host, set(damaged))
    if damaged:
        raise UserError(
            f"Every checkpoint in {folder.path} is damaged: {damaged[max(damaged)]} Restore one, or move the "
            "folder away to start from random weights."
        )
    if options.load_only:
        raise UserError(f"checkpoint.load_only is set, but {folder.path} holds no checkpoint.")
    return Start()


def _was_finished(path: Path) -> bool:
    """Either file is written last, so a folder with neither is a save that never ended."""
    return (path / MANIFEST_FILE).exists() or (path / DCP_METADATA_FILE).exists()


def _verified(path: Path, host: HostGroup) -> Manifest | None:
    """None for a DCP folder that another program wrote."""
    if not host.on_first(lambda: _is_ours(path)):
        return None
    manifest = host.on_first(lambda: Manifest.read(path))
    host.on_all(lambda: manifest.verify(path, host.rank, host.size))
    return manifest


def _is_ours(path: Path) -> bool:
    if (path / MANIFEST_FILE).exists() or (path / CONFIG_FILE).exists():
        return True
    try:
        SavedTensors(path)
    except UserError as error:
        raise Damaged(str(error)) from None
    return False


def _resume(folder: CheckpointFolder, step: int, host: HostGroup, damaged: set[int]) -> Start:
    path = folder.of_step(step)
    manifest = _verified(path, host)
    if manifest is None and step > 0:
        raise UserError(
            f"{path} was written by another trainer, whose data position cannot be carried over. Start from "
            f"its weights with --checkpoint.initial_load_path {path} and a new job.dump_folder."
        )
    return Start(path, manifest, manifest is None or manifest.weights_only, step > 0, damaged)


def _initial(path: Path, options: CheckpointConfig, host: HostGroup, damaged: set[int]) -> Start:
    def check() -> None:
        if not _was_finished(path):
            steps = CheckpointFolder(path).steps()
            if steps:
                hint = f"Name one step, such as {path / f'step-{steps[0]}'}."
            elif any(path.glob("*.safetensors")):
                hint = "For a Hugging Face folder, add --checkpoint.initial_load_in_hf."
            else:
                hint = f"It has no {DCP_METADATA_FILE}." if path.exists() else "It does not exist."
            raise UserError(f"checkpoint.initial_load_path: {path} is not a checkpoint. {hint}")

    host.on_first(check)
    manifest = _verified(path, host)
    if not options.initial_load_model_only and (manifest is None or manifest.weights_only):
        raise UserError(f"Only weights can be loaded from {path}: leave checkpoint.initial_load_model_only on.")
    return Start(path, manifest, options.initial_load_model_only, False, damaged)
