"""Reduces a group-level column of a long table to one value for each group.

In a table with a row for each visit, `elevation` repeats within each `site`. A model that reads
`elevation[s]` for each site, and `z[site[i]]` for each row, would get the first rows of the table.
Such a column is recognised by structure: it is as long as an index column, and `AxisLinks` connects
its rows to the values of that column. Any other use of a prefix of an array is left as in JAGS.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.data import Dataset
from jagslite.errors import DataError, DataWarning, Error, Position
from jagslite.graph.arrays import find_references
from jagslite.graph.axes import Axis, AxisLinks, IndexValues, Vertex
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.ir.refs import are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Mask
from jagslite.language import tree
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.traversal import get_expressions, iterate_nodes, iterate_statements
from jagslite.warning_context import collect_warnings, emit_warning

_MIN_UNLINKED_GROUPS = 3  # two groups match the length of a prefix too often by chance
# With fewer rows for each group, an array may match the length of its index column by chance.
_MIN_ROWS_PER_GROUP = 1.5
_MAX_CHANCE_PROBABILITY = 0.01  # that such an array is also constant within the groups


class _Grouping(NamedTuple):
    """An index column, whose values are also the rows at which the model reads some column."""

    name: str
    codes: Floats
    group_count: int
    has_group_nodes: bool  # whether an array of the model has one element for each group


def build_reduced_graph(
    model_tree: tree.ModelTree, data: Dataset, key: int
) -> tuple[tree.ModelTree, Dataset, Graph]:
    """Return the tree, the data and the graph of a model, with its group-level columns reduced.

    Raises `DataError` if such a column varies within a group, or cannot be reduced unambiguously.
    """
    build_error = None
    try:
        graph = build_graph(model_tree, data, key, defers_rows=True)
    except Error as error:  # the first rows of such a column may be missing
        graph, build_error = _build_filled_graph(model_tree, data, key, error), error
    reductions: dict[str, tuple[_Grouping, Floats]] = {}
    for row_count in _find_table_lengths(graph):
        reductions |= _Table(model_tree, data, graph, row_count).find_reductions()
    if reductions:
        reduced = data.copy()
        for name, (grouping, values) in reductions.items():
            entry = data.get_entry(name)
            axis_labels = entry.axis_labels and (None, *entry.axis_labels[1:])
            reduced.set_entry(name, entry._replace(values=values, axis_labels=axis_labels))
            reduced.group_columns[name] = grouping.name
        index_names = set(reduced.group_columns.values())
        rewritten = rewrite_row_references(model_tree, reduced)
        try:
            rebuilt = build_graph(rewritten, reduced, key, defers_rows=True)
            sizes = [_count_row_nodes(x, index_names) for x in (rebuilt, graph)]
            if all(sizes[0].get(index) == count for index, count in sizes[1].items()):
                return rewritten, reduced, rebuilt
            obstacle = "its length also sets the number of rows"
        except Error as error:
            obstacle = error.cause
        for name, (grouping, values) in reductions.items():
            if not _has_equal_prefix(data.values[name], values):
                detail = f"with one value for each `{grouping.name}`, {obstacle}"
                raise _build_error(model_tree, name, grouping, detail)
    if build_error:
        raise build_error
    return model_tree, data, graph


def _build_filled_graph(model_tree: tree.ModelTree, data: Dataset, key: int, error: Error) -> Graph:
    """Return the graph with each missing covariate set to its maximum, or raise `error`."""
    nodes = iterate_nodes((*model_tree.data, *model_tree.model))
    defined_names = {x.target.name for x in nodes if isinstance(x, tree.Relation)}
    filled = {
        name: np.nan_to_num(x, nan=np.nanmax(x))
        for name, x in data.values.items()
        if name not in defined_names and 0 < np.isnan(x).sum() < x.size
    }
    if filled:
        with contextlib.suppress(Error), collect_warnings():
            return build_graph(model_tree, replace(data, values=data.values | filled), key)
    raise error


def rewrite_row_references(model_tree: tree.ModelTree, data: Dataset) -> tree.ModelTree:
    """Return `model_tree` with `elevation[site[i]]` for `elevation[i]`, if that column is reduced.

    This applies where `AxisLinks` connects the counter `i` to the rows of `site`.
    """
    if not data.group_columns:
        return model_tree
    statements = (*model_tree.data, *model_tree.model)
    links, reduced_axes = AxisLinks(statements, {}), {Axis(name, 0) for name in data.group_columns}
    row_counters: dict[tree.Reference, str] = {}  # with the name of the index column
    for name, index_name in data.group_columns.items():
        if index_name in data.group_columns:
            continue
        by_row, by_group = (
            links.find_component(start, reduced_axes.__contains__)
            for start in (Axis(index_name, 0), IndexValues(index_name))
        )
        for statement, _ in iterate_statements(statements, {}):
            for reference in (r for x in get_expressions(statement) for r in find_references(x)):
                index = reference.indices[0] if reference.indices else None
                if reference.name == name and isinstance(index, tree.Reference):
                    counter = statement, index.name
                    if counter in by_row and counter not in by_group:
                        row_counters[index] = index_name

    def rewrite_node(node: object) -> object:
        if isinstance(node, tree.Reference) and node in row_counters:
            return tree.Reference(row_counters[node], (node,), node.position)
        return node

    return rewrite_tree(model_tree, rewrite_node)


def _find_table_lengths(graph: Graph) -> list[int]:
    """Return the lengths of the data that may be a long table. Most models have none."""
    lengths = set()
    for name, prefix_length in graph.prefix_lengths.items():
        shape = (graph.arrays[name] if name in graph.arrays else graph.data[name]).shape[:1]
        others = {other for other, x in graph.data.items() if x.shape == shape and other != name}
        is_lagged = prefix_length == shape[0] - 1
        if others & graph.index_names or (others and name in graph.data and not is_lagged):
            lengths.add(shape[0])
    return sorted(lengths)


def reduce_by_group(values: Floats, codes: Floats, group_count: int) -> tuple[Floats, Mask]:
    """Return the value in each group, and a mask of the groups whose rows disagree.

    `codes` has the group of each row of `values`, from 1. Missing values are ignored.
    """
    is_coded = ~np.isnan(codes)
    indices = codes[is_coded].astype(np.int64) - 1
    low, high = np.full((2, group_count, *values.shape[1:]), np.nan)
    np.fmin.at(low, indices, values[is_coded])
    np.fmax.at(high, indices, values[is_coded])
    return low, (low < high).reshape(group_count, -1).any(axis=1)


class _Table:
    """The arrays that have `row_count` rows and depend on no parameter."""

    def __init__(
        self, model_tree: tree.ModelTree, data: Dataset, graph: Graph, row_count: int
    ) -> None:
        self._tree, self._data, self._graph, self._row_count = model_tree, data, graph, row_count
        self._shapes = {name: values.shape for name, values in graph.data.items()}
        self._shapes |= {name: array.refs.shape for name, array in graph.arrays.items()}
        self._columns = {
            name: decode_constants(array.refs)
            for name, array in graph.arrays.items()
            if len(array.refs) == row_count and not are_nodes(array.refs).any()
        }
        for name, values in graph.data.items():
            if values.shape[:1] == (row_count,):  # `graph` may have missing values filled in
                is_covariate = name not in graph.arrays or graph.arrays[name].relation is None
                self._columns[name] = data.values.get(name, values) if is_covariate else values

    def find_reductions(self) -> dict[str, tuple[_Grouping, Floats]]:
        """Return the grouping and the reduced values of each group-level column."""
        index_names = sorted(self._columns.keys() & self._graph.index_names)
        index_names = [name for name in index_names if _is_index_column(self._columns[name])]
        groupings: dict[str, list[_Grouping]] = defaultdict(list)
        if index_names:
            links = AxisLinks((*self._tree.data, *self._tree.model), self._shapes)
            for index_name in index_names:
                for name, grouping in self._find_groupings(links, index_name):
                    groupings[name].append(grouping)
        self._check_unlinked_columns(self._graph.prefix_lengths.keys() - groupings.keys())
        reductions = {name: self._reduce_column(name, x) for name, x in sorted(groupings.items())}
        return {name: reduction for name, reduction in reductions.items() if reduction}

    def _is_row_axis(self, vertex: Vertex) -> bool:
        return isinstance(vertex, Axis) and vertex.dimension == 0 and vertex.name in self._columns

    def _find_groupings(self, links: AxisLinks, index_name: str) -> Iterator[tuple[str, _Grouping]]:
        """Yield the columns whose rows the model reads as the groups of `index_name`."""
        component = links.find_component(IndexValues(index_name), self._is_row_axis)
        if not component.isdisjoint(links.neighbors.get(Axis(index_name, 0), ())):
            return  # its values are rows of the same table, as the parents in a pedigree are
        axes = [x for x in component if isinstance(x, Axis) and x.name in self._shapes]
        extents = {n for axis in axes for n in self._shapes[axis.name][axis.dimension :][:1]}
        shorter = [extent for extent in extents if extent < self._row_count]
        codes = self._columns[index_name]
        max_code = int(np.nanmax(codes))
        if shorter or len(np.unique(codes[~np.isnan(codes)])) == max_code:
            grouping = _Grouping(index_name, codes, max([max_code, *shorter]), bool(shorter))
            yield from ((axis.name, grouping) for axis in axes if self._is_row_axis(axis))

    def _reduce_column(
        self, name: str, groupings: list[_Grouping]
    ) -> tuple[_Grouping, Floats] | None:
        """Return the reduction of the column `name`, or None if its prefix is what is meant."""
        values, first = self._columns[name], groupings[0]
        padding = values[first.group_count :]
        if np.isnan(padding).all():
            return None
        is_read_entirely = name in self._graph.entirely_read_names
        results = [reduce_by_group(values, x.codes, x.group_count) for x in groupings]
        has_few_repeats = self._row_count < _MIN_ROWS_PER_GROUP * first.group_count
        for grouping, (reduced, is_varying) in zip(groupings, results, strict=True):
            if is_varying.any() or (has_few_repeats and _may_agree_by_chance(values, grouping)):
                continue
            is_data = name in self._data.values
            if _has_equal_prefix(values, reduced) and (is_read_entirely or not is_data):
                return None
            if is_data:
                return grouping, reduced
            raise _build_error(self._tree, name, grouping, "it is computed for each row")
        # The first rows may be each group's baseline, or the codes may be row numbers.
        is_aligned = (first.codes[: first.group_count] == np.arange(first.group_count) + 1).all()
        is_padded = len(padding) > 1 and (padding == padding.flat[0]).all()
        if is_padded or (is_read_entirely and (is_aligned or not first.has_group_nodes)):
            return None
        if has_few_repeats or not first.has_group_nodes:  # it may be a lookup array
            if not is_read_entirely:
                emit_warning(
                    f"`{name}` has {self._row_count:,} rows, as `{first.name}` has, but only the "
                    f"first {first.group_count:,} are read, one for each value of `{first.name}`. "
                    f"If it is a column of the same table, index `{name}` by the row.",
                    DataWarning,
                )
            return None
        code = int(np.argmax(results[0][1])) + 1
        labels = self._data.labels.get(first.name)
        detail = f"it varies where `{first.name}` is {repr(labels[code - 1]) if labels else code}"
        raise _build_error(self._tree, name, first, detail)

    def _check_unlinked_columns(self, names: set[str]) -> None:
        """Raise if columns are read up to the number of groups of a column that determines them.

        The model does not index them by that column, so the order of the groups is unknown.
        """
        names_by_length = defaultdict(list)
        for name in sorted(names & self._columns.keys()):
            names_by_length[self._graph.prefix_lengths[name]].append(name)
        for length, read_names in names_by_length.items():
            for grouping in self._find_columns_with_groups(length, read_names):
                columns = [self._columns[name] for name in read_names]
                results = [reduce_by_group(column, grouping.codes, length) for column in columns]
                if any(is_varying.any() for _, is_varying in results):
                    continue
                for name, (reduced, _) in zip(read_names, results, strict=True):
                    if not _has_equal_prefix(self._columns[name], reduced):
                        detail = f"no index `{grouping.name}[i]` gives the groups their order"
                        raise _build_error(self._tree, name, grouping, detail)

    def _find_columns_with_groups(self, count: int, excluded: list[str]) -> Iterator[_Grouping]:
        """Yield the integer columns with `count` groups, unless the first rows cover them."""
        for name, column in self._columns.items():
            if count < _MIN_UNLINKED_GROUPS or name in excluded or column.ndim > 1:
                continue
            if (column == np.floor(column)).all() and len(np.unique(column[:count])) < count:
                groups, indices = np.unique(column, return_inverse=True)
                if len(groups) == count:
                    codes = np.asarray(indices + 1, np.float64)
                    yield _Grouping(name, codes, count, has_group_nodes=False)


def _is_index_column(values: Floats) -> bool:
    """Return whether `values` are codes from 1, some of which repeat."""
    present = values[~np.isnan(values)] if values.ndim == 1 else values[:0]
    if not present.size or present.min() < 1 or present.max() >= len(present):
        return False
    return bool((present % 1 == 0).all())


def _may_agree_by_chance(values: Floats, grouping: _Grouping) -> bool:
    """Return whether the rows of `values`, in random order, could well agree within the groups."""
    counts = np.unique(values, axis=0, return_counts=True)[1]
    match_probability = counts @ (counts - 1) / (len(values) * (len(values) - 1))
    repeat_count = len(values) - len(np.unique(grouping.codes))
    return bool(match_probability**repeat_count > _MAX_CHANCE_PROBABILITY)


def _has_equal_prefix(values: Floats, reduced: Floats) -> bool:
    return bool(((values[: len(reduced)] == reduced) | np.isnan(reduced)).all())


def _count_row_nodes(graph: Graph, index_names: set[str]) -> dict[int, int]:
    """Return the number of nodes of each relation that reads one of `index_names`, by its index."""
    return {
        relation.index: sum(len(space) for space, _ in relation.targets)
        for relation in graph.relations
        if any(r.name in index_names for x in relation.get_right_side() for r in find_references(x))
    }


def _find_position(model_tree: tree.ModelTree, name: str) -> Position | None:
    nodes = iterate_nodes((*model_tree.data, *model_tree.model))
    return next(
        (x.position for x in nodes if isinstance(x, tree.Reference) and x.name == name), None
    )


def _build_error(
    model_tree: tree.ModelTree, name: str, grouping: _Grouping, detail: str
) -> DataError:
    return DataError(
        f"`{name}` has {len(grouping.codes):,} rows, as `{grouping.name}` has, but the model reads "
        f"one for each of the {grouping.group_count:,} groups of `{grouping.name}`. It cannot be "
        f"reduced to these: {detail}",
        _find_position(model_tree, name),
        f"Pass one value for each group, in the order of the codes of `{grouping.name}`. To use "
        f"the value of each row, index `{name}` by the row.",
    )
