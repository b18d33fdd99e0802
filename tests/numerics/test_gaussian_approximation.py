import numpy as np
import pytest
from scipy import special

from jagslite.numerics.gaussian_approximation import GaussianBatch, fit_gaussian, fit_gaussian_batch


@pytest.mark.parametrize("seed", range(8))
def test_normal_densities_are_recovered_exactly(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 6)
    centers, scales = rng.normal(0, 3, (3, size)), np.exp(rng.normal(0, 1, (3, size, 1)))
    factors = scales * (np.tril(rng.normal(size=(3, size, size)), -1) + np.eye(size))
    precision = np.linalg.inv(factors @ factors.swapaxes(1, 2))
    initial_fit = GaussianBatch.from_scales(np.zeros((3, size)), np.ones((3, size)))
    fit = fit_gaussian_batch(lambda u: np.einsum("lij,lj->li", precision, centers - u), initial_fit)
    np.testing.assert_allclose(fit.centers, centers, atol=1e-6)
    np.testing.assert_allclose(fit.cholesky_factors, factors, atol=1e-6)


@pytest.mark.parametrize(
    ("compute_gradient", "is_fitted"),
    [
        (lambda u: 12 - 12 * np.exp(u), True),  # the logarithm of a gamma variable
        (lambda u: -4 * u / (3 + u**2), False),  # Student's t
        (lambda u: 0.3 - 4 * special.expit(u), False),  # a scale that may be near 0
        (lambda u: np.ones_like(u), False),
        (lambda u: u * np.nan, False),
    ],
)
def test_only_light_tailed_densities_are_fitted(compute_gradient, is_fitted):
    assert (fit_gaussian(compute_gradient, np.zeros(2), np.ones(2)) is not None) == is_fitted


@pytest.mark.parametrize(("count", "is_fitted"), [(200, True), (20, False)])
def test_large_batch_restarts_a_density_that_diverges(count, is_fitted):
    """Newton's method overshoots on the hyperbolic log density −8·√(1 + u²), from u = 3."""

    def compute_gradient(u):
        return np.concatenate([-8 * u[:1] / np.hypot(1, u[:1]), -8 * u[1:]])

    initial_fit = GaussianBatch.from_scales(np.full((count, 1), 3.0), np.full((count, 1), 0.4))
    fit = fit_gaussian_batch(compute_gradient, initial_fit)
    assert (fit is not None) == is_fitted
    if is_fitted:
        np.testing.assert_allclose(fit.centers, 0, atol=0.05)
        np.testing.assert_allclose(fit.scales, 8**-0.5, rtol=0.1)
