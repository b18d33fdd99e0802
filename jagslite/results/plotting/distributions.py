"""The distribution of a sample, as a density or a histogram that keeps point masses apart."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jagslite.results.trace import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_UNIT_BIN_COUNT = 200  # for a histogram of integers
_MAX_STEP_COUNT = 50  # for overlaid outlines of integers
_MIN_POINT_MASS = 0.01
_MIN_REPEAT_COUNT = 4
_MAX_ANNOTATED_MASS_COUNT = 4
_MAX_DEFAULT_BIN_COUNT = 40


class Support(NamedTuple):
    """The visible range of a sample, and its values that have positive probability."""

    low: float
    high: float
    is_integer: bool
    point_masses: Floats  # empty if `is_integer`


def find_support(draws: Floats, always_visible: Floats | None = None) -> Support:
    """Return the support of `draws` without extreme tails, extended to cover `always_visible`."""
    finite = draws[np.isfinite(draws)]
    if not len(finite):
        return Support(0.0, 1.0, False, finite)
    minimum, low, high, maximum = np.quantile(finite, (0, 0.02, 0.98, 1), method="nearest")
    margin = high - low or np.inf
    ends = [max(minimum, low - margin), min(maximum, high + margin)]
    ends += [] if always_visible is None else [always_visible.min(), always_visible.max()]
    is_integer = bool((finite == finite.round()).all() and np.abs(ends).max() < 2**52)
    masses = finite[:0] if is_integer else _find_point_masses(finite)
    ends += masses.tolist()
    return Support(float(min(ends)), float(max(ends)), is_integer, masses)


def _find_point_masses(draws: Floats) -> Floats:
    """Return the values that recur. Consecutive repeats alone may be rejected proposals."""
    values, counts = np.unique(draws, return_counts=True)
    visits = draws[np.append(True, draws[1:] != draws[:-1])]
    if len(values) * _MIN_REPEAT_COUNT <= len(visits):  # a lattice, such as k / n
        return values
    is_revisited = np.unique(visits, return_counts=True)[1] > 1
    is_frequent = counts >= max(_MIN_POINT_MASS * len(draws), _MIN_REPEAT_COUNT)
    return np.asarray(values[is_frequent & (is_revisited | (counts > len(draws) / 10))])


def plot_density(axes: Axes, values: Floats, support: Support, **style: Any) -> None:
    """Plot frequencies of integers, or else a kernel density with a stem at each point mass."""
    if support.is_integer:
        edges = _compute_integer_edges(support, _MAX_STEP_COUNT)
        axes.stairs(np.histogram(values, edges)[0] / len(values), edges, **style)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        return
    inside = _select_continuous(values, support)
    if len(inside) and np.ptp(inside) <= 1e-12 * np.abs(inside).max():
        axes.axvline(inside[0], **style)
    elif len(inside):
        from arviz_stats.base import array_stats

        # ArviZ reflects the density at its limits, so they must lie beyond the sample's range.
        margin = np.ptp(inside)
        limits = max(support.low, inside.min() - margin), min(support.high, inside.max() + margin)
        has_spread = np.ptp(np.quantile(inside, (0.25, 0.75))) > 0  # as Silverman's rule requires
        with np.errstate(all="ignore"):
            grid, density, _ = array_stats.kde(
                inside, bw="silverman" if has_spread else "scott", custom_lims=limits
            )
        axes.plot(grid, density * len(inside) / len(values), **style)
    _plot_point_masses(axes, values, support, **style | ({"label": None} if len(inside) else {}))


def plot_bars(axes: Axes, values: Floats, support: Support, bin_count: int | None) -> None:
    """Plot a histogram of `values`: of probabilities for integers, and otherwise of densities."""
    style: dict[str, Any] = {"align": "edge", "alpha": 0.75, "edgecolor": "white"}
    inside = _select_continuous(values, support)
    default_count = min(math.ceil(math.sqrt(len(inside))), _MAX_DEFAULT_BIN_COUNT)
    if support.is_integer:
        edges = _compute_integer_edges(support, bin_count or _MAX_UNIT_BIN_COUNT)
        if bin_count is None and edges[1] - edges[0] > 1:
            edges = _compute_integer_edges(support, max(default_count, 1))
        heights = np.histogram(values, edges)[0] / len(values)
        axes.bar(edges[:-1], heights, np.diff(edges), linewidth=0.3 * (len(edges) < 80), **style)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.set_ylabel("probability")
        return
    if len(inside) and np.ptp(inside) <= 1e-12 * np.abs(inside).max():
        axes.axvline(inside[0], lw=2)
    elif len(inside):
        counts, edges = np.histogram(inside, bin_count or default_count)
        widths = np.diff(edges)
        axes.bar(edges[:-1], counts / widths / len(values), widths, linewidth=0.3, **style)
    axes.set_ylabel("density" if len(inside) else "probability")
    probabilities = _plot_point_masses(axes, values, support, color="C1" if len(inside) else "C0")
    if len(inside) and len(probabilities) <= _MAX_ANNOTATED_MASS_COUNT:
        for mass, probability in zip(support.point_masses, probabilities, strict=True):
            axes.annotate(
                f"P({mass:.4g}) = {probability:.2f}",
                (mass, probability),
                (5, 0),
                axes.get_xaxis_transform(),
                "offset points",
                fontsize=8,
                va="center",
            )


def _plot_point_masses(axes: Axes, values: Floats, support: Support, **style: Any) -> Floats:
    """Plot a stem at each point mass, and return the probabilities.

    Beside a density, the height of a stem is its probability as a fraction of the axes.
    """
    masses, ordered = support.point_masses, np.sort(values)
    counts = np.searchsorted(ordered, masses, "right") - np.searchsorted(ordered, masses)
    probabilities: Floats = counts / len(values)
    if len(masses):
        if counts.sum() < np.isfinite(values).sum():
            style["transform"] = axes.get_xaxis_transform()
        axes.vlines(masses, 0, probabilities, **style)
        style["label"] = None
        axes.plot(masses, probabilities, "o", markersize=3.5, **style)
    return probabilities


def _select_continuous(values: Floats, support: Support) -> Floats:
    is_visible = (support.low <= values) & (values <= support.high)
    return values[is_visible & ~np.isin(values, support.point_masses)]


def _compute_integer_edges(support: Support, max_bin_count: int) -> Floats:
    """Return the edges of bins that each hold the same number of integers."""
    value_count = support.high - support.low + 1
    width = math.ceil(value_count / max_bin_count)
    return support.low - 0.5 + width * np.arange(math.ceil(value_count / width) + 1.0)
