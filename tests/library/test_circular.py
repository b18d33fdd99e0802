import math

import numpy as np
import pytest
from scipy import stats

import jagslite
from tests.library.harness import GraphHarness, call_function


@pytest.mark.parametrize("kappa", [1e-9, 0.7, 3.0, 1e6])
def test_density_and_draws_match_scipy(kappa):
    harness, reference, x = GraphHarness(), stats.vonmises(kappa, 0.5), [-2.0, 0.501, 6.0]
    actual = call_function("logdensity.vonmises", x, 0.5, kappa)
    np.testing.assert_allclose(actual, reference.logpdf(x))
    draws = harness.evaluate(harness.make_distribution("dvonmises", [0.5, kappa]).draw(10000))
    assert draws.min() >= 0 and draws.max() <= math.tau
    assert stats.kstest(reference.cdf(draws) % 1, "uniform").pvalue > 1e-4


def test_gradient_matches_finite_differences():
    harness = GraphHarness()
    distribution = harness.make_distribution("dvonmises", map(harness.make_variable, [0.5, 3.0]))
    harness.assert_gradient_matches(distribution.log_density(harness.make_variable(1.2)))


@pytest.mark.parametrize("prior_mean", [0.0, 3.0])
def test_latent_angle_has_conjugate_posterior(prior_mean):
    y = np.array([-0.4, 0.3, 6.2]) + prior_mean
    model = "model { mu ~ dvonmises(m, 2)  for (i in 1:3) { y[i] ~ dvonmises(mu, 1.5) } }"
    mu = jagslite.sample(model, {"y": y, "m": prior_mean}, seed=1, cores=1)["mu"]
    resultant = 2 * np.exp(1j * prior_mean) + 1.5 * np.exp(1j * y).sum()
    posterior = stats.vonmises(abs(resultant), np.angle(resultant))
    assert mu.min() >= 0 and mu.max() <= math.tau
    assert stats.kstest(posterior.cdf(mu[:, ::10].ravel()) % 1, "uniform").pvalue > 1e-4
