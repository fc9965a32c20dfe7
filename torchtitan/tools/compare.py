"""`torchtitan compare`: reads the metrics of several runs, and tabulates and plots them. Imports no torch."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.config.parsing import read_table
from torchtitan.config.render import values_of
from torchtitan.errors import UserError
from torchtitan.metrics.sinks import JSONL_FILE
from torchtitan.utils.files import MEBIBYTE, read_text

FIELDS = ("loss", "grad_norm")
_THROUGHPUT_FIELDS = ("tokens_seen", "tokens_per_second")
AXES = {"step": "step", "tokens": "tokens", "time": "seconds of training"}
# A run writes config.resolved.toml only if its folder has a config.toml that the user wrote.
_CONFIG_FILES = ("config.resolved.toml", "config.toml")


@dataclass(frozen=True)
class RunMetrics:
    name: str  # escaped, so that it is safe to print and fits on one line
    values: dict[str, dict[int, float]]  # values[field][step]; NaN where the value was not finite
    config: dict[str, Any] | None = None  # by dotted key; None if the run's config file was not found


def read_run(location: Path) -> RunMetrics:
    """`location` is a dump folder or a metrics file."""
    path = location / JSONL_FILE if location.is_dir() else location
    fields = (*FIELDS, *_THROUGHPUT_FIELDS, "validation_loss", "skipped_listed")
    run = RunMetrics(_escape(str(location)), {field: {} for field in fields}, _read_config_beside(path))
    lines = read_text(path, 1024 * MEBIBYTE).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {}
            for field in run.values.keys() & record.keys():
                run.values[field][int(record["step"])] = math.nan if record[field] is None else float(record[field])
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            if number < len(lines):  # a running job may be halfway through writing the last line
                raise UserError(f"{path}, line {number}: not a line of metrics.") from None
    if not run.values["loss"]:
        raise UserError(f"{path} has no training step.")
    return run


def _read_config_beside(metrics_file: Path) -> dict[str, Any] | None:
    if metrics_file.name != JSONL_FILE:  # an archived file is from an earlier run, whose config may have been different
        return None
    for name in _CONFIG_FILES:
        if (path := metrics_file.with_name(name)).is_file():
            return values_of(read_table(path))
    return None


def _escape(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_divergence(
    first: RunMetrics, other: RunMetrics, loss_tolerance: float, norm_tolerance: float
) -> tuple[int, str] | None:
    """Returns the first step that both runs logged with different values, and a description of the difference."""
    tolerances = {"loss": {"abs_tol": loss_tolerance, "rel_tol": 0}, "grad_norm": {"rel_tol": norm_tolerance}}
    for step in shared_steps([first, other]):
        for field in FIELDS:
            a = first.values[field].get(step, math.nan)
            b = other.values[field].get(step, math.nan)
            both_are_nan = math.isnan(a) and math.isnan(b)
            if not (both_are_nan or math.isclose(a, b, **tolerances[field])):
                return step, f"{field} {a:.6f} against {b:.6f}"
    return None


def shared_steps(runs: Sequence[RunMetrics]) -> list[int]:
    return sorted(set.intersection(*(set(run.values["loss"]) for run in runs)))


def format_table(
    runs: Sequence[RunMetrics], extra_steps: Sequence[int] = (), num_rows: int = 20, fields: Sequence[str] = FIELDS
) -> str:
    """Shows about `num_rows` evenly spaced steps, each run's last step, and `extra_steps`."""
    steps_by_run = [run.values[fields[0]].keys() for run in runs]
    all_steps = sorted(set().union(*steps_by_run))
    stride = math.ceil(len(all_steps) / num_rows)
    last_steps = [max(steps) for steps in steps_by_run if steps]
    rows = [["step", *(f"{field} {number}" for field in fields for number in range(1, len(runs) + 1))]]
    columns = [run.values[field] for field in fields for run in runs]
    for step in sorted({*all_steps[::stride], *last_steps, *extra_steps}):
        rows.append([str(step), *(f"{column[step]:.5f}" if step in column else "-" for column in columns)])
    widths = [max(11, len(heading)) for heading in rows[0]]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def differing_keys(runs: Sequence[RunMetrics]) -> Iterator[str]:
    """Yields a line for each config key whose value differs between the runs that have a config."""
    configs = {number: run.config for number, run in enumerate(runs, 1) if run.config}
    for key in dict.fromkeys(key for config in configs.values() for key in config):
        values = {number: config.get(key) for number, config in configs.items()}
        first_value = next(iter(values.values()))
        if key != "job.dump_folder" and any(value != first_value for value in values.values()):
            shown = (f"{number}: {'unset' if value is None else repr(value)}" for number, value in values.items())
            yield _escape(f"{key}  {', '.join(shown)}")


def x_coordinates(run: RunMetrics, steps: Sequence[int], axis: str) -> list[float]:
    """Converts steps to positions on one of the `AXES`, interpolating between the logged steps."""
    if axis == "step":
        return list(steps)
    logged_steps = sorted(run.values["loss"])

    def column(field: str, default: float = math.nan) -> np.ndarray:
        return np.array([run.values[field].get(step, default) for step in logged_steps])

    positions = column("tokens_seen")
    if axis == "time":
        # A line's throughput covers the steps since the previous line. If the line's own step was in skip_steps, that
        # step added to tokens_seen but did not run.
        fraction_run = 1 - column("skipped_listed", 0) / np.diff(logged_steps, prepend=0)
        tokens_run = np.diff(positions, prepend=0) * fraction_run
        throughput = column("tokens_per_second")
        seconds = np.divide(tokens_run, throughput, out=np.zeros(len(logged_steps)), where=throughput != 0)
        positions = np.cumsum(seconds)
    if not np.isfinite(positions).all():
        missing = " or ".join(_THROUGHPUT_FIELDS)
        raise UserError(f"{run.name} cannot be plotted against {axis}: its lines lack {missing}.")
    return np.interp(steps, [0, *logged_steps], [0, *positions]).tolist()


def plot(runs: Sequence[RunMetrics], path: Path, axis: str = "step") -> None:
    """Draws the loss and the gradient norm of each run, with validation losses as dots."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("Plots need matplotlib: pip install matplotlib") from None
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2)
    for index, run in enumerate(runs):
        color = f"C{index}"
        linestyle = ("-", "--", ":")[index % 3]  # so that identical curves are both visible
        label = f"{index + 1}: {run.name}".replace("$", r"\$")
        for panel, field in zip(panels, FIELDS, strict=True):
            steps = sorted(run.values[field])
            values = [run.values[field][step] for step in steps]
            panel.plot(x_coordinates(run, steps, axis), values, label=label, color=color, linestyle=linestyle)
            panel.set(xlabel=AXES[axis], title=field)
        if validation := run.values["validation_loss"]:
            x = x_coordinates(run, list(validation), axis)
            panels[0].plot(x, list(validation.values()), "o", color=color, label=f"{index + 1}: validation")
    panels[0].legend()
    try:
        with path.open("wb") as file:
            figure.savefig(file, format=path.suffix[1:].lower() or "png")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
