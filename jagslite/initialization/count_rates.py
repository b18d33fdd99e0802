"""Initial rates of latent counts, chosen from the data and not from the centre of a vague prior.

Counts that start far too high can stay there, with a detection probability near 0. The rates
therefore start low, the feasibility search raises the counts until they cover the data, and each
rate then climbs to its conditional mode.
"""

from collections.abc import Callable

import numpy as np

from jagslite.density.checks.node_densities import collect_parent_refs
from jagslite.graph.arrays import Factor
from jagslite.initialization.dispersion import is_top_level
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.pointers import Floats, Ints

_COUNT_FAMILIES = ("dpois", "dnegbin", "dbin", "dbetabin")
_MAX_RATE_COUNT = 64
_LOW_RATE_FRACTION, _MAX_LOW_RATE = 0.1, 1.0  # of the distance from the lower bound
_MAX_PRIOR_LOSS = (
    3.0  # of the log prior density at the low rate; with more, the prior is informative
)
_GROWTH_FACTOR, _MAX_GROWTH_STEPS = 1.5, 60


def find_low_rates(
    dag: ExpressionGraph, latent: list[Factor], center: Floats
) -> tuple[Ints, Floats]:
    """Return the vague top-level parameters of latent counts, and a low value for each.

    `center` holds the central value of each variable, by state index.
    """
    counts = [
        factor
        for factor in latent
        if factor.distribution.spec.name in _COUNT_FAMILIES and dag.high[factor.x.refs].max() > 1
    ]
    rates: dict[int, float] = {}
    if counts:
        parents = collect_parent_refs(counts)
        is_ancestor = dag.mark_ancestors(parents)
        for factor in filter(is_top_level, latent):
            refs, distribution = factor.x.refs, factor.distribution
            # A probability of a binomial count, such as survival, is no cause of large counts.
            is_probability = np.isin(refs, parents) & (dag.high[refs] <= 1)
            is_rate = is_ancestor[refs] & (dag.low[refs] >= 0) & ~is_probability
            if distribution.spec.discrete or not is_rate.any():
                continue
            low, central = dag.low[refs], center[dag.get_state_indices(refs)]
            values = low + np.minimum(_LOW_RATE_FRACTION * (central - low), _MAX_LOW_RATE)
            at_center, at_low = (
                distribution.log_density(factor.x.wrap_operand(x)).values for x in (central, values)
            )
            is_rate &= ~(at_center - at_low > _MAX_PRIOR_LOSS)
            rates.update(zip(refs[is_rate].tolist(), values[is_rate].tolist(), strict=True))
    return np.array(list(rates), np.int64), np.array(list(rates.values()))


def raise_rates(
    position: Floats, indices: Ints, high: Floats, compute_log_density: Callable[[Floats], float]
) -> Floats:
    """Return `position` with each element of `indices` raised while the log density increases."""
    best = compute_log_density(position)
    for index in indices[:_MAX_RATE_COUNT]:
        for _ in range(_MAX_GROWTH_STEPS):
            trial = position.copy()
            trial[index] *= _GROWTH_FACTOR
            if trial[index] >= high[index] or (value := compute_log_density(trial)) <= best:
                break
            position, best = trial, value
    return position
