"""Jumps between submodels, against quadrature, closed forms and importance sampling."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jagslite
from jagslite.planner.rules import submodels
from jagslite.results.diagnostics import compute_mean_ess
from tests.reference_posterior import (
    MAX_Z_SCORE,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    compute_normal_log_density,
    compute_poisson_log_density,
    define_case,
    patch_return_value,
)
from tests.reference_posterior import REFERENCE_DRAW_COUNT as N

JUMPS = "enumeration of submodels"
X = np.array([[-1.2, -0.5, 0.0, 0.4, 0.9, 1.3], [0.3, -1.0, 0.5, -0.2, 1.1, 0.6]])
COUNTS = [1, 0, 2, 1, 4, 3]


@define_case(
    """m ~ dcat(p); for (k in 1:2) { a[k] ~ dnorm(0, 1); b[k] ~ dt(0, 2, 12) }
    for (i in 1:6) { y[i] ~ dpois(exp(a[m] + b[m] * X[m, i])) }""",
    {"m": JUMPS, "a": "NUTS"},
    p=[1, 2],
    X=X,
    y=COUNTS,
)
def indexed_regressions(rng):
    m, rows = (rng.random(N) < 2 / 3).astype(int), np.arange(N)
    a, b = rng.normal(size=(N, 2)), rng.standard_t(12, (N, 2)) / np.sqrt(2)
    mean = np.exp(a[rows, m, None] + b[rows, m, None] * X[m])
    return compute_poisson_log_density(COUNTS, mean), {"m": m + 1, "a": a, "b": b}


@define_case(
    """w ~ dbeta(2, 2); z ~ dbern(w); a ~ dnorm(0, 1); s ~ dunif(0, 1.5)
    for (i in 1:6) { b[i] ~ dnorm(0, pow(s, -2)); y[i] ~ dpois(exp(a + z * b[i])) }""",
    {"z": JUMPS},
    y=COUNTS,
)
def optional_random_effect(rng):
    w, a, s = rng.beta(2, 2, N), rng.normal(size=N), rng.uniform(0, 1.5, N)
    z, b = rng.random(N) < w, s[:, None] * rng.normal(size=(N, 6))
    log_weights = compute_poisson_log_density(COUNTS, np.exp(a[:, None] + z[:, None] * b))
    return log_weights, {"z": 1.0 * z, "w": w, "a": a, "s": s, "b": b}


@define_case(
    """z ~ dbern(0.4); r ~ dgamma(3, 2); a ~ dnorm(1, 1); tau ~ dgamma(4, 4)
    for (i in 1:3) { y[i] ~ dnorm(ifelse(z, r, a), tau) }""",
    {"z": JUMPS},
    y=[1.2, 2.5, 0.4],
)
def conditional_mean(rng):
    z, r, a = rng.random(N) < 0.4, rng.gamma(3, 0.5, N), rng.normal(1, 1, N)
    tau = rng.gamma(4, 0.25, N)
    log_weights = compute_normal_log_density([1.2, 2.5, 0.4], np.where(z, r, a), tau)
    return log_weights, {"z": 1.0 * z, "r": r, "a": a, "tau": tau}


@define_case(
    """m ~ dcat(p); t ~ dunif(low[m], high[m]); y ~ dnorm(t, 0.01)""",
    {"m": JUMPS},
    p=[1, 1, 1],
    low=[0, 20, -9],
    high=[1, 24, -3],
    y=10,
)
def disjoint_supports(rng):
    m = rng.integers(3, size=N)
    t = rng.uniform(np.array([0, 20, -9])[m], np.array([1, 24, -3])[m])
    return compute_normal_log_density([10], t, 0.01), {"m": m + 1, "t": t}


@define_case(
    """m ~ dcat(q); p[1:4] ~ ddirch(A[m, ]); y[1:4] ~ dmulti(p, 3); v ~ dnorm(p[1], 9)""",
    {"m": JUMPS},
    q=[1, 1, 1],
    A=[[1, 1, 0, 2], [1, 1, 1, 0], [0, 1, 1, 1]],
    y=[2, 1, 0, 0],
    v=0.3,
)
def structural_zeros(rng):
    m = rng.integers(2, size=N)  # the third row gives the data a probability of 0
    p = rng.gamma(np.array([[1, 1, 0, 2], [1, 1, 1, 0]])[m])
    p /= p.sum(axis=1, keepdims=True)
    log_weights = np.log(p[:, 0] ** 2 * p[:, 1]) + compute_normal_log_density([0.3], p[:, 0], 9)
    return log_weights, {"m": m + 1, "p": p}


@define_case(
    """m ~ dbern(0.5); p ~ dbeta(2, 2); b ~ dnorm(0, 0.5)
    for (i in 1:8) { z[i] ~ dbern(ilogit(m * b * x[i])); y[i] ~ dbin(z[i] * p, 3) }""",
    {"m": JUMPS, "z": "summed out"},
    x=np.linspace(-1.5, 1.5, 8),
    y=[0, 0, 1, 0, 2, 0, 1, 3],
)
def occupancy_covariate(rng):
    m, p, b = rng.random(N) < 0.5, rng.beta(2, 2, N), rng.normal(0, np.sqrt(2), N)
    y = np.array([0, 0, 1, 0, 2, 0, 1, 3])
    psi = special.expit((m * b)[:, None] * np.linspace(-1.5, 1.5, 8))
    likelihood = psi * stats.binom.pmf(y, 3, p[:, None]) + (1 - psi) * (y == 0)
    return np.log(likelihood).sum(axis=1), {"m": 1.0 * m, "p": p, "b": b}


@define_case(
    """m ~ dbern(0.5); h ~ dnorm(0.5, 1); u ~ dexp(h); y ~ dnorm(m * u, 1)""",
    {"m": JUMPS},
    y=1.0,
)
def unused_node_restricts_its_parent(rng):
    m, h = rng.random(N) < 0.5, rng.normal(0.5, 1, N)
    u = rng.exponential(size=N) / np.abs(h)
    return compute_normal_log_density([1.0], m * u) + np.log(h > 0), {"m": 1.0 * m, "h": h}


@define_case(
    """m ~ dbern(0.5); a ~ dnorm(0, 1); b ~ dnorm(0, 1); t ~ dnorm(a + m * b, 1)
    c ~ dinterval(t, 1.5); y ~ dnorm(a, 1)""",
    {"m": JUMPS},
    c=1,
    y=-0.5,
)
def censored_observation(rng):
    m, (a, b) = rng.random(N) < 0.5, rng.normal(size=(2, N))
    t = rng.normal(a + m * b)
    log_weights = compute_normal_log_density([-0.5], a) + np.log(t > 1.5)
    return log_weights, {"m": 1.0 * m, "a": a, "b": b, "t": t}


@define_case(
    """m ~ dbern(0.5); P[1:2, 1:2] ~ dwish(R, 5); tau ~ dgamma(3, 3)
    y[1:2] ~ dmnorm(zero, m * P + (1 - m) * tau * I)""",
    {"m": JUMPS},
    R=4 * np.eye(2),
    I=np.eye(2),
    zero=[0, 0],
    y=[1.5, 1.8],
)
def optional_precision_matrix(rng):
    m, tau, y = rng.random(N) < 0.5, rng.gamma(3, 1 / 3, N), np.array([1.5, 1.8])
    factor = rng.normal(0, 0.5, (N, 2, 5))
    matrix = factor @ factor.swapaxes(1, 2)
    precision = np.where(m[:, None, None], matrix, tau[:, None, None] * np.eye(2))
    log_weights = 0.5 * np.linalg.slogdet(precision)[1] - 0.5 * precision @ y @ y
    return log_weights, {"m": 1.0 * m, "tau": tau, "P": matrix}


@define_case(
    """m ~ dbern(0.5); b ~ dnorm(0, 1); p ~ dbeta(3, 3)
    for (i in 1:3) { n[i] ~ dpois(2 * exp(m * b * x[i])); y[i] ~ dbin(p, n[i]) }""",
    {"m": JUMPS, "n": "summed out"},
    x=[-0.5, 0, 0.5],
    y=[0, 1, 4],
)
def latent_counts(rng):
    m, b, p = rng.random(N) < 0.5, rng.normal(size=N), rng.beta(3, 3, N)
    n = rng.poisson(2 * np.exp(np.outer(m * b, [-0.5, 0, 0.5])))
    log_weights = stats.binom.logpmf([0, 1, 4], n, p[:, None]).sum(axis=1)
    return log_weights, {"m": 1.0 * m, "b": b, "p": p, "n": n}


CASES = (
    latent_counts,
    indexed_regressions,
    optional_random_effect,
    conditional_mean,
    disjoint_supports,
    structural_zeros,
    occupancy_covariate,
    unused_node_restricts_its_parent,
    censored_observation,
    optional_precision_matrix,
)


def build_model(text, data, **options):
    return jagslite.Model(f"model {{ {text} }}", data, chains=2, seed=1, cores=1, **options)


def assert_probability_matches(model, name, value, expected):
    model.update(500)
    draws = 1.0 * (model.sample(2000, [name], check=False)[name].reshape(1, 2, -1) == value)
    sample_size = compute_mean_ess(draws)[0] if draws.std() else draws.size
    assert sample_size > 500
    error = np.sqrt(expected * (1 - expected) / sample_size) + 1e-3
    assert abs(draws.mean() - expected) < MAX_Z_SCORE * error


@pytest.mark.parametrize("case", CASES)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def test_missing_normalizing_constants_are_detected(monkeypatch):
    patch_return_value(
        monkeypatch, submodels, "_build_kernel", lambda kernel: kernel._replace(log_constant=0.0)
    )
    assert_posterior_differs(optional_random_effect)


def test_vague_poisson_regressions_match_quadrature():
    y, x = np.array([2, 1, 3, 4, 2, 7, 6, 9]), np.array([range(8), [0, 1, 1, 2, 2, 3, 5, 6]])
    a, b = np.meshgrid(np.linspace(-3, 4, 400), np.linspace(-1, 1.5, 400))
    etas = [a[..., None] + b[..., None] * row for row in x]
    masses = [special.logsumexp((y * eta - np.exp(eta)).sum(axis=2)) for eta in etas]
    text = """m ~ dcat(p); for (k in 1:2) { a[k] ~ dnorm(0, 1e-6); b[k] ~ dnorm(0, 1e-6) }
    for (i in 1:8) { for (k in 1:2) { log(mu[i, k]) <- a[k] + b[k] * x[k, i] }
    y[i] ~ dpois(mu[i, m]) }"""
    model = build_model(text, {"p": [1, 1], "x": x, "y": y})
    assert_probability_matches(model, "m", 1, special.softmax(masses)[0])


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.floats(-3, 3), min_size=2, max_size=12),
    st.lists(st.sampled_from([1e-3, 0.1, 1.0, 3.0]), min_size=2, max_size=4),
)
def test_grid_of_scales_matches_closed_form(y, grid):
    text = """k ~ dcat(p); for (j in 1:length(y)) {
    b[j] ~ dnorm(0, pow(grid[k], -2)); y[j] ~ dnorm(b[j], 1) }"""
    masses = [stats.norm.logpdf(y, 0, np.hypot(1, scale)).sum() for scale in grid]
    model = build_model(text, {"p": np.ones(len(grid)), "grid": grid, "y": y})
    assert_probability_matches(model, "k", 1, special.softmax(masses)[0])


@pytest.mark.parametrize(
    ("text", "data"),
    [
        (
            "p ~ dunif(0, 1); for (i in 1:4) { z[i] ~ dbern(0.5); y[i] ~ dbin(z[i] * p, 3) }",
            {"y": [0, 0, 0, 0]},
        ),
        (
            """for (k in 1:2) { mu[k] ~ dnorm(0, 1) }
            for (i in 1:3) { z[i] ~ dcat(p); y[i] ~ dnorm(mu[z[i]], 1) }""",
            {"p": [1, 1], "y": [0.1, 2.0, -1.0]},
        ),
        (
            "z ~ dcat(p); b ~ dt(0, 1, nu[z]); y ~ dnorm(b, 1)",
            {"p": [1, 1], "nu": [2, 30], "y": 1.0},
        ),
    ],
    ids=["occupancy", "mixture", "degrees of freedom"],
)
def test_other_discrete_nodes_are_summed_out(text, data):
    assert build_model(text, data).plan["z"] == "summed out"


def test_restored_chain_continues_identically():
    assert_restored_chain_continues(optional_random_effect.build_model(), (60, 170, 200))
