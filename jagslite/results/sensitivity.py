"""Sensitivity by power-scaling (Kallioinen, Paananen, Bürkner and Vehtari, 2024).

Raising a factor f(θ) of the posterior, its prior or its likelihood, to the power α multiplies the
weight of each draw by f(θ)^(α - 1). The sensitivity of an element is the rate at which its
distribution moves with log₂ α at α = 1, in cumulative Jensen-Shannon distance, from arviz-stats.
The rate at which its mean moves is log(2) Cov(θ, log f).
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy.special import softmax

from jagslite.errors import UsageError
from jagslite.results.draws import Element, Names, convert_to_name_list
from jagslite.results.methods.base import FitBase
from jagslite.results.trace import Floats

SENSITIVITY_THRESHOLD = 0.05  # as Kallioinen et al. recommend
_POWER = 1.01  # with its reciprocal, the ends of the finite difference
_MAX_PARETO_K = 0.7
_MAX_DEFAULT_ELEMENTS = 50  # of a variable that is included without being named


def compute_log_factors(fit: FitBase, priors: Names) -> dict[str, Floats]:
    """Return the log densities of the `priors` and of the likelihood, each as (chain, draw)."""
    run = fit._require_run("prior sensitivity")
    traces = run.compute_log_prior(None if priors is None else convert_to_name_list(priors))
    log_likelihood = run.compute_total_log_likelihood()
    terms = (trace.columns[:, :, trace.defined_indices].sum(axis=2) for trace in traces.values())
    log_prior = sum(terms, np.zeros_like(log_likelihood))
    return {"prior": log_prior, "likelihood": log_likelihood}


def compute_power_weights(log_density: Floats, power: float) -> Floats:
    """Return the flat Pareto-smoothed weights for a `power` of a factor; NaN if unreliable."""
    log_ratios = (power - 1) * log_density.ravel()
    try:
        log_weights, pareto_k = array_stats.psislw(-log_ratios)  # it negates its argument
    except (ValueError, IndexError):  # the largest weights are tied, or are too few to be smoothed
        return np.asarray(softmax(log_ratios))
    return np.asarray(np.where(pareto_k > _MAX_PARETO_K, np.nan, np.exp(log_weights)))


def select_parameters(fit: FitBase, names: Names) -> list[Element]:
    """Return the elements of `names`; by default, those of the monitors that are not large."""
    if names is None:
        sizes = {key: len(trace.defined_indices) for key, trace in fit.traces.items()}
        names = [key for key, size in sizes.items() if size <= _MAX_DEFAULT_ELEMENTS] or None
    if not (elements := fit.select_elements(names)):
        raise UsageError("prior sensitivity needs the draws of a monitored node")
    return elements


def tabulate_sensitivity(
    elements: list[Element], log_factors: Mapping[str, Floats]
) -> pd.DataFrame:
    """Return the table that `Fit.compute_prior_sensitivity` documents."""
    values = np.array([element.values.ravel() for element in elements])
    sd = values.std(axis=1)
    is_varying = (np.ptp(values, axis=1) > 0) & np.isfinite(sd)
    table = pd.DataFrame(index=pd.Index([element.name for element in elements]))
    for factor, log_density in log_factors.items():
        powers = 1 / _POWER, _POWER
        weights = [softmax((power - 1) * log_density.reshape(1, -1)) for power in powers]
        sensitivity = np.zeros(len(values))
        if np.ptp(log_density) > 0:
            for row in np.flatnonzero(is_varying):
                sensitivity[row] = array_stats.power_scale_sense(values[[row]], *weights, *powers)
        table[factor] = sensitivity
    deviations = values[is_varying] - values[is_varying].mean(axis=1, keepdims=True)
    log_prior = log_factors["prior"].ravel()
    mean_shift = np.zeros(len(values))
    mean_shift[is_varying] = (
        deviations @ (log_prior - log_prior[0]) / len(log_prior) / sd[is_varying]
    )
    table["mean_shift"] = np.log(2) * mean_shift
    is_prior_sensitive, is_informed = (
        table[factor] >= SENSITIVITY_THRESHOLD for factor in log_factors
    )
    table["diagnosis"] = np.select(
        [is_prior_sensitive & is_informed, is_prior_sensitive],
        ["possible prior-data conflict", "strong prior, weak likelihood"],
        "",
    )
    return table
