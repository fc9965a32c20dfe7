"""The dump folder, which one job owns, and whose metrics describe the same history as its checkpoints."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import tomli

from torchtitan.checkpoint.candidates import ONE_TIME_KEYS, without_one_time_keys
from torchtitan.checkpoint.manager import CheckpointManager
from torchtitan.checkpoint.manifest import CONFIG_FILE, METRICS_FILE
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.distributed.world import World
from torchtitan.metrics.jsonl import JsonLinesSink, has_validation, rewind
from torchtitan.metrics.record import Sink
from torchtitan.metrics.tags import TensorBoardSink, WandbSink, import_wandb
from torchtitan.utils.files import owning, unused_name, write_atomically
from torchtitan.utils.log import log_to_file, logger

_HEADER = b"# The resolved configuration. Each start of a run in this folder writes it anew.\n"
_BESIDE_THE_USERS = "config.resolved.toml"
# With format 1, a run that saved nothing moved the saving run's metrics here.
_WAITING_METRICS = "metrics.checkpointed.jsonl"


@contextmanager
def claim_outputs(config: Config) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(owning(config.job.folder, "job.dump_folder"))
        if config.checkpoint.saves:
            stack.enter_context(owning(config.checkpoint_folder, "checkpoint.folder"))
        stack.enter_context(log_to_file(config.job.folder / "train.log"))
        yield


class Outputs:
    """A run's output files. Nothing changes until `open`, so a start that trains no step leaves them as they were."""

    def __init__(self, config: Config, checkpoints: CheckpointManager, world: World) -> None:
        self.config, self.checkpoints, self.world = config, checkpoints, world
        self.saves, self.is_open = config.checkpoint.saves, False
        self._holds_request = any(map(config.sets, ONE_TIME_KEYS))
        # The steps up to this one are in the folder's files already.
        self.continued_step = checkpoints.start.step if self.saves and checkpoints.start.is_resume else 0
        self.folder = world.host.on_first(self._choose_folder)
        if config.metrics.enable_wandb:
            world.host.on_first(lambda: bool(import_wandb()))

    def _choose_folder(self) -> Path:
        """Where the metrics go. A run that saves nothing stays out of the record of one that does."""
        dump = self.config.job.folder
        if self.saves or not self.checkpoints.start.saved_steps:
            return dump
        if not (self.config.checkpoint_folder.resolve().is_relative_to(dump.resolve()) or _last_run_saved(dump)):
            return dump
        folder = unused_name(dump / "unsaved")
        logger.warning(f"{dump} holds the record of a run with checkpoints, so this run's metrics go to {folder}.")
        return folder

    def lacks_resumed_validation(self) -> bool:
        """Whether the job that wrote the resumed checkpoint was to validate after it, and did not. Collective."""
        start, step = self.checkpoints.start, self.continued_step
        if not (step and start.manifest) or start.rolls_back or start.excluded or start.weights_only:
            return False
        saved = start.manifest.config
        is_due = step % saved["validation"]["freq"] == 0 or step == saved["training"]["steps"]
        if not (saved["validation"]["enable"] and is_due):
            return False
        return not self.world.host.on_first(lambda: has_validation(self.folder / METRICS_FILE, step))

    def open(self) -> list[Sink]:
        """Make the folder this run's, and open the files that its records go to. Collective."""
        options, world, self.is_open = self.config.metrics, self.world, True
        has_archived = world.host.on_first(self._take_over)
        step = self.continued_step
        sinks: list[Sink] = []

        def open_sinks() -> None:
            if world.rank == 0:
                sinks.append(JsonLinesSink(self.folder))
            if options.enable_tensorboard and (world.rank == 0 or options.save_for_all_ranks):
                rank = world.rank if options.save_for_all_ranks else None
                sinks.append(TensorBoardSink(self.folder / options.save_tb_folder, rank, world.size, step))
            if options.enable_wandb and world.rank == 0:
                continues = step > 0 and not has_archived
                sinks.append(WandbSink(self.folder, to_table(self.config), world.size, continues=continues))

        world.host.on_all(open_sinks)
        return sinks

    def _take_over(self) -> bool:
        """Rewind the metrics and write the configuration. Returns whether checkpoints were archived."""
        start, metrics = self.checkpoints.start, self.folder / METRICS_FILE
        self.folder.mkdir(exist_ok=True)
        if self.saves and (waiting := self.folder / _WAITING_METRICS).exists():
            if metrics.exists():
                logger.info(
                    f"The metrics of a run that saved nothing are kept in {metrics.rename(unused_name(metrics))}"
                )
            waiting.rename(metrics)
        step = self.continued_step
        copy = start.path / METRICS_FILE if step and start.path else None
        saved = copy.read_bytes() if copy and copy.exists() else None
        descriptions = [metrics, _config_file(self.folder)]
        has_archived = self.saves and self.checkpoints.archive_later_checkpoints(descriptions)
        rewind(metrics, step, saved, keeps_the_rest=not has_archived and (start.rolls_back or not step))
        self.write_config()
        return has_archived

    def forget_one_time_keys(self) -> None:
        """Takes load_step and the like out of config.toml, which other runs extend. For rank 0 to call.

        Until the run has written a checkpoint, a restart from that file still needs them.
        """
        if self._holds_request:
            write_atomically(_config_file(self.folder), _HEADER + to_toml(without_one_time_keys(self.config)).encode())
            self._holds_request = False

    def write_config(self) -> None:
        config, path = self.config, _config_file(self.folder)
        if path.name != CONFIG_FILE:
            logger.warning(
                f"{self.folder / CONFIG_FILE} was not written by a run, so it is left alone; see {path.name}."
            )
        write_atomically(path, _HEADER + to_toml(config).encode())
        if config.job.save_config_file:
            path = self.folder / config.job.save_config_file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(to_table(config), indent=2) + "\n")


def _config_file(folder: Path) -> Path:
    path = folder / CONFIG_FILE
    is_the_users = path.exists() and not path.read_bytes().startswith(_HEADER)
    return folder / _BESIDE_THE_USERS if is_the_users else path


def _last_run_saved(folder: Path) -> bool:
    with suppress(FileNotFoundError, ValueError, KeyError):
        options = tomli.loads(_config_file(folder).read_text(encoding="utf-8"))["checkpoint"]
        return bool(options["enable"] and not options["load_only"])
    return False
