"""Normal distributions and mixtures of them, fitted to draws."""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats, Ints

_MAX_DENSE_SIZE = 1000  # beyond which local coordinates are independent given the global ones
_MIN_DENSE_GAIN = 0.001  # in the mean of log q for each coordinate, to repay a dense matrix
_RIDGE = 1e-11  # keeps a correlation matrix positive definite
_EM_ITERATION_COUNT = 20
_LOG_2PI = math.log(2 * math.pi)


class Gaussian:
    """A normal distribution whose first `global_count` coordinates have a full covariance matrix.

    The others are regressed on those. The correlations of the residuals are shrunk towards 0 by the
    fraction of their sum of squares that sampling error explains (Schäfer and Strimmer 2005).
    """

    def __init__(self, draws: Floats, global_count: int) -> None:
        self._mean, self._split = draws.mean(axis=0), global_count
        shared, local = np.split(draws - self._mean, [global_count], axis=1)
        scales = _compute_scales(shared)
        self._factor = scales[:, None] * _factorize(_compute_covariance(shared / scales))
        self._inverse = np.linalg.inv(self._factor)
        whitened = shared @ self._inverse.T
        self._slopes = whitened.T @ local / len(draws)
        residuals = local - whitened @ self._slopes
        self._scales = _compute_scales(residuals)
        self.log_determinant = np.log(np.diag(self._factor)).sum() + np.log(self._scales).sum()
        self._local_factor = self._local_inverse = None
        if 1 < (size := local.shape[1]) <= _MAX_DENSE_SIZE:
            # The two halves have independent errors, whatever the autocorrelation is.
            first, second = map(_compute_covariance, np.array_split(residuals / self._scales, 2))
            correlations = 0.5 * (first + second) * (1 - np.eye(size))
            signal = (first * second * (1 - np.eye(size))).sum()
            weight = signal / np.square(correlations).sum()
            if signal > 0 and 0.25 * weight * signal > _MIN_DENSE_GAIN * size:
                self._local_factor = _factorize(np.eye(size) + min(weight, 0.999) * correlations)
                self._local_inverse = np.linalg.inv(self._local_factor)
                self.log_determinant += np.log(np.diag(self._local_factor)).sum()

    def whiten(self, x: Floats) -> Floats:
        shared, local = np.split(x - self._mean, [self._split], axis=1)
        shared = shared @ self._inverse.T
        local = (local - shared @ self._slopes) / self._scales
        if self._local_inverse is not None:
            local = local @ self._local_inverse.T
        return np.concatenate([shared, local], axis=1)

    def unwhiten(self, w: Floats) -> Floats:
        shared, local = np.split(w, [self._split], axis=1)
        if self._local_factor is not None:
            local = local @ self._local_factor.T
        parts = shared @ self._factor.T, local * self._scales + shared @ self._slopes
        return np.asarray(np.concatenate(parts, axis=1) + self._mean)

    def whiten_gradient(self, gradient: Floats) -> Floats:
        """Return a gradient with respect to x as one with respect to w = `whiten(x)`."""
        shared, local = np.split(gradient, [self._split], axis=1)
        shared, local = shared @ self._factor + local @ self._slopes.T, local * self._scales
        if self._local_factor is not None:
            local = local @ self._local_factor
        return np.concatenate([shared, local], axis=1)


def compute_standard_log_density(w: Floats) -> Floats:
    return np.asarray(-0.5 * (np.einsum("...i,...i->...", w, w) + w.shape[-1] * _LOG_2PI))


class GaussianMixture(NamedTuple):
    weights: Floats
    means: Floats  # (component, coordinate)
    factors: Floats  # (component, coordinate, coordinate), lower triangular

    @staticmethod
    def from_responsibilities(draws: Floats, responsibilities: Floats) -> "GaussianMixture":
        """Return the M step for whitened `draws`, with `responsibilities` (component, draw)."""
        size = draws.shape[1]
        responsibilities = responsibilities[responsibilities.sum(axis=1) > size + 2]
        counts = responsibilities.sum(axis=1)
        weights = responsibilities / counts[:, None]
        means = weights @ draws
        centered = draws - means[:, None]
        covariances = (centered * weights[:, :, None]).swapaxes(1, 2) @ centered
        # A small component's variances are inflated, as its draws underestimate its extent.
        variances = np.einsum("kii->ki", covariances) * (size / counts[:, None]) + _RIDGE
        factors = np.linalg.cholesky(covariances + variances[:, None] * np.eye(size))
        return GaussianMixture(counts / counts.sum(), means, factors)

    def compute_component_log_densities(self, x: Floats) -> Floats:
        """Return the log of each weight times its density, as (component, row)."""
        whitened = (x - self.means[:, None]) @ np.linalg.inv(self.factors).swapaxes(1, 2)
        constants = np.log(self.weights) - np.log(np.einsum("kii->ki", self.factors)).sum(axis=1)
        return np.asarray(compute_standard_log_density(whitened) + constants[:, None])

    def compute_log_density(self, x: Floats) -> Floats:
        return _normalize(self.compute_component_log_densities(x))[1]

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        parts = zip(rng.multinomial(count, self.weights), self.means, self.factors, strict=True)
        return np.concatenate([m + rng.standard_normal((n, len(m))) @ f.T for n, m, f in parts])


def fit_mixture(draws: Floats, component_count: int, rng: np.random.Generator) -> GaussianMixture:
    """Fit a mixture to whitened `draws` by expectation maximisation, from k-means++ centres."""
    distances = np.square(draws - draws[rng.integers(len(draws))]).sum(axis=1)
    labels: Ints = np.zeros(len(draws), int)
    for component in range(1, component_count):
        center = draws[rng.choice(len(draws), p=distances / distances.sum())]
        new_distances = np.square(draws - center).sum(axis=1)
        labels[new_distances < distances] = component
        distances = np.minimum(distances, new_distances)
    responsibilities = 1.0 * (labels == np.arange(component_count)[:, None])
    for _ in range(_EM_ITERATION_COUNT):
        mixture = GaussianMixture.from_responsibilities(draws, responsibilities)
        responsibilities = _normalize(mixture.compute_component_log_densities(draws))[0]
    return mixture


def _normalize(log_weights: Floats) -> tuple[Floats, Floats]:
    """Return the normalised weights of each column, and the log of their former sum."""
    largest = log_weights.max(axis=0)
    weights = np.exp(log_weights - largest)
    total = weights.sum(axis=0)
    return weights / total, largest + np.log(total)


def _compute_scales(centered: Floats) -> Floats:
    return np.asarray(np.sqrt(np.square(centered).mean(axis=0)) + 1e-150)


def _compute_covariance(centered: Floats) -> Floats:
    return centered.T @ centered / len(centered)


def _factorize(correlations: Floats) -> Floats:
    return np.asarray(np.linalg.cholesky(correlations + _RIDGE * np.eye(len(correlations))), float)
