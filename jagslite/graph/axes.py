"""Analysis of a syntax tree: which array axes correspond element by element.

Two axes are linked if a relation subscripts both by one loop counter, or aligns them in a vector
operation. An axis is also linked to the values of a variable that subscripts it. A shifted index,
`sort` and `order` make no link, since element k is then not the same unit on both sides.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jagslite import library
from jagslite.graph.arrays import find_references
from jagslite.language import tree
from jagslite.language.traversal import Scope, get_expressions, iterate_statements

_AXIS_PRESERVING = frozenset(["rank", "rank.average", "inverse", "inverse.lu", "mexp"])


class Axis(NamedTuple):
    """One dimension of the array `name`, counted from 0."""

    name: str
    dimension: int


class IndexValues(NamedTuple):
    """The values of the variable `name`, as indices. `literals` selects a column of a matrix."""

    name: str
    literals: tuple[tuple[int, float], ...] = ()


Vertex: TypeAlias = Hashable  # an `Axis`, `IndexValues`, or a (relation, counter) pair
_Shape: TypeAlias = tuple[Vertex | None, ...]  # None for an axis that has no link


class AxisLinks:
    """The undirected graph of the links in `statements`, whose arrays have the given `shapes`."""

    def __init__(
        self, statements: Sequence[tree.Statement], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._shapes = shapes
        self.neighbors: dict[Vertex, set[Vertex]] = defaultdict(set)
        # For the name `n` of a size, the axes that a `~` fills in a loop up to `n`.
        self.axes_by_size: dict[str, set[Axis]] = defaultdict(set)
        self.exchangeable_axes: set[Axis] = set()  # along which a `~` repeats one distribution
        for statement, scope in iterate_statements(statements, {}):
            if isinstance(statement, tree.Relation):
                self._add_relation(statement, scope)

    def find_component(
        self, start: Vertex, is_terminal: Callable[[Vertex], bool] = lambda _: False
    ) -> set[Vertex]:
        """Return the vertices that `start` reaches without passing through a terminal one."""
        component, pending = {start}, [start]
        while pending:
            unvisited = self.neighbors.get(pending.pop(), set()) - component
            component |= unvisited
            pending += (vertex for vertex in unvisited if not is_terminal(vertex))
        return component

    def _link(self, first: Vertex | None, second: Vertex | None) -> None:
        if first is not None and second is not None and first != second:
            self.neighbors[first].add(second)
            self.neighbors[second].add(first)

    def _add_relation(self, relation: tree.Relation, scope: Scope) -> None:
        expressions, target = get_expressions(relation), relation.target
        references = [r for expression in expressions for r in find_references(expression)]
        for reference in references:
            for dimension, index in enumerate(reference.indices or ()):
                if isinstance(index, tree.Reference):
                    source = (relation, index.name) if index.name in scope else _get_values(index)
                    self._link(Axis(reference.name, dimension), source)
        target_shape, *shapes = (self._infer_shape(x, relation, scope) for x in expressions)
        if isinstance(relation, tree.Deterministic):
            self._align([target_shape, *shapes])
            if isinstance(relation.value, tree.Reference) and relation.value.name not in scope:
                self._link(_get_values(target), _get_values(relation.value))
            return
        self._add_sizes(relation, references, scope)
        spec = library.find_distribution(relation.distribution.name)
        if spec and spec.name == "dcat" and shapes and shapes[0]:
            self._link(_get_values(target), shapes[0][-1])
        elif spec and target_shape and not spec.validate_shapes and not spec.observable:
            for shape in (target_shape, *shapes):  # such as a mean vector and a precision matrix
                for vertex in shape:
                    self._link(target_shape[0], vertex)

    def _add_sizes(
        self, relation: tree.Relation, references: list[tree.Reference], scope: Scope
    ) -> None:
        for dimension, index in enumerate(relation.target.indices or ()):
            if not isinstance(index, tree.Reference) or index.name not in scope:
                continue
            axis = Axis(relation.target.name, dimension)
            match scope[index.name].values:
                case tree.Call(":", (_, tree.Reference(size_name, None))):
                    self.axes_by_size[size_name].add(axis)
            if sum(reference.name == index.name for reference in references) == 1:
                self.exchangeable_axes.add(axis)

    def _align(self, shapes: Iterable[_Shape]) -> _Shape:
        """Link the non-scalar `shapes` axis by axis, and return their common shape."""
        result: _Shape = ()
        for shape in filter(None, shapes):
            if len(shape) != len(result):
                result = result or shape
                continue
            for pair in zip(result, shape, strict=True):
                self._link(*pair)
            result = tuple(old or new for old, new in zip(result, shape, strict=True))
        return result

    def _infer_shape(
        self, expression: tree.Expression, relation: tree.Relation, scope: Scope
    ) -> _Shape:
        """Return the axes of the value of `expression` in one iteration, and add its links."""

        def infer_shape(part: tree.Expression) -> _Shape:
            return self._infer_shape(part, relation, scope)

        if isinstance(expression, tree.Reference) and expression.name not in scope:
            extents = self._shapes.get(expression.name, ())
            indices = expression.indices or (None,) * len(extents)
            shape: list[Vertex | None] = []
            for dimension, (extent, index) in enumerate(zip(extents, indices, strict=False)):
                if index is None or _is_prefix_range(index):
                    shape += [Axis(expression.name, dimension)] * (extent > 1)
                else:
                    shape += infer_shape(index)[:1]
            return tuple(shape)
        if not isinstance(expression, tree.Call):
            return ()
        function = library.find_function(expression.name)
        if function and function.elementwise:
            return self._align(map(infer_shape, find_operands(expression)))
        name = function.name if function else expression.name
        shapes = [infer_shape(argument) for argument in expression.arguments]
        if name == "inprod":
            self._align(shapes)
        elif name == "%*%" and all(shapes):
            self._link(shapes[0][-1], shapes[1][0])
            return (*shapes[0][:-1], *shapes[1][1:])
        elif name == "t":
            return shapes[0][::-1]
        elif name in _AXIS_PRESERVING and len(shapes) == 1:
            return shapes[0]
        return (None,) if name in (":", "c", "rep", "sort", "order") else ()


def find_operands(expression: tree.Expression) -> Iterator[tree.Expression]:
    """Yield the maximal subexpressions of `expression` that are not elementwise calls."""
    pending = [expression]  # iterative, because a sum may have thousands of terms
    while pending:
        part = pending.pop()
        function = library.find_function(part.name) if isinstance(part, tree.Call) else None
        if isinstance(part, tree.Call) and function and function.elementwise:
            pending += reversed(part.arguments)
        else:
            yield part


def _get_values(reference: tree.Reference) -> IndexValues:
    indices = enumerate(reference.indices or ())
    return IndexValues(
        reference.name, tuple((k, x.value) for k, x in indices if isinstance(x, tree.Number))
    )


def _is_prefix_range(expression: tree.Expression) -> bool:
    match expression:
        case tree.Call(":", (tree.Number(1), _)):
            return True
    return False
