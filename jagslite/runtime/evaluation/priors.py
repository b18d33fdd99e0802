"""The priors of a fitted model: draws from them, and their densities."""

from collections.abc import Mapping, Sequence

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.errors import UsageError, format_suggestion
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import NOT_A_NUMBER, ZERO, are_nodes
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.results.prior_draws import PriorDraws
from jagslite.results.trace import Trace
from jagslite.runtime.evaluation.draw_evaluation import Posterior, find_inputs
from jagslite.runtime.evaluation.expectations import get_product_operands
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.prediction import simulate_prior
from jagslite.runtime.evaluation.prior_constraints import find_constrained_prior
from jagslite.runtime.evaluation.resampling import (
    concatenate_parent_refs,
    get_parent_refs,
    get_source_draws,
)
from jagslite.runtime.evidence.priors import find_prior_tricks
from jagslite.runtime.monitors import MonitorSpec, build_traces, flatten_refs, resolve_monitor
from jagslite.warning_context import collect_warnings

_NORMAL_NAMES = ("dnorm", "dmnorm", "dmnorm.vcov")
_MIN_DRAW_COUNT = 50  # in each chain, under a constraint that rarely holds


def sample_proper_priors(
    model: FittedModel, posterior: Posterior, names: Sequence[str], draw_count: int
) -> PriorDraws:
    """Return prior draws of those of the monitors `names` that descend from no improper prior."""
    improper = [factor for factor in model.graph.factors if not factor.distribution.spec.can_draw]
    if constrained := find_constrained_prior(model.graph):
        improper = [f for f in improper if not np.isin(f.x.refs, constrained.variables).all()]
        if not constrained.is_proper(model, posterior.keys):
            improper += constrained.priors
    proper = model.arrays.keys() - model.dependencies.find_descendants(
        f.array.name for f in improper
    )
    names = [text for text in names if text.partition("[")[0].strip() in proper]
    if not names:
        return PriorDraws({})
    with collect_warnings():  # a vague prior may underflow, which gives NaN to its descendants
        min_count = min(draw_count, _MIN_DRAW_COUNT)
        return simulate_prior(model, names, posterior.keys, draw_count, min_count)


def compute_log_prior(
    model: FittedModel, posterior: Posterior, names: Sequence[str] | None
) -> dict[str, Trace]:
    """Return the log density of the unknown nodes of `names`; by default, of the top level.

    The value of a multivariate node is in its first element, and other elements are NaN.
    """
    joint = Joint(model.graph)
    factors = [f for f in joint.latent + joint.forward if not f.distribution.spec.observable]
    if names is None:
        factors = _find_top_level_priors(joint)
    else:
        known_names = {factor.array.name for factor in factors}
        for name in names:
            if not isinstance(name, str) or name not in known_names:
                raise UsageError(
                    f"`priors` names `{name}`, which is not an unknown variable with a `~`",
                    fix=format_suggestion(str(name), known_names),
                )
        factors = [factor for factor in factors if factor.array.name in names]
    factors += _select_tricks(model, factors)
    arrays: dict[str, Ints] = {}
    for factor in sorted(factors, key=lambda factor: factor.relation.index):
        refs = arrays.setdefault(factor.array.name, np.full(factor.array.refs.shape, NOT_A_NUMBER))
        term = factor.distribution.log_density(factor.x).broadcast_to((len(factor),))
        refs.reshape(-1)[factor.elements.reshape(len(factor), -1)[:, 0]] = term.refs
    specs = {name: MonitorSpec.from_array(name, refs) for name, refs in arrays.items()}
    return build_traces(specs, get_source_draws(model, flatten_refs(specs), posterior))


def _select_tricks(model: FittedModel, priors: list[Factor]) -> list[Factor]:
    """Return the zeros and ones tricks that are part of the densities of `priors`.

    A trick that reads several variables is taken to be a lower level of a hierarchy, unless it is
    a single node.
    """
    selected = []
    for trick in find_prior_tricks(model.graph):
        inputs = find_inputs(concatenate(trick.get_parents()))
        reading = [f for f in priors if np.isin(f.x.refs, inputs).any()]
        if reading and (len(trick) == 1 or np.isin(inputs, reading[0].x.refs).all()):
            selected.append(trick)
    return selected


def compute_total_log_likelihood(model: FittedModel, posterior: Posterior) -> Floats:
    """Return the log-likelihood given all unknown nodes, as (chain, draw)."""
    trick_arrays = [factor.array for factor in find_prior_tricks(model.graph)]
    pointwise = Joint(model.graph).build_pointwise_log_likelihood()
    terms = [term for factor, term in pointwise if factor.array not in trick_arrays]
    total = concatenate([*terms, Expr(model.graph.dag, np.array([ZERO]))]).sum()
    return get_source_draws(model, total.refs.reshape(1), posterior)[:, :, 0]


def _find_top_level_priors(joint: Joint) -> list[Factor]:
    """Return the priors that are not the distribution of a lower level of a hierarchy.

    These are the nodes with constant parameters, other than missing data and the standardised
    effects of a non-centred hierarchy, and the conjugate priors of `_is_conjugate_prior`.
    """
    dag, data_factors = joint.dag, joint.observed + joint.censored
    data_names = {factor.array.name for factor in data_factors}
    is_scaled = _mark_scaled_nodes(dag, concatenate_parent_refs(data_factors + joint.latent))
    is_read_by_data = dag.mark_ancestors(concatenate_parent_refs(data_factors))
    priors = []
    for factor in joint.latent:
        if factor.array.name in data_names or _is_standardized_effect(factor, is_scaled):
            continue
        is_top_level = ~are_nodes(get_parent_refs(factor)).any(axis=1)
        if _is_conjugate_prior(factor, is_read_by_data):
            priors.append(factor)
        elif is_top_level.any():
            priors.append(factor.take(np.flatnonzero(is_top_level)))
    return priors


def _is_conjugate_prior(factor: Factor, is_read_by_data: Mask) -> bool:
    """Return whether `factor` is like `b ~ dnorm(0, k * tau)`, for the data's precision `tau`."""
    parents = [parent for parent in factor.get_parents() if parent.is_symbolic.any()]
    if factor.distribution.spec.name not in _NORMAL_NAMES or not parents:
        return False
    inputs = np.concatenate([find_inputs(parent) for parent in parents])
    has_constant_mean = not factor.distribution.parameters[0].is_symbolic.any()
    return has_constant_mean and bool(is_read_by_data[inputs].all())


def _mark_scaled_nodes(dag: ExpressionGraph, roots: Ints) -> Mask:
    """Return a mask of the ancestors of `roots` that multiply an unknown positive scale."""
    nodes = np.flatnonzero(dag.mark_ancestors(roots))
    pairs = get_product_operands(dag, nodes[dag.code[nodes] == op.SUM])
    pairs = pairs[are_nodes(pairs).all(axis=1)]
    is_scale = (dag.low[pairs] >= 0) & (dag.is_integer[pairs] == 0)
    return dag.build_mask(pairs[is_scale[:, ::-1]])


def _is_standardized_effect(factor: Factor, is_scaled: Mask) -> bool:
    """Return whether `factor` is like `e[i] ~ dnorm(0, 1)` in `mu + sigma * e[i]`."""
    distribution = factor.distribution
    if distribution.spec.name not in (*_NORMAL_NAMES, "dt") or factor.array.refs.size < 2:
        return False
    location, precision = (parameter.values for parameter in distribution.parameters[:2])
    is_standard = (location == 0).all() and np.isin(precision, (0, 1)).all()
    return bool(is_standard and gather_mask(is_scaled, factor.x.refs).any())


def compute_prior_densities(model: FittedModel, grids: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the density on `grids[text]` of each scalar node `text` that has a fixed prior.

    A constrained node is left out. The density of an improper prior is not normalised.
    """
    dag, log_densities = model.graph.dag, {}
    factors = [f for f in model.graph.factors if f.x.refs.ndim == 1 and not f.censoring_bounds]
    constrained = find_constrained_prior(model.graph)
    for text, grid in grids.items():
        if text.partition("[")[0] not in model.graph.arrays:
            continue
        ref = resolve_monitor(model.graph, None, text).refs
        if constrained and np.isin(ref, constrained.variables).any():
            continue
        for factor in factors:
            for row in np.flatnonzero((factor.x.refs == ref) & factor.x.is_symbolic):
                node = factor.take(np.array([row]))
                if not are_nodes(get_parent_refs(node)).any():
                    x = Expr(dag, NO_NODES).wrap_operand(grid)
                    log_densities[text] = node.distribution.log_density(x)
    return {
        text: np.nan_to_num(np.exp(evaluate(x) if x.is_symbolic.any() else x.values), posinf=np.nan)
        for text, x in log_densities.items()
    }
