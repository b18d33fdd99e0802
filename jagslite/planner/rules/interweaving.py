"""The rule that adds `mcmc.interweaving` where a scale and its effects have separate updates."""

import math
from collections.abc import Iterator

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.density.latent_nodes import SYMMETRIC_FAMILIES
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import exp
from jagslite.ir.small_arrays import has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.interweaving import InterweavingKernel
from jagslite.mcmc.slice import SliceKernel
from jagslite.planner.analysis.coordinates import find_transforms
from jagslite.planner.analysis.invariances import find_scale_powers
from jagslite.planner.config import PlannerConfig
from jagslite.planner.config.symmetries import SymmetryConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.invariance_moves import build_group_move, select_shiftable_variables
from jagslite.planner.rules.symmetry_moves import (
    build_coordinate_refresh,
    extend_reasons,
    has_auxiliary_variables,
)
from jagslite.planner.state import PlannerState, SamplerKind

_REASON = "a second update rescales their effects"
_EXACT_KINDS = SamplerKind.GAUSSIAN, SamplerKind.CONJUGATE
_PROBE_DEVIATIONS = 1e-12, 1e-11
_MIN_TAIL_EXPONENT = 0.9  # k, where the prior mass below a standard deviation σ is about σᵏ


@define_rule("scales with their effects", Phase.SUPPLEMENT)
def add_interweaving(state: PlannerState, config: PlannerConfig) -> PlannerState:
    limits, in_chain = config.symmetries, state.dag.build_mask(state.chain_variables)
    kinds = [each.kind for each in state.assignments if has_any(in_chain[each.variables])]
    if len(state.chain_variables) < limits.min_interwoven_effect_count or len(kinds) < 2:
        return state
    # A small model with only exact updates can afford to repeat them instead.
    is_exact = all(kind in _EXACT_KINDS for kind in kinds)
    if is_exact and len(state.chain_variables) < limits.min_interwoven_exact_variable_count:
        return state
    if has_auxiliary_variables(state):
        return state
    x, means, scales, powers = _find_centered_effects(state)
    distinct, counts = np.unique(scales, return_counts=True)
    selected = distinct[counts >= limits.min_interwoven_effect_count]
    matrices = list(_iterate_wishart_effects(state, limits))
    if not 0 < len(selected) + len(matrices) <= limits.max_centered_scale_count:
        return state
    selected = selected[[not _can_collapse(state, s, powers[scales == s][0]) for s in selected]]
    kernels = [_build_matrix_kernel(state, *each) for each in matrices]
    for scale in selected.tolist():
        rows = scales == scale
        kernels.append(_build_scale_kernel(state, scale, x[rows], means[rows], powers[rows]))
    moved = np.concatenate([selected, *(precision.refs.ravel() for precision, _, _ in matrices)])
    return extend_reasons(state.append_kernels(*kernels), moved, _REASON)


def _find_centered_effects(state: PlannerState) -> tuple[Ints, Ints, Ints, Floats]:
    """Return x, μ, s and p of each unbounded effect that no kernel updates together with s."""
    movable = select_shiftable_variables(state, SamplerKind.SLICE, SamplerKind.BLOCK_SLICE)
    dag, is_movable = state.dag, state.dag.build_mask(movable)
    columns = [
        [
            each.broadcast_to(factor.x.shape).refs
            for each in (factor.x, *distribution.parameters[:2])
        ]
        for factor in state.latent.factors
        if (distribution := factor.distribution).spec.name in SYMMETRIC_FAMILIES
        and factor.x.refs.ndim == 1
    ]
    x, means, precisions = np.concatenate([[NO_NODES] * 3, *columns], axis=1)
    scales, powers = find_scale_powers(dag, precisions)
    blocks = np.zeros(len(dag) + 1, np.int64)
    for label, transform in enumerate(find_transforms(state.kernels), 1):
        blocks[transform.variables] = label
    is_eliminated = state.latent.mark_eliminated(state.chain_variables)
    rows = np.flatnonzero(
        (powers != 0)
        & gather_mask(is_movable, x)
        & gather_mask(is_movable, scales)
        & ~gather_mask(is_eliminated, means)
        & np.isinf(dag.get_bounds(x)).all(axis=0)
    )
    rows = rows[(blocks[x[rows]] != blocks[scales[rows]]) | (blocks[x[rows]] == 0)]
    return x[rows], means[rows], scales[rows], powers[rows]


def _can_collapse(state: PlannerState, scale: int, power: float) -> bool:
    """Return whether the prior of `scale` has much mass where x − μ rounds to 0.

    The move would reach that region, in which the other kernels can change neither x nor μ.
    """
    dag, values = state.dag, np.power(_PROBE_DEVIATIONS, -2 / power)
    if values[0] > dag.high[scale]:
        return False
    variables = Expr(dag, dag.variables)
    for factor in state.latent.select_factors(np.array([scale])):
        prior = Terms.from_expressions(dag, [factor.distribution.log_density(factor.x)])
        log_prior = prior.flatten().select_dependent(np.array([scale])).build_sum()
        low, high = (
            evaluate(log_prior, variables, np.where(dag.variables == scale, s, 1.0)).item()
            + math.log(s)
            for s in values
        )
        if high - low < _MIN_TAIL_EXPONENT * math.log(_PROBE_DEVIATIONS[1] / _PROBE_DEVIATIONS[0]):
            return True
    return False


def _iterate_wishart_effects(
    state: PlannerState, limits: SymmetryConfig
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yield Ω, x and μ for each array of short vectors whose one precision has an exact update."""
    dag, exact = state.dag, [a.variables for a in state.assignments if a.kind in _EXACT_KINDS]
    matrix_elements = state.latent.find_jointly_constrained(np.concatenate([NO_NODES, *exact]))
    for factor in state.latent.factors:
        x, distribution = factor.x, factor.distribution
        if (
            distribution.spec.name in ("dmnorm", "dmt")
            and len(factor) >= limits.min_interwoven_effect_count
            and 1 < x.refs[0].size <= limits.max_interwoven_vector_length
        ):
            means, precisions = distribution.arguments[:2]
            is_parent = dag.mark_ancestors(means.refs.ravel())[dag.variables]
            if (
                (precisions.refs == precisions.refs[0]).all()
                and np.isin(precisions.refs[0], matrix_elements).all()
                and np.isin(x.refs, select_shiftable_variables(state)).all()
                and np.isin(dag.variables[is_parent], state.chain_variables).all()
            ):
                yield precisions[0], x, means.broadcast_to(x.shape)


def _build_move(
    state: PlannerState,
    t: Expr,
    scales: tuple[Ints, Expr],
    effects: tuple[Ints, Ints, Expr],
    log_jacobian: list[Expr],
) -> SliceKernel:
    """`scales` are variables and their new values, and `effects` are x, μ and the new x − μ."""
    dag, variables = state.dag, np.concatenate([scales[0], effects[0]])
    moved = dag.add_variables(len(variables))
    # In a sequence, each mean depends on effects that have moved already.
    moved_means = Expr(dag, dag.substitute(effects[1], variables, moved))
    definitions = concatenate([scales[1], moved_means + effects[2]])
    values = Expr(dag, dag.substitute(moved, moved, definitions.refs))
    terms = state.terms.select_dependent(variables)
    return build_group_move(terms, t, variables, values, log_jacobian)


def _build_refresh(state: PlannerState, *variables: Ints) -> AssignmentKernel:
    program = build_coordinate_refresh(state, np.concatenate(variables))
    return AssignmentKernel(program, runs_at_start=False)


def _build_scale_kernel(
    state: PlannerState, scale: int, x: Ints, means: Ints, powers: Floats
) -> InterweavingKernel:
    dag, s = state.dag, np.array([scale])
    t = Expr(dag, dag.add_variables(1))
    deviations = (Expr(dag, x) - Expr(dag, means)) * exp(t * (-0.5 * powers))
    log_jacobian = t * (1 - 0.5 * powers.sum())
    move = _build_move(state, t, (s, Expr(dag, s) * exp(t)), (x, means, deviations), [log_jacobian])
    deviation = math.sqrt(2 / np.square(powers).sum())
    return InterweavingKernel([move], _build_refresh(state, s, x), deviation)


def _build_matrix_kernel(
    state: PlannerState, precision: Expr, x: Expr, means: Expr
) -> InterweavingKernel:
    dag, (count, size) = state.dag, x.shape
    lower, moves = np.tril_indices(size), []
    for column in range(-1, size - 1):  # first the diagonal, and then each column below it
        t = Expr(dag, dag.add_variables(size - 1 - column))
        matrix, inverse = (x.wrap_operand(np.eye(size)) for _ in range(2))
        if column < 0:
            entries, log_jacobian = np.diag_indices(size), [t * float(count - size - 1)]
            matrix.refs[entries], inverse.refs[entries] = exp(t).refs, exp(-t).refs
        else:
            log_jacobian = []
            matrix.refs[column + 1 :, column] = t.refs
            inverse.refs[column + 1 :, column] = (-t).refs
        columns = inverse.rearrange(np.transpose)
        moved = columns[lower[0]].dot(precision.dot(columns[lower[1], None]))
        effects = x.refs.ravel(), means.refs.ravel(), matrix.dot((x - means)[:, None]).reshape(-1)
        moves.append(_build_move(state, t, (precision.refs[lower], moved), effects, log_jacobian))
    refresh = _build_refresh(state, precision.refs[lower], x.refs.ravel())
    return InterweavingKernel(moves, refresh, math.sqrt(0.5 / count))
