"""Bayesian p-values (Gelman, Meng and Stern, 1996).

For each posterior draw θ, with E = E(y | θ) and a replicate y*, a statistic T gives

    p = Pr(T(y*, E) > T(y, E)) + Pr(T(y*, E) = T(y, E)) / 2.

Freeman-Tukey is T = Σ (√y - √E)². Chi-square is T = Σ (y - E)² / V, where V = E for counts, and is
otherwise the variance of y given θ, averaged over the draws.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from jagslite.errors import UsageError, format_suggestion
from jagslite.results.diagnostics import compute_mean_ess
from jagslite.results.replicates import Replicates, Response
from jagslite.results.trace import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jagslite.results.run_protocols import Run

Statistic: TypeAlias = str | Callable[..., Any] | None
_MIN_EXPECTED_COUNT = 1e-4  # in a denominator
_DECILE_COUNT = 10
_MIN_DRAWS_FOR_ESS = 8  # per chain
_TITLES = {"freeman_tukey": "Freeman-Tukey", "chi_square": "chi-square"}
_SUMMARIES: dict[str, Callable[[Floats], Floats]] = {
    "mean": lambda y: y.mean(axis=1),
    "sd": lambda y: y.std(axis=1),
    "min": lambda y: y.min(axis=1),
    "max": lambda y: y.max(axis=1),
    "zero_count": lambda y: (y == 0).sum(axis=1, dtype=float),
}


@dataclass(frozen=True, repr=False, eq=False)
class PredictiveCheck:
    """A comparison of the data with replicates, as `Fit.check_predictive` returns it.

    Attributes
    ----------
    statistic : str
        The name of the statistic.
    subject : str
        What it was computed from, such as "y, totalled by site".
    p_value, mcse : float
        The probability that a replicate's statistic exceeds that of the data, with ties counted as
        half, and its Monte Carlo standard error. A value near 0 or 1 shows misfit.
    observed, replicated : ndarray
        The statistic of the data and of a replicate, for each draw that was used.
    redrawn : tuple of str
        The latent variables that each replicate drew again.
    groups : pandas.DataFrame or None
        For Freeman-Tukey and chi-square with `group_by`, a row for each group: the means of its
        `observed` and `replicated` terms of the statistic, and its own `p_value`.
    """

    statistic: str
    subject: str
    p_value: float
    mcse: float
    observed: Floats
    replicated: Floats
    redrawn: tuple[str, ...]
    groups: pd.DataFrame | None

    def __repr__(self) -> str:
        redrawn = f", with {', '.join(self.redrawn)} redrawn" if self.redrawn else ""
        return (
            f"Bayesian p-value {self.p_value:.3f} (MCSE {self.mcse:.3f}): "
            f"{self.statistic} of {self.subject}{redrawn}"
        )

    def plot(self, path: str | PathLike[str] | None = None, *, axes: Any = None) -> Figure:
        """Plot the statistic of the replicates against that of the data.

        Parameters
        ----------
        path : str or path-like, optional
            An image file to write, in the format of its suffix. By default, pyplot gets the figure.
        axes : matplotlib.axes.Axes, optional
            Where to plot.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from jagslite.results.plotting.figures import render_plot
        from jagslite.results.plotting.predictive_plots import plot_check_result

        return render_plot(lambda canvas: plot_check_result(canvas, self), path, axes)


def check_predictive(
    run: Run, statistic: Statistic, group_by: str | None, names: list[str] | None, resample: Any
) -> PredictiveCheck:
    """Return the check that `Fit.check_predictive` documents."""
    if statistic is not None and not callable(statistic):
        statistic = _normalize_statistic_name(statistic)
    is_discrepancy = statistic is None or (isinstance(statistic, str) and statistic in _TITLES)
    with_expected = _takes_expected(statistic) if callable(statistic) else is_discrepancy
    replicates = run.simulate_replicates(names, group_by, resample, with_expected)
    responses = [response.sum_by(response.group_indices) for response in replicates.responses]
    subject = ", ".join(response.name for response in responses)
    groups = None
    if group_by is not None:
        subject += f", totalled by {group_by}"
    elif is_discrepancy:
        # A discrepancy of single binary values depends on little but their mean.
        responses = [x.sum_by(x.unit_indices) if x.is_binary else x for x in responses]
        pairs = zip(responses, replicates.responses, strict=True)
        if any(new.mask.sum() < old.mask.sum() for new, old in pairs):
            subject += ", totalled by unit"
        elif statistic is None and any(x.is_binary for x in responses):
            responses = [_sum_by_decile(x) if x.is_binary else x for x in responses]
            subject += ", totalled by decile of the expected value"
    if group_by is not None and all((x.replicated == x.observed).all() for x in responses):
        raise UsageError(
            f"every replicate equals the data for {subject}, so there is nothing to compare",
            fix="Choose a `group_by` whose totals the model does not fix, or none.",
        )
    if is_discrepancy:
        # On totals of binary values, Freeman-Tukey is dominated by the zeros and has little power.
        is_count = all(x.is_count and not x.is_binary for x in replicates.responses)
        name = str(statistic or ("freeman_tukey" if is_count else "chi_square"))
        terms = [_compute_discrepancy_terms(name, response) for response in responses]
        observed, replicated = np.sum([[x.sum(axis=1) for x in pair] for pair in terms], axis=0)
        title = _TITLES[name]
        if group_by is not None:
            groups = _tabulate_groups(replicates, responses, terms).rename_axis(group_by)
    elif len(responses) > 1:
        raise UsageError(
            f"this statistic takes one observed variable, not several: {subject}",
            fix=f"Choose one, as in `names={responses[0].name!r}`.",
        )
    elif callable(statistic):
        title = getattr(statistic, "__name__", "statistic").replace("<lambda>", "statistic")
        observed, replicated = _apply_function(statistic, responses[0])
    else:
        title = str(statistic)
        observed, replicated = map(
            _SUMMARIES[title], (responses[0].observed, responses[0].replicated)
        )
    observed = np.broadcast_to(observed, replicated.shape).copy()
    if np.isnan(observed).any() or np.isnan(replicated).any():
        raise UsageError(f"the {title} of {subject} is NaN for the data or for a replicate")
    exceedances = _compute_exceedances(observed, replicated)
    mcse = _estimate_mcse(exceedances.reshape(replicates.chain_count, -1))
    p_value, redrawn = float(exceedances.mean()), replicates.redrawn_names
    return PredictiveCheck(title, subject, p_value, mcse, observed, replicated, redrawn, groups)


def _sum_by_decile(response: Response) -> Response:
    """Return the totals of `response` within the deciles of each draw's expected values.

    Deciles of the posterior means would depend on the data, which biases the p-value.
    """
    expected = response.expected
    assert expected is not None
    classes = np.repeat(np.arange(len(expected)) * _DECILE_COUNT, expected.shape[1])
    for limits in np.quantile(expected, np.arange(1, _DECILE_COUNT) / _DECILE_COUNT, axis=1):
        classes += (expected > limits[:, None]).ravel()

    def sum_classes(values: Floats) -> Floats:
        weights = np.broadcast_to(values, expected.shape).ravel()
        totals = np.bincount(classes, weights, len(expected) * _DECILE_COUNT)
        return np.asarray(totals, float).reshape(-1, _DECILE_COUNT)

    return response._replace(
        mask=np.ones(_DECILE_COUNT, bool),
        observed=sum_classes(response.observed),
        replicated=sum_classes(response.replicated),
        expected=sum_classes(expected),
        unit_indices=np.arange(_DECILE_COUNT),
    )


def _normalize_statistic_name(statistic: object) -> str:
    """Return the name of a built-in statistic, given in any case and with any separator."""
    names = [*_TITLES, *_SUMMARIES]
    names_by_letters = {name.replace("_", ""): name for name in names}
    names_by_letters["chisquared"] = "chi_square"
    letters = re.sub(r"[\W_]", "", statistic.lower()) if isinstance(statistic, str) else ""
    if letters not in names_by_letters:
        raise UsageError(
            f"`statistic` must be a function or one of {', '.join(names)}, not {statistic!r}",
            fix=format_suggestion(str(statistic), names),
        )
    return names_by_letters[letters]


def _takes_expected(function: Callable[..., Any]) -> bool:
    """Return whether `function` requires a second argument."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in function, such as `max`
        return False
    count = sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
    if count > 2:
        raise UsageError(f"`statistic` must take `y`, or `y` and `expected`, not {count} arguments")
    return count == 2


def _compute_discrepancy_terms(name: str, response: Response) -> tuple[Floats, Floats]:
    """Return the terms of the data and of the replicates, each as (draw, element)."""
    expected, values = response.expected, (response.observed, response.replicated)
    assert expected is not None
    if name == "freeman_tukey":
        if min(x.min() for x in (*values, expected)) < 0:
            raise UsageError(
                f"Freeman-Tukey needs non-negative values, and `{response.name}` can be negative",
                fix='Use "chi_square", or a function.',
            )
        root = np.sqrt(expected)
        return (np.sqrt(values[0]) - root) ** 2, (np.sqrt(values[1]) - root) ** 2
    observed, replicated = ((x - expected) ** 2 for x in values)
    if response.is_count:
        variance = np.maximum(expected, _MIN_EXPECTED_COUNT)
    else:  # the data count as one more replicate, so that both are treated alike
        variance = (observed.mean(axis=0) + replicated.sum(axis=0)) / (len(replicated) + 1)
        variance[variance == 0] = 1.0
    return observed / variance, replicated / variance


def _apply_function(function: Callable[..., Any], response: Response) -> tuple[Floats, Floats]:
    """Return `function` of the data and of each replicate.

    It gets arrays of the variable's shape, with NaN where there is no observation. If it returns
    NaN for those, as `np.std` does, it gets vectors of the observed elements instead.
    """
    mask, expected = response.mask, response.expected

    def expand(row: Floats) -> Floats:
        array = np.full(mask.shape, np.nan)
        array[mask] = row
        return array

    def apply(rows: Floats, convert: Callable[[Floats], Floats]) -> Floats:
        inputs = [rows] if expected is None else np.broadcast_arrays(rows, expected[: len(rows)])
        results = [function(*map(convert, arguments)) for arguments in zip(*inputs, strict=True)]
        array = np.asarray(results[0])
        if array.size != 1 or array.dtype.kind not in "biuf":
            description = f"an array of shape {array.shape}" if array.ndim else repr(results[0])
            raise UsageError(f"`statistic` must return one number, not {description}")
        return np.array(results, float).ravel()

    observed = response.observed
    convert = np.copy if np.isnan(apply(observed[:1], expand)[0]) else expand
    if expected is not None:
        observed = np.broadcast_to(observed, expected.shape)
    return apply(observed, convert), apply(response.replicated, convert)


def _compute_exceedances(observed: Floats, replicated: Floats) -> Floats:
    """Return 1 where `replicated` is the greater, 0 where it is the lesser, and 1/2 for a tie."""
    is_tied = np.isclose(replicated, observed, rtol=1e-12, atol=0)
    return np.where(is_tied, 0.5, replicated > observed)


def _estimate_mcse(exceedances: Floats) -> float:
    """Return the standard error of the mean of `exceedances`, which is (chain, draw)."""
    if np.ptp(exceedances) == 0:
        return 1 / exceedances.size
    is_long = exceedances.shape[1] >= _MIN_DRAWS_FOR_ESS
    ess = compute_mean_ess(exceedances[None])[0] if is_long else exceedances.size
    return float(exceedances.std() / np.sqrt(ess))


def _tabulate_groups(
    replicates: Replicates, responses: list[Response], terms: list[tuple[Floats, Floats]]
) -> pd.DataFrame:
    totals = np.zeros((2, len(terms[0][0]), len(replicates.group_labels)))
    for response, pair in zip(responses, terms, strict=True):
        totals[:, :, response.group_indices] += pair
    columns = {
        "observed": totals[0].mean(axis=0),
        "replicated": totals[1].mean(axis=0),
        "p_value": _compute_exceedances(*totals).mean(axis=0),
    }
    return pd.DataFrame(columns, pd.Index(replicates.group_labels))
