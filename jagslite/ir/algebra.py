"""Expansion, collection and summation of sums of products, on which the planner's analyses rest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir import traversal
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph, stack_columns
from jagslite.ir.refs import (
    ONE,
    are_nodes,
    argsort_columns,
    convert_refs_to_indices,
    encode_constants,
    factorize_keys,
)
from jagslite.ir.small_arrays import fill_array, find_nonzero, has_any
from jagslite.ir.traversal import Products
from jagslite.jit.pointers import Floats, Ints, Mask

_MAX_SUM_DEPTH = 64
_MAX_FACTOR_DEPTH = 5


def gather_mask(mask: Mask, refs: Ints) -> Mask:
    """Return whether each ref is a node that is set in `mask`, e.g. from `mark_descendants`."""
    return mask[convert_refs_to_indices(refs, len(mask) - 1)]


def build_single_ref_rows(refs: Ints, weights: Floats | None = None) -> Products:
    """Return products whose row k is `weights[k] * refs[k]`."""
    count = len(refs)
    weights = fill_array(count, 1.0, float) if weights is None else weights
    return Products(np.arange(count), weights, fill_array(count, ONE), np.ascontiguousarray(refs))


def expand_products(
    dag: ExpressionGraph,
    roots: Products,
    row_count: int,
    expandable: Mask | None = None,
    max_depth: int = _MAX_SUM_DEPTH,
) -> tuple[Products, Floats] | None:
    """Expand the sums in `roots`, and return the products and each row's constant.

    Only sums in the mask `expandable` are expanded. `right` is always a node, and `left` is a node
    or ONE. Returns None if the expansion is much larger than the graph.
    """
    expandable = fill_array(len(dag), True, bool) if expandable is None else expandable
    max_capacity = 2 * dag.start.item(len(dag)) + len(roots.row) + 100_000
    capacity = min(16 * len(roots.row) + 4096, max_capacity)
    while True:
        row, left, right = (np.empty(capacity, np.int64) for _ in range(3))
        products, offsets = Products(row, np.empty(capacity), left, right), np.zeros(row_count)
        scratch = (
            np.empty(len(dag), np.int64),
            np.empty(2 * max_depth, np.int64),
            np.empty(max_depth),
        )
        size = traversal.expand_sums(
            dag.table,
            roots,
            len(roots.row),
            expandable,
            max_depth,
            products,
            capacity,
            offsets,
            *scratch,
        )
        if size != traversal.CAPACITY_EXCEEDED:
            return Products(row[:size], products.weight[:size], left[:size], right[:size]), offsets
        if capacity == max_capacity:
            return None
        capacity = min(8 * capacity, max_capacity)


def multiply_refs(dag: ExpressionGraph, a: Ints, b: Ints) -> Ints:
    """Return the refs of a · b, creating nodes only where neither factor is 1."""
    is_factor = a != ONE
    result = np.where(is_factor, a, b)
    product_indices = find_nonzero(is_factor & (b != ONE))
    if len(product_indices):
        result[product_indices] = dag.make_nodes(
            op.SUM, dag.stage_operands([a[product_indices], b[product_indices]])
        )
    return result


def sum_by_row(dag: ExpressionGraph, row: Ints, a: Ints, b: Ints, row_count: int) -> Expr:
    """Return Σ a·b for each of `row_count` rows, where product k belongs to `row[k]`."""
    # Sorting by node index puts the products in contiguous runs, which vectorise.
    order = argsort_columns(row, b * are_nodes(b))
    pairs = stack_columns([a, b])[order]
    return Expr(
        dag, dag.make_nodes(op.SUM, pairs, 2 * np.bincount(row, minlength=row_count).cumsum())
    )


class LinearForm(NamedTuple):
    """Entry k adds weight · factor · first · second to its row.

    `factor` does not depend on the active variables. `first` and `second` do, or are ONE; `first`
    is ONE whenever `second` is.
    """

    row: Ints
    weight: Floats
    factor: Ints
    first: Ints
    second: Ints

    def take(self, index: Mask | Ints) -> "LinearForm":
        return LinearForm(*(column[index] for column in self))  # type: ignore[arg-type]

    def sum_coefficients(self, dag: ExpressionGraph, row: Ints, row_count: int) -> Expr:
        """Return Σ weight · factor for each row, where entry k belongs to `row[k]`."""
        size = len(dag) + 1
        keys, key_indices = factorize_keys(
            row * size + convert_refs_to_indices(self.factor, size - 1)
        )
        row, factor = np.divmod(keys, size)
        weights = encode_constants(np.bincount(key_indices, self.weight, len(keys)))
        return sum_by_row(dag, row, weights, np.where(factor == size - 1, ONE, factor), row_count)


def collect_linear_form(
    dag: ExpressionGraph,
    roots: Products,
    row_count: int,
    active: Mask,
    max_depth: int = _MAX_FACTOR_DEPTH,
) -> LinearForm | None:
    """Return `roots` as a linear form in `active` nodes, with coefficients that are inactive.

    Returns None if the form is too large or its factors are nested too deeply.
    """
    expandable = np.zeros(len(dag), bool)
    expandable[: len(active) - 1] = active[:-1]
    expanded = expand_products(dag, roots, row_count, expandable)
    if expanded is None:
        return None
    (row, weight, left, right), offsets = expanded
    is_left_active, is_right_active = gather_mask(active, left), gather_mask(active, right)
    factor = multiply_refs(
        dag, np.where(is_left_active, ONE, left), np.where(is_right_active, ONE, right)
    )
    first = np.where(is_left_active & is_right_active, left, ONE)
    second = np.where(is_right_active, right, np.where(is_left_active, left, ONE))
    constant = find_nonzero(offsets)
    ones = fill_array(len(constant), ONE)
    parts = [
        LinearForm(row, weight, factor, first, second),
        LinearForm(constant, offsets[constant], ones, ones, ones),
    ]
    is_nested = (first == ONE) & (dag.get_codes(second) == op.SUM)
    if has_any(is_nested):
        outer = parts[0].take(is_nested)
        inner = (
            collect_linear_form(
                dag,
                build_single_ref_rows(outer.second, outer.weight),
                len(outer.row),
                active,
                max_depth - 1,
            )
            if max_depth
            else None
        )
        if inner is None:
            return None
        factor = multiply_refs(dag, outer.factor[inner.row], inner.factor)
        parts = [
            parts[0].take(~is_nested),
            parts[1],
            inner._replace(row=outer.row[inner.row], factor=factor),
        ]
    return LinearForm(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Terms:
    """A log density as Σ weight · left · right + offset. Equal terms are merged into one."""

    dag: ExpressionGraph
    weight: Floats
    left: Ints
    right: Ints
    offset: float = 0.0

    @staticmethod
    def from_expressions(dag: ExpressionGraph, parts: list[Expr]) -> "Terms":
        """Return the sum of every element of every expression in `parts`."""
        pairs = [(np.broadcast(a, b), a, b, part) for part in parts for a, b in part.get_products()]
        count, end = sum(pair[0].size for pair in pairs), 0
        weight, left, right = np.empty(count), np.empty(count, np.int64), np.empty(count, np.int64)
        for broadcast, a, b, part in pairs:
            start, end = end, end + broadcast.size
            left[start:end].reshape(broadcast.shape)[...] = a
            right[start:end].reshape(broadcast.shape)[...] = b
            repeat_count = math.prod(part.shape) // max(broadcast.size, 1)
            weight[start:end] = repeat_count
        return Terms(dag, weight, left, right).flatten()

    def flatten(self) -> "Terms":
        """Expand nested sums, merge equal terms and move constants to the offset."""
        roots = self.assign_rows(np.zeros(len(self), np.int64))
        expanded = expand_products(self.dag, roots, 1, max_depth=6)
        expanded = expanded or expand_products(self.dag, roots, 1, max_depth=0)
        assert expanded
        (_, weight, left, right), offsets = expanded
        nonzero = find_nonzero(weight)
        return Terms(
            self.dag, weight[nonzero], left[nonzero], right[nonzero], self.offset + offsets[0]
        )

    def __len__(self) -> int:
        return len(self.weight)

    def __add__(self, other: "Terms") -> "Terms":
        weight = np.concatenate([self.weight, other.weight])
        left = np.concatenate([self.left, other.left])
        right = np.concatenate([self.right, other.right])
        return Terms(self.dag, weight, left, right, self.offset + other.offset)

    def take(self, index: Mask | Ints) -> "Terms":
        """Return the terms selected by `index` (a mask or indices), with an offset of 0."""
        return Terms(self.dag, self.weight[index], self.left[index], self.right[index])

    def drop(self, index: Mask | Ints) -> "Terms":
        """Return the terms not selected by `index`, with the offset.

        `take(index) + drop(index)` has the same value as the original terms.
        """
        is_retained = fill_array(len(self), True, bool)
        is_retained[index] = False
        return Terms(
            self.dag,
            self.weight[is_retained],
            self.left[is_retained],
            self.right[is_retained],
            self.offset,
        )

    def order_factors(self, code: int) -> "Terms":
        """Return equal terms with any node of operation `code` on the right; of two, the later."""
        left, right = self.left, self.right
        is_swapped = self.dag.get_codes(left) == code
        is_swapped &= (self.dag.code[right] != code) | (left > right)
        left, right = np.where(is_swapped, [right, left], [left, right])
        return Terms(self.dag, self.weight, left, right, self.offset)

    def assign_rows(self, row: Ints) -> Products:
        return Products(row, self.weight, self.left, self.right)

    @property
    def refs(self) -> Ints:
        return np.concatenate([self.left, self.right])

    @property
    def codes(self) -> Ints:
        """The opcode of each term that is a weight times one node, and VARIABLE for others."""
        return np.where(self.left == ONE, self.dag.code[self.right], op.VARIABLE)

    def intersect_mask(self, active: Mask) -> Mask:
        """Return whether each term has a factor in the node mask `active`."""
        return gather_mask(active, self.left) | gather_mask(active, self.right)

    def select_dependent(self, variables: Ints) -> "Terms":
        """Return the terms that depend on any of `variables`, with an offset of 0."""
        return self.take(self.intersect_mask(self.dag.mark_descendants(variables)))

    def count_operands(self) -> int:
        """Return the approximate number of operands that one evaluation reads."""
        nodes = find_nonzero(self.dag.mark_ancestors(self.refs))
        return int(self.dag.estimate_costs(nodes).sum()) + len(self)

    def substitute(self, nodes: Ints, definitions: Ints) -> "Terms":
        left, right = self.dag.substitute(self.refs, nodes, definitions).reshape(2, -1)
        return Terms(self.dag, self.weight, left, right, self.offset).flatten()

    def build_term_values(self) -> Expr:
        return Expr(self.dag, multiply_refs(self.dag, self.left, self.right)) * self.weight

    def build_sum(self, row: Ints | None = None, row_count: int = 1) -> Expr:
        """Return the sum of each row, without the offset. Term k belongs to `row[k]`.

        Common factors are extracted, so Σ τ·rᵢ² becomes τ·Σ rᵢ². An inner sum that does not depend
        on a sampler's variables is then its sufficient statistic.
        """
        dag, weights = self.dag, encode_constants(self.weight)
        row = np.zeros(len(self), np.int64) if row is None else row
        is_product = are_nodes(self.left)
        if not has_any(is_product):
            return sum_by_row(dag, row, weights, self.right, row_count)
        left, right = self.left[is_product], self.right[is_product]
        use_counts = np.bincount(np.concatenate([left, right]))
        shared = np.where(use_counts[left] >= use_counts[right], left, right)
        keys, group = factorize_keys(row[is_product] * len(use_counts) + shared)
        inner = sum_by_row(dag, group, weights[is_product], left + right - shared, len(keys))
        outer_row, factor = np.divmod(keys, len(use_counts))
        a = np.concatenate([weights[~is_product], factor])
        b = np.concatenate([self.right[~is_product], inner.refs])
        return sum_by_row(dag, np.concatenate([row[~is_product], outer_row]), a, b, row_count)

    def find_independent_set(self, variables: Ints, priority: Ints) -> Mask:
        """Return a mask of the `variables` whose priority is the highest in all their terms.

        The values of `priority` must be distinct and positive.
        """
        return self.find_max_neighbor_priority(variables, priority) <= priority

    def find_max_neighbor_priority(self, variables: Ints, priority: Ints) -> Ints:
        """Return, for each variable, the highest `priority` in any term that depends on it."""
        node_priority = self.dag.propagate_max_label(variables, priority)
        term_priority = (
            node_priority[convert_refs_to_indices(self.refs, len(node_priority) - 1)]
            .reshape(2, -1)
            .max(axis=0, initial=0)
        )
        labels = np.concatenate([term_priority, term_priority])
        return self.dag.propagate_max_label(self.refs, labels, upward=True)[variables]

    def group_by_dependency(
        self, variables: Ints, labels: Ints | None = None
    ) -> tuple["Terms", Ints]:
        """Return the terms that depend on `variables`, and the dependency of each term.

        A dependency is an index into `variables`, a value of `labels`, or MULTIPLE_DEPENDENCIES.
        """
        dependency = self.dag.find_unique_dependencies(
            variables, self.left, self.right, labels=labels
        )
        dependent_indices = find_nonzero(dependency != -1)
        return self.take(dependent_indices), dependency[dependent_indices]
