"""A search for two nearby, correlated variables whose effects cancel.

Neither is associated with y alone, so moves that add one variable rarely reach them. The search
gives only a starting state. With the columns scaled to a curvature of 1, their correlation r,
scores s and slab precisions P, and A = [[1 + P₁, r], [r, 1 + P₂]], the Bayes factor of both is
    log B = sᵀA⁻¹s/2 + log(P₁P₂/det A)/2.
"""

from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_function
from jagslite.numerics.vector_operations import dot
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.design import Design
from jagslite.selection.mcmc.schedule import Conditionals, select_largest

_MAX_DISTANCE = 10  # between the column indices of a pair
_BLOCK_ENTRY_COUNT = 2**16
_MAX_ENTRY_COUNT = 2**31  # of X, above which reading a sparse X as dense blocks is too slow
_MIN_CORRELATION = 0.5
_MAX_CORRELATION = 1 - 1e-6  # above this, the difference of two columns may be rounding error


class Pairs(NamedTuple):
    variables: Matrix  # shape (2, pair)
    correlations: Floats  # given Z


def find_correlated_pairs(design: Design) -> Pairs:
    """Return the pairs of nearby columns whose correlation is high enough for effects to cancel."""
    p = design.problem.p if design.problem.columns.size <= _MAX_ENTRY_COUNT else 0
    products = np.zeros((p, _MAX_DISTANCE + 1))
    block_size = max(_BLOCK_ENTRY_COUNT // design.row_count, 4 * _MAX_DISTANCE)
    for first in range(0, p, block_size):
        indices = np.arange(max(first - _MAX_DISTANCE, 0), min(first + block_size, p))
        block = products[first : first + block_size]
        _multiply_nearby(design.extract(indices), design.reference_weights, block)
    scale = np.where(products[:, 0] > 0, products[:, 0], np.inf) ** -0.5
    for distance in range(1, _MAX_DISTANCE + 1):
        products[distance:, distance] *= scale[distance:] * scale[:-distance]
    strength = np.abs(products[:, 1:])
    j, offsets = np.nonzero((strength > _MIN_CORRELATION) & (strength < _MAX_CORRELATION))
    return Pairs(np.array([j, j - offsets - 1]), products[j, offsets + 1])


@jit_function
def _multiply_nearby(columns: Floats, weights: Floats, products: Floats) -> None:
    """Set `products[k, d]` for the last `len(products)` of `columns`, and each one d before it."""
    weighted = np.empty(len(weights))
    for k in range(len(products)):
        j = len(columns) - len(products) + k
        for i in range(len(weights)):
            weighted[i] = columns[j, i] * weights[i]
        for distance in range(min(j + 1, products.shape[1])):
            products[k, distance] = dot(weighted, columns[j - distance], len(weights))


def select_pair(conditionals: Conditionals, pairs: Pairs) -> tuple[Matrix, Floats] | None:
    """Return the excluded pair with the highest odds, if they exceed 1, and its mean effects.

    Its Bayes factor must also exceed the number of pairs, so that chance rarely gives one.
    """
    variables, r = pairs
    beta, gradient, curvature, logodds, precision = (values[variables] for values in conditionals)
    score, precision = gradient / np.sqrt(curvature), precision / curvature
    determinant = (1 + precision).prod(axis=0) - r**2
    mean = ((1 + precision[::-1]) * score - r * score[::-1]) / determinant
    log_factor = ((mean * score + np.log(precision)).sum(axis=0) - np.log(determinant)) / 2
    pair_logodds = log_factor + logodds.sum(axis=0)
    is_strong = (pair_logodds > 0) & (log_factor > np.log1p(len(r))) & ~beta.any(axis=0)
    for k in select_largest(np.where(is_strong, pair_logodds, -np.inf), 1):
        return variables[:, k], mean[:, k] / np.sqrt(curvature[:, k])
    return None
