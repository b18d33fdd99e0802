"""Predictions for the fitted rows or for new rows."""

from typing import Literal

import numpy as np

from jagslite.selection import inputs
from jagslite.selection.intervals import compute_probability
from jagslite.selection.kernels import Floats
from jagslite.selection.posterior import Posterior
from jagslite.selection.problem import Family, Problem
from jagslite.selection.storage import Columns

Kind = Literal["link", "response", "class"]

_BLOCK_ENTRY_COUNT = 2**20


def validate_kind(problem: Problem, kind: Kind) -> None:
    """Raise `UsageError` unless `kind` applies to the family of `problem`."""
    kinds = ("link", "response", "class") if problem.family == "binomial" else ("link", "response")
    inputs.require_argument(kind in kinds, f"`kind` must be one of {kinds}, not {kind!r}.")


def predict_rows(
    posterior: Posterior, family: Family, X: Columns, Z: Floats, offset: float | Floats, kind: Kind
) -> Floats:
    """Return predictions for the rows `X` and `Z`, where `Z` has any column of ones."""
    link = offset + X.compute_predictors(posterior.beta[:, None])[:, 0]
    if kind == "link" or family == "gaussian":
        return np.asarray(link + Z @ posterior.beta_cov)
    weights, u, variables, differences = posterior.build_ensemble()
    links = link[:, None] + Z @ u
    block_size = 1 + _BLOCK_ENTRY_COUNT // X.n
    for first in range(0, len(variables), block_size):
        block = variables[first : first + block_size]
        links += (X.extract(block).T + X.center[block]) @ differences[first : first + block_size]
    probabilities: Floats = compute_probability(links) @ weights
    return (probabilities > 0.5).astype(float) if kind == "class" else probabilities
