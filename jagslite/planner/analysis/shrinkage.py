"""The structure of a regression with global-local shrinkage priors, as `mcmc.shrinkage` needs it.

The variable xⱼ enters the rows of the regression as bⱼ = cⱼxⱼ. In a centred model cⱼ is 1, and in a
non-centred one it is the product of the scales.
"""

from typing import NamedTuple

import numpy as np

from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES, NO_DEPENDENCY, ExpressionGraph
from jagslite.ir.refs import ONE, ZERO
from jagslite.jit.pointers import Floats, Ints
from jagslite.planner.analysis.quadratic import expand_monomials, match_quadratic

_MAX_LOCAL_DEPTH = 4  # of a hierarchy of local scales


class RegressionRows(NamedTuple):
    """The terms −Σᵢ precisionsᵢ·(responseᵢ − Σⱼ designⱼᵢ·scalesⱼ·xⱼ)²/2."""

    design: Floats  # (column, row)
    scales: Expr  # c
    response: Expr
    precisions: Expr


class DiagonalTerms(NamedTuple):
    """The terms Σⱼ (linearⱼ·xⱼ − precisionsⱼ·xⱼ²/2) + remainder."""

    precisions: Expr
    linear: Expr
    remainder: Terms


def match_regression_rows(terms: Terms, x: Ints, max_sparsity: int) -> RegressionRows | None:
    """Return None unless `terms` are such squares, and 1 in `max_sparsity` entries is not 0."""
    dag, quadratic = terms.dag, match_quadratic(terms, x)
    if not quadratic or len(quadratic.outer.row) != len(terms):
        return None
    outer, linear, sides = quadratic
    if (sides[0] != sides[1]).any() or (outer.weight >= 0).any():
        return None
    side_count, is_constant = int(sides.max()) + 1, linear.second == ONE
    constants, entries = linear.take(is_constant), linear.take(~is_constant)
    if len(x) * len(terms) > max_sparsity * len(entries.row):
        return None
    columns, scales = np.searchsorted(x, entries.second), np.full(len(x), ONE)
    scales[columns] = entries.factor
    if (scales[columns] != entries.factor).any():
        return None
    design = np.bincount(columns * side_count + entries.row, entries.weight, len(x) * side_count)
    root_weights = np.sqrt(-2.0 * outer.weight)
    offsets = constants.sum_coefficients(dag, constants.row, side_count)
    return RegressionRows(
        np.ascontiguousarray(design.reshape(len(x), -1)[:, sides[0]] * root_weights),
        Expr(dag, scales),
        offsets[sides[0]] * -root_weights,
        Expr(dag, outer.factor),
    )


def match_diagonal_terms(terms: Terms, x: Ints) -> DiagonalTerms | None:
    """Return None unless `terms`, each of which has one element of `x` or none, are quadratic."""
    dag, quadratic = terms.dag, match_quadratic(terms, x)
    if not quadratic or not (monomials := expand_monomials(dag, quadratic)):
        return None
    form = monomials.form
    is_square = form.first != ONE
    rows = np.searchsorted(x, form.second) + len(x) * is_square
    linear, quadratic_coefficients = np.split(form.sum_coefficients(dag, rows, 2 * len(x)).refs, 2)
    remainder = terms.substitute(x, np.full(len(x), ZERO))
    return DiagonalTerms(-2.0 * Expr(dag, quadratic_coefficients), Expr(dag, linear), remainder)


def find_local_columns(per_column: Expr, remainder: Terms, variables: Ints) -> Ints | None:
    """Return the column to which each of `variables` belongs, or None if any is shared.

    A variable belongs to column j if `per_column[:, j]` depends on it, or if it shares a term of
    `remainder` with such a variable.
    """
    dag, refs = remainder.dag, per_column.refs
    column_count = refs.shape[1]
    labels = np.tile(np.arange(1, column_count + 1), len(refs))
    columns = dag.propagate_max_label(refs.ravel(), labels, upward=True)[variables]
    for _ in range(_MAX_LOCAL_DEPTH):
        if not columns.all():
            neighbors = remainder.find_max_neighbor_priority(variables, columns)
            columns = np.where(columns > 0, columns, neighbors)
    if not columns.all():
        return None
    columns -= 1
    used = dag.find_unique_dependencies(variables, *refs, labels=columns)
    is_separable = ((used == NO_DEPENDENCY) | (used == np.arange(column_count))).all()
    dependencies = remainder.group_by_dependency(variables, columns)[1]
    return columns if is_separable and MULTIPLE_DEPENDENCIES not in dependencies else None


def depends_on(dag: ExpressionGraph, x: Expr, variables: Ints) -> bool:
    refs = x.refs  # a lazy expression creates its nodes here, before the mask is made
    return bool(gather_mask(dag.mark_descendants(variables), refs).any())
