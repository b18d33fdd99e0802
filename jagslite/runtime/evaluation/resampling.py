"""Choose the latent nodes that keep their posterior draws in a prediction.

A latent node is redrawn exactly when its unit is new or its own parents changed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jagslite.errors import UsageError, format_suggestion
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import ABSENT, are_nodes
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.runtime.evaluation.draw_evaluation import Posterior, evaluate_draws, find_inputs
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.new_data import NewData
from jagslite.runtime.evaluation.specialization import SpecializedModel

_COMPARED_DRAW_COUNT = 16  # per chain, at which a node's fitted and new parameters are compared
_PARAMETER_TOLERANCE = 1e-10  # relative


class _Match(NamedTuple):
    """The nodes that a new and a fitted factor have in common, in the same order."""

    new: Factor
    fitted: Factor


class ThinnedPosterior:
    """About `draw_count` evenly spaced draws of `posterior`, over all chains, or all if fewer."""

    def __init__(self, posterior: Posterior, draw_count: int) -> None:
        self._posterior, self.keys = posterior, posterior.keys
        self._step = max(len(self.keys) * len(posterior.iterations) // draw_count, 1)
        self.iterations = posterior.iterations[:: self._step]

    def read_draws(self, variables: Ints) -> Floats:
        return self._posterior.read_draws(variables)[:, :: self._step]


def parse_resample(resample: object, model: FittedModel) -> dict[str, bool] | None:
    """Return the argument `resample` as a mapping from variable names to whether to redraw."""
    if resample is None:
        return None
    if isinstance(resample, str):
        resample = [resample]
    if not isinstance(resample, Iterable):
        raise UsageError(f"`resample` is a name, a list of names or a mapping, not {resample!r}")
    items = resample.items() if isinstance(resample, Mapping) else ((x, True) for x in resample)
    choices = {}
    for name, is_redrawn in items:
        if not isinstance(name, str) or name not in model.stochastic_names:
            raise UsageError(
                f"`resample` names `{name}`, which is not a variable that is defined with `~`",
                fix=format_suggestion(str(name), model.stochastic_names),
            )
        if not isinstance(is_redrawn, bool | np.bool_):
            raise UsageError(f"`resample[{name!r}]` must be True or False, not {is_redrawn!r}")
        choices[name] = bool(is_redrawn)
    return choices


def get_source_draws(model: FittedModel, sources: Ints, posterior: Posterior) -> Floats:
    """Return the draws of the fitted graph's nodes `sources`, as (chain, draw, source)."""
    dag = model.graph.dag
    if np.isin(sources, dag.variables).all() and len(np.unique(sources)) == len(sources):
        return posterior.read_draws(sources)
    variables = find_inputs(Expr(dag, sources))
    draws = posterior.read_draws(variables)
    return evaluate_draws(Expr(dag, sources), variables, draws, posterior.keys)


def find_sources(
    model: FittedModel,
    joint: Joint,
    data: NewData,
    specialized: SpecializedModel,
    choices: Mapping[str, bool] | None,
    posterior: Posterior,
) -> Ints:
    """Return a table from each variable of the new graph to a fitted node, or to `ABSENT`.

    A variable takes the posterior draws of that node. `choices` overrides the rule by name.
    """
    graph, overrides = specialized.graph, choices or {}
    sources = np.full(len(graph.dag), ABSENT)
    for copy, name in specialized.fitted_copies.items():
        if copy in graph.arrays:
            refs = model.arrays[name].refs
            sources[graph.arrays[copy].refs[are_nodes(refs)]] = refs[are_nodes(refs)]
    informed = [f.x.refs[f.x.is_symbolic] for f in joint.latent + joint.censored]
    is_informed = model.graph.dag.build_mask(np.concatenate([sources[:0], *informed]))

    matches = []
    unknown_factors = [factor for factor in graph.factors if factor.x.is_symbolic.any()]
    for match in _match_factors(unknown_factors, model.graph.factors):
        name = match.new.array.name
        is_kept = gather_mask(is_informed, match.fitted.x.refs)
        if overrides.get(name, data.has_new_units(name)) or not is_kept.any():
            continue
        if match.new.x.shape != match.fitted.x.shape:
            if not any(map(data.is_replaced, model.dimensions.get_axes(name))):
                cause = f"the new data change the size of the node `{match.fitted.format_label(0)}`"
                raise UsageError(
                    f"{cause}, so it cannot keep its posterior draws",
                    match.new.relation.position,
                    f"To redraw all of it, pass `resample={name!r}`. To extend it, fit the model "
                    "with the new cases as missing values.",
                )
            continue
        is_kept &= match.new.x.is_symbolic
        if name not in overrides:
            indices = np.unravel_index(match.new.elements, match.new.array.refs.shape)
            for dimension, index in zip(model.dimensions.get_axes(name), indices, strict=True):
                is_kept &= ~np.isin(index, list(data.new_groups.get(dimension, ())))
        sources[match.new.x.refs[is_kept]] = match.fitted.x.refs[is_kept]
        if name not in overrides:
            matches.append(match)

    with_changed_parents = set()
    for match in matches:
        if match.new.array.name in specialized.affected_names:
            is_changed = _have_changed_parameters(model, match, sources, posterior)
            if is_changed.any():
                with_changed_parents.add(match.new.array.name)
                x = match.new.x[np.flatnonzero(is_changed)]
                sources[x.refs[x.is_symbolic]] = ABSENT
    for match in matches:
        axes = model.dimensions.get_axes(match.new.array.name)
        is_regrouped = any(data.is_replaced(d) and d not in model.serial_dimensions for d in axes)
        if is_regrouped and match.new.array.name in with_changed_parents:
            sources[match.new.x.refs[match.new.x.is_symbolic]] = ABSENT
    factors = [match.new for match in matches]
    _redraw_descendants(factors, sources)
    if choices is None:
        _check_ambiguity(model, data, graph.factors, sources, with_changed_parents)
    return sources


def _match_factors(new: list[Factor], fitted: list[Factor]) -> Iterator[_Match]:
    """Yield the nodes that have the same relation and first element in both."""
    by_relation = defaultdict(list)
    for other in fitted:
        by_relation[other.array.name, other.relation.position].append(other)
    for factor in new:
        for other in by_relation[factor.array.name, factor.relation.position]:
            if factor.array.refs.ndim != other.array.refs.ndim:
                continue
            shape = np.maximum(factor.array.refs.shape, other.array.refs.shape)
            keys = [
                np.ravel_multi_index(
                    np.unravel_index(f.elements.reshape(len(f), -1)[:, 0], f.array.refs.shape),
                    shape,
                )
                for f in (factor, other)
            ]
            _, indices, fitted_indices = np.intersect1d(keys[0], keys[1], return_indices=True)
            if len(indices):
                yield _Match(_take_nodes(factor, indices), _take_nodes(other, fitted_indices))


def _take_nodes(factor: Factor, indices: Ints) -> Factor:
    """Return the nodes `indices` of `factor`, in that order."""
    return Factor(
        factor.relation,
        factor.array,
        factor.elements[indices],
        factor.x[indices],
        factor.distribution.take(indices),
    )


def get_parent_refs(factor: Factor) -> Ints:
    """Return the parameters and truncation bounds of each node, as (node, parameter)."""
    columns = [parent.refs.reshape(parent.shape[0], -1) for parent in factor.get_parents()]
    columns = [np.broadcast_to(refs, (len(factor), refs.shape[1])) for refs in columns]
    return np.hstack([np.empty((len(factor), 0), np.int64), *columns])


def concatenate_parent_refs(factors: Iterable[Factor]) -> Ints:
    """Return the parameters and bounds of all of `factors`, in one flat array."""
    return np.concatenate([NO_NODES, *(x.refs.ravel() for f in factors for x in f.get_parents())])


def _have_changed_parameters(
    model: FittedModel, match: _Match, sources: Ints, posterior: Posterior
) -> Mask:
    """Return a mask of the nodes whose parameters differ from the fitted ones at the same draws."""
    refs, fitted_refs = map(get_parent_refs, match)
    if refs.shape != fitted_refs.shape:
        return np.ones(len(refs), bool)
    x, fitted_x = Expr(match.new.x.dag, refs.ravel()), Expr(model.graph.dag, fitted_refs.ravel())
    inputs = find_inputs(x)
    inputs = inputs[sources[inputs] != ABSENT]  # the others are NaN, and so count as changed
    fitted_nodes = Expr(fitted_x.dag, np.append(fitted_x.refs, sources[inputs]))
    variables = find_inputs(fitted_nodes)
    step = max(len(posterior.iterations) // _COMPARED_DRAW_COUNT, 1)
    draws = posterior.read_draws(variables)[:, ::step]
    fitted_values, input_values = np.split(
        evaluate_draws(fitted_nodes, variables, draws, posterior.keys), [refs.size], axis=2
    )
    values = evaluate_draws(x, inputs, input_values, posterior.keys)
    is_close = np.isclose(values, fitted_values, rtol=_PARAMETER_TOLERANCE, atol=0, equal_nan=True)
    return np.asarray(~is_close.reshape(-1, *refs.shape).all(axis=(0, 2)))


def _redraw_descendants(factors: list[Factor], sources: Ints) -> None:
    """Remove from `sources` each node of `factors` that descends from a redrawn variable."""
    if not factors:
        return
    dag = factors[0].x.dag
    links = [
        (factor.x.refs.reshape(len(factor), -1), get_parent_refs(factor)) for factor in factors
    ]
    redrawn = dag.variables[sources[dag.variables] == ABSENT]
    is_descendant = dag.mark_descendants(redrawn)
    if not any(gather_mask(is_descendant, parents).any() for _, parents in links):
        return
    from scipy import sparse  # slow to import, and rarely needed

    # One vertex for each node of `dag`, one for each node of `factors`, and a root.
    node_count = vertex_count = len(dag)
    users = np.repeat(np.arange(node_count), np.diff(dag.start[: node_count + 1]))
    edges = [(dag.operands[: len(users)], users)]
    for elements, parents in links:
        vertices = vertex_count + np.arange(len(elements))
        edges.append((parents.ravel(), np.repeat(vertices, parents.shape[1])))
        edges.append((np.repeat(vertices, elements.shape[1]), elements.ravel()))
        vertex_count += len(elements)
    edges.append((np.full(len(redrawn), vertex_count), redrawn))
    tails, heads = map(np.concatenate, zip(*edges, strict=True))
    is_edge = are_nodes(tails) & are_nodes(heads)
    adjacency = sparse.csr_array(
        (np.ones(is_edge.sum()), (tails[is_edge], heads[is_edge])), (vertex_count + 1,) * 2
    )
    reached = sparse.csgraph.breadth_first_order(adjacency, vertex_count, return_predecessors=False)
    sources[reached[reached < len(sources)]] = ABSENT


def _check_ambiguity(
    model: FittedModel,
    data: NewData,
    factors: list[Factor],
    sources: Ints,
    with_changed_parents: set[str],
) -> None:
    """Raise `UsageError` where the data do not say whether a variable's units are new."""
    for factor in factors:
        name, x = factor.array.name, factor.x
        for dimension in data.ambiguous.keys() & set(model.dimensions.get_axes(name)):
            is_resized = dimension in data.lengths
            is_series = dimension in model.serial_dimensions
            if name in model.responses:
                is_ambiguous = is_resized and model.is_recursive(name) and name not in data.supplied
            else:
                is_kept = bool((sources[x.refs[x.is_symbolic]] != ABSENT).any())
                is_ambiguous = is_kept and (is_resized or name not in with_changed_parents)
            if is_ambiguous:
                covariate = data.ambiguous[dimension]
                fix = (
                    f"Pass `resample={name!r}` to redraw it, or "
                    f"`resample={{{name!r}: False}}` to keep its fitted values by position."
                )
                if is_series:
                    fix += (
                        f" To forecast, give the fitted `{covariate}` followed by the new values."
                    )
                raise UsageError(
                    f"the new `{covariate}` may belong to the fitted "
                    f"{'series' if is_series else 'units'} of `{name}`, or to a new set",
                    factor.relation.position,
                    fix,
                )
