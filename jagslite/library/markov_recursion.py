"""The forward-backward recursion of a hidden Markov model (Baum, Petrie, Soules and Weiss 1970).

States s₁, …, s_T with K values each have the weight exp(Σₜ eₜ(sₜ) + Σₜ Aₜ(sₜ₋₁, sₜ)). The log of
the sum of all weights is log Σⱼ exp(α_T(j)), where
    α₁(j) = e₁(j),    αₜ(j) = eₜ(j) + log Σᵢ exp(αₜ₋₁(i) + Aₜ(i, j)).
Given sₜ = j, sₜ₋₁ = i has the probability Bₜ(i | j) ∝ exp(αₜ₋₁(i) + Aₜ(i, j)). Drawing backwards
from B gives exact draws of the states (Chib 1996). Propagating through B gives their marginal
probabilities, which are the derivatives with respect to e and A.

The operands are `emissions` e as (value, t), the distinct `transitions` A as (i, j, matrix), and
`matrix_indices`, of which element t − 1 selects Aₜ. A log weight of NaN or +inf counts as −inf.
The recursion runs on scaled probabilities. If a state's probability could underflow, it is repeated
on the log scale, as later data may favour that state.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import primitive
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, cast_to_floats, offset_pointer

_FLOOR = 1e-300  # of a possible state's weight, so that only an impossible state has weight 0
_MIN_PROBABILITY = 1e-100  # the floor changes no sum above this
_HEADER_LENGTH = 2  # the log of the sum, and whether the tables are on the log scale


class _Tables(NamedTuple):
    """The sizes, and pointers into the result of `filter_states`."""

    length: int
    value_count: int
    matrix_count: int
    header: Floats
    filtered: Floats  # exp(αₜ(j)) as (t, j), scaled to sum to 1 for each t
    predicted: Floats  # Σᵢ filtered(t − 1, i) · factors(i, j), as (t, j)
    factors: Floats  # exp(A) as (matrix, i, j), each matrix scaled by its maximum


def count_result_values(length: int, value_count: int, matrix_count: int) -> int:
    """Return the width of the result of `filter_states`, whose first value is the log sum."""
    return _HEADER_LENGTH + value_count * (2 * length + value_count * matrix_count)


@jit_helper(forceinline=True)
def _get_tables(result: Floats, emissions: Floats, transitions: Floats, indices: Floats) -> _Tables:
    length, header = len(indices) + 1, cast_to_floats(result.ctypes.data)
    value_count, filtered = len(emissions) // length, offset_pointer(header, _HEADER_LENGTH)
    predicted = offset_pointer(filtered, len(emissions))
    matrix_count, factors = (
        len(transitions) // value_count**2,
        offset_pointer(predicted, len(emissions)),
    )
    return _Tables(length, value_count, matrix_count, header, filtered, predicted, factors)


@jit_helper(forceinline=True)
def _load_rows(source: Floats, row_count: int, rows: Floats, is_scaled: bool) -> Floats:
    """Transpose `source` (column, row) into `rows`, with invalid values as −inf.

    If `is_scaled`, write exp(value − the maximum of its row). Returns the maxima.
    """
    column_count, maxima = len(source) // row_count, np.full(row_count, -math.inf)
    for k in range(column_count):
        for t in range(row_count):
            value = source[k * row_count + t]
            maxima[t] = value if maxima[t] < value < math.inf else maxima[t]
    for t in range(row_count):
        shift = maxima[t] if is_scaled else 0.0
        for k in range(column_count):
            value = source[k * row_count + t]
            rows[t * column_count + k] = value - shift if abs(value) < math.inf else -math.inf
    for k in range(len(source) if is_scaled else 0):
        rows[k] = vector_math.exp(rows[k])
    return maxima


@jit_helper(forceinline=True)
def _is_reachable(tables: _Tables, t: int, factors: Floats, j: int) -> bool:
    size, is_reachable = tables.value_count, False
    for i in range(size):
        is_reachable |= min(tables.filtered[(t - 1) * size + i], factors[i * size + j]) > 0.0
    return is_reachable


@jit_helper
def _filter_scaled(
    tables: _Tables, emissions: Floats, transitions: Floats, indices: Floats
) -> float:
    """Fill the tables and return the log sum, or NaN if a probability is too small."""
    size, filtered, predicted = tables.value_count, tables.filtered, tables.predicted
    emission_shifts = _load_rows(emissions, tables.length, filtered, True)
    transition_shifts = _load_rows(transitions, tables.matrix_count, tables.factors, True)
    log_total, product = 0.0, 1.0
    for t in range(tables.length):
        matrix, total = int(indices[max(t - 1, 0)]), 0.0
        factors = offset_pointer(tables.factors, matrix * size * size)
        for j in range(size):
            prior = 0.0 if t else 1.0
            for i in range(size if t else 0):
                prior += filtered[(t - 1) * size + i] * factors[i * size + j]
            emission = filtered[t * size + j]
            if prior < _MIN_PROBABILITY and emission > 0.0 and _is_reachable(tables, t, factors, j):
                return math.nan
            weight = max(prior * emission, _FLOOR) if prior > 0.0 and emission > 0.0 else 0.0
            predicted[t * size + j], filtered[t * size + j] = prior, weight
            total += weight
        if total < _MIN_PROBABILITY:
            return math.nan
        inverse = 1.0 / total
        for j in range(size):
            filtered[t * size + j] *= inverse
        log_total += emission_shifts[t] + (transition_shifts[matrix] if t else 0.0)
        product *= total
        if not _MIN_PROBABILITY < product < 1 / _MIN_PROBABILITY:
            log_total, product = log_total + math.log(product), 1.0
    return log_total + math.log(product)


@jit_helper(forceinline=True)
def _add_logs(a: float, b: float) -> float:
    larger, smaller = max(a, b), min(a, b)
    return larger + vector_math.softplus(smaller - larger) if smaller > -math.inf else larger


@jit_helper
def _filter_logs(tables: _Tables, emissions: Floats, transitions: Floats, indices: Floats) -> float:
    """Fill the tables with logarithms and return the log sum."""
    size, filtered, log_total = tables.value_count, tables.filtered, 0.0
    _load_rows(emissions, tables.length, filtered, False)
    _load_rows(transitions, tables.matrix_count, tables.factors, False)
    for t in range(tables.length):
        factors = offset_pointer(tables.factors, int(indices[max(t - 1, 0)]) * size * size)
        total = -math.inf
        for j in range(size):
            prior = -math.inf if t else 0.0
            for i in range(size if t else 0):
                prior = _add_logs(prior, filtered[(t - 1) * size + i] + factors[i * size + j])
            tables.predicted[t * size + j] = prior
            filtered[t * size + j] += prior
            total = _add_logs(total, filtered[t * size + j])
        if total == -math.inf:
            return total
        for j in range(size):
            filtered[t * size + j] -= total
        log_total += total
    return log_total


@jit_helper(forceinline=True)
def _get_final_probability(tables: _Tables, j: int) -> float:
    value: float = tables.filtered[(tables.length - 1) * tables.value_count + j]
    return vector_math.exp(value) if tables.header[1] else value


@jit_helper(forceinline=True)
def _compute_backward_probability(tables: _Tables, t: int, matrix: int, i: int, j: int) -> float:
    """Return Bₜ(i | j) for zero-based `t`, where state j is possible."""
    size = tables.value_count
    previous, factor = (
        tables.filtered[(t - 1) * size + i],
        tables.factors[(matrix * size + i) * size + j],
    )
    if tables.header[1]:
        return vector_math.exp(previous + factor - tables.predicted[t * size + j])
    probability: float = previous * factor / tables.predicted[t * size + j]
    return probability


def _reverse_filter_states(
    y: Floats,
    emissions: Floats,
    transitions: Floats,
    matrix_indices: Floats,
    dy: Floats,
    demissions: Floats,
    dtransitions: Floats,
    _: Floats,
) -> None:
    if not math.isfinite(y[0]):
        return
    tables = _get_tables(y, emissions, transitions, matrix_indices)
    size, marginals = tables.value_count, np.zeros(len(emissions))
    for j in range(size):
        marginals[(tables.length - 1) * size + j] = dy[0] * _get_final_probability(tables, j)
    for t in range(tables.length - 1, -1, -1):
        matrix = int(matrix_indices[max(t - 1, 0)])
        for j in range(size):
            marginal = marginals[t * size + j]
            demissions[j * tables.length + t] += marginal
            for i in range(size if t and marginal != 0.0 else 0):
                joint = marginal * _compute_backward_probability(tables, t, matrix, i, j)
                marginals[(t - 1) * size + i] += joint
                dtransitions[(i * size + j) * tables.matrix_count + matrix] += joint


@primitive(op.ARRAY, reverse=_reverse_filter_states)
def filter_states(
    result: Floats, emissions: Floats, transitions: Floats, matrix_indices: Floats
) -> None:
    """Compute the log sum over all sequences of states, and the tables for the backward pass."""
    tables = _get_tables(result, emissions, transitions, matrix_indices)
    result[0], result[1] = _filter_scaled(tables, emissions, transitions, matrix_indices), 0.0
    if math.isnan(result[0]):
        result[0], result[1] = _filter_logs(tables, emissions, transitions, matrix_indices), 1.0


@primitive(op.ARRAY | op.RANDOM | op.INTEGER)
def draw_states(
    rng: np.random.Generator,
    result: Floats,
    filter_result: Floats,
    emissions: Floats,
    transitions: Floats,
    matrix_indices: Floats,
) -> None:
    """Draw zero-based states backwards, given the result of `filter_states`."""
    tables, state = _get_tables(filter_result, emissions, transitions, matrix_indices), 0
    is_possible = math.isfinite(filter_result[0])
    for t in range(tables.length - 1, -1, -1):
        remainder, following = rng.random(), state
        for i in range(tables.value_count if is_possible else 0):
            if t == tables.length - 1:
                probability = _get_final_probability(tables, i)
            else:
                matrix = int(matrix_indices[t])
                probability = _compute_backward_probability(tables, t + 1, matrix, i, following)
            state = i if probability > 0.0 else state
            remainder -= probability
            if remainder < 0.0:
                break
        result[t] = state if is_possible else math.nan
