"""The adaptation of a tempering schedule (Syed et al. 2022, section 5).

With rᵢ the mean rejection probability of swaps between βᵢ and βᵢ₊₁, the cumulative communication
barrier is Λ(βₖ) = Σ_{i<k} rᵢ. The new schedule has Λ(βₖ) = Λ(1) · k/(N − 1) for N replicas, which
makes all the rejection probabilities equal. Λ is interpolated linearly in log β.
"""

import math

import numpy as np

from jagslite.jit.pointers import Floats

# Positive, so that β · log 0 is −∞ and not NaN.
REFERENCE_LOG_BETA = math.log(1e-100)
_INITIAL_MIN_LOG_BETA = math.log(1e-6)
_MIN_REJECTION = 1e-3  # keeps Λ strictly increasing
_MAX_FIRST_INTERVAL_EXPONENT = 10.0


def build_initial_schedule(replica_count: int) -> Floats:
    """Return log β for each replica, from the reference to the posterior."""
    return np.append(REFERENCE_LOG_BETA, np.linspace(_INITIAL_MIN_LOG_BETA, 0, replica_count - 1))


def equalize_rejection(log_betas: Floats, rejections: Floats) -> Floats:
    """Return the new schedule, given the mean `rejections` between consecutive `log_betas`."""
    barrier = np.cumsum(np.maximum(rejections, _MIN_REJECTION))
    levels = np.linspace(0, barrier[-1], len(log_betas))[1:-1]
    # Below β₁, Λ is linear in β if r₀ is small. An r₀ near 1 means that β₁ is far too large.
    exponent = 1 / max(1 - rejections[0], 1 / _MAX_FIRST_INTERVAL_EXPONENT)
    extrapolated = log_betas[1] + exponent * np.log(levels / barrier[0])
    inner = np.where(levels < barrier[0], extrapolated, np.interp(levels, barrier, log_betas[1:]))
    return np.concatenate([log_betas[:1], np.maximum(inner, log_betas[0]), log_betas[-1:]])
