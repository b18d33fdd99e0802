"""First-passage times of Brownian motion with drift, at one boundary and between two.

With unit separation, no drift and start w, the density of reaching the lower boundary first at time
u has two series (Navarro and Fuss 2009), one for small u and one for large u:

    f(u, w) = (2πu³)^(-1/2) Σ (w + 2k) exp(-(w + 2k)²/2u),  over all integers k
            = π Σ k exp(-k²π²u/2) sin(kπw),                 over k ≥ 1.

A drift v multiplies it by exp(-vw - v²u/2).
"""

import math
from dataclasses import replace

from numpy.random import Generator

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.functions import less, log, require_positive, square
from jagslite.jit.compilation import jit_helper
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.library.derived import derive_density_functions
from jagslite.library.formulas import LOG_2PI, absolute, identity
from jagslite.library.incomplete import log_add, log_indicator
from jagslite.library.special import log_mills_ratio, scalar_log1mexp, scalar_log_phi
from jagslite.library.specs import NONNEGATIVE, POSITIVE, Condition, DistributionSpec, Parameter
from jagslite.library.tails import TailFunctions
from jagslite.library.transformed import POSITIVE_VALUE

# On its side of this time, the omitted terms of each series are below 1e-19 of the first.
_MAX_SMALL_TIME, _MAX_REFLECTION, _MAX_FREQUENCY = 0.4, 3, 4


@jit_helper
def _draw_passage_time(generator: Generator, inverse_mean: float, shape: float) -> float:
    """Return an inverse Gaussian draw (Michael, Schucany and Haas 1976). The mean may be ∞."""
    y = draw_standard_normal(generator) ** 2 / (2.0 * shape)
    inverse_root = inverse_mean + y + math.sqrt(y * (y + 2.0 * inverse_mean))
    if generator.random() * (inverse_root + inverse_mean) <= inverse_root:
        return 1.0 / inverse_root
    return inverse_root / inverse_mean / inverse_mean


@primitive(op.RANDOM, low=0.0)
def _draw_inverse_gaussian(generator: Generator, mu: float, lam: float) -> float:
    return _draw_passage_time(generator, 1.0 / mu, lam)


@jit_helper
def _log_inverse_gaussian_tail(x: float, upper: bool, mu: float, lam: float) -> float:
    """P(X ≤ x) = Φ(a) + exp(2λ/μ) Φ(-b), with a and b equal to √(λ/x) (x/μ ∓ 1)."""
    if x <= 0.0:
        return log_indicator(upper)
    a, b = math.sqrt(lam / x) * (x / mu - 1.0), math.sqrt(lam / x) * (x / mu + 1.0)
    reflection = log_mills_ratio(b) - 0.5 * (a * a + LOG_2PI)
    if not upper:
        return log_add(scalar_log_phi(a), reflection)
    direct = scalar_log_phi(-a)
    log_ratio = log_mills_ratio(b) - log_mills_ratio(a) if a > 0.0 else reflection - direct
    return direct + scalar_log1mexp(log_ratio)


_INVERSE_GAUSSIAN_TAILS = TailFunctions(_log_inverse_gaussian_tail)

INVERSE_GAUSSIAN = DistributionSpec(
    "dinv.gauss",
    "Inverse Gaussian with mean mu and variance mu³/lambda",
    (Parameter("mu", "mean", POSITIVE), Parameter("lambda", "shape", POSITIVE)),
    lambda x, mu, lam: (
        0.5 * (log(lam) - LOG_2PI)
        - 1.5 * log(x)
        - (0.5 * lam) * (square(x * reciprocal(mu) - 1.0) * reciprocal(x))
    ),
    low=0.0,
    value_conditions=POSITIVE_VALUE,
    support_point=identity,
    draw=lambda allocate_ids, mu, lam: _draw_inverse_gaussian(allocate_ids(), mu, lam),
    tail=_INVERSE_GAUSSIAN_TAILS.tail,
    quantile=_INVERSE_GAUSSIAN_TAILS.quantile,
)


@jit_helper
def _log_direct_passage(u: float, w: float) -> float:
    """Return the term k = 0 of the small-time series: the density without an upper boundary."""
    return math.log(w) - 0.5 * (LOG_2PI + w * w / u) - 1.5 * math.log(u)


@jit_helper
def _sum_passage_series(u: float, w: float) -> tuple[float, float, float]:
    """Return log f(u, w), and its partial derivatives in `u` and `w`."""
    if not (u > 0.0 and 0.0 < w < 1.0):
        return -math.inf, 0.0, 0.0
    total, time_partial, start_partial = 0.0, 0.0, 0.0
    if u < _MAX_SMALL_TIME:
        for k in range(-_MAX_REFLECTION, _MAX_REFLECTION + 1):
            r, weight = w + 2.0 * k, math.exp(-2.0 * k * (k + w) / u)
            total += r * weight
            time_partial += r * weight * (0.5 * r * r / u - 1.5) / u
            start_partial += weight * (1.0 - r * r / u)
        log_scale = _log_direct_passage(u, w) - math.log(w)
    else:
        for k in range(1, _MAX_FREQUENCY + 1):
            frequency = k * math.pi
            weight = frequency * math.exp(-0.5 * (k * k - 1) * math.pi**2 * u)
            term = weight * math.sin(frequency * w)
            total += term
            time_partial -= 0.5 * frequency**2 * term
            start_partial += frequency * weight * math.cos(frequency * w)
        log_scale = -0.5 * math.pi**2 * u
    return log_scale + math.log(total), time_partial / total, start_partial / total


@primitive()
def _passage_time_partial(u: float, w: float) -> float:
    return _sum_passage_series(u, w)[1]


@primitive()
def _passage_start_partial(u: float, w: float) -> float:
    return _sum_passage_series(u, w)[2]


@primitive(partials=lambda y, u, w: [_passage_time_partial(u, w), _passage_start_partial(u, w)])
def _log_passage_density(u: float, w: float) -> float:
    return _sum_passage_series(u, w)[0]


def _build_wiener_density(x: Expr, alpha: Expr, tau: Expr, beta: Expr, delta: Expr) -> Expr:
    is_upper = less(0.0, x)  # the upper boundary is the lower one of the mirrored process
    sign, time = 1.0 - 2.0 * is_upper, absolute(x) - tau
    start = is_upper + sign * beta
    return (
        _log_passage_density(time * reciprocal(square(alpha)), start)
        - 2.0 * log(alpha)
        - (alpha * delta) * (sign * start)
        - 0.5 * (square(delta) * time)
    )


@primitive(op.RANDOM)
def _draw_wiener(generator: Generator, alpha: float, tau: float, w: float, delta: float) -> float:
    """Draw the boundary, and then the time by rejection from that without the other boundary.

    The expected number of proposals is at most 2.
    """
    v = abs(alpha * delta)
    if not (0.0 < w < 1.0 and v < 1e150):
        return math.nan
    sign, w = (1.0, 1.0 - w) if delta > 0.0 else (-1.0, w)  # the drift is now towards 0
    probability = math.expm1(-2.0 * v * (1.0 - w)) / math.expm1(-2.0 * v) if v > 1e-20 else 1.0 - w
    if generator.random() >= probability:
        sign, w = -sign, 1.0 - w
    if not 0.0 < w < 1.0:  # the start has rounded onto a boundary
        return math.nan
    while True:
        u = _draw_passage_time(generator, v / w, w * w)
        log_ratio = _sum_passage_series(u, w)[0] - _log_direct_passage(u, w)
        if not generator.standard_exponential() < -log_ratio:
            return sign * (tau + alpha * alpha * u)


_BELOW_ONE = Condition("must be below 1", lambda beta: require_positive(1.0 - beta))

WIENER = DistributionSpec(
    "dwiener",
    "Response time of a diffusion from beta alpha to 0 or alpha, with drift delta, plus tau; "
    "negative at the boundary 0",
    (
        Parameter("alpha", "boundary separation", POSITIVE),
        Parameter("tau", "non-decision time", NONNEGATIVE),
        Parameter("beta", "relative start", (*POSITIVE, _BELOW_ONE)),
        Parameter("delta", "drift"),
    ),
    _build_wiener_density,
    value_conditions=(
        Condition(
            "the value must exceed tau in magnitude",
            lambda x, alpha, tau, *_: require_positive(absolute(x) - tau),
        ),
    ),
    support_point=lambda alpha, tau, *_: tau + 0.25 * square(alpha),
    draw=lambda allocate_ids, *parameters: _draw_wiener(allocate_ids(), *parameters),
)

_LOG_DENSITY, _DENSITY = derive_density_functions(WIENER)
FUNCTIONS = (
    replace(_DENSITY, meaning="The density of dwiener"),
    replace(_LOG_DENSITY, name="dlogwiener", meaning="The log density of dwiener"),
)
