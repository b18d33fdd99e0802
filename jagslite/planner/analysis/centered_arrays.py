"""Arrays that the data read only through differences, such as x − mean(x).

Adding t to every element of such an array changes only its prior. A node's slope is its derivative
with respect to t if that is constant, and NaN otherwise. A slope of 0 shows an unchanged node.
"""

import math
from collections.abc import Iterator

import numpy as np

from jagslite.density.checks.node_densities import collect_parent_refs
from jagslite.graph.joint import Joint
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.node_table import NODE_COUNT, NodeTable
from jagslite.ir.refs import ONE, decode_constant, is_node
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.planner.analysis.invariances import Shear

_MIN_ARRAY_SIZE = 3
_SCREENED_SUM_COUNT = 2000  # suffice to recognise the rows of a regression
_RELATIVE_TOLERANCE = 1e-12  # of a sum of slopes that counts as 0


def iterate_common_shifts(joint: Joint, is_movable: Mask) -> Iterator[tuple[Shear, Ints]]:
    """Yield the shift of each such array, and the descendants that it leaves unchanged."""
    dag = joint.dag
    lengths = np.diff(dag.start[: len(dag) + 1]) // 2
    for array in dict.fromkeys(factor.array for factor in joint.latent):
        x = array.refs.ravel()
        if len(x) < _MIN_ARRAY_SIZE or not gather_mask(is_movable, x).all():
            continue
        # The mean is a sum with a product for each element, and perhaps a constant. There is one
        # such sum, or one for each element, whereas coefficients have one for each row.
        sums = np.flatnonzero((lengths == len(x)) | (lengths == len(x) + 1))
        if len(sums) > _SCREENED_SUM_COUNT and (
            _count_complete_sums(dag, sums[:_SCREENED_SUM_COUNT], x) > len(x) + 1
        ):
            continue
        if not 0 < _count_complete_sums(dag, sums, x) <= len(x) + 1:
            continue
        slopes = np.zeros(len(dag) + 1)
        slopes[x] = 1
        _propagate_slopes(dag.table, slopes)
        if not gather_mask(slopes != 0, collect_parent_refs(joint.observed + joint.censored)).any():
            unchanged = np.flatnonzero(dag.mark_descendants(x) & (slopes == 0))
            yield Shear(x, np.ones(len(x)), np.full(len(x), ONE)), unchanged


def _count_complete_sums(dag: ExpressionGraph, sums: Ints, x: Ints) -> int:
    """Return how many of `sums` have an operand for each of the nodes `x`."""
    users, operands = dag.list_operands(sums)
    counts = np.bincount(users[gather_mask(dag.build_mask(x), operands)])
    return int(np.count_nonzero(counts >= len(x)))


@native_function
def _propagate_slopes(table: NodeTable, slopes: Floats) -> int:
    for node in range(table.sizes[NODE_COUNT]):
        if table.code[node] == op.VARIABLE:
            continue
        start, total, magnitude = table.start[node], 0.0, 0.0
        for k in range(start, table.start[node + 1]):
            slope = slopes[table.operands[k]] if is_node(table.operands[k]) else 0.0
            if slope != 0.0:
                weight = math.nan
                if table.code[node] == op.SUM:
                    partner = table.operands[start + ((k - start) ^ 1)]
                    weight = math.nan if is_node(partner) else decode_constant(partner)
                total, magnitude = total + weight * slope, magnitude + abs(weight * slope)
        slopes[node] = 0.0 if abs(total) <= _RELATIVE_TOLERANCE * magnitude else total
    return 0
