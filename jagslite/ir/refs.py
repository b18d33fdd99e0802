"""A ref is an int64 that encodes either a node index or a constant.

A constant is the bit pattern of its float64 XORed with a mask, chosen so that node indices
correspond to NaN payloads that arithmetic never produces. Data therefore need no nodes, and equal
constants have equal refs.
"""

import struct

import numpy as np
from numpy.typing import ArrayLike

from jagslite.ir.small_arrays import has_all
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, Mask, cast_bits_to_float, cast_float_to_bits

_CONSTANT_XOR_MASK = 0x7FFC_0000_0000_0000
_NODE_BITS = 40
_MIN_LENGTH_FOR_PACKING = 2000
# NumPy would convert a Python integer or a scalar type on every call, which doubles its cost.
_FLOAT64, _INT64, _UINT64 = map(np.dtype, (np.float64, np.int64, np.uint64))
_XOR_MASK_ARRAY, _NODE_LIMIT_ARRAY = (
    np.array(_CONSTANT_XOR_MASK),
    np.array(1 << _NODE_BITS, _UINT64),
)
_pack_float64, _unpack_int64 = struct.Struct("d").pack, struct.Struct("q").unpack


def encode_constants(values: ArrayLike) -> Ints:
    return np.asarray(np.asarray(values, _FLOAT64).view(_INT64) ^ _XOR_MASK_ARRAY)


def encode_scalar(number: float) -> int:
    bits: int = _unpack_int64(_pack_float64(number))[0]
    return bits ^ _CONSTANT_XOR_MASK


def decode_constants(refs: Ints) -> Floats:
    """Return the value of each constant in `refs`, and NaN for each node."""
    return np.asarray(refs ^ _XOR_MASK_ARRAY).view(_FLOAT64)


def are_nodes(refs: Ints) -> Mask:
    return refs.view(_UINT64) < _NODE_LIMIT_ARRAY


def gather_node_values(
    node_values: np.ndarray, refs: Ints, constant_value: ArrayLike
) -> np.ndarray:
    """Return `node_values[ref]` for each node in `refs`, and `constant_value` for the others."""
    is_node_ref = are_nodes(refs)
    values = np.asarray(node_values.take(refs, mode="clip"))
    if not has_all(is_node_ref):
        np.copyto(values, constant_value, where=~is_node_ref)
    return values


def convert_refs_to_indices(refs: Ints, sentinel_index: int) -> Ints:
    """Return the node-table index of each ref in `refs`.

    Constants and nodes with an index above `sentinel_index` map to `sentinel_index`.
    """
    return np.minimum(refs.view(_UINT64), np.array(sentinel_index, _UINT64)).view(_INT64)


def find_unique(keys: Ints) -> Ints:
    """Return `np.unique(keys)` by sorting, which is many times faster for a million keys."""
    ordered: Ints = keys.flatten()
    ordered.sort()
    if len(ordered) < 2:
        return ordered
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def argsort_columns(*columns: Ints) -> Ints:
    """Return the stable lexicographic order of non-negative `columns`, the first being primary.

    If a row and its index fit into 63 bits, sorting the packed keys is many times faster.
    """
    count = len(columns[0])
    if count >= _MIN_LENGTH_FOR_PACKING:
        widths = [int(column.max()).bit_length() for column in columns]
        shift = index_width = count.bit_length()
        if sum(widths) + index_width < 64:
            packed_keys = np.arange(count)
            for column, width in zip(columns[::-1], widths[::-1], strict=True):
                packed_keys |= column << shift
                shift += width
            packed_keys.sort()
            return packed_keys & ((1 << index_width) - 1)
    return np.lexsort(columns[::-1])


def factorize_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Return the sorted unique values of non-negative `keys`, and each key's index in them."""
    order = argsort_columns(keys)
    ordered, inverse = keys[order], np.empty_like(order)
    is_first = np.empty(len(keys), bool)
    is_first[:1], is_first[1:] = True, ordered[1:] != ordered[:-1]
    inverse[order] = is_first.cumsum() - 1
    return ordered[is_first], inverse


ZERO, ONE, NEGATIVE_INFINITY, NOT_A_NUMBER = map(encode_scalar, [0.0, 1.0, -np.inf, np.nan])
ABSENT = (1 << _NODE_BITS) - 1  # marks an empty entry in an array of refs


@jit_helper(forceinline=True)
def is_node(ref: int) -> bool:
    return ref >> _NODE_BITS == 0


@jit_helper(forceinline=True)
def decode_constant(ref: int) -> float:
    number: float = cast_bits_to_float(ref ^ _CONSTANT_XOR_MASK)
    return number


@jit_helper(forceinline=True)
def encode_constant(number: float) -> int:
    ref: int = cast_float_to_bits(number) ^ _CONSTANT_XOR_MASK
    return ref


@jit_helper(forceinline=True)
def multiply_absorbing_zero(a: float, b: float) -> float:
    """Return a · b as the BUGS language defines it: 0 times any value, even NaN, is 0."""
    return a * b if (a != 0.0) & (b != 0.0) else 0.0
