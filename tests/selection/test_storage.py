"""Every storage of X agrees with plain NumPy, and gives the solver the same result."""

from threading import Event

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

from jagslite.selection import Point, Problem, Settings, solve
from jagslite.selection.ascent import Task, run_coordinate_ascents
from jagslite.selection.packed import PackedColumns
from jagslite.selection.sparse import SparseColumns
from jagslite.selection.storage import DenseColumns, store_by_column
from jagslite.selection.variables import restore_columns, store_columns, store_imputed_columns

STORAGES = {
    "dense": lambda X: DenseColumns(store_by_column(X)),
    "packed": store_columns,
    "sparse": lambda X: SparseColumns(sparse.csc_array(X).T),
}


def simulate_levels(rng, n, p):
    """Return a matrix whose columns take up to four arbitrary values, one of which is 0."""
    levels = rng.normal(size=(4, p)) * (np.arange(4) > 0)[:, None]
    return np.take_along_axis(levels, rng.integers(rng.integers(1, 5, p), size=(n, p)), axis=0)


@pytest.mark.parametrize("storage", STORAGES)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 9), st.integers(0, 2**32))
def test_operations_match_numpy(storage, n, p, count, seed):
    rng = np.random.default_rng(seed)
    X = simulate_levels(rng, n, p)
    columns = restore_columns(STORAGES[storage](X).to_arrays())
    centered, d, vectors = X - columns.center, rng.random(n), rng.normal(size=(count, n))
    beta, indices = rng.normal(size=p) * (rng.random(p) < 0.3), rng.integers(p, size=count)
    squares, cross = columns.compute_moments(d, vectors)
    rows = rng.integers(n, size=count)
    for actual, expected in [
        (columns.extract(indices), centered[:, indices].T),
        (columns.multiply(beta), centered @ beta),
        (columns.multiply_transposed(vectors), centered.T @ vectors.T),
        (squares, d @ centered**2),
        (cross, centered.T @ (d * vectors).T),
        (columns.select_rows(rows).compute_predictors(np.eye(p)), X[rows]),
        (columns.replace_columns(indices[:1], d[None]).extract(indices[:1]), d[None]),
    ]:
        assert_allclose(actual, expected, atol=1e-12)


def test_storage_is_chosen_by_values_and_density():
    rng = np.random.default_rng(0)
    genotypes = rng.binomial(2, 0.3, (600, 600))
    late_fifth_value = genotypes.copy()
    late_fifth_value[-2:, -1] = 3, 4
    for X, expected in [
        (genotypes, PackedColumns),
        (stats.zscore(genotypes), PackedColumns),
        (sparse.csr_array(genotypes), PackedColumns),
        (late_fifth_value, DenseColumns),
        (sparse.csr_array(late_fifth_value), SparseColumns),
        (sparse.coo_array(rng.random((600, 600)) < 0.01), SparseColumns),
    ]:
        assert type(store_columns(X)) is expected


def build_problem(columns, X, family, covariate_count):
    rng = np.random.default_rng(1)
    t = 3 * (X[:, 2] - X[:, 2].mean()) + rng.logistic(size=len(X))
    Z = np.column_stack([np.ones(len(X)), rng.normal(size=(len(X), covariate_count))])
    y = t > 0 if family == "binomial" else t
    return Problem(columns, y, Z, family, u_precision=covariate_count / 5)


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
@pytest.mark.parametrize(("covariate_count", "alternate"), [(0, False), (5, True)])
def test_solver_result_is_independent_of_storage(family, covariate_count, alternate):
    X = simulate_levels(np.random.default_rng(0), 151, 23)
    points = [Point(logodds) for logodds in np.linspace(-4, 0, 6)]
    options = Settings(update_sa=True, update_sigma=True, alternate=alternate)
    expected, *others = (
        solve(build_problem(store(X), X, family, covariate_count), points, options, seed=1)
        for store in STORAGES.values()
    )
    for fit in others:
        for name in ("alpha", "mu", "s", "logw", "mu_cov"):
            assert_allclose(getattr(fit, name), getattr(expected, name), atol=1e-6)


@pytest.mark.parametrize("alternate", [False, True])
def test_solution_is_independent_of_its_batch(alternate):
    rng = np.random.default_rng(0)
    X = simulate_levels(rng, 80, 37)
    problem = build_problem(X, X, "binomial", 2)
    tasks = [
        (k, Task(Point(-k), rng.random(37) * (rng.random(37) < 0.2), np.ones(37), np.ones(80)))
        for k in range(7)
    ]

    def solve_tasks(numbered_tasks):
        pending, solved, options = iter(numbered_tasks), {}, Settings(alternate=alternate)
        run_coordinate_ascents(
            problem, options, lambda: next(pending, None), solved.__setitem__, Event()
        )
        return solved

    together = solve_tasks(tasks)
    for k, task in tasks:
        alone = solve_tasks([(k, task)])[k]
        assert_array_equal(together[k].logw, alone.logw)
        assert_array_equal(together[k].mu, alone.mu)


STATISTICS = {
    "mean": np.mean,
    "median": np.median,
    "mode": lambda values: stats.mode(values).mode,
}


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 6), st.integers(0, 2**32))
def test_imputation_matches_numpy(statistic, convert, n, p, max_value, seed):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((n, p)) < 0.3, np.nan, rng.integers(-1, max_value, (n, p)))
    observed = [x[~np.isnan(x)] for x in X.T]
    expected = [STATISTICS[statistic](x) if len(x) else 0 for x in observed]
    columns, fill_values = store_imputed_columns(convert(X), statistic)
    assert_allclose(fill_values, expected, atol=1e-14)
    imputed = columns.compute_predictors(np.eye(p))
    assert_allclose(imputed, np.where(np.isnan(X), expected, X), atol=1e-14)


def test_inconsistent_arrays_are_not_restored():
    X = np.eye(9)
    for storage, change in [
        ("packed", {"levels": np.zeros((20, 4))}),
        ("sparse", {"shape": (9, 3)}),
    ]:
        with pytest.raises(ValueError, match=r"must be|do not match"):
            restore_columns(STORAGES[storage](X).to_arrays() | change)
