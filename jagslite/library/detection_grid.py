"""The integrands of spatial capture-recapture on the square [−1, 1]², and a grid for them.

A quadratic is q(x, y) = a₁x² + b₁x + a₂y² + b₂y + c. Integrand m is
    fₘ = exp(qₘ + Σₖ nₘₖ φₖ),    nₘₖ ≥ 0.
Detector k has its own quadratic, with vₖ = exp(qₖ), and φₖ ≤ 0 is one of
    −v                      for Poisson counts, and for a hazard without a detection,
    log(1 − v)              for binomial counts,
    log((1 − exp(−v)) / v)  for a hazard with a detection.
Most individuals were missed by most detectors, so n is stored as a few baselines and the sparse
differences from them.

Each axis is mapped from t by x = h·(t + r(t) − r(T − t)) − 1, with h = 2/T and
r(t) = w·softplus(t/w − exp(−t/w)/2) − t. That is linear inside the square, and approaches the edges
double exponentially (after Takahasi and Mori 1974). The trapezoidal rule at integer t is therefore
accurate even if an integrand does not vanish at the edges.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats

POISSON, BINOMIAL, HAZARD = range(3)  # the kinds of φ
QUADRATIC_LENGTH, CONSTANT = 5, 4  # the coefficients are a₁, b₁, a₂, b₂ and c
# log(1 − v) where v ≥ 1. It is finite, so that a difference from a baseline cancels it.
IMPOSSIBLE_LOG = -1e12
_EDGE_WIDTH = 1.5  # w, at which the map itself adds a relative error of about 5e-7
_EDGE_POINT_COUNT = 5  # beyond each end of [0, T]; the next has a relative weight of 1e-12
_MIN_DIRECT_HAZARD = 1e-2  # below it, a series avoids cancellation


class Integrands(NamedTuple):
    """Table k < K is φₖ, and table K + b is baseline b.

    Row r of the sparse matrix has the entries from `starts[r]` up to `starts[r + 1]` of `columns`,
    which are tables, and of `counts`. The rows are the baselines, and then the integrands.
    """

    quadratics: Floats  # of the detectors, and then of the integrands
    kinds: Floats
    starts: Floats
    columns: Floats
    counts: Floats


class Axis(NamedTuple):
    points: Floats
    log_weights: Floats  # the weights sum to 1


@jit_helper(forceinline=True)
def count_integrands(f: Integrands) -> int:
    return len(f.quadratics) // QUADRATIC_LENGTH - len(f.kinds)


@jit_helper(forceinline=True)
def count_baselines(f: Integrands) -> int:
    return len(f.starts) - 1 - count_integrands(f)


@jit_helper(forceinline=True)
def _compute_edge_offset(t: float) -> tuple[float, float]:
    """Return r(t) and r′(t)."""
    decay = 0.5 * vector_math.exp(-t / _EDGE_WIDTH)
    argument = t / _EDGE_WIDTH - decay
    offset = _EDGE_WIDTH * vector_math.softplus(argument) - t
    return offset, vector_math.ilogit(argument) * (1.0 + decay) - 1.0


@jit_helper
def build_axis(interval_count: int, shift: float) -> Axis:
    """Return the rule for T = `interval_count`, at the integers plus `shift`."""
    size = interval_count + 2 * _EDGE_POINT_COUNT + 1
    points, log_weights = np.empty(size), np.empty(size)
    for i in range(size):
        t = i - _EDGE_POINT_COUNT + shift
        left, left_slope = _compute_edge_offset(t)
        right, right_slope = _compute_edge_offset(interval_count - t)
        points[i] = min(max(2.0 * (t + left - right) / interval_count - 1.0, -1.0), 1.0)
        weight = max(1.0 + left_slope + right_slope, 1e-16) / interval_count
        log_weights[i] = vector_math.log(weight)
    return Axis(points, log_weights)


@jit_helper(forceinline=True)
def find_peak(a: float, b: float) -> float:
    """Return the point of [−1, 1] at which ax² + bx is largest."""
    return min(max(-0.5 * b / a, -1.0), 1.0) if a < 0.0 else math.copysign(1.0, b)


@jit_helper
def find_index_range(points: Floats, a: float, b: float, log_drop: float) -> tuple[int, int]:
    """Return a range that covers the `points` where ax² + bx is within `log_drop` of its peak."""
    if not log_drop > 0.0:
        return 0, 0
    if not a < -1e-6:
        return 0, len(points)
    center = -0.5 * b / a
    overshoot = center - find_peak(a, b)
    radius = math.sqrt(overshoot * overshoot - log_drop / a)
    first = int(np.searchsorted(points, center - radius))
    return first, int(np.searchsorted(points, center + radius))


@jit_helper(forceinline=True)
def compute_binomial_term(v: float) -> float:
    value: float = vector_math.log(1.0 - v)
    return value if v < 1.0 else IMPOSSIBLE_LOG


@jit_helper(forceinline=True)
def compute_hazard_term(v: float) -> float:
    value: float = vector_math.log((1.0 - vector_math.exp(-v)) / v)
    return value if v > _MIN_DIRECT_HAZARD else v * (v / 24 - 0.5)


@jit_helper(forceinline=True)
def differentiate_hazard_term(v: float) -> float:
    """Return the derivative of φ with respect to log v."""
    value: float = v / (vector_math.exp(v) - 1.0) - 1.0
    return value if v > _MIN_DIRECT_HAZARD else v * (v / 12 - 0.5)
