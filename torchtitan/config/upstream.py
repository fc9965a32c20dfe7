"""Accepts upstream torchtitan's config files, from January 2025 to v0.2.2.

The tables list the keys and values that upstream has renamed, and its keys for features that we do not support.
`Translator` applies them to a user's settings.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchtitan.config.fields import Key
from torchtitan.config.parsing import Setting, typed_value
from torchtitan.config.schema import KEYS

# The meaning of these two depends on other keys, so they are translated after all files and flags have been read.
_MICROBATCH_COUNT = "parallelism.pipeline_parallel_microbatches"
_INTERVAL_TYPE = "checkpoint.interval_type"

_MICROBATCH_SIZE = "parallelism.pipeline_parallel_microbatch_size"
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_FLOAT8 = "quantize.linear.float8"
# Upstream reads these only with a converter that model.converters refuses, so no value of theirs has an effect.
_GROUPED_MM_FQNS = ("quantize.grouped_mm.float8.fqns", "quantize.grouped_mm.mx.fqns")
_NEVER = 2**62  # a checkpoint interval that no run reaches

# For each unsupported feature: its keys, each with the values that are accepted because they have no effect.
_UNSUPPORTED_FEATURES: dict[str, dict[str, tuple[Any, ...]]] = {
    "expert tensor parallelism, and upstream's other MoE options": {
        "parallelism.expert_tensor_parallel_degree": (1,),
        "parallelism.expert_parallel_comm_backend": ("standard",),
        "parallelism.pipeline_parallel_expert_parallel_overlap": (True, False),
        "debug.moe_force_load_balance": (False,),
    },
    "quantized experts": {"quantize.grouped_mm.mx.recipe_name": ("mxfp8",)},
    "quantized experts; other lists give a warning, as only a converter would use them": dict.fromkeys(
        _GROUPED_MM_FQNS, ([],)
    ),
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
        **{f"{_FLOAT8}.scaling_type_{part}": ("dynamic",) for part in ("input", "weight", "grad_output")},
        f"{_FLOAT8}.force_recompute_fp8_weight_in_bwd": (False,),
    },
    "memory estimation during training; use `torchtitan estimate`": {
        "memory_estimation.enable": (False,),
        "memory_estimation.disable_fake_mode": (False,),
    },
    "custom config modules; use register_config in experimental.custom_import": {"job.custom_config_module": ("",)},
    "norms other than RMSNorm": {"model.norm_type": ("rmsnorm", "fused_rmsnorm")},
    "compiled autograd": {"parallelism.enable_compiled_autograd": (False,)},
    "quantized weights": {"checkpoint.initial_load_in_hf_quantized": (False,)},
    "the memory budget's Pareto plot": {"activation_checkpoint.visualize_memory_budget_pareto": (False,)},
    "upstream's test runner": {"job.use_for_integration_test": (False, True)},
}
UNSUPPORTED = {
    name: (feature, accepted) for feature, keys in _UNSUPPORTED_FEATURES.items() for name, accepted in keys.items()
}


def _moved(old_section: str, new_section: str, *prefixes: str) -> dict[str, str]:
    """Maps old names to new for the keys of `new_section` that start with one of the prefixes."""
    names = (*KEYS, *UNSUPPORTED, _MICROBATCH_COUNT)
    moved = [name for name in names if name.startswith(tuple(f"{new_section}.{prefix}" for prefix in prefixes))]
    return {old_section + name.removeprefix(new_section): name for name in moved}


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
    **_moved("float8", _FLOAT8, ""),
    **_moved("mx", "quantize.linear.mx", ""),
    **_moved("quantize.dense", "quantize.linear", ""),
    **_moved("quantize.moe", "quantize.grouped_mm", ""),
}

# Boolean keys that were replaced by another key, each with the function that gives that key's value.
CONVERTED: dict[str, tuple[str, Callable[[bool], Any]]] = {
    "metrics.rank_0_only": ("metrics.save_for_all_ranks", lambda only: not only),
    "optimizer.fused": ("optimizer.implementation", lambda fused: "fused" if fused else "foreach"),
    "float8.enable_float8_linear": ("model.converters", lambda enabled: [_FLOAT8] if enabled else []),
}

RENAMED_VALUES = {
    "model.name": {"llama": "llama3"},
    "model.converters": {"float8": _FLOAT8, "quantize.dense.float8": _FLOAT8},
    "training.dataset": {"c4_mini": "c4_test"},
}
# Upstream required one of these schedules with pipeline_parallel_schedule_csv.
_CSV_SCHEDULES = ("PipelineScheduleMulti", "PipelineScheduleSingle", "_PipelineScheduleRuntime")
# Upstream turns on document masking through the flavor.
_MASKED_FLAVORS = {
    "debugmodel_flex_attn": "debugmodel",
    "debugmodel_varlen_attn": "debugmodel",
    "8B_flex": "8B",
    "8B_varlen": "8B",
}


def _key_like(name: str, example: Any) -> Key:
    return Key(name, list[str] if isinstance(example, list) else type(example), False, example, "")


# The keys that are parsed but are not in our schema.
UPSTREAM_ONLY_KEYS = {
    **{name: _key_like(name, accepted[0]) for name, (_, accepted) in UNSUPPORTED.items()},
    **{name: _key_like(name, False) for name in CONVERTED},
    _MICROBATCH_COUNT: Key(_MICROBATCH_COUNT, int, True, None, ""),
    _INTERVAL_TYPE: _key_like(_INTERVAL_TYPE, "steps"),
}


class Translator:
    """Translates settings to our keys and values, and records each translation for the log.

    The message of a ValueError from here is a predicate, and the caller puts the setting's name before it.
    """

    def __init__(self) -> None:
        self.translated: dict[str, Any] = {}
        self.ignored: list[str] = []

    def translate(self, setting: Setting, key: Key) -> tuple[str, Any]:
        """Returns the current name and the typed value of a setting, whether or not it uses an old spelling."""
        name = key.name
        value = typed_value(key, setting.value)
        if name in CONVERTED:
            if not isinstance(value, bool):
                raise ValueError(f"should be true or false, not {value!r}")
            name, convert = CONVERTED[name]
            value = convert(value)
        if name != setting.name and name not in UNSUPPORTED:
            self.translated[setting.name] = name
        if isinstance(value, list):
            return name, [self._translate_value(name, item) for item in value]
        return name, self._translate_value(name, value)

    def _translate_value(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and value in RENAMED_VALUES.get(name, ()):
            self.translated[f"{name} {value}"] = RENAMED_VALUES[name][value]
            return RENAMED_VALUES[name][value]
        return value

    def translate_dependent(self, name: str, settings: dict[str, Setting]) -> None:
        """Rewrites `settings[name]` in place, if it depends on other keys. `settings` is in order of precedence."""
        setting = settings[name]
        value = setting.value
        # A value from a later file or flag takes precedence over the value that this setting implies.
        later = list(settings)[list(settings).index(name) :]
        overrides = {
            key: settings[key].value for key in later if key in KEYS and settings[key].origin != setting.origin
        }
        if name in UPSTREAM_ONLY_KEYS:
            del settings[name]

        implied: dict[str, Any] = {}
        if name in _GROUPED_MM_FQNS and value and isinstance(value, list):
            self.ignored.append(setting.name)
        elif name in UNSUPPORTED:
            feature, accepted = UNSUPPORTED[name]
            if value not in accepted:
                raise ValueError(f"can only be {accepted[0]!r}, not {value!r}: there is no support for {feature}")
        elif name == _MICROBATCH_COUNT and value is not None and _MICROBATCH_SIZE not in overrides:
            implied = {_MICROBATCH_SIZE: _microbatch_size(setting, settings)}
        elif name == _INTERVAL_TYPE and value == "seconds":
            seconds = overrides.get("checkpoint.interval_seconds", _value_in(settings, "checkpoint.interval"))
            implied = {"checkpoint.interval_seconds": seconds, "checkpoint.interval": _NEVER}
        elif name == _INTERVAL_TYPE and value != "steps":
            raise ValueError(f"should be 'steps' or 'seconds', not {value!r}")
        elif name == "model.flavor" and isinstance(value, str) and value in _MASKED_FLAVORS:
            masks = overrides.get("training.mask_documents", True)
            implied = {name: _MASKED_FLAVORS[value], "training.mask_documents": masks}
        elif name == _SCHEDULE and value in _CSV_SCHEDULES and _value_in(settings, f"{_SCHEDULE}_csv"):
            del settings[name]  # the CSV file defines the schedule

        if implied:
            self.translated[f"{setting.name} {value}"] = " and ".join(f"{key} {new}" for key, new in implied.items())
            settings.update({key: replace(setting, value=new) for key, new in implied.items()})

    def notices(self) -> list[str]:
        notices = [f"{name} has no effect: the experts are not quantized." for name in self.ignored]
        if self.translated:
            changes = ", ".join(f"{old} → {new}" for old, new in self.translated.items())
            notices.append(f"Older names were translated: {changes}. `torchtitan config` prints the current form.")
        return notices


def _value_in(settings: dict[str, Setting], name: str) -> Any:
    return settings[name].value if name in settings else KEYS[name].default


def _microbatch_size(count_setting: Setting, settings: dict[str, Setting]) -> Any:
    """Converts a number of microbatches to a microbatch size."""
    count = count_setting.value
    batch_size = _value_in(settings, "training.local_batch_size")
    if type(count) is not int or count < 1 or not isinstance(batch_size, int | float) or batch_size % count:
        raise ValueError(f"should divide training.local_batch_size = {batch_size}, and {count!r} does not")
    size_setting = settings.get(_MICROBATCH_SIZE)
    if size_setting and size_setting.origin == count_setting.origin and size_setting.value != batch_size // count:
        raise ValueError(f"disagrees with {_MICROBATCH_SIZE}, so keep one")
    return batch_size // count
