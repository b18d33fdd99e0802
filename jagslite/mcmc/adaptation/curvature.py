"""The directions of least and greatest curvature, by the Lanczos iteration (Lanczos 1950).

A few hundred correlated draws cannot locate a direction among thousands of coordinates, such as a
joint shift of all the effects. Products with the Hessian locate it without noise, and each is one
difference of gradients. The draws are then needed only for the variance along that direction.
"""

from collections.abc import Callable

import numpy as np

from jagslite.jit.pointers import Floats

_DIFFERENCE_STEP = 1e-4  # in standard deviations
_EQUILIBRATION_ROUND_COUNT, _PROBE_COUNT = 4, 3
_MIN_RESIDUAL_NORM = 1e-6  # below which the basis spans an invariant subspace


def find_ritz_directions(
    compute_gradient: Callable[[Floats], Floats], center: Floats, start: Floats, step_count: int
) -> Floats:
    """Return orthonormal columns, of which the first and last approximate extreme eigenvectors.

    They span `start` and its repeated products with the Hessian at `center`. There are at most
    `step_count`, and fewer if a gradient is not finite.
    """
    basis, products = np.empty((2, step_count, len(center)))
    gradient, residual, count = compute_gradient(center), start, 0
    while count < step_count and _MIN_RESIDUAL_NORM < (norm := np.linalg.norm(residual)) < np.inf:
        basis[count] = residual / norm
        shifted = compute_gradient(center + _DIFFERENCE_STEP * basis[count])
        residual = products[count] = (gradient - shifted) / _DIFFERENCE_STEP
        if not np.isfinite(residual).all():
            break
        count += 1
        for _ in range(2):  # the second pass removes the rounding errors of the first
            residual = residual - (basis[:count] @ residual) @ basis[:count]
    projected = basis[:count] @ products[:count].T
    return np.asarray(basis[:count].T @ np.linalg.eigh(projected + projected.T)[1])


def limit_scales(
    compute_gradient: Callable[[Floats], Floats], center: Floats, max_scales: Floats
) -> Floats:
    """Return scales S, up to `max_scales`, for which the rows of SHS have norms of about 1 or less.

    H is the Hessian at `center`. Each round divides a scale by the root of its row's norm (Ruiz
    2001), which is the root mean square of that element of SHSv for random signs v.
    """
    rng, gradient, scales = np.random.default_rng(0), compute_gradient(center), max_scales
    for _ in range(_EQUILIBRATION_ROUND_COUNT):
        steps = _DIFFERENCE_STEP * scales * rng.choice([-1.0, 1.0], (_PROBE_COUNT, len(center)))
        changes = np.array([compute_gradient(center + step) - gradient for step in steps])
        norms = np.sqrt(np.square(changes).mean(axis=0)) * scales / _DIFFERENCE_STEP
        scales = np.minimum(scales / np.sqrt(np.where(norms < np.inf, norms, 1.0)), max_scales)
    return scales
