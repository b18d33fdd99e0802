"""The proper conditional autoregression, x ~ N(μ, Q⁻¹) with Q = τ·M⁻¹(I − γC) for a diagonal M.

With the eigenvalues λ of M^(−1/2)·C·M^(1/2), which are computed once,
    log det Q = n·log τ − Σ log M[i] + Σ log(1 − γ·λ[i]),
so Q is positive definite for 1/min λ < γ < 1/max λ (Cressie 1993, "Statistics for Spatial Data").
"""

from typing import NamedTuple

import numpy as np

from jagslite.ir.expr import Expr
from jagslite.ir.functions import log, require_positive, square
from jagslite.ir.refs import ZERO
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import matrices
from jagslite.library.adjacency import compute_eigenvalues, read_adjacency
from jagslite.library.continuous import PRECISION
from jagslite.library.fields import NEIGHBOR_COUNTS, NEIGHBORS
from jagslite.library.formulas import LOG_2PI, identity
from jagslite.library.reduction import define_by_reduction
from jagslite.library.shapes import reshape_to_rank
from jagslite.library.special import log1p
from jagslite.library.specs import (
    Condition,
    DistributionSpec,
    FunctionSpec,
    Parameter,
    ShapeError,
    StreamIdAllocator,
    declare_function,
)

_SYMMETRY_TOLERANCE = 0.01  # relative; C and M are often recorded to three decimals


class _Structure(NamedTuple):
    """M⁻¹C has `weights` at the pairs of areas `first` and `second`, and at their transposes."""

    first: Ints
    second: Ints
    weights: Floats
    variances: Floats
    eigenvalues: Floats


def _read_structure(c: Expr, adj: Expr, num: Expr, m: Expr) -> _Structure:
    adjacency = read_adjacency(adj, num, c, "C")
    if m.shape[1] != adjacency.area_count:
        raise ShapeError(f"M has {m.shape[1]} elements, but num has {adjacency.area_count}")
    for name, x in ("C", c), ("M", m):
        if x.is_symbolic.any() or (x.refs != x.refs[:1]).any():
            raise ShapeError(f"{name} must come from the data, and be the same in each iteration")
        for k in np.flatnonzero(~np.isfinite(x.values[0]))[:1]:
            raise ShapeError(f"{name} must be finite, but element {k + 1} is {x.values[0, k]:g}")
    variances, i, j = m.values[0], adjacency.first, adjacency.second
    for k in np.flatnonzero(variances <= 0)[:1]:
        raise ShapeError(f"M must be positive, but element {k + 1} is {variances[k]:g}")
    forward = c.values[0] / variances[i]
    backward = forward[adjacency.reverse]
    for k in np.flatnonzero(abs(forward - backward) > _SYMMETRY_TOLERANCE * abs(forward))[:1]:
        raise ShapeError(
            f"C[i, j] / M[i] must equal C[j, i] / M[j], but for {adjacency.format_pair(k)} "
            f"they are {forward[k]:.4g} and {backward[k]:.4g}"
        )
    weights = 0.5 * (forward + backward)
    symmetric = adjacency.build_matrix(weights * np.sqrt(variances[i] * variances[j]))
    return _Structure(i[i < j], j[i < j], weights[i < j], variances, compute_eigenvalues(symmetric))


def _validate_shapes(mu: Expr, c: Expr, adj: Expr, num: Expr, m: Expr, *_: Expr) -> None:
    _read_structure(c, adj, num, m)
    if mu.shape[1] != num.shape[1]:
        raise ShapeError(f"mu has {mu.shape[1]} elements, but num has {num.shape[1]}")


def _build_density(
    x: Expr, mu: Expr, c: Expr, adj: Expr, num: Expr, m: Expr, tau: Expr, gamma: Expr
) -> Expr:
    i, j, weights, variances, eigenvalues = _read_structure(c, adj, num, m)
    r, n = x - mu, len(variances)
    constant = float(np.log(variances).sum() + n * LOG_2PI)
    log_determinant = float(n) * log(tau) + log1p(gamma[:, None] * -eigenvalues).sum()
    squares, products = square(r).dot(1.0 / variances), (r[:, i] * r[:, j]).dot(weights)
    return 0.5 * (log_determinant - constant) - 0.5 * (tau * squares) + (tau * gamma) * products


def _draw(
    allocate_ids: StreamIdAllocator,
    mu: Expr, c: Expr, adj: Expr, num: Expr, m: Expr, tau: Expr, gamma: Expr,
) -> Expr:  # fmt: skip
    i, j, weights, variances, _ = _read_structure(c, adj, num, m)
    n, off_diagonal = len(variances), (tau * gamma)[:, None] * -weights
    precision = np.full((off_diagonal.shape[0], n, n), ZERO)
    precision[:, i, j] = precision[:, j, i] = off_diagonal.refs
    precision[:, np.arange(n), np.arange(n)] = (tau[:, None] * (1.0 / variances)).refs
    return mu + matrices.draw_normal_noise(allocate_ids(), Expr(mu.dag, precision))


def _require_definite(
    mu: Expr, c: Expr, adj: Expr, num: Expr, m: Expr, tau: Expr, gamma: Expr
) -> Expr:
    extremes = _read_structure(c, adj, num, m).eigenvalues[[0, -1]]
    return require_positive(1.0 - gamma[:, None] * extremes)


def _sort_arguments(*arguments: Expr) -> tuple[Expr, ...]:
    """Accept MultiBUGS's order too, which starts (adj, C, num, mu), so the third sums to len(C)."""
    first, c, third, fourth, *rest = arguments
    is_multibugs_order = (third.values.sum(axis=1) == c.shape[1]).all()
    return (fourth, c, first, third, *rest) if is_multibugs_order else arguments


_CANONICAL = DistributionSpec(
    "car.proper",
    "Proper conditional autoregression, with precision tau inverse(diag(M)) (I - gamma C)",
    (
        Parameter("mu", "mean", rank=1),
        Parameter("C", "weights", rank=1),
        NEIGHBORS,
        NEIGHBOR_COUNTS,
        Parameter("M", "conditional variances", rank=1),
        PRECISION,
        Parameter("gamma", "dependence"),
    ),
    _build_density,
    rank=1,
    validate_shapes=_validate_shapes,
    parameter_conditions=(
        Condition(
            "gamma must lie between min.bound and max.bound", _require_definite, implied=True
        ),
    ),
    support_point=identity,
    draw=_draw,
)
PROPER_AUTOREGRESSION = define_by_reduction(
    _CANONICAL.name,
    _CANONICAL.meaning,
    _CANONICAL.parameters,
    _CANONICAL,
    _sort_arguments,
    aliases=("dcar_proper",),
)


def _declare_bound(name: str, alias: str, meaning: str, index: int) -> FunctionSpec:
    def build_bound(*arguments: Expr) -> Expr:
        vectors = [reshape_to_rank(x, 1, f"each argument of {name}") for x in arguments]
        return vectors[0].wrap_operand(1.0 / _read_structure(*vectors).eigenvalues[[index]])

    return declare_function(name, "C, adj, num, M", meaning, build_bound, alias)


DISTRIBUTIONS = (PROPER_AUTOREGRESSION,)
FUNCTIONS = (
    _declare_bound("min.bound", "carMinBound", "The lower limit of gamma in `car.proper`", 0),
    _declare_bound("max.bound", "carMaxBound", "The upper limit of gamma in `car.proper`", -1),
)
