"""The choice of a storage for X, and the imputation of its missing entries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jagslite.selection.imputation import Imputation, compute_fill_values
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.packed import PackedColumns, encode_columns
from jagslite.selection.storage import Columns, DenseColumns, iterate_blocks, store_by_column

# Above this fraction of stored entries, two bits for every entry take less than a sparse matrix.
_MIN_DENSITY_TO_PACK = 1 / 20


def store_columns(X: Any) -> Columns:
    """Return the smallest exact storage of the finite array or SciPy sparse matrix `X`."""
    return store_imputed_columns(X, None)[0]


def store_imputed_columns(X: Any, impute: Imputation | None) -> tuple[Columns, Floats | None]:
    """Return the storage of `X` with each NaN imputed, and every column's value for a NaN.

    `X` may also be a `PlinkMatrix`.
    """
    if is_sparse(X):
        return _store_sparse(X, impute)
    if encoded := encode_columns(X):
        return _impute_packed(PackedColumns(*encoded), impute)
    on_disk, (n, p) = isinstance(X, np.memmap), X.shape
    if isinstance(impute, str):
        blocks = (np.asarray(X[:, variables].T, float) for variables in iterate_blocks(p, n))
        impute = np.concatenate([compute_fill_values(impute, x, np.array(1)) for x in blocks])
    has_missing = impute is not None and X.dtype.kind == "f" and np.isnan(X.min())
    values = store_by_column(X, impute if has_missing else None)
    return DenseColumns(values, on_disk=on_disk), impute


def is_sparse(X: Any) -> bool:
    """Return whether `X` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(X, "tocsc")


def _impute_packed(
    columns: PackedColumns, impute: Imputation | None
) -> tuple[Columns, Floats | None]:
    if isinstance(impute, str):
        impute = compute_fill_values(impute, columns.levels, columns.level_counts)
    if impute is not None and (is_missing := np.isnan(columns.levels)).any():
        columns = columns.replace_levels(np.where(is_missing, impute[:, None], columns.levels))
    return columns, impute


class _SparseTiles:
    """A CSC matrix whose slices are dense."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape = matrix, matrix.shape

    def __getitem__(self, tile: tuple[slice, slice]) -> Matrix:
        return np.asarray(self._matrix[tile].toarray())


def _store_sparse(X: Any, impute: Imputation | None) -> tuple[Columns, Floats | None]:
    from jagslite.selection.sparse import SparseColumns

    (n, p), matrix = X.shape, X.tocsc().astype(float)
    matrix.sum_duplicates()
    if matrix.nnz > _MIN_DENSITY_TO_PACK * n * p and (
        encoded := encode_columns(_SparseTiles(matrix))
    ):
        return _impute_packed(PackedColumns(*encoded), impute)
    lengths = np.diff(matrix.indptr)
    if isinstance(impute, str):
        statistic, impute = impute, np.zeros(p)
        for variables in iterate_blocks(p, lengths.max() + 1):
            # One row per column: its stored entries, and then a 0 that stands for all the others.
            is_stored = np.arange(lengths[variables].max() + 1) < lengths[variables, None]
            values, counts = np.zeros(is_stored.shape), is_stored.astype(int)
            start, end = matrix.indptr[[variables[0], variables[-1] + 1]]
            values[is_stored], counts[:, -1] = matrix.data[start:end], n - lengths[variables]
            impute[variables] = compute_fill_values(statistic, values, counts)
    if impute is not None:
        matrix.data = np.where(np.isnan(matrix.data), np.repeat(impute, lengths), matrix.data)
    return SparseColumns(matrix.T), impute


def restore_columns(arrays: Mapping[str, Matrix]) -> Columns:
    """Return the storage whose `to_arrays` gave these. Invalid ones raise `ValueError`."""
    if "values" in arrays:
        return DenseColumns(store_by_column(np.array(arrays["values"], order="C").T))
    if "codes" in arrays:
        codes = np.array(arrays["codes"], np.uint8, order="C")
        levels = np.array(arrays["levels"], float, order="C")
        if codes.ndim != 2 or levels.shape[1:] != (4,) or len(codes) != (len(levels) + 3) // 4:
            raise ValueError(f"codes of shape {codes.shape} do not match levels of {levels.shape}")
        return PackedColumns(codes, levels)
    from scipy import sparse

    from jagslite.selection.sparse import SparseColumns

    parts = arrays["data"], arrays["indices"], arrays["indptr"]
    matrix = sparse.csr_array(parts, tuple(arrays["shape"]))
    matrix.check_format(full_check=True)
    return SparseColumns(matrix)
