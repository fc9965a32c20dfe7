"""metrics.jsonl: one JSON object a line, and each step once however often the run resumes."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from torchtitan.files import unused_name, write_atomically
from torchtitan.log import logger
from torchtitan.metrics.record import Pace, Sink, StepRecord, ValidationRecord

FILE_NAME = "metrics.jsonl"
_STEP_FIELDS = ("step", "loss", "grad_norm", "lr", "tokens_seen", "clipped", "replayed", "skipped", "partial")


class JsonLinesSink(Sink):
    def __init__(self, folder: Path, resumed_step: int, *, goes_back: bool = False, is_guest: bool = False) -> None:
        """`goes_back` says that steps after the resumed one are history, not work that a crash undid."""
        path = folder / FILE_NAME
        _take_turns(path, is_guest)
        lines = path.read_bytes().splitlines() if path.exists() else []
        kept = [line for line in lines if _step_of(line) <= resumed_step]
        if len(kept) < len(lines) and (goes_back or not resumed_step):
            logger.info(f"The earlier metrics are kept in {shutil.copy(path, unused_name(path))}")
        write_atomically(path, b"".join(line + b"\n" for line in kept))
        self.file = path.open("a", buffering=1)

    def step(self, record: StepRecord, pace: Pace) -> None:
        values = {name: getattr(record, name) for name in _STEP_FIELDS}
        self._write(
            **values, tokens_per_second=pace.tokens_per_second, peak_memory_gib=pace.peak_memory_gib, mfu=pace.mfu
        )

    def validation(self, record: ValidationRecord) -> None:
        self._write(
            step=record.step,
            validation_loss=record.loss,
            validation_perplexity=record.perplexity,
            validation_bits_per_byte=record.bits_per_byte,
            validation_tokens=record.tokens,
        )

    def _write(self, **values: Any) -> None:
        finite = {name: value if value is None or math.isfinite(value) else None for name, value in values.items()}
        self.file.write(json.dumps(finite) + "\n")

    def close(self) -> None:
        self.file.close()


def _take_turns(path: Path, is_guest: bool) -> None:
    """A guest runs beside another run's checkpoints. That run's file waits aside, to go on at its resume."""
    waiting = path.with_suffix(".checkpointed.jsonl")
    if is_guest and not waiting.exists():
        path.touch()
        logger.info(f"The metrics of the run that has checkpoints wait in {path.rename(waiting)}")
    elif not is_guest and waiting.exists():
        if path.exists():
            logger.info(f"The metrics of the run that saved nothing are kept in {path.rename(unused_name(path))}")
        waiting.rename(path)


def _step_of(line: bytes) -> float:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # a kill can tear the last line
