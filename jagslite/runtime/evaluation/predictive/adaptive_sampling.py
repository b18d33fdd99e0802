"""A cheap substitute for a refit, for a costly model with few parameters, all continuous.

    p(y_A | y_T) = ∫ p(θ, y_T, y_A) dθ / ∫ p(θ, y_T) dθ

Both integrals are estimated by importance sampling in unconstrained coordinates, from a mixture of
multivariate t distributions. The first has the moments of the posterior, and each later one those
of the weighted draws without A (adaptive multiple importance sampling; Cornuet, Marin, Mira and
Robert, 2012). The estimate is used only if both sets of weights have a large effective size.
"""

import math

import numpy as np
from scipy.special import logsumexp, softmax

from jagslite.ir.expr import Expr, stack
from jagslite.ir.functions import simplify_logs
from jagslite.ir.refs import ABSENT
from jagslite.jit.pointers import Floats
from jagslite.runtime.evaluation.predictive.coordinates import build_coordinates
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.terms import ModelTerms, NodeKind

_MAX_DIMENSION, _DEGREES_OF_FREEDOM = 16, 5.0
_ROUND_SIZE, _MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 600, 3, 8
_MIN_EFFECTIVE_SIZE = 200


def estimate_score(
    terms: ModelTerms, held_out: list[int], draws: DrawTable, rng: np.random.Generator
) -> float | None:
    """Return the log density of the terms `held_out` given the others, or None on failure."""
    dag, x = terms.dag, terms.variables
    is_continuous = np.isin(terms.kinds, [NodeKind.CONTINUOUS, NodeKind.SIMPLEX])
    if not (
        is_continuous.all() and 0 < len(x) <= _MAX_DIMENSION and np.isin(x, draws.variables).all()
    ):
        return None
    table = build_coordinates(terms, is_continuous)
    free = x[table.variables[x] != ABSENT]
    free = free[np.argsort(table.variables[free])]
    training = np.append(np.delete(terms.refs, held_out), table.log_jacobians[x])
    parts = stack([Expr(dag, training).sum(), Expr(dag, terms.refs[held_out]).sum()])
    first_new_node = len(dag)
    parts = simplify_logs(Expr(dag, dag.substitute(parts.refs, x, table.values[x])), first_new_node)
    points = draws.evaluate_rows(Expr(dag, table.inverses[free]))
    weights = np.full(len(points), 1 / len(points))
    proposals, samples, values = list[tuple[Floats, Floats]](), [], []
    for round_count in range(1, _MAX_ROUND_COUNT + 1):
        covariance = np.atleast_2d(np.cov(points, rowvar=False, aweights=weights))
        if not np.isfinite(covariance).all() or np.linalg.eigvalsh(covariance)[0] <= 0:
            return None
        center, factor = weights @ points, np.linalg.cholesky(covariance).astype(np.float64)
        radii = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (_ROUND_SIZE, 1)))
        proposals.append((center, factor))
        samples.append(center + radii * rng.standard_normal((_ROUND_SIZE, len(free))) @ factor.T)
        values.append(DrawTable(table.variables[free], samples[-1][None]).evaluate_rows(parts))
        points = np.concatenate(samples)
        log_proposal = logsumexp([_compute_log_t(points, *pair) for pair in proposals], axis=0)
        log_weights = np.concatenate(values).cumsum(axis=1).T - log_proposal  # without and with A
        log_weights[~np.isfinite(log_weights)] = -math.inf
        normalized = softmax(log_weights, axis=1)
        effective_size = 1 / (normalized**2).sum(axis=1).max()
        if round_count >= _MIN_ROUND_COUNT and effective_size >= _MIN_EFFECTIVE_SIZE:
            return float(np.diff(logsumexp(log_weights, axis=1))[0])
        if not np.isfinite(weights := normalized[0]).all():
            return None
    return None


def _compute_log_t(points: Floats, center: Floats, factor: Floats) -> Floats:
    """Return the log density of the multivariate t, up to a constant of its dimension."""
    squares = (np.linalg.solve(factor, (points - center).T) ** 2).sum(axis=0)
    exponent = (_DEGREES_OF_FREEDOM + len(center)) / 2
    return np.asarray(
        -exponent * np.log1p(squares / _DEGREES_OF_FREEDOM) - np.log(np.diag(factor)).sum()
    )
