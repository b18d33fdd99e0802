"""The table of posterior summaries."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jagslite.errors import UsageError
from jagslite.results.diagnostics import (
    Diagnostics,
    compute_diagnostics,
    compute_mean_ess,
    compute_rhat_from_moments,
    compute_sorted_quantiles,
)
from jagslite.results.display_order import MAX_PRINTED_ROWS, MAX_SMALL_SIZE
from jagslite.results.draws import Draws, Names, convert_to_name_list
from jagslite.results.trace import Floats, Indices, Trace

_ABRIDGED_ROW_COUNT = 5


class _Statistics(NamedTuple):
    """The validated arguments that choose the columns of a summary."""

    quantiles: Sequence[float]
    hdi: float | None
    thresholds: list[float]

    @classmethod
    def from_arguments(cls, quantiles: Any, hdi: Any, threshold: Any) -> "_Statistics":
        is_list = np.ndim(quantiles) == 1
        if not is_list or not all(isinstance(p, Real) and 0 <= float(p) <= 1 for p in quantiles):
            message = f"`quantiles` must be a list of numbers from 0 to 1, not {quantiles!r}"
            raise UsageError(message)
        if hdi is not None and not (isinstance(hdi, Real) and 0 < float(hdi) < 1):
            raise UsageError(f"`hdi` must be a probability between 0 and 1, not {hdi!r}")
        values = [] if threshold is None else np.atleast_1d(np.array(threshold, object)).tolist()
        if not all(isinstance(x, Real) and not isinstance(x, bool) and x == x for x in values):
            raise UsageError(
                f"`threshold` must be a number or a list of numbers, not {threshold!r}"
            )
        probability = None if hdi is None else float(hdi)
        return cls(quantiles, probability, list(dict.fromkeys(map(float, values))))

    @property
    def column_names(self) -> list[str]:
        names = ["mean", "sd", *(f"{100 * p:g}%" for p in self.quantiles)]
        names += ["hdi_lower", "hdi_upper"] if self.hdi else []
        names += [f"P(>{repr(x).removesuffix('.0')})" for x in self.thresholds]
        return [*names, "mcse", *Diagnostics._fields]

    def compute_rows(self, draws: Floats) -> Floats:
        """Return a row of `column_names` for each element of `draws`, (element, chain, draw)."""
        ordered = np.sort(draws.reshape(len(draws), -1))
        with np.errstate(all="ignore"):
            is_constant = ordered[:, 0] == ordered[:, -1]
            mean = np.where(is_constant, ordered[:, 0], ordered.mean(axis=1))
            sd = np.sqrt(((ordered - mean[:, None]) ** 2).sum(axis=1) / (ordered.shape[1] - 1))
            columns = [*compute_sorted_quantiles(ordered, self.quantiles)]
            if self.hdi:
                from arviz_stats.base import array_stats  # takes a second to import

                columns += [*array_stats.hdi(ordered, self.hdi, method="nearest").T]
            columns += [(ordered > threshold).mean(axis=1) for threshold in self.thresholds]
            columns = [np.where(np.isnan(ordered[:, -1]), np.nan, column) for column in columns]
            mcse = sd / np.sqrt(compute_mean_ess(draws))
        return np.column_stack([mean, sd, *columns, mcse, *compute_diagnostics(draws)])


def build_summary(
    fit: Draws,
    names: Names,
    quantiles: Sequence[float],
    limit: int | None = None,
    *,
    hdi: float | None = None,
    threshold: float | Sequence[float] | None = None,
) -> pd.DataFrame:
    """Return the table of posterior summaries that `Fit.summary` shows.

    Parameters
    ----------
    fit : Draws
        The draws to summarise.
    names : str, iterable of str or None
        Monitors or parts of them. None selects all.
    quantiles : sequence of float
        Probabilities of the quantile columns.
    limit : int, optional
        Maximum number of rows. Without `names`, those of top-level parameters are then first.
    hdi, threshold
        As in `Fit.summary`.

    Returns
    -------
    pandas.DataFrame
        One row per defined element, with columns `mean`, `sd`, the quantiles, `mcse`, `ess_bulk`,
        `ess_tail` and `r_hat`, preceded by `label` if any element has category labels.

    Raises
    ------
    UsageError
        If a name was not monitored, or another argument is invalid.
    """
    statistics = _Statistics.from_arguments(quantiles, hdi, threshold)
    columns = statistics.column_names
    rows = [np.empty((0, len(columns)))]
    index: list[str] = []
    labels: list[str] = []
    if names is None:
        names = [*fit.traces, *fit.moments] if limit is None else fit.order_names()
    for name in convert_to_name_list(names):
        remaining_count = None if limit is None else limit - len(index)
        if name in fit.moments and name not in fit.traces:
            trace = Trace.from_array(fit.moments[name].mean[:, None], name)
            element_indices = trace.defined_indices[:remaining_count]
            rows.append(_compute_moment_rows(fit, name, len(columns))[element_indices])
        else:
            trace = fit.get_trace(name)
            element_indices = trace.defined_indices[:remaining_count]
            rows += trace.map_blocks(statistics.compute_rows, element_indices)
        index += trace.format_element_names(element_indices)
        labels += _format_labels(fit, trace, element_indices)
    table = pd.DataFrame(np.concatenate(rows), index=index, columns=columns)
    if any(labels):
        table.insert(0, "label", labels)
    return table[~table.index.duplicated()]


def format_abridged_summary(fit: Draws, quantiles: Sequence[float]) -> str:
    """Return the summary in display order, computing only the first rows of large monitors."""
    counts, remaining_count = fit.count_elements(), MAX_PRINTED_ROWS
    tables, notes = [], []
    for name in fit.order_names():
        is_abridged = counts[name] > max(remaining_count, MAX_SMALL_SIZE)
        row_count = _ABRIDGED_ROW_COUNT if is_abridged else counts[name]
        tables.append(build_summary(fit, name, quantiles, row_count))
        remaining_count -= row_count
        if is_abridged:
            notes.append(
                f"{name}: the first {row_count} of {counts[name]:,} elements; "
                f'summary("{name}") gives them all.'
            )
    table = pd.concat(tables or [build_summary(fit, None, quantiles)])
    if "label" in table:
        table.insert(0, "label", table.pop("label").fillna(""))
    return "\n".join([format_summary_text(table[~table.index.duplicated()]), *notes])


def format_summary_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return the summary `table` with each number formatted to its significant digits."""
    styles = {"mcse": ".2g", "ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
    # Enough digits to show the spread of a node whose mean is far from zero.
    with np.errstate(all="ignore"):
        required_digits = np.log10(np.abs(table["mean"].to_numpy()) / table["sd"].to_numpy()) + 3
    digits = np.clip(np.nan_to_num(required_digits, posinf=6), 4, 12).astype(int)
    general_formats = [f".{count}g" for count in digits.tolist()]
    text = table.copy()
    for column in table.columns.difference(["label"]):
        style = styles.get(column, ".4g" if column == "sd" else None)
        text[column] = [
            "" if math.isnan(value) else format(value, style or general_format)
            for value, general_format in zip(table[column].tolist(), general_formats, strict=True)
        ]
    return text


def format_summary_text(table: pd.DataFrame) -> str:
    """Return the summary `table` in aligned columns, far faster than pandas for many rows."""
    names = ["", *table.index.tolist()]
    width = max(map(len, names))
    columns = [[name.ljust(width) for name in names]]
    for heading, column in format_summary_cells(table).items():
        cells = [str(heading), *column.tolist()]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) for cell in cells])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))


def _compute_moment_rows(fit: Draws, name: str, width: int) -> Floats:
    """Return rows with only the mean, sd and R-hat, from the running moments of `name`."""
    mean = fit.mean(name).ravel()
    rows = np.full((len(mean), width), np.nan)
    rows[:, 0], rows[:, 1] = mean, fit.sd(name).ravel()
    rows[:, -1] = compute_rhat_from_moments(*fit.moments[name], fit.draws).ravel()
    return rows


def _format_labels(fit: Draws, trace: Trace, element_indices: Indices) -> list[str]:
    labels = fit.labels.get(trace.name, ())
    return (
        trace.format_subscripts(element_indices, labels)
        if any(labels)
        else [""] * len(element_indices)
    )
