"""Logarithms of incomplete gamma and beta functions, and of series, for compiled code.

SciPy computes a tail probability until it underflows. Beyond that, a continued fraction is used,
which converges quickly there.
"""

import math
from collections.abc import Callable
from typing import Any

from jagslite.jit.compilation import jit_helper
from jagslite.library.saddle_point import scalar_log_poisson
from jagslite.library.scipy_kernels import betainc, betaincc, gammainc, gammaincc
from jagslite.library.special import scalar_log_rising_factorial

_MIN_DIRECT_TAIL = 1e-250
_CONTINUED_FRACTION_DEPTH = 60
_SHORT_FRACTION_DEPTH, _MAX_SHORT_FRACTION_RATIO = 4, 0.02
MAX_TERMS = 1_000_000


@jit_helper
def log_indicator(is_certain: bool) -> float:
    return 0.0 if is_certain else -math.inf


@jit_helper
def log_gamma_tail(x: float, upper: bool, a: float) -> float:
    if x <= 0.0 or x == math.inf:
        return log_indicator(upper == (x <= 0.0))
    tail = gammaincc(a, x, 0) if upper else gammainc(a, x, 0)
    if not tail < _MIN_DIRECT_TAIL:
        return math.log(tail)
    fraction = 0.0
    for k in range(_CONTINUED_FRACTION_DEPTH, 0, -1):
        fraction = (
            k * (a - k) / (x - a + 2 * k + 1 + fraction)
            if upper
            else k * x / (a - x + k + fraction)
        )
    denominator = x - a + 1.0 + fraction if upper else a - x + fraction
    return scalar_log_poisson(a, x, a - x) + math.log(a) - math.log(denominator)


@jit_helper
def _log_expit(z: float) -> float:
    return min(z, 0.0) - math.log1p(math.exp(-abs(z)))


@jit_helper
def log_beta_tail(log_odds: float, upper: bool, a: float, b: float) -> float:
    """Return a beta log tail at x = ilogit(log_odds), which keeps x and 1 - x accurate."""
    if upper:
        log_odds, a, b = -log_odds, b, a
    log_x, log_y = _log_expit(log_odds), _log_expit(-log_odds)
    x = math.exp(log_x)
    log_beta = math.lgamma(min(a, b)) - scalar_log_rising_factorial(max(a, b), min(a, b))
    if log_y < -700.0:  # the other tail equals the first term of its series
        return math.log1p(-math.exp(b * log_y - math.log(b) - log_beta))
    # Near 0 or 1, as at the limits of T(0.0001, 0.9999), a few terms suffice and are far cheaper.
    if x * max(a + b, a + 1.0) < _MAX_SHORT_FRACTION_RATIO * (a + 1.0):
        return _log_beta_fraction(log_x, log_y, a, b, _SHORT_FRACTION_DEPTH) - log_beta
    if math.exp(log_y) * max(a + b, b + 1.0) < _MAX_SHORT_FRACTION_RATIO * (b + 1.0):
        other = math.exp(_log_beta_fraction(log_y, log_x, b, a, _SHORT_FRACTION_DEPTH) - log_beta)
        if other < 0.9:
            return math.log1p(-other)
    tail = betainc(a, b, x, 0) if log_odds < 0.0 else betaincc(b, a, math.exp(log_y), 0)
    if not (tail < _MIN_DIRECT_TAIL or log_x < -700.0):
        return math.log(tail)
    return _log_beta_fraction(log_x, log_y, a, b, _CONTINUED_FRACTION_DEPTH) - log_beta


@jit_helper
def _log_beta_fraction(log_x: float, log_y: float, a: float, b: float, depth: int) -> float:
    """Return the log of ∫₀ˣ tᵃ⁻¹(1 − t)ᵇ⁻¹ dt by its continued fraction, where y = 1 − x."""
    fraction, x = 0.0, math.exp(log_x)
    for m in range(depth, -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = odd / (1.0 + even / (1.0 + fraction))
    return a * log_x + b * log_y - math.log(a) - math.log1p(fraction)


@jit_helper
def log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


@jit_helper
def log_series(
    log_term: Callable[..., float], start: float, low: float, high: float, arguments: Any
) -> float:
    """Return log Σ exp log_term(j, *arguments) over integers j in [low, high].

    The terms must be unimodal. The result is NaN if more than `MAX_TERMS` of them are needed.
    """
    if low > high:
        return -math.inf
    start = min(max(start, low), high)
    total = log_term(start, *arguments)
    for step in (1.0, -1.0):
        j = start + step
        while low <= j <= high:
            term = log_term(j, *arguments)
            total = log_add(total, term)
            if not term > total - 45.0:
                break
            if abs(j - start) > MAX_TERMS or j + step == j:
                return math.nan
            j += step
    return total
