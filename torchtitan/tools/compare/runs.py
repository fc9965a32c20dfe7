"""Reads a run's metrics and config from its dump folder."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.config.parsing import read_table
from torchtitan.config.render import values_of
from torchtitan.errors import UserError
from torchtitan.metrics.sinks import JSONL_FILE
from torchtitan.utils.files import MEBIBYTE, read_text

AXES = {"step": "step", "tokens": "tokens", "time": "seconds of training", "flops": "FLOPs"}
EVALUATION_PREFIXES = ("validation_", "tasks/")
# Other fields are read only on request: with per-layer norms, a line has hundreds.
_FIELDS = {"loss", "grad_norm", "skipped_listed", "tokens_per_second"}
_FIELDS |= {"tokens_seen", "flops_seen", "parameters", "total_steps"}
# A run writes config.resolved.toml only if its folder has a config.toml that the user wrote.
_CONFIG_FILES = ("config.resolved.toml", "config.toml")


@dataclass(frozen=True, eq=False)
class RunMetrics:
    name: str  # escaped, so that it is safe to print and fits on one line
    values: defaultdict[str, dict[int, float]]  # values[field][step]; NaN where the value was not finite
    config: dict[str, Any] | None = None  # by dotted key; None if the run's config file was not found

    @property
    def last_step(self) -> int:
        return max(self.values["loss"], default=0)

    @property
    def total_steps(self) -> int | None:
        """The step at which the run is to end, if that is known."""
        if logged := self.final("total_steps"):
            return int(logged)
        # Earlier releases did not log it.
        if self.config and not (self.config["training.max_tokens"] or self.config["training.epochs"]):
            steps = self.config["training.steps"]
            return steps if isinstance(steps, int) else None
        return None

    def series(self, field: str) -> dict[int, float]:
        """A field's values in the order of the steps, without the nulls that stand for steps in skip_steps."""
        is_listed = self.values["skipped_listed"]
        pairs = sorted(self.values[field].items())
        return {step: value for step, value in pairs if not (math.isnan(value) and is_listed.get(step))}

    def final(self, field: str) -> float | None:
        """The last logged value."""
        return next(reversed(self.series(field).values()), None)


def read_run(location: Path, extra_field: str | None = None) -> RunMetrics:
    """`location` is a dump folder or a metrics file. A job that ended before its first step gives an empty run."""
    path = location / JSONL_FILE if location.is_dir() else location
    run = RunMetrics(escape(str(location)), defaultdict(dict), _read_config_beside(path))
    if (location / "train.log").is_file() and not path.exists():
        return run
    lines = read_text(path, 1024 * MEBIBYTE).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            for field, value in (record := json.loads(line) if line.strip() else {}).items():
                if field in _FIELDS or field == extra_field or field.startswith(EVALUATION_PREFIXES):
                    is_finite = value is not None and math.isfinite(float(value))
                    run.values[field][int(record["step"])] = float(value) if is_finite else math.nan
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            if number < len(lines):  # a running job may be halfway through writing the last line
                raise UserError(f"{path}, line {number}: not a line of metrics.") from None
    return run


def _read_config_beside(metrics_file: Path) -> dict[str, Any] | None:
    if metrics_file.name != JSONL_FILE:  # an archived file is from an earlier run, whose config may have been different
        return None
    for name in _CONFIG_FILES:
        if (path := metrics_file.with_name(name)).is_file():
            return values_of(read_table(path))
    return None


def escape(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def x_coordinates(run: RunMetrics, steps: Sequence[int], axis: str) -> list[float]:
    """Converts steps to positions on one of the `AXES`, interpolating between the logged steps."""
    if axis == "step" or not steps:
        return list(steps)
    # A run that an earlier release began has FLOPs only from its resume on. They include the steps before it.
    logged_steps = sorted(run.values["flops_seen" if axis == "flops" else "loss"])
    if not logged_steps:
        raise UserError(f"{run.name} cannot be plotted against {axis}: earlier releases did not log flops_seen.")

    def column(field: str, default: float = math.nan) -> np.ndarray:
        return np.array([run.values[field].get(step, default) for step in logged_steps])

    positions = column("flops_seen" if axis == "flops" else "tokens_seen")
    if axis == "time":
        # A line's throughput covers the steps since the previous line. If the line's own step was in skip_steps, that
        # step added to tokens_seen but did not run.
        fraction_run = 1 - column("skipped_listed", 0) / np.diff(logged_steps, prepend=0)
        tokens_run = np.diff(positions, prepend=0) * fraction_run
        throughput = column("tokens_per_second")
        seconds = np.divide(tokens_run, throughput, out=np.zeros(len(logged_steps)), where=throughput != 0)
        positions = np.cumsum(seconds)
    if not np.isfinite(positions).all():
        raise UserError(
            f"{run.name} cannot be plotted against {axis}: its lines lack tokens_seen or tokens_per_second."
        )
    return np.interp(steps, [0, *logged_steps], [0, *positions]).tolist()
