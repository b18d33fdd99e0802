"""SciPy's special functions, LAPACK and BLAS, for calls from compiled code.

Compiled code calls them by symbol, so it holds no address and can be cached. A SciPy module is
imported only when an operation that needs it is first used.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba import types

from jagslite.ir.expr import Primitive

_SPECIAL_ARGUMENT_COUNTS: dict[str, int] = {}
_FORTRAN_NAMES: list[str] = []
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _declare_special(name: str, argument_count: int) -> Any:
    """Declare a function that takes `argument_count` floats, and then a 0 that Cython requires."""
    _SPECIAL_ARGUMENT_COUNTS[name] = argument_count
    signature = types.float64(*[types.float64] * argument_count, types.intc)
    return types.ExternalFunction(f"jagslite_{name}", signature)


def _declare_fortran(name: str, argument_count: int) -> Any:
    """Declare a LAPACK or BLAS routine that takes `argument_count` addresses."""
    _FORTRAN_NAMES.append(name)
    return types.ExternalFunction(f"jagslite_{name}", types.void(*[types.int64] * argument_count))


gammainc, gammaincc = _declare_special("gammainc", 2), _declare_special("gammaincc", 2)
betainc, betaincc = _declare_special("betainc", 3), _declare_special("betaincc", 3)
ndtri_exp = _declare_special("ndtri_exp", 1)
iv, ive, kv, kve, jv, yv = (
    _declare_special(name, 2) for name in ("iv", "ive", "kv", "kve", "jv", "yv")
)
dtrti2, dgetf2 = _declare_fortran("dtrti2", 6), _declare_fortran("dgetf2", 6)
dgemm = _declare_fortran("dgemm", 13)


def _bind_symbol(name: str, capsule: object) -> None:
    address = _get_capsule_pointer(capsule, _get_capsule_name(capsule))
    binding.add_symbol(f"jagslite_{name}", address)


@functools.cache
def _bind_special_symbols() -> None:
    from scipy.special import cython_special

    # A function with versions for several types is exported once for each, under a prefix.
    for exported_name, capsule in vars(cython_special)["__pyx_capi__"].items():
        name = exported_name.removeprefix("__pyx_fuse_").lstrip("0123456789_")
        if name in _SPECIAL_ARGUMENT_COUNTS:
            signature = b"double (" + b"double, " * _SPECIAL_ARGUMENT_COUNTS[name] + b"int"
            if _get_capsule_name(capsule).startswith(signature):
                _bind_symbol(name, capsule)


@functools.cache
def _bind_fortran_symbols() -> None:
    from scipy.linalg import cython_blas, cython_lapack

    capsules = vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"]
    for name in _FORTRAN_NAMES:
        _bind_symbol(name, capsules[name])


class SciPyPrimitive(Primitive):
    """A primitive that calls SciPy's special functions."""

    bind_symbols = staticmethod(_bind_special_symbols)

    @functools.cached_property
    def address(self) -> int:
        self.bind_symbols()
        return super().address


class _LapackPrimitive(SciPyPrimitive):
    bind_symbols = staticmethod(_bind_fortran_symbols)


def scipy_primitive(flags: int = 0, **traits: Any) -> Callable[[Callable[..., Any]], Primitive]:
    """Declare a `primitive` that calls a special function of this module."""
    return lambda function: SciPyPrimitive(function, flags, **traits)


def lapack_primitive(flags: int = 0, **traits: Any) -> Callable[[Callable[..., Any]], Primitive]:
    """Declare a `primitive` that calls a LAPACK or BLAS routine of this module."""
    return lambda function: _LapackPrimitive(function, flags, **traits)
