"""The function of each kind of plot, and the validation of its options."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jagslite.errors import UsageError, format_suggestion
from jagslite.results.draws import Names
from jagslite.results.methods.base import FitBase
from jagslite.results.plotting import plots
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.check_plots import CHECK_PLOTS_BY_KIND
from jagslite.results.plotting.curve_plot import plot_curves
from jagslite.results.plotting.figures import PlotFunction
from jagslite.results.plotting.forest_plot import plot_forest
from jagslite.results.plotting.graph_plot import plot_graph
from jagslite.results.trace import Trace


def _plot_replicates(canvas: Canvas, fit: FitBase, names: Names) -> None:
    run = fit._require_run("a predictive plot")
    selected = plots.select_observed(run.get_observed_values(), names)
    replicates: dict[str, Trace] = {}
    for is_single, draw_count in (
        (True, fit.chains * fit.draws),
        (False, plots.REPLICATE_LINE_COUNT),
    ):
        # A single observation is shown within the distribution of all its replicates.
        group = [name for name, x in selected.items() if (np.isfinite(x).sum() == 1) == is_single]
        if group:
            replicates |= run.replicate_observations(group, draw_count).traces
    plots.plot_predictive(canvas, selected, replicates)


def _plot_model_graph(canvas: Canvas, fit: FitBase, names: Names) -> None:
    run = fit._require_run("the model's graph")
    plot_graph(canvas, run.tree, run.get_observed_values())


_PLOTS_BY_KIND: dict[str, Callable[..., None]] = {
    "trace": plots.plot_traces,
    "histogram": plots.plot_histograms,
    "forest": plot_forest,
    "pairs": plots.plot_pairs,
    "autocorrelation": plots.plot_autocorrelation,
    "curve": plot_curves,
    "predictive": _plot_replicates,
    "graph": _plot_model_graph,
    **CHECK_PLOTS_BY_KIND,
}


def resolve_plot(fit: FitBase, kind: str, names: Names, options: Mapping[str, Any]) -> PlotFunction:
    """Return the plot of `kind`, with its arguments bound."""
    validate_plot(kind, options)
    return lambda canvas: _PLOTS_BY_KIND[kind](canvas, fit, names, **options)


def validate_plot(kind: str, options: Iterable[str]) -> None:
    """Raise `UsageError` unless `kind` exists and has each of `options` as a keyword parameter."""
    if not isinstance(kind, str) or kind not in _PLOTS_BY_KIND:
        raise UsageError(
            f"there is no plot of kind {kind!r}; the kinds are {', '.join(_PLOTS_BY_KIND)}",
            fix=format_suggestion(str(kind), _PLOTS_BY_KIND) or "Choose nodes with `names=`.",
        )
    parameters = inspect.signature(_PLOTS_BY_KIND[kind]).parameters.values()
    option_names = ["axes", *(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)]
    for name in options:
        if name not in option_names:
            raise UsageError(
                f"the {kind} plot has no option `{name}`; it takes {', '.join(option_names)}",
                fix=format_suggestion(name, option_names),
            )
