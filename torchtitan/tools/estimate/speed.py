"""The model of a step's time, which gives both a run's duration and the ranking of layouts."""

from dataclasses import astuple, dataclass

from torchtitan.tools.estimate.job import Job, Layer

# Typical of an H100 cluster, in bytes a second for one GPU.
GPUS_IN_A_MACHINE, _WITHIN_A_MACHINE, _BETWEEN_MACHINES = 8, 300e9, 40e9
_TO_THE_HOST, _HOST_MEMORY, _GPU_MEMORY = 25e9, 25e9, 2.5e12
_CLIPPED_SHARE = 0.02  # of a healthy run's steps
_TOKENS_FOR_HALF_SPEED = 256  # small products leave a GPU idle


@dataclass(frozen=True)
class Hardware:
    peak_tflops: float
    mfu: float  # the share of the peak that large kernels reach while they run


@dataclass(frozen=True)
class StepTime:
    """In seconds. Of communication and the host's work, only what does not hide behind compute."""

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


def seconds_at_peak(job: Job, hardware: Hardware) -> float:
    """A step's time at an MFU of 100%, with FLOPs counted as the run's log counts them."""
    return job.shape.flops_per_token(job.parameters, job.layout.seq_len) * _seconds_a_flop(job, hardware)


def _seconds_a_flop(job: Job, hardware: Hardware) -> float:
    """What one FLOP for each token adds to a step, at the peak rate."""
    return job.layout.tokens_per_step / (job.layout.world_size * hardware.peak_tflops * 1e12)


def pipeline_bubble(job: Job) -> float:
    """The share of a step that a rank waits, with equal stages and a backward of twice a forward."""
    stages, layout = job.plan.stages, job.layout
    idle = float(layout.pipeline - 1)
    if stages.splits_backward:
        idle /= 3  # the weights' half of backward fills the rest
    return idle / (idle + layout.microbatches * len(stages.ranks) / layout.pipeline)


def _flops(job: Job) -> tuple[float, float, float]:
    """For each token: forward, backward and recomputation."""
    head = job.model.weights.of_module["output"]
    forward, backward, recomputation = 2 * head.parameters, 2 * (head.parameters + head.trained), 0.0
    for layer, count in job.layers.items():
        weighted = count * _slowdown_by_experts(job, layer)
        forward += weighted * layer.cost.forward_flops
        backward += weighted * layer.cost.backward_flops
        recomputation += weighted * layer.cost.forward_flops * job.recomputed_share(layer)
    return forward, backward, recomputation


def _slowdown_by_experts(job: Job, layer: Layer) -> float:
    """An expert gets only some of the tokens, so its products are small. Expert parallelism pools several ranks'."""
    if not layer.cost.dispatched:
        return 1.0
    layout, assignments = job.layout, layer.cost.dispatched / (job.shape.dim * job.compute_bytes)
    rows = job.microbatch_tokens / layout.tensor * assignments * layout.expert / job.shape.experts_in_a_layer
    return 1 + layer.cost.expert_flops / layer.cost.forward_flops * _TOKENS_FOR_HALF_SPEED / rows


def traffic(job: Job) -> dict[str, float]:
    """Bytes that a typical rank sends in a step, and that offload copies to and from its host."""
    layout, parallelism = job.layout, job.config.parallelism
    own, passes = job.model.weights.whole / (layout.pipeline * layout.tensor), layout.accumulation_steps
    hidden = job.hidden_bytes * layout.microbatches * passes
    tokens = job.microbatch_tokens * layout.microbatches * passes
    gathers = 2 * layout.microbatches if layout.reshards_after_forward(parallelism.fsdp_reshard_after_forward) else 1
    tensor = context = dispatched = 0.0
    for layer, count in job.layers.items():
        block = layer.cost
        runs = count * (1 + bool(block.backward_flops) + job.recomputed_share(layer)) / layout.pipeline
        tensor += runs * block.tensor_collectives
        dispatched += count / layout.pipeline * _expert_all_to_alls(job, layer) * job.sent_to_experts(layer)
        if parallelism.context_parallel_rotate_method == "allgather":
            context += runs * block.keys_and_values * (layout.context - 1)
        else:
            context += runs * (2 * block.queries + block.keys_and_values) * (1 - 1 / layout.context)
    of_experts = gathers * job.compute_bytes * own.in_experts + 4 * own.trained_in_experts
    of_the_rest = gathers * job.compute_bytes * own.parameters + 4 * own.trained - of_experts
    sharded = of_the_rest * (1 - 1 / layout.weight_shards)
    sharded += of_experts * layout.tensor / layout.expert * (1 - 1 / layout.expert_shards)
    # An expert that is whole on one rank stays there.
    are_whole = layout.replicate == 1 and job.shape.experts_in_a_layer % (layout.expert * layout.expert_shards) == 0
    exchanged = max(0, job.shard.updated_whole - job.shard.trained_in_experts * are_whole)
    offloads = job.config.training.enable_cpu_offload and job.device_type == "cuda"
    return {
        "fsdp": sharded * passes,
        "replicate": 2 * 4 * own.trained / layout.weight_shards * (1 - 1 / layout.replicate),
        "tensor": hidden * (layout.tensor - 1) * tensor,
        "context": tokens * context / layout.tensor,
        "experts": tokens * dispatched / layout.tensor * (1 - 1 / layout.expert),
        "pipeline": hidden * 2 * (len(job.plan.stages.ranks) - 1) / layout.pipeline,
        # To the rank that works on a matrix, and back to every replica.
        "optimizer": exchanged * job.compute_bytes * 2 * (layout.world_size > layout.pipeline),
        "offload": (gathers * job.shard.parameters + job.shard.trained) * job.master_bytes * passes * offloads,
    }


def _expert_all_to_alls(job: Job, layer: Layer) -> int:
    """Out and back in forward, and again in backward. Recomputation that stops early leaves out the way back."""
    if not layer.cost.backward_flops:
        return 2
    if not layer.is_checkpointed:
        return 4
    return 5 if job.config.activation_checkpoint.early_stop else 6


def can_replay(job: Job) -> bool:
    clipping, training = job.plan.clipping, job.config.training
    return clipping.route == "exact" and clipping.frees_gradients and bool(training.max_norm or training.spike_sigma)


def step_time(job: Job, hardware: Hardware, replayed_share: float = _CLIPPED_SHARE) -> StepTime:
    """The mean over a run in which this share of the steps is replayed, if the job replays at all."""
    layout = job.layout
    efficiency = job.microbatch_tokens / (job.microbatch_tokens + _TOKENS_FOR_HALF_SPEED * layout.tensor**0.5)
    seconds_a_flop = _seconds_a_flop(job, hardware) / (hardware.mfu * efficiency)
    forward, backward, recomputation = (flops * seconds_a_flop for flops in _flops(job))
    compute = forward + backward
    busy = compute + recomputation

    seconds = {kind: size / _bandwidth(job, kind) for kind, size in traffic(job).items()}
    # Weights and gradients travel while other layers compute; activations are waited for.
    weights = seconds.pop("fsdp") + seconds.pop("replicate") + seconds.pop("offload")
    exposed = max(weights - busy, weights / 10) if layout.pipeline == 1 else weights / 2
    activations = sum(seconds.values())
    bubble = (busy + activations) * (1 / (1 - pipeline_bubble(job)) - 1)
    host, optimizer = _host_seconds(job, busy - forward), _optimizer_seconds(job, hardware)
    replays = replayed_share * (busy + activations + exposed + 2 * optimizer) if can_replay(job) else 0.0
    return StepTime(compute, recomputation, activations + exposed, bubble, host, optimizer, replays)


def _optimizer_seconds(job: Job, hardware: Hardware) -> float:
    """The rules' matrix products, and a pass over the weights, gradients and state unless those are on the host."""
    layout, whole = job.layout, job.model.weights.whole
    working = layout.world_size // layout.pipeline
    if job.plan.clipping.route != "deferred":  # block by block
        working = min(working, job.model.matrices_in_a_block or 1)
    products = whole.update_flops / (layout.pipeline * working * hardware.peak_tflops * 1e12 * hardware.mfu)
    passed = 3 * job.shard.trained * job.master_bytes + 2 * job.shard.state_bytes
    return products + (0 if job.offloaded_bytes else passed / _GPU_MEMORY)


def _bandwidth(job: Job, kind: str) -> float:
    if kind == "offload":
        return _TO_THE_HOST
    layout = job.layout
    spans = {"tensor": layout.tensor, "context": layout.tensor * layout.context, "experts": layout.expert}
    spans |= {"fsdp": layout.tensor * layout.weight_shards, "optimizer": layout.world_size // layout.pipeline}
    return _WITHIN_A_MACHINE if spans.get(kind, layout.world_size) <= GPUS_IN_A_MACHINE else _BETWEEN_MACHINES


def _host_seconds(job: Job, backward_seconds: float) -> float:
    """With offload the host accumulates gradients and steps the weights, at the speed of its memory."""
    if not job.offloaded_bytes:
        return 0.0
    passes = job.layout.accumulation_steps
    gradients = job.shard.trained * job.master_bytes
    accumulation = 3 * gradients * (passes - 1) / _HOST_MEMORY  # two reads and a write
    update = 2 * (2 * gradients + job.shard.state_bytes) / _HOST_MEMORY  # a read and a write
    if job.plan.clipping.route != "deferred":  # a worker thread steps during the last backward
        update = max(0.0, update - backward_seconds / (passes * job.layout.microbatches))
    return accumulation + update
