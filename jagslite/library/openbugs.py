"""OpenBUGS's geometric, trapezoidal and generalised F distributions, and its other functions."""

import itertools
import math
from dataclasses import replace

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.functions import (
    clip,
    exp,
    ilogit,
    log,
    minimum,
    require_nonnegative,
    require_positive,
    softplus,
    sqrt,
    square,
)
from jagslite.jit.pointers import Floats
from jagslite.library import fields, positive, tails
from jagslite.library.continuous import PRECISION, draw_log_odds
from jagslite.library.formulas import build_maximum, fold_constants, mask_invalid, round_up
from jagslite.library.random_variates import MIN_POSITIVE_DRAW
from jagslite.library.shapes import reshape_to_rank, squeeze_value_axes
from jagslite.library.special import log_complement
from jagslite.library.specs import (
    AT_MOST_ONE,
    POSITIVE,
    Condition,
    DistributionSpec,
    Parameter,
    SupportBound,
    declare_function,
)
from jagslite.library.transformed import EXPONENTIAL

_SYMMETRY_TOLERANCE = 1e-8


def _add_inversion_draw(spec: DistributionSpec) -> DistributionSpec:
    quantile = spec.quantile
    assert quantile is not None
    return replace(
        spec, draw=lambda allocate_ids, *values: quantile(draw_log_odds(allocate_ids), *values)
    )


def _define_geometric(first: float, meaning: str) -> DistributionSpec:
    """Return the geometric distribution on the integers from `first`."""

    def build_tail(x: Expr, upper: bool, p: Expr) -> Expr:
        trial_count = build_maximum(x + (1.0 - first), 0.0)
        return EXPONENTIAL.tail(-(trial_count * log_complement(p)), upper)

    def build_quantile(log_odds: Expr, p: Expr) -> Expr:
        # The factor keeps rounding from moving the quantile of P(X ≤ x) above x.
        trial_count = (1e-12 - 1.0) * (softplus(log_odds) * reciprocal(log_complement(p)))
        return build_maximum(round_up(trial_count), 1.0) + (first - 1.0)

    return DistributionSpec(
        f"dgeom{first:g}",
        meaning,
        (Parameter("p", "probability", POSITIVE + AT_MOST_ONE),),
        lambda x, p: log(p) + (x - first) * log_complement(p),
        support_point=None,
        tail=build_tail,
        quantile=build_quantile,
        discrete=True,
        low=first,
    )


def _invert_width(width: Expr) -> Expr:
    return reciprocal(build_maximum(width, MIN_POSITIVE_DRAW))


def _build_trapezoid_density(x: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    deficit = build_maximum((b - x) * _invert_width(b - a), (x - c) * _invert_width(d - c))
    return log(1.0 - clip(deficit, 0.0, 1.0)) - log(0.5 * (c + d - a - b))


def _build_trapezoid_tail(x: Expr, upper: bool, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    if upper:
        return _build_trapezoid_tail(-x, False, -d, -c, -b, -a)
    rise, flat, fall = clip(x, a, b) - a, clip(x, b, c) - b, clip(x, c, d) - c
    sides = square(rise) * _invert_width(b - a) - square(fall) * _invert_width(d - c)
    return log(0.5 * sides + flat + fall) - log(0.5 * (c + d - a - b))


def _build_trapezoid_quantile(log_odds: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    widths = c + d - a - b
    below, above = ilogit(log_odds) * widths, ilogit(-log_odds) * widths  # twice the areas
    rise = sqrt((b - a) * minimum(below, b - a))
    fall = (d - c) - sqrt((d - c) * minimum(above, d - c))
    return a + rise + clip(0.5 * (below - (b - a)), 0.0, c - b) + fall


def _require_increasing(*corners: Expr) -> Expr:
    steps = (require_nonnegative(b - a) for a, b in itertools.pairwise(corners))
    return sum(steps, require_positive(corners[-1] - corners[0]))


def _define_trapezoid(name: str, meaning: str, corner_names: str) -> DistributionSpec:
    """Return a trapezoidal distribution. With three `corner_names`, its top has no width."""

    def expand(corners: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return *corners[:2], *corners[-2:]

    first, last = corner_names[0], corner_names[-1]
    order = f"{' ≤ '.join(corner_names)} and {first} < {last} must hold"
    return DistributionSpec(
        name,
        meaning,
        tuple(Parameter(corner_name, "corner") for corner_name in corner_names),
        lambda x, *corners: _build_trapezoid_density(x, *expand(corners)),
        support_point=None,
        tail=lambda x, upper, *corners: _build_trapezoid_tail(x, upper, *expand(corners)),
        quantile=lambda log_odds, *corners: _build_trapezoid_quantile(log_odds, *expand(corners)),
        lower_bound=SupportBound(f"must not be below {first}", lambda *corners: corners[0]),
        upper_bound=SupportBound(f"must not exceed {last}", lambda *corners: corners[-1]),
        parameter_conditions=(Condition(order, _require_increasing),),
    )


def _define_generalized_f() -> DistributionSpec:
    density, tail, quantile = positive.F.log_density, positive.F.tail, positive.F.quantile
    assert tail is not None and quantile is not None
    return DistributionSpec(
        "dgen.f",
        "OpenBUGS's df with four parameters: (x - mu) √tau is df(n, m)",
        (*positive.F.parameters, Parameter("mu", "location"), PRECISION),
        lambda x, n, m, mu, tau: density((x - mu) * sqrt(tau), n, m) + 0.5 * log(tau),
        support_point=lambda n, m, mu, tau: mu + reciprocal(sqrt(tau)),
        tail=lambda x, upper, n, m, mu, tau: tail(
            build_maximum(x - mu, 0.0) * sqrt(tau), upper, n, m
        ),
        quantile=lambda log_odds, n, m, mu, tau: mu + quantile(log_odds, n, m) / sqrt(tau),
        lower_bound=SupportBound("must not be below the location mu", lambda n, m, mu, tau: mu),
    )


_INVERTED = (
    _define_geometric(0.0, "Geometric: failures before the first success"),
    _define_geometric(1.0, "Geometric: trials up to the first success"),
    _define_trapezoid("dtriang", "Triangular from a to c, with mode b", "abc"),
    _define_trapezoid("dtrap", "Trapezoidal from a to d, flat from b to c", "abcd"),
    _define_generalized_f(),
)

STOCHASTIC_TREND = replace(
    fields.RANDOM_WALK,
    name="drw2",
    meaning="OpenBUGS's stoch.trend: sums to 0, and its second differences are dnorm(0, tau)",
    log_density=lambda x, tau, t: fields.build_field_density(
        square(x[:, 2:] - 2.0 * x[:, 1:-1] + x[:, :-2]).sum(), max(x.shape[1] - 2, 0), tau
    ),
    draw=None,
)

DISTRIBUTIONS = (*map(_add_inversion_draw, _INVERTED), STOCHASTIC_TREND)


def _build_incomplete_gamma(a: Expr, x: Expr) -> Expr:
    return mask_invalid(require_positive(a), exp(tails.GAMMA.tail(x, False, a)))


@primitive(op.ARRAY)
def _compute_eigenvalues(result: Floats, elements: Floats) -> None:
    matrix, is_valid = np.empty((len(result), len(result))), True
    for i in range(len(result)):
        for j in range(len(result)):
            matrix[i, j] = a = elements[i * len(result) + j]
            b = elements[j * len(result) + i]
            is_valid &= abs(a) < math.inf and abs(a - b) <= _SYMMETRY_TOLERANCE * (1.0 + abs(a))
    eigenvalues = np.linalg.eigvalsh(matrix) if is_valid else np.full(len(result), math.nan)
    for i in range(len(result)):
        result[i] = eigenvalues[i]


def _build_eigenvalues(matrix: Expr) -> Expr:
    matrix = reshape_to_rank(matrix, 2, "the argument of eigen.vals")
    eigenvalues = _compute_eigenvalues(matrix.pack_vector(2), shape=matrix.shape[2:])
    return squeeze_value_axes(fold_constants(eigenvalues, matrix))


FUNCTIONS = (
    declare_function(
        "eigen.vals", "A", "The eigenvalues of a symmetric matrix, increasing", _build_eigenvalues
    ),
    declare_function(
        "gammap",
        "a, x",
        "The regularised incomplete gamma function, pgamma(x, a, 1)",
        _build_incomplete_gamma,
        elementwise=True,
    ),
)
