"""Distributions that an increasing map takes to a standard one: P(X ≤ x) = G(z(x)).

The map z is a composition of bijectors. The log density is log G'(z) plus their log derivatives,
the tails are those of G, and quantiles and draws invert the bijectors. Every step works with
logarithms, so that neither tail loses precision.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Operand, apply_piecewise, primitive, reciprocal
from jagslite.ir.functions import exp, ilogit, log, require_positive, softplus
from jagslite.jit import vector_math
from jagslite.library import random_variates
from jagslite.library.continuous import build_logistic_tail, build_normal_tail, draw_log_odds
from jagslite.library.elementwise import arcsinh, arctan, sin, sinh
from jagslite.library.formulas import LOG_2, build_maximum, full_like, identity
from jagslite.library.special import log1mexp, log_icloglog, log_standard_normal, normal_quantile
from jagslite.library.specs import Condition, DistributionSpec, Parameter, StreamIdAllocator

POSITIVE_VALUE = (Condition("the value must be positive", lambda x, *_: require_positive(x)),)
_HALF_PI = 0.5 * math.pi


class Bijector(NamedTuple):
    """An increasing function, with the logarithm of its derivative and its inverse."""

    forward: Callable[[Expr], Expr]
    log_derivative: Callable[[Expr], Operand]
    inverse: Callable[[Expr], Expr]


class StandardDistribution(NamedTuple):
    """The formulas of `DistributionSpec`, for a distribution without parameters."""

    log_density: Callable[[Expr], Expr]
    tail: Callable[[Expr, bool], Expr]
    quantile: Callable[[Expr], Expr]


@primitive(op.INCREASING, partials=lambda y, x: [exp(-softplus(-x) - y)])
def log_softplus(x: float) -> float:
    """Return log(log(1 + e^x))."""
    return x if x < -40.0 else vector_math.log(vector_math.softplus(x))


def _build_log_expm1_exp(u: Expr) -> Expr:
    """Return log(exp(e^u) - 1), the inverse of `log_softplus`."""
    return exp(u) + log_icloglog(u)


LOG = Bijector(log, lambda x: -log(x), exp)
SINH = Bijector(sinh, lambda u: u + softplus(-2.0 * u) - LOG_2, arcsinh)
# From log y to log(e^y - 1), and from log y to log(log(1 + y)).
EXPM1 = Bijector(_build_log_expm1_exp, lambda u: u - log_icloglog(u), log_softplus)
LOG1P = Bijector(log_softplus, lambda u: -softplus(-u) - log_softplus(u), _build_log_expm1_exp)


def make_shift(offset: Expr) -> Bijector:
    return Bijector(lambda u: u + offset, lambda u: 0.0, lambda z: z - offset)


def make_scale(factor: Expr) -> Bijector:
    return Bijector(lambda u: factor * u, lambda u: log(factor), lambda z: z * reciprocal(factor))


def make_threshold(threshold: Expr) -> Bijector:
    """Return x - `threshold`, which is 0 below the threshold."""
    return make_shift(-threshold)._replace(forward=lambda x: build_maximum(x - threshold, 0.0))


def reflect_bijector(bijector: Bijector) -> Bijector:
    """Return -f(-u) for the `bijector` f."""
    return Bijector(
        lambda u: -bijector.forward(-u),
        lambda u: bijector.log_derivative(-u),
        lambda z: -bijector.inverse(-z),
    )


NORMAL = StandardDistribution(log_standard_normal, build_normal_tail, normal_quantile)
LOGISTIC = StandardDistribution(lambda z: z - 2.0 * softplus(z), build_logistic_tail, identity)
EXPONENTIAL = StandardDistribution(
    Expr.__neg__, lambda z, upper: -z if upper else log1mexp(-z), softplus
)
# z is the logarithm of the cumulative hazard: P(Z > z) = exp(-e^z).
MINIMUM_GUMBEL = StandardDistribution(
    lambda z: z - exp(z), lambda z, upper: -exp(z) if upper else log_icloglog(z), log_softplus
)
MAXIMUM_GUMBEL = StandardDistribution(
    lambda z: MINIMUM_GUMBEL.log_density(-z),
    lambda z, upper: MINIMUM_GUMBEL.tail(-z, not upper),
    lambda log_odds: -MINIMUM_GUMBEL.quantile(-log_odds),
)
# The logarithm of a standard half-Cauchy variable.
HYPERBOLIC_SECANT = StandardDistribution(
    lambda z: z - softplus(2.0 * z) - math.log(_HALF_PI),
    lambda z, upper: log(arctan(exp(-z if upper else z)) * (1.0 / _HALF_PI)),
    lambda log_odds: log(sin(_HALF_PI * ilogit(log_odds))) - log(sin(_HALF_PI * ilogit(-log_odds))),
)


def define_transformed(
    name: str,
    meaning: str,
    parameters: tuple[Parameter, ...],
    standard: StandardDistribution,
    build_bijectors: Callable[..., Sequence[Bijector]],
    *,
    low: float = 0.0,
    includes_zero: bool = False,
    **options: Any,
) -> DistributionSpec:
    """Return the distribution that `build_bijectors(*parameters)`, in order, maps to `standard`.

    `includes_zero` states that the density has a positive limit at 0 for all parameters. Otherwise,
    if `low` is 0, a value must be positive. `options` are further fields of the specification.
    """

    def build_log_density(x: Expr, *arguments: Expr) -> Expr:
        if includes_zero:
            x = apply_piecewise(
                x.values == 0,
                lambda x: full_like(x, random_variates.MIN_POSITIVE_DRAW),
                identity,
                x,
            )
        log_jacobian: Operand = 0.0
        for bijector in build_bijectors(*arguments):
            log_jacobian = log_jacobian + bijector.log_derivative(x)
            x = bijector.forward(x)
        return standard.log_density(x) + log_jacobian

    def build_tail(x: Expr, upper: bool, *arguments: Expr) -> Expr:
        for bijector in build_bijectors(*arguments):
            x = bijector.forward(x)
        return standard.tail(x, upper)

    def build_quantile(log_odds: Expr, *arguments: Expr) -> Expr:
        x = standard.quantile(log_odds)
        for bijector in reversed(build_bijectors(*arguments)):
            x = bijector.inverse(x)
        return x

    def build_draw(allocate_ids: StreamIdAllocator, *arguments: Expr) -> Expr:
        x = build_quantile(draw_log_odds(allocate_ids), *arguments)
        return random_variates.clip_to_interior(x, low, math.inf)

    if low == 0.0 and not includes_zero:
        options["value_conditions"] = POSITIVE_VALUE
    return DistributionSpec(
        name,
        meaning,
        parameters,
        build_log_density,
        support_point=None,
        draw=build_draw,
        tail=build_tail,
        quantile=build_quantile,
        low=low,
        **options,
    )
