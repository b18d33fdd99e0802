"""Conversion of users' arrays and data frames to validated arrays."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from jagslite.errors import DataError, DataWarning, UsageError
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.problem import Problem
from jagslite.selection.storage import iterate_tiles
from jagslite.warning_context import emit_warning


def read_matrix(value: Any, label: str) -> tuple[Matrix, list[object] | None]:
    """Return the result of `convert_matrix`, which must be finite."""
    array, names = convert_matrix(value, label)
    if array.dtype.kind == "f":
        require_finite(array, label, names, "Remove that row, or impute the value.")
    return array, names


def convert_matrix(value: Any, label: str) -> tuple[Matrix, list[object] | None]:
    """Return `value` as a matrix in its dtype, and its column names.

    A vector becomes one column. `label` names the argument in error messages.
    """
    value = convert_to_pandas(value, label)
    if hasattr(value, "to_frame"):
        value = value.to_frame(label if value.name is None else value.name)
    names = list(value.columns) if hasattr(value, "columns") else None
    array = _convert_to_numeric(value, label)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not len(array):
        raise DataError(f"{label} needs one row per observation, but has shape {array.shape}.")
    return array, names


def convert_to_pandas(value: Any, label: str) -> Any:
    """Return a polars or Arrow table, or a polars Series, in pandas; any other `value` as it is.

    Columns are converted one by one, so text, categories and dates keep a non-numeric type.
    """
    if hasattr(value, "iloc") or not (hasattr(value, "columns") or hasattr(value, "to_frame")):
        return value
    import pandas as pd

    try:
        if not hasattr(value, "columns"):
            return pd.Series(np.asarray(value), name=value.name or None)
        names = value.column_names if hasattr(value, "column_names") else value.columns
        return pd.DataFrame({name: np.asarray(value[name]) for name in names})
    except (TypeError, ValueError) as error:
        raise DataError(f"{label} is not a table of numbers: {error}") from None


def _convert_to_numeric(value: Any, label: str) -> Matrix:
    if hasattr(value, "toarray"):
        value = value.toarray()
    if np.ma.isMaskedArray(value):
        float_dtype = np.result_type(
            np.float32, value.dtype if value.dtype.kind in "biuf" else float
        )
        is_complete = not np.ma.is_masked(value)
        value = value.data if is_complete else np.ma.filled(value.astype(float_dtype), np.nan)
    if hasattr(value, "iloc"):
        return _convert_dataframe(value, label)
    try:
        array = np.asanyarray(value) if isinstance(value, np.memmap) else np.asarray(value)
        if array.dtype.kind == "O":
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{label} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{label} must contain real numbers, but its type is {array.dtype}.")
    return array


def _convert_dataframe(dataframe: Any, label: str) -> Matrix:
    """Return an array of the columns' common dtype, where pandas would use `object`."""
    if dataframe.empty:
        return np.empty(dataframe.shape)
    dataframe = dataframe.infer_objects()
    numpy_dtypes = {}
    for name, dtype in dataframe.dtypes.items():
        if dtype.kind not in "biuf":
            raise DataError(
                f"Column `{name}` of {label} contains {dtype} values, not numbers.",
                fix="Code it as numbers first: 0 and 1 for two classes, or pandas.get_dummies.",
            )
        numpy_dtypes[dtype] = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    common_dtype = np.result_type(*numpy_dtypes.values())
    if any(
        dtype is not storage_dtype for dtype, storage_dtype in numpy_dtypes.items()
    ) and dataframe.isna().any(axis=None):
        return np.asarray(
            dataframe.to_numpy(np.result_type(common_dtype, np.float32), na_value=np.nan)
        )
    return np.asarray(dataframe.to_numpy(common_dtype))


def require_finite(
    array: Matrix, label: str, names: Sequence[object] | None, nan_fix: str | None
) -> None:
    """Raise `DataError` for an infinite entry, and for a NaN unless `nan_fix` is None."""
    for rows, columns in iterate_tiles(array.shape):
        tile = array[rows, columns]
        is_invalid = np.isinf(tile) if nan_fix is None else ~np.isfinite(tile)
        if is_invalid.any():
            i, j = np.argwhere(is_invalid)[0]
            is_vector = array.shape[1] == 1
            position = i + rows.start, None if is_vector else j + columns.start
            raise build_entry_error(tile[i, j], label, position, names, nan_fix)


def build_entry_error(
    value: float,
    label: str,
    position: tuple[Any, Any],
    names: Sequence[object] | None,
    nan_fix: str | None,
) -> DataError:
    """Return the error for a `value` that is not finite, at a row and an optional column."""
    i, j = position
    column = "" if j is None else f" of column `{names[j]}`" if names else f", column {j}"
    return DataError(
        f"{label} has {'a missing (NaN)' if np.isnan(value) else 'an infinite'} value in row "
        f"{i}{column} (counting from 0).",
        fix=(nan_fix or "") if np.isnan(value) else "Remove that row, or correct the value.",
    )


def read_covariates(Z: Any, n: int) -> tuple[Floats, list[object]]:
    """Return a column of ones followed by `Z`, and the names of the columns."""
    values, names = (np.empty((n, 0)), None) if Z is None else read_matrix(Z, "Z")
    if len(values) != n:
        raise DataError(f"X has {n} rows, but Z has {len(values)}.")
    names = names or build_default_covariate_names(values.shape[1])
    return np.column_stack([np.ones(n), values]), ["intercept", *names]


def build_default_covariate_names(count: int) -> list[object]:
    return [f"Z[:, {k}]" for k in range(count)]


def read_response(y: Any, n: int, family: str) -> Floats:
    values, _ = read_matrix(y, "y")
    if values.shape != (n, 1):
        raise DataError(f"y needs one value for each of the {n} rows of X, not {np.shape(y)}.")
    values = np.asarray(values[:, 0], float)
    levels = np.unique(values)
    if len(levels) == 1:
        raise DataError(f"Every y is {levels[0]:g}, so there is nothing to explain.")
    if family == "binomial" and levels.tolist() != [0, 1]:
        if len(levels) == 2:
            raise DataError(
                f"A binomial y must be coded 0 and 1, not {levels[0]:g} and {levels[1]:g}.",
                fix=f"If {levels[1]:g} marks a case, pass `y == {levels[1]:g}`.",
            )
        raise DataError(
            f"A binomial y must be 0 or 1, but it has {len(levels)} different values, from "
            f"{levels[0]:g} to {levels[-1]:g}.",
            fix='For a continuous y, pass family="gaussian".',
        )
    return values


def require_same_rows(**tables: Any) -> None:
    """Raise `DataError` if pandas `tables` have the same row labels in different orders."""
    indexed = [(label, table.index) for label, table in tables.items() if hasattr(table, "iloc")]
    for label, index in indexed[1:]:
        first, reference = indexed[0]
        if not index.equals(reference) and set(index) == set(reference):
            raise DataError(
                f"{first} and {label} have the same row labels in different orders.",
                fix=f"Pass `{label}.loc[{first}.index]`, or NumPy arrays to match by position.",
            )


def check_covariates_against_response(problem: Problem) -> None:
    """Raise `DataError` if Z fits y perfectly, and warn if it separates some rows.

    Under flat priors, either makes the posterior of the coefficients of Z improper.
    """
    Z, y = problem.basis.vectors.T @ np.linalg.qr(problem.basis.loadings)[0], problem.y
    if problem.family == "gaussian":
        centered = y - y.mean()
        if (centered - Z @ np.linalg.lstsq(Z, centered)[0]).std() <= 1e-12 * y.std():
            raise DataError("Z explains y exactly, so there is nothing left for X to explain.")
    elif problem.m > 1:
        t = np.zeros(problem.n)
        for _ in range(20):  # Newton's method converges by then, unless the maximum is at infinity
            mean = (1 + np.tanh(t / 2)) / 2
            step = Z @ np.linalg.lstsq((mean * (1 - mean) * Z.T) @ Z, Z.T @ (y - mean))[0]
            t += step
            if np.abs(step).max() < 0.01:
                return
        if ((t > 0) == y).all():
            raise DataError("Z predicts y perfectly, so there is nothing left for X to explain.")
        emit_warning(
            "Z predicts y perfectly in some rows, so the coefficients of Z have no finite "
            "estimate and those rows say nothing about X. Remove those rows or that covariate.",
            DataWarning,
        )


def read_new_columns(value: Any, label: str, names: Sequence[object]) -> Matrix:
    """Return the result of `select_new_columns` as a finite matrix."""
    array, _ = read_matrix(select_new_columns(value, label, names), label)
    require_column_count(array, label, len(names))
    return array


def select_new_columns(value: Any, label: str, names: Sequence[object]) -> Any:
    """Return the columns of `value` for the fitted `names`, by name if both have names.

    A vector with a value for each of `names` is one row.
    """
    if hasattr(value, "iloc") and value.ndim == 1 and len(names) > 1:  # one row of a data frame
        value = value.to_frame().T
    value = convert_to_pandas(value, label)
    has_names = not isinstance(names, range) and list(names) != build_default_covariate_names(
        len(names)
    )
    if has_names and hasattr(value, "columns") and list(value.columns) != list(names):
        if missing_names := [name for name in names if name not in value.columns]:
            raise DataError(f"{label} has no column `{missing_names[0]}`, which the fit used.")
        return value[list(names)]
    if isinstance(value, list | tuple):
        return [value] if len(value) == len(names) and all(map(np.isscalar, value)) else value
    if getattr(value, "shape", None) == (len(names),):
        return (value.to_numpy() if hasattr(value, "iloc") else value).reshape(1, -1)
    return value


def require_column_count(matrix: Any, label: str, count: int) -> None:
    if matrix.shape[1] != count:
        raise DataError(f"{label} has {matrix.shape[1]} columns, but the fit used {count}.")


def read_grid_argument(value: Any, label: str, row_count: int, vector_is_grid: bool) -> Floats:
    """Return `value` as a matrix with a column per grid point, and 1 or `row_count` rows."""
    array = np.array(_convert_to_numeric(value, f"`{label}`"), float)
    if array.ndim == 1 and vector_is_grid and len(array) == row_count > 1:
        steps = np.diff(array)
        if not ((steps > 0).all() or (steps < 0).all()):
            raise UsageError(
                f"`{label}` has as many values as X has columns, so it could be a grid or one "
                "value per variable.",
                fix=f"Give it the shape ({row_count}, 1) for one value per variable, or "
                f"(1, {row_count}) for a grid.",
            )
    if array.ndim < 2:
        array = array.reshape((1, -1) if vector_is_grid else (-1, 1))
    if array.ndim != 2 or len(array) not in (1, row_count) or not array.size:
        raise UsageError(
            f"`{label}` has shape {np.shape(value)}, but needs "
            f"{' or '.join(map(str, {1, row_count}))} rows and a column for each grid point."
        )
    require_argument(not np.isnan(array).any(), f"`{label}` has a missing (NaN) value.")
    return array


def require_argument(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_integer(value: object, label: str, minimum: int) -> None:
    require_argument(
        isinstance(value, Integral) and int(value) >= minimum,
        f"`{label}` must be an integer, {minimum} or more, not {value!r}.",
    )


def require_between(value: object, label: str, low: float, high: float) -> None:
    require_argument(
        isinstance(value, Real) and low < float(value) < high,
        f"`{label}` must be a number between {low} and {high}, not {value!r}.",
    )
