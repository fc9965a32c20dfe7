"""The dump folder: its lock, its config.toml, and metrics files that describe the same history as the checkpoints."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import tomli

from torchtitan.checkpoint.archiving import archive_abandoned_checkpoints
from torchtitan.checkpoint.manifest import CONFIG_FILE, METRICS_FILE
from torchtitan.checkpoint.one_time_keys import ONE_TIME_KEYS, without_one_time_keys
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.storage import CheckpointStorage, open_checkpoint
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.world import World
from torchtitan.metrics.record import Sink
from torchtitan.metrics.sinks import JsonLinesSink, TensorBoardSink, WandbSink, has_validation, import_wandb, rewind
from torchtitan.utils.files import locked_folder, unused_name, write_atomically
from torchtitan.utils.log import log_to_file, logger

# Marks a config.toml as written by a run, and not by the user. Do not change it: earlier releases wrote the same line.
_CONFIG_HEADER = b"# The resolved configuration. Each start of a run in this folder writes it anew.\n"
_FALLBACK_CONFIG_FILE = "config.resolved.toml"  # used where config.toml is the user's own
# In the first release, a run without checkpoints moved the metrics of a run with checkpoints to this name.
_LEGACY_METRICS_FILE = "metrics.checkpointed.jsonl"


@contextmanager
def lock_outputs(config: Config, storage: CheckpointStorage, host: HostGroup) -> Iterator[None]:
    """Keep other jobs out of the dump folder and the checkpoints, and write train.log. Collective."""
    with ExitStack() as stack:
        enter = stack.enter_context
        host.on_rank_zero(lambda: enter(locked_folder(config.job.folder, "job.dump_folder")))
        if config.checkpoint.saves:
            host.on_all_ranks(storage.check_access)
            while host.on_rank_zero(storage.wait_for_lease):
                pass  # many short waits, so that the other ranks do not time out
            host.on_rank_zero(lambda: enter(storage.lease(config.checkpoint.lease_seconds)))
        host.on_rank_zero(lambda: enter(log_to_file(config.job.folder / "train.log")))
        yield


class Outputs:
    """A run's output files. Nothing changes before `open`, so a job that trains no step leaves them as they were."""

    def __init__(self, config: Config, start: Start, storage: CheckpointStorage, world: World) -> None:
        self.config = config
        self.start = start
        self.storage = storage
        self.world = world
        self.is_open = False
        self._writes_checkpoints = config.checkpoint.saves
        self._config_has_one_time_keys = any(map(config.sets, ONE_TIME_KEYS))
        self.folder = world.host.on_rank_zero(self._choose_folder)
        if self._resumed_step >= config.training.steps:
            world.host.on_rank_zero(self._restore_missing_metrics)
        if config.metrics.enable_wandb:
            world.host.on_rank_zero(lambda: bool(import_wandb()))  # so that a missing package is refused at start-up

    @property
    def _resumed_step(self) -> int:
        """The steps up to this one are in the metrics files already."""
        return self.start.step if self._writes_checkpoints and self.start.is_resume else 0

    def _choose_folder(self) -> Path:
        """The dump folder, unless this run writes no checkpoints and would overwrite the metrics of one that did."""
        dump = self.config.job.folder
        if self._writes_checkpoints or not self.start.saved_steps:
            return dump
        checkpoints = self.config.checkpoint_folder
        holds_the_checkpoints = isinstance(checkpoints, Path) and checkpoints.resolve().is_relative_to(dump.resolve())
        if not (holds_the_checkpoints or _last_run_wrote_checkpoints(dump)):
            return dump
        folder = unused_name(dump / "unsaved")
        logger.warning(f"{dump} holds the metrics of a run with checkpoints, so this run's metrics go to {folder}.")
        return folder

    def _restore_missing_metrics(self) -> None:
        """A finished run never calls `open`, but this machine may have none of its metrics, or only the early ones."""
        path, saved = self.folder / METRICS_FILE, self._checkpointed_metrics()
        present = path.read_bytes() if path.exists() else b""
        if saved and saved != present and saved.startswith(present):
            write_atomically(path, saved)

    def lacks_resumed_validation(self) -> bool:
        """Whether the job that wrote the resumed checkpoint was to validate after it, and did not. Collective."""
        start, step = self.start, self._resumed_step
        if not (step and start.manifest) or start.rolls_back or start.excluded or start.weights_only:
            return False
        saved = start.manifest.config
        validation = saved["validation"]
        intervals = [validation["freq"]] if validation["enable"] else []
        if validation.get("tasks"):
            intervals.append(validation.get("task_freq") or validation["freq"])
        if not any(step % interval == 0 or step == saved["training"]["steps"] for interval in intervals):
            return False
        return not self.world.host.on_rank_zero(lambda: has_validation(self.folder / METRICS_FILE, step))

    def open(self) -> list[Sink]:
        """Make the folder and the checkpoints continue from `start`, and return this rank's sinks. Collective."""
        self.is_open = True
        has_archived = self.world.host.on_rank_zero(self._rewind_to_start)
        sinks: list[Sink] = []  # not returned from the lambda, which would send them to every rank
        self.world.host.on_all_ranks(lambda: sinks.extend(self._open_sinks(has_archived)))
        return sinks

    def restart_from(self, start: Start) -> None:
        """For a run that has rolled back while it was running. Close the sinks first, and call `open` afterwards."""
        self.start = start
        self.is_open = False

    def _open_sinks(self, has_archived: bool) -> Iterator[Sink]:
        options, world, step = self.config.metrics, self.world, self._resumed_step
        if world.rank == 0:
            yield JsonLinesSink(self.folder)
        if options.enable_tensorboard and (world.rank == 0 or options.save_for_all_ranks):
            rank = world.rank if options.save_for_all_ranks else None
            yield TensorBoardSink(self.folder / options.save_tb_folder, rank, world.size, step)
        if options.enable_wandb and world.rank == 0:
            continues = step > 0 and not (has_archived or self.start.rolls_back)
            yield WandbSink(self.folder, to_table(self.config), world.size, continues=continues)

    def _rewind_to_start(self) -> bool:
        """Archive later checkpoints, cut the metrics back, and write config.toml. Returns whether any was archived."""
        metrics, step = self.folder / METRICS_FILE, self._resumed_step
        self.folder.mkdir(exist_ok=True)
        checkpointed_metrics = self._checkpointed_metrics()
        has_archived = False
        if self._writes_checkpoints:
            _recover_legacy_metrics(self.folder)
            has_archived = archive_abandoned_checkpoints(self.start, self.storage, [metrics, _config_file(self.folder)])
        # After a crash, the later lines are only work to redo. Otherwise they are kept, in the archive or in a copy.
        needs_copy = not has_archived and (self.start.rolls_back or not step)
        rewind(metrics, step, checkpointed_metrics, keep_later_lines=needs_copy)
        self.write_config()
        return has_archived

    def _checkpointed_metrics(self) -> bytes | None:
        """The copy of metrics.jsonl in the resumed checkpoint, if it has one."""
        if not (self._resumed_step and self.start.path):
            return None
        checkpoint = open_checkpoint(self.start.path)
        return checkpoint.read(METRICS_FILE) if checkpoint.exists(METRICS_FILE) else None

    def write_config(self) -> None:
        path = _config_file(self.folder)
        if path.name != CONFIG_FILE:
            logger.warning(
                f"{self.folder / CONFIG_FILE} was not written by a run, so it is left alone; see {path.name}."
            )
        self._write_toml()
        if self.config.job.save_config_file:
            path = self.folder / self.config.job.save_config_file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(to_table(self.config), indent=2) + "\n")

    def forget_one_time_keys(self) -> None:
        """Remove checkpoint.load_step and the like from config.toml, since other runs extend that file. For rank 0.

        This waits for the run's first checkpoint. Until then, a restart from config.toml still needs those keys.
        """
        if self._config_has_one_time_keys:
            self._config_has_one_time_keys = False
            self._write_toml()

    def _write_toml(self) -> None:
        config = self.config if self._config_has_one_time_keys else without_one_time_keys(self.config)
        write_atomically(_config_file(self.folder), _CONFIG_HEADER + to_toml(config).encode())


def _config_file(folder: Path) -> Path:
    path = folder / CONFIG_FILE
    is_the_users = path.exists() and not path.read_bytes().startswith(_CONFIG_HEADER)
    return folder / _FALLBACK_CONFIG_FILE if is_the_users else path


def _last_run_wrote_checkpoints(folder: Path) -> bool:
    with suppress(FileNotFoundError, ValueError, KeyError):
        options = tomli.loads(_config_file(folder).read_text(encoding="utf-8"))["checkpoint"]
        return bool(options["enable"] and not options["load_only"])
    return False


def _recover_legacy_metrics(folder: Path) -> None:
    legacy, metrics = folder / _LEGACY_METRICS_FILE, folder / METRICS_FILE
    if not legacy.exists():
        return
    if metrics.exists():
        kept = metrics.rename(unused_name(metrics))
        logger.info(f"The metrics of a run without checkpoints are kept in {kept}")
    legacy.rename(metrics)
