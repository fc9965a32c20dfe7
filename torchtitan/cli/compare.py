"""Compare runs: the config keys in which they differ, their losses, and the first step at which they diverge."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan.cli.arguments import Parser, number
from torchtitan.errors import UserError
from torchtitan.tools.compare import (
    AXES,
    RunMetrics,
    differing_keys,
    first_divergence,
    format_table,
    plot,
    read_run,
    shared_steps,
)

_PLOT_TYPES = (".png", ".svg", ".pdf", ".jpg")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a dump folder, or a metrics file")
    parser.option("plot", type=Path, metavar="FILE", help=f"draw the curves: {', '.join(_PLOT_TYPES)}")
    parser.option("against", choices=list(AXES), help="the plot's horizontal axis (default: step)")
    parser.option("loss_tolerance", type=number(float, 0), default=1e-4, help="absolute (default: 1e-4)")
    parser.option("norm_tolerance", type=number(float, 0), default=1e-3, help="relative (default: 1e-3)")
    options = parser.parse_intermixed_args(arguments)
    if options.plot and options.plot.suffix.lower() not in _PLOT_TYPES:
        raise UserError(f"--plot takes a file that ends in {', '.join(_PLOT_TYPES)}, not {options.plot}.")
    if options.against and not options.plot:
        raise UserError("--against sets the axis of a plot. Add --plot FILE.")

    runs = [read_run(location) for location in options.runs]
    first, *others = runs
    divergences = [first_divergence(first, other, options.loss_tolerance, options.norm_tolerance) for other in others]
    for index, run in enumerate(runs, 1):
        print(f"{index}: {run.name}")
    if others:
        _print_differing_keys(runs)
    print(format_table(runs, extra_steps=[step for step, _ in filter(None, divergences)]))
    if any(run.values["validation_loss"] for run in runs):
        print(format_table(runs, num_rows=10, fields=["validation_loss"]))
    for index, (other, divergence) in enumerate(zip(others, divergences, strict=True), 2):
        if divergence:
            step, difference = divergence
            print(f"Runs 1 and {index} diverge at step {step}: {difference}.")
        elif shared := shared_steps([first, other]):
            print(f"Runs 1 and {index} agree on all {len(shared):,} steps that both logged.")
        else:
            print(f"Runs 1 and {index} have no logged step in common.")
    if options.plot:
        plot(runs, options.plot, options.against or "step")
    return 0


def _print_differing_keys(runs: Sequence[RunMetrics]) -> None:
    without_config = [str(index) for index, run in enumerate(runs, 1) if run.config is None]
    if without_config:
        print(f"No config.toml describes run {', '.join(without_config)}.")
    if len(runs) - len(without_config) > 1:
        print("\n  ".join(["Keys that differ:", *(list(differing_keys(runs)) or ["none"])]))
