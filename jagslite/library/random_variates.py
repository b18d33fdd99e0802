"""Random variate generators. An invalid parameter gives NaN."""

import math

import numpy as np
from numpy.random import Generator

from jagslite.ir import operation as op
from jagslite.ir.expr import primitive
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal

# Draws are clipped to these values, inside the support, where log densities are finite.
MIN_POSITIVE_DRAW, MAX_DRAW, MAX_PROBABILITY_DRAW = 1e-300, 1e300, 1.0 - 2.0**-53
_MAX_EXACT_POISSON_MEAN = 1e10  # NumPy's rejection test loses its accuracy beyond this


@jit_helper
def _draw_open_uniform(generator: Generator) -> float:
    return max(generator.random(), 2.0**-54)


@jit_helper
def _clip_to_interior(x: float, low: float, high: float) -> float:
    """Return `x`, or the nearest interior value if it has rounded onto `low` or `high`."""
    if low < x < high or x != x:
        return x
    if x <= low:
        interior = max(np.nextafter(low, math.inf), low + MIN_POSITIVE_DRAW)
    else:
        interior = min(np.nextafter(high, -math.inf), high - MIN_POSITIVE_DRAW)
    return interior if low < interior < high else low + 0.5 * (high - low)


@primitive(hull=(0, 1), partials=lambda y, x, low, high: [1.0, 0.0, 0.0])
def clip_to_interior(x: float, low: float, high: float) -> float:
    return _clip_to_interior(x, low, high)


@primitive(op.RANDOM)
def uniform(generator: Generator, low: float, high: float) -> float:
    if not low < high:
        return math.nan
    return _clip_to_interior(low + (high - low) * _draw_open_uniform(generator), low, high)


@primitive(op.RANDOM)
def normal(generator: Generator, mean: float, precision: float) -> float:
    z = draw_standard_normal(generator)
    return mean + z / math.sqrt(precision) if precision > 0.0 else math.nan


@jit_helper
def _draw_normal_tail(generator: Generator, a: float, b: float) -> float:
    """Return z - a for z standard normal in [a, b], a ≥ 0, by rejection (Robert 1995)."""
    mode_offset = 2.0 / (a + math.hypot(a, 2.0))
    rate = a + mode_offset
    negative_mass = math.expm1(-rate * (b - a))
    while True:
        excess = -math.log1p(generator.random() * negative_mass) / rate
        if not 0.5 * (excess - mode_offset) ** 2 > generator.standard_exponential():
            return excess


@primitive(op.RANDOM)
def truncated_normal(
    generator: Generator, lower: float, upper: float, mean: float, precision: float
) -> float:
    scale = 1.0 / math.sqrt(precision)
    a, b = (lower - mean) / scale, (upper - mean) / scale
    if not (a <= b and a < math.inf and b > -math.inf and precision > 0.0):
        return math.nan
    if a >= 0.0:
        return _clip_to_interior(lower + scale * _draw_normal_tail(generator, a, b), lower, upper)
    if b <= 0.0:
        return _clip_to_interior(upper - scale * _draw_normal_tail(generator, -b, -a), lower, upper)
    while True:
        if b - a > 2.5:
            z = draw_standard_normal(generator)
            is_accepted = a <= z <= b
        else:
            z = a + (b - a) * generator.random()
            is_accepted = 0.5 * z * z <= generator.standard_exponential()
        if is_accepted:
            return _clip_to_interior(mean + scale * z, lower, upper)


@jit_helper
def _draw_log_gamma(generator: Generator, shape: float) -> float:
    """Return the logarithm of a standard gamma draw, which does not underflow for small shapes."""
    if not 0.0 < shape < math.inf:
        return math.nan
    log_correction = math.log(_draw_open_uniform(generator)) / shape if shape < 1.0 else 0.0
    return math.log(draw_standard_gamma(generator, shape + (shape < 1.0))) + log_correction


@primitive(op.RANDOM, low=0.0)
def gamma(generator: Generator, shape: float, rate: float) -> float:
    if not (0.0 < shape < math.inf and rate > 0.0):
        return math.nan
    return min(max(draw_standard_gamma(generator, shape) / rate, MIN_POSITIVE_DRAW), MAX_DRAW)


@primitive(op.RANDOM)
def log_gamma(generator: Generator, shape: float) -> float:
    return _draw_log_gamma(generator, shape)


@primitive(op.RANDOM, low=0.0, high=1.0)
def beta(generator: Generator, a: float, b: float) -> float:
    if not (0.0 < a < math.inf and 0.0 < b < math.inf):
        return math.nan
    if a >= 1.0 and b >= 1.0:
        odds_against = draw_standard_gamma(generator, b) / draw_standard_gamma(generator, a)
    else:
        odds_against = math.exp(_draw_log_gamma(generator, b) - _draw_log_gamma(generator, a))
    return min(max(1.0 / (1.0 + odds_against), MIN_POSITIVE_DRAW), MAX_PROBABILITY_DRAW)


@primitive(op.RANDOM | op.INTEGER, low=0.0, high=1.0)
def bernoulli(generator: Generator, p: float) -> float:
    return 1.0 * (generator.random() < p) if 0.0 <= p <= 1.0 else math.nan


@primitive(op.RANDOM | op.INTEGER, low=0.0)
def poisson(generator: Generator, mean: float) -> float:
    if not 0.0 <= mean < math.inf:
        return math.nan
    if mean > _MAX_EXACT_POISSON_MEAN:
        z = draw_standard_normal(generator)
        # This is a Cornish-Fisher expansion, with an error of O(1/mean).
        return float(np.rint(mean + (math.sqrt(mean) * z + (z * z - 1.0) / 6.0)))
    return float(generator.poisson(mean))


@jit_helper
def _draw_success_count(generator: Generator, p: float, n: float) -> float:
    """Return a binomial draw, halving a large `n` at order statistics (Devroye 1986, X.4)."""
    if not (0.0 <= p <= 1.0 and 0.0 <= n < math.inf):
        return math.nan
    count, n = 0.0, np.rint(n)
    while n > 24.0 and 0.0 < p < 1.0:
        k = np.floor(0.5 * (n + 1.0))
        below = draw_standard_gamma(generator, k)
        median = below / (below + draw_standard_gamma(generator, n + 1.0 - k))
        if median < p:
            count, n, p = count + k, n - k, (p - median) / (1.0 - median)
        else:
            n, p = k - 1.0, p / median
    if p <= 0.0 or p >= 1.0:
        return count + (n if p >= 1.0 else 0.0)
    for _ in range(int(n)):
        count += generator.random() < p
    return count


@primitive(op.RANDOM | op.INTEGER, low=0.0)
def binomial(generator: Generator, p: float, n: float) -> float:
    return _draw_success_count(generator, p, n)


@jit_helper
def accumulate_weights(sums: Floats, weights: Floats) -> bool:
    """Write cumulative sums to `sums`. Return whether `weights` are valid and not all 0."""
    total, is_valid = 0.0, True
    for k in range(len(weights)):
        total += weights[k]
        sums[k] = total
        is_valid &= weights[k] >= 0.0
    return is_valid and 0.0 < total < math.inf


@primitive(op.ARRAY | op.RANDOM | op.INTEGER, low=1.0)
def categorical(generator: Generator, result: Floats, weights: Floats) -> None:
    total = 0.0
    for weight in weights:
        total += weight if weight >= 0.0 else math.nan
    remaining = total * generator.random()
    result[0] = math.nan
    for k in range(len(weights)):
        if weights[k] > 0.0 and 0.0 <= remaining < math.inf:
            result[0] = k + 1
            remaining -= weights[k]


@primitive(op.ARRAY | op.RANDOM | op.INTEGER, low=0.0)
def multinomial(generator: Generator, result: Floats, weights: Floats, size: Floats) -> None:
    remaining = size[0] if accumulate_weights(result, weights) or size[0] == 0.0 else math.nan
    for k in range(len(weights) - 1, -1, -1):
        result[k] = _draw_success_count(
            generator, weights[k] / result[k] if weights[k] else 0.0, remaining
        )
        remaining -= result[k]


@primitive(op.ARRAY | op.RANDOM, low=0.0, high=1.0)
def dirichlet(generator: Generator, result: Floats, alpha: Floats) -> None:
    max_log_draw, total, positive_count, may_underflow = -math.inf, 0.0, 0, False
    for shape in alpha:
        positive_count += shape > 0.0
        may_underflow |= not 1.0 <= shape < MAX_DRAW
    for k in range(len(alpha) * may_underflow):
        result[k] = _draw_log_gamma(generator, alpha[k]) if alpha[k] != 0.0 else -math.inf
        max_log_draw = max(max_log_draw, result[k])
    for k in range(len(alpha)):
        if may_underflow:
            result[k] = math.exp(result[k] - max_log_draw)
        else:
            result[k] = draw_standard_gamma(generator, alpha[k])
        total += result[k]
    for k in range(len(alpha)):
        result[k] /= total
        if result[k] < MIN_POSITIVE_DRAW and alpha[k] > 0.0:
            result[k] = MIN_POSITIVE_DRAW
        elif result[k] == 1.0 and positive_count > 1:
            result[k] = MAX_PROBABILITY_DRAW
