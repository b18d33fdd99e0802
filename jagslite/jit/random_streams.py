"""The context of a chain: its state, its iteration and its counter-based random streams.

Every draw reseeds the generator from (chain key, iteration, stream ID). A chain is therefore the
same whichever other draws are monitored or skipped, and it can resume from its iteration alone.
"""

import ctypes
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from jagslite.jit.compilation import get_address, jit_helper
from jagslite.jit.pointers import INT64, Floats, Ints, copy_to_padded_array, intrinsic

# Indices into a context's buffer. The five int64s from _RNG_STATE are an SFC64 generator's state.
# LANE_STRIDE is the number of iterations between the SIMD lanes of a program, or else 0.
STATE, KEY, ITERATION, ADAPTING, LANE_STRIDE, _NEXT_UINT32, _RNG_STATE = range(7)
_NEXT_UINT64, _NEXT_DOUBLE = -1, -2  # functions that are inlined, and so are not in the buffer
_MAX_GENERATOR_FIELDS = 64


def _get_function_addresses(bit_generator: np.random.BitGenerator) -> list[int]:
    interface = bit_generator.ctypes
    functions = interface.next_uint64, interface.next_uint32, interface.next_double
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


_SFC64_FUNCTIONS = _get_function_addresses(np.random.SFC64(0))


class ChainContext:
    """The variables' values and the random streams that all compiled code of one chain uses."""

    def __init__(self, state: Floats, key: int) -> None:
        self.state, self.key = state, key
        self.central_state: Floats | None = None  # the initial state without overdispersion
        fields = [get_address(state), key, 0, 1, 0, _SFC64_FUNCTIONS[1], *[0] * 5]
        self.buffer: Ints = copy_to_padded_array(fields)  # the buffer that jitted code receives

    @property
    def iteration(self) -> int:
        return int(self.buffer[ITERATION])

    @iteration.setter
    def iteration(self, value: int) -> None:
        self.buffer[ITERATION] = value


@jit_helper(forceinline=True)
def mix_bits(bits: Any) -> Any:
    """Apply the SplitMix64 finaliser (Steele, Lea and Flood 2014)."""
    z = np.uint64(bits) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z ^ (z >> np.uint64(31)))


def _iterate_integer_fields(llvm_type: Any, path: tuple[int, ...] = ()) -> Iterator[list[int]]:
    """Yield the index path of each int64 field of a nested LLVM structure."""
    if llvm_type == INT64:
        yield list(path)
    for index, field_type in enumerate(getattr(llvm_type, "elements", ())):
        yield from _iterate_integer_fields(field_type, (*path, index))


@intrinsic
def _store_integer_fields(typing_context: Any, structure: Any, address: Any) -> Any:
    """Copy the int64 fields of the native representation of `structure` to `address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[1], INT64.as_pointer())
        paths = _iterate_integer_fields(arguments[0].type)
        for k, path in enumerate(itertools.islice(paths, _MAX_GENERATOR_FIELDS)):
            field = builder.extract_value(arguments[0], path)
            builder.store(field, builder.gep(pointer, [INT64(k)]))
        return INT64(0)

    return types.int64(structure, types.int64), generate


@functools.cache
def _find_generator_layout() -> tuple[Any, list[int | None]]:
    """Return Numba's type of a Generator, and the context index of each of its int64 fields.

    Numba does not document these fields, so they are identified by their values in a real
    Generator. An index is None for a field that drawing does not use.
    """
    generator = np.random.Generator(np.random.SFC64(0))
    fields = np.zeros(_MAX_GENERATOR_FIELDS, np.int64)
    numba.njit(lambda rng, address: _store_integer_fields(rng, address))(
        generator, fields.ctypes.data
    )
    indices = dict(zip(_SFC64_FUNCTIONS, (_NEXT_UINT64, _NEXT_UINT32, _NEXT_DOUBLE), strict=True))
    indices[generator.bit_generator.ctypes.state_address] = _RNG_STATE
    if not indices.keys() <= set(fields.tolist()):
        raise RuntimeError(f"the random generator of Numba {numba.__version__} is not supported")
    return numba.typeof(generator), [indices.get(field) for field in fields.tolist()]


def _define_sfc64(module: Any, returns_double: bool) -> Any:
    """Return an LLVM function that advances SFC64 (Doty-Humphrey), as NumPy's does.

    Unlike NumPy's, it can be inlined. Its result is 64 bits, or a uniform draw from [0, 1).
    """
    name, double = f"jagslite_sfc64_{int(returns_double)}", ir.DoubleType()
    if name in module.globals:
        return module.globals[name]
    signature = ir.FunctionType(double if returns_double else INT64, [INT64])
    function = ir.Function(module, signature, name)
    function.linkage = "linkonce_odr"
    builder = ir.IRBuilder(function.append_basic_block())
    state = builder.inttoptr(function.args[0], INT64.as_pointer())
    pointers = [builder.gep(state, [INT64(k)]) for k in range(4)]
    a, b, c, counter = map(builder.load, pointers)
    bits = builder.add(builder.add(a, b), counter)
    rotated = builder.or_(builder.shl(c, INT64(24)), builder.lshr(c, INT64(40)))
    builder.store(builder.xor(b, builder.lshr(b, INT64(11))), pointers[0])
    builder.store(builder.add(c, builder.shl(c, INT64(3))), pointers[1])
    builder.store(builder.add(rotated, bits), pointers[2])
    builder.store(builder.add(counter, INT64(1)), pointers[3])
    if returns_double:
        mantissa = builder.sitofp(builder.lshr(bits, INT64(11)), double)
        bits = builder.fmul(mantissa, double(2.0**-53))
    builder.ret(bits)
    return function


@intrinsic
def _create_generator(typing_context: Any, context_buffer: Any) -> Any:
    """Return a NumPy Generator whose state is stored in a context's buffer."""
    generator_type, context_indices = _find_generator_layout()

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        generator = ir.Constant(context.get_value_type(generator_type), None)
        paths = _iterate_integer_fields(generator.type)
        for path, index in zip(paths, context_indices, strict=False):
            if index is not None:
                if index in (_NEXT_UINT64, _NEXT_DOUBLE):
                    entry = _define_sfc64(builder.module, index == _NEXT_DOUBLE)
                else:
                    entry = builder.gep(arguments[0], [INT64(index)])
                is_loaded = index == _NEXT_UINT32
                field = builder.load(entry) if is_loaded else builder.ptrtoint(entry, INT64)
                generator = builder.insert_value(generator, field, path)
        return generator

    return generator_type(context_buffer), generate


@jit_helper(forceinline=True)
def derive_rng(context: Ints, stream_id: int) -> np.random.Generator:
    """Return the generator of stream `stream_id` in the current iteration."""
    return derive_lane_rng(context, stream_id, 0)


@jit_helper(forceinline=True)
def derive_lane_rng(context: Ints, stream_id: int, lane: int) -> np.random.Generator:
    """Return the generator of stream `stream_id` in the iteration of SIMD lane `lane`."""
    iteration = context[ITERATION] + lane * context[LANE_STRIDE]
    seed = mix_bits(mix_bits(context[KEY] + iteration) + stream_id)
    context[_RNG_STATE] = seed
    context[_RNG_STATE + 1] = mix_bits(seed)
    context[_RNG_STATE + 2] = mix_bits(~seed)
    context[_RNG_STATE + 3] = 1
    context[_RNG_STATE + 4] = 0
    generator: np.random.Generator = _create_generator(context)
    return generator
