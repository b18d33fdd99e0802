"""Resolve `names` and `group_by` to the sets of observations that are held out together."""

import math
from typing import NamedTuple

import numpy as np

from jagslite.errors import UsageError
from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.jit.pointers import Floats, Ints
from jagslite.results.draws import Draws
from jagslite.results.run_protocols.criteria import ObservationSelection
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.grouping import NO_GROUP, resolve_grouping
from jagslite.runtime.evaluation.predictive.terms import ModelTerms
from jagslite.runtime.evaluation.predictive.units import NO_SET
from jagslite.runtime.evidence.priors import find_prior_constraints
from jagslite.runtime.monitors import MonitorSpec, build_traces


class HeldOutSets(NamedTuple):
    labels: list[str]
    term_sets: Ints  # the set of each term, or NO_SET


def get_first_elements(factor: Factor) -> Ints:
    """Return the flat index that identifies each node of `factor` in its array."""
    return factor.elements.reshape(len(factor), -1)[:, 0]


def select_observations(terms: ModelTerms, selection: ObservationSelection) -> HeldOutSets:
    """Return one set for each observation that `selection.names` selects."""
    arrays = _index_observations(terms)
    if not arrays:
        raise UsageError("the model has no observed node, so it has no log-likelihood")
    for name in selection.names or ():
        if str(name).partition("[")[0].strip() not in arrays:
            raise UsageError(f"`{name}` is not observed; these are: {', '.join(arrays)}")
    specs = {name: MonitorSpec.from_array(name, x.view(np.int64)) for name, x in arrays.items()}
    row = np.concatenate([x.ravel() for x in arrays.values()])
    indices = Draws(build_traces(specs, row[None, None]), labels=selection.labels)
    labels: dict[int, str] = {}
    for trace in indices.select_traces(selection.names).values():
        defined = trace.defined_indices
        selected = trace.columns[0, 0][defined].astype(int).tolist()
        labels.update(zip(selected, trace.format_element_names(defined), strict=True))
    if not labels:
        raise UsageError("none of the selected nodes is observed")
    term_sets = np.full(len(terms.refs), NO_SET)
    term_sets[list(labels)] = np.arange(len(labels))
    return HeldOutSets(list(labels.values()), term_sets)


def select_sets(
    compiled: CompiledModel, graph: Graph, terms: ModelTerms, selection: ObservationSelection
) -> HeldOutSets:
    """Return the observations or groups of `selection`, in `graph`, which `terms` describes."""
    if selection.names is None and (constraints := find_prior_constraints(graph)):
        prior_names = {factor.array.name for factor in constraints}
        names = [name for name in _index_observations(terms) if name not in prior_names]
        selection = selection._replace(names=names or None)
    observations = select_observations(terms, selection)
    if selection.group_by is None:
        return observations
    arrays = _index_observations(terms)
    selected_terms = np.flatnonzero(observations.term_sets != NO_SET)
    masks = {name: np.isin(x, selected_terms) for name, x in arrays.items()}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    model = FittedModel(compiled.tree, compiled.spec.data, compiled.spec.key, graph)
    grouping = resolve_grouping(model, selection.group_by, masks)
    term_sets = np.full(len(terms.refs), NO_SET)
    for name, groups in grouping.indices.items():
        is_grouped = groups != NO_GROUP
        term_sets[arrays[name][is_grouped].astype(np.int64)] = groups[is_grouped]
    return HeldOutSets(list(grouping.labels), term_sets)


def _index_observations(terms: ModelTerms) -> dict[str, Floats]:
    """Return each observed variable with the term of each node at its first element, or NaN."""
    arrays: dict[str, Floats] = {}
    first_term = 0
    for factor in terms.observations:
        array = arrays.setdefault(factor.array.name, np.full(factor.array.refs.shape, math.nan))
        array.reshape(-1)[get_first_elements(factor)] = first_term + np.arange(len(factor))
        first_term += len(factor)
    return arrays
