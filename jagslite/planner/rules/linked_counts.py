"""Kernels for counts that are parents of other counts, as in an open population or an epidemic.

A sweep moves the counts along the directions of `analysis.count_moves`. If there are few
continuous nodes, the sweep also updates them given the counts, and moves both together.
"""

from dataclasses import replace

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.constraints import mark_index_ancestors
from jagslite.density.log_density import build_log_densities
from jagslite.density.transform import Transform
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import require_nonnegative, require_zero
from jagslite.jit.pointers import Ints
from jagslite.library import discrete
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.block import build_block_kernels
from jagslite.mcmc.count_shift import CountBounds, CountShiftKernel
from jagslite.mcmc.count_simulation import CountSimulationKernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.lattice_walk import LatticeMoves, LatticeWalkKernel
from jagslite.mcmc.repetition import RepeatedKernel
from jagslite.mcmc.slice import build_slice_kernel
from jagslite.planner.analysis import count_moves
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.rules.general_purpose import (
    assign_nuts_block,
    find_nondifferentiable_variables,
    select_differentiable_variables,
)
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_FAMILIES = (
    discrete.POISSON,
    discrete.BINOMIAL,
    discrete.NEGATIVE_BINOMIAL,
    discrete.GAMMA_POISSON,
    discrete.BETA_BINOMIAL,
)
_BATCH_OVERHEAD = 100  # operands, for each evaluation of a colour class


@define_rule(
    "count moves",
    Phase.ASSIGN,
    "a count with many values that is a parent of another count",
)
def assign_linked_counts(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    dag = state.dag
    if not len(counts := _select_counts(state, config)):
        return state
    terms = state.terms.select_dependent(counts)
    if (terms.codes == require_zero.code).any() or mark_index_ancestors(terms)[counts].any():
        return Rejection("a count is an index, or part of a total that could not be solved")
    if terms.count_operands() > config.counts.max_analyzed_operand_count:
        return Rejection("the counts have too many terms to analyse")
    factors = list(state.latent.select_factors(counts))
    forms = count_moves.CountForms(terms, counts)
    classes = count_moves.color_moves(forms, count_moves.find_directions(forms, factors))
    if len(classes) > config.counts.max_move_class_count:
        return Rejection("the counts depend on each other too densely")

    sizes = _get_observed_sizes(state)
    has_summed_size = any(len(forms.coefficients.get(size, ())) > 1 for size in sizes.tolist())
    lowered_sizes = set(sizes.tolist()) if has_summed_size else set()
    sweep, cost = _build_lattice_kernels(terms, forms.sums, classes, lowered_sizes, config)
    reason = "they are linked, so they move in directions that keep their sums"
    assignment = SamplerAssignment(SamplerKind.COUNT_MOVES, counts, reason)
    repetition_count = min(
        max(config.counts.max_sweep_cost // cost, 1), config.counts.max_sweep_count
    )
    rates = dag.exclude_nodes(state.unassigned_variables, counts)
    rates = rates[dag.is_integer[rates] == 0]
    has_many_rates = len(rates) > config.max_small_block_size
    if has_many_rates and len(counts) >= config.counts.min_alternated_count:
        return _alternate_with_nuts(state.assign_kernels(assignment), sweep, rates, config)
    if has_many_rates or not len(rates):
        return state.assign_kernels(assignment, RepeatedKernel(sweep, repetition_count))

    transform = Transform(state.latent, state.terms, rates, orthogonalize=True)
    sweep.append(build_slice_kernel(transform, transform.u, transform.terms, None, 1, False))
    sweep += _build_joint_kernels(state, transform, factors, config)
    is_smooth = len(rates) > 1 and not len(find_nondifferentiable_variables(state, rates))
    others = dag.exclude_nodes(state.chain_variables, rates)
    block = build_block_kernels(transform, state.latent.split_by_relation(rates), others, is_smooth)
    kind = SamplerKind.NUTS if is_smooth else SamplerKind.BLOCK_SLICE
    reason = "they are few; they also move together with the counts"
    state = state.assign_kernels(SamplerAssignment(kind, rates, reason), *block)
    return state.assign_kernels(assignment, RepeatedKernel(sweep, repetition_count))


def _alternate_with_nuts(
    state: PlannerState, sweep: list[TransitionKernel], rates: Ints, config: PlannerConfig
) -> PlannerState:
    """Alternate `sweep` with NUTS for the smooth ones of `rates`, several times per iteration."""
    kernels = state.kernels
    if len(rates := select_differentiable_variables(state, rates)) > 1:
        state = assign_nuts_block(state, rates, "their density is smooth")
    cycle = [*state.kernels[len(kernels) :], *sweep]
    repeated = RepeatedKernel(cycle, config.counts.alternation_count)
    return replace(state, kernels=(*kernels, repeated))


def _select_counts(state: PlannerState, config: PlannerConfig) -> Ints:
    """Return the unassigned counts, if one with many values is a parent of a count."""
    dag = state.dag
    factors = [f for f in state.latent.factors if f.distribution.spec in _FAMILIES]
    if not factors:
        return NO_NODES
    counts = np.intersect1d(np.hstack([f.x.refs for f in factors]), state.unassigned_variables)
    large_counts = counts[count_values(dag, counts) > config.max_summed_value_count]
    parents = [p.refs.ravel() for f in state.latent.select_factors(counts) for p in f.get_parents()]
    is_parent = dag.mark_ancestors(np.concatenate([_get_observed_sizes(state), *parents]))
    return counts if is_parent[large_counts].any() else NO_NODES


def _get_observed_sizes(state: PlannerState) -> Ints:
    """Return the refs of the sizes of the observed and censored binomial counts."""
    distributions = [factor.distribution for factor in state.joint.observed + state.joint.censored]
    sizes = [d.arguments[1].refs for d in distributions if d.spec is discrete.BINOMIAL]
    return np.concatenate([NO_NODES, *sizes])


def _build_lattice_kernels(
    terms: Terms,
    sums: Ints,
    classes: list[count_moves.MoveClass],
    lowered_sizes: set[int],
    config: PlannerConfig,
) -> tuple[list[TransitionKernel], int]:
    """Return the kernels of one sweep over `classes`, and the operands that they read."""
    dag, proposal_count = terms.dag, config.counts.proposal_count
    terms, sum_variables = count_moves.replace_sums_with_variables(terms, sums)
    variables = np.arange(len(dag))
    variables[sums] = sum_variables
    kernels = [build_assignment_kernel(sum_variables, Expr(dag, sums))] if len(sums) else []
    # The kernel checks bounds before it evaluates, so a constraint on a sum becomes a bound.
    is_bound = (terms.codes == require_nonnegative.code) & (terms.weight > 0)
    is_bound[is_bound] = np.isin(dag.get_operands(terms.right[is_bound]), sum_variables)
    low, high = dag.low[: len(dag)].copy(), dag.high[: len(dag)].copy()
    low[dag.get_operands(terms.right[is_bound])] = 0.0
    cost = 0
    for changes, term_indices, term_moves in classes:
        nodes, steps = np.array([entry for change in changes for entry in change.items()]).T
        inputs, starts = variables[nodes], np.cumsum([0, *map(len, changes)])
        is_kept = ~is_bound[term_indices]
        sums_by_move = terms.take(term_indices[is_kept]).build_sum(
            term_moves[is_kept], len(changes)
        )
        program = Program(sums_by_move, inputs)
        size_changes = [sum(change[x] for x in lowered_sizes & change.keys()) for change in changes]
        moves = LatticeMoves(
            len(changes),
            proposal_count,
            starts,
            steps.astype(float),
            low[inputs],
            high[inputs],
            config.counts.descent_iteration_count,
            -np.sign(size_changes, dtype=float),
        )
        density = DensityProgram(program, dag.get_state_indices(inputs))
        kernels.append(LatticeWalkKernel(density, int(dag.allocate_stream_ids(1)[0]), moves))
        cost += (proposal_count + 1) * (program.operand_count + _BATCH_OVERHEAD)
    return kernels, cost


def _build_joint_kernels(
    state: PlannerState, transform: Transform, factors: list[Factor], config: PlannerConfig
) -> list[TransitionKernel]:
    """Return the kernels that move the counts of `factors` with the variables of `transform`."""
    counts = np.concatenate([factor.x.refs for factor in factors])
    kernels: list[TransitionKernel] = []
    is_scalar = not len(state.latent.find_jointly_constrained(transform.variables))
    if is_scalar and len(counts) <= config.counts.max_shifted_count:
        kernels += _build_shift_kernels(state.terms, transform, counts)
    if len(counts) <= config.counts.max_simulated_count:
        kernels += _build_simulation_kernels(state, transform, factors, counts, config)
    return kernels


def _build_shift_kernels(
    terms: Terms, transform: Transform, counts: Ints
) -> list[TransitionKernel]:
    dag, inputs = terms.dag, np.concatenate([transform.variables, counts])
    log_density = terms.select_dependent(inputs).build_sum()
    # An accepted move also refreshes the coordinates that the other kernels hold.
    outputs = concatenate([log_density, Expr(dag, inputs), transform.inverse])
    program = Program(outputs, inputs, stores=np.concatenate([inputs, transform.u]))
    density = DensityProgram(program, dag.get_state_indices(inputs))
    gradient = Program(log_density, inputs, gradient=True)
    bounds = CountBounds(len(transform.variables), *dag.get_bounds(inputs))
    return [
        CountShiftKernel(density, gradient, int(stream_id), bounds, is_logarithmic)
        for stream_id, is_logarithmic in zip(dag.allocate_stream_ids(2), (True, False), strict=True)
    ]


def _build_simulation_kernels(
    state: PlannerState,
    transform: Transform,
    factors: list[Factor],
    counts: Ints,
    config: PlannerConfig,
) -> list[TransitionKernel]:
    """Return the kernel, or none if a parent of a count is not in the chain."""
    dag, inputs = state.dag, np.concatenate([transform.u, counts])
    factors = [replace(factor, censoring_bounds=None) for factor in factors]
    log_q = Terms.from_expressions(dag, list(build_log_densities(factors))).build_sum()
    is_eliminated = state.latent.mark_eliminated(state.chain_variables)
    if gather_mask(is_eliminated, log_q.refs).any():
        return []
    terms = state.terms.select_dependent(counts)
    terms = terms.drop(terms.intersect_mask(dag.mark_descendants(transform.variables)))
    program = transform.build_program(inputs, transform.terms + terms)
    draws = np.concatenate([factor.distribution.draw(len(factor)).refs for factor in factors])
    outputs = dag.substitute(np.concatenate([log_q.refs, counts]), counts, draws)
    kernel = CountSimulationKernel(
        DensityProgram(program, dag.get_state_indices(inputs)),
        Program(log_q),
        Program(Expr(dag, outputs), transform.variables),
        int(dag.allocate_stream_ids(1)[0]),
        CountBounds(len(transform.u), *dag.get_bounds(inputs)),
        config.counts.descent_iteration_count,
    )
    return [kernel]
