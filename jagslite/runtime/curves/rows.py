"""Evaluate the relations of a model for separate rows, with replaceable inputs.

A row is one element of the plotted variable. A row counter is a loop counter whose value depends on
the row, and a row axis is an axis that a reference selects with a scalar index that reads a row
counter. Only references with a row axis are intercepted, so `x[i]` and `u[site[i]]` can be
replaced, while `mean(x[])` and `x[1]` keep their fitted values.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jagslite import library
from jagslite.graph.arrays import Array, IterationSpace, Relation, squeeze_shape
from jagslite.graph.axes import find_operands
from jagslite.graph.distributions import build_distribution
from jagslite.graph.expressions import Evaluator, group_by_shape
from jagslite.graph.indexing import Subset
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Ints
from jagslite.language import tree
from jagslite.runtime.evaluation.dependencies import find_names, is_stochastic
from jagslite.runtime.evaluation.dimensions import (
    Dimensions,
    is_elementwise,
    is_range,
)
from jagslite.runtime.evaluation.fitted_model import FittedModel

# The name of a variable, and its index along each axis, which is None for a row axis.
ColumnKey = tuple[str, tuple[int | None, ...]]
_MULTIVARIATE_LOCATION_FAMILIES = frozenset(["dmnorm", "dmnorm.vcov", "dmt"])


class Access(NamedTuple):
    """A batch of reads: the row `rows[k]` reads the flat index `elements[k]` of `array`."""

    array: Array
    row_axes: tuple[int, ...]
    elements: Ints
    rows: Ints

    def take(self, positions: Ints) -> "Access":
        return self._replace(elements=self.elements[positions], rows=self.rows[positions])

    def get_fitted_refs(self) -> Ints:
        return self.array.refs.reshape(-1)[self.elements]

    def get_indices(self) -> tuple[Ints, ...]:
        return np.unravel_index(self.elements, self.array.refs.shape)

    def split_columns(self) -> Iterator[tuple[ColumnKey, Ints]]:
        """Yield each column that is read, such as `X[, 2]`, with its positions in the batch."""
        shape = self.array.refs.shape
        indices = [x * (axis not in self.row_axes) for axis, x in enumerate(self.get_indices())]
        codes = np.ravel_multi_index(indices, shape)
        order = np.argsort(codes, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            fixed = tuple(
                None if axis in self.row_axes else int(index[positions[0]])
                for axis, index in enumerate(indices)
            )
            yield (self.array.name, fixed), positions


class Definition(NamedTuple):
    """The iterations of `relation` that define the elements at `positions` of an `Access`."""

    relation: Relation
    positions: Ints
    space: IterationSpace  # its `iterations` are rows
    row_counters: frozenset[str]
    # The value or, for a multivariate `~`, the mean of one element. None if there is no formula.
    formula: tree.Expression | None
    offsets: Ints  # the flat index of each element within the value of `formula`
    spans_rows: bool  # one node has elements of several rows

    @property
    def is_univariate(self) -> bool:
        spec = self.relation.distribution_spec
        return spec is not None and spec.rank == 0 and not spec.observable


class RowEvaluator(Evaluator):
    """Evaluates expressions of `model`, with `read` supplying each reference to a row."""

    def __init__(
        self, model: FittedModel, row_counters: frozenset[str], read: Callable[[Access], Ints]
    ) -> None:
        super().__init__(_FittedScope(model))
        self._model, self._row_counters, self._read = model, row_counters, read

    def evaluate_expression(self, expression: tree.Expression, space: IterationSpace) -> Expr:
        if isinstance(expression, tree.Reference):
            if expression.name not in space.counters and self._depends_on_row(expression):
                return self._evaluate_row_reference(expression, space)
        elif isinstance(expression, tree.Call) and not is_elementwise(expression):
            function = library.find_function(expression.name)
            is_size = expression.name in (":", "length", "dim")
            if function and not is_size and self._depends_on_row(expression):
                # The base class would merge rows that have equal counters.
                arguments = [self.evaluate_expression(x, space) for x in expression.arguments]
                return _squeeze_value(function.build(*arguments))
        return super().evaluate_expression(expression, space)

    def _depends_on_row(self, expression: tree.Expression) -> bool:
        return not self._row_counters.isdisjoint(find_names([expression]))

    def _evaluate_row_reference(self, reference: tree.Reference, space: IterationSpace) -> Expr:
        array, indices = self._model.arrays[reference.name], self.evaluate_indices(reference, space)
        row_axes = tuple(
            axis
            for axis, (text, index) in enumerate(zip(reference.indices or (), indices, strict=True))
            if text and index and len(index.shape) == 1 and not index.is_symbolic.any()
            if self._depends_on_row(text)
        )
        subset = Subset(array.refs.shape, reference, indices, space)
        refs = array.refs[subset.grid]
        if row_axes:
            elements = subset.get_flat_indices()
            elements = np.broadcast_to(elements, (len(space), *elements.shape[1:]))
            rows = np.repeat(space.iterations, elements[0].size)
            refs = self._read(Access(array, row_axes, elements.ravel(), rows))
            refs = refs.reshape(elements.shape)
        return _squeeze_value(subset.select_candidates(Expr(self.dag, refs)))

    def evaluate_formula(self, definition: Definition) -> Ints:
        """Return the ref of `definition.formula` for each of its elements."""
        assert definition.formula
        refs = np.empty(len(definition.space), np.int64)
        evaluate = partial(self.evaluate_expression, definition.formula)
        for positions, value in group_by_shape(definition.space, evaluate):
            table = value.refs.reshape(value.shape[0], -1)
            table = np.broadcast_to(table, (len(positions), table.shape[1]))
            refs[positions] = table[np.arange(len(positions)), definition.offsets[positions]]
        return refs

    def build_distributions(
        self, definition: Definition
    ) -> Iterator[tuple[Ints, library.Distribution]]:
        """Yield positions in `definition.space`, with the distribution of those nodes."""
        return group_by_shape(
            definition.space, lambda space: build_distribution(self, definition.relation, space)[0]
        )


class _FittedScope:
    def __init__(self, model: FittedModel) -> None:
        self.dag, self._arrays = model.graph.dag, model.arrays

    def resolve_array(self, reference: tree.Reference) -> Array:
        return self._arrays[reference.name]

    def read_elements(self, array: Array, index: tuple[Ints, ...]) -> Ints:
        return array.refs[index]

    def record_random_index(self, index: Expr, extent: int, expression: tree.Expression) -> None:
        """Do nothing, since the fitted graph has validated its indices."""


def _squeeze_value(value: Expr) -> Expr:
    return value.reshape(value.shape[0], *squeeze_shape(value.shape[1:]))


def find_definitions(model: FittedModel, access: Access) -> Iterator[Definition]:
    """Yield the relations that define the elements of `access`, preferring `~` to `<-`."""
    relations = [r for r in model.graph.relations if r.name == access.array.name]
    is_pending = np.ones(len(access.elements), bool)
    for relation in sorted(relations, key=is_stochastic, reverse=True):
        for space, targets in relation.targets:
            lookup = np.full(access.array.refs.size, -1)
            lookup[targets.ravel()] = np.arange(targets.size)
            positions = np.flatnonzero(is_pending & (lookup[access.elements] >= 0))
            if not len(positions):
                continue
            is_pending[positions] = False
            iterations, offsets = np.divmod(lookup[access.elements[positions]], targets[0].size)
            indices = relation.statement.target.indices or ()
            row_indices = [x for axis, x in enumerate(indices) if x and axis in access.row_axes]
            definition = Definition(
                relation,
                positions,
                IterationSpace(access.rows[positions], space.take(iterations).counters),
                frozenset(find_names(row_indices) & space.counters.keys()),
                _get_formula(relation),
                offsets,
                spans_rows=False,
            )
            yield _select_element(model.dimensions, definition, access, targets[0])


def _get_formula(relation: Relation) -> tree.Expression | None:
    statement, spec = relation.statement, relation.distribution_spec
    if isinstance(statement, tree.Deterministic):
        return statement.value
    has_location = spec and spec.name in _MULTIVARIATE_LOCATION_FAMILIES
    return statement.distribution.arguments[0] if has_location else None


def _select_element(
    dimensions: Dimensions, definition: Definition, access: Access, node_elements: Ints
) -> Definition:
    """Rewrite `definition` for single elements, if its nodes extend along a row axis."""
    node_indices = np.unravel_index(node_elements.ravel(), access.array.refs.shape)
    axes = [axis for axis, index in enumerate(node_indices) if np.ptp(index)]
    if set(axes).isdisjoint(access.row_axes):
        return definition
    definition = definition._replace(spans_rows=True)
    if definition.formula is None:
        return definition
    names = {axis: f"(axis {axis})" for axis in axes}  # no name in a model has a space
    offsets = np.unravel_index(definition.offsets, node_elements.shape)
    counters = {
        name: np.asarray(x + 1, float) for name, x in zip(names.values(), offsets, strict=True)
    }
    indices = [tree.Reference(name, None, definition.relation.position) for name in counters]
    try:
        formula = _index_expression(dimensions, definition.formula, tuple(indices))
    except _NotSeparableError:
        return definition._replace(formula=None)
    return definition._replace(
        space=IterationSpace(definition.space.iterations, definition.space.counters | counters),
        row_counters=definition.row_counters | {names[a] for a in axes if a in access.row_axes},
        formula=formula,
        offsets=np.zeros_like(definition.offsets),
    )


class _NotSeparableError(Exception):
    """An element of an array function, such as `inverse`, has no formula of its own."""


def _index_expression(
    dimensions: Dimensions, expression: tree.Expression, indices: tuple[tree.Expression | None, ...]
) -> tree.Expression:
    """Return the part of the array `expression` at `indices`, where None is an entire axis."""
    rank = max(len(dimensions.get_shape(operand)) for operand in find_operands(expression))
    select = partial(_index_expression, dimensions)
    if isinstance(expression, tree.Number) or not rank or not any(indices):
        return expression
    if rank != len(indices):
        raise _NotSeparableError
    if isinstance(expression, tree.Reference):
        subscripts = list(expression.indices or (None,) * len(dimensions.get_axes(expression.name)))
        axes = [axis for axis, x in enumerate(subscripts) if not x or dimensions.get_shape(x)]
        if len(axes) != rank:
            raise _NotSeparableError
        for axis, index in zip(axes, indices, strict=True):
            subscript = subscripts[axis]
            subscripts[axis] = select(subscript, (index,)) if subscript else index
        return replace(expression, indices=tuple(subscripts))
    arguments, position = expression.arguments, expression.position
    if is_range(expression) and indices[0]:
        start = tree.Call("-", (arguments[0], tree.Number(1.0, position)), position)
        return tree.Call("+", (start, indices[0]), position)
    if is_elementwise(expression):
        return replace(expression, arguments=tuple(select(x, indices) for x in arguments))
    if expression.name == "t" and rank == 2:
        transposed = select(arguments[0], indices[::-1])
        return transposed if all(indices) else replace(expression, arguments=(transposed,))
    if expression.name == "%*%" and all(map(dimensions.get_shape, arguments)):
        split = len(dimensions.get_shape(arguments[0])) - 1
        left = select(arguments[0], (*indices[:split], None))
        right = select(arguments[1], (None, *indices[split:]))
        return tree.Call("inprod" if all(indices) else "%*%", (left, right), position)
    raise _NotSeparableError
