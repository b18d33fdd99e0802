"""Predictions: a model's nodes drawn forward, from posterior draws or from the prior."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from jagslite import data as data_files
from jagslite.dialects.detection import read_model
from jagslite.dialects.runjags import load_model_file
from jagslite.errors import Error, ModelError, UsageError
from jagslite.graph.arrays import Factor
from jagslite.graph.build import check_unused_data
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.graph.violations import find_parameter_violation
from jagslite.initialization import initial_values
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import ABSENT, NOT_A_NUMBER
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import parse_reference
from jagslite.results.fit import Fit
from jagslite.results.prior_draws import PriorDraws
from jagslite.results.trace import Labels
from jagslite.runtime import arguments, monitors
from jagslite.runtime.evaluation.dependencies import find_names
from jagslite.runtime.evaluation.derivation import DrawDeriver
from jagslite.runtime.evaluation.draw_evaluation import (
    Posterior,
    evaluate_draws,
    find_inputs,
)
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.log_likelihood import get_observed_values
from jagslite.runtime.evaluation.new_data import NewData
from jagslite.runtime.evaluation.prior_constraints import find_constrained_prior
from jagslite.runtime.evaluation.recoding import recode_new_data
from jagslite.runtime.evaluation.resampling import find_sources, get_source_draws, parse_resample
from jagslite.runtime.evaluation.specialization import SpecializedModel
from jagslite.runtime.evidence.priors import find_prior_constraints
from jagslite.runtime.labels import check_labels, find_labels, parse_labels


def predict(
    model: FittedModel,
    posterior: Posterior,
    dialect_name: str,
    new_data: Any,
    monitor: Sequence[str] | None,
    resample: Any,
) -> Fit:
    """Return posterior predictive draws. `Fit.predict` documents the arguments."""
    with np.errstate(all="ignore"):
        choices, joint = parse_resample(resample, model), Joint(model.graph)
        supplied, labels = dict[str, Floats](), model.data.labels
        if new_data is not None:
            supplied, labels = recode_new_data(model, data_files.load(new_data))
        data = NewData(model, supplied, [name for name, value in (choices or {}).items() if value])
        responses = [*model.observed_names, *(factor.array.name for factor in joint.censored)]
        if monitor is None:
            monitor = responses or [factor.array.name for factor in joint.forward]
        names = arguments.validate_names("monitor", monitor)
        specialized = SpecializedModel(model, data, _find_monitored_variables(model, names))
        sources = find_sources(model, joint, data, specialized, choices, posterior)
        result = simulate_forward(
            model,
            specialized.graph,
            find_labels(model.graph, labels, data.select_axis_labels()),
            names,
            responses,
            sources,
            posterior,
        )
    result.deriver = _build_deriver(model, data, labels, dialect_name, posterior.keys)
    return result


def _build_deriver(
    model: FittedModel,
    data: NewData,
    labels: Mapping[str, tuple[str, ...]],
    dialect_name: str,
    keys: list[int],
) -> DrawDeriver:
    """Return what `derive_nodes` needs, with the data that no relation defines as constants."""
    node_names = frozenset(relation.name for relation in model.relations)
    values = {name: x.copy() for name, x in data.values.items() if name not in node_names}
    constants = data_files.Dataset(
        values, {name: x for name, x in labels.items() if name in values}
    )
    return DrawDeriver(constants, dialect_name, node_names, keys)


def sample_prior(
    model: str | PathLike[str],
    data: Any = None,
    monitor: str | Iterable[str] | None = None,
    chains: int = 4,
    draws: int = 1000,
    seed: int | None = None,
    *,
    labels: Mapping[str, Any] | None = None,
    dialect: str = "auto",
) -> Fit:
    """Draw the parameters from their priors, and the responses given those parameters.

    Parameters
    ----------
    model : str or path
        BUGS text, or a file that holds it.
    data : optional
        Anything that `sample` takes as data. It gives sizes, covariates and the values of fixed
        parameters. The values of the responses are set aside.
    monitor : str or iterable of str, optional
        The nodes to keep. The default is the parameters and the responses.
    chains, draws : int
        The leading shape of the result. All draws are independent.
    seed : int, optional
        The same seed gives the same draws.
    labels : mapping of str to list, optional
        Names for the elements of a node, as in `jagslite.sample`.
    dialect : {"auto", "jags", "openbugs", "nimble"}, default "auto"
        The dialect of BUGS in which the model is written, as in `jagslite.sample`.

    Returns
    -------
    Fit
        The draws of each monitor, as (chain, draw, *shape).

    Raises
    ------
    ModelError
        If the model is invalid, a monitored node depends on an improper prior, or a constraint
        on the prior holds too rarely for rejection sampling.
    DataError
        If the data cannot be read or do not fit the model.
    UsageError
        If an argument is invalid.
    """
    chains = arguments.validate_count("chains", chains, 1, arguments.MAX_CHAINS)
    draws = arguments.validate_count("draws", draws, 1)
    key, *keys = initial_values.derive_chain_keys(
        arguments.validate_seed(seed), [data_files.Dataset()] * chains
    )
    tree, dataset = load_model_file(model, data)[:2]
    requested_labels = parse_labels(labels)
    dataset = replace(dataset, axis_labels=dataset.axis_labels | requested_labels)
    reading = read_model(tree, dataset, dialect, key)
    check_labels(reading.graph, reading.data, requested_labels)
    with np.errstate(all="ignore"):
        original = FittedModel(reading.tree, reading.data, key, reading.graph)
        check_unused_data(original.graph)
        if monitor is None:
            constraints = _find_constraint_names(original)
            responses = [name for name in original.observed_names if name not in constraints]
            monitor = [*monitors.get_default_monitors(original.graph), *responses]
        names = arguments.validate_names("monitor", monitor)
        result = simulate_prior(original, names, keys, draws, draws)
        constants = NewData(original, {}, ())
    result.deriver = _build_deriver(
        original, constants, reading.data.labels, reading.dialect.name, keys
    )
    return result


def simulate_prior(
    model: FittedModel, names: Sequence[str], keys: list[int], draw_count: int, min_count: int
) -> PriorDraws:
    """Return independent draws of the monitors `names`, with the responses' data set aside.

    Under a constraint that rarely holds, a chain may have only `min_count` of `draw_count` draws.
    """
    responses = model.responses - model.find_fixed_parameters() - model.dimensions.size_names
    variables = _find_monitored_variables(model, names)
    graph = SpecializedModel(model, NewData(model, {}, responses), variables).graph
    sources, prior = _sample_constrained_variables(model, graph, keys, draw_count, min_count)
    labels = find_labels(model.graph, model.data.labels, model.data.axis_labels)
    draws = simulate_forward(model, graph, labels, names, responses, sources, prior)
    result = PriorDraws(draws.traces, labels=draws.labels, iterations=prior.iterations)
    data_names = responses - _find_constraint_names(model)
    result.observed_values = {
        name: x.reshape(()) if x.shape == (1,) else x
        for name, x in get_observed_values(model.graph).items()
        if name in data_names
    }
    result.integer_names = find_integer_names(model.graph)
    return result


def _find_constraint_names(model: FittedModel) -> set[str]:
    """Return the observed variables that only constrain the prior."""
    return {f.array.name for f in find_prior_constraints(model.graph) if not f.censoring_bounds}


def find_integer_names(graph: Graph) -> frozenset[str]:
    """Return the variables that can take only integer values."""
    continuous = {f.array.name for f in graph.factors if not f.distribution.spec.discrete}
    return frozenset(
        name
        for name, array in graph.arrays.items()
        if name not in continuous
        and (graph.dag.are_integer(array.refs) | (array.refs == NOT_A_NUMBER)).all()
    )


@dataclass
class _GivenDraws:
    """Implements `Posterior` for the `draws` of the sorted `variables`."""

    iterations: range
    keys: list[int]
    variables: Ints
    draws: Floats

    def read_draws(self, variables: Ints) -> Floats:
        return self.draws[:, :, np.searchsorted(self.variables, variables)]


def _sample_constrained_variables(
    model: FittedModel, graph: Graph, keys: list[int], draw_count: int, min_count: int
) -> tuple[Ints, _GivenDraws]:
    """Return the source of each variable of `graph` that a constraint affects, and its draws."""
    sources, variables = np.full(len(graph.dag), ABSENT), NO_NODES
    draws = np.empty((len(keys), draw_count, 0))
    if prior := find_constrained_prior(model.graph):
        for factor in graph.factors:
            refs = model.arrays[factor.array.name].refs.ravel()[factor.elements]
            is_constrained = np.isin(refs, prior.variables) & factor.x.is_symbolic
            sources[factor.x.refs[is_constrained]] = refs[is_constrained]
        if (sources != ABSENT).any():
            variables = prior.variables
            draws = prior.sample_variables(model, keys, draw_count, min_count)
    return sources, _GivenDraws(range(1, draws.shape[1] + 1), keys, variables, draws)


def _find_monitored_variables(model: FittedModel, names: Iterable[str]) -> set[str]:
    variables = set()
    for text in names:
        try:
            reference = None if text in model.arrays else parse_reference(text)
        except Error:
            reference = None
        if (reference.name if reference else text) not in model.arrays:
            monitors.resolve_monitor(model.graph, None, text)  # raises, with a suggestion
        variables |= find_names([reference]) if reference else {text}
    if not variables:
        raise UsageError("there is nothing to predict", fix="Name some nodes in `monitor`.")
    return variables


def simulate_forward(
    model: FittedModel,
    graph: Graph,
    labels: Mapping[str, Labels],
    names: Iterable[str],
    responses: Collection[str],
    sources: Ints,
    posterior: Posterior,
) -> Fit:
    """Draw the variables of `graph` that have no fitted source, and replicate `responses`."""
    dag, has_source = graph.dag, np.append(sources != ABSENT, False)
    nodes, definitions, improper = [NO_NODES], [NO_NODES], []
    for factor in graph.factors:
        is_symbolic, distribution = factor.x.is_symbolic, factor.distribution
        is_drawn = is_symbolic & ~gather_mask(has_source, factor.x.refs)
        is_replicated = factor.array.name in responses and not distribution.spec.observable
        if not (is_drawn.any() or is_replicated):
            continue
        if not distribution.spec.can_draw or factor.is_mutually_bounded:
            improper.append((factor, is_replicated))
            continue
        if factor.censoring_bounds and not is_replicated and distribution.spec.is_truncatable:
            distribution = distribution.truncate(*factor.censoring_bounds)
        if is_drawn.any() and (violation := find_parameter_violation([factor])):
            raise violation
        draws = distribution.draw(len(factor)).refs.reshape(is_symbolic.shape)
        nodes.append(factor.x.refs[is_drawn])
        definitions.append(draws[is_drawn])
        if is_replicated:
            factor.array.refs = refs = factor.array.refs.copy()
            refs.reshape(-1)[factor.elements] = draws
    specs = {text: monitors.resolve_monitor(graph, None, text) for text in names}
    refs = monitors.flatten_refs(specs)
    if len(dag):  # otherwise every monitored node is a constant
        refs = dag.substitute(refs, np.concatenate(nodes), np.concatenate(definitions))
    x = Expr(dag, refs)
    variables = find_inputs(x)
    for factor, is_replicated in improper:
        is_monitored = any(spec.name == factor.array.name for spec in specs.values())
        is_input = np.isin(factor.x.refs, variables[~has_source[variables]]).any()
        if is_input or (is_replicated and is_monitored):
            raise _build_no_draws_error(factor)
    source_draws = get_source_draws(model, sources[variables], posterior)
    values = evaluate_draws(x, variables, source_draws, posterior.keys)
    monitors.warn_of_nan(graph, specs, values)
    traces = monitors.build_traces(specs, values)
    return Fit(traces, labels=labels, iterations=posterior.iterations)


def _build_no_draws_error(factor: Factor) -> ModelError:
    if factor.is_mutually_bounded:
        return ModelError(
            f"`{factor.format_label(0)}` cannot be drawn forward, as its prior is one of several "
            "that bound each other",
            factor.relation.position,
            "To draw from the prior, use `jagslite.sample` without the responses in the data.",
        )
    label, distribution = factor.format_label(0), factor.distribution.spec.name
    cause = f"`{label}` cannot be predicted: `{distribution}` has no draws"
    return ModelError(cause, factor.relation.position)
