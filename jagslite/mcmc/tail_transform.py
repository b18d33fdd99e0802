"""A monotone map of each coordinate that gives a normal variable exponential tails.

    u = T(y) = y + β₊·(y − c)² if y > c, and y − β₋·(y − c)² otherwise,    β₊, β₋ ≥ 0.

The logarithm or logit of a weakly identified node has such a tail. If y is multivariate normal, u
has a Gaussian copula, which also follows a ridge that is curved only because of those tails.
"""

import functools
import itertools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats

_QUANTILE_COUNT = 100
_MIN_LINEAR_FRACTION = 0.1  # of the standard deviation, so that T stays invertible at c


class TailTransform(NamedTuple):
    knots: Floats  # c
    coefficients: Floats  # (coordinate, β₋ or β₊)


def allocate_tail_transform(size: int) -> TailTransform:
    """Return the identity."""
    return TailTransform(np.zeros(size), np.zeros((size, 2)))


@jit_helper(forceinline=True)
def apply_tail_transform(transform: TailTransform, i: int, y: float) -> tuple[float, float]:
    """Return T(y) and T′(y) for coordinate `i`."""
    offset = y - transform.knots[i]
    stretch = transform.coefficients[2 * i + (offset > 0.0)] * abs(offset)
    return y + stretch * offset, 1.0 + 2.0 * stretch


@jit_helper(forceinline=True)
def invert_tail_transform(transform: TailTransform, i: int, u: float) -> tuple[float, float]:
    """Return y = T⁻¹(u) and T′(y) for coordinate `i`."""
    offset = u - transform.knots[i]
    derivative = math.sqrt(1.0 + 4.0 * transform.coefficients[2 * i + (offset > 0.0)] * abs(offset))
    return transform.knots[i] + 2.0 * offset / (1.0 + derivative), derivative


@functools.cache
def _build_regressions() -> tuple[Floats, Floats]:
    """Return the design of the fit, and its pseudo-inverse for each subset of the two tails."""
    levels = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    v = np.array([NormalDist().inv_cdf(level) for level in levels])
    design = np.array([np.ones_like(v), v, -(np.minimum(v, 0) ** 2), np.maximum(v, 0) ** 2]).T
    masks = np.array([(1, 1, *tails) for tails in itertools.product((0, 1), repeat=2)])[:, None]
    return design, np.linalg.pinv(design * masks) * masks.swapaxes(1, 2)


def fit_tail_transform(draws: Floats) -> tuple[TailTransform, Floats]:
    """Return T and T⁻¹(`draws`), where `draws` is (draw, coordinate).

    The quantiles of each column are regressed on T(c + a·v) at the normal quantiles v, by least
    squares with non-negative β.
    """
    design, pseudo_inverses = _build_regressions()
    rows = (2 * np.arange(_QUANTILE_COUNT) + 1) * len(draws) // (2 * _QUANTILE_COUNT)
    quantiles = np.sort(draws, axis=0)[rows]
    median = quantiles[_QUANTILE_COUNT // 2]
    fits = pseudo_inverses @ (quantiles - median)  # (subset, coefficient, coordinate)
    errors = np.square(design @ fits - (quantiles - median)).sum(axis=1)
    is_valid = (fits[:, 2:] >= 0).all(axis=1) & (fits[:, 1] > _MIN_LINEAR_FRACTION * fits[0, 1])
    best = fits[np.where(is_valid, errors, np.inf).argmin(axis=0), :, np.arange(draws.shape[1])]
    squared_scales = np.maximum(np.square(best[:, 1:2]), np.finfo(float).tiny)
    transform = TailTransform(median + best[:, 0], best[:, 2:] / squared_scales)
    offsets = draws - transform.knots
    left, right = transform.coefficients.T
    coefficients = np.where(offsets > 0, right, left)
    return transform, transform.knots + 2 * offsets / (
        1 + np.sqrt(1 + 4 * coefficients * np.abs(offsets))
    )
