"""Dimension inference: which axes, loops and index values range over the same units.

Axes are unified when one loop counter or index variable subscripts them, when an elementwise
operation or a matrix product aligns them, or when one variable gives their size. An equivalence
class is a dimension, such as the rows of a regression, its groups or its coefficients.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jagslite import library
from jagslite.graph.arrays import Relation, find_references
from jagslite.graph.axes import find_operands
from jagslite.language import tree
from jagslite.runtime.evaluation.dependencies import find_names, is_stochastic

Dimension: TypeAlias = Hashable  # an (array name, axis) pair, a loop, a range or `_Values`
Shape: TypeAlias = tuple[Dimension, ...]
Loops: TypeAlias = Mapping[str, tree.Loop]  # by counter
_SHAPE_PRESERVING = frozenset(
    ["sort", "order", "rank", "rank.average", "inverse", "inverse.lu", "mexp"]
)


class _Values(NamedTuple):
    """The values of a variable, or of one element of it, used as indices or sizes."""

    name: str
    element: tuple[float, ...] = ()


class IndexUse(NamedTuple):
    """An axis of the variable `name` that `relation` reads at `subscript`."""

    relation: Relation
    name: str
    axis: int
    subscript: tree.Expression


def get_loops(relation: Relation) -> dict[str, tree.Loop]:
    return {loop.counter: loop for loop in relation.loops}


def is_range(expression: tree.Expression | None) -> bool:
    return isinstance(expression, tree.Call) and expression.name == ":"


def is_elementwise(call: tree.Call) -> bool:
    function = library.find_function(call.name)
    return function is not None and function.elementwise


def get_function_name(call: tree.Call) -> str:
    """Return the name of the function of `call`, with aliases resolved."""
    function = library.find_function(call.name)
    return function.name if function else call.name


def find_counters(expression: tree.Expression, loops: Loops) -> list[str]:
    """Return the counters of `loops` that `expression` reads, outermost first."""
    names = find_names([expression])
    return [counter for counter in loops if counter in names]


def remove_offset(index: tree.Expression, loops: Loops) -> tree.Expression:
    """Return the term of a sum or difference that the other terms shift: `t` for `t - k`."""

    def get_precedence(term: tree.Expression) -> tuple[int, bool]:
        counters = find_counters(term, loops)
        return list(loops).index(counters[0]) if counters else len(loops), not find_names([term])

    while isinstance(index, tree.Call) and index.name in ("+", "-") and len(index.arguments) == 2:
        index = min(index.arguments, key=get_precedence)
    return index


class Dimensions:
    """The dimensions of a model whose variables have the fitted `shapes`."""

    def __init__(
        self,
        relations: Sequence[Relation],
        declarations: Sequence[tree.Reference],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._array_shapes = shapes
        self._parents: dict[Dimension, Dimension] = {}
        self._expression_shapes: dict[tree.Expression, Shape] = {}
        self._events: list[Dimension] = []
        self._index_names: set[str] = set()
        self.size_names: set[str] = set()  # variables that give the end of a range
        self.index_uses: list[IndexUse] = []
        # For each axis on a left side, the range ends that bound it.
        self.range_ends: dict[tuple[str, int], list[tree.Expression]] = defaultdict(list)
        for declaration in declarations:
            for axis, size in enumerate(declaration.indices or ()):
                if size:
                    self._add_size((declaration.name, axis), size, {})
        for relation in relations:
            self._add_relation(relation)
        self._add_index_definitions([r for r in relations if not is_stochastic(r)])
        # The dimensions within one node or one vector-valued parameter.
        self.event_dimensions = set(map(self.find_root, self._events))

    def find_root(self, key: Dimension) -> Dimension:
        """Return the representative of the dimension that `key` belongs to."""
        while key in self._parents:
            key = self._parents[key]
        return key

    def get_axes(self, name: str) -> Shape:
        """Return the dimension of each axis of the variable `name`."""
        axis_count = len(self._array_shapes.get(name, ()))
        return tuple(self.find_root((name, axis)) for axis in range(axis_count))

    def get_shape(self, expression: tree.Expression) -> Shape:
        """Return the dimensions of the value of `expression` in one loop iteration."""
        return tuple(map(self.find_root, self._expression_shapes.get(expression, ())))

    def get_value_dimension(self, name: str, element: tuple[float, ...] = ()) -> Dimension:
        """Return the dimension that the values of the variable `name` index or count."""
        return self.find_root(_Values(name, element))

    def find_domain(self, index: tree.Expression, loops: Loops) -> Dimension:
        """Return the dimension that the values of `index` range over."""
        index = remove_offset(index, loops)
        if isinstance(index, tree.Reference):
            if index.name in loops:
                return self.find_root(loops[index.name])
            literals = [part.value for part in index.indices or () if isinstance(part, tree.Number)]
            is_element = len(literals) == len(index.indices or ())
            return self.get_value_dimension(index.name, tuple(literals) if is_element else ())
        if isinstance(index, tree.Call) and index.name in ("max", "min"):
            return self.find_domain(index.arguments[0], loops)
        if isinstance(index, tree.Call) and index.name == "length":
            shape = self.get_shape(index.arguments[0])
            return shape[0] if len(shape) == 1 else index
        return self.find_root(index)

    def _unify(self, first: Dimension, second: Dimension) -> None:
        first, second = self.find_root(first), self.find_root(second)
        if first != second:
            self._parents[second] = first

    def _align(self, shapes: Iterable[Shape]) -> Shape:
        """Unify the non-scalar `shapes` axis by axis, and return the first of them."""
        first, *others = [shape for shape in shapes if shape] or [()]
        for other in others:
            if len(other) == len(first):
                for pair in zip(first, other, strict=True):
                    self._unify(*pair)
        return first

    def _add_size(self, key: Dimension, size: tree.Expression, loops: Loops) -> None:
        self._infer_shape(size, loops, None)
        self._unify(key, self.find_domain(size, loops))
        self._add_size_names(size, loops)

    def _add_size_names(self, size: tree.Expression, loops: Loops) -> None:
        names = {part.name for part in find_operands(size) if isinstance(part, tree.Reference)}
        self.size_names |= names - loops.keys()
        self._index_names |= names

    def _add_relation(self, relation: Relation) -> None:
        loops: dict[str, tree.Loop] = {}
        for loop in relation.loops:
            self._infer_shape(loop.values, loops, None)
            self._unify(loop, self.find_domain(loop.values, loops))
            loops[loop.counter] = loop
        target = relation.statement.target
        target_shape = self._infer_shape(target, loops, None)
        shapes = [self._infer_shape(part, loops, relation) for part in relation.get_right_side()]
        for axis, index in enumerate(target.indices or ()):
            index = index and remove_offset(index, loops)
            if isinstance(index, tree.Reference) and index.name in loops:
                index = loops[index.name].values
            if isinstance(index, tree.Call) and is_range(index):
                end = index.arguments[1]
                if not find_counters(end, loops):
                    self.range_ends[target.name, axis].append(end)
        if not isinstance(relation.statement, tree.Stochastic):
            self._align([target_shape, *shapes])
            return
        self._events += [dimension for shape in (target_shape, *shapes) for dimension in shape]
        spec = library.find_distribution(relation.statement.distribution.name)
        if spec and target_shape:
            # A node's axes are those of its last array parameter, and of the others of that size.
            for shape in [s for s in shapes if s][-1 if spec.validate_shapes else 0 :]:
                for dimension in (*shape, *target_shape):
                    self._unify(target_shape[0], dimension)

    def _add_index_definitions(self, relations: list[Relation]) -> None:
        """Unify each computed index or size with the values that it is computed from."""
        while pending := [r for r in relations if r.name in self._index_names]:
            relations = [r for r in relations if r.name not in self._index_names]
            for relation in pending:
                (value,), loops = relation.get_right_side(), get_loops(relation)
                if isinstance(value, tree.Call) and value.name == "dim":
                    for axis, dimension in enumerate(self.get_shape(value.arguments[0]), 1):
                        self._unify(dimension, _Values(relation.name, (axis,)))
                    continue
                domain = self.find_domain(relation.statement.target, loops)
                self._unify(domain, self.find_domain(value, loops))
                self._index_names |= find_names([value])
                if relation.name in self.size_names:
                    self._add_size_names(value, loops)

    def _infer_shape(
        self, expression: tree.Expression, loops: Loops, reader: Relation | None
    ) -> Shape:
        if expression not in self._expression_shapes:
            shape: Shape = ()
            if isinstance(expression, tree.Reference) and expression.name not in loops:
                shape = self._infer_reference_shape(expression, loops, reader)
            elif isinstance(expression, tree.Call):
                shape = self._infer_call_shape(expression, loops, reader)
            self._expression_shapes[expression] = shape
        return self._expression_shapes[expression]

    def _infer_reference_shape(
        self, reference: tree.Reference, loops: Loops, reader: Relation | None
    ) -> Shape:
        extents = self._array_shapes.get(reference.name, ())
        shape: list[Dimension] = []
        indices = reference.indices or (None,) * len(extents)
        for axis, (extent, index) in enumerate(zip(extents, indices, strict=False)):
            if index is None:
                shape += [(reference.name, axis)] * (extent > 1)
                continue
            index_shape = self._infer_shape(index, loops, reader)
            shape += index_shape[:1]
            if index_shape or find_counters(index, loops):
                self._unify((reference.name, axis), self.find_domain(index, loops))
                self._index_names.update(part.name for part in find_references(index))
                if reader:
                    self.index_uses.append(IndexUse(reader, reference.name, axis, index))
        return tuple(shape)

    def _infer_call_shape(self, call: tree.Call, loops: Loops, reader: Relation | None) -> Shape:
        if is_elementwise(call):
            return self._align([self._infer_shape(x, loops, reader) for x in find_operands(call)])
        shapes = [self._infer_shape(argument, loops, reader) for argument in call.arguments]
        name = get_function_name(call)
        if name in (":", "rep"):
            self._add_size(call, call.arguments[-1], loops)
            if name == ":":
                first = call.arguments[0]
                self._add_size(call if find_counters(first, loops) else first, first, loops)
            return (call,) if name == ":" or not shapes[0] else (object(),)
        if name == "%*%":
            left, right = shapes
            if left and right:
                self._unify(left[-1], right[0])
                return (*left[:-1], *right[1:])
            return left or right
        if name == "_ode":  # the times of the grid, by the states
            return (*shapes[1], *shapes[3])
        if name == "t":
            return shapes[0][::-1]
        if name == "inprod":
            self._align(shapes)
        if name == "c" or name in _SHAPE_PRESERVING:
            arrays = [shape for shape in shapes if shape]
            is_aligned = len(arrays) == 1 and (name != "c" or len(arrays[0]) == 1)
            return arrays[0] if is_aligned else (call,) * (name == "c" or bool(arrays))
        return ()
