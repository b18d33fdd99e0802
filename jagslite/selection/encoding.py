"""How the inputs of a fit became numbers, so that new rows can be converted in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jagslite.errors import DataError

Covariates = list[tuple[object, list[str] | None]]  # each column's name, and its categories


@dataclass(frozen=True)
class Encoding:
    """The conversions that `spike_slab` applied. The fields are plain lists, as JSON stores them.

    Attributes
    ----------
    fill_values : list of float, optional
        What replaces a missing entry, in each column of X.
    alleles : list of str, optional
        For a PLINK file, the counted and the other allele of each variant, joined by a space.
    covariates : list of (name, list of str or None)
        Each column of Z with its categories, the reference first. Empty if none is categorical.
    """

    fill_values: list[float] | None = None
    alleles: list[str] | None = None
    covariates: Covariates = field(default_factory=list)


def find_categories(Z: Any) -> Covariates:
    """Return the `covariates` of an `Encoding` for the pandas data frame `Z`.

    Text is sorted, and a categorical column keeps the order of the categories that occur.
    """
    import pandas as pd

    covariates: Covariates = []
    for name, column in Z.items():
        categories = None
        if isinstance(column.dtype, pd.CategoricalDtype):
            categories = _format_values(column.cat.remove_unused_categories().cat.categories)
        elif pd.api.types.infer_dtype(column) == "string":
            categories = sorted(column.dropna().unique())
        if categories is not None and len(categories) > max(len(Z) // 2, 2):
            raise DataError(
                f"Column `{name}` of Z has {len(categories)} categories in {len(Z)} rows.",
                fix="Remove it if it is an identifier, or convert it if it contains numbers.",
            )
        covariates.append((name, None if categories is None else list(map(str, categories))))
    return covariates if any(categories is not None for _, categories in covariates) else []


def expand_categories(Z: Any, covariates: Covariates) -> Any:
    """Return the data frame `Z` with an indicator `name[category]` for each later category."""
    import pandas as pd

    parts = [Z.iloc[:, :0]]
    for index, (name, categories) in enumerate(covariates):
        column = Z.iloc[:, index]
        if categories is None:
            parts.append(column.rename(name))
            continue
        if (is_missing := column.isna().to_numpy()).any():
            raise DataError(
                f"Z has a missing value in row {is_missing.argmax()} of column `{name}` (counting "
                "from 0).",
                fix="Remove that row, or give it a category of its own.",
            )
        values = np.array(_format_values(column))
        if (is_unknown := ~np.isin(values, categories)).any():
            raise DataError(
                f"Column `{name}` of Z has the category `{values[is_unknown][0]}`, which the fit "
                f"did not have. It had {', '.join(f'`{category}`' for category in categories)}."
            )
        indicators = {f"{name}[{category}]": values == category for category in categories[1:]}
        parts.append(pd.DataFrame(indicators, Z.index))
    return pd.concat(parts, axis=1)


def _format_values(values: Sequence[object]) -> list[str]:
    """Return each of `values` as text, in which 2.0 and 2 are the same."""
    return [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in values]
