"""A step's arithmetic, idle time and traffic."""

from dataclasses import dataclass

from torchtitan.estimate.job import Job

# Typical of an H100 cluster, in bytes a second for one GPU. They only rank layouts against each other.
_GPUS_IN_A_MACHINE, _WITHIN_A_MACHINE, _BETWEEN_MACHINES = 8, 300e9, 40e9
_TOKENS_FOR_HALF_SPEED = 256  # small products leave a GPU idle


@dataclass(frozen=True)
class Hardware:
    peak_tflops: float
    mfu: float


def flops_per_step(job: Job) -> float:
    return job.shape.flops_per_token(job.parameters, job.layout.seq_len) * job.layout.tokens_per_step


def step_seconds(job: Job, hardware: Hardware) -> float:
    return flops_per_step(job) / (job.layout.world_size * hardware.peak_tflops * 1e12 * hardware.mfu)


def pipeline_bubble(job: Job) -> float:
    """The share of a step that a rank waits, with equal stages and a backward of twice a forward."""
    stages, layout = job.plan.stages, job.layout
    idle = float(layout.pipeline - 1)
    if stages.splits_backward:
        idle /= 3  # the weights' half of backward fills the rest
    return idle / (idle + layout.microbatches * len(stages.ranks) / layout.pipeline)


def _recomputed(job: Job) -> float:
    return sum(map(job.recomputed_share, range(job.shape.n_layers))) / job.shape.n_layers


def traffic(job: Job) -> dict[str, float]:
    """Bytes that a typical rank sends in a step."""
    layout, parallelism = job.layout, job.config.parallelism
    own = job.parameters / (layout.pipeline * layout.tensor)
    layers, passes = job.shape.n_layers / layout.pipeline, layout.accumulation_steps
    hidden = job.hidden_bytes * layout.microbatches * passes
    gathers = 2 * layout.microbatches if layout.reshards_after_forward(parallelism.fsdp_reshard_after_forward) else 1
    kv_share, attentions = job.kv_dim / job.shape.dim, 2 + _recomputed(job)
    if parallelism.context_parallel_rotate_method == "allgather":
        context = 2 * kv_share * (layout.context - 1)
    else:
        context = (2 + 2 * kv_share) * (1 - 1 / layout.context)
    return {
        "fsdp": own * (1 - 1 / layout.weight_shards) * (gathers * job.compute_bytes + 4) * passes,
        "replicate": 2 * 4 * own / layout.weight_shards * (1 - 1 / layout.replicate),
        "tensor": hidden * (layout.tensor - 1) * 4 * attentions * layers,
        "context": hidden * context * attentions * layers,
        "pipeline": hidden * 2 * (len(job.plan.stages.ranks) - 1) / layout.pipeline,
    }


def modelled_seconds(job: Job, hardware: Hardware) -> float:
    """For ranking layouts: arithmetic, recomputation, the bubble, and the traffic that does not hide."""
    layout = job.layout
    efficiency = job.microbatch_tokens / (job.microbatch_tokens + _TOKENS_FOR_HALF_SPEED * layout.tensor**0.5)
    compute = step_seconds(job, hardware) * (1 + _recomputed(job) / 3) / efficiency
    spans = {"tensor": layout.tensor, "context": layout.tensor * layout.context}
    spans["fsdp"] = layout.tensor * layout.weight_shards
    seconds = {
        kind: size
        / (_WITHIN_A_MACHINE if spans.get(kind, layout.world_size) <= _GPUS_IN_A_MACHINE else _BETWEEN_MACHINES)
        for kind, size in traffic(job).items()
    }
    weights = seconds.pop("fsdp") + seconds.pop("replicate")
    exposed = max(weights - compute, weights / 10) if layout.pipeline == 1 else weights / 2
    return (compute + sum(seconds.values())) / (1 - pipeline_bubble(job)) + exposed
