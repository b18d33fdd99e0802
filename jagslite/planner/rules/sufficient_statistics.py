"""Sufficient statistics for normal data.

With weights w and a constant design A, Σᵢ wᵢ (aᵢ·θ + cᵢ)² = ‖R (θ, 1)‖², where R is the triangular
factor in the QR factorisation of √w·[A c]. So n residuals become one for each coefficient, without
the cancellation that AᵀA would bring. θ may be any nodes, and rows are grouped by the nodes that
they use.
"""

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import square
from jagslite.ir.refs import argsort_columns
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.numerics.blocked_qr import compute_triangular_factors
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState

_MIN_SQUARE_COUNT = 8
_CHUNK_TERM_COUNT = 1 << 16  # residuals that are expanded at a time, to bound the memory


@define_rule("sufficient statistics", Phase.REWRITE)
def compress_normal_residuals(state: PlannerState, config: PlannerConfig) -> PlannerState:
    return state.replace_terms(compress_squares(state.terms))


def compress_squares(terms: Terms) -> Terms:
    """Return equal terms, with fewer squared residuals wherever residuals share their nodes."""
    # A term of normal data is then weight · precision · square(residual), in this order.
    dag, terms = terms.dag, terms.order_factors(square.code)
    indices = np.flatnonzero((dag.code[terms.right] == square.code) & (terms.weight < 0))
    if len(indices) < _MIN_SQUARE_COUNT:
        return terms
    result = terms.drop(indices)
    for start in range(0, len(indices), _CHUNK_TERM_COUNT):
        result += _compress_chunk(terms.take(indices[start : start + _CHUNK_TERM_COUNT]))
    if len(indices) > _CHUNK_TERM_COUNT and 2 * len(result) < len(terms):
        return compress_squares(result)  # merges the factors of the chunks
    return result


def _compress_chunk(terms: Terms) -> Terms:
    dag = terms.dag
    residuals = expand_linear_predictor(dag, dag.get_operands(terms.right))
    if residuals is None:
        return terms
    lengths = np.bincount(residuals.rows, minlength=len(terms))
    starts = np.cumsum(lengths) - lengths
    is_compressed, result = np.zeros(len(terms), bool), terms.take(NO_NODES)
    for length in np.flatnonzero(np.bincount(lengths) > np.arange(lengths.max() + 1) + 1).tolist():
        rows = np.flatnonzero(lengths == length)
        entries = starts[rows, None] + np.arange(length)
        patterns = np.concatenate([terms.left[rows, None], residuals.nodes[entries]], axis=1)
        design = np.concatenate([residuals.weights[entries], residuals.offsets[rows, None]], axis=1)
        design *= np.sqrt(-terms.weight[rows, None])
        compressed, is_compressed[rows] = _compress_groups(dag, patterns, design)
        result += compressed
    return terms.drop(is_compressed) + result


def _compress_groups(dag: ExpressionGraph, patterns: Ints, design: Floats) -> tuple[Terms, Mask]:
    """Return the compressed terms, and a mask of the rows of `design` that they replace.

    A row of `patterns` holds a residual's precision and its nodes. Equal rows form a group.
    """
    row_count, width = design.shape
    keys = patterns.view(f"V{8 * width}").ravel()
    _, first_rows, groups, sizes = np.unique(
        keys if (patterns != patterns[0]).any() else np.zeros(row_count, np.int8),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    order = argsort_columns(groups)
    index_in_group = np.empty_like(order)
    index_in_group[order] = np.arange(row_count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    is_finite = np.bincount(groups, ~np.isfinite(design).all(axis=1)) == 0
    # Groups of one size class are padded with zeros and factorised together. Class 0 is left as is.
    size_classes = np.where((sizes > width) & is_finite, np.frexp(sizes)[1] // 3 + 1, 0)
    result = Terms(dag, np.zeros(0), NO_NODES, NO_NODES)
    for size_class in np.flatnonzero(np.bincount(size_classes)[1:]) + 1:
        selected = np.flatnonzero(size_classes == size_class)
        rows = size_classes[groups] == size_class
        padded = np.zeros((len(selected), sizes[selected].max(), width))
        padded[np.searchsorted(selected, groups[rows]), index_in_group[rows]] = design[rows]
        nodes = Expr(dag, patterns[first_rows[selected]])
        theta = concatenate([nodes[:, 1:], nodes.wrap_operand(np.ones(1))])
        # The same row of consecutive groups is adjacent, so that vector instructions compute it.
        squares = square(theta.dot(compute_triangular_factors(padded).swapaxes(0, 1)))
        precisions = np.tile(nodes.refs[:, 0], width)
        result += Terms(dag, -np.ones(len(precisions)), precisions, squares.refs.ravel()).flatten()
    return result, size_classes[groups] > 0
