"""The expression graph: a hash-consed directed acyclic graph of operations, and its queries."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jagslite.errors import LimitError
from jagslite.ir import node_table as node_table
from jagslite.ir import operation as op
from jagslite.ir import traversal
from jagslite.ir.refs import (
    ABSENT,
    are_nodes,
    convert_refs_to_indices,
    decode_constants,
    gather_node_values,
)
from jagslite.ir.small_arrays import (
    broadcast_array,
    broadcast_shapes,
    fill_array,
    find_nonzero,
    has_all,
    has_any,
)
from jagslite.jit.compilation import pack_record
from jagslite.jit.pointers import Floats, Int32s, Ints, Mask

MAX_NODES = 1 << 26
MAX_TOTAL_OPERANDS = 1 << 29
NO_NODES: Ints = np.zeros(0, np.int64)
NO_DEPENDENCY, MULTIPLE_DEPENDENCIES = -1, -2
_NODE_COLUMNS = {
    **dict.fromkeys(["code", "batch", "width", "is_integer", "has_point_mass"], np.int32),
    "low": np.float64,
    "high": np.float64,
    "start": np.int64,
}


class CycleError(Exception):
    """Definitions refer to each other. `nodes` holds the nodes on the cycle."""

    def __init__(self, nodes: Ints) -> None:
        self.nodes = nodes


class ExpressionGraph:
    """A growing graph whose nodes are indexed in order of creation, so operands come first.

    A variable is a node without operands, whose value is stored in a chain's state. The ancestors
    of a node are its operands, transitively, and its descendants are the nodes that depend on it.
    The attributes below are columns of the `NodeTable`.
    """

    code: Int32s
    batch: Int32s
    width: Int32s
    is_integer: Int32s
    has_point_mass: Int32s
    low: Floats
    high: Floats
    start: Ints

    def __init__(self) -> None:
        self._sizes = np.zeros(3, np.int64)
        self.batch_count = 0
        self._stream_count = 0
        self.variables: Ints = np.zeros(0, np.int64)  # in the order of a chain's state
        self.retained_arrays: list[object] = []  # arrays that nodes refer to by address
        for name, dtype in _NODE_COLUMNS.items():
            setattr(self, name, np.zeros(1, dtype))
        self.operands: Ints = np.zeros(0, np.int64)
        self._buckets = np.zeros(0, np.int32)
        self._first_users = np.zeros((0, node_table.INLINE_USER_COUNT), np.int32)
        self._reserve(1024, 8192)

    def __len__(self) -> int:
        return self._sizes.item(node_table.NODE_COUNT)

    def _reserve(self, node_count: int, operand_count: int) -> None:
        """Ensure capacity for `node_count` more nodes and `operand_count` more operands."""
        count, node_capacity, operand_capacity = self._sizes.tolist()
        used_operand_count = self.start.item(count)
        node_count, operand_count = count + node_count, used_operand_count + operand_count + 4
        if node_count <= node_capacity and operand_count <= operand_capacity:
            return
        if node_count > MAX_NODES or operand_count > MAX_TOTAL_OPERANDS:
            raise LimitError(
                f"the model needs more than {MAX_NODES:,} operations "
                f"or {MAX_TOTAL_OPERANDS:,} operands"
            )
        vars(self).pop("table", None)  # so that each old column is freed once it is copied
        # Capacity that is never written uses no physical memory, whereas reallocation copies.
        if operand_count > operand_capacity:
            self.operands = _extend_array(
                self.operands[:used_operand_count],
                min(2 * operand_count, operand_count + (1 << 26)),
            )
        hashed_nodes = self._buckets[:0]
        if node_count > node_capacity:
            capacity = self._sizes[node_table.NODE_CAPACITY] = (
                1 << (min(3 * node_count, node_count + (1 << 21)) - 1).bit_length()
            )
            for name in _NODE_COLUMNS:
                setattr(self, name, _extend_array(getattr(self, name)[: count + 1], capacity + 1))
            hashed_nodes = self._buckets[self._buckets > 0] - 1
            self._buckets = np.zeros(2 * capacity, np.int32)
            first_users = self._first_users[:count]
            self._first_users = np.zeros((capacity, node_table.INLINE_USER_COUNT), np.int32)
            self._first_users[:count] = first_users
            del first_users
        self._sizes[node_table.OPERAND_CAPACITY] = len(self.operands)
        scratch_bytecode = np.array([1, *range(node_table.MAX_SCALAR_OPERANDS + 1)])
        columns: list[Any] = [getattr(self, name) for name in _NODE_COLUMNS]
        columns += [
            self.operands,
            self._buckets,
            self._first_users,
            op.TRAITS,
            np.zeros(len(scratch_bytecode)),
            scratch_bytecode,
        ]
        self.table: node_table.NodeTable = pack_record(node_table.NodeTable(self._sizes, *columns))
        if len(hashed_nodes):
            node_table.rehash_nodes(self.table, np.sort(hashed_nodes), len(hashed_nodes))

    def add_variables(
        self, count: int, low: Any = -np.inf, high: Any = np.inf, is_integer: bool = False
    ) -> Ints:
        """Create `count` variables with bounds `low` and `high`, and return their indices."""
        self._reserve(count, 0)
        first = len(self)
        new = slice(first, first + count)
        self.code[new], self.batch[new], self.width[new] = op.VARIABLE, 0, 1
        self.low[new], self.high[new], self.is_integer[new] = low, high, is_integer
        self.has_point_mass[new] = is_integer
        self.start[first : new.stop + 1] = self.start.item(first)
        self._sizes[node_table.NODE_COUNT] = new.stop
        nodes = np.arange(first, new.stop)
        self.variables = np.concatenate([self.variables, nodes])
        return nodes

    def narrow_bounds(self, variables: Ints, low: Floats, high: Floats) -> None:
        """Declare that no sampler evaluates `variables` outside [`low`, `high`].

        Bounds that leave an empty interval are ignored; the constraints behind them still fail.
        """
        is_integer = self.is_integer[variables] != 0
        low = np.fmax(self.low[variables], np.where(is_integer, np.ceil(low), low))
        high = np.fmin(self.high[variables], np.where(is_integer, np.floor(high), high))
        is_nonempty = (low < high) | (is_integer & (low == high))
        self.low[variables[is_nonempty]] = low[is_nonempty]
        self.high[variables[is_nonempty]] = high[is_nonempty]

    def get_state_indices(self, variables: Ints) -> Ints:
        """Return the index of each of `variables` in a chain's state."""
        return self.variables.searchsorted(variables)

    def allocate_stream_ids(self, count: int) -> Floats:
        """Return `count` random stream IDs that no other draw in this graph has."""
        self._stream_count += count
        return np.arange(self._stream_count - count, self._stream_count, dtype=np.float64)

    def stage_operands(self, columns: Sequence[Ints | int]) -> Ints:
        """Broadcast and stack `columns` in the operand array, so `make_nodes` needs no copy."""
        shape = _get_stacked_shape(columns)
        size = math.prod(shape)
        self._reserve(0, size + 2)
        first = self.start.item(self._sizes.item(node_table.NODE_COUNT))
        staged = self.operands[first : first + size].reshape(shape)
        for k, column in enumerate(columns):
            staged[..., k] = column
        return staged

    def make_nodes(
        self, code: int, operands: Ints, ends: Ints | None = None, width: int = 1
    ) -> Ints:
        """Return a ref for each row of `operands` or, given `ends`, for each segment of them."""
        if ends is None:
            shape, row_length, ends = operands.shape[:-1], operands.shape[-1], NO_NODES
        else:
            shape, row_length = ends.shape, node_table.RAGGED
        refs = np.empty(shape, np.int64)
        self._reserve(refs.size, operands.size + 2)
        self.batch_count += 1
        operands = np.ascontiguousarray(operands)
        node_table.make_nodes(
            self.table, code, self.batch_count, width, operands, ends, row_length, refs.size, refs
        )
        return refs

    def substitute(
        self, roots: Ints, nodes: Ints, definitions: Ints | int, *, is_recursive: bool = True
    ) -> Ints:
        """Return `roots` with `nodes` replaced by `definitions`, which may refer to `nodes`.

        If `is_recursive`, those references are replaced too, and a cycle raises CycleError.
        """
        count = len(self)
        definition, replacement = fill_array(count, ABSENT), fill_array(count, ABSENT)
        (definition if is_recursive else replacement)[nodes] = definitions
        path = np.empty(2 * count + 2, np.int64)
        # Copying nodes in index order keeps the operands of a batch contiguous.
        flat = find_nonzero(self.mark_ancestors(roots))
        while True:
            status = node_table.substitute(
                self.table, flat, flat.size, definition, replacement, path
            )
            if status == node_table.FINISHED:
                return gather_node_values(replacement, roots, roots)
            if status != node_table.TABLE_FULL:
                path_nodes = path[: 2 * int(np.argmax(path[::2] == ABSENT)) : 2]
                raise CycleError(path_nodes[int(np.argmax(path_nodes == status)) :])
            self._reserve(len(self) // 4 + 1, int(self.start[len(self)]))

    def propagate_max_label(self, refs: Ints, labels: Ints, upward: bool = False) -> Ints:
        """Return each node's largest label among the `refs` that it depends on, or 0.

        With `upward`, use the `refs` that depend on the node. A node depends on itself.
        """
        max_labels, refs = np.zeros(len(self) + 1, np.int64), np.ascontiguousarray(refs)
        labels = np.ascontiguousarray(broadcast_array(labels, refs.shape), np.int64)
        traversal.propagate_labels(self.table, refs, labels, refs.size, max_labels, upward)
        return max_labels

    def build_mask(self, nodes: Ints) -> Mask:
        """Return a mask over the node table, for `gather_mask`, that is true at `nodes`."""
        mask = np.zeros(len(self) + 1, bool)
        mask[nodes] = True
        return mask

    def exclude_nodes(self, nodes: Ints, excluded: Ints) -> Ints:
        """Return the `nodes` that are not in `excluded`, in their order."""
        return nodes[~self.build_mask(excluded)[nodes]]

    def mark_descendants(self, refs: Ints) -> Mask:
        """Return a node mask of `refs` and of all nodes that depend on them."""
        return self._mark_reachable(refs, upward=False)

    def mark_ancestors(self, refs: Ints) -> Mask:
        """Return a node mask of `refs` and of all nodes that they depend on."""
        return self._mark_reachable(refs, upward=True)

    def _mark_reachable(self, refs: Ints, upward: bool) -> Mask:
        marks, refs = np.zeros(len(self) + 1, bool), np.ascontiguousarray(refs)
        traversal.mark_reachable(self.table, refs, refs.size, marks, upward)
        return marks

    def mark_linked_ancestors(self, refs: Ints, links: Ints) -> Mask:
        """Return a mask of the ancestors of `refs`, treating `links[n]` as an operand of node n."""
        visited, stack = np.zeros(len(self) + 1, bool), np.empty(len(self), np.int64)
        traversal.mark_linked_ancestors(
            self.table, refs, len(refs), links, len(links), visited, stack
        )
        return visited

    def find_unique_dependencies(
        self, nodes: Ints, *refs: Ints, labels: Ints | None = None
    ) -> Ints:
        """Return the index in `nodes` (or the label) of the only one that each ref depends on.

        The result is NO_DEPENDENCY or MULTIPLE_DEPENDENCIES if there is not exactly one. Several
        arrays of `refs` are combined elementwise.
        """
        labels = np.arange(len(nodes)) if labels is None else labels
        node_count = len(self)
        indices = [convert_refs_to_indices(ref, node_count) for ref in refs]
        last, first = (
            functools.reduce(np.maximum, [max_labels[index] for index in indices])
            for max_labels in (
                self.propagate_max_label(nodes, labels + 1),
                self.propagate_max_label(nodes, node_count - labels),
            )
        )
        return np.where(
            (last == 0) | (last - 1 == node_count - first), last - 1, MULTIPLE_DEPENDENCIES
        )

    def find_nodes_with_flags(self, flag: int) -> Ints:
        """Return the nodes whose operation has any of the bits in `flag`."""
        return find_nonzero(
            op.TRAITS[: len(op.OPERATIONS) + 8, op.FLAGS][self.code[: len(self)]] & flag
        )

    def get_codes(self, refs: Ints) -> Int32s:
        """Return the opcode of each ref, or -1 for a constant."""
        return gather_node_values(self.code, refs, -1)

    def get_operands(self, nodes: Ints, position: int | Ints = 0) -> Ints:
        return np.asarray(self.operands[self.start[nodes] + position])

    def count_operands(self, nodes: Ints) -> Ints:
        return np.asarray(self.start[1:][nodes] - self.start[nodes])

    def list_operands(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Return the node that uses each operand of `nodes`, and that operand."""
        counts = self.count_operands(nodes)
        offsets = np.repeat(self.start[nodes] - np.cumsum(counts) + counts, counts)
        return np.repeat(nodes, counts), self.operands[offsets + np.arange(len(offsets))]

    def estimate_costs(self, nodes: Ints) -> Ints:
        """Return the approximate number of operands that evaluating each of `nodes` reads."""
        return np.asarray(self.count_operands(nodes) + op.EXTRA_COSTS[self.code[nodes]])

    def get_bounds(self, refs: Ints) -> tuple[Floats, Floats]:
        """Return a lower and an upper bound on the value of each ref."""
        is_node = are_nodes(refs)
        if has_all(is_node):
            return np.asarray(self.low[refs]), np.asarray(self.high[refs])
        values = decode_constants(refs)
        if not has_any(is_node):
            return values, values.copy()
        return (
            gather_node_values(self.low, refs, values),
            gather_node_values(self.high, refs, values),
        )

    def are_integer(self, refs: Ints) -> Mask:
        if has_all(are_nodes(refs)):
            return np.asarray(self.is_integer[refs], bool)
        values = decode_constants(refs)
        return gather_node_values(self.is_integer, refs, values == np.floor(values)).astype(bool)


def _extend_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array` with `length` elements, of which the new ones are uninitialised."""
    extended = np.empty(length, array.dtype)
    extended[: len(array)] = array
    return extended


def _get_stacked_shape(columns: Sequence[Ints | int]) -> tuple[int, ...]:
    shape: tuple[int, ...] = ()
    for column in columns:
        if not isinstance(column, int) and column.shape != shape:
            shape = broadcast_shapes(shape, column.shape) if shape else column.shape
    return (*shape, len(columns))


def stack_columns(columns: Sequence[Ints | int]) -> Ints:
    """Broadcast `columns` and stack them along a new last axis."""
    stacked = np.empty(_get_stacked_shape(columns), np.int64)
    for k, column in enumerate(columns):
        stacked[..., k] = column
    return stacked
