"""A few weighted nodes that approximate a sum over many observations: Σᵢ f(yᵢ) ≈ Σⱼ cⱼ·f(xⱼ).

The observations are divided into bins, and each bin is replaced by the two-point Gauss rule of its
empirical distribution. So the sum is exact if f is a cubic polynomial within each bin.
"""

import heapq
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats


class DataQuadrature(NamedTuple):
    node_count: int
    nodes: Floats  # x
    counts: Floats  # c
    bin_widths: Floats  # of each node's bin; 0 where the node is an observed value


def build_data_quadrature(y: Floats, max_node_count: int) -> DataQuadrature:
    values, integer_counts = np.unique(y, return_counts=True)
    counts = integer_counts.astype(float)
    if len(values) <= max_node_count:
        return DataQuadrature(len(values), values, counts, np.zeros(len(values)))
    bins = _split_into_bins(values, counts, max_node_count // 2)
    rules = np.hstack([_build_gauss_rule(values[each], counts[each]) for each in bins])
    return DataQuadrature(rules.shape[1], *rules)


def _split_into_bins(values: Floats, counts: Floats, bin_count: int) -> list[slice]:
    """Repeatedly bisect the bin of sorted `values` that has the largest count × width²."""
    heap = [(0.0, 0, len(values))]
    while len(heap) < bin_count:
        _, start, stop = heapq.heappop(heap)
        middle = int(np.searchsorted(values, 0.5 * values[start] + 0.5 * values[stop - 1]))
        middle = min(max(middle, start + 1), stop - 1)
        for low, high in ((start, middle), (middle, stop)):
            error = counts[low:high].sum() * (values[high - 1] - values[low]) ** 2
            heapq.heappush(heap, (-error if high - low > 2 else 1.0, low, high))
    return [slice(start, stop) for _, start, stop in heap]


def _build_gauss_rule(values: Floats, counts: Floats) -> Floats:
    """Return the nodes, the counts and the bin widths of one bin, as rows."""
    if len(values) <= 2:
        return np.array([values, counts, np.zeros(len(values))])
    total, width = counts.sum(), values[-1] - values[0]
    mean = counts @ values / total
    deviations = (values - mean) / width
    variance = counts @ deviations**2 / total
    shift = 0.5 * (counts @ deviations**3) / (total * variance)
    roots = shift + np.array([-1.0, 1.0]) * np.sqrt(shift**2 + variance)
    fractions = np.abs(roots[::-1]) / (roots[1] - roots[0])
    return np.array([mean + width * roots, total * fractions, [width, width]])
