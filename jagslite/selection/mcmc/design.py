"""Both families as one weighted regression, in which X is orthogonal to the covariates.

Each normal prior on a coefficient of Z is an extra row, with that prior's precision as its weight.
Let V be an orthonormal basis of the columns of Z, extra rows included, under fixed reference
weights, and let X = X* + VAᵀ with X* orthogonal to V. The chain holds β and the coordinates v of
Z(u - u_mean) + Xβ - X*β in V. This is an exact change of variables for any weights, and makes v and
β nearly independent.
"""

import numpy as np

from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.single_site import shift_columns
from jagslite.selection.problem import Point, Problem

_LOGISTIC_REFERENCE_WEIGHT = 0.2  # typical of a Pólya-Gamma variable, whose mean is at most 1/4


class Design:
    """X* and V, for the reference weights at `point`. Vectors have `row_count` entries."""

    def __init__(self, problem: Problem, point: Point) -> None:
        self.problem = problem
        n, m, (basis, loadings, order) = problem.n, problem.m, problem.basis
        self._basis, basis_size = basis, len(basis)
        self.proper_indices: Matrix = order[~problem.flat[order]]
        self.row_count = n + len(self.proper_indices)
        weight = 1 / point.sigma if problem.family == "gaussian" else _LOGISTIC_REFERENCE_WEIGHT
        self.reference_weights = np.append(np.full(n, weight), self.get_prior_precisions(point))

        # A vector's coefficients in `basis`, then its extra rows, times `scale` are orthonormal.
        scale = np.sqrt(np.append(np.full(basis_size, weight * n), self.reference_weights[n:]))
        stacked = np.vstack([loadings, np.eye(m)[~problem.flat[order]]])
        Q, R = np.linalg.qr(scale[:, None] * stacked, mode="complete")
        self._v_to_u = np.empty((m, m))
        self._v_to_u[order] = np.linalg.inv(R[:m])
        self.covariates = shift_columns(
            np.zeros((m, n)), np.ascontiguousarray(Q[:, :m].T / scale), basis
        )
        fitted = problem.unit_moments[1] / n
        coordinates = (fitted + problem.x_loadings) * scale[:basis_size]
        self._A = coordinates @ Q[:basis_size, :m]
        # Row j turns the stored column j into that of X*.
        self._shifts = coordinates @ Q[:basis_size, m:] @ (Q[:, m:].T / scale)
        self._shifts[:, :basis_size] -= fitted

    def get_prior_precisions(self, point: Point) -> Floats:
        """Return the weights of the extra rows at `point`."""
        return np.asarray(self.problem.u_precision * point.u_precision_scale)[self.proper_indices]

    def extract(self, indices: Matrix) -> Floats:
        """Return the columns of X* at `indices`, as rows."""
        columns = self.problem.columns.extract(indices)
        shifted: Floats = shift_columns(columns, self._shifts[indices], self._basis)
        return shifted

    def multiply_transposed(self, vectors: Floats) -> Floats:
        """Return the inner products of every column of X* with each row of `vectors`, as (k, p)."""
        data_rows, extra_rows = np.split(vectors, [self.problem.n], axis=1)
        shifted = np.hstack([data_rows @ self._basis.T, extra_rows]) @ self._shifts.T
        return np.asarray(shifted + self.problem.columns.multiply_transposed(data_rows).T)

    def compute_curvatures(self, weights: Floats) -> Floats:
        """Return the weighted sum of squares of every column of X*."""
        problem, basis = self.problem, self._basis
        d, prior_precisions = np.split(weights, [problem.n])
        if np.ptp(d) == 0:
            squares, cross = (moment * d[0] for moment in problem.unit_moments)
        else:
            squares, cross = problem.columns.compute_moments(d, basis)
        shifts, extra_rows = np.split(self._shifts, [len(basis)], axis=1)
        change = np.einsum("jk,jk->j", shifts, 2 * cross + shifts.dot((d * basis) @ basis.T))
        return np.asarray(np.maximum(squares + change, 0) + (extra_rows**2).dot(prior_precisions))

    def compute_u(self, v: Floats, indices: Matrix, effects: Floats) -> Floats:
        """Return the coefficients of Z for `v`, and a β that has `effects` at `indices`."""
        return np.asarray(self.problem.u_mean + self._v_to_u @ (v - effects @ self._A[indices]))
