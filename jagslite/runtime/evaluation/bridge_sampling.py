"""Bridge sampling (Meng and Wong 1996), for the ratio Z of the integrals of densities p and q.

With r = log p − log q at n₁ draws from p and n₂ draws from q, the optimal estimate solves

    mean over q of ilogit(r − c)  /  mean over p of ilogit(c − r)  =  n₁/n₂,    c = log(Z·n₂/n₁).

The squared error of log Z is the sum of the squared relative errors of the two means
(Frühwirth-Schnatter 2004). For Markov chains, n and those errors use effective sample sizes.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.results.diagnostics import compute_mean_ess

_MAX_ITERATION_COUNT = 100
_TOLERANCE = 1e-7
_MAX_LINEAR_MCSE = 0.5  # beyond this, the samples barely overlap, and the formula is too hopeful


class Estimate(NamedTuple):
    log_value: float
    mcse: float
    method: str


class Bridge(NamedTuple):
    """log Z, whose error is about the mean of `proposal_terms` less that of `posterior_terms`."""

    log_value: float
    posterior_terms: Floats
    proposal_terms: Floats


def solve_bridge(posterior_ratios: Floats, proposal_ratios: Floats, size_ratio: float) -> Bridge:
    """Return the bridge for the values r under p and under q, where n₂/n₁ is `size_ratio`."""
    finite = posterior_ratios[np.isfinite(posterior_ratios)]
    c = float(np.median(finite)) if len(finite) else 0.0
    low, high = -math.inf, math.inf
    for _ in range(_MAX_ITERATION_COUNT):
        posterior_terms, log_posterior_mean = _normalize_logistic(c - posterior_ratios)
        proposal_terms, log_proposal_mean = _normalize_logistic(proposal_ratios - c)
        step = log_proposal_mean - log_posterior_mean + math.log(size_ratio)
        if not _TOLERANCE < abs(step) < math.inf:
            break
        # The fixed-point iteration oscillates if the samples barely overlap, so it is bracketed.
        low, high = (c, high) if step > 0 else (low, c)
        is_inside = low < c + step < high and abs(step) < 0.5 * (high - low)
        c = c + step if is_inside else 0.5 * (low + high)
    return Bridge(c + step - math.log(size_ratio), posterior_terms, proposal_terms)


def estimate_by_bridge(posterior_ratios: Floats, proposal_ratios: Floats, method: str) -> Estimate:
    """Return log Z from r at (chain, draw) of p and at independent draws from q."""
    bridge = solve_bridge(
        posterior_ratios, proposal_ratios, proposal_ratios.size / posterior_ratios.size
    )
    size_ratio = proposal_ratios.size / compute_effective_size(bridge.posterior_terms)
    bridge = solve_bridge(posterior_ratios, proposal_ratios, size_ratio)
    posterior_variance = compute_variance_of_mean(bridge.posterior_terms)
    mcse = math.sqrt(posterior_variance + bridge.proposal_terms.var() / proposal_ratios.size)
    if not math.isfinite(bridge.log_value + mcse):
        return Estimate(math.nan, math.inf, method)
    if mcse > _MAX_LINEAR_MCSE:  # a typical r under p is an upper bound of log Z
        mcse = max(mcse, float(np.median(posterior_ratios)) - bridge.log_value)
    return Estimate(bridge.log_value, mcse, method)


def compute_effective_size(series: Floats) -> float:
    """Return the effective size of `series` (chain, draw), which is at most its size."""
    return float(np.fmin(compute_mean_ess(series[None])[0], series.size))


def compute_variance_of_mean(series: Floats) -> float:
    return float(series.var()) / compute_effective_size(series)


def _normalize_logistic(x: Floats) -> tuple[Floats, float]:
    """Return ilogit(`x`) divided by its mean, and the log of that mean."""
    shift = min(float(x.max()), 0.0)
    values = 1 / (np.exp(shift) + np.exp(shift - x))
    mean = values.mean()
    return values / mean, float(np.log(mean)) + shift
