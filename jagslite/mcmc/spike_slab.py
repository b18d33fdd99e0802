"""Gibbs sampling of a spike-and-slab regression (Kuo and Mallick 1998; Geweke 1996).

The log likelihood is quadratic in the predictor, with weights w: for logistic data given
Pólya-Gamma draws (Polson, Scott and Windle 2013), and for probit data given a latent normal draw
for each trial (Albert and Chib 1993). For one effect b = gθ, let it be sb − cb²/2, and let the slab
be θ ~ N(m, 1/P). With θ integrated out,
    log odds(g = 1) = prior log odds + m(s − cm/2) + (s − cm)²/2(P + c) − log(1 + c/P)/2,
    θ | g = 1 ~ N(m + (s − cm)/(P + c), 1/(P + c)).
The intercept is integrated out of s and c, so the columns need not be centred. A step proposes to
flip every indicator, swaps included with excluded columns, and then draws the included effects and
the covariates jointly. If the design is ill-conditioned, `collinear_spike_slab` does the last part.
`spike_slab_groups` does the first two for indicators of several effects.

The chain holds the effects and their part of the predictor instead of the slabs. So the likelihood
costs other kernels O(n), and the parameters of the slab depend only on the included effects.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.ir.expr import Expr, concatenate
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, Mask, offset_pointer
from jagslite.jit.random_streams import derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.categorical import draw_categorical
from jagslite.mcmc.collinear_spike_slab import (
    CollapsedWorkspace,
    Collinearity,
    allocate_collapsed_workspace,
    find_collinearity,
    update_collapsed,
)
from jagslite.mcmc.kernel import KernelContext, KernelState
from jagslite.mcmc.spike_slab_groups import GroupWorkspace, allocate_group_workspace, update_groups
from jagslite.mcmc.spike_slab_imputation import Cells, Imputation
from jagslite.mcmc.spike_slab_state import (
    MAX_BLOCK_EFFECTS,
    NO_INTERCEPT,
    Design,
    Hyperparameters,
    Regression,
    compute_column_moments,
    draw_flip,
    get_coefficient,
    get_column,
    integrate_intercept,
    is_included,
    set_coefficient,
    set_indicator,
    update_predictor,
    update_weights,
)
from jagslite.numerics.vector_operations import dot

# A swap reads all n·p entries of the design, and the swaps of a step read about this many.
_SWAP_ENTRY_COUNT, _MIN_SWAP_COUNT, _MAX_SWAP_COUNT = 1_000_000, 2, 16
_MIN_RELATIVE_PIVOT = 1e-15


class SpikeSlabDesign(Protocol):
    """The attributes of a recognised regression that the kernel reads."""

    @property
    def link(self) -> int: ...
    @property
    def cells(self) -> Cells: ...
    @property
    def y(self) -> Floats: ...
    @property
    def columns(self) -> Floats: ...
    @property
    def indicators(self) -> Ints: ...
    @property
    def slabs(self) -> Ints: ...
    @property
    def covariates(self) -> Ints: ...
    @property
    def log_odds(self) -> Expr: ...
    @property
    def mean(self) -> Expr: ...
    @property
    def precision(self) -> Expr: ...
    @property
    def dispersion(self) -> Expr: ...
    @property
    def offset(self) -> Expr: ...


class _IndicatorWorkspace(NamedTuple):
    """One value for each effect."""

    is_skipped: Mask  # c would be lost to cancellation, so only the collapsed update applies
    weighted_sums: Floats  # Σ wx
    curvatures: Floats  # c
    log_odds: Floats
    included: Ints  # starts with the indices of the included effects


class _BlockWorkspace(NamedTuple):
    indices: Ints  # of the coefficients in the block
    weighted_column: Floats
    cholesky_factor: Floats  # with reciprocals on its diagonal
    change: Floats


class SpikeSlabKernel(NamedTuple):
    design: Design
    collinearity: Collinearity | None
    imputation: Imputation | None
    hyperparameters: Program
    hyperparameter_ends: Ints  # where each field of `Hyperparameters` ends in the outputs
    slab_indices: Ints  # into the chain's state
    max_swap_count: int
    rng_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        design, state = self.design, context.chain.state
        if self.imputation:
            design = design._replace(columns=design.columns.copy())
        n, p, registers = (
            design.row_count,
            design.effect_count,
            context.get_registers(self.hyperparameters),
        )
        hyperparameters = Hyperparameters(
            *np.split(registers.outputs, self.hyperparameter_ends[:-1])
        )
        regression = Regression(
            design, hyperparameters, state, weights=np.zeros(n), scores=np.zeros(n)
        )
        indicators = _IndicatorWorkspace(
            is_skipped=self.collinearity.is_nearly_constant
            if self.collinearity
            else np.zeros(p, bool),
            weighted_sums=np.zeros(p),
            curvatures=np.zeros(p),
            log_odds=np.zeros(p),
            included=np.zeros(p, np.int64),
        )
        arguments = (
            context.chain.buffer,
            self.rng_stream_id,
            registers.prologue,
            self.max_swap_count,
        )
        block_size = min(p, MAX_BLOCK_EFFECTS) + design.covariate_count
        block = _BlockWorkspace(
            indices=np.zeros(block_size, np.int64),
            weighted_column=np.zeros(n),
            cholesky_factor=np.zeros(block_size**2),
            change=np.zeros(block_size),
        )
        if not np.diff(design.indicator_indices).all():
            groups = allocate_group_workspace(design)
            step = _step_groups.bind(*arguments, regression, groups, block)
        elif self.collinearity:
            collapsed = allocate_collapsed_workspace(design, self.collinearity.effect_indices)
            step = _step_ill_conditioned.bind(*arguments, regression, indicators, collapsed)
        else:
            step = _step_spike_slab.bind(*arguments, regression, indicators, block)
        if self.imputation:
            step = self.imputation.wrap_step(step, regression, context)

        def initialize_effects() -> None:
            coefficients = design.coefficient_indices
            state[coefficients[:p]] = state[design.indicator_indices] * state[self.slab_indices]
            state[design.first_predictor_index :][:n] = state[coefficients] @ self.design.columns

        return KernelState([step], initialize=initialize_effects)


def build_spike_slab_kernel(
    regression: SpikeSlabDesign, effects: Ints, predictor: Ints, imputation: Imputation | None
) -> SpikeSlabKernel:
    """Return the kernel for `regression`. It also updates `effects` and `predictor`."""
    dag, columns = regression.offset.dag, regression.columns
    n, p = columns.shape[1], len(effects)
    hyperparameters = [getattr(regression, name) for name in Hyperparameters._fields]
    design = Design(
        row_count=n,
        effect_count=p,
        covariate_count=len(columns) - p,
        intercept_index=_find_intercept_index(regression),
        link=regression.link,
        y=regression.y,
        columns=columns,
        indicator_indices=dag.get_state_indices(regression.indicators),
        coefficient_indices=dag.get_state_indices(np.concatenate([effects, regression.covariates])),
        first_predictor_index=int(dag.get_state_indices(predictor[:1])[0]),
    )
    return SpikeSlabKernel(
        design,
        collinearity=find_design_collinearity(regression),
        imputation=imputation,
        hyperparameters=Program(concatenate(hyperparameters)),
        hyperparameter_ends=np.cumsum([x.shape[0] for x in hyperparameters]),
        slab_indices=dag.get_state_indices(regression.slabs),
        max_swap_count=min(max(_SWAP_ENTRY_COUNT // (n * p), _MIN_SWAP_COUNT), _MAX_SWAP_COUNT),
        rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
    )


def _find_intercept_index(regression: SpikeSlabDesign) -> int:
    p = len(regression.slabs)
    constant_columns = p + np.flatnonzero((regression.columns[p:] == 1).all(axis=1))
    return int(constant_columns[0]) if len(constant_columns) else NO_INTERCEPT


def find_design_collinearity(regression: SpikeSlabDesign) -> Collinearity | None:
    columns = regression.cells.fill_with_means(regression.columns)
    return find_collinearity(columns, len(regression.slabs), _find_intercept_index(regression))


@native_function
def _step_spike_slab(
    context: Ints,
    rng_stream_id: int,
    hyperparameter_routine: Ints,
    max_swap_count: int,
    regression: Regression,
    indicators: _IndicatorWorkspace,
    block: _BlockWorkspace,
) -> int:
    run_routine(hyperparameter_routine)
    rng = derive_rng(context, rng_stream_id)
    update_weights(regression, rng)
    included_count = _update_indicators(regression, indicators, max_swap_count, rng)
    _draw_included(regression, block, indicators.included, included_count, rng)
    return 0


@native_function
def _step_groups(
    context: Ints,
    rng_stream_id: int,
    hyperparameter_routine: Ints,
    max_swap_count: int,
    regression: Regression,
    groups: GroupWorkspace,
    block: _BlockWorkspace,
) -> int:
    run_routine(hyperparameter_routine)
    rng = derive_rng(context, rng_stream_id)
    update_weights(regression, rng)
    included_count = update_groups(regression, groups, max_swap_count, rng)
    _draw_included(regression, block, groups.included, included_count, rng)
    return 0


@jit_helper(forceinline=True)
def _draw_included(
    regression: Regression,
    block: _BlockWorkspace,
    included: Ints,
    included_count: int,
    rng: np.random.Generator,
) -> None:
    """Draw the `included` effects with the covariates, and update the predictor."""
    design = regression.design
    for first in range(0, max(included_count, 1), MAX_BLOCK_EFFECTS):
        effect_count = min(included_count - first, MAX_BLOCK_EFFECTS)
        for k in range(design.covariate_count):
            block.indices[k] = design.effect_count + k
        for k in range(effect_count):
            block.indices[design.covariate_count + k] = included[first + k]
        _draw_block(regression, block, design.covariate_count + effect_count, rng)
    update_predictor(regression)


@native_function
def _step_ill_conditioned(
    context: Ints,
    rng_stream_id: int,
    hyperparameter_routine: Ints,
    max_swap_count: int,
    regression: Regression,
    indicators: _IndicatorWorkspace,
    collapsed: CollapsedWorkspace,
) -> int:
    run_routine(hyperparameter_routine)
    rng = derive_rng(context, rng_stream_id)
    update_weights(regression, rng)
    _update_indicators(regression, indicators, max_swap_count, rng)
    update_collapsed(regression, collapsed, rng)
    update_predictor(regression)
    return 0


@jit_helper(forceinline=True)
def _update_indicators(
    regression: Regression,
    workspace: _IndicatorWorkspace,
    max_swap_count: int,
    rng: np.random.Generator,
) -> int:
    """Flip and swap indicators, and return the number of effects in `workspace.included`.

    The intercept is integrated out, so the caller must redraw it.
    """
    design, prior = regression.design, regression.hyperparameters
    is_skipped, weighted_sums, curvatures, log_odds, included = workspace
    n, p = design.row_count, design.effect_count
    intercept_variance, intercept_score = integrate_intercept(regression)

    included_count = 0
    for j in range(p):
        if is_skipped[j]:
            continue
        total, sum_of_squares, score = compute_column_moments(regression, j)
        weighted_sums[j] = total
        curvature = curvatures[j] = max(sum_of_squares - total * total * intercept_variance, 0.0)
        score += (
            curvature * get_coefficient(regression, j)
            - total * intercept_variance * intercept_score
        )
        indicator = draw_flip(
            is_included(regression, j), _compute_log_odds(prior, j, score, curvature), rng
        )
        effect = _draw_effect(prior, j, score, curvature, rng) if indicator else 0.0
        intercept_score -= total * set_coefficient(regression, j, effect)
        set_indicator(regression, j, indicator)
        included[included_count] = j
        included_count += indicator

    # In random order, included effects are removed. Each is replaced by a draw from the excluded
    # effects, itself among them, in proportion to their odds.
    for swap in range(min(included_count, max_swap_count) if included_count < p else 0):
        selected = swap + int(rng.random() * (included_count - swap))
        removed = included[selected]
        included[selected], included[swap] = included[swap], removed
        if prior.log_odds[removed] == math.inf:
            continue
        intercept_score -= weighted_sums[removed] * set_coefficient(regression, removed, 0.0)
        set_indicator(regression, removed, False)
        for j in range(p):
            log_odds[j] = -math.inf
            if not (is_included(regression, j) or is_skipped[j]):
                score = dot(get_column(regression, j), regression.scores, n)
                score -= weighted_sums[j] * intercept_variance * intercept_score
                log_odds[j] = _compute_log_odds(prior, j, score, curvatures[j])
        added = draw_categorical(rng, log_odds, p)
        added = included[swap] = added if added >= 0 else removed
        score = dot(get_column(regression, added), regression.scores, n)
        score -= weighted_sums[added] * intercept_variance * intercept_score
        effect = _draw_effect(prior, added, score, curvatures[added], rng)
        intercept_score -= weighted_sums[added] * set_coefficient(regression, added, effect)
        set_indicator(regression, added, True)
    return included_count


@jit_helper(forceinline=True)
def _compute_log_odds(prior: Hyperparameters, j: int, s: float, c: float) -> float:
    m, precision = prior.mean[j], prior.precision[j]
    fit = m * (s - 0.5 * c * m) + 0.5 * (s - c * m) ** 2 / (precision + c)
    return float(prior.log_odds[j] + fit - 0.5 * vector_math.log(1.0 + c / precision))


@jit_helper(forceinline=True)
def _draw_effect(
    prior: Hyperparameters, j: int, s: float, c: float, rng: np.random.Generator
) -> float:
    variance = 1.0 / (prior.precision[j] + c)
    mean: float = prior.mean[j] + variance * (s - c * prior.mean[j])
    return mean + math.sqrt(variance) * draw_standard_normal(rng)


@jit_helper(forceinline=True)
def _draw_block(
    regression: Regression, workspace: _BlockWorkspace, size: int, rng: np.random.Generator
) -> None:
    """Draw the first `size` coefficients of `workspace.indices` from their normal conditional.

    With its precision LLᵀ = XᵀWX + diag(P) and its gradient h, they change by L⁻ᵀ(L⁻¹h + noise).
    """
    indices, weighted_column, factor, change = workspace
    n, prior = regression.design.row_count, regression.hyperparameters
    for a in range(size):
        j, row = indices[a], offset_pointer(factor, a * size)
        x = get_column(regression, j)
        for i in range(n):
            weighted_column[i] = regression.weights[i] * x[i]
        for b in range(a):
            entry = dot(weighted_column, get_column(regression, indices[b]), n)
            row[b] = (entry - dot(row, offset_pointer(factor, b * size), b)) * factor[b * size + b]
        diagonal = dot(weighted_column, x, n) + prior.precision[j]
        pivot = diagonal - dot(row, row, a)
        prior_gradient = prior.precision[j] * (prior.mean[j] - get_coefficient(regression, j))
        gradient = dot(x, regression.scores, n) + prior_gradient
        row[a] = change[a] = 0.0  # a coefficient whose pivot is lost to rounding is not changed
        if pivot > _MIN_RELATIVE_PIVOT * diagonal:
            row[a] = 1.0 / math.sqrt(pivot)
            change[a] = (gradient - dot(row, change, a)) * row[a]
    for a in range(size - 1, -1, -1):
        j, row = indices[a], offset_pointer(factor, a * size)
        delta = (change[a] + draw_standard_normal(rng)) * row[a]
        for b in range(a):
            change[b] -= row[b] * delta
        set_coefficient(regression, j, get_coefficient(regression, j) + delta)
