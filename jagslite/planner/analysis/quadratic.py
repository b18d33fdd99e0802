"""Terms that are quadratic in some variables, expanded into products of two variables."""

from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    LinearForm,
    Terms,
    build_single_ref_rows,
    collect_linear_form,
    multiply_refs,
)
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import square
from jagslite.ir.refs import ONE, argsort_columns, find_unique
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Int32s, Ints, offset_pointer

_MAX_PRODUCT_COUNT = 40_000_000
_KEY_SIZE = 5  # two variables, the factor of each, and the factor of the term


class Quadratic(NamedTuple):
    """Term t is the weight and factor of `outer[t]`, times two rows of `linear`."""

    outer: LinearForm
    linear: LinearForm  # sorted by row
    sides: Ints  # (2, term): the two rows of `linear`


class Monomials(NamedTuple):
    form: LinearForm  # each entry has two variables, or one variable and ONE
    product_count: int  # before like products were merged
    linear_entry_count: int


def match_quadratic(terms: Terms, variables: Ints) -> Quadratic | None:
    """Return the terms that depend on `variables` as products of linear forms, if they are such."""
    dag = terms.dag
    active = dag.mark_descendants(variables)
    terms = terms.take(terms.intersect_mask(active))
    outer = collect_linear_form(dag, terms.assign_rows(np.zeros(len(terms), np.int64)), 1, active)
    if outer is None:
        return None
    outer = outer.take(outer.second != ONE)
    is_square = (outer.first == ONE) & (dag.code[outer.second] == square.code)
    squared = dag.get_operands(outer.second * is_square)
    sides = np.where(is_square, squared, [outer.first, outer.second])
    refs = find_unique(sides)
    linear = collect_linear_form(dag, build_single_ref_rows(refs), len(refs), active)
    if linear is None or (linear.first != ONE).any():
        return None
    if ((linear.second != ONE) & (dag.get_codes(linear.second) != op.VARIABLE)).any():
        return None
    return Quadratic(outer, linear.take(argsort_columns(linear.row)), refs.searchsorted(sides))


def expand_monomials(dag: ExpressionGraph, quadratic: Quadratic) -> Monomials | None:
    """Return the monomials of `quadratic` without its constant, or None if they are too many."""
    outer, linear, sides = quadratic
    row_lengths = np.bincount(linear.row, minlength=sides.max(initial=0) + 1)
    left, right = row_lengths[sides]
    product_count = int(np.where(sides[0] == sides[1], left * (left + 1) // 2, left * right).sum())
    if not 0 < product_count <= _MAX_PRODUCT_COUNT:
        return None
    row_starts = np.concatenate([[0], np.cumsum(row_lengths)])
    keys = np.empty((product_count + 1, _KEY_SIZE), np.int64)
    # Most products merge, so a small table, which stays in the cache, is tried first.
    for capacity in (product_count // 4 + 1000, product_count):
        buckets = np.zeros(2 << capacity.bit_length(), np.int32)
        table = _MonomialTable(buckets, len(buckets) - 1, keys, np.zeros(product_count))
        if (count := _accumulate_products(quadratic, len(outer.row), row_starts, table)) >= 0:
            break
    a, a_factor, b, b_factor, factor = keys[:count].T
    factor = multiply_refs(dag, factor, multiply_refs(dag, a_factor, b_factor))
    form = LinearForm(np.zeros(count, np.int64), table.weights[:count], factor, a, b)
    return Monomials(form, product_count, len(linear.row))


class _MonomialTable(NamedTuple):
    """An open-addressing hash table from keys to weights."""

    buckets: Int32s  # 1 + the index of a key, or 0 if empty
    bucket_mask: int
    keys: Ints
    weights: Floats


@native_function
def _accumulate_products(
    quadratic: Quadratic, term_count: int, row_starts: Ints, table: _MonomialTable
) -> int:
    """Add each product to `table`. Return the number of keys, or -1 if the table is too full."""
    outer, linear, sides = quadratic.outer, quadratic.linear, quadratic.sides
    count = 0
    for t in range(term_count):
        left, right = sides[t], sides[term_count + t]
        for i in range(row_starts[left], row_starts[left + 1]):
            # A square has each product twice, so only its lower triangle is visited.
            for j in range(row_starts[right], i + 1 if left == right else row_starts[right + 1]):
                a, b = (i, j) if linear.second[i] > linear.second[j] else (j, i)
                if linear.second[b] == ONE:  # ONE sorts after every node, so both are constants
                    continue
                if 2 * count > table.bucket_mask:
                    return -1
                key = offset_pointer(table.keys, _KEY_SIZE * count)
                key[0], key[1], key[2] = linear.second[a], linear.factor[a], linear.second[b]
                key[3], key[4] = linear.factor[b], outer.factor[t]
                bucket = 0
                for k in range(_KEY_SIZE):
                    bucket = (bucket + key[k]) * 0x2545F4914F6CDD1D
                    bucket ^= bucket >> 29
                index = -1
                while index < 0:
                    bucket = (bucket + 1) & table.bucket_mask
                    if table.buckets[bucket] == 0:
                        table.buckets[bucket] = count = count + 1
                    index = table.buckets[bucket] - 1
                    for k in range(_KEY_SIZE):
                        if index >= 0 and table.keys[_KEY_SIZE * index + k] != key[k]:
                            index = -1
                weight = outer.weight[t] * linear.weight[i] * linear.weight[j]
                table.weights[index] += 2 * weight if left == right and i != j else weight
    return count
