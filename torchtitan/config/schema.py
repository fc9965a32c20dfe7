"""Every key with its type, default and meaning. `--help` and the reference are made from this file."""

import copy
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, PrivateAttr, model_serializer, model_validator

from torchtitan.config.fields import Float, Int, Rate, Section, Timeout, fields_of, key, key_of, keys_of
from torchtitan.utils.files import user_path

DType = Literal["float32", "bfloat16"]
# register_optimizer and register_route add to these.
OPTIMIZERS = ["AdamW", "Adam", "Muon"]
_OPTIMIZERS_IN_ANY_CASE = {name.lower(): name for name in OPTIMIZERS}
CLIPPING_ROUTES = ["exact", "deferred", "value", "running", "median", "adaptive", "off"]
OptimizerName = Annotated[str, AfterValidator(lambda name: _OPTIMIZERS_IN_ANY_CASE.get(name.lower(), name))]
PipelineSchedule = Literal[
    "1F1B", "GPipe", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"
]


class JobConfig(Section):
    config_file: str | None = key(None, "The TOML file to read, or the name of a shipped one. Flags override it.")
    dump_folder: str = key("./outputs", "Where logs, metrics and checkpoints go.", min_length=1)
    description: str = key("default job", "A note for the log.")
    print_config: bool = key(False, "Log the resolved configuration.")
    save_config_file: str | None = key(None, "Also write the configuration as JSON, under the dump folder.")
    sample_tokens: Int | None = key(
        None, "The length of the text sample after the last step. Unset: 120 for debugmodel on one process.", ge=0
    )

    @property
    def folder(self) -> Path:
        return user_path(self.dump_folder)


class ModelConfig(Section):
    name: str = key("llama3", "The family: llama3, mistral, qwen2, qwen3, qwen3_moe, mixtral or your own.")
    flavor: str = key("debugmodel", "debugmodel, a published size such as 8B, or auto for hf_assets_path's model.")
    tokenizer_path: str | None = key(None, "The tokenizer. Unset: that of hf_assets_path, or plain bytes.")
    hf_assets_path: str | None = key(None, "A Hugging Face model folder, for its tokenizer and config.json.")
    chat_template: str | None = key(
        None, "A Jinja file that renders conversations. Unset: the tokenizer's own.", min_length=1
    )
    dim: Int | None = key(None, "Width. Like the keys below, it overrides the flavor's value.", gt=0)
    n_layers: Int | None = key(None, "Transformer blocks.", gt=0, le=10_000)
    n_heads: Int | None = key(None, "Query heads.", gt=0)
    n_kv_heads: Int | None = key(None, "Key and value heads; debugmodel has one for each query head.", gt=0)
    ffn_hidden_dim: Int | None = key(None, "Feed-forward width; debugmodel derives it from dim.", gt=0)
    vocab_size: Int | None = key(None, "Rows of the embedding; debugmodel takes the tokenizer's.", gt=0)
    head_dim: Int | None = key(None, "The size of a head; by default dim / n_heads.", gt=0, le=2**16)
    sliding_window: Int | None = key(None, "Positions that a token attends to, itself included; 0 for all.", ge=0)
    norm_eps: Float | None = key(None, "RMSNorm's epsilon.", gt=0)
    rope_theta: Float | None = key(None, "The base of RoPE's wavelengths.", gt=0)
    rope_scaling: Float | None = key(None, "Llama 3.1's scaling factor; 1 turns it off.", ge=1)
    tie_embeddings: bool | None = key(None, "Share one weight between the embedding and the output.")
    n_experts: Int | None = key(None, "Experts in a layer of qwen3_moe or mixtral.", gt=0, le=2**16)
    n_active_experts: Int | None = key(None, "Experts that a token goes to.", gt=0)
    expert_hidden_dim: Int | None = key(None, "An expert's width.", gt=0)
    dense_layers: list[int] | None = key(None, "Layers, counted from 0, with one feed-forward in place of experts.")
    balance_loss: Rate | None = key(None, "Weighs the loss that evens out the experts' load. Unset: 0.01.", ge=0)
    router_z_loss: Rate | None = key(None, "Weighs each layer's mean of logsumexp(router logits)². Unset: 0.", ge=0)
    frozen: list[str] = key([], "Globs over parameter names. These weights do not train, and have no optimizer state.")
    converters: list[str] = key([], "quantize.linear.float8 turns on float8, which needs the float8 extra.")
    print_after_conversion: bool = key(False, "Log the model's modules.")

    @model_serializer(mode="wrap")
    def _without_unresolved_name(self, serialize: Any) -> Any:
        """Written down, the default name would count as set, and could disagree with the folder's family."""
        table = serialize(self)
        is_default = "name" not in self.model_fields_set and self.name == ModelConfig.model_fields["name"].default
        if self.flavor == "auto" and is_default:
            table.pop("name", None)
        return table


class ParamGroupConfig(Section):
    pattern: str = key(..., "A glob over parameter names, such as *norm.weight.")
    name: OptimizerName | None = key(None, "This group's optimizer.")
    lr: Rate | None = key(None, "This group's peak learning rate.", ge=0)
    weight_decay: Rate | None = key(None, "This group's weight decay.", ge=0)


class OptimizerConfig(Section):
    name: OptimizerName = key(
        "AdamW", "AdamW; Adam, which adds its decay to the gradient; Muon, with AdamW beside it; or your own."
    )
    lr: Rate = key(8e-4, "The peak learning rate.", ge=0)
    beta1: Float = key(0.9, "Decay of the first moment.", ge=0, lt=1)
    beta2: Float = key(0.95, "Decay of the second moment.", ge=0, lt=1)
    eps: Float = key(1e-8, "Added to the update's denominator.", ge=1e-30)
    weight_decay: Rate = key(0.1, "Applies to all parameters, unless a group says otherwise.", ge=0)
    momentum: Float = key(0.95, "Muon's.", ge=0, lt=1)
    state_dtype: DType | None = key(None, "The type that moments are stored in. Unset: training.dtype.")
    implementation: Literal["fused", "foreach", "for-loop"] = key("fused", "Which of PyTorch's kernels.")
    param_groups: list[ParamGroupConfig] = key(
        [], "Tables of pattern, name, lr and weight_decay. A parameter joins the first that matches its name."
    )
    early_step_in_backward: bool = key(False, "Step in backward: each weight as soon as its gradient is final.")
    early_step_clipping: str = key("exact", f"What clipping then becomes: {', '.join(CLIPPING_ROUTES)}.")
    clip_value: Float = key(0.01, "Route value: the largest size of a gradient's element.", gt=0)
    clip_window: Int = key(100, "Route median: how many past norms count.", gt=0)
    clip_warmup: Int = key(100, "Route adaptive: steps of exact clipping that set the limits.", gt=0)


class LRSchedulerConfig(Section):
    name: str = key("wsd", "wsd (warm-up, stable, decay, by the keys below), or a registered schedule.")
    warmup_steps: Int = key(10, "Steps of linear warm-up.", ge=0)
    total_steps: Int | None = key(None, "The schedule's length. Unset: training.steps.", gt=0)
    decay_ratio: Float | None = key(None, "The share of steps that decay. Unset: all after warm-up.", ge=0, le=1)
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", "The decay's curve.")
    min_lr_factor: Float = key(0.0, "The share of the peak rate that the decay heads for.", ge=0, le=1)


class DataLoaderConfig(Section):
    num_workers: Int = key(0, "Processes that prepare batches. The order does not depend on it.", ge=0, le=256)
    persistent_workers: bool = key(False, "Keep the workers between passes.")
    pin_memory: bool = key(False, "Pin batches in the loader's own thread, on a GPU.")
    prefetch_factor: Int | None = key(None, "Batches that each worker prepares ahead.", gt=0, le=2**20)


class DatasetConfig(Section):
    dataset: str = key("builtin", "builtin, local, c4, c4_validation or hf:NAME. A path alone means local.")
    dataset_path: str | None = key(None, "A file, folder or glob; for hf:NAME, its data files or URLs.")
    dataset_subset: str | None = key(None, "A streamed dataset's configuration, such as en.")
    dataset_split: str | None = key(None, "A streamed dataset's split. Unset: train, or validation.")
    text_field: str = key("text", "The field or column that holds a row's text, ids or conversation. Dots nest.")
    token_dtype: Literal["uint16", "uint32"] | None = key(None, "The type of the tokens in files without a header.")

    @property
    def is_streamed(self) -> bool:
        return self.dataset in ("c4", "c4_validation") or self.dataset.startswith("hf:")

    @model_validator(mode="before")
    @classmethod
    def _derive_dataset(cls, values: Any) -> Any:
        """Upstream's c4_test is a folder of its checkout, so it means whatever data is at hand."""
        if isinstance(values, dict) and values.get("dataset", "c4_test") == "c4_test":
            return {**values, "dataset": "local" if values.get("dataset_path") else "builtin"}
        return values


class SourceConfig(DatasetConfig):
    weight: Float = key(1.0, "This source's share of the sequences, relative to the others'.", gt=0)


class TrainingConfig(DatasetConfig):
    sources: list[SourceConfig] = key([], "Datasets to mix: tables of the keys above, each with a weight.")
    stream_lanes: Int = key(16, "Independent readers of a stream. The order depends on it.", gt=0, le=2**16)
    stream_shuffle_documents: Int = key(256, "Documents that a lane shuffles at once; 1 keeps their order.", gt=0)
    data_cache_path: str | None = key(None, "Where tokenized text is kept. Unset: ~/.cache/torchtitan.")
    skip_bad_documents: bool = key(False, "Count and skip broken rows in place of stopping at them.")
    mask_documents: bool = key(False, "Keep attention from crossing document boundaries.")
    steps: Int = key(100, "The last step of the run.", gt=0)
    max_tokens: Int | None = key(None, "The run's length in tokens, in place of steps; rounded up to a step.", gt=0)
    epochs: Float | None = key(None, "The same in passes over the data, which must be one local source.", gt=0, le=1e9)
    seq_len: Int = key(128, "Tokens in a sequence.", gt=0, le=2**24)
    local_batch_size: Int = key(8, "Sequences that a data-parallel rank runs at once.", gt=0, le=2**24)
    global_batch_size: Int = key(
        -1, "Sequences in a step. -1: local_batch_size × data-parallel ranks; more accumulates.", ge=-1, le=2**24
    )
    max_norm: Float = key(1.0, "Clip the whole model's gradient to this norm; 0 turns clipping off.", ge=0)
    norm_type: float = key(2.0, "The p of that norm; inf is allowed.", gt=0)
    loss: str = key("cross_entropy", "What is minimized: cross_entropy, or a registered loss.")
    z_loss: Rate = key(0.0, "Adds this × the mean of logsumexp(logits)² to it.", ge=0)
    max_skipped_steps: Int = key(10, "Stop after this many steps in a row whose norm is not finite.", gt=0)
    spike_sigma: Float = key(
        0.0, "Skip a step whose norm is this many standard deviations over the recent mean, such as 6; 0 is off.", ge=0
    )
    skip_steps: list[str] = key([], "Steps whose batch is passed over: numbers, or ranges such as 1200-1500.")
    dtype: DType = key("float32", "The type of the master weights. bfloat16 is rounded stochastically.")
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "The type to compute in. auto: bfloat16 on a GPU that has it, otherwise float32."
    )
    mixed_precision_reduce: Literal["float32"] = key("float32", "The type that FSDP sums gradients in.")
    enable_cpu_offload: bool = key(False, "Keep weights, gradients and moments in host memory.")
    loss_chunk_tokens: Int | None = key(
        None, "Tokens whose logits exist at once. Unset: 4096 on a GPU, 256 on a CPU.", gt=0
    )
    gc_freq: Int = key(50, "Steps between garbage collections, which all ranks then do together.", gt=0)
    gc_debug: bool = key(False, "Collect at every step, and warn of tensors in reference cycles.")
    dataloader: DataLoaderConfig = DataLoaderConfig.model_construct()

    @property
    def datasets(self) -> Sequence[DatasetConfig]:
        return self.sources or [self]

    @property
    def has_stream(self) -> bool:
        return any(data.is_streamed for data in self.datasets)

    def compute_dtype(self, device_type: str) -> str:
        usual = "bfloat16" if device_type == "cuda" else "float32"
        return usual if self.mixed_precision_param == "auto" else self.mixed_precision_param

    def chunk_tokens(self, device_type: str) -> int:
        """Small chunks suit a CPU's caches, but leave a GPU idle."""
        return self.loss_chunk_tokens or (4096 if device_type == "cuda" else 256)


class ValidationConfig(DatasetConfig):
    enable: bool = key(False, "Validate at an interval, and after the last step.")
    held_out_share: Float | None = key(
        None, "Keep this last share of the training data out of training, and validate on it.", gt=0, lt=1
    )
    freq: Int = key(10, "Steps between validations.", gt=0)
    steps: Int = key(-1, "How much to read, in multiples of the global batch. -1: all.", ge=-1)
    seq_len: Int | None = key(None, "Unset: training.seq_len.", gt=0, le=2**24)
    local_batch_size: Int | None = key(None, "Unset: training.local_batch_size.", gt=0, le=2**24)
    dataloader: DataLoaderConfig = DataLoaderConfig.model_construct()


class ParallelismConfig(Section):
    data_parallel_replicate_degree: Int = key(1, "Replicas of the model; with sharding, HSDP.", gt=0)
    data_parallel_shard_degree: Int = key(-1, "FSDP's degree. -1: the ranks that remain.", ge=-1)
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = key(
        "default", "Free gathered weights after forward. default: yes, except in a pipeline."
    )
    tensor_parallel_degree: Int = key(1, "Tensor parallelism, with sequence and loss parallel.", gt=0)
    disable_loss_parallel: bool = key(False, "Gather the output weight in place of splitting the logits.")
    enable_async_tensor_parallel: bool = key(False, "Overlap its collectives with products. Needs compile and GPUs.")
    context_parallel_degree: Int = key(1, "Ranks that share each sequence's positions.", gt=0)
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = key(
        "allgather", "Gather keys and values, or swap positions for heads (Ulysses)."
    )
    context_parallel_load_balancer: Literal["headtail", "ptrr", "none"] = key(
        "headtail", "A rank's positions: one early and one late run, runs dealt in turn, or one run."
    )
    expert_parallel_degree: Int = key(1, "Ranks that divide the experts, out of FSDP's, CP's and TP's.", gt=0)
    pipeline_parallel_degree: Int = key(1, "Ranks along the pipeline.", gt=0)
    pipeline_parallel_schedule: PipelineSchedule = key("1F1B", "The order of the stages' work.")
    pipeline_parallel_schedule_csv: str = key("", "A schedule of your own: one row of actions for each rank.")
    pipeline_parallel_microbatch_size: Int = key(1, "Sequences in a microbatch.", gt=0)
    pipeline_parallel_layers_per_stage: Int | None = key(None, "Sets the number of stages.", gt=0)
    pipeline_parallel_first_stage_less_layers: Int = key(1, "Layers that the embedding counts as.", ge=0)
    pipeline_parallel_last_stage_less_layers: Int = key(1, "Layers that the output counts as.", ge=0)
    pipeline_parallel_split_points: list[str] = key([], "Modules that each start a stage, such as layers.4.")
    module_fqns_per_model_part: list[list[str]] | None = key(None, "The modules of each stage, by name.")


class ActivationCheckpointConfig(Section):
    mode: Literal["none", "full", "selective", "memory_budget"] = key(
        "none", "What backward recomputes. memory_budget needs compile.enable."
    )
    selective_ac_option: str = key(
        "2", "Mode selective: a number n for every nth layer, or op.", pattern=r"^(op|[1-9][0-9]{0,5})$"
    )
    per_op_sac_force_recompute_mm_shapes_by_fqns: list[str] = key(
        ["moe.router.gate"], "Option op: also recompute products shaped like these linear layers'."
    )
    memory_budget: Float = key(0.5, "Mode memory_budget: the share of activations kept.", ge=0, le=1)
    early_stop: bool = key(True, "Stop recomputing once backward has what it needs.")
    preserve_rng_state: bool = key(True, "Recompute with the same random state.")
    determinism_check: Literal["default", "none"] = key("default", "Compare recomputed shapes and types.")
    debug: bool = key(False, "Trace the operations, to explain a mismatch.")

    @property
    def by_operation(self) -> bool:
        return self.mode == "selective" and self.selective_ac_option == "op"

    def covers(self, layer: int) -> bool:
        if self.mode == "selective" and not self.by_operation:
            return (layer + 1) % int(self.selective_ac_option) == 0
        return self.mode in ("full", "selective")


class CompileConfig(Section):
    enable: bool = key(False, "Use torch.compile.")
    components: list[str] = key(
        ["model", "loss"],
        "model compiles each block; loss, each chunk's softmax; optimizer, Adam's bfloat16 update and its undo.",
    )
    backend: str = key("inductor", "The backend of torch.compile.")

    def compiles(self, component: str) -> bool:
        return self.enable and component in self.components

    @property
    def optimizer_backend(self) -> str | None:
        return self.backend if self.compiles("optimizer") else None


class Float8Config(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = key(None, "Unset: tensorwise.")
    filter_fqns: list[str] = key([], "Linear layers whose names contain one of these stay as they are.")
    emulate: bool = key(False, "Round as float8 does, on any hardware. Slow; for tests.")
    enable_fsdp_float8_all_gather: bool = key(False, "Accepted with a notice: weights are cast after the gather.")
    precompute_float8_dynamic_scale_for_fsdp: bool = key(False, "Accepted with the same notice.")


class QuantizeLinearConfig(Section):
    float8: Float8Config = Float8Config.model_construct()


class QuantizeConfig(Section):
    linear: QuantizeLinearConfig = QuantizeLinearConfig.model_construct()


class ProfilingConfig(Section):
    enable_profiling: bool = key(False, "Write a Chrome trace for each rank.")
    save_traces_folder: str = key("profile_traces", "Under the dump folder.")
    profile_freq: Int = key(10, "Steps between traces, and between snapshots.", gt=0)
    profiler_active: Int = key(1, "Steps in a trace.", gt=0)
    profiler_warmup: Int = key(3, "Steps that the profiler runs before a trace.", ge=0)
    enable_memory_snapshot: bool = key(False, "Write CUDA memory snapshots, and one on a failure.")
    save_memory_snapshot_folder: str = key("memory_snapshot", "Under the dump folder.")


class CheckpointConfig(Section):
    enable: bool = key(False, "Save checkpoints, and resume from the newest.")
    folder: str = key("checkpoint", "Under the dump folder.", min_length=1)
    interval: Int = key(500, "Steps between saves. The last step is always saved.", gt=0)
    interval_seconds: Float | None = key(None, "Also save when this long has passed since a save.", gt=0)
    keep_latest_k: Int = key(10, "Saves to keep: 0 for all, or at least 2.", ge=0)
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key(
        "disabled", "Write in the background, from a copy in host memory."
    )
    load_step: Int = key(-1, "Go back to this step, once. -1: resume from the newest good save.", ge=-1)
    branch: str = key("", "Any new name makes load_step and exclude_from_loading apply once more.", max_length=200)
    load_only: bool = key(False, "Load, but never save.")
    exclude_from_loading: list[str] = key(
        [], "What starts afresh, once: optimizer, lr_scheduler, dataloader, train_state."
    )
    allow_tokenizer_change: bool = key(False, "Load weights that were trained with another tokenizer.")
    initial_load_path: str | None = key(None, "What to start from while the folder holds no checkpoint.")
    initial_load_model_only: bool = key(True, "Take only the weights from it.")
    initial_load_in_hf: bool = key(False, "It is a Hugging Face folder; by default, model.hf_assets_path.")
    enable_first_step_checkpoint: bool = key(False, "Save after step 1, to find a fault early.")
    create_seed_checkpoint: bool = key(False, "Save the initial weights as step-0, and exit.")
    last_save_model_only: bool = key(False, "The last save holds only weights, so it cannot be resumed.")
    last_save_in_hf: bool = key(False, "The last save also holds a Hugging Face model.")
    export_dtype: Literal["float32", "bfloat16", "float16"] = key(
        "float32", "The type of the weights in those two kinds of last save."
    )

    @property
    def saves(self) -> bool:
        return self.enable and not self.load_only


class MetricsConfig(Section):
    log_freq: Int = key(10, "Steps between records. First, last and skipped steps always have one.", gt=0)
    layer_norms: bool = key(False, "Also record each layer's gradient, weight and update norm.")
    enable_tensorboard: bool = key(False, "Write TensorBoard events.")
    enable_wandb: bool = key(False, "Log to Weights & Biases, which needs the wandb extra.")
    save_tb_folder: str = key("tb", "Under the dump folder.")
    save_for_all_ranks: bool = key(False, "Every rank writes its own TensorBoard events.")
    disable_color_printing: bool = key(False, "No colour on the terminal, as with NO_COLOR.")


class CommConfig(Section):
    init_timeout_seconds: Timeout = key(300, "How long a rank waits for others until the first step ends.", gt=0)
    train_timeout_seconds: Timeout = key(100, "How long it waits after that.", gt=0)
    file_timeout_seconds: Timeout = key(1800, "How long it waits while others save, load, download or stream.", gt=0)
    trace_buf_size: Int = key(20_000, "Collectives that NCCL's flight recorder keeps; 0 turns it off.", ge=0)
    save_traces_folder: str = key("comm_traces", "Where it writes them on a timeout, under the dump folder.")
    save_traces_file_prefix: str = key("rank_", "The start of those files' names.")
    mode: Literal["default", "fake_backend"] = key("default", "fake_backend: a dry run of one of NGPU ranks.")


class DebugConfig(Section):
    seed: Int = key(0, "Sets the initial weights and the order of the data.", ge=0)
    deterministic: bool = key(False, "Use only deterministic kernels; a GPU needs this to repeat bit for bit.")
    deterministic_warn_only: bool = key(False, "Warn in place of failing where there is no such kernel.")


class ExperimentalConfig(Section):
    custom_import: str = key(
        "", "Modules or .py files, joined by commas, that register models, optimizers, config sections and more."
    )


class Config(Section):
    job: JobConfig = JobConfig.model_construct()
    model: ModelConfig = ModelConfig.model_construct()
    training: TrainingConfig = TrainingConfig.model_construct()
    validation: ValidationConfig = ValidationConfig.model_construct()
    optimizer: OptimizerConfig = OptimizerConfig.model_construct()
    lr_scheduler: LRSchedulerConfig = LRSchedulerConfig.model_construct()
    parallelism: ParallelismConfig = ParallelismConfig.model_construct()
    activation_checkpoint: ActivationCheckpointConfig = ActivationCheckpointConfig.model_construct()
    compile: CompileConfig = CompileConfig.model_construct()
    quantize: QuantizeConfig = QuantizeConfig.model_construct()
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()
    metrics: MetricsConfig = MetricsConfig.model_construct()
    profiling: ProfilingConfig = ProfilingConfig.model_construct()
    comm: CommConfig = CommConfig.model_construct()
    debug: DebugConfig = DebugConfig.model_construct()
    experimental: ExperimentalConfig = ExperimentalConfig.model_construct()

    _registered: dict[str, Any] = PrivateAttr(default={})

    if not TYPE_CHECKING:  # so that mypy still finds a misspelt section

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in self._registered:
                return self._registered[name]
            return super().__getattr__(name)

    @property
    def checkpoint_folder(self) -> Path:
        return self.job.folder / self.checkpoint.folder

    @property
    def registered_sections(self) -> dict[str, Any]:
        """The sections that plug-ins added with `register_config`, by name."""
        return dict(self._registered)

    def value_of(self, name: str) -> Any:
        """The value of a key, by its dotted name."""
        return attrgetter(name)(self)

    def sets(self, name: str) -> bool:
        """Whether a key differs from its default."""
        section, _, leaf = name.partition(".")
        key = KEYS.get(name) or key_of(name, fields_of(type(self._registered[section]))[leaf])
        return bool(self.value_of(name) != key.default)

    def with_values(self, values: dict[str, Any]) -> "Config":
        """A copy with these section.key values, which are not checked."""
        config = self
        for name, value in values.items():
            section, leaf = name.split(".")
            options = copy.copy(getattr(config, section))
            object.__setattr__(options, leaf, value)  # sections are frozen
            config = config.with_section(section, options)
        return config

    def with_section(self, name: str, options: Any) -> "Config":
        """A copy with this section, built in or registered."""
        if name in Config.model_fields:
            return self.model_copy(update={name: options})
        config = self.model_copy()
        config._registered = {**self._registered, name: options}
        return config


KEYS = {key.name: key for key in keys_of(Config)}
