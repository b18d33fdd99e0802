"""The collapsed Gibbs update of a spike-and-slab regression whose design is ill-conditioned.

With Unix times or powers of a calendar year, XᵀWX is singular to working precision, and a column
cannot enter or leave the model unless other coefficients change with it. So this update integrates
out every coefficient of its block (Liu 1994; George and McCulloch 1997), and never forms XᵀWX.

For the columns X of a model g, with priors N(m, 1/P) and the working response z, factorise
    [ √W·X      √W·z ]       [ R   t ]
    [ diag(√P)  √P·m ]  = Q  [ 0   ρ ].
Then
    log p(g | rest) = Σⱼ (prior log oddsⱼ + ½ log Pⱼ − log Rⱼⱼ) − ρ²/2 + constant,
    coefficients | g = R⁻¹(t + standard normal noise).
The columns that are in every model of the block come first, and are factorised once. Each model
then needs only the small trailing triangle of that factorisation.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, Mask, offset_pointer
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.categorical import draw_categorical
from jagslite.mcmc.spike_slab_state import (
    MAX_BLOCK_EFFECTS,
    NO_INTERCEPT,
    Design,
    Regression,
    get_coefficient,
    get_column,
    is_included,
    set_coefficient,
    set_indicator,
)
from jagslite.numerics.vector_operations import factorize_qr

# Above this variance inflation factor, a flip given the other coefficients is rarely accepted.
_MAX_VARIANCE_INFLATION = 1e3
# Above this one, counting the intercept, sums of squares lose half their digits to cancellation.
_MAX_ROUNDING_INFLATION = 1e8
_MAX_EXAMINED_COLUMNS = 256  # bounds the cost of the inflation factors
_RIDGE = 1e-11  # bounds the inflation factors of linearly dependent columns
_MAX_CANDIDATES = 32  # collinear effects whose indicators one step updates
_GROUP_SIZE = 4  # indicators that are drawn jointly, by enumeration
_RANK_TOLERANCE = 1e-14


class Collinearity(NamedTuple):
    """The effects that need the collapsed update."""

    effect_indices: Ints
    is_nearly_constant: Mask  # for each effect; such an effect can have no other update


def find_collinearity(
    columns: Floats, effect_count: int, intercept_index: int
) -> Collinearity | None:
    """Return None if the design `columns`, which is (coefficient, row), is well conditioned.

    Of a wide design, only the covariates and the columns that vary least about their means are
    examined for dependence on other columns.
    """
    row_count, has_intercept = columns.shape[1], intercept_index != NO_INTERCEPT
    means, squares = columns.mean(axis=1), np.einsum("ij,ij->i", columns, columns)
    is_informative = np.ptp(columns, axis=1) > 0 if has_intercept else squares > 0
    centered_fractions = 1 - row_count * means**2 / np.where(squares > 0, squares, 1.0)
    priorities = np.where(np.arange(len(columns)) < effect_count, centered_fractions, -1.0)
    order = np.argsort(priorities, kind="stable")
    examined = order[is_informative[order]][: min(row_count // 2 + 1, _MAX_EXAMINED_COLUMNS)]
    x = columns[examined] - has_intercept * means[examined, None]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    inflation = np.ones(len(columns))
    inflation[examined] = np.linalg.inv(x @ x.T + _RIDGE * np.eye(len(x))).diagonal()
    fractions = np.where(is_informative & has_intercept, centered_fractions, 1.0)
    is_nearly_constant = (fractions * _MAX_ROUNDING_INFLATION < 1)[:effect_count]
    is_collinear = is_nearly_constant | (inflation[:effect_count] > _MAX_VARIANCE_INFLATION)
    if is_collinear.any() or (inflation > _MAX_ROUNDING_INFLATION * fractions).any():
        return Collinearity(np.flatnonzero(is_collinear), is_nearly_constant)
    return None


class CollapsedWorkspace(NamedTuple):
    """A block consists of fixed columns, which are in the model, followed by candidates."""

    collinear_count: int
    collinear_indices: Ints
    candidates: Ints  # a permutation of `collinear_indices`
    fixed: Ints
    root_weights: Floats
    matrix: Floats  # (column, row), the input of either factorisation
    block_factor: Floats  # of the fixed columns with their priors, the candidates and z
    model_factor: Floats  # of the included candidates with their priors, given the fixed columns
    model: Ints  # the positions of the included candidates
    log_weights: Floats  # of the models of one group of candidates
    solution: Floats


def allocate_collapsed_workspace(design: Design, collinear_indices: Ints) -> CollapsedWorkspace:
    fixed_count = design.covariate_count + min(design.effect_count, MAX_BLOCK_EFFECTS)
    candidate_count = min(len(collinear_indices), _MAX_CANDIDATES)
    width = fixed_count + candidate_count + 1
    return CollapsedWorkspace(
        collinear_count=len(collinear_indices),
        collinear_indices=collinear_indices,
        candidates=collinear_indices.copy(),
        fixed=np.zeros(fixed_count, np.int64),
        root_weights=np.zeros(design.row_count),
        matrix=np.zeros(width * max(design.row_count + fixed_count, 2 * candidate_count)),
        block_factor=np.zeros(width**2),
        model_factor=np.zeros((candidate_count + 1) ** 2),
        model=np.zeros(candidate_count, np.int64),
        log_weights=np.zeros(1 << _GROUP_SIZE),
        solution=np.zeros(width),
    )


@jit_helper
def update_collapsed(
    regression: Regression, workspace: CollapsedWorkspace, rng: np.random.Generator
) -> None:
    """Draw the indicators of some collinear effects, and then all the coefficients."""
    design, candidates = regression.design, workspace.candidates
    candidate_count = min(workspace.collinear_count, _MAX_CANDIDATES)
    for k in range(workspace.collinear_count):  # a Fisher-Yates shuffle
        other = int(rng.random() * (k + 1))
        candidates[k] = candidates[other]
        candidates[other] = workspace.collinear_indices[k]
    for i in range(design.row_count):
        workspace.root_weights[i] = math.sqrt(regression.weights[i])
    for k in range(design.covariate_count):
        workspace.fixed[k] = design.effect_count + k
    fixed_count = design.covariate_count
    for j in range(design.effect_count):
        is_fixed = is_included(regression, j)
        for k in range(candidate_count if is_fixed else 0):
            is_fixed &= candidates[k] != j
        if is_fixed:
            if fixed_count == design.covariate_count + MAX_BLOCK_EFFECTS:
                _update_block(regression, workspace, fixed_count, candidate_count, rng)
                fixed_count = design.covariate_count
            workspace.fixed[fixed_count] = j
            fixed_count += 1
    _update_block(regression, workspace, fixed_count, candidate_count, rng)


@jit_helper
def _update_block(
    regression: Regression,
    workspace: CollapsedWorkspace,
    fixed_count: int,
    candidate_count: int,
    rng: np.random.Generator,
) -> None:
    candidates, solution = workspace.candidates, workspace.solution
    for k in range(candidate_count):
        set_coefficient(regression, candidates[k], 0.0)
    _factorize_block(regression, workspace, fixed_count, candidate_count)
    for first in range(0, candidate_count, _GROUP_SIZE):
        group, size = offset_pointer(candidates, first), min(candidate_count - first, _GROUP_SIZE)
        current_bits = 0
        for k in range(size):
            current_bits |= is_included(regression, group[k]) << k
        for bits in range(1 << size):
            _set_indicators(regression, group, size, bits)
            _, log_weight = _factorize_model(regression, workspace, fixed_count, candidate_count)
            workspace.log_weights[bits] = log_weight
        bits = draw_categorical(rng, workspace.log_weights, 1 << size)
        _set_indicators(regression, group, size, bits if bits >= 0 else current_bits)

    model_size, _ = _factorize_model(regression, workspace, fixed_count, candidate_count)
    _draw_by_back_substitution(workspace.model_factor, model_size, model_size, solution, rng)
    for a in range(model_size):
        set_coefficient(regression, candidates[workspace.model[a]], solution[a])
    for k in range(candidate_count):
        solution[fixed_count + k] = get_coefficient(regression, candidates[k])
    size = fixed_count + candidate_count
    _draw_by_back_substitution(workspace.block_factor, size, fixed_count, solution, rng)
    for a in range(fixed_count):
        j = workspace.fixed[a]
        set_coefficient(regression, j, get_coefficient(regression, j) + solution[a])


@jit_helper(forceinline=True)
def _set_indicators(regression: Regression, effects: Ints, count: int, bits: int) -> None:
    for k in range(count):
        set_indicator(regression, effects[k], (bits >> k) & 1 == 1)


@jit_helper
def _factorize_block(
    regression: Regression, workspace: CollapsedWorkspace, fixed_count: int, candidate_count: int
) -> None:
    """Set `block_factor`. Its unknowns are changes for fixed columns, and values for candidates."""
    n, prior, roots = (
        regression.design.row_count,
        regression.hyperparameters,
        workspace.root_weights,
    )
    size, height = fixed_count + candidate_count, n + fixed_count
    response = offset_pointer(workspace.matrix, size * height)
    for i in range(n):
        response[i] = regression.scores[i] / roots[i] if roots[i] > 0.0 else 0.0
    for a in range(size):
        j = workspace.fixed[a] if a < fixed_count else workspace.candidates[a - fixed_count]
        x, column = get_column(regression, j), offset_pointer(workspace.matrix, a * height)
        for i in range(n):
            column[i] = roots[i] * x[i]
        for i in range(n, height):
            column[i] = 0.0
        if a < fixed_count:
            column[n + a] = math.sqrt(prior.precision[j])
            response[n + a] = column[n + a] * (prior.mean[j] - get_coefficient(regression, j))
    factorize_qr(workspace.matrix, height, size + 1, workspace.block_factor, _RANK_TOLERANCE)


@jit_helper
def _factorize_model(
    regression: Regression, workspace: CollapsedWorkspace, fixed_count: int, candidate_count: int
) -> tuple[int, float]:
    """Set `model` and `model_factor` from the indicators. Returns its size and log p(g | rest)."""
    prior, candidates, model = regression.hyperparameters, workspace.candidates, workspace.model
    size, log_weight = 0, 0.0
    for k in range(candidate_count):
        log_odds = prior.log_odds[candidates[k]]
        if is_included(regression, candidates[k]):
            model[size] = k
            size += 1
        else:
            log_odds = -log_odds
        log_weight += min(log_odds, 0.0)  # the prior, up to a constant, also at infinite odds
    stride, height = fixed_count + candidate_count + 1, candidate_count + size
    trailing = offset_pointer(workspace.block_factor, fixed_count * stride + fixed_count)
    for a in range(size + 1):  # the response is last
        k = model[a] if a < size else candidate_count
        for i in range(height):
            entry = trailing[i * stride + k] if i <= k and i < candidate_count else 0.0
            workspace.matrix[a * height + i] = entry
    for a in range(size):
        j, row = candidates[model[a]], candidate_count + a
        root_precision = workspace.matrix[a * height + row] = math.sqrt(prior.precision[j])
        workspace.matrix[size * height + row] = root_precision * prior.mean[j]
    factor = workspace.model_factor
    factorize_qr(workspace.matrix, height, size + 1, factor, 0.0)
    for a in range(size):
        root_precision = math.sqrt(prior.precision[candidates[model[a]]])
        log_weight += math.log(root_precision / factor[a * (size + 1) + a])
    return size, log_weight - 0.5 * factor[size * (size + 1) + size] ** 2


@jit_helper
def _draw_by_back_substitution(
    factor: Floats, size: int, drawn_count: int, solution: Floats, rng: np.random.Generator
) -> None:
    """Solve R·solution = t + noise for the first `drawn_count` of `size` unknowns, given the rest.

    The rows of `factor` are those of [R t]. An unknown that nothing identifies is set to 0.
    """
    for a in range(drawn_count - 1, -1, -1):
        row = offset_pointer(factor, a * (size + 1))
        value = row[size] + draw_standard_normal(rng)
        for b in range(a + 1, size):
            value -= row[b] * solution[b]
        solution[a] = value / row[a] if row[a] > 0.0 else 0.0
