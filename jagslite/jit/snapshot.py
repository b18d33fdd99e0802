"""Copies of a user's function that are bound to the current values of its variables.

Numba compiles each function object once, and refers to large arrays by address. Compiling a
fresh copy therefore makes a repeated definition take effect, and isolates the machine code from
later assignments.
"""

import contextlib
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable

from jagslite.jit.compilation import jit_helper
from jagslite.jit.digest import LIBRARY_PACKAGES, get_package_name, iterate_names

_user_functions: set[Callable[..., Any]] = set()


def snapshot_function(function: Any) -> Callable[..., Any]:
    """Return a jittable, bounds-checked copy of `function` and of the user functions it calls.

    `function` itself becomes callable from later user functions and from `numba.njit` code.
    """
    if function not in _user_functions:
        _user_functions.add(function)
        register_jitable(boundscheck=True, error_model="numpy")(function)
    return _copy_function(function, {})


def _copy_function(function: FunctionType, copies: dict[object, Any]) -> FunctionType:
    builtins = cast(Any, function).__builtins__
    namespace = {"__name__": function.__module__, "__builtins__": builtins}
    cells = tuple(CellType() for _ in function.__closure__ or ())
    copy = FunctionType(function.__code__, namespace, function.__name__, None, cells)
    copies[function] = copy
    names = frozenset(iterate_names(function.__code__))
    namespace.update(_copy_members(function.__globals__, names, copies))
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # unbound, which Numba reports
            cell.cell_contents = _copy_value(original.cell_contents, names, copies)
    copy.__defaults__ = _copy_value(function.__defaults__, names, copies)
    copy.__kwdefaults__ = function.__kwdefaults__
    return jit_helper(boundscheck=True)(copy)


def _copy_members(
    namespace: dict[str, Any], names: frozenset[str], copies: dict[object, Any]
) -> dict[str, Any]:
    return {name: _copy_value(namespace[name], names, copies) for name in names & namespace.keys()}


def _copy_value(value: Any, names: frozenset[str], copies: dict[object, Any]) -> Any:
    """Copy arrays, user functions and the attributes `names` of modules; share other values."""
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if type(value) is tuple:
        return tuple(_copy_value(item, names, copies) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_copy_value(item, names, copies) for item in value)
    if isinstance(value, FunctionType) and value in _user_functions:
        return copies.get(value) or _copy_function(value, copies)
    if type(value) is ModuleType and get_package_name(value.__name__) not in LIBRARY_PACKAGES:
        if (value, names) not in copies:
            module = copies[value, names] = ModuleType(value.__name__)
            vars(module).update(vars(value) | _copy_members(vars(value), names, copies))
        return copies[value, names]
    return value
