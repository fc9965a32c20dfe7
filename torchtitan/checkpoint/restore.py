"""Loads what a run starts from into the live state, whatever layout it was saved in."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchtitan.checkpoint.manifest import Manifest
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.state import ModelState, SavedTensors, size_problems
from torchtitan.config.checks import RESTARTABLE_STATE
from torchtitan.data.loader import POSITION_KEY, Loader
from torchtitan.data.mix_history import Phase, part_of
from torchtitan.distributed.shards import local_shard
from torchtitan.errors import UserError
from torchtitan.hf.importing import load_hf_weights
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT
from torchtitan.utils.log import logger

CLIPPING_ENTRY = "clipping."  # and the route's name
SPIKES_ENTRY, CALLBACKS_ENTRY = "spike_limit", "callbacks"
_OTHER_ENTRIES = (CLIPPING_ENTRY, *(f"{entry}." for entry in (*RESTARTABLE_STATE, SPIKES_ENTRY, CALLBACKS_ENTRY)))


@runtime_checkable
class StateOfWeights(Protocol):
    """State that is kept for each weight, as the optimizer's is. It is given only the keys that a checkpoint has."""

    def check_saved(self, saved: Collection[str]) -> None:
        """Refuse a checkpoint with these keys, if it cannot be loaded."""

    def reset_state(self) -> None:
        """Start afresh. Fresh state may be made from the weights' values, so this follows their loading."""


def restore(
    start: Start, model: ModelState, sizes: Mapping[str, torch.Size], states: Mapping[str, Stateful]
) -> SavedTensors | None:
    """Load the weights, and then each other state. `sizes` are those of the whole model's weights.

    Returns the open checkpoint if the run takes more than weights from it.
    """
    if start.path is None:
        return None
    saved = None
    if start.is_hugging_face:
        load_hf_weights(start.path, model, sizes)
    else:
        saved = start.opened_tensors.pop() if start.opened_tensors else SavedTensors(start.path)
        _restore_step_folder(saved, start, model, sizes, states)
    if start.weights_only:
        for part in model.parts:
            part.reset_training_state()
    for entry, owner in states.items():
        if isinstance(owner, StateOfWeights) and (start.weights_only or entry in start.excluded):
            owner.reset_state()
    return None if start.weights_only else saved


def _restore_step_folder(
    saved: SavedTensors,
    start: Start,
    model: ModelState,
    sizes: Mapping[str, torch.Size],
    states: Mapping[str, Stateful],
) -> None:
    _restore_weights(saved, model, sizes, is_foreign=start.manifest is None)
    if start.weights_only:
        if start.is_resume and start.manifest:  # a finished run, whose last save holds no counters
            states["train_state"].load_state_dict({"step": start.manifest.step})
        logger.info(f"Loaded the weights of {saved.folder}")
        return
    for entry, owner in states.items():
        if ("optimizer" if entry.startswith((CLIPPING_ENTRY, SPIKES_ENTRY)) else entry) in start.excluded:
            logger.info(f"Starting {entry} afresh, as checkpoint.exclude_from_loading asks")
        elif not isinstance(owner, Loader):
            _restore_entry(saved, entry, owner)
    if isinstance(loader := states.get("dataloader"), Loader) and start.manifest:
        step = states["train_state"].state_dict()["step"]
        _restore_data(saved, start.manifest, loader, step, afresh="dataloader" in start.excluded)
    logger.info(f"Resumed from {saved.folder}")


def _restore_entry(saved: SavedTensors, entry: str, owner: Stateful) -> None:
    """Load one state. What the checkpoint lacks starts afresh, as with a thawed weight or a new route."""
    template, prefix = owner.state_dict(), f"{entry}."
    keys = saved.keys_under(prefix)
    found = {key: value for key, value in template.items() if key in keys}
    if isinstance(owner, StateOfWeights):
        owner.check_saved(keys)
        owner.load_state_dict(saved.read(found, prefix) if found else {})
    elif template and keys:
        owner.load_state_dict(template | saved.read(found, prefix))
    elif template:
        logger.info(f"The checkpoint has no history for {entry}, so it starts without one")


def saved_position(saved: SavedTensors, manifest: Manifest) -> tuple[list[Phase], int]:
    """The history of the mix, and the count of sequences taken."""
    history, position = manifest.run.history, saved.read({POSITION_KEY: None}, "dataloader.")[POSITION_KEY]
    if "history" not in manifest.run.data and position != manifest.step * manifest.run.global_batch_size:
        history = [part_of(history[0], position, manifest.step)]  # format 1 does not say what changed when
    return history, position


def _restore_data(saved: SavedTensors, manifest: Manifest, loader: Loader, step: int, *, afresh: bool) -> None:
    """Load the data position. Its keys depend on the saved mix, so the loader has no template as the others do."""
    prefix, (history, position) = "dataloader.", saved_position(saved, manifest)

    def read(names: list[str]) -> dict[str, Any]:
        return saved.read(dict.fromkeys(names), prefix) if names else {}

    if afresh:
        loader.start_afresh(history, step)
    else:
        loader.resume(history, position, step, saved.keys_under(prefix), read)


def _weight_prefix(saved: SavedTensors) -> str:
    """Upstream's full checkpoints, before v0.2, keep their weights under one entry."""
    return "model." if f"model.{EMBEDDING_WEIGHT}" in saved.entries else ""


def _restore_weights(
    saved: SavedTensors, model: ModelState, sizes: Mapping[str, torch.Size], *, is_foreign: bool
) -> None:
    def is_weight(name: str) -> bool:
        if name.startswith(_OTHER_ENTRIES) or (name == OUTPUT_WEIGHT and model.shape.tie_embeddings):
            return False
        # Another trainer may keep entries of its own, such as a table for RoPE.
        return not is_foreign or name.startswith("layers.") or name.endswith((".weight", ".bias"))

    prefix = _weight_prefix(saved)
    found = {name.removeprefix(prefix): entry.size for name, entry in saved.entries.items()}
    found = {name: size for name, size in found.items() if name in sizes or is_weight(name)}
    if problem := next(size_problems(found, sizes), None):
        raise UserError(f"{saved.folder} does not fit the configured model: {problem}.")
    template = model.state_dict()
    output = template.pop(OUTPUT_WEIGHT, None) if model.shape.tie_embeddings else None
    model.load_state_dict(saved.read(template, prefix))
    if is_foreign and output is not None and prefix + OUTPUT_WEIGHT in saved.entries:
        other = saved.read({OUTPUT_WEIGHT: torch.empty_like(output)}, prefix)[OUTPUT_WEIGHT]
        if not torch.equal(local_shard(other), local_shard(output)):
            raise UserError(f"{saved.folder} has an output weight of its own. Add --model.no-tie_embeddings.")
