"""Ranks runs by the final value of a metric, as a table for the terminal or as CSV."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from torchtitan.errors import UserError
from torchtitan.tools.compare.labels import Labels
from torchtitan.tools.compare.runs import EVALUATION_PREFIXES, RunMetrics, escape

MAX_RUNS_BY_STEP = 5  # a table with a column for each of them fits in 80 characters
# Words in a metric's name that say which end is best. They cover lm-eval's metrics of log-likelihood tasks.
_BEST_BY_WORD = {
    **dict.fromkeys(("loss", "perplexity", "bits", "brier", "memory"), "lowest"),
    **dict.fromkeys(("acc", "f1", "mcc", "match", "mfu", "second"), "highest"),
}
_DIVERGED_NATS = 1.0
# Validation losses of runs that differ in one of these are measured on different tokens.
_VALIDATION_KEYS = ("validation.dataset", "validation.seq_len", "training.seq_len", "model.tokenizer_path")


@dataclass(frozen=True)
class Result:
    run: RunMetrics
    value: float | None  # the metric's last logged value
    problem: str | None  # why the run has no rank
    rank: int | None = None

    @property
    def has_diverged(self) -> bool:
        return self.problem == "diverged"


@dataclass(frozen=True)
class Ranking:
    metric: str
    best: str  # "lowest" or "highest"
    results: list[Result]  # the best first, and those without a rank last

    @property
    def is_sweep(self) -> bool:
        return len(self.results) > MAX_RUNS_BY_STEP


def rank(runs: Sequence[RunMetrics], metric: str | None = None, best: str | None = None) -> Ranking:
    """The default metric is the validation loss, or the training loss if no run has validated."""
    metric = metric or ("validation_loss" if any(run.values["validation_loss"] for run in runs) else "loss")
    if not any(run.values[metric] for run in runs):
        raise UserError(f"No run has logged {metric}. They have {', '.join(_final_metrics(runs))}, among others.")
    words = re.split(r"[\W_]", metric.rpartition("/")[2])
    best = best or next((_BEST_BY_WORD[word] for word in words if word in _BEST_BY_WORD), None)
    if best is None:
        raise UserError(f"Say which {metric} is best: add --best lowest or --best highest.")
    sign = 1 if best == "lowest" else -1

    def order(result: Result) -> tuple[bool, bool, float]:
        score = math.inf if result.value is None or math.isnan(result.value) else sign * result.value
        return bool(result.problem), result.has_diverged, score

    results = sorted((Result(run, run.final(metric), _problem(run, metric)) for run in runs), key=order)
    values = [result.value for result in results]  # equal values share a rank
    ranked = [result if result.problem else replace(result, rank=values.index(result.value) + 1) for result in results]
    return Ranking(metric, best, ranked)


def _problem(run: RunMetrics, metric: str) -> str | None:
    losses, values = run.series("loss"), run.series(metric)
    if not losses:
        return "no step"
    if _has_diverged(list(losses.values())):
        return "diverged"
    if run.last_step < (run.total_steps or 0):
        return f"unfinished, at step {run.last_step:,} of {run.total_steps:,}"
    if not values:
        return "not logged"
    if max(values) < max(losses):
        return f"last logged at step {max(values):,} of {run.last_step:,}"
    return "not finite" if math.isnan(values[max(values)]) else None


def _has_diverged(losses: Sequence[float]) -> bool:
    """Whether the loss ends far above its first or its lowest level. Medians keep one bad batch from counting."""
    window = max(1, min(5, len(losses) // 4))
    values = np.nan_to_num(losses, nan=np.inf)
    levels = np.median(np.lib.stride_tricks.sliding_window_view(values, window), axis=1)
    return bool(math.isinf(levels[-1]) or levels[-1] > min(values[0], levels.min()) + _DIVERGED_NATS)


def _final_metrics(runs: Sequence[RunMetrics]) -> list[str]:
    logged = (field for run in runs for field, values in run.values.items() if values)
    return list(dict.fromkeys(["loss", *(field for field in logged if field.startswith(EVALUATION_PREFIXES))]))


def short_names(runs: Sequence[RunMetrics]) -> dict[RunMetrics, str]:
    """The runs' names without the folder that they all are in."""
    shared = os.path.commonprefix([run.name for run in runs]).rfind("/") + 1  # noqa: RUF071
    return {run: run.name[shared:] for run in runs}


def ranking_table(ranking: Ranking, labels: Labels) -> Table:
    """Its cells are `Text`, so that rich does not take a name for markup."""
    names = short_names([result.run for result in ranking.results])
    table = Table(box=None, pad_edge=False, header_style=None)
    table.add_column("rank", justify="right", no_wrap=True)
    table.add_column("value", justify="right", no_wrap=True)
    table.add_column("run", overflow="fold")
    table.add_column("keys that differ", overflow="fold")
    for result in ranking.results:
        value = "-" if result.value is None else f"{result.value:#.6g}"
        label = labels.label(result.run) if result.run.config else "(no config.toml)"
        notes = f"{label} ({result.problem})".lstrip() if result.problem else label
        table.add_row(*map(Text, (str(result.rank or "-"), value, names[result.run], notes)))
    return table


def ranking_notes(ranking: Ranking, labels: Labels) -> Iterator[str]:
    if labels.usual:
        yield f"Where not shown: {' '.join(labels.setting(key, text) for key, text in labels.usual.items())}"
    ranked = [result.run for result in ranking.results if result.rank]
    names = short_names([result.run for result in ranking.results])
    if unknown := [names[run] for run in ranked if run.total_steps is None]:
        yield f"These runs do not record their length, and may be unfinished: {', '.join(unknown)}."
    if ranking.metric.startswith("validation_"):
        causes = [escape(key) for key in Labels(ranked).keys if key.startswith(_VALIDATION_KEYS)]
        if len({run.final("validation_tokens") for run in ranked}) > 1:
            causes.append("validation_tokens")
        if causes:
            yield f"The values may not be comparable, as the runs differ in {', '.join(causes)}."


def ranking_csv(ranking: Ranking, labels: Labels) -> str:
    """One row for each run, in the ranking's order. A value that is unset or was not logged is an empty cell."""
    sizes = ("parameters", "tokens_seen", "flops_seen")
    metrics = _final_metrics([result.run for result in ranking.results])
    fields = list(dict.fromkeys([*sizes, *metrics, ranking.metric]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", "rank", "status", *labels.keys, "step", *fields])
    for result in ranking.results:
        run = result.run
        settings = [_csv_setting(labels.value(run, key)) for key in labels.keys]
        status = result.problem or ("finished" if run.total_steps else "of unknown length")
        finals = (run.final(field) for field in fields)
        numbers = [int(value) if value and value.is_integer() and value < 2**53 else value for value in finals]
        writer.writerow([run.name, result.rank, status, *settings, run.last_step, *numbers])
    return text.getvalue()


def _csv_setting(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value
