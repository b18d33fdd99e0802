"""Predictive scores of spatial capture-recapture, against sums over a fine grid."""

import functools

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.runtime.evaluation.predictive import box_quadrature, units

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT = """model { for (i in 1:12) { z[i] ~ dbern(psi)  s[i, 1] ~ dunif(0, 4)  s[i, 2] ~ dunif(0, 4)
    for (j in 1:9) { d2[i, j] <- pow(s[i, 1] - traps[j, 1], 2) + pow(s[i, 2] - traps[j, 2], 2)
      y[i, j] ~ dbin(z[i] * 0.4 * exp(-d2[i, j] / (2 * sigma^2)), 3) } }
  psi ~ dunif(0, 1)  sigma ~ dunif(0.3, 1) }"""
TRAPS = 1.0 + np.indices((3, 3)).reshape(2, -1).T


def compute_probabilities(centers, sigma):
    return 0.4 * np.exp(-np.square(centers[:, None] - TRAPS).sum(axis=2) / (2 * sigma**2))


RNG = np.random.default_rng(2)
Y = RNG.binomial(3, compute_probabilities(RNG.uniform(0, 4, (12, 2)), 0.5)).astype(float)
Y[8:] = 0
Y[[0, 3, 9, 10], [4, 0, 4, 1]] = np.nan


@functools.cache
def sample_fit():
    options = {"chains": 2, "warmup": 200, "draws": 40, "seed": 1, "cores": 1, "progress": False}
    return jagslite.sample(TEXT, {"y": Y, "traps": TRAPS}, monitor=["psi", "sigma"], **options)


@functools.cache
def compute_log_likelihoods(group_by):
    """Return the density of each individual, or of each count given its others, at each draw."""
    fit, rows, is_observed = sample_fit(), [], ~np.isnan(Y)
    grid, counts = (np.indices((50, 50)).reshape(2, -1).T + 0.5) * 0.08, np.nan_to_num(Y)
    for psi, sigma in zip(np.ravel(fit["psi"]), np.ravel(fit["sigma"]), strict=True):
        masses = stats.binom.pmf(
            np.arange(4)[:, None, None], 3, compute_probabilities(grid, sigma).T
        )
        terms = np.where(is_observed[:, :, None], masses[counts.astype(int), np.arange(9)], 1.0)
        totals, products = counts.sum(axis=1, keepdims=True), terms.prod(axis=1, keepdims=True)
        joint = psi * products.mean(axis=2) + (1 - psi) * (totals == 0)
        others = psi * (products / terms).mean(axis=2) + (1 - psi) * (totals == counts)
        rows.append(np.log(joint[:, 0] if group_by else (joint / others)[is_observed]))
    return np.array(rows)


def compute_max_error(group_by):
    values = compute_log_likelihoods(group_by)
    expected = np.log(np.exp(values).mean(axis=0)) - values.var(axis=0, ddof=1)
    actual = sample_fit().waic(group_by=group_by).pointwise["elpd"]
    if not group_by:
        actual = actual[[f"y[{i + 1},{j + 1}]" for i, j in np.argwhere(~np.isnan(Y))]]
    return np.abs(actual.to_numpy() - expected).max()


@pytest.mark.parametrize("group_by", [None, "i"])
def test_scores_match_the_grid(group_by):
    assert compute_max_error(group_by) < 0.02


def test_adaptive_quadrature_misses_modes_of_undetected_individuals(monkeypatch):
    monkeypatch.setattr(box_quadrature, "_MAX_INTEGRAL_ERROR", 0.0)
    assert compute_max_error("i") > 0.04


def test_scores_given_the_centers_differ(monkeypatch):
    monkeypatch.setattr(units, "_MAX_LOCATION_READERS", 8)
    assert compute_max_error(None) > 0.3


def test_narrow_integrand_keeps_the_adaptive_rule():
    text = """model { for (i in 1:8) { a[i] ~ dunif(0, 1000)  b[i] ~ dunif(0, 1000)
        x[i] ~ dnorm(a[i] + m, 1)  y[i] ~ dnorm(a[i] + b[i], 1) }  m ~ dnorm(0, 1) }"""
    x = np.linspace(100, 800, 8)
    fit = jagslite.sample(text, {"x": x, "y": x + 300}, chains=2, draws=100, seed=1, cores=1)
    np.testing.assert_allclose(fit.waic(group_by="i").pointwise["elpd"], np.log(1e-6), atol=0.01)
