"""Nonlinear mixed models with vague priors reach their posterior without initial values."""

import numpy as np
import pytest
from scipy import optimize

import jagslite
from jagslite.planner import planner
from jagslite.planner.rules import pooled_start

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
REASON = "warm-up starts from a fit without random effects"
TIMES, LOG_MEANS = np.linspace(100, 1600, 8), np.log([190.0, 720.0, 350.0])
CURVE = "p[j, 1] / (1 + exp((p[j, 2] - t[i]) / p[j, 3]))"
PRIORS = {
    "normal": "for (k in 1:3) { x[j, k] ~ dnorm(m[k], tau[k]) p[j, k] <- exp(x[j, k]) }",
    "lognormal": "for (k in 1:3) { p[j, k] ~ dlnorm(m[k], tau[k]) }",
    "centred at 0": "for (k in 1:3) { x[j, k] ~ dnorm(0, tau[k]) p[j, k] <- exp(m[k] + x[j, k]) }",
}


def compute_curves(times, *log_parameters):
    asymptote, midpoint, scale = np.exp(log_parameters)
    return asymptote / (1 + np.exp((midpoint - times) / scale))


RNG = np.random.default_rng(0)
Y = compute_curves(TIMES, *RNG.normal(LOG_MEANS, 0.08, (1, 20, 3)).T) + RNG.normal(0, 5, (20, 8))


def build_model(prior, curve=CURVE, seed=1, **options):
    text = f"""model {{ for (j in 1:20) {{ {prior}
        for (i in 1:8) {{ y[j, i] ~ dnorm({curve}, noise) }} }}
      for (k in 1:3) {{ m[k] ~ dnorm(0, 1.0E-4) tau[k] ~ dgamma(0.001, 0.001) }}
      noise ~ dgamma(0.001, 0.001) }}"""
    data = {"y": Y, "t": TIMES}
    return jagslite.Model(text, data, chains=4, seed=seed, **options)


def compute_max_error(model):
    """Return how far any chain's means are from those of separate least-squares fits."""
    fits = [optimize.curve_fit(compute_curves, TIMES, y, LOG_MEANS)[0] for y in Y]
    model.update(100)
    means = np.asarray(model.sample(30, monitor=["m"])["m"]).mean(axis=1)
    return np.abs(means - np.mean(fits, axis=0)).max()


@pytest.mark.parametrize("name", PRIORS)
def test_every_chain_reaches_the_least_squares_fit(name):
    model = build_model(PRIORS[name])
    assert REASON in " ".join(str(model.plan).split())
    assert compute_max_error(model) < 0.1


def test_ratio_of_effects_with_unknown_means_gets_the_start():
    text = """model { for (j in 1:30) { a[j] ~ dnorm(m[1], tau[1]) b[j] ~ dlnorm(m[2], tau[2])
        for (i in 1:8) { y[j, i] ~ dbin(ilogit((t[i] - a[j]) / b[j]), 10) } }
      for (k in 1:2) { m[k] ~ dnorm(0, 1.0E-6) tau[k] ~ dgamma(0.001, 0.001) } }"""
    y = np.random.default_rng(0).binomial(10, compute_curves(TIMES, 0, *LOG_MEANS[1:]), (30, 8))
    model = jagslite.Model(text, {"y": y, "t": TIMES}, chains=1)
    assert REASON in " ".join(str(model.plan).split())


def test_chain_stays_on_a_plateau_without_the_rule(monkeypatch):
    rules = [rule for rule in planner.DEFAULT_RULES if rule is not pooled_start.add_pooled_start]
    monkeypatch.setattr(planner, "DEFAULT_RULES", tuple(rules))
    assert any(compute_max_error(build_model(PRIORS["normal"], seed=k)) > 1 for k in range(4))


def test_start_outside_the_support_is_undone():
    """The pooled fit has a mean below the bound of the effects."""
    prior = "for (k in 1:3) { x[j, k] ~ dnorm(m[k], tau[k]) T(0, ) p[j, k] <- exp(x[j, k]) }"
    model = build_model(prior, f"1000 * {CURVE}")
    model.update(5)
    assert (np.asarray(model.sample(5, monitor=["x"])["x"]) > 0).all()


def test_crossed_effects_are_left_alone():
    model = build_model(PRIORS["normal"], "p[j, 1] / (1 + exp((p[i, 2] - t[i]) / p[j, 3]))")
    assert REASON not in " ".join(str(model.plan).split())


def test_model_that_is_linear_in_its_effects_is_left_alone():
    model = build_model(PRIORS["normal"], "x[j, 1] + x[j, 2] * t[i] + x[j, 3] * t[i]^2")
    assert REASON not in " ".join(str(model.plan).split())
