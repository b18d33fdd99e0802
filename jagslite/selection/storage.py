"""Storage of X by column, and `Columns`, the interface through which solvers read it."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from jagslite.selection import kernels
from jagslite.selection.kernels import Conditionals, Floats, Matrix, Moments, SweepState

_TILE_SIZE = 512


Sweep = tuple[Conditionals, SweepState]


class Columns(ABC):
    """The n × p matrix X̃ = X - `center`, read in float64 whatever the storage of X.

    `center[j]` keeps the entries of column j small, but need not be its mean. Results with one row
    per variable have p rows, and vectors over the observations are rows of length n.
    """

    n: int
    p: int
    center: Floats
    batch_size = 1  # the number of sweeps that take one pass over X
    is_float64 = False  # whether `replace_columns` would not widen the storage

    @property
    def size(self) -> int:
        return self.n * self.p

    @abstractmethod
    def extract(self, indices: Matrix) -> Floats:
        """Return the columns of X̃ at `indices`, as rows."""

    @abstractmethod
    def multiply(self, beta: Floats) -> Floats:
        """Return X̃β. It is faster if most of `beta` is zero."""

    @abstractmethod
    def multiply_transposed(self, vectors: Floats) -> Floats:
        """Return X̃ᵀVᵀ, of shape (p, k), where V is `vectors`, of shape (k, n)."""

    @abstractmethod
    def compute_moments(self, d: Floats, vectors: Floats) -> tuple[Floats, Floats]:
        """Return x̃ⱼᵀDx̃ⱼ for every j, and X̃ᵀDVᵀ, where D = diag(`d`) and V is `vectors`."""

    @abstractmethod
    def run_sweeps(
        self, sweeps: Sequence[Sweep], basis: Floats, step: int, computes_variance: bool
    ) -> Floats:
        """Update every (αⱼ, μⱼ) of each of `sweeps`: forwards if `step` is 1, backwards if -1.

        If `computes_variance`, the result has a row for each sweep of Σⱼ vⱼ x̃ᵢⱼ (x̃ᵢⱼ - 2 Bᵢᵀaⱼ),
        where vⱼ is the new variance of βⱼ, B is `basis` and a is `projection`.
        """

    @abstractmethod
    def select_rows(self, rows: Matrix) -> "Columns":
        """Return the storage of X for the observations at the indices `rows`."""

    @abstractmethod
    def to_arrays(self) -> dict[str, Matrix]:
        """Return the arrays from which `variables.restore_columns` rebuilds this storage."""

    def compute_predictors(self, coefficients: Floats) -> Floats:
        """Return the uncentred X times `coefficients`, which has shape (p, k)."""
        products = np.array([self.multiply(beta) for beta in coefficients.T]).T
        return np.asarray(products + self.center @ coefficients)

    def compute_sweep_moments(self, weights: Sequence[Floats], basis: Floats) -> list[Moments]:
        """Return the `Moments` for each of `weights`. The first row of `basis` is all ones."""
        return [Moments(*self.compute_moments(d, basis), np.empty(0)) for d in weights]

    def replace_columns(self, indices: Matrix, replacements: Floats) -> "Columns":
        """Return a storage whose X̃ has the rows of `replacements` as its columns at `indices`."""
        values = self._allocate_float64()
        for variables in iterate_blocks(self.p, self.n):
            values[variables] = self.extract(variables)
        values[indices] = replacements
        return DenseColumns(values, np.zeros(self.p))

    def _allocate_float64(self) -> Floats:
        return np.empty((self.p, self.n))


class DenseColumns(Columns):
    """Xᵀ as one C-contiguous array."""

    def __init__(self, values: Matrix, center: Floats | None = None, on_disk: bool = False) -> None:
        self.values, self._on_disk = values, on_disk
        values.flags.writeable = False
        self.p, self.n = values.shape
        self.is_float64 = values.dtype == np.float64
        if center is None:
            center = values.mean(axis=1, dtype=float)
        self.center = center if values.dtype.kind == "f" else center.round()

    def extract(self, indices: Matrix) -> Floats:
        return np.asarray(self.values[indices].astype(float) - self.center[indices, None])

    def multiply(self, beta: Floats) -> Floats:
        return kernels.multiply_columns(self.values, self.center, np.ascontiguousarray(beta))

    def multiply_transposed(self, vectors: Floats) -> Floats:
        return kernels.multiply_transposed(self.values, self.center, np.array(vectors, order="C"))

    def compute_moments(self, d: Floats, vectors: Floats) -> tuple[Floats, Floats]:
        weighted = np.ascontiguousarray(d * vectors)
        return kernels.compute_moments(self.values, self.center, d, weighted)

    def run_sweeps(
        self, sweeps: Sequence[Sweep], basis: Floats, step: int, computes_variance: bool
    ) -> Floats:
        design = kernels.Design(self.values, self.center, basis)
        return np.array([kernels.run_sweep(design, *s, step, computes_variance) for s in sweeps])

    def select_rows(self, rows: Matrix) -> Columns:
        return DenseColumns(self.values.take(rows, axis=1))

    def to_arrays(self) -> dict[str, Matrix]:
        return {"values": self.values}

    def _allocate_float64(self) -> Floats:
        return allocate_array((self.p, self.n), np.dtype(np.float64), self._on_disk)


def compute_variance_weights(sweep: Sweep) -> tuple[Floats, Floats]:
    """Return v and the rows -2vaₖ for each basis vector k, as in `Columns.run_sweeps`."""
    conditionals, state = sweep
    variance = kernels.compute_variance(state.alpha, state.mu, conditionals.s)
    return variance, -2 * variance * conditionals.projection.T


def iterate_blocks(count: int, length: int) -> Iterator[Matrix]:
    """Yield the indices of `count` vectors of `length`, in blocks that are the size of a tile."""
    width = max(_TILE_SIZE**2 // length, 1)
    for first in range(0, count, width):
        yield np.arange(first, min(first + width, count))


def iterate_tiles(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice]]:
    """Yield cache-sized blocks that cover `shape`, so that no temporary is as large as X."""
    height = max(_TILE_SIZE, _TILE_SIZE**2 // max(shape[1], 1))
    width = max(_TILE_SIZE, _TILE_SIZE**2 // max(shape[0], 1))
    for i in range(0, shape[0], height):
        for j in range(0, shape[1], width):
            yield slice(i, i + height), slice(j, j + width)


def store_by_column(X: Matrix, fill_values: Floats | None = None) -> Matrix:
    """Return Xᵀ, contiguous, in the narrowest exact dtype. A memory-mapped `X` stays on disk.

    If `fill_values` are given, they replace the NaN of each column, in the dtype of `X`.
    """
    dtype = _find_narrowest_dtype(X)
    if X.flags.f_contiguous and X.dtype == dtype and fill_values is None:
        return np.asarray(X).T
    columns = allocate_array(X.shape[::-1], dtype, isinstance(X, np.memmap))
    for rows, variables in iterate_tiles(X.shape):
        tile = X[rows, variables]
        if fill_values is not None:
            tile = np.where(np.isnan(tile), fill_values[variables], tile)
        columns[variables, rows] = tile.T
    return columns


def allocate_array(shape: tuple[int, ...], dtype: np.dtype[np.generic], on_disk: bool) -> Matrix:
    """Return an array of zeros, in a temporary file if `on_disk`."""
    if not on_disk:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _find_narrowest_dtype(X: Matrix) -> np.dtype[np.generic]:
    """Return the smallest exact dtype for `X`: int8 is read eight times faster than float64."""
    if X.dtype == np.int8 or _is_representable(X, np.int8):
        return np.dtype(np.int8)
    if X.dtype.kind in "iu" and X.dtype.itemsize <= 4:
        return X.dtype.newbyteorder("=")
    if X.dtype.itemsize <= 4 or _is_representable(X, np.float32):
        return np.dtype(np.float32)
    return np.dtype(np.float64)


def _is_representable(X: Matrix, dtype: type[np.generic]) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        return all((X[tile].astype(dtype) == X[tile]).all() for tile in iterate_tiles(X.shape))
