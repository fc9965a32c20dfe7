"""Runs side by side. Imports no torch."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.config.render import values_of
from torchtitan.config.settings import read_table
from torchtitan.errors import UserError
from torchtitan.metrics.jsonl import FILE_NAME
from torchtitan.utils.files import MEBIBYTE, read_text

FIELDS = ("loss", "grad_norm")
_PACE = ("tokens_seen", "tokens_per_second")
AXES = {"step": "step", "tokens": "tokens", "time": "seconds of training"}
# The first is there only where the second is the user's own file.
_CONFIG_FILES = ("config.resolved.toml", "config.toml")


@dataclass(frozen=True)
class Run:
    name: str  # safe to print, on one line
    values: dict[str, dict[int, float]]  # by field, then by step; NaN where not finite
    settings: dict[str, Any] | None = None  # by dotted key, if its configuration is at hand


def _on_one_line(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _settings_beside(metrics: Path) -> dict[str, Any] | None:
    if metrics.name != FILE_NAME:  # an earlier run's, which the folder's configuration does not describe
        return None
    path = next(filter(Path.is_file, map(metrics.with_name, _CONFIG_FILES)), None)
    return values_of(read_table(path)) if path else None


def read_run(location: Path) -> Run:
    path = location / FILE_NAME if location.is_dir() else location
    fields = (*FIELDS, *_PACE, "validation_loss", "skipped_listed")
    run = Run(_on_one_line(str(location)), {field: {} for field in fields}, _settings_beside(path))
    lines = read_text(path, 1024 * MEBIBYTE).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {}
            for field in run.values.keys() & record.keys():
                run.values[field][int(record["step"])] = math.nan if record[field] is None else float(record[field])
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            if number < len(lines):  # a running job may be halfway through its last line
                raise UserError(f"{path}, line {number}: not a line of metrics.") from None
    if not run.values["loss"]:
        raise UserError(f"{path} has no training step.")
    return run


def first_parting(first: Run, other: Run, loss_tolerance: float, norm_tolerance: float) -> tuple[int, str] | None:
    """The first step that both logged with different values, and what differs there."""
    tolerances = {"loss": {"abs_tol": loss_tolerance, "rel_tol": 0}, "grad_norm": {"rel_tol": norm_tolerance}}
    for step in shared_steps([first, other]):
        for field in FIELDS:
            a, b = (run.values[field].get(step, math.nan) for run in (first, other))
            if not (math.isclose(a, b, **tolerances[field]) or (math.isnan(a) and math.isnan(b))):
                return step, f"{field} {a:.6f} against {b:.6f}"
    return None


def shared_steps(runs: Sequence[Run]) -> list[int]:
    return sorted(set.intersection(*(set(run.values["loss"]) for run in runs)))


def table(runs: Sequence[Run], also: Sequence[int], rows: int = 20, fields: Sequence[str] = FIELDS) -> str:
    """About this many steps, with each run's last and those in `also`."""
    logged = [run.values[fields[0]] for run in runs]
    steps = sorted(set().union(*logged))
    shown = sorted({*steps[:: -(-len(steps) // rows)], *map(max, filter(None, logged)), *also})
    cells = [["step", *(f"{field} {number}" for field in fields for number in range(1, len(runs) + 1))]]
    for step in shown:
        columns = (run.values[field] for field in fields for run in runs)
        cells.append([str(step), *(f"{column[step]:.5f}" if step in column else "-" for column in columns)])
    widths = [max(11, len(heading)) for heading in cells[0]]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def differing_keys(runs: Sequence[Run]) -> Iterator[str]:
    """A line for each key whose value is not the same in all runs that have a configuration."""
    known = {number: run.settings for number, run in enumerate(runs, 1) if run.settings}
    for name in dict.fromkeys(name for settings in known.values() for name in settings):
        values = {number: settings.get(name) for number, settings in known.items()}
        if name != "job.dump_folder" and any(value != values[min(values)] for value in values.values()):
            shown = (f"{number}: {'unset' if value is None else repr(value)}" for number, value in values.items())
            yield _on_one_line(f"{name}  {', '.join(shown)}")


def places(run: Run, steps: Sequence[int], against: str) -> list[float]:
    """Where these steps stand along an axis."""
    if against == "step":
        return list(steps)
    logged = sorted(run.values["loss"])
    along, rates = (np.array([run.values[field].get(step, math.nan) for step in logged]) for field in _PACE)
    if against == "time":
        # A line's rate was measured over the steps since the line before, less its own if that was passed over.
        passed_over = np.array([run.values["skipped_listed"].get(step, 0) for step in logged])
        tokens_run = np.diff(along, prepend=0) * (1 - passed_over / np.diff(logged, prepend=0))
        along = np.cumsum(np.divide(tokens_run, rates, out=np.zeros(len(logged)), where=rates != 0))
    if not np.isfinite(along).all():
        raise UserError(f"{run.name} cannot be drawn against {against}: its lines lack {' or '.join(_PACE)}.")
    return np.interp(steps, [0, *logged], [0, *along]).tolist()


def plot(runs: Sequence[Run], path: Path, against: str = "step") -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("Plots need matplotlib: pip install matplotlib") from None
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2)
    for index, run in enumerate(runs):
        style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index % 3]}  # equal curves must both show
        label = f"{index + 1}: {run.name}".replace("$", r"\$")
        for panel, field in zip(panels, FIELDS, strict=True):
            steps = sorted(points := run.values[field])
            panel.plot(places(run, steps, against), [points[step] for step in steps], label=label, **style)
            panel.set(xlabel=AXES[against], title=field)
        if points := run.values["validation_loss"]:
            along = places(run, list(points), against)
            panels[0].plot(along, list(points.values()), "o", color=style["color"], label="its validation")
    panels[0].legend()
    try:
        with path.open("wb") as file:
            figure.savefig(file, format=path.suffix[1:].lower() or "png")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
