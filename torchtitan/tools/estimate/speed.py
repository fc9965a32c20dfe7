"""Estimates a step's time from its FLOPs and its communication. It gives a run's duration, and ranks layouts."""

from dataclasses import astuple, dataclass

from torchtitan.tools.estimate.job import Job, Layer

GPUS_PER_NODE = 8
# Typical bandwidths of an H100 cluster, in bytes per second for one GPU.
_INTRA_NODE = 300e9
_INTER_NODE = 40e9
_GPU_TO_HOST = 25e9
_HOST_MEMORY = 25e9
_GPU_MEMORY = 2.5e12

CLIPPED_FRACTION = 0.02  # of the steps of a healthy run
_TOKENS_FOR_HALF_SPEED = 256  # a matmul with this few rows reaches half the speed of a large one
_FLOAT32 = 4  # bytes; gradients are reduced in float32


@dataclass(frozen=True)
class Hardware:
    peak_tflops: float
    mfu: float  # the fraction of the peak that large kernels reach while they run


@dataclass(frozen=True)
class StepTime:
    """In seconds. Communication and the host's work count only where they do not overlap with compute."""

    compute: float
    recomputation: float
    communication: float
    bubble: float
    host: float
    optimizer: float
    replays: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


def step_time(job: Job, hardware: Hardware, replayed_fraction: float = CLIPPED_FRACTION) -> StepTime:
    """The mean time of a step. If the job's clipping route replays steps, it replays `replayed_fraction` of them."""
    layout = job.layout
    efficiency = job.microbatch_tokens / (job.microbatch_tokens + _TOKENS_FOR_HALF_SPEED * layout.tensor**0.5)
    seconds_per_flop = _seconds_per_flop(job, hardware) / (hardware.mfu * efficiency)
    forward, backward, recomputation = (flops * seconds_per_flop for flops in _flops_per_token(job))
    compute = forward + backward
    busy = compute + recomputation

    # Sending weights and gradients mostly overlaps with other layers' compute. Sending activations blocks it.
    seconds = {kind: size / _bandwidth(job, kind) for kind, size in traffic(job).items()}
    overlapping = seconds.pop("fsdp") + seconds.pop("replicate") + seconds.pop("offload")
    exposed = max(overlapping - busy, overlapping / 10) if layout.pipeline == 1 else overlapping / 2
    blocking = sum(seconds.values())

    bubble = (busy + blocking) * (1 / (1 - pipeline_bubble(job)) - 1)
    host = _host_seconds(job, backward_seconds=busy - forward)
    optimizer = _optimizer_seconds(job, hardware)
    # A replay repeats forward and backward, undoes the update, and applies it again.
    replays = replayed_fraction * (busy + blocking + exposed + 2 * optimizer) if can_replay(job) else 0.0
    return StepTime(compute, recomputation, blocking + exposed, bubble, host, optimizer, replays)


def seconds_at_peak(job: Job, hardware: Hardware) -> float:
    """A step's time at an MFU of 100%, with FLOPs counted as the training log counts them."""
    return job.shape.flops_per_token(job.parameters, job.layout.seq_len) * _seconds_per_flop(job, hardware)


def can_replay(job: Job) -> bool:
    training = job.config.training
    return job.plan.clipping.replays and bool(training.max_norm or training.spike_sigma)


def pipeline_bubble(job: Job) -> float:
    """The fraction of a step that a rank is idle, if the stages are equal and backward costs twice forward."""
    stages, layout = job.plan.stages, job.layout
    idle = float(layout.pipeline - 1)
    if stages.splits_backward:
        idle /= 3  # computing the weight gradients fills the rest
    return idle / (idle + layout.microbatches * len(stages.ranks) / layout.pipeline)


def traffic(job: Job) -> dict[str, float]:
    """The bytes that an average rank sends in a step, by purpose. For offload, it counts both directions."""
    layout = job.layout
    trained = job.model.weights.whole.trained / (layout.pipeline * layout.tensor)
    hidden_bytes = job.hidden_bytes * layout.microbatches * layout.accumulation_steps
    stage_output_bytes = job.stage_output_bytes * layout.microbatches * layout.accumulation_steps
    tokens = job.microbatch_tokens * layout.microbatches * layout.accumulation_steps

    # Sums over this rank's blocks: the number of TP collectives, and the bytes per token of CP and EP.
    tensor_collectives = context_bytes = expert_bytes = 0.0
    for layer, count in job.layers.items():
        cost = layer.cost
        passes = (2 if cost.backward_flops else 1) + job.recomputed_fraction(layer)
        block_passes = count * passes / layout.pipeline
        tensor_collectives += block_passes * cost.tensor_collectives
        if job.config.parallelism.context_parallel_rotate_method == "allgather":
            context_bytes += block_passes * cost.keys_and_values * (layout.context - 1)
        else:  # the queries, keys and values, and the output, which has the size of the queries
            context_bytes += block_passes * (2 * cost.queries + cost.keys_and_values) * (1 - 1 / layout.context)
        all_to_alls = cost.experts.all_to_all_count(
            has_backward=cost.backward_flops > 0,
            is_checkpointed=layer.is_checkpointed,
            early_stop=job.config.activation_checkpoint.early_stop,
        )
        expert_bytes += count / layout.pipeline * all_to_alls * cost.experts.all_to_all_bytes(layout)

    return {
        "fsdp": _fsdp_traffic(job),
        "replicate": 2 * _FLOAT32 * trained / layout.weight_shards * (1 - 1 / layout.replicate),
        "tensor": hidden_bytes * (layout.tensor - 1) * tensor_collectives,
        "context": tokens * context_bytes / layout.tensor,
        "experts": tokens * expert_bytes / layout.tensor * (1 - 1 / layout.expert),
        "pipeline": stage_output_bytes * 2 * (len(job.plan.stages.ranks) - 1) / layout.pipeline,
        "optimizer": _optimizer_traffic(job),
        "offload": _offload_traffic(job),
    }


def _all_gathers(job: Job) -> int:
    """How often FSDP all-gathers each weight in one accumulation step."""
    reshards = job.layout.reshards_after_forward(job.config.parallelism.fsdp_reshard_after_forward)
    return 2 * job.layout.microbatches if reshards else 1


def _fsdp_traffic(job: Job) -> float:
    """The all-gathers of weights and the reduce-scatters of gradients. Experts are sharded over ranks of their own."""
    layout = job.layout
    own = job.model.weights.whole / (layout.pipeline * layout.tensor)
    gathered_bytes = _all_gathers(job) * job.compute_bytes
    experts = gathered_bytes * own.in_experts + _FLOAT32 * own.trained_in_experts
    others = gathered_bytes * own.parameters + _FLOAT32 * own.trained - experts
    sent = others * (1 - 1 / layout.weight_shards)
    sent += experts * layout.tensor / layout.expert * (1 - 1 / layout.expert_shards)
    return sent * layout.accumulation_steps


def _optimizer_traffic(job: Job) -> float:
    """A rule that needs a whole matrix sends the shards to the matrix's owner rank, and the result to every replica."""
    layout = job.layout
    if layout.world_size == layout.pipeline:
        return 0.0
    parameters = job.shard.updated_whole
    if layout.replicate == 1 and job.shape.experts_in_a_layer % (layout.expert * layout.expert_shards) == 0:
        parameters -= job.shard.trained_in_experts  # each expert is whole on one rank, and is updated there
    return max(0, parameters) * job.compute_bytes * 2


def _offload_traffic(job: Job) -> float:
    if not job.offloads_from_gpu:
        return 0.0
    elements = _all_gathers(job) * job.shard.parameters + job.shard.trained
    return elements * job.master_bytes * job.layout.accumulation_steps


def _bandwidth(job: Job, kind: str) -> float:
    if kind == "offload":
        return _GPU_TO_HOST
    layout = job.layout
    # How many consecutive ranks each kind of process group spans.
    spans = {
        "tensor": layout.tensor,
        "context": layout.tensor * layout.context,
        "experts": layout.expert,
        "fsdp": layout.tensor * layout.weight_shards,
        "optimizer": layout.world_size // layout.pipeline,
    }
    return _INTRA_NODE if spans.get(kind, layout.world_size) <= GPUS_PER_NODE else _INTER_NODE


def _seconds_per_flop(job: Job, hardware: Hardware) -> float:
    """The time that one more FLOP per token adds to a step, at peak speed."""
    return job.layout.tokens_per_step / (job.layout.world_size * hardware.peak_tflops * 1e12)


def _flops_per_token(job: Job) -> tuple[float, float, float]:
    """The FLOPs of forward, backward and recomputation. Those of small matmuls are weighted by their slowdown."""
    head = job.model.weights.by_module["output"]
    forward = 2 * head.parameters
    backward = 2 * (head.parameters + head.trained)
    recomputation = 0.0
    for layer, count in job.layers.items():
        weight = count * _small_matmul_slowdown(job, layer)
        forward += weight * layer.cost.forward_flops
        backward += weight * layer.cost.backward_flops
        recomputation += weight * layer.cost.forward_flops * job.recomputed_fraction(layer)
    return forward, backward, recomputation


def _small_matmul_slowdown(job: Job, layer: Layer) -> float:
    """An expert gets only some of the tokens, so its matmuls are smaller and less efficient than a dense layer's."""
    experts = layer.cost.experts
    if not experts.dispatched_bytes:
        return 1.0
    rows = experts.rows_per_expert(job.layout, job.microbatch_tokens, token_bytes=job.shape.dim * job.compute_bytes)
    return 1 + experts.forward_flops / layer.cost.forward_flops * _TOKENS_FOR_HALF_SPEED / rows


def _optimizer_seconds(job: Job, hardware: Hardware) -> float:
    """The update rules' matmuls, plus reading and writing the weights, gradients and state if they are on the GPU."""
    layout = job.layout
    busy_ranks = layout.world_size // layout.pipeline
    if job.plan.clipping.updates_in_backward:  # only one block's matrices are updated at a time
        busy_ranks = min(busy_ranks, job.model.matrices_per_block or 1)
    flops_per_second = layout.pipeline * busy_ranks * hardware.peak_tflops * 1e12 * hardware.mfu
    matmul_seconds = job.model.weights.whole.update_flops / flops_per_second
    if job.offloaded_bytes:
        return matmul_seconds
    accessed_bytes = 3 * job.shard.trained * job.master_bytes + 2 * job.shard.state_bytes + 3 * job.shard.ema_bytes
    return matmul_seconds + accessed_bytes / _GPU_MEMORY


def _host_seconds(job: Job, backward_seconds: float) -> float:
    """With offload, the host accumulates the gradients and updates the weights, limited by its memory bandwidth."""
    if not job.offloaded_bytes:
        return 0.0
    accumulation_steps = job.layout.accumulation_steps
    gradient_bytes = job.shard.trained * job.master_bytes
    accumulation = 3 * gradient_bytes * (accumulation_steps - 1) / _HOST_MEMORY  # two reads and a write
    update = 2 * (2 * gradient_bytes + job.shard.state_bytes) / _HOST_MEMORY  # a read and a write
    if job.plan.clipping.updates_in_backward:  # a worker thread updates during the last microbatch's backward
        update = max(0.0, update - backward_seconds / (accumulation_steps * job.layout.microbatches))
    return accumulation + update + 3 * job.shard.ema_bytes / _HOST_MEMORY
