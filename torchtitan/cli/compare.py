"""Compare runs: rank them by their final metric, and show the keys and the first step in which they differ."""

import importlib.util
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from torchtitan.cli.arguments import Parser, number
from torchtitan.errors import UserError
from torchtitan.tools.compare.labels import Labels
from torchtitan.tools.compare.ranking import (
    MAX_RUNS_BY_STEP,
    Ranking,
    rank,
    ranking_csv,
    ranking_notes,
    ranking_table,
    short_names,
)
from torchtitan.tools.compare.runs import AXES, RunMetrics, escape, read_run
from torchtitan.tools.compare.steps import FIELDS, first_divergence, format_table, shared_steps

_PLOT_TYPES = (".png", ".svg", ".pdf", ".jpg")
Divergence = tuple[int, str] | None


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a dump folder, or a metrics file")
    parser.option("metric", metavar="NAME", help="what to rank and plot (default: validation_loss, or else loss)")
    parser.option("best", choices=["lowest", "highest"], help="which value wins (default: from the metric's name)")
    parser.option("csv", type=Path, metavar="FILE", help="write one row for each run")
    parser.option("plot", type=Path, metavar="FILE", help=f"draw the curves: {', '.join(_PLOT_TYPES)}")
    parser.option("against", choices=list(AXES), help="the plot's horizontal axis (default: step)")
    parser.option("loss_tolerance", type=number(float, 0), default=1e-4, help="absolute (default: 1e-4)")
    parser.option("norm_tolerance", type=number(float, 0), default=1e-3, help="relative (default: 1e-3)")
    options = parser.parse_intermixed_args(arguments)
    if options.plot and options.plot.suffix.lower() not in _PLOT_TYPES:
        raise UserError(f"--plot takes a file that ends in {', '.join(_PLOT_TYPES)}, not {options.plot}.")
    # Otherwise `--csv runs/*/metrics.jsonl` would overwrite the first run's metrics.
    if options.csv and options.csv.is_file() and options.csv.suffix.lower() != ".csv":
        raise UserError(f"--csv would overwrite {options.csv}, which is not a .csv file.")
    if options.against and not options.plot:
        raise UserError("--against sets the axis of a plot. Add --plot FILE.")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise UserError('Plots need matplotlib. In the checkout, run: pip install ".[plot]"')

    runs = [read_run(location, options.metric) for location in options.runs]
    if not any(run.last_step for run in runs):
        raise UserError(f"{runs[0].name} has no training step.")
    labels, ranking = Labels(runs), rank(runs, options.metric, options.best)
    # The files come first, so that they are written even if the output is piped to `head`.
    if options.csv:
        _write(options.csv, ranking_csv(ranking, labels).encode(errors="backslashreplace"))
    if options.plot:
        from torchtitan.tools.compare.plot import draw

        _write(options.plot, draw(ranking, runs, options.against or "step", options.plot.suffix[1:].lower()))

    divergences = [first_divergence(runs[0], run, options.loss_tolerance, options.norm_tolerance) for run in runs[1:]]
    if ranking.is_sweep:
        _print_agreement(runs, divergences)
    else:
        _print_runs_and_keys(runs, labels)
        _print_steps(runs, divergences)
    if len(runs) > 1 or options.metric or options.best:
        _print_ranking(ranking, labels)
    return 0


def _print_runs_and_keys(runs: Sequence[RunMetrics], labels: Labels) -> None:
    for index, run in enumerate(runs, 1):
        print(f"{index}: {run.name}")
    without_config = [str(index) for index, run in enumerate(runs, 1) if run.config is None]
    if without_config and len(runs) > 1:
        print(f"No config.toml describes run {', '.join(without_config)}.")
    if len(runs) - len(without_config) > 1:
        print("Keys that differ:" if labels.keys else "Keys that differ:\n  none")
        for key in labels.keys:
            values = (f"{index}: {labels.text(run, key)}" for index, run in enumerate(runs, 1) if run.config)
            _print_wrapped(f"  {escape(key)}  {', '.join(values)}", indent="      ")


def _print_steps(runs: Sequence[RunMetrics], divergences: Sequence[Divergence]) -> None:
    extra_steps = [step for step, _ in filter(None, divergences)]
    for fields in [FIELDS] if len(runs) <= 2 else [[field] for field in FIELDS]:
        print(format_table(runs, extra_steps, fields=fields))
    if any(run.values["validation_loss"] for run in runs):
        print(format_table(runs, num_rows=10, fields=["validation_loss"]))
    for index, (other, divergence) in enumerate(zip(runs[1:], divergences, strict=True), 2):
        if divergence:
            step, difference = divergence
            print(f"Runs 1 and {index} diverge at step {step}: {difference}.")
        elif shared := shared_steps([runs[0], other]):
            print(f"Runs 1 and {index} agree on all {len(shared):,} steps that both logged.")
        else:
            print(f"Runs 1 and {index} have no logged step in common.")


def _print_agreement(runs: Sequence[RunMetrics], divergences: Sequence[Divergence]) -> None:
    first, names = runs[0], short_names(runs)
    pairs = zip(runs[1:], divergences, strict=True)
    agreeing = [names[run] for run, divergence in pairs if not divergence and shared_steps([first, run])]
    _print_wrapped(
        f"Runs that agree with {names[first]} on all steps that both logged: {', '.join(agreeing) or 'none'}. "
        f"Give at most {MAX_RUNS_BY_STEP} runs to see their steps."
    )


def _print_ranking(ranking: Ranking, labels: Labels) -> None:
    _print_wrapped(f"Ranked by the final {escape(ranking.metric)}, {ranking.best} first:")
    console = Console(width=shutil.get_terminal_size().columns, color_system=None)
    for line in console.render_lines(ranking_table(ranking, labels)):
        print("".join(segment.text for segment in line).rstrip())
    for note in ranking_notes(ranking, labels):
        _print_wrapped(note)


def _print_wrapped(text: str, indent: str = "") -> None:
    print(textwrap.fill(text, shutil.get_terminal_size().columns, subsequent_indent=indent, break_on_hyphens=False))


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
