"""Ill-conditioned designs, against well-conditioned equivalents and exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from jagslite.errors import DataError
from jagslite.selection import Point, Problem, solve, spike_slab, variational
from jagslite.selection.signals import _SignalSearch

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 8))
YEAR, SECONDS = rng.integers(1990, 2021, 200).astype(float), rng.integers(0, 600, 200) + 0.25
DECADE, ONES = (YEAR - 2005) / 10, np.ones((200, 1))
PREDICTOR = X[:, 0] - X[:, 3] + DECADE - 0.7 * DECADE**2 + SECONDS / 600
RESPONSES = {
    "gaussian": PREDICTOR + rng.normal(size=200),
    "binomial": 1.0 * (PREDICTOR + rng.logistic(size=200) > 0),
}
# Covariates, equivalent ones, and the ratio of their last coefficients.
DESIGNS = {
    "unix_time": (1.7e9 + SECONDS[:, None], SECONDS[:, None] / 600, 600),
    "cubic": (YEAR[:, None] ** [1, 2, 3], DECADE[:, None] ** [1, 2, 3], 1e3),
    "quartic": (YEAR[:, None] ** [1, 2, 3, 4], DECADE[:, None] ** [1, 2, 3, 4], 1e4),
}
each_family = pytest.mark.parametrize("family", RESPONSES)
each_design = pytest.mark.parametrize("design", DESIGNS)


def assert_selections_match(actual, expected, tolerance=1e-5):
    assert_allclose(actual.pip, expected.pip, atol=tolerance)
    assert_allclose(actual.beta, expected.beta, atol=tolerance)
    assert_allclose(actual.predict(), expected.predict(), atol=tolerance)
    assert_allclose(actual.one_at_a_time(), expected.one_at_a_time(), atol=tolerance)
    assert len(expected.credible_sets()) >= 2
    for first, second in zip(actual.credible_sets(), expected.credible_sets(), strict=True):
        assert first.names == second.names
        assert_allclose(first.shares, second.shares, atol=tolerance)


@each_family
@each_design
def test_spike_slab_is_invariant_to_the_parameterization_of_z(family, design):
    Z, equivalent, scale = DESIGNS[design]
    options = dict(family=family, log10odds=[-1, -0.5], seed=1, tol=1e-9)
    actual, expected = (spike_slab(X, RESPONSES[family], z, **options) for z in (Z, equivalent))
    assert_selections_match(actual, expected)
    assert_allclose(actual.beta_cov[-1] * scale, expected.beta_cov[-1], rtol=1e-4)
    assert_allclose(actual.predict(X, Z), expected.predict(), atol=1e-4)
    draws, expected_draws = (fit.draws(500, 1)["beta_cov"][:, -1] for fit in (actual, expected))
    assert_allclose(draws.std() * scale, expected_draws.std(), rtol=0.2)


@each_family
@each_design
def test_variational_with_vague_priors_is_invariant_to_the_parameterization_of_z(family, design):
    likelihood = "dnorm(t[i], 1)" if family == "gaussian" else "dbern(ilogit(t[i]))"
    model = f"""model {{
      for (k in 1:m) {{ u[k] ~ dnorm(0, 1.0E-40) }}
      for (j in 1:8) {{ g[j] ~ dbern(0.2); b[j] ~ dnorm(0, 1); beta[j] <- g[j] * b[j] }}
      for (i in 1:200) {{
        t[i] <- inprod(Z[i,], u) + inprod(X[i,], beta) + a
        y[i] ~ {likelihood}
      }}
      a ~ dnorm(0, 1.0E-40)
    }}"""
    actual, expected = (
        variational(model, dict(X=X, y=RESPONSES[family], Z=Z, m=Z.shape[1]), seed=1, tol=1e-9)
        for Z in DESIGNS[design][:2]
    )
    assert_selections_match(actual, expected)


@each_family
@pytest.mark.parametrize("precision", [0, 1e-40])
def test_x_is_invariant_to_adding_large_multiples_of_the_covariates(family, precision):
    counts, Z = (4 * X).round(), np.column_stack([ONES, YEAR])
    shifted = counts + 1.7e9 + np.outer(YEAR, [1e7, 0, 0, -1e8, 0, 1e7, 0, 0])
    actual, expected = (
        solve(Problem(x, RESPONSES[family], Z, family, u_precision=precision), [Point(-1)], seed=1)
        for x in (shifted, counts)
    )
    assert_selections_match(actual, expected, 1e-3)
    assert_allclose(actual.log_evidence, expected.log_evidence, atol=1e-3)


def solve_exactly(design, y, mean, precision):
    """Return the posterior mean and the log evidence of a regression with unit noise variance."""
    design, y, mean, precision = map(np.vectorize(Fraction), (design, y, mean, precision))
    right_side = design.T @ y + precision * mean
    system = np.column_stack([design.T @ design + np.diag(precision), right_side])
    log_evidence = (sum(map(math.log, precision)) - len(y) * math.log(2 * math.pi)) / 2
    for k in range(len(system)):
        log_evidence -= math.log(system[k, k]) / 2
        pivot_row = system[k] / system[k, k]
        system -= np.outer(system[:, k], pivot_row)
        system[k] = pivot_row
    squares = y @ y + precision @ mean**2 - right_side @ system[:, -1]
    return system[:, -1].astype(float), log_evidence - float(squares) / 2


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    powers=st.lists(st.integers(0, 3), min_size=1, max_size=4),
    log_precisions=st.lists(st.sampled_from([-24.0, -6.0, 0.0, 8.0, 90.0]), min_size=4, max_size=4),
    x_power=st.integers(1, 3),
    row_count=st.sampled_from([2, 25]),
)
def test_single_variable_posterior_is_exact_under_any_normal_priors(
    powers, log_precisions, x_power, row_count
):
    year, y = YEAR[:row_count, None], RESPONSES["gaussian"][:row_count]
    Z, x = year**powers, year**x_power + SECONDS[:row_count, None] / 256
    mean, precision = 2000.0 ** -np.array(powers), 10 ** np.array(log_precisions[: len(powers)])
    precision *= 2000.0 ** np.array(powers)
    problem = Problem(x, y, Z, "gaussian", u_mean=mean, u_precision=precision)
    fit = solve(problem, [Point(0.0)], seed=1)
    _, excluded = solve_exactly(Z, y, mean, precision)
    coefficients, included = solve_exactly(np.c_[Z, x], y, np.r_[mean, 0], np.r_[precision, 1])
    assert_allclose(fit.pip, expit(included - excluded), atol=1e-3)
    assert_allclose(fit.mu[0], coefficients[-1], atol=1e-3 * np.sqrt(fit.s[0, 0]))
    assert_allclose(fit.log_evidence, np.logaddexp(included, excluded) - np.log(2), atol=1e-2)


@pytest.mark.parametrize(
    "Z",
    [
        YEAR[:, None] ** np.arange(1, 9),
        np.column_stack([1.7e9 + X[:, 1], 1.7e9 + X[:, 2], X[:, 1] - X[:, 2]]),
        np.eye(4)[np.arange(200) % 4],
        np.zeros(200),
    ],
)
def test_covariates_dependent_to_within_rounding_raise_a_data_error(Z):
    with pytest.raises(DataError, match="Z is singular"):
        spike_slab(X, RESPONSES["binomial"], Z)


def test_signal_search_is_invariant_to_the_parameterization_of_the_leads():
    point = Point(-2.0, np.array([1, 1, 1e20, 1e20, 1e20, 1e20]))
    pair, signals = np.column_stack([X[:, 0], X[:, 0] + X[:, 1] / 20]), []
    for powers in DESIGNS["quartic"][:2]:
        problem = Problem(np.c_[pair, powers], RESPONSES["gaussian"], ONES, "gaussian")
        search = _SignalSearch(problem, point, np.zeros(200), np.array([0, 2, 3, 4, 5]))
        signals.append(search.evaluate_signal(0))
    assert sorted(signals[0].variables) == [0, 1]
    assert_allclose(signals[0].logodds, signals[1].logodds, atol=1e-3)
