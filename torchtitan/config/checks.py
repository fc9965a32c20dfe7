"""Combinations of keys that cannot work, and keys that have no effect where they stand."""

from collections.abc import Iterator

from torchtitan.config.schema import CLIPPING_ROUTES, KEYS, Config, DatasetConfig
from torchtitan.errors import did_you_mean

RESTARTABLE_STATE = ("optimizer", "lr_scheduler", "dataloader", "train_state")
_VALIDATION_ONLY = ("data", "text", "freq", "steps", "seq", "local")  # a held-out share is kept out regardless


def conflicts(config: Config) -> Iterator[str]:
    yield from _data_conflicts(config)
    yield from _checkpoint_conflicts(config)
    if not config.experimental.custom_import:  # which may register more
        yield from unknown_route(config)
    if config.model.flavor == "auto" and not config.model.hf_assets_path:
        yield 'model.flavor = "auto" takes the shape from config.json in model.hf_assets_path, which is not set.'
    for name in ("training.global_batch_size", "parallelism.data_parallel_shard_degree", "validation.steps"):
        if config.value_of(name) == 0:
            yield f"{name} should be positive, or -1, not 0."
    yield from _unknown_items(config, "compile.components", ("model", "loss"))
    yield from _unknown_items(config, "model.converters", ("quantize.linear.float8",))
    profiling, compiles_model = config.profiling, config.compile.compiles("model")
    if profiling.enable_profiling and profiling.profile_freq < profiling.profiler_active + profiling.profiler_warmup:
        yield "profiling.profile_freq must be at least profiler_warmup + profiler_active."
    if config.parallelism.enable_async_tensor_parallel and not compiles_model:
        yield "parallelism.enable_async_tensor_parallel is the compiler's work: add --compile.enable."
    if config.activation_checkpoint.mode == "memory_budget" and not compiles_model:
        yield 'activation_checkpoint.mode = "memory_budget" is the compiler\'s work: add --compile.enable.'
    for name in KEYS:
        value = config.value_of(name)
        if isinstance(value, str) and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
            yield f"{name} holds a NUL or bytes that are not UTF-8: {value!r}."


def unknown_route(config: Config) -> Iterator[str]:
    if (route := config.optimizer.early_step_clipping) not in CLIPPING_ROUTES:
        hint = did_you_mean(route, CLIPPING_ROUTES)
        yield f"optimizer.early_step_clipping takes {', '.join(CLIPPING_ROUTES)}, not {route!r}.{hint}"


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
    if training.sources and any(_changed(config, f"training.{name}") for name in DatasetConfig.model_fields):
        yield "training.sources replaces training.dataset and its keys. Put them into a table of the sources."
    if validation.held_out_share and validation.dataset != "builtin":
        yield "Set validation.held_out_share or validation.dataset, not both."
    if validation.held_out_share and any(data.is_streamed for data in training.datasets):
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
    if checkpoint.last_save_in_hf and config.model.name != "llama3":
        yield f"checkpoint.last_save_in_hf can write only a Llama, not {config.model.name}."
    if checkpoint.create_seed_checkpoint and checkpoint.load_only:
        yield "checkpoint.create_seed_checkpoint saves, and checkpoint.load_only forbids that. Drop one."
    for name in ("load_step", "load_only", "create_seed_checkpoint", "last_save_in_hf"):
        if not checkpoint.enable and _changed(config, f"checkpoint.{name}"):
            yield f"checkpoint.{name} needs --checkpoint.enable."


def _changed(config: Config, name: str) -> bool:
    return bool(config.value_of(name) != KEYS[name].default)


def idle_options(config: Config) -> Iterator[str]:
    """One line for each group of keys that the user set, but that another key leaves without effect."""
    optimizer, parallelism, checkpoint = config.optimizer, config.parallelism, config.checkpoint
    route = optimizer.early_step_clipping if optimizer.early_step_in_backward else None
    recompute = config.activation_checkpoint
    # What must hold, its description, and the starts of the names of the keys that depend on it.
    # A name that ends in a space stands for that key alone.
    switches: list[tuple[object, str, tuple[str, ...]]] = [
        (route, "optimizer.early_step_in_backward", ("optimizer.early_step_clipping",)),
        (route == "value", "the clipping route value", ("optimizer.clip_value",)),
        (route == "median", "the clipping route median", ("optimizer.clip_window",)),
        (route == "adaptive", "the clipping route adaptive", ("optimizer.clip_warmup",)),
        (
            parallelism.pipeline_parallel_degree > 1,
            "a pipeline",
            ("parallelism.pipeline_parallel_", "parallelism.module_fqns"),
        ),
        (
            not parallelism.pipeline_parallel_schedule_csv,
            "an empty pipeline_parallel_schedule_csv",
            ("parallelism.pipeline_parallel_schedule ",),
        ),
        (parallelism.context_parallel_degree > 1, "context parallelism", ("parallelism.context_parallel_",)),
        (
            parallelism.context_parallel_rotate_method == "allgather",
            "allgather, as alltoall is always balanced",
            ("parallelism.context_parallel_load",),
        ),
        (
            parallelism.tensor_parallel_degree > 1,
            "tensor parallelism",
            ("parallelism.disable_loss", "parallelism.enable_async"),
        ),
        (recompute.mode != "none", "activation checkpointing", ("activation_checkpoint.",)),
        (recompute.mode in ("none", "selective"), "mode selective", ("activation_checkpoint.selective",)),
        (recompute.mode in ("none", "memory_budget"), "mode memory_budget", ("activation_checkpoint.memory",)),
        (config.validation.enable, "validation.enable", tuple(f"validation.{start}" for start in _VALIDATION_ONLY)),
        (any(data.is_streamed for data in config.training.datasets), "a stream", ("training.stream_",)),
        (config.model.converters, "model.converters", ("quantize.",)),
        (config.profiling.enable_profiling, "profiling.enable_profiling", ("profiling.profiler", "profiling.save_t")),
        (config.compile.enable, "compile.enable", ("compile.",)),
        (
            checkpoint.enable,
            "checkpoint.enable",
            tuple(f"checkpoint.{start}" for start in ("folder", "interval", "keep", "async", "enable_", "last")),
        ),
        (
            checkpoint.last_save_model_only or checkpoint.last_save_in_hf,
            "checkpoint.last_save_model_only or last_save_in_hf",
            ("checkpoint.export_dtype",),
        ),
        (config.metrics.enable_tensorboard, "metrics.enable_tensorboard", ("metrics.save_",)),
        (config.debug.deterministic, "debug.deterministic", ("debug.deterministic_warn",)),
        (
            config.training.dataloader.num_workers,
            "loader workers",
            ("training.dataloader.persistent", "training.dataloader.prefetch"),
        ),
    ]
    for is_on, switch, starts in switches:
        idle = [name for name in KEYS if not is_on and f"{name} ".startswith(starts) and _changed(config, name)]
        if idle:
            yield f"No effect without {switch}: {', '.join(idle)}."
