"""Joint updates of indicators and coefficients, against importance sampling and enumeration."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jagslite
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats
from jagslite.numerics.cholesky_updates import delete_row
from jagslite.planner.rules import switched_coefficients
from jagslite.results.diagnostics import compute_mean_ess
from tests.reference_posterior import (
    MAX_Z_SCORE,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    compute_normal_log_density,
    compute_poisson_log_density,
    define_case,
    patch_arguments,
)
from tests.reference_posterior import REFERENCE_DRAW_COUNT as N

SAMPLER = "spike and slab, Metropolis"
X = np.random.default_rng(1).normal(0, 0.7, (6, 5))
X[:, 1] = X[:, 0] + 0.2 * X[:, 1]  # so that these two are swapped
COUNTS, OUTCOMES = [1, 0, 4, 1, 0, 2], np.array([1, 0, 1, 1, 0, 0])
Y = np.array([0.9, -1.1, 2.8, 0.2, -0.4, 0.5])
GROUPS = np.array([0, 1, 2, 3, 3])


@define_case(
    """a ~ dnorm(0, 1); w ~ dbeta(2, 2)
    for (j in 1:5) { g[j] ~ dbern(w); b[j] ~ dnorm(0.2, 0.5); e[j] <- g[j] * b[j] }
    for (i in 1:6) { y[i] ~ dpois(exp(a + inprod(X[i, ], e))) }""",
    {"g": SAMPLER, "a": SAMPLER},
    X=X,
    y=COUNTS,
)
def poisson_regression(rng):
    a, w, b = rng.normal(size=N), rng.beta(2, 2, N), rng.normal(0.2, np.sqrt(2), (N, 5))
    g = 1.0 * (rng.random((N, 5)) < w[:, None])
    mean = np.exp(a[:, None] + (g * b) @ X.T)
    return compute_poisson_log_density(COUNTS, mean), {"a": a, "w": w, "g": g, "b": b}


@define_case(
    """tau ~ dgamma(3, 3); for (k in 1:4) { g[k] ~ dcat(p) }
    for (j in 1:5) { b[j] ~ dt(0, 1, 12); e[j] <- ifelse(g[G[j]] == 1, b[j], 0) }
    for (i in 1:6) { y[i] ~ dt(inprod(X[i, ], e), tau, 3) }""",
    {"g": SAMPLER, "b": SAMPLER},
    X=X,
    G=GROUPS + 1,
    p=[2, 3],
    y=Y,
)
def groups_with_t_priors_and_errors(rng):
    tau, b, g = rng.gamma(3, 1 / 3, N), rng.standard_t(12, (N, 5)), rng.random((N, 4)) < 0.4
    log_weights = stats.t.logpdf(Y, 3, (g[:, GROUPS] * b) @ X.T, tau[:, None] ** -0.5).sum(axis=1)
    return log_weights, {"tau": tau, "g": 2.0 - g, "b": b}


@define_case(
    """for (j in 1:5) { g[j] ~ dbern(0.5); b[j] ~ dnorm(0, precision[g[j] + 1]) }
    for (i in 1:6) { y[i] ~ dbern(phi(inprod(X[i, ], b))) }""",
    {"g": SAMPLER},
    X=X,
    precision=[1e8, 0.1],
    y=OUTCOMES,
)
def two_variances_under_probit(rng):
    g = 1.0 * (rng.random((N, 5)) < 0.5)
    b = rng.normal(0, np.where(g, 0.1, 1e8) ** -0.5)
    return special.log_ndtr((2 * OUTCOMES - 1) * (b @ X.T)).sum(axis=1), {"g": g, "b": b}


@define_case(
    """g1 ~ dbern(0.5); g2 ~ dbern(0.5); g3 ~ dbern(0.7 * g1); g4 ~ dbern(0.5); t ~ dgamma(8, 8)
    for (j in 1:4) { b[j] ~ dnorm(0, t) }
    c ~ dnorm(g4 * 0.5, 1 + 3 * (1 - g4))
    for (i in 1:6) { y[i] ~ dnorm(g1 * b[1] * X[i, 1] + g2 * b[2] * X[i, 2] + g3 * b[3] * X[i, 3]
    + g1 * g2 * b[4] * X[i, 4] + g4 * c * X[i, 5], 1) }""",
    {"g1": SAMPLER, "c": SAMPLER},
    X=X,
    y=Y,
)
def dependent_indicators_and_pseudo_prior(rng):
    g1, g2, g3, g4 = 1.0 * (rng.random((4, N)) < np.array([0.5, 0.5, 0.7, 0.5])[:, None])
    g3, t, c = g3 * g1, rng.gamma(8, 1 / 8, N), rng.normal(0.5 * g4, (4 - 3 * g4) ** -0.5)
    b = rng.normal(size=(N, 4)) / np.sqrt(t)[:, None]
    effects = np.column_stack([b * np.column_stack([g1, g2, g3, g1 * g2]), g4 * c])
    values = {"g1": g1, "g2": g2, "g3": g3, "g4": g4, "t": t, "b": b, "c": c}
    return compute_normal_log_density(Y, effects @ X.T), values


@define_case(
    """a ~ dflat(); v ~ dnorm(a, 1); p ~ dbeta(2, 2)
    for (j in 1:5) { g[j] ~ dbern(0.5); b[j] ~ dnorm(0, 0.5); e[j] <- g[j] * b[j] }
    for (i in 1:6) { z[i] ~ dbern(ilogit(a + inprod(X[i, ], e))); y[i] ~ dbin(z[i] * p, 4) }""",
    {"g": SAMPLER, "a": SAMPLER, "z": "summed out"},
    X=X,
    v=0.5,
    y=COUNTS,
)
def occupancy_covariates(rng):
    a, p, b = rng.normal(0.5, 1, N), rng.beta(2, 2, N), rng.normal(0, np.sqrt(2), (N, 5))
    g, y = 1.0 * (rng.random((N, 5)) < 0.5), np.array(COUNTS)
    psi = special.expit(a[:, None] + (g * b) @ X.T)
    likelihood = psi * stats.binom.pmf(y, 4, p[:, None]) + (1 - psi) * (y == 0)
    return np.log(likelihood).sum(axis=1), {"a": a, "p": p, "g": g, "b": b}


@define_case(
    """a ~ dunif(-2, 0.3)
    for (j in 1:5) { g[j] ~ dbern(0.5); b[j] ~ ddexp(0.1, 3 - 2 * g[j]); e[j] <- g[j] * b[j] }
    for (i in 1:6) { y[i] ~ dpois(exp(a + inprod(X[i, ], e))) }""",
    {"g": SAMPLER, "a": SAMPLER, "b": SAMPLER},
    X=X,
    y=COUNTS,
)
def laplace_priors_and_bounded_intercept(rng):
    a, g = rng.uniform(-2, 0.3, N), 1.0 * (rng.random((N, 5)) < 0.5)
    b = rng.laplace(0.1, 1 / (3 - 2 * g))
    mean = np.exp(a[:, None] + (g * b) @ X.T)
    return compute_poisson_log_density(COUNTS, mean), {"a": a, "g": g, "b": b}


CASES = (
    laplace_priors_and_bounded_intercept,
    poisson_regression,
    groups_with_t_priors_and_errors,
    two_variances_under_probit,
    dependent_indicators_and_pseudo_prior,
    occupancy_covariates,
)


def build_model(text, data):
    return jagslite.Model(f"model {{ {text} }}", data, chains=2, seed=1, cores=1)


@pytest.mark.parametrize("case", CASES)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def test_wrong_acceptance_density_is_detected(monkeypatch):
    def halve_weights(terms):
        return (replace(terms, weight=0.5 * terms.weight),)

    patch_arguments(monkeypatch, switched_coefficients, "compress_squares", halve_weights)
    assert_posterior_differs(poisson_regression)


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.sampled_from([0.0, 100.0]), st.sampled_from([1e-4, 1.0]))
def test_groups_of_uncentered_columns_match_enumeration(seed, column_mean, precision):
    rng, groups = np.random.default_rng(seed), np.array([0, 0, 1, 2, 2, 3])
    x = rng.normal(column_mean, 1, (30, 6))
    y = x[:, :3] @ [0.6, 0.6, 0.6] + rng.normal(size=30)
    models = np.array(list(itertools.product([0, 1], repeat=4)))
    designs = [np.column_stack([np.full(30, 1e3), x * g[groups] / precision**0.5]) for g in models]
    masses = [stats.multivariate_normal.logpdf(y, None, d @ d.T + np.eye(30)) for d in designs]
    expected = special.softmax(masses) @ models
    text = """a ~ dnorm(0, 1e-6); for (k in 1:4) { g[k] ~ dbern(0.5) }
    for (j in 1:6) { b[j] ~ dnorm(0, precision); e[j] <- g[G[j]] * b[j] }
    for (i in 1:30) { y[i] ~ dnorm(a + inprod(x[i, ], e), 1) }"""
    model = build_model(text, {"x": x, "y": y, "G": groups + 1, "precision": precision})
    assert model.plan["g"] == SAMPLER
    model.update(200)
    draws = np.moveaxis(model.sample(3000, ["g"], check=False)["g"], 2, 0)
    sample_sizes = np.nan_to_num(compute_mean_ess(draws), nan=draws[0].size)
    errors = np.sqrt(expected * np.abs(1 - expected) / sample_sizes) + 1e-3
    assert (np.abs(draws.mean(axis=(1, 2)) - expected) < MAX_Z_SCORE * errors).all()


@native_function
def call_delete_row(factor: Floats, size: int, index: int, solution: Floats) -> int:
    delete_row(factor, size, size, index, solution)
    return 0


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 8), st.integers(0, 1000))
def test_deleting_a_row_matches_a_new_factorization(size, seed):
    rng, index = np.random.default_rng(seed), seed % size
    x, b, kept = rng.normal(size=(20, size)), rng.normal(size=size), np.arange(size) != index
    factor = np.ascontiguousarray(np.linalg.cholesky(x.T @ x))
    solution = np.linalg.solve(factor, b)
    call_delete_row(factor, size, index, solution)
    expected = np.linalg.cholesky(x[:, kept].T @ x[:, kept])
    np.testing.assert_allclose(np.tril(factor[:-1, :-1]), expected, atol=1e-10)
    np.testing.assert_allclose(solution[:-1], np.linalg.solve(expected, b[kept]), atol=1e-10)


@pytest.mark.parametrize(
    "body",
    [
        "b[i] ~ dnorm(0, tau); y[i] ~ dbin(z[i] * ilogit(b[i]), 5)",
        "b[i] ~ dnorm(3 * z[i], 1); y[i] ~ dpois(exp(b[i] / tau))",
        "b[i] ~ dnorm(0, tau * (1 + 9 * z[i])); y[i] ~ dpois(exp(b[i]))",
    ],
    ids=["occupancy with site effects", "mixture of means", "mixture of unknown variances"],
)
def test_indicators_of_separate_observations_are_summed_out(body):
    text = f"tau ~ dgamma(2, 2); for (i in 1:12) {{ z[i] ~ dbern(0.5); {body} }}"
    assert build_model(text, {"y": COUNTS * 2}).plan["z"] == "summed out"


def test_restored_chain_continues_identically():
    assert_restored_chain_continues(groups_with_t_priors_and_errors.build_model())
