"""The layouts that fit a memory size, for the same model and global batch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torchtitan.errors import UserError
from torchtitan.estimate.job import Job
from torchtitan.estimate.memory import fullest_rank
from torchtitan.estimate.speed import Hardware, modelled_seconds
from torchtitan.plan import make_plan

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


def fitting_layouts(job: Job, memory_bytes: float, hardware: Hardware) -> list[Candidate]:
    """Best first, with the best batch size and recomputation for each set of degrees."""
    found = []
    for degrees, data_ranks in _degrees(job):
        candidates = _candidates(job, degrees, data_ranks, hardware)
        fitting = [candidate for candidate in candidates if candidate.peak_bytes <= HEADROOM * memory_bytes]
        found += sorted(fitting, key=lambda candidate: candidate.seconds)[:1]
    return sorted(found, key=lambda candidate: candidate.seconds)


def _divisors(number: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, limit + 1) if number % divisor == 0]


def _degrees(job: Job) -> Iterator[tuple[dict[str, Any], int]]:
    size = job.layout.world_size
    choices = (_divisors(size, limit) for limit in (_MAX_TENSOR, _MAX_CONTEXT, _MAX_PIPELINE))
    for tensor, context, pipeline in itertools.product(*choices):
        data, rest = divmod(size, tensor * context * pipeline)
        if rest or job.layout.global_batch_size % data:
            continue
        # Shard over all data-parallel ranks, or within one machine, or not at all.
        for shard in sorted({data, max(1, 8 // (tensor * context)), 1}):
            if data % shard == 0:
                degrees = {"tensor_parallel": tensor, "context_parallel": context, "pipeline_parallel": pipeline}
                degrees |= {"data_parallel_replicate": data // shard, "data_parallel_shard": shard}
                yield {f"parallelism.{kind}_degree": degree for kind, degree in degrees.items()}, data


def _candidates(job: Job, degrees: dict[str, Any], data_ranks: int, hardware: Hardware) -> Iterator[Candidate]:
    batch_size = job.layout.global_batch_size
    sizes = _divisors(batch_size // data_ranks, _MAX_LOCAL_BATCH)
    is_pipelined = degrees["parallelism.pipeline_parallel_degree"] > 1
    for rows, mode in itertools.product(sizes[-1:] if is_pipelined else sizes, _RECOMPUTATIONS):
        settings = {**degrees, "training.global_batch_size": batch_size, "training.local_batch_size": rows}
        settings["activation_checkpoint.mode"] = mode
        config = job.config.with_values(settings)
        try:
            other = replace(job, config=config, plan=make_plan(config, job.shape, job.layout.world_size))
        except UserError:
            continue
        yield Candidate(settings, fullest_rank(other).total, modelled_seconds(other, hardware))
