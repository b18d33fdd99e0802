"""Matching of a data frame's columns to the variables and covariates of a model."""

from typing import Any

import numpy as np

from jagslite.data import Dataset
from jagslite.errors import UsageError
from jagslite.selection import inputs
from jagslite.selection.kernels import Floats
from jagslite.selection.problem import Problem


def select_model_columns(problem: Problem, data: Dataset, X: Any, Z: Any) -> tuple[Any, Any]:
    """Return new rows `X` and `Z` without their names, in the order of the model's columns.

    Columns are matched by their names in the fitted `data`, or by position if they had none. If `Z`
    is None, the data frame `X` may have the covariates too.
    """
    inputs.require_same_rows(X=X, Z=Z)
    covariate_count = int((~problem.ones).sum())
    X, Z = _convert_to_frame(X, "X", problem.p), _convert_to_frame(Z, "Z", covariate_count)
    variable_names, covariate_names = _find_column_names(problem, data)
    if hasattr(X, "iloc"):
        if Z is None and covariate_names and set(covariate_names) <= set(X.columns):
            Z = X
        variable_names = variable_names or _get_matrix_names(problem, data)
        X = inputs.read_new_columns(X, "X", variable_names or range(problem.p))
    if hasattr(Z, "iloc"):
        has_names = set(covariate_names) & set(Z.columns)
        Z = inputs.read_new_columns(
            Z, "Z", covariate_names if has_names else range(covariate_count)
        )
    return X, Z


def _convert_to_frame(value: Any, label: str, column_count: int) -> Any:
    """Return a table as a data frame whose names are text, as in a `Dataset`; or else `value`."""
    value = inputs.convert_to_pandas(value, label)
    if not hasattr(value, "iloc"):
        return value
    if value.ndim == 1:
        value = value.to_frame() if column_count == 1 else value.to_frame().T
    return value.rename(columns=str)


def _find_column_names(problem: Problem, data: Dataset) -> tuple[list[str], list[str]]:
    """Return the names in `data` of all the variables, and of all the covariates, or none.

    Columns are compared by their inner product with a fixed random vector.
    """
    probe = np.random.default_rng(0).standard_normal(problem.n)
    names_by_key: dict[float, list[str]] = {}
    for name, values in data.values.items():
        names = [name] if values.ndim == 1 else data.column_names.get(name, ())
        if names and len(values) == problem.n:
            keys = np.atleast_1d(probe @ values).astype(np.float32).tolist()
            for key, column_name in zip(keys, names, strict=True):
                names_by_key.setdefault(key, []).append(column_name)

    def match_products(products: Floats) -> list[str]:
        matches = [names_by_key.get(key, []) for key in products.astype(np.float32).tolist()]
        if not all(matches):
            return []
        return [equal.pop(0) if len(equal) > 1 else equal[0] for equal in matches]

    products = problem.X.multiply_transposed(probe[None])[:, 0] + problem.X.center * probe.sum()
    return match_products(products), match_products(probe @ problem.Z[:, ~problem.ones])


def _get_matrix_names(problem: Problem, data: Dataset) -> list[str]:
    """Return the column names of a matrix of variables whose rows are not those of `problem`.

    They differ if a response is missing, or counts several trials.
    """
    for name, names in data.column_names.items():
        if len(names) == problem.p:
            if len(data.values[name]) == problem.n:
                raise UsageError(
                    f"The model transforms `{name}`, so its columns are not the fitted variables.",
                    fix="Pass an array of the transformed values.",
                )
            return list(names)
    return []
