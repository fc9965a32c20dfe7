"""Upstream torchtitan's spellings, from January 2025 to v0.2.2, and its keys for features that we lack."""

from collections.abc import Callable
from typing import Any

from torchtitan.config.fields import Key
from torchtitan.config.schema import KEYS

# These two depend on other keys, so the manager settles them once all files and flags are read.
MICROBATCH_COUNT, INTERVAL_TYPE = "parallelism.pipeline_parallel_microbatches", "checkpoint.interval_type"
FLOAT8 = "quantize.linear.float8"


def _moved(old_section: str, new_section: str, *starts: str) -> dict[str, str]:
    names = (*KEYS, *UNSUPPORTED, MICROBATCH_COUNT)
    moved = [name for name in names if name.startswith(tuple(f"{new_section}.{start}" for start in starts))]
    return {old_section + name.removeprefix(new_section): name for name in moved}


# For each feature that we lack, its keys with the values at which they do nothing.
_LACKING: dict[str, dict[str, tuple[Any, ...]]] = {
    "upstream's other ways to split, send and route experts": {
        "parallelism.expert_tensor_parallel_degree": (1,),
        "parallelism.expert_parallel_comm_backend": ("standard",),
        "parallelism.pipeline_parallel_expert_parallel_overlap": (True, False),
        "debug.moe_force_load_balance": (False,),
    },
    "quantized experts": {
        "quantize.grouped_mm.float8.fqns": ([],),
        "quantize.grouped_mm.mx.fqns": ([],),
        "quantize.grouped_mm.mx.recipe_name": ("mxfp8",),
    },
    "torchft; restart with torchrun and resume from a checkpoint": {
        "fault_tolerance.enable": (False,),
        "fault_tolerance.process_group": ("gloo",),
        "fault_tolerance.process_group_timeout_ms": (10_000,),
        "fault_tolerance.replica_id": (0,),
        "fault_tolerance.group_size": (0,),
        "fault_tolerance.min_replica_size": (1,),
        "fault_tolerance.semi_sync_method": ("",),
        "fault_tolerance.sync_steps": (5,),
        "fault_tolerance.should_quantize": (False,),
        "fault_tolerance.fragment_sync_delay": (0,),
        "fault_tolerance.fragment_update_alpha": (0.0,),
        "checkpoint.enable_ft_dataloader_checkpoints": (True, False),
    },
    "MX formats": {
        "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice": ("triton",),
        "quantize.linear.mx.use_fp8_dim1_cast_triton_kernel": (True,),
        "quantize.linear.mx.recipe_name": ("mxfp8_cublas", "mxfp8"),
        "quantize.linear.mx.filter_fqns": (["output"], []),
    },
    "this float8 option": {
        **{f"{FLOAT8}.scaling_type_{part}": ("dynamic",) for part in ("input", "weight", "grad_output")},
        f"{FLOAT8}.force_recompute_fp8_weight_in_bwd": (False,),
    },
    "estimating within training; use `torchtitan estimate`": {
        "memory_estimation.enable": (False,),
        "memory_estimation.disable_fake_mode": (False,),
    },
    "this way to add keys; use register_config in experimental.custom_import": {"job.custom_config_module": ("",)},
    "other norms than RMSNorm": {"model.norm_type": ("rmsnorm", "fused_rmsnorm")},
    "compiled autograd": {"parallelism.enable_compiled_autograd": (False,)},
    "quantized weights": {"checkpoint.initial_load_in_hf_quantized": (False,)},
    "this plot": {"activation_checkpoint.visualize_memory_budget_pareto": (False,)},
    "upstream's test runner": {"job.use_for_integration_test": (False, True)},
}
UNSUPPORTED = {name: (feature, idle) for feature, keys in _LACKING.items() for name, idle in keys.items()}

RENAMED = {
    "job.print_args": "job.print_config",
    "training.batch_size": "training.local_batch_size",
    "training.warmup_steps": "lr_scheduler.warmup_steps",
    "training.compile": "compile.enable",
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "validation.enabled": "validation.enable",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
    **{f"{kind}.moe_fqns_prototype": f"quantize.grouped_mm.{kind}.fqns" for kind in ("float8", "mx")},
    "memory_estimation.enabled": "memory_estimation.enable",
    "experimental.custom_args_module": "job.custom_config_module",
    **_moved("training", "parallelism", "data_parallel_", "tensor_parallel_", "disable_loss_", "fsdp_"),
    **_moved("experimental", "parallelism", "pipeline_parallel_", "context_parallel_", "enable_"),
    **_moved("float8", FLOAT8, ""),
    **_moved("mx", "quantize.linear.mx", ""),
    **_moved("quantize.dense", "quantize.linear", ""),
    **_moved("quantize.moe", "quantize.grouped_mm", ""),
}

# Booleans that became another key's value.
CONVERTED: dict[str, tuple[str, Callable[[bool], Any]]] = {
    "metrics.rank_0_only": ("metrics.save_for_all_ranks", lambda only: not only),
    "optimizer.fused": ("optimizer.implementation", lambda fused: "fused" if fused else "foreach"),
    "float8.enable_float8_linear": ("model.converters", lambda enabled: [FLOAT8] * enabled),
}

RENAMED_VALUES = {
    "model.name": {"llama": "llama3"},
    "model.converters": {"float8": FLOAT8, "quantize.dense.float8": FLOAT8},
    "training.dataset": {"c4_mini": "c4_test"},
}
SCHEDULES_FOR_FILES = ("PipelineScheduleMulti", "PipelineScheduleSingle", "_PipelineScheduleRuntime")
MASKED_FLAVORS = {
    "debugmodel_flex_attn": "debugmodel",
    "debugmodel_varlen_attn": "debugmodel",
    "8B_flex": "8B",
    "8B_varlen": "8B",
}


def _key_like(name: str, example: Any) -> Key:
    return Key(name, list[str] if isinstance(example, list) else type(example), False, example, "")


OLDER_KEYS = {
    **{name: _key_like(name, idle[0]) for name, (_, idle) in UNSUPPORTED.items()},
    **{name: _key_like(name, False) for name in CONVERTED},
    MICROBATCH_COUNT: Key(MICROBATCH_COUNT, int, True, None, ""),
    INTERVAL_TYPE: _key_like(INTERVAL_TYPE, "steps"),
}
