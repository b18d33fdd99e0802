"""The factorisation of an array of products into numbers, one common scalar and the rest."""

import functools
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import multiply_refs
from jagslite.ir.expr import Expr
from jagslite.ir.refs import ONE, are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Ints

_MAX_FACTOR_COUNT = 12


class ProductFactors(NamedTuple):
    """Element k is `weights[k]`·`scalar` times the nodes in `varying[k]`, which ONE pads."""

    weights: Floats
    scalar: Expr  # of shape (1,)
    varying: Ints


def split_products(x: Expr) -> ProductFactors:
    """Return the factors of the vector `x`, however its products are nested."""
    dag, weights, columns = x.dag, np.ones(x.shape), [x.refs]
    index = 0
    while index < len(columns):
        column = columns[index]
        is_node = are_nodes(column)
        weights *= np.where(is_node, 1.0, decode_constants(column))
        nodes = column * is_node
        is_product = is_node & (dag.code[nodes] == op.SUM) & (dag.count_operands(nodes) == 2)
        columns[index] = np.where(is_node, column, ONE)
        if is_product.any() and len(columns) < _MAX_FACTOR_COUNT:
            columns[index][is_product] = dag.get_operands(nodes[is_product], 1)
            columns.append(np.full(len(column), ONE))
            columns[-1][is_product] = dag.get_operands(nodes[is_product], 0)
        else:
            index += 1
    factors, common = np.column_stack(columns), [np.array([ONE])]
    rows = np.flatnonzero(weights)
    factors[weights == 0] = ONE
    for node in factors[rows[:1]].ravel().tolist():
        is_equal = factors[rows] == node
        if node != ONE and is_equal.any(axis=1).all():
            factors[rows, is_equal.argmax(axis=1)] = ONE
            common.append(np.array([node]))
    factors.sort(axis=1)  # ONE sorts after every node
    scalar = functools.reduce(functools.partial(multiply_refs, dag), common)
    return ProductFactors(weights, Expr(dag, scalar), factors[:, (factors != ONE).any(axis=0)])
