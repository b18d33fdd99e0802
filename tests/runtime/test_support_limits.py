"""The limits on the clusters of `dCRP` and on the pivots of an LKJ matrix."""

import numpy as np
import pytest
from scipy import special

import jagslite
from jagslite.library import correlation
from jagslite.results.diagnostics import compute_mean_ess
from tests.reference_posterior import patch_return_value

CLUSTERS = """nimbleCode({ z[1:n] ~ dCRP(conc, size = n)
    for (k in 1:M) { mu[k] ~ dnorm(%s, sd = 10) }
    for (i in 1:n) { y[i] ~ dnorm(mu[z[i]], sd = 1) } })"""
LKJ_PRIORS = [
    "R ~ dlkj(eta, 2)",
    "U ~ dlkj_corr_cholesky(eta, 2)  R <- t(U) %*% U",
]
NORMAL_ROWS = "for (i in 1:n) { y[i, ] ~ dmnorm.vcov(c(0, 0), R) }"


def sample_model(text, data, monitor, draws=300):
    model = jagslite.Model(text, data, chains=2, seed=1, cores=1)
    model.update(300)
    return model.sample(draws, monitor, check=False)


def sample_clusters(label_count, conc=0.3, prior_mean="0", **data):
    y = np.random.default_rng(0).normal(np.tile([-8.0, 0.0, 8.0], 10))
    data = {"n": 30, "y": y, "M": label_count, "conc": conc} | data
    return sample_model(CLUSTERS % prior_mean, data, "z")


@pytest.mark.parametrize("prior_mean", ["0", "0.1 * k"])
@pytest.mark.parametrize("label_count", [2, 4])
def test_reached_cluster_limit_is_an_error(label_count, prior_mean):
    with pytest.raises(
        jagslite.ModelError, match=rf"`z\[1:30\]`.* limit of {label_count} clusters"
    ):
        sample_clusters(label_count, prior_mean=prior_mean)


def test_cluster_limit_is_checked_without_data():
    with pytest.raises(jagslite.ModelError, match="limit of 5 clusters"):
        sample_clusters(5, conc=2.0, y=np.full(30, np.nan))


@pytest.mark.parametrize(("label_count", "conc"), [(8, 0.3), (20, 0.3), (30, 1e6)])
def test_unreached_cluster_limit_is_silent(label_count, conc):
    assert sample_clusters(label_count, conc)["z"].max() == label_count


def test_check_does_not_change_the_draws(monkeypatch):
    expected = sample_clusters(8)["z"]
    monkeypatch.setattr("jagslite.runtime.sampling.check_posterior", lambda *_: None)
    np.testing.assert_array_equal(sample_clusters(8)["z"], expected)


def compute_singular_mass_z_score(prior, eta, correlation_formula="R[1, 2]", limit=1e-13):
    """Under the prior, 1 − R₁₂² is beta(η, 1/2), and the likelihood is symmetric in ±R₁₂."""
    text = f"model {{ {prior}  y ~ dbern(0.5 + 0.4 * {correlation_formula}) }}"
    draws = sample_model(text, {"eta": eta, "y": 1}, "R", draws=6000)["R"][..., 0, 1]
    is_singular = 1.0 * (1 - draws**2 < limit)
    expected = special.betainc(eta, 0.5, limit)
    ess = compute_mean_ess(is_singular[None])[0] if is_singular.any() else draws.size / 20
    return abs(is_singular.mean() - expected) / np.sqrt(expected * (1 - expected) / ess)


@pytest.mark.parametrize("eta", [0.05, 0.25])
@pytest.mark.parametrize("prior", LKJ_PRIORS)
def test_nearly_singular_matrices_keep_their_mass(prior, eta):
    assert compute_singular_mass_z_score(prior, eta) < 4


def compute_factorized_mass_z_score(monkeypatch, prior):
    """The likelihood reads R₁₂ from the inverse. The check is off, as the mass is 26%."""
    monkeypatch.setattr("jagslite.runtime.sampling.check_posterior", lambda *_: None)
    prior += "  P <- inverse(R)"
    return compute_singular_mass_z_score(prior, 0.05, "(-P[1, 2] / P[1, 1])", 1e-11)


@pytest.mark.parametrize("prior", LKJ_PRIORS)
def test_factorized_matrices_keep_their_singular_mass(monkeypatch, prior):
    assert compute_factorized_mass_z_score(monkeypatch, prior) < 4


def test_prior_of_the_regularized_pivots_is_detected(monkeypatch):
    patch_return_value(monkeypatch, correlation, "build_pivot_exponents", lambda x: 0.0 * x)
    assert compute_factorized_mass_z_score(monkeypatch, LKJ_PRIORS[0]) > 6


@pytest.mark.parametrize("prior", [text.replace("2)", "3)") for text in LKJ_PRIORS])
def test_last_pivot_of_a_factorized_matrix_keeps_its_tail(monkeypatch, prior):
    """1/P₃₃ is the last pivot, which is beta(η, 1)."""
    monkeypatch.setattr("jagslite.runtime.sampling.check_posterior", lambda *_: None)
    likelihood = "y ~ dbern(0.5 + 0.4 * P[1, 3] / sqrt(P[1, 1] * P[3, 3]))"
    text = f"model {{ {prior}  P <- inverse(R)  {likelihood} }}"
    draws = sample_model(text, {"eta": 0.05, "y": 1}, "P", draws=4000)["P"][..., 2, 2]
    is_singular, expected = 1.0 * (draws > 1e11), 1e-11**0.05
    mcse = np.sqrt(expected * (1 - expected) / compute_mean_ess(is_singular[None])[0])
    assert abs(is_singular.mean() - expected) < 4 * mcse


@pytest.mark.parametrize("prior", LKJ_PRIORS)
def test_reached_pivot_limit_is_an_error(prior):
    y = np.random.default_rng(0).normal(size=(10, 1)) * [1.0, 1.0]
    with pytest.raises(jagslite.ModelError, match=r"`[RU]\[1:2, ?1:2\]`.*Cholesky pivots"):
        sample_model(f"model {{ {prior}  {NORMAL_ROWS} }}", {"eta": 1, "n": 10, "y": y}, "R")


@pytest.mark.parametrize("function", ["inverse", "chol"])
def test_pivot_limit_that_the_prior_reaches_is_an_error(function):
    text = f"nimbleCode({{ R ~ dlkj(0.05, 2)  P <- {function}(R)  y ~ dnorm(ilogit(P[2, 2]), 1) }})"
    with pytest.raises(jagslite.ModelError, match="Cholesky pivots"):
        sample_model(text, {"y": 0}, "R")


@pytest.mark.parametrize("prior", LKJ_PRIORS)
def test_pivot_limit_that_the_data_exclude_is_silent(prior):
    y = np.random.default_rng(0).normal(size=(10, 2))
    fit = sample_model(f"model {{ {prior}  {NORMAL_ROWS} }}", {"eta": 0.05, "n": 10, "y": y}, "R")
    assert np.abs(fit["R"][..., 0, 1]).max() < 0.999
