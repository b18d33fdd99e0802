"""Exact Pólya-Gamma draws (Polson, Scott and Windle 2013), by Devroye's alternating series.

With z = |ψ|/2, four times a PG(1, ψ) variable has a density proportional to
    exp(−z²x/2) · a(x) · Σₙ (−1)ⁿ (2n + 1) exp(−n(n + 1)d).
Up to the truncation point t, a is twice the Lévy density and d = 2/x. Beyond it,
a = π/2 · exp(−π²x/8) and d = π²x/2. The series is at most 1, so the first two factors are a
rejection envelope. Below t it is enlarged to one whose mass needs no normal integral.
"""

import math

import numpy as np

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.standard_variates import draw_standard_normal

_TRUNCATION_POINT = 0.64
_LEVY_MASS = 2 * math.erfc(1 / math.sqrt(2 * _TRUNCATION_POINT))  # of a, below t
_MIN_SERIES = 1 - 3 * math.exp(-4 / _TRUNCATION_POINT)


@jit_helper(forceinline=True)
def _draw_truncated_levy(rng: np.random.Generator) -> float:
    """Draw 1/N² below t, with N from the normal tail by Marsaglia's method."""
    while True:
        e = rng.standard_exponential()
        if _TRUNCATION_POINT * e * e <= 2.0 * rng.standard_exponential():
            return _TRUNCATION_POINT / (1.0 + _TRUNCATION_POINT * e) ** 2


@jit_helper(forceinline=True)
def _draw_inverse_gaussian(rng: np.random.Generator, mean: float) -> float:
    """Draw with shape 1 (Michael, Schucany and Haas 1976)."""
    y = mean * draw_standard_normal(rng) ** 2
    ratio = 1.0 + 0.5 * y + math.sqrt(y + 0.25 * y * y)
    return mean / ratio if rng.random() * (1.0 + ratio) < ratio else mean * ratio


@jit_helper
def _is_below_series(uniform: float, x: float) -> bool:
    """Compare `uniform` with the series at `x`, whose partial sums bound it alternately."""
    d = 2.0 / x if x <= _TRUNCATION_POINT else math.pi**2 * x / 2.0
    total, n = 1.0, 1
    while True:
        total -= (2 * n + 1) * math.exp(-n * (n + 1) * d)
        if uniform <= total:
            return True
        total += (2 * n + 3) * math.exp(-(n + 1) * (n + 2) * d)
        if uniform > total:
            return False
        n += 2


@jit_helper(forceinline=True)
def draw_polya_gamma(rng: np.random.Generator, count: int, tilt: float) -> float:
    """Draw from PG(count, tilt), as a sum of `count` draws. Returns 0 if `tilt` is not finite."""
    z = 0.5 * abs(tilt)
    if not z < 1e150:
        return 0.0
    rate, uses_levy = math.pi**2 / 8 + 0.5 * z * z, z < 1 / _TRUNCATION_POINT
    right_mass = math.pi / 2 * vector_math.exp(-rate * _TRUNCATION_POINT) / rate
    left_mass = _LEVY_MASS if uses_levy else 2.0 * vector_math.exp(-z)
    total = 0.0
    while count > 0:
        if rng.random() * (right_mass + left_mass) < right_mass:
            x = _TRUNCATION_POINT + rng.standard_exponential() / rate
        elif uses_levy:
            x = _draw_truncated_levy(rng)
            if rng.standard_exponential() < 0.5 * z * z * x:
                continue
        else:
            x = _draw_inverse_gaussian(rng, 1.0 / z)
            if x > _TRUNCATION_POINT:
                continue
        uniform = rng.random()
        if uniform <= _MIN_SERIES or _is_below_series(uniform, x):
            total += x
            count -= 1
    return 0.25 * total
