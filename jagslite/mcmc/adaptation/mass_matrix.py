"""The inverse mass matrix of NUTS, estimated from draws and their gradients together.

For a normal posterior, the draws have covariance C = Σ and the gradients have G = Σ⁻¹. The solution
of ΣGΣ = C minimises the Fisher divergence from a normal density, and recovers Σ from as few draws
as there are dimensions (Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo
by minimizing Fisher divergence"). Its diagonal form is σᵢ = (Cᵢᵢ/Gᵢᵢ)^¼. The result is expressed as
a `Metric`: those scales, and a correction along a few directions.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir.small_arrays import has_any
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Mask

_RIDGE = 1e-5
_MIN_VARIANCE = 1e-14
_MAX_OVERLAP = 1e-6  # of two directions that count as orthogonal
_MIN_DRAWS_PER_DIMENSION = 2  # below which the estimated directions are cross-validated
_MAX_TRAINING_DRAWS = 160  # bounds the size of the eigenproblem
_EXACT_VARIANCE_RATIO = 1.3  # from which a known covariance, free of noise, is corrected
_MIN_DOMINANT_SCALE = 8.0  # the standard deviation of a direction, in units of the scales
# In an exponential tail the gradient is constant, so σᵢ would be enormous and the step size would
# collapse. The standard deviation of a gradient counts as at least this fraction of its mean.
_MIN_GRADIENT_VARIATION = 0.2
# Online estimates weight a draw by `_DECAY_RATE / (draw count + _DECAY_DELAY)` or more.
_DECAY_RATE, _DECAY_DELAY = 3.0, 10
_MIN_SCALE_CHANGE, _MAX_SCALE_CHANGE = 0.1, 3.0  # factors, in one online update


class LowRankCorrection(NamedTuple):
    directions: Floats  # (direction, coordinate), orthonormal
    corrections: Floats  # the standard deviation along each, minus 1


class RunningMoments(NamedTuple):
    """Of a draw followed by its gradient."""

    mean: Floats
    variance: Floats


def perturb_constant_gradients(gradients: Floats) -> Floats:
    """Return `gradients` with noise in each coordinate whose gradient is nearly constant."""
    means = gradients.sum(axis=0) / len(gradients)
    deviations, min_variances = gradients - means, np.square(_MIN_GRADIENT_VARIATION * means)
    deficits = min_variances - np.einsum("ij,ij->j", deviations, deviations) / len(gradients)
    if not has_any(is_constant := deficits > 0):
        return gradients
    noise = np.random.default_rng(0).normal(size=(len(gradients), is_constant.sum()))
    gradients = gradients.copy()
    gradients[:, is_constant] += noise * np.sqrt(deficits[is_constant])
    return gradients


def estimate_scales(draws: Floats, gradients: Floats, default_scales: Floats) -> Floats:
    scales = (draws.var(axis=0) / gradients.var(axis=0)) ** 0.25
    return np.where((scales > 0) & np.isfinite(scales), scales, default_scales)


def select_long_directions(correction: LowRankCorrection) -> Floats:
    """Return the directions that are long enough to inflate the scales of their coordinates.

    All other directions among those coordinates then look short, and are too many to correct.
    """
    return correction.directions[correction.corrections + 1 > _MIN_DOMINANT_SCALE]


def estimate_residual_scales(draws: Floats, gradients: Floats, directions: Floats) -> Floats:
    """Do as `estimate_scales` for scaled `draws`, without their components along `directions`."""
    residuals = draws - draws @ directions.T @ directions
    conditional_scales = 1 / gradients.std(axis=0)  # a lower bound, which a residual can cross
    scales = np.sqrt(np.maximum(residuals.std(axis=0), conditional_scales) * conditional_scales)
    return np.where((scales > 0) & np.isfinite(scales), scales, 1.0)


@jit_helper
def update_scales_online(
    scales: Floats, size: int, moments: RunningMoments, row: Floats, draw_count: int
) -> None:
    """Update `scales` with `row`, a draw and its gradient. Early draws are gradually forgotten."""
    rate = max(1.0 / draw_count, _DECAY_RATE / (draw_count + _DECAY_DELAY))
    mean, variance = moments
    for i in range(2 * size):
        delta = row[i] - mean[i]
        mean[i] += rate * delta
        variance[i] = (1.0 - rate) * (variance[i] + rate * delta * delta)
    for i in range(size):
        min_variance = (_MIN_GRADIENT_VARIATION * mean[size + i]) ** 2
        scale = math.sqrt(math.sqrt(variance[i] / max(variance[size + i], min_variance)))
        if draw_count > 2 and 0.0 < scale < math.inf:
            scale = min(scale, _MAX_SCALE_CHANGE * scales[i])
            scales[i] = max(scale, _MIN_SCALE_CHANGE * scales[i])


def estimate_correction(
    draws: Floats,
    gradients: Floats,
    max_rank: int,
    min_variance_ratio: float,
    max_dimension: int = 2 * _MAX_TRAINING_DRAWS,
) -> LowRankCorrection:
    """Return the directions in which scaled `draws` differ most from N(0, I).

    With few draws for each coordinate, they come from a subspace of at most `max_dimension`.
    """
    draws, gradients = draws - draws.mean(axis=0), gradients - gradients.mean(axis=0)
    draw_count, size = draws.shape
    if draw_count >= _MIN_DRAWS_PER_DIMENSION * size:
        variances, directions = _find_principal_axes(draws, gradients)
    else:  # most axes are then noise, so their variances come from held-out draws
        split = -min(draw_count * 2 // 3, _MAX_TRAINING_DRAWS)
        if size > max_dimension:
            split = max(split, -(max_dimension // 2))
        _, directions = _find_principal_axes(draws[split:], gradients[split:])
        c, g = (np.square(x[:split] @ directions).sum(axis=0) for x in (draws, gradients))
        variances = np.nan_to_num(np.sqrt(c / g), nan=1, posinf=1)
    return _select_directions(variances, directions, max_rank, min_variance_ratio)


def estimate_correction_along(
    candidates: Floats, draws: Floats, gradients: Floats, max_rank: int, min_variance_ratio: float
) -> LowRankCorrection:
    """Do as `estimate_correction`, but try the orthonormal columns of `candidates` first."""
    c, g = ((x @ candidates).var(axis=0) for x in (draws, gradients))
    variances = np.nan_to_num(np.sqrt(c / g), nan=1, posinf=1)
    first = _select_directions(variances, candidates, max_rank // 2, min_variance_ratio)
    draws, gradients = (x - x @ first.directions.T @ first.directions for x in (draws, gradients))
    rest = estimate_correction(
        draws, gradients, max_rank - len(first.corrections), min_variance_ratio
    )
    is_new = np.abs(rest.directions @ first.directions.T).max(axis=1, initial=0) < _MAX_OVERLAP
    return LowRankCorrection(
        *(np.concatenate([a, b[is_new]]) for a, b in zip(first, rest, strict=True))
    )


def compute_correction(factor: Floats, has_unit_noise: Mask, max_rank: int) -> LowRankCorrection:
    """Return the correction for the covariance factor·factorᵀ + diag(`has_unit_noise`)."""
    noiseless_axes = np.arange(len(has_unit_noise))[:, None] == np.flatnonzero(~has_unit_noise)
    basis = np.linalg.qr(np.concatenate([noiseless_axes, factor], axis=1))[0]
    projected = basis.T @ factor
    covariance = projected @ projected.T + basis[has_unit_noise].T @ basis[has_unit_noise]
    variances, directions = np.linalg.eigh(covariance)
    return _select_directions(variances, basis @ directions, max_rank, _EXACT_VARIANCE_RATIO)


def _select_directions(
    variances: Floats, directions: Floats, max_rank: int, min_variance_ratio: float
) -> LowRankCorrection:
    variances = np.maximum(variances, _MIN_VARIANCE)
    log_ratios = np.abs(np.log(variances))
    rank = min(max_rank, int(np.count_nonzero(log_ratios > np.log(min_variance_ratio))))
    selected = np.argsort(-log_ratios)[:rank]
    return LowRankCorrection(directions[:, selected].T, np.sqrt(variances[selected]) - 1)


def _find_principal_axes(draws: Floats, gradients: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of the solution of ΣGΣ = C."""
    draw_count, size = draws.shape
    if size > 2 * draw_count:
        basis = np.linalg.qr(np.concatenate([draws, gradients]).T)[0]
        variances, directions = _find_principal_axes(draws @ basis, gradients @ basis)
        return variances, basis @ directions
    # With G = LLᵀ, the solution is L⁻ᵀ (LᵀCL)^½ L⁻¹.
    ridge = _RIDGE * np.eye(size)
    lower = np.linalg.cholesky(gradients.T @ gradients / draw_count + ridge)
    values, vectors = np.linalg.eigh(lower.T @ (draws.T @ draws / draw_count + ridge) @ lower)
    factor = np.linalg.solve(lower.T, vectors * np.abs(values) ** 0.25)
    return np.linalg.eigh(factor @ factor.T)
