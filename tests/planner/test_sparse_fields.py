"""Sparse normal fields under other likelihoods, against importance sampling and quadrature."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.planner import planner
from jagslite.planner.analysis.coordinates import find_transforms
from jagslite.planner.rules import sparse_fields
from jagslite.runtime.chain import Chain
from tests.planner.configuration import override_config
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT as N,
)
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
    inject_density_error,
    patch_return_value,
)

FIELD, SCALE = "Gaussian block, Hamiltonian", "slice and Metropolis"
COUNTS = np.array([0, 1, 4, 2, 0, 1])
PATH = {"adj": [2, 1, 3, 2, 4, 3, 5, 4, 6, 5], "weights": [1] * 10, "num": [1, 2, 2, 2, 2, 1]}
LONG_COUNTS = np.random.default_rng(0).poisson(np.exp(np.sin(np.arange(64) / 5)))


@pytest.fixture
def allow_small_fields(monkeypatch):
    limits = replace(
        planner.DEFAULT_CONFIG.gaussian_fields,
        min_field_size=4,
        min_dependent_size=4,
        min_long_sum_length=5,
    )
    override_config(monkeypatch, max_small_block_size=3, gaussian_fields=limits)


def draw_centered_walk(rng):
    walk = rng.normal(size=(N, 6)).cumsum(axis=1)
    return walk - walk.mean(axis=1, keepdims=True)


def compute_poisson_log_likelihood(eta):
    return (COUNTS * eta - np.exp(eta)).sum(axis=1)


@define_case(
    """u[1:6] ~ car.normal(adj, weights, num, pow(s, -2))
    w[1:6] ~ car.normal(adj, weights, num, 4)
    for (i in 1:6) { y[i] ~ dpois(exp(a + u[i] + r * w[i] + v[i])); v[i] ~ dnorm(0, 9) }
    a ~ dnorm(0, 1); s ~ dunif(0, 2); r ~ dunif(0, 2)""",
    {"a": FIELD, "v": FIELD, "s": SCALE},
    y=COUNTS,
    **PATH,
)
def constrained_fields(rng):
    a, (s, r) = rng.normal(size=(N, 1)), rng.uniform(0, 2, (2, N, 1))
    u, w, v = s * draw_centered_walk(rng), draw_centered_walk(rng) / 2, rng.normal(0, 1 / 3, (N, 6))
    log_weights = compute_poisson_log_likelihood(a + u + r * w + v)
    return log_weights, {"a": a, "s": s, "r": r, "u": u, "w": w, "v": v}


@define_case(
    """u[1:6] ~ drw1(pow(s, -2), 1:6); for (i in 1:6) { y[i] ~ dnorm(a + u[i], 0.5) }
    a ~ dnorm(0, 1); s ~ dunif(0, 2)""",
    {"a": FIELD, "s": SCALE},
    y=COUNTS,
)
def constrained_field_with_normal_data(rng):
    a, s = rng.normal(size=(N, 1)), rng.uniform(0, 2, (N, 1))
    u = s * draw_centered_walk(rng)
    return -0.25 * np.square(COUNTS - a - u).sum(axis=1), {"a": a, "s": s, "u": u}


@define_case(
    """x[1] ~ dnorm(0, 1); for (t in 2:6) { x[t] ~ dnorm(rho * x[t - 1], tau) }
    for (t in 1:6) { y[t] ~ dpois(exp(x[t] - mean(x[]) + 0.3)) }
    rho ~ dnorm(0, 4); tau ~ dgamma(4, 3)""",
    {"x": FIELD, "rho": SCALE},
    y=COUNTS,
)
def centered_autoregression(rng):
    rho, tau, x = rng.normal(0, 0.5, N), rng.gamma(4, 1 / 3, N), rng.normal(size=(N, 6))
    for t in range(1, 6):
        x[:, t] = rho * x[:, t - 1] + x[:, t] / np.sqrt(tau)
    log_weights = compute_poisson_log_likelihood(x - x.mean(axis=1, keepdims=True) + 0.3)
    return log_weights, {"rho": rho, "tau": tau, "x": x}


@define_case(
    """x[1] ~ dnorm(0, 1); for (t in 2:6) { x[t] ~ dnorm(x[t - 1], 4) }
    for (t in 1:6) { y[t] ~ dt(x[t], 1, 3) }""",
    {"x": FIELD},
    y=COUNTS,
)
def heavy_tails_without_hyperparameters(rng):
    x = (rng.normal(size=(N, 6)) * [1, *[0.5] * 5]).cumsum(axis=1)
    return stats.t.logpdf(COUNTS - x, 3).sum(axis=1), {"x": x}


@define_case(
    """x[1] ~ dnorm(0, 1); for (t in 2:64) { x[t] ~ dnorm(x[t - 1], pow(s, -2)) }
    for (t in 1:64) { y[t] ~ dpois(exp(x[t])) }
    s ~ dunif(0.06, 1); last <- x[64]""",
    {"x": FIELD, "s": SCALE},
    y=LONG_COUNTS,
)
def long_random_walk(rng):
    """The forward algorithm on a grid gives the joint posterior of s and the last state."""
    grid, scales = np.linspace(-6, 4, 251), np.linspace(0.06, 1, 190)
    log_weights = []
    for s in scales:
        transition, weights = (
            stats.norm.pdf(grid[:, None] - grid, 0, s) * 0.04,
            stats.norm.pdf(grid),
        )
        for t, y in enumerate(LONG_COUNTS):
            weights = (weights @ transition if t else weights) * np.exp(y * grid - np.exp(grid))
        log_weights.append(np.log(weights))
    indices = rng.choice(scales.size * grid.size, N, p=special.softmax(np.ravel(log_weights)))
    return 0.0, {"s": scales[indices // grid.size], "last": grid[indices % grid.size]}


@pytest.mark.parametrize(
    "case",
    [
        constrained_fields,
        constrained_field_with_normal_data,
        centered_autoregression,
        heavy_tails_without_hyperparameters,
    ],
)
def test_small_field_matches_importance_sampling(case, allow_small_fields):
    assert_posterior_matches(case)


def test_long_field_matches_quadrature():
    assert_posterior_matches(long_random_walk)


def test_poor_approximation_keeps_the_posterior(monkeypatch, allow_small_fields):
    def distort(kernel):
        return kernel._replace(
            coefficient_indices=np.roll(kernel.coefficient_indices.reshape(2, -1), 1, 1).ravel()
        )

    patch_return_value(monkeypatch, sparse_fields, "_build_kernel", distort)
    assert_posterior_matches(replace(centered_autoregression, draws=20_000))


def test_wrong_density_is_detected(monkeypatch, allow_small_fields):
    inject_density_error(monkeypatch, sparse_fields, "build_differentiable_density", 0)
    assert_posterior_differs(constrained_fields)


def test_restored_chain_continues_identically(allow_small_fields):
    assert_restored_chain_continues(constrained_fields.build_model())


@pytest.mark.parametrize("seed", range(4))
def test_scale_leaves_a_distant_start_within_a_few_iterations(seed):
    rng = np.random.default_rng(seed)
    scale = rng.uniform(0.03, 0.1)
    y = rng.poisson(np.exp(5 + rng.normal(0, scale, 200).cumsum()))
    text = """model { x[1] ~ dnorm(0, 1e-4); for (t in 2:200) { x[t] ~ dnorm(x[t - 1], pow(s, -2)) }
    for (t in 1:200) { y[t] ~ dpois(exp(x[t])) }; s ~ dunif(0, 100) }"""
    model = jagslite.Model(text, {"y": y}, chains=2, seed=seed, cores=1)
    model.update(30)
    np.testing.assert_allclose(model.sample(50, ["s"], check=False)["s"].mean(axis=1), scale, 0.4)


@pytest.mark.parametrize(
    ("prior", "likelihood", "reason"),
    [
        ("dnorm(x[t - 1], tau)", "dpois(exp(x[t] * x[2]))", "multiply each other"),
        ("dnorm(x[t - 1], tau)", "dpois(1 + step(x[t]))", "jumps"),
        ("dnorm(x[t - 1], tau) T(-9, 9)", "dpois(exp(x[t]))", "outside the field"),
        ("dnorm(sin(x[t - 1]), tau)", "dpois(exp(x[t]))", "several linear predictors"),
        ("dnorm(0, tau)", "dpois(exp(x[t]))", "not a long sequence"),
    ],
)
def test_near_miss_is_rejected(prior, likelihood, reason):
    text = f"""model {{ x[1] ~ dnorm(0, 1); for (t in 2:64) {{ x[t] ~ {prior} }}
    for (t in 1:64) {{ y[t] ~ {likelihood} }}; tau ~ dgamma(1, 1) }}"""
    plan = jagslite.Model(text, {"y": LONG_COUNTS}, chains=1, seed=1).plan
    assert reason in plan.explain("tau")


def test_nuts_measures_the_information_of_a_sequence_that_is_crossed_with_other_effects():
    """An effect whose information is underestimated becomes non-centred, and pins its scale."""
    rng = np.random.default_rng(0)
    walk = rng.normal(0, 0.05, 16).cumsum()
    y = rng.poisson(np.exp(4 + walk + rng.normal(0, 0.3, (20, 1)) + rng.normal(0, 0.1, (20, 16))))
    text = """model { g[1] <- 0; for (t in 2:16) { g[t] ~ dnorm(g[t - 1], pow(s[1], -2)) }
    for (i in 1:20) { v[i] ~ dnorm(0, pow(s[2], -2))
      for (t in 1:16) { y[i, t] ~ dpois(exp(a + v[i] + g[t] + d[i, t]))
                        d[i, t] ~ dnorm(0, pow(s[3], -2)) } }
    a ~ dnorm(0, 0.01); for (k in 1:3) { s[k] ~ dunif(0, 5) } }"""
    samplers = dict.fromkeys(["g", "v", "d", "a", "s"], "nuts")
    model = jagslite.Model(text, {"y": y}, chains=1, seed=1, samplers=samplers)
    (transform,) = find_transforms(model._compiled.planner_state.kernels)
    effects = transform.noncentering
    chain = Chain.from_initial_values(model._compiled, 1, {})
    chain.run_iterations(110)
    information = chain.context.state[effects._state_indices[1, effects._effects.coupled_indices]]
    np.testing.assert_allclose(information, y.sum(axis=0)[1:], rtol=0.2)


POSITIONS = np.linspace(0, 1, 24)
SPLINE_BASIS = np.maximum(POSITIONS[:, None] - np.linspace(0, 0.9, 20), 0)
SPLINE_COUNTS = np.random.default_rng(0).poisson(np.exp(np.sin(3 * POSITIONS)))


@define_case(
    """for (k in 1:20) { u[k] ~ dnorm(0, pow(s, -2)) } a ~ dnorm(0, 1); s ~ dunif(0, 1)
    for (i in 1:24) { y[i] ~ dpois(exp(a + inprod(Z[i, ], u))) }""",
    {"u": FIELD, "s": SCALE},
    y=SPLINE_COUNTS,
    Z=SPLINE_BASIS,
)
def penalized_spline(rng):
    a, s = rng.normal(size=(N, 1)), rng.random((N, 1))
    u = s * rng.normal(size=(N, 20))
    eta = a + u @ SPLINE_BASIS.T
    return (SPLINE_COUNTS * eta - np.exp(eta)).sum(axis=1), {"a": a, "s": s, "u": u}


def test_penalized_coefficients_of_a_collinear_basis_form_a_field():
    assert_posterior_matches(penalized_spline)


def test_wrong_density_of_a_collinear_basis_is_detected(monkeypatch):
    inject_density_error(monkeypatch, sparse_fields, "build_differentiable_density", 0)
    assert_posterior_differs(penalized_spline)


def test_penalized_coefficients_of_unrelated_columns_are_left_to_nuts():
    data = {"y": SPLINE_COUNTS, "Z": np.random.default_rng(1).normal(size=(24, 20))}
    assert replace(penalized_spline, data=data).build_model().plan["u"] == "NUTS"
