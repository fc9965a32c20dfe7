"""Plans a pipeline: which modules form each stage, which rank runs it, and on what schedule. Imports no torch."""

import csv
import math
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple

from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config, ParallelismConfig
from torchtitan.errors import UserError, did_you_mean, nearest_values, refuse
from torchtitan.models.shape import Shape
from torchtitan.utils.files import MEBIBYTE, read_text, user_path
from torchtitan.utils.log import logger

ONE_STAGE_PER_RANK = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")  # two stages per rank, with the first and the last on rank 0
SPLIT_BACKWARD = ("InterleavedZeroBubble", *V_SHAPED)


@dataclass(frozen=True)
class Stages:
    modules: list[list[str]]  # for each stage, the names of its top-level modules
    ranks: list[int]  # for each stage, its rank in the pipeline group
    schedule: "str | ScheduleFile" = "1F1B"
    why_backward_is_not_split: str | None = None  # set if the schedule asks for a split backward, which cannot work

    def of_rank(self, pipeline_rank: int) -> list[int]:
        return [stage for stage, rank in enumerate(self.ranks) if rank == pipeline_rank]

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients are computed separately from the inputs', as zero-bubble schedules do."""
        if self.why_backward_is_not_split:
            return False
        if isinstance(self.schedule, ScheduleFile):
            return self.schedule.splits_backward
        return self.schedule in SPLIT_BACKWARD

    def notices(self) -> Iterator[str]:
        if reason := self.why_backward_is_not_split:
            yield f"{self.schedule} keeps its order but does not split backward, as {reason}."

    def describe(self) -> str:
        layers = [sum(name.startswith("layers.") for name in stage) for stage in self.modules]
        return f"{self.schedule}, {len(layers)} stages of {', '.join(map(str, layers))} layers"


def plan_stages(config: Config, layout: Layout, shape: Shape, device_type: str) -> Stages:
    stages = _place_stages(config.parallelism, layout, shape)
    if not stages.splits_backward:
        return stages
    uses_fsdp = layout.needs_fsdp(config.training, device_type)
    return replace(stages, why_backward_is_not_split=_why_backward_cannot_split(config, uses_fsdp))


def _why_backward_cannot_split(config: Config, uses_fsdp: bool) -> str | None:
    """PyTorch computes the weights' half of a split backward by one pass per weight through the retained graph."""
    if config.activation_checkpoint.mode != "none":
        return "activation checkpointing would recompute a block for each of its weights"
    if config.compile.compiles("model"):
        return "a compiled block's backward is a single autograd node"
    if uses_fsdp and config.parallelism.fsdp_reshard_after_forward == "always":
        return "the weights' backward cannot use parameters that FSDP has resharded"
    return None


def _place_stages(parallelism: ParallelismConfig, layout: Layout, shape: Shape) -> Stages:
    degree = layout.pipeline
    if degree == 1:
        return Stages([shape.module_names()], [0])
    if parallelism.pipeline_parallel_schedule_csv:
        path = user_path(parallelism.pipeline_parallel_schedule_csv)
        custom = read_schedule(path, degree, layout.microbatches)
        modules = _split_model(parallelism, shape, [len(custom.ranks)], str(path))
        return Stages(modules, custom.ranks, custom)

    schedule = parallelism.pipeline_parallel_schedule
    if schedule in ONE_STAGE_PER_RANK:
        allowed_counts = [degree]
    elif schedule in V_SHAPED:
        allowed_counts = [2 * degree]
    else:  # a looped schedule takes two or more stages per rank
        allowed_counts = list(range(2 * degree, max(2 * degree, _max_stages(shape)) + 1, degree))
    modules = _split_model(parallelism, shape, allowed_counts, f"{schedule} on {degree} ranks")
    refuse(_microbatch_problems(schedule, layout, len(modules)))
    if schedule in V_SHAPED:
        return Stages(modules, [*range(degree), *reversed(range(degree))], schedule)
    return Stages(modules, [stage % degree for stage in range(len(modules))], schedule)


def _max_stages(shape: Shape) -> int:
    """One for each layer, one for the embedding and one for the head."""
    return shape.n_layers + 2


def _split_model(
    parallelism: ParallelismConfig, shape: Shape, allowed_counts: list[int], schedule: str
) -> list[list[str]]:
    """Each stage's modules. The schedule can run any of `allowed_counts` stages, and the first is the default."""
    module_lists = parallelism.module_fqns_per_model_part
    split_points = parallelism.pipeline_parallel_split_points
    if sum(map(bool, (module_lists, split_points, parallelism.pipeline_parallel_layers_per_stage))) > 1:
        raise UserError(
            "Set only one of parallelism.module_fqns_per_model_part, pipeline_parallel_split_points "
            "and pipeline_parallel_layers_per_stage."
        )
    if module_lists or split_points:
        return _split_manually(parallelism, shape, allowed_counts, schedule)
    return _split_evenly(parallelism, shape, allowed_counts, schedule)


def _split_manually(
    parallelism: ParallelismConfig, shape: Shape, allowed_counts: list[int], schedule: str
) -> list[list[str]]:
    names = shape.module_names()
    module_lists = parallelism.module_fqns_per_model_part
    split_points = parallelism.pipeline_parallel_split_points
    key = "parallelism.module_fqns_per_model_part" if module_lists else "parallelism.pipeline_parallel_split_points"
    for name in chain(*module_lists) if module_lists else split_points:
        if name not in names:
            raise UserError(f"{key}: the {shape.n_layers}-layer model has no {name!r}.{did_you_mean(name, names)}")
    modules = module_lists or _split_at(names, [names.index(point) for point in split_points])
    if list(chain(*modules)) != names or not all(modules):
        raise UserError(
            f"{key} must give stages that are not empty and hold each module once, in order: tok_embeddings, "
            f"layers.0 to layers.{shape.n_layers - 1}, norm, output."
        )
    if len(modules) not in allowed_counts:
        raise UserError(f"{key} gives {len(modules)} stages, but {schedule} needs {_list_counts(allowed_counts)}.")
    return modules


def _split_evenly(
    parallelism: ParallelismConfig, shape: Shape, allowed_counts: list[int], schedule: str
) -> list[list[str]]:
    # The embedding and the head each count as this many layers.
    first_load = parallelism.pipeline_parallel_first_stage_less_layers
    last_load = parallelism.pipeline_parallel_last_stage_less_layers
    total_load = shape.n_layers + first_load + last_load
    n_stages = allowed_counts[0]
    if layers_per_stage := parallelism.pipeline_parallel_layers_per_stage:
        n_stages = math.ceil(total_load / layers_per_stage)
        if n_stages not in allowed_counts:
            raise UserError(
                f"parallelism.pipeline_parallel_layers_per_stage = {layers_per_stage} gives {n_stages} stages for "
                f"{shape.n_layers} layers, the embedding and the head, but {schedule} needs "
                f"{_list_counts(allowed_counts)}. "
                + nearest_values(layers_per_stage, lambda layers: math.ceil(total_load / layers) in allowed_counts)
            )
    if n_stages > _max_stages(shape):
        raise UserError(
            f"{schedule} has {n_stages} stages, which need at least {n_stages - 2} layers; the model has "
            f"{shape.n_layers}. Lower parallelism.pipeline_parallel_degree, to at most "
            f"{_max_stages(shape) * parallelism.pipeline_parallel_degree // n_stages}."
        )
    layers = balance(shape.n_layers, n_stages, first_load, last_load)
    starts = [1 + layers_before for layers_before in accumulate(layers[:-1])]  # the embedding is module 0
    return _split_at(shape.module_names(), starts)


def _list_counts(counts: list[int]) -> str:
    return " or ".join(map(str, counts[:4])) + (" and so on" if len(counts) > 4 else "")


def _split_at(names: list[str], starts: list[int]) -> list[list[str]]:
    return [names[start:stop] for start, stop in pairwise([0, *starts, len(names)])]


def balance(n_layers: int, n_stages: int, first_load: int, last_load: int) -> list[int]:
    """The number of layers in each stage. Only the first and the last, with the embedding or the head, may get none."""
    layers = [0, *[1] * (n_stages - 2), 0]
    extra_load = [first_load, *[0] * (n_stages - 2), last_load]
    for _ in range(n_layers - sum(layers)):
        lightest = min(range(n_stages), key=lambda stage: (layers[stage] + extra_load[stage], layers[stage]))
        layers[lightest] += 1
    return layers


def _microbatch_problems(schedule: str, layout: Layout, n_stages: int) -> Iterator[str]:
    def can_run(microbatches: int) -> bool:
        if schedule.startswith("Interleaved"):
            rounds = max(1, microbatches // layout.pipeline)
            return microbatches % rounds == 0
        return microbatches >= n_stages or schedule in ("LoopedBFS", "ZBVZeroBubble")

    if not can_run(layout.microbatches):
        size = layout.microbatch_size
        yield (
            f"{schedule} with {n_stages} stages cannot run {layout.microbatches} microbatches of {size}. "
            f"Change training.local_batch_size = {layout.local_batch_size}. "
            + nearest_values(layout.local_batch_size, lambda batch: batch % size == 0 and can_run(batch // size))
        )


_COMPUTE_ACTION = re.compile(r"([0-9]{1,6})([FBIW])([0-9]{1,6})")
_COMMUNICATION_ACTION = re.compile(r"[0-9]+((SEND|RECV)_[FB][0-9]+|UNSHARD|RESHARD|REDUCE_GRAD)")


class Action(NamedTuple):
    """`2F5` is stage 2's forward on microbatch 5. B is a full backward; I and W are its input and weight halves."""

    stage: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


@dataclass(frozen=True)
class ScheduleFile:
    """A custom pipeline schedule, from a CSV file."""

    path: Path
    rows: list[list[Action]]  # for each rank, its actions in order
    ranks: list[int]  # for each stage, its rank

    @property
    def splits_backward(self) -> bool:
        return any(action.kind == "W" for row in self.rows for action in row)

    def __str__(self) -> str:
        return str(self.path)


def read_schedule(path: Path, degree: int, microbatches: int) -> ScheduleFile:
    """Reads a schedule, and refuses one that is incomplete or would deadlock."""
    rows = _read_rows(path)
    if len(rows) != degree:
        raise UserError(f"{path} has {len(rows)} rows, but the pipeline has {degree} ranks. Give each rank one row.")
    rank_of_stage: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for action in row:
            if rank_of_stage.setdefault(action.stage, rank) != rank:
                raise UserError(f"{path}: stage {action.stage} is in two rows, but a stage runs on one rank.")
    n_stages = max(rank_of_stage) + 1
    _check_complete(path, rows, n_stages, microbatches)
    _check_order(path, rows, n_stages)
    return ScheduleFile(path, rows, [rank_of_stage[stage] for stage in range(n_stages)])


def _read_rows(path: Path) -> list[list[Action]]:
    # Accept what spreadsheets write: a first line such as "sep=;", and other delimiters than the comma.
    text = re.sub(r"\Asep=.\n", "", read_text(path, 16 * MEBIBYTE))
    try:
        table = list(csv.reader(re.sub("[;\t|]", ",", text).split("\n"), skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}.") from None
    rows = []
    has_communication = False
    for line, cells in enumerate(table, 1):
        row = []
        for cell in filter(None, (cell.strip().upper() for cell in cells)):
            if match := _COMPUTE_ACTION.fullmatch(cell):
                row.append(Action(int(match[1]), match[2], int(match[3])))
            elif _COMMUNICATION_ACTION.fullmatch(cell):
                has_communication = True
            else:
                raise UserError(f"{path}, line {line}: {cell[:40]!r} is not an action such as 0F0 or 1B3.")
        if row:
            rows.append(row)
    if has_communication:
        logger.info(f"PyTorch reschedules the communication actions in {path}; the order of computation is kept.")
    return rows


def _check_complete(path: Path, rows: list[list[Action]], n_stages: int, microbatches: int) -> None:
    counts = Counter(action for row in rows for action in row)
    microbatches_in_file = max(action.microbatch for action in counts) + 1
    if microbatches_in_file != microbatches:
        raise UserError(
            f"{path} has {microbatches_in_file} microbatches, but training.local_batch_size divided by "
            f"parallelism.pipeline_parallel_microbatch_size is {microbatches}."
        )
    for stage in range(n_stages):
        for microbatch in range(microbatches):
            kinds = "".join(kind * counts[Action(stage, kind, microbatch)] for kind in "FBIW")
            if kinds not in ("FB", "FIW"):
                raise UserError(
                    f"{path}: stage {stage} needs F and B, or F, I and W, once each on microbatch "
                    f"{microbatch}, but has {', '.join(kinds) or 'none'}."
                )


def _check_order(path: Path, rows: list[list[Action]], n_stages: int) -> None:
    """Simulates the schedule, to find a deadlock before it can hang a job."""
    last_stage = n_stages - 1
    done: set[Action] = set()

    def is_ready(action: Action) -> bool:
        stage, kind, microbatch = action
        if kind == "F":
            return stage == 0 or Action(stage - 1, "F", microbatch) in done
        if kind == "W":
            return Action(stage, "I", microbatch) in done
        has_output_gradient = stage == last_stage or any(Action(stage + 1, each, microbatch) in done for each in "BI")
        return has_output_gradient and Action(stage, "F", microbatch) in done

    queues = [deque(row) for row in rows]
    while any(queues):
        ready = [queue.popleft() for queue in queues if queue and is_ready(queue[0])]
        if not ready:
            waiting = ", ".join(str(queue[0]) for queue in queues if queue)
            raise UserError(f"{path} would hang: {waiting} each wait for an action that comes later.")
        done.update(ready)
    last_forwards = [action for row in rows for action in row if action.stage == last_stage and action.kind == "F"]
    if last_forwards != sorted(last_forwards):
        raise UserError(f"{path}: the last stage must run its forwards in the order of the microbatches.")
