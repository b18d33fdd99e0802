"""Scalar operations from which both the library and the samplers build expressions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Operand, apply_piecewise, get_operand, primitive, reciprocal
from jagslite.ir.refs import ONE, ZERO, are_nodes, decode_constants
from jagslite.ir.small_arrays import fill_array, find_nonzero, has_any
from jagslite.jit import vector_math
from jagslite.jit.pointers import Floats, Mask

LOGICAL_TRAITS: dict[str, Any] = {"flags": op.DISCONTINUOUS | op.INTEGER, "low": 0.0, "high": 1.0}
SUM_TOLERANCE = 1e-8
LogRule = Callable[[Expr], Expr]


@primitive(op.INCREASING | op.INTERLEAVED, low=0.0, partials=lambda y, x: [y])
def exp(x: float) -> float:
    return vector_math.exp(x)


@primitive(op.INCREASING | op.INTERLEAVED, partials=lambda y, x: [reciprocal(x)])
def log_primitive(x: float) -> float:
    return vector_math.log(x)


@primitive(op.INCREASING, low=0.0, partials=lambda y, x: [0.5 * reciprocal(y)])
def sqrt(x: float) -> float:
    return math.sqrt(x)


@primitive(low=0.0, partials=lambda y, x: [2.0 * x])
def square(x: float) -> float:
    return x * x


@primitive(op.INCREASING | op.INTERLEAVED, low=0.0, high=1.0, partials=lambda y, x: [y * (1.0 - y)])
def ilogit(x: float) -> float:
    return vector_math.ilogit(x)


@primitive(op.INCREASING | op.INTERLEAVED, low=0.0, partials=lambda y, x: [ilogit(x)])
def softplus(x: float) -> float:
    """Return log(1 + e^x)."""
    return vector_math.softplus(x)


@primitive(op.INTERLEAVED)
def _normalized_exp(part: float, total: float) -> float:
    """Return exp(part - total), or 0 if `part` is not finite."""
    return vector_math.exp(part - total if abs(part) < math.inf else -math.inf)


@primitive(
    op.INTERLEAVED,
    rule=op.RULE_LOG_ADD_EXP,
    partials=lambda y, a, b: [_normalized_exp(a, y), _normalized_exp(b, y)],
)
def log_add_exp(a: float, b: float) -> float:
    """Return log(e^a + e^b). An invalid log probability, NaN or +inf, counts as -inf."""
    a, b = a if a < math.inf else -math.inf, b if b < math.inf else -math.inf
    larger, smaller = (a, b) if a > b else (b, a)
    return larger + vector_math.softplus(smaller - larger if smaller != -math.inf else smaller)


@primitive(**LOGICAL_TRAITS)
def less(a: float, b: float) -> float:
    """Return 1 if a < b and otherwise 0. Like every comparison, it propagates NaN."""
    return math.nan if (a != a) | (b != b) else 1.0 * (a < b)


@primitive(rule=op.RULE_EQUAL, **LOGICAL_TRAITS)
def equal(a: float, b: float) -> float:
    return math.nan if (a != a) | (b != b) else 1.0 * (a == b)


@primitive(op.DISCONTINUOUS | op.INTEGER | op.INCREASING)
def floor(x: float) -> float:
    return float(np.floor(x))


@primitive(op.INCREASING, hull=(0, 2), partials=lambda y, a, b: [1.0 - less(a, b), less(a, b)])
def maximum(a: float, b: float) -> float:
    return a if (a > b) | (a != a) else b


@primitive(op.INCREASING, hull=(0, 2), partials=lambda y, a, b: [less(a, b), 1.0 - less(a, b)])
def minimum(a: float, b: float) -> float:
    return a if (a < b) | (a != a) else b


@primitive(
    rule=op.RULE_CONDITIONAL,
    hull=(1, 3),
    partials=lambda y, c, a, b: [0.0, 1.0 - equal(c, 0.0), equal(c, 0.0)],
)
def where(condition: float, a: float, b: float) -> float:
    selected = a if condition != 0.0 else b
    return selected if condition == condition else math.nan


def _reverse_select_element(
    y: Floats, options: Floats, index: Floats, dy: Floats, doptions: Floats, _: Floats
) -> None:
    if 1 <= index[0] <= len(options):
        doptions[int(index[0]) - 1] += dy[0]


@primitive(op.ARRAY, rule=op.RULE_INDEX, hull=(0, 1), reverse=_reverse_select_element)
def select_element(result: Floats, options: Floats, index: Floats) -> None:
    """Select the element of `options` at the one-based `index`; NaN if that is invalid."""
    is_valid = 1 <= index[0] <= len(options) and index[0] == int(index[0])
    result[0] = options[int(index[0]) - 1] if is_valid else math.nan


# A constraint is a term of a log density: 0 where it is satisfied, and -inf elsewhere. Its operand
# is the slack, which guides the search for a feasible initial position.
_CONSTRAINT_TRAITS: dict[str, Any] = {"high": 0.0, "partials": lambda y, x: [0.0]}


@primitive(rule=op.RULE_NONNEGATIVE, **_CONSTRAINT_TRAITS)
def require_nonnegative(x: float) -> float:
    return 0.0 if x >= 0.0 else -math.inf


@primitive(rule=op.RULE_POSITIVE, **_CONSTRAINT_TRAITS)
def require_positive(x: float) -> float:
    return 0.0 if x > 0.0 else -math.inf


@primitive(**_CONSTRAINT_TRAITS)
def require_zero(x: float) -> float:
    """Require x = 0. The planner satisfies this constraint by eliminating one variable."""
    return 0.0 if abs(x) <= SUM_TOLERANCE else -math.inf


def require_integer(x: Expr) -> Expr:
    return apply_piecewise(
        x.dag.are_integer(x.refs),
        lambda x: x.wrap_operand(np.zeros(x.shape)),
        require_near_integer,
        x,
    )


@primitive(op.DISCONTINUOUS, **_CONSTRAINT_TRAITS)
def require_near_integer(x: float) -> float:
    return 0.0 if abs(x - np.rint(x)) <= 1e-7 else -math.inf


def split_affine(x: Expr) -> tuple[Floats, Expr, Floats]:
    """Return (a, u, b) with x = a·u + b for constants a and b, or else (1, x, 0)."""
    dag, refs = x.dag, x.refs
    is_sum = dag.get_codes(refs) == op.SUM
    if not has_any(is_sum):
        return fill_array(x.shape, 1.0, float), Expr(dag, refs.copy()), np.zeros(x.shape)
    nodes = refs * is_sum
    count = dag.count_operands(nodes) * is_sum
    # The values that are read beyond the operands of a node are not used.
    a, u, b, one = dag.operands.take(np.add.outer(np.arange(4), dag.start[nodes]), mode="clip")
    is_affine = ((count == 2) | ((count == 4) & (one == ONE))) & ~are_nodes(a)
    return (
        decode_constants(np.where(is_affine, a, ONE)),
        Expr(dag, np.where(is_affine, u, refs)),
        decode_constants(np.where(is_affine & (count == 4), b, ZERO)),
    )


def _are_positive_products(x: Expr) -> Mask:
    dag = x.dag
    is_product = np.array(dag.get_codes(x.refs) == op.SUM)
    if has_any(is_product):
        nodes = x.refs[is_product]
        lows, _ = dag.get_bounds(dag.get_operands(nodes[:, None], np.arange(2)))
        is_product[is_product] = (dag.count_operands(nodes) == 2) & (lows >= 0).all(axis=1)
    return is_product


def _build_log_of_sum(x: Expr) -> Expr:
    coefficient, inner, intercept = split_affine(x)
    is_complement = (coefficient == -1) & (intercept == 1)
    for code in (
        set(x.dag.get_codes(inner.refs[is_complement]).tolist()) & LOG_COMPLEMENT_RULES.keys()
    ):
        has_rule = is_complement & (x.dag.get_codes(inner.refs) == code)
        rule = LOG_COMPLEMENT_RULES[code]
        return apply_piecewise(
            has_rule,
            lambda _, u, rule=rule: rule(get_operand(u)),
            lambda x, _: log(x),
            x,
            inner,
        )
    return apply_piecewise(
        _are_positive_products(x),
        lambda x: log(get_operand(x)) + log(get_operand(x, 1)),
        log_primitive,
        x,
    )


def _build_log_of_sqrt(x: Expr) -> Expr:
    return 0.5 * log(get_operand(x))


def _make_power_log_rule(exponent: float) -> LogRule:
    def rule(x: Expr) -> Expr:
        is_nonnegative = x.dag.get_bounds(get_operand(x).refs)[0] >= 0
        return apply_piecewise(
            is_nonnegative, lambda x: exponent * log(get_operand(x)), log_primitive, x
        )

    return rule


# For each operation f: log f(u) from f(u), and log(1 - f(u)) from u. The library adds links.
LOG_RULES: dict[int, LogRule] = {
    op.SUM: _build_log_of_sum,
    exp.code: get_operand,
    sqrt.code: _build_log_of_sqrt,
    square.code: _make_power_log_rule(2.0),
    reciprocal.code: _make_power_log_rule(-1.0),
    ilogit.code: lambda x: -softplus(-get_operand(x)),
}
LOG_COMPLEMENT_RULES: dict[int, LogRule] = {ilogit.code: lambda u: -softplus(u)}


def log(x: Expr) -> Expr:
    """Return log(x), rewritten for links, powers and products to be accurate and separable."""
    if x.is_constant:
        return log_primitive(x)
    codes = x.dag.get_codes(x.refs)
    present_codes = find_nonzero(np.bincount(codes.ravel() + 1)) - 1
    for code in sorted(LOG_RULES.keys() & present_codes.tolist()):
        return apply_piecewise(codes == code, LOG_RULES[code], log, x)
    return log_primitive(x)


def simplify_logs(x: Expr, first_node: int) -> Expr:
    """Apply the rules of `log` again to the logarithms in `x` from index `first_node` on.

    Substitution does not apply them: at z = 1, log(1 − z·p) is log(1 − p), which a link knows.
    """
    dag, nodes = x.dag, np.arange(first_node, len(x.dag))
    nodes = nodes[(dag.code[nodes] == log_primitive.code) & dag.mark_ancestors(x.refs)[nodes]]
    simplified = log(get_operand(Expr(dag, nodes))).refs
    has_changed = simplified != nodes
    if not has_changed.any():
        return x
    return Expr(dag, dag.substitute(x.refs, nodes[has_changed], simplified[has_changed]))


def log_sum_exp(x: Expr) -> Expr:
    """Return log Σ exp(x) over the last axis."""
    return x.reduce(log_add_exp)


def clip(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)
