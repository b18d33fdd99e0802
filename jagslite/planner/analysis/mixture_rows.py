"""Sums over the components of a mixture, in the form that `library.mixture_likelihood` evaluates.

Every step is an identity, so any sums can be written in that form. It is compact only if the rows
share their nodes and differ in their data. Otherwise it has too many instructions, and is declined.
"""

from typing import NamedTuple

import numpy as np

from jagslite.density.linear_predictor import LinearPredictor, expand_linear_predictor
from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    build_single_ref_rows,
    collect_linear_form,
    expand_products,
    multiply_refs,
    sum_by_row,
)
from jagslite.ir.expr import Expr, unpack_vector
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import log_add_exp, square
from jagslite.ir.refs import ONE, convert_refs_to_indices, factorize_keys, find_unique
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library import mixture_likelihood
from jagslite.library.mixture_likelihood import BLOCK_SIZE, NO_REGISTER

_MIN_LIKE_RESIDUAL_COUNT = 8  # fewer squared sums of one node are treated as coefficients


class _Entries(NamedTuple):
    """Entry e adds weight · coefficient · rₐ · r_b to a register, for one row."""

    target: Ints
    a: Ints
    b: Ints
    coefficient: Ints
    row: Ints
    weight: Floats


def find_log_weights(dag: ExpressionGraph, sums: Ints) -> tuple[Mask, Ints]:
    """Return which `log_add_exp` nodes have the most common number of leaves, and those leaves.

    The leaves are (sum, component).
    """
    leaves, rows = sums, np.arange(len(sums))
    while (is_sum := dag.get_codes(leaves) == log_add_exp.code).any():
        operands = dag.get_operands(leaves[is_sum, None], np.arange(2))
        leaves, rows = np.repeat(leaves, 1 + is_sum), np.repeat(rows, 1 + is_sum)
        leaves[np.repeat(is_sum, 1 + is_sum)] = operands.ravel()
    counts = np.bincount(rows)
    count = np.bincount(counts).argmax()
    return counts == count, leaves[counts[rows] == count].reshape(-1, count)


def build_mixture_likelihood(
    log_weights: Expr, multiplicities: Floats, max_cost: float
) -> Expr | None:
    """Return nodes that add up to Σᵢ mᵢ·log Σₖ exp(`log_weights`[i, k]).

    Returns None if the number of instructions times the number of rows would exceed `max_cost`.
    """
    dag, (row_count, component_count) = log_weights.dag, log_weights.shape
    entries = _list_entries(log_weights)
    if entries is None or not np.isfinite(entries.weight).all():
        return None
    nodes = convert_refs_to_indices(entries.coefficient, len(dag))
    first, groups = _group_rows(entries.target, entries.a + 1, entries.b + 1, nodes)
    target, a, b = entries.target[first], entries.a[first], entries.b[first]
    if len(first) * row_count > max_cost or not np.isin(np.arange(component_count), target).all():
        return None
    padded_count = -(-row_count // BLOCK_SIZE) * BLOCK_SIZE
    cells = groups * padded_count + entries.row
    columns = np.bincount(cells, entries.weight, len(first) * padded_count).reshape(len(first), -1)
    columns[:, row_count:] = columns[:, :1]

    # Equal columns are stored once, and instructions that then differ only in c are merged.
    numbers: dict[bytes, int] = {}
    column_indices = np.array([numbers.setdefault(x.tobytes(), len(numbers)) for x in columns])
    columns = columns[np.unique(column_indices, return_index=True)[1]]
    merged, groups = _group_rows(target.max() - target, a + 1, b + 1, column_indices)
    ones = np.full(len(first), ONE)
    coefficients = sum_by_row(dag, groups, ones, entries.coefficient[first], len(merged))
    instructions = np.stack([target, a, b, column_indices], axis=1)[merged]

    blocks = columns.reshape(len(columns), -1, BLOCK_SIZE).swapaxes(0, 1)
    multiplicities = np.pad(multiplicities, (0, padded_count - row_count))
    results = mixture_likelihood.sum_mixture_rows.call_packed(
        coefficients.pack_vector(),
        log_weights.wrap_operand(instructions.astype(float)).pack_vector(2),
        log_weights.wrap_operand(np.ascontiguousarray(blocks)).pack_vector(2),
        log_weights.wrap_operand(multiplicities.reshape(-1, BLOCK_SIZE)).pack_vector(),
        0.0,
        width=mixture_likelihood.count_result_values(component_count),
    )
    return unpack_vector(results, 1)


def _list_entries(log_weights: Expr) -> _Entries | None:
    """Return None if an expansion is too large. A cell is an element of `log_weights`."""
    dag, leaves, component_count = log_weights.dag, log_weights.refs.ravel(), log_weights.shape[1]
    active = dag.mark_descendants(_find_residuals(dag, leaves))
    form = collect_linear_form(dag, build_single_ref_rows(leaves), len(leaves), active)
    if form is None:
        return None
    is_square = (form.first == ONE) & (dag.get_codes(form.second) == square.code)
    is_product = is_square | (form.first != ONE)
    squared = dag.get_operands(form.second * is_square)
    sides = np.where(is_square, squared, [form.first, form.second])[:, is_product]
    factors = multiply_refs(dag, form.factor, np.where(is_product, ONE, form.second))

    cells = np.tile(form.row[is_product], 2)
    first, pairs = _group_rows(cells, sides.ravel())
    cells, residuals = cells[first], expand_linear_predictor(dag, sides.ravel()[first])
    expansion = expand_products(dag, build_single_ref_rows(factors, form.weight), len(factors))
    if residuals is None or expansion is None:
        return None
    # Residuals share a register if their component, earliest node and rank in their cell are equal.
    earliest = _find_earliest_nodes(dag, residuals)
    ranks = _rank_within_groups(_group_rows(cells, earliest)[1])
    registers = component_count + _group_rows(cells % component_count, earliest, ranks)[1]
    operands = np.full((2, len(factors)), NO_REGISTER)
    operands[:, is_product] = registers[pairs].reshape(2, -1)

    (terms, weights, left, right), offsets = expansion
    terms, nodes, weights = _append_offsets(
        terms, multiply_refs(dag, left, right), weights, offsets
    )
    rows, components = np.divmod(form.row[terms], component_count)
    weight_entries = components, *operands[:, terms], nodes, rows, weights
    terms, nodes, weights = _append_offsets(
        residuals.rows, residuals.nodes, residuals.weights, residuals.offsets
    )
    unused = np.full(len(terms), NO_REGISTER)
    rows = cells[terms] // component_count
    residual_entries = registers[terms], unused, unused, nodes, rows, weights
    return _Entries._make(map(np.concatenate, zip(weight_entries, residual_entries, strict=True)))


def _find_residuals(dag: ExpressionGraph, leaves: Ints) -> Ints:
    """Return the squared sums below `leaves` of which many have the same earliest node."""
    nodes = np.flatnonzero(dag.mark_ancestors(leaves))
    operands = find_unique(dag.get_operands(nodes[dag.code[nodes] == square.code]))
    sums: Ints = operands[dag.get_codes(operands) == op.SUM]
    if (predictor := expand_linear_predictor(dag, sums)) is None:
        return sums
    earliest = _find_earliest_nodes(dag, predictor)
    return np.extract(np.bincount(earliest)[earliest] >= _MIN_LIKE_RESIDUAL_COUNT, sums)


def _find_earliest_nodes(dag: ExpressionGraph, predictor: LinearPredictor) -> Ints:
    earliest = np.full(len(predictor.offsets), len(dag))
    np.minimum.at(earliest, predictor.rows, predictor.nodes)
    return earliest


def _append_offsets(
    rows: Ints, nodes: Ints, weights: Floats, offsets: Floats
) -> tuple[Ints, Ints, Floats]:
    """Append an entry, with the node ONE, for each row whose offset is not 0."""
    extra = np.flatnonzero(offsets)
    ones = np.full(len(extra), ONE)
    return np.append(rows, extra), np.append(nodes, ones), np.append(weights, offsets[extra])


def _group_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """Number the distinct rows of non-negative `columns` in lexicographic order.

    Returns the index of one row of each group, and the group of each row.
    """
    keys, groups = columns[0][:0], np.zeros(len(columns[0]), np.int64)
    for column in columns:
        keys, groups = factorize_keys(groups * (column.max(initial=0) + 1) + column)
    members = np.empty(len(keys), np.int64)
    members[groups] = np.arange(len(groups))
    return members, groups


def _rank_within_groups(groups: Ints) -> Ints:
    """Return the number of earlier elements that are in the same group."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return ranks
