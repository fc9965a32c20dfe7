"""Every config key with its type, default and help text. `--help` and docs/reference.md are generated from this."""

import copy
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, PrivateAttr, model_serializer, model_validator

from torchtitan.config.fields import Coefficient, Float, Int, Section, Timeout, fields_of, key, key_of, keys_of
from torchtitan.config.routes import ROUTE_TRAITS
from torchtitan.utils.files import user_path
from torchtitan.utils.remote import Location, Url, is_url, user_location
from torchtitan.utils.remote.url import DEFAULT_TIMEOUT_SECONDS

DType = Literal["float32", "bfloat16"]
OPTIMIZERS = ["AdamW", "Adam", "Muon"]  # register_optimizer adds to this
_OPTIMIZERS_BY_LOWERCASE = {name.lower(): name for name in OPTIMIZERS}
OptimizerName = Annotated[str, AfterValidator(lambda name: _OPTIMIZERS_BY_LOWERCASE.get(name.lower(), name))]
PipelineSchedule = Literal[
    "1F1B", "GPipe", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"
]


class JobConfig(Section):
    config_file: str | None = key(None, "The TOML file to read, or the name of a shipped config. Flags override it.")
    dump_folder: str = key("./outputs", "The output folder for logs, metrics and checkpoints.", min_length=1)
    description: str = key("default job", "A description of the run, for the log.")
    print_config: bool = key(False, "Log the resolved configuration at startup.")
    save_config_file: str | None = key(None, "Also write the configuration as JSON to this path in the dump folder.")
    sample_tokens: Int | None = key(
        None, "Tokens of sample text to generate after the last step. Unset: 120 for debugmodel on one process.", ge=0
    )

    @property
    def folder(self) -> Path:
        return user_path(self.dump_folder)


class ModelConfig(Section):
    model_config = ConfigDict(extra="allow")  # for the keys that a family declares; see family_keys.py

    name: str = key(
        "llama3", "The model family: llama3, mistral, qwen2, qwen3, qwen3_moe, mixtral, deepseek_v3 or your own."
    )
    flavor: str = key(
        "debugmodel",
        "The preset size: debugmodel, a published size such as 8B, or auto to read hf_assets_path's config.json.",
    )
    tokenizer_path: str | None = key(
        None,
        "A tokenizer file, folder or hub name, or a tiktoken encoding. Unset: that of hf_assets_path, or else bytes.",
    )
    hf_assets_path: str | None = key(None, "A Hugging Face folder or hub name, for its tokenizer and config.json.")
    chat_template: str | None = key(
        None, "A Jinja chat template file. Unset: the template of the checkpoint or the tokenizer.", min_length=1
    )
    dim: Int | None = key(None, "The hidden size. Like the keys below, it overrides the flavor's value.", gt=0)
    n_layers: Int | None = key(None, "The number of transformer blocks.", gt=0, le=10_000)
    n_heads: Int | None = key(None, "The number of query heads.", gt=0)
    n_kv_heads: Int | None = key(None, "The number of key/value heads (GQA). For debugmodel, n_heads.", gt=0)
    ffn_hidden_dim: Int | None = key(None, "The feed-forward hidden size. debugmodel derives it from dim.", gt=0)
    vocab_size: Int | None = key(None, "The vocabulary size. For debugmodel, the tokenizer's.", gt=0)
    head_dim: Int | None = key(None, "The size of an attention head. By default, dim / n_heads.", gt=0, le=2**16)
    sliding_window: Int | None = key(None, "Tokens that a query attends to, itself included. 0: all of them.", ge=0)
    full_attention_layers: list[int] | None = key(None, "Layers, from 0, that ignore sliding_window.")
    norm_eps: Float | None = key(None, "RMSNorm's epsilon.", gt=0)
    rope_theta: Float | None = key(None, "RoPE's base (theta).", gt=0)
    rope_scaling: Float | None = key(None, "The factor of RoPE scaling, for every rope_type. 1: no scaling.", ge=1)
    rope_type: Literal["llama3", "yarn", "linear"] | None = key(None, "The kind of RoPE scaling. Unset: llama3.")
    rope_original_context: Int | None = key(
        None, "The context length before RoPE scaling. Unset: the folder's, or else 8192. yarn requires one.", gt=0
    )
    yarn_beta_fast: Float | None = key(
        None, "YaRN does not scale channels with more rotations than this in the original context. Unset: 32.", gt=0
    )
    yarn_beta_slow: Float | None = key(None, "YaRN fully scales channels with fewer rotations. Unset: 1.", gt=0)
    yarn_truncate: bool | None = key(None, "Round the ends of YaRN's ramp to whole channels. Unset: true.")
    yarn_attention_factor: Float | None = key(
        None, "YaRN's factor for RoPE's cosines and sines. Unset or 0: derived from rope_scaling.", ge=0
    )
    yarn_mscale: Float | None = key(None, "YaRN's mscale, as in transformers. 0: none.", ge=0)
    yarn_mscale_all_dim: Float | None = key(None, "YaRN's mscale_all_dim, as in transformers. 0: none.", ge=0)
    tie_embeddings: bool | None = key(None, "Tie the output projection's weight to the token embedding.")
    n_experts: Int | None = key(None, "The routed experts in each MoE layer.", gt=0, le=2**16)
    n_active_experts: Int | None = key(None, "The number of experts that each token is routed to (top-k).", gt=0)
    expert_hidden_dim: Int | None = key(None, "The hidden size of each expert.", gt=0)
    dense_layers: list[int] | None = key(None, "Layers, from 0, with a dense feed-forward instead of experts.")
    balance_loss: Coefficient | None = key(
        None, "The coefficient of the load-balancing loss. Unset: 0.01, but 0 for deepseek_v3.", ge=0
    )
    router_z_loss: Coefficient | None = key(
        None, "The coefficient of the router z-loss, each layer's mean of logsumexp(router logits)². Unset: 0.", ge=0
    )
    base_dim: Int | None = key(None, "muP: the width at which optimizer.lr was tuned. Unset: muP is off.", gt=0)
    frozen: list[str] = key([], "Globs over the names of parameters to freeze. They have no optimizer state.")
    converters: list[str] = key([], "Add quantize.linear.float8 for float8 training, which needs the float8 extra.")
    print_after_conversion: bool = key(False, "Log the model's modules after the converters are applied.")

    @property
    def family_values(self) -> dict[str, Any]:
        """The values that are set for keys that a family declares, by field name."""
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    @model_serializer(mode="wrap")
    def _omit_default_name(self, serialize: Any) -> Any:
        """With flavor "auto", a saved default name would count as set, and could contradict config.json."""
        table = serialize(self)
        is_default = "name" not in self.model_fields_set and self.name == ModelConfig.model_fields["name"].default
        if self.flavor == "auto" and is_default:
            table.pop("name", None)
        return table


class ParamGroupConfig(Section):
    pattern: str = key(..., "A glob over parameter names, such as *norm.weight.")
    name: OptimizerName | None = key(None, "This group's optimizer. Unset: as optimizer.name assigns.")
    lr: Coefficient | None = key(None, "This group's peak learning rate. Unset: optimizer.lr.", ge=0)
    weight_decay: Coefficient | None = key(None, "This group's weight decay. Unset: optimizer.weight_decay.", ge=0)


class OptimizerConfig(Section):
    name: OptimizerName = key(
        "AdamW",
        "AdamW; Adam, which adds weight decay to the gradient; Muon, with AdamW for the weights that Muon does not "
        "update; or your own.",
    )
    lr: Coefficient = key(8e-4, "The peak learning rate.", ge=0)
    beta1: Float = key(0.9, "Adam's decay rate for the first moment.", ge=0, lt=1)
    beta2: Float = key(0.95, "Adam's decay rate for the second moment.", ge=0, lt=1)
    eps: Float = key(1e-8, "Adam's epsilon, which is added to the update's denominator.", ge=1e-30)
    weight_decay: Coefficient = key(0.1, "The weight decay of all parameters, unless a group overrides it.", ge=0)
    momentum: Float = key(0.95, "Muon's momentum.", ge=0, lt=1)
    state_dtype: DType | None = key(None, "The dtype of the optimizer state. Unset: training.dtype.")
    implementation: Literal["fused", "foreach", "for-loop"] = key("fused", "Which of PyTorch's kernels to use.")
    param_groups: list[ParamGroupConfig] = key(
        [],
        "Parameter groups, as tables of pattern, name, lr and weight_decay. A parameter joins the first group that "
        "matches.",
    )
    early_step_in_backward: bool = key(
        False, "Run the optimizer in backward: update each weight as soon as its gradient is final."
    )
    early_step_clipping: str = key(
        "exact", f"The route, or way to clip gradients, with the optimizer in backward: {', '.join(ROUTE_TRAITS)}."
    )
    clip_value: Float = key(0.01, "For the route value: the limit on each gradient element's absolute value.", gt=0)
    clip_window: Int = key(100, "For the route median: the number of past gradient norms to use.", gt=0)
    clip_warmup: Int = key(100, "For the route adaptive: the steps of exact clipping that set its thresholds.", gt=0)


class LRSchedulerConfig(Section):
    name: str = key("wsd", "The schedule: wsd (warmup, stable, decay; set by the keys below), or your own.")
    warmup_steps: Int = key(10, "The number of linear warmup steps.", ge=0)
    total_steps: Int | None = key(None, "The schedule's length in steps. Unset: training.steps.", gt=0)
    decay_ratio: Float | None = key(
        None,
        "The fraction of total_steps in the final decay, or of their tokens under training.batch_schedule. Unset: all "
        "steps after warmup.",
        ge=0,
        le=1,
    )
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", "The shape of the decay.")
    min_lr_factor: Float = key(0.0, "The learning rate's floor, as a fraction of the peak.", ge=0, le=1)


class DataLoaderConfig(Section):
    num_workers: Int = key(0, "The number of worker processes. It does not affect the data order.", ge=0, le=256)
    persistent_workers: bool = key(False, "Keep the workers alive between passes over the data.")
    pin_memory: bool = key(False, "On a GPU, copy batches to pinned memory in the dataloader's own thread.")
    prefetch_factor: Int | None = key(None, "The number of batches that each worker loads in advance.", gt=0, le=2**20)


class DatasetConfig(Section):
    dataset: str = key(
        "builtin", "builtin, local, or a stream: c4, c4_validation or hf:NAME. Setting only dataset_path implies local."
    )
    dataset_path: str | None = key(
        None, "A file, folder or glob, which for token files may be in a bucket. For hf:NAME, its data files or URLs."
    )
    dataset_subset: str | None = key(None, "A streamed dataset's configuration name, such as en.")
    dataset_split: str | None = key(None, "A streamed dataset's split. Unset: train, or validation when validating.")
    text_field: str = key(
        "text", "The field or column with each row's text, token ids or conversation. Use dots for a nested field."
    )
    token_dtype: Literal["uint16", "uint32"] | None = key(
        None, "The dtype of token files that have no header. It also selects them over text beside them."
    )

    @property
    def is_streamed(self) -> bool:
        return self.dataset in ("c4", "c4_validation") or self.dataset.startswith("hf:")

    @property
    def source_name(self) -> str:
        """The name in logs and checkpoints. At a resume, other content under the same name is an error."""
        if self.dataset == "local":
            return str(self.dataset_path)
        split = self.dataset_split and f"(split {self.dataset_split})"
        return " ".join(filter(None, [self.dataset, self.dataset_subset, self.dataset_path, split]))

    @model_validator(mode="before")
    @classmethod
    def _derive_dataset(cls, values: Any) -> Any:
        """Chooses local or builtin if dataset is unset, or is c4_test, which exists only in upstream's repository."""
        if isinstance(values, dict) and values.get("dataset", "c4_test") == "c4_test":
            return {**values, "dataset": "local" if values.get("dataset_path") else "builtin"}
        return values


class SourceConfig(DatasetConfig):
    weight: Float = key(1.0, "This source's share of the sequences, relative to the other sources' weights.", gt=0)


class BatchScheduleEntry(Section):
    tokens: Int = key(..., "The entry applies to the steps that start with at least this many tokens seen.", ge=0)
    global_batch_size: Int = key(..., "The sequences per optimizer step.", gt=0, le=2**24)


class TrainingConfig(DatasetConfig):
    sources: list[SourceConfig] = key([], "A mix of datasets, as tables of the keys above, each with a weight.")
    stream_lanes: Int = key(
        16, "The number of independent readers (lanes) of a stream. It affects the data order.", gt=0, le=2**16
    )
    stream_shuffle_documents: Int = key(256, "The documents that a lane shuffles at once. 1: no shuffling.", gt=0)
    data_cache_path: str | None = key(None, "The cache folder for tokenized text. Unset: ~/.cache/torchtitan.")
    skip_bad_documents: bool = key(False, "Skip and count malformed rows, instead of failing on the first.")
    mask_documents: bool = key(False, "Mask attention across document boundaries.")
    steps: Int = key(100, "The step at which training ends.", gt=0)
    max_tokens: Int | None = key(None, "The run's length in tokens, instead of steps. Rounded up to a step.", gt=0)
    epochs: Float | None = key(
        None, "The run's length in epochs, instead of steps. The data must be one local source.", gt=0, le=1e9
    )
    seq_len: Int = key(128, "The sequence length in tokens.", gt=0, le=2**24)
    local_batch_size: Int = key(
        8, "The sequences per data-parallel rank in each gradient accumulation step.", gt=0, le=2**24
    )
    global_batch_size: Int = key(
        -1,
        "The sequences per optimizer step. -1: local_batch_size × data-parallel ranks. A multiple of that turns on "
        "gradient accumulation.",
        ge=-1,
        le=2**24,
    )
    batch_schedule: list[BatchScheduleEntry] = key(
        [], "Replaces global_batch_size with tables of tokens and global_batch_size, in order, starting at 0 tokens."
    )
    max_norm: Float = key(1.0, "Clip gradients to this global norm. 0: no clipping.", ge=0)
    norm_type: float = key(2.0, "The p of the gradient's p-norm. inf is allowed.", gt=0)
    loss: str = key("cross_entropy", "The loss function: cross_entropy, or your own.")
    z_loss: Coefficient = key(0.0, "The coefficient of the z-loss, the mean of logsumexp(logits)².", ge=0)
    max_skipped_steps: Int = key(10, "Fail after this many consecutive steps with a non-finite gradient norm.", gt=0)
    spike_sigma: Float = key(
        0.0,
        "Skip a step whose gradient norm is this many standard deviations above the recent mean, such as 6. 0: off.",
        ge=0,
    )
    skip_steps: list[str] = key([], "Steps whose batches are skipped: numbers, or ranges such as 1200-1500.")
    dtype: DType = key("float32", "The dtype of the master weights. bfloat16 uses stochastic rounding.")
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "The compute dtype. auto: bfloat16 on a GPU that supports it, and otherwise float32."
    )
    mixed_precision_reduce: Literal["float32"] = key("float32", "The dtype in which FSDP reduces gradients.")
    enable_cpu_offload: bool = key(False, "Offload weights, gradients and optimizer state to CPU memory.")
    loss_chunk_tokens: Int | None = key(
        None,
        "The chunked loss computes logits for this many tokens at a time. Unset: 4096 on a GPU, 256 on a CPU.",
        gt=0,
    )
    gc_freq: Int = key(50, "The steps between Python garbage collections, which all ranks run together.", gt=0)
    gc_debug: bool = key(False, "Collect garbage at every step, and warn of tensors in reference cycles.")
    dataloader: DataLoaderConfig = DataLoaderConfig.model_construct()

    @property
    def datasets(self) -> Sequence[DatasetConfig]:
        return self.sources or [self]

    @property
    def dataset_weights(self) -> list[float]:
        """The weight of each of `datasets` in the mix."""
        return [source.weight for source in self.sources] or [1]

    @property
    def final_batch_size(self) -> int:
        """The unit of keys that count global batches. -1 if it depends on the number of ranks."""
        return self.batch_schedule[-1].global_batch_size if self.batch_schedule else self.global_batch_size

    @property
    def reads_over_network(self) -> bool:
        return self.has_stream or any(is_url(data.dataset_path) for data in self.datasets)

    @property
    def has_stream(self) -> bool:
        return any(data.is_streamed for data in self.datasets)

    def compute_dtype(self, device_type: str) -> str:
        if self.mixed_precision_param == "auto":
            return "bfloat16" if device_type == "cuda" else "float32"
        return self.mixed_precision_param

    def chunk_tokens(self, device_type: str) -> int:
        """Small loss chunks fit a CPU's caches, but underuse a GPU."""
        return self.loss_chunk_tokens or (4096 if device_type == "cuda" else 256)


class ValidationConfig(DatasetConfig):
    enable: bool = key(False, "Validate every freq steps, and after the last step.")
    held_out_share: Float | None = key(
        None, "Hold out this fraction from the end of the training data, and validate on it.", gt=0, lt=1
    )
    freq: Int = key(10, "The steps between validations.", gt=0)
    steps: Int = key(-1, "The number of global batches to validate on. -1: all the data.", ge=-1)
    seq_len: Int | None = key(None, "The sequence length. Unset: training.seq_len.", gt=0, le=2**24)
    local_batch_size: Int | None = key(None, "Per rank. Unset: training.local_batch_size.", gt=0, le=2**24)
    tasks: list[str] = key([], "Tasks of lm-evaluation-harness to score, even without enable. Needs the tasks extra.")
    tasks_path: str | None = key(None, "A folder of your own YAML task files.")
    task_limit: Int | None = key(None, "Score only this many examples of each task. Unset: all.", gt=0)
    task_fewshot: Int | None = key(None, "The few-shot examples in each prompt. Unset: the task's own number.", ge=0)
    task_freq: Int | None = key(None, "The steps between scorings of the tasks. Unset: freq.", gt=0)
    dataloader: DataLoaderConfig = DataLoaderConfig.model_construct()


class ParallelismConfig(Section):
    data_parallel_replicate_degree: Int = key(1, "The number of model replicas: DDP, or HSDP with sharding.", gt=0)
    data_parallel_shard_degree: Int = key(-1, "The FSDP degree. -1: all ranks that the other degrees leave.", ge=-1)
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = key(
        "default", "Whether FSDP frees unsharded weights after forward. default: yes, except in a pipeline."
    )
    tensor_parallel_degree: Int = key(1, "The TP degree. TP includes sequence and loss parallelism.", gt=0)
    disable_loss_parallel: bool = key(False, "With TP, all-gather the output weight instead of sharding the logits.")
    enable_async_tensor_parallel: bool = key(False, "Overlap TP's collectives and matmuls. Needs compile and GPUs.")
    context_parallel_degree: Int = key(1, "The CP degree: the number of ranks that split each sequence.", gt=0)
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = key(
        "allgather", "allgather gathers keys and values. alltoall exchanges sequence shards for head shards (Ulysses)."
    )
    context_parallel_load_balancer: Literal["headtail", "ptrr", "none"] = key(
        "headtail",
        "How CP splits a sequence. headtail: one early and one late chunk per rank. ptrr: the same, repeated with "
        "small chunks. none: one contiguous chunk.",
    )
    expert_parallel_degree: Int = key(1, "The EP degree. It adds no ranks, but reuses those of FSDP × CP × TP.", gt=0)
    pipeline_parallel_degree: Int = key(1, "The PP degree: the number of pipeline ranks.", gt=0)
    pipeline_parallel_schedule: PipelineSchedule = key("1F1B", "The pipeline schedule.")
    pipeline_parallel_schedule_csv: str = key("", "A custom schedule: a CSV file with one row of actions per rank.")
    pipeline_parallel_microbatch_size: Int = key(1, "The sequences per pipeline microbatch.", gt=0)
    pipeline_parallel_layers_per_stage: Int | None = key(None, "Layers per stage; sets the stage count.", gt=0)
    pipeline_parallel_first_stage_less_layers: Int = key(
        1, "When stages are balanced, the embedding counts as this many layers.", ge=0
    )
    pipeline_parallel_last_stage_less_layers: Int = key(
        1, "When stages are balanced, the output head counts as this many layers.", ge=0
    )
    pipeline_parallel_split_points: list[str] = key([], "The modules that start a new stage, such as layers.4.")
    module_fqns_per_model_part: list[list[str]] | None = key(None, "The names of the modules in each pipeline stage.")


class ActivationCheckpointConfig(Section):
    mode: Literal["none", "full", "selective", "memory_budget"] = key(
        "none", "Which activations to recompute in backward. memory_budget needs compile.enable."
    )
    selective_ac_option: str = key(
        "2",
        "For mode selective: a number n to checkpoint every nth layer, or op to choose by operator.",
        pattern=r"^(op|[1-9][0-9]{0,5})$",
    )
    per_op_sac_force_recompute_mm_shapes_by_fqns: list[str] = key(
        ["moe.router.gate"], "For the option op: also recompute matmuls with the same shapes as these linear layers."
    )
    memory_budget: Float = key(0.5, "For mode memory_budget: the fraction of activation memory to keep.", ge=0, le=1)
    early_stop: bool = key(True, "Stop recomputing as soon as backward has the tensors that it needs.")
    preserve_rng_state: bool = key(True, "Recompute with the RNG state of the original forward.")
    determinism_check: Literal["default", "none"] = key("default", "Whether to check recomputed shapes and dtypes.")
    debug: bool = key(False, "Trace the operators, to explain a mismatch in recomputation.")

    @property
    def by_operation(self) -> bool:
        return self.mode == "selective" and self.selective_ac_option == "op"

    def covers(self, layer: int) -> bool:
        """Whether the transformer block with this index is checkpointed."""
        if self.mode == "selective" and not self.by_operation:
            return (layer + 1) % int(self.selective_ac_option) == 0
        return self.mode in ("full", "selective")


class CompileConfig(Section):
    enable: bool = key(False, "Use torch.compile.")
    components: list[str] = key(
        ["model", "loss"],
        "What to compile. model: each transformer block. loss: each chunk's softmax. optimizer: Adam's bfloat16 "
        "update and its undo.",
    )
    backend: str = key("inductor", "The backend of torch.compile.")

    def compiles(self, component: str) -> bool:
        return self.enable and component in self.components

    @property
    def optimizer_backend(self) -> str | None:
        return self.backend if self.compiles("optimizer") else None


class Float8Config(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = key(
        None, "The float8 scaling recipe. Unset: tensorwise."
    )
    filter_fqns: list[str] = key([], "Do not convert linear layers whose names contain one of these strings.")
    emulate: bool = key(False, "Emulate float8 on any hardware. It is slow, and meant for tests.")
    enable_fsdp_float8_all_gather: bool = key(False, "Only logs a notice: weights are cast after the all-gather.")
    precompute_float8_dynamic_scale_for_fsdp: bool = key(False, "Only logs the same notice.")


class QuantizeLinearConfig(Section):
    float8: Float8Config = Float8Config.model_construct()


class QuantizeConfig(Section):
    linear: QuantizeLinearConfig = QuantizeLinearConfig.model_construct()


class ProfilingConfig(Section):
    enable_profiling: bool = key(False, "Run the PyTorch profiler, and write a Chrome trace for each rank.")
    save_traces_folder: str = key("profile_traces", "The folder for traces, within the dump folder.")
    profile_freq: Int = key(10, "The steps between traces, and between memory snapshots.", gt=0)
    profiler_active: Int = key(1, "The number of steps in each trace.", gt=0)
    profiler_warmup: Int = key(3, "The profiler's warmup steps before each trace.", ge=0)
    enable_memory_snapshot: bool = key(False, "Write CUDA memory snapshots periodically, and on a failure.")
    save_memory_snapshot_folder: str = key("memory_snapshot", "The folder for snapshots, within the dump folder.")


class CheckpointConfig(Section):
    enable: bool = key(False, "Save checkpoints, and resume from the latest one.")
    folder: str = key(
        "checkpoint",
        "The folder for checkpoints, within the dump folder, or a URL such as s3://bucket/run.",
        min_length=1,
    )
    interval: Int = key(500, "The steps between checkpoints. The last step is always saved.", gt=0)
    interval_seconds: Float | None = key(None, "Also save this many seconds after the last checkpoint.", gt=0)
    keep_latest_k: Int = key(10, "The number of checkpoints to keep: at least 2, or 0 for all.", ge=0)
    lease_seconds: Float = key(
        60.0, "With a URL as the folder: how long a killed job keeps its restart waiting.", ge=0.1, le=3600
    )
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key(
        "disabled", "The async modes copy the state to CPU memory, and write it in the background."
    )
    load_step: Int = key(
        -1,
        "Roll back to this step's checkpoint. A restart does not roll back again. -1: resume from the latest valid "
        "checkpoint.",
        ge=-1,
    )
    branch: str = key("", "Set a new name to apply load_step and exclude_from_loading again.", max_length=200)
    load_only: bool = key(False, "Load a checkpoint, but never save one.")
    exclude_from_loading: list[str] = key(
        [],
        "State to reset instead of loading: optimizer, lr_scheduler, dataloader, train_state. A restart does not "
        "reset it again.",
    )
    allow_tokenizer_change: bool = key(False, "Allow loading weights that were trained with another tokenizer.")
    initial_load_path: str | None = key(None, "The checkpoint to start from, as long as the run has none of its own.")
    initial_load_model_only: bool = key(True, "Load only the model weights from initial_load_path.")
    initial_load_in_hf: bool = key(
        False, "Start from a Hugging Face folder or hub name: initial_load_path, or else model.hf_assets_path."
    )
    initialize_missing: list[str] = key(
        [], "Globs over the names of weights that the initial checkpoint or folder may lack. They get initial values."
    )
    enable_first_step_checkpoint: bool = key(False, "Also save after step 1, to find problems with saving early.")
    create_seed_checkpoint: bool = key(False, "Save the initial weights as step-0, and exit.")
    last_save_model_only: bool = key(
        False, "Save only the weights, and any EMA, at the last step. Training cannot resume from that checkpoint."
    )
    last_save_in_hf: bool = key(False, "Also export a Hugging Face model into the last step's checkpoint.")
    export_dtype: Literal["float32", "bfloat16", "float16"] = key(
        "float32",
        "The dtype of the weights for last_save_model_only and last_save_in_hf, and the default of torchtitan export.",
    )

    @property
    def saves(self) -> bool:
        return self.enable and not self.load_only


class RollbackConfig(Section):
    max_attempts: Int = key(
        0, "How often a run that diverges may roll back and skip the steps around the divergence. 0: off.", ge=0
    )
    margin: Float = key(0.5, "A loss is too high if it exceeds the median of the last 100 healthy steps by this.", gt=0)
    patience: Int = key(20, "The run has diverged when the loss is too high in this many consecutive steps.", gt=0)
    lead: Int = key(10, "Also skip this many steps before the first whose loss was too high.", ge=0)


class EmaConfig(Section):
    decay: Float = key(0.0, "Keep an exponential moving average of the weights, with this decay. 0: off.", ge=0, lt=1)


class MetricsConfig(Section):
    log_freq: Int = key(
        10, "The steps between logged metrics. The first, the last and skipped steps are always logged.", gt=0
    )
    layer_norms: bool = key(False, "Also log the gradient, weight and update norms of each layer.")
    enable_tensorboard: bool = key(False, "Log to TensorBoard.")
    enable_wandb: bool = key(False, "Log to Weights & Biases, which needs the wandb extra.")
    save_tb_folder: str = key("tb", "The folder for TensorBoard events, within the dump folder.")
    save_for_all_ranks: bool = key(False, "Write TensorBoard events from every rank.")
    disable_color_printing: bool = key(False, "Turn off colour in the terminal, as NO_COLOR does.")


class CommConfig(Section):
    init_timeout_seconds: Timeout = key(300, "The timeout for collectives until the end of the first step.", gt=0)
    train_timeout_seconds: Timeout = key(100, "The timeout for collectives after the first step.", gt=0)
    file_timeout_seconds: Timeout = key(1800, "The timeout while other ranks save, load, download or stream.", gt=0)
    storage_timeout_seconds: Timeout = key(
        DEFAULT_TIMEOUT_SECONDS, "How long a request to object storage is retried before the job fails.", gt=0
    )
    trace_buf_size: Int = key(20_000, "The number of collectives that NCCL's flight recorder keeps. 0: off.", ge=0)
    save_traces_folder: str = key("comm_traces", "Where the flight recorder writes on a timeout, in the dump folder.")
    save_traces_file_prefix: str = key("rank_", "The prefix of the flight recorder's file names.")
    mode: Literal["default", "fake_backend"] = key(
        "default", "fake_backend is a dry run of one of NGPU ranks, without real communication."
    )


class DebugConfig(Section):
    seed: Int = key(0, "The random seed for the initial weights and the data order.", ge=0)
    deterministic: bool = key(False, "Use only deterministic kernels. GPU runs need this to be bitwise reproducible.")
    deterministic_warn_only: bool = key(False, "Warn instead of failing if an operator has no deterministic kernel.")


class ExperimentalConfig(Section):
    custom_import: str = key(
        "",
        "Plugins to import, as comma-separated modules or .py files. They can register models, optimizers, config "
        "sections and more.",
    )


class Config(Section):
    # model_construct skips validation, so that importing this module builds no pydantic validator.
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
    rollback: RollbackConfig = RollbackConfig.model_construct()
    ema: EmaConfig = EmaConfig.model_construct()
    metrics: MetricsConfig = MetricsConfig.model_construct()
    profiling: ProfilingConfig = ProfilingConfig.model_construct()
    comm: CommConfig = CommConfig.model_construct()
    debug: DebugConfig = DebugConfig.model_construct()
    experimental: ExperimentalConfig = ExperimentalConfig.model_construct()

    _registered: dict[str, Any] = PrivateAttr(default={})

    if not TYPE_CHECKING:  # hidden from mypy, so that it still reports a misspelled section

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in self._registered:
                return self._registered[name]
            return super().__getattr__(name)

    @property
    def checkpoint_folder(self) -> Location:
        location = user_location(self.checkpoint.folder)
        return location if isinstance(location, Url) else self.job.folder / self.checkpoint.folder

    @property
    def registered_sections(self) -> dict[str, Any]:
        """The sections that plugins added with `register_config`, by name."""
        return dict(self._registered)

    def value_of(self, name: str) -> Any:
        """The value of a key, by its dotted name."""
        return attrgetter(name)(self)

    def sets(self, name: str) -> bool:
        """Whether a key differs from its default."""
        section, _, leaf = name.partition(".")
        if section == "model" and name not in KEYS:
            return leaf in self.model.family_values
        key = KEYS.get(name) or key_of(name, fields_of(type(self._registered[section]))[leaf])
        return bool(self.value_of(name) != key.default)

    def with_values(self, values: dict[str, Any]) -> "Config":
        """Returns a copy with these values, given by section.key. They are not validated."""
        config = self
        for name, value in values.items():
            section, leaf = name.split(".")
            options = copy.copy(getattr(config, section))
            if section == "model" and name not in KEYS:  # a family's own key
                options = options.model_copy(update={leaf: value})
            else:
                object.__setattr__(options, leaf, value)  # sections are frozen
            config = config.with_section(section, options)
        return config

    def with_section(self, name: str, options: Any) -> "Config":
        """Returns a copy with one section replaced, whether built in or registered."""
        if name in Config.model_fields:
            return self.model_copy(update={name: options})
        config = self.model_copy()
        config._registered = {**self._registered, name: options}
        return config


KEYS = {key.name: key for key in keys_of(Config)}


def is_plugin_key(key: str) -> bool:
    """Whether the key is in a section that a plugin registered."""
    return key.partition(".")[0] not in Config.model_fields
