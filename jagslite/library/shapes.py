"""Validation and restoration of the ranks of arguments, whose axes of length 1 are removed."""

import math

from jagslite.ir.expr import Expr
from jagslite.library.specs import ShapeError


def describe_shape(x: Expr) -> str:
    shape = x.shape[1:]
    if len(shape) < 2:
        return f"a vector of length {shape[0]}" if shape else "a scalar"
    return f"a {' x '.join(map(str, shape))} {'matrix' if len(shape) == 2 else 'array'}"


def squeeze_value_axes(x: Expr) -> Expr:
    """Return `x` without axes of length 1, other than the batch axis."""
    if 1 not in x.shape[1:]:
        return x
    return x.reshape(x.shape[0], *(extent for extent in x.shape[1:] if extent != 1))


def reshape_to_rank(x: Expr, rank: int, description: str) -> Expr:
    """Return `x` as a batch of scalars, non-empty vectors or square matrices."""
    x = squeeze_value_axes(x)
    shape = x.shape[1:]
    if rank and not shape:
        return x.reshape(x.shape[0], *(1,) * rank)
    if len(shape) != rank or len(set(shape)) > 1 or 0 in shape:
        expected = ("a scalar", "a vector", "a square matrix")[rank]
        raise ShapeError(f"{description} must be {expected}, but is {describe_shape(x)}")
    return x


def flatten_value_axes(x: Expr) -> Expr:
    """Return each value of the batch `x` as a vector, in column-major order."""
    order = (0, *range(len(x.shape) - 1, 0, -1))
    size = math.prod(x.shape[1:])
    return x.rearrange(lambda refs: refs.transpose(order).reshape(x.shape[0], size))


def sum_value_axes(x: Expr) -> Expr:
    """Return the sum over every axis but the batch axis."""
    return x if len(x.shape) == 1 else flatten_value_axes(x).sum()
