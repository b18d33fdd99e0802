"""The planner: ordered lists of rules that decide which sampler updates each unknown node.

Rules examine the algebra of the log density, the sizes of arrays and, for a few choices of speed,
the values of the data. They never examine the names or the text of a model.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jagslite.graph.joint import Joint
from jagslite.jit.pointers import Ints
from jagslite.library.elementwise import cut
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import PlannerRule, apply_rules
from jagslite.planner.rules import (
    activity_centers,
    augmentation,
    bilinear_start,
    bounds,
    comparisons,
    conjugate,
    dense_fields,
    discrete,
    enumeration,
    equations,
    exact_gibbs,
    gaussian,
    general_purpose,
    glm_subsampling,
    guessing,
    interweaving,
    invariance_moves,
    linked_counts,
    logistic_effects,
    logistic_sums,
    markov_sequences,
    mixture_effects,
    mixture_rows,
    mixtures,
    mode_jumps,
    overrides,
    partitions,
    poisson_counts,
    pooled_start,
    ridges,
    rounded_values,
    shrinkage,
    sparse_fields,
    spike_slab,
    submodels,
    sufficient_statistics,
    switched_coefficients,
    symmetry_moves,
    tempering,
    thinned_means,
    thinning,
    thresholds,
)
from jagslite.planner.state import PlannerState

DEFAULT_CONFIG = PlannerConfig()

# Every plan starts with these, and then with the user's overrides.
INITIAL_RULES: tuple[PlannerRule, ...] = (
    equations.validate_integer_sizes,
    bounds.convert_constraints_to_bounds,
    equations.solve_linear_equations,
)

# From the most specialised rule to the most general. Slice sampling takes any variable.
DEFAULT_RULES: tuple[PlannerRule, ...] = (
    partitions.assign_cluster_updates,
    activity_centers.integrate_activity_centers,
    spike_slab.assign_spike_slab,
    glm_subsampling.assign_subsampling,
    # Latent counts and thresholds
    thinning.collapse_thinning,
    thresholds.integrate_out_thresholded,
    poisson_counts.sum_out_poisson_counts,
    thinned_means.assign_thinned_means,
    linked_counts.assign_linked_counts,
    # Discrete nodes with few values, and the effects within their sums
    markov_sequences.sum_out_sequences,
    switched_coefficients.assign_switched_coefficients,
    submodels.assign_model_jumps,
    mixture_effects.integrate_out_class_effects,
    discrete.sum_out_discrete,
    mixtures.assign_mixture_sweeps,
    logistic_effects.integrate_logistic_effects,
    logistic_sums.fuse_logistic_sums,
    mixture_rows.fuse_mixture_rows,
    guessing.fuse_guessing,
    equations.validate_integer_equations,
    ridges.assign_curved_ridge,
    # Normal and conjugate nodes
    sufficient_statistics.compress_normal_residuals,
    dense_fields.eliminate_dense_fields,
    augmentation.augment_binary_sequence,
    shrinkage.assign_shrinkage,
    sparse_fields.assign_sparse_field,
    gaussian.integrate_out_gaussian_block,
    conjugate.integrate_out_conjugates,
    exact_gibbs.assign_exact_updates,
    # Any other node
    enumeration.assign_enumeration,
    comparisons.convert_comparisons_to_constraints,
    comparisons.mark_kinks,
    *general_purpose.RULES,
    rounded_values.substitute_exact_logs,
    # Additional moves. Random signs come last, as they must be undone before any other kernel runs.
    mode_jumps.add_mode_jumps,
    bilinear_start.add_bilinear_start,
    pooled_start.add_pooled_start,
    invariance_moves.add_invariance_moves,
    interweaving.add_interweaving,
    symmetry_moves.add_label_swaps,
    symmetry_moves.add_sign_switches,
)

# For `samplers="gibbs"`: single-node updates, much as in JAGS.
GIBBS_RULES: tuple[PlannerRule, ...] = (
    partitions.assign_cluster_updates,
    equations.validate_integer_equations,
    conjugate.assign_conjugate_updates,
    enumeration.assign_enumeration,
    overrides.assign_remaining_slices,
)

# For `samplers="tempering"`. These rules read the density only from `PlannerState.terms`, and their
# kernels keep no auxiliary variables, which a draw from the reference would leave stale.
TEMPERING_RULES: tuple[PlannerRule, ...] = (
    *INITIAL_RULES,
    # These precede `sum_out_discrete`, after which the nodes that an indicator switches would have
    # mixtures as their full conditionals.
    conjugate.integrate_out_conjugates,
    gaussian.integrate_out_gaussian_block,
    discrete.sum_out_discrete,
    equations.validate_integer_equations,
    sufficient_statistics.compress_normal_residuals,
    gaussian.integrate_out_gaussian_block,
    conjugate.integrate_out_conjugates,
    exact_gibbs.assign_exact_updates,
    enumeration.assign_enumeration,
    *general_purpose.RULES,
)


def build_tempering_plan(joint: Joint) -> PlannerState:
    """Return the final planner state for `samplers="tempering"`; see `build_plan`."""
    if tempering.has_varying_dimension(joint):
        return build_plan(joint, {}, gibbs_only=False)
    state = PlannerState.from_joint(joint)
    if not len(state.unassigned_variables) or not state.terms.offset > -np.inf:
        return state
    return _plan_stages(
        state,
        lambda stage: tempering.apply_tempered_rules(stage, TEMPERING_RULES, DEFAULT_CONFIG),
        TEMPERING_RULES,
    )


def _plan_stages(
    state: PlannerState,
    plan_first_stage: Callable[[PlannerState], PlannerState],
    later_rules: Sequence[PlannerRule],
) -> PlannerState:
    """Return `plan_first_stage(state)`, or a plan for each stage if the model has a `cut`."""
    if cut.code not in state.dag.code[: len(state.dag)]:
        return plan_first_stage(state)
    from jagslite.planner.rules.cuts import build_cut_plan  # it imports SciPy

    return build_cut_plan(
        state, plan_first_stage, lambda stage: apply_rules(stage, later_rules, DEFAULT_CONFIG)
    )


def build_plan(
    joint: Joint, sampler_overrides: Mapping[str, Ints], gibbs_only: bool
) -> PlannerState:
    """Return the final planner state, in which every latent variable has a sampler.

    `sampler_overrides` maps keys of `overrides.SAMPLERS` to the variables that they must update.
    A model whose density is 0 everywhere gets no plan, and the initializer reports the cause.
    """
    state = PlannerState.from_joint(joint)
    if not len(state.unassigned_variables) or not state.terms.offset > -np.inf:
        return state
    first_rules = [
        *INITIAL_RULES,
        *(overrides.build_override_rule(*request) for request in sampler_overrides.items()),
    ]
    rules = [*first_rules, *(GIBBS_RULES if gibbs_only else DEFAULT_RULES)]
    # The rules for tempering suit any density that another kernel changes, as one does at a `cut`.
    later_rules = rules if gibbs_only else [*first_rules, *TEMPERING_RULES[len(INITIAL_RULES) :]]
    state = _plan_stages(
        state, lambda stage: apply_rules(stage, rules, DEFAULT_CONFIG), later_rules
    )
    overrides.validate_overrides(state, sampler_overrides)
    return state
