"""The layouts that fit a memory size, for the same model and global batch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchtitan.errors import UserError
from torchtitan.estimate.job import Job
from torchtitan.estimate.memory import fullest_rank
from torchtitan.estimate.speed import Hardware, step_time

HEADROOM = 0.9  # the rest is for the CUDA context, NCCL and fragmentation
_RECOMPUTATIONS = ("none", "selective", "full")
_MAX_TENSOR, _MAX_CONTEXT, _MAX_PIPELINE, _MAX_LOCAL_BATCH = 8, 16, 32, 64


@dataclass(frozen=True)
class Candidate:
    settings: dict[str, Any]
    peak_bytes: float
    seconds: float

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self.settings.items())

    def fits(self, memory_bytes: float) -> bool:
        return self.peak_bytes <= HEADROOM * memory_bytes


def own_layout(job: Job, hardware: Hardware) -> Candidate:
    layout = job.layout
    settings = _degree_settings(layout.tensor, layout.context, layout.pipeline, layout.replicate, layout.shard)
    settings |= _batch_settings(job, layout.local_batch_size, job.config.activation_checkpoint.mode)
    return Candidate(settings, fullest_rank(job).total, step_time(job, hardware).total)


def fitting_layouts(job: Job, memory_bytes: float, hardware: Hardware) -> list[Candidate]:
    """Best first: the job's own if it fits, and the best batch size and recomputation for each set of degrees."""
    own = own_layout(job, hardware)
    found = [own] if own.fits(memory_bytes) else []
    for degrees, data_ranks in _degrees(job):
        fitting = [other for other in _candidates(job, degrees, data_ranks, hardware) if other.fits(memory_bytes)]
        best = min(fitting, key=lambda candidate: candidate.seconds, default=None)
        if best and best.settings != own.settings:
            found.append(best)
    return sorted(found, key=lambda candidate: candidate.seconds)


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
        for shard in sorted({data, max(1, 8 // (tensor * context)), 1}):
            if data % shard == 0:
                yield _degree_settings(tensor, context, pipeline, data // shard, shard), data


def _candidates(job: Job, degrees: dict[str, Any], data_ranks: int, hardware: Hardware) -> Iterator[Candidate]:
    sizes = _divisors(job.layout.global_batch_size // data_ranks, _MAX_LOCAL_BATCH)
    is_pipelined = degrees["parallelism.pipeline_parallel_degree"] > 1
    for rows, mode in itertools.product(sizes[-1:] if is_pipelined else sizes, _RECOMPUTATIONS):
        settings = degrees | _batch_settings(job, rows, mode)
        try:
            other = job.with_values(settings)
        except UserError:
            continue
        yield Candidate(settings, fullest_rank(other).total, step_time(other, hardware).total)
