"""N(Q⁻¹h, Q⁻¹) as scalar nodes of the graph, if Q has a shallow elimination tree.

With h as a last row of Q, the factorisation Q = LDLᵀ and the draw x from standard normal z are
    Aᵢⱼ = Qᵢⱼ + Σₖ Mⱼₖ·Aᵢₖ,    Dⱼ = Aⱼⱼ,    Mᵢⱼ = −Lᵢⱼ = −Aᵢⱼ/Dⱼ,
    xⱼ = Aₕⱼ/Dⱼ + zⱼ/√Dⱼ + Σᵢ Mᵢⱼ·xᵢ.
Columns of equal height in the tree are independent, so each height is one batch of vector
instructions (level scheduling; Anderson and Saad 1989). Equal expressions are one node, so groups
of random effects with the same design share their part of the factor.
"""

from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import sum_by_row
from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import sqrt
from jagslite.ir.refs import ONE, encode_constants
from jagslite.ir.small_arrays import fill_array, find_nonzero
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.numerics.sparse_cholesky import CholeskyPattern


@primitive(op.ARRAY | op.RANDOM)
def _draw_standard_normals(rng: np.random.Generator, result: Floats, _: Floats) -> None:
    for j in range(len(result)):
        result[j] = draw_standard_normal(rng)


def compute_heights(pattern: CholeskyPattern, max_level_count: int) -> Ints | None:
    """Return each column's height in the elimination tree, or None if there are too many levels."""
    rows, columns = pattern.get_coordinates()
    rows, columns = rows[rows > columns], columns[rows > columns]
    heights = np.zeros(pattern.size, np.int64)
    for height in range(max_level_count):
        ancestors = rows[heights[columns] == height]
        if not len(ancestors):
            return heights
        heights[ancestors] = height + 1
    return None


class UnrolledFactor:
    """The factor of Q. `entries` holds Q, numbered as in `pattern`, and then h."""

    def __init__(self, pattern: CholeskyPattern, entries: Expr, heights: Ints) -> None:
        dag, (rows, columns) = entries.dag, pattern.get_coordinates()
        diagonal, below = find_nonzero(rows == columns), find_nonzero(rows > columns)
        targets, multiplier_indices, source_indices = _list_updates(pattern, diagonal, below)
        entry_heights = np.concatenate([heights[columns], heights])
        a, m = entries.refs.copy(), fill_array(len(rows), ONE)
        inverse_pivots = fill_array(pattern.size, ONE)
        self._levels: list[_Level] = []
        for height in range(int(heights.max()) + 1):
            if height:
                selected = find_nonzero(entry_heights == height)
                is_used = entry_heights[targets] == height
                sums, multipliers, factors = _extract_common_factors(
                    dag,
                    selected.searchsorted(targets[is_used]),
                    m[multiplier_indices[is_used]],
                    a[source_indices[is_used]],
                )
                a[selected] = sum_by_row(
                    dag,
                    np.concatenate([np.arange(len(selected)), sums]),
                    np.concatenate([fill_array(len(selected), ONE), multipliers]),
                    np.concatenate([a[selected], factors]),
                    len(selected),
                ).refs
            current = find_nonzero(heights == height)
            inverse_pivots[current] = reciprocal(Expr(dag, a[diagonal[current]])).refs
            if len(used := below[entry_heights[below] == height]):
                m[used] = (-Expr(dag, a[used]) * Expr(dag, inverse_pivots[columns[used]])).refs
            positions = current.searchsorted(columns[used])
            self._levels.append(_Level(current, positions, rows[used], m[used]))
        self._heights, self._shifts = heights, a[len(rows) :]
        self.inverse_pivots = Expr(dag, inverse_pivots)

    def build_mean(self) -> Expr:
        """Return Q⁻¹h."""
        return self._substitute_back([(self.inverse_pivots.refs, self._shifts)])

    def build_draw(self) -> Expr:
        """Return x."""
        scales, heights = sqrt(self.inverse_pivots), self._heights
        stream_id = scales.dag.allocate_stream_ids(1)[0]
        noise = _draw_standard_normals(stream_id, scales.wrap_operand(0.0), shape=heights.shape)
        z = noise.refs[heights.argsort(kind="stable").argsort()]  # contiguous within each level
        return self._substitute_back([(self.inverse_pivots.refs, self._shifts), (scales.refs, z)])

    def _substitute_back(self, products: list[tuple[Ints, Ints]]) -> Expr:
        """Return x such that xⱼ = Σᵢ Mᵢⱼ·xᵢ plus element j of each of `products`."""
        dag, x = self.inverse_pivots.dag, fill_array(len(self._heights), ONE)
        for columns, positions, rows, multipliers in reversed(self._levels):
            x[columns] = sum_by_row(
                dag,
                np.concatenate([*[np.arange(len(columns))] * len(products), positions]),
                np.concatenate([*(left[columns] for left, _ in products), multipliers]),
                np.concatenate([*(right[columns] for _, right in products), x[rows]]),
                len(columns),
            ).refs
        return Expr(dag, x)


class _Level(NamedTuple):
    """The columns of one height, and their entries below the diagonal."""

    columns: Ints
    positions: Ints  # of each entry's column, in `columns`
    rows: Ints
    multipliers: Ints  # M


def _list_updates(pattern: CholeskyPattern, diagonal: Ints, below: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the entry indices of Aᵢⱼ, Mⱼₖ and Aᵢₖ for each product, where row i may be h."""
    (rows, columns), entry_count = pattern.get_coordinates(), pattern.entry_count
    counts = np.append(diagonal[1:], entry_count)[columns[below]] - below
    multipliers = np.repeat(below, counts)
    sources = (
        multipliers + np.arange(len(multipliers)) - np.repeat(counts.cumsum() - counts, counts)
    )
    targets = pattern.find_entries(rows[sources], rows[multipliers])
    return (
        np.concatenate([targets, entry_count + rows[below]]),
        np.concatenate([multipliers, below]),
        np.concatenate([sources, entry_count + columns[below]]),
    )


def _extract_common_factors(
    dag: ExpressionGraph, rows: Ints, left: Ints, right: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the products `left`·`right` of each row, with Σ m·aₖ rewritten as m·Σ aₖ."""
    products = np.array([rows, left, right])[:, np.lexsort((right, left, rows))]
    is_changed = np.ones(products.shape, bool)
    is_changed[:, 1:] = products[:, 1:] != products[:, :-1]
    is_new_sum, starts = is_changed[0] | is_changed[1], np.flatnonzero(is_changed.any(axis=0))
    sums = is_new_sum.cumsum() - 1
    counts = encode_constants(np.append(starts[1:], len(rows)) - starts)
    inner = sum_by_row(dag, sums[starts], counts, products[2, starts], int(sums[-1]) + 1)
    return products[0, is_new_sum], products[1, is_new_sum], inner.refs
