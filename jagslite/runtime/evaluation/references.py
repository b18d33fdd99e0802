"""Decide which references of a model read fitted values when the data are new.

A reference reads fitted values when it selects units of a changed dimension other than the
relation's own: a slice that a function reduces (`mean(x[])`), a fixed element (`x[1]`), or the
size of the dimension used as a number (`i / N`).
"""

from dataclasses import dataclass, field, replace

from jagslite.graph.arrays import Relation, find_references
from jagslite.language import format_expression, tree
from jagslite.runtime.evaluation.dependencies import find_names
from jagslite.runtime.evaluation.dimensions import (
    Dimension,
    Loops,
    find_counters,
    is_range,
    remove_offset,
)
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.new_data import NewData


@dataclass(frozen=True)
class Context:
    """The position of an expression within a relation."""

    relation: Relation
    loops: Loops
    is_size: bool = False  # it sets a range or a position in the new data
    is_fitted: bool = False  # every reference in it reads the fitted copy
    reduced: frozenset[Dimension] = frozenset()  # slices over these read the fitted units
    fitted_counters: frozenset[str] = frozenset()  # counters that run over the fitted units
    limits: dict[str, int] = field(default_factory=dict)  # upper limits of indices, by their text


class ReferenceClassifier:
    """Classifies the references of `model` under the changes in `data`."""

    def __init__(self, model: FittedModel, data: NewData) -> None:
        self._model, self._data, self._dimensions = model, data, model.dimensions
        self.affected_names = model.dependencies.find_descendants(data.changed_names)
        self._summarized = self._find_summarized_dimensions()

    def _find_summarized_dimensions(self) -> dict[str, set[Dimension]]:
        """Return, for each variable, the dimensions over which it summarises predictions.

        A summary such as `sum(z[]) / N` describes the new units, unless a response or another
        value of those units depends on it.
        """
        model, summarized = self._model, dict[str, set[Dimension]]()
        predicted = model.random_names | {n for n in model.responses if not model.is_covariate(n)}
        for relation in model.graph.relations:
            if relation.name in model.likelihood_names:
                continue
            descendants = model.value_dependencies.find_descendants([relation.name])
            retained = {axis for name in descendants for axis in self._dimensions.get_axes(name)}
            for reference in (
                r for x in relation.get_right_side() for r in find_references(x, True)
            ):
                if reference.name in predicted:
                    axes = set(self._dimensions.get_axes(reference.name)) - retained
                    for name in descendants:
                        summarized.setdefault(name, set()).update(axes)
        return summarized

    def is_frozen(self, dimension: Dimension, context: Context) -> bool:
        """Return whether summaries over `dimension` keep their fitted values in `context`."""
        model, name = self._model, context.relation.name
        if dimension not in self._data.changed_dimensions:
            return False
        if dimension in self._summarized.get(name, ()):
            return False
        return dimension in model.unit_dimensions or any(
            dimension in self._dimensions.get_axes(descendant)
            for descendant in model.value_dependencies.find_descendants([name])
        )

    def find_unit_selector(
        self, call: tree.Call, context: Context, reduced: set[Dimension]
    ) -> tree.Reference | None:
        """Return an index in `call` that selects a unit of a lengthened dimension, if any."""
        for reference in find_references(call):
            domain = self._dimensions.find_domain(reference, context.loops)
            fitted_length, length = self._data.lengths.get(domain, (0, 0))
            if length > fitted_length and not (domain in reduced or self._data.is_replaced(domain)):
                is_scalar = not self._dimensions.get_shape(reference)
                if is_scalar and find_counters(reference, context.loops):
                    return reference
        return None

    def split_axes(
        self, reference: tree.Reference, context: Context
    ) -> tuple[dict[int, Dimension], dict[int, Dimension]]:
        """Return the changed axes of `reference` that select fitted units, and the other ones."""
        axes = self._dimensions.get_axes(reference.name)
        fitted, new = {}, {}
        indices = reference.indices or (None,) * len(axes)
        for axis, (dimension, index) in enumerate(zip(axes, indices, strict=False)):
            if dimension not in self._data.changed_dimensions:
                continue
            if self._selects_fitted_units(index, dimension, context):
                fitted[axis] = dimension
            elif not (index and format_expression(index) in context.limits):
                new[axis] = dimension
        return fitted, new

    def _selects_fitted_units(
        self, index: tree.Expression | None, dimension: Dimension, context: Context
    ) -> bool:
        dimensions, loops = self._dimensions, context.loops
        if index is None:
            return dimension in context.reduced
        counters = find_counters(index, loops)
        if counters and context.fitted_counters.issuperset(counters):
            return True
        counter_dimensions = {dimensions.find_root(loops[counter]) for counter in counters}
        if isinstance(index, tree.Call) and is_range(index):
            is_fitted = all(self._is_fitted_index(end, dimension, loops) for end in index.arguments)
            is_per_row = any(
                d == dimension or self._data.is_replaced(d) for d in counter_dimensions
            )
            return dimension in context.reduced and (is_fitted or not is_per_row)
        if context.is_size or not self.is_frozen(dimension, context):
            return False
        target = context.relation.statement.target
        pairs = zip(dimensions.get_axes(target.name), target.indices or (), strict=False)
        target_indices = [
            target_index for axis, target_index in pairs if target_index and axis == dimension
        ]
        base = remove_offset(index, loops)
        source = base.name if isinstance(base, tree.Reference) and base.name not in loops else None
        is_chosen = source in self._data.supplied or source in self._model.random_names
        if is_chosen and source not in dimensions.size_names:
            return False
        if not counters and not dimensions.get_shape(index):
            # In `d[N] <- x[N] - x[N - 1]`, a fixed index names the relation's own row.
            names = find_names([index])
            return not any(
                not is_range(target_index) and find_names([target_index]) == names
                for target_index in target_indices
            )
        # An index variable that was not supplied again still refers to the fitted rows.
        if not self._data.is_replaced(dimension) or dimension in self._model.group_dimensions:
            return False
        if format_expression(index) in map(format_expression, target_indices):
            return False
        if source:
            return self._is_fitted_index(index, dimension, loops)
        return dimension not in counter_dimensions

    def _is_fitted_index(self, index: tree.Expression, dimension: Dimension, loops: Loops) -> bool:
        """Return whether `index` reads unchanged data that hold fitted units of `dimension`."""
        base = remove_offset(index, loops)
        if not isinstance(base, tree.Reference) or base.name in loops:
            return False
        is_new = base.name in self._data.supplied or base.name in self.affected_names
        return not is_new and dimension not in self._dimensions.get_axes(base.name)

    def compares_new_values(self, names: set[str]) -> bool:
        """Return whether a matrix of unit pairs that is computed from `names` compares covariates.

        Otherwise it holds weights that come with the units, such as an adjacency matrix.
        """
        model = self._model
        sources = model.value_dependencies.find_ancestors(names)
        for source in sources & (self._data.values.keys() | model.stochastic_names):
            axes = [d for d in self._dimensions.get_axes(source) if d in model.unit_dimensions]
            if len(set(axes)) < len(axes):
                return False
        return bool(sources & self._data.changed_names - self._dimensions.size_names)

    def is_new_row(self, reference: tree.Reference, context: Context, is_random: bool) -> bool:
        """Return whether `reference`, like `X[i, ]`, has only elements of a changed unit."""
        fitted, new = self.split_axes(reference, context)
        if not (fitted and new):
            return False
        if set(fitted.values()) & set(new.values()):  # a matrix of pairs of units
            return not self.compares_new_values({reference.name})
        return is_random or any(
            dimension in self._data.lengths or self._data.is_replaced(dimension)
            for dimension in new.values()
        )

    def is_fitted_size(self, name: str, context: Context, new: dict[int, Dimension]) -> bool:
        """Return whether `name` is a changed size that is used as a number, as in `i / N`."""
        data = self._data
        if context.is_size or name not in self._dimensions.size_names & self.affected_names:
            return False
        if any(axis in data.lengths or data.is_replaced(axis) for axis in new.values()):
            return False
        dimension = self._dimensions.get_value_dimension(name)
        if dimension in self._summarized.get(context.relation.name, ()):
            return False
        # `sum(X[i, ]) / K` divides by the number of terms, which are those of the new row.
        frozen = replace(context, reduced=frozenset([dimension]))
        return not any(
            self.is_new_row(reference, frozen, reference.name in self._model.random_names)
            for part in context.relation.get_right_side()
            for reference in find_references(part)
            if dimension in self._dimensions.get_shape(reference)
        )
