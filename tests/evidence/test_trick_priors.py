"""A prior that is written with the zeros or ones trick is a prior, and is not data."""

import re

import numpy as np
import pytest
from scipy import stats

import jagslite
from tests.reference_posterior import MAX_Z_SCORE

Y = np.array([1.2, 2.9, 2.0, 1.5, 2.4])
LIKELIHOOD = "for (i in 1:5) { y[i] ~ dnorm(mu, 1) }"
PRIOR = stats.norm(1, 0.5)
TRICKS = {  # each gives mu the distribution PRIOR
    "zeros": ("mu ~ dunif(-50, 50) t ~ dpois(phi) phi <- 1000 - logdensity.norm(mu, 1, 4)", 0),
    "no_constant": ("mu ~ dflat() t ~ dpois(2 * pow(mu - 1, 2))", 0),
    "ones": ("mu ~ dunif(-9, 9) t ~ dbern(dnorm(mu, 1, 4) / 10000)", 1),
    "product": ("mu ~ dnorm(1, 1) t ~ dloglik(-1.5 * (mu - 1) * (mu - 1))", 0),
}


def sample_posterior(prior, value):
    text = f"model {{ {LIKELIHOOD} {prior} }}"
    return jagslite.sample(text, {"y": Y, "t": value}, seed=1, cores=1)


@pytest.mark.parametrize("data", [{"y": Y}, {}], ids=["with_responses", "without_responses"])
@pytest.mark.parametrize("name", TRICKS)
def test_prior_draws_follow_the_trick(name, data):
    prior, value = TRICKS[name]
    text = f"model {{ {LIKELIHOOD} {prior} }}"
    draws = jagslite.sample_prior(text, data | {"t": value}, monitor=["mu", "y"], seed=1)
    assert stats.kstest(draws["mu"].ravel(), PRIOR.cdf).pvalue > 1e-4
    assert stats.kstest(draws["y"][..., 0].ravel(), stats.norm(1, 1.25**0.5).cdf).pvalue > 1e-4


@pytest.mark.parametrize("name", ["zeros", "no_constant"])
def test_prior_of_a_fit_and_its_sensitivity_follow_the_trick(name):
    fit = sample_posterior(*TRICKS[name])
    assert stats.kstest(fit.run.sample_prior(["mu"], 500)["mu"].ravel(), PRIOR.cdf).pvalue > 1e-4
    assert not fit.run.compute_prior_densities({"mu": np.zeros(1)})
    # With the prior's power a, the mean is (4a + 10)/(4a + 5), and the standard deviation is 1/3.
    expected = 3 * np.log(2) * (4 * 9 - 14 * 4) / 81
    assert fit.compute_prior_sensitivity().loc["mu", "mean_shift"] == pytest.approx(expected, 0.15)


@pytest.mark.parametrize("name", ["zeros", "ones", "product"])
def test_marginal_likelihood_normalizes_the_prior(name):
    result = sample_posterior(*TRICKS[name]).estimate_marginal_likelihood()
    expected = stats.multivariate_normal(np.ones(5), np.eye(5) + 0.25).logpdf(Y)
    assert abs(result.log_value - expected) < MAX_Z_SCORE * result.mcse + 1e-9


@pytest.mark.parametrize(
    "prior",
    [
        "mu ~ dflat() t ~ dpois(1000 + 0.25 * log(1 + mu * mu))",
        "mu ~ dflat() T(0,) t ~ dpois(1000 + log(1 + mu))",
        "mu ~ dflat() s ~ dflat() T(0,) t ~ dpois(1000 + s + 0.1 * mu / (1 + abs(mu)))",
    ],
)
def test_improper_trick_has_no_prior_draws(prior):
    fit = sample_posterior(prior, 0)
    assert not fit.run.sample_prior(["mu"], 100).traces


@pytest.mark.parametrize(
    "relation", ["t ~ dpois(exp(mu))", "t ~ dpois(1000 - sum(logdensity.norm(x, mu, 1)))"]
)
def test_observation_is_not_part_of_the_prior(relation):
    text = f"model {{ {LIKELIHOOD} mu ~ dunif(0, 3) {relation} }}"
    data = {"y": Y, "t": 0} | ({"x": Y} if "(x" in relation else {})
    draws = jagslite.sample_prior(text, data, monitor=["mu"], seed=1)
    assert stats.kstest(draws["mu"].ravel(), stats.uniform(0, 3).cdf).pvalue > 1e-4


def test_trick_that_reads_the_only_data_is_a_likelihood():
    text = (
        """model { p ~ dunif(0, 1) t ~ dpois(1000 - logdensity.bin(k, p, 9)) k.new ~ dbin(p, 9) }"""
    )
    result = jagslite.sample(text, {"t": 0, "k": 3}, seed=1).estimate_marginal_likelihood()
    assert abs(result.log_value - np.log(0.1)) < MAX_Z_SCORE * result.mcse + 1e-9


@pytest.mark.parametrize("name", ["zeros", "ones"])
def test_loo_scores_only_the_data(name):
    result = sample_posterior(*TRICKS[name]).loo()
    expected = stats.norm.logpdf(Y, (4 + Y.sum() - Y) / 8, np.sqrt(1 + 1 / 8))
    np.testing.assert_allclose(result.pointwise["elpd"], expected, atol=0.05)


FLAT_PAIR = "for (j in 1:2) { b[j] ~ dunif(-20, 20) } mu <- b[1] + b[2]"
ARRAY_DATA = {
    "m": [0.25, 0.75],
    "P": 8 * np.eye(2),
    "w": [0.2, 0.3, 0.5],
    "centers": np.ones(3),
    "grid": np.linspace(-3, 5, 801),
    "table": PRIOR.pdf(np.linspace(-3, 5, 801)),
}
ARRAY_TRICKS = {  # each gives mu the distribution PRIOR
    "elementwise": (
        FLAT_PAIR + " for (j in 1:2) { t[j] ~ dpois(1000 + 4 * pow(b[j] - m[j], 2)) }",
        [0, 0],
    ),
    "quadratic_form": (FLAT_PAIR + " t ~ dpois(1000 + inprod(b - m, P %*% (b - m)) / 2)", 0),
    "density_call": (FLAT_PAIR + " t ~ dpois(1000 - logdensity.mnorm(b, m, P))", 0),
    "mixture": ("mu ~ dunif(-4, 6) t ~ dbern(inprod(w, exp(-2 * (mu - centers)^2)) / 1000)", 1),
    "table": ("mu ~ dunif(-3, 5) t ~ dbern(interp.lin(mu, grid, table) / 1000)", 1),
}


@pytest.mark.parametrize("name", ARRAY_TRICKS)
def test_prior_may_read_arrays_of_hyperparameters(name):
    prior, value = ARRAY_TRICKS[name]
    data = {key: x for key, x in ARRAY_DATA.items() if re.search(rf"\b{key}\b", prior)}
    text = f"model {{ {LIKELIHOOD} {prior} }}"
    fit = jagslite.sample(text, data | {"y": Y, "t": value}, monitor=["mu"], seed=1, cores=1)
    assert stats.kstest(fit.run.sample_prior(["mu"], 500)["mu"].ravel(), PRIOR.cdf).pvalue > 1e-4
    result = fit.estimate_marginal_likelihood()
    expected = stats.multivariate_normal(np.ones(5), np.eye(5) + 0.25).logpdf(Y)
    assert abs(result.log_value - expected) < MAX_Z_SCORE * result.mcse + 1e-3
    assert len(fit.loo().pointwise) == len(Y)


@pytest.mark.parametrize(
    ("relations", "value"),
    [
        ("t ~ dpois(1000 + sum(pow(x - mu, 2)))", 0),
        ("for (i in 1:5) { t[i] ~ dpois(1000 + pow(x[i] - mu, 2)) }", [0] * 5),
        ("for (i in 1:5) { t[i] ~ dpois(1000 - logdensity.norm(mu, x[i], 1)) }", [0] * 5),
        (
            "for (i in 1:5) { e[i] ~ dunif(-9, 9) t[i] ~ dpois(1000 + (x[i] - e[i] - mu)^2) }",
            [0] * 5,
        ),
        ("e ~ dflat() t ~ dpois(1000 - dnorm(e, 0, 1) + sum(pow(x - mu - e, 2)))", 0),
    ],
    ids=["sum", "nodes", "swapped_arguments", "own_effects", "density_and_sample"],
)
def test_sample_that_a_trick_reads_is_data(relations, value):
    text = f"model {{ {LIKELIHOOD} mu ~ dunif(0, 3) {relations} }}"
    draws = jagslite.sample_prior(text, {"y": Y, "x": Y, "t": value}, monitor=["mu"], seed=1)
    assert stats.kstest(draws["mu"].ravel(), stats.uniform(0, 3).cdf).pvalue > 1e-4


def test_observed_zero_with_covariates_is_data():
    text = f"model {{ {LIKELIHOOD} {FLAT_PAIR} t ~ dpois(pow(inprod(x, b), 2)) }}"
    fit = jagslite.sample(text, {"y": Y, "x": [0.1, 0.2], "t": 0}, seed=1, cores=1)
    assert "t" in fit.loo().pointwise.index
