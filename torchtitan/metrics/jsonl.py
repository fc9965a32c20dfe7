"""metrics.jsonl: one JSON object a line, and each step once however often the run resumes."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from torchtitan.errors import JobError
from torchtitan.metrics.record import PACE_FIELDS, STEP_FIELDS, Pace, Sink, StepRecord, ValidationRecord
from torchtitan.utils.files import unused_name, write_atomically
from torchtitan.utils.log import logger

FILE_NAME = "metrics.jsonl"


class JsonLinesSink(Sink):
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME

    def step(self, record: StepRecord, pace: Pace) -> None:
        values = {name: getattr(record, name) for name in STEP_FIELDS}
        self._write(**values, **{name: getattr(pace, name) for name in PACE_FIELDS}, **record.metrics)

    def validation(self, record: ValidationRecord) -> None:
        self._write(
            step=record.step,
            validation_loss=record.loss,
            validation_perplexity=record.perplexity,
            validation_bits_per_byte=record.bits_per_byte,
            validation_tokens=record.tokens,
        )

    def _write(self, /, **values: Any) -> None:
        finite = {name: value if value is None or math.isfinite(value) else None for name, value in values.items()}
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(finite) + "\n")
        except OSError as error:
            raise JobError(
                f"Cannot write {self.path}: {error.strerror}. Make room, and run the same command."
            ) from None


def rewind(path: Path, step: int, saved: bytes | None, *, keeps_the_rest: bool) -> None:
    """Make the file hold a run's history up to a step. `saved` is the copy in that step's checkpoint, if it has one.

    Later lines are work that a crash undid, unless `keeps_the_rest`. Another run's lines are always kept.
    """
    content = path.read_bytes() if path.exists() else b""
    is_own = content.startswith(saved or b"") or (saved or b"").startswith(content)
    history = content if saved is None or content.startswith(saved) else saved
    kept = b"".join(line + b"\n" for line in history.splitlines() if _step_of(line) <= step)
    if not kept.startswith(content) and (keeps_the_rest or not is_own):
        logger.info(f"The earlier metrics are kept in {shutil.copy(path, unused_name(path))}")
    write_atomically(path, kept)


def has_validation(path: Path, step: int) -> bool:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return any(b'"validation_loss"' in line and _step_of(line) == step for line in lines)


def _step_of(line: bytes) -> float:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # a kill can tear the last line
