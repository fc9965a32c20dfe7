"""Runs side by side. Imports no torch."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan.errors import UserError
from torchtitan.metrics.jsonl import FILE_NAME
from torchtitan.utils.files import MEBIBYTE, read_text

FIELDS = ("loss", "grad_norm")


@dataclass(frozen=True)
class Run:
    name: str  # safe to print, on one line
    values: dict[str, dict[int, float]]  # by field, then by step; NaN where not finite


def read_run(location: Path) -> Run:
    path = location / FILE_NAME if location.is_dir() else location
    name = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(location))
    run = Run(name, {field: {} for field in (*FIELDS, "validation_loss")})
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


def table(runs: Sequence[Run], also: Sequence[int], rows: int = 20) -> str:
    steps = sorted({step for run in runs for step in run.values["loss"]})
    shown = sorted({*steps[:: -(-len(steps) // rows)], *(max(run.values["loss"]) for run in runs), *also})
    cells = [["step", *(f"{field} {number}" for field in FIELDS for number in range(1, len(runs) + 1))]]
    for step in shown:
        columns = (run.values[field] for field in FIELDS for run in runs)
        cells.append([str(step), *(f"{column[step]:.5f}" if step in column else "-" for column in columns)])
    return "\n".join("  ".join(f"{cell:>11}" for cell in row) for row in cells)


def plot(runs: Sequence[Run], path: Path) -> None:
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
            panel.plot(*zip(*sorted(run.values[field].items()), strict=True), label=label, **style)
            panel.set(xlabel="step", title=field)
        if points := run.values["validation_loss"]:
            panels[0].plot(list(points), list(points.values()), "o", color=style["color"], label="its validation")
    panels[0].legend()
    try:
        with path.open("wb") as file:
            figure.savefig(file, format=path.suffix[1:].lower() or "png")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
