"""The values that replace the missing entries of each column of X."""

from typing import Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.selection.kernels import Floats, Matrix

Imputation = str | Floats  # the name of a statistic, or a value for each column
_STATISTICS = ("mean", "median", "mode")


def read_imputation(impute: Any, column_count: int) -> Imputation | None:
    """Return the validated argument `impute`."""
    if impute is None or (isinstance(impute, str) and impute in _STATISTICS):
        return impute
    try:
        values = np.broadcast_to(np.asarray(impute), column_count)
        if values.dtype.kind in "iuf" and np.isfinite(values).all():
            return values.astype(float)
    except ValueError:
        pass
    raise UsageError(
        '`impute` must be "mean", "median", "mode", a finite number or one for each of the '
        f"{column_count} columns of X, not {impute!r}."
    )


def compute_fill_values(statistic: str, values: Floats, counts: Matrix) -> Floats:
    """Return `statistic` of each row of `values`, whose entries have the frequencies `counts`.

    NaN is ignored, and a row with nothing else gives 0. The mode is the smallest of any ties.
    """
    counts = np.where(np.isnan(values), 0, counts)
    values, totals = np.where(counts > 0, values, 0.0), counts.sum(axis=1)
    if statistic == "mean":
        return np.asarray((values * counts).sum(axis=1) / np.maximum(totals, 1))
    rows, order = np.arange(len(values)), values.argsort(axis=1)
    values = np.take_along_axis(values, order, axis=1)
    cumulative = np.take_along_axis(counts, order, axis=1).cumsum(axis=1)
    if statistic == "median":
        lower, upper = (
            values[rows, (cumulative > rank[:, None]).argmax(axis=1)]
            for rank in ((totals - 1) // 2, totals // 2)
        )
        return np.asarray((lower + upper) / 2)
    # Subtracting the count below each run of equal values leaves the running count within it.
    below = np.zeros_like(cumulative)
    below[:, 1:] = np.where(values[:, 1:] != values[:, :-1], cumulative[:, :-1], 0)
    return np.asarray(values[rows, (cumulative - np.maximum.accumulate(below, axis=1)).argmax(1)])
