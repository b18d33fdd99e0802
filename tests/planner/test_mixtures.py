"""Stick-breaking and Dirichlet mixtures of normals, sampled through their sufficient statistics."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.planner.rules import mixtures
from jagslite.results.diagnostics import compute_mean_ess
from tests.planner.configuration import override_config
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
    draw_categories,
    patch_arguments,
    patch_return_value,
)

SIZE, Y = REFERENCE_DRAW_COUNT, np.array([-1.2, -0.9, 0.1, 1.4, 1.1])
PLAN = {"z": "enumeration", "mu": "Gaussian block"}
WEIGHTS = """alpha ~ dgamma(4, 2)  w[1] <- v[1]
    for (k in 2:4) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }"""
TRUNCATED = f"""{WEIGHTS}  v[4] <- 1
    for (k in 1:3) {{ v[k] ~ dbeta(1, alpha) T(0.05, 0.8) }}
    for (k in 1:4) {{ tau[k] ~ dgamma(3, 1)  mu[k] ~ dnorm(0, 0.3 * tau[k]) }}
    for (i in 1:5) {{ z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], tau[z[i]]) }}"""


@pytest.fixture(autouse=True)
def keep_allocations(monkeypatch):
    override_config(
        monkeypatch,
        max_summed_value_count=3,
        observations_per_mixture_sweep=3,
        component_move_factor=10.0,
    )


def weigh_prior_draws(rng, v, mu, sd, **values):
    weights = v * np.cumprod(np.c_[np.ones(SIZE), 1 - v[:, :-1]], axis=1)
    weights /= weights.sum(axis=1, keepdims=True)
    joint = weights[:, None] * stats.norm.pdf(Y[:, None], mu[:, None], sd[:, None])
    values |= {"z": draw_categories(rng, joint) + 1.0, "mu": mu, "w[1]": v[:, 0]}
    return np.log(joint.sum(axis=2)).sum(axis=1), values


@define_case(TRUNCATED, PLAN | {"tau": "conjugate gamma", "v": "conjugate beta"}, y=Y)
def truncated_sticks(rng):
    alpha, tau = rng.gamma(4, 0.5, (SIZE, 1)), rng.gamma(3, 1, (SIZE, 4))
    v = 1 - rng.uniform(0.2**alpha, 0.95**alpha, (SIZE, 3)) ** (1 / alpha)
    mu = rng.normal(0, (0.3 * tau) ** -0.5)
    return weigh_prior_draws(rng, np.c_[v, np.ones(SIZE)], mu, tau**-0.5, alpha=alpha, tau=tau)


@define_case(
    f"""{WEIGHTS}  sigma ~ dunif(0.3, 2)
    for (k in 1:4) {{ v[k] ~ dbeta(1, alpha)  mu[k] ~ dnorm(k - 2, 1) }}
    for (i in 1:5) {{ z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], pow(sigma, -2)) }}""",
    PLAN | {"sigma": "slice"},
    y=Y,
)
def rescaled_weights_and_unequal_priors(rng):
    alpha, sigma = rng.gamma(4, 0.5, (SIZE, 1)), rng.uniform(0.3, 2, (SIZE, 1))
    v, mu = rng.beta(1, alpha, (SIZE, 4)), rng.normal([-1, 0, 1, 2], 1, (SIZE, 4))
    return weigh_prior_draws(rng, v, mu, sigma, alpha=alpha, sigma=sigma)


def draw_sticks(rng):
    alpha = rng.gamma(4, 0.5, (SIZE, 1))
    return alpha, np.c_[rng.beta(1, alpha, (SIZE, 3)), np.ones(SIZE)]


def format_mixture(priors):
    return f"""{WEIGHTS}  v[4] <- 1  for (k in 1:3) {{ v[k] ~ dbeta(1, alpha) }}
        for (k in 1:4) {{ {priors} }}
        for (i in 1:5) {{ z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], tau[z[i]]) }}"""


@define_case(
    format_mixture("mu[k] ~ dunif(-2, 2)  s[k] ~ dunif(0.3, 2)  tau[k] <- pow(s[k], -2)"), {}, y=Y
)
def bounded_standard_deviations(rng):
    (alpha, v), s = draw_sticks(rng), rng.uniform(0.3, 2, (SIZE, 4))
    return weigh_prior_draws(rng, v, rng.uniform(-2, 2, (SIZE, 4)), s, alpha=alpha, s=s)


@define_case(
    format_mixture("mu[k] ~ dnorm(0, 1)  s[k] ~ dgamma(4, 4 + k)  tau[k] <- 1 / s[k]"), {}, y=Y
)
def variances(rng):
    (alpha, v), s = draw_sticks(rng), rng.gamma(4, 1 / np.arange(5, 9), (SIZE, 4))
    return weigh_prior_draws(rng, v, rng.normal(0, 1, (SIZE, 4)), s**0.5, alpha=alpha, s=s)


@define_case(format_mixture("e[k] ~ dnorm(0, 1)  mu[k] <- 2 * e[k]  tau[k] <- k"), {}, y=Y)
def derived_means(rng):
    (alpha, v), sd = draw_sticks(rng), np.arange(1, 5)[None] ** -0.5
    return weigh_prior_draws(rng, v, rng.normal(0, 2, (SIZE, 4)), sd, alpha=alpha)


@define_case(
    """w[1:4] ~ ddirch(c(0.2, 0.5, 1, 2))
    for (k in 1:4) { mu[k] ~ dnorm(0, 1)  tau[k] ~ dgamma(3, 1) }
    for (i in 1:5) { z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], tau[z[i]]) }""",
    PLAN | {"w": "conjugate Dirichlet"},
    y=Y,
)
def dirichlet_weights(rng):
    w, tau = rng.dirichlet([0.2, 0.5, 1, 2], SIZE), rng.gamma(3, 1, (SIZE, 4))
    v = w / np.cumsum(w[:, ::-1], axis=1)[:, ::-1]
    return weigh_prior_draws(rng, v, rng.normal(0, 1, (SIZE, 4)), tau**-0.5, w=w, tau=tau)


@pytest.mark.parametrize(
    "case",
    [
        truncated_sticks,
        rescaled_weights_and_unequal_priors,
        bounded_standard_deviations,
        variances,
        derived_means,
        dirichlet_weights,
    ],
)
def test_posterior_matches_reference(case):
    plan = str(assert_posterior_matches(case).plan)
    assert "count, mean and variance" in plan
    assert ("split and merge" in plan) == (case is not derived_means)


def test_posterior_is_exact_under_an_inaccurate_quadrature(monkeypatch):
    def shift_nodes(quadrature):
        return quadrature._replace(nodes=quadrature.nodes + 0.7)

    patch_return_value(monkeypatch, mixtures, "build_data_quadrature", shift_nodes)
    assert_posterior_matches(variances)


def test_posterior_is_exact_if_only_some_components_are_moved(monkeypatch):
    override_config(monkeypatch, min_moved_component_size=1.5, max_mixture_node_count=2)
    assert_posterior_matches(variances)


@pytest.mark.parametrize("case", [variances, dirichlet_weights])
def test_component_moves_with_a_wrong_prior_are_detected(monkeypatch, case):
    def halve_prior(outputs, *inputs):
        return 0.5 * outputs if inputs else outputs, *inputs

    patch_arguments(monkeypatch, mixtures, "Program", halve_prior)
    assert_posterior_differs(case)


@pytest.mark.parametrize(
    "priors",
    [
        "mu[k] ~ dnorm(0, 1)  tau[k] <- k",
        "mu[k] ~ dnorm(0, 1)  tau[k] <- exp(mu[k])",
        "mu[k] ~ dnorm(0, 1)  s[k] ~ dnorm(0, 1)  tau[k] <- pow(s[k], -2)",
        "mu[k] ~ dnorm(0, 1)  s[k] ~ dexp(1)  tau[k] <- 1 + s[k]",
        "mu[k] ~ dpois(3)  tau[k] ~ dexp(1)",
    ],
)
def test_other_parameterizations_have_no_component_moves(priors):
    model = replace(variances, text=format_mixture(priors)).build_model()
    assert "split and merge" not in str(model.plan)


@pytest.mark.parametrize(
    ("old", "new"), [("mu[z[i]],", "2 * mu[z[i]],"), ("dcat(w[])", "dcat(w[] + 0.1)")]
)
def test_other_dirichlet_mixtures_are_not_summarized(old, new):
    model = replace(dirichlet_weights, text=dirichlet_weights.text.replace(old, new)).build_model()
    assert "count, mean and variance" not in str(model.plan)


def compute_component_count_ess():
    """Return the ESS of the number of components, pooled over chains since it varies among them."""
    y = np.random.default_rng(0).normal(np.tile([-1.0, 1.0], 1000), 0.7)
    text = format_mixture("mu[k] ~ dnorm(0, 0.1)  tau[k] ~ dgamma(2, 1)")
    text = text.replace(":5", ":2000").replace(":4", ":10").replace(":3", ":9")
    model = jagslite.Model(
        f"model {{ {text.replace('v[4]', 'v[10]')} }}", {"y": y}, chains=6, seed=1
    )
    model.update(50)
    counts = (model.sample(400, "w", check=False)["w"] > 0.02).sum(axis=2)
    return compute_mean_ess(1.0 * counts[None]).item()


def test_number_of_overlapping_components_mixes_only_with_splits_and_merges(monkeypatch):
    assert compute_component_count_ess() > 130
    patch_return_value(monkeypatch, mixtures, "_find_moved_variables", lambda _: None)
    assert compute_component_count_ess() < 110


def test_allocations_without_their_weights_are_detected(monkeypatch):
    def halve_first_part(parts):
        return ([0.5 * parts[0], *parts[1:]],)

    patch_arguments(monkeypatch, mixtures, "concatenate", halve_first_part)
    assert_posterior_differs(derived_means)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mu[z[i]],", "mu[z[i]] + 0.1 * i,"),
        ("tau[z[i]])", "tau[z[i]]) T(-2,)"),
        ("dnorm(mu[z[i]]", "dlogis(mu[z[i]]"),
        ("y[i] ~", "y[i] ~ dnorm(mu[z[6 - i]] + mu[z[i]], 1)  unused[i] ~"),
    ],
)
def test_other_likelihoods_are_not_summarized(old, new):
    model = replace(truncated_sticks, text=TRUNCATED.replace(old, new)).build_model()
    assert "count, mean and variance" not in str(model.plan)


def test_restored_chain_continues_identically():
    assert_restored_chain_continues(truncated_sticks.build_model())


def test_allocations_beyond_one_block_follow_their_observations():
    y = np.random.default_rng(0).normal(np.tile([-20.0, 20.0], 150), 0.3)
    text = TRUNCATED.replace("1:5", "1:300").replace("0.3 * tau[k]", "0.001")
    fit = jagslite.Model(f"model {{ {text} }}", {"y": y}, seed=1)
    fit.update(200)
    draws = fit.sample(20, ["z", "mu"], check=False)
    means = np.take_along_axis(draws["mu"], draws["z"].astype(int) - 1, axis=2)
    assert np.abs(means - y).max() < 5
