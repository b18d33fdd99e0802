"""Operations: scalar or array functions, compiled to native functions that process a batch.

A batch function takes (bytecode, registers, context), where `bytecode` points to the arguments of
its CALL instruction. For a scalar operation these are the batch size, then the first register of
the result and of each operand. For an array operation they are the batch size, the offset from a
register to its adjoint, then for each node the (register, length) of its result and operands.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from jagslite.errors import LimitError
from jagslite.jit.compilation import compile_address, jit_helper
from jagslite.jit.interleaving import BLOCK_LENGTH, map_blocks
from jagslite.jit.numba_compat import build_vector_loader
from jagslite.jit.pointers import (
    FLOATS,
    INTS,
    Floats,
    Ints,
    get_column_pointers,
    load_row,
    offset_pointer,
)
from jagslite.jit.random_streams import derive_lane_rng, derive_rng
from jagslite.jit.simd import BATCH_LANE_COUNT

# Built-in opcodes. SUM is a sum of products a₁b₁ + a₂b₂ + …, LIST packs scalars into a vector,
# and ELEMENT extracts one value from the result of an array operation.
VARIABLE, SUM, LIST, ELEMENT, _FIRST_OPERATION = range(5)
# Simplification rules, which `node_table` applies when it creates a node: none, constant index,
# constant condition, log-sum-exp with -inf, equality of an integer with a constant beyond its
# bounds, and a constraint x ≥ 0 or x > 0 that bounds prove.
NO_RULE, RULE_INDEX, RULE_CONDITIONAL, RULE_LOG_ADD_EXP, RULE_EQUAL = range(5)
RULE_NONNEGATIVE, RULE_POSITIVE = 5, 6
# Flags. KEEPS_SIGN: the result is non-negative if the operands in `hull` are. INTERLEAVED: the
# function is a long formula without branches or calls; see `jit.interleaving`.
ARRAY, RANDOM, INTEGER, INCREASING, KEEPS_SIGN, DISCONTINUOUS, NO_GRADIENT, INTERLEAVED = (
    1 << k for k in range(8)
)

# The columns of TRAITS, which jitted code reads.
ADDRESS, REVERSE_ADDRESS, FLAGS, RULE, HULL_START, HULL_END, LOW, HIGH, TRAIT_COUNT = range(9)
_MAX_OPERATIONS = 4096
_VECTOR_LENGTH = 4  # float64 values in an AVX2 register
TRAITS = np.zeros((_MAX_OPERATIONS, TRAIT_COUNT), np.int64)
EXTRA_COSTS = np.zeros(_MAX_OPERATIONS, np.int64)  # by opcode; see `Operation.extra_cost`
OPERATIONS: dict[int, "Operation"] = {}
_ARGUMENT_TYPES = (INTS, FLOATS, INTS)


@dataclass(eq=False)
class Operation:
    """A jittable function, with the bounds and derivatives of its result."""

    function: Callable[..., Any]
    flags: int = 0
    low: float = -math.inf
    high: float = math.inf
    hull: tuple[int, int] = (0, 0)  # the result is in the convex hull of this slice of operands
    rule: int = NO_RULE
    partials: Callable[..., Any] | None = None  # (result, *operands) -> the partial derivatives
    reverse: Callable[..., None] | None = None  # (result, *operands, *the adjoints of all these)
    extra_cost: int = 0  # the typical work of an iterative solver, in operands read

    def __post_init__(self) -> None:
        self.name = self.function.__name__.lstrip("_")
        self.code = _FIRST_OPERATION + len(OPERATIONS)
        if self.code == _MAX_OPERATIONS:
            raise LimitError(f"no more than {_MAX_OPERATIONS} functions can be defined")
        OPERATIONS[self.code] = self
        if self.flags & ARRAY and self.reverse is None and not self.flags & DISCONTINUOUS:
            self.flags |= NO_GRADIENT
        EXTRA_COSTS[self.code] = self.extra_cost
        TRAITS[self.code, FLAGS:LOW] = self.flags, self.rule, *self.hull
        TRAITS[self.code, LOW:] = np.array([self.low, self.high], np.float64).view(np.int64)

    @functools.cached_property
    def address(self) -> int:
        """The address of the batch function, which is compiled or loaded on first use."""
        vectorize = _VECTORIZERS[self.flags & (ARRAY | RANDOM | INTERLEAVED)]
        batch_function = vectorize(
            jit_helper(forceinline=True)(self.function), self.function.__code__.co_argcount
        )
        address = compile_address(batch_function, self.name, _ARGUMENT_TYPES)
        TRAITS[self.code, ADDRESS] = address
        return address

    def apply(self, x: Floats) -> Floats:
        """Evaluate a unary scalar operation on each element of `x`."""
        registers, bytecode = np.array([x, x], np.float64), np.array([x.size, 0, x.size])
        entry_point = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(self.address)
        entry_point(bytecode.ctypes.data, registers.ctypes.data, 0)
        return np.asarray(registers[0])

    @functools.cached_property
    def reverse_address(self) -> int:
        """The address of the batch function that propagates the adjoints of an array operation."""
        assert self.reverse is not None
        vector_count = self.reverse.__code__.co_argcount // 2
        batch_function = _vectorize_reverse(jit_helper(self.reverse), vector_count)
        address = compile_address(batch_function, f"{self.name}_reverse", _ARGUMENT_TYPES)
        TRAITS[self.code, REVERSE_ADDRESS] = address
        return address


_BatchFunction = Callable[[Ints, Floats, Ints], int]


def _vectorize_scalar(
    function: Callable[..., float], arity: int, is_interleaved: bool = False
) -> _BatchFunction:
    row_type = types.UniTuple(types.float64, arity)

    def run_batch(bytecode: Ints, registers: Floats, context: Ints) -> int:
        result = offset_pointer(registers, bytecode[1])
        operands = get_column_pointers(registers, offset_pointer(bytecode, 2), row_type)
        count, start = bytecode[0], 0
        if is_interleaved:  # noqa: SIM102  # a constant, so that Numba removes the branch
            if count >= BLOCK_LENGTH:
                map_blocks(function, result, operands, count // BLOCK_LENGTH)
                start = count - count % BLOCK_LENGTH
        # A remainder would run one element at a time, so a last, overlapping vector covers it.
        end = count - count % _VECTOR_LENGTH if count > _VECTOR_LENGTH else count
        while True:
            for i in range(start, end):
                result[i] = function(*load_row(operands, i))
            if end == count:
                return 0
            start, end = count - _VECTOR_LENGTH, count

    return run_batch


def _vectorize_scalar_draw(function: Callable[..., float], arity: int) -> _BatchFunction:
    row_type = types.UniTuple(types.float64, arity - 1)

    def run_batch(bytecode: Ints, registers: Floats, context: Ints) -> int:
        result = offset_pointer(registers, bytecode[1])
        stream_ids = offset_pointer(registers, bytecode[2])
        operands = get_column_pointers(registers, offset_pointer(bytecode, 3), row_type)
        for i in range(bytecode[0]):
            generator = derive_lane_rng(context, int(stream_ids[i]), i % BATCH_LANE_COUNT)
            result[i] = function(generator, *load_row(operands, i))
        return 0

    return run_batch


def _vectorize_array(function: Callable[..., None], arity: int) -> _BatchFunction:
    load_vectors = build_vector_loader(arity)

    def run_batch(bytecode: Ints, registers: Floats, context: Ints) -> int:
        for i in range(bytecode[0]):
            function(*load_vectors(registers, offset_pointer(bytecode, 2 + 2 * arity * i)))
        return 0

    return run_batch


def _vectorize_array_draw(function: Callable[..., None], arity: int) -> _BatchFunction:
    load_result, load_operands = build_vector_loader(1), build_vector_loader(arity - 2)

    def run_batch(bytecode: Ints, registers: Floats, context: Ints) -> int:
        for i in range(bytecode[0]):
            spans = offset_pointer(bytecode, 2 + 2 * arity * i)
            result = load_result(registers, spans)[0]
            generator = derive_rng(context, int(registers[spans[2]]))
            function(generator, result, *load_operands(registers, offset_pointer(spans, 4)))
        return 0

    return run_batch


def _vectorize_reverse(function: Callable[..., None], vector_count: int) -> _BatchFunction:
    load_vectors = build_vector_loader(vector_count)

    def run_batch(bytecode: Ints, registers: Floats, context: Ints) -> int:
        adjoints = offset_pointer(registers, bytecode[1])
        for i in range(bytecode[0]):
            spans = offset_pointer(bytecode, 2 + 2 * vector_count * i)
            function(*(load_vectors(registers, spans) + load_vectors(adjoints, spans)))
        return 0

    return run_batch


_VECTORIZERS: dict[int, Callable[[Any, int], _BatchFunction]] = {
    0: _vectorize_scalar,
    INTERLEAVED: functools.partial(_vectorize_scalar, is_interleaved=True),
    RANDOM: _vectorize_scalar_draw,
    ARRAY: _vectorize_array,
    ARRAY | RANDOM: _vectorize_array_draw,
}
