"""`cut`, against draws that are made stage by stage in NumPy."""

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.mcmc.cut import CutParameters
from jagslite.planner.rules import cuts
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    draw_categories,
    patch_arguments,
)

DRAW_COUNT = 20_000


@define_case(
    """theta ~ dbeta(1, 1) r ~ dbin(theta, 10)
    phi ~ dnorm(0, 1) y ~ dnorm(cut(theta) + phi, 4)
    psi ~ dnorm(cut(phi), 1) w ~ dnorm(psi + cut(theta), 1)
    total <- theta + phi + psi""",
    {"theta": "integrated out", "psi": "Gaussian block, integrated out"},
    r=3,
    y=3,
    w=-1,
)
def nested_exact(rng):
    theta = rng.beta(4, 8, DRAW_COUNT)
    phi = rng.normal(0.8 * (3 - theta), 0.2**0.5)
    psi = rng.normal((phi - 1 - theta) / 2, 0.5**0.5)
    return 0.0, {"theta": theta, "phi": phi, "psi": psi, "total": theta + phi + psi}


# The conditional mean of `a` moves by about 10 of its standard deviations between iterations.
@define_case(
    """theta ~ dnorm(0, 1) z ~ dnorm(theta, 1)
    a ~ dunif(-50, 50) y ~ dlogis(a + 10 * cut(theta), 2)
    b ~ dunif(-50, 50) w ~ dlogis(b - cut(a), 2)
    s ~ dunif(-50, 50) v ~ dlogis(s - b, 2)
    first <- a + 10 * theta
    second <- b - a
    third <- s - b""",
    {"b": "NUTS"},
    draws=1500,
    z=0,
    y=1,
    w=2,
    v=0,
)
def nested_nonconjugate(rng):
    theta = rng.normal(0, 0.5**0.5, DRAW_COUNT)
    first, second, third = rng.logistic([[1], [2], [0]], 0.5, (3, DRAW_COUNT))
    return 0.0, {"theta": theta, "first": first, "second": second, "third": third}


# Single-site updates of two correlated nodes have an autocorrelation of 0.96.
@define_case(
    """theta ~ dnorm(0, 1) a ~ dnorm(3 * cut(theta), 1) b ~ dnorm(a, 25) y ~ dnorm(b, 0.01)
    residual <- a - 3 * theta""",
    {},
    draws=1000,
    y=0,
)
def slow_gibbs(rng):
    theta, gain = rng.normal(size=DRAW_COUNT), 1 / 101.04
    return 0.0, {"theta": theta, "residual": rng.normal(-3 * theta * gain, (1 - gain) ** 0.5)}


@define_case(
    """theta ~ dgamma(2, 1) n ~ dpois(theta)
    phi ~ dunif(cut(theta), cut(theta) + 1) y ~ dbern(exp(-phi))
    excess <- phi - theta""",
    {},
    draws=1500,
    n=3,
    y=1,
)
def moving_support(rng):
    excess = -np.log1p(rng.random(DRAW_COUNT) * np.expm1(-1))
    return 0.0, {"theta": rng.gamma(5, 0.5, DRAW_COUNT), "excess": excess}


@define_case(
    """for (i in 1:2) { k[i] ~ dcat(c(1, 1, 1)) z[i] ~ dnorm(k[i], 1) index[i] <- cut(k[i]) }
    rate ~ dgamma(1, 1) y ~ dpois(rate * (exposure[index[1]] + index[2]))""",
    {},
    z=[1.5, 3],
    y=9,
    exposure=[1, 4, 9],
)
def several_discrete_cuts(rng):
    weights = np.exp(-0.5 * (np.array([[1.5], [3]]) - [1, 2, 3]) ** 2)
    k = draw_categories(rng, np.broadcast_to(weights, (DRAW_COUNT, 2, 3))) + 1
    return 0.0, {"k": k, "rate": rng.gamma(10, 1 / (1 + k[:, 0] ** 2 + k[:, 1]))}


CASES = nested_exact, nested_nonconjugate, moving_support, several_discrete_cuts


@pytest.mark.parametrize("case", [*CASES, slow_gibbs.with_samplers("gibbs")])
def test_draws_have_the_cut_distribution(case):
    assert_posterior_matches(case)


def test_one_transition_for_each_value_of_the_cut_is_wrong(monkeypatch):
    monkeypatch.setattr(cuts, "_repeat_kernels", lambda stage, *_: stage)
    assert_posterior_differs(slow_gibbs.with_samplers("gibbs"))


def test_shared_parameter_without_a_cut_is_an_error():
    text = """model { theta ~ dnorm(0, 1) tau ~ dexp(1) phi ~ dnorm(0, 1)
    z ~ dnorm(theta, tau) y ~ dnorm(cut(theta) + phi, tau) }"""
    with pytest.raises(jagslite.ModelError, match="`theta` is above a `cut`"):
        jagslite.Model(text, {"z": 0, "y": 1})


def test_impossible_lower_part_is_an_error():
    text = "model { theta ~ dunif(0, 2) phi ~ dunif(0, 1) y ~ dunif(0, phi + cut(theta)) }"
    with pytest.raises(jagslite.ModelError, match="no values of `phi`"):
        jagslite.sample(text, {"y": 1.2}, chains=1, warmup=100, draws=10, seed=1)


@define_case(
    """theta ~ dnorm(0, 1) z ~ dnorm(theta, 1) s ~ dexp(1)
    for (i in 1:3) { u[i] ~ dnorm(cut(theta), 1 / s^2) y[i] ~ dlogis(u[i] - cut(theta), 1) }""",
    {"u": "NUTS"},
    z=1,
    y=[0.5, -1, 0.2],
)
def effects_around_a_cut(rng):
    theta, s = rng.normal(0.5, 0.5**0.5, (DRAW_COUNT, 1)), rng.exponential(1, (DRAW_COUNT, 1))
    deviations = s * rng.standard_normal((DRAW_COUNT, 3))
    log_weights = stats.logistic.logpdf([0.5, -1, 0.2], deviations).sum(axis=1)
    return log_weights, {"s": s, "u": theta + deviations}


def get_max_transition_count(model):
    states = (s for chain in model._runner.chains for _, s in chain.kernel_state.iterate_states())
    parameters = (s.parameters for s in states if isinstance(s.parameters, CutParameters))
    return max(each.transition_count[0] for each in parameters)


def test_effects_around_a_cut_have_the_cut_distribution():
    assert_posterior_matches(effects_around_a_cut)


@pytest.mark.parametrize("keeps_coordinates", [True, False])
def test_effects_follow_their_mean_in_a_few_transitions(monkeypatch, keeps_coordinates):
    if not keeps_coordinates:
        patch_arguments(monkeypatch, cuts, "CutKernel", lambda _, *others: ([], *others))
    text = """model { theta ~ dnorm(0, 1) z ~ dnorm(theta, 1) s ~ dexp(20)
      for (i in 1:3) { u[i] ~ dnorm(cut(theta), 1 / s^2) y[i] ~ dbern(ilogit(u[i])) } }"""
    model = jagslite.Model(text, {"z": 1, "y": [1, 0, 1]}, chains=6, seed=1, cores=1)
    model.update(220)
    assert (get_max_transition_count(model) <= 8) == keeps_coordinates
