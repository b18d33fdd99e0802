import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit
from scipy.stats import norm

from tests.selection.reference import enumerate_linear, fit_mean_field, simulate_regression


def test_set_probabilities_match_enumeration_from_either_mode():
    X, y, _ = simulate_regression("gaussian", n=100, p=5, covariates=0, seed=3)
    X[:, 1] = X[:, 0] + 0.08 * X[:, 1]
    ones, logodds = np.ones((100, 1)), -2 * np.log(10)
    _, exact, _ = enumerate_linear(X, y, ones, np.zeros(1), 1e6, logodds, 2, 2)
    assert 0.2 < exact[0] < 0.8
    for favored in (0, 1):
        start = np.eye(5)[favored]
        fit = fit_mean_field(X, y, None, "gaussian", -2, 1, start, start, sigma=2)
        assert fit.pip[favored] > 0.99
        (pair,) = [
            credible_set
            for credible_set in fit.credible_sets()
            if favored in credible_set.variables
        ]
        assert sorted(pair.variables) == [0, 1]
        assert_allclose(pair.shares, exact[pair.variables], atol=0.02)


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_identical_columns_have_equal_probability(family):
    X, y, Z = simulate_regression(family, n=300)
    fit = fit_mean_field(np.column_stack([X, *[X[:, 0]] * 29]), y, Z, family, seed=1)
    copies, single = sorted(
        fit.credible_sets(), key=lambda credible_set: -len(credible_set.variables)
    )
    assert sorted(copies.variables) == [0, *range(11, 40)]
    assert_allclose(copies.shares, 1 / 30, atol=1e-4)
    assert single.variables.tolist() == [3]


def test_rare_large_effect_matches_exact_probability():
    carrier = np.arange(200) < 14
    y = carrier | (np.arange(200) % 2 == 0)
    u, beta = np.linspace(-1, 1, 81)[:, None, None], np.linspace(-10, 16, 261)[:, None]
    likelihood = np.exp(log_expit((2 * y - 1) * (u + beta * carrier)).sum(axis=2)).sum(axis=0)
    odds = 0.01 * likelihood @ norm.pdf(beta[:, 0], scale=3) * 0.1 / likelihood[100]
    (credible_set,) = fit_mean_field(carrier, y, log10odds=-2, sa=9, seed=1).credible_sets(
        weak=True
    )
    assert_allclose(credible_set.coverage, odds / (1 + odds), atol=0.03)


def test_noise_has_no_credible_set():
    rng = np.random.default_rng(0)
    fit = fit_mean_field(rng.normal(size=(200, 50)), rng.random(200) < 0.5, seed=1)
    assert fit.credible_sets() == []
    assert fit.summary()["signal"].isna().tolist() == [True] * 5


def test_weak_signal_is_excluded_by_default():
    X, y, _ = simulate_regression("binomial", n=100)
    fit = fit_mean_field(X[:, 3:], y, log10odds=-0.5, sa=1, seed=1)
    (credible_set,) = fit.credible_sets(level=0.999999, weak=True)
    assert fit.credible_sets(level=0.999999) == []
    assert 0.5 < credible_set.coverage < 0.999999


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_credible_sets_have_better_coverage_than_single_variables(family):
    rng, sets, singles = np.random.default_rng(0), [], []
    for seed in range(40):
        founders = np.repeat(rng.binomial(2, 0.3, (400, 8)), 8, axis=1)
        X = np.where(rng.random((400, 64)) < 0.02, rng.binomial(2, 0.3, (400, 64)), founders)
        true = rng.choice(64, 3, replace=False)
        t = (X[:, true] - 0.6) @ rng.normal(0, 1.2, 3) + rng.logistic(size=400)
        y = t > 0 if family == "binomial" else t
        fit = fit_mean_field(X, y, family=family, log10odds=[-1.6, -1.3], seed=seed)
        sets += [
            np.isin(credible_set.variables, true).any() for credible_set in fit.credible_sets()
        ]
        singles += [j in true for j in np.flatnonzero(fit.pip > 0.95)]
    assert len(sets) >= 50
    assert np.mean(sets) >= 0.9 > np.mean(singles)
