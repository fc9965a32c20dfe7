"""Assembles a trainer: joins the other ranks, resolves the run, and builds the model, optimizer, loader and outputs.

`build_trainer` is the whole sequence. The `build_*` functions below it are its parts, which `eval` and the dry run
reuse.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchtitan._compat.settings import restoring_settings
from torchtitan.callbacks.manager import CallbackManager
from torchtitan.checkpoint.compatibility import check_start
from torchtitan.checkpoint.manifest import describe_run
from torchtitan.checkpoint.missing import MissingWeights
from torchtitan.checkpoint.restore import CALLBACKS_ENTRY, CLIPPING_ENTRY, SPIKES_ENTRY, restore_on_all_ranks
from torchtitan.checkpoint.saver import HasState, Saver
from torchtitan.checkpoint.start import Start, choose_start
from torchtitan.checkpoint.state import EMA_ENTRY, CheckpointReader, ModelState
from torchtitan.checkpoint.storage import open_storage
from torchtitan.config.layout import Layout, resolve_layout
from torchtitan.config.schema import CommConfig, Config
from torchtitan.data.batches import Boundaries, ValidationBatches
from torchtitan.data.loader import Loader
from torchtitan.data.preparation import Data
from torchtitan.distributed.device import emulates_bfloat16, set_determinism
from torchtitan.distributed.failures import explain_lost_ranks
from torchtitan.distributed.ranks import Ranks
from torchtitan.distributed.signals import handle_stop_signals
from torchtitan.distributed.startup import process_group
from torchtitan.distributed.world import World
from torchtitan.errors import refuse
from torchtitan.hf.base_model import base_model_files
from torchtitan.metrics.profiling import profiling
from torchtitan.metrics.record import BUILT_IN_FIELDS, TrainState
from torchtitan.metrics.reporter import Reporter
from torchtitan.models.decoder import Decoder
from torchtitan.models.head_checks import check_head
from torchtitan.models.mup import classify
from torchtitan.models.objective import OBJECTIVE_TERMS, Objective
from torchtitan.models.registry import architecture
from torchtitan.models.shape import Shape
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.ema import Ema
from torchtitan.optim.groups import freeze
from torchtitan.optim.schedule import SchedulerContainer, build_schedule
from torchtitan.outputs import Outputs, lock_outputs
from torchtitan.parallel.compile import apply_checkpointing_and_compile
from torchtitan.parallel.context import SequenceSharding
from torchtitan.parallel.executor import Executor, LocalExecutor
from torchtitan.parallel.experts import apply_expert_parallel, expert_fsdp_units
from torchtitan.parallel.float8 import apply_float8
from torchtitan.parallel.fsdp import apply_fsdp
from torchtitan.parallel.pipeline import PipelineExecutor, split_into_parts
from torchtitan.parallel.tensor import apply_tensor_parallel
from torchtitan.plan import Plan, batch_problems
from torchtitan.run import Inputs, Run
from torchtitan.summary import log_batch_change, log_start
from torchtitan.tasks.scorer import TaskScorer
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.trainer import Trainer
from torchtitan.utils.log import logger
from torchtitan.utils.plugins import import_custom
from torchtitan.validator import Validator


@contextmanager
def build_trainer(config: Config) -> Iterator[Trainer]:
    """A trainer at the step that it starts or resumes from. Every rank of the job must call this."""
    with joined_world(config) as (config, world), ExitStack() as stack:
        enter = stack.enter_context  # what is entered stays open until the run ends
        host, device = world.host, world.device
        storage = open_storage(config.checkpoint_folder)
        enter(lock_outputs(config, storage, host))  # before reading what another job could change

        # Resolve the run. Everything that can refuse it comes before any weight takes memory.
        run = Run(config, choose_start(config, host))
        inputs = run.inputs
        plan = run.plan(world.size, device.type, has_conversations=inputs.has_conversations)
        model = build_model(run.config, run.shape, device)
        missing = MissingWeights(config.checkpoint.initialize_missing, config.debug.seed)
        missing.refuse_unmatched(model.saved_sizes())
        tasks = build_tasks(run, world)
        data = run.open_data(plan.layout.global_batch_size)
        run = run.with_length_in_steps(plan.layout, data.sources)
        config, start = run.config, run.start
        loader = enter(closing(build_loader(config, inputs, data, world)))
        log_start(run, plan, device, model)
        identity = describe_run(config, run.shape, inputs.tokenizer, loader, has_text=not inputs.only_tokens)
        identity = run.with_data_records(identity)
        check_start(start, config, identity, None if inputs.only_tokens else inputs.tokenizer)
        template = run.chat_template if loader.has_conversations or config.model.chat_template else None
        model_files = host.on_rank_zero(
            lambda: base_model_files(config, run.model, start, run.configured_tokenizer, template)
        )

        # Build this rank's share of the model, and its optimizer. Weights that will be loaded are not initialized.
        parts = build_parts(config, plan, model, world)
        materialize(parts, config, device, seed=None if start.path else config.debug.seed)
        executor = build_executor(config, plan, parts, world)
        optimizers = enter(closing(OptimizerContainer(parts, plan.groups, config.training, plan.clipping, world)))
        tokens_after = run.batch_sizes(plan.layout).tokens_after
        schedulers = SchedulerContainer(optimizers.optimizers, build_schedule(config, tokens_after))

        # Load the checkpoint. Beside the weights, it has one top-level key for each of these states.
        train_state = TrainState()
        states: dict[str, Stateful] = {
            "optimizer": optimizers,
            CLIPPING_ENTRY + plan.clipping.route: optimizers.route,
            SPIKES_ENTRY: optimizers.spike_limit,
            "lr_scheduler": schedulers,
            "dataloader": loader,
            "train_state": train_state,
        }
        weights = ModelState(parts)
        ema = Ema(weights, config.ema.decay) if config.ema.decay else None
        if ema:
            states[EMA_ENTRY] = ema
        after_load = partial(_follow_batch_sizes, config, loader, schedulers, train_state)
        restore = _restore_function(weights, model, states, optimizers, missing, after_load)
        checkpoint = restore(start)

        callbacks = CallbackManager(config)
        saved_states: dict[str, HasState] = {**states, CALLBACKS_ENTRY: callbacks}
        flops_per_token = cache(partial(run.shape.flops_per_token, model.parameter_count()))
        reporter = Reporter(config, world, tokens_after(config.training.steps), flops_per_token(plan.layout.seq_len))
        trainer = Trainer(
            config=config.training,
            seed=config.debug.seed,
            world=world,
            executor=executor,
            optimizers=optimizers,
            schedulers=schedulers,
            ema=ema,
            loader=loader,
            state=train_state,
            saver=enter(Saver(config, identity, inputs.tokenizer, storage, weights, saved_states, world, model_files)),
            restore=restore,
            outputs=Outputs(config, start, storage, world),
            reporter=enter(closing(reporter)),
            callbacks=callbacks,
            validator=build_validator(config, inputs, data, executor),
            flops_per_token=flops_per_token,
            tasks=tasks,
            parameter_count=model.parameter_count(),
            profile_step=enter(profiling(config.profiling, config.job.folder, world, train_state.step)),
            stop_request=enter(handle_stop_signals()),
        )
        # Callbacks create their state from the loaded weights, so their own saved state is loaded last.
        callbacks.on_build(trainer)
        callbacks.load_from(checkpoint, host)
        del checkpoint  # a large model's metadata takes gigabytes
        yield trainer


@contextmanager
def joined_world(config: Config) -> Iterator[tuple[Config, World]]:
    """Join the job's other ranks. Also yields the config, with a compute dtype that every rank's device supports."""
    ranks = Ranks.from_environment()
    import_custom(config.experimental.custom_import)
    layout = resolve_layout(config, ranks.world_size)

    with restoring_settings(), ExitStack() as stack:
        enter = stack.enter_context
        set_determinism(config.debug)
        enter(explain_lost_ranks(lambda: ("comm.init_timeout_seconds", config.comm.init_timeout_seconds)))
        device = enter(process_group(ranks, config.comm, config.job.folder))
        world = World(layout, device, _with_time_to_compile(config, layout))
        enter(world.host.deduplicate_work())
        enter(explain_lost_ranks(world.timeout))
        yield _with_native_compute_type(config, world), world


def _restore_function(
    weights: ModelState,
    model: Decoder,
    states: dict[str, Stateful],
    optimizers: OptimizerContainer,
    missing: MissingWeights,
    after_load: Callable[[Start], None],
) -> Callable[[Start], CheckpointReader | None]:
    """Returns a function that loads a `Start` into the trainer's state: at startup, and at each rollback."""
    sizes = model.saved_sizes()
    # A checkpoint saved with other clipping settings lacks the route and spike state, so a rollback resets both first.
    initial = [(owner, _copy_state(owner.state_dict())) for owner in (optimizers.route, optimizers.spike_limit)]

    def restore(start: Start) -> CheckpointReader | None:
        if start.rolls_back:
            for owner, state in initial:
                owner.load_state_dict(_copy_state(state))
        reader = restore_on_all_ranks(start, weights, sizes, states, optimizers.world.host, missing)
        after_load(start)
        return reader

    return restore


def _follow_batch_sizes(
    config: Config, loader: Loader, schedulers: SchedulerContainer, state: TrainState, start: Start
) -> None:
    """After a load: checks the batch sizes of the remaining steps, and fits the learning rates to them."""
    sizes = loader.batch_sizes
    # A rollback may return to a batch size that the run had left behind when this job started.
    refuse(batch_problems(config.training, loader.layout, sizes.sizes_after(state.step)))
    # The trainer's and the schedule's step counts differ if checkpoint.exclude_from_loading has reset one of them.
    schedulers.set_schedule(build_schedule(config, sizes.tokens_since(state.step - schedulers.steps_done)))
    log_batch_change(config, start, loader, schedulers)


def _copy_state(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if torch.is_tensor(value) else copy.deepcopy(value) for key, value in state.items()}


def _with_time_to_compile(config: Config, layout: Layout) -> CommConfig:
    """Multiplies the init timeout by the PP degree: stages compile in turn, each when its first input arrives."""
    if not config.compile.enable or layout.pipeline == 1:
        return config.comm
    seconds = config.comm.init_timeout_seconds * layout.pipeline
    logger.info(f"comm.init_timeout_seconds counts for each pipeline rank, as they compile in turn: {seconds:,} s.")
    return config.comm.model_copy(update={"init_timeout_seconds": seconds})


def _with_native_compute_type(config: Config, world: World) -> Config:
    if config.training.mixed_precision_param != "auto" or not any(world.host.gather(emulates_bfloat16(world.device))):
        return config
    logger.warning("A GPU of this job only emulates bfloat16, so training.mixed_precision_param = auto means float32.")
    return config.with_values({"training.mixed_precision_param": "float32"})


def build_model(config: Config, shape: Shape, device: torch.device) -> Decoder:
    """The whole model on the meta device, where it takes no memory."""
    family = architecture(config.model.name)
    with torch.device("meta"):
        model = family.build(shape).to(getattr(torch, config.training.dtype))
    refuse(
        f"{type(model).__name__}.loss_term_names has {name!r}, which is a metric already. Rename the term."
        for name in model.loss_term_names
        if name in (*BUILT_IN_FIELDS, *OBJECTIVE_TERMS)
    )
    refuse(model.declaration_problems())
    model.tie_weights()
    if config.model.base_dim:
        model.mup_scalings = classify(model, family.build, config.model.base_dim)
    model.compute_dtype = getattr(torch, config.training.compute_dtype(device.type))
    if model.output is not None:
        model.output.chunk_tokens = config.training.chunk_tokens(device.type)
        has_tasks = bool(config.validation.tasks)
        check_head(model.output, shape.dim, model.compute_dtype, Objective.of(config), has_tasks=has_tasks)
    if config.model.converters:
        apply_float8(model, config, device)
    if config.model.print_after_conversion:
        logger.info(str(model))
    freeze(model, config.model.frozen)
    return model


def build_parts(config: Config, plan: Plan, model: Decoder, world: World) -> list[Decoder]:
    """This rank's pipeline stages, or the whole model, with all parallelism applied and still on the meta device."""
    plan.groups.refuse_empty(model)
    parts = split_into_parts(model, plan.stages, world.pipeline_rank)
    for part in parts:
        apply_expert_parallel(part, world)
        if plan.layout.tensor > 1:
            apply_tensor_parallel(part, world.mesh["tensor"], config.parallelism)
        apply_checkpointing_and_compile(part, config)
        if plan.layout.needs_fsdp(config.training, world.device.type):
            reshard_policy = config.parallelism.fsdp_reshard_after_forward
            apply_fsdp(part, world, config.training, reshard_policy, expert_fsdp_units(part, world))
    return parts


def materialize(parts: list[Decoder], config: Config, device: torch.device, seed: int | None) -> None:
    """Allocate this rank's shards, and initialize them from the seed if there is one."""
    for part in parts:
        part.materialize(
            torch.device("cpu") if config.training.enable_cpu_offload else device, seed, buffer_device=device
        )


def build_executor(config: Config, plan: Plan, parts: list[Decoder], world: World) -> Executor:
    sequence, objective = SequenceSharding(world, config.parallelism), Objective.of(config)
    if plan.layout.pipeline > 1:
        return PipelineExecutor(parts, world, sequence, objective, plan.stages)
    return LocalExecutor(parts[0], world, sequence, objective, in_backward=plan.clipping.in_backward)


def build_loader(config: Config, inputs: Inputs, data: Data, world: World) -> Loader:
    training = config.training
    return Loader(
        data.sources,
        training.dataset_weights,
        world.layout,
        world.data_rank,
        world.device,
        training.dataloader,
        _boundaries(config, inputs),
        training.batch_schedule,
        world.host,
    )


def build_validator(config: Config, inputs: Inputs, data: Data, executor: Executor) -> Validator | None:
    options, layout = config.validation, executor.world.layout
    if not options.enable:
        return None
    batches = ValidationBatches(
        data.validation,
        seq_len=options.seq_len or layout.seq_len,
        rows=options.local_batch_size or layout.local_batch_size,
        max_sequences=options.steps * layout.global_batch_size if options.steps > 0 else None,
        data_rank=executor.world.data_rank,
        data_ranks=layout.data,
        boundaries=_boundaries(config, inputs),
    )
    return Validator(options, batches, executor, _tokenizer_of_data(config, inputs))


def build_tasks(run: Run, world: World) -> TaskScorer | None:
    if not run.config.validation.tasks:
        return None
    return TaskScorer(run.config, _tokenizer_of_data(run.config, run.inputs), run.shape, world)


def _tokenizer_of_data(config: Config, inputs: Inputs) -> Tokenizer | None:
    """The tokenizer that made the tokens, if it is known. For token files, the default byte tokenizer may not be it."""
    is_known = not inputs.only_tokens or config.model.tokenizer_path or config.model.hf_assets_path
    return inputs.tokenizer if is_known else None


def _boundaries(config: Config, inputs: Inputs) -> Boundaries | None:
    return Boundaries.of(inputs.tokenizer) if config.training.mask_documents else None
