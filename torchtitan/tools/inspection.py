"""Finds the samples that a run trained on or will train on, for `torchtitan data`. It builds no model.

Steps up to the checkpoint that the run would resume from follow that checkpoint's mix history. Later steps follow the
config. The samples are read with the training loader's own `seek` and `read_steps`.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch

from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.compatibility import compatibility_errors
from torchtitan.checkpoint.manifest import METRICS_FILE, Manifest, describe_run
from torchtitan.checkpoint.restore import read_data_position
from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.checkpoint.storage import open_checkpoint, open_storage
from torchtitan.config.layout import Layout, fewest_ranks, resolve_layout
from torchtitan.config.parsing import step_range
from torchtitan.config.schema import Config, DataLoaderConfig, SourceConfig
from torchtitan.data.batch_schedule import BatchSizes
from torchtitan.data.loader import STREAM_KEY_PREFIX, Loader, LoaderState, SourcesByNumber, read_steps, seek
from torchtitan.data.mix_history import MixHistory, MixPhase, SourceEntry
from torchtitan.data.sources import Row, Source
from torchtitan.errors import UserError, cause_of, refuse
from torchtitan.run import Run
from torchtitan.tools.compare.runs import read_run
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location, user_location


class StepData(NamedTuple):
    """One step's global batch."""

    step: int
    rows: list[tuple[str, Row]]  # each sample with the name of its source
    seq_len: int
    is_skipped: bool  # by training.skip_steps, as it was set when the step ran, or by an automatic rollback


class _Checkpoint(NamedTuple):
    folder: Location
    manifest: Manifest

    @staticmethod
    def at(folder: Location) -> "_Checkpoint | None":
        manifest = Manifest.find(folder)
        return _Checkpoint(folder, manifest) if manifest else None

    def position(self) -> LoaderState:
        """Its data position, without the state of its streams."""
        history, consumed_samples = read_data_position(self.folder, self.manifest)
        return LoaderState(MixHistory.from_json(history), consumed_samples)

    def loader_state(self) -> LoaderState:
        tensors = CheckpointReader(self.folder)
        keys = [key for key in tensors.keys_under("dataloader.") if key.startswith(STREAM_KEY_PREFIX)]
        stream_states = tensors.read(dict.fromkeys(keys), "dataloader.") if keys else {}
        return LoaderState.from_state_dict(self.position().state_dict() | stream_states)


class RunData:
    """Iterates over the data of a range of steps."""

    def __init__(self, config: Config, steps: range, world_size: int | None) -> None:
        self.steps = steps
        self.run = run = Run(config.with_values({"validation.enable": False}))
        self.config = config = run.config
        self.sources = run.open_data(global_batch_size=1).sources
        self.completed_steps = run.start.step
        continues_checkpoint = run.start.step or run.start.has_data_position
        self.start = _Checkpoint.at(run.start.path) if run.start.path and continues_checkpoint else None
        if self._own_checkpoints and not config.checkpoint.enable:
            logger.warning(f"Ignoring the checkpoints in {config.checkpoint_folder}, because checkpoint.enable is off.")
        is_format_1 = self.start and self.start.manifest.format_version == 1
        if is_format_1 and steps[0] <= self.completed_steps and config.training.has_stream and len(self.sources) > 1:
            logger.warning("The release that wrote this checkpoint may have read other rows from a stream in a mix.")
        saved = self.start.position() if self.start else LoaderState(MixHistory())
        has_future_steps = steps[-1] > self.completed_steps
        self.history = self._history_with_future(saved, world_size) if has_future_steps else saved.history

    def __iter__(self) -> Iterator[StepData]:
        first_step = self.steps.start
        while first_step < self.steps.stop:
            phase_index, _ = self.history.locate_step(first_step)
            later_starts = [phase.first_step for phase in self.history.phases[phase_index + 1 :]]
            steps = range(first_step, min([self.steps.stop, *later_starts]))
            yield from self._read_within_phase(steps)
            first_step = steps.stop

    def _read_within_phase(self, steps: range) -> Iterator[StepData]:
        phase_index, first_sample = self.history.locate_step(steps.start)
        phase = self.history.phases[phase_index]
        # Open only the sources that these steps use. Another one may be gone, or be a stream that is slow to seek in.
        before = phase.consumed_by_source(first_sample)
        after = phase.consumed_by_source(first_sample + len(steps) * phase.global_batch_size)
        sources = {
            entry.number: self._open_source(phase, entry)
            for index, entry in enumerate(phase.sources)
            if after[index] > before[index]
        }
        state = seek(sources, self._state_to_seek_from(sources, steps.start), self.history, steps.start)
        samples_by_step = read_steps(sources, state, range(phase.global_batch_size))
        consumed_by_step = itertools.count(first_sample, phase.global_batch_size)
        for step, consumed_samples, (samples, _) in zip(steps, consumed_by_step, samples_by_step, strict=False):
            source_indices, _ = phase.locate(consumed_samples, phase.global_batch_size)
            names = [sources[phase.sources[index].number].name for index in source_indices.tolist()]
            rows = [(name, samples[row]) for row, name in enumerate(names)]
            yield StepData(step, rows, phase.seq_len, self._is_skipped(step))

    def _state_to_seek_from(self, sources: SourcesByNumber, step: int) -> LoaderState:
        """The latest known position at or before the step: a checkpoint's, or else the start of the data."""
        phases = self.history.phases
        phase_index, target = self.history.locate_step(step)
        stream_names = " and ".join(source.name for source in sources.values() if source.is_stream)
        if not stream_names:
            return LoaderState(MixHistory(phases[: phase_index + 1]), target)
        last_reset = max((index for index in range(phase_index + 1) if phases[index].first_sample == 0), default=0)

        def precedes_step(checkpoint: _Checkpoint) -> bool:
            if checkpoint.manifest.weights_only or (checkpoint is not self.start and checkpoint.manifest.step >= step):
                return False
            # If the run is about to roll back, a later checkpoint may belong to a different history.
            position = checkpoint.position()
            index = len(position.history.phases) - 1
            if not last_reset <= index <= phase_index or position.history.phases != phases[: index + 1]:
                return False
            return position.consumed_samples <= (target if index == phase_index else phases[index + 1].first_sample)

        if checkpoint := next(filter(precedes_step, self._checkpoints), None):
            state = checkpoint.loader_state()
        elif phases[last_reset].first_sample == 0:
            state = LoaderState(MixHistory(phases[: last_reset + 1]))
        else:
            raise UserError(f"No checkpoint records the position of the stream {stream_names} before step {step}.")
        distance = target - state.consumed_samples
        logger.info(f"Fast-forwarding {stream_names} through {distance:,} samples of the mix to reach step {step:,}")
        return state

    def _is_skipped(self, step: int) -> bool:
        if any(step in rollback.skipped for rollback in self.run.start.rollbacks):
            return True
        if step <= self.completed_steps:
            return bool(self._logged_skips.get(step))
        return any(step in step_range(item) for item in self.config.training.skip_steps)

    @cached_property
    def _logged_skips(self) -> dict[int, float]:
        """The skipped_listed metric by step, from the starting checkpoint and from the runs that it branched from."""
        skipped: dict[int, float] = {}
        checkpoint = self.start
        visited = set()
        while checkpoint and checkpoint.folder not in visited:
            visited.add(checkpoint.folder)
            metrics = open_checkpoint(checkpoint.folder).local_path(METRICS_FILE)
            if metrics.exists() and metrics.stat().st_size:
                skipped = read_run(metrics).values["skipped_listed"] | skipped
            options = checkpoint.manifest.config["checkpoint"]
            parent = options.get("initial_load_path")
            if not parent or options["initial_load_model_only"] or "train_state" in options["exclude_from_loading"]:
                break  # the run did not inherit its step count
            checkpoint = _Checkpoint.at(find_attempt(user_location(parent)))
            if checkpoint is None:
                logger.warning(
                    f"The run branched from {parent}, which no longer exists. Steps that were skipped before that "
                    "checkpoint are not marked."
                )
        return skipped

    @cached_property
    def _own_checkpoints(self) -> list[_Checkpoint]:
        storage = open_storage(self.config.checkpoint_folder)
        checkpoints = (_Checkpoint.at(storage.checkpoint(step).path) for step in self.run.start.saved_steps)
        return [checkpoint for checkpoint in checkpoints if checkpoint]

    @property
    def _checkpoints(self) -> list[_Checkpoint]:
        """The starting checkpoint, and then the run's own checkpoints, newest first."""
        return [self.start, *self._own_checkpoints] if self.start else []

    def _history_with_future(self, saved: LoaderState, world_size: int | None) -> MixHistory:
        """The history that training would continue with. Refuses a config that training would refuse."""
        config = self.config
        batch_size = self._global_batch_size(world_size)
        layout = Layout(1, 1, 1, 1, 1, config.training.seq_len, batch_size, batch_size, batch_size)
        last_step = self.run.with_length_in_steps(layout, self.sources).config.training.steps
        if self.steps[-1] > last_step:
            logger.warning(
                f"The run ends at step {last_step:,}. Later steps are shown as a longer run would read them."
            )
        weights, schedule = config.training.dataset_weights, config.training.batch_schedule
        loader = Loader(self.sources, weights, layout, 0, torch.device("cpu"), DataLoaderConfig(), None, schedule)
        history = self._history_at_start(saved, loader)
        sizes = BatchSizes.of(schedule, layout, history, self.completed_steps)
        for steps, segment in sizes.split(range(self.completed_steps + 1, self.steps.stop)):
            history = history.with_batch_size(segment.global_batch_size, steps.start - 1)
        return history

    def _history_at_start(self, saved: LoaderState, loader: Loader) -> MixHistory:
        config, start = self.config, self.start
        configured = loader.configured_phase(self.completed_steps, saved.history)
        if not (start and saved.consumed_samples and (self.run.start.has_data_position or start.manifest.weights_only)):
            return saved.history.with_phase(configured)
        identity = describe_run(config, self.run.shape, self.run.inputs.tokenizer, loader, has_text=True)
        # The data position is loaded here, so any exclusion of it has been applied by an earlier launch.
        options = config.checkpoint.model_copy(update={"exclude_from_loading": []})
        problems = compatibility_errors(
            start.manifest.run, identity, options, weights_only=False, is_resume=self.run.start.is_own
        )
        refuse(f"{start.folder}: {problem}" for problem in problems)
        return saved.history.resumed_with(configured, saved.consumed_samples)

    def _global_batch_size(self, world_size: int | None) -> int:
        training = self.config.training
        if training.final_batch_size > 0:
            return training.final_batch_size
        if world_size:
            return resolve_layout(self.config, world_size).global_batch_size
        manifest = self.start.manifest if self.start else None
        saved = manifest.config["training"] if manifest else {}
        if manifest and saved["global_batch_size"] < 0 and not saved.get("batch_schedule"):
            data_ranks = manifest.run.global_batch_size // saved["local_batch_size"]
            reason = "as in the checkpoint"
        else:
            data_ranks = resolve_layout(self.config, fewest_ranks(self.config)).data
            reason = "the smallest possible"
        logger.warning(
            f"The global batch size depends on the number of data-parallel ranks, which is assumed to be {data_ranks}, "
            f"{reason}. If the run has another number, pass its --world_size."
        )
        return data_ranks * training.local_batch_size

    def _open_source(self, phase: MixPhase, entry: SourceEntry) -> Source:
        """Finds a source of the history by its content, wherever it is now. If several match, the name decides."""
        cause = "its content has changed, or it was read with other config keys"
        for candidate in self._configs_that_may_open(entry):
            config = candidate.with_values({"training.seq_len": phase.seq_len, **entry.settings})
            try:
                is_open = config == self.config and any(source.identity == entry.identity for source in self.sources)
                run = Run(config, self.run.start, recorded_sources=[entry])
                sources = self.sources if is_open else run.open_data(1).sources
            except UserError as error:
                cause = cause_of(error)
                continue
            if matches := [source for source in sources if source.identity == entry.identity]:
                return next((source for source in matches if source.name == entry.name), matches[0])
        raise UserError(
            f"From step {phase.first_step:,} the run trained on {entry.name}, which cannot be opened as it was: "
            f"{cause}. To see these steps, list that dataset in training.sources, with the keys that it had."
        )

    def _configs_that_may_open(self, entry: SourceEntry) -> Iterator[Config]:
        """The current config, and then that of a checkpoint with this source, or else a guess from its name."""
        config = self.config
        yield config
        for checkpoint in self._checkpoints:
            manifest = checkpoint.manifest
            identities = [source.identity for source in MixHistory.from_json(manifest.run.history).current.sources]
            if entry.identity in identities:
                saved = Config.model_validate({name: manifest.config[name] for name in ("training", "validation")})
                index = identities.index(entry.identity)
                overrides = {
                    "training.sources": saved.training.sources[index : index + 1],  # empty if the run had no mix
                    "training.data_cache_path": config.training.data_cache_path,
                    "validation.enable": False,
                }
                with_saved_data = config.model_copy(update={"training": saved.training, "validation": saved.validation})
                yield with_saved_data.with_values(overrides)
                return
        from_name = SourceConfig(dataset_path=None if entry.name == "builtin" else entry.name)
        yield config.with_values({"training.sources": [from_name]})
