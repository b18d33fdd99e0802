"""Reads Python values: numbers, nested lists, arrays and the columns of data frames."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from jagslite.data.categories import decode_booleans, format_label, recode_entry, select_axis_labels
from jagslite.data.cells import read_cells
from jagslite.data.dataset import Dataset, Entry, Setting, TextLabels, UnreadableValueError
from jagslite.data.frames import convert_column, get_axis_labels, get_columns
from jagslite.errors import DataError

RNG_SETTING_NAMES = (".RNG.name", ".RNG.seed", ".RNG.state")
DATE_ERROR_ARGUMENTS = (
    "holds dates or times",
    "Turn it into a number, such as days since the start.",
)


def read_items(items: Iterable[tuple[Any, Any]]) -> Dataset:
    """Return the dataset of the (name, value) pairs in `items`."""
    dataset = Dataset()
    for key, value in items:
        name = str(key).strip()
        try:
            if name in RNG_SETTING_NAMES:
                dataset.settings[name] = read_setting(name, value)
            else:
                dataset.add(name, read_value(value))
        except UnreadableValueError as error:
            dataset.add(name, error.to_data_error(name))
    return dataset


def read_setting(name: str, value: Any) -> Setting:
    """Return `value` as the RNG name, seed or state that JAGS accepts in initial values."""
    try:
        items = np.ravel(value).tolist()
        if name == ".RNG.name":
            if len(items) == 1 and isinstance(items[0], str):
                return items[0]
        elif all(item == int(item) for item in items):
            if name == ".RNG.state":
                return tuple(map(int, items))
            if len(items) == 1:
                return int(items[0])
    except (TypeError, ValueError, OverflowError):
        pass
    expected = {".RNG.name": "one string", ".RNG.seed": "one integer"}.get(name, "integers")
    raise DataError(f"`{name}` must be {expected}")


def read_value(value: Any) -> Entry:
    """Return the entry for `value`. A C-contiguous float64 array is not copied."""
    if isinstance(value, int | float | list | np.ndarray):
        return _read_array(value)
    axis_labels = get_axis_labels(value)
    if (columns := get_columns(value)) is None:
        return _read_column(value)._replace(axis_labels=axis_labels)
    entry = _read_columns_as_matrix(columns)
    axes = axis_labels[0] if axis_labels else None, entry.column_names
    return entry._replace(axis_labels=select_axis_labels(axes))


def _read_column(value: Any) -> Entry:
    converted = convert_column(value)
    return converted if isinstance(converted, Entry) else _read_array(converted)


def _read_array(value: Any) -> Entry:
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else _fill_masked(value))
    except (ValueError, RecursionError):
        raise UnreadableValueError(
            "is ragged: its rows differ in length", "Pad the short rows with missing values."
        ) from None
    kind = array.dtype.kind
    if kind in "fiub":
        is_boolean = kind == "b" or (isinstance(value, list) and _is_boolean_list(value))
        return Entry(np.asarray(array, dtype=np.float64, order="C"), is_boolean=is_boolean)
    if kind in "Mm":
        raise UnreadableValueError(*DATE_ERROR_ARGUMENTS)
    if kind not in "OUST":
        raise UnreadableValueError(f"holds values of type {array.dtype}, not real numbers")
    entry = read_cells([_convert_to_cell(item) for item in array.ravel().tolist()])
    if entry.labels and not array.ndim:
        raise UnreadableValueError(f"is the text {entry.labels[0][:60]!r}, not a number")
    return entry._replace(values=entry.values.reshape(array.shape))


def _is_boolean_list(items: list[Any]) -> bool:
    """Return whether `items` consists of True, False and None, and not of None alone."""
    return all(item is None or isinstance(item, bool) for item in items) and any(
        item is not None for item in items
    )


def _fill_masked(value: Any) -> Any:
    """Return `value` with masked elements missing. NumPy would drop a mask inside a list."""
    if isinstance(value, list | tuple):
        if not set(map(type, value)) <= {int, float}:
            return [_fill_masked(item) for item in value]
    elif value is None:
        return np.nan
    elif type(value) is not np.ndarray and hasattr(value, "filled"):
        if value.dtype.kind in "fiub":
            return value.astype(np.float64).filled(np.nan)
        return np.where(np.ma.getmaskarray(value), "NA", value.data.astype(str))
    return value


def _convert_to_cell(item: Any) -> str:
    if isinstance(item, str):
        return item
    if item is None or type(item).__name__ == "NAType":
        return ""
    if isinstance(item, bool | np.bool_):
        return str(item)
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    if isinstance(item, np.timedelta64 | np.datetime64) or hasattr(item, "isoformat"):
        raise UnreadableValueError(*DATE_ERROR_ARGUMENTS)
    if isinstance(item, numbers.Number) and not isinstance(item, complex):
        try:
            return repr(float(item))  # type: ignore[arg-type]
        except (OverflowError, ValueError):
            raise UnreadableValueError("holds a number that does not fit in 64 bits") from None
    raise UnreadableValueError(
        f"holds a value of type {type(item).__name__}",
        "Give a number, a nested list of numbers or an array.",
    )


def _read_columns_as_matrix(columns: list[tuple[Any, Any]]) -> Entry:
    if not columns:
        raise UnreadableValueError("is a table with no columns")
    column_names = tuple(format_label(name) for name, _ in columns)
    entries = [_read_column(column) for _, column in columns]
    if labels := _find_matrix_labels(entries):
        codes = [recode_entry(x, labels).values if x.labels else x.values for x in entries]
        return Entry(np.column_stack(codes), labels, column_names)
    vectors = []
    for name, entry in zip(column_names, entries, strict=True):
        vector = entry.values if entry.labels is None else None
        if isinstance(entry.labels, TextLabels):
            vector = decode_booleans(entry)
        if vector is None:
            raise UnreadableValueError(
                f"is a table whose column `{name}` holds categories, so it is not a matrix",
                "Use pandas.get_dummies, or pass that column under a name of its own.",
            )
        if vector.ndim != 1:
            raise UnreadableValueError(
                f"is a table whose column `{name}` holds lists, so it is not a matrix"
            )
        vectors.append(vector)
    return Entry(np.column_stack(vectors), column_names=column_names)


def _find_matrix_labels(columns: list[Entry]) -> tuple[str, ...] | None:
    """Return the labels of a matrix whose `columns` all hold text, or all the same categories."""
    present = [column for column in columns if not np.isnan(column.values).all()]
    if any(column.labels is None or column.values.ndim != 1 for column in present):
        return None
    if not all(isinstance(column.labels, TextLabels) for column in present):
        explicit = {column.labels for column in present}
        return explicit.pop() if len(explicit) == 1 else None
    if all(decode_booleans(column) is not None for column in present):
        return None
    return TextLabels(sorted({label for column in present for label in column.labels or ()}))
