"""Plots of what the priors imply, and of how much they affect the posterior."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jagslite.errors import UsageError
from jagslite.results.draws import Draws, Names, convert_to_name_list
from jagslite.results.methods.base import FitBase
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.figures import escape_mathtext
from jagslite.results.plotting.predictive_plots import compute_bin_edges
from jagslite.results.prior_draws import PriorDraws
from jagslite.results.trace import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_PANEL_COUNT, _MAX_PANEL_COUNT = 9, 36
_CURVE_COUNT, _CURVE_POINT_COUNT = 50, 200
_PREDICTIVE_DRAW_COUNT = 200
_PRIOR_DRAW_COUNT, _MAX_PRIOR_VALUE_COUNT = 100_000, 5_000_000
_MAX_WIDTH_RATIO = 10  # of the prior's range to that of the data or posterior, on a linear axis
_MIN_VISIBLE_HEIGHT = 0.05  # of the prior, relative to the posterior; a lower one is magnified
_MAX_PLOTTED_MAGNITUDE = 1e15
_POWERS = 2.0 ** np.linspace(-1, 1, 9)


class _Scalar(NamedTuple):
    label: str
    monitor: str  # with numeric indices
    values: Floats  # flat and finite


def plot_prior_predictive(canvas: Canvas, fit: FitBase, names: Names) -> None:
    """Plot each response among data sets that are simulated from the prior."""
    is_prior = isinstance(fit, PriorDraws)
    if isinstance(fit, PriorDraws):
        observed: Mapping[str, Floats] = fit.observed_values
    else:
        observed = fit._require_run("a prior predictive plot").get_observed_values()
    requested = [] if names is None else convert_to_name_list(names)
    selected = requested or [name for name in observed if not is_prior or name in fit.traces][:6]
    if not selected:
        raise UsageError("there is no observed variable to simulate", fix="Name one in `names`.")
    prior: Draws = fit
    if fit.run:
        prior = draws = fit.run.sample_prior(selected, -(-_PREDICTIVE_DRAW_COUNT // fit.chains))
        # A constraint on the prior is observed, but is not a response.
        constraints = prior.traces.keys() - draws.observed_values.keys()
        selected = requested or [name for name in selected if name not in constraints] or selected
        for name in selected:
            if name not in observed:
                raise UsageError(f"`{name}` is not observed; these are: {', '.join(observed)}")
            if name not in prior.traces:
                raise UsageError(
                    f"`{name}` cannot be simulated, as it depends on a prior that has no draws",
                    fix="Replace each improper prior, such as `dflat`, by a proper one.",
                )
    for name, axes in zip(selected, canvas.create_panels(len(selected)), strict=True):
        trace = prior.get_trace(name)
        data = observed[name].ravel() if name in observed else np.zeros(0)
        indices = np.flatnonzero(~np.isnan(data)) if len(data) else trace.defined_indices
        simulated = trace.columns[:, :, indices].reshape(-1, len(indices))
        _plot_simulated_data(axes, escape_mathtext(name), data[~np.isnan(data)], simulated)
        axes.legend(frameon=False, fontsize=8)


def _plot_simulated_data(axes: Axes, name: str, data: Floats, simulated: Floats) -> None:
    """Plot the distribution function of each data set, or the proportion of ones if binary."""
    is_valid = ~np.isnan(simulated).any(axis=1)
    notes = []
    if (invalid_fraction := 1 - is_valid.mean()) > 0:
        notes.append(f"{invalid_fraction:.0%} of data sets have invalid parameters")
    if (large_fraction := (np.abs(simulated) > _MAX_PLOTTED_MAGNITUDE).mean()) >= 0.01:
        notes.append(f"{large_fraction:.0%} of values are beyond ±{_MAX_PLOTTED_MAGNITUDE:g}")
    axes.set_title("; ".join(notes), loc="left", fontsize=8, color="0.4")
    simulated = np.clip(simulated[is_valid], -_MAX_PLOTTED_MAGNITUDE, _MAX_PLOTTED_MAGNITUDE)
    size = simulated.shape[1]
    if size > 1 and np.isin(simulated, (0, 1)).all() and np.isin(data, (0, 1)).all():
        edges = np.linspace(0, 1, min(size + 1, 20) + 1).tolist()
        axes.hist(simulated.mean(axis=1), edges, alpha=0.6, label="from the prior")
        axes.vlines(
            data.mean(keepdims=True) if len(data) else [],
            *axes.get_ylim(),
            "k",
            lw=2,
            label="observed",
        )
        axes.set(xlabel=f"proportion of {name} equal to 1", yticks=[])
        return
    rows = simulated[:_CURVE_COUNT] if size > 1 else simulated.T
    reference = data if len(data) else rows.ravel()
    low, high = np.quantile(np.append(rows, reference), (0.02, 0.98))
    low, high = min(low, data.min(initial=low)), max(high, data.max(initial=high))
    scale = (np.ptp(data) or np.abs(data).max() or 1.0) if len(data) else math.inf
    if high - low > _MAX_WIDTH_RATIO * scale:
        width = 10.0 ** math.floor(math.log10(scale))
        axes.set_xscale("symlog", linthresh=width)
        axes.xaxis.get_major_locator().set_params(numticks=9)  # type: ignore[call-arg]
        name += f" (logarithmic beyond ±{width:g})"
    for index, row in enumerate(rows):
        label = None if index else "from the prior"
        _plot_ecdf(axes, row, color="C0", alpha=0.3 if size > 1 else 1, lw=0.9, label=label)
    if len(data):
        _plot_ecdf(axes, data, color="k", lw=2, label="observed")
    if low < high:
        axes.set_xlim(low - 0.02 * min(scale, high - low), high + 0.02 * min(scale, high - low))
    axes.set(xlabel=name, ylabel="cumulative proportion")


def _plot_ecdf(axes: Axes, values: Floats, **style: object) -> None:
    if len(values):
        probabilities = np.linspace(0, 1, min(len(values), _CURVE_POINT_COUNT) + 1)
        ranks = np.maximum(np.round(probabilities * len(values)).astype(int) - 1, 0)
        axes.step(np.sort(values)[ranks], probabilities, where="post", **style)  # type: ignore[arg-type]


def plot_prior_posterior(canvas: Canvas, fit: FitBase, names: Names) -> None:
    """Plot each element's prior over its posterior, with their overlap ∫ min(prior, posterior).

    A vague prior is shown only near the posterior, and is magnified to show its shape there.
    """
    run, scalars = fit._require_run("a plot of the priors"), _select_scalars(canvas, fit, names)
    draw_count = min(_PRIOR_DRAW_COUNT, _MAX_PRIOR_VALUE_COUNT // len(scalars)) // fit.chains
    prior = run.sample_prior([scalar.monitor for scalar in scalars], max(draw_count, 1))
    prior_draws = [np.ravel(prior.get(scalar.monitor, np.zeros(0))) for scalar in scalars]
    is_varying = [
        np.ptp(np.append(draws, scalar.values)) != 0
        for scalar, draws in zip(scalars, prior_draws, strict=True)
    ]
    if any(is_varying):  # a constant, such as the effect of a reference level, gets no panel
        scalars = list(itertools.compress(scalars, is_varying))
        prior_draws = list(itertools.compress(prior_draws, is_varying))
    windows = [_find_window(x.values, draws) for x, draws in zip(scalars, prior_draws, strict=True)]
    grids = {
        scalar.monitor: np.linspace(*window, _CURVE_POINT_COUNT)
        for scalar, window in zip(scalars, windows, strict=True)
        if not _is_integer(scalar.values)
    }
    densities = run.compute_prior_densities(grids)
    panels = canvas.create_panels(len(scalars), 3, 2.2)
    for axes, (label, monitor, values), draws, window in zip(
        panels, scalars, prior_draws, windows, strict=True
    ):
        is_integer = _is_integer(values) and _is_integer(draws[np.isfinite(draws)])
        limits = np.quantile(values, (0.001, 0.999), method="nearest")
        low, high = np.round(window) if is_integer else limits
        edges = compute_bin_edges(low, high, is_integer)
        posterior = np.histogram(values, edges)[0] / np.diff(edges) / len(values)
        axes.stairs(posterior, edges, fill=True, color="C0", alpha=0.6, label="posterior")
        title, top = escape_mathtext(label), posterior.max()
        if monitor in densities:
            x, density = grids[monitor], densities[monitor]
        elif len(draws):
            x, density = _estimate_density(draws, edges if is_integer else None, window)
        else:
            x = density = np.zeros(0)
            title += " (no proper prior)"
        if len(x):
            at_centers = np.interp((edges[1:] + edges[:-1]) / 2, x, density)
            overlap = np.minimum(at_centers, posterior) @ np.diff(edges)
            percentage = f"{overlap:.0%}" if overlap >= 0.01 else "< 1%"
            title += f" (overlap {percentage})" if len(draws) else " (improper prior)"
            top = max(top, _plot_prior_density(axes, x, density, top, bool(len(draws))))
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(yticks=[], ylim=(0, 1.3 * top))
        axes.locator_params(axis="x", nbins=5, integer=is_integer)
        axes.legend(frameon=False, fontsize=7, ncols=2, loc="upper center", borderaxespad=0)


def _plot_prior_density(
    axes: Axes, x: Floats, density: Floats, posterior_height: float, is_proper: bool
) -> float:
    """Plot `density`, magnified if it is too low to see, and return its height without spikes."""
    height, factor, label = float(np.nanquantile(density, 0.95)), 1.0, "prior"
    if height > 0 and not is_proper:
        factor = 0.2 * posterior_height / height
    elif 0 < height < _MIN_VISIBLE_HEIGHT * posterior_height:
        factor = 10.0 ** math.floor(math.log10(0.5 * posterior_height / height))
        label = f"prior \N{MULTIPLICATION SIGN} {factor:,g}"
    axes.plot(x, factor * density, color="C1", lw=1.8, label=label)
    return factor * height


def _is_integer(values: Floats) -> bool:
    return bool((values == np.round(values)).all())


def _find_window(posterior: Floats, prior: Floats) -> tuple[float, float]:
    """Return a range that holds the posterior, and the prior unless that is much wider."""
    low, high = np.quantile(posterior, (0.001, 0.999), method="nearest")
    width, prior = high - low or 1.0, prior[np.isfinite(prior)]
    if not len(prior):
        return low - width / 2, high + width / 2
    minimum, prior_low, prior_high, maximum = np.quantile(prior, (0, 0.005, 0.995, 1))
    if max(high, prior_high) - min(low, prior_low) > _MAX_WIDTH_RATIO * width:
        prior_low, prior_high = max(minimum, low - width / 2), min(maximum, high + width / 2)
    return min(low, prior_low), max(high, prior_high)


def _estimate_density(
    draws: Floats, edges: Floats | None, window: tuple[float, float]
) -> tuple[Floats, Floats]:
    """Return the outline of a histogram of `draws`, with fewer bins if few are in `window`."""
    if edges is None:
        inside_count = np.count_nonzero((window[0] <= draws) & (draws <= window[1]))
        edges = np.histogram_bin_edges(window, int(np.clip(np.sqrt(inside_count) / 4, 1, 60)))
    density = np.histogram(draws[np.isfinite(draws)], edges)[0] / np.diff(edges) / len(draws)
    return np.repeat(edges, 2)[1:-1], np.repeat(density, 2)


def _select_scalars(canvas: Canvas, fit: Draws, names: Names) -> list[_Scalar]:
    """Return the elements to plot. Without `names`, small monitors precede large ones."""
    traces = list(fit.select_traces(names).values())
    limit = _DEFAULT_PANEL_COUNT if names is None else _MAX_PANEL_COUNT
    count = sum(len(trace.defined_indices) for trace in traces)
    if names is None and count > limit:
        traces.sort(key=lambda trace: len(trace.defined_indices))
        traces = [x for x in traces if len(x.defined_indices) <= limit] or traces
    scalars: list[_Scalar] = []
    for trace in traces:
        indices = trace.defined_indices[: limit - len(scalars)]
        labels, monitors = (
            fit.format_element_names(trace, indices),
            trace.format_element_names(indices),
        )
        for label, monitor, index in zip(labels, monitors, indices, strict=True):
            scalars.append(_Scalar(label, monitor, trace.columns[:, :, index].ravel()))
    scalars = [scalar for scalar in scalars if np.isfinite(scalar.values).all()]
    if not scalars:
        raise UsageError("there are no finite draws to plot")
    if count > len(scalars):
        canvas.add_note(f"{len(scalars)} of {count} elements; choose others with names=")
    return scalars


def plot_sensitivity(canvas: Canvas, fit: FitBase, names: Names, *, priors: Names = None) -> None:
    """Plot each element's mean and standard deviation against the power of each factor.

    A power whose importance weights are unreliable is left out.
    """
    from jagslite.results.sensitivity import compute_log_factors, compute_power_weights

    scalars, curves = _select_scalars(canvas, fit, names), {}
    scalars = [scalar for scalar in scalars if np.ptp(scalar.values)] or scalars
    values = np.array([scalar.values for scalar in scalars])
    deviations = values - values.mean(axis=1, keepdims=True)
    for factor, log_density in compute_log_factors(fit, priors).items():
        weights = np.array([compute_power_weights(log_density, power) for power in _POWERS])
        shifts = deviations @ weights.T
        curves[factor] = shifts, np.sqrt(np.maximum(deviations**2 @ weights.T - shifts**2, 0))
    panels = canvas.create_panels(len(scalars), 3, 2.2)
    for row, (axes, scalar) in enumerate(zip(panels, scalars, strict=True)):
        for (factor, (shifts, sd)), color in zip(curves.items(), ("C1", "C0"), strict=True):
            mean = scalar.values.mean() + shifts[row]
            axes.fill_between(_POWERS, mean - sd[row], mean + sd[row], color=color, alpha=0.2, lw=0)
            axes.plot(_POWERS, mean, color=color, lw=1.8, label=factor)
        axes.set_xscale("log", base=2)
        axes.set_xticks([0.5, 1, 2], ["0.5", "1", "2"])
        axes.set_xlabel("power", fontsize=9)
        axes.set_title(f"{escape_mathtext(scalar.label)}: mean ± sd", loc="left", fontsize=10)
    panels[0].legend(frameon=False, fontsize=8)
