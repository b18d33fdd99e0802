"""The rule that adds a search for modes, and jumps between them, to the other kernels."""

from dataclasses import replace

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.constraints import mark_flagged_ancestors
from jagslite.density.transform import Transform
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import log_add_exp
from jagslite.ir.refs import find_unique
from jagslite.ir.small_arrays import has_any
from jagslite.jit.pointers import Ints
from jagslite.library.mixture_likelihood import find_mixture_nodes, pool_components
from jagslite.mcmc.assignment import AssignmentKernel, build_assignment_kernel
from jagslite.mcmc.block import BlockKernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.effect_groups import split_into_groups
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.modes.kernel import ModeJumpKernel
from jagslite.mcmc.modes.target import ModeTarget
from jagslite.planner.analysis.coordinates import find_movable_variables, find_transforms
from jagslite.planner.analysis.unimodality import ModeSuspects, find_mode_suspects
from jagslite.planner.config import PlannerConfig
from jagslite.planner.config.modes import ModeConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState

_REASON = "; warm-up searches for other modes, and the chain jumps between those that matter"
_MIXTURE_REASON = ", but keeps one labelling of exchangeable components"


@define_rule("mode jumps", Phase.SUPPLEMENT)
def add_mode_jumps(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Add the kernels first in the cycle, so that the others report the log density."""
    suspects = state.run_analysis(find_mode_suspects, config.modes.min_prior_conflict)
    if not len(suspects.variables) or not len(movable := find_movable_variables(state)):
        return state
    # Auxiliary variables and an inverse temperature tie the others to their current mode.
    latent = np.concatenate([factor.x.refs[factor.x.is_symbolic] for factor in state.joint.latent])
    auxiliary = state.dag.exclude_nodes(state.dag.variables, latent)
    if state.dag.mark_ancestors(state.terms.refs)[auxiliary].any():
        return state
    kernels, covered = [], [NO_NODES]
    for groups in _select_groups(state, movable, suspects, config.modes):
        if kernel := _build_kernel(state, groups, suspects.has_mixture, config.modes):
            kernels.append(kernel)
            covered.append(groups.ravel())
    is_covered = state.dag.build_mask(np.concatenate(covered))
    suffix = _REASON + (_MIXTURE_REASON if suspects.has_mixture else "")
    assignments = tuple(
        replace(each, reason=each.reason + suffix) if is_covered[each.variables].any() else each
        for each in state.assignments
    )
    return replace(state, kernels=(*kernels, *state.kernels), assignments=assignments)


def _select_groups(
    state: PlannerState, movable: Ints, suspects: ModeSuspects, config: ModeConfig
) -> list[Ints]:
    """Return the variables of each kernel, as (conditionally independent group, variable)."""
    dag = state.dag
    scalars = dag.exclude_nodes(movable, state.latent.find_jointly_constrained(movable))
    if len(scalars) == len(movable) and (
        batches := split_into_groups(state.terms, movable, config.max_group_size)
    ):
        return [each for each in batches if np.isin(each, suspects.variables).any()] or batches
    arrays = state.latent.split_by_relation(np.intersect1d(scalars, suspects.variables))
    batches, local = [], NO_NODES
    # Arrays join the groups from the longest on, until one of them connects the groups.
    for array in sorted(arrays, key=len, reverse=True):
        candidates = np.concatenate([local, array])
        is_nonlinear = has_any(state.dag.build_mask(suspects.nonlinear_variables)[array])
        if (
            is_nonlinear
            and len(array) > 1
            and (extended := split_into_groups(state.terms, candidates, config.max_group_size))
        ):
            batches, local = extended, candidates
    is_large_mixture = len(find_mixture_nodes(state.terms)) > 0
    is_small = len(movable) <= (
        config.max_joint_mixture_size if is_large_mixture else config.max_joint_size
    )
    if is_small and len(local) <= config.max_group_size:
        batches = []
    shared = [array for array in arrays if len(array) <= config.max_shared_array_size]
    if suspects.has_mixture and not is_small:
        shared += _find_mixture_parameters(state, movable, config.max_shared_array_size)
    shared_variables = dag.exclude_nodes(find_unique(np.concatenate([NO_NODES, *shared])), local)
    # The joint density of a hierarchy may have no maximum, whereas the conditional one has.
    is_hierarchical = any(transform.noncentering for transform in find_transforms(state.kernels))
    is_conditional = bool(dag.is_integer[state.chain_variables].any())
    max_size = config.max_conditional_hierarchy_size
    if is_small and not (is_hierarchical and is_conditional and len(movable) > max_size):
        batches.append(movable[None])
        if is_large_mixture:  # given the weights, its relabellings would count as distinct modes
            return batches
    if (is_hierarchical or not is_small) and 0 < len(shared_variables) <= config.max_joint_size:
        batches.append(shared_variables[None])
    return batches


def _find_mixture_parameters(state: PlannerState, movable: Ints, max_size: int) -> list[Ints]:
    """Return the arrays of up to `max_size` variables that the sums over components read.

    Given the weights and scales of a fit with an empty component, no other mode may exist.
    """
    is_read = state.dag.mark_ancestors(_find_component_sums(state.terms))
    variables = movable[is_read[movable]]
    variables = np.union1d(variables, state.latent.find_jointly_constrained(variables))
    return [array for array in state.latent.split_by_relation(variables) if len(array) <= max_size]


def _find_component_sums(terms: Terms) -> Ints:
    return np.asarray(terms.right[terms.codes == log_add_exp.code])


def _build_kernel(
    state: PlannerState, groups: Ints, has_mixture: bool, config: ModeConfig
) -> ModeJumpKernel | None:
    block = _find_reusable_block(state, np.sort(groups[0])) if len(groups) == 1 else None
    if not (built := build_mode_target(state, state.terms, groups, has_mixture, config, block)):
        return None
    target, transform = built
    set_coordinates: list[TransitionKernel] = []
    if not block:
        set_coordinates.append(AssignmentKernel(target.unconstrain, runs_at_start=False))
    return ModeJumpKernel(target, set_coordinates, _build_refreshes(state, transform))


def build_mode_target(
    state: PlannerState,
    terms: Terms,
    groups: Ints,
    has_mixture: bool,
    config: ModeConfig,
    block: BlockKernel | None = None,
) -> tuple[ModeTarget, Transform] | None:
    """Return `terms` as a target in the variables `groups`, or None if they are too costly."""
    dag, variables, group_count = state.dag, np.sort(groups.ravel()), len(groups)
    terms = terms.select_dependent(variables)
    if (cost := _estimate_evaluation_cost(terms)) > config.max_evaluation_cost:
        return None
    transform = block.transform if block else Transform(state.latent, terms, variables)
    order = np.arange(len(transform.u))
    if block:
        density, has_gradient = block.density, block.nuts is not None
    else:
        rows, terms = None, transform.terms
        if group_count > 1:
            sorter = np.argsort(transform.source_variables)
            order = sorter[transform.source_variables.searchsorted(groups.ravel(), sorter=sorter)]
            labels = np.arange(len(order)) // groups.shape[1]
            terms, rows = terms.group_by_dependency(transform.u[order], labels)
        has_gradient = (
            group_count == 1
            and not mark_flagged_ancestors(terms, op.NO_GRADIENT)[transform.u].any()
        )
        program = transform.build_program(
            transform.u[order], terms, rows, group_count, has_gradient
        )
        density = DensityProgram(program, dag.get_state_indices(transform.u[order]))
    inverse, draws = transform.inverse[order], _build_prior_draws(state, variables)
    is_input, sources = dag.mark_ancestors(transform.terms.refs), transform.source_variables[order]
    has_parent = dag.build_mask(variables[gather_mask(dag.mark_descendants(variables), draws.refs)])
    target = ModeTarget(
        density,
        group_count,
        has_gradient,
        evaluation_cost=cost,
        is_conditional=bool(is_input[dag.exclude_nodes(state.chain_variables, variables)].any()),
        has_mixture=has_mixture,
        is_discontinuous=bool(mark_flagged_ancestors(transform.terms)[transform.u].any()),
        draw_prior=Program(draws, stores=variables),
        unconstrain=Program(inverse, stores=transform.u[order]),
        is_logarithmic=np.isfinite(dag.low[sources]) | np.isfinite(dag.high[sources]),
        has_parent=has_parent[sources],
        rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
    )
    pooled = pool_components(transform.terms) if has_gradient else None
    is_large = len(state.chain_variables) > config.max_joint_size
    if has_gradient and has_mixture and (is_large or cost >= config.min_pooled_cost) and not pooled:
        pooled = _pool_log_weights(transform.terms)
    if pooled:
        program = transform.build_program(transform.u, pooled, gradient=True)
        target = target._replace(pooled_density=density._replace(program=program))
    return target, transform


def _pool_log_weights(terms: Terms) -> Terms | None:
    """Return `terms` with each log Σₖ exp(ℓₖ) replaced by meanₖ(ℓₖ), or None if they have none."""
    from jagslite.planner.analysis import mixture_rows  # which a small model does not load

    if not len(sums := _find_component_sums(terms)):
        return None
    is_selected, log_weights = mixture_rows.find_log_weights(terms.dag, sums)
    means = Expr(terms.dag, log_weights).sum() / log_weights.shape[1]
    return terms.substitute(sums[is_selected], means.refs)


def _find_reusable_block(state: PlannerState, variables: Ints) -> BlockKernel | None:
    """Return the block of exactly `variables`, unless warm-up changes its coordinates."""
    for kernel in state.kernels:
        if (
            isinstance(kernel, BlockKernel)
            and not kernel.transform.noncentering
            and np.array_equal(np.sort(kernel.transform.variables), variables)
        ):
            return kernel
    return None


def _estimate_evaluation_cost(terms: Terms) -> int:
    """Count operands, and n³/6 for an array operation whose largest operand has n² elements."""
    dag = terms.dag
    nodes = dag.find_nodes_with_flags(op.ARRAY)
    nodes = nodes[dag.mark_ancestors(terms.refs)[nodes]]
    operands = dag.get_operands(nodes)
    sizes = dag.width[operands[dag.get_codes(operands) >= 0]].astype(np.float64)
    return terms.count_operands() + int((np.abs(sizes) ** 1.5).sum() / 6)


def _build_prior_draws(state: PlannerState, variables: Ints) -> Expr:
    """Return a draw of each of `variables` given its parents, or NaN if its prior is improper.

    A parent that is eliminated from the chain is drawn too.
    """
    dag, definitions = state.dag, np.full(len(state.dag), -1)
    pending, drawn = variables, NO_NODES
    while len(pending):
        for factor in state.latent.select_factors(pending):
            x, distribution = factor.x, factor.distribution
            draws = x.wrap_operand(np.full(x.shape, np.nan))
            if distribution.spec.can_draw:
                draws = distribution.draw(len(factor))
            definitions[x.refs[x.is_symbolic]] = draws.refs.reshape(x.shape)[x.is_symbolic]
        drawn = np.concatenate([drawn, pending])
        eliminated = dag.exclude_nodes(
            dag.variables, np.concatenate([state.chain_variables, drawn])
        )
        pending = eliminated[dag.mark_ancestors(definitions[pending])[eliminated]]
    refs, parents = definitions[variables], drawn[len(variables) :]
    return Expr(dag, dag.substitute(refs, parents, definitions[parents]) if len(parents) else refs)


def _build_refreshes(state: PlannerState, moved: Transform) -> list[TransitionKernel]:
    """Return kernels that recompute the other transforms' coordinates from the variables."""
    is_changed, kernels = state.dag.mark_descendants(moved.variables), []
    for transform in find_transforms(state.kernels):
        is_stale = gather_mask(is_changed, transform.inverse.refs)
        if transform is not moved and is_stale.any():
            kernels.append(
                build_assignment_kernel(transform.u[is_stale], transform.inverse[is_stale])
            )
    return kernels
