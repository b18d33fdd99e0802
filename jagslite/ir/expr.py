"""Arrays of graph nodes with NumPy's operators and broadcasting, for writing formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expression_graph import ExpressionGraph, stack_columns
from jagslite.ir.refs import (
    ONE,
    are_nodes,
    decode_constants,
    encode_constants,
    encode_scalar,
    gather_node_values,
)
from jagslite.ir.small_arrays import broadcast_array, broadcast_shapes, has_all, has_any
from jagslite.jit.pointers import Floats, Ints, Mask

Operand: TypeAlias = "Expr | float | Floats"
_NUMBER_TYPES = int, float
_Product: TypeAlias = tuple[float | Ints, Ints | int]  # a number or refs, times refs


class Expr:
    """An array of refs. A sum of products is lazy, and becomes one node when `refs` is read."""

    __slots__ = ("_products", "_refs", "dag", "shape")
    __array_ufunc__ = None  # makes `array * expr` call `__rmul__`

    def __init__(self, dag: ExpressionGraph, refs: Ints) -> None:
        self.dag = dag
        self._refs: Ints | None = np.asarray(refs)
        self._products: list[_Product] = []
        self.shape: tuple[int, ...] = self._refs.shape

    @property
    def refs(self) -> Ints:
        if self._refs is None:
            columns: list[Ints | int] = []
            for a, b in self._products:
                columns += encode_scalar(a) if isinstance(a, float) else a, b
            self._refs = self.dag.make_nodes(op.SUM, self.dag.stage_operands(columns))
            self._products = []
        return self._refs

    @property
    def values(self) -> Floats:
        """The value of each constant element, and NaN for each symbolic one."""
        return decode_constants(self.refs)

    @property
    def is_symbolic(self) -> Mask:
        return are_nodes(self.refs)

    @property
    def is_constant(self) -> bool:
        """Whether no element is symbolic."""
        return not has_any(are_nodes(self.refs))

    def wrap_operand(self, other: "Operand") -> "Expr":
        """Return `other` as an expression in the same graph."""
        if isinstance(other, float):
            return Expr(self.dag, np.array(encode_scalar(other)))
        return other if isinstance(other, Expr) else Expr(self.dag, encode_constants(other))

    def rearrange(self, rearrange: Callable[[Ints], Any]) -> "Expr":
        """Apply a NumPy indexing or reshaping function to the elements."""
        return Expr(self.dag, rearrange(self.refs))

    def __getitem__(self, index: Any) -> "Expr":
        return Expr(self.dag, self.refs[index])

    def reshape(self, *shape: int) -> "Expr":
        return Expr(self.dag, self.refs.reshape(shape))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Expr":
        return self if shape == self.shape else Expr(self.dag, broadcast_array(self.refs, shape))

    def _create_lazy_sum(self, products: list[_Product], shape: tuple[int, ...]) -> "Expr":
        result = Expr.__new__(Expr)
        result.dag, result._refs, result._products = self.dag, None, products
        result.shape = shape
        return result

    def _get_summands(self, shape: tuple[int, ...]) -> list[_Product]:
        # A sum that is broadcast becomes a node, so that it is computed once.
        is_scaled_node = len(self._products) == 1 and isinstance(self._products[0][0], float)
        if self._refs is None and (shape == self.shape or is_scaled_node):
            return self._products
        return [(1.0, self.refs)]

    def get_products(self) -> list[tuple[Ints | int, Ints | int]]:
        """Return broadcastable pairs of refs whose products sum to this, creating no node."""
        return [
            (encode_scalar(a) if isinstance(a, float) else a, b)
            for a, b in self._get_summands(self.shape)
        ]

    def __add__(self, other: "Operand") -> "Expr":
        if isinstance(other, _NUMBER_TYPES):
            return self._create_lazy_sum(
                [*self._get_summands(self.shape), (float(other), ONE)], self.shape
            )
        other = self.wrap_operand(other)
        shape = _broadcast_shapes(self, other)
        return self._create_lazy_sum(self._get_summands(shape) + other._get_summands(shape), shape)

    def __mul__(self, other: "Operand") -> "Expr":
        if isinstance(other, _NUMBER_TYPES):
            if self._refs is not None:
                return self._create_lazy_sum([(float(other), self._refs)], self.shape)
            products = self._get_summands(self.shape)
            is_exact = abs(other) == 1 or len(products) == 1
            a, b = products[0]
            if len(products) == 1 and not isinstance(a, float) and np.size(a) < np.size(b):
                return self._create_lazy_sum([((Expr(self.dag, a) * other).refs, b)], self.shape)
            if not (is_exact and all(isinstance(scale, float) for scale, _ in products)):
                products = [(1.0, self.refs)]
            return self._create_lazy_sum(
                [(float(scale) * other, refs) for scale, refs in products], self.shape
            )
        other = self.wrap_operand(other)
        return self._create_lazy_sum([(self.refs, other.refs)], _broadcast_shapes(self, other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Expr":
        return self * -1.0

    def __sub__(self, other: "Operand") -> "Expr":
        return self + -other

    def __rsub__(self, other: "Operand") -> "Expr":
        return -self + other

    def __truediv__(self, other: "Operand") -> "Expr":
        """Multiply by the reciprocal, unless the quotient could be an exact integer."""
        other = self.wrap_operand(other)
        is_exact = _are_exact(self) & _are_exact(other)
        return apply_piecewise(is_exact, _divide, lambda a, b: a * reciprocal(b), self, other)

    def __rtruediv__(self, other: "Operand") -> "Expr":
        return self.wrap_operand(other) / self

    def sum(self) -> "Expr":
        """Return the sum over the last axis."""
        return self.dot(1.0)

    def dot(self, other: "Operand") -> "Expr":
        """Return the sum of products over the last axis."""
        pairs = self.dag.stage_operands([self.refs, self.wrap_operand(other).refs])
        flat = pairs.reshape(*pairs.shape[:-2], 2 * pairs.shape[-2])
        return Expr(self.dag, self.dag.make_nodes(op.SUM, flat))

    def reduce(self, combine: Callable[["Expr", "Expr"], "Expr"]) -> "Expr":
        """Reduce the last axis with `combine`, pairwise."""
        remaining = self
        while (length := remaining.shape[-1]) > 1:
            half = length // 2
            paired = combine(remaining[..., :half], remaining[..., half : 2 * half])
            remaining = concatenate([paired, remaining[..., 2 * half :]])
        return remaining[..., 0]

    def pack_vector(self, rank: int = 1) -> "Expr":
        """Pack the last `rank` axes, in row-major order, into one operand of an array operation."""
        outer = self.shape[: len(self.shape) - rank]
        width = math.prod(self.shape[len(outer) :])
        return Expr(
            self.dag, self.dag.make_nodes(op.LIST, self.refs.reshape(*outer, width), width=width)
        )


def _are_exact(x: Expr) -> Mask:
    """Return whether each element of `x` is a constant or an integer-valued node."""
    return gather_node_values(x.dag.is_integer, x.refs, 1).astype(bool)


def _broadcast_shapes(a: Expr, b: Expr) -> tuple[int, ...]:
    return a.shape if a.shape == b.shape else broadcast_shapes(a.shape, b.shape)


def concatenate(parts: Sequence[Expr]) -> Expr:
    """Concatenate `parts` along the last axis, broadcasting the other axes."""
    outer = broadcast_shapes(*{part.shape[:-1] for part in parts})
    refs = [part.broadcast_to((*outer, part.shape[-1])).refs for part in parts]
    return Expr(parts[0].dag, np.concatenate(refs, axis=-1))


def stack(parts: Sequence[Expr]) -> Expr:
    """Stack `parts` along a new last axis."""
    return Expr(parts[0].dag, stack_columns([part.refs for part in parts]))


def apply_piecewise(
    mask: Mask, where_true: Callable[..., Expr], where_false: Callable[..., Expr], *operands: Expr
) -> Expr:
    """Apply `where_true` to the elements of `operands` in `mask`, and `where_false` to the rest."""
    if not has_any(mask):
        return where_false(*operands)
    if has_all(mask):
        return where_true(*operands)
    mask, *columns = np.broadcast_arrays(mask, *(operand.refs for operand in operands))
    dag = operands[0].dag
    refs = np.empty(mask.shape, np.int64)
    for part, formula in ((mask, where_true), (~mask, where_false)):
        refs[part] = formula(*(Expr(dag, column[part]) for column in columns)).refs
    return Expr(dag, refs)


class Primitive(op.Operation):
    """An operation that can be called on expressions. Operands are broadcast together."""

    def __call__(self, *operands: Operand, shape: tuple[int, ...] = ()) -> Expr:
        """Apply the operation. An array operation takes packed vectors and has results of `shape`.

        A random operation takes its stream IDs as the first operand.
        """
        if not shape:
            return self.call_packed(*operands, width=1)
        width = math.prod(shape)
        result = self.call_packed(*operands, width=width)
        return (unpack_vector(result, width) if width > 1 else result).reshape(
            *result.shape, *shape
        )

    def call_packed(self, *operands: Operand, width: int) -> Expr:
        """Apply the operation, and return each result as one packed vector of length `width`."""
        columns: list[Ints | int] = []
        dag = None
        for operand in operands:
            if isinstance(operand, Expr):
                dag = operand.dag if dag is None else dag
                columns.append(operand.refs)
            elif isinstance(operand, float):
                columns.append(encode_scalar(operand))
            else:
                columns.append(encode_constants(operand))
        assert dag is not None, "at least one operand must be an `Expr`"
        _ = self.address  # constant folding calls the compiled function
        return Expr(dag, dag.make_nodes(self.code, dag.stage_operands(columns), width=width))

    def matches(self, x: Expr) -> Mask:
        """Return whether each element of `x` is a node of this operation."""
        return np.equal(x.dag.get_codes(x.refs), self.code)


def unpack_vector(vectors: Expr, count: int) -> Expr:
    """Return the first `count` values of each packed vector, along a new last axis."""
    columns = stack_columns([vectors.refs[..., None], encode_constants(np.arange(count))])
    return Expr(vectors.dag, vectors.dag.make_nodes(op.ELEMENT, columns))


def primitive(flags: int = 0, **traits: Any) -> Callable[[Callable[..., Any]], Primitive]:
    """Declare an operation. See `Operation` for the traits.

    scalar:        f(*floats) -> float
    RANDOM:        f(generator, *floats) -> float
    ARRAY:         f(result, *vectors) -> None
    ARRAY|RANDOM:  f(generator, result, *vectors) -> None
    """
    return lambda function: Primitive(function, flags, **traits)


def get_operand(x: Expr, position: int = 0) -> Expr:
    """Return the operand at `position` of each element of `x`, which must all be nodes."""
    return Expr(x.dag, x.dag.get_operands(x.refs, position))


@primitive(op.KEEPS_SIGN, hull=(0, 1), partials=lambda y, x: [-(y * y)])
def reciprocal(x: float) -> float:
    return 1.0 / x


@primitive(op.KEEPS_SIGN, hull=(0, 2), partials=lambda y, a, b: [reciprocal(b), -y * reciprocal(b)])
def _divide(a: float, b: float) -> float:
    return a / b
