"""A pipeline schedule from a CSV file, checked before it can hang a job. Imports no torch.

Row r lists rank r's actions in order. `2F5` is stage 2's forward on microbatch 5; B is a whole backward,
and I and W are its halves, for the input and for the weights.
"""

import csv
import re
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE, read_text
from torchtitan.utils.log import logger

_COMPUTE = re.compile(r"([0-9]{1,6})([FBIW])([0-9]{1,6})")
_COMMUNICATION = re.compile(r"[0-9]+((SEND|RECV)_[FB][0-9]+|UNSHARD|RESHARD|REDUCE_GRAD)")


class Action(NamedTuple):
    stage: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


@dataclass(frozen=True)
class ScheduleFile:
    path: Path
    rows: list[list[Action]]
    ranks: list[int]

    @property
    def splits_backward(self) -> bool:
        return any(action.kind == "W" for row in self.rows for action in row)

    def __str__(self) -> str:
        return str(self.path)


def read_schedule(path: Path, degree: int, microbatches: int) -> ScheduleFile:
    rows = _read_rows(path)
    if len(rows) != degree:
        raise UserError(f"{path} has {len(rows)} rows, but the pipeline has {degree} ranks. Give each one row.")
    owners: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for action in row:
            if owners.setdefault(action.stage, rank) != rank:
                raise UserError(f"{path}: stage {action.stage} is in two rows; a stage runs on one rank.")
    _check_complete(path, rows, max(owners) + 1, microbatches)
    _check_order(path, rows, len(owners))
    return ScheduleFile(path, rows, [owners[stage] for stage in range(len(owners))])


def _read_rows(path: Path) -> list[list[Action]]:
    text = re.sub(r"\Asep=.\n", "", read_text(path, 16 * MEBIBYTE))
    try:
        table = list(csv.reader(re.sub("[;\t|]", ",", text).split("\n"), skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}.") from None
    rows, has_transfers = [], False
    for line, cells in enumerate(table, 1):
        row = []
        for cell in filter(None, (cell.strip().upper() for cell in cells)):
            if match := _COMPUTE.fullmatch(cell):
                row.append(Action(int(match[1]), match[2], int(match[3])))
            elif _COMMUNICATION.fullmatch(cell):
                has_transfers = True
            else:
                raise UserError(f"{path}, line {line}: {cell[:40]!r} is not an action such as 0F0 or 1B3.")
        if row:
            rows.append(row)
    if has_transfers:
        logger.info(f"The transfers in {path} are placed anew; its order of computation is kept.")
    return rows


def _check_complete(path: Path, rows: list[list[Action]], stages: int, microbatches: int) -> None:
    counts = Counter(action for row in rows for action in row)
    named = max(action.microbatch for action in counts) + 1
    if named != microbatches:
        raise UserError(
            f"{path} has {named} microbatches, but training.local_batch_size over "
            f"parallelism.pipeline_parallel_microbatch_size is {microbatches}."
        )
    for stage in range(stages):
        for microbatch in range(microbatches):
            kinds = "".join(kind * counts[Action(stage, kind, microbatch)] for kind in "FBIW")
            if kinds not in ("FB", "FIW"):
                raise UserError(
                    f"{path}: stage {stage} needs F and B, or F, I and W, once each on microbatch "
                    f"{microbatch}, but has {', '.join(kinds) or 'none'}."
                )


def _check_order(path: Path, rows: list[list[Action]], stages: int) -> None:
    """Play the schedule through."""
    done: set[Action] = set()

    def is_ready(action: Action) -> bool:
        stage, kind, microbatch = action
        if kind == "F":
            return stage == 0 or Action(stage - 1, "F", microbatch) in done
        if kind == "W":
            return Action(stage, "I", microbatch) in done
        from_next = stage == stages - 1 or any(Action(stage + 1, half, microbatch) in done for half in "BI")
        return from_next and Action(stage, "F", microbatch) in done

    queues = [deque(row) for row in rows]
    while any(queues):
        ready = [queue.popleft() for queue in queues if queue and is_ready(queue[0])]
        if not ready:
            waiting = ", ".join(str(queue[0]) for queue in queues if queue)
            raise UserError(f"{path} would hang: {waiting} each wait for work that comes later.")
        done.update(ready)
    losses = [action for row in rows for action in row if action.stage == stages - 1 and action.kind == "F"]
    if losses != sorted(losses):
        raise UserError(f"{path}: the last stage must run its forwards in the order of the microbatches.")
