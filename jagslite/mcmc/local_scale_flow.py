"""The map by which the coordinates v of local scales follow the global coordinates u.

An update of u keeps w fixed, where w is the value that v would have at a reference u₀. With
Δ = u − u₀, an element of one group of local scales is
    v = w + aᵀΔ + ℓ·((exp(sᵀΔ) − 1)·min(y, 0) + (exp(bᵀΔ/ℓ) − 1)·clip(y, 0, 1)),  y = (w − c)/ℓ.
This increases with w whatever the parameters are, so they affect only the speed of mixing.
- a and s follow a prior of v whose scale or shape depends on u. They keep the log prior stationary
  to first order, which gives the non-centred form exactly for a scale parameter.
- b keeps the prior variance of a large coefficient fixed, as the data determine it. The interval
  from c to c + ℓ lies between the small coefficients and the large ones.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.kernel import AdaptationWindow
from jagslite.numerics.vector_operations import dot

_FINITE_DIFFERENCE_STEP = 0.01
_MIN_DERIVATIVE = 1e-3  # a smaller one is taken for the error of the finite differences
# The logs of the ratio of prior variance to sampling variance at c, and of its factor up to c + ℓ.
_LOG_RATIO_AT_START, _LOG_RATIO_RANGE = 0.0, 6.0
_MAX_LARGE_COUNT = 64  # beyond which s and b are 0, as variances with a common factor are cheaper
_UPPER_QUANTILE = 0.8  # at which the map is calibrated, as smaller variances may have underflowed
_MIN_SPREAD = 1.0


class LocalFlow(NamedTuple):
    """Each array after `reference` has a row for each group."""

    global_count: int
    group_count: int
    group_starts: Ints  # in v, followed by its length
    reference: Floats  # u₀
    shifts: Floats  # a
    stretches: Floats  # s
    compensations: Floats  # b
    centers: Floats  # c
    lengths: Floats  # ℓ, which is negative if the prior variance falls as v rises
    spreads: Floats  # the standard deviation of v within the group


def allocate_flow(global_count: int, group_sizes: Ints) -> LocalFlow:
    count = len(group_sizes)
    a, s, b = np.zeros((3, count, global_count))
    starts, ones = np.append(0, np.cumsum(group_sizes)), np.ones((2, count))
    return LocalFlow(
        global_count, count, starts, np.zeros(global_count), a, s, b, np.zeros(count), *ones
    )


@jit_helper(forceinline=True)
def _compute_change(flow: LocalFlow, coefficients: Floats, group: int, u: Floats) -> float:
    row = offset_pointer(coefficients, group * flow.global_count)
    return dot(row, u, flow.global_count) - dot(row, flow.reference, flow.global_count)


@jit_helper
def apply_flow(flow: LocalFlow, u: Floats, source: Floats, result: Floats, inverts: bool) -> float:
    """Write v given w, and return log |dv/dw|. If it `inverts`, write w given v instead."""
    log_jacobian = 0.0
    for group in range(flow.group_count):
        center, length = flow.centers[group], flow.lengths[group]
        shift = _compute_change(flow, flow.shifts, group, u)
        log_factor = _compute_change(flow, flow.compensations, group, u) / length
        log_stretch = _compute_change(flow, flow.stretches, group, u)
        factor, stretch = math.exp(log_factor), math.exp(log_stretch)
        for i in range(flow.group_starts[group], flow.group_starts[group + 1]):
            if inverts:
                y = (source[i] - center - shift) / length
                y = min(y, 0.0) / stretch + min(max(y / factor, 0.0), 1.0) + max(y - factor, 0.0)
                result[i] = center + length * y
            else:
                y = (source[i] - center) / length
                log_jacobian += log_stretch * (y < 0.0) + log_factor * (0.0 <= y < 1.0)
                y = min(y, 0.0) * stretch + min(max(y, 0.0), 1.0) * factor + max(y - 1.0, 0.0)
                result[i] = center + shift + length * y
    return log_jacobian


class LocalPriors(NamedTuple):
    """Of the coefficients that have local scales."""

    log_prior: float  # of all the local coordinates, given u
    log_variances: Floats  # of the coefficients' priors
    log_ratios: Floats  # of those to their sampling variances


class LocalFlowAdaptation(NamedTuple):
    chain: ChainContext
    state_indices: Ints  # of (u, v)
    flow: LocalFlow
    evaluate_priors: Callable[[Floats], LocalPriors]  # at (u, v)

    def update_parameters(self, window: AdaptationWindow) -> None:
        flow, position = self.flow, self.chain.state[self.state_indices]
        size, count = flow.global_count, flow.group_count
        groups = np.repeat(np.arange(count), np.diff(flow.group_starts))
        labels = np.concatenate([np.arange(size), size + groups])
        directions = 1.0 * (labels == np.arange(size + count)[:, None])  # each u, then each group
        priors, step = self.evaluate_priors(position), _FINITE_DIFFERENCE_STEP
        moved = [self.evaluate_priors(position + step * d).log_variances for d in directions]
        is_upper = priors.log_variances >= np.quantile(priors.log_variances, _UPPER_QUANTILE)
        derivatives = np.median((moved - priors.log_variances)[:, is_upper], axis=1) / step
        main = int(np.abs(derivatives[size:]).argmax())  # the group that sets the prior variances
        rate, parts = derivatives[size + main], np.split(position[size:], flow.group_starts[1:-1])
        if not abs(rate) > _MIN_DERIVATIVE:
            return
        center = np.quantile(parts[main] * rate, _UPPER_QUANTILE) + _LOG_RATIO_AT_START
        center = (center - np.quantile(priors.log_ratios, _UPPER_QUANTILE)) / rate
        lower_tail = np.minimum((position - center) * rate, 0.0) / rate * directions[size + main]

        def compute_log_prior(change: Floats) -> float:
            """`change` is for u, for each group, and for the log stretch of the lower tail."""
            offset = change[:-1] @ directions + np.expm1(change[-1]) * lower_tail
            return self.evaluate_priors(position + offset).log_prior

        steps, hessian = step * np.eye(size + count + 1), np.zeros((count + 1, size + count + 1))
        for (i, j), p, q in itertools.product(np.ndindex(hessian.shape), (-1, 1), (-1, 1)):
            hessian[i, j] += p * q * compute_log_prior(p * steps[size + i] + q * steps[j])
        if not np.isfinite(hessian).all():
            return
        solution = -np.linalg.pinv(hessian[:, size:]) @ hessian[:, :size]
        solution[np.abs(solution) < _MIN_DERIVATIVE] = 0.0
        flow.reference[:], flow.shifts[:] = position[:size], solution[:-1]
        flow.spreads[:] = [max(part.std(), _MIN_SPREAD) for part in parts]
        flow.centers[main], flow.lengths[main] = center, _LOG_RATIO_RANGE / rate
        flow.stretches[:] = flow.compensations[:] = 0.0
        if np.count_nonzero(priors.log_ratios > _LOG_RATIO_AT_START) <= _MAX_LARGE_COUNT:
            variance_changes = derivatives[:size] + derivatives[size:] @ flow.shifts
            flow.stretches[main], flow.compensations[main] = solution[-1], -variance_changes / rate
