"""Initial optimisation that does not drive a scale towards 0.

If d latent variables can fit n ≈ d observations exactly, the joint density has no maximum: it grows
as the scale σ of the noise shrinks. That region has little mass, and a chain that starts there
needs thousands of iterations to leave it.

Let c be a coordinate with log σ = kc, and q the curvature along a random direction of the latent
variables. Where σ determines that curvature, ∂log q/∂c = −2k. The n observations give c the
curvature H = 2nk², so n = 2H/(∂log q/∂c)², whatever their distribution is.
"""

import numpy as np

from jagslite.jit.pointers import Floats, Mask
from jagslite.numerics.optimization import ValueAndGradient, maximize_lbfgs

_DIFFERENCE_STEP = 1e-3
_MIN_CURVATURE_SENSITIVITY = 0.3  # of |∂log q/∂c|, which is 1 for a precision and 2 for a scale
_MAX_OBSERVATIONS_PER_VARIABLE = 1.6
_MAX_TESTED_COUNT, _MAX_ROUND_COUNT = 8, 4


def maximize_without_collapse(
    evaluate: ValueAndGradient, start: Floats, is_latent: Mask, is_bounded: Mask
) -> Floats:
    """Return an optimum at which each scale that would collapse keeps its best value at `start`.

    That value is too large, which a chain corrects within a few dozen iterations.
    """

    def maximize_over(is_free: Mask, position: Floats) -> Floats:
        def evaluate_free(position: Floats) -> tuple[float, Floats]:
            value, gradient = evaluate(position)
            return value, np.where(is_free, gradient, 0.0)

        return maximize_lbfgs(evaluate_free, position)

    optimum, is_fixed = maximize_lbfgs(evaluate, start), np.zeros(len(start), bool)
    for _ in range(_MAX_ROUND_COUNT if is_latent.any() else 0):
        is_collapsed = _mark_collapsed_scales(evaluate, optimum, is_latent, is_bounded & ~is_fixed)
        if not is_collapsed.any():
            break
        is_fixed |= is_collapsed
        optimum = maximize_over(~is_fixed, maximize_over(is_fixed, start))
    return optimum


def _mark_collapsed_scales(
    evaluate: ValueAndGradient, position: Floats, is_latent: Mask, is_bounded: Mask
) -> Mask:
    """Return which coordinates are scales that have few observations for each latent variable."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(position))
    step = _DIFFERENCE_STEP * signs * is_latent
    forward, backward, central = (evaluate(position + k * step)[1] for k in (1, -1, 0))
    sensitivities = np.abs((forward + backward - 2 * central) / (0.5 * (backward - forward) @ step))
    sensitivities = np.where(is_bounded & np.isfinite(sensitivities), sensitivities, 0.0)
    is_collapsed = np.zeros(len(position), bool)
    for index in np.argsort(-sensitivities)[:_MAX_TESTED_COUNT]:
        if sensitivities[index] >= _MIN_CURVATURE_SENSITIVITY:
            shifted = position + _DIFFERENCE_STEP * (np.arange(len(position)) == index)
            curvature = (central[index] - evaluate(shifted)[1][index]) / _DIFFERENCE_STEP
            observation_count = 2 * curvature / sensitivities[index] ** 2
            is_collapsed[index] = (
                observation_count < _MAX_OBSERVATIONS_PER_VARIABLE * is_latent.sum()
            )
    return is_collapsed
