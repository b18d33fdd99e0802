"""Maps in GeoBUGS's form: area i has `num[i]` neighbours, which `adj` lists area by area."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jagslite.ir.expr import Expr
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.library.specs import ShapeError

_EIGENVALUE_TOLERANCE = 32 * np.finfo(float).eps  # rounding error, relative to the largest
_MAX_TREND_DEGREE = 2
_CACHED_SPECTRUM_COUNT = 8


class Adjacency(NamedTuple):
    """Entry k of `adj` says that the area `first[k]` has the neighbour `second[k]`, from 0."""

    area_count: int
    first: Ints
    second: Ints
    reverse: Ints  # the entry that joins the same areas in the other direction

    def format_pair(self, entry: int) -> str:
        return f"areas {self.first[entry] + 1} and {self.second[entry] + 1}"

    def build_matrix(self, values: Floats) -> Any:
        """Return the sparse matrix that has `values` at the entries, without explicit zeros."""
        from scipy.sparse import coo_array

        shape = self.area_count, self.area_count
        matrix = coo_array((values, (self.first, self.second)), shape=shape).tocsr()
        matrix.eliminate_zeros()
        return matrix


def _get_constant_counts(x: Expr, name: str) -> Ints:
    values = x.values
    is_valid = (values == np.floor(values[:1])) & (values >= 0) & (values < 2**31)
    if not is_valid.all():
        index = int(np.argmin(is_valid.all(axis=0)))
        raise ShapeError(f"{name} must be whole numbers from the data, unlike element {index + 1}")
    return np.asarray(values[0], np.int64)


def read_adjacency(adj: Expr, num: Expr, values: Expr, values_name: str) -> Adjacency:
    """Return the validated map. `values`, named `values_name`, has an element for each entry."""
    second, counts = _get_constant_counts(adj, "adj") - 1, _get_constant_counts(num, "num")
    if not counts.sum() == len(second) == values.shape[1]:
        raise ShapeError(
            f"adj and {values_name} must have sum(num) = {counts.sum()} elements, "
            f"but have {len(second)} and {values.shape[1]}"
        )
    area_count = len(counts)
    first = np.repeat(np.arange(area_count), counts)
    for k in np.flatnonzero((second < 0) | (second >= area_count) | (second == first))[:1]:
        raise ShapeError(
            f"adj must list other areas, from 1 to {area_count}, "
            f"but area {first[k] + 1} lists {second[k] + 1}"
        )
    keys, reverse_keys = first * area_count + second, second * area_count + first
    for k in np.flatnonzero(~np.isin(keys, reverse_keys))[:1]:
        i, j = first[k] + 1, second[k] + 1
        raise ShapeError(f"area {i} lists {j} as a neighbour, but {j} does not list {i}")
    forward, backward = np.argsort(keys, kind="stable"), np.argsort(reverse_keys, kind="stable")
    if (keys[forward] != reverse_keys[backward]).any():
        pairs, multiplicities = np.unique(keys, return_counts=True)
        i, j = np.add(divmod(pairs[multiplicities > 1][0], area_count), 1)
        raise ShapeError(f"area {i} lists {j} as a neighbour more than once")
    reverse = np.empty_like(forward)
    reverse[forward] = backward
    return Adjacency(area_count, first, second, reverse)


def compute_eigenvalues(matrix: Any) -> Floats:
    """Return the increasing eigenvalues of a symmetric CSR `matrix`. Results are cached."""
    indices, offsets = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return _compute_banded_eigenvalues(matrix.data.tobytes(), indices.tobytes(), offsets.tobytes())


@functools.lru_cache(_CACHED_SPECTRUM_COUNT)
def _compute_banded_eigenvalues(values: bytes, indices: bytes, offsets: bytes) -> Floats:
    """Reorder the matrix to a bandwidth b, so that it takes O(n²b) operations and O(nb) memory."""
    from scipy import linalg, sparse

    columns, starts = (np.frombuffer(x, np.int64).astype(np.int32) for x in (indices, offsets))
    size = len(starts) - 1
    matrix = sparse.csr_array((np.frombuffer(values), columns, starts), shape=(size, size))
    order = sparse.csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
    lower = sparse.tril(matrix[order][:, order], format="coo")
    bands = np.zeros(((lower.row - lower.col).max(initial=0) + 1, size))
    bands[lower.row - lower.col, lower.col] = lower.data
    with blas.limit_to_one_thread():
        return np.asarray(linalg.eigvals_banded(bands, lower=True))


class IntrinsicStructure:
    """The matrix Q with xᵀQx = Σ w·(x[i] − x[j])² over pairs. A NaN weight is any positive one."""

    def __init__(self, adjacency: Adjacency, weights: Floats) -> None:
        from scipy.sparse import csgraph

        self._has_negative_weight = bool((weights < 0).any())
        if self._has_negative_weight and np.isnan(weights).any():
            raise ShapeError("if a weight is negative, all weights must come from the data")
        weights = np.nan_to_num(0.5 * (weights + weights[adjacency.reverse]), nan=1.0)
        self._weights = adjacency.build_matrix(weights)
        self.component_count, self._labels = csgraph.connected_components(self._weights)

    def _build_precision(self) -> Any:
        from scipy.sparse import diags_array

        return (diags_array(self._weights.sum(axis=1)) - self._weights).tocsr()

    def count_null_dimensions(self) -> int:
        """Return the number of zero eigenvalues of Q, such as 2 for a second-order random walk."""
        if not self._has_negative_weight:
            return int(self.component_count)
        eigenvalues = compute_eigenvalues(self._build_precision())
        tolerance = _EIGENVALUE_TOLERANCE * np.abs(eigenvalues).max()
        if eigenvalues[0] < -tolerance:
            raise ShapeError(
                "the negative weights give a precision matrix with the negative eigenvalue "
                f"{eigenvalues[0]:.3g}, so the density is unbounded"
            )
        return int(np.count_nonzero(eigenvalues <= tolerance))

    def list_null_vectors(self) -> Floats:
        """Return as rows the level of each component, and each trend in the index that Q maps to 0.

        Computed eigenvectors would be too inexact to show that a covariate is collinear with them.
        """
        levels = np.equal(np.arange(self.component_count)[:, None], self._labels).astype(float)
        if not self._has_negative_weight:
            return levels
        precision, indices = self._build_precision(), np.arange(len(self._labels))
        powers = np.vstack([levels * indices**degree for degree in range(_MAX_TREND_DEGREE + 1)])
        rounding_errors = _EIGENVALUE_TOLERANCE * (powers @ abs(precision))
        return np.asarray(powers[(abs(powers @ precision) <= rounding_errors).all(axis=1)])
