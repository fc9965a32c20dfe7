"""Combinations of keys that cannot work."""

import json
import math
import reprlib
from collections.abc import Iterator

from torchtitan.config.paths import path_problems
from torchtitan.config.schema import CLIPPING_ROUTES, KEYS, OPTIMIZERS, Config, DatasetConfig
from torchtitan.config.sections import registered_keys
from torchtitan.errors import did_you_mean
from torchtitan.utils.files import is_unicode

RESTARTABLE_STATE = ("optimizer", "lr_scheduler", "dataloader", "train_state")
DATASET_KEYS = tuple(f"training.{name}" for name in DatasetConfig.model_fields)


def conflicts(config: Config) -> Iterator[str]:
    yield from _data_conflicts(config)
    yield from _checkpoint_conflicts(config)
    yield from _norm_conflicts(config)
    yield from _spike_conflicts(config)
    yield from path_problems(config)
    if not config.experimental.custom_import:  # which may register more
        yield from unregistered_names(config)
    if config.model.flavor == "auto" and not config.model.hf_assets_path:
        yield 'model.flavor = "auto" takes the shape from config.json in model.hf_assets_path, which is not set.'
    for name in ("training.global_batch_size", "parallelism.data_parallel_shard_degree", "validation.steps"):
        if config.value_of(name) == 0:
            yield f"{name} should be positive, or -1, not 0."
    yield from _unknown_items(config, "compile.components", ("model", "loss", "optimizer"))
    yield from _unknown_items(config, "model.converters", ("quantize.linear.float8",))
    profiling, compiles_model = config.profiling, config.compile.compiles("model")
    if profiling.enable_profiling and profiling.profile_freq < profiling.profiler_active + profiling.profiler_warmup:
        yield "profiling.profile_freq must be at least profiler_warmup + profiler_active."
    if config.parallelism.enable_async_tensor_parallel and not compiles_model:
        yield "parallelism.enable_async_tensor_parallel is the compiler's work: add --compile.enable."
    if config.activation_checkpoint.mode == "memory_budget" and not compiles_model:
        yield 'activation_checkpoint.mode = "memory_budget" is the compiler\'s work: add --compile.enable.'
    for name in (*KEYS, *registered_keys()):
        value = config.value_of(name)
        has_nul = isinstance(value, str) and "\0" in value
        if has_nul or not is_unicode(json.dumps(value, ensure_ascii=False, default=dict)):
            yield f"{name} holds a NUL or bytes that are not UTF-8: {reprlib.repr(value)}."


def _norm_conflicts(config: Config) -> Iterator[str]:
    """Refuses only what overflows for the smallest model: a thousand gradients of 1e-7."""
    training, optimizer = config.training, config.optimizer
    ignores_norm = optimizer.early_step_in_backward and optimizer.early_step_clipping in ("value", "off")
    # The clip factor is a float32, and the norm a float64.
    most_digits = 38 + math.log10(max(1, training.max_norm)) if training.max_norm and not ignores_norm else 308
    if 3 / training.norm_type - 7 > most_digits:
        yield (
            f"training.norm_type = {training.norm_type:g} is too small: the norm of n gradients grows as "
            "n^(1/norm_type), and would overflow. The usual value is 2."
        )


def _spike_conflicts(config: Config) -> Iterator[str]:
    route = config.optimizer.early_step_clipping
    if config.training.spike_sigma and config.optimizer.early_step_in_backward and route not in ("exact", "deferred"):
        yield (
            f"training.spike_sigma skips a whole step, and the route {route} does not take back the tensors that have "
            "stepped. Set optimizer.early_step_clipping to exact or deferred."
        )


def unregistered_names(config: Config) -> Iterator[str]:
    optimizer = config.optimizer
    named = [
        ("optimizer.early_step_clipping", optimizer.early_step_clipping, CLIPPING_ROUTES),
        ("optimizer.name", optimizer.name, OPTIMIZERS),
        *(("optimizer.param_groups: name", group.name, OPTIMIZERS) for group in optimizer.param_groups if group.name),
    ]
    for key, name, known in named:
        if name not in known:
            yield f"{key} takes {', '.join(known)}, not {name!r}.{did_you_mean(name, known)}"


def _unknown_items(config: Config, name: str, choices: tuple[str, ...]) -> Iterator[str]:
    for item in config.value_of(name):
        if item not in choices:
            yield f"{name} takes {', '.join(choices)}, not {item!r}.{did_you_mean(item, choices)}"


def _data_conflicts(config: Config) -> Iterator[str]:
    training, validation = config.training, config.validation
    yield from _dataset_conflicts("training", training)
    yield from _dataset_conflicts("validation", validation)
    for index, source in enumerate(training.sources):
        yield from _dataset_conflicts(f"training.sources.{index}", source)
    if training.sources and (single := ", ".join(filter(config.sets, DATASET_KEYS))):
        yield f"training.sources replaces the single dataset. Move {single} into a table of the sources, or drop them."
    if training.epochs and (training.has_stream or len(training.datasets) > 1):
        yield "training.epochs needs one local source, not a stream or a mix. Use training.max_tokens."
    if validation.held_out_share and validation.dataset != "builtin":
        yield "Set validation.held_out_share or validation.dataset, not both."
    if validation.held_out_share and training.has_stream:
        yield "A stream has no known end to hold out. Use validation.dataset in place of held_out_share."


def _dataset_conflicts(section: str, data: DatasetConfig) -> Iterator[str]:
    if (data.dataset_subset or data.dataset_split) and not data.is_streamed:
        yield f"{section}.dataset_subset and dataset_split are for streamed datasets, not for {data.dataset}."
    if data.dataset == "local" and not data.dataset_path:
        yield f'{section}.dataset = "local" needs {section}.dataset_path: a file, folder or glob.'
    if data.dataset == "builtin" and data.dataset_path:
        yield f'{section}.dataset_path is set but {section}.dataset is "builtin". Add --{section}.dataset local.'


def _checkpoint_conflicts(config: Config) -> Iterator[str]:
    checkpoint = config.checkpoint
    yield from _unknown_items(config, "checkpoint.exclude_from_loading", RESTARTABLE_STATE)
    if checkpoint.keep_latest_k == 1:
        yield "checkpoint.keep_latest_k = 1 leaves nothing to fall back on. Keep at least 2, or 0 for all."
    if checkpoint.initial_load_in_hf and not (checkpoint.initial_load_path or config.model.hf_assets_path):
        yield "checkpoint.initial_load_in_hf needs checkpoint.initial_load_path or model.hf_assets_path."
    if checkpoint.initial_load_in_hf and not checkpoint.initial_load_model_only:
        yield "A Hugging Face folder holds only weights: leave checkpoint.initial_load_model_only on."
    if checkpoint.create_seed_checkpoint and checkpoint.load_only:
        yield "checkpoint.create_seed_checkpoint saves, and checkpoint.load_only forbids that. Drop one."
    for name in ("load_step", "load_only", "create_seed_checkpoint", "last_save_in_hf"):
        if not checkpoint.enable and config.sets(f"checkpoint.{name}"):
            yield f"checkpoint.{name} needs --checkpoint.enable."
