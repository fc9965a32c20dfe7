"""Loads a `Start` into the model and the other training state, resharding from whatever layout it was saved in."""

from collections.abc import Collection, Mapping
from typing import Protocol, runtime_checkable

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.manifest import Manifest
from torchtitan.checkpoint.missing import MissingWeights
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.state import EMA_ENTRY, CheckpointReader, EmaReader, ModelState, size_problems
from torchtitan.config.checks import RESTARTABLE_STATE
from torchtitan.data.loader import CONSUMED_SAMPLES_KEY, HISTORY_KEY, Loader
from torchtitan.data.mix_history import HistoryJson, MixHistory
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import local_shard
from torchtitan.errors import UserError
from torchtitan.hf.importing import load_hf_weights
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location

# An entry is a top-level key of a checkpoint. These exist besides the weights and those in RESTARTABLE_STATE.
CLIPPING_ENTRY = "clipping."  # followed by the route's name
SPIKES_ENTRY = "spike_limit"
CALLBACKS_ENTRY = "callbacks"
_ENTRIES = (*RESTARTABLE_STATE, SPIKES_ENTRY, CALLBACKS_ENTRY, EMA_ENTRY)
_NON_WEIGHT_PREFIXES = (CLIPPING_ENTRY, *(f"{entry}." for entry in _ENTRIES))
_LOADER_PREFIX = "dataloader."


@runtime_checkable
class PerWeightState(Protocol):
    """State that is kept per weight, like the optimizer's. Its load_state_dict gets only the keys that were saved."""

    def check_saved(self, saved: Collection[str]) -> None:
        """Raise UserError if a checkpoint with these keys cannot be loaded."""

    def reset_state(self) -> None:
        """Initialize the state. It may depend on the weights' values, so this is called after they are loaded."""


def restore_on_all_ranks(
    start: Start,
    model: ModelState,
    sizes: Mapping[str, torch.Size],
    states: Mapping[str, Stateful],
    host: HostGroup,
    missing: MissingWeights,
) -> CheckpointReader | None:
    """Like `restore`, but collective: an error on one rank is raised on all."""
    readers: list[CheckpointReader | None] = []  # not returned from the lambda, which would send it to every rank
    host.on_all_ranks(lambda: readers.append(restore(start, model, sizes, states, missing)))
    return readers[0]


def restore(
    start: Start,
    model: ModelState,
    sizes: Mapping[str, torch.Size],
    states: Mapping[str, Stateful],
    missing: MissingWeights | None = None,
) -> CheckpointReader | None:
    """Load this rank's weights, and then each of `states`. `sizes` has the whole model's shapes, over all stages.

    If more than weights were loaded, returns the open checkpoint, from which the callbacks load their state.
    """
    if start.path is None:
        return None
    if missing is None or start.is_own:  # a run's own checkpoints must be complete
        missing = MissingWeights()
    reader = None
    if start.is_hugging_face:
        load_hf_weights(start.hugging_face_folder, model, sizes, missing)
    else:
        reader_type = EmaReader if start.takes_ema else CheckpointReader
        reader = start.open_readers.pop() if start.open_readers else reader_type(start.path)
        _load_weights(reader, model, sizes, missing, is_foreign=start.manifest is None)
        if start.weights_only:
            logger.info(f"Loaded the {'EMA' if start.takes_ema else 'weights'} of {start.path}")
        else:
            _load_states(reader, start, states)
            logger.info(f"Resumed from {start.path}")

    if start.weights_only:
        if start.is_resume:  # a finished run whose last checkpoint holds only weights, and so no counters
            states["train_state"].load_state_dict({"step": start.step})
        for stage_module in model.parts:
            stage_module.reset_training_state()
    for entry, owner in states.items():
        if isinstance(owner, PerWeightState) and (start.weights_only or entry in start.excluded):
            owner.reset_state()
    return None if start.weights_only else reader


def _load_weights(
    reader: CheckpointReader,
    model: ModelState,
    sizes: Mapping[str, torch.Size],
    missing: MissingWeights,
    *,
    is_foreign: bool,
) -> None:
    """`is_foreign` means that another trainer wrote the checkpoint."""

    def is_weight(name: str) -> bool:
        if name.startswith(_NON_WEIGHT_PREFIXES) or (name == OUTPUT_WEIGHT and model.shape.tie_embeddings):
            return False
        # Another trainer may save other tensors, such as a RoPE table.
        return not is_foreign or name.startswith("layers.") or name.endswith((".weight", ".bias"))

    # Before v0.2, upstream torchtitan's full checkpoints nest the weights under "model".
    prefix = "model." if f"model.{EMBEDDING_WEIGHT}" in reader.entries else ""
    saved_sizes = {name.removeprefix(prefix): entry.size for name, entry in reader.entries.items()}
    saved_sizes = {name: size for name, size in saved_sizes.items() if name in sizes or is_weight(name)}
    absent = [name for name in sizes if name not in saved_sizes and missing.allows(name)]
    needed = {name: size for name, size in sizes.items() if name in saved_sizes or not missing.allows(name)}
    if problem := next(size_problems(saved_sizes, needed), None):
        hint = missing.hint(name for name in needed if name not in saved_sizes)
        raise UserError(f"{reader.folder} does not fit the configured model: {problem}.{hint}")
    missing.initialize(model, absent)
    model = model.without(absent)

    template = model.state_dict()
    tied_output = template.pop(OUTPUT_WEIGHT, None) if model.shape.tie_embeddings else None
    model.load_state_dict(reader.read(template, prefix))
    if is_foreign and tied_output is not None and prefix + OUTPUT_WEIGHT in reader.entries:
        saved_output = reader.read({OUTPUT_WEIGHT: torch.empty_like(tied_output)}, prefix)[OUTPUT_WEIGHT]
        if not torch.equal(local_shard(saved_output), local_shard(tied_output)):
            raise UserError(f"{reader.folder} has an output weight of its own. Add --model.no-tie_embeddings.")


def _load_states(reader: CheckpointReader, start: Start, states: Mapping[str, Stateful]) -> None:
    for entry, owner in states.items():
        # Statistics of the gradient norm are reset together with the optimizer.
        excluded_by = "optimizer" if entry.startswith((CLIPPING_ENTRY, SPIKES_ENTRY)) else entry
        if excluded_by in start.excluded:
            logger.info(f"Resetting {entry}, as checkpoint.exclude_from_loading asks")
        elif not isinstance(owner, Loader):
            _load_entry(reader, entry, owner)
    # The loader comes last, because it needs the step count.
    loader = states.get("dataloader")
    if isinstance(loader, Loader) and start.manifest:
        step = states["train_state"].state_dict()["step"]
        _load_data_position(reader, start.manifest, loader, step, reset="dataloader" in start.excluded)


def _load_entry(reader: CheckpointReader, entry: str, owner: Stateful) -> None:
    """Keys that the checkpoint lacks, as for a newly unfrozen weight or another route, keep their initial values."""
    template, prefix = owner.state_dict(), f"{entry}."
    saved_keys = reader.keys_under(prefix)
    to_load = {key: value for key, value in template.items() if key in saved_keys}
    if isinstance(owner, PerWeightState):
        owner.check_saved(saved_keys)
        owner.load_state_dict(reader.read(to_load, prefix))
    elif template and saved_keys:
        owner.load_state_dict(template | reader.read(to_load, prefix))
    elif template:
        logger.info(f"The checkpoint has no history for {entry}, so it starts without one")


def _load_data_position(
    reader: CheckpointReader, manifest: Manifest, loader: Loader, step: int, *, reset: bool
) -> None:
    """The loader's keys depend on the saved data mix, so its current state dict cannot serve as a template."""
    history, consumed_samples = read_data_position(reader.folder, manifest, reader)
    if reset:
        loader.reset(history, step)
        return
    position = {HISTORY_KEY: history, CONSUMED_SAMPLES_KEY: consumed_samples}
    stream_keys = loader.keys_to_load(position, reader.keys_under(_LOADER_PREFIX), step)
    loader.load_state_dict(position | reader.read(dict.fromkeys(stream_keys), _LOADER_PREFIX), step)


def read_data_position(
    path: Location, manifest: Manifest, reader: CheckpointReader | None = None
) -> tuple[HistoryJson, int]:
    """The history of a checkpoint's data mix, as JSON, and the number of samples that had been consumed.

    Opening a large checkpoint is slow, so without a `reader` the count comes from the manifest if it can.
    """
    history = manifest.run.history
    is_history_exact = manifest.format_version > 1  # see manifest._upgrade_format_1
    if manifest.weights_only or (is_history_exact and reader is None):
        _phase, consumed_samples = MixHistory.from_json(history).locate_step(manifest.step + 1)
        return history, consumed_samples
    reader = reader or CheckpointReader(path)
    consumed_samples = reader.read({CONSUMED_SAMPLES_KEY: None}, _LOADER_PREFIX)[CONSUMED_SAMPLES_KEY]
    if not is_history_exact and consumed_samples != manifest.step * manifest.run.global_batch_size:
        # The batch size changed at an unknown step, so the history can only begin at this checkpoint.
        history = MixHistory.from_json(history).starting_at(consumed_samples, manifest.step).to_json()
    return history, consumed_samples
