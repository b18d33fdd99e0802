"""Conversion of the X and Z of `spike_slab` to a `Problem`, and of new rows in the same way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jagslite.errors import DataError, UsageError
from jagslite.selection import inputs
from jagslite.selection.encoding import Covariates, Encoding, expand_categories, find_categories
from jagslite.selection.imputation import Imputation, read_imputation
from jagslite.selection.kernels import Floats
from jagslite.selection.plink import Int8Genotypes, PlinkMatrix, has_missing_code, is_plink_source
from jagslite.selection.problem import Family, Problem
from jagslite.selection.storage import Columns
from jagslite.selection.variables import is_sparse, store_imputed_columns

_IMPUTE_FIX = 'Pass impute="mean", "median", "mode" or a number to `spike_slab`, or remove the row.'


def build_problem(X: Any, y: Any, Z: Any, family: Family, impute: Any = None) -> Problem:
    """Return the regression that `spike_slab` fits, after validating these of its arguments."""
    values, names = _open_variables(X)
    inputs.require_same_rows(X=_get_labeled_rows(X, values), y=y, Z=Z)
    n, p = values.shape
    if not p:
        raise DataError("X has no columns to select from.")
    columns, fill_values = _store_variables(values, names, read_imputation(impute, p))
    Z = _convert_covariates(Z)
    covariates = find_categories(Z) if hasattr(Z, "columns") else []
    design, covariate_names = inputs.read_covariates(
        expand_categories(Z, covariates) if covariates else Z, n
    )
    return Problem(
        columns,
        inputs.read_response(y, n, family),
        design,
        family,
        scaled_slab=True,
        scaled_flat=True,
        names=names,
        covariate_names=covariate_names,
        encoding=Encoding(
            None if fill_values is None else fill_values.tolist(),
            values.alleles if isinstance(values, PlinkMatrix) else None,
            covariates,
        ),
    )


def read_imputed_columns(X: Any) -> tuple[Columns, list[object] | None]:
    """Return `X`, with its column's mean in each missing entry, and its column names."""
    values, names = _open_variables(X)
    return _store_variables(values, names, "mean")[0], names


def read_new_rows(problem: Problem, X: Any, Z: Any) -> tuple[Columns, Floats]:
    """Return new rows of `X`, and of `Z` with its column of ones, converted as in `problem`."""
    encoding = problem.encoding
    if is_plink_source(X):
        values: Any = PlinkMatrix(X)
        values.select_variants(_match_variants(values.names, problem.names), encoding.alleles)
    else:
        values, _ = _open_variables(inputs.select_new_columns(X, "X", problem.names))
        inputs.require_column_count(values, "X", problem.p)
    inputs.require_same_rows(X=_get_labeled_rows(X, values), Z=Z)
    fill_values = None if encoding.fill_values is None else np.array(encoding.fill_values)
    names = None if isinstance(problem.names, range) else problem.names
    columns, _ = _store_variables(values, names, fill_values)

    design = np.ones((columns.n, problem.m))
    indices = np.flatnonzero(~problem.ones).tolist()
    if Z is not None:
        if encoding.covariates:
            Z = _expand_new_categories(Z, encoding.covariates)
        Z = inputs.read_new_columns(Z, "Z", [problem.covariate_names[k] for k in indices])
        if len(Z) != columns.n:
            raise DataError(f"X has {columns.n} rows, but Z has {len(Z)}.")
        design[:, indices] = Z
    elif indices:
        raise UsageError("The fit has covariates, so a prediction needs Z as well as X.")
    return columns, design


def _open_variables(X: Any) -> tuple[Any, list[object] | None]:
    """Return `X` as an array, a sparse matrix or a matrix that is read by tiles, and its names."""
    if is_plink_source(X):
        matrix = PlinkMatrix(X)
        return matrix, matrix.names
    names = None
    if hasattr(X, "columns") and hasattr(X, "iloc") and hasattr(X, "sparse") and X.size:
        is_zero_filled = all(dtype.fill_value == 0 for dtype in X.dtypes)
        names, X = list(X.columns), X.sparse.to_coo() if is_zero_filled else X.sparse.to_dense()
    if is_sparse(X) and X.ndim == 2 and X.shape[0] and X.dtype.kind in "biuf":
        return X.tocsc(), names
    values, names = inputs.convert_matrix(X, "X")
    return Int8Genotypes(values) if has_missing_code(values) else values, names


def _store_variables(
    values: Any, names: Sequence[object] | None, impute: Imputation | None
) -> tuple[Columns, Floats | None]:
    nan_fix = _IMPUTE_FIX if impute is None else None
    if is_sparse(values):
        is_invalid = np.isinf(values.data) if nan_fix is None else ~np.isfinite(values.data)
        for k in np.flatnonzero(is_invalid)[:1]:
            position = values.indices[k], np.searchsorted(values.indptr, k, side="right") - 1
            raise inputs.build_entry_error(values.data[k], "X", position, names, _IMPUTE_FIX)
    elif values.dtype.kind == "f" if isinstance(values, np.ndarray) else impute is None:
        inputs.require_finite(values, "X", names, nan_fix)
    return store_imputed_columns(values, impute)


def _get_labeled_rows(X: Any, values: Any) -> Any:
    """Return `X`, or for a PLINK file a Series whose index is its individuals."""
    if not isinstance(values, PlinkMatrix):
        return X
    import pandas as pd

    return pd.Series(0, values.row_labels)


def _match_variants(available: Sequence[object], names: Sequence[object]) -> Any:
    """Return the index in `available` of each fitted variable: by name, if the fit has names."""
    if isinstance(names, range) or list(available) == list(names):
        if len(available) != len(names):
            raise DataError(f"X has {len(available)} variants, but the fit used {len(names)}.")
        return np.arange(len(names))
    index_by_name = {name: j for j, name in enumerate(available)}
    for name in names:
        if name not in index_by_name:
            raise DataError(f"X has no variant `{name}`, which the fit used.")
    return np.array([index_by_name[name] for name in names])


def _convert_covariates(Z: Any) -> Any:
    """Return `Z` as a pandas data frame if it may have categorical columns, or else as it is."""
    Z = inputs.convert_to_pandas(Z, "Z")
    if hasattr(Z, "iloc"):
        return Z if Z.ndim == 2 else Z.to_frame("Z" if Z.name is None else Z.name)
    if Z is None or is_sparse(Z):
        return Z
    import pandas as pd

    if isinstance(Z, pd.Categorical):
        return pd.DataFrame({"Z": Z})
    array = np.array(Z, object) if isinstance(Z, list | tuple) else np.asarray(Z)
    has_text = array.dtype.kind in "OUT" and any(isinstance(x, str) for x in array.flat)
    if not has_text or array.ndim not in (1, 2):
        return Z
    frame = pd.DataFrame(array.astype(object))
    return frame.set_axis(inputs.build_default_covariate_names(frame.shape[1]), axis=1)


def _expand_new_categories(Z: Any, covariates: Covariates) -> Any:
    import pandas as pd

    names = [name for name, _ in covariates]
    Z = inputs.select_new_columns(Z, "Z", names)
    try:
        frame = pd.DataFrame(Z if hasattr(Z, "iloc") else np.array(Z, object, ndmin=1))
    except ValueError as error:
        raise DataError(f"Z is not a table: {error}") from None
    inputs.require_column_count(frame, "Z", len(names))
    return expand_categories(frame, covariates)
