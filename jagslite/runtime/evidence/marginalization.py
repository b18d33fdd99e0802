"""The density whose integral is the marginal likelihood, with as few variables as possible.

The planner's rewrites keep the normalising constant. Here they are applied wherever they are exact,
as each remaining variable adds Monte Carlo error, and no sampler has to mix.
"""

from dataclasses import replace

import numpy as np

from jagslite.graph.joint import Joint
from jagslite.planner.config import PlannerConfig
from jagslite.planner.planner import INITIAL_RULES
from jagslite.planner.rule import Phase, apply_rules, define_rule
from jagslite.planner.rules import (
    conjugate,
    dense_fields,
    discrete,
    gaussian,
    logistic_effects,
    logistic_sums,
    markov_sequences,
    poisson_counts,
    sufficient_statistics,
    thinning,
    thresholds,
)
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.state import PlannerState, Rejection

_CONFIG = replace(
    PlannerConfig(),
    max_small_block_size=16,
    max_summed_value_count=32,
    max_summation_growth=30,
    max_coupled_variable_count=10**9,
    max_integration_cost=2_000_000,
    min_identifying_effect_count=10**9,
)


@define_rule("summed out (by array)", Phase.MARGINALIZE, "a discrete node")
def _sum_out_arrays(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Sum out each array that can be, if the discrete nodes cannot all be summed out together."""
    variables = state.select_scalars(is_integer=True)
    variables = variables[count_values(state.dag, variables) <= config.max_summed_value_count]
    arrays = state.latent.split_by_relation(variables)
    for array in sorted(arrays, key=len, reverse=True) if len(arrays) > 1 else ():
        if not isinstance(result := discrete.eliminate_discrete(state, array, config), Rejection):
            state = result
    return state


_RULES = (
    *INITIAL_RULES,
    thinning.collapse_thinning,
    thresholds.integrate_out_thresholded,
    poisson_counts.sum_out_poisson_counts,
    markov_sequences.sum_out_sequences,
    discrete.sum_out_discrete,
    _sum_out_arrays,
    logistic_effects.integrate_logistic_effects,
    logistic_sums.fuse_logistic_sums,
    sufficient_statistics.compress_normal_residuals,
    dense_fields.eliminate_dense_fields,
    gaussian.integrate_out_gaussian_block,
    conjugate.integrate_out_conjugates,
)


def marginalize_joint(joint: Joint) -> PlannerState:
    """Return a state whose `terms` are the marginal density of its `chain_variables`.

    Those are all nodes of the model, so that any sampler's posterior draws include them.
    """
    state = PlannerState.from_joint(joint)
    nodes = state.chain_variables
    for rule in _RULES:
        result = apply_rules(state, [rule], _CONFIG)
        if not result.kernels and np.isin(result.chain_variables, nodes).all():
            state = result
    return state
