import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit
from scipy.stats import norm

from jagslite.errors import ConvergenceWarning
from jagslite.selection import Point, Problem, Settings, solve
from tests.selection import reference
from tests.selection.reference import fit_mean_field, simulate_regression


def add_intercept(Z):
    return np.column_stack([np.ones(len(Z)), Z])


def draw_start(p):
    rng = np.random.default_rng(1)
    return rng.normal(-1.5, 0.5, p), rng.random(p), rng.normal(size=p)


@pytest.mark.parametrize("covariates", [0, 2])
@pytest.mark.parametrize("p", [4, 9, 11])
@pytest.mark.parametrize(("update_sa", "alternate"), [(False, False), (True, True)])
def test_logistic_iterations_match_reference(covariates, p, update_sa, alternate):
    X, y, Z = simulate_regression("binomial", p=p, covariates=covariates)
    logodds, alpha, mu = draw_start(p)
    options = dict(update_sa=update_sa, alternate=alternate)
    fit = fit_mean_field(
        X, y, Z, "binomial", logodds[:, None] / np.log(10), 0.5, alpha, mu, **options
    )
    actual = fit.solutions[0]
    expected = reference.run_logistic_iterations(
        X, y, add_intercept(Z), logodds, 0.5, alpha, mu, len(actual.logw), **options
    )
    actual_values = actual.alpha, actual.mu, actual.eta, actual.point.sa, actual.logw
    for value, expected_value in zip(actual_values, expected, strict=True):
        assert_allclose(value, expected_value, atol=1e-9)
    assert actual.err[-1] < 1e-4 < actual.err[0]


def test_linear_iterations_match_reference():
    X, y, Z = simulate_regression("gaussian")
    logodds, alpha, mu = draw_start(11)
    options = dict(sigma=2, update_sigma=True, update_sa=True)
    fit = fit_mean_field(
        X, y, Z, "gaussian", logodds[:, None] / np.log(10), 0.5, alpha, mu, **options
    )
    actual = fit.solutions[0]
    expected = reference.run_linear_iterations(
        X, y, add_intercept(Z), logodds, 0.5, 2, alpha, mu, len(actual.logw)
    )
    actual_values = actual.alpha, actual.mu, actual.point.sigma, actual.point.sa, actual.logw
    for value, expected_value in zip(actual_values, expected, strict=True):
        assert_allclose(value, expected_value, atol=1e-9)
    assert_allclose(fit.beta_cov, np.linalg.lstsq(add_intercept(Z), y - X @ fit.beta)[0])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["binomial", "gaussian"]),
    st.integers(0, 1000),
    st.integers(0, 3),
    st.sampled_from([0, 0.01, 5]),
    st.booleans(),
)
def test_bound_increases_at_every_iteration(family, seed, m, precision, scaled):
    X, y, Z = simulate_regression(family, n=60, p=13, seed=seed)
    rng = np.random.default_rng(seed)
    problem = Problem(
        X, y, add_intercept(Z)[:, :m], family, u_mean=1, u_precision=precision, scaled_slab=scaled
    )
    point = Point(rng.normal(-1, 1, 13), rng.uniform(0.1, 3, 13), 2)
    (solution,) = solve(problem, [point], Settings(update_sigma=True), seed=seed).solutions
    assert (np.diff(solution.logw) > 0).all()
    assert solution.err[-1] > 0


def test_bound_decrease_from_rounding_is_rolled_back():
    X, y, Z = simulate_regression("binomial")
    (solution,) = fit_mean_field(X, y, Z, log10odds=-1, sa=1, tol=1e-300, seed=1).solutions
    assert solution.converged
    assert (np.diff(solution.logw) >= 0).all()
    assert (solution.err[-1], solution.logw[-1]) == (0, solution.logw[-2])


def test_coefficients_converge_after_inclusion_is_certain():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = X @ [3, -3] + rng.logistic(size=2000) > 0
    limit = fit_mean_field(X, y, log10odds=0, sa=10, tol=1e-12, seed=1)
    assert_allclose(fit_mean_field(X, y, log10odds=0, sa=10, seed=1).beta, limit.beta, atol=0.03)


@pytest.mark.parametrize("m", [0, 1, 3])
@pytest.mark.parametrize("scaled", [False, True])
def test_orthogonal_design_matches_enumeration_on_any_grid(m, scaled):
    rng = np.random.default_rng(2)
    basis = np.linalg.qr(add_intercept(rng.normal(size=(30, 6))))[0] * np.sqrt(30)
    Z, X, offset = basis[:, :m], basis[:, 3:], rng.normal(size=30)
    y = 0.6 * X[:, 0] + 0.3 * X[:, 1] + rng.normal(1, 1, 30)
    mean, precision = np.array([2, -1, 0.5])[:m], np.array([4, 0.1, 30])[:m]
    mass = np.array([0.2, 0.5, 0.3])
    points = [
        Point(rng.normal(size=4), rng.uniform(0.2, 2, 4), sigma, np.log(7 * weight), 1 / sigma)
        for sigma, weight in zip([0.8, 1.1, 1.6], mass, strict=True)
    ]
    options = dict(u_mean=mean, u_precision=precision, offset=offset, scaled_slab=scaled)
    fit = solve(Problem(X, y + offset, Z, "gaussian", **options), points, seed=1)
    exact = [
        reference.enumerate_linear(
            X, y, Z, mean, k.sigma / precision, k.logodds, k.sa * k.sigma**scaled, k.sigma
        )
        for k in points
    ]
    evidence, pip, u = (np.array(part) for part in zip(*exact, strict=True))
    joint = np.exp(evidence) * mass
    assert_allclose(fit.logw, evidence)
    assert_allclose(fit.log_evidence, np.log(joint.sum()))
    assert_allclose(fit.pip, joint @ pip / joint.sum())
    assert_allclose(fit.beta_cov, joint @ u / joint.sum())


def test_single_variable_with_informative_covariates_matches_enumeration():
    X, y, Z = simulate_regression("gaussian", n=25)
    X, Z, mean, precision = X[:, :1] + Z[:, :1], add_intercept(Z), np.ones(3), np.array([9, 4, 1])
    fit = solve(Problem(X, y, Z, "gaussian", u_mean=mean, u_precision=precision), [Point(-1, 2, 3)])
    exact = reference.enumerate_linear(X, y, Z, mean, 1 / precision, -1, 2, 3)
    for actual, expected_value in zip(
        (fit.log_evidence, fit.pip, fit.beta_cov), exact, strict=True
    ):
        assert_allclose(actual, expected_value)


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_flat_prior_is_the_limit_of_vague_priors(family):
    X, y, Z = simulate_regression(family)
    points = [Point(-1, 1, sigma) for sigma in (1.8, 2.2, 2.6)]
    flat, vague = (
        solve(Problem(X, y, add_intercept(Z), family, u_precision=precision), points, seed=1)
        for precision in (0, 1e-10)
    )
    assert_allclose(flat.w, vague.w, atol=1e-7)
    assert_allclose(flat.pip, vague.pip, atol=1e-5)
    assert_allclose(flat.beta_cov, vague.beta_cov, atol=1e-5)
    assert_allclose(flat.log_evidence + 3 * norm.logpdf(0, scale=1e5), vague.log_evidence)


def test_residual_variance_has_n_minus_m_degrees_of_freedom():
    X, y, Z = simulate_regression("gaussian", n=20)
    problem = Problem(X, y, add_intercept(Z), "gaussian")
    fit = solve(problem, [Point(-np.inf)], Settings(update_sigma=True))
    assert_allclose(fit.sigma, np.linalg.lstsq(add_intercept(Z), y)[1] / 17)


def test_logistic_bound_is_slightly_below_quadrature_evidence():
    X, y, _ = simulate_regression("binomial", n=80)
    x, nodes = X[:, 0] / 3, np.linspace(-6, 6, 241)
    problem = Problem(
        x[:, None], y, np.ones((80, 1)), "binomial", u_mean=1, u_precision=16, offset=-X[:, 3] / 4
    )
    fit = solve(problem, [Point(-2, 0.25)], seed=1)
    t = nodes[:, None, None] + nodes[:, None] * x - X[:, 3] / 4
    slab = expit(-2) * norm.pdf(nodes, 0, 0.5) * 0.05
    prior = np.outer(norm.pdf(nodes, 1, 0.25) * 0.05, slab + expit(2) * (np.abs(nodes) < 1e-9))
    joint = np.exp(log_expit((2 * y - 1) * t).sum(axis=2)) * prior
    assert 0 < np.log(joint.sum()) - fit.log_evidence < 0.1
    assert_allclose(fit.pip, 1 - joint[:, 120].sum() / joint.sum(), atol=0.02)
    assert_allclose(fit.beta_cov, nodes @ joint.sum(axis=1) / joint.sum(), atol=0.02)


def test_infinite_odds_force_inclusion_or_exclusion():
    X, y, Z = simulate_regression("binomial")
    odds = np.r_[-np.inf, np.inf, np.full(9, -1)][:, None]
    fit = fit_mean_field(X, y, Z, log10odds=odds, seed=1)
    assert fit.pip[:2].tolist() == [0, 1]
    assert np.isfinite(fit.logw).all()
    assert 0 not in fit.summary().dropna().index


def test_reaching_maxiter_warns():
    X, y, _ = simulate_regression("binomial")
    with pytest.warns(ConvergenceWarning, match="maxiter=1.*20 of 20"):
        assert not fit_mean_field(X, y, maxiter=1, seed=1).converged.any()
