"""checkpoint.load_step and exclude_from_loading apply once. This tells whether they have been applied."""

from typing import Any

from torchtitan.config.schema import KEYS, CheckpointConfig
from torchtitan.config.settings import flatten

_REQUEST = ("checkpoint.load_step", "checkpoint.exclude_from_loading", "checkpoint.branch")
_TRAINING = ("model.", "optimizer.", "lr_scheduler.", "training.", "debug.seed")
# These say how long or in what way the same training is carried out, so a restart may change them.
_EXECUTION = (
    "model.print_after_conversion",
    "optimizer.implementation",
    "optimizer.early_step_in_backward",
    "training.steps",
    "training.local_batch_size",
    "training.max_skipped_steps",
    "training.loss_chunk_tokens",
    "training.enable_cpu_offload",
    "training.data_cache_path",
    "training.dataloader.",
    "training.gc_",
)


def has_request(options: CheckpointConfig) -> bool:
    return options.load_step >= 0 or bool(options.exclude_from_loading)


def is_same_request(saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether two configurations, as tables, ask for the same start and the same training after it."""
    before, after = ({setting.name: setting.value for setting in flatten(table, "")} for table in (saved, now))
    return all(
        before.get(name, key.default) == after.get(name, key.default)
        for name, key in KEYS.items()
        if name.startswith(_REQUEST + _TRAINING) and not name.startswith(_EXECUTION)
    )
