"""The last rules of a plan: NUTS and slice sampling, which need only to evaluate the density."""

import numpy as np

from jagslite.density.constraints import (
    are_inequality_constraints,
    mark_index_ancestors,
    mark_nondifferentiable,
)
from jagslite.density.moving_bounds import MovingBounds, find_moving_bounds
from jagslite.density.transform import Transform
from jagslite.ir.refs import find_unique
from jagslite.ir.small_arrays import has_any
from jagslite.jit.pointers import Ints
from jagslite.mcmc.block import build_block_kernels
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.planner.analysis.rounded_draws import (
    add_rounded_mass,
    build_distance_draws,
    find_rounding_variables,
)
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.coordinate_slice import assign_coordinate_slices
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.rules.finite_variables import build_finite_kernels
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

NUTS_REQUIREMENT = "a continuous node whose density has a gradient, and no jump"


@define_rule("slice (large index)", Phase.ASSIGN, "a finite discrete node that is used as an index")
def assign_large_indices(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Keep such nodes out of a block: their density has no shape that an axis could follow."""
    variables = state.select_scalars(is_integer=True)
    if len(variables := variables[np.isfinite(count_values(state.dag, variables))]):
        variables = variables[mark_index_ancestors(state.terms)[variables]]
        reason = "they are indices with many values, so they also get proposals from all of them"
        state = assign_coordinate_slices(state, variables, reason, config)
    return state


@define_rule("slice on learned axes", Phase.ASSIGN)
def assign_block_slice(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    """Take all the remaining variables if they are few and NUTS cannot take them all."""
    variables = state.unassigned_variables
    if len(variables) > config.max_small_block_size:
        return Rejection(f"more than {config.max_small_block_size} nodes are left")
    reason = "they are few"
    relaxed = _drop_moving_bounds(state)
    if relaxed is not state and state.terms.count_operands() < config.min_gradient_operand_count:
        relaxed = state
    if len(find_nondifferentiable_variables(relaxed, variables)):
        reason += ", and their density has no useful gradient"
    elif len(variables) > 1:
        return Rejection("NUTS can use the gradient of all the nodes that are left")
    terms = add_rounded_mass(state, variables)
    transform = Transform(state.latent, terms, variables, orthogonalize=True)
    assignment = SamplerAssignment(SamplerKind.BLOCK_SLICE, variables, reason)
    kernels = _build_kernels(state, transform, use_gradient=False)
    return state.assign_kernels(
        assignment, *kernels, *build_finite_kernels(state, transform, config)
    )


@define_rule("NUTS", Phase.ASSIGN, NUTS_REQUIREMENT)
def assign_nuts(state: PlannerState, config: PlannerConfig) -> PlannerState:
    variables = select_differentiable_variables(
        _drop_moving_bounds(state), state.unassigned_variables
    )
    if len(variables) <= 1:
        return state.reject_variables(variables, "slice sampling is faster in one dimension")
    if not state.run_analysis(_find_moving_bounds):
        return assign_nuts_block(state, variables, "their density is smooth")
    reason = "their density is smooth within bounds that move with other nodes"
    return assign_nuts_block(state, variables, reason, has_moving_bounds=True)


@define_rule("slice", Phase.ASSIGN)
def assign_slices(state: PlannerState, config: PlannerConfig) -> PlannerState:
    reason = "no joint sampler applies to them"
    return assign_coordinate_slices(state, state.unassigned_variables, reason, config)


RULES = assign_large_indices, assign_block_slice, assign_nuts, assign_slices


def find_nondifferentiable_variables(state: PlannerState, variables: Ints) -> Ints:
    """Return the `variables` that NUTS cannot sample.

    These are integer-valued, feed a discontinuous or gradient-free operation, or enter an
    inequality constraint linearly. A simplex or matrix is returned entirely if any element is.
    """
    is_integer = state.dag.is_integer[variables] != 0
    variables = variables[mark_nondifferentiable(state.terms)[variables] | is_integer]
    return find_unique(
        np.concatenate([variables, state.latent.find_jointly_constrained(variables)])
    )


def _find_moving_bounds(state: PlannerState) -> MovingBounds | None:
    if not has_any(are_inequality_constraints(state.terms)):
        return None
    # These coordinates do not give the exact distance from a fixed bound, which some priors need.
    scalars = state.select_scalars(is_integer=False)
    candidates = state.dag.exclude_nodes(scalars, find_rounding_variables(state))
    return find_moving_bounds(state.terms, scalars, candidates)


def _drop_moving_bounds(state: PlannerState) -> PlannerState:
    """Return `state` without the constraints that a transform can take."""
    bounds = state.run_analysis(_find_moving_bounds)
    return state.replace_terms(state.terms.drop(bounds.constraints)) if bounds else state


def select_differentiable_variables(state: PlannerState, variables: Ints) -> Ints:
    return state.dag.exclude_nodes(variables, find_nondifferentiable_variables(state, variables))


def assign_nuts_block(
    state: PlannerState, variables: Ints, reason: str, has_moving_bounds: bool = False
) -> PlannerState:
    """Assign NUTS to `variables`, all of which must be differentiable."""
    terms = add_rounded_mass(state, variables)
    bounds = state.run_analysis(_find_moving_bounds) if has_moving_bounds else None
    transform = Transform(
        state.latent, terms, variables, state.chain_variables, orthogonalize=True, bounds=bounds
    )
    if transform.noncentering:
        reason += "; random effects are non-centred as far as the data allow"
    assignment = SamplerAssignment(SamplerKind.NUTS, variables, reason)
    return state.assign_kernels(assignment, *_build_kernels(state, transform, use_gradient=True))


def _build_kernels(
    state: PlannerState, transform: Transform, use_gradient: bool
) -> list[TransitionKernel]:
    arrays = state.latent.split_by_relation(transform.variables)
    other_variables = state.dag.exclude_nodes(state.chain_variables, transform.variables)
    kernels = build_block_kernels(transform, arrays, other_variables, use_gradient)
    return [*build_distance_draws(state, transform), *kernels]
