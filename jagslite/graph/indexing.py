"""Resolve subscripts to array elements, and report invalid indices."""

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import (
    MAX_ELEMENTS,
    NO_RELATION,
    Array,
    IterationSpace,
    check_size,
    describe_shape,
    find_references,
)
from jagslite.ir.expr import Expr
from jagslite.ir.functions import select_element, split_affine
from jagslite.ir.operation import VARIABLE
from jagslite.ir.refs import NOT_A_NUMBER
from jagslite.ir.small_arrays import find_range, has_all, has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression, tree


def _format_iteration(space: IterationSpace, row: int, expression: tree.Expression) -> str:
    if format_expression(expression) in space.counters:
        return ""
    return space.format_iteration(
        row, frozenset(reference.name for reference in find_references(expression))
    )


def round_to_integers(
    values: Floats, expression: tree.Expression, space: IterationSpace, role: str
) -> Floats:
    """Return `values` rounded. Raises `ModelError` if one is not within 1e-9 of an integer."""
    rounded = np.rint(values)
    if has_all(rounded == values) and has_all(np.isfinite(values)):
        return rounded
    with np.errstate(invalid="ignore"):
        invalid = np.argwhere(~(np.abs(values - rounded) < 1e-9))
    if len(invalid):
        detail = (
            f"`{format_expression(expression)}` is "
            f"{values[tuple(invalid[0])]:g}{_format_iteration(space, invalid[0][0], expression)}"
        )
        raise ModelError(f"{role} must be a whole number, but {detail}", expression.position)
    return rounded


class Subset:
    """The elements that a reference selects in each loop iteration.

    `grid` indexes them as (iteration, *extents). A random index selects every candidate, and
    `select_candidates` then builds the selection among those.
    """

    def __init__(
        self,
        extents: tuple[int, ...],
        reference: tree.Reference,
        indices: list[Expr | None],
        space: IterationSpace,
    ) -> None:
        self._extents, self._reference, self._space = extents, reference, space
        expressions = reference.indices or (None,) * len(extents)
        if len(expressions) != len(extents):
            index_count = f"{len(expressions)} {'index' if len(expressions) == 1 else 'indices'}"
            cause = (
                f"`{reference.name}` is {describe_shape(extents)}, but "
                f"`{format_expression(reference)}` has {index_count}"
            )
            is_column = len(expressions) == 1 and extents[1:] == (1,)
            fix = "Give it as a vector, or add 1 as a second index." if is_column else ""
            raise ModelError(cause, reference.position, fix)
        self.random_axes: list[tuple[int, Expr, tree.Expression]] = []
        self._first_candidates: list[int] = []
        self._all_reachable = True
        self.max_row = extents[0]  # the largest index of the first axis, from 1
        grid, shape, rank = [], [], len(extents)
        iteration_count = element_count = 1
        for axis, (expression, index) in enumerate(
            zip(expressions, indices or [None] * rank, strict=True)
        ):
            is_random = False
            if expression is None or index is None:
                selected = np.arange(extents[axis])[None]
            elif is_random := not index.is_constant:
                selected = self._find_candidates(axis, index, expression)[None]
            else:
                selected = self._validate_indices(axis, index.values, expression)
            row_count, length = selected.shape
            iteration_count, element_count = max(iteration_count, row_count), element_count * length
            shape.append(1 if is_random else length)
            grid.append(
                selected.reshape(row_count, *(1,) * axis, length, *(1,) * (rank - axis - 1))
            )
        self.grid, self.shape = tuple(grid), tuple(shape)
        if (count := iteration_count * element_count) > MAX_ELEMENTS:
            subject = f"`{format_expression(reference)}`, over all loop iterations,"
            check_size(count, subject, reference.position)

    def get_flat_indices(self) -> Ints:
        """Return the flat indices of the selected elements."""
        return np.asarray(np.ravel_multi_index(self.grid, self._extents))

    def _validate_indices(self, axis: int, values: Floats, expression: tree.Expression) -> Ints:
        if values.ndim > 2:
            values = values.transpose(0, *range(values.ndim - 1, 0, -1))
        if values.size == 0:
            iteration_text = _format_iteration(self._space, 0, expression)
            cause = f"the range `{format_expression(expression)}` is empty{iteration_text}"
            raise ModelError(
                cause, expression.position, "A range `a:b` is empty when b is below a."
            )
        values = round_to_integers(
            values.reshape(len(values), -1), expression, self._space, "an index"
        )
        min_index, max_index = find_range(values)
        if min_index < 1 or max_index > self._extents[axis]:
            row, column = np.argwhere((values < 1) | (values > self._extents[axis]))[0]
            raise self._build_range_error(
                axis,
                expression,
                f"is {values[row, column]:g}{_format_iteration(self._space, row, expression)}",
                min_index,
            )
        if axis == 0:
            self.max_row = int(max_index)
        return values.astype(np.int64) - 1

    def _build_range_error(
        self, axis: int, expression: tree.Expression, detail: str, min_index: float
    ) -> ModelError:
        name, fix = self._reference.name, ""
        if min_index == 0:
            fix = "Indices start at 1."
            if (
                isinstance(expression, tree.Reference)
                and expression.name not in self._space.counters
            ):
                fix += f" If `{expression.name}` holds codes that start at 0, add 1 to them."
            elif format_expression(expression) in self._space.counters:
                fix += " Check the loop's range: `1:n-1` means `(1:n) - 1`."
        elif min_index < 0:
            fix = "A negative index does not leave elements out, as it does in R."
        elif self._space.counters:
            fix = f"Check the loop's range against the size of `{name}`"
            fix += ", and the order of its indices." if len(self._extents) > 1 else "."
        limit = (
            f"`{name}` is {describe_shape(self._extents)}"
            if min_index > 0
            else "it must be 1 or more"
        )
        literal = not any(find_references(expression))
        subject = "it" if literal else f"`{format_expression(expression)}`"
        cause = (
            "index out of range in "
            f"`{format_expression(self._reference)}`: {subject} {detail}, but {limit}"
        )
        return ModelError(cause, expression.position, fix)

    def _find_candidates(self, axis: int, index: Expr, expression: tree.Expression) -> Ints:
        if len(index.shape) > 1:
            raise ModelError(
                f"`{format_expression(expression)}` is random, so as an index it must be a scalar",
                expression.position,
            )
        self._validate_indices(axis, np.where(index.is_symbolic, 1.0, index.values), expression)
        lows, highs = index.dag.get_bounds(index.refs)
        low, high, extent = lows.min(), highs.max(), self._extents[axis]
        # Only an affine function of one variable is known to attain its bounds.
        _, inner, _ = split_affine(index)
        attains_bounds = bool(np.isfinite(high - low)) and bool(
            (index.dag.get_codes(inner.refs) <= VARIABLE).all()
        )
        self._all_reachable &= attains_bounds
        if (attains_bounds and (low < 1 or high > extent)) or low > extent or high < 1:
            raise self._build_range_error(
                axis, expression, f"can be {low if low < 1 else high:g}", low
            )
        self.random_axes.append((axis, index, expression))
        self._first_candidates.append(first := int(max(low, 1)))
        return np.arange(first - 1, int(min(high, extent)))

    def select_candidates(self, candidates: Expr) -> Expr:
        for (axis, index, _), first in zip(self.random_axes, self._first_candidates, strict=True):
            options = Expr(candidates.dag, np.moveaxis(candidates.refs, axis + 1, -1)).pack_vector()
            offset = (index - (first - 1)).reshape(-1, *(1,) * (len(options.shape) - 1))
            candidates = Expr(
                candidates.dag, np.expand_dims(select_element(options, offset).refs, axis + 1)
            )
        return candidates

    def check_defined(self, array: Array, refs: Ints) -> None:
        undefined = refs == NOT_A_NUMBER
        if not has_any(undefined) or not self._all_reachable:
            return
        element = self.get_flat_indices()[tuple(np.argwhere(undefined)[0])]
        label = array.format_label(element)
        if array.data is None or (
            array.relation is not None and array.relation[element] != NO_RELATION
        ):
            cause, fix = (
                f"`{label}` is used here, but never defined",
                "Check the ranges of the loops that define it.",
            )
        else:
            cause = f"`{label}` is used here, but is missing (NA) in the data"
            fix = (
                f"Supply it, leave that row out, or give `{array.name}` a "
                "distribution so that it is imputed."
            )
        raise ModelError(cause, self._reference.position, fix)
