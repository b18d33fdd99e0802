"""A fused form of trials with the probability p = c + (1 − c)·ilogit(η), as in tests with guessing.

With y = 1 for a success and 0 for a failure, and s = ilogit((2y − 1)η), the outcome has probability
    P = y·c + (1 − c)·s,
so that ∂log P/∂η = (2y − 1)(1 − c)·s(1 − s)/P and ∂log P/∂c = (y − s)/P. One operation then serves
both outcomes, and p ≤ 1 needs no check.
"""

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, multiply_refs
from jagslite.ir.expr import Expr, get_operand, primitive
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import ilogit, log_primitive, require_nonnegative, split_affine
from jagslite.ir.refs import ONE
from jagslite.jit import vector_math
from jagslite.jit.pointers import Ints
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState


@primitive(op.INTERLEAVED, low=0.0, high=1.0)
def _signed_ilogit(eta: float, y: float) -> float:
    """Return s. It has no partial derivative, as that of its user with respect to η includes it."""
    return vector_math.ilogit(eta if y != 0.0 else -eta)


@primitive()
def _guessing_partial_by_predictor(s: float, c: float, y: float) -> float:
    fraction = (1.0 - c) * s / (c + (1.0 - c) * s)
    return (1.0 - s) * (fraction if y != 0.0 else -1.0)


@primitive()
def _guessing_partial_by_floor(s: float, c: float, y: float) -> float:
    return (1.0 - s if y != 0.0 else -1.0) / (c + (1.0 - c) * s if y != 0.0 else 1.0 - c)


@primitive(
    op.INTERLEAVED,
    high=0.0,
    partials=lambda _, eta, *operands: [
        _guessing_partial_by_predictor(*operands),
        0.0,
        _guessing_partial_by_floor(*operands),
        0.0,
    ],
)
def log_guessing_probability(eta: float, s: float, c: float, y: float) -> float:
    """Return log P. `eta` is an operand only to receive its derivative."""
    return vector_math.log(y * c + (1.0 - c) * s)


@define_rule("fused guessing", Phase.REWRITE)
def fuse_guessing(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, terms = state.dag, state.terms
    if len(terms) < config.min_fused_guessing_count:
        return state
    codes = terms.codes
    indices = np.flatnonzero((codes == log_primitive.code) | (codes == require_nonnegative.code))
    if len(indices) < config.min_fused_guessing_count:
        return state
    operands = get_operand(Expr(dag, terms.right[indices]))
    coefficient, inner, intercept = split_affine(operands)
    is_failure = (coefficient == -1) & (intercept == 1)
    p = np.where(is_failure, inner.refs, operands.refs)
    matches, predictors, floors = _match_probabilities(dag, p)
    is_trial = codes[indices[matches]] == log_primitive.code
    if is_trial.sum() < config.min_fused_guessing_count:
        return state
    trials = matches[is_trial]
    order = np.argsort(p[trials], kind="stable")  # that of η, whose registers are then consecutive
    eta, c = (Expr(dag, refs[is_trial][order]) for refs in (predictors, floors))
    trials = trials[order]
    y = 1.0 - is_failure[trials]
    fused = log_guessing_probability(eta, _signed_ilogit(eta, y), c, y)
    weights, ones = terms.weight[indices[trials]], np.full(len(trials), ONE)
    fused_terms = Terms(dag, weights, ones, fused.refs).flatten()
    return state.replace_terms(terms.drop(indices[matches]) + fused_terms)


def _match_probabilities(dag: ExpressionGraph, p: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the indices at which `p` is c + (1 − c)·ilogit(η) with c in [0, 1], and η and c."""
    indices = np.flatnonzero(dag.get_codes(p) == op.SUM)
    indices = indices[dag.count_operands(p[indices]) == 4]
    operands = dag.get_operands(p[indices, None], np.arange(4))
    parts = []
    for position in range(4):  # of ilogit(η), among two pairs of factors
        rows = np.flatnonzero(dag.get_codes(operands[:, position]) == ilogit.code)
        curve, scale, a, b = (operands[rows, position ^ offset] for offset in range(4))
        c = multiply_refs(dag, a, b)
        low, high = dag.get_bounds(c)
        is_match = ((1.0 - Expr(dag, c)).refs == scale) & (low >= 0) & (high <= 1)
        parts.append([indices[rows[is_match]], dag.get_operands(curve[is_match]), c[is_match]])
    matches, eta, c = np.concatenate(parts, axis=1)
    matches, first = np.unique(matches, return_index=True)
    return matches, eta[first], c[first]
