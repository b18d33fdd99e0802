"""Bayes factors, posterior model probabilities and Savage-Dickey ratios, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jagslite
from jagslite.runtime.evaluation.bridge_sampling import solve_bridge
from tests.evidence.cases import CASES, NORMAL_DATA, Case, Y, compute_normal_evidence


def sample(text, **data):
    return Case(text, data, None).sample()


def sample_binomial(shape, y=8):
    return sample(f"p ~ dbeta({shape}, {shape}) y ~ dbin(p, 10)", y=y)


def test_bayes_factor_is_the_ratio_of_the_marginal_likelihoods():
    factor = jagslite.compute_bayes_factor(sample_binomial(1), sample_binomial(20))
    assert factor.value == pytest.approx(1 / 11 / stats.betabinom.pmf(8, 10, 20, 20))
    assert f"{factor.value:.3g}" in str(factor)


def test_null_model_may_have_no_unknown_node():
    null = sample("p <- 0.5 y ~ dbin(p, 10)", y=8)
    factor = jagslite.compute_bayes_factor(null, sample_binomial(1))
    assert factor.value == pytest.approx(11 * stats.binom.pmf(8, 10, 0.5))


def test_different_data_raise():
    with pytest.raises(jagslite.UsageError, match="different data"):
        jagslite.compute_bayes_factor(sample_binomial(1), sample_binomial(1, y=7))
    with pytest.raises(jagslite.UsageError, match="`fit_b` must be a fit"):
        jagslite.compute_bayes_factor(sample_binomial(1), 3)


@pytest.mark.parametrize("name", ["prior truncated by dinterval", "zeros trick"])
def test_constraints_and_tricks_are_not_data(name):
    a, b = CASES[name], CASES["truncated prior"]
    factor = jagslite.compute_bayes_factor(a.sample(), b.sample())
    assert abs(factor.log_value - a.compute_expected() + b.compute_expected()) < 4.5 * factor.mcse
    with pytest.raises(jagslite.UsageError, match="different data"):
        jagslite.compute_bayes_factor(a.sample(), b._replace(data={"y": Y + 1}).sample())


def test_compare_gives_posterior_probabilities():
    fits = {"narrow": sample_binomial(20), "wide": sample_binomial(1)}
    masses = np.array([1 / 11, stats.betabinom.pmf(8, 10, 20, 20)])
    table = jagslite.compare(fits, criterion="marginal_likelihood")
    assert list(table.index) == ["wide", "narrow"]
    np.testing.assert_allclose(table["probability"], masses / masses.sum())
    prior = {"wide": 1, "narrow": 9}
    table = jagslite.compare(fits, criterion="marginal_likelihood", prior_probabilities=prior)
    assert table["probability"]["wide"] == pytest.approx(masses[0] / (masses @ [1, 9]))
    for invalid in [1], [1, -1], {"wide": 1}:
        with pytest.raises(jagslite.UsageError, match="prior_probabilities"):
            jagslite.compare(fits, criterion="marginal_likelihood", prior_probabilities=invalid)


@pytest.mark.parametrize("value", [0.0, 5.0])
@pytest.mark.parametrize(
    "prior",
    [
        "m ~ dnorm(0, 0.5)",
        "a ~ dnorm(0, 4) b ~ dnorm(0, 1) m <- b - 2 * a",
        "a ~ dnorm(0, 1) m ~ dnorm(a, 1)",
    ],
)
def test_savage_dickey_ratio_is_accurate_far_in_a_tail(prior, value):
    ratio = sample(f"{prior} {NORMAL_DATA}", y=Y).estimate_savage_dickey_ratio("m", value)
    expected = stats.norm.logpdf(Y, value).sum() - compute_normal_evidence(Y, 0, np.eye(8) + 2)
    assert abs(ratio.log_value - expected) < 4.5 * ratio.mcse + 1e-9


def test_savage_dickey_ratio_allows_an_improper_nuisance_prior():
    text = """m ~ dflat() b[1] ~ dnorm(0, 1) b[2] ~ dnorm(0, 1)
    for (i in 1:8) { y[i] ~ dnorm(m + b[1] * i + b[2] * i^2, 1) }"""
    design = np.vander(np.arange(1.0, 9), 3, increasing=True)
    covariance = np.linalg.inv(design.T @ design + np.diag([0, 1, 1]))
    posterior = stats.multivariate_normal((covariance @ design.T @ Y)[1:], covariance[1:, 1:])
    fit = sample(text, y=Y)
    ratio = fit.estimate_savage_dickey_ratio("b")
    expected = posterior.logpdf([0, 0]) - 2 * stats.norm.logpdf(0)
    assert abs(ratio.log_value - expected) < 4.5 * ratio.mcse + 1e-9
    with pytest.raises(jagslite.ModelError, match="`m` has the prior `dflat`"):
        fit.estimate_savage_dickey_ratio("m")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("y", 0, "observed"),
        ("q", 0, "`q`"),
        ("p", 2, "cannot be conditioned"),
        ("odds", 1, "linear function"),
        ("p", [0.1, 0.2], "shape"),
        ("p", "a", "finite numbers"),
    ],
)
def test_invalid_point_null_raises(name, value, message):
    fit = sample("p ~ dbeta(1, 1) odds <- p / (1 - p) y ~ dbin(p, 10)", y=8)
    with pytest.raises(jagslite.UsageError, match=message):
        fit.estimate_savage_dickey_ratio(name, value)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(-1e4, 1e4), st.floats(0.01, 12), st.floats(0.1, 10))
def test_bridge_is_equivariant_and_antisymmetric(shift, sd, size_ratio):
    a, b = np.random.default_rng(1).normal([[sd**2 / 2], [-(sd**2) / 2]], sd, (2, 200))
    expected = solve_bridge(a, b, size_ratio).log_value
    assert solve_bridge(a + shift, b + shift, size_ratio).log_value == pytest.approx(
        expected + shift, abs=1e-4
    )
    assert solve_bridge(-b, -a, 1 / size_ratio).log_value == pytest.approx(-expected, abs=1e-4)
