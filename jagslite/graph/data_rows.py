"""References that read all rows of a data array in order, which need no copy of it."""

import numpy as np

from jagslite.graph.arrays import IterationSpace, find_references
from jagslite.graph.expressions import Evaluator
from jagslite.ir.expr import Expr
from jagslite.ir.small_arrays import has_all
from jagslite.jit.pointers import Floats
from jagslite.language import tree
from jagslite.library.matrix_products import build_row_products


def selects_all_rows(
    evaluator: Evaluator, index: tree.Expression | None, space: IterationSpace, row_count: int
) -> bool:
    """Return whether `index` selects row i in iteration i or, outside loops, every row."""
    if not space.counters:
        return _find_index_range(evaluator, index, space, row_count) == range(row_count)
    if not isinstance(index, tree.Reference) or index.indices or len(space) != row_count:
        return False
    counter = space.counters.get(index.name)
    if counter is None or counter[0] != 1 or counter[-1] != row_count:
        return False
    evaluator.index_names.add(index.name)
    return has_all(counter[1:] > counter[:-1])


def find_data_rows(
    evaluator: Evaluator, expression: tree.Expression, space: IterationSpace
) -> Floats | None:
    """Return a (row, column) view of the data, if `expression` reads all its rows in order.

    The rows are those of `selects_all_rows`. The values may be missing.
    """
    if not isinstance(expression, tree.Reference) or expression.name in space.counters:
        return None
    array = evaluator.scope.resolve_array(expression)
    row_index, *column_indices = expression.indices or (None,) * len(array.shape)
    rank = len(array.shape)
    if array.relation is not None or array.data is None or rank > 2:
        return None
    if len(column_indices) != rank - 1:
        return None
    if not selects_all_rows(evaluator, row_index, space, array.shape[0]):
        return None
    matrix = array.data.reshape(array.shape[0], -1)
    columns = _find_index_range(evaluator, (*column_indices, None)[0], space, matrix.shape[1])
    if not columns:
        return None
    evaluator.entirely_read_names.add(array.name)
    return matrix[:, columns.start : columns.stop]


def _find_index_range(
    evaluator: Evaluator, index: tree.Expression | None, space: IterationSpace, extent: int
) -> range | None:
    """Return the indices, from 0, of a fixed number or range `index` within `extent`."""
    if index is None:
        return range(extent)
    if any(reference.name in space.counters for reference in find_references(index)):
        return None
    is_range = isinstance(index, tree.Call) and index.name == ":"
    ends = index.arguments if isinstance(index, tree.Call) and is_range else (index, index)
    first, last = (evaluator.evaluate_expression(end, space).values for end in ends)
    if not (first.size == last.size == 1 and 1 <= first.item() <= last.item() <= extent):
        return None
    is_integer = first.item() % 1 == last.item() % 1 == 0
    return range(int(first.item()) - 1, int(last.item())) if is_integer else None


def multiply_data_rows(evaluator: Evaluator, call: tree.Call, space: IterationSpace) -> Expr | None:
    """Return the product `call` of all rows of a data matrix, for which it makes no refs."""
    if not space.counters and call.name != "%*%":
        return None
    orders = [call.arguments, call.arguments[::-1]] if space.counters else [call.arguments]
    for matrix, vector in orders:
        values = find_data_rows(evaluator, matrix, space)
        if values is not None and not np.isnan(values.min()):
            rows = build_row_products(values, evaluator.evaluate_expression(vector, space))
            return rows if rows is None or space.counters else rows[None]
    return None
