"""What a run's steps trained on, or will, from its configuration and its checkpoints. It builds no model."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchtitan.checkpoint.changes import refusals
from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.identity import describe_run
from torchtitan.checkpoint.manifest import METRICS_FILE, Manifest
from torchtitan.checkpoint.restore import saved_position
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.config.layout import Layout, fewest_ranks, resolve_layout
from torchtitan.config.schema import Config, DataLoaderConfig, SourceConfig
from torchtitan.config.step_ranges import step_range
from torchtitan.data.loader import Loader
from torchtitan.data.mix_history import Phase, SourceInPhase, continued, place_of_step, state_prefix
from torchtitan.data.mixture import Mixture
from torchtitan.data.replay import Replay, SavedPosition
from torchtitan.data.row import Row
from torchtitan.data.sequences import Source
from torchtitan.errors import UserError, refuse
from torchtitan.run import Run
from torchtitan.tools.compare import read_run
from torchtitan.utils.files import user_path
from torchtitan.utils.log import logger


class _Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest

    @staticmethod
    def at(folder: Path) -> "_Checkpoint | None":
        manifest = Manifest.find(folder)
        return _Checkpoint(folder, manifest) if manifest else None


class RunData:
    """A run's rows: by its history up to the save that it would start from, and by the configuration after that."""

    def __init__(self, config: Config, steps: range, world_size: int | None) -> None:
        self.run = run = Run(config.with_values({"validation.enable": False}))
        self.config = config = run.config
        self.sources = run.open_data(global_batch_size=1).sources
        self.done, is_continued = run.start.step, run.start.step or run.start.has_data_position
        self.start = _Checkpoint.at(run.start.path) if run.start.path and is_continued else None
        if self._own_saves and not config.checkpoint.enable:
            logger.warning(f"{config.checkpoint_folder} holds checkpoints, but checkpoint.enable is off: not used.")
        is_format_1 = self.start and "history" not in self.start.manifest.run.data
        if is_format_1 and steps[0] <= self.done and config.training.has_stream and len(self.sources) > 1:
            logger.warning("The release that wrote this checkpoint may have taken other rows from a stream in a mix.")
        self._past = self._history_of(self.start) if self.start else ([], 0)
        history = self._history_to_come(steps, world_size) if steps[-1] > self.done else self._past[0]
        self._replay = Replay(history, self._find_source, self._saves_before)

    def rows(self, step: int) -> tuple[list[tuple[str, Row]], int]:
        """The step's rows, each after the name of its source, and the length that they are padded to."""
        history = self._replay.history
        return self._replay.rows(step), history[place_of_step(history, step)[0]]["seq_len"]

    def is_passed_over(self, step: int) -> bool:
        """By training.skip_steps, as it was when the step ran."""
        if step <= self.done:
            return bool(self._passed_over.get(step))
        return any(step in step_range(item) for item in self.config.training.skip_steps)

    @cached_property
    def _passed_over(self) -> dict[int, float]:
        """From the start's metrics, and from those of the runs that it branched from."""
        skipped: dict[int, float] = {}
        saved, seen = self.start, set()
        while saved and saved.folder not in seen:
            seen.add(saved.folder)
            metrics, options = saved.folder / METRICS_FILE, saved.manifest.config["checkpoint"]
            if metrics.exists() and metrics.stat().st_size:
                skipped = read_run(metrics).values["skipped_listed"] | skipped
            parent = options.get("initial_load_path")
            keeps_its_steps = (
                not options["initial_load_model_only"] and "train_state" not in options["exclude_from_loading"]
            )
            saved = _Checkpoint.at(user_path(parent)) if parent and keeps_its_steps else None
            if parent and keeps_its_steps and saved is None:
                logger.warning(
                    f"The run branched from {parent}, which is gone. Steps skipped before that are not marked."
                )
        return skipped

    @cached_property
    def _own_saves(self) -> list[_Checkpoint]:
        folder = CheckpointFolder(self.config.checkpoint_folder)
        return list(filter(None, (_Checkpoint.at(folder.of_step(step)) for step in self.run.start.saved_steps)))

    @property
    def _saves(self) -> list[_Checkpoint]:
        """The start, and then the run's saves, the newest first."""
        return [self.start, *self._own_saves] if self.start else []

    @staticmethod
    def _history_of(saved: _Checkpoint) -> tuple[list[Phase], int]:
        """A save's history, and the sequences taken. Only format 1 needs the tensors, which are slow to open."""
        manifest = saved.manifest
        if "history" not in manifest.run.data and not manifest.weights_only:
            return saved_position(SavedTensors(saved.folder), manifest)
        return manifest.run.history, place_of_step(manifest.run.history, manifest.step + 1)[1]

    def _history_to_come(self, steps: range, world_size: int | None) -> list[Phase]:
        config, start, (past, row), size = self.config, self.start, self._past, self._batch_size(world_size)
        layout = Layout(1, 1, 1, 1, 1, config.training.seq_len, size, size, size)
        last_step = self.run.with_length_in_steps(layout, self.sources).config.training.steps
        if steps[-1] > last_step:
            logger.warning(
                f"The run ends at step {last_step:,}. Later steps are shown as a longer run would take them."
            )
        mixture = Mixture([source.weight for source in config.training.sources] or [1])
        loader = Loader(self.sources, mixture, layout, 0, torch.device("cpu"), DataLoaderConfig())
        loader.start_afresh(past, self.done)
        if not (start and row and (self.run.start.has_data_position or start.manifest.weights_only)):
            return loader.history
        run = describe_run(config, self.run.shape, self.run.inputs.tokenizer, loader, has_text=True)
        options = config.checkpoint.model_copy(update={"exclude_from_loading": []})  # it may have been applied already
        problems = refusals(start.manifest.run, run, options, weights_only=False, is_resume=self.run.start.is_own)
        refuse(f"{start.folder}: {problem}" for problem in problems)
        return continued(past, row, self.done, loader.history[-1])

    def _batch_size(self, world_size: int | None) -> int:
        training = self.config.training
        if training.global_batch_size > 0:
            return training.global_batch_size
        if world_size:
            return resolve_layout(self.config, world_size).global_batch_size
        saved = self.start.manifest if self.start else None
        if saved and saved.config["training"]["global_batch_size"] < 0:
            ranks = saved.run.global_batch_size // saved.config["training"]["local_batch_size"]
            basis = "as in the checkpoint"
        else:
            ranks, basis = resolve_layout(self.config, fewest_ranks(self.config)).data, "the fewest"
        logger.warning(
            f"The batch depends on the data-parallel ranks, taken to be {ranks}, {basis}. If the run has others, "
            "give its --world_size."
        )
        return ranks * training.local_batch_size

    def _find_source(self, phase: Phase, member: SourceInPhase) -> Source:
        """Opens a source by its content, wherever it is now. Among sources of one content, the name decides."""
        cause = "its content has changed, or it was read with other keys"
        for config in self._configs_that_may_have(member):
            as_then = config.with_values({"training.seq_len": phase["seq_len"], **member["settings"]})
            try:
                sources = self.sources if as_then == self.config else Run(as_then, self.run.start).open_data(1).sources
            except UserError as error:
                cause = str(error).rstrip(".")
                continue
            if same := [source for source in sources if source.identity == member["identity"]]:
                return next((source for source in same if source.name == member["name"]), same[0])
        raise UserError(
            f"From step {phase['first_step']:,} the run trained on {member['name']}, which cannot be opened as it was: "
            f"{cause}. To see these steps, name that data in training.sources, with the keys that it had."
        )

    def _configs_that_may_have(self, member: SourceInPhase) -> Iterator[Config]:
        config = self.config
        yield config
        for saved in self._saves:
            identities = [each["identity"] for each in saved.manifest.run.history[-1]["sources"]]
            if member["identity"] in identities:
                then = Config.model_validate({name: saved.manifest.config[name] for name in ("training", "validation")})
                alone = then.training.sources[identities.index(member["identity"]) :][:1]
                here = {"training.sources": alone, "training.data_cache_path": config.training.data_cache_path}
                then = config.model_copy(update={"training": then.training, "validation": then.validation})
                yield then.with_values(here | {"validation.enable": False})
                return
        by_name = SourceConfig(dataset_path=None if member["name"] == "builtin" else member["name"])
        yield config.with_values({"training.sources": [by_name]})

    def _saves_before(self, step: int) -> Iterator[SavedPosition]:
        for saved in self._saves:
            if not saved.manifest.weights_only and (saved is self.start or saved.manifest.step < step):
                yield SavedPosition(*self._history_of(saved), partial(_state_of, saved.folder))


def _state_of(folder: Path, member: SourceInPhase) -> dict[str, Any]:
    tensors, prefix = SavedTensors(folder), f"dataloader.{state_prefix(member)}"
    names = [name.removeprefix(prefix) for name in tensors.entries if name.startswith(prefix)]
    return tensors.read(dict.fromkeys(names), prefix) if names else {}
