"""User-defined functions and distributions, compiled from scalar Python functions."""

import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

from jagslite.errors import UsageError
from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Primitive
from jagslite.jit.compilation import jit_helper
from jagslite.jit.snapshot import snapshot_function
from jagslite.library import registry
from jagslite.library.formulas import add_numeric_partials, full_like
from jagslite.library.specs import DistributionSpec, Parameter, declare_function

F = TypeVar("F", bound=Callable[..., Any])
MAX_ARGUMENTS = 10
_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9._]*")
_COMPILATION_HINT = (
    "Every argument is a float and the result must be a number. Use arithmetic, `math`, the NumPy "
    "functions that Numba supports, and other functions decorated with `jagslite.function`."
)


def _get_argument_names(python_function: Any) -> list[str]:
    if not inspect.isfunction(python_function):
        raise UsageError(f"expected a Python function, but got {python_function!r}")
    parameters = inspect.signature(python_function).parameters.values()
    if not 0 < len(parameters) == python_function.__code__.co_argcount <= MAX_ARGUMENTS:
        raise UsageError(
            f"`{python_function.__name__}` must take 1 to {MAX_ARGUMENTS} positional arguments"
        )
    return [parameter.name for parameter in parameters]


def _validate_name(python_function: Any, name: str | None) -> str:
    name = python_function.__name__ if name is None else name
    if not _NAME_PATTERN.fullmatch(name):
        raise UsageError(
            f"`{name}` is not a name that a model can use", fix="Give one with `name=`."
        )
    if name in registry.RESERVED:
        raise UsageError(f"`{name}` is already part of the language", fix="Choose another name.")
    return name


def _wrap_exceptions(python_function: Callable[..., Any]) -> Callable[..., float]:
    """Return a jittable copy of `python_function` that returns NaN instead of raising."""
    snapshot = snapshot_function(python_function)

    @jit_helper
    def call_or_nan(*arguments: Any) -> float:
        try:
            return float(1.0 * snapshot(*arguments))
        except Exception:
            return math.nan

    # An operation reads its number of operands from its signature.
    wrappers: list[Callable[..., float]] = [
        lambda a: call_or_nan(a),
        lambda a, b: call_or_nan(a, b),
        lambda a, b, c: call_or_nan(a, b, c),
        lambda a, b, c, d: call_or_nan(a, b, c, d),
        lambda a, b, c, d, e: call_or_nan(a, b, c, d, e),
        lambda a, b, c, d, e, f: call_or_nan(a, b, c, d, e, f),
        lambda a, b, c, d, e, f, g: call_or_nan(a, b, c, d, e, f, g),
        lambda a, b, c, d, e, f, g, h: call_or_nan(a, b, c, d, e, f, g, h),
        lambda a, b, c, d, e, f, g, h, i: call_or_nan(a, b, c, d, e, f, g, h, i),
        lambda a, b, c, d, e, f, g, h, i, j: call_or_nan(a, b, c, d, e, f, g, h, i, j),
    ]
    wrapper = wrappers[python_function.__code__.co_argcount - 1]
    wrapper.__name__ = "custom"
    return wrapper


def _extract_cause(error: Exception) -> str:
    """Return the innermost cause in Numba's error message."""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    causes = re.findall(r"Failed in nopython mode pipeline.*\n\s*(.+)", message)
    return str(causes[-1] if causes else message.strip().partition("\n")[0])


def _compile_primitive(python_function: Callable[..., Any], flags: int, **traits: Any) -> Primitive:
    operation = Primitive(_wrap_exceptions(python_function), flags, **traits)
    try:
        _ = operation.address
    except Exception as error:  # Numba's failures have no common base
        cause = f"Numba cannot compile `{python_function.__name__}`: {_extract_cause(error)}"
        raise UsageError(cause, fix=_COMPILATION_HINT) from None
    return operation if flags & (op.DISCONTINUOUS | op.RANDOM) else add_numeric_partials(operation)


@overload
def function(python_function: F, /) -> F: ...
@overload
def function(*, name: str | None = ..., smooth: bool = ...) -> Callable[[F], F]: ...
def function(
    python_function: Any = None, /, *, name: str | None = None, smooth: bool = True
) -> Any:
    """Register a Python function, so that models can call it.

    Use it as ``@jagslite.function`` or ``@jagslite.function(name=..., smooth=...)``. Numba compiles
    the function at once, with the current values of its global variables. Decorating it again
    replaces the definition for the models that are built afterwards.

    Parameters
    ----------
    python_function : callable
        A function of 1 to 10 floats that returns a number. A model applies it to each element of
        its array arguments. It may use `math`, the NumPy functions that Numba supports, and other
        functions with this decorator. An exception that it raises gives NaN.
    name : str, optional
        The name in models. The default is the name of `python_function`.
    smooth : bool, default True
        Pass False if the function is discontinuous, so that no sampler uses its gradient.

    Returns
    -------
    callable
        `python_function` itself or, if only options are given, a decorator.

    Raises
    ------
    UsageError
        If Numba cannot compile the function, if it does not take 1 to 10 positional arguments, or
        if the name is invalid or reserved, as the names of JAGS's functions and distributions are.

    Examples
    --------
    >>> @jagslite.function
    ... def hill(dose, half, steepness):
    ...     return 1 / (1 + (half / dose) ** steepness)
    """
    if python_function is None:
        return partial(function, name=name, smooth=smooth)
    arguments, name = (
        ", ".join(_get_argument_names(python_function)),
        _validate_name(python_function, name),
    )
    operation = _compile_primitive(python_function, 0 if smooth else op.DISCONTINUOUS)
    registry.add_user_function(
        declare_function(
            name, arguments, python_function.__doc__ or "", operation, elementwise=True
        )
    )
    return python_function


def _find_support_point(low: float, high: float, discrete: bool) -> float:
    """Return a value of the support near 0, at a distance from the bounds if continuous."""
    margin = 0.0 if discrete else min(1.0, (high - low) / 2)
    return min(max(0.0, low + margin), high - margin)


@overload
def distribution(python_function: F, /) -> F: ...
@overload
def distribution(
    *,
    name: str | None = ...,
    support: tuple[float, float] = ...,
    discrete: bool = ...,
    draw: Callable[..., float] | None = ...,
    smooth: bool = ...,
) -> Callable[[F], F]: ...
def distribution(
    python_function: Any = None,
    /,
    *,
    name: str | None = None,
    support: tuple[float, float] = (-math.inf, math.inf),
    discrete: bool = False,
    draw: Callable[..., float] | None = None,
    smooth: bool = True,
) -> Any:
    """Register a log density, so that models can use it after ``~``.

    Use it as ``@jagslite.distribution`` or with options, as ``@jagslite.distribution(draw=...)``.
    It is compiled in the same way as a `jagslite.function`.

    Parameters
    ----------
    python_function : callable
        The log density ``f(x, *parameters)``, a function of 1 to 10 floats. For an invalid
        parameter it returns -inf or NaN, or raises an exception.
    name : str, optional
        The name in models. The default is the name of `python_function`.
    support : tuple of (float, float), default (-inf, inf)
        The lower and upper bounds of ``x``.
    discrete : bool, default False
        Whether ``x`` takes only integer values.
    draw : callable, optional
        ``draw(generator, *parameters)`` returns one random value, given a
        `numpy.random.Generator`. With it, predictions are drawn directly.
    smooth : bool, default True
        Pass False if the log density is discontinuous, so that no sampler uses its gradient.

    Returns
    -------
    callable
        `python_function` itself or, if only options are given, a decorator.

    Raises
    ------
    UsageError
        If Numba cannot compile `python_function` or `draw`, if either has the wrong number of
        arguments, if the name is invalid or reserved, or if `support` is not an increasing pair of
        numbers (integers, if `discrete`).

    Examples
    --------
    >>> @jagslite.distribution(support=(0, math.inf))
    ... def drayleigh(x, scale):
    ...     return math.log(x / scale**2) - 0.5 * (x / scale) ** 2
    """
    if python_function is None:
        return partial(
            distribution, name=name, support=support, discrete=discrete, draw=draw, smooth=smooth
        )
    parameter_names, name = (
        _get_argument_names(python_function)[1:],
        _validate_name(python_function, name),
    )
    try:
        low, high = map(float, support)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high or (discrete and any(bound % 1 > 0 for bound in (low, high))):
        kind = "integers" if discrete else "numbers"
        raise UsageError(
            f"the support of `{name}` must be two {kind}, the lower first, not {support}"
        )
    if draw is not None and len(_get_argument_names(draw)) != len(parameter_names) + 1:
        raise UsageError(
            f"`draw` of `{name}` must take ({', '.join(['generator', *parameter_names])})"
        )
    log_density = _compile_primitive(python_function, 0 if smooth else op.DISCONTINUOUS)
    draw_primitive = draw and _compile_primitive(
        draw, op.RANDOM | op.INTEGER * discrete, low=low, high=high
    )

    def build_support_point(template: Expr, *_: Expr) -> Expr:
        return full_like(template, _find_support_point(low, high, discrete))

    spec = DistributionSpec(
        name,
        python_function.__doc__ or "",
        tuple(Parameter(parameter_name, "parameter") for parameter_name in parameter_names),
        log_density,
        build_support_point,
        draw=(
            lambda allocate_stream_ids, *parameters: draw_primitive(
                allocate_stream_ids(), *parameters
            )
        )
        if draw_primitive
        else None,
        discrete=discrete,
        low=low,
        high=high,
    )
    registry.add_user_distribution(spec)
    return python_function
