"""Exact draws from the integrands fₘ of `logistic_normal`, which are strongly log-concave."""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import primitive
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.library.logistic_normal import Integrands, pack_integrands

_MAX_MODE_ITERATIONS = 200
_MAX_GRADIENT_AT_MODE = 0.3  # any value gives exact draws; this one loses few proposals


@jit_helper
def _differentiate_integrand(f: Integrands, m: int, z: float) -> tuple[float, float]:
    """Return the first derivative of log fₘ at `z`, and minus the second."""
    gradient, curvature = f.tilts[m] - z, 1.0
    for k in range(int(f.starts[m]), int(f.starts[m + 1])):
        j = int(f.columns[k])
        p = vector_math.ilogit(f.a[j] + f.b[j] * z)
        gradient -= f.counts[k] * f.b[j] * p
        curvature += f.counts[k] * f.b[j] ** 2 * p * (1.0 - p)
    return gradient, curvature


@jit_helper
def _evaluate_integrand(f: Integrands, m: int, z: float) -> float:
    value: float = z * (f.tilts[m] - 0.5 * z)
    for k in range(int(f.starts[m]), int(f.starts[m + 1])):
        j = int(f.columns[k])
        value -= f.counts[k] * vector_math.softplus(f.a[j] + f.b[j] * z)
    return value


@jit_helper
def _approach_mode(f: Integrands, m: int) -> tuple[float, float]:
    """Return a point near the mode of fₘ and the gradient there, by safeguarded Newton steps."""
    z = 0.0
    gradient, curvature = _differentiate_integrand(f, m, z)
    low, high = min(0.0, gradient), max(0.0, gradient)  # as the curvature is at least 1
    for iteration in range(_MAX_MODE_ITERATIONS):
        if not abs(gradient) > _MAX_GRADIENT_AT_MODE:
            break
        z += gradient / curvature
        if not low <= z <= high or iteration % 4 == 3:
            z = 0.5 * (low + high)
        gradient, curvature = _differentiate_integrand(f, m, z)
        low, high = (z, high) if gradient > 0.0 else (low, z)
    return z, gradient


@primitive(op.ARRAY | op.RANDOM)
def draw_from_integrand(
    rng: np.random.Generator,
    result: Floats,
    index: Floats,
    a: Floats,
    b: Floats,
    tilts: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
) -> None:
    """Draw z with density fₘ / Iₘ for m = `index`, by rejection.

    With g the derivative of log f at any c, log f(z) ≤ log f(c) + g (z − c) − (z − c)²/2.
    """
    result[0] = math.nan
    if not 0 <= index[0] < len(tilts):
        return
    f, m = pack_integrands(a, b, tilts, starts, columns, counts), int(index[0])
    center, gradient = _approach_mode(f, m)
    at_center = _evaluate_integrand(f, m, center)
    while math.isfinite(at_center) and abs(gradient) <= _MAX_GRADIENT_AT_MODE:
        shift = gradient + draw_standard_normal(rng)
        envelope = at_center + shift * (gradient - 0.5 * shift)
        if envelope - _evaluate_integrand(f, m, center + shift) <= rng.standard_exponential():
            result[0] = center + shift
            return
