"""Probabilities, quantiles and intervals of posteriors that are mixtures."""

import numpy as np

from jagslite.selection.kernels import Floats


@np.errstate(over="ignore")
def compute_probability(logodds: float | Floats) -> Floats:
    """Return the inverse logit of `logodds`."""
    return np.asarray(1 / (1 + np.exp(-logodds)))


def compute_mixture_quantile(
    probability: float, weights: Floats, mean: Floats, sd: Floats
) -> Floats:
    """Return each row's quantile of a normal mixture, whose remaining weight is a mass at 0."""
    from scipy.special import ndtr

    def compute_mass_below(x: Floats) -> Floats:
        mass: Floats = (weights * ndtr((x[:, None] - mean) / sd)).sum(axis=1)
        return mass

    zero_mass = np.maximum(1 - weights.sum(axis=1), 0)
    negative_mass = compute_mass_below(np.zeros(len(mean)))
    target_mass = np.where(probability < negative_mass, probability, probability - zero_mass)
    low, high = (mean - 9 * sd).min(axis=1), (mean + 9 * sd).max(axis=1)
    for _ in range(40):
        middle = (low + high) / 2
        is_below_target = compute_mass_below(middle) < target_mass
        low, high = np.where(is_below_target, middle, low), np.where(is_below_target, high, middle)
    is_zero = (negative_mass <= probability) & (probability <= negative_mass + zero_mass)
    return np.where(is_zero, 0, (low + high) / 2)


def compute_grid_interval(values: Floats, w: Floats, level: float) -> tuple[float, float, float]:
    """Return the mean of `values`, and the shortest range with it and `level` of the weight `w`."""
    order = np.argsort(values)
    values, cumulative_weight = values[order], np.concatenate([[0], np.cumsum(w[order])])
    mean = np.clip(values @ w[order], values[0], values[-1])
    ends = (
        np.searchsorted(cumulative_weight, cumulative_weight[:-1] + level * cumulative_weight[-1])
        - 1
    )
    ends = np.maximum(ends, np.searchsorted(values, mean))
    starts = np.flatnonzero((ends < len(values)) & (values <= mean))
    best = starts[np.argmin(values[ends[starts]] - values[starts])]
    return float(mean), float(values[best]), float(values[ends[best]])
