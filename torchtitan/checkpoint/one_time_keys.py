"""The keys that request a rollback or a reset of some state, and which configs count as the same request.

A request applies only once, so that it can stay in a command that a scheduler restarts: once that command has written a
checkpoint, it resumes as usual.
"""

from typing import Any

from torchtitan.config.render import changed_keys
from torchtitan.config.schema import KEYS, Config, is_plugin_key

ONE_TIME_KEYS = ("checkpoint.load_step", "checkpoint.exclude_from_loading", "checkpoint.branch")
# Changing a key with one of these prefixes makes the request a new one, which applies again...
_TRAINING_KEYS = ("model.", "optimizer.", "lr_scheduler.", "training.", "debug.seed")
# ...except for these, which only set how long or how efficiently the same training runs.
_EXECUTION_KEYS = (
    "model.print_after_conversion",
    "optimizer.implementation",
    "optimizer.early_step_in_backward",
    "training.steps",
    "training.max_tokens",
    "training.epochs",
    "training.local_batch_size",
    "training.max_skipped_steps",
    "training.loss_chunk_tokens",
    "training.enable_cpu_offload",
    "training.data_cache_path",
    "training.dataloader.",
    "training.gc_",
)


def without_one_time_keys(config: Config) -> Config:
    """The config to write to config.toml, which other runs may extend. A checkpoint's manifest keeps these keys."""
    return config.with_values({key: KEYS[key].default for key in ONE_TIME_KEYS})


def is_same_request(saved_config: dict[str, Any], config: Config) -> bool:
    changed = changed_keys(saved_config, config)
    if config.model.flavor == "auto":  # the name comes from config.json, which is read after the start is chosen
        changed.pop("model.name", None)
    return not any(map(_change_makes_new_request, changed))


def _change_makes_new_request(key: str) -> bool:
    if is_plugin_key(key):
        return True
    return key.startswith(ONE_TIME_KEYS + _TRAINING_KEYS) and not key.startswith(_EXECUTION_KEYS)
