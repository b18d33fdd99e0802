"""Plots of draws. Each function fills a canvas."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.results.diagnostics import compute_autocovariance
from jagslite.results.draws import Draws, Element, Names, convert_to_name_list
from jagslite.results.plotting import options
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.distributions import find_support, plot_bars, plot_density
from jagslite.results.plotting.figures import escape_mathtext
from jagslite.results.trace import Floats, Trace

_MAX_BIN_COUNT = 1000
_MAX_LINE_POINTS = 2000
_MAX_SCATTER_POINTS = 2000
REPLICATE_LINE_COUNT = 50
_MAX_LAG = 40


def plot_traces(canvas: Canvas, fit: Draws, names: Names) -> None:
    """Plot each chain's trace and density, for each element of `names`."""
    elements = select_elements(canvas, fit, names, default_count=12, max_count=40)
    size = (9, 0.7 + 1.3 * len(elements))
    grid = canvas.create_grid(len(elements), 2, size, width_ratios=(2.2, 1))
    step = -(-fit.draws // _MAX_LINE_POINTS)
    for (name, values), (trace_axes, density_axes) in zip(elements, grid, strict=True):
        support = find_support(values)
        density_axes.locator_params(axis="x", nbins=5)  # keeps long tick labels apart
        for chain, draws in enumerate(values):
            label = f"chain {chain + 1}"
            trace_axes.plot(fit.iterations[::step], draws[::step], lw=0.5, alpha=0.7, label=label)
            plot_density(density_axes, draws, support, lw=1.2, color=f"C{chain}")
        trace_axes.set_title(escape_mathtext(name), loc="left", fontsize=10)
        trace_axes.margins(x=0)
        density_axes.set(yticks=[], ylim=(0, None))
    grid[-1, 0].set_xlabel("iteration")
    if 1 < fit.chains <= 8 and not canvas.supplied_axes:
        handles = grid[0, 0].get_lines()
        legend = canvas.figure.legend(
            handles=handles, loc="outside upper right", ncols=4, frameon=False, fontsize=8
        )
        for line in legend.get_lines():
            line.set_linewidth(2)


def plot_histograms(
    canvas: Canvas, fit: Draws, names: Names, *, bin_count: Any = None, reference: Any = None
) -> None:
    """Plot a histogram of each element's draws from all chains, with its mean and sd."""
    if bin_count is not None:
        bin_count = options.validate_count("bin_count", bin_count, 1, _MAX_BIN_COUNT)
    reference = None if reference is None else options.validate_number("reference", reference)
    elements = select_elements(canvas, fit, names, default_count=12, max_count=60)
    panels = canvas.create_panels(len(elements), 3, 3.0 if len(elements) == 1 else 2.2)
    for (name, values), axes in zip(elements, panels, strict=True):
        plot_bars(axes, values.ravel(), find_support(values), bin_count)
        with np.errstate(all="ignore"):
            moments = f"mean {values.mean():.4g}, sd {values.std(ddof=values.size > 1):.3g}"
        axes.set_title(moments, loc="left", fontsize=8)
        axes.set(xlabel=escape_mathtext(name), ylim=(0, None))
        axes.locator_params(axis="x", nbins=5)
        if reference is not None:
            axes.axvline(reference, color="0.2", lw=0.9, linestyle="--")


def plot_pairs(canvas: Canvas, fit: Draws, names: Names) -> None:
    """Plot a scatter matrix of the elements, coloured by chain, with densities on the diagonal."""
    elements = select_elements(canvas, fit, names, default_count=5, max_count=10)
    # In random order, so that no chain hides the others.
    shown = np.random.default_rng(0).permutation(fit.chains * fit.draws)[:_MAX_SCATTER_POINTS]
    colors = [f"C{chain}" for chain in shown // fit.draws]
    if len(elements) == 2 and len(canvas.supplied_axes) == 1:
        (axes,), (first, second) = canvas.supplied_axes, elements
        points = first.values.ravel()[shown], second.values.ravel()[shown]
        axes.scatter(*points, 4, colors, alpha=0.4, lw=0)
        axes.set(xlabel=escape_mathtext(first.name), ylabel=escape_mathtext(second.name))
        return
    side = 1.5 + 1.4 * len(elements)
    grid = canvas.create_grid(len(elements), len(elements), (side, side), sharex="col")
    for row, (name, values) in enumerate(elements):
        for column, (_, other) in enumerate(elements[:row]):
            axes = grid[row, column]
            axes.scatter(other.ravel()[shown], values.ravel()[shown], 4, colors, alpha=0.4, lw=0)
            axes.tick_params(labelleft=column == 0)
        diagonal = grid[row, row]
        plot_density(diagonal, values.ravel(), find_support(values), color="k")
        diagonal.set(yticks=[], ylim=(0, None))
        for axes in grid[row, row + 1 :]:
            axes.set_visible(False)
        grid[row, 0].set_ylabel(escape_mathtext(name))
        grid[-1, row].set_xlabel(escape_mathtext(name))


def plot_autocorrelation(canvas: Canvas, fit: Draws, names: Names) -> None:
    """Plot each chain's autocorrelation against the lag, counted in stored draws."""
    elements = select_elements(canvas, fit, names, default_count=12, max_count=60)
    for (name, values), axes in zip(
        elements, canvas.create_panels(len(elements), 3, 1.7), strict=True
    ):
        with np.errstate(all="ignore"):
            covariance = compute_autocovariance(values[:, None])[:, : _MAX_LAG + 1]
            axes.plot((covariance / covariance[:, :1]).T, lw=1)
        axes.axhline(0, color="0.7", lw=0.8, zorder=0)
        axes.set_title(escape_mathtext(name), loc="left", fontsize=10)
        axes.set(xlim=(0, _MAX_LAG), ylim=(min(axes.get_ylim()[0], -0.2), 1.05))
        if canvas.supplied_axes:
            axes.set_xlabel("lag")
    if not canvas.supplied_axes:
        canvas.figure.supxlabel("lag", fontsize=10)
        canvas.figure.supylabel("autocorrelation", fontsize=10)


def select_observed(observed: Mapping[str, Floats], names: Names) -> dict[str, Floats]:
    """Return the `observed` variables in `names`, or the first six by default."""
    selected = list(observed)[:6] if names is None else convert_to_name_list(names)
    if not selected:
        raise UsageError("there is no observed variable to compare with its replicates")
    for name in selected:
        if name not in observed:
            raise UsageError(f"`{name}` is not observed; these are: {', '.join(observed)}")
    return {name: np.asarray(observed[name]) for name in selected}


def plot_predictive(
    canvas: Canvas, observed: Mapping[str, Floats], replicates: Mapping[str, Trace]
) -> None:
    """Plot the distribution of each `observed` variable over those of its `replicates`."""
    panels = canvas.create_panels(len(observed), 2, 3.4)
    for (name, data), axes in zip(observed.items(), panels, strict=True):
        trace = replicates[name]
        columns = trace.columns
        is_observed = ~np.isnan(data.ravel())
        last_index = columns.shape[0] * columns.shape[1] - 1
        draw_indices = np.linspace(0, last_index, REPLICATE_LINE_COUNT).astype(int)
        values = data.ravel()[is_observed]
        if len(values) == 1:
            simulated = trace.read_elements(np.flatnonzero(is_observed)).reshape(1, -1)
        else:
            simulated = columns[np.divmod(draw_indices, columns.shape[1])][:, is_observed]
        support = find_support(simulated, values)
        opacity = 0.25 if len(simulated) > 1 else 1
        for number, row in enumerate(simulated):
            label = None if number else "replicates"
            plot_density(axes, row, support, color="C0", alpha=opacity, lw=0.8, label=label)
        if len(values) == 1:
            axes.axvline(values[0], color="k", lw=2, label="observed")
        else:
            plot_density(axes, values, support, color="k", lw=2, label="observed")
        axes.set(xlabel=escape_mathtext(name), yticks=[], ylim=(0, None))
    panels[0].legend(frameon=False, fontsize=9)


def select_elements(
    canvas: Canvas, fit: Draws, names: Names, default_count: int, max_count: int
) -> list[Element]:
    """Return the elements to plot. Without `names`, top-level parameters come first."""
    traces = fit.select_traces(names)
    limit = default_count if names is None else max_count
    count = sum(len(trace.defined_indices) for trace in traces.values())
    order = list(traces)
    if names is None and count > limit:
        order = [name for name in fit.order_names() if name in traces]
        order.sort(key=lambda name: len(traces[name].defined_indices) > limit)
    elements = fit.select_elements(order, limit)
    if not elements:
        raise UsageError("there are no draws to plot")
    if count > limit:
        note = f"{len(elements)} of {count} elements; choose others with names="
        canvas.add_note(note)
    return elements
