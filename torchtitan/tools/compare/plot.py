"""Draws the runs of a ranking. matplotlib is optional and slow to import, so import this module only to draw."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from torchtitan.tools.compare.labels import Labels, shorten
from torchtitan.tools.compare.ranking import Ranking, Result, short_names
from torchtitan.tools.compare.runs import AXES, RunMetrics, escape, x_coordinates

_COLORS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "black")  # C7 is gray, for the other runs
_MAX_COLORS = len(_COLORS)
_MAX_PANELS = 12
_MAX_POINTS = 100  # of a curve in a sweep
_LINE_STYLES = ("-", "--", ":")
_LOSSES = ("loss", "validation_loss", "validation_loss_ema")


def draw(ranking: Ranking, runs: Sequence[RunMetrics], axis: str, file_type: str) -> bytes:
    """The content of an image file. `runs` are those of the ranking, in the order that the user gave."""
    # Names and values are the user's text, so dollar signs must not start a formula.
    with mpl.rc_context({"text.parse_math": False, "text.usetex": False, "axes.grid": True, "grid.alpha": 0.25}):
        content = io.BytesIO()
        figure_of(ranking, runs, axis).savefig(content, format=file_type, dpi=120)
    return content.getvalue()


def figure_of(ranking: Ranking, runs: Sequence[RunMetrics], axis: str) -> Figure:
    labels = Labels(runs)
    curves = _Curves(ranking, axis)
    if curves.ranking.is_sweep and (keys := _grid_keys(runs, labels)):
        return _grid_figure(curves, labels, *keys)
    return _overlay_figure(curves, runs, labels)


@dataclass(frozen=True)
class _Curves:
    """Draws the ranking's metric. A validation loss is drawn as dots on the curve of the training loss."""

    ranking: Ranking
    axis: str

    @property
    def field(self) -> str:
        return "loss" if self.ranking.metric in _LOSSES else self.ranking.metric

    def points(self, run: RunMetrics, field: str) -> tuple[np.ndarray, np.ndarray]:
        series = run.series(field)
        x, y = np.array(x_coordinates(run, list(series), self.axis)), np.array(list(series.values()))
        if self.ranking.is_sweep and len(y) > _MAX_POINTS:  # the noise of single batches would hide the other runs
            spacing = np.geomspace if self.axis == "flops" else np.linspace
            cuts = np.unique(spacing(1, len(y), _MAX_POINTS).astype(int))[:-1]
            x, y = (np.array([part.mean() for part in np.split(values, cuts)]) for values in (x, y))
        return x, y

    def add(self, panel: Axes, result: Result, **style: Any) -> Line2D:
        """Returns the line, for a legend."""
        x, y = self.points(result.run, self.field)
        (line,) = panel.plot(x, y, marker="+" if len(x) == 1 else "", **style)
        marks = {"linestyle": "", "color": style["color"], "zorder": line.zorder + 1}
        if self.field != self.ranking.metric:
            panel.plot(*self.points(result.run, self.ranking.metric), marker="o", markersize=4, **marks)
        if result.has_diverged and len(x):
            panel.plot(x[-1], 0.97, marker="x", transform=panel.get_xaxis_transform(), **marks)
        return line

    def finish(self, panel: Axes, results: Sequence[Result]) -> None:
        """Labels a panel, and fits it to the runs that did not diverge."""
        dots = "" if self.field == self.ranking.metric else f" (dots: {self.ranking.metric})"
        panel.set_ylabel(escape(self.field + dots))
        shown = [result.run for result in results if not result.has_diverged]
        curves = [np.array(self.points(run, field)) for run in shown for field in {self.field, self.ranking.metric}]
        if self.ranking.is_sweep and self.field == "loss":  # the first, steep fall would take most of the height
            curves = [curve[:, curve.shape[1] // 10 :] for curve in curves]
        x, y = np.concatenate([np.empty((2, 0)), *curves], axis=1)
        y = y[np.isfinite(y)]
        if len(y) and (margin := 0.06 * np.ptp(y)):
            panel.set_ylim(y.min() - margin, y.max() + margin)
        if len(x) and self.axis == "flops":
            panel.set_xlim(x.min() / 1.5, panel.dataLim.x1 * 1.5)
        self.set_x_axis(panel)

    def set_x_axis(self, panel: Axes) -> None:
        panel.set_xlabel(AXES[self.axis])
        if self.axis == "flops":
            _use_log_scale(panel, "x")
        else:
            panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=self.axis != "time"))
            panel.xaxis.set_major_formatter(EngFormatter(sep="") if self.axis == "tokens" else "{x:,.10g}")


def _use_log_scale(panel: Axes, name: str) -> None:
    """matplotlib's own tick labels are formulas, which are off."""
    panel.set(**{f"{name}scale": "log"})
    axis = getattr(panel, f"{name}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 3) if high > 10 * low else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}".replace("e+0", "e").replace("e+", "e")))
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Figure | SubFigure, entries: dict[str, Any], place: Any) -> None:
    """Passes the texts explicitly, as matplotlib would drop a line's own label if it starts with an underscore."""
    figure.legend(list(entries.values()), list(entries), loc=place, frameon=False)


def _overlay_figure(curves: _Curves, runs: Sequence[RunMetrics], labels: Labels) -> Figure:
    """All runs together, beside their gradient norms. Of a sweep's runs, only the best have a color."""
    results = curves.ranking.results
    if not curves.ranking.is_sweep:
        results = sorted(results, key=lambda result: runs.index(result.run))
    names = short_names(runs)
    figure = Figure(layout="constrained")
    panel, norm_panel = figure.subplots(1, 2, width_ratios=(3, 2))
    entries = {}
    style: dict[str, Any]
    for index, result in enumerate(results):
        if index < _MAX_COLORS:
            style = {"color": _COLORS[index], "linestyle": _LINE_STYLES[index % 3]}  # so that equal curves both show
            style["zorder"] = 2 - index / 100 if curves.ranking.is_sweep else 2
            number = (result.rank or "-") if curves.ranking.is_sweep else index + 1
            parts = (names[result.run], labels.label(result.run), result.problem and f"({result.problem})")
            text = textwrap.fill(f"{number}: {'  '.join(filter(None, parts))}", 130)
        else:
            style = {"color": "0.8", "linewidth": 0.8, "zorder": 0.5}
            text = f"the other {len(results) - _MAX_COLORS}"
        entries[text] = curves.add(panel, result, **style)
        norm_panel.plot(*curves.points(result.run, "grad_norm"), **style)
    curves.finish(panel, results)
    curves.set_x_axis(norm_panel)
    norm_panel.set_ylabel("grad_norm")
    norms = [norm for result in results if not result.has_diverged for norm in result.run.values["grad_norm"].values()]
    if norms := [norm for norm in norms if norm > 0]:
        norm_panel.set_ylim(min(norms) / 1.5, max(norms) * 1.5)
        _use_log_scale(norm_panel, "y")
    _legend(figure, entries, "outside lower left")
    figure.set_size_inches(12, 4.5 + 0.21 * sum(text.count("\n") + 1 for text in entries))
    return figure


def _grid_keys(runs: Sequence[RunMetrics], labels: Labels) -> tuple[str, list[str]] | None:
    """If the sweep is a grid: the key that gets the colors, and the keys whose values get a panel each."""
    keys = labels.independent_keys()
    counts = {key: len({labels.text(run, key) for run in runs}) for key in keys}
    if len(keys) < 2 or not all(run.config for run in runs):
        return None
    color_key = max(keys, key=lambda key: (key == "optimizer.lr", counts[key]))
    panel_keys = [key for key in keys if key != color_key]
    panels = len({tuple(labels.text(run, key) for key in panel_keys) for run in runs})
    is_grid = counts[color_key] <= 2 * _MAX_COLORS and panels <= min(_MAX_PANELS, len(runs) // 2)
    return (color_key, panel_keys) if is_grid else None


def _sort_key(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def _grid_figure(curves: _Curves, labels: Labels, color_key: str, panel_keys: Sequence[str]) -> Figure:
    """At the top, a summary with a color for each group of runs. Below it, a panel for each group."""
    keys = (*panel_keys, color_key)
    results = sorted(curves.ranking.results, key=lambda each: [_sort_key(labels.value(each.run, key)) for key in keys])
    groups: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        groups[tuple(labels.text(result.run, key) for key in panel_keys)].append(result)
    titles = [textwrap.fill(" ".join(map(labels.setting, panel_keys, texts)), 32) for texts in groups]
    values = {labels.text(result.run, color_key): labels.value(result.run, color_key) for result in results}
    values = dict(sorted(values.items(), key=lambda item: _sort_key(item[1])))
    colors = dict(zip(values, mpl.colormaps["turbo"](np.linspace(0.05, 0.95, len(values))), strict=True))

    rows = math.ceil(len(groups) / 4)
    columns = math.ceil(len(groups) / rows)
    figure = Figure(figsize=(14, 4.2 + 3.2 * rows), layout="constrained")
    halves = figure.add_gridspec(2, height_ratios=(4.2, 3.2 * rows))
    top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    _draw_summary(top, curves, list(zip(titles, groups.values(), strict=True)), labels, color_key, values)
    for index, (title, group) in enumerate(zip(titles, groups.values(), strict=True)):
        panel = bottom.add_subplot(rows, columns, index + 1, title=title)
        for result in group:
            text = labels.text(result.run, color_key)
            style = {"color": colors[text], "linestyle": ":" if result.problem else "-", "linewidth": 1.2}
            curves.add(panel, result, **style)
        curves.finish(panel, group)
        if index % columns:
            panel.set_ylabel("")
    entries = {labels.setting(color_key, text): Line2D([], [], color=color) for text, color in colors.items()}
    if any(result.problem for result in results):
        entries["not ranked"] = Line2D([], [], color="0.3", linestyle=":")
    if any(result.has_diverged for result in results):
        entries["diverged"] = Line2D([], [], color="0.3", linestyle="", marker="x")
    _legend(bottom, entries, "outside right upper")
    return figure


def _draw_summary(
    figure: SubFigure,
    curves: _Curves,
    groups: Sequence[tuple[str, list[Result]]],
    labels: Labels,
    key: str,
    values: dict[str, Any],
) -> None:
    """Draws the final metric against the key, which has these `values` by their text, and each group's best curve."""
    final_panel, best_panel = figure.subplots(1, 2)
    is_positive = all(isinstance(value, int | float) and value > 0 for value in values.values())
    positions = {text: math.log(value) if is_positive else index for index, (text, value) in enumerate(values.items())}
    entries, winners = {}, []
    for index, (title, group) in enumerate(groups):
        style: dict[str, Any] = {"color": _COLORS[index % _MAX_COLORS], "linestyle": _LINE_STYLES[index // _MAX_COLORS]}
        x = [positions[labels.text(result.run, key)] for result in group]
        y = [result.value if result.rank else math.nan for result in group]
        (entries[title],) = final_panel.plot(x, y, marker="o", markersize=4, **style)
        if ranked := [result for result in group if result.rank]:
            best = min(ranked, key=lambda result: result.rank or 0)
            final_panel.plot(x[group.index(best)], best.value, marker="*", markersize=13, **style)
            curves.add(best_panel, best, **style)
            winners.append(best)
    ticks = list(map(shorten, positions))
    final_panel.set_xticks(list(positions.values()), ticks, rotation=30 if len("".join(ticks)) > 45 else 0)
    final_panel.set(xlabel=escape(key), ylabel=escape(curves.ranking.metric), title="final value")
    curves.finish(best_panel, winners)
    best_panel.set_title("the best run of each")
    _legend(figure, entries, "outside right upper")
