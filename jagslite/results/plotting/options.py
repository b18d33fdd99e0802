"""Validation of the options of plots."""

import math
import numbers
from typing import Any

import numpy as np

from jagslite.errors import UsageError


def validate_count(name: str, value: Any, minimum: int, maximum: int) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:
        raise UsageError(
            f"`{name}` must be an integer from {minimum} to {maximum:,}, not {value!r}"
        )
    return int(value)


def validate_number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UsageError(f"`{name}` must be a finite number, not {value!r}")
    return float(value)


def validate_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"`{name}` must be True or False, not {value!r}")
    return bool(value)


def validate_probability(value: Any) -> float:
    """Return the option `probability`, which is the mass of a central interval."""
    if not 0 < validate_number("probability", value) < 1:
        raise UsageError(f"`probability` must be between 0 and 1, not {value!r}")
    return float(value)
