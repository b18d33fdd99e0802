"""Validation of the arguments of public functions, before any work is done.

In each function, `name` is the name of the parameter, for the error message.
"""

import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jagslite.errors import LimitError, UsageError

MAX_CHAINS = 1024
MAX_ITERATIONS = 10**15


def validate_count(name: str, value: Any, minimum: int, maximum: float = MAX_ITERATIONS) -> int:
    """Return `value` as an integer in [`minimum`, `maximum`]. A float such as 1e4 is accepted."""
    is_integer = isinstance(value, numbers.Integral) or (
        isinstance(value, float) and value.is_integer()
    )
    if not is_integer or isinstance(value, bool) or value < minimum:
        raise UsageError(f"`{name}` must be an integer of at least {minimum}, not {value!r}")
    if value > maximum:
        raise LimitError(f"`{name}` is {int(value):,}; the limit is {maximum:,}")
    return int(value)


def validate_seed(value: Any) -> int | None:
    return None if value is None else validate_count("seed", value, 0, math.inf)


def validate_positive_number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if isinstance(value, bool) or not 0 < number < math.inf:
        raise UsageError(f"`{name}` must be a positive number, not {value!r}")
    return number


def validate_optional_flag(name: str, value: Any) -> bool | None:
    if not (value is None or (isinstance(value, int) and value in (0, 1))):
        raise UsageError(f"`{name}` must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def validate_names(name: str, value: Any) -> tuple[str, ...]:
    """Return a string or an iterable of strings as a tuple without duplicates."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"`{name}` must be the name of a node or a list of names, not {value!r}")
    return tuple(dict.fromkeys(map(str, items)))


def validate_executor(value: Any) -> Any:
    if value is not None and (isinstance(value, type) or not hasattr(value, "submit")):
        raise UsageError(f"`executor` must be a concurrent.futures executor, not {value!r}")
    return value


def validate_output_path(name: str, value: Any) -> Path | None:
    """Return `value` as a path in an existing directory, so that a typo fails before a long run."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"`{name}` must be the path of a file, not {value!r}")
    path = Path(os.path.expanduser(value))
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a directory")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {path}: there is no directory {path.parent}")
    return path
