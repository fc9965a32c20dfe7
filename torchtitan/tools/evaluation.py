"""The work of `torchtitan eval`: computes a saved model's loss and task scores with a trainer's components."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from torchtitan.build import (
    build_executor,
    build_model,
    build_parts,
    build_tasks,
    build_validator,
    joined_world,
    materialize,
)
from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.compatibility import check_start
from torchtitan.checkpoint.manifest import Manifest, RunIdentity, describe_tokenizer
from torchtitan.checkpoint.restore import restore
from torchtitan.checkpoint.state import ModelState
from torchtitan.checkpoint.storage import MANIFEST_FILE, open_checkpoint
from torchtitan.config.schema import KEYS, Config, DatasetConfig, TrainingConfig
from torchtitan.distributed.device import device_name
from torchtitan.distributed.world import World
from torchtitan.errors import refuse
from torchtitan.metrics.record import ValidationRecord
from torchtitan.plan import gpu_problems, make_plan
from torchtitan.run import Run
from torchtitan.tools.saved_model import resolve_saved_model
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location, user_location

# Only training reads these. The sections are reset to their defaults, so that a run's own config.toml can be passed.
_TRAINING_SECTIONS = (
    "job",
    "optimizer",
    "lr_scheduler",
    "activation_checkpoint",
    "checkpoint",
    "rollback",
    "ema",
    "metrics",
    "profiling",
)
_TRAINING_KEYS = tuple(
    f"training.{key}"
    for key in ("steps", "max_tokens", "epochs", "max_norm", "norm_type", "loss", "z_loss", "spike_sigma", "skip_steps")
)
_EXCEPTIONS = ("job.config_file", "checkpoint.allow_tokenizer_change")  # in those sections, but evaluation uses them


def evaluate(location: str, config: Config, *, ema: bool = False) -> ValidationRecord:
    """Evaluates a step folder, a Hugging Face folder or a hub name. Every rank of the job must call this."""
    folder = find_attempt(user_location(location))
    with _evaluation_config(config, folder) as config, joined_world(config) as (config, world):
        run = resolve_saved_model(location, config, world.host, ema=ema)
        inputs = run.inputs
        identity = RunIdentity(run.model.name, asdict(run.shape), describe_tokenizer(inputs.tokenizer), {}, "", 0)
        reads_text = not inputs.only_tokens or config.validation.tasks
        check_start(run.start, run.config, identity, inputs.tokenizer if reads_text else None)
        return _validate(run, world)


@contextmanager
def _evaluation_config(config: Config, folder: Location) -> Iterator[Config]:
    """Yields a config that validates at validation.seq_len, and that neither reads nor writes a run's dump folder."""
    training_only = (name for name in KEYS if name.startswith(_TRAINING_SECTIONS) or name in _TRAINING_KEYS)
    if unused := [name for name in training_only if config.sets(name) and name not in _EXCEPTIONS]:
        logger.info(f"No effect on an evaluation: {', '.join(unused)}.")
    values = _values_from_checkpoint(config, folder) | {
        "checkpoint.allow_tokenizer_change": config.checkpoint.allow_tokenizer_change,
        "validation.enable": config.validation.enable or not config.validation.tasks,
        "comm.trace_buf_size": 0,
    }
    if config.validation.seq_len:
        values["training.seq_len"] = config.validation.seq_len
    config = config.model_copy(update={name: getattr(Config(), name) for name in _TRAINING_SECTIONS})
    with tempfile.TemporaryDirectory(prefix="torchtitan-") as dump_folder:  # NCCL's flight recorder creates a folder
        yield config.with_values(values | {"job.dump_folder": dump_folder})


def _values_from_checkpoint(config: Config, folder: Location) -> dict[str, Any]:
    """The values that make a step folder evaluate as its run validated it, for the keys that `config` does not set."""
    if not open_checkpoint(folder).exists(MANIFEST_FILE):
        return {}
    saved = Manifest.read(folder).config
    values = {
        "seq_len": saved["validation"].get("seq_len") or saved["training"]["seq_len"],
        "mask_documents": saved["training"]["mask_documents"],
    }
    values = {key: value for key, value in values.items() if key not in config.training.model_fields_set}
    data_keys = ("sources", *DatasetConfig.model_fields)
    names_training_data = any(config.sets(f"training.{key}") for key in data_keys)
    if config.validation.held_out_share and not names_training_data:
        training = TrainingConfig.model_validate(saved["training"])
        values |= {key: getattr(training, key) for key in (*data_keys, "skip_bad_documents")}
    return {f"training.{key}": value for key, value in values.items()}


def _validate(run: Run, world: World) -> ValidationRecord:
    config, layout, device = run.config, world.layout, world.device
    # Evaluation accumulates no gradients, so skip the check that the global batch size divides evenly. It only scales
    # validation.steps.
    plan = make_plan(config, run.shape, world.size, device.type, batch_sizes=[layout.local_batch_size * layout.data])
    if device.type == "cuda":
        refuse(gpu_problems(config, run.shape, layout, has_conversations=run.inputs.has_conversations))
    model = build_model(config, run.shape, device)
    tasks = build_tasks(run, world)
    data = run.open_data(layout.global_batch_size)
    _log_start(run, world)
    parts = build_parts(config, plan, model, world)
    materialize(parts, config, device, seed=None)
    executor = build_executor(config, plan, parts, world)
    validator = build_validator(config, run.inputs, data, executor)
    world.host.on_all_ranks(lambda: restore(run.start, ModelState(parts), model.saved_sizes(), {}))
    step = run.start.manifest.step if run.start.manifest else 0
    record = validator.run(step) if validator else ValidationRecord(step)
    if tasks:
        record.metrics.update(tasks.run(executor))
    return record


def _log_start(run: Run, world: World) -> None:
    inputs, training = run.inputs, run.config.training
    names = list(run.config.validation.tasks)
    if inputs.validation:
        names.insert(0, inputs.validation.name)
    elif inputs.datasets:
        names.insert(0, f"the held-out share of {', '.join(dataset.name for dataset in inputs.datasets)}")
    masks = ", with document masks" if training.mask_documents and run.config.validation.enable else ""
    logger.info(
        f"Evaluating {run.start.path} on {', '.join(names)}, in sequences of {world.layout.seq_len:,} tokens{masks}; "
        f"{world.layout.describe()} on {device_name(world.device)}, {training.compute_dtype(world.device.type)} compute"
    )
