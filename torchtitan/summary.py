"""The summaries that the log gives before a job's first step and after its last."""

import itertools
import re
import shlex
import shutil
import sys
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from torchtitan.checkpoint.rollbacks import Rollback
from torchtitan.checkpoint.start import Start
from torchtitan.config.checks import idle_options
from torchtitan.config.layout import Layout
from torchtitan.config.parsing import step_range
from torchtitan.config.render import to_toml
from torchtitan.config.schema import BatchScheduleEntry, Config, LRSchedulerConfig, TrainingConfig
from torchtitan.data.batch_schedule import BatchSizes
from torchtitan.data.loader import Loader
from torchtitan.data.mix_history import MixHistory
from torchtitan.distributed.device import device_name
from torchtitan.hf.base_model import stop_ids
from torchtitan.models.decoder import Decoder
from torchtitan.models.generation import Sampling, generate
from torchtitan.models.mup import size_notices
from torchtitan.models.registry import architecture, export_problems, is_registered
from torchtitan.models.shape import rounded_sizes
from torchtitan.optim.schedule import SCHEDULES, SchedulerContainer, build_schedule, schedule_notices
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
    flavor = architecture(config.model.name).flavors.get(config.model.flavor, {})
    lines = [
        f"Job: {config.job.description}",
        f"Model: {config.model.name} {config.model.flavor}, {shape.describe(model.parameter_count())}",
        *rounded_sizes(shape, flavor, config.model),
        *_mup_lines(run, plan, model),
        f"Layout: {layout.describe()}{pipeline} on {device_name(device)}; {dtype} compute, {training.dtype} weights",
        *_batch_lines(run, layout),
        f"Tokenizer: {tokenizer}",
        f"Outputs: {config.job.dump_folder}{'' if config.checkpoint.enable else ', without checkpoints'}",
    ]
    for line in lines:
        logger.info(line)
    (logger.warning if plan.clipping.is_warning else logger.info)(f"Clipping: {plan.clipping.description}")
    for notice in (
        *model.device_warnings(device),
        *shape.notices(config.model),
        *size_notices(shape, flavor, config.model),
        *plan.stages.notices(),
        *plan.groups.notices(),
        *plan.groups.frozen_notices(model),
        *schedule_notices(config, run.batch_sizes(layout).tokens_after),
        *_batch_schedule_notices(run, plan),
        *_skipping_notices(training),
        *_rollback_lines(run.start.rollbacks),
        *idle_options(config, layout, device.type),
    ):
        logger.warning(notice)
    if config.job.print_config:
        logger.info(f"Configuration:\n{to_toml(config)}")


def _batch_lines(run: Run, layout: Layout) -> Iterator[str]:
    def describe(batch_size: int) -> str:
        sized = replace(layout, global_batch_size=batch_size)
        return (
            f"Batch: {sized.local_batch_size} sequences × {sized.data} data-parallel × {sized.accumulation_steps} "
            f"accumulated = {batch_size} × {sized.seq_len} = {sized.tokens_per_step:,} tokens a step"
        )

    training = run.config.training
    if not training.batch_schedule:
        yield f"{describe(layout.global_batch_size)}, for {training.steps:,} steps"
        return
    sizes = run.batch_sizes(layout)
    for steps, segment in sizes.split(range(run.start.step + 1, training.steps + 1)):
        yield (
            f"{describe(segment.global_batch_size)}, in steps {steps[0]:,}-{steps[-1]:,}, up to "
            f"{sizes.tokens_after(steps[-1]):,} tokens"
        )


def _batch_schedule_notices(run: Run, plan: Plan) -> Iterator[str]:
    training, layout = run.config.training, plan.layout
    sizes, schedule = run.batch_sizes(layout), training.batch_schedule
    remaining = sizes.split(range(run.start.step + 1, training.steps + 1))
    if not (schedule and remaining):
        return
    # Each remaining segment comes from the last entry at or before its first token.
    starts = [entry.tokens for entry in schedule]
    used = {bisect_right(starts, segment.tokens_before) - 1 for _, segment in remaining}
    if unused := [f"{starts[index]:,}" for index in range(min(used), len(starts)) if index not in used]:
        yield (
            f"No effect, as no step of this run of {sizes.tokens_after(training.steps):,} tokens starts within them: "
            f"the entries of training.batch_schedule at {' and '.join(unused)} tokens."
        )
    size_without_accumulation = layout.local_batch_size * layout.data
    accumulating = [steps for steps, segment in remaining if segment.global_batch_size > size_without_accumulation]
    if plan.clipping.frees_without_accumulation and accumulating and accumulating[0] != remaining[0][0]:
        yield (
            f"The run will need more memory from step {accumulating[0].start:,}, where training.batch_schedule starts "
            "to accumulate gradients, so that stepping in backward no longer frees them. `torchtitan estimate` "
            "gives the peak."
        )


def log_batch_change(config: Config, start: Start, loader: Loader, schedulers: SchedulerContainer) -> None:
    """Warns if the loaded run goes on with other batch sizes than it had planned, which can move its learning rate."""
    manifest = start.manifest
    if manifest is None or start.weights_only:
        return
    saved = manifest.config
    schedule = config.training.batch_schedule
    saved_schedule = [BatchScheduleEntry(**entry) for entry in saved["training"].get("batch_schedule", [])]
    size_before, size_after = manifest.run.global_batch_size, loader.state.history.current.global_batch_size
    if schedule == saved_schedule and (schedule or size_before == size_after):
        return

    rate_before = "that of the earlier schedule"
    if saved["lr_scheduler"].get("name", "wsd") in SCHEDULES:  # this job may not import its plugin
        saved_config = config.with_section("lr_scheduler", LRSchedulerConfig(**saved["lr_scheduler"])).with_values(
            {"training.steps": saved["training"]["steps"], "training.batch_schedule": saved_schedule}
        )
        layout = replace(loader.layout, global_batch_size=size_before, seq_len=saved["training"]["seq_len"])
        sizes = BatchSizes.of(saved_schedule, layout, MixHistory.from_json(manifest.run.history), manifest.step)
        step = manifest.step if "lr_scheduler" in start.excluded else schedulers.steps_done
        factor = build_schedule(saved_config, sizes.tokens_since(manifest.step - step))(max(1, step))
        rate_before = f"{saved['optimizer']['lr'] * factor:.2e}"
    rate_after = config.optimizer.lr * schedulers.schedule(schedulers.steps_done + 1)
    advice = (
        "training.max_tokens keeps the length of the decay when the batch sizes change"
        if schedule
        else "training.global_batch_size holds the batch fixed, and training.batch_schedule changes it with a decay "
        "that follows tokens"
    )
    logger.warning(
        f"Changed since the checkpoint: the global batch: {size_before} → {size_after} sequences, and the learning "
        f"rate: {rate_before} → {rate_after:.2e}; the data resumes from the same sequence, but the loss curve will "
        f"differ ({advice})."
    )


def _mup_lines(run: Run, plan: Plan, model: Decoder) -> Iterator[str]:
    """A line for each set of weights that have the same class and factors."""
    dim, base_dim = run.shape.dim, run.config.model.base_dim
    if base_dim is None:
        return
    loaded = " Loaded weights are not rescaled." if run.start.path else ""
    yield (
        f"muP: dim {dim} is {dim / base_dim:.3g} × base_dim {base_dim}. The logged lr is before these factors, and "
        f"weight decay is divided by them.{loaded}"
    )
    group_of = plan.groups.assign(model)
    patterns: dict[str, list[str]] = {}
    for name, weight in model.named_weights():
        scaling, group = model.mup_scalings[name], group_of[name]
        lr = f"{group.options['name']} lr × {group.lr_factor(model, name):.3g}" if weight.requires_grad else "frozen"
        factors = f"{scaling.weight_class.name} (initial values × {scaling.init_factor:.3g}, {lr})"
        patterns.setdefault(factors, []).append(name)
    for factors, names in patterns.items():
        yield f"  {factors}: {', '.join(_as_patterns(names, group_of))}"


def _as_patterns(names: list[str], all_names: Collection[str]) -> list[str]:
    """Writes layers.* for a weight that `names` has in every layer that has it."""

    def pattern(name: str) -> str:
        return re.sub(r"^layers\.\d+", "layers.*", name)

    partial = {pattern(name) for name in set(all_names).difference(names)}
    return list(dict.fromkeys(name if pattern(name) in partial else pattern(name) for name in names))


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
