"""The expected value of a univariate distribution, as nodes of the expression graph."""

from collections.abc import Callable

import numpy as np

from jagslite.ir.expr import Expr
from jagslite.ir.functions import exp, log
from jagslite.library import Distribution
from jagslite.library.special import lgamma

_QUADRATURE_POINT_COUNT = 20
_MAX_SUPPORT_SIZE = 200
_COUNT_TERM_COUNT = 256

# Their first parameter is the mean or, for `dt`, the location, since the mean may not exist.
MEAN_PARAMETERIZED_NAMES = frozenset(
    ["dnorm", "dt", "dlogis", "ddexp", "dvonmises", "dinv.gauss", "dbern", "dpois", "dgampois"]
)
_MEANS_BY_NAME: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(MEAN_PARAMETERIZED_NAMES, lambda mean, *_: mean),
    "dbin": lambda p, n: p * n,
    "dbetabin": lambda a, b, n: n * a / (a + b),
    "dnegbin": lambda p, r: r * (1.0 - p) / p,
    "dbeta": lambda a, b: a / (a + b),
    "dunif": lambda a, b: (a + b) * 0.5,
    "dexp": lambda rate: 1.0 / rate,
    "dgamma": lambda shape, rate: shape / rate,
    "dlnorm": lambda mu, tau: exp(mu + 0.5 / tau),
    "dweib": lambda v, rate: exp(lgamma(1.0 + 1.0 / v) - log(rate) / v),
    "dnormmix": lambda mu, tau, p: mu.dot(p) / p.sum(),
}


def find_finite_support(distribution: Distribution) -> range | None:
    """Return a short range of integers that holds every value of `distribution`, if any."""
    spec = distribution.spec
    if not spec.discrete:
        return None
    low, high = (distribution.dag.get_bounds(x.refs) for x in distribution.build_support_bounds())
    first, last = low[0].min(), high[1].max()
    return range(int(first), int(last) + 1) if last - first < _MAX_SUPPORT_SIZE else None


def build_probability(distribution: Distribution, value: int) -> Expr:
    """Return the probability that the discrete `distribution` gives to `value`."""
    constant = distribution.parameters[0].wrap_operand(np.array([float(value)]))
    return exp(distribution.log_density(constant))


def build_mean(distribution: Distribution) -> Expr | None:
    """Return the mean of each distribution in the batch, or None if it cannot be computed.

    Without a closed form, it is a sum over a finite support, or the integral of the quantile
    function, E[X] = ∫ Q(Φ(z)) φ(z) dz. That uses Gauss-Hermite quadrature for a continuous X, and
    the midpoint rule in Φ(z) for a count.
    """
    spec = distribution.spec
    is_truncated = distribution.lower is not None or distribution.upper is not None
    if spec.name in _MEANS_BY_NAME and not is_truncated:
        return _MEANS_BY_NAME[spec.name](*distribution.arguments)
    if not distribution.parameters:
        return None
    zero = distribution.parameters[0].wrap_operand(np.zeros(1))
    if support := find_finite_support(distribution):
        return sum((build_probability(distribution, k) * float(k) for k in support), zero)
    if spec.quantile is None:
        return None
    from scipy.special import ndtr

    if spec.discrete:
        probabilities = (np.arange(_COUNT_TERM_COUNT) + 0.5) / _COUNT_TERM_COUNT
        weights = np.ones(_COUNT_TERM_COUNT)
    else:
        scores, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_POINT_COUNT)
        probabilities = ndtr(scores)
    quantiles = (distribution.build_truncated_quantile(zero + p) for p in probabilities)
    return sum((q * w for q, w in zip(quantiles, weights / weights.sum(), strict=True)), zero)
