"""Searches for the fastest layouts that fit in a given memory, keeping the model and the global batch size."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torchtitan.errors import UserError
from torchtitan.tools.estimate.job import Job
from torchtitan.tools.estimate.memory import peak_memory
from torchtitan.tools.estimate.speed import GPUS_PER_NODE, Hardware, step_time

Settings = dict[str, Any]  # values by config key

USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL and fragmentation
_MAX_TENSOR = 8
_MAX_CONTEXT = 16
_MAX_PIPELINE = 32
_MAX_EXPERT = 64
_MAX_LOCAL_BATCH = 64
_CHECKPOINTING_MODES = ("none", "selective", "full")
_EXPERT_DEGREE = "parallelism.expert_parallel_degree"
_IN_BACKWARD = {"optimizer.early_step_in_backward": True}
_OFFLOAD = {"training.enable_cpu_offload": True}
_BFLOAT16_STATE = {"optimizer.state_dtype": "bfloat16"}
_MIN_BFLOAT16_STATE_SPEEDUP = 1.05


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    peak_bytes: float
    seconds: float
    changes_the_numbers: bool = False  # whether training differs by more than rounding

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self.settings.items())

    def fits(self, memory_bytes: float) -> bool:
        return self.peak_bytes <= USABLE_MEMORY * memory_bytes


def configured_layout(job: Job, hardware: Hardware) -> Candidate:
    layout = job.layout
    settings = _degree_settings(layout.tensor, layout.context, layout.pipeline, layout.replicate, layout.shard)
    if layout.has_experts:
        settings[_EXPERT_DEGREE] = layout.expert
    settings |= _batch_settings(job, layout.local_batch_size, job.config.activation_checkpoint.mode)
    return Candidate(settings, peak_memory(job).total, step_time(job, hardware).total)


def fitting_layouts(job: Job, memory_bytes: float, hardware: Hardware) -> list[Candidate]:
    """The configured layout if it fits, and for each set of parallel degrees the best one that fits, fastest first.

    bfloat16 optimizer state changes training. It is therefore listed in addition to those, and only if the memory that
    it frees allows a faster layout.
    """
    configured = configured_layout(job, hardware)
    with_bfloat16_state = _with_bfloat16_state(job)
    found = [configured] if configured.fits(memory_bytes) else []
    for degrees, data_ranks in _degrees(job):
        best, seconds_with_unlimited_memory = _best_fit(job, degrees, data_ranks, memory_bytes, hardware)
        if best and best.settings != configured.settings:
            found.append(best)
        seconds_to_beat = best.seconds / _MIN_BFLOAT16_STATE_SPEEDUP if best else math.inf
        if with_bfloat16_state and seconds_with_unlimited_memory < seconds_to_beat:
            other, _ = _best_fit(with_bfloat16_state, degrees, data_ranks, memory_bytes, hardware)
            if other and other.seconds < seconds_to_beat:
                found.append(replace(other, settings=other.settings | _BFLOAT16_STATE, changes_the_numbers=True))
    return sorted(found, key=lambda candidate: candidate.seconds)


def _with_bfloat16_state(job: Job) -> Job | None:
    """Returns None if that saves no memory. The state's size changes, so the model must be measured again."""
    config = job.config.with_values(_BFLOAT16_STATE)
    other = replace(job, config=config, plan=replace(job.plan, config=config))
    return other if other.shard.state_bytes < job.shard.state_bytes else None


def _best_fit(
    job: Job, degrees: Settings, data_ranks: int, memory_bytes: float, hardware: Hardware
) -> tuple[Candidate | None, float]:
    """Returns the fastest candidate that fits, if any, and the step time of the fastest one whether it fits or not.

    CPU offload is tried only if nothing fits without it.
    """
    attempts = [degrees]
    if job.device_type == "cuda" and not job.config.training.enable_cpu_offload:
        attempts.append(degrees | _OFFLOAD)
    fastest = math.inf
    for fixed in attempts:
        for seconds, settings, other in sorted(_variants(job, fixed, data_ranks, hardware), key=lambda each: each[0]):
            fastest = min(fastest, seconds)
            candidate = Candidate(settings, peak_memory(other).total, seconds)
            if candidate.fits(memory_bytes):
                return candidate, fastest
    return None, fastest


def _degrees(job: Job) -> Iterator[tuple[Settings, int]]:
    """Yields each set of parallel degrees to try, with its number of data-parallel ranks."""
    world_size = job.layout.world_size
    max_tensor = _MAX_TENSOR if job.model.has_tensor_plan else 1
    choices = (_divisors(world_size, limit) for limit in (max_tensor, _MAX_CONTEXT, _MAX_PIPELINE))
    for tensor, context, pipeline in itertools.product(*choices):
        data, remainder = divmod(world_size, tensor * context * pipeline)
        if remainder or math.gcd(*job.plan.batch_sizes) % data:
            continue
        # Shard over all data-parallel ranks, or within one node, or not at all.
        for shard in sorted({data, max(1, GPUS_PER_NODE // (tensor * context)), 1}):
            if data % shard:
                continue
            settings = _degree_settings(tensor, context, pipeline, data // shard, shard)
            if not job.layout.has_experts:
                yield settings, data
                continue
            for expert in _divisors(math.gcd(job.shape.experts_in_a_layer, shard * context * tensor), _MAX_EXPERT):
                yield settings | {_EXPERT_DEGREE: expert}, data


def _variants(job: Job, fixed: Settings, data_ranks: int, hardware: Hardware) -> Iterator[tuple[float, Settings, Job]]:
    """Yields the step time, settings and job for each local batch size and each activation checkpointing mode.

    Stepping in backward is tried too, where it frees gradients or overlaps with offload.
    """
    rows_per_rank = job.layout.global_batch_size // data_ranks
    batch_sizes = _divisors(math.gcd(*job.plan.batch_sizes) // data_ranks, _MAX_LOCAL_BATCH)
    is_pipelined = fixed["parallelism.pipeline_parallel_degree"] > 1
    if is_pipelined:  # the most microbatches give the smallest bubble
        batch_sizes = batch_sizes[-1:]
    adds_offload = _OFFLOAD.keys() <= fixed.keys()
    for batch_size, mode in itertools.product(batch_sizes, _CHECKPOINTING_MODES):
        is_one_microbatch = batch_size == rows_per_rank and not is_pipelined
        tries_in_backward = (is_one_microbatch or adds_offload) and not job.config.optimizer.early_step_in_backward
        for in_backward in ({}, _IN_BACKWARD) if tries_in_backward else ({},):
            settings = fixed | _batch_settings(job, batch_size, mode) | in_backward
            try:
                other = job.with_values(settings)
            except UserError:
                continue
            # Of the routes that step in backward, only one that replays trains the same as ordinary clipping.
            if not in_backward or other.plan.clipping.traits.replays:
                yield step_time(other, hardware).total, settings, other


def _degree_settings(tensor: int, context: int, pipeline: int, replicate: int, shard: int) -> Settings:
    return {
        "parallelism.tensor_parallel_degree": tensor,
        "parallelism.context_parallel_degree": context,
        "parallelism.pipeline_parallel_degree": pipeline,
        "parallelism.data_parallel_replicate_degree": replicate,
        "parallelism.data_parallel_shard_degree": shard,
    }


def _batch_settings(job: Job, local_batch_size: int, checkpointing_mode: str) -> Settings:
    is_scheduled = job.config.training.batch_schedule
    return {
        **({} if is_scheduled else {"training.global_batch_size": job.layout.global_batch_size}),
        "training.local_batch_size": local_batch_size,
        "activation_checkpoint.mode": checkpointing_mode,
    }


def _divisors(number: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, limit + 1) if number % divisor == 0]
