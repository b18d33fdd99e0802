"""Resolve the argument `group_by` to the group of each element of each observed variable."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jagslite.errors import UsageError, format_suggestion
from jagslite.graph.arrays import Relation
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.runtime.evaluation.dimensions import Dimension
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.log_likelihood import get_observed_values

NO_GROUP = -1


class Grouping(NamedTuple):
    """A partition of the observations. Each group has at least one.

    `indices[name]` has the shape of the variable `name`, and holds indices into `labels`. It is
    `NO_GROUP` for an element that is unobserved, or that `group_by` does not apply to.
    """

    labels: tuple[str, ...]
    indices: dict[str, Ints]


def resolve_grouping(
    model: FittedModel, group_by: object, masks: Mapping[str, Mask] | None = None
) -> Grouping:
    """Return the groups that the data column or loop counter `group_by` defines.

    `masks` selects the elements of each variable to group; by default, those with data. Equal
    values form one group, also across variables. A counter or a column of a coarser dimension
    applies through an index column, as `s` and `region[s]` do to `y[i]` through `site[i]`.
    """
    loops = [loop for relation in model.graph.relations for loop in relation.loops]
    counters = {loop.counter for loop in loops}
    columns = {*model.data.values, *(relation.name for relation in model.data_relations)}
    if not isinstance(group_by, str) or group_by not in counters | columns:
        raise UsageError(
            f"`group_by` must name a data column or a loop counter, and {group_by!r} is neither",
            fix=format_suggestion(str(group_by), sorted(counters | columns)),
        )
    if masks is None:
        masks = {name: ~np.isnan(x) for name, x in get_observed_values(model.graph).items()}
    if group_by in counters:
        keys, labels = _find_counter_keys(model, group_by, masks)
    else:
        keys = _find_column_keys(model, group_by, masks)
        labels = model.data.labels.get(group_by) or model.find_index_labels(group_by)
    keys = {name: np.where(masks[name], key, np.nan) for name, key in keys.items()}
    values = np.unique(np.concatenate([[], *(key[~np.isnan(key)] for key in keys.values())]))
    if not len(values):
        raise UsageError(
            f"`group_by={group_by!r}` does not apply to the elements of an observed variable",
            fix="Name the counter of a loop around an observed node, or a column with a value for "
            "each observation.",
        )
    return Grouping(
        tuple(labels[int(value) - 1] if labels else f"{value:.15g}" for value in values),
        {
            name: np.where(np.isnan(key), NO_GROUP, np.searchsorted(values, key))
            for name, key in keys.items()
        },
    )


def _find_counter_keys(
    model: FittedModel, counter: str, names: Iterable[str]
) -> tuple[dict[str, Floats], Sequence[str] | None]:
    """Return the value of `counter` at each element, or NaN, and the labels of those values."""

    def find_dimensions(relations: Iterable[Relation]) -> set[Dimension]:
        loops = (loop for relation in relations for loop in relation.loops)
        return {model.dimensions.find_root(loop) for loop in loops if loop.counter == counter}

    keys = {name: np.full(model.shapes[name], np.nan) for name in names}
    relations = [relation for relation in model.graph.relations if relation.name in keys]
    for relation in relations:
        for space, elements in relation.targets:
            if counter in space.counters:
                flat_keys = keys[relation.name].reshape(-1)
                flat_keys[elements.reshape(len(space), -1)] = space.counters[counter][:, None]
    dimensions = find_dimensions(relations) or find_dimensions(model.graph.relations)
    if len(dimensions) > 1:
        return keys, None
    (dimension,) = dimensions
    for name, key in keys.items():
        if (index := _find_element_indices(model, name).get(dimension)) is not None:
            keys[name] = np.where(np.isnan(key), index + 1.0, key)
    candidates = {
        labels
        for column, labels in model.data.labels.items()
        if model.dimensions.get_value_dimension(column) == dimension
    }
    candidates = candidates or {
        tuple(labels)
        for name, axis_labels in model.data.axis_labels.items()
        for axis, labels in zip(model.dimensions.get_axes(name), axis_labels, strict=False)
        if labels and axis == dimension
    }
    largest_key = max(np.nanmax(key, initial=0.0) for key in keys.values()) if keys else 0.0
    is_labeled = len(candidates) == 1 and largest_key <= len(next(iter(candidates)))
    return keys, candidates.pop() if is_labeled else None


def _find_column_keys(
    model: FittedModel, column: str, masks: Mapping[str, Mask]
) -> dict[str, Floats]:
    """Return the value of `column` at each element of each variable in `masks`, or NaN."""
    values, keys = _get_column_values(model, column), {}
    for name, mask in masks.items():
        key = _gather_column(model, column, _find_element_indices(model, name))
        if key is None and column not in model.arrays:  # the model does not relate it to any axis
            key = _broadcast_by_shape(column, values, name, mask.shape)
        if key is None:
            key = np.full(mask.shape, np.nan)
        elif len(missing := np.flatnonzero(mask & np.isnan(key))):
            label = model.arrays[name].format_label(missing[0])
            raise UsageError(f"`group_by={column!r}` is missing for the observation `{label}`")
        keys[name] = key
    return keys


def _get_column_values(model: FittedModel, column: str) -> Floats:
    if column in model.arrays:
        return decode_constants(model.arrays[column].refs)
    return np.atleast_1d(model.data.values[column])


def _find_element_indices(model: FittedModel, name: str) -> dict[Dimension, Floats]:
    """Return the 0-based index of each element of `name` in each dimension that determines one."""
    indices: dict[Dimension, Floats] = {}
    axis_indices: Iterable[Floats] = np.indices(model.shapes[name], np.float64)
    for dimension, index in zip(model.dimensions.get_axes(name), axis_indices, strict=True):
        indices.setdefault(dimension, index)
    columns = sorted(model.arrays.keys() - model.random_names - model.stochastic_names)
    previous_count = 0
    while previous_count < (previous_count := len(indices)):
        for column in columns:
            dimension = model.dimensions.get_value_dimension(column)
            is_new = dimension not in indices and column not in model.dimensions.size_names
            if is_new and (values := _gather_column(model, column, indices)) is not None:
                indices[dimension] = values - 1.0
    return indices


def _gather_column(
    model: FittedModel, column: str, indices: Mapping[Dimension, Floats]
) -> Floats | None:
    """Return `column` at `indices`, with NaN outside it, or None if they lack one of its axes."""
    axes = model.dimensions.get_axes(column)
    if not axes or not all(dimension in indices for dimension in axes):
        return None
    values, index = (
        _get_column_values(model, column),
        np.stack([indices[axis] for axis in axes], -1),
    )
    is_inside = ((index >= 0) & (index < values.shape)).all(axis=-1)
    gathered: Floats = np.full(is_inside.shape, np.nan)
    gathered[is_inside] = values[tuple(index[is_inside].astype(np.int64).T)]
    return gathered


def _broadcast_by_shape(
    column: str, values: Floats, name: str, shape: tuple[int, ...]
) -> Floats | None:
    """Return `values` along the leading axes of `shape`, or along the only axis of their length."""
    starts = [
        start for start in range(len(shape)) if shape[start : start + values.ndim] == values.shape
    ]
    if not starts:
        return None
    if starts[0] > 0 and len(starts) > 1:
        raise UsageError(
            f"`group_by={column!r}` matches several axes of `{name}`",
            fix="Name a loop counter instead.",
        )
    trailing_axes = (1,) * (len(shape) - starts[0] - values.ndim)
    return np.broadcast_to(values.reshape(*values.shape, *trailing_axes), shape)
