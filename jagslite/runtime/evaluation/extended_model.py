"""A fitted model with the relations of its derived nodes, for curves, predictions and priors."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jagslite import data as data_files
from jagslite.errors import ModelError
from jagslite.graph.graph import Graph
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats, Ints
from jagslite.results.draw_storage import concatenate_columns
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.derivation import read_relations
from jagslite.runtime.evaluation.draw_evaluation import Posterior
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.storage.run_record import RunRecord


def build_fitted_model(
    compiled: CompiledModel, posterior: Posterior, record: RunRecord, monitors: Iterable[object]
) -> tuple[FittedModel, Posterior]:
    """Return the model and its draws. It has the derived nodes only if `monitors` name one."""
    model_tree, spec = compiled.tree, compiled.spec
    names = {str(text).partition("[")[0].strip() for text in monitors}
    if not record.derivations or names.isdisjoint(record.derived_traces):
        return FittedModel(model_tree, spec.data, spec.key), posterior
    data = data_files.load([spec.data, *(each.data for each in record.derivations)])
    data.axis_labels |= spec.data.axis_labels  # merging keeps only those of data
    data.group_columns |= spec.data.group_columns
    for derivation in record.derivations:
        added = read_relations(derivation.relations, data, spec.dialect.name)
        model_tree = replace(
            model_tree,
            declarations=model_tree.declarations + added.declarations,
            model=model_tree.model + added.model,
        )
    try:
        model = FittedModel(model_tree, data, spec.key)
    except ModelError:  # a relation reads `deviance`, which is not a node of the model
        return FittedModel(compiled.tree, spec.data, spec.key), posterior
    return model, _ExtendedPosterior(posterior, record, compiled.graph, model.graph)


class _ExtendedPosterior:
    """The draws of the variables of `extended`, which are matched to the fit's by element."""

    def __init__(
        self, posterior: Posterior, record: RunRecord, fitted: Graph, extended: Graph
    ) -> None:
        self._posterior, self._traces = posterior, record.derived_traces
        self._fitted, self._extended = fitted, extended
        self.keys, self.iterations = posterior.keys, posterior.iterations

    def read_draws(self, variables: Ints) -> Floats:
        fitted_refs, order, derived_order, derived_sources = [NO_NODES], [NO_NODES], [], []
        for factor in self._extended.factors:
            is_requested = np.isin(factor.x.refs, variables)
            name, elements = factor.array.name, factor.elements[is_requested]
            if name in self._traces:
                derived_sources.append((self._traces[name].columns, elements))
                derived_order.append(factor.x.refs[is_requested])
            elif len(elements):
                fitted_refs.append(self._fitted.arrays[name].refs.ravel()[elements])
                order.append(factor.x.refs[is_requested])
        draws = self._posterior.read_draws(np.concatenate(fitted_refs))
        draws = concatenate_columns([(draws, np.arange(draws.shape[2])), *derived_sources])
        refs = np.concatenate(order + derived_order)
        sorter = np.argsort(refs)
        return concatenate_columns(
            [(draws, sorter[np.searchsorted(refs, variables, sorter=sorter)])]
        )
