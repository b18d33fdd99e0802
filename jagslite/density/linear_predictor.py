"""Recovery of a design matrix from expressions, however the model spells their sums."""

from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import LinearForm, build_single_ref_rows, expand_products, multiply_refs
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import ONE, argsort_columns
from jagslite.jit.pointers import Floats, Ints, Mask

_MAX_SUM_DEPTH = 8


class LinearPredictor(NamedTuple):
    """Sparse rows `offsets[i] + Σ weights[k] · nodes[k]`, over the entries k with `rows[k] == i`.

    Weights and offsets are numbers. A node is a variable or any expression that is not a sum.
    """

    rows: Ints
    weights: Floats
    nodes: Ints
    offsets: Floats

    def take(self, entries: Mask | Ints) -> "LinearPredictor":
        return self._replace(
            rows=self.rows[entries], weights=self.weights[entries], nodes=self.nodes[entries]
        )

    def build_expression(self, dag: ExpressionGraph) -> Expr:
        """Return the rows as nodes. Like entries are merged first, so they cancel exactly."""
        ones = np.full(len(self.rows), ONE)
        form = LinearForm(self.rows, self.weights, self.nodes, ones, ones)
        return form.sum_coefficients(dag, self.rows, len(self.offsets)) + self.offsets

    def find_columns(self, variables: Ints) -> Ints:
        """Return the index in `variables` of each entry's node, or -1 if it is not among them."""
        size = max(self.nodes.max(initial=0), variables.max(initial=0)) + 1
        columns = np.full(size, -1)
        columns[variables] = np.arange(len(variables))
        return columns[self.nodes]

    def build_design_matrix(self, variables: Ints, transposed: bool = False) -> Floats | None:
        """Return the dense (row, variable) matrix, or None if a node is not in `variables`."""
        columns, shape = self.find_columns(variables), (len(self.offsets), len(variables))
        if (columns < 0).any():
            return None
        if transposed:
            indices, shape = columns * shape[0] + self.rows, shape[::-1]
        else:
            indices = self.rows * shape[1] + columns
        entries = np.bincount(indices, self.weights, shape[0] * shape[1])
        return np.asarray(entries, np.float64).reshape(shape)


def expand_linear_predictor(dag: ExpressionGraph, refs: Ints) -> LinearPredictor | None:
    """Return one row for each of `refs`, in row order, or None if the expansion is too large."""
    if not len(refs):
        return LinearPredictor(NO_NODES, np.zeros(0), NO_NODES, np.zeros(0))
    roots = build_single_ref_rows(refs)
    if (expansion := expand_products(dag, roots, len(refs), max_depth=_MAX_SUM_DEPTH)) is None:
        return None
    (rows, weights, left, right), offsets = expansion
    # φ·(yᵢ − μ) is yᵢ·φ − φμ, in which the nodes no longer depend on i.
    inner = np.maximum(left * (left != ONE), right)
    nested = (left != ONE) & (dag.code[inner] == op.SUM)
    if nested.any():
        roots = build_single_ref_rows(inner[nested], weights[nested])
        if expansion := expand_products(dag, roots, len(roots.row), max_depth=1):
            parts, constants = expansion
            outer, outer_rows = (left + right - inner)[nested], rows[nested]
            products = multiply_refs(dag, parts.left, parts.right)
            rows = np.concatenate([rows[~nested], outer_rows, outer_rows[parts.row]])
            weights = np.concatenate([weights[~nested], constants, parts.weight])
            left = np.concatenate([left[~nested], np.full(len(outer), ONE), outer[parts.row]])
            right = np.concatenate([right[~nested], outer, products])
            order = argsort_columns(rows)
            rows, weights, left, right = rows[order], weights[order], left[order], right[order]
    return LinearPredictor(rows, weights, multiply_refs(dag, left, right), offsets)
