"""The structure of a fitted model that prediction needs: responses, covariates and units."""

import contextlib
import functools

import numpy as np

from jagslite.data import Dataset
from jagslite.errors import Position, UsageError
from jagslite.graph.arrays import NO_RELATION, Array, Relation
from jagslite.graph.axes import Axis, IndexValues, Vertex
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Floats, Mask
from jagslite.language import tree
from jagslite.runtime.evaluation.dependencies import (
    Dependencies,
    find_names,
    is_stochastic,
    list_relations,
)
from jagslite.runtime.evaluation.dimensions import (
    Dimension,
    Dimensions,
    find_counters,
    get_loops,
    is_range,
    remove_offset,
)
from jagslite.runtime.evaluation.log_likelihood import get_observed_values
from jagslite.runtime.labels import assign_labels


class FittedModel:
    """A model with its fitted `data`, built into a graph that no other thread reads."""

    def __init__(
        self, model_tree: tree.ModelTree, data: Dataset, key: int, graph: Graph | None = None
    ) -> None:
        self.tree, self.data, self.key = model_tree, data, key
        self.graph = graph = graph or build_graph(model_tree, data, key)
        self.data_relations = list_relations(model_tree.data)
        self.relations = [*self.data_relations, *graph.relations]
        self.dependencies = Dependencies(self.relations)
        self.value_dependencies = Dependencies(self.relations, values_only=True)
        self.arrays = self._collect_arrays()
        self.shapes = {name: array.refs.shape for name, array in self.arrays.items()}
        self.dimensions = Dimensions(self.relations, model_tree.declarations, self.shapes)

        self.observed_names = list(get_observed_values(graph))
        # The variables that have both data and a distribution.
        self.responses = set(self.observed_names)
        self.responses |= {f.array.name for f in graph.factors if f.array.data is not None}
        self.stochastic_names = {r.name for r in graph.relations if is_stochastic(r)}
        self.unknown_names = {f.array.name for f in graph.factors if f.x.is_symbolic.any()}
        self.likelihood_names = self.value_dependencies.find_ancestors(self.responses)
        in_model = Dependencies(graph.relations, values_only=True)
        # The variables that depend on a parameter, as opposed to data alone.
        self.random_names = in_model.find_descendants(self.unknown_names - self.responses)
        self.random_names -= self.responses

        self.response_dimensions = {
            dimension
            for name in self.responses
            if self.shapes[name] != (1,) or self.dimensions.range_ends.get((name, 0))
            for dimension in self.dimensions.get_axes(name)
        }
        self.group_dimensions: set[Dimension] = set()  # whose units an index variable names
        self.serial_dimensions: set[Dimension] = set()  # whose units depend on one another
        self._classify_dimensions(in_model)
        self.unit_dimensions = self.response_dimensions | self.group_dimensions
        # The components of a repeated multivariate response, which their position identifies.
        self.component_dimensions = {
            dimension
            for relation in graph.relations
            if relation.name in self.responses and relation.loops and is_stochastic(relation)
            for dimension in self.dimensions.get_shape(relation.statement.target)
        }

    def _collect_arrays(self) -> dict[str, Array]:
        """Return the arrays of the model block, and those that only the data block uses."""
        names = {*self.dependencies.children, *(relation.name for relation in self.relations)}
        arrays = dict(self.graph.arrays)
        for name in (names | find_names(self.tree.declarations)) - arrays.keys():
            with contextlib.suppress(UsageError):  # its loop has no iterations
                reference = tree.Reference(name, None, Position(self.tree.text, 1, 1))
                arrays[name] = self.graph.select_elements(reference)[0]
        return arrays

    def _classify_dimensions(self, in_model: Dependencies) -> None:
        dimensions = self.dimensions

        def has_stochastic_units(name: str, dimension: Dimension) -> bool:
            ancestors = in_model.find_ancestors([name]) & self.stochastic_names
            return any(dimension in dimensions.get_axes(ancestor) for ancestor in ancestors)

        for relation, name, axis, index in dimensions.index_uses:
            loops, dimension = get_loops(relation), dimensions.get_axes(name)[axis]
            counters = find_counters(index, loops)
            sources = {dimensions.find_root(loops[counter]) for counter in counters}
            base = remove_offset(index, loops)
            is_counter = isinstance(base, tree.Reference) and base.name in loops
            if not (is_counter or is_range(index)):
                sources |= set(dimensions.get_shape(index))
                is_row = dimension in self.response_dimensions
                if dimension not in sources and (not is_row or sources & self.response_dimensions):
                    self.group_dimensions.add(dimension)
            is_shifted = dimension in sources and not (is_counter and base is index)
            is_in_likelihood = relation.name in self.likelihood_names
            if is_shifted and is_in_likelihood and has_stochastic_units(name, dimension):
                self.serial_dimensions.add(dimension)
        for relation in self.graph.relations:  # `s[t + 1] ~ dnorm(s[t], tau)`
            name = relation.name
            for axis, target_index in enumerate(relation.statement.target.indices or ()):
                is_shifted = isinstance(target_index, tree.Call) and not is_range(target_index)
                dimension = dimensions.find_root((name, axis))
                if is_shifted and self.is_recursive(name) and has_stochastic_units(name, dimension):
                    self.serial_dimensions.add(dimension)

    @functools.cached_property
    def _labels(self) -> dict[Vertex, tuple[str, ...] | None]:
        return assign_labels(self.graph, self.data.labels, self.data.axis_labels)

    def find_axis_labels(self, name: str) -> list[tuple[str, ...] | None]:
        """Return the labels of each axis of the variable `name`."""
        return [self._labels.get(Axis(name, axis)) for axis in range(len(self.shapes[name]))]

    def find_index_labels(self, name: str) -> tuple[str, ...] | None:
        """Return the labels of the codes 1, 2, ... in the data `name`, which indexes some axis."""
        labels, codes = self._labels.get(IndexValues(name)), self.data.values.get(name)
        if labels is None or codes is None:
            return None
        is_valid = np.isin(codes, np.arange(1, len(labels) + 1)) | np.isnan(codes)
        return labels if is_valid.all() else None

    def is_recursive(self, name: str) -> bool:
        """Return whether some elements of the variable `name` depend on others."""
        dependencies = self.value_dependencies
        return name in dependencies.find_ancestors(dependencies.parents[name])

    def is_covariate(self, name: str) -> bool:
        """Return whether a response other than `name` depends on the values of `name`."""
        descendants = self.value_dependencies.find_descendants([name])
        return any(other in descendants for other in self.observed_names if other != name)

    def find_response_definitions(self, name: str) -> list[Relation]:
        """Return the relations that compute the observed values of the response `name`."""
        indices: set[int] = set()
        for factor in self.graph.factors:
            if factor.array.name == name and factor.array.relation is not None:
                indices.update(np.unique(factor.array.relation[factor.elements]).tolist())
        in_model = [self.graph.relations[index] for index in indices - {NO_RELATION}]
        in_data_block = [relation for relation in self.data_relations if relation.name == name]
        return [*in_data_block, *(r for r in in_model if not is_stochastic(r))]

    def get_response_values(self, name: str) -> tuple[Floats, Mask]:
        """Return the data of the response `name`, and a mask of the elements with a `~`."""
        array = self.arrays[name]
        values = np.full(array.refs.shape, np.nan) if array.data is None else array.data.copy()
        is_modeled = np.zeros(values.shape, bool)
        for factor in self.graph.factors:
            if factor.array is array:
                is_modeled.reshape(-1)[factor.elements] = True
        if array.data is None:
            values[is_modeled] = decode_constants(array.refs[is_modeled])
        return values, is_modeled

    def find_fixed_parameters(self) -> set[str]:
        """Return the variables with data and a prior that act as parameters of other variables.

        Such a variable has a stochastic descendant. It has no unknown ancestor, or each of its
        elements is shared by several elements of that descendant.
        """
        dependencies, fixed = Dependencies(self.graph.relations, values_only=True), set()
        with_density = {
            f.array.name for f in self.graph.factors if not f.distribution.spec.observable
        }
        for name in self.responses:
            ancestors = dependencies.find_ancestors([name])
            has_unknown_ancestor = bool(ancestors & self.unknown_names - {name})
            axes = set(self.dimensions.get_axes(name)) if self.shapes[name] != (1,) else set()
            for child in dependencies.find_descendants([name]) & with_density - ancestors:
                child_axes = set(self.dimensions.get_axes(child))
                is_shared = bool(child_axes - axes) and axes <= child_axes | self.group_dimensions
                if is_shared or not has_unknown_ancestor:
                    fixed.add(name)
        return fixed
