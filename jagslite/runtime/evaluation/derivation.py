"""Derived nodes: new BUGS relations, evaluated at each draw of a fit.

The relations get a graph of their own, whose inputs stand for the nodes of the fit. So the model's
graph gains no variable, and only the elements that the relations read are computed.
"""

import re
import zlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from jagslite import data as data_files
from jagslite.data import Dataset
from jagslite.dialects.translation import translate_tree
from jagslite.errors import DataError, ModelError, UsageError
from jagslite.graph.arrays import InputArray
from jagslite.graph.build import build_forward_values
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.language import parse_text, tree
from jagslite.language.extensions import validate_jags_syntax
from jagslite.language.traversal import iterate_nodes
from jagslite.results.draw_storage import concatenate_columns
from jagslite.results.draws import Draws
from jagslite.results.trace import Labels, Trace
from jagslite.runtime import labels, monitors
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.draw_evaluation import (
    Posterior,
    evaluate_draws,
    find_inputs,
)
from jagslite.runtime.evaluation.model_nodes import compute_node_draws
from jagslite.runtime.storage.recording import DerivedRelations
from jagslite.runtime.storage.run_record import RunRecord

_MODEL_BLOCK = re.compile(r"^\s*model\s*\{", re.MULTILINE)
_Derived: TypeAlias = tuple[dict[str, Trace], dict[str, Labels]]


def derive_from_run(
    compiled: CompiledModel,
    posterior: Posterior,
    record: RunRecord,
    fit: Draws,
    request: DerivedRelations,
) -> _Derived:
    """Return the draws and labels of derived nodes that may read any node of `compiled`."""
    graph, spec = compiled.graph, compiled.spec
    node_names = {*graph.arrays, *graph.data, "deviance"}
    # Later relations may read the data of earlier ones.
    constants = data_files.load([spec.data, *(each.data for each in record.derivations)])
    derivation = _Derivation(
        request, constants, spec.dialect.name, node_names, record.derived_traces
    )
    with np.errstate(all="ignore"):
        model_refs = {name: _get_model_refs(compiled, name) for name in derivation.node_references}
    inputs = {}
    for name, refs in model_refs.items():
        is_variable = are_nodes(refs.ravel()).reshape(refs.shape)
        is_integer = graph.dag.are_integer(refs.ravel()).reshape(refs.shape)
        inputs[name] = InputArray(decode_constants(refs), is_variable, is_integer)

    def read_nodes(masks: Mapping[str, Mask]) -> Floats:
        refs = [NO_NODES, *(model_refs[name][mask] for name, mask in masks.items())]
        return compute_node_draws(compiled, posterior, record, np.concatenate(refs))

    return derivation.compute_traces(fit, posterior.keys, inputs, read_nodes)


@dataclass(frozen=True)
class DrawDeriver:
    """Implements `NodeDeriver` for draws without a run. `data` has the constants of their model."""

    data: Dataset
    dialect_name: str
    node_names: frozenset[str]  # of the model's other variables
    keys: list[int]

    def derive_traces(self, fit: Draws, relations: str, data: Dataset) -> _Derived:
        traces = {name: trace for name, trace in fit.traces.items() if name == trace.name}
        request, unstored = DerivedRelations(relations, data), self.node_names - traces.keys()
        derivation = _Derivation(request, self.data, self.dialect_name, unstored, traces)
        for name, reference in derivation.node_references.items():
            cause = f"these draws do not include all of `{name}`"
            raise ModelError(cause, reference.position, "Add it to the argument `monitor`.")
        no_draws = np.empty((fit.chains, fit.draws, 0))
        return derivation.compute_traces(fit, self.keys, {}, lambda _: no_draws)


class _Derivation:
    """Relations that may read `constants`, the model's `node_names`, and the stored `traces`."""

    def __init__(
        self,
        request: DerivedRelations,
        constants: Dataset,
        dialect_name: str,
        node_names: Set[str],
        traces: Mapping[str, Trace],
    ) -> None:
        self._known_names = {*node_names, *traces, *constants.values}
        _check_data(request.data, {*node_names, *traces})
        self._data = data_files.load([constants, request.data])
        self._tree = read_relations(request.relations, self._data, dialect_name)
        nodes = list(iterate_nodes(self._tree.model))
        _check_targets([x.target for x in nodes if isinstance(x, tree.Relation)], self._known_names)
        counters = {x.counter for x in nodes if isinstance(x, tree.Loop)}
        references = {x.name: x for x in reversed(nodes) if isinstance(x, tree.Reference)}
        self._traces = {name: trace for name, trace in traces.items() if name in references}
        self.node_references = {
            name: references[name] for name in sorted(node_names & references.keys() - counters)
        }

    def compute_traces(
        self,
        fit: Draws,
        keys: list[int],
        node_inputs: Mapping[str, InputArray],
        read_nodes: Callable[[Mapping[str, Mask]], Floats],
    ) -> _Derived:
        """Return the draws and the labels of each variable that the relations define, in order.

        `read_nodes` gives the draws of the masked elements of `node_inputs`, one after another.
        """
        with np.errstate(all="ignore"):
            graph = self._build_graph(node_inputs)
            specs = {
                name: monitors.MonitorSpec.from_array(name, graph.arrays[name].refs)
                for name in dict.fromkeys(relation.name for relation in graph.relations)
                if name in graph.arrays and name[0].isalpha()
            }
            if not specs:
                fix = 'Write one, as in "r <- exp(d)".'
                raise UsageError("`relations` defines no node", fix=fix)
            x = build_forward_values(Joint(graph), monitors.flatten_refs(specs), "`derive_nodes`")
            required = find_inputs(x)
            masks = {
                name: np.isin(graph.arrays[name].refs, required)
                for name in [*node_inputs, *self._traces]
                if name in graph.arrays
            }
            draws = read_nodes({name: x for name, x in masks.items() if name in node_inputs})
            stored = [
                (trace.columns, np.flatnonzero(masks[name]))
                for name, trace in self._traces.items()
                if name in masks
            ]
            if stored:
                draws = concatenate_columns([(draws, np.arange(draws.shape[2])), *stored])
            variables = [NO_NODES, *(graph.arrays[name].refs[mask] for name, mask in masks.items())]
            # Separate calls must not share random numbers.
            keys = [key ^ zlib.crc32(self._tree.text.encode()) for key in keys]
            values = evaluate_draws(x, np.concatenate(variables), draws, keys)
        monitors.warn_of_nan(graph, specs, values)
        axis_labels = {**self._data.axis_labels, **fit.labels}
        new_labels = labels.find_labels(graph, self._data.labels, axis_labels)
        return monitors.build_traces(specs, values), new_labels

    def _build_graph(self, node_inputs: Mapping[str, InputArray]) -> Graph:
        inputs = dict(node_inputs)
        for name, trace in self._traces.items():
            values = trace.values.reshape(
                *trace.values.shape[:2], *(trace.values.shape[2:] or (1,))
            )
            low, high = values.min(axis=(0, 1)), values.max(axis=(0, 1))
            is_variable = (low != high) & ~np.isnan(values).all(axis=(0, 1))
            inputs[name] = InputArray(low, is_variable, (values % 1 == 0).all(axis=(0, 1)))
        # The other known names are passed as data, only to be suggested for a misspelt name.
        data = dict.fromkeys(sorted(self._known_names), np.zeros(())) | self._data.values
        return Graph(self._tree.model, self._tree.declarations, data, self._data.unreadable, inputs)


def read_relations(relations: str, data: Dataset, dialect_name: str) -> tree.ModelTree:
    """Return the syntax tree of the argument `relations`, translated to JAGS."""
    if not isinstance(relations, str):
        raise UsageError(f'`relations` must be BUGS text such as "r <- exp(d)", not {relations!r}')
    parsed = parse_text(relations if _MODEL_BLOCK.search(relations) else f"{{ {relations}\n}}")
    if parsed.data:
        raise UsageError("`relations` has a `data` block", fix="Move its relations to `model`.")
    translated = translate_tree(parsed, data, dialect_name)
    validate_jags_syntax(translated)
    return translated


def _get_model_refs(compiled: CompiledModel, name: str) -> Ints:
    return np.atleast_1d(monitors.resolve_monitor(compiled.graph, compiled.joint, name).refs)


def _check_data(data: Dataset, known_names: set[str]) -> None:
    for name in data.values:
        if name in known_names:
            fix = "Give it another name, or use `fit.predict` to replace the fitted data."
            raise DataError(f"`{name}` in `data` is already a name of this fit", fix=fix)
        if name in data.labels:
            fix = "Pass the categories' numbers, which are their positions in `fit.labels`, from 1."
            raise DataError(f"`{name}` in `data` holds text", fix=fix)


def _check_targets(targets: list[tree.Reference], known_names: set[str]) -> None:
    for target in targets:
        if target.name in known_names:
            cause = f"`{target.name}` is already a name of this fit"
            raise ModelError(cause, target.position, "Give the derived node another name.")
