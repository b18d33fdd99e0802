"""Recognition of a spike-and-slab regression, for the exact sampler and the variational solver.

The data are normal or logistic, with the predictor offset + Σⱼ xⱼ gⱼ θⱼ + Σₖ zₖ uₖ. Each indicator
gⱼ is 0 or 1, each slab θⱼ and covariate coefficient uₖ is normal, x and z are constants, and
nothing else in the density reads g, θ or u. The exact sampler also takes a probit link, an
indicator that several slabs share, and cells of x that depend on missing data.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jagslite.density.linear_predictor import LinearPredictor
from jagslite.density.log_density import LogDensity
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import (
    LinearForm,
    build_single_ref_rows,
    collect_linear_form,
    gather_mask,
)
from jagslite.ir.expr import Expr, get_operand
from jagslite.ir.expression_graph import NO_DEPENDENCY, NO_NODES, ExpressionGraph
from jagslite.ir.functions import ilogit, log, require_positive, where
from jagslite.ir.refs import ONE, ZERO
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library.special import phi
from jagslite.mcmc.spike_slab_imputation import Cells
from jagslite.mcmc.spike_slab_state import IDENTITY, LOGIT, PROBIT
from jagslite.planner.analysis.spike_slab_effects import (
    NotSpikeSlabError,
    build_rejection_error,
    collect_entries,
    combine_matrix_columns,
    concatenate_variables,
    is_indicator,
    is_untruncated,
    match_effects,
    resolve_matrix_products,
    select_factors,
    split_multipliers,
)

_MAX_STORED_ZEROS = 50_000_000  # that storing a sparse design in full may add
_MAX_GROUP_SIZE = 64  # a sweep reads each column once for each other column of its group


@dataclass(frozen=True)
class Regression:
    likelihood: list[Factor]
    link: int
    y: Floats
    dispersion: Expr  # of each y: its number of trials, or its precision
    offset: Expr
    indicators: Ints  # of each slab, in increasing order
    probability: Expr
    slabs: Ints
    covariates: Ints
    slab_columns: Floats  # (slab, observation), without `cells`
    covariate_columns: Floats
    cells: Cells
    mean: Expr  # of each coefficient's prior, given that it is included
    precision: Expr  # 0 for a flat prior
    others: Joint  # all the rest of the model
    parent_refs: Ints  # all that the density reads, except the predictor's switched terms

    @property
    def logistic(self) -> bool:
        return self.link == LOGIT

    @cached_property
    def columns(self) -> Floats:
        """The slabs' columns and then the covariates', as (coefficient, observation)."""
        return np.ascontiguousarray(np.concatenate([self.slab_columns, self.covariate_columns]))

    @property
    def log_odds(self) -> Expr:
        return build_log_odds(self.probability)

    def build_slab_draws(self, joint: Joint, effects: Ints) -> list[tuple[Ints, Ints]]:
        """Return each θ from its effect gθ. An excluded slab is drawn from its prior."""
        dag, draws = joint.dag, []
        slab_indices = _build_index_table(dag, self.slabs)
        for factor in select_factors(joint.latent, self.slabs):
            j = slab_indices[factor.x.refs]
            included, effect = Expr(dag, self.indicators[j]), Expr(dag, effects[j])
            draws.append(
                (factor.x.refs, where(included, effect, factor.distribution.draw(len(j))).refs)
            )
        return draws


def build_log_odds(probability: Expr) -> Expr:
    return log(probability) - log(1.0 - probability)


def recognize_regression(
    joint: Joint, max_covariate_count: int, is_exact: bool = False
) -> Regression:
    """Return the regression, or raise `NotSpikeSlabError` with the reason.

    Normal coefficients beyond `max_covariate_count` stay in the offset. With `is_exact`, the
    regressions that only the exact sampler takes are recognised too.
    """
    binary = [factor for factor in joint.latent if is_indicator(factor)]
    observed_arrays = {f.array for f in joint.observed} if is_exact and binary else set()
    missing = [factor for factor in joint.latent if factor.array in observed_arrays]
    # A binary array that is partly data holds either a covariate or indicators.
    unobserved = [factor for factor in binary if factor not in missing]
    if 0 < len(unobserved) < len(binary):
        with suppress(NotSpikeSlabError):
            return _match_regression(joint, unobserved, missing, max_covariate_count, is_exact)
    missing = [factor for factor in missing if factor not in binary]
    return _match_regression(joint, binary, missing, max_covariate_count, is_exact)


def _match_regression(
    joint: Joint,
    binary: list[Factor],
    missing: list[Factor],
    max_covariate_count: int,
    is_exact: bool,
) -> Regression:
    dag = joint.dag
    if not binary:
        cause = "the data depend on no inclusion indicator: an unknown `dbern` node, untruncated"
        raise NotSpikeSlabError(cause, next((f.relation.position for f in joint.observed), None))
    switched = dag.mark_descendants(concatenate_variables(binary))
    likelihood, observed, link = _split_likelihood(joint, switched, is_exact)
    predictor, dispersion = (
        _concatenate_arguments(likelihood, 0),
        _concatenate_arguments(likelihood, 1, default=ONE),
    )
    predictor = predictor if link == IDENTITY else get_operand(predictor)
    n = predictor.shape[0]

    form = collect_linear_form(dag, build_single_ref_rows(predictor.refs), n, switched)
    matrix = None
    if form is not None:
        form, matrix = resolve_matrix_products(dag, form, n, switched)
    if form is None or (form.first != ONE).any():
        raise build_rejection_error(
            likelihood[0], "has a predictor that is not linear in the indicators"
        )
    is_switched = form.second != ONE
    unswitched, form = form.take(np.flatnonzero(~is_switched)), form.take(is_switched)
    offset = unswitched.sum_coefficients(dag, unswitched.row, n)
    form, multipliers = split_multipliers(dag, form, concatenate_variables(missing))
    indicators, slabs, column, scale = match_effects(
        joint, binary, form, likelihood[0], _MAX_GROUP_SIZE if is_exact else 1
    )
    entries, cells = collect_entries(dag, form, multipliers, column, scale, n)
    mean, precision = _get_slab_priors(joint, indicators, slabs)

    others = copy.copy(joint)
    others.observed = observed
    others.latent = _exclude_variables(joint.latent, np.concatenate([indicators, slabs]))
    probability = get_parameter(binary, indicators, 0)
    readers = [
        (select_factors(binary, indicators), [probability]),
        (select_factors(joint.latent, slabs), [mean, precision]),
        (likelihood, [dispersion]),
    ]
    readers += [([f], f.get_parents()) for f in others.latent + others.observed + others.censored]
    _validate_no_other_readers(
        joint, indicators, slabs, [*readers, (likelihood, [offset, cells.values])]
    )
    parent_refs = np.concatenate([x.refs.ravel() for _, parents in readers for x in parents])
    covariates, linear = _find_covariates(
        others, offset, np.concatenate([parent_refs, cells.values.refs]), max_covariate_count
    )
    others.latent = _exclude_variables(others.latent, covariates)
    is_dependent = dag.mark_descendants(np.concatenate([indicators, slabs, covariates]))
    if LogDensity.from_joint(others).terms.intersect_mask(is_dependent).any():
        raise build_rejection_error(
            likelihood[0], "shares its coefficients with the cut points of an interval"
        )

    if matrix is None and (len(slabs) + len(covariates)) * n - len(column) > _MAX_STORED_ZEROS:
        raise build_rejection_error(
            likelihood[0], "has a design that is too large and sparse to store in full"
        )
    if matrix is None:
        slab_columns = entries.build_design_matrix(np.arange(len(slabs)), transposed=True)
    else:
        slab_columns = combine_matrix_columns(matrix, entries, len(slabs))
    covariate_entries = LinearPredictor(linear.row, linear.weight, linear.second, np.zeros(n))
    covariate_columns = covariate_entries.build_design_matrix(covariates, transposed=True)
    assert slab_columns is not None and covariate_columns is not None
    if not (np.isfinite(slab_columns).all() and np.isfinite(covariate_columns).all()):
        raise build_rejection_error(
            likelihood[0], "has a predictor with an infinite or undefined value in it"
        )
    mean, precision = (
        Expr(dag, np.concatenate([x.refs, get_parameter(joint.latent, covariates, k).refs]))
        for k, x in enumerate([mean, precision])
    )
    return Regression(
        likelihood,
        link,
        np.concatenate([factor.x.values for factor in likelihood]),
        dispersion,
        Expr(dag, dag.substitute(offset.refs, covariates, ZERO)),
        indicators,
        probability,
        slabs,
        covariates,
        slab_columns,
        covariate_columns,
        cells,
        mean,
        precision,
        others,
        np.concatenate([parent_refs, offset.refs]),
    )


def _split_likelihood(
    joint: Joint, switched: Mask, allows_probit: bool
) -> tuple[list[Factor], list[Factor], int]:
    """Return the observed nodes of the regression, the other observed nodes, and the link."""
    likelihood: list[Factor] = []
    rest: list[Factor] = []
    regression_link = IDENTITY
    for factor in joint.observed:
        name, rows = factor.distribution.spec.name, np.zeros(len(factor), bool)
        if name in ("dnorm", "dbern", "dbin") and is_untruncated(factor):
            first, link = _concatenate_arguments([factor], 0), IDENTITY
            if name == "dnorm":
                rows = first.is_symbolic
            elif not _concatenate_arguments([factor], 1).is_symbolic.any():
                rows, link = ilogit.matches(first), LOGIT
                if allows_probit and not rows.any():
                    rows, link = phi.matches(first), PROBIT
            rows &= gather_mask(switched, first.refs[rows]).any()
            if likelihood and link != regression_link:
                rows[:] = False
            regression_link = link if rows.any() else regression_link
        for kind, mask in ((likelihood, rows), (rest, ~rows)):
            kind += [factor.take(np.flatnonzero(mask))] if mask.any() else []
    if likelihood:
        return likelihood, rest, regression_link
    factor = next(
        (f for f in joint.observed + joint.censored + joint.latent if _depends_on(f, switched)),
        (joint.observed + joint.latent)[0],
    )
    if factor in joint.latent:
        cause = (
            "has a prior that depends on an indicator, and so is never exactly zero; the "
            "indicator must instead multiply it, in the predictor of observed data"
        )
    else:
        links = "logit or probit" if allows_probit else "logit"
        cause = (
            f"must be `dnorm`, or `dbern` or `dbin` with a {links} link and a known size, without "
            "truncation or censoring"
        )
    raise build_rejection_error(factor, cause)


def _get_slab_priors(joint: Joint, indicators: Ints, slabs: Ints) -> tuple[Expr, Expr]:
    """Return the mean and precision at g = 1. A pseudo-prior at g = 0 does not matter."""
    dag = joint.dag
    for factor in joint.latent:
        is_normal = factor.distribution.spec.name == "dnorm" and is_untruncated(factor)
        if not is_normal and (is_slab := np.isin(factor.x.refs, slabs)).any():
            cause = "is switched by an indicator, so its prior must be `dnorm`, without truncation"
            raise build_rejection_error(factor, cause, int(np.nonzero(is_slab)[0][0]))
    mean, precision = (get_parameter(joint.latent, slabs, k) for k in range(2))
    indicators, owners = np.unique(indicators, return_inverse=True)
    dependencies = dag.find_unique_dependencies(indicators, mean.refs, precision.refs)
    if (dependencies == NO_DEPENDENCY).all() or not (
        (dependencies == NO_DEPENDENCY) | (dependencies == owners)
    ).all():
        return mean, precision
    excluded, included = (
        [Expr(dag, dag.substitute(x.refs, indicators, g)) for x in (mean, precision)]
        for g in (ZERO, ONE)
    )
    if any((require_positive(prior[1]).refs != ZERO).any() for prior in (excluded, included)):
        return mean, precision
    return included[0], included[1]


def _validate_no_other_readers(
    joint: Joint, indicators: Ints, slabs: Ints, readers: list[tuple[list[Factor], list[Expr]]]
) -> None:
    variables = np.concatenate([indicators, slabs])
    is_dependent = joint.dag.mark_descendants(variables)
    for factors, parents in readers:
        refs = np.concatenate([NO_NODES, *(parent.refs.ravel() for parent in parents)])
        if gather_mask(is_dependent, refs).any():
            name = select_factors(
                joint.latent, variables[joint.dag.mark_ancestors(refs)[variables]]
            )[0].format_label(0)
            cause = f"`{factors[0].array.name}` depends on `{name}`, which may enter the model "
            cause += "only as indicator times slab in the predictor"
            raise NotSpikeSlabError(cause, factors[0].relation.position)


def _find_covariates(
    others: Joint, offset: Expr, parent_refs: Ints, max_count: int
) -> tuple[Ints, LinearForm]:
    """Return the normal or flat nodes that enter only the offset, linearly, and their entries."""
    dag = others.dag
    normal = [
        factor
        for factor in others.latent
        if factor.distribution.spec.name in ("dnorm", "dflat") and is_untruncated(factor)
    ]
    is_exclusive = dag.mark_ancestors(offset.refs) & ~dag.mark_ancestors(parent_refs)
    groups = sorted((f.x.refs[is_exclusive[f.x.refs]] for f in normal), key=len)
    group_count = np.searchsorted(
        np.cumsum([len(group) for group in groups]), max_count, side="right"
    )
    candidates = np.sort(np.concatenate([NO_NODES, *groups[:group_count]]))
    form = collect_linear_form(
        dag, build_single_ref_rows(offset.refs), offset.shape[0], dag.mark_descendants(candidates)
    )
    if form is None:
        return NO_NODES, LinearForm(NO_NODES, np.zeros(0), NO_NODES, NO_NODES, NO_NODES)
    is_linear = (form.first == ONE) & (form.factor == ONE) & np.isin(form.second, candidates)
    is_nonlinear = dag.mark_ancestors(
        np.concatenate([form.first[~is_linear], form.second[~is_linear]])
    )
    return candidates[~is_nonlinear[candidates]], form.take(
        is_linear & ~gather_mask(is_nonlinear, form.second)
    )


def _depends_on(factor: Factor, nodes: Mask) -> bool:
    return any(gather_mask(nodes, parent.refs).any() for parent in factor.get_parents())


def _exclude_variables(factors: list[Factor], variables: Ints) -> list[Factor]:
    kept = ((f, ~np.isin(f.x.refs, variables).reshape(len(f), -1).any(axis=1)) for f in factors)
    return [factor.take(np.flatnonzero(rows)) for factor, rows in kept if rows.any()]


def _build_index_table(dag: ExpressionGraph, nodes: Ints) -> Ints:
    indices = np.full(len(dag), NO_DEPENDENCY)
    indices[nodes] = np.arange(len(nodes))
    return indices


def _concatenate_arguments(factors: list[Factor], index: int, default: int = ZERO) -> Expr:
    """Return the scalar parameter `index` of every node of `factors`."""
    refs = [
        np.broadcast_to(
            f.distribution.arguments[index].refs
            if index < len(f.distribution.arguments)
            else default,
            len(f),
        )
        for f in factors
    ]
    return Expr(factors[0].x.dag, np.concatenate(refs))


def get_parameter(factors: list[Factor], variables: Ints, index: int) -> Expr:
    """Return the parameter `index` of the distribution of each of `variables`."""
    dag, selected = factors[0].x.dag, select_factors(factors, variables)
    if not selected:
        return Expr(dag, NO_NODES)
    return _concatenate_arguments(selected, index)[
        _build_index_table(dag, concatenate_variables(selected))[variables]
    ]
