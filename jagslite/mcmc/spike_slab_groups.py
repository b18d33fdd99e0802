"""Flips and swaps of indicators that each switch a group of effects in `spike_slab`.

Let the log likelihood of a group's effects b be sᵀb − bᵀCb/2, with the intercept integrated out,
and let their slabs be N(m, 1/P). With LLᵀ = C + diag(P) and w = L⁻¹(s + Pm),
    log odds(g = 1) = prior log odds + Σⱼ (log Pⱼ − Pⱼmⱼ² + wⱼ²)/2 − log Lⱼⱼ,
    b | g = 1 = L⁻ᵀ(w + standard normal noise).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.categorical import draw_categorical
from jagslite.mcmc.spike_slab_state import (
    Design,
    Regression,
    compute_column_moments,
    draw_flip,
    get_column,
    integrate_intercept,
    is_included,
    set_coefficient,
    set_indicator,
)
from jagslite.numerics.cholesky_updates import append_row, solve_transposed
from jagslite.numerics.vector_operations import dot


class GroupWorkspace(NamedTuple):
    group_count: int
    starts: Ints  # the first effect of each group, and then the number of effects
    factor_starts: Ints
    factors: Floats  # L of each group
    weighted_sums: Floats  # Σ wx of each effect
    solution: Floats  # w of each effect
    weighted_column: Floats
    intercept: Floats  # its conditional variance and its score
    base_log_odds: Floats  # of each group: all but the terms in w
    log_odds: Floats
    included: Ints  # starts with the indices of the included groups, or at the end of the effects


def allocate_group_workspace(design: Design) -> GroupWorkspace:
    p = design.effect_count
    starts = np.append(np.flatnonzero(np.diff(design.indicator_indices, prepend=-1)), p)
    factor_starts = np.append(0, np.cumsum(np.diff(starts) ** 2))
    group_count = len(starts) - 1
    return GroupWorkspace(
        group_count,
        starts,
        factor_starts,
        factors=np.zeros(factor_starts[-1]),
        weighted_sums=np.zeros(p),
        solution=np.zeros(p),
        weighted_column=np.zeros(design.row_count),
        intercept=np.zeros(2),
        base_log_odds=np.zeros(group_count),
        log_odds=np.zeros(group_count),
        included=np.zeros(p, np.int64),
    )


@jit_helper(forceinline=True)
def update_groups(
    regression: Regression,
    workspace: GroupWorkspace,
    max_swap_count: int,
    rng: np.random.Generator,
) -> int:
    """Flip and swap indicators, and return the number of effects in `workspace.included`.

    The intercept is integrated out, so the caller must redraw it.
    """
    starts, included, group_count = workspace.starts, workspace.included, workspace.group_count
    workspace.intercept[0], workspace.intercept[1] = integrate_intercept(regression)
    included_count = 0
    for group in range(group_count):
        was_included = is_included(regression, starts[group])
        _factorize_group(regression, workspace, group)
        _exclude_group(regression, workspace, group)
        if draw_flip(was_included, _compute_log_odds(regression, workspace, group), rng):
            _include_group(regression, workspace, group, rng)
            included[included_count] = group
            included_count += 1

    # As for single effects, each removed group is replaced in proportion to the odds.
    for swap in range(min(included_count, max_swap_count) if included_count < group_count else 0):
        selected = swap + int(rng.random() * (included_count - swap))
        removed = included[selected]
        included[selected], included[swap] = included[swap], removed
        if workspace.base_log_odds[removed] == math.inf:
            continue
        _exclude_group(regression, workspace, removed)
        for group in range(group_count):
            workspace.log_odds[group] = -math.inf
            if not is_included(regression, starts[group]):
                workspace.log_odds[group] = _compute_log_odds(regression, workspace, group)
        added = draw_categorical(rng, workspace.log_odds, group_count)
        included[swap] = added if added >= 0 else removed
        _include_group(regression, workspace, included[swap], rng)

    included_count = 0
    for j in range(regression.design.effect_count):
        included[included_count] = j
        included_count += is_included(regression, j)
    return included_count


@jit_helper
def _factorize_group(regression: Regression, workspace: GroupWorkspace, group: int) -> None:
    """Set the `factors`, `weighted_sums` and `base_log_odds` of `group`."""
    n, prior, sums = (
        regression.design.row_count,
        regression.hyperparameters,
        workspace.weighted_sums,
    )
    first, size = workspace.starts[group], workspace.starts[group + 1] - workspace.starts[group]
    factor = offset_pointer(workspace.factors, workspace.factor_starts[group])
    log_odds = prior.log_odds[first]
    for a in range(size):
        j, row = first + a, offset_pointer(factor, a * size)
        x = get_column(regression, j)
        sums[j], row[a], _ = compute_column_moments(regression, j)
        for i in range(n if a else 0):
            workspace.weighted_column[i] = regression.weights[i] * x[i]
        for b in range(a):
            row[b] = dot(workspace.weighted_column, get_column(regression, first + b), n)
        for b in range(a + 1):
            row[b] -= sums[j] * sums[first + b] * workspace.intercept[0]
        precision = prior.precision[j]
        row[a] += precision
        append_row(factor, size, a, precision)
        log_odds += (vector_math.log(precision / row[a] ** 2) - precision * prior.mean[j] ** 2) / 2
    workspace.base_log_odds[group] = log_odds


@jit_helper
def _compute_log_odds(regression: Regression, workspace: GroupWorkspace, group: int) -> float:
    """Set the `solution` of the excluded `group`, and return its log odds."""
    n, prior, intercept = (
        regression.design.row_count,
        regression.hyperparameters,
        workspace.intercept,
    )
    first, size = workspace.starts[group], workspace.starts[group + 1] - workspace.starts[group]
    solution = offset_pointer(workspace.solution, first)
    for a in range(size):
        j = first + a
        row = offset_pointer(workspace.factors, workspace.factor_starts[group] + a * size)
        score = dot(get_column(regression, j), regression.scores, n)
        score -= workspace.weighted_sums[j] * intercept[0] * intercept[1]
        solution[a] = (score + prior.precision[j] * prior.mean[j] - dot(row, solution, a)) / row[a]
    return float(workspace.base_log_odds[group] + dot(solution, solution, size) / 2)


@jit_helper
def _exclude_group(regression: Regression, workspace: GroupWorkspace, group: int) -> None:
    for j in range(workspace.starts[group], workspace.starts[group + 1]):
        workspace.intercept[1] -= workspace.weighted_sums[j] * set_coefficient(regression, j, 0.0)
    set_indicator(regression, workspace.starts[group], False)


@jit_helper
def _include_group(
    regression: Regression, workspace: GroupWorkspace, group: int, rng: np.random.Generator
) -> None:
    """Draw the effects of `group`, whose `solution` is current."""
    first, size = workspace.starts[group], workspace.starts[group + 1] - workspace.starts[group]
    values = offset_pointer(workspace.solution, first)
    for a in range(size):
        values[a] += draw_standard_normal(rng)
    factor = offset_pointer(workspace.factors, workspace.factor_starts[group])
    solve_transposed(factor, size, size, values)
    for j in range(first, first + size):
        change = set_coefficient(regression, j, workspace.solution[j])
        workspace.intercept[1] -= workspace.weighted_sums[j] * change
    set_indicator(regression, first, True)
