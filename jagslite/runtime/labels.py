"""Propagates labels from the data to the axes of the model's arrays that share their dimension."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jagslite.data import Dataset
from jagslite.data.categories import format_label
from jagslite.data.dataset import AxisLabels
from jagslite.errors import DataError, DataWarning, UsageError, format_suggestion
from jagslite.graph.arrays import describe_shape
from jagslite.graph.axes import Axis, AxisLinks, IndexValues, Vertex
from jagslite.graph.graph import Graph
from jagslite.results.trace import Labels
from jagslite.warning_context import emit_warning

_USAGE = 'Write {"d": ["a", "b"]} for the first dimension, or {"M": [rows, None]} for each one.'
_Source = Axis | IndexValues
_Assignment = dict[Vertex, tuple[str, ...] | None]  # None if the nearest sources disagree


def find_labels(
    graph: Graph,
    columns: Mapping[str, Sequence[str]],
    axis_labels: Mapping[str, Labels] | None = None,
) -> dict[str, Labels]:
    """Return the labels of each axis of each array that `graph` defines.

    `columns` has the categories of the text columns: `a[site[i]]` gives `a` those of `site`.
    `axis_labels` has those of arrays: `inprod(X[i,], b)` gives `b` the column names of `X`. An axis
    takes the labels of its nearest source in `AxisLinks`, or none if two are equally near.
    """
    if not columns and not axis_labels:
        return {}
    assigned = assign_labels(graph, columns, axis_labels or {})
    labels: dict[str, Labels] = {}
    for name, array in graph.arrays.items():
        axes = [assigned.get(Axis(name, dimension)) for dimension in range(len(array.shape))]
        if any(axes) and array.relation is not None:
            labels[name] = axes
    return labels


def assign_labels(
    graph: Graph, columns: Mapping[str, Sequence[str]], axis_labels: Mapping[str, Labels]
) -> _Assignment:
    """Return the labels of each vertex of `AxisLinks` that a source reaches."""
    links = _build_links(graph)
    assigned: _Assignment = {}
    assigned.update(_collect_sources(links, columns, axis_labels).items())
    _propagate_labels(links, assigned)
    # Exchangeable nodes in loops of one named size share a dimension, even without a link.
    for size_axes in links.axes_by_size.values():
        if len(candidates := {assigned[axis] for axis in size_axes if axis in assigned}) == 1:
            assigned |= dict.fromkeys(size_axes & links.exchangeable_axes, *candidates)
    _propagate_labels(links, assigned)
    return assigned


def parse_labels(labels: Any) -> dict[str, AxisLabels]:
    """Return the argument `labels` of `sample` as the labels of each axis of each array."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        cause = f"`labels` must map the names of nodes to lists, not {labels!r}"
        raise UsageError(cause, fix=_USAGE)
    parsed = {}
    for name, value in labels.items():
        items = _convert_to_list(name, value)
        axes = items if any(map(_is_list, items)) else [items]
        parsed[name] = tuple(
            None if axis is None else tuple(map(format_label, _convert_to_list(name, axis)))
            for axis in axes
        )
        for axis in filter(None, parsed[name]):
            label, count = Counter(axis).most_common(1)[0]
            if count > 1:
                raise UsageError(f"the `labels` of `{name}` have {label!r} {count} times")
    return parsed


def _is_list(value: Any) -> bool:
    is_unordered = isinstance(value, Mapping | set | frozenset)
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_unordered and not is_scalar


def _convert_to_list(name: str, value: Any) -> list[Any]:
    if not _is_list(value):
        raise UsageError(f"the `labels` of `{name}` must be a list, not {value!r}", fix=_USAGE)
    return list(value.values if hasattr(value, "coords") else value)  # xarray iterates over arrays


def check_labels(graph: Graph, data: Dataset, requested: Mapping[str, AxisLabels]) -> None:
    """Check the `requested` labels against `graph`, and the labels of `data` against each other."""
    for name, axes in requested.items():
        if name not in graph.arrays:
            cause = f"`labels` names `{name}`, but the model has no such node"
            raise UsageError(cause, fix=format_suggestion(str(name), graph.arrays))
        shape = graph.arrays[name].shape
        lengths = [None if axis is None else len(axis) for axis in axes]
        pairs = itertools.zip_longest(lengths, shape, fillvalue=None)
        if len(axes) > len(shape) or any(length not in (None, extent) for length, extent in pairs):
            counts = " by ".join(str(length) for length in lengths)
            cause = f"`{name}` is {describe_shape(shape)}, but `labels` gives it {counts} labels"
            raise UsageError(cause, fix=_USAGE)
    if not data.axis_labels:
        return
    links = _build_links(graph)
    sources = _collect_sources(links, data.labels, data.axis_labels)
    while sources:
        component = links.find_component(next(iter(sources)))
        distinct: dict[tuple[str, ...], _Source] = {}
        for source in [source for source in sources if source in component]:
            distinct.setdefault(sources.pop(source), source)
        for first, second in itertools.combinations(distinct, 2):
            _check_order(distinct[first], first, distinct[second], second)


def _check_order(
    first: _Source, first_labels: Sequence[str], second: _Source, second_labels: Sequence[str]
) -> None:
    """Report a label that has different positions in two linked sources. Categories come first."""
    is_index = isinstance(first, IndexValues) and isinstance(second, Axis)
    if not is_index and set(first_labels) != set(second_labels):  # such as a lagged series
        return
    positions = {label: position for position, label in enumerate(second_labels, 1)}
    for position, label in enumerate(first_labels, 1):
        if positions.get(label, position) != position:
            cause = (
                f"the model matches `{first.name}` and `{second.name}` by position, but {label!r} "
                f"is number {position} in `{first.name}` and {positions[label]} in `{second.name}`"
            )
            error = DataError(cause, fix="Give both the same labels, in the same order.")
            if is_index:
                raise error
            emit_warning(str(error), DataWarning)
            return


def _build_links(graph: Graph) -> AxisLinks:
    shapes = {name: array.shape for name, array in graph.arrays.items()}
    return AxisLinks(graph.statements, shapes)


def _collect_sources(
    links: AxisLinks, columns: Mapping[str, Sequence[str]], axis_labels: Mapping[str, Labels]
) -> dict[_Source, tuple[str, ...]]:
    sources: dict[_Source, tuple[str, ...]] = {
        vertex: tuple(columns[vertex.name])
        for vertex in links.neighbors
        if isinstance(vertex, IndexValues) and vertex.name in columns
    }
    for name, axes in axis_labels.items():
        sources |= {Axis(name, k): tuple(labels) for k, labels in enumerate(axes) if labels}
    return sources


def _propagate_labels(links: AxisLinks, assigned: _Assignment) -> None:
    """Extend `assigned` to every vertex that it reaches, by breadth-first search."""
    frontier = dict(assigned)
    while frontier:
        candidates = defaultdict(list)
        for vertex, labels in frontier.items():
            for neighbor in links.neighbors.get(vertex, set()) - assigned.keys():
                candidates[neighbor].append(labels)
        frontier = {
            vertex: options[0] if options.count(options[0]) == len(options) else None
            for vertex, options in candidates.items()
        }
        assigned |= frontier
