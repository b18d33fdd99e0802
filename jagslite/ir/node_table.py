"""The node table, and the only code that creates nodes.

Creating a node folds constants, simplifies, returns an equal node if there is one, and computes
bounds on its value. Operands always precede their node.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.refs import (
    ABSENT,
    NEGATIVE_INFINITY,
    NOT_A_NUMBER,
    ONE,
    ZERO,
    decode_constant,
    encode_constant,
    is_node,
    multiply_absorbing_zero,
)
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import (
    Floats,
    Int32s,
    Ints,
    call_address,
    cast_bits_to_float,
    offset_pointer,
)
from jagslite.jit.random_streams import mix_bits

NODE_COUNT, NODE_CAPACITY, OPERAND_CAPACITY = range(3)
MAX_SCALAR_OPERANDS = 15
INLINE_USER_COUNT = 4
FINISHED, TABLE_FULL = -1, -2  # status codes of `substitute`
RAGGED = -1  # the `row_length` of rows that differ in length
_ON_PATH = ABSENT - 1


class NodeTable(NamedTuple):
    sizes: Ints
    code: Int32s  # the opcode
    batch: Int32s  # nodes created together are evaluated together
    width: Int32s  # value count; for a simplex's first variable, minus the simplex's length
    is_integer: Int32s
    has_point_mass: Int32s  # takes some value with positive probability, as z·x does
    low: Floats
    high: Floats
    start: Ints  # node n's operands are operands[start[n] : start[n + 1]]
    operands: Ints
    buckets: Int32s  # open-addressing hash table of node + 1, of twice the node capacity
    first_users: Int32s  # node + 1, in a row of INLINE_USER_COUNT for each node
    traits: Ints
    scratch: Floats
    scratch_bytecode: Ints


@jit_helper(forceinline=True)
def get_trait(table: NodeTable, code: int, column: int) -> int:
    value: int = table.traits[code * op.TRAIT_COUNT + column]
    return value


@jit_helper
def _get_range(table: NodeTable, ref: int) -> tuple[float, float, bool]:
    """Return the lower and upper bounds of `ref`, and whether it is integer-valued."""
    if is_node(ref):
        return table.low[ref], table.high[ref], table.is_integer[ref] != 0
    value = decode_constant(ref)
    return value, value, value == np.floor(value)


@jit_helper
def _evaluate_scalar(table: NodeTable, code: int) -> float:
    """Evaluate a scalar operation on `scratch[1:]`, with the function that programs call."""
    call_address(
        get_trait(table, code, op.ADDRESS), (table.scratch_bytecode, table.scratch, table.sizes)
    )
    result: float = table.scratch[0]
    return result


@jit_helper
def _normalize_sum(table: NodeTable, pairs: Ints, count: int) -> int:
    """Order each of the `pairs`, merge constants into one last pair, and return the new count."""
    total, output_count = 0.0, 0
    for k in range(0, count, 2):
        a, b = pairs[k], pairs[k + 1]
        if is_node(a) and (not is_node(b) or b < a):
            a, b = b, a
        if not is_node(b):
            total += multiply_absorbing_zero(decode_constant(a), decode_constant(b))
        elif decode_constant(a) != 0.0:
            pairs[output_count], pairs[output_count + 1] = a, b
            output_count += 2
    if output_count and is_node(pairs[1]) and table.width[pairs[1]] == -(output_count >> 1):
        for k in range(0, output_count, 2):
            if pairs[k] != ONE or pairs[k + 1] != pairs[1] + (k >> 1):
                break
        else:  # the sum of all components of a simplex is 1
            total, output_count = total + 1.0, 0
    if not total > -math.inf:  # -inf or NaN absorbs every other term
        output_count = 0
    if total != 0.0 or output_count == 0:
        pairs[output_count], pairs[output_count + 1] = encode_constant(total), ONE
        output_count += 2
    return output_count


@jit_helper
def _simplify_operation(table: NodeTable, code: int, operands: Ints, count: int) -> int:
    """Return the ref that the operation simplifies to, or ABSENT if it needs a node."""
    rule, first = get_trait(table, code, op.RULE), operands[0]
    if code == op.SUM and count == 2:
        if not is_node(operands[1]):
            return int(first)
        return int(operands[1]) if first == ONE else ABSENT
    if rule == op.RULE_INDEX and not is_node(operands[1]):
        index = decode_constant(operands[1])
        if not (1 <= index <= table.width[first] and index == np.floor(index)):
            return NOT_A_NUMBER
        return int(table.operands[table.start[first] + int(index) - 1])
    if rule == op.RULE_CONDITIONAL and not is_node(first):
        if math.isnan(decode_constant(first)):
            return NOT_A_NUMBER
        return int(operands[1] if decode_constant(first) != 0.0 else operands[2])
    if rule == op.RULE_LOG_ADD_EXP and (
        first == NEGATIVE_INFINITY or operands[1] == NEGATIVE_INFINITY
    ):
        return int(operands[1] if first == NEGATIVE_INFINITY else first)
    if rule == op.RULE_EQUAL and is_node(first) and not is_node(operands[1]):
        value = decode_constant(operands[1])
        if table.is_integer[first] and (value < table.low[first] or value > table.high[first]):
            return ZERO
    if rule >= op.RULE_NONNEGATIVE and is_node(first):
        operand_low = table.low[first]
        # A continuous value meets its bound with probability 0.
        if operand_low > 0.0 or (
            operand_low == 0.0 and (rule == op.RULE_NONNEGATIVE or not table.has_point_mass[first])
        ):
            return ZERO
    if code <= op.ELEMENT or get_trait(table, code, op.FLAGS) & (op.ARRAY | op.RANDOM):
        return ABSENT
    for k in range(count):
        if is_node(operands[k]):
            return ABSENT
        table.scratch[k + 1] = decode_constant(operands[k])
    return encode_constant(_evaluate_scalar(table, code))


@jit_helper
def _compute_sum_range(table: NodeTable, pairs: Ints, count: int) -> tuple[float, float, bool]:
    low, high, is_integer = 0.0, 0.0, True
    for k in range(0, count, 2):
        a, b, is_first_integer = _get_range(table, pairs[k])
        c, d, is_second_integer = _get_range(table, pairs[k + 1])
        ac = multiply_absorbing_zero(a, c)
        ad = multiply_absorbing_zero(a, d)
        bc = multiply_absorbing_zero(b, c)
        bd = multiply_absorbing_zero(b, d)
        low += min(min(ac, ad), min(bc, bd))
        high += max(max(ac, ad), max(bc, bd))
        is_integer &= is_first_integer & is_second_integer
    return low, high, is_integer


@jit_helper
def _compute_value_range(
    table: NodeTable, code: int, operands: Ints, count: int
) -> tuple[float, float, bool]:
    if code == op.SUM:
        return _compute_sum_range(table, operands, count)
    flags = get_trait(table, code, op.FLAGS)
    first, last = get_trait(table, code, op.HULL_START), get_trait(table, code, op.HULL_END)
    if code <= op.ELEMENT:
        first, last = 0, count if code == op.LIST else 1
    low, high, is_integer = math.inf, -math.inf, first < last
    for k in range(first, last):
        operand_low, operand_high, is_operand_integer = _get_range(table, operands[k])
        if operand_low == operand_low:  # a NaN operand does not affect the bounds
            low = min(low, operand_low)
            high = max(high, operand_high)
            is_integer = is_integer & is_operand_integer
    if first == last or flags & op.KEEPS_SIGN:
        is_nonnegative = first < last and low >= 0.0
        low = 0.0 if is_nonnegative else cast_bits_to_float(get_trait(table, code, op.LOW))
        high, is_integer = cast_bits_to_float(get_trait(table, code, op.HIGH)), False
    if flags & op.INCREASING:
        for end in range(2):
            for k in range(count):
                operand_low, operand_high, _ = _get_range(table, operands[k])
                table.scratch[k + 1] = operand_high if end else operand_low
            bound = _evaluate_scalar(table, code)
            low = bound if end == 0 and bound > low else low
            high = bound if end == 1 and bound < high else high
    return low, high, is_integer | (flags & op.INTEGER != 0)


@jit_helper
def _has_point_mass(table: NodeTable, code: int, operands: Ints, count: int) -> bool:
    """Return whether an operand has a point mass, or the operation can select a constant."""
    first, last = get_trait(table, code, op.HULL_START), get_trait(table, code, op.HULL_END)
    is_selection = code == op.LIST or (
        first < last and not get_trait(table, code, op.FLAGS) & op.KEEPS_SIGN
    )
    for k in range(
        first if is_selection else 0, last if is_selection and code != op.LIST else count
    ):
        if table.has_point_mass[operands[k]] != 0 if is_node(operands[k]) else is_selection:
            return True
    return False


@jit_helper
def _find_hash_entry(table: NodeTable, code: int, operands: Ints, count: int) -> Int32s:
    """Return the entry that holds an equal node, or the empty entry where it belongs.

    The first users of a node are stored in its row of `first_users`. Most nodes have no other
    users, so a large batch avoids random access to the hash table.
    """
    hash_value, last_operand = code, 0
    for k in range(count):
        hash_value = (hash_value ^ (hash_value >> 29)) * 0x2545F4914F6CDD1D + operands[k]
        last_operand = (
            operands[k] if is_node(operands[k]) and operands[k] > last_operand else last_operand
        )
    entry: Int32s = offset_pointer(table.first_users, INLINE_USER_COUNT * last_operand)
    bucket, probe_count = mix_bits(hash_value), 0
    while entry[0]:
        node = entry[0] - 1
        begin = table.start[node]
        if table.code[node] == code and table.start[node + 1] - begin == count:
            k = 0
            while k < count and table.operands[begin + k] == operands[k]:
                k += 1
            if k == count:
                break
        bucket, probe_count = (bucket + 1) & (2 * table.sizes[NODE_CAPACITY] - 1), probe_count + 1
        entry = (
            offset_pointer(entry, 1)
            if probe_count < INLINE_USER_COUNT
            else offset_pointer(table.buckets, bucket)
        )
    return entry


@jit_helper
def _intern_node(table: NodeTable, code: int, count: int, batch: int, width: int) -> int:
    """Return the ref of an operation whose operands are stored after those of the last node."""
    node: int = table.sizes[NODE_COUNT]
    operands = offset_pointer(table.operands, table.start[node])
    if code == op.SUM:
        count = _normalize_sum(table, operands, count)
    simplified = _simplify_operation(table, code, operands, count)
    if simplified != ABSENT:
        return simplified
    entry = _find_hash_entry(table, code, operands, count)
    if entry[0]:
        return int(entry[0] - 1)
    low, high, is_integer = _compute_value_range(table, code, operands, count)
    table.code[node], table.batch[node], table.width[node] = code, batch, width
    table.low[node] = low if low == low else -math.inf
    table.high[node] = high if high == high else math.inf
    table.is_integer[node] = is_integer
    table.has_point_mass[node] = is_integer | _has_point_mass(table, code, operands, count)
    table.start[node + 1] = table.start[node] + count
    entry[0] = table.sizes[NODE_COUNT] = node + 1
    return node


@native_function
def make_nodes(
    table: NodeTable,
    code: int,
    batch: int,
    width: int,
    operands: Ints,
    ends: Ints,
    row_length: int,
    count: int,
    refs: Ints,
) -> int:
    """Write to `refs[i]` the node of row i of `operands`; capacity must suffice.

    If `row_length` is RAGGED, row i is `operands[ends[i - 1] : ends[i]]`.
    """
    begin = 0
    for i in range(count):
        end = ends[i] if row_length == RAGGED else begin + row_length
        operand_offset = table.start[table.sizes[NODE_COUNT]] - begin
        for k in range(begin, end):
            table.operands[operand_offset + k] = operands[k]
        refs[i] = _intern_node(table, code, end - begin, batch, width)
        begin = end
    return 0


@native_function
def rehash_nodes(table: NodeTable, nodes: Int32s, count: int) -> int:
    for i in range(count):
        node = nodes[i]
        begin = table.start[node]
        operands, length = offset_pointer(table.operands, begin), table.start[node + 1] - begin
        _find_hash_entry(table, table.code[node] + 0, operands, length)[0] = node + 1
    return 0


@native_function
def substitute(
    table: NodeTable, roots: Ints, count: int, definition: Ints, replacement: Ints, path: Ints
) -> int:
    """Compute the `replacement` of every ancestor of `roots`, given the nodes' `definition`.

    A definition may refer to defined nodes. Returns FINISHED, a node on a cycle, or TABLE_FULL,
    after which the caller reserves capacity and calls again.
    """
    for i in range(count):
        if not is_node(roots[i]) or replacement[roots[i]] != ABSENT:
            continue
        depth = 0
        path[0], path[1] = roots[i], 0  # pairs of a node and its next operand
        while depth >= 0:
            node, k = path[depth], path[depth + 1]
            replacement[node] = _ON_PATH
            is_defined = definition[node] != ABSENT
            operands = (
                offset_pointer(definition, node)
                if is_defined
                else offset_pointer(table.operands, table.start[node])
            )
            length = 1 if is_defined else table.start[node + 1] - table.start[node]
            while k < length and not (
                is_node(operands[k]) and _ON_PATH <= replacement[operands[k]] <= ABSENT
            ):
                k += 1
            if k < length:
                if replacement[operands[k]] == _ON_PATH:
                    path[depth + 2] = ABSENT
                    return int(operands[k])
                path[depth + 1] = k + 1
                depth += 2
                path[depth], path[depth + 1] = operands[k], 0
                continue
            operand_offset = table.start[table.sizes[NODE_COUNT]]
            if (
                table.sizes[NODE_COUNT] == table.sizes[NODE_CAPACITY]
                or operand_offset + length + 2 > table.sizes[OPERAND_CAPACITY]
            ):
                for k in range(0, depth + 1, 2):
                    replacement[path[k]] = ABSENT
                return TABLE_FULL
            has_changed = False
            for k in range(length):
                table.operands[operand_offset + k] = (
                    replacement[operands[k]] if is_node(operands[k]) else operands[k]
                )
                has_changed |= table.operands[operand_offset + k] != operands[k]
            if has_changed and not is_defined:
                code, batch, width = table.code[node], table.batch[node], table.width[node]
                # Adding 0 promotes int32 to int64, which avoids a second specialisation.
                replacement[node] = _intern_node(table, code + 0, length, batch + 0, width + 0)
            else:
                replacement[node] = table.operands[operand_offset] if is_defined else node
            depth -= 2
    return FINISHED


@jit_helper(forceinline=True)
def add_use_counts(table: NodeTable, nodes: Ints, count: int, use_counts: Ints) -> None:
    """Add 1 to `use_counts` for each operand of `nodes` that is a node."""
    for i in range(count):
        for k in range(table.start[nodes[i]], table.start[nodes[i] + 1]):
            if is_node(table.operands[k]):
                use_counts[table.operands[k]] += 1
