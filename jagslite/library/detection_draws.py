"""Draws from the integrands fₘ of `detection_grid`.

The grid is shifted by a uniform fraction of a step, and one of its points is drawn in proportion to
fₘ times its weight. That point has the density fₘ / Î, where Î is the estimate from the shifted
grid. Its relative error is therefore that of the quadrature, and it is not confined to a lattice.

The point is drawn by rejection from exp(qₘ), which is a product over the axes. If that fails
repeatedly, every point of non-negligible weight is evaluated.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import primitive
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library import detection_grid as grids
from jagslite.library import detection_integrals as integrals
from jagslite.library.detection_grid import CONSTANT, QUADRATIC_LENGTH, Integrands

_MAX_PROPOSAL_COUNT = 500  # about the number of points in a window
_LOG_DROP = 20.0


@jit_helper
def _evaluate_detector(f: Integrands, k: int, x: float, y: float) -> float:
    q, first = f.quadratics, QUADRATIC_LENGTH * k
    log_v = (q[first] * x + q[first + 1]) * x + (q[first + 2] * y + q[first + 3]) * y
    log_v += q[first + CONSTANT]
    if log_v < -_LOG_DROP:
        return 0.0
    v: float = vector_math.exp(log_v)
    if f.kinds[k] == grids.POISSON:
        return -v
    is_binomial = f.kinds[k] == grids.BINOMIAL
    return grids.compute_binomial_term(v) if is_binomial else grids.compute_hazard_term(v)


@jit_helper
def _expand_row(f: Integrands, m: int) -> Floats:
    """Return nₘₖ for every detector k."""
    counts, row = np.zeros(len(f.kinds)), grids.count_baselines(f) + m
    for entry in range(int(f.starts[row]), int(f.starts[row + 1])):
        baseline = int(f.columns[entry]) - len(f.kinds)
        if baseline < 0:
            counts[int(f.columns[entry])] += f.counts[entry]
            continue
        for inner in range(int(f.starts[baseline]), int(f.starts[baseline + 1])):
            counts[int(f.columns[inner])] += f.counts[inner]
    return counts


@jit_helper
def _sum_detectors(f: Integrands, counts: Floats, x: float, y: float, minimum: float) -> float:
    """Return Σ nₘₖ φₖ(x, y), or a partial sum as soon as that is below `minimum`."""
    total = 0.0
    for k in range(len(counts)):
        if counts[k] > 0.0:
            total += counts[k] * _evaluate_detector(f, k, x, y)
            if total < minimum:
                break
    return total


@jit_helper
def _build_envelope(
    rng: np.random.Generator, interval_count: float, a: float, b: float
) -> tuple[Floats, Floats, Floats]:
    """Return the points of a shifted axis, their log weights under exp(ax² + bx), and the CDF."""
    points, log_weights = grids.build_axis(int(interval_count), rng.random() - 0.5)
    cumulative, peak, total = np.empty(len(points)), grids.find_peak(a, b), 0.0
    for i in range(len(points)):
        log_weights[i] += (a * points[i] + b) * points[i]
        cumulative[i] = vector_math.exp(max(log_weights[i] - (a * peak + b) * peak, -60.0))
    for i in range(len(points)):
        total = cumulative[i] = total + cumulative[i]
    return points, log_weights, cumulative


@primitive(op.ARRAY | op.RANDOM)
def draw_location(
    rng: np.random.Generator,
    result: Floats,
    index: Floats,
    log_means: Floats,
    quadratics: Floats,
    kinds: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
) -> None:
    """Draw (x, y) with density proportional to fₘ for m = `index`, given the result `log_means`."""
    f = Integrands(quadratics, kinds, starts, columns, counts)
    result[0] = result[1] = math.nan
    count = grids.count_integrands(f)
    if not (0 <= index[0] < count and math.isfinite(log_means[int(index[0])])):
        return
    if log_means[count + integrals.POINT_COUNT] >= integrals.MAX_POINT_COUNT:
        return
    m, trailer = int(index[0]), log_means[count:]
    q, detector_counts = quadratics[QUADRATIC_LENGTH * (len(kinds) + m) :], _expand_row(f, m)
    xs, x_logs, x_sums = _build_envelope(rng, trailer[integrals.X_INTERVAL_COUNT], q[0], q[1])
    ys, y_logs, y_sums = _build_envelope(rng, trailer[integrals.Y_INTERVAL_COUNT], q[2], q[3])
    for _ in range(_MAX_PROPOSAL_COUNT):
        x = xs[np.searchsorted(x_sums, rng.random() * x_sums[-1])]
        y = ys[np.searchsorted(y_sums, rng.random() * y_sums[-1])]
        threshold = -rng.standard_exponential()
        if _sum_detectors(f, detector_counts, x, y, threshold) >= threshold:
            result[0], result[1] = x, y
            return
    total = 0.0
    for i in range(len(xs)):
        for j in range(len(ys)):
            log_weight = x_logs[i] + y_logs[j] + q[CONSTANT] - log_means[m]
            if log_weight > -_LOG_DROP:
                minimum = -_LOG_DROP - log_weight
                log_weight += _sum_detectors(f, detector_counts, xs[i], ys[j], minimum)
                weight = vector_math.exp(log_weight)
                total += weight
                if rng.random() * total < weight:
                    result[0], result[1] = xs[i], ys[j]
