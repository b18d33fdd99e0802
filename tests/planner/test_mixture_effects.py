"""Growth mixtures: a latent class and random effects for each subject."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.mcmc.modes.kernel import ModeJumpState
from jagslite.planner import planner
from jagslite.planner.rules import mixture_effects, pooled_start
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_return_value,
)

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
INTEGRATED = "Gaussian block, integrated out"
TIMES = np.array([0.0, 1.0, 2.5])
DESIGN = np.column_stack([np.ones(3), TIMES])
RNG = np.random.default_rng(1)
Y = RNG.normal(0, 1, (14, 1)) + RNG.choice([0, 1.5], (14, 1)) * TIMES + RNG.normal(0, 1, (14, 3))
Y[0, 1] = np.nan
GROWTH_TEXT = """for (j in 1:14) { z[j] ~ dbern(w)  a[j] ~ dnorm(0, 1)
    b[j] ~ dnorm(0.3 * a[j], tau * (1 + z[j]))
    for (i in 1:3) { y[j, i] ~ dnorm(a[j] + (m * z[j] + b[j]) * t[i], noise) } }
  w ~ dbeta(2, 2)  m ~ dnorm(1, 1)  tau ~ dgamma(4, 1)  noise ~ dgamma(4, 4)"""


@define_case(GROWTH_TEXT, {"a": INTEGRATED, "b": INTEGRATED, "z": "summed out"}, y=Y, t=TIMES)
def growth_mixture(rng):
    """Weight draws of the prior by the marginal normal densities of each subject's data."""
    count = REFERENCE_DRAW_COUNT // 8
    w, m = rng.beta(2, 2, count), rng.normal(1, 1, count)
    tau, noise = rng.gamma(4, 1, count), rng.gamma(4, 0.25, count)
    log_weights, labels, slopes = np.zeros(count), [], []
    for y in Y:
        design, y, logs, draws = DESIGN[~np.isnan(y)], y[~np.isnan(y)], [], []
        for z in (0, 1):
            prior = np.outer([1, 0.3], [1, 0.3]) + np.diag([0, 1]) / (1 + z) / tau[:, None, None]
            precision = np.linalg.inv(
                design @ prior @ design.T + np.eye(len(y)) / noise[:, None, None]
            )
            residuals, cross = y - z * m[:, None] * design[:, 1], prior[:, 1] @ design.T
            gains = np.einsum("ni,nij->nj", cross, precision)
            squares = np.einsum("ni,nij,nj->n", residuals, precision, residuals)
            logs.append(np.log(w if z else 1 - w) + (np.linalg.slogdet(precision)[1] - squares) / 2)
            scales = np.sqrt(prior[:, 1, 1] - (gains * cross).sum(axis=1))
            draws.append(rng.normal((gains * residuals).sum(axis=1), scales))
        log_weights += np.logaddexp(*logs)
        labels.append(rng.random(count) < special.expit(logs[1] - logs[0]))
        slopes.append(np.where(labels[-1], draws[1], draws[0]))
    subjects = {"z": np.transpose(labels) * 1.0, "b": np.transpose(slopes)}
    return log_weights, {"w": w, "m": m, "tau": tau, "noise": noise, **subjects}


def test_parameters_classes_and_effects_match_the_reference():
    assert_posterior_matches(growth_mixture)


def test_marginal_density_keeps_its_constant():
    text = """for (j in 1:14) { z[j] ~ dbern(0.3)  a[j] ~ dnorm(m * z[j], 0.5)
      for (i in 1:2) { y[j, i] ~ dnorm(a[j], 1) } }  m ~ dexp(1)"""
    y = Y[:, ::2]
    densities = [stats.multivariate_normal([m, m], 2 + np.eye(2)).pdf(y) for m in (0, 1.5)]
    expected = np.log([0.7, 0.3] @ np.array(densities)).sum() - 1.5
    assert evaluate_planned_density(compile_model(text, y=y), m=1.5) == pytest.approx(expected)


def test_wrong_determinant_is_detected(monkeypatch):
    patch_return_value(monkeypatch, mixture_effects, "log", lambda value: 0.5 * value)
    assert_posterior_differs(growth_mixture)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a[j] + (m", "exp(a[j]) + (m"),
        ("m * z[j]", "m * z[j] * z[15 - j]"),
        ("a[j] + (m", "a[1] + (m"),
    ],
    ids=["nonlinear", "two classes", "shared effect"],
)
def test_similar_model_keeps_its_effects(old, new):
    model = replace(growth_mixture, text=GROWTH_TEXT.replace(old, new)).build_model()
    assert model.plan["a"] != INTEGRATED


def compute_min_weight(has_centered_effects=True):
    """Return the smallest mean weight in any chain, for classes of 35% and 65% of the subjects.

    Laplace's method gives the fit with an empty class a probability below 1e-10.
    """
    rng, times = np.random.default_rng(0), np.arange(6.0)
    slopes = np.where(np.arange(120) < 42, 1.5, -0.2) + rng.normal(0, 0.25, 120)
    y = rng.normal(10, 2, (120, 1)) + slopes[:, None] * times + rng.normal(0, 1, (120, 6))
    means = "ma[z[j]]", "mb[z[j]]"
    prior, shift = (means, (0, 0)) if has_centered_effects else ((0, 0), means)
    text = f"""model {{ for (j in 1:120) {{ z[j] ~ dcat(w)
        a[j] ~ dnorm({prior[0]}, tau[1])  b[j] ~ dnorm({prior[1]}, tau[2])
        for (i in 1:6) {{ y[j, i] ~ dnorm({shift[0]} + a[j] + ({shift[1]} + b[j]) * t[i], tau[3]) }}
      }}
      for (k in 1:2) {{ ma[k] ~ dnorm(0, 0.001)  m[k] ~ dnorm(0, 0.01) }}
      for (k in 1:3) {{ tau[k] ~ dgamma(0.001, 0.001) }}
      w ~ ddirch(c(1, 1))  mb <- sort(m) }}"""
    model = jagslite.Model(text, {"y": y, "t": times}, chains=4, seed=1, cores=1)
    model.update(110)
    return np.asarray(model.sample(15, monitor=["w"])["w"]).mean(axis=1).min()


@pytest.fixture
def sampled_effects(monkeypatch):
    """Keep the effects in the chain, as under data that are not normal."""
    rule = mixture_effects.integrate_out_class_effects
    rules = tuple(each for each in planner.DEFAULT_RULES if each is not rule)
    monkeypatch.setattr(planner, "DEFAULT_RULES", rules)


@pytest.mark.parametrize("has_centered_effects", [True, False])
def test_no_chain_has_an_empty_class(has_centered_effects):
    assert compute_min_weight(has_centered_effects) == pytest.approx(0.35, abs=0.07)


@pytest.mark.parametrize("has_centered_effects", [True, False])
def test_no_chain_has_an_empty_class_given_sampled_effects(sampled_effects, has_centered_effects):
    assert compute_min_weight(has_centered_effects) == pytest.approx(0.35, abs=0.07)


def test_class_stays_empty_without_relocation(sampled_effects, monkeypatch):
    monkeypatch.setattr(ModeJumpState, "_leave_low_densities", lambda *_: None)
    assert compute_min_weight() < 0.1


def test_effects_take_over_a_class_without_the_pooled_start(sampled_effects, monkeypatch):
    monkeypatch.setattr(pooled_start, "_have_class_priors", lambda *_: True)
    assert compute_min_weight(has_centered_effects=False) < 0.1
