"""Pareto-smoothed importance sampling for leave-one-out, many observations at once.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), and gives ArviZ's numbers.
ArviZ takes one observation at a time, and rejects one whose likelihood has few distinct values.
"""

import numpy as np
from scipy.special import boxcox, logsumexp, softmax

from jagslite.results.trace import Floats

MIN_DRAW_COUNT = 25  # for a tail of five


def compute_loo(log_likelihood: Floats, efficiency: float) -> tuple[Floats, Floats]:
    """Return log p(yᵢ | the other y) and Pareto k, from log p(yᵢ | θₛ) as (observation, draw).

    `efficiency` is the ESS divided by the draw count. The raw weight of draw s is 1 / p(yᵢ | θₛ).
    """
    draw_count = log_likelihood.shape[1]
    tail_size = int(min(draw_count / 5, 3 * np.sqrt(draw_count / efficiency)))
    minimum = log_likelihood.min(axis=1)
    log_weights = np.partition(
        minimum[:, None] - log_likelihood, draw_count - tail_size - 1, axis=1
    )
    body, log_tail = np.exp(log_weights[:, :-tail_size]), np.sort(log_weights[:, -tail_size:])
    cutoff, tail = body[:, -1:], np.exp(log_tail)

    shape, scale = _fit_pareto(tail - cutoff)
    survival = 1 - (np.arange(tail_size) + 0.5) / tail_size
    quantiles = cutoff - scale[:, None] * boxcox(survival, -shape[:, None])
    is_fitted = np.isfinite(shape) & (scale > 0)
    log_smoothed = np.where(is_fitted[:, None], np.minimum(np.log(quantiles), 0), log_tail)

    # Weight times likelihood is exp(minimum) for each draw whose weight is not smoothed.
    weighted = np.logaddexp(
        np.log(draw_count - tail_size), logsumexp(log_smoothed - log_tail, axis=1)
    )
    total_weight = body.sum(axis=1) + np.exp(log_smoothed).sum(axis=1)

    # Tied weights cannot be fitted. They are bounded, and safe unless a few of them dominate.
    unfitted_k = np.where(total_weight < 5, np.inf, 0)
    return minimum + weighted - np.log(total_weight), np.where(is_fitted, shape, unfitted_k)


def _fit_pareto(excess: Floats) -> tuple[Floats, Floats]:
    """Return the Pareto shape and scale of each sorted row (Zhang and Stephens, 2009)."""
    size = excess.shape[1]
    grid_size = 30 + int(np.sqrt(size))
    quartile = excess[:, [int(size / 4 + 0.5) - 1]]
    grid = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    theta = 1 / excess[:, -1:] + grid / (3 * quartile)

    shapes = np.log1p(-theta[:, :, None] * excess[:, None, :]).mean(axis=2)
    profile = size * (np.log(-theta / shapes) - shapes - 1)
    theta_mean = (theta * softmax(profile, axis=1)).sum(axis=1)
    shape = np.log1p(-theta_mean[:, None] * excess).mean(axis=1)
    return (size * shape + 10 * 0.5) / (
        size + 10
    ), -shape / theta_mean  # a weak prior shrinks k to 0.5
