"""Specifications of functions and distributions.

Every expression has a leading batch axis and then the axes of one value, as [row, column].
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from jagslite.ir.expr import Expr
from jagslite.ir.functions import require_integer, require_nonnegative, require_positive

Formula: TypeAlias = Callable[..., Expr]
StreamIdAllocator: TypeAlias = Callable[..., Expr]  # new stream ids, of shape (batch, *arguments)
Geometry: TypeAlias = Literal[
    "free", "simplex", "positive_definite", "correlation", "correlation_factor"
]
UNLIMITED_ARITY = sys.maxsize


class ShapeError(Exception):
    """The shapes of arguments are incompatible. The message uses the terms of the model."""


@dataclass(frozen=True, eq=False)
class FunctionSpec:
    name: str
    arguments: str  # as written on the reference page
    meaning: str
    build: Formula
    arity: tuple[int, int]
    elementwise: bool = False
    fixed: tuple[int, ...] = ()  # arguments that must be constant, and equal across the batch
    aliases: tuple[str, ...] = ()


def declare_function(
    name: str,
    arguments: str,
    meaning: str,
    build: Formula,
    *aliases: str,
    elementwise: bool = False,
    fixed: tuple[int, ...] = (),
) -> FunctionSpec:
    """Return a specification whose arity is read from `arguments`, such as "x, y" or "x, ..."."""
    count = len(arguments.split(","))
    arity = (count - 1, UNLIMITED_ARITY) if arguments.endswith("...") else (count, count)
    return FunctionSpec(name, arguments, meaning, build, arity, elementwise, fixed, aliases)


class Condition(NamedTuple):
    """A constraint, whose formula is 0 where it is satisfied and -inf elsewhere."""

    phrase: str
    formula: Formula
    implied: bool = False  # the density enforces it, so it is used only in error messages


class SupportBound(NamedTuple):
    """A bound on the value that depends on the parameters."""

    phrase: str
    formula: Formula
    implied: bool = False


class Parameter(NamedTuple):
    name: str
    role: str
    domain: tuple[Condition, ...] = ()
    rank: int = 0


POSITIVE = (Condition("must be positive", require_positive),)
NONNEGATIVE = (Condition("must not be negative", require_nonnegative),)
AT_MOST_ONE = (Condition("must not exceed 1", lambda p: require_nonnegative(1.0 - p)),)
INTEGER_VALUED = (Condition("must be a whole number", require_integer),)
INCREASING = (Condition("must be increasing", lambda c: require_positive(c[:, 1:] - c[:, :-1])),)
PROBABILITY = NONNEGATIVE + AT_MOST_ONE
COUNT = NONNEGATIVE + INTEGER_VALUED


@dataclass(frozen=True, eq=False)
class DistributionSpec:
    """Formulas take the parameters last, in BUGS order. `Distribution` adds the constraints."""

    name: str
    meaning: str
    parameters: tuple[Parameter, ...]
    log_density: Formula  # (x, ...)
    support_point: Formula | None  # a valid central value; None means the median
    draw: Formula | None = None  # (allocate_ids, ...)
    tail: Formula | None = None  # (x, upper, ...): log P(X > x) if upper, else log P(X ≤ x)
    quantile: Formula | None = None  # (the log odds of the probability, ...)
    cdf: Formula | None = None  # (x, ...), where that is a link function
    truncated_draw: Formula | None = None  # (allocate_ids, lower, upper, ...), if inversion is slow
    has_slow_quantile: bool = False  # a truncated draw then tries an untruncated one first
    # (x, lower, upper, ...): a form for bounds far in a tail, or None if they are not
    far_tail_density: Callable[..., Expr | None] | None = None
    # (lower, upper, ...): parameters with the same truncated density, but a mass that is accurate
    limit_spread: Callable[..., tuple[Expr, ...]] | None = None
    scale: Formula | None = None  # the distance of the support point from a truncation bound
    aliases: tuple[str, ...] = ()
    rank: int = 0
    discrete: bool = False
    low: float = -math.inf
    high: float = math.inf
    lower_bound: SupportBound | None = None
    upper_bound: SupportBound | None = None
    parameter_conditions: tuple[Condition, ...] = ()  # on several parameters together
    value_conditions: tuple[Condition, ...] = ()  # (x, ...)
    latent_conditions: tuple[Condition, ...] = ()  # (x, ...), for an unobserved value only
    geometry: Geometry = "free"
    get_size: Callable[..., int] | None = None  # by default, that of the last array parameter
    validate_shapes: Callable[..., object] | None = None  # by default, sizes must be equal
    is_improper: bool = False  # improper, so truncation adds no normaliser
    is_atomic: bool = False  # has finite support, which need not consist of integers
    observable: FunctionSpec | None = None  # the node's value when it is not observed
    get_value_shape: Callable[..., tuple[int, ...]] | None = None  # if it is not square
    argument_counts: tuple[int, int] | None = None  # the least and greatest, if some are optional
    # The equal distribution that replaces this one in a model, with its parameters.
    reduce: Callable[..., tuple["DistributionSpec", tuple[Expr, ...]]] | None = None

    @property
    def arity(self) -> tuple[int, int]:
        if self.observable:
            return self.observable.arity
        return self.argument_counts or (len(self.parameters),) * 2

    @property
    def is_truncatable(self) -> bool:
        return self.is_improper or self.tail is not None

    @property
    def can_draw(self) -> bool:
        return self.draw is not None or self.observable is not None
