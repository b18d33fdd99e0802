"""A scale that is updated apart from its effects also moves with them."""

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.planner import planner
from jagslite.planner.rules import interweaving
from tests.reference_posterior import (
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    patch_arguments,
)

COUNT = 14
Y = np.round(np.random.default_rng(3).normal(1.0, 1.2, COUNT), 2)
REASON = "a second update rescales their effects"
INDEPENDENT = "for (i in 1:14) { x[i] ~ dnorm(m, tau) y[i] ~ dnorm(x[i], 1) }"
WALK = """x[1] ~ dnorm(m, tau) for (i in 2:14) { x[i] ~ dnorm(x[i - 1], tau) }
  for (i in 1:14) { y[i] ~ dnorm(x[i], 1) }"""


def define_model(name, relations, covariance, scale_text, draw_precisions, **samplers):
    """Return a case whose reference integrates out x, which has the `covariance` over tau."""

    def reference(rng):
        tau, m = draw_precisions(rng, 200_000), rng.standard_normal(200_000)
        values, vectors = np.linalg.eigh(covariance)
        variances, residuals = 1 + values / tau[:, None], (Y - m[:, None]) @ vectors
        log_weights = -0.5 * (np.log(variances) + residuals**2 / variances).sum(axis=1)
        noise = np.sqrt(1 - 1 / variances) * rng.standard_normal(residuals.shape)
        x = m[:, None] + (residuals * (1 - 1 / variances) + noise) @ vectors.T
        return log_weights, {"log_tau": np.log(tau), "m": m, "x": x}

    reference.__name__ = name
    text = f"{scale_text} log_tau <- log(tau) m ~ dnorm(0, 1) {relations}"
    samplers = {"x": "gaussian", "m": "slice"} | samplers
    return Case(reference, text, {"y": Y}, {}, {"samplers": samplers})


VECTORS = np.round(np.random.default_rng(4).normal(0.0, 1.3, (COUNT, 3)), 2)


def wishart(rng):
    omega = stats.wishart.rvs(6, np.eye(3) / 2, 100_000, random_state=rng)
    covariance = np.linalg.inv(omega) + np.eye(3)
    squares = np.einsum("ij,njk,ik->n", VECTORS, np.linalg.inv(covariance), VECTORS)
    return -0.5 * (COUNT * np.linalg.slogdet(covariance)[1] + squares), {"omega": omega}


GAMMA = "tau ~ dgamma(0.5, 0.05)", lambda rng, count: rng.gamma(0.5, 20, count)
UNIFORM = "s ~ dunif(0, 1) tau <- 1 / s^2", lambda rng, count: rng.random(count) ** -2
STEPS = np.minimum.outer(np.arange(COUNT), np.arange(COUNT)) + 1.0
CASES = {
    "precision": define_model("precision", INDEPENDENT, np.eye(COUNT), *GAMMA, tau="conjugate"),
    "bounded scale": define_model("scale", INDEPENDENT, np.eye(COUNT), *UNIFORM, s="slice"),
    "matrix": Case(
        wishart,
        """omega ~ dwish(R, 6) for (i in 1:14) { x[i, 1:3] ~ dmnorm(zero, omega)
          for (k in 1:3) { y[i, k] ~ dnorm(x[i, k], 1) } }""",
        {"y": VECTORS, "R": 2 * np.eye(3), "zero": np.zeros(3)},
        {},
        {"samplers": {"x": "nuts", "omega": "conjugate"}},
    ),
    "random walk": define_model("walk", WALK, STEPS, *GAMMA, tau="conjugate"),
}


@pytest.mark.parametrize("name", CASES)
def test_posterior_matches_the_marginal_likelihood(name):
    assert REASON in " ".join(str(assert_posterior_matches(CASES[name]).plan).split())


@pytest.mark.parametrize("name", ["precision", "matrix"])
def test_move_without_its_jacobian_is_detected(monkeypatch, name):
    patch_arguments(monkeypatch, interweaving, "build_group_move", lambda *args: (*args[:-1], []))
    assert_posterior_differs(CASES[name])


def test_restored_chain_continues():
    assert_restored_chain_continues(CASES["precision"].build_model(), (0, 30, 110))


def compute_precision_ess():
    text = f"model {{ tau ~ dgamma(0.001, 0.001) m ~ dnorm(0, 1) {INDEPENDENT} }}"
    samplers = {"x": "gaussian", "m": "slice", "tau": "conjugate"}
    y = np.random.default_rng(0).normal(size=300)
    model = jagslite.Model(text.replace("14", "300"), {"y": y}, chains=2, seed=1, samplers=samplers)
    model.update(90)  # too few iterations to choose a number of repetitions
    return model.sample(1000, monitor=["tau"]).summary().ess_bulk.min()


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_weakly_identified_precision_mixes_faster_with_the_move(monkeypatch):
    with_move = compute_precision_ess()
    rules = [rule for rule in planner.DEFAULT_RULES if rule is not interweaving.add_interweaving]
    monkeypatch.setattr(planner, "DEFAULT_RULES", tuple(rules))
    assert with_move > 5 * compute_precision_ess()


@pytest.mark.parametrize(
    "samplers",
    [
        {"x": "gaussian", "m": "gaussian", "tau": "conjugate"},
        {"x": "nuts", "m": "nuts", "tau": "nuts"},
        {},
    ],
    ids=["small and exact", "one block", "integrated out"],
)
def test_move_is_left_out_where_it_gains_nothing(samplers):
    text = f"model {{ {CASES['precision'].text} }}"
    model = jagslite.Model(text, {"y": Y}, chains=1, samplers=samplers)
    assert REASON not in " ".join(str(model.plan).split())


@pytest.mark.parametrize(
    ("scale_text", "has_move"),
    [
        ("s ~ dgamma(0.001, 0.001) tau <- 1 / s^2", False),
        ("s ~ dgamma(0.001, 0.001) tau <- 1 / s", False),
        ("s ~ dlnorm(0, 1.0E-4) tau <- s", False),
        ("s ~ dgamma(0.001, 0.001) tau <- s", True),
        ("s ~ dt(0, 1, 1) T(0, ) tau <- 1 / s^2", True),
        ("s ~ dunif(0, 100) tau <- s", True),
        ("s ~ dexp(rate) rate ~ dgamma(1, 1) tau <- 1 / s^2", True),
    ],
)
def test_move_is_left_out_where_the_effects_would_round_to_their_mean(scale_text, has_move):
    text = f"model {{ {scale_text} m ~ dnorm(0, 1) {INDEPENDENT} }}"
    model = jagslite.Model(text, {"y": Y}, chains=1, samplers={"x": "gaussian", "s": "slice"})
    assert (REASON in " ".join(str(model.plan).split())) == has_move
