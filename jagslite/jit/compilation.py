"""The three ways in which jagslite compiles a function. All are lazy and cached on disk.

- `jit_function`: takes NumPy arrays, and is called from Python.
- `jit_helper`: is called from jitted code.
- `native_function`: takes raw pointers, and is called from Python or by address.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import numba
import numpy as np
from numba import types

from jagslite.jit import numba_compat
from jagslite.jit.digest import JIT_OPTIONS
from jagslite.jit.pointers import load_tuple

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
# Element `id(array) >> 3` is the array's data pointer, which follows the object header in NumPy's
# stable ABI (`PyArray_DATA`).
_DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


@overload
def jit_function(function: F, /) -> F: ...
@overload
def jit_function(**options: Any) -> Callable[[F], F]: ...
def jit_function(function: Any = None, /, **options: Any) -> Any:
    """Compile a function on NumPy arrays for calls from Python, which release the GIL."""
    if function is None:
        return functools.partial(jit_function, **options)
    JIT_OPTIONS[function] = options
    defaults = {"nogil": True, "error_model": "numpy"}
    return numba_compat.create_dispatcher(function, defaults | options)


@overload
def jit_helper(function: F, /) -> F: ...
@overload
def jit_helper(**options: Any) -> Callable[[F], F]: ...
def jit_helper(function: Any = None, /, **options: Any) -> Any:
    """Let jitted code call `function`. Calls from Python still run it in the interpreter.

    Unless `options` sets `forceinline`, a helper inherits that option from its caller.
    """
    if function is None:
        return functools.partial(jit_helper, **options)
    JIT_OPTIONS[function] = options
    numba_compat.register_helper(function, {"error_model": "numpy", "fastmath": False, **options})
    return function


def compile_address(function: Callable[..., int], name: str, argument_types: Sequence[Any]) -> int:
    """Return the address of `function`, compiled as a C function that returns an int64."""
    function.__name__ = name
    return numba_compat.compile_cfunc(function, argument_types)


def _convert_annotation_to_type(annotation: Any) -> Any:
    if annotation is float:
        return types.float64
    if annotation in (int, bool):
        return types.int64
    if hasattr(annotation, "_fields"):
        fields = [_convert_annotation_to_type(a) for a in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    dtype = annotation.__metadata__[0]
    return types.CPointer(types.int8 if dtype is np.bool_ else numba.from_dtype(dtype))


class PackedArguments:
    """The arguments of a native function, 64 bits each. Keeps their arrays alive."""

    __slots__ = ("_buffer", "address", "values")

    def __init__(self, values: Sequence[Any], layout: "_ArgumentLayout") -> None:
        self.values = list(values)
        self._buffer = layout.buffer_type.from_buffer_copy(layout.pack_values(self.values))
        self.address = ctypes.addressof(self._buffer)


class _ArgumentLayout:
    def __init__(self, annotations: Sequence[Any]) -> None:
        indexed = list(enumerate(annotations))
        self.array_dtypes = [
            (k, np.dtype(a.__metadata__[0])) for k, a in indexed if hasattr(a, "__metadata__")
        ]
        self.record_indices = [k for k, a in indexed if hasattr(a, "_fields")]
        self.format = struct.Struct("".join("d" if a is float else "q" for a in annotations))
        self.buffer_type = ctypes.c_int64 * len(annotations)

    def pack_values(self, values: list[Any]) -> bytes:
        """Return the fields of `values`, in which each named tuple is replaced by its packed form.

        The result holds addresses, so it is valid only while `values` is alive.
        """
        fields = values.copy()
        for k, dtype in self.array_dtypes:
            array = values[k]
            if array.dtype is not dtype and array.dtype != dtype:
                raise TypeError(f"argument {k} must have dtype {dtype}, not {array.dtype}")
            is_plain = type(array) is np.ndarray and array.flags.c_contiguous  # saves a call
            fields[k] = _DATA_POINTERS[id(array) >> 3] if is_plain else get_address(array)
        for k in self.record_indices:
            if type(values[k]) is not PackedArguments:
                values[k] = pack_record(values[k])
            fields[k] = values[k].address
        return self.format.pack(*fields)


@functools.cache
def _get_record_layout(record_class: Any) -> _ArgumentLayout:
    return _ArgumentLayout(list(record_class.__annotations__.values()))


def get_address(array: np.ndarray) -> int:
    """Return the address of a contiguous array, several times faster than `array.ctypes.data`."""
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
        raise TypeError("native code requires a C-contiguous array")
    address: int = _DATA_POINTERS[id(array) >> 3]
    return address


def pack_record(record: Any) -> Any:
    """Pack a named tuple once; native functions accept the result instead of the tuple."""
    return PackedArguments(record, _get_record_layout(record.__class__))


class NativeFunction(Generic[P]):
    """A function on raw pointers, called from Python or, by address, from jitted code.

    Its annotations give its argument types: `int`, `float`, the array aliases of `pointers`
    (which arrive as bare pointers) and named tuples of these.
    """

    def __init__(self, function: Callable[P, int]) -> None:
        self._function = jit_helper(function)
        self._annotations = [t for name, t in function.__annotations__.items() if name != "return"]

    @functools.cached_property
    def address(self) -> int:
        """The address of a C function that takes the address of the packed arguments."""
        function = self._function
        tuple_type = types.Tuple([_convert_annotation_to_type(a) for a in self._annotations])

        def call_with_packed_arguments(arguments_address: int) -> int:
            return function(*load_tuple(arguments_address, tuple_type))  # type: ignore[call-arg]

        return compile_address(call_with_packed_arguments, function.__name__, [types.int64])

    @functools.cached_property
    def _layout(self) -> _ArgumentLayout:
        return _ArgumentLayout(self._annotations)

    @functools.cached_property
    def _entry_point(self) -> Any:
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.address)

    def bind(self, *arguments: P.args, **_: P.kwargs) -> "BoundFunction":
        return BoundFunction(self, PackedArguments(arguments, self._layout))

    def __call__(self, *arguments: P.args, **_: P.kwargs) -> int:
        values = list(arguments)
        result: int = self._entry_point(self._layout.pack_values(values))
        return result


class BoundFunction:
    """A native function with its packed arguments."""

    def __init__(self, function: NativeFunction[...], arguments: PackedArguments) -> None:
        self.function, self.arguments = function, arguments

    @property
    def addresses(self) -> tuple[int, int]:
        """The addresses of the function and of its arguments, for `call_address`."""
        return self.function.address, self.arguments.address

    def __call__(self) -> int:
        return cast(int, self.function._entry_point(self.arguments.address))


native_function = NativeFunction
