"""Compares runs step by step."""

import math
from collections.abc import Sequence

from torchtitan.tools.compare.runs import RunMetrics

FIELDS = ("loss", "grad_norm")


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
    stride = math.ceil(len(all_steps) / num_rows) or 1
    last_steps = [max(steps) for steps in steps_by_run if steps]
    names = [field.removesuffix("_loss") for field in fields]  # so that five runs fit in 80 characters
    rows = [["step", *(f"{name} {number}" for name in names for number in range(1, len(runs) + 1))]]
    columns = [run.values[field] for field in fields for run in runs]
    for step in sorted({*all_steps[::stride], *last_steps, *extra_steps}):
        rows.append([str(step), *(f"{column[step]:.5f}" if step in column else "-" for column in columns)])
    widths = [max(11, len(heading)) for heading in rows[0]]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
