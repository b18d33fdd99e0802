"""Compiled, collapsed Gibbs updates of clusters of correlated variables.

The coefficients of a cluster are integrated out, given all the others. With m of its variables
included there are m + 1 slots, of which one is empty. A move empties a uniformly chosen slot, which
leaves a set γ of k variables, and refills it with probabilities proportional to
    π(γ)/(k + 1) for no variable,    π(γ ∪ j)/(k + 2) for variable j.
This is a Gibbs step on the pair (set, slot). It adds, deletes or swaps a variable.

Let Z(γ) = π(γ) + Σⱼ π(γ ∪ j). The sum of π(γ ∪ j)/Z(γ) over all m + 1 slots has the inclusion
probability of j as its expectation, and a far smaller variance than the indicator of j.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_function, jit_helper
from jagslite.mcmc.spike_slab_state import draw_flip
from jagslite.numerics.vector_operations import add_scaled, dot
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.single_site import (
    Prior,
    State,
    add_component,
    compute_derivatives,
    get_prior,
    update_covariates,
    update_logistic_weights,
    update_tracked_variables,
)

DRAWS_PER_ITERATION = 8  # of the indicators of a cluster: one for each bit of a mask
_MIN_RELATIVE_CURVATURE = 1e-13  # below this, a curvature is rounding error

# These helpers allocate nothing, and reference counts of their many arrays would dominate the time.
_view_helper = jit_helper(_nrt=False)


class Clusters(NamedTuple):
    """The variables that every iteration updates: the clusters, then the single variables."""

    variables: Matrix
    columns: Floats
    starts: Matrix  # of each cluster in `variables`, and of the single variables
    move_counts: Matrix  # per round
    round_counts: Matrix  # divisors of `DRAWS_PER_ITERATION`
    gram: Floats  # each cluster's cross products over the data rows, one matrix after another
    is_cached: Matrix  # whether a variable's row of `gram` is up to date
    workspace: Floats


class _Regression(NamedTuple):
    """The regression on the included variables of a cluster, which are in the first m slots."""

    slots: Matrix  # the index of each slot's variable in the cluster
    mean: Floats  # of the slots' coefficients
    covariance: Floats
    projections: Floats  # the coefficients of each variable's regression on the slots
    score: Floats  # of each variable, with the slots' coefficients integrated out
    curvature: Floats
    min_curvature: Floats
    logodds: Floats  # prior
    precision: Floats
    odds: Floats  # this and the next two are the outputs of `_evaluate_slot`
    slot_mean: Floats
    slot_variance: Floats


class _Gram(NamedTuple):
    columns: Floats
    cache: Floats
    is_cached: Matrix
    weights: Floats
    weighted: Floats  # a buffer for the data rows of one column
    row: Floats  # the output of `_compute_gram_row`


def allocate_clusters(
    variables: Matrix, columns: Floats, sizes: Matrix, move_counts: Matrix, round_counts: Matrix
) -> Clusters:
    """Return clusters of `sizes` consecutive `variables`, followed by the remaining variables."""
    max_size = sizes.max(initial=0)
    return Clusters(
        variables,
        columns,
        np.append(0, np.cumsum(sizes)),
        move_counts,
        round_counts,
        gram=np.empty(sizes @ sizes),
        is_cached=np.zeros(len(variables), bool),
        workspace=np.empty(max_size * (2 * max_size + 10)),
    )


@jit_function
def update_clusters(
    state: State,
    prior: Prior,
    clusters: Clusters,
    covariates: Floats,
    y: Floats,
    is_logistic: bool,
    table: Floats,
    masks: Matrix,
    rng: np.random.Generator,
) -> None:
    """Update the weights, v and all `clusters.variables`, and add their conditionals to `table`.

    Bit r of `masks[j]` is set to indicator draw r of each variable j of a cluster.
    """
    if is_logistic:
        update_logistic_weights(state, y, rng)
        clusters.is_cached[:] = False
    update_covariates(state, covariates, rng)
    gram_start, weighted = 0, np.empty(len(y))
    for index in range(len(clusters.starts) - 1):
        start, end = clusters.starts[index], clusters.starts[index + 1]
        size, workspace = end - start, clusters.workspace
        vectors = workspace[: 10 * size].reshape(10, size)
        matrices = workspace[10 * size : size * (2 * size + 10)].reshape(2, size, size)
        regression = _Regression(
            np.empty(size, np.int64),
            vectors[0],
            matrices[0],
            matrices[1],
            vectors[1],
            vectors[2],
            vectors[3],
            vectors[4],
            vectors[5],
            vectors[6],
            vectors[7],
            vectors[8],
        )
        gram = _Gram(
            clusters.columns[start:end],
            clusters.gram[gram_start : gram_start + size * size].reshape(size, size),
            clusters.is_cached[start:end],
            state.weights,
            weighted,
            vectors[9],
        )
        gram_start += size * size
        variables, round_count = clusters.variables[start:end], clusters.round_counts[index]
        m = _initialize_regression(regression, gram, state, prior, variables)
        m = _flip_variables(regression, gram, m, rng)
        for j in variables:
            masks[j] = 0
        bit_count = DRAWS_PER_ITERATION // round_count
        for round_index in range(round_count):
            for _ in range(clusters.move_counts[index]):
                m = _refill_slot(regression, gram, m, rng)
            for slot in range(m + 1):
                _record_slot(regression, m, slot, table, start, 1 / round_count, rng.random())
            for slot in range(m):
                bits = (2**bit_count - 1) << (round_index * bit_count)
                masks[variables[regression.slots[slot]]] |= bits
        _draw_coefficients(regression, m, state, gram.columns, variables, rng)
    update_tracked_variables(
        state, prior, clusters.columns, clusters.variables, clusters.starts[-1], table, rng
    )


@_view_helper
def _compute_gram_row(gram: _Gram, j: int) -> None:
    """Set `gram.row` to the weighted inner products of all the columns with column `j`."""
    columns, cache, is_cached, weights, weighted, row = gram
    n = len(weighted)
    if not is_cached[j]:
        # Relative weights stay constant in the gaussian family.
        scale = 1 / weights[0]
        for i in range(n):
            weighted[i] = columns[j, i] * weights[i] * scale
        for k in range(len(row)):
            cache[j, k] = cache[k, j] if is_cached[k] else dot(weighted, columns[k], n)
        is_cached[j] = True
    for k in range(len(row)):
        row[k] = cache[j, k] * weights[0]
    for i in range(n, len(weights)):
        for k in range(len(row)):
            row[k] += columns[j, i] * weights[i] * columns[k, i]


@_view_helper
def _initialize_regression(
    regression: _Regression, gram: _Gram, state: State, prior: Prior, variables: Matrix
) -> int:
    """Fill the slots with the included `variables`, and return their number."""
    r, size, m = regression, len(variables), 0
    for j in range(size):
        r.logodds[j], r.precision[j] = get_prior(prior, variables[j])
        r.score[j], r.curvature[j] = compute_derivatives(
            gram.columns[j], state.weights, state.residual
        )
        r.min_curvature[j] = _MIN_RELATIVE_CURVATURE * r.curvature[j]
    for j in range(size):
        if state.beta[variables[j]] != 0:
            _compute_gram_row(gram, j)
            add_scaled(r.score, state.beta[variables[j]], gram.row, size)
    for j in range(size):
        if state.beta[variables[j]] != 0:
            m = _add_variable(r, gram, m, j)
    return m


@jit_helper(_nrt=False, forceinline=True)
def _compute_variance(regression: _Regression, j: int, curvature: float) -> float:
    return float(1 / (max(curvature, regression.min_curvature[j]) + regression.precision[j]))


@_view_helper
def _add_variable(regression: _Regression, gram: _Gram, m: int, j: int) -> int:
    """Put variable `j` in slot `m` by a rank-one update, and return m + 1."""
    r, size = regression, len(regression.slots)
    _compute_gram_row(gram, j)
    new = r.projections[m]
    for k in range(size):
        new[k] = gram.row[k]
    for slot in range(m):
        add_scaled(new, -gram.row[r.slots[slot]], r.projections[slot], size)
    variance = _compute_variance(r, j, r.curvature[j])
    mean = r.score[j] * variance
    for k in range(size):
        r.score[k] -= new[k] * mean
        r.curvature[k] -= new[k] * new[k] * variance
        new[k] *= variance
    for slot in range(m):
        r.covariance[m, slot] = r.covariance[slot, m] = -r.projections[slot, j] * variance
    for slot in range(m):
        coefficient = r.projections[slot, j]
        r.mean[slot] -= coefficient * mean
        add_scaled(r.covariance[slot], -coefficient, r.covariance[m], m)
        add_scaled(r.projections[slot], -coefficient, new, size)
    r.slots[m], r.mean[m], r.covariance[m, m] = j, mean, variance
    return m + 1


@_view_helper
def _condition_on_slot(regression: _Regression, m: int, slot: int, value: float) -> None:
    """Condition the other slots on the coefficient of `slot` being `value`."""
    r = regression
    for other in range(m):
        if other != slot:
            factor = r.covariance[other, slot] / r.covariance[slot, slot]
            r.mean[other] += factor * (value - r.mean[slot])
            add_scaled(r.covariance[other], -factor, r.covariance[slot], m)


@_view_helper
def _empty_slot(regression: _Regression, m: int, slot: int) -> int:
    """Remove the variable in `slot`, move the last variable there, and return m - 1."""
    r, size, last = regression, len(regression.slots), m - 1
    removed, precision = r.projections[slot], 1 / r.covariance[slot, slot]
    for other in range(m):
        if other != slot:
            add_scaled(r.projections[other], -r.covariance[other, slot] * precision, removed, size)
    _condition_on_slot(r, m, slot, 0.0)
    for k in range(size):
        r.score[k] += removed[k] * r.mean[slot] * precision
        r.curvature[k] += removed[k] * removed[k] * precision
        removed[k] = r.projections[last, k]
    r.slots[slot], r.mean[slot] = r.slots[last], r.mean[last]
    for other in range(last):
        source = last if other == slot else other
        r.covariance[slot, other] = r.covariance[other, slot] = r.covariance[last, source]
    return last


@_view_helper
def _flip_variables(regression: _Regression, gram: _Gram, m: int, rng: np.random.Generator) -> int:
    """Propose to flip each indicator in turn, and return the number of included variables."""
    r = regression
    for j in range(len(r.slots)):
        slot = 0
        while slot < m and r.slots[slot] != j:
            slot += 1
        variance = r.covariance[slot, slot] if slot < m else _compute_variance(r, j, r.curvature[j])
        mean = r.mean[slot] if slot < m else r.score[j] * variance
        log_factor = (mean * mean / variance + math.log(r.precision[j] * variance)) / 2
        if draw_flip(slot < m, r.logodds[j] + log_factor, rng) != (slot < m):
            m = _empty_slot(r, m, slot) if slot < m else _add_variable(r, gram, m, j)
    return m


@jit_helper(_nrt=False, fastmath={"reassoc", "contract"})
def _evaluate_slot(regression: _Regression, m: int, slot: int) -> tuple[float, float]:
    """Set `odds[j]` in proportion to π(γ ∪ j), for the set γ of the slots other than `slot`.

    Returns π(γ) on the same scale, and the sum of `odds`.
    """
    r, size = regression, len(regression.slots)
    odds, slot_mean, slot_variance = r.odds, r.slot_mean, r.slot_variance
    precision = 1 / r.covariance[slot, slot] if slot < m else 0.0
    shift = r.mean[slot] * precision if slot < m else 0.0
    removed = r.projections[slot] if slot < m else r.score  # any finite values
    for j in range(size):
        score = r.score[j] + removed[j] * shift
        slot_variance[j] = _compute_variance(
            r, j, r.curvature[j] + removed[j] * precision * removed[j]
        )
        slot_mean[j] = score * slot_variance[j]
        odds[j] = r.logodds[j] + 0.5 * score * slot_mean[j]
    for other in range(m):
        if other != slot:
            odds[r.slots[other]] = -math.inf
    max_exponent = total = 0.0
    for j in range(size):
        max_exponent = max(max_exponent, odds[j])
    for j in range(size):
        # The floor avoids subnormal numbers, which are slow.
        exponent = odds[j] - max_exponent
        shrinkage = math.sqrt(r.precision[j] * slot_variance[j])
        value = vector_math.exp(max(exponent, -300.0)) * shrinkage
        odds[j] = value if exponent > -300.0 else 0.0
        total += odds[j]
    return math.exp(-max_exponent), total


@_view_helper
def _refill_slot(regression: _Regression, gram: _Gram, m: int, rng: np.random.Generator) -> int:
    """Redraw the variable of a random slot, and return the number of included variables."""
    r, slot = regression, int(rng.random() * (m + 1))
    empty_odds, total = _evaluate_slot(r, m, slot)
    other_count = m - (slot < m)
    remaining = rng.random() * (total + empty_odds * (other_count + 2) / (other_count + 1))
    selected = -1
    for j in range(len(r.slots)):
        remaining -= r.odds[j]
        if remaining < 0:
            selected = j
            break
    if slot < m:
        if r.slots[slot] == selected:
            return m
        m = _empty_slot(r, m, slot)
    return m if selected < 0 else _add_variable(r, gram, m, selected)


@_view_helper
def _record_slot(
    regression: _Regression,
    m: int,
    slot: int,
    table: Floats,
    start: int,
    weight: float,
    uniform: float,
) -> None:
    r = regression
    empty_odds, total = _evaluate_slot(r, m, slot)
    scale = weight / (empty_odds + total)
    for j in range(len(r.slots)):
        add_component(
            table, start + j, scale * r.odds[j], r.slot_mean[j], r.slot_variance[j], uniform
        )


@_view_helper
def _draw_coefficients(
    regression: _Regression,
    m: int,
    state: State,
    columns: Floats,
    variables: Matrix,
    rng: np.random.Generator,
) -> None:
    """Draw the slots' coefficients, each given those after it, and update the residual."""
    r, values = regression, regression.odds
    values[:] = 0
    for slot in range(m - 1, -1, -1):
        noise = math.sqrt(max(r.covariance[slot, slot], 0.0)) * rng.standard_normal()
        values[r.slots[slot]] = value = r.mean[slot] + noise
        _condition_on_slot(r, slot + 1, slot, value)
    for j in range(len(variables)):
        change = values[j] - state.beta[variables[j]]
        if change != 0:
            add_scaled(state.residual, -change, columns[j], len(state.residual))
            state.beta[variables[j]] = values[j]
