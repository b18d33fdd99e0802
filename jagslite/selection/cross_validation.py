"""Cross-validated predictions: each row is predicted by a fit that did not use it."""

from numbers import Integral
from typing import Any

import numpy as np

from jagslite.errors import DataError
from jagslite.selection import inputs
from jagslite.selection.fitters import Fitter, fit_posterior
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.prediction import Kind, predict_rows
from jagslite.selection.problem import Problem


def predict_held_out_rows(problem: Problem, fitter: Fitter, folds: Any, kind: Kind) -> Floats:
    """Return the prediction of each row from a fit to the other `folds`."""
    labels, predictions = _assign_folds(problem, folds, fitter.options.seed), np.empty(problem.n)
    offset = np.broadcast_to(problem.offset, problem.n)
    for fold in range(labels.max() + 1):
        training, held_out = np.flatnonzero(labels != fold), np.flatnonzero(labels == fold)
        try:
            if np.ptp(problem.y[training]) == 0:
                raise DataError("Every y is the same.")
            posterior = fit_posterior(fitter.select_rows(training), problem.select_rows(training))
        except DataError as error:
            raise DataError(
                f"The data cannot be fitted without the fold of row {held_out[0]}: {error}"
            ) from None
        X, Z = problem.X.select_rows(held_out), problem.Z[held_out]
        predictions[held_out] = predict_rows(
            posterior, problem.family, X, Z, offset[held_out], kind
        )
    return predictions


def _assign_folds(problem: Problem, folds: Any, seed: int) -> Matrix:
    """Return each row's fold, from 0. Random folds have equal shares of a binary outcome."""
    n = problem.n
    if isinstance(folds, Integral):
        inputs.require_argument(
            2 <= int(folds) <= n, f"`folds` must be from 2 to {n}, not {folds}."
        )
        order = np.random.default_rng(seed).permutation(n)
        if problem.family == "binomial":
            order = order[np.argsort(problem.y[order], kind="stable")]
        return np.argsort(order) % int(folds)
    inputs.require_argument(
        np.shape(folds) == (n,), f"`folds` must be an integer, or a label for each of {n} rows."
    )
    labels = np.unique(np.asarray(folds).astype(str), return_inverse=True)[1]
    inputs.require_argument(labels.any(), "`folds` must have at least two different labels.")
    return labels
