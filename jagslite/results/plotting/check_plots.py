"""Plots that check a model against its data and its prior."""

from collections.abc import Callable

from jagslite.results.plotting import predictive_plots, prior_plots

CHECK_PLOTS_BY_KIND: dict[str, Callable[..., None]] = {
    "check": predictive_plots.plot_check,
    "calibration": predictive_plots.plot_calibration,
    "rootogram": predictive_plots.plot_rootogram,
    "prior_predictive": prior_plots.plot_prior_predictive,
    "prior_posterior": prior_plots.plot_prior_posterior,
    "sensitivity": prior_plots.plot_sensitivity,
}
"""Each function takes `(canvas, fit, names)`, and its options as keyword-only parameters."""
