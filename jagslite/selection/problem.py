"""The inputs of the solver: the data, the priors and the settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jagslite.selection.covariates import factorize_covariates, validate_full_rank
from jagslite.selection.encoding import Encoding
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.storage import Columns
from jagslite.selection.variables import store_columns

Family = Literal["binomial", "gaussian"]

# A sum of squares that projection reduces below this fraction is recomputed from the residuals,
# because subtracting the explained part would lose too many digits.
CANCELLATION_RATIO = 1e-6
# A narrow X is widened only for a column with a larger variance. Below it, the rounding error of
# the subtraction is negligible beside the precision of the slab.
_MIN_VARIANCE_TO_WIDEN = 2.0**16


@dataclass(frozen=True)
class Point:
    """One grid point: a value of each hyperparameter.

    Parameters
    ----------
    logodds : float or ndarray of shape (p,)
        Natural logarithm of the prior odds of inclusion. It may be infinite.
    sa : float or ndarray of shape (p,), default 1
        Slab variance, or its ratio to `sigma` if the problem has `scaled_slab`.
    sigma : float, default 1
        Residual variance of the gaussian family.
    log_weight : float, default 0
        Log prior mass of this point, up to a constant.
    u_precision_scale : float or ndarray of shape (m,), default 1
        Positive factor that multiplies the problem's `u_precision`.
    """

    logodds: float | Floats
    sa: float | Floats = 1.0
    sigma: float = 1.0
    log_weight: float = 0.0
    u_precision_scale: float | Floats = 1.0


@dataclass(frozen=True)
class Settings:
    """What the solver estimates at each grid point, and when it stops.

    Parameters
    ----------
    optimize_eta : bool, default True
        Whether to optimise the parameters of the logistic bound.
    update_sa, update_sigma : bool, default False
        Whether to estimate `sa` or `sigma`. `update_sa` needs one `sa` for all variables.
    n0, sa0 : float, default 10 and 1
        The estimate of `sa` is shrunk towards `sa0` with weight `n0`.
    tol : float, default 1e-4
        Stop when no `alpha` changes by `tol` and the bound increases by less than 10 × `tol`.
    maxiter : int, default 10000
        Maximum number of iterations at each grid point.
    alternate : bool, default False
        Whether to update the variables in reverse order in every second iteration.
    unitless_sa : bool, default False
        Whether to make the estimate of `sa`, and the random starting values, independent of the
        units of y. In the gaussian family, those of varbvs are not.
    """

    optimize_eta: bool = True
    update_sa: bool = False
    update_sigma: bool = False
    n0: float = 10.0
    sa0: float = 1.0
    tol: float = 1e-4
    maxiter: int = 10_000
    alternate: bool = False
    unitless_sa: bool = False


@dataclass(frozen=True)
class Start:
    """Starting values for one grid point.

    Parameters
    ----------
    alpha, mu : ndarray of shape (p,), optional
        Inclusion probabilities, and means given inclusion. Random by default.
    eta : ndarray of shape (n,), optional
        Parameters of the logistic bound. 1 by default.
    """

    alpha: Floats | None = None
    mu: Floats | None = None
    eta: Floats | None = None


class Problem:
    """A regression with predictor offset + Zu + Xβ and a spike-and-slab prior on β.

    All values must be finite. Unlike `spike_slab`, this class does not check that.

    Parameters
    ----------
    X : ndarray or SciPy sparse matrix, shape (n, p)
        Candidate variables, of any real dtype.
    y : ndarray, shape (n,)
        Outcomes. They must be 0 or 1 for "binomial".
    Z : ndarray, shape (n, m)
        Columns that are always included, with a column of ones for an intercept. m may be 0.
    family : {"binomial", "gaussian"}
        Logistic or linear regression.
    u_mean, u_precision : float or ndarray of shape (m,), default 0
        Mean and precision of the normal prior of each uₖ. A precision of 0 is a flat prior.
    offset : float or ndarray of shape (n,), default 0
        Known part of the predictor.
    scaled_slab : bool, default False
        For "gaussian", whether the slab variance is `sa * sigma` instead of `sa`.
    scaled_flat : bool, default False
        For "gaussian", whether each flat prior has density 1/√sigma instead of 1, as in varbvs. The
        residual variance then has n degrees of freedom instead of n - m.
    names, covariate_names : sequence, optional
        Names of the columns of `X` and `Z`. Their indices by default.
    encoding : Encoding, optional
        How `spike_slab` converted its inputs to numbers, which `predict` repeats for new rows.

    Raises
    ------
    DataError
        If the columns of `Z` that have flat priors are linearly dependent.
    """

    def __init__(
        self,
        X: Matrix | Columns,
        y: Floats,
        Z: Floats,
        family: Family,
        *,
        u_mean: float | Floats = 0.0,
        u_precision: float | Floats = 0.0,
        offset: float | Floats = 0.0,
        scaled_slab: bool = False,
        scaled_flat: bool = False,
        names: Sequence[object] | None = None,
        covariate_names: Sequence[object] | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        X = X if isinstance(X, Columns) else store_columns(X)
        self.n, self.p, self.m = X.n, X.p, int(Z.shape[1])
        self.family, self.y, self.offset = family, np.array(y, float), offset
        self.u_mean = np.full(self.m, u_mean, float)
        self.u_precision = np.full(self.m, u_precision, float)
        self.flat = self.u_precision == 0
        self.scaled_slab = scaled_slab and family == "gaussian"
        self.scaled_flat = scaled_flat and family == "gaussian"
        self.names = range(self.p) if names is None else names
        self.covariate_names = range(self.m) if covariate_names is None else covariate_names
        self.Z = np.array(Z, float)
        self.ones = (self.Z == 1).all(axis=0)
        self.basis = factorize_covariates(self.Z)
        validate_full_rank(self.basis, self.flat, self.covariate_names)

        self.X, self.encoding = X, encoding or Encoding()
        # Column j of X is x̃ⱼ + x_loadings[j] @ basis.vectors, with x̃ⱼ from `columns`.
        self.columns = X
        self.x_loadings = np.zeros((self.p, len(self.basis.vectors)))
        self.x_loadings[:, 0] = X.center
        self._update_unit_moments()
        with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
            # Of each column of X, about its mean only if a flat intercept absorbs that.
            squares, cross = self.unit_moments
            self.mean_squares = np.maximum(squares / self.n - (cross[:, 0] / self.n) ** 2, 0)
            if not (self.flat & self.ones).any():
                self.mean_squares += (X.center + cross[:, 0] / self.n) ** 2
            self._orthogonalize_collinear_columns()

    def _update_unit_moments(self) -> None:
        (moments,) = self.columns.compute_sweep_moments([np.ones(self.n)], self.basis.vectors)
        self.unit_sweep_moments, self.unit_moments = moments, (moments.squares, moments.cross)

    def _orthogonalize_collinear_columns(self) -> None:
        """Store the residual of each column of X that the covariates explain almost entirely."""
        squares, cross = self.unit_moments
        center = self.X.center
        min_variance = (1e-12 * center) ** 2 if self.X.is_float64 else _MIN_VARIANCE_TO_WIDEN
        is_collinear = squares - (cross**2).sum(axis=1) / self.n < CANCELLATION_RATIO * squares
        indices = np.flatnonzero(is_collinear & (squares > self.n * min_variance))
        if len(indices):
            loadings = cross[indices] / self.n
            residuals = self.get_columns(indices) - loadings @ self.basis.vectors
            self.columns = self.X.replace_columns(indices, residuals)
            self.x_loadings[indices] += loadings
            self._update_unit_moments()

    def select_rows(self, rows: Matrix) -> "Problem":
        """Return the same regression for the observations at the indices `rows`."""
        return Problem(
            self.X.select_rows(rows),
            self.y[rows],
            self.Z[rows],
            self.family,
            u_mean=self.u_mean,
            u_precision=self.u_precision,
            offset=np.broadcast_to(self.offset, self.n)[rows],
            scaled_slab=self.scaled_slab,
            scaled_flat=self.scaled_flat,
            names=self.names,
            covariate_names=self.covariate_names,
        )

    def multiply_columns(self, beta: Floats) -> Floats:
        """Return X̃β, where X̃ is the stored, centred X."""
        return self.columns.multiply(beta)

    def get_columns(self, indices: Matrix) -> Floats:
        """Return the columns of X̃ at `indices`, as rows."""
        return self.columns.extract(indices)

    def compute_moments(self, d: Floats, rows: Floats) -> tuple[Floats, Floats]:
        """Return x̃ⱼᵀDx̃ⱼ, and x̃ⱼᵀDw for each row w of `rows`, for every j, with D = diag(`d`)."""
        return self.columns.compute_moments(d, rows)

    def get_slab_variance(self, point: Point) -> float | Floats:
        """Return the prior variance of an included coefficient at `point`."""
        return point.sa * point.sigma if self.scaled_slab else point.sa
