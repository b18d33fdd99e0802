"""Match new data to the fitted data: categories by label, and matrix columns by name."""

import numpy as np

from jagslite.data import Dataset
from jagslite.data.categories import decode_booleans, format_label, recode_entry
from jagslite.data.dataset import Entry
from jagslite.errors import DataError, format_suggestion
from jagslite.graph.category_uses import CategoryUses
from jagslite.graph.long_tables import reduce_by_group
from jagslite.jit.pointers import Floats
from jagslite.runtime.evaluation.fitted_model import FittedModel

Labels = dict[str, tuple[str, ...]]


def recode_new_data(model: FittedModel, new: Dataset) -> tuple[dict[str, Floats], Labels]:
    """Return the arrays of `new` that `model` uses, coded as in the fit, and all labels.

    A category that the fit has not seen gets the next free code.
    """
    new = _assemble_matrices(model, new)
    _check_names(model, new)
    labels = dict(model.data.labels)
    groups = CategoryUses(model.tree, list(labels)).get_groups() if labels else []
    supplied = {}
    for name in sorted(new.values.keys() & model.arrays.keys()):
        entry = _reorder_columns(model, name, new.get_entry(name))
        if name not in labels:
            supplied[name] = _convert_to_numbers(name, entry)
            continue
        entry = _convert_to_codes(entry, labels[name])
        supplied[name] = entry.values
        if entry.labels and entry.labels != labels[name]:
            if not any(
                model.dimensions.get_value_dimension(name) in model.dimensions.get_axes(other)
                for other in model.arrays
            ):
                cause = f"`{name}` has a category that the fit has not: {entry.labels[-1]!r}"
                raise DataError(cause)
            group = next((group for group in groups if name in group), [name])
            labels |= {other: entry.labels for other in group if labels[other] == labels[name]}
    return supplied | _reduce_long_columns(model, supplied), labels


def _reduce_long_columns(model: FittedModel, supplied: dict[str, Floats]) -> dict[str, Floats]:
    """Return each group-level column that `supplied` gives by row, merged into the fitted one."""
    merged = {}
    for name, index_name in model.data.group_columns.items():
        if not {name, index_name} <= supplied.keys():
            continue
        values, codes = np.atleast_1d(supplied[name], supplied[index_name])
        fitted = model.data.values[name]
        is_coded = (codes >= 1) & (codes <= len(fitted) + codes.size) & (codes == np.floor(codes))
        if values.shape != (*codes.shape, *fitted.shape[1:]) or not codes.size:
            continue
        if not is_coded.all():
            raise DataError(
                f"`{index_name}` is {codes[~is_coded][0]:g} in the new data, which is neither a "
                f"fitted group nor one of the next after {len(fitted):,}"
            )
        reduced, is_varying = reduce_by_group(values, codes, max(len(fitted), int(codes.max())))
        if is_varying.any():
            raise DataError(
                f"in the new data, `{name}` varies within a group of `{index_name}`",
                fix="The model reads one value for each group, so give each value its own group.",
            )
        np.copyto(reduced[: len(fitted)], fitted, where=np.isnan(reduced[: len(fitted)]))
        merged[name] = reduced
    return merged


def _assemble_matrices(model: FittedModel, new: Dataset) -> Dataset:
    """Add each fitted matrix whose named columns are all separate vectors in `new`."""
    new = new.copy()
    for name, column_names in model.data.column_names.items():
        columns = [
            _convert_to_numbers(column, new.get_entry(column))
            for column in column_names
            if name not in new.values and column in new.values and column not in model.arrays
        ]
        if len(columns) == len(column_names) and len({x.size for x in columns}) == 1:
            new.set_entry(name, Entry(np.column_stack([x.ravel() for x in columns])))
    return new


def _check_names(model: FittedModel, new: Dataset) -> None:
    """Raise `DataError` for a misspelt name, which would leave the fitted values in use."""
    names = [*new.values, *new.unreadable]
    used = model.data.values.keys() & model.arrays.keys()
    for name in names:
        is_unknown = name not in model.data.values and name not in model.arrays
        if is_unknown and (fix := format_suggestion(name, used - set(names))):
            raise DataError(f"the model does not use `{name}` from the new data", fix=fix)
    if not any(name in model.arrays for name in names):
        raise DataError("the new data hold nothing that the model uses")
    for name in new.unreadable.keys() & model.arrays.keys():
        raise new.unreadable[name]


def _reorder_columns(model: FittedModel, name: str, entry: Entry) -> Entry:
    expected, actual = model.data.column_names.get(name), entry.column_names
    if not expected or not actual or expected == actual:
        return entry
    missing = [column for column in expected if column not in actual]
    are_units = model.dimensions.get_axes(name)[-1] in model.response_dimensions
    if are_units and (missing or len(actual) > len(expected)):  # such as further times
        return entry
    if missing or len(set(expected)) < len(expected):
        problem = f"has no column `{missing[0]}`" if missing else "has repeated column names"
        raise DataError(
            f"in the new data, `{name}` {problem}",
            fix=f"Give the columns {', '.join(expected)}, or an array in that order.",
        )
    order = [actual.index(column) for column in expected]
    return entry._replace(values=np.ascontiguousarray(entry.values[..., order]))


def _parse_numeric_labels(labels: tuple[str, ...]) -> list[float] | None:
    try:
        return [float(label) for label in labels]
    except ValueError:
        return None


def _convert_to_numbers(name: str, entry: Entry) -> Floats:
    """Return the values of `entry` for a variable that was fitted without labels."""
    if entry.labels is None:
        return entry.values
    if (truth_values := decode_booleans(entry)) is not None:
        return truth_values
    if (numbers := _parse_numeric_labels(entry.labels)) is None:
        raise DataError(f"`{name}` holds text in the new data, but numbers in the fitted data")
    return np.asarray(np.array([np.nan, *numbers])[np.nan_to_num(entry.values).astype(np.int64)])


def _convert_to_codes(entry: Entry, labels: tuple[str, ...]) -> Entry:
    """Return `entry` in the codes of `labels`. A number is a label if every label is a number."""
    if entry.labels is not None:
        return recode_entry(entry, labels)
    numbers = _parse_numeric_labels(labels)
    if numbers is None:
        return recode_entry(entry, labels) if entry.is_boolean else entry
    is_present = ~np.isnan(entry.values)
    categories = np.unique(entry.values[is_present])
    known = dict(zip(numbers, labels, strict=True))
    codes = np.where(is_present, np.searchsorted(categories, entry.values) + 1.0, np.nan)
    new_labels = tuple(known.get(x, format_label(x)) for x in categories.tolist())
    return recode_entry(Entry(codes, new_labels), labels)
