"""An order of like operations in which those that repeat one formula are consecutive.

A batch is created in the order of the model's loops. If the inner loop is short, as over the
elements of y[i, 1:3] − mu[1:3], an operation that reads one element for each i has operands with a
stride, and no vector instruction applies. Sorting each batch by formula removes the stride.
"""

import numpy as np

from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.node_table import NodeTable, add_use_counts
from jagslite.ir.refs import find_unique, is_node
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Ints

# A node with fewer uses belongs to a row, and not to a formula. The first limit that leaves few
# formulas applies, since a person's ability has many uses too, but fewer than an item's difficulty.
_MIN_PARAMETER_USES = 32, 128, 512, 2048
_MIN_NODES_PER_FORMULA = 16
_HASH_SAMPLING_STRIDE = 16  # formulas are counted among the hashes that it divides
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def find_first_like_nodes(dag: ExpressionGraph, nodes: Ints) -> Ints:
    """Return, for each of the increasing `nodes`, the index of the first with the same formula."""
    hashes = compute_formula_hashes(dag, nodes)[nodes]
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices[inverse]


def compute_formula_hashes(dag: ExpressionGraph, nodes: Ints) -> Ints:
    """Return a table with a hash of the formula of each of the increasing `nodes`, and else 0.

    Formulas are equal if they differ only in constants and in variables that have few uses. A
    collision affects only speed.
    """
    use_counts, hashes = np.zeros((2, len(dag) + 1), np.int64)
    for min_uses in _MIN_PARAMETER_USES:
        use_counts[:] = 0
        _hash_formulas(dag.table, nodes, len(nodes), min_uses, use_counts, hashes)
        sample = (values := hashes[nodes])[values % _HASH_SAMPLING_STRIDE == 0]
        if len(find_unique(sample)) * _HASH_SAMPLING_STRIDE * _MIN_NODES_PER_FORMULA <= len(nodes):
            break
    return np.asarray(hashes)


@native_function
def _hash_formulas(
    table: NodeTable, nodes: Ints, count: int, min_uses: int, use_counts: Ints, hashes: Ints
) -> int:
    add_use_counts(table, nodes, count, use_counts)
    for i in range(count):
        node = nodes[i]
        value = int(table.code[node])
        for k in range(table.start[node], table.start[node + 1]):
            operand = table.operands[k]
            if is_node(operand):
                is_parameter = use_counts[operand] >= min_uses
                value += operand + 1 if is_parameter else hashes[operand]
                value *= _HASH_MULTIPLIER
                value ^= value >> 29
        hashes[node] = value
    return 0
