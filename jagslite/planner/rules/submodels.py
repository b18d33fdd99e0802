"""The rule that samples each submodel separately, and gives the jumps to `mcmc.model_jump`."""

import copy
import itertools
from dataclasses import replace

import numpy as np

from jagslite.codegen.program import Program, evaluate
from jagslite.density.log_density import LogDensity
from jagslite.density.transform import Transform
from jagslite.errors import ModelError
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import ZERO, are_nodes
from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.block import BlockKernel, build_block_kernels
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.model_jump import ModelJumpKernel
from jagslite.mcmc.submodel import SubmodelKernel
from jagslite.planner.analysis.submodels import build_submodel, count_joint_values, find_selectors
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, apply_rules, define_rule
from jagslite.planner.rules import (
    bounds,
    conjugate,
    dense_fields,
    discrete,
    gaussian,
    poisson_counts,
    sufficient_statistics,
    thinning,
    thresholds,
)
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_MARGINAL_KINDS = SamplerKind.SUMMED_OUT, SamplerKind.INTEGRATED_OUT
_SUBMODEL_RULES = (
    bounds.convert_constraints_to_bounds,
    thinning.collapse_thinning,
    thresholds.integrate_out_thresholded,
    poisson_counts.sum_out_poisson_counts,
    discrete.sum_out_discrete,
    sufficient_statistics.compress_normal_residuals,
    dense_fields.eliminate_dense_fields,
    gaussian.integrate_out_gaussian_block,
    conjugate.integrate_out_conjugates,
)


@define_rule(
    "jumps between submodels",
    Phase.ASSIGN,
    "a model in which discrete nodes with few joint values select a submodel or a prior",
)
def assign_model_jumps(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    # Nodes that an earlier rule has marginalised are marginalised again in each submodel.
    if state.kernels or any(a.kind not in _MARGINAL_KINDS for a in state.assignments):
        return Rejection("an earlier rule has changed the model")
    if not len(selectors := find_selectors(state, config)):
        return state
    dag, variables, limits = state.dag, state.unassigned_variables, config.indicators
    if sum(map(len, state.latent.split_by_relation(variables))) < len(variables):
        return Rejection("an earlier rule has added auxiliary variables")
    count = count_joint_values(dag, selectors)
    if count > limits.max_submodel_count:
        return Rejection(f"there are more than {limits.max_submodel_count} submodels")
    if count * state.terms.count_operands() > limits.max_submodel_cost:
        return Rejection("a sampler for each submodel would be too costly")
    if any((constraint.values != 0).any() for constraint in state.joint.cut_point_constraints):
        return Rejection("the cut points of an interval are unknown")

    kernels: list[SubmodelKernel] = []
    assignments: list[SamplerAssignment] = []
    ranges = (np.arange(dag.low[z], dag.high[z] + 1) for z in selectors)
    for values in map(np.array, itertools.product(*ranges)):
        try:
            submodel = build_submodel(state.joint, variables, selectors, values)
        except ModelError:
            return Rejection("a node that a submodel does not use has an improper prior")
        substate = PlannerState.from_joint(submodel.joint)
        if not substate.terms.offset > -np.inf:
            continue
        substate = apply_rules(substate, _SUBMODEL_RULES, config)
        remaining = substate.unassigned_variables
        use_gradient = not len(find_nondifferentiable_variables(substate, remaining))
        if substate.kernels or (not use_gradient and len(remaining) > config.max_small_block_size):
            return Rejection("the nodes of a submodel cannot be sampled in one block")
        use_gradient &= len(remaining) > 1
        kernels.append(_build_kernel(substate, variables, submodel.copies, use_gradient))
        kind = SamplerKind.NUTS if use_gradient else SamplerKind.BLOCK_SLICE
        block = SamplerAssignment(kind, remaining, "each submodel has its own sampler")
        assignments += [
            replace(a, variables=variables[np.isin(submodel.copies, a.variables)])
            for a in (*substate.assignments, block)
        ]
    if not kernels:
        return Rejection("no submodel has a positive density")
    kernel = ModelJumpKernel(tuple(kernels), int(dag.allocate_stream_ids(1)[0]))
    state = _record_assignments(state, assignments, selectors, len(kernels))
    return _omit_switched_dirichlet_priors(state.append_kernels(kernel), kernels)


def _build_kernel(
    substate: PlannerState, variables: Ints, copies: Ints, use_gradient: bool
) -> SubmodelKernel:
    dag, terms, remaining = substate.dag, substate.terms, substate.unassigned_variables
    constant_terms = terms.drop(terms.intersect_mask(dag.mark_descendants(remaining)))
    offset = constant_terms.offset
    if len(constant_terms):
        offset += evaluate(constant_terms.build_sum())[0]
    nodes, draws = (
        np.concatenate([NO_NODES, *(pair[k] for pair in substate.conditional_draws)])
        for k in range(2)
    )
    # A variable that a rule has added to the submodel has no original, and stands for itself.
    originals = np.arange(len(dag))
    originals[copies[are_nodes(copies)]] = variables[are_nodes(copies)]
    export = Program(Expr(dag, dag.substitute(copies, nodes, draws)), stores=variables)
    fixed_values = Expr(dag, copies).values
    if not len(remaining):
        density = DensityProgram(Program(Expr(dag, np.array([ZERO]))), NO_NODES)
        return SubmodelKernel(float(offset), density, export, fixed_values)
    transform = Transform(
        substate.latent, terms, remaining, remaining if use_gradient else None, orthogonalize=True
    )
    arrays = substate.latent.split_by_relation(remaining)
    kernels = build_block_kernels(transform, arrays, NO_NODES, use_gradient)
    block = next(each for each in kernels if isinstance(each, BlockKernel))
    sources = transform.source_variables
    is_copy = gather_mask(dag.build_mask(remaining), sources)
    return SubmodelKernel(
        log_constant=float(offset + transform.terms.offset),
        density=block.density,
        export=export,
        fixed_values=fixed_values,
        has_gradient=use_gradient,
        kernels=tuple(kernels),
        inverse=Program(transform.inverse, remaining),
        copy_indices=dag.get_state_indices(remaining),
        original_indices=dag.get_state_indices(originals[remaining]),
        coordinate_keys=np.where(is_copy, originals[sources * is_copy], sources),
    )


def _record_assignments(
    state: PlannerState, assignments: list[SamplerAssignment], selectors: Ints, count: int
) -> PlannerState:
    """List each variable once, with its sampler in the first submodel that uses it."""
    merged: dict[str, SamplerAssignment] = {}
    unlisted = state.dag.exclude_nodes(state.unassigned_variables, selectors)
    for assignment in assignments:
        if len(variables := np.intersect1d(assignment.variables, unlisted)):
            unlisted = np.setdiff1d(unlisted, variables)
            if previous := merged.get(assignment.label):
                variables = np.union1d(previous.variables, variables)
            merged[assignment.label] = replace(assignment, variables=variables)
    reason = f"they select one of {count} submodels, and move with its nodes"
    variables = np.union1d(selectors, unlisted)
    jumps = SamplerAssignment(SamplerKind.ENUMERATION, variables, reason, " of submodels")
    for assignment in (jumps, *merged.values()):
        state = state.assign_kernels(assignment)
    return state


def _omit_switched_dirichlet_priors(
    state: PlannerState, kernels: list[SubmodelKernel]
) -> PlannerState:
    """Let the initialiser accept a concentration of 0, at which the formula of the prior fails.

    A simplex then has fewer dimensions in some submodels, so only they have a density.
    """
    fixed_values: Floats = np.array([kernel.fixed_values for kernel in kernels])
    is_fixed = state.dag.build_mask(state.chain_variables[(fixed_values == 0).any(axis=0)])
    joint = copy.copy(state.joint)
    joint.latent = [
        factor
        for factor in joint.latent
        if factor.distribution.spec.geometry != "simplex"
        or not gather_mask(is_fixed, factor.x.refs).any()
    ]
    if len(joint.latent) == len(state.joint.latent):
        return state
    return state.replace_terms(LogDensity.from_joint(joint).terms)
