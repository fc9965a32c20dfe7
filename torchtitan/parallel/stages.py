"""Which modules form each pipeline stage, and which rank runs it. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise

from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config, ParallelismConfig
from torchtitan.errors import UserError, did_you_mean, nearest_values, refuse
from torchtitan.models.shape import Shape
from torchtitan.parallel.schedule_file import ScheduleFile, read_schedule
from torchtitan.utils.files import user_path

ONE_STAGE_A_RANK = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
SPLIT_BACKWARD = ("InterleavedZeroBubble", *V_SHAPED)


@dataclass(frozen=True)
class Stages:
    modules: list[list[str]]
    ranks: list[int]  # each stage's place in the pipeline group
    schedule: str | ScheduleFile = "1F1B"
    why_backward_stays_whole: str | None = None  # although the schedule would split it

    def of_rank(self, pipeline_rank: int) -> list[int]:
        return [stage for stage, rank in enumerate(self.ranks) if rank == pipeline_rank]

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients are computed apart from the inputs'."""
        schedule = self.schedule
        asked = schedule.splits_backward if isinstance(schedule, ScheduleFile) else schedule in SPLIT_BACKWARD
        return asked and not self.why_backward_stays_whole

    def notices(self) -> Iterator[str]:
        if self.why_backward_stays_whole:
            yield f"{self.schedule} keeps its order but does not split backward, as {self.why_backward_stays_whole}."

    def describe(self) -> str:
        layers = [sum(name.startswith("layers.") for name in stage) for stage in self.modules]
        return f"{self.schedule}, {len(layers)} stages of {', '.join(map(str, layers))} layers"


def plan_stages(config: Config, layout: Layout, shape: Shape, device_type: str) -> Stages:
    stages = _place_stages(config.parallelism, layout, shape)
    obstacle = _obstacle_to_split(config, layout.needs_fsdp(config.training, device_type))
    return replace(stages, why_backward_stays_whole=obstacle) if stages.splits_backward else stages


def _obstacle_to_split(config: Config, uses_fsdp: bool) -> str | None:
    """The weights' half of a split backward is one pass for each weight, through a graph that was kept."""
    if config.activation_checkpoint.mode != "none":
        return "activation checkpointing would recompute a block for each of its weights"
    if config.compile.compiles("model"):
        return "a compiled block's backward is one piece"
    if uses_fsdp and config.parallelism.fsdp_reshard_after_forward == "always":
        return "its second half cannot find weights that FSDP has resharded"
    return None


def _place_stages(parallelism: ParallelismConfig, layout: Layout, shape: Shape) -> Stages:
    degree, name = layout.pipeline, parallelism.pipeline_parallel_schedule
    if degree == 1:
        return Stages([shape.module_names()], [0])
    if parallelism.pipeline_parallel_schedule_csv:
        path = user_path(parallelism.pipeline_parallel_schedule_csv)
        custom = read_schedule(path, degree, layout.microbatches)
        modules = _split(parallelism, shape, len(custom.ranks), [len(custom.ranks)], str(path))
        return Stages(modules, custom.ranks, custom)

    usual = degree if name in ONE_STAGE_A_RANK else 2 * degree
    fixed = name in ONE_STAGE_A_RANK or name in V_SHAPED
    counts = [usual] if fixed else list(range(usual, max(usual, shape.n_layers + 2) + 1, degree))
    modules = _split(parallelism, shape, usual, counts, f"{name} on {degree} ranks")
    refuse(_microbatch_problems(name, layout, len(modules)))
    if name in V_SHAPED:
        return Stages(modules, [*range(degree), *reversed(range(degree))], name)
    return Stages(modules, [stage % degree for stage in range(len(modules))], name)


def _split(
    parallelism: ParallelismConfig, shape: Shape, usual: int, counts: list[int], schedule: str
) -> list[list[str]]:
    names = shape.module_names()
    lists, points = parallelism.module_fqns_per_model_part, parallelism.pipeline_parallel_split_points
    per_stage = parallelism.pipeline_parallel_layers_per_stage
    if sum(map(bool, (lists, points, per_stage))) > 1:
        raise UserError(
            "Set only one of parallelism.module_fqns_per_model_part, pipeline_parallel_split_points "
            "and pipeline_parallel_layers_per_stage."
        )
    needed = f"{schedule} needs {' or '.join(map(str, counts[:4]))}{' and so on' * (len(counts) > 4)}"
    if lists or points:
        key = "module_fqns_per_model_part" if lists else "pipeline_parallel_split_points"
        for name in chain(*lists or [points]):
            if name not in names:
                hint = did_you_mean(name, names)
                raise UserError(f"parallelism.{key}: the {shape.n_layers}-layer model has no {name!r}.{hint}")
        modules = lists or _cut(names, [names.index(point) for point in points])
        if list(chain(*modules)) != names or not all(modules):
            raise UserError(
                f"parallelism.{key} must give stages that are not empty and hold each module once, in "
                f"order: tok_embeddings, layers.0 to layers.{shape.n_layers - 1}, norm, output."
            )
        if len(modules) not in counts:
            raise UserError(f"parallelism.{key} gives {len(modules)} stages, but {needed}.")
        return modules

    first = parallelism.pipeline_parallel_first_stage_less_layers
    last = parallelism.pipeline_parallel_last_stage_less_layers
    load = shape.n_layers + first + last
    count = -(-load // per_stage) if per_stage else usual
    if per_stage and count not in counts:
        raise UserError(
            f"parallelism.pipeline_parallel_layers_per_stage = {per_stage} gives {count} stages for "
            f"{shape.n_layers} layers and the two ends, but {needed}. "
            + nearest_values(per_stage, lambda layers: -(-load // layers) in counts)
        )
    if count > shape.n_layers + 2:
        raise UserError(
            f"{schedule} has {count} stages, which need at least {count - 2} layers; the model has "
            f"{shape.n_layers}. Lower parallelism.pipeline_parallel_degree, to at most "
            f"{(shape.n_layers + 2) * parallelism.pipeline_parallel_degree // count}."
        )
    layers = balance(shape.n_layers, count, first, last)
    return _cut(names, [1 + before for before in accumulate(layers[:-1])])


def _cut(names: list[str], starts: list[int]) -> list[list[str]]:
    return [names[start:stop] for start, stop in pairwise([0, *starts, len(names)])]


def balance(n_layers: int, count: int, first_load: int, last_load: int) -> list[int]:
    """Layers for each stage. Only the ends, which have the embedding or the output, may get none."""
    layers = [0, *[1] * (count - 2), 0]
    extra = [first_load, *[0] * (count - 2), last_load]
    for _ in range(n_layers - sum(layers)):
        layers[min(range(count), key=lambda stage: (layers[stage] + extra[stage], layers[stage]))] += 1
    return layers


def _microbatch_problems(schedule: str, layout: Layout, stages: int) -> Iterator[str]:
    def works(microbatches: int) -> bool:
        if schedule.startswith("Interleaved"):
            return microbatches % max(1, microbatches // layout.pipeline) == 0
        return microbatches >= stages or schedule in ("LoopedBFS", "ZBVZeroBubble")

    if not works(layout.microbatches):
        size = layout.microbatch_size
        yield (
            f"{schedule} with {stages} stages cannot run {layout.microbatches} microbatches of {size}. "
            f"Change training.local_batch_size = {layout.local_batch_size}. "
            + nearest_values(layout.local_batch_size, lambda rows: rows % size == 0 and works(rows // size))
        )
