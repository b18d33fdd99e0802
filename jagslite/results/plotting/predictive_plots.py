"""Plots that compare the data with replicates whose units' latent nodes were redrawn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.results.draws import Names, convert_to_name_list
from jagslite.results.methods.checks import CheckMethods
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.figures import escape_mathtext
from jagslite.results.trace import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jagslite.results.predictive_check import PredictiveCheck, Statistic
    from jagslite.results.replicates import Response

_BAND_QUANTILES = 0.025, 0.975
_BAND_LABEL = "95% of replicates"
_MAX_BAND_DRAWS = 500
_MAX_SCATTER_POINTS = 2000
_MAX_BINS = 40


def plot_check(
    canvas: Canvas,
    fit: CheckMethods,
    names: Names,
    *,
    statistic: Statistic = None,
    group_by: str | None = None,
    resample: Any = None,
) -> None:
    """Plot the result of `check_predictive` with these arguments."""
    check = fit.check_predictive(statistic, group_by, names=names, resample=resample)
    plot_check_result(canvas, check)


def plot_check_result(canvas: Canvas, check: PredictiveCheck) -> None:
    """Plot a histogram if the data's statistic is constant, and otherwise a scatter plot."""
    axes = canvas.create_grid(1, 1, (5.2, 4.4))[0, 0]
    observed, replicated = check.observed, check.replicated
    statistic = escape_mathtext(check.statistic)
    values = np.append(observed, replicated)
    low, high = np.quantile(np.nan_to_num(values), (0.001, 0.999), method="nearest")
    if (observed == observed[0]).all():
        is_integer = bool((values == np.round(values)).all())
        edges = compute_bin_edges(low, high, is_integer)
        axes.hist(replicated, edges, color="C0", alpha=0.6, label="replicates")
        axes.axvline(observed[0], color="k", lw=2, label="observed")
        axes.set(xlabel=statistic, yticks=[])
        axes.locator_params(axis="x", integer=is_integer)
        axes.legend(frameon=False, fontsize=9)
    else:
        shown = slice(None, None, -(-len(observed) // _MAX_SCATTER_POINTS))
        colors = np.where(replicated > observed, "C0", "C1")[shown].tolist()
        axes.scatter(observed[shown], replicated[shown], 6, colors, alpha=0.5, lw=0)
        margin = 0.03 * (high - low)
        limits = low - margin, high + margin
        axes.plot(limits, limits, color="k", lw=1)
        axes.set(xlabel=f"{statistic} of the data", ylabel=f"{statistic} of a replicate")
        axes.set(xlim=limits, ylim=limits)
    title = f"{escape_mathtext(check.subject)}: p = {check.p_value:.3f}"
    axes.set_title(title, loc="left", fontsize=10)


def compute_bin_edges(low: float, high: float, is_integer: bool) -> Floats:
    """Return equal bins over [`low`, `high`]. For integers, each holds equally many of them."""
    if not is_integer:
        return np.histogram_bin_edges([low, high], _MAX_BINS)
    width = np.ceil((high - low + 1) / _MAX_BINS)
    return np.asarray(low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1))


def plot_calibration(
    canvas: Canvas,
    fit: CheckMethods,
    names: Names,
    *,
    group_by: str | None = None,
    resample: Any = None,
) -> None:
    """Plot the isotonic regression of the data on their predicted means, among the replicates'.

    This is the reliability diagram of Dimitriadis, Gneiting and Jordan (2021).
    """
    for axes, response in _create_count_panels(canvas, fit, names, group_by, resample, True):
        predicted, observed, replicated = compute_calibration_curves(response)
        lower, upper = np.quantile(replicated, _BAND_QUANTILES, axis=0)
        if len(predicted) > 8:
            axes.fill_between(predicted, lower, upper, alpha=0.3, lw=0, label=_BAND_LABEL)
        else:
            axes.vlines(predicted, lower, upper, alpha=0.3, lw=8, label=_BAND_LABEL)
        axes.plot(predicted, observed, "k.-", lw=1.2, markersize=4, label="observed")
        axes.axline((0, 0), slope=1, color="0.5", lw=0.8, ls="--")
        if response.is_binary:
            axes.set(xlabel="predicted probability", ylabel="observed proportion")
        else:
            axes.set(xlabel="predicted mean", ylabel="observed mean")
        axes.legend(frameon=False, fontsize=8, loc="upper left")


def compute_calibration_curves(response: Response) -> tuple[Floats, Floats, Floats]:
    """Return the predicted means, and the isotonic fits of the data and of each replicate."""
    from scipy.optimize import isotonic_regression

    assert response.expected is not None
    means = response.expected.mean(axis=0)
    # Means that agree to two significant digits form one point.
    scale = 10.0 ** np.floor(np.log10(np.maximum(means, 1e-3)) - 1)
    rounded = np.round(np.round(means / scale) * scale, 6)
    _, bins, counts = np.unique(rounded, return_inverse=True, return_counts=True)

    def fit_curve(values: Floats) -> Floats:
        curve: Floats = isotonic_regression(np.bincount(bins, values) / counts, weights=counts).x
        return curve

    replicated = np.array([fit_curve(row) for row in _thin_rows(response.replicated)])
    return np.bincount(bins, means) / counts, fit_curve(response.observed.mean(axis=0)), replicated


def plot_rootogram(
    canvas: Canvas,
    fit: CheckMethods,
    names: Names,
    *,
    group_by: str | None = None,
    resample: Any = None,
) -> None:
    """Plot the frequency of each count on a square-root scale (Kleiber and Zeileis, 2016)."""
    for axes, response in _create_count_panels(canvas, fit, names, group_by, resample, False):
        edges, observed, replicated = compute_count_frequencies(response)
        centers, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
        lower, upper = np.quantile(replicated, _BAND_QUANTILES, axis=0)
        axes.bar(centers, observed, 0.85 * width, color="0.8", label="observed")
        axes.vlines(centers, lower, upper, color="C0", lw=1.5, label=_BAND_LABEL)
        axes.plot(centers, replicated.mean(axis=0), "o", markersize=3.5, label="expected")
        axes.set_yscale("function", functions=(lambda y: np.sqrt(np.abs(y)), np.square))
        axes.set(xlabel="count" if width == 1 else f"count, in bins of {width:g}", ylim=(0, None))
        top = axes.get_ylim()[1]
        ticks = {float(f"{tick:.1g}") for tick in np.ceil(top * np.linspace(0, 1, 7) ** 2)}
        axes.set_yticks(sorted(tick for tick in ticks if tick <= top))
        axes.set_ylabel("frequency (square-root scale)")
        axes.locator_params(axis="x", integer=True)
        axes.legend(frameon=False, fontsize=8)


def compute_count_frequencies(response: Response) -> tuple[Floats, Floats, Floats]:
    """Return bin edges, and the frequencies in the data and in each replicate."""
    observed, replicated = _thin_rows(response.observed), _thin_rows(response.replicated)
    low, high = np.quantile(replicated, (0.001, 0.999), method="nearest")
    minimum, maximum = observed.min(), observed.max()
    margin = (maximum - minimum) // 2 + 3  # so that a long tail of replicates keeps the bins narrow
    low, high = np.clip([low, high], [minimum - margin, maximum], [minimum, maximum + margin])
    edges = compute_bin_edges(low, high, True)
    frequencies = [
        np.array([np.histogram(row, edges)[0] for row in x]) for x in (observed, replicated)
    ]
    return edges, frequencies[0].mean(axis=0), frequencies[1]


def _thin_rows(rows: Floats) -> Floats:
    return rows[:: -(-len(rows) // _MAX_BAND_DRAWS)]


def _create_count_panels(
    canvas: Canvas,
    fit: CheckMethods,
    names: Names,
    group_by: str | None,
    resample: Any,
    with_expected: bool,
) -> list[tuple[Axes, Response]]:
    """Return a titled panel for each binary or count response, totalled by any groups."""
    selected = None if names is None else convert_to_name_list(names)
    run = fit._require_run("a predictive check")
    responses = run.simulate_replicates(selected, group_by, resample, with_expected).responses
    counts = [x.sum_by(x.group_indices) for x in responses if x.is_count]
    if not counts or (selected and len(counts) < len(responses)):
        name = next(response.name for response in responses if not response.is_count)
        raise UsageError(
            f"this plot is for binary data or counts, and `{name}` is neither",
            fix='Use the plot "predictive".',
        )
    panels = canvas.create_panels(len(counts), 2, 3.6)
    for axes, response in zip(panels, counts, strict=True):
        title = response.name + ("" if group_by is None else f", totalled by {group_by}")
        axes.set_title(escape_mathtext(title), loc="left", fontsize=10)
    return list(zip(panels, counts, strict=True))
