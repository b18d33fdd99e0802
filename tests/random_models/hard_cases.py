"""Random models with hard posteriors, and the check of a default fit against their exact marginals.

A family is a function of a random generator and a grid resolution. It simulates data, and computes
marginals with NumPy and SciPy alone: by enumeration, conjugacy or the midpoint rule on a grid that
covers the prior, so that no mode is missed.
"""

import enum
import warnings
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import jagslite
from jagslite.results.diagnostics import compute_mean_ess

QUANTILES = 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98
MAX_Z_SCORE = 4.5
PROBABILITY_TOLERANCE = 0.01  # covers the error of quadrature, and rare values
# A fit with fewer effective draws must warn, so its tolerance is no wider than this allows.
MIN_ESS = 400


class Marginal(NamedTuple):
    values: np.ndarray  # increasing: integers, or the midpoints of grid cells
    log_weights: np.ndarray

    def compute_distribution_function(self):
        """Return the boundaries between consecutive values, and the probability below each."""
        cumulative = np.cumsum(special.softmax(self.log_weights))
        return (self.values[:-1] + self.values[1:]) / 2, np.clip(cumulative[:-1], 0, 1)


class HardCase(NamedTuple):
    body: str
    data: dict
    marginals: dict  # of scalar nodes, by name

    @property
    def text(self):
        return "\n  ".join(["model {", *map(str.strip, self.body.strip().splitlines())]) + "\n}"


class Outcome(enum.Enum):
    RIGHT = "right"
    WRONG_WITH_WARNING = "wrong with a warning"
    WRONG_WITHOUT_WARNING = "wrong without a warning"
    ERROR = "error"


def build_grid(low, high, count):
    """Return the midpoints of `count` equal cells."""
    return low + (high - low) * (np.arange(count) + 0.5) / count


def build_marginals(log_weights, **axes):
    """Return the marginal of each axis of `log_weights`. `axes` has their values, in order."""
    weights = np.exp(log_weights - np.max(log_weights))
    with np.errstate(divide="ignore"):
        return {
            name: Marginal(
                values, np.log(np.moveaxis(weights, k, 0).reshape(len(values), -1).sum(1))
            )
            for k, (name, values) in enumerate(axes.items())
        }


def draw_log_uniform(rng, low, high):
    """Return a number with two significant digits, so that the model's text holds it exactly."""
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.2g}")


def compute_normal_evidence(y, design, prior_variance, noise_variance):
    """Return log p(y) for y = design·b + noise, with independent normal b and noise of mean 0."""
    covariance = prior_variance * design @ design.T + noise_variance * np.eye(len(y))
    factor = np.linalg.cholesky(covariance)
    return stats.norm.logpdf(np.linalg.solve(factor, y)).sum() - np.log(np.diag(factor)).sum()


def find_discrepancies(marginals, fit):
    """Return a message for each marginal whose distribution function the draws contradict."""
    messages = []
    for name, marginal in marginals.items():
        cuts, expected = marginal.compute_distribution_function()
        indices = np.unique(np.minimum(np.searchsorted(expected, QUANTILES), len(cuts) - 1))
        indices = np.union1d(indices, np.maximum(indices - 1, 0))
        cuts, expected = cuts[indices], expected[indices]
        is_below = 1.0 * (fit[name] <= cuts[:, None, None])
        ess = np.fmax(compute_mean_ess(is_below), MIN_ESS)
        tolerance = MAX_Z_SCORE * np.sqrt(expected * (1 - expected) / ess) + PROBABILITY_TOLERANCE
        actual = is_below.mean(axis=(1, 2))
        k = np.argmax(np.abs(actual - expected) / tolerance)
        if abs(actual[k] - expected[k]) > tolerance[k]:
            messages.append(f"P({name} ≤ {cuts[k]:.4g}) is {actual[k]:.3f}, not {expected[k]:.3f}")
    return messages


def check_hard_case(case, seed, **options):
    """Return the `Outcome` of `jagslite.sample`, and the discrepancies, warnings or error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = jagslite.sample(
                case.text, case.data, list(case.marginals), seed=seed, progress=False, **options
            )
        except Exception as error:
            return Outcome.ERROR, [f"{type(error).__name__}: {error}"]
    reports = [str(each.message) for each in caught if each.category is jagslite.ConvergenceWarning]
    if not (discrepancies := find_discrepancies(case.marginals, fit)):
        return Outcome.RIGHT, reports
    outcome = Outcome.WRONG_WITH_WARNING if reports else Outcome.WRONG_WITHOUT_WARNING
    return outcome, discrepancies + reports
