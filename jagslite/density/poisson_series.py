"""The sum over a Poisson count N that is observed through binomial counts y, and its exact draw.

The terms in N are proportional to t(N) = θᴺ/N! · ∏ⱼ N!/(N − yⱼ)!, for N ≥ n₀. Their ratio
    r(N) = t(N)/t(N − 1) = θ/N · ∏ⱼ N/(N − yⱼ)
decreases, so t is log-concave, and once r < 1 the remainder of the sum is below t(N)·r/(1 − r).

A narrow distribution is summed term by term from n₀. A wide one is summed over every h-th term,
with h at most 2/3 of its standard deviation. The relative error of that trapezoidal rule is about
exp(−2π²·sd²/h²) < 1e-19 (Trefethen and Weideman 2014), and its cost does not grow with θ.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import primitive
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library.special import scalar_log_rising_factorial

# The result of `sum_series`. The mode is given as N − ⌊θ⌋, which stays exact for any θ.
LOG_SUM, GRADIENT, MODE_OFFSET, MODE_PROBABILITY, RESULT_SIZE = range(5)
_TAIL_TOLERANCE = 1e-13  # relative to the sum
_MIN_WIDE_DISTANCE = 300.0  # from n₀ to the mode, below which the recurrence is cheaper
_MIN_WIDE_Z_SCORE = 12.0  # from n₀ to the mode, so that the bound n₀ does not matter


@jit_helper(forceinline=True)
def _compute_ratio(n: float, theta: float, counts: Floats) -> float:
    numerator, denominator = theta, n
    for y in counts:
        numerator, denominator = numerator * n, denominator * (n - y)
        if denominator > 1e100:
            numerator, denominator = numerator / denominator, 1.0
    return numerator / denominator


@jit_helper
def _compute_log_term(offset: float, theta: float, counts: Floats) -> float:
    """Return log t(N) − θ at N = ⌊θ⌋ + `offset` > 100, by Stirling's series for N!."""
    n, excess = np.floor(theta) + offset, offset - (theta - np.floor(theta))
    v = excess / (n + theta)
    if abs(v) < 0.01:  # N·log(N/θ) − (N − θ) as a series without cancellation (Loader 2000)
        deviance = excess * v + 2.0 * (n * v) * v * v * (1 / 3 + v * v * (1 / 5 + v * v / 7))
    else:
        deviance = n * (math.log(n) - math.log(theta)) - excess
    log_term = -deviance - 0.5 * math.log(2 * math.pi * n) - (1.0 - 1.0 / (30 * n * n)) / (12 * n)
    for y in counts:
        log_term += scalar_log_rising_factorial(n - y + 1.0, y)
    return float(log_term)


@jit_helper
def _find_mode(theta: float, minimum: float, counts: Floats) -> tuple[float, float]:
    """Return the largest N − ⌊θ⌋ with r(N) ≥ 1, and the standard deviation from the curvature."""
    base = np.floor(theta)
    low, high = max(minimum - base, 0.0), 1.0
    for y in counts:
        high += y
    for _ in range(64):  # bisection
        middle = np.floor(0.5 * (low + high))
        if not low < middle < high:
            break
        log_ratio = -math.log1p((middle - (theta - base)) / theta)
        for y in counts:
            log_ratio -= math.log1p(-y / (base + middle))
        low, high = (middle, high) if log_ratio >= 0.0 else (low, middle)
    n = base + low + 1.0
    curvature = 1.0 / n
    for y in counts:
        curvature += y / n / (n - y)
    return low, 1.0 / math.sqrt(curvature)


@jit_helper
def _sum_by_recurrence(result: Floats, theta: float, minimum: float, counts: Floats) -> None:
    n, term, total, moment, log_scale, ratio = minimum, 1.0, 1.0, 0.0, 0.0, 1.0
    while term * ratio > _TAIL_TOLERANCE * total * (1.0 - ratio):
        n += 1.0
        ratio = _compute_ratio(n, theta, counts)
        term *= ratio
        total, moment = total + term, moment + term * (n - minimum)
        if total > 1e100:
            log_scale += math.log(total)
            term, moment, total = term / total, moment / total, 1.0
    result[LOG_SUM], result[GRADIENT] = log_scale + math.log(total) - theta, moment / total - theta
    result[MODE_OFFSET] = result[MODE_PROBABILITY] = math.nan


@jit_helper
def _sum_by_trapezoids(
    result: Floats, theta: float, minimum: float, counts: Floats, mode: float, stride: float
) -> None:
    log_peak, total, moment = _compute_log_term(mode, theta, counts), 1.0, 0.0
    for direction in (stride, -stride):
        distance, term = 0.0, 1.0
        while term > _TAIL_TOLERANCE:
            distance += direction
            term = math.exp(_compute_log_term(mode + distance, theta, counts) - log_peak)
            total, moment = total + term, moment + term * distance
    log_first = minimum * math.log(theta) - math.lgamma(minimum + 1.0)
    for y in counts:
        log_first += scalar_log_rising_factorial(minimum - y + 1.0, y)
    result[LOG_SUM] = log_peak + math.log(stride * total) - log_first
    result[GRADIENT] = mode + moment / total - (theta - np.floor(theta)) - minimum
    result[MODE_OFFSET], result[MODE_PROBABILITY] = mode, 1.0 / (stride * total)


def _propagate_adjoint(
    result: Floats,
    log_theta: Floats,
    minimum: Floats,
    counts: Floats,
    result_adjoint: Floats,
    log_theta_adjoint: Floats,
    minimum_adjoint: Floats,
    counts_adjoint: Floats,
) -> None:
    log_theta_adjoint[0] += result_adjoint[LOG_SUM] * result[GRADIENT]


@primitive(op.ARRAY, reverse=_propagate_adjoint)
def sum_series(result: Floats, log_theta: Floats, minimum: Floats, counts: Floats) -> None:
    """Write log Σ t(N)/t(n₀) − θ, its derivative in log θ, and the mode of a wide distribution."""
    theta, first = math.exp(log_theta[0]), minimum[0]
    if not theta < 1e300:
        for k in range(RESULT_SIZE):
            result[k] = math.nan
        return
    if _compute_ratio(first + _MIN_WIDE_DISTANCE, theta, counts) > 1.0:
        mode, deviation = _find_mode(theta, first, counts)
        if np.floor(theta) + mode - first > _MIN_WIDE_Z_SCORE * deviation:
            stride = max(np.floor(deviation / 1.5), 1.0)
            _sum_by_trapezoids(result, theta, first, counts, mode, stride)
            return
    _sum_by_recurrence(result, theta, first, counts)


@jit_helper
def _draw_by_rejection(
    rng: np.random.Generator, series: Floats, theta: float, minimum: float, counts: Floats
) -> float:
    """Devroye's (1987) generator for discrete log-concave distributions."""
    mode, peak = series[MODE_OFFSET], series[MODE_PROBABILITY]
    log_peak, width = _compute_log_term(mode, theta, counts), 1.0 + 0.5 * peak
    while True:
        is_central = rng.random() * (1.0 + width) < width
        distance = (
            width * rng.random() if is_central else width + rng.standard_exponential()
        ) / peak
        offset = mode + np.rint(distance if rng.random() < 0.5 else -distance)
        if np.floor(theta) + offset >= max(minimum, 1.0):
            log_envelope = min(0.0, width - peak * distance)
            log_ratio = _compute_log_term(offset, theta, counts) - log_peak - log_envelope
            if not -rng.standard_exponential() > log_ratio:
                return float(np.floor(theta) + offset)


@primitive(op.ARRAY | op.RANDOM | op.INTEGER)
def draw_count(
    rng: np.random.Generator,
    result: Floats,
    series: Floats,
    log_theta: Floats,
    minimum: Floats,
    counts: Floats,
) -> None:
    """Draw N, given the `series` from `sum_series`. A narrow distribution is inverted from n₀."""
    theta = math.exp(log_theta[0])
    if series[MODE_PROBABILITY] > 0.0:
        result[0] = _draw_by_rejection(rng, series, theta, minimum[0], counts)
        return
    n, log_probability, remainder = minimum[0], -series[LOG_SUM] - theta, rng.random()
    while remainder > math.exp(log_probability):
        remainder -= math.exp(log_probability)
        ratio = _compute_ratio(n + 1.0, theta, counts)
        if ratio < 1.0 and log_probability < -40.0:  # only rounding is left of `remainder`
            break
        n, log_probability = n + 1.0, log_probability + math.log(ratio)
    result[0] = math.nan if math.isnan(log_probability) else n
