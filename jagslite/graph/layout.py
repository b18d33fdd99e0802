"""Resolves left sides: loop iterations, array extents, and the relation of each element."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jagslite.errors import DataError, LimitError, ModelError
from jagslite.graph.arrays import (
    MAX_DIMENSIONS,
    NO_RELATION,
    SINGLE_ITERATION,
    Array,
    IterationSpace,
    Relation,
    check_size,
    describe_shape,
    find_references,
    squeeze_shape,
)
from jagslite.graph.expressions import Evaluator, group_by_shape
from jagslite.graph.indexing import Subset
from jagslite.ir.small_arrays import fill_array, find_range, has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression, tree

_LEFT_INDEX = "an index on the left side"
_IndexGroup = tuple[IterationSpace, list[Floats | None]]
_Indices = list[_IndexGroup]


class Layout:
    def __init__(
        self,
        evaluator: Evaluator,
        declarations: Sequence[tree.Reference],
        data: Mapping[str, Floats],
    ) -> None:
        self._evaluator, self._data = evaluator, data
        self._declarations = {declaration.name: declaration for declaration in declarations}
        self._iteration_spaces: dict[tuple[tree.Loop, ...], IterationSpace] = {(): SINGLE_ITERATION}
        self._indices: dict[Relation, _Indices] = {}

    def get_iteration_space(self, loops: tuple[tree.Loop, ...]) -> IterationSpace:
        """Return all iterations of the nested `loops`."""
        if loops not in self._iteration_spaces:
            outer = self.get_iteration_space(loops[:-1])
            self._iteration_spaces[loops] = (
                self._expand_loop(loops[-1], outer) if len(outer) else outer
            )
        return self._iteration_spaces[loops]

    def _expand_loop(self, loop: tree.Loop, outer: IterationSpace) -> IterationSpace:
        role = "a loop's range"
        if isinstance(loop.values, tree.Call) and loop.values.name == ":":
            first, count = self._evaluator.evaluate_range(loop.values, outer, role)
            count = count + np.zeros(len(outer))
            check_size(count.sum(), "this loop", loop.position, "iterations")
            counts = count.astype(np.int64)
            parents = np.arange(len(outer)).repeat(counts)
            values: Floats = (
                np.arange(len(parents), dtype=float) + (first - (counts.cumsum() - counts))[parents]
            )
        else:
            parts = group_by_shape(
                outer, lambda part: self._evaluator.evaluate_integers(loop.values, part, role)
            )
            value_lists = [
                (iteration_indices, loop_values.reshape(len(loop_values), -1, order="F"))
                for iteration_indices, loop_values in parts
            ]
            check_size(
                sum(len(p) * loop_values.shape[1] for p, loop_values in value_lists),
                "this loop",
                loop.position,
                "iterations",
            )
            parents = np.concatenate(
                [np.repeat(p, loop_values.shape[1]) for p, loop_values in value_lists]
            )
            values = np.concatenate(
                [(loop_values + np.zeros((len(p), 1))).ravel() for p, loop_values in value_lists]
            )
        return IterationSpace(
            np.arange(len(parents)), {**outer.take(parents).counters, loop.counter: values}
        )

    def get_declared_shape(self, name: str) -> tuple[int, ...] | None:
        declaration = self._declarations.get(name)
        if declaration is None:
            return None
        sizes = [
            self._evaluator.evaluate_integers(size, SINGLE_ITERATION, "a declared size")
            for size in declaration.indices or ()
            if size
        ]
        if any(size.size != 1 or size[0] < 1 for size in sizes):
            raise ModelError(
                f"each size in `{format_expression(declaration)}` must be one positive number",
                declaration.position,
            )
        return tuple(int(size[0]) for size in sizes) or (1,)

    def get_shaped_data(self, name: str) -> Floats:
        """Return the data of `name`, reshaped to its `var` declaration if it has one."""
        values = np.atleast_1d(self._data[name])
        declared = self.get_declared_shape(name)
        if declared and squeeze_shape(declared) != squeeze_shape(values.shape):
            cause = (
                f"`{name}` is declared as {describe_shape(declared)}, but in the data "
                f"it is {describe_shape(values.shape)}"
            )
            raise DataError(cause, self._declarations[name].position)
        return values.reshape(declared) if declared else values

    def resolve_extents(
        self,
        name: str,
        relations: list[Relation],
        get_value_shape: Callable[[Relation], tuple[int, ...]],
    ) -> tuple[int, ...] | None:
        """Return the shape from the data, else `var`, the left sides or the right side."""
        for relation in relations:
            self._indices[relation] = self._evaluate_left_indices(relation)
        if name in self._data:
            return self.get_shaped_data(name).shape
        if not relations:
            return None
        indexed = [relation for relation in relations if relation.statement.target.indices]
        extents = self.get_declared_shape(name)
        if extents is None:
            extents = (
                self._infer_extents(indexed, get_value_shape)
                if indexed
                else get_value_shape(relations[0]) or (1,)
            )
        check_size(math.prod(extents), f"`{name}`", relations[0].position)
        if len(extents) > MAX_DIMENSIONS:
            cause = f"`{name}` has {len(extents)} dimensions; the limit is {MAX_DIMENSIONS}"
            raise LimitError(cause, relations[0].position)
        if 0 in extents:
            raise ModelError(f"`{name}` would be empty", relations[0].position)
        return extents

    def _evaluate_left_indices(self, relation: Relation) -> _Indices:
        space, target = self.get_iteration_space(relation.loops), relation.statement.target
        if target.name in space.counters:
            raise ModelError(
                f"`{target.name}` is a loop counter, so it cannot be defined", target.position
            )

        if not target.indices:
            return [(space, [])]

        def evaluate_indices(part: IterationSpace) -> _IndexGroup:
            return part, [
                self._evaluator.evaluate_integers(index, part, _LEFT_INDEX) if index else None
                for index in target.indices or ()
            ]

        return [indices for _, indices in group_by_shape(space, evaluate_indices)]

    def _infer_extents(
        self, relations: list[Relation], get_value_shape: Callable[[Relation], tuple[int, ...]]
    ) -> tuple[int, ...]:
        first = relations[0].statement.target
        extents = [0] * len(first.indices or ())
        for relation in relations:
            target = relation.statement.target
            if len(target.indices or ()) != len(extents):
                cause = (
                    f"`{format_expression(target)}` and "
                    f"`{format_expression(first)}` (line {first.position.line}) "
                    "differ in their number of indices"
                )
                raise ModelError(cause, target.position)
            for _, indices in self._indices[relation]:
                for axis, values in enumerate(indices):
                    if values is not None:
                        max_index = max(
                            find_range(values)[1] if values.size else 1, extents[axis], 1
                        )
                        check_size(max_index, f"`{first.name}`", target.position)
                        extents[axis] = int(max_index)
        if 0 in extents:  # an empty index takes its extent from the right side
            indices = self._indices[relations[0]][0][1]
            vector_axes = [
                k for k, values in enumerate(indices) if values is None or values.ndim > 1
            ]
            shape = get_value_shape(relations[0])
            if len(shape) != len(vector_axes):
                fix = f"Write the range out, as in `1:n`, or declare `{first.name}` with `var`."
                raise ModelError(
                    f"the size of `{format_expression(first)}` is not known", first.position, fix
                )
            for axis, extent in zip(vector_axes, shape, strict=True):
                extents[axis] = extents[axis] or extent
        return tuple(extents)

    def assign_targets(
        self, array: Array, relations: list[Relation], all_relations: list[Relation]
    ) -> None:
        """Set `array.relation` and the targets of the `relations`. Raise if they overlap."""
        array.relation = relation_indices = fill_array(array.refs.size, NO_RELATION, np.int32)
        write_order = np.empty(array.refs.size, np.int64)
        # `<-` relations come first: a `~` may reuse their elements, as WinBUGS allows for data.
        for relation in sorted(
            relations, key=lambda relation: relation.distribution_spec is not None
        ):
            for space, indices in self._indices.pop(relation):
                elements = self._find_target_elements(array, relation, space, indices)
                flat = elements.ravel()
                if len(flat) > 1:
                    write_order[flat] = order = np.arange(len(flat))
                    if has_any(repeated := write_order[flat] != order):
                        element = int(flat[repeated][0])
                        raise _build_repeated_definition_error(array, element, relation)
                undefined = flat
                if has_any(is_defined := relation_indices[flat] != NO_RELATION):
                    _check_redefinition(array, flat[is_defined], relation, all_relations)
                    undefined = flat[~is_defined]
                relation_indices[undefined] = relation.index
                if relation.distribution_spec is None and array.data is not None:
                    _check_no_data(array, flat, relation)
                relation.targets.append((space, elements))

    def _find_target_elements(
        self, array: Array, relation: Relation, space: IterationSpace, indices: list[Floats | None]
    ) -> Ints:
        if not indices and array.data is None and array.refs.size == len(space) == 1:
            return np.zeros(1, np.int64)
        index_expressions = [
            None if values is None else self._evaluator.build_constant(values) for values in indices
        ]
        subset = Subset(array.refs.shape, relation.statement.target, index_expressions, space)
        if array.data is not None:
            self._evaluator.record_rows(array, subset)
        elements = subset.get_flat_indices().reshape(-1, *squeeze_shape(subset.shape))
        if len(elements) < len(space):
            raise _build_repeated_definition_error(array, int(elements.flat[0]), relation)
        return elements


def build_duplicate_definition_error(
    array: Array, element: int, relation: Relation, other: Relation
) -> ModelError:
    """Return the error for an `element` of `array` that `relation` and `other` both define."""
    if relation is other:
        return _build_repeated_definition_error(array, element, relation)
    first, second = sorted((relation, other), key=lambda r: r.index)
    cause = (
        f"`{array.format_label(element)}` is defined twice: here and on line {first.position.line}"
    )
    return ModelError(
        cause, second.position, "Each element has one definition; a later one does not replace it."
    )


def _build_repeated_definition_error(array: Array, element: int, relation: Relation) -> ModelError:
    target = relation.statement.target
    used_names = {reference.name for reference in find_references(target)}
    counters = [loop.counter for loop in relation.loops if loop.counter[0].isalpha()]  # as written
    unused_counters = [counter for counter in counters if counter not in used_names]
    cause, fix = (
        f"`{array.format_label(element)}` is defined more than once",
        "Its indices must differ in every iteration. Give a group's prior a loop over the groups.",
    )
    if unused_counters:
        cause += f": again for each value of `{unused_counters[-1]}`"
        indices = [format_expression(index) if index else "" for index in target.indices or ()]
        fix = (
            "Index it by the loop, as "
            f"`{target.name}[{', '.join(indices + unused_counters)}]`, or move it out of the loop."
        )
        if any(
            r.name == target.name
            for part in relation.get_right_side()
            for r in find_references(part)
        ):
            fix = "A value cannot be built up step by step. Use `sum`, or index each step."
    return ModelError(cause, target.position, fix)


def _check_redefinition(
    array: Array, elements: Ints, relation: Relation, all_relations: list[Relation]
) -> None:
    """Raise unless `relation` is a `~` and a `<-` defines each of `elements` already."""
    assert array.relation is not None
    relation_indices = array.relation[elements]
    for other in (all_relations[index] for index in np.unique(relation_indices)):
        if other.distribution_spec or not relation.distribution_spec:
            element = int(elements[relation_indices == other.index][0])
            raise build_duplicate_definition_error(array, element, relation, other)


def _check_no_data(array: Array, elements: Ints, relation: Relation) -> None:
    assert array.data is not None
    observed_elements = elements[~np.isnan(array.data.reshape(-1)[elements])]
    if len(observed_elements):
        label = array.format_label(observed_elements[0])
        cause = f"`{label}` is computed with `<-`, but is also given in the data"
        fix = "Give the result a new name, leave it out of the data, or make those elements NA."
        raise DataError(cause, relation.position, fix)
