"""The plot of each element's median and intervals, on a shared axis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.results.draws import Draws, Element, Names
from jagslite.results.plotting import options
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.figures import escape_mathtext
from jagslite.results.plotting.plots import select_elements

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SORT_SIGNS = {False: 0, True: 1, "ascending": 1, "descending": -1}


def plot_forest(
    canvas: Canvas,
    fit: Draws,
    names: Names,
    *,
    reference: Any = None,
    log_scale: Any = False,
    sort: Any = False,
    probability: Any = 0.95,
) -> None:
    """Plot medians with intervals, on one scale for each variable. See `Fit.plot`."""
    reference = None if reference is None else options.validate_number("reference", reference)
    log_scale = options.validate_flag("log_scale", log_scale)
    probability = options.validate_probability(probability)
    if not isinstance(sort, bool | str) or sort not in _SORT_SIGNS:
        raise UsageError(f'`sort` must be True, False, "ascending" or "descending", not {sort!r}')
    if log_scale and reference is not None and reference <= 0:
        raise UsageError(f"`reference` must be positive on a log scale, not {reference:g}")
    groups: dict[str, list[Element]] = {}
    for element in select_elements(canvas, fit, names, default_count=40, max_count=200):
        groups.setdefault(element.name.partition("[")[0], []).append(element)
    are_named_scalars = names is not None and max(map(len, groups.values())) == 1
    if are_named_scalars or len(canvas.supplied_axes) == 1:
        groups = {"": [element for group in groups.values() for element in group]}
    sizes = [len(group) for group in groups.values()]
    size = 7, 0.5 + 0.22 * sum(sizes) + 0.4 * len(sizes)
    grid = canvas.create_grid(len(sizes), 1, size, height_ratios=[count + 0.4 for count in sizes])
    inner = 0.5 if probability > 0.5 else probability / 2
    levels = [0.5 + mass / 2 for mass in (-probability, -inner, 0, inner, probability)]
    for group, (axes,) in zip(groups.values(), grid, strict=True):
        _plot_intervals(axes, group, levels, _SORT_SIGNS[sort], log_scale)
        low, high = axes.dataLim.intervalx
        if reference is not None:
            axes.axvline(reference, color="0.4", lw=0.9, linestyle="--", zorder=0)
        elif low < 0 < high:
            axes.axvline(0, color="0.7", lw=0.8, zorder=0)
        if log_scale:
            _set_log_scale(axes)
    grid[-1, 0].set_xlabel(f"median, with {100 * inner:g}% and {100 * probability:g}% intervals")


def _plot_intervals(
    axes: Axes, elements: list[Element], levels: list[float], sort_sign: int, log_scale: bool
) -> None:
    """Plot the five quantiles at `levels` of each of `elements`."""
    with np.errstate(invalid="ignore"):
        quantiles = np.array([np.quantile(values, levels) for _, values in elements])
    if log_scale and len(invalid := np.flatnonzero(quantiles[:, 0] <= 0)):
        raise UsageError(
            f"`log_scale=True` needs positive values, but the interval of "
            f"`{elements[invalid[0]].name}` starts at {quantiles[invalid[0], 0]:.3g}",
            fix='For a log ratio `d`, plot fit.derive_nodes("ratio <- exp(d)").',
        )
    rows = np.arange(len(elements))
    order = np.argsort(sort_sign * quantiles[:, 2], kind="stable") if sort_sign else rows
    low, lower, median, upper, high = quantiles[order].T
    axes.hlines(rows, low, high, lw=1)
    axes.hlines(rows, lower, upper, lw=3.5)
    axes.plot(median, rows, "o", markersize=5, markerfacecolor="white", color="C0")
    axes.set_yticks(rows, [escape_mathtext(elements[index].name) for index in order], fontsize=9)
    axes.set_ylim(len(elements) - 0.3, -0.7)


def _set_log_scale(axes: Axes) -> None:
    """Use a logarithmic x axis, with ticks such as 0.5, 1 and 2 in decimal notation."""
    from matplotlib import ticker

    axes.set_xscale("log")
    axes.autoscale(axis="x")
    decade_count = np.ptp(np.log10(axes.get_xlim()))
    if decade_count < 0.7:
        axes.xaxis.set_major_locator(ticker.AutoLocator())
    elif decade_count < 3.5:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
