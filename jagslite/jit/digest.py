"""Digests of everything that determines the machine code of a function.

Numba freezes global and closure variables at compile time, so a digest covers a function's
bytecode and, recursively, the values and functions that it references. User code is described
exactly or not at all: a value of any type that is not listed here leaves it without a digest.
That includes Numba's own wrappers (`njit`, `vectorize`, `cfunc`, `overload`), which may hold
machine code that was compiled from earlier values.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import numba
import numpy as np

# Packages whose behaviour is fixed by the versions of Python, NumPy and Numba.
LIBRARY_PACKAGES = frozenset(
    ["builtins", "math", "cmath", "operator", "_operator", "numpy", "numba", "llvmlite"]
)
# The compiler options of each function that jagslite has registered with Numba.
JIT_OPTIONS: dict[Callable[..., Any], dict[str, Any]] = {}
_TYPES_WITH_EXACT_REPR = (type(None), type(...), bool, int, str, bytes)


class Digest(NamedTuple):
    text: str
    has_user_code: bool  # the function, or one that it reaches, is defined outside jagslite


class _UndescribableError(Exception):
    """User code references a value that has no exact description."""


def compute_digest(function: Callable[..., Any]) -> Digest | None:
    """Return the digest of `function`, or None if it reaches user code that has none.

    The result is memoised, so the values that `function` references must not change.
    """
    try:
        return _compute_digest(function, ())
    except _UndescribableError:
        return None


def hash_description(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(), digest_size=12).hexdigest()


def describe_type(numba_type: Any) -> object:
    """Describe a Numba type, including the field names that its `repr` omits."""
    if isinstance(numba_type, numba.types.BaseTuple):
        fields = getattr(numba_type, "fields", None)
        return repr(numba_type), fields, [describe_type(item) for item in numba_type]
    return repr(numba_type)


def iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_names(constant)


def get_package_name(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_internal(function: object) -> bool:
    return (
        isinstance(function, FunctionType)
        and get_package_name(function.__globals__.get("__name__")) == "jagslite"
    )


@functools.lru_cache(maxsize=4096)
def _compute_digest(function: FunctionType, callers: tuple[FunctionType, ...]) -> Digest:
    describer = _Describer(function, callers)
    text = hash_description(describer.describe_function())
    return Digest(text, describer.has_user_code)


class _Describer:
    """Describes one function as nested tuples and lists whose `repr` is deterministic."""

    def __init__(self, function: FunctionType, callers: tuple[FunctionType, ...]) -> None:
        self._function, self._call_path = function, (*callers, function)
        self._names = list(dict.fromkeys(iterate_names(function.__code__)))
        self._visited_modules: set[ModuleType] = set()
        self._is_user_code = self.has_user_code = not _is_internal(function)

    def describe_function(self) -> object:
        function = self._function
        namespace = function.__globals__
        if self._is_user_code:
            namespace = cast(Any, function).__builtins__ | namespace
        try:
            closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError:  # an unbound closure variable
            raise _UndescribableError from None
        options = JIT_OPTIONS.get(function, {})
        return (
            function.__module__,  # loading a cached function imports its module
            self._describe_code(function.__code__),
            self._describe_members(namespace),
            self._describe((closure, function.__defaults__)),
            self._describe(tuple((function.__kwdefaults__ or {}).items())),
            [(key, sorted(v) if isinstance(v, set) else v) for key, v in options.items()],
        )

    def _describe_code(self, code: CodeType) -> object:
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        signature = counts, parameter_names, code.co_flags
        constants = self._describe(code.co_consts)
        return code.co_code, code.co_exceptiontable, code.co_names, signature, constants

    def _describe_members(self, namespace: dict[str, Any]) -> object:
        return [(n, self._describe(namespace[n])) for n in self._names if n in namespace]

    def _describe(self, value: Any) -> object:
        value_type = type(value)
        if value_type in _TYPES_WITH_EXACT_REPR:
            return value
        if value_type in (float, complex, np.ndarray) or isinstance(value, np.generic):
            return value_type.__name__, _describe_array(np.asarray(value))
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", None)
            return value_type.__name__, fields, [self._describe(item) for item in value]
        if value_type is frozenset:
            return "frozenset", sorted(repr(self._describe(item)) for item in value)
        if value_type is CodeType:
            return self._describe_code(value)
        if value_type is ModuleType:
            return self._describe_module(value)
        if value_type is FunctionType and (value in JIT_OPTIONS or _is_internal(value)):
            return self._describe_callee(value)
        if value_type is not FunctionType and _is_internal(getattr(value, "__wrapped__", None)):
            return self._describe_callee(value.__wrapped__)  # an intrinsic or a dispatcher
        if (library_name := _find_library_name(value)) is not None:
            return library_name
        if self._is_user_code:
            raise _UndescribableError
        if isinstance(value, numba.types.Type):
            return describe_type(value)
        if callable(value) and not isinstance(value, type):
            module_name = getattr(value, "__module__", None)
            if get_package_name(module_name) not in ("jagslite", *LIBRARY_PACKAGES):
                raise _UndescribableError
        # In jagslite's code, this is a record class or a global that shares an attribute's name.
        return getattr(value, "__name__", value_type.__name__), getattr(value, "_fields", None)

    def _describe_module(self, module: ModuleType) -> object:
        package_name = get_package_name(module.__name__)
        is_library = package_name in LIBRARY_PACKAGES
        if self._is_user_code and not is_library and package_name != "jagslite":
            # A module can be passed to another function, which may read any of its attributes.
            raise _UndescribableError
        if module in self._visited_modules or (is_library and not self._is_user_code):
            return "module", module.__name__
        self._visited_modules.add(module)
        return "module", module.__name__, self._describe_members(vars(module))

    def _describe_callee(self, callee: Any) -> object:
        if callee in self._call_path:
            return "recursion", self._call_path.index(callee)
        digest = _compute_digest(callee, self._call_path)
        self.has_user_code |= digest.has_user_code
        return "function", digest.text


def _describe_array(array: np.ndarray) -> object:
    if array.dtype.hasobject:
        raise _UndescribableError
    content = array.tobytes()
    if array.ndim:
        content = hashlib.blake2b(content).digest()
    dtype = array.dtype.str if array.dtype.names is None else repr(array.dtype)
    return dtype, array.shape, array.strides, content


def _find_library_name(value: object) -> tuple[str, str] | None:
    """Return the module and name under which one of `LIBRARY_PACKAGES` exports `value`."""
    name = getattr(value, "__name__", None)
    module_name = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    if not isinstance(name, str) or get_package_name(module_name) not in LIBRARY_PACKAGES:
        return None
    module = sys.modules.get(str(module_name))
    return (str(module_name), name) if getattr(module, name, None) is value else None
