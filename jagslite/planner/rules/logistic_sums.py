"""A fused form of the sum over a Bernoulli node with a logistic probability, as in occupancy.

With p = ilogit(η) and c ≤ 0, such a sum is log(1 − p + p·w) for w = exp(c). On the log scale it
takes seven exponentials with its gradient. With e = exp(−|η|) it takes one, and nothing cancels:
    1 − p + p·w = (e + w) / (1 + e) if η > 0, and otherwise (1 + e·w) / (1 + e).
"""

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import build_single_ref_rows, expand_products, multiply_refs, sum_by_row
from jagslite.ir.expr import Expr, get_operand, primitive
from jagslite.ir.functions import exp, log_add_exp, softplus, split_affine
from jagslite.ir.refs import ONE, encode_constants
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Ints, Mask
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, SamplerKind

_MAX_SUM_DEPTH = 4


@primitive(op.INTERLEAVED, low=0.0, high=1.0)
def _smaller_odds(eta: float) -> float:
    """Return e. It has no partial derivative, as that of its user with respect to η includes it."""
    return vector_math.exp(-abs(eta))


@jit_helper(forceinline=True)
def _compute_numerator(eta: float, e: float, w: float) -> float:
    weight = w if w == w else 0.0  # as in `log_add_exp`, an invalid probability counts as 0
    return e + weight if eta > 0.0 else 1.0 + e * weight


@primitive()
def _partial_by_predictor(eta: float, e: float, w: float) -> float:
    return e * (w - 1.0 if w == w else -1.0) / (_compute_numerator(eta, e, w) * (1.0 + e))


@primitive()
def _partial_by_weight(eta: float, e: float, w: float) -> float:
    return (1.0 if eta > 0.0 else e) / _compute_numerator(eta, e, w) if w == w else 0.0


@primitive(
    op.INTERLEAVED,
    high=0.0,
    partials=lambda y, *operands: [
        _partial_by_predictor(*operands),
        0.0,
        _partial_by_weight(*operands),
    ],
)
def log_logistic_sum(eta: float, e: float, w: float) -> float:
    """Return log(1 − p + p·w)."""
    return vector_math.log(_compute_numerator(eta, e, w) / (1.0 + e))


@define_rule("fused logistic sums", Phase.REWRITE)
def fuse_logistic_sums(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, min_count = state.dag, config.individual_effects.min_fused_sum_count
    summed = [a.variables for a in state.assignments if a.kind is SamplerKind.SUMMED_OUT]
    if sum(map(len, summed)) < min_count:
        return state
    terms = state.terms
    for position in (0, 1):
        nodes = np.flatnonzero(dag.mark_ancestors(terms.refs))
        sums = Expr(dag, nodes[dag.code[nodes] == log_add_exp.code])
        indices, eta, c = _match_sums(get_operand(sums, position), get_operand(sums, 1 - position))
        if len(indices) >= min_count:
            fused = log_logistic_sum(eta, _smaller_odds(eta), exp(c))
            terms = terms.substitute(sums.refs[indices], fused.refs)
    return state if terms is state.terms else state.replace_terms(terms)


def _is_negation(x: Expr, operand: Ints) -> Mask:
    coefficient, inner, intercept = split_affine(x)
    return np.asarray((coefficient == -1) & (intercept == 0) & (inner.refs == operand))


def _match_sums(first: Expr, second: Expr) -> tuple[Ints, Expr, Expr]:
    """Return the indices at which `first` is log(1 − p) and `second` is log p + c, with η and c."""
    dag, inner = first.dag, split_affine(first)[1]
    indices = np.flatnonzero(_is_negation(first, inner.refs) & softplus.matches(inner))
    eta, count = get_operand(inner[indices]), len(indices)
    roots = build_single_ref_rows(second.refs[indices])
    if (expanded := expand_products(dag, roots, count, max_depth=_MAX_SUM_DEPTH)) is None:
        return indices[:0], eta[:0], eta[:0]
    (row, weight, left, right), offsets = expanded
    entries = np.flatnonzero((left == ONE) & (weight <= -1) & softplus.matches(Expr(dag, right)))
    argument, expected = get_operand(Expr(dag, right[entries])), eta[row[entries]]
    entries = entries[_is_negation(argument, expected.refs) | _is_negation(expected, argument.refs)]
    matched_rows, first_entries = np.unique(row[entries], return_index=True)
    weight[entries[first_entries]] += 1.0
    c = sum_by_row(dag, row, encode_constants(weight), multiply_refs(dag, left, right), count)
    c = c[matched_rows] + offsets[matched_rows]
    is_probability = dag.get_bounds(c.refs)[1] <= 0
    matched_rows = matched_rows[is_probability]
    return indices[matched_rows], eta[matched_rows], c[is_probability]
