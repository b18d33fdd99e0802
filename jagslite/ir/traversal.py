"""Compiled traversals of the node table."""

import math
from typing import NamedTuple

from jagslite.ir import operation as op
from jagslite.ir.node_table import NODE_COUNT, NodeTable
from jagslite.ir.refs import ONE, decode_constant, is_node, multiply_absorbing_zero
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, Mask

CAPACITY_EXCEEDED = -1


@native_function
def propagate_labels(
    table: NodeTable, refs: Ints, ref_labels: Ints, ref_count: int, labels: Ints, upward: bool
) -> int:
    """Give each node the largest label among the `refs` that are its ancestors.

    With `upward`, use its descendants. `labels` must be zeros.
    """
    first = count = table.sizes[NODE_COUNT]
    for i in range(ref_count):
        if 0 <= refs[i] < count:
            labels[refs[i]], first = max(labels[refs[i]], ref_labels[i]), min(first, refs[i])
    for step in range(0 if upward else first, count):
        node = count - 1 - step if upward else step
        label = labels[node]
        if upward and label == 0:
            continue
        for k in range(table.start[node], table.start[node + 1]):
            operand = table.operands[k]
            if is_node(operand):
                if upward:
                    labels[operand] = max(labels[operand], label)
                else:
                    label = max(label, labels[operand])
        labels[node] = label
    return 0


@native_function
def mark_reachable(table: NodeTable, refs: Ints, ref_count: int, marks: Mask, upward: bool) -> int:
    """Mark `refs` and all their descendants or, if `upward`, all their ancestors."""
    first = count = table.sizes[NODE_COUNT]
    for i in range(ref_count):
        if 0 <= refs[i] < count:
            marks[refs[i]], first = True, min(first, refs[i])
    for node in range(count - 1, -1, -1) if upward else range(first, count):
        if (marks[node] != 0) != (upward != 0):
            continue
        for k in range(table.start[node], table.start[node + 1]):
            operand = table.operands[k]
            if is_node(operand):
                if upward:
                    marks[operand] = True
                elif marks[operand]:
                    marks[node] = True
                    break
    return 0


@native_function
def mark_linked_ancestors(
    table: NodeTable,
    roots: Ints,
    count: int,
    links: Ints,
    link_count: int,
    visited: Mask,
    stack: Ints,
) -> int:
    """Mark the ancestors of `roots`, with `links[n]` as an operand of each n < `link_count`."""
    stack_size = 0
    for i in range(count):
        ref = roots[i]
        k = end = 0
        while True:
            if is_node(ref) and not visited[ref]:
                visited[ref], stack[stack_size] = True, ref
                stack_size += 1
            if k < end:
                ref = table.operands[k]
                k += 1
            elif stack_size:
                stack_size -= 1
                node = stack[stack_size]
                k, end = table.start[node], table.start[node + 1]
                ref = links[node] if node < link_count else node
            else:
                break
    return 0


class Products(NamedTuple):
    """Entry k adds weight[k] · left[k] · right[k] to row[k]."""

    row: Ints
    weight: Floats
    left: Ints
    right: Ints


@native_function
def expand_sums(
    table: NodeTable,
    roots: Products,
    count: int,
    expandable: Mask,
    max_depth: int,
    output: Products,
    capacity: int,
    offsets: Floats,
    last_entry: Ints,
    path: Ints,
    scales: Floats,
) -> int:
    """Expand the `expandable` sums in `roots` that have constant weights, into `output`.

    Constants are added to `offsets`. Equal entries are merged if the rows are sorted. Returns the
    number of entries, or CAPACITY_EXCEEDED.
    """
    size, step_count = 0, 0
    for i in range(count):
        row, weight, a, b = roots.row[i], roots.weight[i], roots.left[i], roots.right[i]
        depth = 0
        while True:
            step_count += 1
            if size == capacity or step_count > 8 * capacity:
                return CAPACITY_EXCEEDED
            for _ in range(2):  # move the constant factors of a and b into the weight
                while (
                    is_node(a)
                    and table.code[a] == op.SUM
                    and table.start[a + 1] - table.start[a] == 2
                ):
                    factor = table.operands[table.start[a]]
                    if is_node(factor):
                        break
                    weight, a = weight * decode_constant(factor), table.operands[table.start[a] + 1]
                if not is_node(a):
                    weight, a = multiply_absorbing_zero(weight, decode_constant(a)), ONE
                a, b = b, a
            if is_node(a) and not is_node(b):
                a, b = b, a
            if not is_node(b):
                offsets[row] += weight
            elif (
                a == ONE
                and table.code[b] == op.SUM
                and expandable[b]
                and depth < max_depth
                and abs(weight) < math.inf
            ):
                path[2 * depth], path[2 * depth + 1] = table.start[b], table.start[b + 1]
                scales[depth] = weight
                depth += 1
            elif weight != 0.0:
                k = last_entry[b] - 1  # possibly uninitialised, so validated below
                if 0 <= k < size and (output.row[k], output.left[k], output.right[k]) == (
                    row,
                    a,
                    b,
                ):
                    output.weight[k] += weight
                else:
                    output.row[size], output.weight[size] = row, weight
                    output.left[size], output.right[size] = a, b
                    last_entry[b] = size = size + 1
            while depth and path[2 * depth - 2] == path[2 * depth - 1]:
                depth -= 1
            if depth == 0:
                break
            k = path[2 * depth - 2]
            weight, a, b = scales[depth - 1], table.operands[k], table.operands[k + 1]
            path[2 * depth - 2] = k + 2
    return size
