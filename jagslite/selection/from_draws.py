"""Credible sets from the draws of a `Fit`."""

from typing import Any

import numpy as np

from jagslite.errors import DataError, UsageError
from jagslite.results.credible_sets import (
    CredibleSet,
    IndicatorDraws,
    find_credible_sets,
    order_credible_sets,
)
from jagslite.results.fit import Fit
from jagslite.selection import inputs
from jagslite.selection.kernels import Floats
from jagslite.selection.tables import read_imputed_columns


def credible_sets(
    fit: Fit, name: str, X: Any = None, level: float = 0.95, weak: bool = False
) -> list[CredibleSet]:
    """Return, for each signal in the draws of indicators, the set that contains its true variable.

    Parameters
    ----------
    fit : Fit
        The result of `jagslite.sample`, with any sampler.
    name : str
        The monitored indicators, or coefficients that are exactly 0 when they are excluded.
    X : array_like of shape (n, p) or path-like, optional
        The variables, in any form that `spike_slab` takes and with any missing entries. Their
        correlations show which can replace each other. Without `X`, only the draws show that, so a
        variable with a very small share may be left out.
    level : float, default 0.95
        Probability with which a set contains a variable that is included.
    weak : bool, default False
        Whether to include signals whose probability of being real is between 0.5 and `level`.

    Returns
    -------
    list of CredibleSet
        Weak signals are last. `variables` counts the elements of `name` from 0.

    Raises
    ------
    DataError
        If `X` is not numeric, or does not have one column for each element of `name`.
    UsageError
        If `name` was not monitored or is never 0, or another argument is invalid.
    """
    inputs.require_argument(isinstance(fit, Fit), f"`fit` must be a Fit, not {type(fit).__name__}.")
    inputs.require_between(level, "level", 0, 1)
    trace = fit.get_trace(name)
    values = trace.values.reshape(fit.chains * fit.draws, -1)
    draws, variables = np.nonzero(np.abs(values) > 0)
    p = values.shape[1]
    if len(draws) == values.size and (values != 1).any():
        raise UsageError(f"`{name}` is never 0, so it does not say which variables are included.")
    pip = np.bincount(variables, minlength=p) / len(values)
    indicators = IndicatorDraws(len(values), draws, variables, pip)
    names = fit.format_element_names(trace, np.arange(p))
    if X is None:
        return order_credible_sets(find_credible_sets(indicators, names, level), level, weak)

    columns, column_names = read_imputed_columns(X)
    if columns.p != p:
        raise DataError(f"X has {columns.p} columns, but `{name}` has {p} elements.")
    squares, sums = columns.compute_moments(np.ones(columns.n), np.ones((1, columns.n)))
    squares = squares - sums[:, 0] ** 2 / columns.n
    scale = np.where(squares > 0, squares, np.inf) ** -0.5

    def compute_correlations(j: int) -> Floats:
        column = columns.extract(np.array([j]))
        products = columns.multiply_transposed(column - column.mean())[:, 0]
        return np.asarray(products * scale * scale[j])

    sets = find_credible_sets(indicators, column_names or names, level, compute_correlations)
    return order_credible_sets(sets, level, weak)
