"""Translate expressions into nodes of the expression graph, for all loop iterations at once.

The first axis of a result is the iteration. It has length 1 if the result is loop-invariant.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import numpy as np

from jagslite import library
from jagslite.codegen.program import evaluate
from jagslite.errors import ModelError, Position
from jagslite.graph import indexing, suggestions
from jagslite.graph.arrays import (
    Array,
    IterationSpace,
    check_size,
    describe_shape,
    find_references,
    squeeze_shape,
)
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.refs import ABSENT, NOT_A_NUMBER, encode_constants, encode_scalar
from jagslite.ir.small_arrays import has_all, has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression, tree
from jagslite.library.matrix_products import (
    build_matrix_product,
    is_intact_product,
)

T = TypeVar("T")
_LEFT_ASSOCIATIVE = ("+", "-", "*", "/", "&&", "||")
_ALWAYS_VALID = ("+", "-", "*")
_MIN_DEDUPLICATED_ITERATIONS = 64


class Scope(Protocol):
    """The names that expressions can read."""

    dag: ExpressionGraph

    def resolve_array(self, reference: tree.Reference) -> Array: ...
    def read_elements(self, array: Array, index: tuple[Ints, ...]) -> Ints: ...
    def record_random_index(
        self, index: Expr, extent: int, expression: tree.Expression
    ) -> None: ...


class RaggedShapeError(Exception):
    """A shape differs between iterations. Iterations with equal `keys` have equal shapes."""

    def __init__(self, keys: Floats | Ints) -> None:
        self.keys = keys


def group_by_shape(
    space: IterationSpace, compute: Callable[[IterationSpace], T]
) -> Iterator[tuple[Ints, T]]:
    """Yield (indices into `space`, result of `compute`) for each group of equal shapes."""
    try:
        yield np.arange(len(space)), compute(space)
        return
    except RaggedShapeError as ragged:
        keys = ragged.keys
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        for iterations, result in group_by_shape(space.take(group), compute):
            yield group[iterations], result


class Evaluator:
    """Evaluates expressions over an `IterationSpace`, reading variables from `scope`."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.dag = scope, scope.dag
        self._branch_depth = 0  # a branch that ifelse does not take may be invalid
        # The last row that is read, among the references to several rows that omit an array's end.
        self.prefix_lengths: dict[str, int] = {}
        self.entirely_read_names: set[str] = set()
        self.index_names: set[str] = set()  # of the variables that are used as an index

    def build_constant(self, values: Floats | list[float]) -> Expr:
        return Expr(self.dag, encode_constants(values))

    def evaluate_expression(self, expression: tree.Expression, space: IterationSpace) -> Expr:
        if isinstance(expression, tree.Number):
            return Expr(self.dag, np.array([encode_scalar(expression.value)]))
        if isinstance(expression, tree.Reference):
            return self._evaluate_reference(expression, space)
        if expression.name in _LEFT_ASSOCIATIVE and len(expression.arguments) == 2:
            return self._evaluate_operator_chain(expression, space)
        if expression.name == ":":
            first, count = self.evaluate_range(expression, space)
            check_size(count.sum(), "this range, over all iterations,", expression.position)
            if count.min() != count.max():
                raise RaggedShapeError(count)
            return _squeeze_axes(self.build_constant(first[:, None] + np.arange(count[0])))
        if expression.name in ("length", "dim"):
            return self._evaluate_extent(expression, space)
        function = _resolve_function(expression)
        if function.elementwise:
            return self._evaluate_call(function, expression, space)
        return self._evaluate_array_function(function, expression, space)

    def evaluate_optional(
        self, expression: tree.Expression | None, space: IterationSpace
    ) -> Expr | None:
        return None if expression is None else self.evaluate_expression(expression, space)

    def evaluate_integers(
        self, expression: tree.Expression, space: IterationSpace, role: str
    ) -> Floats:
        """Return the values of `expression`, which must be constant integers in this `role`."""
        if isinstance(expression, tree.Number) and float(expression.value).is_integer():
            return np.array([expression.value], float)
        if (
            isinstance(expression, tree.Reference)
            and not expression.indices
            and expression.name in space.counters
        ):
            return space.counters[expression.name]
        value = self.evaluate_expression(expression, space)
        if not value.is_constant:
            cause = (
                f"{role} must be fixed by the data, but `{format_expression(expression)}` is random"
            )
            fix = (
                "Run up to the largest possible value, and switch terms "
                "off, as in `x[i] * (i <= n)`."
            )
            raise ModelError(cause, expression.position, fix if "range" in role else "")
        return indexing.round_to_integers(value.values, expression, space, role)

    def evaluate_range(
        self, call: tree.Call, space: IterationSpace, role: str = "the end of a range"
    ) -> tuple[Floats, Floats]:
        """Return the first value and the length of the range `call`, in each iteration."""
        first, last = (self.evaluate_integers(end, space, role) for end in call.arguments)
        if first.ndim > 1 or last.ndim > 1:
            raise ModelError(
                f"each end of `{format_expression(call)}` must be a single number", call.position
            )
        count = np.maximum(last - first + 1, 0)
        return first + np.zeros(count.shape), count

    def evaluate_indices(
        self, reference: tree.Reference, space: IterationSpace
    ) -> list[Expr | None]:
        for index in reference.indices or ():
            if isinstance(index, tree.Reference):
                self.index_names.add(index.name)
        return [self.evaluate_optional(index, space) for index in reference.indices or ()]

    def record_rows(self, array: Array, subset: indexing.Subset) -> None:
        """Record whether a use of `subset` reaches the last row of `array`."""
        if subset.max_row == len(array.refs):
            self.entirely_read_names.add(array.name)
        elif subset.grid[0].size > 1:
            length = self.prefix_lengths.get(array.name, 0)
            self.prefix_lengths[array.name] = max(length, subset.max_row)

    def _evaluate_reference(self, reference: tree.Reference, space: IterationSpace) -> Expr:
        if reference.name in space.counters:
            if reference.indices:
                cause = f"`{reference.name}` is a loop counter, so it cannot be indexed"
                raise ModelError(cause, reference.position)
            return self.build_constant(space.counters[reference.name])
        array = self.scope.resolve_array(reference)
        is_scalar = not reference.indices and array.refs.shape == (1,)
        if is_scalar and array.refs.item() not in (ABSENT, NOT_A_NUMBER):
            self.entirely_read_names.add(array.name)
            return Expr(self.dag, array.refs.copy())
        subset = indexing.Subset(
            array.refs.shape, reference, self.evaluate_indices(reference, space), space
        )
        refs = self.scope.read_elements(array, subset.grid)
        subset.check_defined(array, refs)
        self.record_rows(array, subset)
        for axis, index, expression in subset.random_axes:
            self.scope.record_random_index(index, array.refs.shape[axis], expression)
        return _squeeze_axes(subset.select_candidates(Expr(self.dag, refs)))

    def _evaluate_extent(self, call: tree.Call, space: IterationSpace) -> Expr:
        check_arity(call, (1, 1))
        argument = call.arguments[0]
        if isinstance(argument, tree.Reference) and argument.name not in space.counters:
            extents = self.scope.resolve_array(argument).shape
            shape = indexing.Subset(
                extents, argument, self.evaluate_indices(argument, space), space
            ).shape
        else:
            shape = self.evaluate_expression(argument, space).shape[1:] or (1,)
        return _squeeze_axes(
            self.build_constant(np.array([shape if call.name == "dim" else [math.prod(shape)]]))
        )

    def _evaluate_operator_chain(self, call: tree.Call, space: IterationSpace) -> Expr:
        """Evaluate a + b - c + … without recursing once per term."""
        calls: list[tree.Call] = []
        operand: tree.Expression = call
        while (
            isinstance(operand, tree.Call)
            and operand.name in _LEFT_ASSOCIATIVE
            and len(operand.arguments) == 2
        ):
            calls.append(operand)
            operand = operand.arguments[0]
        result = self.evaluate_expression(operand, space)
        for operator in reversed(calls):
            result = self._apply_function(
                _resolve_function(operator),
                operator,
                [result, self.evaluate_expression(operator.arguments[1], space)],
                space,
            )
        return result

    def _evaluate_call(
        self, function: library.FunctionSpec, call: tree.Call, space: IterationSpace
    ) -> Expr:
        if is_intact := is_intact_product(call.name):
            from jagslite.graph.data_rows import multiply_data_rows  # which imports this module

            if (product := multiply_data_rows(self, call, space)) is not None:
                return product
        self._branch_depth += call.name == "ifelse"
        try:
            arguments = [self.evaluate_expression(argument, space) for argument in call.arguments]
        finally:
            self._branch_depth -= call.name == "ifelse"
        for position in function.fixed:
            values = self.evaluate_integers(
                call.arguments[position], space, f"this argument of `{call.name}`"
            )
            if (values != values[0]).any():
                raise RaggedShapeError(np.unique(values, axis=0, return_inverse=True)[1].ravel())
            check_size(values[0].sum() * math.prod(arguments[0].shape), "this array", call.position)
        if is_intact and (product := build_matrix_product(call.name, *arguments)) is not None:
            return product
        return self._apply_function(function, call, arguments, space)

    def _evaluate_array_function(
        self, function: library.FunctionSpec, call: tree.Call, space: IterationSpace
    ) -> Expr:
        """Evaluate an array function once for each value of the counters that `call` reads."""
        distinct, inverse = _deduplicate_iterations(space, call)
        parts = list(
            group_by_shape(distinct, lambda part: self._evaluate_call(function, call, part))
        )
        result = parts[0][1]
        if len(parts) > 1:
            keys = np.empty(len(distinct), np.int64)
            shapes = [part.shape[1:] for _, part in parts]
            for (iterations, _), shape in zip(parts, shapes, strict=True):
                keys[iterations] = shapes.index(shape)
            if keys.any():
                raise RaggedShapeError(keys[inverse])
            result = Expr(self.dag, np.empty((len(distinct), *shapes[0]), np.int64))
            for iterations, part in parts:
                result.refs[iterations] = part.refs
        return result if result.shape[0] == 1 or distinct is space else result[inverse]

    def _apply_function(
        self,
        function: library.FunctionSpec,
        call: tree.Call,
        arguments: list[Expr],
        space: IterationSpace,
    ) -> Expr:
        if function.elementwise:
            arguments = _align_arguments(call, arguments)
        elif function.arity[0] < function.arity[1]:  # the arguments are concatenated
            element_count = sum(math.prod(argument.shape[1:]) for argument in arguments)
            iteration_count = max(argument.shape[0] for argument in arguments)
            check_size(
                iteration_count * element_count, "this array, over all iterations,", call.position
            )
        try:
            result = function.build(*arguments)
        except library.ShapeError as error:
            raise ModelError(f"in `{format_expression(call)}`, {error}", call.position) from None
        if call.name in _ALWAYS_VALID:
            return result
        is_symbolic = result.is_symbolic
        if has_any(is_symbolic) and all(argument.is_constant for argument in arguments):
            result, is_symbolic = (
                self.build_constant(evaluate(result)),
                np.zeros(result.shape, bool),
            )
        if self._branch_depth or has_all(is_symbolic):
            return result
        if has_any(invalid := np.isnan(result.values) & ~is_symbolic):
            raise _build_invalid_argument_error(
                call, arguments, np.argwhere(invalid)[0], space, function.elementwise
            )
        return result


def _resolve_function(call: tree.Call) -> library.FunctionSpec:
    function = library.find_function(call.name)
    if function is None:
        fix = suggestions.suggest_function_fix(call.name, library.get_function_names())
        if library.find_distribution(call.name):
            fix = f"`{call.name}` is a distribution: it follows `~`, not `<-`."
        raise ModelError(f"there is no function `{call.name}`", call.position, fix)
    if not function.arity[0] <= len(call.arguments) <= function.arity[1]:
        is_density = bool(library.find_distribution(call.name))
        fix = "After `<-` it is a density. For a distribution, use `~`." * is_density
        if call.name == "rank":
            fix = 'Define `ranks <- rank(v)` and use `ranks[k]`, or pass `dialect="openbugs"`.'
        check_arity(call, function.arity, fix)
    return function


def check_arity(call: tree.Call, arity: tuple[int, int], fix: str = "") -> None:
    min_count, max_count = arity
    if not min_count <= len(call.arguments) <= max_count:
        expected_count = min_count if len(call.arguments) < min_count else max_count
        bound = (
            ""
            if min_count == max_count
            else "at least "
            if expected_count == min_count
            else "at most "
        )
        plural = "" if expected_count == 1 else "s"
        cause = (
            f"`{call.name}` takes {bound}{expected_count} argument{plural}, but "
            f"is given {len(call.arguments)}"
        )
        raise ModelError(cause, call.position, fix)


def _align_arguments(call: tree.Call, arguments: list[Expr]) -> list[Expr]:
    """Return the `arguments` of an elementwise function, with scalars reshaped to broadcast."""
    shapes = {argument.shape[1:] for argument in arguments} - {()}
    if not shapes:
        return arguments
    if len(shapes) > 1:
        described = " and ".join(sorted(map(describe_shape, shapes)))
        raise ModelError(
            f"`{format_expression(call)}` combines {described}",
            call.position,
            "Shapes must be equal, or one a scalar."
            + " The matrix product is `%*%`." * (call.name == "*"),
        )
    unit_axes = (1,) * len(shapes.pop())
    return [a if len(a.shape) > 1 else a.reshape(a.shape[0], *unit_axes) for a in arguments]


def _squeeze_axes(value: Expr) -> Expr:
    shape = (value.shape[0], *squeeze_shape(value.shape[1:]))
    return value if shape == value.shape else value.reshape(*shape)


def _deduplicate_iterations(
    space: IterationSpace, call: tree.Call
) -> tuple[IterationSpace, Ints | slice]:
    """Return one iteration per combination of the counters in `call`, and the inverse index."""
    if len(space) < _MIN_DEDUPLICATED_ITERATIONS or len(space.counters) == 1:
        return space, slice(None)
    used = {reference.name for reference in find_references(call)} & space.counters.keys()
    if len(used) in (0, len(space.counters)):
        return space, slice(None)
    keys = np.zeros(len(space), np.int64)
    for name in sorted(used):
        codes = np.unique(space.counters[name], return_inverse=True)[1]
        _, first, keys = np.unique(
            keys * len(space) + codes, return_index=True, return_inverse=True
        )
    return space.take(first), keys


def _build_invalid_argument_error(
    call: tree.Call, arguments: list[Expr], index: Ints, space: IterationSpace, elementwise: bool
) -> ModelError:
    position: Position = call.position
    iteration_text = space.format_iteration(
        index[0], frozenset(reference.name for reference in find_references(call))
    )
    if not elementwise:
        fix = (
            "The matrix must be symmetric and positive definite."
            if call.name in ("inverse", "logdet")
            else ""
        )
        return ModelError(
            f"`{format_expression(call)}` has no value{iteration_text}: an argument is invalid",
            position,
            fix,
        )
    values = [a.values[tuple(np.minimum(index, np.array(a.shape) - 1))] for a in arguments]
    formatted_values = ", ".join(f"{value:g}" for value in values)
    reason = f"`{call.name}` is not defined at {formatted_values}"
    if call.name in ("/", "%%", "%/%") and values[1] == 0:
        reason = "it divides by 0"
    return ModelError(
        f"`{format_expression(call)}` has no value{iteration_text}: {reason}", position
    )
