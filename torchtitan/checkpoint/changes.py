"""What differs between a checkpoint's run and this one: some changes are refused, the rest are listed."""

from collections.abc import Iterator
from typing import Any

from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.config.render import changed_keys
from torchtitan.config.schema import CheckpointConfig, Config
from torchtitan.data.mix_history import obstacles
from torchtitan.models.registry import saved_shape
from torchtitan.models.shape import ADJUSTABLE

# By the start of a key's name; the first that matches applies.
_CONSEQUENCES = {
    "training.steps": "the run ends there; unless lr_scheduler.total_steps is set, the schedule is refitted",
    "training.dtype": "weights and moments are converted",
    "training.max_norm": "applies from the next step",
    "training.skip_steps": "applies from the next step; checkpoint.load_step goes back to an earlier one",
    "optimizer.state_dtype": "the moments are converted",
    "optimizer.early_step": "the optimizer's state is the same in both modes",
    "optimizer.": "applies from the next step, with the saved moments",
    "lr_scheduler.": "the new schedule applies from the same step",
    "parallelism.": "",
    "training.": "",
    "model.": "",
    "debug.seed": "",
}


def refusals(
    saved: RunIdentity, now: RunIdentity, options: CheckpointConfig, *, weights_only: bool, is_resume: bool = True
) -> Iterator[str]:
    if saved.architecture != now.architecture:
        yield f"model.name was {saved.architecture} and is now {now.architecture}. Set it back."
    for name, before, after in _shape_changes(saved, now):
        change = f"model.{name} was {before} and is now {after}."
        if name not in ADJUSTABLE:
            yield f"{change} Set it back, or train the new shape in another job.dump_folder."
        elif not weights_only:
            yield f"{change} To change it, {_how_to_load_only_weights(options, is_resume=is_resume)}."
    if saved.tokenizer and now.tokenizer and not options.allow_tokenizer_change:
        before, after = saved.tokenizer, now.tokenizer
        if before["fingerprint"] != after["fingerprint"]:
            yield (
                f"The tokenizer changed, from {before['name']} to {after['name']} (by content), so tokens "
                "mean other text. Set model.tokenizer_path back, or add --checkpoint.allow_tokenizer_change."
            )
    if not weights_only and "dataloader" not in options.exclude_from_loading:
        for change in _data_changes(saved, now):
            yield (
                f"{change}, so the saved position in the data means nothing. Set it back, or start the data "
                "afresh with --checkpoint.exclude_from_loading dataloader."
            )


def _shape_changes(saved: RunIdentity, now: RunIdentity) -> list[tuple[str, Any, Any]]:
    if saved.architecture != now.architecture:
        return []
    before, after = (saved_shape(run.architecture, run.shape).defining_values() for run in (saved, now))
    return [(name, before[name], after[name]) for name in before if before[name] != after[name]]


def _how_to_load_only_weights(options: CheckpointConfig, *, is_resume: bool) -> str:
    if not is_resume:
        return "load only the weights: turn checkpoint.initial_load_model_only on"
    advice = "start a new job.dump_folder from these weights with checkpoint.initial_load_path"
    return advice if options.initial_load_model_only else f"{advice}, and checkpoint.initial_load_model_only on"


def _data_changes(saved: RunIdentity, now: RunIdentity) -> Iterator[str]:
    yield from dict.fromkeys(obstacles(saved.history, now.history[-1]["sources"]))
    for key in ("training.seq_len", "debug.seed"):
        if saved.data[key] != now.data[key]:
            yield f"{key} was {saved.data[key]} and is now {now.data[key]}"


def notes(manifest: Manifest, config: Config, run: RunIdentity, *, weights_only: bool) -> Iterator[str]:
    if weights_only:
        for name, was, is_now in _shape_changes(manifest.run, run):
            yield f"model.{name}: {was} → {is_now}; the weights must adapt to it"
        return
    if manifest.run.layout != run.layout:
        yield f"the layout: {manifest.run.layout} → {run.layout}; the state is resharded"
    if manifest.run.global_batch_size != run.global_batch_size:
        yield (
            f"the global batch: {manifest.run.global_batch_size} → {run.global_batch_size} sequences; the data goes on "
            "from the same sequence, but the loss curve will differ (training.global_batch_size holds it fixed)"
        )
    for name, values in changed_keys(manifest.config, config).items():
        of_a_plugin = None if name.partition(".")[0] in Config.model_fields else ""
        consequence = next((text for start, text in _CONSEQUENCES.items() if name.startswith(start)), of_a_plugin)
        if consequence is not None:
            change = f"{name}: " + " → ".join("unset" if value is None else str(value) for value in values)
            yield f"{change}; {consequence}" if consequence else change
