"""Terms such as log(a < b), from `one ~ dbern(step(b - a))`, as inequalities on slacks."""

from collections.abc import Iterator

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, get_operand
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import less, log_primitive, maximum, minimum, split_affine, where
from jagslite.ir.refs import ONE, ZERO
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Ints, Mask
from jagslite.library.formulas import less_equal


def find_comparison_slacks(terms: Terms) -> tuple[Ints, Ints, Mask]:
    """Return the term index and the slack of each inequality, and whether the slack must exceed 0.

    A term that is the logarithm of a conjunction has several inequalities.
    """
    indices = find_nonzero((terms.codes == log_primitive.code) & (terms.weight > 0))
    formulas = get_operand(Expr(terms.dag, terms.right[indices]))
    parts, is_usable = [(NO_NODES, NO_NODES, np.zeros(0, bool))], np.ones(len(terms), bool)
    for rows, slacks, is_strict in _iterate_slacks(formulas, indices, True):
        if slacks is None:
            is_usable[rows] = False
        else:
            parts.append((rows, slacks, np.full(len(rows), is_strict)))
    rows, refs, are_strict = map(np.concatenate, zip(*parts, strict=True))
    return rows[is_usable[rows]], refs[is_usable[rows]], are_strict[is_usable[rows]]


def _iterate_slacks(x: Expr, rows: Ints, value: bool) -> Iterator[tuple[Ints, Ints | None, bool]]:
    """Yield the `rows`, slacks and strictness of the inequalities that give `x` the truth `value`.

    None stands for a formula that is no conjunction of comparisons.
    """
    codes = x.dag.get_codes(x.refs)
    for code in np.unique(codes).tolist():
        nodes, selected = x[codes == code], rows[codes == code]
        if code in (less.code, less_equal.code):
            slacks = (get_operand(nodes, 1) - get_operand(nodes)) * (1.0 if value else -1.0)
            yield selected, slacks.refs, (code == less.code) == value
        elif code == (minimum if value else maximum).code:  # `&&`, or the negation of `||`
            for position in (0, 1):
                yield from _iterate_slacks(get_operand(nodes, position), selected, value)
        elif code == op.SUM:
            coefficient, inner, intercept = split_affine(nodes)
            is_negation = (coefficient == -1) & (intercept == 1)
            yield selected[~is_negation], None, False
            yield from _iterate_slacks(inner[is_negation], selected[is_negation], not value)
        elif code == where.code:
            branches = get_operand(nodes, 1).refs, get_operand(nodes, 2).refs
            is_identity = (branches[0] == ONE) & (branches[1] == ZERO)
            yield selected[~is_identity], None, False
            condition = get_operand(nodes[is_identity])
            yield from _iterate_slacks(condition, selected[is_identity], value)
        else:
            yield selected, None, False
