"""The rules that add the moves of `mcmc.symmetry_moves` to a finished plan."""

from dataclasses import replace

import numpy as np

from jagslite.codegen.program import Program
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import where
from jagslite.ir.refs import NOT_A_NUMBER
from jagslite.jit.pointers import Ints
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.symmetry_moves import (
    NO_COMPONENTS,
    NO_GROUPS,
    Components,
    InvolutionKernel,
    Involutions,
    RandomSignKernel,
    SignGroups,
)
from jagslite.planner.analysis.coordinates import find_movable_variables, find_transforms
from jagslite.planner.analysis.sign_symmetry import find_sign_groups
from jagslite.planner.analysis.stick_breaking import find_stick_breaking_mixtures
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState


@define_rule("sign switch", Phase.SUPPLEMENT)
def add_sign_switches(state: PlannerState, config: PlannerConfig) -> PlannerState:
    if not state.kernels or not (groups := find_sign_groups(state.joint)):
        return state
    dag, exact, inexact = state.dag, [], []
    for group in groups:
        variables = np.intersect1d(group.variables, state.chain_variables)
        if len(variables) and group.is_exact and not has_auxiliary_variables(state):
            exact.append(variables)
        elif len(variables) and _can_move(state, variables):
            inexact.append(variables)
    if inexact := inexact[: config.symmetries.max_proposed_sign_count]:
        variables = np.concatenate(inexact)
        sign_groups = _build_sign_groups(inexact, np.arange(len(variables)))
        state = _append_involutions(state, variables, sign_groups, NO_COMPONENTS)
        state = extend_reasons(state, variables, "joint switches of sign are proposed")
    if exact:
        variables = np.concatenate(exact)
        kernel = RandomSignKernel(
            _build_sign_groups(exact, dag.get_state_indices(variables)),
            flag_indices=dag.get_state_indices(dag.add_variables(len(exact))),
            rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
        )
        state = replace(state, kernels=(kernel._replace(restores=True), *state.kernels, kernel))
        reason = "the model does not identify their signs, which are switched at random"
        state = extend_reasons(state, variables, reason)
    return state


@define_rule("label swap", Phase.SUPPLEMENT)
def add_label_swaps(state: PlannerState, config: PlannerConfig) -> PlannerState:
    for mixture in find_stick_breaking_mixtures(state.joint) if state.kernels else ():
        in_chain = state.dag.build_mask(state.chain_variables)
        parameters = mixture.parameters[:, in_chain[mixture.parameters].all(axis=0)]
        sticks = mixture.sticks if in_chain[mixture.sticks].all() else NO_NODES
        allocations = mixture.allocations[in_chain[mixture.allocations]]
        variables = np.concatenate([parameters.ravel(), sticks, allocations])
        if len(variables) and _can_move(state, variables):
            state = append_label_swaps(state, parameters, sticks, allocations)
    return state


def append_label_swaps(
    state: PlannerState, parameters: Ints, sticks: Ints, allocations: Ints
) -> PlannerState:
    """Add swaps of consecutive components, whose variables are the rows of `parameters`."""
    variables = np.concatenate([parameters.ravel(), sticks, allocations])
    ends = parameters.size, parameters.size + len(sticks)
    indices = np.split(np.arange(len(variables)), ends)
    components = Components(
        component_count=parameters.shape[0],
        parameter_count=parameters.shape[1],
        parameters=indices[0],
        stick_count=len(sticks),
        sticks=indices[1],
        allocation_count=len(allocations),
        allocations=indices[2],
    )
    state = _append_involutions(state, variables, NO_GROUPS, components)
    return extend_reasons(state, variables, "stick-breaking components swap their labels")


def has_auxiliary_variables(state: PlannerState) -> bool:
    """Return whether the chain keeps variables that are not nodes, which no move would update."""
    nodes = np.concatenate([factor.x.refs[factor.x.is_symbolic] for factor in state.joint.latent])
    return bool(len(state.dag.exclude_nodes(state.chain_variables, nodes)))


def _can_move(state: PlannerState, variables: Ints) -> bool:
    """Return whether the kernels of `variables` remain valid if another kernel changes them."""
    movable = find_movable_variables(state, includes_discrete=True)
    remaining = state.dag.exclude_nodes(variables, movable)
    return not len(remaining) and not has_auxiliary_variables(state)


def _build_sign_groups(groups: list[Ints], indices: Ints) -> SignGroups:
    return SignGroups(len(groups), np.cumsum([0, *map(len, groups)]), indices)


def build_coordinate_refresh(state: PlannerState, variables: Ints) -> Program:
    """Return a program that stores the kernels' coordinates which depend on `variables`."""
    is_dependent = state.dag.mark_descendants(variables)
    coordinates, values = [NO_NODES], [np.array([NOT_A_NUMBER])]  # a program needs an output
    for transform in find_transforms(state.kernels):
        is_stale = gather_mask(is_dependent, transform.inverse.refs)
        u, inverse = Expr(state.dag, transform.u[is_stale]), transform.inverse[is_stale]
        # A value that has rounded to a bound does not determine its coordinate, which is kept if
        # it still gives that value.
        sources = transform.source_variables[is_stale]
        is_bounded = np.isfinite(state.dag.get_bounds(sources)).any(axis=0)
        is_bounded &= ~np.isin(sources, state.latent.find_jointly_constrained(sources))
        if effects := transform.noncentering:  # whose values depend on other coordinates too
            is_bounded &= ~np.isin(u.refs, transform.u[effects.indices])
        x = Expr(state.dag, sources[is_bounded])
        difference = transform.substitute_coordinates(x) - x
        refs = inverse.refs.copy()
        refs[is_bounded] = where(difference, inverse[is_bounded], u[is_bounded]).refs
        coordinates.append(u.refs)
        values.append(refs)
    return Program(Expr(state.dag, np.concatenate(values)), stores=np.concatenate(coordinates))


def _append_involutions(
    state: PlannerState, variables: Ints, groups: SignGroups, components: Components
) -> PlannerState:
    dag = state.dag
    log_density = state.terms.select_dependent(variables).build_sum()
    outputs = Expr(dag, np.concatenate([log_density.refs, variables]))
    stream_id = int(dag.allocate_stream_ids(1)[0])
    kernel = InvolutionKernel(
        DensityProgram(
            Program(outputs, variables, stores=variables), dag.get_state_indices(variables)
        ),
        build_coordinate_refresh(state, variables),
        Involutions(groups, components, dag.low[variables], dag.high[variables], stream_id),
    )
    return state.append_kernels(kernel)


def extend_reasons(state: PlannerState, variables: Ints, reason: str) -> PlannerState:
    """Add `reason` to the rows of the plan that hold any of `variables`."""
    is_moved = state.dag.build_mask(variables)
    assignments = tuple(
        replace(each, reason=f"{each.reason}; {reason}") if is_moved[each.variables].any() else each
        for each in state.assignments
    )
    return replace(state, assignments=assignments)
