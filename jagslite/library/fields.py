"""Intrinsic Gaussian Markov random fields: priors on the differences between neighbours.

Their densities do not depend on the mean, so an unobserved field is constrained to sum to 0.
With weights w on pairs of neighbours, and the rank r of the matrix of the quadratic form,
    log p(x) = (r/2)·log(τ/2π) − (τ/2)·Σ w·(x[i] − x[j])²
(Rue and Held 2005, "Gaussian Markov Random Fields", chapter 3).
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive
from jagslite.ir.functions import log, require_nonnegative, require_positive, require_zero, square
from jagslite.ir.refs import ONE
from jagslite.jit.pointers import Floats
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.library import multivariate
from jagslite.library.adjacency import IntrinsicStructure, read_adjacency
from jagslite.library.continuous import PRECISION
from jagslite.library.distribution_batch import Distribution
from jagslite.library.formulas import LOG_2, LOG_2PI, absolute, full_like
from jagslite.library.matrices import logdet
from jagslite.library.reduction import define_by_reduction
from jagslite.library.specs import POSITIVE, Condition, DistributionSpec, Parameter, ShapeError

_WEIGHT_TOLERANCE = 1e-7
_SUMS_TO_ZERO = Condition("the values must sum to 0", lambda x, *_: require_zero(x.sum()))


def build_field_density(sum_of_squares: Expr, rank: int | Expr, tau: Expr) -> Expr:
    return 0.5 * rank * log(tau) - 0.5 * (tau * sum_of_squares) - 0.5 * rank * LOG_2PI


@primitive(op.ARRAY | op.RANDOM)
def _draw_centered_walk(generator: Generator, result: Floats, tau: Floats) -> None:
    position, mean = 0.0, 0.0
    for k in range(len(result)):
        position += draw_standard_normal(generator) / np.sqrt(tau[0])
        result[k] = position
        mean += position / len(result)
    for k in range(len(result)):
        result[k] -= mean


_UNIT_STEPS = Condition(
    "must rise in steps of 1",
    lambda t: require_nonnegative(1e-12 - square(t[:, 1:] - t[:, :-1] - 1.0)),
)

RANDOM_WALK = DistributionSpec(
    "drw1",
    "Random walk that sums to 0, whose steps are dnorm(0, tau)",
    (PRECISION, Parameter("t", "positions", (_UNIT_STEPS,), rank=1)),
    lambda x, tau, t: build_field_density(square(x[:, 1:] - x[:, :-1]).sum(), x.shape[1] - 1, tau),
    rank=1,
    latent_conditions=(_SUMS_TO_ZERO,),
    support_point=lambda tau, t: full_like(t, 0.0),
    draw=lambda allocate_ids, tau, t: _draw_centered_walk(allocate_ids(), tau, shape=t.shape[1:]),
)


def _read_structures(adj: Expr, weights: Expr, num: Expr) -> list[IntrinsicStructure]:
    """Return the structure of each row of `weights`."""
    adjacency, values = read_adjacency(adj, num, weights, "weights"), weights.values
    for row, k in np.argwhere(abs(values - values[:, adjacency.reverse]) > _WEIGHT_TOLERANCE)[:1]:
        raise ShapeError(
            f"the weights must be the same in both directions, but {adjacency.format_pair(k)} "
            f"have {values[row, k]:g} and {values[row, adjacency.reverse[k]]:g}"
        )
    for _, k in np.argwhere(~np.isfinite(values) & ~weights.is_symbolic)[:1]:
        raise ShapeError(f"the weight of {adjacency.format_pair(k)} is not a finite number")
    return [IntrinsicStructure(adjacency, row) for row in values]


def _build_rank(adj: Expr, weights: Expr, num: Expr, *_: Expr) -> Expr:
    """Return the rank of the precision matrix. Raises `ShapeError` for an invalid map."""
    counts = [s.count_null_dimensions() for s in _read_structures(adj, weights, num)]
    return num.wrap_operand(num.shape[1] - np.array(counts, float))


def _build_differences(x: Expr, adj: Expr, weights: Expr, num: Expr) -> tuple[Expr, Expr]:
    """Return the weight of each pair of neighbours, and its difference along the last axis."""
    _, i, j, _ = read_adjacency(adj, num, weights, "weights")
    return weights[:, i < j], x[..., i[i < j]] - x[..., j[i < j]]


def _build_car_density(x: Expr, adj: Expr, weights: Expr, num: Expr, tau: Expr) -> Expr:
    w, differences = _build_differences(x, adj, weights, num)
    return build_field_density(w.dot(square(differences)), _build_rank(adj, weights, num), tau)


def _require_positive_if_random(weights: Expr) -> Expr:
    return require_positive(weights.rearrange(lambda w: np.where(weights.is_symbolic, w, ONE)))


NEIGHBORS = Parameter("adj", "neighbours", rank=1)
NEIGHBOR_COUNTS = Parameter("num", "numbers of neighbours", rank=1)
_POSITIVE_IF_RANDOM = Condition("must be positive if they are random", _require_positive_if_random)
_MAP = NEIGHBORS, Parameter("weights", "vector", (_POSITIVE_IF_RANDOM,), rank=1), NEIGHBOR_COUNTS
_GEOBUGS_CONDITIONS = (
    Condition(
        "an area without neighbours must be 0",
        lambda x, adj, weights, num, _: require_zero(x[..., num.values[0] == 0]),
    ),
    _SUMS_TO_ZERO._replace(
        formula=lambda x, adj, weights, num, _: require_zero(x[..., num.values[0] != 0].sum())
    ),
)

CONDITIONAL_AUTOREGRESSION = DistributionSpec(
    "car.normal",
    "Intrinsic conditional autoregression that sums to 0; an area without neighbours is 0",
    (*_MAP, PRECISION),
    _build_car_density,
    rank=1,
    validate_shapes=_build_rank,
    latent_conditions=_GEOBUGS_CONDITIONS,
    support_point=lambda adj, weights, num, *_: full_like(num, 0.0),
)


def _build_laplace_density(x: Expr, adj: Expr, weights: Expr, num: Expr, tau: Expr) -> Expr:
    w, differences = _build_differences(x, adj, weights, num)
    return _build_rank(adj, weights, num) * (log(tau) - LOG_2) - tau * w.dot(absolute(differences))


LAPLACE_AUTOREGRESSION = replace(
    CONDITIONAL_AUTOREGRESSION,
    name="car.l1",
    meaning="`car.normal` with absolute differences: exp(-tau sum(w abs(x[i] - x[j])))",
    parameters=(
        NEIGHBORS,
        Parameter("weights", "vector", POSITIVE, rank=1),
        NEIGHBOR_COUNTS,
        Parameter("tau", "rate", POSITIVE),
    ),
    log_density=_build_laplace_density,
)


def _build_multivariate_density(x: Expr, adj: Expr, weights: Expr, num: Expr, omega: Expr) -> Expr:
    w, differences = _build_differences(x, adj, weights, num)
    size = omega.shape[1]
    diagonal, (i, j) = np.arange(size), np.triu_indices(size, 1)
    form = 0.5 * omega[:, diagonal, diagonal].dot(w[:, None].dot(square(differences)))
    form += omega[:, i, j].dot(w[:, None].dot(differences[:, i] * differences[:, j]))
    return _build_rank(adj, weights, num) * (0.5 * (logdet(omega) - size * LOG_2PI)) - form


MULTIVARIATE_AUTOREGRESSION = replace(
    CONDITIONAL_AUTOREGRESSION,
    name="mv.car",
    meaning="`car.normal` for a matrix of variables by areas, each of whose rows sums to 0",
    parameters=(*_MAP, multivariate.NORMAL.parameters[1]),
    log_density=_build_multivariate_density,
    rank=2,
    get_value_shape=lambda adj, weights, num, omega: (omega.shape[1], num.shape[1]),
    support_point=lambda adj, weights, num, omega: num.wrap_operand(
        np.zeros((1, omega.shape[1], num.shape[1]))
    ),
)


def _build_nimble_density(
    x: Expr, adj: Expr, weights: Expr, num: Expr, tau: Expr, c: Expr, zero_mean: Expr
) -> Expr:
    w, differences = _build_differences(x, adj, weights, num)
    return build_field_density(w.dot(square(differences)), float(num.shape[1]) - c, tau)


def _complete_nimble_arguments(
    adj: Expr, weights: Expr, num: Expr, tau: Expr, *options: Expr
) -> tuple[Expr, ...]:
    """Add the omitted arguments. A `c` of -1 also stands for its default."""
    defaults = (num.wrap_operand(np.array([value])) for value in (-1.0, 0.0)[len(options) :])
    c, zero_mean = *options, *defaults
    if not np.isin(c.values, np.arange(-1, num.shape[1] + 1)).all():
        raise ShapeError(f"c must be a whole number from the data, from 0 to {num.shape[1]}")
    if set(zero_mean.values.tolist()) not in ({0.0}, {1.0}):
        raise ShapeError("zero_mean must be 0 or 1 from the data, and the same in each iteration")
    component_counts = [s.component_count for s in _read_structures(adj, weights, num)]
    c = c.wrap_operand(np.where(c.values < 0, component_counts, c.values))
    return adj, weights, num, tau, c, zero_mean


_NIMBLE_CANONICAL = replace(
    CONDITIONAL_AUTOREGRESSION,
    name="dcar_normal",
    parameters=(
        *_MAP,
        PRECISION,
        Parameter("c", "rank deficiency"),
        Parameter("zero_mean", "flag"),
    ),
    log_density=_build_nimble_density,
    latent_conditions=(
        _SUMS_TO_ZERO._replace(formula=lambda x, *rest: require_zero(rest[-1] * x.sum())),
    ),
)
NIMBLE_AUTOREGRESSION = define_by_reduction(
    "dcar_normal",
    "NIMBLE's `car.normal`, whose rank is less by c, and which sums to 0 only if zero_mean is 1",
    _NIMBLE_CANONICAL.parameters,
    _NIMBLE_CANONICAL,
    _complete_nimble_arguments,
    argument_counts=(4, 6),
)


def list_flat_directions(distribution: Distribution) -> list[Floats]:
    """Return, for each row of the weights, directions in which a field's density is constant.

    They are the rows of a matrix with a column for each area, and they satisfy the constraints.
    The list is empty unless `distribution` is an intrinsic conditional autoregression.
    """
    name = distribution.spec.name
    if name not in _AUTOREGRESSION_NAMES:
        return []
    adj, weights, num, *_, last = distribution.arguments
    is_nimble, bases = name == NIMBLE_AUTOREGRESSION.name, []
    for structure in _read_structures(adj, weights, num):
        basis = structure.list_null_vectors() * (is_nimble | (num.values[0] != 0))
        basis = basis[basis.any(axis=1)]
        if len(basis) and (not is_nimble or last.values[0]):
            sums = basis.sum(axis=1)
            basis = basis[1:] - np.outer(sums[1:] / sums[0], basis[0])
        bases.append(basis)
    return bases


AUTOREGRESSIONS = (
    *(CONDITIONAL_AUTOREGRESSION, LAPLACE_AUTOREGRESSION),
    *(MULTIVARIATE_AUTOREGRESSION, NIMBLE_AUTOREGRESSION),
)
_AUTOREGRESSION_NAMES = frozenset(spec.name for spec in AUTOREGRESSIONS)
