"""The tables of a selection, as pandas data frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.results.credible_sets import CredibleSet
from jagslite.selection.intervals import compute_grid_interval, compute_mixture_quantile
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.posterior import Posterior
from jagslite.selection.problem import Problem

if TYPE_CHECKING:
    import pandas as pd

_MAX_LISTED_MEMBERS = 50  # of a set that reaches its level
_BLOCK_SIZE = 4096  # of variables whose mixtures are in memory together


def build_index(names: Sequence[object], rows: Matrix) -> pd.Index[Any]:
    """Return the index of a table of the variables at `rows`."""
    import pandas as pd

    index: pd.Index[Any] = pd.Index([names[j] for j in rows], name="variable", tupleize_cols=False)
    return index


def compute_tails(level: float) -> list[float]:
    """Return the probabilities of the limits of an equal-tailed interval."""
    return [(1 - level) / 2, (1 + level) / 2]


def compute_intervals(
    posterior: Posterior, rows: Matrix, level: float, conditional: bool
) -> dict[str, Floats]:
    """Return the lower and the upper limits for the variables at `rows`, by column label."""
    tails, limits = compute_tails(level), np.empty((2, len(rows)))
    for first in range(0, len(rows), _BLOCK_SIZE):
        block = slice(first, first + _BLOCK_SIZE)
        weights, probabilities, mean, sd = posterior.build_mixture(rows[block])
        limits[:, block] = [
            compute_mixture_quantile(tail, weights if conditional else probabilities, mean, sd)
            for tail in tails
        ]
    suffix = " if included" if conditional else ""
    return {f"{100 * tail:g}%{suffix}": limit for tail, limit in zip(tails, limits, strict=True)}


def summarize_draws(draws: Floats, names: Sequence[object], level: float) -> pd.DataFrame:
    """Return the `mean`, and the `lower` and `upper` limits, of each column of `draws`."""
    import pandas as pd

    lower, upper = np.quantile(draws, compute_tails(level), axis=0)
    index = build_index(names, np.arange(len(names))).rename(None)
    return pd.DataFrame({"mean": draws.mean(axis=0), "lower": lower, "upper": upper}, index)


def build_summary(
    posterior: Posterior, names: Sequence[object], sets: list[CredibleSet], level: float, top: int
) -> pd.DataFrame:
    """Return the table of `Selection.summary`. The weak `sets` must be last."""
    import pandas as pd

    pip, strong_count = posterior.pip, sum(each.coverage >= level for each in sets)
    members = [
        (int(j), number, len(each.variables), share, each.coverage)
        for number, each in enumerate(sets[: strong_count + top], 1)
        for j, share in zip(
            each.variables[: max(top, _MAX_LISTED_MEMBERS) if number <= strong_count else top],
            each.shares,
            strict=False,
        )
    ]
    listed = {member[0] for member in members}
    top_indices = np.argsort(-pip, kind="stable")[: max(top, int((pip > 0.5).sum()))]
    others = [(int(j), None, None, np.nan, np.nan) for j in top_indices if j not in listed]
    columns = ["row", "signal", "set_size", "share", "coverage"]
    table = pd.DataFrame([*members, *others], columns=columns)
    rows = table.pop("row").to_numpy(int)
    return (
        table.astype({"signal": "Int64", "set_size": "Int64"})
        .assign(
            pip=pip[rows],
            beta=posterior.beta[rows],
            **compute_intervals(posterior, rows, level, True),
        )
        .set_index(build_index(names, rows))
    )


def summarize_hyperparameters(posterior: Posterior, problem: Problem, level: float) -> pd.DataFrame:
    """Return the mean and the shortest interval of each finite, scalar hyperparameter."""
    import pandas as pd

    points, weights = posterior.get_points()
    fields = {"log10odds": "logodds", "sa": "sa", "sigma": "sigma"}
    intervals = {}
    for name, field in list(fields.items())[: 3 if problem.family == "gaussian" else 2]:
        if all(np.ndim(getattr(point, field)) == 0 for point in points):
            values = np.array([getattr(point, field) for point in points], float)
            if np.isfinite(values).all():
                scale = np.log(10) if name == "log10odds" else 1
                intervals[name] = compute_grid_interval(values / scale, weights, level)
    return pd.DataFrame.from_dict(intervals, orient="index", columns=["mean", "lower", "upper"])
