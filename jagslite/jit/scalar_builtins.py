"""`min`, `max` and `int` of scalars as intrinsics, which emit their instructions in the caller.

Numba compiles its own versions as separate functions, once for each combination of argument types
and compiler options. The results are the same, including those for NaN and signed zeros.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from numba import types

from jagslite.jit.pointers import intrinsic

_REAL_TYPES = types.Integer, types.Float


def _define_selection(is_better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Return an intrinsic for `b if is_better(b, a) else a`, in the common type of `a` and `b`."""

    def select(typing_context: Any, a: Any, b: Any) -> Any:
        result_type = typing_context.unify_types(a, b)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            compare = context.get_function(is_better, types.boolean(result_type, result_type))
            return builder.select(compare(builder, (second, first)), second, first)

        return result_type(result_type, result_type), generate

    return intrinsic(select)


@intrinsic
def _convert_to_integer(typing_context: Any, value: Any) -> Any:
    result_type = value if isinstance(value, types.Integer) else types.intp

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], value, result_type)

    return result_type(value), generate


SCALAR_BUILTINS: dict[object, Callable[..., Any]] = {
    min: _define_selection(operator.lt),
    max: _define_selection(operator.gt),
    int: _convert_to_integer,
}


def find_intrinsic(function: object, argument_types: Sequence[Any]) -> Callable[..., Any] | None:
    """Return the intrinsic that replaces `function` for `argument_types`, if there is one."""
    accepted_types = (*_REAL_TYPES, types.Boolean) if function is int else _REAL_TYPES
    if not all(isinstance(argument_type, accepted_types) for argument_type in argument_types):
        return None
    argument_count = 1 if function is int else 2
    return SCALAR_BUILTINS.get(function) if len(argument_types) == argument_count else None
