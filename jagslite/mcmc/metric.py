"""The factor W of the inverse mass matrix WWᵀ of NUTS, and its products with vectors.

    W = P·diag(σ)·(I + Σₖ cₖvₖvₖᵀ).
P is the identity, except in small groups of correlated coordinates. The vₖ are orthonormal.
"""

from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.mcmc.density_function import copy_values
from jagslite.mcmc.kernel import allocate_scalar
from jagslite.numerics.vector_operations import add_scaled, dot

MAX_GROUP_SIZE = 8
MAX_GROUPED_COUNT = 1000  # coordinates in all the groups, which bounds the time to find them


class Metric(NamedTuple):
    scales: Floats  # σ
    rank: Ints  # how many of the directions are in use
    corrections: Floats  # c
    directions: Floats  # v, as (direction, coordinate)
    entry_count: Ints  # of P − I
    entry_indices: Ints  # (entry, row or column)
    entry_values: Floats


def allocate_metric(size: int, max_rank: int) -> Metric:
    """Return the identity. If the directions can span every coordinate, P has no entries."""
    max_entry_count = MAX_GROUP_SIZE * min(size, MAX_GROUPED_COUNT) * (size > max_rank)
    return Metric(
        scales=np.ones(size),
        rank=allocate_scalar(0),
        corrections=np.zeros(max_rank),
        directions=np.zeros((max_rank, size)),
        entry_count=np.zeros(1, np.int64),
        entry_indices=np.zeros((max_entry_count, 2), np.int64),
        entry_values=np.zeros(max_entry_count),
    )


@jit_helper(forceinline=True)
def advance_position(
    metric: Metric, position: Floats, step_size: float, momentum: Floats, scratch: Floats, size: int
) -> None:
    """position ← position + step_size·W·momentum."""
    copy_values(momentum, scratch, size)
    _add_low_rank_correction(metric, momentum, scratch, size)
    for k in range(metric.entry_count[0]):
        row, column = metric.entry_indices[2 * k], metric.entry_indices[2 * k + 1]
        position[row] += (
            step_size * metric.entry_values[k] * metric.scales[column] * scratch[column]
        )
    for i in range(size):
        position[i] += step_size * metric.scales[i] * scratch[i]


@jit_helper(forceinline=True)
def whiten_gradient(
    metric: Metric, gradient: Floats, result: Floats, scratch: Floats, size: int
) -> None:
    """result ← Wᵀ·gradient."""
    for i in range(size):
        result[i] = scratch[i] = metric.scales[i] * gradient[i]
    for k in range(metric.entry_count[0]):
        row, column = metric.entry_indices[2 * k], metric.entry_indices[2 * k + 1]
        scratch[column] += metric.scales[column] * metric.entry_values[k] * gradient[row]
        result[column] = scratch[column]
    _add_low_rank_correction(metric, scratch, result, size)


@jit_helper
def _add_low_rank_correction(metric: Metric, x: Floats, result: Floats, size: int) -> None:
    """result ← result + Σₖ cₖvₖ(vₖ·x)."""
    for k in range(metric.rank[0]):
        direction = offset_pointer(metric.directions, k * size)
        add_scaled(result, metric.corrections[k] * dot(direction, x, size), direction, size)
