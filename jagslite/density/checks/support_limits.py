"""Limits on the support of a random vector or matrix, which no single variable reaches by itself.

A Chinese restaurant process has no more clusters than labels. A correlation matrix that is
factorised has its pivots raised to `MIN_PIVOT`. Both limits are judged from posterior draws, by
each draw's margin: 0 or less at the limit, and above `_FAR_MARGIN` where it is out of reach.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms
from jagslite.jit.pointers import Floats
from jagslite.library import correlation
from jagslite.library.nimble_partitions import EXCHANGEABLE_LABELS, ORDERED_LABELS

MAX_PROBABILITY = 0.01  # of being at a limit; less than about half as much then lies beyond it
_FAR_MARGIN = 1.5
_SCREENING_DRAW_COUNT, _DRAW_COUNT = 100, 1000
_DECISIVE_COUNT = 100  # of draws at a limit
_NEAR_PIVOT, _FAR_PIVOT = 1e3 * correlation.MIN_PIVOT, 1e-4
_MIN_LIGHT_TAILED_ETA = 0.5  # P(pivot < x) is of order x^η under the prior


class SupportLimit(NamedTuple):
    factor: Factor
    compute_margins: Callable[[Factor, Floats], Floats]  # (draw, node, *shape) -> (draw, node)
    build_error: Callable[[Factor, int, float], ModelError]  # given the node and the probability
    has_heavy_tail: bool  # so that a few draws far from the limit prove nothing


def find_support_limits(factors: list[Factor], terms: Terms) -> list[SupportLimit]:
    """Return the limits on `factors`, given the `terms` that the chains sample."""
    limits = []
    for factor in factors:
        spec, arguments = factor.distribution.spec, factor.distribution.arguments
        if spec is EXCHANGEABLE_LABELS or spec is ORDERED_LABELS:
            if (arguments[1].values < factor.x.shape[1]).any():
                limits.append(SupportLimit(factor, _count_unused_labels, _build_label_error, True))
        elif (
            spec is correlation.LKJ or spec is correlation.LKJ_FACTOR
        ) and correlation.is_factorized(factor.x, terms.refs):
            is_heavy = not (arguments[0].values >= _MIN_LIGHT_TAILED_ETA).all()
            limits.append(SupportLimit(factor, _measure_pivots, _build_pivot_error, is_heavy))
    return limits


def check_support_limit(limit: SupportLimit, batches: Iterator[Floats]) -> None:
    """Raise `ModelError` if the draws in `batches`, one for each chain, are often at `limit`."""
    factor, draw_count = limit.factor, 0
    smallest_margin, reached_counts = math.inf, np.zeros(len(factor))
    screening_count = _SCREENING_DRAW_COUNT if limit.has_heavy_tail else 1
    while draw_count < (screening_count if smallest_margin > _FAR_MARGIN else _DRAW_COUNT):
        margins = limit.compute_margins(factor, next(batches).reshape(-1, *factor.x.shape))
        smallest_margin = min(smallest_margin, margins.min())
        reached_counts += (margins <= 0).sum(axis=0)
        draw_count += len(margins)
        if reached_counts.max() > _DECISIVE_COUNT:
            break
    if reached_counts.max() > MAX_PROBABILITY * draw_count:
        node = int(reached_counts.argmax())
        raise limit.build_error(factor, node, reached_counts[node] / draw_count)


def _get_label_counts(factor: Factor) -> Floats:
    return factor.distribution.arguments[1].broadcast_to(factor.x.shape).values[:, 0]


def _count_unused_labels(factor: Factor, labels: Floats) -> Floats:
    """Return the number of unused labels in units of √m, about the spread of a count near m."""
    cluster_counts = 1 + np.count_nonzero(np.diff(np.sort(labels)), axis=-1)
    label_counts = _get_label_counts(factor)
    margins = (label_counts - cluster_counts) / np.sqrt(label_counts)
    return np.where(label_counts < labels.shape[-1], margins, math.inf)


def _build_label_error(factor: Factor, node: int, probability: float) -> ModelError:
    label, count = factor.format_label(node), int(_get_label_counts(factor)[node])
    return ModelError(
        f"the posterior of `{label}` reaches the limit of {count} clusters in {probability:.0%} of "
        "its draws, and would be truncated there",
        factor.relation.position,
        f"Give more than {count} elements to each array that the labels index. With "
        f"{factor.x.shape[1]} there is no limit.",
    )


def _measure_pivots(factor: Factor, matrices: Floats) -> Floats:
    """Return the logarithm of the smallest pivot, scaled to a margin."""
    if factor.distribution.spec is correlation.LKJ_FACTOR:
        pivots = np.einsum("...ii->...i", matrices) ** 2
    else:
        matrices = matrices.copy()
        for k in range(matrices.shape[-1] - 1):  # Gaussian elimination
            column = matrices[..., k + 1 :, k, None] / matrices[..., k, k, None, None]
            matrices[..., k + 1 :, :] -= column * matrices[..., k, None, :]
        pivots = np.einsum("...ii->...i", matrices)
    smallest = np.fmax(pivots.min(axis=-1), correlation.MIN_PIVOT)
    margins: Floats = np.log(smallest / _NEAR_PIVOT) / math.log(_FAR_PIVOT / _NEAR_PIVOT)
    return _FAR_MARGIN * margins


def _build_pivot_error(factor: Factor, node: int, probability: float) -> ModelError:
    label = factor.format_label(node)
    return ModelError(
        f"the posterior of `{label}` reaches a numerical limit in {probability:.0%} of its draws, "
        "and would be truncated there. The limit is on the Cholesky pivots of a correlation matrix "
        f"that is factorised, which are accurate down to {correlation.MIN_PIVOT:g}",
        factor.relation.position,
        f"Give `{label}` a larger `eta`, or remove a variable that the others determine exactly.",
    )
