"""The von Mises distribution of an angle."""

import math

from numpy.random import Generator

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, primitive
from jagslite.ir.functions import floor, log, require_nonnegative, square
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.library.elementwise import bessel_i, sin
from jagslite.library.formulas import LOG_2PI, full_like
from jagslite.library.specs import NONNEGATIVE, Condition, DistributionSpec, Parameter


def _wrap_angle(x: Expr) -> Expr:
    return x - math.tau * floor(x * (1.0 / math.tau))


def _require_if_latent(x: Expr, slack: Expr) -> Expr:
    return apply_piecewise(x.is_symbolic, require_nonnegative, lambda x: full_like(x, 0.0), slack)


@primitive(op.RANDOM)
def _draw_deviation(generator: Generator, kappa: float) -> float:
    """Draw from dvonmises(0, `kappa`) on [-π, π] by rejection, using |sin(x/2)| ≥ |x|/π."""
    if not 0.0 <= kappa < math.inf:
        return math.nan
    while True:
        if kappa < 1.0:
            z, x = 0.0, math.pi * (2.0 * generator.random() - 1.0)
        else:
            z = draw_standard_normal(generator)
            x = 0.5 * math.pi * z / math.sqrt(kappa)
        log_ratio = 0.5 * z * z - 2.0 * (kappa * math.sin(0.5 * x) ** 2)
        if abs(x) <= math.pi and generator.standard_exponential() >= -log_ratio:
            return x


VON_MISES = DistributionSpec(
    "dvonmises",
    "Von Mises: an angle in radians, with density proportional to exp(kappa cos(x - mu)); "
    "in [0, 2π] unless it is observed",
    (Parameter("mu", "mean direction"), Parameter("kappa", "concentration", NONNEGATIVE)),
    lambda x, mu, kappa: (
        -2.0 * (kappa * square(sin(0.5 * (x - mu)))) - log(bessel_i(kappa, 0.0, 1.0)) - LOG_2PI
    ),
    latent_conditions=(
        Condition("the value must not be negative", lambda x, *_: _require_if_latent(x, x)),
        Condition(
            "the value must not exceed 2π", lambda x, *_: _require_if_latent(x, math.tau - x)
        ),
    ),
    support_point=lambda mu, kappa: _wrap_angle(mu),
    draw=lambda allocate_ids, mu, kappa: _wrap_angle(mu + _draw_deviation(allocate_ids(), kappa)),
)
