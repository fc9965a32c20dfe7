"""Checks across keys: combinations that are refused, and keys that the user set but that have no effect."""

import itertools
import json
import math
import re
import reprlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from torchtitan.config.parsing import why_not_a_path
from torchtitan.config.routes import ROUTE_TRAITS, RouteTraits
from torchtitan.config.schema import KEYS, OPTIMIZERS, Config, DatasetConfig
from torchtitan.config.sections import registered_keys
from torchtitan.errors import did_you_mean
from torchtitan.utils.files import is_unicode
from torchtitan.utils.remote.credentials import HAS_CREDENTIALS, has_credentials
from torchtitan.utils.remote.url import URL_PREFIX, is_url

if TYPE_CHECKING:
    from torchtitan.config.layout import Layout

RESTARTABLE_STATE = ("optimizer", "lr_scheduler", "dataloader", "train_state")  # for checkpoint.exclude_from_loading
DATASET_KEYS = tuple(f"training.{name}" for name in DatasetConfig.model_fields)
_URL_KEYS = ("checkpoint.folder", "checkpoint.initial_load_path")
_PATH_KEY = re.compile(r".*[._](folder|path|file|file_prefix|csv|template)|experimental\.custom_import")


# Combinations that are refused


def conflicts(config: Config) -> Iterator[str]:
    """Yields an error message for each problem that the schema cannot find in a single key."""
    yield from _data_conflicts(config)
    yield from _batch_schedule_conflicts(config)
    yield from _checkpoint_conflicts(config)
    yield from _norm_conflicts(config)
    yield from _path_problems(config)
    if not config.experimental.custom_import:  # a plugin may register more names, so the plan checks them later
        yield from unregistered_names(config)
    if config.model.flavor == "auto" and not config.model.hf_assets_path:
        yield 'model.flavor = "auto" takes the shape from config.json in model.hf_assets_path, which is not set.'
    for name in ("training.global_batch_size", "parallelism.data_parallel_shard_degree", "validation.steps"):
        if config.value_of(name) == 0:
            yield f"{name} should be positive, or -1, not 0."
    yield from _unknown_items(config, "compile.components", ("model", "loss", "optimizer"))
    yield from _unknown_items(config, "model.converters", ("quantize.linear.float8",))
    profiling = config.profiling
    if profiling.enable_profiling and profiling.profile_freq < profiling.profiler_active + profiling.profiler_warmup:
        yield "profiling.profile_freq must be at least profiler_warmup + profiler_active."
    if not config.compile.compiles("model"):
        if config.parallelism.enable_async_tensor_parallel:
            yield "parallelism.enable_async_tensor_parallel needs a compiled model: add --compile.enable."
        if config.activation_checkpoint.mode == "memory_budget":
            yield 'activation_checkpoint.mode = "memory_budget" needs a compiled model: add --compile.enable.'
    for name in (*KEYS, *registered_keys(), *(f"model.{leaf}" for leaf in config.model.family_values)):
        value = config.value_of(name)
        has_nul = isinstance(value, str) and "\0" in value
        if has_nul or not is_unicode(json.dumps(value, ensure_ascii=False, default=dict)):
            yield f"{name} holds a NUL or bytes that are not UTF-8: {reprlib.repr(value)}."


def unregistered_names(config: Config) -> Iterator[str]:
    """Checks the optimizer's and the clipping route's names, and what the route supports. Import plugins first."""
    optimizer = config.optimizer
    route = optimizer.early_step_clipping
    names = [
        ("optimizer.early_step_clipping", route, list(ROUTE_TRAITS)),
        ("optimizer.name", optimizer.name, OPTIMIZERS),
        *(("optimizer.param_groups: name", group.name, OPTIMIZERS) for group in optimizer.param_groups if group.name),
    ]
    for key, name, known in names:
        if name not in known:
            yield f"{key} takes {', '.join(known)}, not {name!r}.{did_you_mean(name, known)}"
    traits = ROUTE_TRAITS.get(route)
    if config.training.spike_sigma and optimizer.early_step_in_backward and traits and not traits.can_skip_step:
        alternatives = " or ".join(name for name, other in ROUTE_TRAITS.items() if other.can_skip_step)
        yield (
            f"training.spike_sigma skips a whole step, but the route {route} cannot undo the updates that it has made "
            f"during backward. Set optimizer.early_step_clipping to {alternatives}."
        )


def _norm_conflicts(config: Config) -> Iterator[str]:
    """Refuses a norm_type only if it would overflow even for a tiny model: 1,000 gradient elements of 1e-7."""
    training, optimizer = config.training, config.optimizer
    traits = ROUTE_TRAITS.get(optimizer.early_step_clipping, RouteTraits())
    scales_by_norm = training.max_norm and (traits.scales_by_norm or not optimizer.early_step_in_backward)
    # The norm is a float64 (up to 1e308), but the clip coefficient is a float32 (down to 1e-38).
    log10_limit = 38 + math.log10(max(1, training.max_norm)) if scales_by_norm else 308
    log10_norm = 3 / training.norm_type - 7
    if log10_norm > log10_limit:
        yield (
            f"training.norm_type = {training.norm_type:g} is too small: the norm of n gradients grows as "
            "n^(1/norm_type), and would overflow. The usual value is 2."
        )


def _unknown_items(config: Config, name: str, choices: tuple[str, ...]) -> Iterator[str]:
    for item in config.value_of(name):
        if item not in choices:
            yield f"{name} takes {', '.join(choices)}, not {item!r}.{did_you_mean(item, choices)}"


def _dataset_sections(config: Config) -> dict[str, DatasetConfig]:
    sources = {f"training.sources.{index}": source for index, source in enumerate(config.training.sources)}
    return {"training": config.training, "validation": config.validation, **sources}


def _data_conflicts(config: Config) -> Iterator[str]:
    for section, data in _dataset_sections(config).items():
        if (data.dataset_subset or data.dataset_split) and not data.is_streamed:
            yield f"{section}.dataset_subset and dataset_split are for streamed datasets, not for {data.dataset}."
        if data.dataset == "local" and not data.dataset_path:
            yield f'{section}.dataset = "local" needs {section}.dataset_path: a file, folder or glob.'
        if data.dataset == "builtin" and data.dataset_path:
            yield f'{section}.dataset_path is set but {section}.dataset is "builtin". Add --{section}.dataset local.'
    training, validation = config.training, config.validation
    if training.sources and (keys := ", ".join(filter(config.sets, DATASET_KEYS))):
        yield f"training.sources replaces the single dataset. Move {keys} into a table of the sources, or drop them."
    if training.epochs and (training.has_stream or len(training.datasets) > 1):
        yield "training.epochs needs one local source, not a stream or a mix. Use training.max_tokens."
    if validation.held_out_share and validation.dataset != "builtin":
        yield "Set validation.held_out_share or validation.dataset, not both."
    if validation.held_out_share and training.has_stream:
        yield "A stream has no known end to hold out. Use validation.dataset instead of held_out_share."


def _batch_schedule_conflicts(config: Config) -> Iterator[str]:
    starts = [entry.tokens for entry in config.training.batch_schedule]
    if starts and config.sets("training.global_batch_size"):
        yield "training.batch_schedule takes the place of training.global_batch_size. Keep one."
    if starts and 0 not in starts:
        yield "training.batch_schedule needs an entry with tokens = 0, which gives the first steps their batch size."
    for earlier, later in itertools.pairwise(starts):
        if later == earlier:
            yield f"training.batch_schedule has two entries with tokens = {later:,}. Keep one."
        elif later < earlier:
            yield f"training.batch_schedule must be in order of tokens, but {later:,} comes after {earlier:,}."


def _path_problems(config: Config) -> Iterator[str]:
    for name in filter(_PATH_KEY.fullmatch, KEYS):
        value = config.value_of(name)
        if name in _URL_KEYS and is_url(value or ""):
            if has_credentials(value):
                yield f"{name} {HAS_CREDENTIALS}"
        elif isinstance(value, str) and not name.endswith(".dataset_path") and (problem := why_not_a_path(value)):
            yield f"{name} {problem}"
    for section, data in _dataset_sections(config).items():  # streams and token files may be at a URL
        path = data.dataset_path or ""
        is_in_bucket = (url := URL_PREFIX.match(path)) and not url[0].startswith("http") and "::" not in url[0]
        if data.dataset == "local" and has_credentials(path):
            yield f"{section}.dataset_path {HAS_CREDENTIALS}"
        elif data.dataset == "local" and not is_in_bucket and (problem := why_not_a_path(path)):
            if url:
                problem += f' To stream it, set {section}.dataset to "hf:json" or "hf:parquet".'
            yield f"{section}.dataset_path {problem}"


def _checkpoint_conflicts(config: Config) -> Iterator[str]:
    checkpoint = config.checkpoint
    yield from _unknown_items(config, "checkpoint.exclude_from_loading", RESTARTABLE_STATE)
    if checkpoint.keep_latest_k == 1:
        yield "checkpoint.keep_latest_k = 1 leaves nothing to fall back on. Keep at least 2, or 0 for all."
    if checkpoint.initial_load_in_hf and not (checkpoint.initial_load_path or config.model.hf_assets_path):
        yield "checkpoint.initial_load_in_hf needs checkpoint.initial_load_path or model.hf_assets_path."
    if checkpoint.initial_load_in_hf and not checkpoint.initial_load_model_only:
        yield "A Hugging Face folder holds only weights: leave checkpoint.initial_load_model_only on."
    if checkpoint.initial_load_in_hf and is_url(checkpoint.initial_load_path or ""):
        yield "checkpoint.initial_load_in_hf cannot read a URL. Download the folder to each node, or give a hub name."
    if checkpoint.last_save_in_hf and is_url(checkpoint.folder):
        yield "checkpoint.last_save_in_hf cannot write to a URL. Run `torchtitan export` on the last step instead."
    if checkpoint.create_seed_checkpoint and checkpoint.load_only:
        yield "checkpoint.create_seed_checkpoint writes a checkpoint, which checkpoint.load_only forbids. Drop one."
    for name in ("load_step", "load_only", "create_seed_checkpoint", "last_save_in_hf"):
        if not checkpoint.enable and config.sets(f"checkpoint.{name}"):
            yield f"checkpoint.{name} needs --checkpoint.enable."
    if config.rollback.max_attempts and not checkpoint.saves:
        yield "rollback.max_attempts needs checkpoints to roll back to: set checkpoint.enable, without load_only."


# Keys that have no effect


class _Needs(NamedTuple):
    """The keys of `section` that match `globs` have an effect only if `is_met`."""

    requirement: str  # completes the sentence "No effect without ..."
    is_met: object
    section: str
    globs: str  # separated by spaces


def idle_options(config: Config, layout: "Layout", device_type: str) -> Iterator[str]:
    """Yields a warning for each unmet requirement of the keys that are set. A key is listed only under its first."""
    remaining = [name for name in KEYS if config.sets(name)]
    for needs in (*_parallelism_needs(config, layout, device_type), *_step_needs(config), *_io_needs(config)):
        patterns = [f"{needs.section}.{glob}" for glob in needs.globs.split()]
        keys = [name for name in remaining if any(fnmatchcase(name, pattern) for pattern in patterns)]
        if keys and not needs.is_met:
            remaining = [name for name in remaining if name not in keys]
            yield f"No effect without {needs.requirement}: {', '.join(keys)}."


def _parallelism_needs(config: Config, layout: "Layout", device_type: str) -> Iterator[_Needs]:
    options, section = config.parallelism, "parallelism"
    has_custom_schedule = options.pipeline_parallel_schedule_csv
    has_manual_stages = options.module_fqns_per_model_part or options.pipeline_parallel_split_points
    uses_allgather = options.context_parallel_rotate_method == "allgather"
    on_gpu = device_type == "cuda"
    yield _Needs("a pipeline", layout.pipeline > 1, section, "pipeline_* module_fqns_*")
    yield _Needs("an empty pipeline_parallel_schedule_csv", not has_custom_schedule, section, "*_schedule")
    yield _Needs("automatic stages", not has_manual_stages, section, "*_less_layers")
    yield _Needs("context parallelism", layout.context > 1, section, "context_*")
    yield _Needs("allgather, as alltoall is always balanced", uses_allgather, section, "*_load_balancer")
    yield _Needs("tensor parallelism", layout.tensor > 1, section, "disable_loss_parallel enable_async_*")
    yield _Needs("FSDP", layout.needs_fsdp(config.training, device_type), section, "fsdp_*")
    yield _Needs("several GPUs", on_gpu and layout.world_size > 1, "comm", "*trace*")
    yield _Needs("a GPU", on_gpu, "*", "pin_memory enable_memory_snapshot")


def _step_needs(config: Config) -> Iterator[_Needs]:
    in_backward = config.optimizer.early_step_in_backward
    yield _Needs("optimizer.early_step_in_backward", in_backward, "optimizer", "early_step_clipping")
    route_in_use = ROUTE_TRAITS.get(config.optimizer.early_step_clipping) if in_backward else None
    for name, traits in ROUTE_TRAITS.items():
        for key in traits.own_keys:
            yield _Needs(f"the clipping route {name}", route_in_use and key in route_in_use.own_keys, "optimizer", key)

    options, section = config.activation_checkpoint, "activation_checkpoint"
    # early_stop is left out of the first line, because the config.toml files of earlier releases set it to false.
    yield _Needs(
        "activation checkpointing", options.mode != "none", section, "*_ac_* per_op_* *_budget *_state *_check debug"
    )
    yield _Needs("mode selective", options.mode == "selective", section, "selective_*")
    yield _Needs("selective_ac_option op", options.by_operation, section, "per_op_*")
    yield _Needs("mode memory_budget", options.mode == "memory_budget", section, "memory_budget")
    yield _Needs(
        "mode full or selective", options.mode != "memory_budget", section, "early_stop *_rng_state *_check debug"
    )

    yield _Needs("model.converters", config.model.converters, "quantize", "*")
    yield _Needs("compile.enable", config.compile.enable, "compile", "*")
    yield _Needs("debug.deterministic", config.debug.deterministic, "debug", "deterministic_warn_only")


def _io_needs(config: Config) -> Iterator[_Needs]:
    validation = config.validation
    # held_out_share and dataset_path are not listed: they exclude data from training even when validation is off.
    validation_keys = "dataset dataset_s* dataloader* text_field token_dtype steps"
    if not validation.tasks:
        validation_keys += " freq seq_len local_*"
    elif validation.task_freq:
        validation_keys += " freq"
    yield _Needs("validation.enable", validation.enable, "validation", validation_keys)
    yield _Needs("validation.tasks", validation.tasks, "validation", "tasks_path task_*")
    yield _Needs("a separate validation dataset", not validation.held_out_share, "validation", "text_field token_dtype")
    yield _Needs("a stream", config.training.has_stream, "training", "stream_*")
    for section in ("training.dataloader", "validation.dataloader"):
        has_workers = config.value_of(section).num_workers
        yield _Needs("dataloader workers", has_workers, section, "persistent_workers prefetch_factor")

    options, section = config.checkpoint, "checkpoint"
    rolls_back_or_resets = options.load_step >= 0 or options.exclude_from_loading
    has_final_export = options.last_save_model_only or options.last_save_in_hf
    saving_keys = "interval* keep_* lease_* async_mode last_*"
    yield _Needs("checkpoint.enable", options.enable, section, f"{saving_keys} enable_*")
    yield _Needs("saving, which checkpoint.load_only turns off", options.saves, section, saving_keys)
    yield _Needs("a URL as checkpoint.folder", is_url(options.folder), section, "lease_seconds")
    yield _Needs("checkpoint.load_step or exclude_from_loading", rolls_back_or_resets, section, "branch")
    yield _Needs("checkpoint.last_save_model_only or last_save_in_hf", has_final_export, section, "export_dtype")
    yield _Needs("checkpoint.initial_load_path", options.initial_load_path, section, "initial_load_model_only")
    loads_weights = options.initial_load_path or options.initial_load_in_hf
    yield _Needs("checkpoint.initial_load_path or initial_load_in_hf", loads_weights, section, "initialize_missing")
    yield _Needs("rollback.max_attempts", config.rollback.max_attempts, "rollback", "*")
    yield _Needs("validation.enable or checkpoint.enable", validation.enable or options.enable, "ema", "*")
    yield _Needs("validation.enable, as checkpoint.load_only is on", validation.enable or options.saves, "ema", "*")

    writes_traces = config.profiling.enable_profiling
    writes_snapshots = config.profiling.enable_memory_snapshot
    yield _Needs("metrics.enable_tensorboard", config.metrics.enable_tensorboard, "metrics", "save_*")
    yield _Needs("profiling.enable_profiling", writes_traces, "profiling", "profiler_* save_traces_folder")
    yield _Needs("profiling.enable_memory_snapshot", writes_snapshots, "profiling", "save_memory_*")
    yield _Needs("profiling", writes_traces or writes_snapshots, "profiling", "profile_freq")
