"""The layouts that fit a memory size, for the same model and global batch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torchtitan.errors import UserError
from torchtitan.plan import make_plan
from torchtitan.tools.estimate.job import Job
from torchtitan.tools.estimate.memory import fullest_rank
from torchtitan.tools.estimate.speed import GPUS_IN_A_MACHINE, Hardware, step_time

HEADROOM = 0.9  # the rest is for the CUDA context, NCCL and fragmentation
_RECOMPUTATIONS = ("none", "selective", "full")
_IN_BACKWARD, _OFFLOAD = {"optimizer.early_step_in_backward": True}, {"training.enable_cpu_offload": True}
_BFLOAT16_STATE, _WORTH_A_CHANGE = {"optimizer.state_dtype": "bfloat16"}, 1.05
_MAX_TENSOR, _MAX_CONTEXT, _MAX_PIPELINE, _MAX_EXPERT, _MAX_LOCAL_BATCH = 8, 16, 32, 64, 64
_EXPERT_DEGREE = "parallelism.expert_parallel_degree"


@dataclass(frozen=True)
class Candidate:
    settings: dict[str, Any]
    peak_bytes: float
    seconds: float
    changes_the_numbers: bool = False  # beyond rounding

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self.settings.items())

    def fits(self, memory_bytes: float) -> bool:
        return self.peak_bytes <= HEADROOM * memory_bytes


def own_layout(job: Job, hardware: Hardware) -> Candidate:
    layout = job.layout
    settings = _degree_settings(layout.tensor, layout.context, layout.pipeline, layout.replicate, layout.shard)
    settings |= {_EXPERT_DEGREE: layout.expert} if layout.has_experts else {}
    settings |= _batch_settings(job, layout.local_batch_size, job.config.activation_checkpoint.mode)
    return Candidate(settings, fullest_rank(job).total, step_time(job, hardware).total)


def fitting_layouts(job: Job, memory_bytes: float, hardware: Hardware) -> list[Candidate]:
    """Best first: the job's own if it fits, and the best that fits for each set of degrees.

    bfloat16 state changes the run, so it is offered beside those, and only where it buys speed by the room it makes.
    """
    own, leaner = own_layout(job, hardware), _with_bfloat16_state(job)
    found = [own] if own.fits(memory_bytes) else []
    for degrees, data_ranks in _degrees(job):
        best, fastest = _best(job, degrees, data_ranks, memory_bytes, hardware)
        if best and best.settings != own.settings:
            found.append(best)
        to_beat = best.seconds / _WORTH_A_CHANGE if best else math.inf
        if leaner and fastest < to_beat:
            other, _ = _best(leaner, degrees, data_ranks, memory_bytes, hardware)
            if other and other.seconds < to_beat:
                found.append(replace(other, settings=other.settings | _BFLOAT16_STATE, changes_the_numbers=True))
    return sorted(found, key=lambda candidate: candidate.seconds)


def _with_bfloat16_state(job: Job) -> Job | None:
    """None where that saves nothing. Its bytes differ, so the model is counted again."""
    config = job.config.with_values(_BFLOAT16_STATE)
    other = replace(job, config=config, plan=make_plan(config, job.shape, job.layout.world_size))
    return other if other.shard.state_bytes < job.shard.state_bytes else None


def _best(
    job: Job, degrees: dict[str, Any], data_ranks: int, memory_bytes: float, hardware: Hardware
) -> tuple[Candidate | None, float]:
    """The fastest that fits, with offload as the last resort; and the time of the fastest, whether it fits or not."""
    fastest = math.inf
    can_offload = job.device_type == "cuda" and not job.config.training.enable_cpu_offload
    for extra in ({}, _OFFLOAD)[: 1 + can_offload]:
        candidates = sorted(_candidates(job, degrees | extra, data_ranks, hardware), key=lambda each: each[0])
        fastest = min(fastest, candidates[0][0] if candidates else math.inf)
        for seconds, settings, other in candidates:
            if (candidate := Candidate(settings, fullest_rank(other).total, seconds)).fits(memory_bytes):
                return candidate, fastest
    return None, fastest


def _degree_settings(tensor: int, context: int, pipeline: int, replicate: int, shard: int) -> dict[str, Any]:
    degrees = {"tensor_parallel": tensor, "context_parallel": context, "pipeline_parallel": pipeline}
    degrees |= {"data_parallel_replicate": replicate, "data_parallel_shard": shard}
    return {f"parallelism.{kind}_degree": degree for kind, degree in degrees.items()}


def _batch_settings(job: Job, rows: int, recomputation: str) -> dict[str, Any]:
    return {
        "training.global_batch_size": job.layout.global_batch_size,
        "training.local_batch_size": rows,
        "activation_checkpoint.mode": recomputation,
    }


def _divisors(number: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, limit + 1) if number % divisor == 0]


def _degrees(job: Job) -> Iterator[tuple[dict[str, Any], int]]:
    size = job.layout.world_size
    max_tensor = _MAX_TENSOR if job.model.has_tensor_plan else 1
    choices = (_divisors(size, limit) for limit in (max_tensor, _MAX_CONTEXT, _MAX_PIPELINE))
    for tensor, context, pipeline in itertools.product(*choices):
        data, rest = divmod(size, tensor * context * pipeline)
        if rest or job.layout.global_batch_size % data:
            continue
        # Shard over all data-parallel ranks, or within one machine, or not at all.
        for shard in sorted({data, max(1, GPUS_IN_A_MACHINE // (tensor * context)), 1}):
            if data % shard:
                continue
            settings = _degree_settings(tensor, context, pipeline, data // shard, shard)
            if not job.layout.has_experts:
                yield settings, data
                continue
            for expert in _divisors(math.gcd(job.shape.experts_in_a_layer, shard * context * tensor), _MAX_EXPERT):
                yield settings | {_EXPERT_DEGREE: expert}, data


def _candidates(
    job: Job, fixed: dict[str, Any], data_ranks: int, hardware: Hardware
) -> Iterator[tuple[float, dict[str, Any], Job]]:
    """Each microbatch size and recomputation, with its seconds; stepping in backward too, where that gains."""
    all_rows = job.layout.global_batch_size // data_ranks
    sizes = _divisors(all_rows, _MAX_LOCAL_BATCH)
    is_pipelined = fixed["parallelism.pipeline_parallel_degree"] > 1
    for rows, mode in itertools.product(sizes[-1:] if is_pipelined else sizes, _RECOMPUTATIONS):
        gains = (rows == all_rows and not is_pipelined) or _OFFLOAD.items() <= fixed.items()
        for extra in ({}, _IN_BACKWARD)[: 1 + (gains and not job.config.optimizer.early_step_in_backward)]:
            settings = fixed | _batch_settings(job, rows, mode) | extra
            try:
                other = job.with_values(settings)
            except UserError:
                continue
            if not extra or other.plan.clipping.route == "exact":
                yield step_time(other, hardware).total, settings, other
