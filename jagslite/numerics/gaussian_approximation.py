"""Variational Gaussian approximations from gradients alone, for a batch of independent densities.

N(m, LLᵀ) minimises the Kullback-Leibler divergence to π if, under it (Opper and Archambeau 2009),
    E[∇log π] = 0    and    E[−∇²log π] = (LLᵀ)⁻¹.
Both expectations are estimated from the gradients at m and at m ± each column of L, and the
equations are solved by fixed-point iteration. For a skewed density, m is not the mode.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats

GradientFunction = Callable[[Floats], Floats]

_MAX_ITERATIONS = 8
# In a large batch, the iteration almost always diverges for a few densities. Once this fraction has
# converged, the others restart with partial steps, whose result is used even if it still changes.
_MIN_CONVERGED_FRACTION, _MAX_DAMPED_ITERATIONS = 0.99, 12
_DAMPING, _MAX_DAMPED_CHANGE = 0.7, 1.0
_TOLERANCE, _MAX_STEP = 0.3, 20.0  # in standard deviations
_MIN_PIVOT = 1e-3  # limits how far one iteration widens a scale
_NONCONCAVE_PIVOT = 0.25  # doubles a scale along which the log density is not concave
# A distance from m, and the least inward gradient there. For a normal density the two are equal.
_MIN_TAIL_GRADIENTS = (3.0, 1.6), (5.0, 1.8)


class GaussianBatch(NamedTuple):
    centers: Floats  # (density, coordinate)
    cholesky_factors: Floats  # (density, coordinate, coordinate), lower triangular

    @staticmethod
    def from_scales(centers: Floats, scales: Floats) -> "GaussianBatch":
        return GaussianBatch(centers, scales[:, :, None] * np.eye(centers.shape[1]))

    @property
    def scales(self) -> Floats:
        return np.asarray(np.sqrt(np.square(self.cholesky_factors).sum(axis=2)))


def fit_gaussian(
    compute_gradient: GradientFunction, position: Floats, scales: Floats
) -> GaussianBatch | None:
    """Fit one density near `position`. Returns None on failure, or if it has heavy tails."""

    def compute_batch_gradient(positions: Floats) -> Floats:
        return compute_gradient(positions[0])[None]

    initial_fit = GaussianBatch.from_scales(position[None], scales[None])
    fit = fit_gaussian_batch(compute_batch_gradient, initial_fit)
    return fit if fit and _has_light_tails(compute_batch_gradient, fit) else None


def fit_gaussian_batch(
    compute_gradient: GradientFunction, fit: GaussianBatch
) -> GaussianBatch | None:
    """Refine `fit` until it converges, or return None. Gradients are (density, coordinate)."""
    initial_centers = fit.centers
    for _ in range(_MAX_ITERATIONS):
        previous, fit = fit, refine_gaussian_batch(compute_gradient, fit)
        is_converged = _measure_changes(previous, fit) < _TOLERANCE
        if is_converged.all():
            return fit
        if is_converged.mean() >= _MIN_CONVERGED_FRACTION:
            typical_factor = np.median(fit.cholesky_factors[is_converged], axis=0)
            fit.centers[~is_converged] = initial_centers[~is_converged]
            fit.cholesky_factors[~is_converged] = typical_factor
            return _refine_with_damping(compute_gradient, fit)
        if not np.isfinite(fit.centers + fit.scales).all():
            return None
    return None


def _refine_with_damping(compute_gradient: GradientFunction, fit: GaussianBatch) -> GaussianBatch:
    """Take partial steps, each of which changes a density by at most about `_MAX_DAMPED_CHANGE`."""
    for _ in range(_MAX_DAMPED_ITERATIONS):
        target = refine_gaussian_batch(compute_gradient, fit)
        changes = _measure_changes(target, fit)
        weights = np.nan_to_num(1 / np.maximum(changes / _MAX_DAMPED_CHANGE, 1 / _DAMPING))
        steps = [
            np.nan_to_num(new - old, posinf=0, neginf=0)
            for old, new in zip(fit, target, strict=True)
        ]
        fit = GaussianBatch(
            fit.centers + weights[:, None] * steps[0],
            fit.cholesky_factors + weights[:, None, None] * steps[1],
        )
        if (changes < _TOLERANCE).all():
            break
    return fit


def _measure_changes(fit: GaussianBatch, reference: GaussianBatch) -> Floats:
    """Return the largest change of each density, in the standard deviations of `reference`."""
    scales = reference.scales
    changes = np.abs(fit.centers - reference.centers) + np.abs(fit.scales - scales)
    return np.asarray((changes / scales).max(axis=1))


def refine_gaussian_batch(compute_gradient: GradientFunction, fit: GaussianBatch) -> GaussianBatch:
    """Return the result of one fixed-point iteration from `fit`."""
    centers, factors = fit
    central, axes = compute_gradient(centers), np.moveaxis(factors, 2, 0)
    forward, backward = (
        np.stack([compute_gradient(centers + sign * axis) for axis in axes], axis=2)
        for sign in (1, -1)
    )
    mean_gradient = central + (0.5 * (forward + backward) - central[:, :, None]).sum(axis=2)
    precision = np.einsum("lij,lik->ljk", factors, 0.5 * (backward - forward))
    factors = _whiten_factors(factors, 0.5 * (precision + precision.swapaxes(1, 2)))
    step = np.clip(np.einsum("lij,li->lj", factors, mean_gradient), -_MAX_STEP, _MAX_STEP)
    return GaussianBatch(centers + np.einsum("lij,lj->li", factors, step), factors)


def _has_light_tails(compute_gradient: GradientFunction, fit: GaussianBatch) -> bool:
    """Return whether the density falls steeply along each axis, as that of a funnel does not."""
    for axis in np.moveaxis(fit.cholesky_factors, 2, 0):
        for distance, min_gradient in _MIN_TAIL_GRADIENTS:
            for direction in (axis, -axis):
                gradient = compute_gradient(fit.centers + distance * direction)
                if (-(gradient * direction).sum(axis=1) < min_gradient).any():
                    return False  # not for NaN, which lies outside the support
    return True


def _whiten_factors(factors: Floats, precision: Floats) -> Floats:
    """Return the Cholesky factors in whose basis `precision`, given in that of `factors`, is I.

    This is Gram-Schmidt orthogonalisation from the last column to the first.
    """
    factors = factors.copy()
    for j in reversed(range(factors.shape[2])):
        pivot = precision[:, j, j, None]
        pivot = np.where(pivot > 0, np.maximum(pivot, _MIN_PIVOT), _NONCONCAVE_PIVOT)
        multipliers = (precision[:, j, :j] / pivot)[:, None]
        factors[:, :, :j] -= factors[:, :, j, None] * multipliers
        precision[:, :j, :j] -= precision[:, :j, j, None] * multipliers
        factors[:, :, j] /= np.sqrt(pivot)
    return factors
