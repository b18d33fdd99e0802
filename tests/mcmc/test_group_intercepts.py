"""The fixed intercepts of a meta-analysis, whose coordinates are the levels of their trials."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.density import transform
from tests.reference_posterior import (
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    patch_return_value,
)

TEXT = """for (i in 1:n) { a[i] ~ dnorm(0, 0.01) b[i] ~ dnorm(0, 1)
    y[i, 1] ~ dpois(exp(a[i])) y[i, 2] ~ dpois(exp(a[i] + d + s * b[i])) }
  d ~ dnorm(0, 1) s ~ dunif(0, 1)"""
COUNTS = np.random.default_rng(0).poisson([20, 26], (12, 2))


def meta_analysis(rng):
    """Given ρ, exp(a) is gamma under a flat prior, and the second count is binomial."""
    d, s = rng.normal(0.2, 0.3, (200_000, 1)), rng.random((200_000, 1)) ** 2
    rho, totals = d + s * rng.standard_normal((200_000, 12)), COUNTS.sum(axis=1)
    a = np.log(rng.gamma(totals, special.expit(-rho)))
    log_weights = (stats.binom.logpmf(COUNTS[:, 1], totals, special.expit(rho)) - 0.005 * a**2).sum(
        axis=1
    )
    log_ratios = stats.norm.logpdf(d) - stats.norm.logpdf(d, 0.2, 0.3) + 0.5 * np.log(s)
    return log_weights + log_ratios[:, 0], {"a": a, "d": d, "s": s}


CASE = Case(meta_analysis, TEXT, {"y": COUNTS, "n": 12}, {"a": "NUTS"}, draws=3000)


@pytest.fixture
def results(monkeypatch):
    values = []
    patch_return_value(
        monkeypatch, transform, "find_intercept_shifts", lambda x: values.append(x) or x
    )
    return values


def test_posterior_matches_importance_sampling(results):
    assert_posterior_matches(CASE)
    assert len(results[0][0]) == 12


def test_wrong_jacobian_is_detected(monkeypatch):
    def add_shifted(self, x, shift):
        u = self._create_coordinates(x, x + shift)
        self._define(x, u - shift)
        self._jacobian.append(5.0 * u)

    monkeypatch.setattr(transform.Transform, "_add_shifted", add_shifted)
    assert_posterior_differs(CASE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("dnorm(0, 0.01)", "dnorm(0, 4)"), ("b[i] ~ dnorm(0, 1)", "b[i] ~ dnorm(a[i], 1)")],
    ids=["informative prior", "intercept is a parent"],
)
def test_other_intercepts_keep_their_coordinates(results, old, new):
    jagslite.Model(f"model {{ {TEXT.replace(old, new)} }}", CASE.data, chains=1)
    assert results == [None]


def compute_scale_ess():
    y = np.random.default_rng(1).poisson([8, 10], (100, 2))
    model = jagslite.Model(f"model {{ {TEXT} }}", {"y": y, "n": 100}, chains=8, seed=1)
    model.update(500)
    return model.sample(1500, monitor=["s"]).summary().ess_bulk.min()


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_scale_of_the_effects_mixes_faster(monkeypatch):
    shifted_ess = compute_scale_ess()
    patch_return_value(monkeypatch, transform, "find_intercept_shifts", lambda _: None)
    assert shifted_ess > 1.25 * compute_scale_ess()
