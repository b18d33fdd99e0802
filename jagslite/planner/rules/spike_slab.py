"""The rule that gives a spike-and-slab regression to `mcmc.spike_slab`.

The chain keeps each effect gθ and their part of the predictor, in place of the slabs θ. An
excluded slab is integrated out, and is drawn from its prior when it is monitored.
"""

import math
from dataclasses import replace

import numpy as np

from jagslite.density.log_density import LogDensity
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import Terms, sum_by_row
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import ilogit, log, require_positive, split_affine, square
from jagslite.ir.refs import find_unique
from jagslite.jit.pointers import Ints
from jagslite.library import Distribution
from jagslite.library.special import phi
from jagslite.mcmc.spike_slab import build_spike_slab_kernel, find_design_collinearity
from jagslite.mcmc.spike_slab_imputation import Imputation, build_imputation
from jagslite.mcmc.spike_slab_state import LOGIT, PROBIT
from jagslite.planner.analysis.spike_slab import Regression, recognize_regression
from jagslite.planner.analysis.spike_slab_effects import (
    NotSpikeSlabError,
    is_untruncated,
    select_factors,
)
from jagslite.planner.analysis.switched_coefficients import find_switched_coefficients
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.bounds import narrow_bounds
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

# Up to this width, `switched_coefficients` gives more effective draws per second for a probit link
# or for groups. Its cost per iteration grows with the square of the width.
_MAX_METROPOLIS_COLUMNS = 128


@define_rule("spike and slab", Phase.MARGINALIZE, "an indicator or a coefficient of the regression")
def assign_spike_slab(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    if state.assignments:
        return Rejection("an earlier rule has changed the model")
    try:
        regression = recognize_regression(
            state.joint, config.max_spike_slab_covariate_count, is_exact=True
        )
    except NotSpikeSlabError as error:
        return Rejection(error.cause)
    dag, indicators = state.dag, find_unique(regression.indicators)
    if reason := _find_reason_to_reject(state, config, regression, len(indicators)):
        return Rejection(reason)
    effects = dag.add_variables(len(regression.slabs))
    predictor = dag.add_variables(len(regression.y))
    imputed, imputation = _plan_imputation(regression)
    kernel = build_spike_slab_kernel(regression, effects, predictor, imputation)
    variables = np.concatenate([indicators, regression.covariates])
    reason = "indicators switch normal coefficients of a linear predictor"
    state = state.assign_kernels(
        SamplerAssignment(SamplerKind.SPIKE_SLAB, variables, reason), kernel
    )
    if len(imputed):
        reason = "they are missing cells of the regression's columns"
        state = state.assign_kernels(SamplerAssignment(SamplerKind.SPIKE_SLAB, imputed, reason))
    reason = "they are integrated out of their indicators' updates, and drawn if excluded"
    state = state.eliminate_variables(
        SamplerAssignment(SamplerKind.SPIKE_SLAB, regression.slabs, reason),
        _build_terms(state.joint, regression, Expr(dag, effects), Expr(dag, predictor)),
        regression.build_slab_draws(state.joint, effects),
    )
    return narrow_bounds(state.add_auxiliary_variables(np.concatenate([effects, predictor])))


def _find_reason_to_reject(
    state: PlannerState, config: PlannerConfig, regression: Regression, indicator_count: int
) -> str | None:
    """Return why a regression with groups or a probit link is left to later rules, if it is."""
    has_groups = indicator_count < len(regression.slabs)
    if not (has_groups or regression.link == PROBIT):
        return None
    collinearity = find_design_collinearity(regression) if has_groups else None
    if collinearity and collinearity.is_nearly_constant.any():
        return "a group has a column that is nearly constant"
    prefers_metropolis = collinearity or len(regression.columns) <= _MAX_METROPOLIS_COLUMNS
    is_complete = not len(regression.cells.rows)
    if prefers_metropolis and is_complete and find_switched_coefficients(state, config):
        return "its Metropolis variant mixes faster on this design"
    return None


def _plan_imputation(regression: Regression) -> tuple[Ints, Imputation | None]:
    """Return the missing values that the kernel draws: those that only one cell reads, linearly."""
    cells, dag = regression.cells, regression.offset.dag
    if not len(cells.rows):
        return cells.rows, None
    slopes, operands, _ = split_affine(cells.values)
    is_linear = np.isin(operands.refs, dag.variables)
    read_refs = np.concatenate([regression.parent_refs, cells.values.refs[~is_linear]])
    nodes, counts = np.unique(operands.refs[is_linear], return_counts=True)
    nodes = nodes[(counts == 1) & ~dag.mark_ancestors(read_refs)[nodes]]
    cell_indices = np.zeros(len(dag), np.int64)
    cell_indices[operands.refs[is_linear]] = np.flatnonzero(is_linear)
    normal, others = [], []
    for factor in select_factors(regression.others.latent, nodes):
        distribution = factor.distribution
        if distribution.spec.name == "dnorm" and is_untruncated(factor):
            normal.append((factor.x, *distribution.arguments))
        elif factor.censoring_bounds is None and distribution.spec.name != "dflat":
            others.append((factor.x, distribution.draw(len(factor))))
    variables = np.concatenate([NO_NODES, *(prior[0].refs for prior in normal + others)])
    indices = cell_indices[variables]
    return variables, build_imputation(cells, indices, slopes[indices], normal, others)


def _build_terms(joint: Joint, regression: Regression, effects: Expr, predictor: Expr) -> Terms:
    """Return the model's log density with the excluded slabs integrated out."""
    slab_count = len(regression.slabs)
    g = Expr(joint.dag, regression.indicators)
    mean, precision = regression.mean[:slab_count], regression.precision[:slab_count]
    parts = [
        0.5 * (g * log(precision)) - 0.5 * ((g * precision) * square(effects - mean)),
        -0.5 * math.log(2 * math.pi) * g,
        require_positive(precision),
    ]
    variables = np.concatenate([regression.indicators, regression.covariates])
    factors = select_factors(joint.latent, variables)
    response_mean, start = regression.offset + predictor, 0
    if len((cells := regression.cells).rows):
        products = cells.rows, effects.refs[cells.columns], cells.values.refs
        response_mean += sum_by_row(joint.dag, *products, len(regression.y))
    if regression.link in (LOGIT, PROBIT):
        response_mean = (ilogit if regression.link == LOGIT else phi)(response_mean)
    for factor in regression.likelihood:
        spec, arguments = factor.distribution.spec, factor.distribution.arguments
        parameters = [response_mean[start : start + len(factor)], *arguments[1:]]
        factors.append(replace(factor, distribution=Distribution(spec, parameters)))
        start += len(factor)
    parts += [f.distribution.log_density(f.x).broadcast_to((len(f),)) for f in factors]
    other_terms = LogDensity.from_joint(regression.others).terms
    return (other_terms + Terms.from_expressions(joint.dag, parts)).flatten()
