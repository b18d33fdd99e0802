"""Generalised Gibbs moves (Liu and Sabatti 2000) along the paths of `analysis.invariances`.

The maps Tₜ form a group, with Tₛ(Tₜ(x)) = Tₛ₊ₜ(x). So π is invariant if x moves to Tₜ(x), where t
comes from one slice step from 0 on the density π(Tₜ(x)) · |det Tₜ′(x)|. The determinant is 1 for a
shear, and exp(t · Σ exponents) for a scaling. Terms that cannot change are left out of π, so most
moves read only the priors.

A scaling also has the factor −1, which takes a chain out of a mirror mode that a fixed loading
leaves. That switch S is made with probability π(S(x)) / (π(x) + π(S(x))) (Barker 1965).
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jagslite.codegen.program import Program
from jagslite.codegen.strip_mining import split_into_strips
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, primitive
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import exp, require_positive
from jagslite.ir.node_table import NODE_COUNT, NodeTable
from jagslite.ir.refs import ZERO, are_nodes, find_unique, is_node
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Ints, Mask
from jagslite.library.random_variates import uniform
from jagslite.mcmc.assignment import AssignmentKernel, build_assignment_kernel
from jagslite.mcmc.bilinear_start import BilinearStartKernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.slice import SliceKernel
from jagslite.planner.analysis import centered_arrays, invariances
from jagslite.planner.analysis.coordinates import find_movable_variables
from jagslite.planner.analysis.invariances import Move, Predictors, Reflection, Scaling, Shear
from jagslite.planner.analysis.rounded_draws import find_unknown_shape_variables
from jagslite.planner.config import PlannerConfig
from jagslite.planner.config.symmetries import SymmetryConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.symmetry_moves import (
    build_coordinate_refresh,
    extend_reasons,
    has_auxiliary_variables,
)
from jagslite.planner.state import PlannerState, SamplerKind

_REASON = "they also shift or scale together where the data cannot tell"


@define_rule("joint shifts and scalings", Phase.SUPPLEMENT)
def add_invariance_moves(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, limits = state.dag, config.symmetries
    if len(state.chain_variables) < limits.min_invariance_variable_count:
        return state
    movable = select_shiftable_variables(state)
    if len(movable) < limits.min_invariance_variable_count or has_auxiliary_variables(state):
        return state
    has_curved_ridge = any(isinstance(kernel, BilinearStartKernel) for kernel in state.kernels)
    if not has_curved_ridge and state.terms.count_operands() < limits.min_invariance_operand_count:
        return state
    predictors = invariances.find_predictors(state.joint, limits)
    kernels: list[TransitionKernel] = []
    moved = [NO_NODES]
    moves = _iterate_moves(state, predictors, dag.build_mask(movable), limits)
    for move, unchanged in itertools.islice(moves, limits.max_invariance_move_count):
        is_changed = dag.build_mask(move.variables)
        _mark_changed_nodes(dag.table, dag.build_mask(unchanged), is_changed)
        terms = state.terms.take(state.terms.intersect_mask(is_changed))
        if isinstance(move, Reflection):
            kernels.append(_build_reflection(terms, move))
        else:
            kernels.append(_build_slice_move(terms, move))
        moved.append(move.variables)
    nuts_variables = _select_assigned(state, SamplerKind.NUTS)
    is_gradient_sampled = dag.build_mask(np.intersect1d(nuts_variables, movable))
    for scale in invariances.find_effect_scales(state.joint, limits.max_centered_scale_count):
        if is_gradient_sampled[scale]:
            move = Scaling(np.array([scale]), np.ones(1))
            kernels.append(_build_slice_move(state.terms.select_dependent(move.variables), move))
            moved.append(move.variables)
    if not kernels:
        return state
    variables = find_unique(np.concatenate(moved))
    refresh = AssignmentKernel(build_coordinate_refresh(state, variables), runs_at_start=False)
    return extend_reasons(state.append_kernels(*kernels, refresh), variables, _REASON)


def _select_assigned(state: PlannerState, *kinds: SamplerKind) -> Ints:
    """Return the variables of `kinds`, without those of a Gaussian block with a special update."""
    arrays = [
        each.variables
        for each in state.assignments
        if each.kind in kinds and not (each.kind is SamplerKind.GAUSSIAN and each.label_suffix)
    ]
    return np.concatenate([NO_NODES, *arrays])


def select_shiftable_variables(state: PlannerState, *other_kinds: SamplerKind) -> Ints:
    """Return the movable scalars whose kernels are slow along shifts, or are of `other_kinds`."""
    kinds = SamplerKind.NUTS, SamplerKind.CONJUGATE, SamplerKind.GAUSSIAN, *other_kinds
    variables = np.intersect1d(_select_assigned(state, *kinds), find_movable_variables(state))
    # A value that has rounded to a bound stands for an interval, which a move cannot map.
    excluded = state.latent.find_jointly_constrained(variables), find_unknown_shape_variables(state)
    return state.dag.exclude_nodes(variables, np.concatenate(excluded))


def _iterate_moves(
    state: PlannerState, predictors: Predictors, is_movable: Mask, limits: SymmetryConfig
) -> Iterator[tuple[Move, Ints]]:
    """Yield each useful move, and the nodes that it leaves unchanged."""
    dag = state.dag
    blocks = [each.variables for each in state.assignments if each.kind is SamplerKind.GAUSSIAN]
    in_chain = dag.build_mask(state.chain_variables)

    def is_within_block(move: Move) -> bool:
        return any(not len(dag.exclude_nodes(move.variables, block)) for block in blocks)

    shifts = [
        *centered_arrays.iterate_common_shifts(state.joint, is_movable)
    ]  # before nodes are added
    yield from (pair for pair in shifts if not is_within_block(pair[0]))
    for move in invariances.iterate_candidates(state.joint, predictors, is_movable, limits):
        sources = move.sources[are_nodes(move.sources)] if isinstance(move, Shear) else NO_NODES
        if not (is_movable[move.variables].all() and in_chain[sources].all()):
            continue
        if is_within_block(move):
            continue
        is_read, is_unchanged = invariances.find_invariant_predictors(dag, predictors, move)
        if isinstance(move, Reflection) and (is_read == is_unchanged).all():
            continue  # no fixed loading resists it, so it is one of the sign switches
        if is_unchanged.sum() > limits.min_invariant_fraction * is_read.sum():
            yield move, predictors.nodes[is_unchanged]


@native_function
def _mark_changed_nodes(table: NodeTable, is_invariant: Mask, is_changed: Mask) -> int:
    """Extend `is_changed` to its descendants, except through the nodes that are invariant."""
    for node in range(table.sizes[NODE_COUNT]):
        if table.code[node] != op.VARIABLE and not is_invariant[node]:
            for k in range(table.start[node], table.start[node + 1]):
                if is_node(table.operands[k]) and is_changed[table.operands[k]]:
                    is_changed[node] = True
    return 0


def _substitute_moved(terms: Terms, variables: Ints, values: Expr) -> Terms:
    """Return `terms` at `variables` = `values`, which may be functions of those variables."""
    dag = terms.dag
    refs = dag.substitute(terms.refs, variables, values.refs, is_recursive=False)
    return Terms(dag, terms.weight, *refs.reshape(2, -1)).flatten()


def _build_slice_move(terms: Terms, move: Scaling | Shear) -> SliceKernel:
    dag, x = terms.dag, Expr(terms.dag, move.variables)
    t = Expr(dag, dag.add_variables(1))
    if isinstance(move, Scaling):
        values, parts = x * exp(t * move.exponents), [_compute_log_determinant(t, move)]
    else:
        values, parts = x + t * (Expr(dag, move.sources) * move.coefficients), []
    return build_group_move(terms, t, move.variables, values, parts)


def build_group_move(
    terms: Terms, t: Expr, variables: Ints, values: Expr, log_jacobian: list[Expr]
) -> SliceKernel:
    """Return the kernel that draws `t`, and moves `variables` to `values`, which are Tₜ of them."""
    dag, parts = terms.dag, log_jacobian.copy()
    for sign, bounds in ((1.0, dag.low[variables]), (-1.0, dag.high[variables])):
        is_finite = np.isfinite(bounds)
        parts.append(require_positive(sign * (values[is_finite] - bounds[is_finite])))
    terms = _substitute_moved(terms, variables, values) + Terms.from_expressions(dag, parts)
    log_density, strips = split_into_strips(terms, t.refs)
    # The move is stored in the variables, and t returns to 0.
    outputs = Expr(dag, np.concatenate([log_density.refs, values.refs, np.full(len(t.refs), ZERO)]))
    program = Program(outputs, t.refs, stores=np.append(variables, t.refs), parts=strips)
    return SliceKernel(
        DensityProgram(program, dag.get_state_indices(t.refs)),
        rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
        coordinates=np.arange(len(t.refs))[:, None],
    )


def _compute_log_determinant(t: Expr, scaling: Scaling) -> Expr:
    return t * float(scaling.exponents.sum())


def _build_reflection(terms: Terms, move: Reflection) -> TransitionKernel:
    dag, x = terms.dag, Expr(terms.dag, move.variables)
    log_ratio = _substitute_moved(terms, move.variables, -x).build_sum() - terms.build_sum()
    level = uniform(x.wrap_operand(dag.allocate_stream_ids(1)), 0.0, 1.0)
    return build_assignment_kernel(move.variables, x * _select_sign(level, log_ratio))


@primitive()
def _select_sign(level: float, log_ratio: float) -> float:
    """Return −1 with Barker's probability, given a uniform `level`. An invalid ratio gives 1."""
    return -1.0 if math.log(level / (1.0 - level)) < log_ratio < math.inf else 1.0
