"""The draw that is unrolled into the graph has the mean Q⁻¹h and the covariance Q⁻¹."""

import numpy as np
import pytest

from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.numerics import sparse_cholesky
from jagslite.planner.analysis import unrolled_cholesky
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_return_value,
)

GROUP_COUNT, DRAW_COUNT = 24, 40_000
X = np.array([0.0, 1.0, 3.0])
Y = np.random.default_rng(0).normal(1 + 0.5 * X, 1, (GROUP_COUNT, 3))


def analyze_matrix(precision):
    rows, columns = np.nonzero(np.tril(precision))
    return sparse_cholesky.analyze_pattern(len(precision), rows, columns, 1e9)


@pytest.mark.parametrize("seed", range(12))
def test_draw_equals_dense_linear_algebra(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 20))
    # Few distinct values give equal multipliers, which are extracted as common factors.
    lower = np.tril(rng.choice([0, 0, 0, 0, 0, -1.0, 0.5], (size, size)), -1)
    precision, shift, z = lower + lower.T + size * np.eye(size), *rng.normal(size=(2, size))
    pattern, dag = analyze_matrix(precision), ExpressionGraph()
    precision = precision[pattern.order][:, pattern.order]
    values = np.concatenate([precision[pattern.get_coordinates()], shift])
    scale = Expr(dag, dag.add_variables(1))
    entries = scale * values if seed % 2 else scale.wrap_operand(values)
    heights = unrolled_cholesky.compute_heights(pattern, size)
    monkeypatch.setattr(
        unrolled_cholesky, "_draw_standard_normals", lambda *_, shape: scale.wrap_operand(z)
    )
    factor = unrolled_cholesky.UnrolledFactor(pattern, entries, heights)
    draw = factor.build_draw()
    noise = z[heights.argsort(kind="stable").argsort()]
    expected = np.linalg.solve(precision, shift)
    np.testing.assert_allclose(evaluate(factor.build_mean(), scale, [1.0]), expected, atol=1e-12)
    determinant = 1 / evaluate(factor.inverse_pivots, scale, [1.0]).prod()
    assert determinant == pytest.approx(np.linalg.det(precision))
    expected += np.linalg.solve(np.linalg.cholesky(precision).T, noise)
    np.testing.assert_allclose(evaluate(draw, scale, [1.0]), expected, atol=1e-12)


def test_sequence_has_too_many_levels():
    pattern = analyze_matrix(3 * np.eye(30) + np.eye(30, k=1) + np.eye(30, k=-1))
    assert unrolled_cholesky.compute_heights(pattern, 8) is None
    assert unrolled_cholesky.compute_heights(pattern, 30).max() > 8


@define_case(
    """m ~ dnorm(0, 1) c ~ dnorm(0, 1) tau ~ dgamma(20, 20)
    for (i in 1:24) { a[i] ~ dnorm(m, 2) b[i] ~ dnorm(c, 4)
      for (j in 1:3) { y[i, j] ~ dnorm(a[i] + b[i] * x[j], tau) } }""",
    {"a": "Gaussian block, integrated out"},
    draws=2000,
    x=X,
    y=Y,
)
def growth_curves(rng):
    """Integrate over a grid of tau, under which y and the effects are jointly normal."""
    ones, identity = np.ones((GROUP_COUNT, GROUP_COUNT)), np.eye(GROUP_COUNT)
    prior = np.kron(np.eye(2), ones) + np.kron(np.diag([1 / 2, 1 / 4]), identity)
    design = np.hstack([np.kron(identity, np.ones((3, 1))), np.kron(identity, X[:, None])])
    eigenvalues, vectors = np.linalg.eigh(design @ prior @ design.T)
    tau = np.linspace(0.2, 3, DRAW_COUNT)
    variances, y = eigenvalues + 1 / tau[:, None], Y.ravel() @ vectors
    log_weights = 19 * np.log(tau) - 20 * tau - (np.log(variances) + y**2 / variances).sum(1) / 2
    loadings = prior[0] @ design.T @ vectors
    mean, variance = (y / variances) @ loadings, prior[0, 0] - (1 / variances) @ loadings**2
    return log_weights, {"tau": tau, "a[1]": rng.normal(mean, np.sqrt(variance))}


def test_random_coefficients_have_the_exact_posterior():
    assert_posterior_matches(growth_curves)


def test_broken_draw_is_detected(monkeypatch):
    patch_return_value(
        monkeypatch, unrolled_cholesky.UnrolledFactor, "build_draw", lambda x: 1.2 * x
    )
    assert_posterior_differs(growth_curves)
