"""Lay runs side by side: the keys in which they differ, their losses, and the first step where they part."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan.cli.arguments import Parser, number
from torchtitan.errors import UserError
from torchtitan.tools.compare import AXES, Run, differing_keys, first_parting, plot, read_run, shared_steps, table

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
    first, *others = runs = [read_run(location) for location in options.runs]
    partings = [first_parting(first, other, options.loss_tolerance, options.norm_tolerance) for other in others]
    for index, run in enumerate(runs, 1):
        print(f"{index}: {run.name}")
    if others:
        _print_differing_keys(runs)
    print(table(runs, [parting[0] for parting in partings if parting]))
    if any(run.values["validation_loss"] for run in runs):
        print(table(runs, [], rows=10, fields=["validation_loss"]))
    for index, (other, parting) in enumerate(zip(others, partings, strict=True), 2):
        shared = len(shared_steps([first, other]))
        if parting:
            print(f"Runs 1 and {index} part at step {parting[0]}: {parting[1]}.")
        elif shared:
            print(f"Runs 1 and {index} agree on all {shared:,} steps that both logged.")
        else:
            print(f"Runs 1 and {index} have no logged step in common.")
    if options.plot:
        plot(runs, options.plot, options.against or "step")
    return 0


def _print_differing_keys(runs: Sequence[Run]) -> None:
    unknown = [str(index) for index, run in enumerate(runs, 1) if run.settings is None]
    if unknown:
        print(f"No config.toml describes run {', '.join(unknown)}.")
    if len(runs) - len(unknown) > 1:
        print("\n  ".join(["Keys that differ:", *(list(differing_keys(runs)) or ["none"])]))
