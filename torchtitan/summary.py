"""The summaries that the log gives before a job's first step and after its last."""

import itertools
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch

from torchtitan.checkpoint.rollbacks import Rollback
from torchtitan.config.checks import idle_options
from torchtitan.config.parsing import step_range
from torchtitan.config.render import to_toml
from torchtitan.config.schema import Config, TrainingConfig
from torchtitan.distributed.device import device_name
from torchtitan.hf.base_model import stop_ids
from torchtitan.models.decoder import Decoder
from torchtitan.models.generation import Sampling, generate
from torchtitan.models.registry import export_problems, is_registered
from torchtitan.optim.schedule import schedule_notices
from torchtitan.optim.spikes import MIN_SAFE_SIGMA, WARMUP
from torchtitan.plan import Plan
from torchtitan.run import Run
from torchtitan.trainer import Trainer
from torchtitan.utils.log import logger

_PROMPT, _SAMPLE_TOKENS = "The", 120


def log_start(run: Run, plan: Plan, device: torch.device, model: Decoder) -> None:
    config, inputs, shape, layout = run.config, run.inputs, run.shape, plan.layout
    training = config.training
    dtype = training.compute_dtype(device.type)
    pipeline = f" ({plan.stages.describe()}; {layout.microbatches} microbatches)" if layout.pipeline > 1 else ""
    tokenizer = f"{inputs.tokenizer.name}, {inputs.tokenizer.vocab_size:,} tokens" if inputs.tokenizer else "none"
    lines = [
        f"Job: {config.job.description}",
        f"Model: {config.model.name} {config.model.flavor}, {shape.describe(model.parameter_count())}",
        f"Layout: {layout.describe()}{pipeline} on {device_name(device)}; {dtype} compute, {training.dtype} weights",
        f"Batch: {layout.local_batch_size} sequences × {layout.data} data-parallel × {layout.accumulation_steps} "
        f"accumulated = {layout.global_batch_size} × {layout.seq_len} = {layout.tokens_per_step:,} tokens a "
        f"step, for {training.steps:,} steps",
        f"Tokenizer: {tokenizer}",
        f"Outputs: {config.job.dump_folder}{'' if config.checkpoint.enable else ', without checkpoints'}",
    ]
    for line in lines:
        logger.info(line)
    (logger.warning if plan.clipping.is_warning else logger.info)(f"Clipping: {plan.clipping.description}")
    for notice in (
        *model.device_warnings(device),
        *shape.notices(config.model),
        *plan.stages.notices(),
        *plan.groups.notices(),
        *plan.groups.frozen_notices(model),
        *schedule_notices(config),
        *_skipping_notices(training),
        *_rollback_lines(run.start.rollbacks),
        *idle_options(config, layout, device.type),
    ):
        logger.warning(notice)
    if config.job.print_config:
        logger.info(f"Configuration:\n{to_toml(config)}")


def _rollback_lines(rollbacks: list[Rollback]) -> Iterator[str]:
    for number, rollback in enumerate(rollbacks, start=1):
        yield f"Automatic rollback {number}, at step {rollback.last_skipped}: {rollback}."


def _skipping_notices(training: TrainingConfig) -> Iterator[str]:
    if 0 < training.spike_sigma < MIN_SAFE_SIGMA:
        yield (
            f"With a training.spike_sigma under {MIN_SAFE_SIGMA}, many ordinary steps are skipped, and after a "
            "lasting rise of the norm, all of them may be. The usual value is 6."
        )
    if training.spike_sigma and training.steps <= WARMUP:
        yield f"No effect in a run of {training.steps:,} steps: training.spike_sigma, which waits {WARMUP} steps."
    if late := [item for item in training.skip_steps if step_range(item).start > training.steps]:
        yield f"No effect in a run of {training.steps:,} steps: {', '.join(late)} in training.skip_steps."


def log_end(trainer: Trainer, seconds: float) -> None:
    config, state = trainer.saver.config, trainer.state  # the resolved config: with flavor auto, it has model.name
    if config.checkpoint.create_seed_checkpoint:
        return
    if not trainer.steps_trained:
        logger.info(f"Nothing to train: the run is at step {state.step}. Raise training.steps to continue it.")
        if config.checkpoint.last_save_in_hf:
            last = trainer.saver.storage.checkpoint(state.step)
            if not last.exists("config.json"):
                logger.warning(f"{last.path} holds no Hugging Face model. `torchtitan export` writes one from it.")
        return
    shares = ", ".join(
        f"{name} {getattr(state, name)} ({getattr(state, name) / state.step:.1%})"
        for name in ("clipped", "replayed", "skipped")
    )
    if state.skipped_spike or state.skipped_listed:
        shares += f", of which {state.skipped_spike} as spikes and {state.skipped_listed} by training.skip_steps"
        shares += " or a rollback" if trainer.rollbacks else ""
    logger.info(f"Took {trainer.steps_trained:,} steps in {seconds:,.1f} s. Of all {state.step:,} steps: {shares}")
    for line in _rollback_lines(trainer.rollbacks):
        logger.warning(line)
    for line in trainer.loader.progress(trainer.world.host):
        logger.info(f"Data used: {line}")
    if trainer.was_stopped:
        is_saved = trainer.saver.last_saved is not None
        logger.warning(
            "Run the same command to resume." if is_saved else "No checkpoint was written: see checkpoint.enable."
        )
    else:
        _log_sample(config, trainer)
        logger.info("Next:" + "".join(f"\n  {command}" for command in _next_commands(config, trainer)))


def _log_sample(config: Config, trainer: Trainer) -> None:
    model, tokenizer, asked = trainer.executor.parts[0], trainer.saver.tokenizer, config.job.sample_tokens
    can_generate = trainer.world.size == 1 and not (config.training.enable_cpu_offload or config.model.converters)
    if asked and not (can_generate and tokenizer):
        logger.warning("job.sample_tokens needs a tokenizer and a plain model on one process; use torchtitan generate.")
    elif can_generate and tokenizer:
        is_debug_run = config.model.flavor == "debugmodel" and model.shape.vocab_size == tokenizer.vocab_size
        length = _SAMPLE_TOKENS * is_debug_run if asked is None else asked
        prompt = tokenizer.encode_prompt(_PROMPT)
        if length:
            with torch.compiler.set_stance("force_eager") if config.compile.enable else nullcontext():
                tokens = generate(model.eval(), prompt, Sampling(seed=config.debug.seed), tokenizer.token_ids())
                text = tokenizer.stream_text(prompt, itertools.islice(tokens, length), stop_ids(trainer.saver.carried))
                logger.info(f"Sample: {_PROMPT + ''.join(text)!r}")


def _next_commands(config: Config, trainer: Trainer) -> Iterator[str]:
    """Commands that the user is likely to want next, ready to paste."""
    # run_train.sh uses a virtual environment that may not be the active one.
    is_on_path = Path(shutil.which("torchtitan") or "").parent == Path(sys.executable).parent
    program = ["torchtitan"] if is_on_path else [sys.executable, "-m", "torchtitan"]
    folder, saved = trainer.outputs.folder, trainer.saver.last_saved
    yield shlex.join([*program, "compare", str(folder), "--plot", str(folder / "loss.png")])
    if saved:
        name, module = config.model.name, config.experimental.custom_import
        own_model = ["--custom_import", module] if module and is_registered(name) else []
        prompt = ["--chat", "--prompt", "Hello"] if trainer.loader.has_conversations else ["--prompt", _PROMPT]
        yield shlex.join([*program, "generate", str(saved), *prompt, *own_model])
        if not any(export_problems(name, trainer.executor.parts[0].shape)):
            yield shlex.join([*program, "export", str(saved), str(folder / "exported"), *own_model])
    elif not config.checkpoint.enable:
        yield "Train again with --checkpoint.enable to keep the model, or --training.dataset_path for your own text."
