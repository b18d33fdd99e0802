"""Equivalents of NumPy functions whose Python wrappers cost more than the work on a small array.

Building a small model makes about a thousand such calls, on arrays of a few elements.
"""

import functools
import math
from typing import Any

import numpy as np

from jagslite.jit.pointers import Ints, Mask

_MAX_COPIED_SIZE = 4096  # above this, a copy costs more than NumPy's wrapper

broadcast_shapes = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


def has_any(mask: Mask | np.bool_) -> bool:
    """Return `mask.any()`. The dtype must be Boolean."""
    return 1 in mask.tobytes() if mask.size <= _MAX_COPIED_SIZE else bool(mask.any())


def has_all(mask: Mask | np.bool_) -> bool:
    """Return `mask.all()`. The dtype must be Boolean."""
    return 0 not in mask.tobytes() if mask.size <= _MAX_COPIED_SIZE else bool(mask.all())


def find_nonzero(array: np.ndarray) -> Ints:
    """Return `np.flatnonzero(array)`."""
    return array.ravel().nonzero()[0]


def find_range(array: np.ndarray) -> tuple[Any, Any]:
    """Return the minimum and the maximum of a non-empty `array`, as Python numbers."""
    return array.item(array.argmin()), array.item(array.argmax())


def broadcast_array(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `np.broadcast_to(array, shape)`, or `array` itself or a small copy."""
    if array.shape == shape:
        return array
    if math.prod(shape) > _MAX_COPIED_SIZE or array.ndim > len(shape):
        return np.broadcast_to(array, shape)
    copy = np.empty(shape, array.dtype)
    copy[...] = array
    return copy


def fill_array(shape: int | tuple[int, ...], value: float, dtype: Any = np.int64) -> Any:
    """Return `np.full(shape, value, dtype)`."""
    array = np.empty(shape, dtype)
    array.fill(value)
    return array
