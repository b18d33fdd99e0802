"""Storage of a sparse X by compressed columns. Its operations visit only the stored entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jagslite.jit.compilation import jit_function
from jagslite.selection.kernels import Conditionals, Floats, Matrix, SweepState, update_variable
from jagslite.selection.storage import Columns, Sweep, compute_variance_weights


class SparseColumns(Columns):
    """Xᵀ as a CSR array of float64. It is not centred, which would fill it."""

    is_float64 = True

    def __init__(self, transposed: Any) -> None:
        self._matrix = matrix = sparse.csr_array(transposed, dtype=float)
        self.p, self.n = matrix.shape
        self.center = np.zeros(self.p)
        with np.errstate(over="ignore"):  # the solver reports an overflow
            squares = matrix.data**2
        self._squares = sparse.csr_array((squares, matrix.indices, matrix.indptr), matrix.shape)

    def extract(self, indices: Matrix) -> Floats:
        return np.asarray(self._matrix[indices].toarray())

    def multiply(self, beta: Floats) -> Floats:
        return np.asarray(self._matrix.T @ beta)

    def multiply_transposed(self, vectors: Floats) -> Floats:
        return np.ascontiguousarray(self._matrix @ vectors.T)

    def compute_moments(self, d: Floats, vectors: Floats) -> tuple[Floats, Floats]:
        return np.asarray(self._squares @ d), self.multiply_transposed(d * vectors)

    def run_sweeps(
        self, sweeps: Sequence[Sweep], basis: Floats, step: int, computes_variance: bool
    ) -> Floats:
        matrix, terms = self._matrix, np.zeros((len(sweeps), self.n))
        for k, sweep in enumerate(sweeps):
            _run_sweep(matrix.indptr, matrix.indices, matrix.data, *sweep, step)
            if computes_variance:
                variance, weights = compute_variance_weights(sweep)
                terms[k] = self._squares.T @ variance + (matrix.T @ weights.T * basis.T).sum(axis=1)
        return terms

    def replace_columns(self, indices: Matrix, replacements: Floats) -> Columns:
        order = np.arange(self.p)
        order[indices] = self.p + np.arange(len(indices))
        stacked = sparse.vstack([self._matrix, sparse.csr_array(replacements)], format="csr")
        return SparseColumns(stacked[order])

    def select_rows(self, rows: Matrix) -> Columns:
        return SparseColumns(self._matrix[:, rows])

    def to_arrays(self) -> dict[str, Matrix]:
        matrix = self._matrix
        shape = np.array(matrix.shape)
        return dict(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr, shape=shape)


@jit_function
def _run_sweep(
    starts: Matrix,
    rows: Matrix,
    values: Floats,
    conditionals: Conditionals,
    state: SweepState,
    step: int,
) -> None:
    p, d, residual = len(starts) - 1, conditionals.d, state.residual
    for position in range(p):
        j = position if step > 0 else p - 1 - position
        score = 0.0
        for k in range(starts[j], starts[j + 1]):
            score += values[k] * d[rows[k]] * residual[rows[k]]
        change = update_variable(conditionals, state, 0, j, score)
        for k in range(starts[j], starts[j + 1]):
            residual[rows[k]] -= change * values[k]
