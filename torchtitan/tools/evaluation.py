"""Scores a saved model on the validation data, from the parts that a trainer is made of."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchtitan.build import build_executor, build_model, build_parts, build_validator, joined_world, materialize
from torchtitan.checkpoint.identity import RunIdentity, describe_tokenizer
from torchtitan.checkpoint.manager import check_start
from torchtitan.checkpoint.manifest import MANIFEST_FILE, TOKENIZER_FOLDER, Manifest
from torchtitan.checkpoint.restore import restore
from torchtitan.checkpoint.standalone import SavedModel, find_model
from torchtitan.checkpoint.start import Start
from torchtitan.checkpoint.state import ModelState
from torchtitan.config.schema import KEYS, Config, DatasetConfig, TrainingConfig
from torchtitan.distributed.device import device_name
from torchtitan.distributed.world import World
from torchtitan.errors import UserError, refuse
from torchtitan.metrics.record import ValidationRecord
from torchtitan.models.shape import complete_shape
from torchtitan.plan import gpu_problems, make_plan
from torchtitan.run import Run
from torchtitan.utils.files import user_path
from torchtitan.utils.log import logger

# Only training reads these. They go back to their defaults, so that a run's own file can be given.
_TRAINING_SECTIONS = ("job", "optimizer", "lr_scheduler", "activation_checkpoint", "checkpoint", "metrics", "profiling")
_STEP_KEYS = tuple(
    f"training.{key}"
    for key in ("steps", "max_tokens", "epochs", "max_norm", "norm_type", "loss", "z_loss", "spike_sigma", "skip_steps")
)


def evaluate(location: str, config: Config) -> ValidationRecord:
    """The loss of a step folder, a Hugging Face folder or a hub name. Every rank of the job must call this."""
    with _for_scoring(config, user_path(location)) as config, joined_world(config) as (config, world):
        saved = find_model(location, config.model.name)
        if manifest := saved.manifest:
            world.host.on_all(lambda: manifest.verify(saved.folder, world.rank, world.size))
        config = _with_model_of(saved, config)
        start = Start(saved.folder, manifest, is_hugging_face=manifest is None)
        run = Run(config, start, complete_shape(asdict(saved.shape), config.model, None, type(saved.shape)))
        inputs = run.inputs
        identity = RunIdentity(saved.name, asdict(run.shape), describe_tokenizer(inputs.tokenizer), {}, "", 0)
        check_start(start, config, identity, None if inputs.only_tokens else inputs.tokenizer)
        return _score(run, world)


@contextmanager
def _for_scoring(config: Config, folder: Path) -> Iterator[Config]:
    """The configuration with validation's length as the job's own, and nothing that leads to a run's folder."""
    unread = [
        name for name in KEYS if (name.startswith(_TRAINING_SECTIONS) or name in _STEP_KEYS) and config.sets(name)
    ]
    if unread := [name for name in unread if name not in ("job.config_file", "checkpoint.allow_tokenizer_change")]:
        logger.info(f"No effect on an evaluation: {', '.join(unread)}.")
    values = {
        "checkpoint.allow_tokenizer_change": config.checkpoint.allow_tokenizer_change,
        **_inherited(config, folder),
    }
    config = config.model_copy(update={name: getattr(Config(), name) for name in _TRAINING_SECTIONS})
    if config.validation.seq_len:
        values["training.seq_len"] = config.validation.seq_len
    with tempfile.TemporaryDirectory(prefix="torchtitan-") as unused:  # NCCL's flight recorder makes a folder
        yield config.with_values(
            values | {"validation.enable": True, "job.dump_folder": unused, "comm.trace_buf_size": 0}
        )


def _inherited(config: Config, folder: Path) -> dict[str, Any]:
    """A step folder is scored as its run would validate it, where the configuration does not say otherwise."""
    if not (folder / MANIFEST_FILE).exists():
        return {}
    saved = Manifest.read(folder).config
    values = {
        "seq_len": saved["validation"].get("seq_len") or saved["training"]["seq_len"],
        "mask_documents": saved["training"]["mask_documents"],
    }
    values = {key: value for key, value in values.items() if key not in config.training.model_fields_set}
    data_keys = ("sources", *DatasetConfig.model_fields)
    if config.validation.held_out_share and not any(config.sets(f"training.{key}") for key in data_keys):
        training = TrainingConfig.model_validate(saved["training"])
        values |= {key: getattr(training, key) for key in (*data_keys, "skip_bad_documents")}
    return {f"training.{key}": value for key, value in values.items()}


def _with_model_of(saved: SavedModel, config: Config) -> Config:
    """The configuration of a run that starts from the saved weights, with their tokenizer unless another is named."""
    model, manifest, folder = config.model, saved.manifest, str(saved.folder)
    if "name" in model.model_fields_set and model.name != saved.name:
        raise UserError(f"model.name is {model.name}, but {folder} holds a {saved.name}. Leave model.name out.")
    values: dict[str, Any] = {"model.name": saved.name, "checkpoint.initial_load_path": folder}
    if model.tie_embeddings is None:
        values["model.tie_embeddings"] = saved.shape.tie_embeddings  # which config.json can have wrong
    if manifest is None:
        values |= {"checkpoint.initial_load_in_hf": True, "model.hf_assets_path": model.hf_assets_path or folder}
    elif manifest.run.tokenizer is None:
        values["model.hf_assets_path"] = model.hf_assets_path or folder  # it holds none, so text is refused
    elif manifest.run.data["has_text"] or manifest.config["model"].keys() & {"tokenizer_path", "hf_assets_path"}:
        if model.tokenizer_path in (None, manifest.config["model"].get("tokenizer_path")):
            values["model.tokenizer_path"] = str(saved.folder / TOKENIZER_FOLDER)
    else:
        values["checkpoint.allow_tokenizer_change"] = True
        if not (model.tokenizer_path or model.hf_assets_path):
            logger.warning(
                "The run named no tokenizer for its token files, so text would be read as plain bytes. "
                "model.tokenizer_path names the one that made them."
            )
    return config.with_values(values)


def _score(run: Run, world: World) -> ValidationRecord:
    config, start, inputs, layout, device = run.config, run.start, run.inputs, world.layout, world.device
    # No gradients accumulate, so the global batch need not divide: it is only the unit of validation.steps.
    plan = make_plan(config.with_values({"training.global_batch_size": -1}), run.shape, world.size, device.type)
    if device.type == "cuda":
        refuse(gpu_problems(config, run.shape, layout, has_conversations=inputs.has_conversations))
    model = build_model(config, run.shape, device)
    data = run.open_data(layout.global_batch_size)
    held_out = f"the held-out share of {', '.join(dataset.name for dataset in inputs.datasets)}"
    data_name = inputs.validation.name if inputs.validation else held_out
    logger.info(
        f"Scoring {start.path} on {data_name}, in sequences of {layout.seq_len:,} tokens"
        f"{', with document masks' * config.training.mask_documents}; {layout.describe()} on {device_name(device)}, "
        f"{config.training.compute_dtype(device.type)} compute"
    )
    parts = build_parts(config, plan, model, world)
    materialize(parts, config, device, seed=None)
    validator = build_validator(config, inputs, data, build_executor(config, plan, parts, world))
    assert validator is not None
    world.host.on_all(lambda: restore(start, ModelState(parts), model.saved_sizes(), {}))
    return validator.run(start.manifest.step if start.manifest else 0)
