"""The log density of a normal distribution that is truncated far from its mean.

There, the untruncated log density and the log probability of the interval are both about -z²/2,
and their difference is lost to rounding. Both are therefore measured from their value at the
point of the interval that is nearest to the mean.
"""

import math

import numpy as np

from jagslite.ir.expr import Expr, primitive
from jagslite.ir.functions import clip, log, sqrt
from jagslite.jit.compilation import jit_helper
from jagslite.library.formulas import LOG_2PI, add_numeric_partials
from jagslite.library.special import log_mills_ratio, scalar_log1mexp

_MIN_STANDARDIZED_DISTANCE = 3e5  # at which z²/2 has a rounding error of 1e-5


@jit_helper
def _log_one_sided_mass(z: float, width: float) -> float:
    """Return log(P(z ≤ Z ≤ z + width) / φ(z)) for a standard normal Z and z ≥ 0."""
    near = log_mills_ratio(z)
    if width == math.inf:
        return near
    far = log_mills_ratio(z + width) - near - width * (z + 0.5 * width)
    return near + scalar_log1mexp(far)


@add_numeric_partials
@primitive()
def _log_scaled_mass(lower_gap: float, upper_gap: float, log_width: float) -> float:
    """Return log(P(lower_gap ≤ Z ≤ upper_gap) / φ(c)), for the c in that interval nearest to 0.

    `log_width` is log(upper_gap - lower_gap), computed before the mean was subtracted.
    """
    if lower_gap > 0.0 or upper_gap < 0.0:
        return _log_one_sided_mass(max(lower_gap, -upper_gap), math.exp(log_width))
    mass = math.erf(upper_gap * math.sqrt(0.5)) - math.erf(lower_gap * math.sqrt(0.5))
    return math.log(0.5 * mass) + 0.5 * LOG_2PI


def build_far_tail_density(x: Expr, lower: Expr, upper: Expr, mu: Expr, tau: Expr) -> Expr | None:
    """Return the truncated log density, or None unless a constant bound is far from the mean.

    For that decision, an unknown `mu` counts as 0 and an unknown `tau` as 1.
    """
    mean, precision = np.where(mu.is_symbolic, 0.0, mu.values), np.fmax(tau.values, tau.is_symbolic)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.fmax(lower.values - mean, mean - upper.values) * np.sqrt(precision)
    if not (distance > _MIN_STANDARDIZED_DISTANCE).any():
        return None
    nearest, inverse_scale = clip(mu, lower, upper), sqrt(tau)
    lower_gap, upper_gap = ((bound - mu) * inverse_scale for bound in (lower, upper))
    log_mass = _log_scaled_mass(lower_gap, upper_gap, log(upper - lower) + 0.5 * log(tau))
    excess = x - nearest
    return 0.5 * log(tau) - tau * (excess * (0.5 * excess + (nearest - mu))) - log_mass
