"""Adapters for the data frames and columns of pandas, polars and Arrow.

No library is imported here: if one is absent from `sys.modules`, no value has one of its types.
"""

import sys
from typing import Any

import numpy as np

from jagslite.data.categories import format_label, select_axis_labels
from jagslite.data.dataset import AxisLabels, Entry, TextLabels


def get_columns(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the (name, column) pairs of `value` if it is a data frame or a table, else None."""
    if _is_instance(value, "pandas", "DataFrame"):
        return list(value.items())
    if _is_instance(value, "polars", "DataFrame", "LazyFrame"):
        return [(column.name, column) for column in value.lazy().collect().get_columns()]
    if _is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return list(zip(value.column_names, value.columns, strict=True))
    return None


def convert_column(value: Any) -> Any:
    """Return a categorical column as an `Entry`, and a polars or Arrow column as an array or list.

    Any other value is returned unchanged.
    """
    dtype = getattr(value, "dtype", None)
    if _is_instance(dtype, "pandas", "CategoricalDtype"):
        categorical = sys.modules["pandas"].Categorical(value)
        return _encode_dictionary(categorical.codes, list(categorical.categories))
    if _is_instance(dtype, "pandas", "ArrowDtype"):
        value = sys.modules["pyarrow"].array(value)
    if _is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return _convert_arrow_column(value)
    if _is_instance(value, "polars", "Series"):
        return _convert_polars_series(value)
    return value


def get_axis_labels(value: Any) -> AxisLabels | None:
    """Return the labels of each dimension of a pandas or xarray `value`, if it has any."""
    if _is_instance(value, "xarray", "DataArray"):
        return select_axis_labels(_format_index(value.indexes.get(name)) for name in value.dims)
    if not _is_instance(value, "pandas", "Series", "DataFrame"):
        return None
    # Unnamed integers are the row numbers that remain after filtering or sorting a table.
    has_row_numbers = value.index.name is None and value.index.dtype.kind in "iu"
    return None if has_row_numbers else select_axis_labels([_format_index(value.index)])


def _format_index(index: Any) -> list[str] | None:
    """Return the labels of the pandas `index`. Those of several levels are joined by a space."""
    if index is None or not index.is_unique:
        return None
    if index.nlevels > 1:
        return [" ".join(map(format_label, levels)) for levels in index]
    values = index.astype(str) if index.dtype.kind == "M" else index  # omits a time of 00:00
    return list(map(format_label, values.tolist()))


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    module = sys.modules.get(module_name)
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def _convert_polars_series(series: Any) -> Any:
    polars = sys.modules["polars"]
    if series.dtype.is_numeric():
        return series.cast(polars.Float64).to_numpy()
    if series.dtype not in (polars.Enum, polars.Categorical):
        return series.to_list()
    is_enum = series.dtype == polars.Enum
    if not is_enum:  # the codes of a polars Categorical depend on what else the process has read
        series = series.cast(polars.String)
        series = series.cast(polars.Enum(sorted(series.drop_nulls().unique())))
    indices = series.to_physical().cast(polars.Int64).fill_null(-1).to_numpy()
    entry = _encode_dictionary(indices, series.dtype.categories.to_list())
    return entry if is_enum else Entry(entry.values, TextLabels(entry.labels or ()))


def _convert_arrow_column(column: Any) -> Any:
    pyarrow = sys.modules["pyarrow"]
    if pyarrow.types.is_integer(column.type) or pyarrow.types.is_floating(column.type):
        return np.asarray(column)
    if not pyarrow.types.is_dictionary(column.type):
        return column.to_pylist()
    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    indices = column.indices.cast(pyarrow.int64()).fill_null(-1).to_numpy()
    return _encode_dictionary(indices, column.dictionary.to_pylist())


def _encode_dictionary(indices: Any, categories: list[Any]) -> Entry:
    """Return the entry for 0-based `indices` into `categories`. Index -1 and None are missing."""
    present = dict.fromkeys(category for category in categories if category is not None)
    codes = {category: code for code, category in enumerate(present, start=1)}
    lookup = np.array([*(codes.get(category, np.nan) for category in categories), np.nan])
    return Entry(lookup[indices], tuple(map(format_label, codes)))
