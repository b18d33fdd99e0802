"""Group indicators and imputed columns, against enumeration and importance sampling."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.mcmc import spike_slab
from jagslite.planner.rules import spike_slab as spike_slab_rule
from tests.reference_posterior import REFERENCE_DRAW_COUNT as N
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    compute_normal_log_density,
    define_case,
    patch_arguments,
    patch_return_value,
)

SAMPLER = "spike and slab"
X = np.random.default_rng(1).normal(0.5, 0.8, (6, 5))
X[:, 3:] = X[:, :2] + 0.3 * X[:, 3:]  # so that two groups are swapped
Y, SUCCESSES = np.array([0.9, -1.1, 2.8, 0.2, -0.4, 0.5]), np.array([2, 0, 3, 1, 0, 1])
GROUPS, MEANS = np.array([0, 0, 1, 2, 2]), np.array([0.5, -0.3, 0, 0.2, 0.4])
GROUP_PRIORS = """a ~ dnorm(0.5, 1); for (k in 1:3) { g[k] ~ dbern(0.4) }
for (j in 1:5) { b[j] ~ dnorm(m[j], 2); e[j] <- g[G[j]] * b[j] }"""


@define_case(
    GROUP_PRIORS + "for (i in 1:6) { y[i] ~ dnorm(a + inprod(X[i, ], e), 1.5) }",
    {"g": SAMPLER, "b": SAMPLER},
    X=X,
    G=GROUPS + 1,
    m=MEANS,
    y=Y,
)
def normal_groups(rng):
    """Each of the eight models is weighted by its exact marginal likelihood."""
    log_weights, indicators, draws, count = [], [], [], N // 8
    mean, variance = np.append(0.5, MEANS), np.array([1] + [0.5] * 5)
    for g in itertools.product([0, 1], repeat=3):
        A = np.column_stack([np.ones(6), X * np.array(g)[GROUPS]])
        covariance = (A * variance) @ A.T + np.eye(6) / 1.5
        gain = (A * variance).T @ np.linalg.inv(covariance)
        posterior = mean + gain @ (Y - A @ mean), np.diag(variance) - gain @ A * variance
        draws.append(rng.multivariate_normal(*posterior, count))
        mass = stats.multivariate_normal.logpdf(Y, A @ mean, covariance)
        log_weights += [mass + stats.bernoulli.logpmf(g, 0.4).sum()] * count
        indicators += [g] * count
    draws = np.vstack(draws)
    return np.array(log_weights), {"g": np.array(indicators), "a": draws[:, 0], "b": draws[:, 1:]}


@define_case(
    """t ~ dgamma(6, 6); w ~ dbeta(2, 2); for (k in 1:3) { g[k] ~ dbern(w) }
    for (j in 1:5) { b[j] ~ dnorm(0, t) }
    for (i in 1:6) { y[i] ~ dbin(phi(sum(X[i, ] * b * g[G])), 3) }""",
    {"g": SAMPLER},
    X=X,
    G=GROUPS + 1,
    y=SUCCESSES,
)
def probit_groups_without_intercept(rng):
    t, w = rng.gamma(6, 1 / 6, N), rng.beta(2, 2, N)
    g, b = 1.0 * (rng.random((N, 3)) < w[:, None]), rng.normal(size=(N, 5)) / t[:, None] ** 0.5
    log_weights = stats.binom.logpmf(SUCCESSES, 3, special.ndtr((g[:, GROUPS] * b) @ X.T))
    return log_weights.sum(axis=1), {"t": t, "w": w, "g": g, "b": b}


def test_groups_match_enumeration():
    assert_posterior_matches(normal_groups)


def test_wrong_group_boundaries_are_detected(monkeypatch):
    def drop_last_effect(workspace):
        workspace.starts[-1] -= 1
        return workspace

    patch_return_value(monkeypatch, spike_slab, "allocate_group_workspace", drop_last_effect)
    assert_posterior_differs(normal_groups)


PRIORS = """a ~ dnorm(0, 1); for (j in 1:2) { g[j] ~ dbern(0.6); b[j] ~ dnorm(0.5, 1) }
"""
U, COUNTS = np.array([0.3, np.nan, np.nan, -0.5, 1.2, 0.1]), np.array([1, 0, np.nan, np.nan, 0, 1])


def draw_coefficients(rng):
    """Return the nodes of `PRIORS`, and the intercept and the two effects as columns."""
    a, g, b = rng.normal(size=N), 1.0 * (rng.random((N, 2)) < 0.6), rng.normal(0.5, 1, (N, 2))
    return {"a": a, "g": g, "b": b}, (a[:, None], *(g * b).T[:, :, None])


def impute_draws(data, draws):
    return np.where(np.isnan(data), draws, data)


@define_case(
    PRIORS
    + """m ~ dnorm(0, 1); f ~ dbeta(2, 2); tau ~ dgamma(4, 4)
    for (i in 1:6) { u[i] ~ dnorm(m, 2); x[i] ~ dbin(f, 2)
    y[i] ~ dnorm(a + g[1] * b[1] * (2 * u[i] - 1) + (x[i] - 1) * b[2] * g[2], tau) }""",
    {"g": SAMPLER, "u": SAMPLER, "x": SAMPLER},
    u=U,
    x=COUNTS,
    y=Y,
)
def normal_and_binomial_cells(rng):
    values, (a, first, second) = draw_coefficients(rng)
    m, f, tau = rng.normal(np.nansum(U) * 2 / 9, 1 / 3, N), rng.beta(4, 8, N), rng.gamma(4, 0.25, N)
    u = impute_draws(U, rng.normal(m[:, None], 0.5**0.5, (N, 6)))
    x = impute_draws(COUNTS, rng.binomial(2, f[:, None], (N, 6)))
    log_weights = compute_normal_log_density(Y, a + first * (2 * u - 1) + second * (x - 1), tau)
    return log_weights, values | {"m": m, "f": f, "tau": tau, "u": u, "x": x}


@define_case(
    PRIORS
    + """for (i in 1:6) { X[i, 1] ~ dnorm(0, 1); X[i, 2] ~ dbern(ilogit(X[i, 1]))
    y[i] ~ dbin(ilogit(a + inprod(X[i, ], g * b)), 3) }""",
    {"g": SAMPLER},
    X=np.column_stack([U, COUNTS]),
    y=SUCCESSES,
)
def cells_that_other_cells_depend_on(rng):
    values, (a, first, second) = draw_coefficients(rng)
    u = impute_draws(U, rng.normal(size=(N, 6)))
    x = impute_draws(COUNTS, rng.random((N, 6)) < special.expit(u))
    log_weights = stats.binom.logpmf(SUCCESSES, 3, special.expit(a + first * u + second * x))
    log_weights += np.where(np.isnan(COUNTS), 0, stats.bernoulli.logpmf(x, special.expit(u)))
    return log_weights.sum(axis=1), values | {"X": np.dstack([u, x])}


@define_case(
    PRIORS
    + """for (i in 1:6) { u[i] ~ dnorm(0, 1) T(-1, )
    y[i] ~ dnorm(a + g[1] * b[1] * u[i] + g[2] * b[2] * u[i] * u[i], 1) }""",
    {"g": SAMPLER},
    u=U,
    y=Y,
)
def missing_value_in_two_cells(rng):
    values, (a, first, second) = draw_coefficients(rng)
    u = impute_draws(U, stats.truncnorm.rvs(-1, np.inf, size=(N, 6), random_state=rng))
    return compute_normal_log_density(Y, a + first * u + second * u**2), values | {"u": u}


@pytest.mark.parametrize(
    "case",
    [
        probit_groups_without_intercept,
        normal_and_binomial_cells,
        cells_that_other_cells_depend_on,
        missing_value_in_two_cells,
    ],
)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def test_wrong_cell_slopes_are_detected(monkeypatch):
    def halve_slopes(cells, indices, slopes, *priors):
        return cells, indices, slopes / 2, *priors

    patch_arguments(monkeypatch, spike_slab_rule, "build_imputation", halve_slopes)
    assert_posterior_differs(normal_and_binomial_cells)


@pytest.mark.parametrize("case", [normal_groups, normal_and_binomial_cells])
def test_restored_chain_continues_identically(case):
    assert_restored_chain_continues(case.build_model())


@pytest.mark.parametrize(
    "body",
    [
        "u[i] ~ dnorm(b[1], 1); y[i] ~ dnorm(g[1] * b[1] * u[i] + g[2] * b[2] * i, 1)",
        "u[i] ~ dnorm(0, 1); y[i] ~ dnorm(g[1] * exp(b[1] * u[i]) + g[2] * b[2] * i, 1)",
        "u[i] ~ dnorm(0, 1); y[i] ~ dnorm(g[1] * b[1] * (u[i] - a) + g[2] * b[2] * i, 1)",
        "u[i] ~ dnorm(0, 1); y[i] ~ dnorm(a + g[1] * (b[1] * (1e9 + i) + b[2] * u[i]), 1)",
    ],
    ids=["prior reads a slab", "nonlinear", "unknown center", "nearly constant in a group"],
)
def test_near_misses_are_rejected(body):
    text = f"model {{ {PRIORS} for (i in 1:6) {{ {body} }} }}"
    assert jagslite.Model(text, {"u": U, "y": Y}, seed=1, cores=1).plan["b"] != SAMPLER


@pytest.mark.parametrize(("p", "sampler"), [(12, f"{SAMPLER}, Metropolis"), (140, SAMPLER)])
def test_probit_sampler_is_chosen_by_width(p, sampler):
    text = """model { for (j in 1:p) { g[j] ~ dbern(0.1); b[j] ~ dnorm(0, 1) }
    for (i in 1:20) { y[i] ~ dbern(phi(inprod(X[i, ], g * b))) } }"""
    data = {"X": np.random.default_rng(0).normal(size=(20, p)), "y": np.arange(20) % 2, "p": p}
    assert jagslite.Model(text, data, seed=1, cores=1).plan["g"] == sampler
