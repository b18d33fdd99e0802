"""The LAPACK versions of the matrix operations, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import linalg, stats
from threadpoolctl import threadpool_limits

from jagslite.codegen.program import evaluate_gradient
from jagslite.library.matrices import MIN_LAPACK_ORDER
from tests.library.harness import GraphHarness

REFERENCES = {
    "inverse": np.linalg.inv,
    "logdet": lambda a: np.linalg.slogdet(a)[1],
    "inverse.lu": np.linalg.inv,
    "det": np.linalg.det,
    "mexp": linalg.expm,
}


def generate_matrix(name, order, seed=0):
    a = np.random.default_rng(seed).normal(size=(order, order)) / np.sqrt(order)
    return a @ a.T + np.eye(order) if name in ("inverse", "logdet") else a


def evaluate_symbolically(name, matrix):
    harness = GraphHarness()
    return harness.evaluate(harness.build_call(name, harness.make_variable(matrix)))[0]


@pytest.mark.parametrize("order", [MIN_LAPACK_ORDER - 1, MIN_LAPACK_ORDER, 70])
@pytest.mark.parametrize("name", REFERENCES)
def test_value_and_gradient_match_reference(name, order):
    matrix, direction = (generate_matrix(name, order, seed) for seed in (0, 1))
    harness, reference = GraphHarness(), REFERENCES[name]
    step = harness.make_variable(0.0)
    result = harness.build_call(
        name, harness.make_constant(matrix) + step[:, None, None] * direction
    )
    expected = reference(matrix)
    np.testing.assert_allclose(
        harness.evaluate(result)[0], expected, atol=1e-10 * abs(expected).max()
    )
    weights = np.cos(np.arange(np.size(expected)))
    difference = reference(matrix + 1e-7 * direction) - reference(matrix - 1e-7 * direction)
    gradient = evaluate_gradient(result.reshape(1, -1).dot(weights)[0], step, harness.values)
    np.testing.assert_allclose(gradient, np.ravel(difference) @ weights / 2e-7, rtol=1e-4)


@pytest.mark.parametrize("name", REFERENCES)
def test_result_does_not_depend_on_blas_thread_count(name):
    matrix, results = generate_matrix(name, 160), []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count, "blas"):
            results.append(evaluate_symbolically(name, matrix))
    np.testing.assert_array_equal(*results)


def test_invalid_large_matrix_gives_nan():
    definite = generate_matrix("inverse", 30)
    singular = generate_matrix("det", 30)
    singular[-1] = singular[0] + 0.3 * singular[1]
    asymmetric, undefined = definite + np.tri(30) / 100, definite + np.diag([np.nan] + [0] * 29)
    for matrix in (definite - 2 * np.eye(30), asymmetric, undefined):
        assert np.isnan(evaluate_symbolically("inverse", matrix)).all()
        assert np.isnan(evaluate_symbolically("logdet", matrix))
    assert np.isnan(evaluate_symbolically("inverse.lu", singular)).all()
    assert evaluate_symbolically("det", singular) == 0


def test_large_normal_and_wishart_draws_have_chi_square_quadratic_forms():
    harness, matrix = GraphHarness(), generate_matrix("inverse", 30)
    x = harness.evaluate(harness.make_distribution("dmnorm", [np.zeros(30), matrix]).draw(300))
    assert stats.kstest(((x @ matrix) * x).sum(axis=1), stats.chi2(30).cdf).pvalue > 1e-4
    w = harness.evaluate(harness.make_distribution("dwish", [matrix, 32]).draw(100))
    assert stats.kstest((w * matrix).sum(axis=(1, 2)), stats.chi2(960).cdf).pvalue > 1e-4
