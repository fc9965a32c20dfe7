"""Keys that the user set, but that another key, the layout or the device leaves without effect."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from torchtitan.config.layout import Layout
from torchtitan.config.schema import KEYS, Config

# Whether a condition holds, its description, and the keys that need it: a section, and globs within it.
_Need = tuple[object, str, str, str]


def idle_options(config: Config, layout: Layout, device_type: str) -> Iterator[str]:
    """One line for each condition that does not hold. A key is named under the first that it needs."""
    unnamed = [name for name in KEYS if config.sets(name)]
    needs = (*_parallel_needs(config, layout, device_type), *_step_needs(config), *_input_and_output_needs(config))
    for holds, condition, section, globs in needs:
        idle = [name for name in unnamed if any(fnmatchcase(name, f"{section}.{glob}") for glob in globs.split())]
        if idle and not holds:
            unnamed = [name for name in unnamed if name not in idle]
            yield f"No effect without {condition}: {', '.join(idle)}."


def _parallel_needs(config: Config, layout: Layout, device_type: str) -> Iterator[_Need]:
    options, section, on_gpu = config.parallelism, "parallelism", device_type == "cuda"
    is_cut_by_hand = options.module_fqns_per_model_part or options.pipeline_parallel_split_points
    gathers = options.context_parallel_rotate_method == "allgather"
    yield layout.pipeline > 1, "a pipeline", section, "pipeline_* module_fqns_*"
    yield not options.pipeline_parallel_schedule_csv, "an empty pipeline_parallel_schedule_csv", section, "*_schedule"
    yield not is_cut_by_hand, "automatic stages", section, "*_less_layers"
    yield layout.context > 1, "context parallelism", section, "context_*"
    yield gathers, "allgather, as alltoall is always balanced", section, "*_load_balancer"
    yield layout.tensor > 1, "tensor parallelism", section, "disable_loss_parallel enable_async_*"
    yield layout.needs_fsdp(config.training, device_type), "FSDP", section, "fsdp_*"
    yield on_gpu and layout.world_size > 1, "several GPUs", "comm", "*trace*"
    yield on_gpu, "a GPU", "*", "pin_memory enable_memory_snapshot"


def _step_needs(config: Config) -> Iterator[_Need]:
    optimizer, recompute, section = config.optimizer, config.activation_checkpoint, "activation_checkpoint"
    route = optimizer.early_step_clipping if optimizer.early_step_in_backward else None
    yield route, "optimizer.early_step_in_backward", "optimizer", "early_step_clipping"
    for name, key in (("value", "clip_value"), ("median", "clip_window"), ("adaptive", "clip_warmup")):
        yield route == name, f"the clipping route {name}", "optimizer", key
    # Not early_stop, which the config.toml of every earlier run sets to false.
    yield (
        recompute.mode != "none",
        "activation checkpointing",
        section,
        "*_ac_* per_op_* *_budget *_state *_check debug",
    )
    yield recompute.mode == "selective", "mode selective", section, "selective_*"
    yield recompute.by_operation, "selective_ac_option op", section, "per_op_*"
    yield recompute.mode == "memory_budget", "mode memory_budget", section, "memory_budget"
    yield recompute.mode != "memory_budget", "mode full or selective", section, "early_stop *_rng_state *_check debug"
    yield config.model.converters, "model.converters", "quantize", "*"
    yield config.compile.enable, "compile.enable", "compile", "*"
    yield config.debug.deterministic, "debug.deterministic", "debug", "deterministic_warn_only"


def _input_and_output_needs(config: Config) -> Iterator[_Need]:
    checkpoint, profiling = config.checkpoint, config.profiling
    # A held-out share, and the files of validation.dataset_path, are kept out of training in any case.
    to_validate = "dataset dataset_s* dataloader* text_field token_dtype freq steps seq_len local_*"
    yield config.validation.enable, "validation.enable", "validation", to_validate
    yield not config.validation.held_out_share, "validation data of its own", "validation", "text_field token_dtype"
    yield config.training.has_stream, "a stream", "training", "stream_*"
    for section in ("training.dataloader", "validation.dataloader"):
        yield config.value_of(section).num_workers, "loader workers", section, "persistent_workers prefetch_factor"
    yield checkpoint.enable, "checkpoint.enable", "checkpoint", "interval* keep_* async_mode enable_* last_*"
    yield (
        checkpoint.saves,
        "saving, which checkpoint.load_only turns off",
        "checkpoint",
        "interval* keep_* async_* last_*",
    )
    goes_back = checkpoint.load_step >= 0 or checkpoint.exclude_from_loading
    yield goes_back, "checkpoint.load_step or exclude_from_loading", "checkpoint", "branch"
    saves_for_export = checkpoint.last_save_model_only or checkpoint.last_save_in_hf
    yield saves_for_export, "checkpoint.last_save_model_only or last_save_in_hf", "checkpoint", "export_dtype"
    yield checkpoint.initial_load_path, "checkpoint.initial_load_path", "checkpoint", "initial_load_model_only"
    yield config.metrics.enable_tensorboard, "metrics.enable_tensorboard", "metrics", "save_*"
    yield profiling.enable_profiling, "profiling.enable_profiling", "profiling", "profiler_* save_traces_folder"
    yield profiling.enable_memory_snapshot, "profiling.enable_memory_snapshot", "profiling", "save_memory_*"
    yield profiling.enable_profiling or profiling.enable_memory_snapshot, "profiling", "profiling", "profile_freq"
