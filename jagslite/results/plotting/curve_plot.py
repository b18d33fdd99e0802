"""The plot of a variable's expected value against a covariate, over the data."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.results.draws import Names, convert_to_name_list
from jagslite.results.methods.base import FitBase
from jagslite.results.plotting import options
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.figures import escape_mathtext
from jagslite.results.run_protocols.plots import Curve, CurveRequest, CurveSet
from jagslite.results.trace import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LINE_COUNT = 4000
_MAX_GRID_SIZE = 10_000
_MAX_SCATTER_POINTS = 20_000
_MAX_LEGEND_ENTRIES = 10  # the length of Matplotlib's colour cycle
_MAX_CONDITION_COUNT = 8
_POINT_SHIFT = 0.12  # of the observations of a category, which would hide its interval
_CATEGORY_WIDTH = 0.5  # over which the groups of one category are spread


def plot_curves(
    canvas: Canvas,
    fit: FitBase,
    names: Names,
    *,
    x: Any = None,
    group_by: Any = None,
    at: Any = None,
    line_count: Any = None,
    probability: Any = 0.95,
    predictive: Any = False,
    x_values: Any = None,
) -> None:
    """Plot one panel for each of `names`. `Fit.plot` documents the options."""
    run = fit._require_run("a curve")
    if not isinstance(x, str):
        raise UsageError(
            f"a curve needs `x`, the name of a covariate, not {x!r}",
            fix='Write, for example, fit.plot("curve", "y", x="age").',
        )
    if not isinstance(group_by, str | None):
        raise UsageError(f"`group_by` must name a data column or a loop counter, not {group_by!r}")
    if line_count is not None:
        line_count = options.validate_count("line_count", line_count, 0, _MAX_LINE_COUNT)
    probability = options.validate_probability(probability)
    request = CurveRequest(
        "",
        x,
        group_by,
        _validate_conditions(at),
        None if x_values is None else _validate_grid(x_values),
        options.validate_flag("predictive", predictive),
    )
    selected = list(run.get_observed_values())[:1] if names is None else convert_to_name_list(names)
    if not selected or not all(isinstance(name, str) for name in selected):
        raise UsageError(f"a curve needs the name of a variable of the model, not {names!r}")
    results = [run.compute_curves(request._replace(name=name)) for name in selected]
    panels = canvas.create_panels(len(results), 2, 3.6)
    for result, axes in zip(results, panels, strict=True):
        _plot_panel(axes, result, line_count, probability)
        axes.set(xlabel=escape_mathtext(x), ylabel=escape_mathtext(result.y_label))
        if group_by and len(result.curves) <= _MAX_LEGEND_ENTRIES:
            _add_legend(axes, result, group_by)


def _validate_conditions(at: Any) -> dict[str, float | str]:
    if at is None:
        return {}
    if not isinstance(at, Mapping) or not all(isinstance(name, str) for name in at):
        raise UsageError(f"`at` must map the names of covariates to values, not {at!r}")
    return {
        name: value if isinstance(value, str) else options.validate_number(f"at[{name!r}]", value)
        for name, value in at.items()
    }


def _validate_grid(x_values: Any) -> Floats:
    try:
        grid = np.unique(np.asarray(x_values, float))
    except (TypeError, ValueError):
        grid = np.empty(0)
    if not 2 <= len(grid) <= _MAX_GRID_SIZE or not np.isfinite(grid).all():
        raise UsageError(f"`x_values` must hold from 2 to {_MAX_GRID_SIZE:,} finite numbers")
    return grid


def _plot_panel(axes: Axes, result: CurveSet, line_count: int | None, probability: float) -> None:
    point_count = sum(len(curve.observed_x) for curve in result.curves)
    group_count = len(result.curves)
    for index, curve in enumerate(result.curves):
        color, shift = f"C{index}", 0.0
        if result.x_labels:
            shift = _CATEGORY_WIDTH * (index - (group_count - 1) / 2) / group_count
        shown = slice(None, None, -(-point_count // _MAX_SCATTER_POINTS) or 1)
        axes.scatter(
            curve.observed_x[shown] + shift - bool(result.x_labels) * _POINT_SHIFT / group_count,
            curve.observed_y[shown],
            s=16 if point_count < 300 else 6,
            color=color if group_count > 1 else "0.15",
            alpha=float(np.clip(12 / np.sqrt(point_count + 1), 0.15, 0.8)),
            linewidths=0,
            zorder=1.5,
        )
        curve = curve._replace(x=curve.x + shift)
        _plot_posterior(axes, curve, color, line_count, probability, bool(result.x_labels))
    if result.x_labels:
        codes = np.unique(np.concatenate([curve.x for curve in result.curves])).astype(int)
        axes.set_xticks(codes, [escape_mathtext(result.x_labels[code - 1]) for code in codes])
        axes.set_xlim(codes[0] - 0.5, codes[-1] + 0.5)
    if line_count != 0:
        axes.set_title(_describe_panel(result, line_count, probability), loc="left", fontsize=8)


def _plot_posterior(
    axes: Axes, curve: Curve, color: str, line_count: int | None, probability: float, is_text: bool
) -> None:
    """Plot the median with a band, or `line_count` draws. Categories get intervals for a band."""

    def plot_interval(draws: Floats, opacity: float, width: float) -> Floats:
        tail = (1 - probability) / 2
        with np.errstate(invalid="ignore"):
            low, median, high = np.quantile(draws, (tail, 0.5, 1 - tail), axis=0)
        if is_text:
            axes.vlines(curve.x, low, high, color=color, lw=width)
        else:
            axes.fill_between(curve.x, low, high, color=color, alpha=opacity, lw=0)
        return np.asarray(median)

    if curve.predictions is not None:
        plot_interval(curve.predictions, 0.12, 0.8)
    if line_count is None:
        median = plot_interval(curve.draws, 0.28, 3)
        axes.plot(curve.x, median, "o" if is_text else "-", color=color, lw=1.8)
    elif line_count:
        indices = np.linspace(0, len(curve.draws) - 1, line_count).round().astype(int)
        opacity = float(np.clip(2 / np.sqrt(line_count), 0.03, 1))
        axes.plot(curve.x, curve.draws[indices].T, color=color, alpha=opacity, lw=0.8)


def _describe_panel(result: CurveSet, line_count: int | None, probability: float) -> str:
    percentage = f"{100 * probability:g}%"
    text = f"median and {percentage} interval"
    if line_count is not None:
        text = f"{line_count} posterior draw{'s' * (line_count != 1)}"
    if result.curves[0].predictions is not None:
        text += f", and {percentage} of new observations"
    conditions = result.conditions[:_MAX_CONDITION_COUNT]
    if omitted_count := len(result.conditions) - len(conditions):
        conditions.append(f"{omitted_count} more at typical values")
    return escape_mathtext("\n".join([text, *textwrap.wrap(", ".join(conditions), 70)]))


def _add_legend(axes: Axes, result: CurveSet, title: str) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=f"C{index}", lw=2) for index in range(len(result.curves))]
    labels = [escape_mathtext(curve.label) for curve in result.curves]
    style: dict[str, Any] = {"frameon": False, "fontsize": 8, "title_fontsize": 8}
    axes.legend(handles, labels, title=escape_mathtext(title), **style)
