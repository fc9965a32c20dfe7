"""What the log says before the first step and after the last."""

import json
from pathlib import Path

import torch

from torchtitan.config.checks import idle_options
from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.data.datasets import Data
from torchtitan.distributed.device import compute_dtype, device_name
from torchtitan.files import write_atomically
from torchtitan.log import logger
from torchtitan.optim.schedule import Schedule
from torchtitan.plan import Inputs, Plan
from torchtitan.trainer import Trainer


def log_start(config: Config, inputs: Inputs, plan: Plan, device: torch.device, parameters: int, data: Data) -> None:
    shape, layout, training = inputs.shape, plan.layout, config.training
    dtype = str(compute_dtype(training, device)).removeprefix("torch.")
    pipeline = f" ({plan.stages.describe()}; {layout.microbatches} microbatches)" if layout.pipeline > 1 else ""
    tokenizer = f"{inputs.tokenizer.name}, {inputs.tokenizer.vocab_size:,} tokens" if inputs.tokenizer else "none"
    validation_name = inputs.validation.name if inputs.validation else "held out of the training data"
    lines = [
        f"Job: {config.job.description}",
        f"Model: {config.model.name} {config.model.flavor}, {parameters:,} parameters (dim {shape.dim}, "
        f"{shape.n_layers} layers, {shape.n_heads} heads, {shape.n_kv_heads} KV heads, FFN "
        f"{shape.ffn_hidden_dim}, vocabulary {shape.vocab_size:,})",
        f"Layout: {layout.describe()}{pipeline} on {device_name(device)}; {dtype} compute, {training.dtype} weights",
        f"Batch: {layout.local_batch_size} windows × {layout.data} data-parallel × {layout.accumulation_steps} "
        f"accumulated = {layout.global_batch_size} × {layout.seq_len} = {layout.tokens_per_step:,} tokens a "
        f"step, for {training.steps:,} steps",
        f"Tokenizer: {tokenizer}",
        *(f"Data: {source.name}, {source.describe()}" for source in data.sources),
        *(f"Validation: {validation_name}, {len(corpus):,} tokens" for corpus in data.validation),
        f"Outputs: {config.job.dump_folder}{'' if config.checkpoint.enable else ', without checkpoints'}",
    ]
    for line in lines:
        logger.info(line)
    (logger.warning if plan.clipping.is_warning else logger.info)(f"Clipping: {plan.clipping.description}")
    for notice in (*Schedule(config.lr_scheduler, training.steps).notices(), *idle_options(config)):
        logger.warning(notice)
    if config.job.print_config:
        logger.info(f"Configuration:\n{to_toml(config)}")


def write_config(config: Config, folder: Path) -> None:
    write_atomically(folder / "config.toml", to_toml(config).encode())
    if config.job.save_config_file:
        path = folder / config.job.save_config_file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(to_table(config), indent=2) + "\n")


def log_end(trainer: Trainer, steps_taken: int, seconds: float) -> None:
    state = trainer.state
    if not steps_taken:
        logger.info(f"Nothing to train: the run is at step {state.step}. Raise training.steps to go on.")
        return
    shares = ", ".join(
        f"{name} {getattr(state, name)} ({getattr(state, name) / state.step:.1%})"
        for name in ("clipped", "replayed", "skipped")
    )
    logger.info(f"Took {steps_taken:,} steps in {seconds:,.1f} s. Of all {state.step:,} steps: {shares}")
    for line in trainer.loader.progress(trainer.world.host):
        logger.info(f"Data used: {line}")
    if trainer.was_stopped and trainer.saver.last_saved:
        logger.info("Run the same command again to go on.")
