"""Compares the run that wrote a checkpoint with the run that loads it. Some changes are errors; the rest are logged."""

from collections.abc import Iterator
from typing import Any

from torchtitan.checkpoint.manifest import Manifest, RunIdentity
from torchtitan.checkpoint.start import Start
from torchtitan.config.render import changed_keys
from torchtitan.config.schema import CheckpointConfig, Config, is_plugin_key
from torchtitan.data.mix_history import MixHistory
from torchtitan.errors import UserError, refuse
from torchtitan.hf.importing import hf_import_problems
from torchtitan.models.registry import FAMILIES, is_variant_of, saved_shape
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger
from torchtitan.utils.remote import is_url

# The keys whose changes are logged at a resume, and what the log adds about each. The first matching prefix applies.
_LOGGED_CHANGES = {
    "training.steps": "the run ends there; unless lr_scheduler.total_steps is set, the schedule is refitted",
    "training.dtype": "weights and optimizer state are converted",
    "training.max_norm": "applies from the next step",
    "training.skip_steps": "applies from the next step; checkpoint.load_step rolls back to an earlier one",
    "optimizer.state_dtype": "the optimizer state is converted",
    "optimizer.early_step": "the optimizer state is the same in both modes",
    "optimizer.": "applies from the next step, with the saved optimizer state",
    "lr_scheduler.": "the new schedule applies from the same step",
    "ema.decay": "applies from the next step; with 0, later checkpoints have no EMA",
    "parallelism.": "",
    "training.": "",
    "model.base_dim": "the learning rates and weight decays follow it from the next step; the weights are not rescaled",
    "model.": "",
    "debug.seed": "",
}


def check_start(start: Start, config: Config, run: RunIdentity, text_tokenizer: Tokenizer | None) -> None:
    """Raise UserError if this run cannot use the start, and log what has changed since the checkpoint was written.

    It needs no weights, so it runs before they take any memory. `text_tokenizer` is None if the run reads no text.
    """
    options = config.checkpoint
    if start.is_hugging_face:
        shape = saved_shape(run.architecture, run.shape)
        refuse(hf_import_problems(start.hugging_face_folder, config, shape, text_tokenizer))
    if options.create_seed_checkpoint and (start.is_resume or not start.weights_only):
        raise UserError(f"checkpoint.create_seed_checkpoint is for a new run, but this one resumes from {start.path}.")
    if options.create_seed_checkpoint and any(step > 0 for step in start.saved_steps):
        newest = start.saved_steps[0]
        raise UserError(f"checkpoint.create_seed_checkpoint is for a new run, but this one has step {newest}.")
    if start.manifest is None:
        return
    if start.is_resume and start.weights_only and start.manifest.step < config.training.steps:
        raise UserError(
            f"{start.path} holds only weights, so training cannot resume from it exactly. Resume from an earlier "
            f"step with checkpoint.load_step, or start a new {_run_folder_key(options)} with "
            "checkpoint.initial_load_path."
        )
    # The config's exclude_from_loading may have been applied by an earlier job, so the start's list is what counts.
    options = options.model_copy(update={"exclude_from_loading": start.excluded})
    errors = compatibility_errors(
        start.manifest.run, run, options, weights_only=start.weights_only, is_resume=start.is_resume
    )
    refuse(f"{start.path}: {error}" for error in errors)
    for change in _allowed_changes(start.manifest, config, run, weights_only=start.weights_only):
        logger.warning(f"Changed since the checkpoint: {change}.")


def compatibility_errors(
    saved: RunIdentity, now: RunIdentity, options: CheckpointConfig, *, weights_only: bool, is_resume: bool = True
) -> Iterator[str]:
    """A message for each change that makes the saved state invalid."""
    # Any family may start from these weights if they fit. In a resume, another family is probably a forgotten flag.
    resumes_other_family = is_resume and not is_variant_of(now.architecture, saved.architecture)
    if resumes_other_family:
        yield (
            f"model.name was {saved.architecture} and is now {now.architecture}. Set it back, or start a new "
            f"{_run_folder_key(options)} from this checkpoint with checkpoint.initial_load_path."
        )
    for name, before, after in [] if resumes_other_family else _shape_changes(saved, now):
        change = f"model.{name} was {before} and is now {after}."
        if saved_shape(now.architecture, now.shape).change_of(name) != "adjustable":
            yield f"{change} Set it back, or train the new shape in another {_run_folder_key(options)}."
        elif not weights_only:
            yield f"{change} To change it, {_how_to_load_only_weights(options, is_resume=is_resume)}."
    if saved.tokenizer and now.tokenizer and not options.allow_tokenizer_change:
        before, after = saved.tokenizer, now.tokenizer
        if before["fingerprint"] != after["fingerprint"]:
            yield (
                f"The tokenizer changed, from {before['name']} to {after['name']} (compared by content), so token ids "
                "stand for different text. Set model.tokenizer_path back, or add --checkpoint.allow_tokenizer_change."
            )
    if not weights_only and "dataloader" not in options.exclude_from_loading:
        for change in _data_changes(saved, now):
            yield (
                f"{change}, so the saved position in the data is no longer valid. Set it back, or reset the "
                "position with --checkpoint.exclude_from_loading dataloader."
            )


def _shape_changes(saved: RunIdentity, now: RunIdentity) -> list[tuple[str, Any, Any]]:
    """The name, old value and new value of each model size that changed, of those that both families have."""
    after = saved_shape(now.architecture, now.shape).defining_values()
    if saved.architecture in FAMILIES:
        before = saved_shape(saved.architecture, saved.shape).defining_values()
    else:  # a plugin that this run does not import
        shared_sizes = {name: value for name, value in saved.shape.items() if name in now.shape}
        before = saved_shape(now.architecture, now.shape | shared_sizes).defining_values()
    return [(name, before[name], after[name]) for name in before if name in after and before[name] != after[name]]


def _run_folder_key(options: CheckpointConfig) -> str:
    """The key to change, so that a run has no checkpoints to resume from."""
    return "checkpoint.folder" if is_url(options.folder) else "job.dump_folder"


def _how_to_load_only_weights(options: CheckpointConfig, *, is_resume: bool) -> str:
    if not is_resume:
        return "load only the weights: turn checkpoint.initial_load_model_only on"
    advice = f"start a new {_run_folder_key(options)} from these weights with checkpoint.initial_load_path"
    return advice if options.initial_load_model_only else f"{advice}, and checkpoint.initial_load_model_only on"


def _data_changes(saved: RunIdentity, now: RunIdentity) -> Iterator[str]:
    configured_sources = MixHistory.from_json(now.history).current.sources
    yield from dict.fromkeys(MixHistory.from_json(saved.history).resume_errors(configured_sources))
    for key in ("training.seq_len", "debug.seed"):
        if saved.data[key] != now.data[key]:
            yield f"{key} was {saved.data[key]} and is now {now.data[key]}"


def _allowed_changes(manifest: Manifest, config: Config, run: RunIdentity, *, weights_only: bool) -> Iterator[str]:
    if weights_only:
        if manifest.run.architecture != run.architecture:
            yield f"model.name: {manifest.run.architecture} → {run.architecture}; only the weights carry over"
        for name, before, after in _shape_changes(manifest.run, run):
            yield f"model.{name}: {before} → {after}; the weights must adapt to it"
        if values := changed_keys(manifest.config, config).get("model.base_dim"):
            before, after = (value or "unset" for value in values)
            yield f"model.base_dim: {before} → {after}; the learning rates follow it, but the weights are not rescaled"
        return
    if manifest.run.layout != run.layout:
        yield f"the layout: {manifest.run.layout} → {run.layout}; the state is resharded"
    for key, values in changed_keys(manifest.config, config).items():
        effects = [effect for prefix, effect in _LOGGED_CHANGES.items() if key.startswith(prefix)]
        if effects or is_plugin_key(key):
            change = f"{key}: " + " → ".join("unset" if value is None else str(value) for value in values)
            yield f"{change}; {effects[0]}" if effects and effects[0] else change
