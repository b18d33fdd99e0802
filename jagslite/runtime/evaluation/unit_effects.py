"""Choose the latent variables that a predictive check draws again from their distributions.

A replicate that keeps a unit's fitted latent nodes imitates that unit's data, whatever the model.
Redrawing them gives the mixed predictive check of Gelman, Meng and Stern (1996) and of Marshall
and Spiegelhalter (2003).

A variable and its latent descendants link the observations that depend on the same nodes of them.
If that leaves several connected components, the variable is redrawn when
- it is discrete, as an occupancy state is; its components are then the units; or
- each component lies within one observation, one unit or one group.
A variable with a vague prior is a set of separate parameters, and keeps its posterior draws.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.evaluation.draw_evaluation import Posterior
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.grouping import NO_GROUP
from jagslite.runtime.evaluation.resampling import (
    ThinnedPosterior,
    concatenate_parent_refs,
    get_parent_refs,
    get_source_draws,
)

# The spread of the posterior draws on the prior's quantile scale, relative to that of the prior,
# below which a prior is vague. A distribution with fitted parameters may be wide for few units.
_MIN_RELATIVE_SPREAD, _MIN_RELATIVE_SPREAD_IF_FITTED = 0.6, 0.15
_SPREAD_NODE_COUNT, _SPREAD_DRAW_COUNT = 100, 1000


class UnitEffects(NamedTuple):
    """The variables to redraw, and the unit of each element of each checked variable."""

    names: set[str]
    unit_indices: dict[str, Ints]


def find_unit_effects(
    model: FittedModel,
    joint: Joint,
    posterior: Posterior,
    observations: list[Factor],
    group_indices: Mapping[str, Ints] | None,
    constraints: Collection[Factor],
) -> UnitEffects:
    """Return the effects of the units of `observations`. Parents of `constraints` are kept."""
    is_constrained = joint.dag.mark_ancestors(concatenate_parent_refs(constraints))
    data_names = {factor.array.name for factor in observations}
    factors_by_name: dict[str, list[Factor]] = {}
    for factor in joint.latent:
        if factor.array.name not in data_names:
            factors_by_name.setdefault(factor.array.name, []).append(factor)
    kept_names = {
        factor.array.name
        for factor in joint.latent
        if not factor.distribution.spec.draw
        or factor.censoring_bounds
        or gather_mask(is_constrained, factor.x.refs).any()
    }

    def find_components(names: Collection[str]) -> Ints:
        descendants = model.value_dependencies.find_descendants(names)
        latent = [factor for factor in joint.latent if factor.array.name in descendants]
        return _find_components(joint, latent, observations)

    components_by_name = {}
    for name, factors in factors_by_name.items():
        descendants = model.value_dependencies.find_descendants([name]) - data_names
        if sum(map(len, factors)) < 2 or descendants & kept_names:
            continue
        if name in model.observed_names and not _is_known_state(model, factors[0]):
            continue
        components = find_components([name])
        if len(np.unique(components[components != NO_GROUP])) > 1:
            components_by_name[name] = components

    def is_population(name: str) -> bool:
        return not _has_vague_prior(model, max(factors_by_name[name], key=len), posterior)

    discrete = {n for n in components_by_name if factors_by_name[n][0].distribution.spec.discrete}
    names = set(filter(is_population, discrete))
    node_indices = np.arange(sum(map(len, observations)))
    units = find_components(names) if names else node_indices
    units = np.where(units == NO_GROUP, units.max() + 1 + node_indices, units)
    partitions = [units]
    if group_indices is not None:
        first_elements = [
            (f.array.name, f.elements.reshape(len(f), -1)[:, 0]) for f in observations
        ]
        partitions.append(np.concatenate([group_indices[n].ravel()[k] for n, k in first_elements]))
    for name in components_by_name.keys() - discrete:
        is_local = any(_is_nested(components_by_name[name], each) for each in partitions)
        if is_local and is_population(name):
            names.add(name)
    return UnitEffects(names, _scatter_to_elements(observations, units))


def _is_known_state(model: FittedModel, factor: Factor) -> bool:
    """Return whether a partly observed variable is a latent state, of which some are known.

    Detections reveal presence or survival, and a few given labels identify a mixture. The
    alternative is a covariate with missing values, on which the replicates condition.
    """
    values, is_modeled = model.get_response_values(factor.array.name)
    known_values = values[is_modeled & ~np.isnan(values)]
    return factor.distribution.spec.discrete and (
        len(np.unique(known_values)) == 1
        or 2 * len(known_values) < int(is_modeled.sum())
        or model.is_recursive(factor.array.name)
    )


def _find_components(joint: Joint, latent: list[Factor], observations: list[Factor]) -> Ints:
    """Return the component of each of `observations`, or `NO_GROUP` if it reads no `latent`."""
    dag, factors = joint.dag, [*latent, *observations]
    variables = np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in latent)])
    is_linked = dag.mark_descendants(variables)
    is_required = dag.mark_ancestors(concatenate_parent_refs(factors))
    # One vertex for each node of `dag`, followed by one for each node of `factors`.
    vertex_count = len(dag)
    users = np.repeat(np.arange(vertex_count), np.diff(dag.start[: vertex_count + 1]))
    operands = dag.operands[: len(users)]
    is_edge = is_required[users] & gather_mask(is_linked, operands)
    edges = [(operands[is_edge], users[is_edge])]
    for factor in factors:
        refs = np.hstack([get_parent_refs(factor), factor.x.refs.reshape(len(factor), -1)])
        is_edge = gather_mask(is_linked, refs)
        edges.append((refs[is_edge], vertex_count + np.nonzero(is_edge)[0]))
        vertex_count += len(factor)
    tails, heads = map(np.concatenate, zip(*edges, strict=True))
    adjacency = sparse.csr_array((np.ones(len(tails)), (tails, heads)), (vertex_count,) * 2)
    components = sparse.csgraph.connected_components(adjacency, directed=False)[1].astype(np.int64)
    observed_components = components[vertex_count - sum(map(len, observations)) :]
    return np.where(
        np.isin(observed_components, components[variables]), observed_components, NO_GROUP
    )


def _is_nested(components: Ints, partition: Ints) -> bool:
    """Return whether each of `components` lies within one class of `partition`."""
    is_assigned = (components != NO_GROUP) & (partition != NO_GROUP)
    components, partition = components[is_assigned], partition[is_assigned]
    classes = np.empty(components.max(initial=0) + 1, np.int64)
    classes[components] = partition
    return bool(len(components) and (classes[components] == partition).all())


def _has_vague_prior(model: FittedModel, factor: Factor, posterior: Posterior) -> bool:
    """Return whether the posterior draws of all nodes together fill little of their prior."""
    if factor.distribution.spec.name == "dbern":
        return False
    factor = factor.take(np.arange(0, len(factor), -(-len(factor) // _SPREAD_NODE_COUNT)))
    is_unknown = factor.x.is_symbolic
    draws = factor.distribution.draw(len(factor)).refs.reshape(is_unknown.shape)
    refs = np.concatenate([factor.x.refs[is_unknown], draws[is_unknown]])
    values = get_source_draws(model, refs, ThinnedPosterior(posterior, _SPREAD_DRAW_COUNT))
    fitted, prior = np.split(values.reshape(-1, len(refs)), 2, axis=1)
    prior = np.sort(prior, axis=0)

    def compute_spread(x: Floats) -> float:
        """Return the standard deviation of the mid-ranks of `x` among the draws of the prior."""
        pairs = list(zip(prior.T, x.T, strict=True))
        ranks = [a.searchsorted(b, "left") + a.searchsorted(b, "right") for a, b in pairs]
        sampling_variance = len(prior)  # of twice the rank of the prior's median
        return float(np.sqrt(max(np.var(ranks) - sampling_variance, 0)))

    is_fitted = any(parent.is_symbolic.any() for parent in factor.get_parents())
    threshold = _MIN_RELATIVE_SPREAD_IF_FITTED if is_fitted else _MIN_RELATIVE_SPREAD
    return not compute_spread(fitted) >= threshold * compute_spread(prior)


def _scatter_to_elements(observations: list[Factor], node_values: Ints) -> dict[str, Ints]:
    arrays: dict[str, Ints] = {}
    parts = np.split(node_values, np.cumsum([len(factor) for factor in observations])[:-1])
    for factor, part in zip(observations, parts, strict=True):
        array = arrays.setdefault(factor.array.name, np.full(factor.array.refs.shape, NO_GROUP))
        array.reshape(-1)[factor.elements.reshape(len(factor), -1)] = part[:, None]
    return arrays
