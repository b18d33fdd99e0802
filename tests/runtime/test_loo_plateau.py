"""Leave-one-out for a posterior with a plateau, which the chains enter rarely."""

import warnings

import numpy as np
import pytest
from scipy.special import log_expit, logsumexp

import jagslite
from jagslite.runtime.evaluation.predictive import resampled_draws, scores
from tests.reference_posterior import patch_return_value

TEXT = """model { a ~ dnorm(0, 0.001) b ~ dnorm(0, 0.001) logit(psi) <- a logit(p) <- b
  for (i in 1:40) { z[i] ~ dbern(psi) for (j in 1:4) { y[i, j] ~ dbern(z[i] * p) } } }"""
RNG = np.random.default_rng(4)
Y = RNG.binomial(1, 0.45 * RNG.binomial(1, 0.6, (40, 1)), (40, 4))


def compute_exact_elpd():
    """Return the score of the visits, by quadrature over a and b."""
    a, b = np.r_[-10:15:0.05, 15:160:0.5], np.r_[-7:7:0.04][:, None]

    def compute_site_term(count, visit_count):
        term = log_expit(a) + count * log_expit(b) + (visit_count - count) * log_expit(-b)
        return term if count else np.logaddexp(term, log_expit(-a))

    counts, total = Y.sum(axis=1), 0.0
    log_joint = np.log(np.gradient(a)) - 0.0005 * (a**2 + b**2)
    log_joint += sum(compute_site_term(count, 4) for count in counts)
    pairs = np.column_stack([counts.repeat(4), Y.ravel()])
    for (count, y), size in zip(*np.unique(pairs, axis=0, return_counts=True), strict=True):
        held_out = log_joint - compute_site_term(count, 4) + compute_site_term(count - y, 3)
        total += size * (logsumexp(log_joint) - logsumexp(held_out))
    return total


@pytest.fixture(scope="module")
def fit():
    with warnings.catch_warnings(action="ignore", category=jagslite.errors.ConvergenceWarning):
        return jagslite.sample(TEXT, {"y": Y}, seed=4, cores=1)


def test_resampled_draws_give_the_plateau_its_mass(fit, monkeypatch):
    monkeypatch.delattr(scores, "_append_runs")
    assert abs(fit.loo().elpd - compute_exact_elpd()) < 0.09  # four Monte Carlo standard errors


def test_wrong_importance_weights_are_detected(fit, monkeypatch):
    patch_return_value(monkeypatch, resampled_draws, "_draw_points", lambda x: (x[0], 0.8 * x[1]))
    assert abs(fit.loo().elpd - compute_exact_elpd()) > 0.3


def test_model_with_too_many_parameters_is_sampled_further(fit, monkeypatch):
    run_counts, append_runs = [], scores._append_runs
    monkeypatch.setattr(resampled_draws, "_MAX_DIMENSION", 1)
    monkeypatch.setattr(
        scores, "_append_runs", lambda *a: run_counts.append(a[-1]) or append_runs(*a)
    )
    assert abs(fit.loo().elpd - compute_exact_elpd()) < 0.3  # four Monte Carlo standard errors
    assert run_counts == [scores._MAX_IRREGULAR_RUN_COUNT]
