"""Full conditionals of discrete variables: p(x = k | rest) = exp(ℓₖ) / Σⱼ exp(ℓⱼ)."""

import math

import numpy as np

from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.refs import NEGATIVE_INFINITY, encode_constants
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints


def build_log_weights(terms: Terms, variables: Ints) -> Expr:
    """Return ℓ with shape (variable, value), counting values from each variable's lower bound.

    No element of `terms` may depend on two of `variables`.
    """
    dag = terms.dag
    dependent_terms, variable_index = terms.group_by_dependency(variables)
    conditional = dependent_terms.build_sum(variable_index, len(variables)).refs
    low, high = dag.low[variables], dag.high[variables]
    columns = []
    for offset in range(int((high - low).max()) + 1):
        values = encode_constants(np.minimum(low + offset, high))
        log_weights = dag.substitute(conditional, variables, values)
        columns.append(np.where(low + offset <= high, log_weights, NEGATIVE_INFINITY))
    return Expr(dag, np.stack(columns, axis=1))


@jit_helper
def draw_categorical(rng: np.random.Generator, log_weights: Floats, count: int) -> int:
    """Draw a zero-based index by inverting the cumulative sum of exp(`log_weights`).

    An index whose log weight is not finite has probability 0. Returns -1 if all are such.
    """
    if count == 2 and math.isfinite(log_weights[1] - log_weights[0]):
        return int(rng.random() * (1.0 + math.exp(log_weights[1] - log_weights[0])) >= 1.0)
    maximum, total, index = -math.inf, 0.0, -1
    for k in range(count):
        maximum = log_weights[k] if maximum < log_weights[k] < math.inf else maximum
    for k in range(count):
        total += vector_math.exp(log_weights[k] - maximum) if log_weights[k] <= maximum else 0.0
    remainder = rng.random() * total
    for k in range(count):
        if -math.inf < log_weights[k] <= maximum:
            index = k
            remainder -= vector_math.exp(log_weights[k] - maximum)
            if remainder < 0.0:
                break
    return index
