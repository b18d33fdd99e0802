"""Strip mining: split a long sum into strips whose intermediate values fit the CPU cache.

A program runs its preheader, which computes the subexpressions common to several strips, and then
each strip in the same registers. Any split gives the same sum; a poor one only enlarges the
preheader.

A few terms may instead read long vectors, as the forward recursion reads its emissions. Strips then
export the elements of those vectors, and a last strip computes all that depends on them.
"""

from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.node_table import NodeTable, add_use_counts
from jagslite.ir.refs import are_nodes, argsort_columns, find_unique, gather_node_values, is_node
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Ints

PREHEADER = 0
_MIN_STRIP_NODES, _MIN_STRIP_TERMS = 3000, 200
_MIN_STRIP_COUNT = 4
# Exporting strips run twice for a gradient, which pays only for many nodes for each element.
_MIN_EXPORTING_NODE_COUNT, _MIN_NODES_PER_EXPORT = 100_000, 5
_MIN_VECTOR_LENGTH = 100
_MIN_NODES_PER_ANCHOR, _MIN_CLASS_COUNT, _MIN_CLASS_SIZE = 10, 5, 100
_MAX_ANCHOR_USES = 8  # the users of a node with more uses need not be in one strip


class StripParts(NamedTuple):
    """Partial sum k is computed in `strip[k]`, counting from 1, and added to output `row[k]`.

    If there are `exports`, they are the elements of `vectors`, and every sum is in the last strip.
    """

    refs: Ints
    row: Ints
    strip: Ints
    is_sorted_by_formula: bool = False  # the terms are, and so the nodes of each strip must be
    vectors: Ints = NO_NODES
    exports: Ints = NO_NODES
    export_strip: Ints = NO_NODES


def split_into_strips(
    terms: Terms, inputs: Ints, row: Ints | None = None, row_count: int = 1
) -> tuple[Expr, StripParts | None]:
    """Split `terms.build_sum` into a remainder and, if it is long enough, a part per strip."""
    dag, min_term_count = terms.dag, _MIN_STRIP_COUNT * _MIN_STRIP_TERMS
    if len(terms) < min_term_count and len(dag) < _MIN_EXPORTING_NODE_COUNT:
        return terms.build_sum(row, row_count), None
    active = dag.mark_descendants(inputs)
    is_active = terms.intersect_mask(active)
    active_terms = terms.take(is_active)
    row = np.zeros(len(terms), np.int64) if row is None else row
    nodes = np.flatnonzero(dag.mark_ancestors(active_terms.refs) & active)
    strip_count = min(len(nodes) // _MIN_STRIP_NODES, len(active_terms) // _MIN_STRIP_TERMS)
    if strip_count < _MIN_STRIP_COUNT:
        if len(nodes) >= _MIN_EXPORTING_NODE_COUNT and (
            split := _split_vectors(terms, nodes, row, row_count)
        ):
            return split
        return terms.build_sum(row, row_count), None

    anchors = _compute_anchors(dag, nodes, active_terms.refs).reshape(2, -1).min(axis=0)
    classes = _classify_anchors(dag, nodes, anchors) if row_count == 1 else []
    order = argsort_columns(row[is_active], *classes, anchors)
    keys = _divide_evenly(len(order), strip_count) * row_count + row[is_active][order]
    first = np.diff(keys, prepend=0) != 0
    sums = active_terms.take(order).build_sum(np.cumsum(first) - 1, int(first.sum()))
    strip, part_row = np.divmod(keys[first], row_count)
    remainder = terms.drop(is_active).build_sum(row[~is_active], row_count)
    return remainder, StripParts(sums.refs, part_row, strip, bool(classes))


def _split_vectors(
    terms: Terms, nodes: Ints, row: Ints, row_count: int
) -> tuple[Expr, StripParts] | None:
    """Return strips that export the elements of the long vectors among the active `nodes`."""
    dag = terms.dag
    vectors = nodes[dag.code[nodes] == op.LIST]
    vectors = vectors[dag.width[vectors] >= _MIN_VECTOR_LENGTH]
    is_last, is_active = dag.mark_descendants(vectors), dag.build_mask(nodes)
    elements = dag.list_operands(vectors)[1]
    exports = find_unique(elements[gather_mask(is_active & ~is_last, elements)])
    nodes = nodes[dag.mark_ancestors(exports)[nodes]]
    strip_count = min(len(nodes) // _MIN_STRIP_NODES, len(exports) // _MIN_STRIP_TERMS)
    if strip_count < _MIN_STRIP_COUNT or len(nodes) < _MIN_NODES_PER_EXPORT * len(exports):
        return None
    exports = exports[argsort_columns(_compute_anchors(dag, nodes, exports))]
    is_part = terms.intersect_mask(is_last)
    part_rows, indices = np.unique(row[is_part], return_inverse=True)
    sums = terms.take(is_part).build_sum(indices, len(part_rows))
    strip, export_strip = (
        np.full(len(part_rows), strip_count + 1),
        _divide_evenly(len(exports), strip_count),
    )
    parts = StripParts(sums.refs, part_rows, strip, False, vectors, exports, export_strip)
    return terms.drop(is_part).build_sum(row[~is_part], row_count), parts


def _classify_anchors(dag: ExpressionGraph, nodes: Ints, anchors: Ints) -> list[Ints]:
    """Return a key that groups terms by formula, if each has many nodes and few formulas occur.

    A strip then holds one item for many persons, say, and not all items of a few.
    """
    if len(nodes) < _MIN_NODES_PER_ANCHOR * np.count_nonzero(dag.build_mask(anchors)):
        return []
    from jagslite.codegen import node_order  # which a small model does not load

    hashes = node_order.compute_formula_hashes(dag, nodes)[anchors]
    formulas, classes = np.unique(hashes, return_inverse=True)
    return [classes] if _MIN_CLASS_COUNT <= len(formulas) <= len(anchors) / _MIN_CLASS_SIZE else []


def _divide_evenly(count: int, strip_count: int) -> Ints:
    """Return the strip of each of `count` consecutive items."""
    return 1 + np.arange(count) * strip_count // count


def _compute_anchors(dag: ExpressionGraph, nodes: Ints, roots: Ints) -> Ints:
    """Return a key for each of `roots`, which is equal for most that share some of `nodes`."""
    use_counts = np.bincount(roots[are_nodes(roots)], minlength=len(dag))
    anchor = np.full(len(dag), len(dag))
    _find_anchors(dag.table, nodes, len(nodes), use_counts, anchor)
    anchor[use_counts > _MAX_ANCHOR_USES] = len(dag)
    return gather_node_values(anchor, roots, len(dag))


@native_function
def _find_anchors(table: NodeTable, nodes: Ints, count: int, use_counts: Ints, anchor: Ints) -> int:
    """Set each node's `anchor`: its earliest ancestor along nodes that have few uses."""
    add_use_counts(table, nodes, count, use_counts)
    for i in range(count):
        earliest = nodes[i]
        for k in range(table.start[nodes[i]], table.start[nodes[i] + 1]):
            if is_node(table.operands[k]) and use_counts[table.operands[k]] <= _MAX_ANCHOR_USES:
                earliest = min(earliest, anchor[table.operands[k]])
        anchor[nodes[i]] = earliest
    return 0


def assign_nodes_to_strips(
    dag: ExpressionGraph,
    nodes: Ints,
    preheader_roots: Ints,
    parts: StripParts,
    partials: Ints,
    partial_nodes: Ints,
) -> tuple[Ints, Ints]:
    """Return the only strip that uses each of `nodes`, or PREHEADER, and a key to sort it by.

    The key is the last part that uses it, or its formula. `partials[k]` is a partial derivative
    of the node `partial_nodes[k]`.
    """
    if len(parts.exports):
        return _assign_exporting_strips(dag, nodes, preheader_roots, parts, partials, partial_nodes)
    roots = np.concatenate([preheader_roots, parts.refs, partials])
    label_count = len(parts.refs) + 1
    labels = np.concatenate([np.zeros(len(preheader_roots), np.int64), np.arange(1, label_count)])
    strip_of_part = np.append(PREHEADER, parts.strip)
    partial_nodes = nodes.searchsorted(partial_nodes)

    def find_using_strips(roots: Ints, labels: Ints) -> tuple[Ints, Ints]:
        last = dag.propagate_max_label(roots, labels, upward=True)[nodes]
        first = (
            label_count - dag.propagate_max_label(roots, label_count - labels, upward=True)[nodes]
        )
        part = np.where(strip_of_part[first % label_count] == strip_of_part[last], last, 0)
        return strip_of_part[part], part

    strip, part = find_using_strips(roots[: len(labels)], labels)
    # A partial derivative that two strips use moves its ancestors to the preheader. Those have
    # partial derivatives too, so iterate to a fixed point.
    while len(partials):
        previous_strips = strip[partial_nodes]
        strip, part = find_using_strips(roots, np.concatenate([labels, part[partial_nodes]]))
        if np.array_equal(strip[partial_nodes], previous_strips):
            break
    if parts.is_sorted_by_formula:
        from jagslite.codegen import node_order

        return strip, node_order.find_first_like_nodes(dag, nodes) * (strip != PREHEADER)
    return strip, part


def _assign_exporting_strips(
    dag: ExpressionGraph,
    nodes: Ints,
    preheader_roots: Ints,
    parts: StripParts,
    partials: Ints,
    partial_nodes: Ints,
) -> tuple[Ints, Ints]:
    """The last strip has the vectors that the preheader does not read, and their descendants.

    The preheader computes all else that those read, except for the elements of the vectors.
    """
    vectors = parts.vectors[~dag.mark_ancestors(preheader_roots)[parts.vectors]]
    is_last = dag.mark_descendants(vectors)
    is_last_partial = is_last[partial_nodes]
    operands = dag.list_operands(dag.exclude_nodes(nodes[is_last[nodes]], vectors))[1]
    elements = dag.list_operands(vectors)[1]
    roots = [preheader_roots, parts.refs, partials[is_last_partial], operands]
    reads = np.concatenate(
        [*roots, elements[~gather_mask(dag.build_mask(parts.exports), elements)]]
    )
    strip, part = assign_nodes_to_strips(
        dag,
        nodes,
        reads[~gather_mask(is_last, reads)],
        StripParts(parts.exports, NO_NODES, parts.export_strip),
        partials[~is_last_partial],
        partial_nodes[~is_last_partial],
    )
    return np.where(is_last[nodes], parts.strip[-1], strip), np.zeros_like(part)
