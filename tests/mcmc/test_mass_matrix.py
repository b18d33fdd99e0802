"""The scales that warm-up estimates from draws and their gradients."""

import numpy as np

from jagslite.mcmc.adaptation.mass_matrix import estimate_scales, perturb_constant_gradients


def test_scale_in_an_exponential_tail_stays_near_the_true_one():
    """The logarithm of a Gamma(0.1, 1) variable has a standard deviation of about 10."""
    draws = np.random.default_rng(0).normal(-30, 4, (50, 1))
    gradients = 0.1 - np.exp(draws)
    assert estimate_scales(draws, gradients, np.ones(1)) > 1000
    assert 5 < estimate_scales(draws, perturb_constant_gradients(gradients), np.ones(1)) < 20


def test_gradients_of_a_normal_posterior_are_unchanged():
    gradients = np.random.default_rng(0).normal(size=(20, 100)) * np.geomspace(1e-6, 1e6, 100)
    assert perturb_constant_gradients(gradients) is gradients
