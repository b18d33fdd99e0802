"""Sum discrete nodes out of a batch of units with one structure, by variable elimination.

    log Σ_z exp Σ_t term_t(z)

is built as an expression, one node of z at a time (Zhang and Poole, 1994). For a Markov sequence
this is the forward algorithm. Equal partial sums are one node of the graph, so units with equal
data, and sums that differ by one term, share their work.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive, stack
from jagslite.ir.functions import simplify_logs
from jagslite.ir.refs import NEGATIVE_INFINITY, ZERO, encode_constants
from jagslite.jit import vector_math
from jagslite.jit.pointers import Floats, Ints, Mask

Scopes = tuple[tuple[int, ...], ...]
MAX_TABLE_SIZE = 1024


class EliminationPlan(NamedTuple):
    order: tuple[int, ...]
    # No term reads two nodes of one colour, so one substitution sets all the nodes of a colour.
    colors: tuple[int, ...]


@primitive(op.ARRAY)
def _log_sum_exp(result: Floats, terms: Floats) -> None:
    """Compute log Σ exp(terms), in which NaN, like -inf, is an impossible value."""
    largest, total = -math.inf, 0.0
    for i in range(len(terms)):
        largest = terms[i] if terms[i] > largest else largest
    for i in range(len(terms)):
        if terms[i] > largest - 40.0:
            total += 1.0 if terms[i] == largest else vector_math.exp(terms[i] - largest)
    result[0] = largest + math.log(total) if total > 1.0 else largest


@functools.lru_cache(maxsize=256)
def plan_elimination(sizes: tuple[int, ...], scopes: Scopes) -> EliminationPlan | None:
    """Return a greedy order for nodes with `sizes` values, or None if a table is too large."""
    neighbors = [{node} for node in range(len(sizes))]
    for scope in set(scopes):
        for node in scope:
            neighbors[node].update(scope)
    colors: list[int] = []
    for node, adjacent in enumerate(neighbors):
        used = {colors[other] for other in adjacent if other < node}
        colors.append(min(set(range(len(used) + 1)) - used))
    if math.prod(_get_color_sizes(sizes, colors)) > MAX_TABLE_SIZE:
        return None

    def compute_table_size(node: int) -> int:
        return math.prod(sizes[other] for other in neighbors[node])

    order, costs = [], {node: compute_table_size(node) for node in range(len(sizes))}
    while costs:
        node = min(costs, key=costs.__getitem__)
        if costs.pop(node) > MAX_TABLE_SIZE:
            return None
        order.append(node)
        for other in neighbors[node] - {node}:
            neighbors[other] = (neighbors[other] | neighbors[node]) - {node}
            costs[other] = compute_table_size(other)
    return EliminationPlan(tuple(order), tuple(colors))


def _get_color_sizes(sizes: tuple[int, ...], colors: list[int] | tuple[int, ...]) -> list[int]:
    pairs = list(zip(sizes, colors, strict=True))
    return [max(size for size, c in pairs if c == color) for color in sorted(set(colors))]


def sum_out_nodes(
    terms: Expr,
    variables: Ints,
    limits: tuple[Floats, Floats],
    scopes: Scopes,
    plan: EliminationPlan,
    row_units: Ints,
    is_included: Mask,
) -> Expr:
    """Return, for each row, the log of the sum over its unit's `variables`.

    `terms` is (unit, term). `variables` and their inclusive `limits` are (unit, node). Row r has
    the terms `is_included[r]` of the unit `row_units[r]`.
    """
    dag, (low, high) = terms.dag, limits
    sizes = tuple((high - low + 1).max(axis=0).astype(int).tolist())
    shape, colors = _get_color_sizes(sizes, plan.colors), list(plan.colors)
    first_new_node, refs = len(dag), np.empty((*terms.shape, *shape), np.int64)
    for offsets in np.ndindex(*shape):
        values = encode_constants(np.minimum(low + np.array(offsets)[colors], high))
        refs[:, :, *offsets] = dag.substitute(terms.refs, variables.ravel(), values.ravel())
    refs = simplify_logs(Expr(dag, refs), first_new_node).refs

    # A table has an axis for the rows, and then one for each node in its scope.
    tables: list[tuple[tuple[int, ...], Ints]] = []
    for term, scope in enumerate(scopes):
        index: list[int | Ints] = [0] * len(shape)
        for node, grid in zip(scope, np.ix_(*(range(sizes[node]) for node in scope)), strict=True):
            index[colors[node]] = grid
        table = refs[:, term][:, *index][row_units]
        table[~is_included[:, term]] = ZERO
        tables.append((scope, table))
    for node in plan.order:
        is_padding = np.arange(sizes[node]) > (high - low)[row_units, node, None]
        if is_padding.any():
            tables.append(((node,), np.where(is_padding, NEGATIVE_INFINITY, ZERO)))
        selected = [pair for pair in tables if node in pair[0]]
        tables = [pair for pair in tables if node not in pair[0]]
        union = sorted({other for scope, _ in selected for other in scope})
        aligned = [
            Expr(dag, table.reshape(-1, *(sizes[n] if n in scope else 1 for n in union)))
            for scope, table in selected
        ]
        summands = np.moveaxis(stack(aligned).sum().refs, 1 + union.index(node), -1)
        union.remove(node)
        tables.append((tuple(union), _log_sum_exp(Expr(dag, summands).pack_vector()).refs))
    return stack([Expr(dag, table) for _, table in tables]).sum()
