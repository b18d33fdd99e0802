"""Expansion of terms over the values of a random index: f(x[k]) = Σⱼ [k = j]·f(x[j]).

In the expanded form, the conjugacy of x is visible although k is unknown.
"""

import numpy as np

from jagslite.ir.algebra import Terms, gather_mask, multiply_refs
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES
from jagslite.ir.functions import equal, select_element
from jagslite.ir.refs import are_nodes, encode_constants
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Ints

_MAX_TERM_COUNT = 2_000_000  # after the expansion
_MAX_INDICES_PER_TERM = 2


def expand_random_indices(terms: Terms, variables: Ints) -> Terms:
    """Return equal terms in which no random index selects among descendants of `variables`.

    An index stays if its expansion would be too large.
    """
    dag = terms.dag
    for _ in range(_MAX_INDICES_PER_TERM):
        if not len(indices := _find_independent_indices(terms, variables)):
            break
        dependencies = dag.find_unique_dependencies(indices, terms.left, terms.right)
        is_indexed = dependencies >= 0
        indexed, term_indices = terms.take(is_indexed), dependencies[is_indexed]
        low, high = dag.get_bounds(indices)
        value_count = (high - low).max() + 1
        if not value_count * len(indexed) <= _MAX_TERM_COUNT:
            break
        if (dependencies == MULTIPLE_DEPENDENCIES).any():
            break
        terms = terms.drop(is_indexed)
        for step in range(int(value_count)):
            values = low + step
            factors = dag.substitute(indexed.refs, indices, encode_constants(values)).reshape(2, -1)
            indicators = equal(Expr(dag, indices), values).refs[term_indices]
            case = Terms(dag, indexed.weight, indicators, multiply_refs(dag, *factors))
            terms += case.take((values <= high)[term_indices]).flatten()
    return terms


def _find_independent_indices(terms: Terms, variables: Ints) -> Ints:
    """Return random indices into descendants of `variables`, no two of which share a term."""
    dag = terms.dag
    selections = find_nonzero(dag.code[: len(dag)] == select_element.code)
    if not len(selections):
        return selections
    active = dag.mark_descendants(variables)
    is_used = dag.mark_ancestors(terms.refs)[selections]
    selections = selections[is_used & gather_mask(active, dag.get_operands(selections))]
    indices = np.unique(dag.get_operands(selections, 1))
    indices = indices[are_nodes(indices) & ~gather_mask(active, indices)]
    if not len(indices):
        return indices
    return indices[terms.find_independent_set(indices, np.arange(len(indices), 0, -1))]
