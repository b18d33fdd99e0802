"""The leave-one-out density of a refitted set A, by bridge sampling (Meng and Wong, 1996).

p(y_A | y_T) is the ratio r of the normalising constants of the posteriors with and without A, whose
densities differ by the likelihood L of A. With n₁ draws from the first and n₀ from the second, the
sum over the second

    Σ₀ n₁ L / (n₁ L + n₀ r)

measures the overlap of the two posteriors, and the relative variance of r is about its
reciprocal. If it is small, as for a gross outlier, refits with powers of L fill the gap.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jagslite.jit.pointers import Floats
from jagslite.runtime.evaluation.bridge_sampling import solve_bridge

MIN_OVERLAP = 200.0
_MAX_POWER_COUNT = 12


class BridgedScore(NamedTuple):
    log_ratio: float
    overlap: float


def estimate_log_ratio(without: Floats, with_set: Floats) -> BridgedScore:
    """Return log r, from log L at the draws `without` and `with_set` the held-out set."""
    size_ratio = without.size / with_set.size
    log_ratio = solve_bridge(with_set.ravel(), without.ravel(), size_ratio).log_value
    if not math.isfinite(log_ratio):
        return BridgedScore(-math.inf, 0.0)
    return BridgedScore(log_ratio, float(expit(without - log_ratio - math.log(size_ratio)).sum()))


def estimate_along_path(sample_power: Callable[[float], Floats]) -> BridgedScore:
    """Return log r and the least overlap. `sample_power(p)` returns log L at draws given Lᵖ."""
    samples = {power: sample_power(power) for power in (0.0, 1.0)}
    while True:
        steps = {
            (a, b): estimate_log_ratio((b - a) * samples[a], (b - a) * samples[b])
            for a, b in itertools.pairwise(sorted(samples))
        }
        (a, b), (_, overlap) = min(steps.items(), key=lambda item: item[1][1])
        if overlap >= MIN_OVERLAP or len(samples) >= _MAX_POWER_COUNT:
            return BridgedScore(sum(step.log_ratio for step in steps.values()), overlap)
        # If the spread of log L falls as 1 / (power + c), this halves the distance between them.
        spread_a, spread_b = (math.sqrt(_compute_spread(samples[power])) for power in (a, b))
        power = a + (b - a) * min(max(spread_b / (spread_a + spread_b), 1e-3), 0.5)
        samples[power] = sample_power(power)


def _compute_spread(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.ptp(np.quantile(finite, [0.25, 0.75]))) + 1e-12 if len(finite) else 1.0
