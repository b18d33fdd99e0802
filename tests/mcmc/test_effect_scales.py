"""The scale of weakly identified effects mixes under a vague prior, whatever their family."""

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.density import noncentering
from jagslite.density.noncentering import PartialNoncentering
from jagslite.density.transform import Transform
from jagslite.planner.analysis.coordinates import find_transforms
from tests.reference_posterior import (
    MIN_ESS,
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_max_z_score,
    compute_poisson_log_density,
    define_case,
    inject_density_error,
    patch_return_value,
)

COUNTS = np.array([4, 7, 3, 2, 5, 4])
PRIOR = "tau ~ dgamma(0.001, 0.001) log_tau <- log(tau) "
LOG_PRECISION_RANGE = (-8.0, 10.0)  # beyond which the posterior has a negligible mass


def draw_effects(rng, family, mean, scale, low, high):
    below, above = (family.cdf((bound - mean) / scale) for bound in (low, high))
    return mean + scale * family.ppf(rng.uniform(below, above))


def define_effects(name, relations, family, is_walk=False, low=-np.inf, high=np.inf):
    """Return the case in which `relations` define the log rate b[i] of each count."""

    def reference(rng):
        log_tau = rng.uniform(*LOG_PRECISION_RANGE, 60_000)
        effects = [np.full(len(log_tau), 1.5)]
        for _ in COUNTS:
            mean = effects[-1 if is_walk else 0]
            effects.append(draw_effects(rng, family, mean, np.exp(-log_tau / 2), low, high))
        b = np.transpose(effects[1:])
        log_prior = 0.001 * log_tau - 0.001 * np.exp(log_tau)
        log_weights = log_prior + compute_poisson_log_density(COUNTS, np.exp(b))
        return log_weights, {"log_tau": log_tau, "b": np.insert(b, 0, 1.5, axis=1)}

    reference.__name__ = name
    text = f"{PRIOR} b[1] <- 1.5 for (i in 2:7) {{ {relations} y[i - 1] ~ dpois(exp(b[i])) }}"
    return Case(reference, text, {"y": COUNTS}, {"tau": "NUTS"}, draws=1500)


LAPLACE = define_effects("laplace", "b[i] ~ ddexp(1.5, sqrt(tau))", stats.laplace)
CASES = [
    LAPLACE,
    define_effects("logistic", "b[i] ~ dlogis(1.5, sqrt(tau))", stats.logistic),
    define_effects(
        "lognormal_walk", "r[i] ~ dlnorm(b[i - 1], tau) b[i] <- log(r[i])", stats.norm, is_walk=True
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_scale_matches_importance_sampling(case):
    assert "non-centred" in str(assert_posterior_matches(case).plan)


def test_wrong_density_of_the_effects_is_detected(monkeypatch):
    inject_density_error(monkeypatch, Transform, "build_program", 2)
    assert_posterior_differs(LAPLACE)


def get_curvatures(model):
    """Return the h of each effect, in the first chain."""
    (effects,) = (t.noncentering for t in find_transforms(model._compiled.planner_state.kernels))
    return model._runner.chains[0].context.state[effects._state_indices[1]]


def compute_curvature_error():
    """Return the largest relative error of h for two crossed factors that share one relation."""
    text = """model { for (k in 1:2) { s[k] ~ dunif(0, 10)
        for (i in 1:n[k]) { u[k, i] ~ dnorm(0, pow(s[k], -2)) } }
      for (i in 1:n[1]) { for (j in 1:n[2]) { y[i, j] ~ dnorm(u[1, i] + u[2, j], 1) } } }"""
    data = {"n": [30, 3], "y": np.random.default_rng(0).normal(size=(30, 3))}
    model = jagslite.Model(text, data, chains=1, seed=1, samplers={"u": "nuts", "s": "nuts"})
    h = get_curvatures(model)
    exact = np.append(np.full(30, 3.0), np.full(3, 30.0))  # each effect's count of responses
    return np.abs(h / exact - 1).max()


def test_crossed_factors_of_one_relation_get_exact_curvatures():
    assert compute_curvature_error() < 1e-3


def test_probing_crossed_factors_together_is_detected(monkeypatch):
    patch_return_value(monkeypatch, noncentering, "_label_batches", np.zeros_like)
    assert compute_curvature_error() > 0.3


@define_case(
    """m ~ dnorm(0, 1e-4)  s ~ dunif(0, 1.5)
    for (i in 1:6) { u[i] ~ dnorm(m, pow(s, -2))  b[i] <- u[i] - mean(u) + 1.5
      y[i] ~ dpois(exp(b[i])) }""",
    {"u": "NUTS"},
    draws=1500,
    y=[1, 14, 3, 2, 9, 4],
)
def centered_by_subtraction(rng):
    m, s = rng.normal(0, 100, 400_000), rng.uniform(0, 1.5, 400_000)
    deviations = s[:, None] * rng.normal(size=(len(s), 6))
    b = deviations - deviations.mean(axis=1, keepdims=True) + 1.5
    return compute_poisson_log_density([1, 14, 3, 2, 9, 4], np.exp(b)), {"m": m, "s": s, "b": b}


def test_effects_that_drift_with_their_mean_match_importance_sampling():
    assert_posterior_matches(centered_by_subtraction)


def test_scale_is_slow_if_the_drift_is_ignored(monkeypatch):
    patch_return_value(monkeypatch, PartialNoncentering, "_mark_drifting", np.zeros_like)
    case = centered_by_subtraction
    assert compute_max_z_score(case, case.build_model())[1] < MIN_ESS


def count_zero_curvatures():
    """The mean couples 60 effects with very different data, so their estimates of h are noisy."""
    text = """model { s ~ dunif(0, 10)
      for (i in 1:60) { u[i] ~ dnorm(0, pow(s, -2))  y[i] ~ dnorm(u[i] - mean(u), w[i]) } }"""
    data = {"y": np.random.default_rng(0).normal(size=60), "w": np.geomspace(1e2, 1e6, 60)}
    model = jagslite.Model(text, data, chains=1, seed=1, samplers={"u": "nuts", "s": "nuts"})
    model.update(101)
    return np.count_nonzero(get_curvatures(model) == 0)


def test_noise_gives_no_informed_effect_the_noncentered_form():
    assert count_zero_curvatures() == 0


def test_curvatures_without_a_lower_limit_are_detected(monkeypatch):
    patch_return_value(monkeypatch, noncentering, "_compute_standard_errors", np.zeros_like)
    assert count_zero_curvatures() > 0
