"""The named arrays of a model, and the relations that define their elements."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jagslite.errors import Error, LimitError, Position
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats, Int32s, Ints, Mask
from jagslite.language import tree
from jagslite.library import Distribution, DistributionSpec

MAX_ELEMENTS = 50_000_000  # in one array, and iterations of one loop
MAX_DIMENSIONS = 32
NO_RELATION = -1
MIN_DEFERRED_SIZE = 20_000  # of an array whose refs are built only when they are read
CensoringBounds = tuple[Expr | None, Expr | None] | None


def check_size(count: float, subject: str, position: Position, unit: str = "elements") -> None:
    if not count <= MAX_ELEMENTS:
        raise LimitError(
            f"{subject} would have {count:,.0f} {unit}; the limit is {MAX_ELEMENTS:,}", position
        )


class Extension(NamedTuple):
    """A construct in a graph that OpenBUGS accepts and JAGS does not.

    `error` is what another dialect raises, if anything. `is_evidence` is false for a construct that
    is more often a mistake, and so is accepted only in a model that is known to be OpenBUGS's.
    """

    description: str  # such as "`I(,)` on line 3"
    error: Error | None = None
    is_evidence: bool = True
    invalid_factor: "Factor | None" = None  # whose violated constraint is the error instead


@dataclass(slots=True)
class IterationSpace:
    """Iterations of the loops around a relation, with each counter's value in each of them."""

    iterations: Ints  # their indices among all the relation's iterations
    counters: dict[str, Floats]

    def __len__(self) -> int:
        return len(self.iterations)

    def take(self, index: Ints) -> "IterationSpace":
        return IterationSpace(
            self.iterations[index], {name: c[index] for name, c in self.counters.items()}
        )

    def format_iteration(self, index: int, names: frozenset[str] | None = None) -> str:
        """Return the counters `names` at iteration `index`, as in " when i = 3"."""
        assignments = [
            f"{name} = {values[index]:g}"
            for name, values in self.counters.items()
            if names is None or name in names
        ]
        return f" when {', '.join(assignments)}" if assignments else ""


SINGLE_ITERATION = IterationSpace(np.zeros(1, np.int64), {})


@dataclass(eq=False)
class Relation:
    """One `<-` or `~` of the model, with the loops around it."""

    index: int
    statement: tree.Relation
    loops: tuple[tree.Loop, ...]
    distribution_spec: DistributionSpec | None = None
    # The elements it defines, as (iterations, flat indices), for each shape of the left side.
    targets: list[tuple[IterationSpace, Ints]] = field(default_factory=list)
    is_started: bool = False

    @property
    def name(self) -> str:
        return self.statement.target.name

    @property
    def position(self) -> Position:
        return self.statement.target.position

    def get_right_side(self) -> list[tree.Expression]:
        if isinstance(self.statement, tree.Deterministic):
            return [self.statement.value]
        bounds = self.statement.bounds
        endpoints = [bounds.lower, bounds.upper] if bounds else []
        return [*self.statement.distribution.arguments, *filter(None, endpoints)]


@dataclass(eq=False)
class Array:
    """A named array. A scalar has shape (1,)."""

    name: str
    refs: Ints
    relation: Int32s | None = None  # flat index of the defining relation; None for data
    data: Floats | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.refs.shape

    def format_label(self, element: int | np.integer) -> str:
        """Return the 1-based label, such as `b[2,1]`, of the flat index `element`."""
        if self.shape == (1,):
            return self.name
        index = np.unravel_index(element, self.shape)
        return f"{self.name}[{','.join(str(i + 1) for i in index)}]"

    def format_span_label(self, elements: Ints) -> str:
        """Return the label of a block of `elements`, such as `Y[2,1:3]`."""
        if self.shape == (1,):
            return self.name
        spans = [(i.min() + 1, i.max() + 1) for i in np.unravel_index(elements, self.shape)]
        return f"{self.name}[{','.join(f'{a}:{b}' if a < b else str(a) for a, b in spans)}]"


class DeferredArray(Array):
    """A large array whose `refs` are built when they are first read, which may create nodes."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        build_refs: Callable[[], Ints],
        relation: Int32s | None,
        data: Floats | None,
    ) -> None:
        self.name, self.relation, self.data = name, relation, data
        self._shape, self._build_refs = shape, build_refs

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @functools.cached_property
    def refs(self) -> Ints:  # type: ignore[override]
        return self._build_refs()

    def release_refs(self) -> None:
        """Free the memory of `refs`, until they are next read."""
        vars(self).pop("refs", None)


class InputArray(NamedTuple):
    """An array that no relation defines, with variables whose values are supplied later."""

    constants: Floats  # where `is_variable` is false; NaN is undefined
    is_variable: Mask
    is_integer: Mask


@dataclass(eq=False)
class Factor:
    """A batch of stochastic nodes with one kind of distribution."""

    relation: Relation
    array: Array
    elements: Ints  # (node, *shape): flat indices into the array
    x: Expr  # (node, *shape): variables, and constants where observed
    distribution: Distribution
    # Censoring: x lies within these bounds. Unlike truncation, it does not renormalise.
    censoring_bounds: CensoringBounds = None
    is_mutually_bounded: bool = False  # `censoring_bounds` are part of the prior, and are not data

    def __len__(self) -> int:
        return len(self.elements)

    def format_label(self, node: int) -> str:
        return self.array.format_span_label(self.elements[node])

    def take(self, index: Ints) -> "Factor":
        if len(index) == len(self):
            return self
        bounds = self.censoring_bounds and (
            _take_bound(self.censoring_bounds[0], index),
            _take_bound(self.censoring_bounds[1], index),
        )
        return Factor(
            self.relation,
            self.array,
            self.elements[index],
            self.x[index],
            self.distribution.take(index),
            bounds,
            self.is_mutually_bounded,
        )

    def get_parents(self) -> list[Expr]:
        """Return the parameters and bounds, which are all that the density reads besides `x`."""
        bounds = [self.distribution.lower, self.distribution.upper, *(self.censoring_bounds or ())]
        return [*self.distribution.parameters, *(bound for bound in bounds if bound is not None)]


def _take_bound(bound: Expr | None, index: Ints) -> Expr | None:
    return bound if bound is None or bound.shape == (1,) else bound[index]


def find_references(
    expression: tree.Expression, values_only: bool = False
) -> Iterator[tree.Reference]:
    """Yield every reference in `expression`, including those in indices.

    With `values_only`, skip the arguments of `length` and `dim`.
    """
    stack = [expression]
    while stack:
        subexpression = stack.pop()
        if isinstance(subexpression, tree.Reference):
            yield subexpression
            stack += filter(None, subexpression.indices or ())
        elif isinstance(subexpression, tree.Call) and not (
            values_only and subexpression.name in ("length", "dim")
        ):
            stack += reversed(subexpression.arguments)


def describe_shape(shape: tuple[int, ...]) -> str:
    if len(shape) < 2:
        return f"a vector of length {shape[0]}" if shape not in ((), (1,)) else "a scalar"
    return f"a {' by '.join(map(str, shape))} {'matrix' if len(shape) == 2 else 'array'}"


def squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([extent for extent in shape if extent != 1]) if 1 in shape else shape
