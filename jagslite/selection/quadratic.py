"""Both families as one weighted regression, with the coefficients u of Z integrated out.

The log likelihood of a predictor t is a constant - ½ Σ dᵢ (responseᵢ - tᵢ)²: exactly in the
gaussian family, and as Jaakkola and Jordan's bound, tight at t = ±η, in the binomial one.

With the problem's orthogonal basis B, Z = BR and X = X̃ + BAᵀ, where X̃ is stored. Let D = diag(d),
BᵀDB = LLᵀ, and let Λ be the prior precision of u. Integrating u out leaves the sum of squares

    ‖response - X̃β - Bw‖²_D + ‖e‖²,    e = Nᵀ [Lᵀ(w - Aᵀβ); √Λ u_mean],

where w is the weighted least-squares fit of response - X̃β on B, and the columns of N are an
orthonormal complement of [LᵀR; √Λ]. The prior residual e is empty if Z has an intercept and all
its priors are flat. No step squares the condition number of Z, or subtracts large column means.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jagslite.errors import DataError
from jagslite.selection.kernels import Floats, Matrix, Moments
from jagslite.selection.problem import Point, Problem


class CovariateFit(NamedTuple):
    """The regression on the covariates, for one value of β."""

    w: Floats
    prior_residual: Floats  # e
    basis_mean: Floats  # the posterior mean of Ru + Aᵀβ
    residual: Floats  # the response minus the posterior mean of Zu + Xβ
    sum_of_squares: float


class Quadratic:
    """The marginal log likelihood of β, for weights `d` and a `response` that includes the offset.

    `moments` is `problem.compute_moments(d, B)`. Row j of `g` is BᵀDx̃ⱼ. Rows j of `b`, `f` and
    `projection` are the decrease of w, e and `basis_mean` for a unit increase of βⱼ. `c[j]` is the
    precision that the likelihood gives βⱼ.
    """

    def __init__(
        self,
        problem: Problem,
        point: Point,
        d: Floats,
        response: Floats,
        moments: tuple[Floats, Floats] | Moments,
        log_constant: float = 0.0,
    ) -> None:
        self.problem, self.d, self.response = problem, d, response - problem.offset
        vectors, loadings, order = problem.basis
        k, m = loadings.shape
        prior_scale = np.sqrt(problem.u_precision * point.u_precision_scale)[order]
        is_proper = ~problem.flat[order]
        try:
            self._L = np.linalg.cholesky((d * vectors).dot(vectors.T))
        except np.linalg.LinAlgError:
            raise build_overflow_error() from None
        self._L_inverse = np.linalg.inv(self._L)
        data_rows, prior_mean = self._L.T.dot(loadings), problem.u_mean[order]
        # Where the prior outweighs the data, u is measured from its prior mean: a large precision
        # would otherwise multiply the rounding error of that mean.
        self._u_origin = prior_mean * (prior_scale > np.abs(data_rows).max(axis=0))
        self._w_origin = loadings.dot(self._u_origin)
        self._prior_response = (prior_scale * (prior_mean - self._u_origin))[is_proper]
        stacked = np.concatenate([data_rows, np.diag(prior_scale)[is_proper]])
        Q, R = np.linalg.qr(stacked, mode="complete")
        self._Q, self._N, self._R = Q[:, :m], Q[:, m:], R[:m]
        self._shrinkage = self._L_inverse.T.dot(self._N[:k])

        squares, self.g = moments[:2]
        self.couplings = moments[-1] if isinstance(moments, Moments) else np.empty(0)
        self.b = self.g.dot(self._L_inverse.T.dot(self._L_inverse))
        self._orthogonal_c = np.maximum(squares - np.einsum("jk,jk->j", self.g, self.b), 0)
        self.f, self.projection = np.empty((problem.p, 0)), self.b
        self.c: Floats = self._orthogonal_c
        if self._N.size:
            self.f = (self.b + problem.x_loadings).dot(self._L.dot(self._N[:k]))
            self.projection = self.b - self.f.dot(self._shrinkage.T)
            self.c = self._orthogonal_c + np.einsum("jk,jk->j", self.f, self.f)
        log_normalizer = np.log(prior_scale[is_proper]).sum() - np.log(np.abs(R.diagonal())).sum()
        self._log_constant = log_constant + log_normalizer

    @cached_property
    def basis_covariance(self) -> Floats:
        """The covariance of Ru given β."""
        factor = self._L_inverse.T.dot(self._Q[: len(self._L)])
        return np.asarray(factor.dot(factor.T))

    @property
    def effective_covariate_count(self) -> float:
        """The trace of the covariates' hat matrix: m under flat priors, and less otherwise."""
        return float((self._Q[: len(self._L)] ** 2).sum())

    @property
    def projected_squares(self) -> Floats:
        """‖x̃ⱼ - B projectionⱼ‖²_D for every j: the part of `c` that is not due to the prior."""
        return np.asarray(self._orthogonal_c + (self.f.dot(self._N[: len(self._L)].T) ** 2).sum(1))

    def fit_covariates(self, beta: Floats, X_beta: Floats) -> CovariateFit:
        """Return the regression on the covariates given `beta`, where `X_beta` is X̃β."""
        vectors, target = self.problem.basis.vectors, self.response - X_beta
        w = self._L_inverse.dot(vectors.dot(self.d * target)).dot(self._L_inverse)
        residual = target - w.dot(vectors)
        sum_of_squares = self.d.dot(residual**2)
        if not self._N.size:
            return CovariateFit(w, w[:0], w, residual, float(sum_of_squares))
        e = self._stack_response(w, beta).dot(self._N)
        mean = self.compute_basis_mean(w, e)
        return CovariateFit(w, e, mean, target - mean.dot(vectors), float(sum_of_squares + e @ e))

    def compute_basis_mean(self, w: Floats, prior_residual: Floats) -> Floats:
        """Return the posterior mean of Ru + Aᵀβ: `w`, shrunk towards the prior."""
        return np.asarray(w - self._shrinkage.dot(prior_residual))

    def _stack_response(self, w: Floats, beta: Floats) -> Floats:
        data_response = (w - self._w_origin - beta.dot(self.problem.x_loadings)).dot(self._L)
        return np.concatenate([data_response, self._prior_response])

    def compute_u(self, w: Floats, beta: Floats, noise: float | Floats = 0.0) -> Floats:
        """Return the mean of u given `beta` and its `w`, or a draw for standard normal `noise`."""
        u = np.empty(self.problem.m)
        whitened = self._stack_response(w, beta).dot(self._Q) + noise
        u[self.problem.basis.order] = self._u_origin + np.linalg.solve(self._R, whitened)
        return u

    def compute_expected_log_likelihood(self, fit: CovariateFit, variance: Floats) -> float:
        """Return the expectation over independent βⱼ with the means of `fit` and `variance`."""
        return float(self._log_constant - (fit.sum_of_squares + self.c @ variance) / 2)

    def whiten_columns(self, indices: Matrix) -> Floats:
        """Return a row for each variable in `indices`, in a regression with unit weights and no Z.

        `whiten_response` gives the response of that regression.
        """
        residuals = self.problem.get_columns(indices) - self.b[indices] @ self.problem.basis.vectors
        return np.hstack([np.sqrt(self.d) * residuals, self.f[indices]])

    def whiten_response(self) -> Floats:
        fit = self.fit_covariates(np.zeros(self.problem.p), np.zeros(self.problem.n))
        residual = self.response - fit.w @ self.problem.basis.vectors
        return np.concatenate([np.sqrt(self.d) * residual, fit.prior_residual])

    def compute_inner_products(self, whitened: Floats) -> Floats:
        """Return the inner products of all p whitened columns with each row of `whitened`."""
        n = self.problem.n
        cross = self.problem.columns.multiply_transposed(whitened[:, :n] * np.sqrt(self.d))
        in_basis = self.problem.basis.vectors @ (np.sqrt(self.d) * whitened[:, :n]).T
        return np.asarray(cross - self.b @ in_basis + self.f @ whitened[:, n:].T)


def build_quadratic(problem: Problem, point: Point, eta: Floats) -> Quadratic:
    """Return the gaussian likelihood at `point`, or the logistic bound that is tight at `eta`."""
    if problem.family == "binomial":
        return build_logistic_bounds(problem, [point], [eta])[0]
    d = np.full(problem.n, 1 / point.sigma)
    constant = -problem.n / 2 * np.log(2 * np.pi * point.sigma)
    if problem.scaled_flat:
        constant -= problem.flat.sum() / 2 * np.log(point.sigma)
    moments = Moments(*(sums * d[0] for sums in problem.unit_sweep_moments))
    return Quadratic(problem, point, d, problem.y, moments, constant)


def build_logistic_bounds(
    problem: Problem, points: Sequence[Point], etas: Sequence[Floats]
) -> list[Quadratic]:
    """Return the bound at each of `points` that is tight at its η. They share passes over X."""
    h, eta = problem.y - 0.5, np.maximum(np.abs(etas), 1e-10)
    d = np.tanh(eta / 2) / (2 * eta)
    response = h / d
    terms = eta * (d * eta - 1) / 2 - np.log1p(np.exp(-eta)) + h * response / 2
    moments = problem.columns.compute_sweep_moments(list(d), problem.basis.vectors)
    return [
        Quadratic(problem, point, d[k], response[k], moments[k], terms[k].sum())
        for k, point in enumerate(points)
    ]


def build_overflow_error() -> DataError:
    return DataError(
        "The variational bound overflowed.",
        fix="Rescale X, y and the prior variances to moderate magnitudes.",
    )
