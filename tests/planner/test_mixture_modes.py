"""Mixtures whose clusters are far apart, or whose weights round to a bound."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.mcmc.component_restart import find_partition
from jagslite.planner.rules import conjugate, coordinate_slice, mixtures
from tests.reference_posterior import (
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
)

CENTERS = 10.0 * np.arange(-10, 10)
SEPARATED = np.random.default_rng(0).normal(CENTERS.repeat(20))
SEPARATED_TEXT = """model { for (i in 1:400) { z[i] ~ dcat(w) y[i] ~ dnorm(mu[z[i]], tau) }
  for (k in 1:20) { mu[k] ~ dnorm(0, 1.0E-4) } w ~ ddirch(rep(1, 20)) tau ~ dgamma(2, 2) }"""
COUNT = 13
STICKS = """for (k in 1:12) { v[k] ~ dbeta(1, alpha) } v[13] <- 1 w[1] <- v[1]
  for (k in 2:13) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }"""
DIRICHLET = "w ~ ddirch(rep(alpha / 13, 13))"
Y = np.array([3, 4, 8])
OBSERVATIONS = {
    "normal": ("y[i] ~ dnorm(mu[z[i]], 0.25)", "mu[k] ~ dnorm(5, 0.1)"),
    "poisson": ("y[i] ~ dpois(mu[z[i]])", "mu[k] ~ dgamma(2, 0.3)"),
}


def compute_cluster_log_likelihood(y, family):
    if not len(y):
        return 0.0
    if family == "normal":
        return stats.multivariate_normal(np.full(len(y), 5), 4 * np.eye(len(y)) + 10).logpdf(y)
    return 2 * np.log(0.3) + special.gammaln(2 + y.sum()) - (2 + y.sum()) * np.log(0.3 + len(y))


def define_small_concentration(weights, family):
    """Return a case whose reference sums over all allocations, for prior draws of alpha."""

    def reference(rng):
        alpha = rng.exponential(0.25, (2500, 1))
        log_weights = np.full(len(alpha), -np.inf)
        members = [np.array(mask) for mask in itertools.product([False, True], repeat=len(Y))]
        scores = {m.tobytes(): compute_cluster_log_likelihood(Y[m], family) for m in members}
        log_likelihoods = {}
        for z in itertools.product(range(COUNT), repeat=len(Y)):
            masks = np.arange(COUNT)[:, None] == z
            counts = tuple(masks.sum(axis=1))
            score = sum(scores[mask.tobytes()] for mask in masks)
            log_likelihoods[counts] = np.logaddexp(log_likelihoods.get(counts, -np.inf), score)
        for counts, score in log_likelihoods.items():
            n = np.array(counts)
            if weights == STICKS:
                terms = special.betaln(1 + n, alpha + len(Y) - n.cumsum()) + np.log(alpha)
                log_prior = terms[:, :-1].sum(axis=1)
            else:
                rising = special.poch(alpha / COUNT, n[n > 0]).prod(axis=1)
                log_prior = np.log(rising / special.poch(alpha[:, 0], len(Y)))
            log_weights = np.logaddexp(log_weights, score + log_prior)
        return log_weights, {"log_alpha": np.log(alpha)}

    observation, prior = OBSERVATIONS[family]
    text = f"""alpha ~ dexp(4) log_alpha <- log(alpha) {weights}
      for (i in 1:3) {{ z[i] ~ dcat(w) {observation} }} for (k in 1:13) {{ {prior} }}"""
    return Case(reference, text, {"y": Y}, {"z": "enumeration"}, draws=8000)


NORMAL_STICKS = define_small_concentration(STICKS, "normal")


@pytest.mark.parametrize(
    "case",
    [NORMAL_STICKS, define_small_concentration(DIRICHLET, "poisson")],
    ids=["normal_sticks", "poisson_dirichlet"],
)
def test_small_concentration_matches_enumeration(case):
    assert_posterior_matches(case)


def test_rounded_weights_without_their_mass_are_detected(monkeypatch):
    monkeypatch.setattr(conjugate, "build_rounded_mass_terms", lambda *_: [])
    monkeypatch.setattr(coordinate_slice, "add_rounded_mass", lambda state, _: state.terms)
    assert_posterior_differs(NORMAL_STICKS)


@pytest.mark.parametrize("has_restart", [True, False])
def test_every_separated_cluster_has_a_component(monkeypatch, has_restart):
    """The mode with one component for each cluster has e²⁰⁰ times the mass of any wide one."""
    if not has_restart:
        monkeypatch.setattr(mixtures, "find_partition", lambda *_: None)
    model = jagslite.Model(SEPARATED_TEXT, {"y": SEPARATED}, chains=2, seed=0, cores=1)
    model.update(150)
    means = model.sample(20, ["mu"], check=False)["mu"]
    assert (np.abs(np.sort(means) - CENTERS) < 1.5).all() == has_restart


def test_chain_is_restored_during_a_restart():
    model = jagslite.Model(SEPARATED_TEXT, {"y": SEPARATED}, chains=1, seed=0)
    assert_restored_chain_continues(model, (20, *[3] * 12))


@pytest.mark.parametrize("seed", range(10))
def test_partition_recovers_separated_clusters(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(10, 60, rng.integers(3, 20))
    centers = rng.uniform(12, 30, len(sizes)).cumsum()
    y = np.sort(rng.normal(centers.repeat(sizes)))
    np.testing.assert_array_equal(find_partition(y, 25, seed % 2 == 0).sizes, sizes)


@pytest.mark.parametrize(
    "y",
    [np.zeros(50), np.ones(1), np.linspace(0, 1, 3), stats.norm.ppf(np.linspace(0.01, 0.99, 99))],
)
def test_data_without_clusters_have_no_partition(y):
    assert find_partition(y, 20, False) is None


def test_label_swaps_keep_the_coordinates_of_rounded_fractions():
    case = define_small_concentration(STICKS, "poisson")
    model = case.build_model()
    assert model.plan["v"] == "NUTS"
    model.update(1000)
    draws = model.sample(3000, ["log_alpha"], check=False)["log_alpha"]
    assert (draws < -4).mean() > 0.01  # it is about 0.07, and 0 if the coordinates are reset
