"""Decides what a run starts from. It never falls back to random weights where some were meant to load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torchtitan.checkpoint.folder import SET_ASIDE_FOLDER, CheckpointFolder
from torchtitan.checkpoint.hf_import import HUB_FILES
from torchtitan.checkpoint.history import History
from torchtitan.checkpoint.manifest import CONFIG_FILE, DCP_METADATA_FILE, MANIFEST_FILE, Damaged, Manifest, reading
from torchtitan.checkpoint.request import has_request, is_same_request
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.config.render import to_table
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
    is_hugging_face: bool = False
    excluded: list[str] = field(default_factory=list)  # the state that starts afresh
    goes_back: bool = False  # checkpoint.load_step applies
    saves: list[int] = field(default_factory=list)  # in the run's history, newest first


def choose_start(config: Config, history: History, host: HostGroup) -> Start:
    options, folder = config.checkpoint, history.folder
    found = host.on_first(lambda: {step: _was_finished(folder.of_step(step)) for step in history.steps()})
    steps = [step for step, is_finished in found.items() if is_finished]
    if not options.enable:
        if steps:
            logger.warning(f"{folder.path} holds checkpoints, but checkpoint.enable is off: not resuming.")
        return replace(_first_start(config, host) or Start(), saves=steps)
    if unfinished := [f"step-{step}" for step in sorted(found) if step not in steps]:
        logger.warning(
            f"Passed over in {folder.path}, with neither {MANIFEST_FILE} nor {DCP_METADATA_FILE}: "
            f"{', '.join(unfinished)}. If they are copies of checkpoints, copy them again, hidden files included."
        )
    start = _after_request(config, folder, host, steps) or _as_asked(config, history, host, steps)
    return replace(start, saves=steps)


def _after_request(config: Config, folder: CheckpointFolder, host: HostGroup, steps: list[int]) -> Start | None:
    """Where the newest saves come from this very command, it has gone back already, and now goes on."""
    options = config.checkpoint
    if options.load_only or not has_request(options):
        return None
    own = host.on_first(lambda: _saved_by(config, folder, steps))
    start = _newest_good(folder, host, own)
    if start:
        keys = [key for key in ("checkpoint.load_step", "checkpoint.exclude_from_loading") if config.sets(key)]
        logger.warning(
            f"This command has applied {' and '.join(keys)} already, so the run goes on from {start.path}. "
            "To apply it once more, add --checkpoint.branch with a new name."
        )
    return start


def _saved_by(config: Config, folder: CheckpointFolder, steps: list[int]) -> list[int]:
    """The newest steps, as far back as this request made them."""
    own, table = [], to_table(config)
    for step in steps:
        try:
            if not is_same_request(Manifest.read(folder.of_step(step)).config, table):
                break
        except Damaged:
            continue
        own.append(step)
    return own


def _as_asked(config: Config, history: History, host: HostGroup, steps: list[int]) -> Start:
    options, folder = config.checkpoint, history.folder
    excluded = options.exclude_from_loading
    origin = None if steps else host.on_first(history.origin)
    if origin and options.load_step in (-1, origin[1].loaded_step):
        path, branch = origin
        return replace(_resume(path, host), excluded=list(dict.fromkeys(branch.excluded + excluded)))
    if options.load_step >= 0:
        return replace(_go_back(options, folder, host, steps), excluded=excluded, goes_back=True)
    if start := _newest_good(folder, host, steps) or _first_start(config, host):
        return replace(start, excluded=excluded)
    if steps:
        raise UserError(
            f"Every checkpoint in {folder.path} is damaged. Restore one, or move the folder away to start from "
            "random weights."
        )
    if options.load_only:
        raise UserError(f"checkpoint.load_only is set, but {folder.path} holds no checkpoint.")
    return Start()


def _go_back(options: CheckpointConfig, folder: CheckpointFolder, host: HostGroup, steps: list[int]) -> Start:
    step = options.load_step
    if step not in steps:
        held = f"It has steps {', '.join(map(str, sorted(steps)))}" if steps else "It has none"
        aside = sorted(folder.path.glob(f"{SET_ASIDE_FOLDER}/branch-*/step-{step}"))
        hint = f" A new run can start from {aside[-1]} with checkpoint.initial_load_path." if aside else ""
        raise UserError(f"checkpoint.load_step: {folder.path} has no checkpoint of step {step}. {held}.{hint}")
    if steps[0] > step and not options.load_only:
        logger.warning(
            f"Going back from step {steps[0]} to {step}. Once a step is trained, the later saves and their metrics "
            "are set aside. The same command then goes on from its newest save; to go back once more, add "
            "--checkpoint.branch with a new name."
        )
    return _resume(folder.of_step(step), host)


def _newest_good(folder: CheckpointFolder, host: HostGroup, steps: list[int]) -> Start | None:
    for step in steps:
        try:
            return _resume(folder.of_step(step), host)
        except Damaged as error:
            logger.warning(f"CHECKPOINT step-{step} IS DAMAGED and is passed over: {error}")
    return None


def _first_start(config: Config, host: HostGroup) -> Start | None:
    """The weights that are named for a run with nothing to resume."""
    options = config.checkpoint
    if options.initial_load_in_hf:
        key = "checkpoint.initial_load_path" if options.initial_load_path else "model.hf_assets_path"
        paths = host.on_all(lambda: local_folder(config.value_of(key), key, HUB_FILES))
        return Start(paths[host.rank], is_hugging_face=True)
    if options.initial_load_path:
        return _initial(user_path(options.initial_load_path), options, host)
    return None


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
    with reading(path / DCP_METADATA_FILE), (path / DCP_METADATA_FILE).open("rb") as file:
        file.read(1)  # so that a file that cannot be read is not taken for one that does not unpickle
    try:
        SavedTensors(path)
    except UserError as error:
        raise Damaged(str(error)) from None
    return False


def _resume(path: Path, host: HostGroup) -> Start:
    manifest, is_seed = _verified(path, host), path.name == "step-0"
    if manifest is None and not is_seed:
        raise UserError(
            f"{path} was written by another trainer, whose data position cannot be carried over. Start from "
            f"its weights with --checkpoint.initial_load_path {path} and a new job.dump_folder."
        )
    return Start(path, manifest, weights_only=manifest is None or manifest.weights_only, is_resume=not is_seed)


def _initial(path: Path, options: CheckpointConfig, host: HostGroup) -> Start:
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
    return Start(path, manifest, options.initial_load_model_only, excluded=options.exclude_from_loading)
