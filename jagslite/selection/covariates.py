"""An orthogonal basis for the covariates Z, so that the solver never forms ZᵀZ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jagslite.errors import DataError
from jagslite.selection.kernels import Floats, Matrix

_INPUT_ROUNDING = 1e-14  # bound on the relative rounding error of an entry of Z


class CovariateBasis(NamedTuple):
    """The factorisation `Z[:, order] = vectors.T @ loadings`.

    The k rows of `vectors` are orthogonal with squared norm n. The first is all ones, even if Z has
    no intercept. `order` puts the intercept first, so that later QR factorisations of `loadings`
    eliminate the column means without cancellation.
    """

    vectors: Floats
    loadings: Floats
    order: Matrix


def factorize_covariates(Z: Floats) -> CovariateBasis:
    """Return the basis given by a QR factorisation of a column of ones and the centred `Z`."""
    intercept = np.flatnonzero((Z == 1).all(axis=0))[:1]
    others = np.setdiff1d(np.arange(Z.shape[1]), intercept)
    means = Z[:, others].mean(axis=0)
    Q, R = np.linalg.qr(np.column_stack([np.ones(len(Z)), Z[:, others] - means]))
    vectors, loadings = np.ascontiguousarray(Q.T * R[0, 0]), R / R[0, 0]
    vectors[0] = 1
    loadings[0, 1:] += means
    return CovariateBasis(vectors, loadings[:, 1 - len(intercept) :], np.append(intercept, others))


@np.errstate(all="ignore")
def validate_full_rank(basis: CovariateBasis, is_flat: Matrix, names: Sequence[object]) -> None:
    """Raise `DataError` if the covariates with flat priors are linearly dependent.

    The posterior is then improper. Each column is scaled by its rounding error, so a covariate is
    dependent if errors of that size could make it a combination of the preceding ones.
    """
    loadings, row_count = basis.loadings[:, is_flat[basis.order]], basis.vectors.shape[1]
    rounding_error = _INPUT_ROUNDING * np.linalg.norm(loadings, axis=0)
    rounding_error += row_count * np.finfo(float).eps * np.linalg.norm(loadings[1:], axis=0)
    R = np.zeros((loadings.shape[1],) * 2)
    R[: len(loadings)] = np.linalg.qr(np.nan_to_num(loadings / rounding_error), mode="r")
    np.fill_diagonal(R, np.copysign(np.maximum(np.abs(np.diag(R)), 0.5), np.diag(R)))
    is_dependent = np.linalg.norm(np.linalg.inv(R), axis=0) >= 1
    if is_dependent.any():
        name = names[basis.order[is_flat[basis.order]][is_dependent.argmax()]]
        raise DataError(
            f"Z is singular: covariate `{name}` is, to within rounding error, constant or a linear "
            "combination of the intercept and the preceding covariates.",
            fix="Remove it, or centre a variable before taking its powers. Z needs no column of "
            "ones, and one dummy fewer than a factor has levels.",
        )
