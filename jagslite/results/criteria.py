"""DIC, WAIC and LOO from the log-likelihood of each observation."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jagslite.errors import UsageError
from jagslite.jit.pointers import Mask
from jagslite.results import psis
from jagslite.results.convergence_causes import format_name_list
from jagslite.results.diagnostics import compute_mean_ess
from jagslite.results.draws import Draws
from jagslite.results.trace import Floats
from jagslite.warning_context import emit_warning

Columns = dict[str, Floats]
MAX_WAIC_PENALTY = 0.4  # per observation; Vehtari, Gelman and Gabry (2017)
_EFFICIENCY_SAMPLE_SIZE = 100
_MAX_HARMLESS_WEIGHT = 4.0  # relative to the mean weight
_MIN_EFFECTIVE_DRAW_COUNT = 20
_BLOCK_SIZE = 1 << 18


@dataclass(frozen=True, repr=False)
class Dic:
    """The deviance information criterion, as `Fit.dic` returns it.

    Attributes
    ----------
    deviance : float
        The posterior mean of -2 times the log-likelihood.
    penalty : float
        Plummer's pD, the effective number of parameters.
    dic : float
        Their sum. Smaller is better.
    """

    deviance: float
    penalty: float

    @property
    def dic(self) -> float:
        return self.deviance + self.penalty

    def __repr__(self) -> str:
        return f"DIC {self.dic:.1f} (mean deviance {self.deviance:.1f}, pD {self.penalty:.1f})"


@dataclass(frozen=True, repr=False, eq=False)
class Elpd:
    """An estimate of the expected log predictive density for new data.

    `loo`, `waic`, `cross_validate` and `score_data` return one, and `compare` takes them.

    Attributes
    ----------
    method : str
        "LOO", "WAIC", "Held-out score", or one such as "10-fold CV".
    pointwise : pandas.DataFrame
        A row for each observation or group, with the columns `elpd` and `p`. LOO adds `pareto_k`
        and `is_refitted`, and cross-validation adds `fold`.
    group_by : str or None
        What defines the groups, if the rows are groups.
    elpd, se : float
        The estimate, for which larger is better, and its standard error.
    p : float
        The effective number of parameters, among those that were not integrated out.
    ic : float
        -2 times `elpd`, which is on the scale of the deviance.
    """

    method: str
    pointwise: pd.DataFrame
    group_by: str | None = None

    @property
    def elpd(self) -> float:
        return float(self.pointwise["elpd"].to_numpy().sum())

    @property
    def se(self) -> float:
        return compute_sum_standard_error(self.pointwise["elpd"].to_numpy())

    @property
    def p(self) -> float:
        return float(self.pointwise["p"].to_numpy().sum())

    @property
    def ic(self) -> float:
        return -2 * self.elpd

    def __repr__(self) -> str:
        rows = "observations" if self.group_by is None else f"groups by {self.group_by}"
        text = f"{self.method} on {len(self.pointwise)} {rows}: elpd {self.elpd:.1f}"
        penalty = "" if np.isnan(self.p) else f", {self.p:.1f} effective parameters"
        return f"{text} (se {self.se:.1f}){penalty}"


def compute_sum_standard_error(terms: Floats) -> float:
    """Return the standard error of the sum of `terms`, from their variance with divisor n - 1."""
    return float(np.sqrt(len(terms) * terms.var(ddof=1))) if len(terms) > 1 else np.nan


def compute_dic(log_likelihood: Draws, penalty: float) -> Dic:
    blocks = (
        b for t in log_likelihood.traces.values() for b in t.iterate_blocks(t.defined_indices)
    )
    return Dic(-2 * float(sum(block.mean(axis=(1, 2)).sum() for block in blocks)), float(penalty))


def compute_waic_columns(log_likelihood: Floats) -> Columns:
    """Return `elpd` and `p`, from `log_likelihood` as (observation, chain, draw)."""

    def compute_columns(terms: Floats) -> Columns:
        penalty = terms.var(axis=1, ddof=1)
        return {"elpd": compute_log_mean(terms) - penalty, "p": penalty}

    return _apply_to_blocks(log_likelihood, compute_columns)


def compute_loo_columns(log_likelihood: Floats) -> Columns:
    """Return `elpd`, `p` and `pareto_k`, from `log_likelihood` as (observation, chain, draw)."""
    efficiency, max_k = _estimate_relative_efficiency(log_likelihood), get_max_k(log_likelihood)

    def compute_columns(terms: Floats) -> Columns:
        elpd, k = psis.compute_loo(terms, efficiency)
        # The shape of the tail is irrelevant if no weight is much above the average.
        is_bounded = elpd - terms.min(axis=1) < np.log(_MAX_HARMLESS_WEIGHT)
        k = np.where(is_bounded & ~(k <= max_k), 0.0, k)
        return {"elpd": elpd, "p": compute_log_mean(terms) - elpd, "pareto_k": k}

    return _apply_to_blocks(log_likelihood, compute_columns)


def estimate_loo_mcse(log_likelihood: Floats, is_included: Mask) -> float:
    """Return the Monte Carlo error of the total score of the observations `is_included`.

    To first order it is that of the mean of Σᵢ wᵢ / mean(wᵢ), with wᵢ = 1 / p(yᵢ | θ).
    """
    total = sum_loo_weights(log_likelihood, is_included)
    return float(np.nan_to_num(total.std() / np.sqrt(compute_mean_ess(total[None])[0])))


def sum_loo_weights(log_likelihood: Floats, is_included: Mask) -> Floats:
    """Return Σᵢ wᵢ / mean(wᵢ) over the observations `is_included`, as (chain, draw)."""
    total = np.zeros(log_likelihood.shape[1:])
    for terms in itertools.compress(log_likelihood, is_included):
        weights = np.exp(terms.min() - terms)
        total += weights / weights.mean()
    return total


def get_max_k(log_likelihood: Floats) -> float:
    """Return the largest Pareto k at which the draws in `log_likelihood` are enough."""
    return float(min(1 - 1 / np.log10(log_likelihood[0].size), 0.7))


def _apply_to_blocks(
    log_likelihood: Floats, compute_columns: Callable[[Floats], Columns]
) -> Columns:
    terms = log_likelihood.reshape(len(log_likelihood), -1)
    if terms.shape[1] < psis.MIN_DRAW_COUNT:
        raise UsageError(f"WAIC and LOO need at least {psis.MIN_DRAW_COUNT} draws")
    # Observations with equal data and covariates have equal rows, which are computed once.
    keys = terms[:, :: terms.shape[1] // 8], terms.sum(axis=1, keepdims=True)
    _, first, inverse = np.unique(np.hstack(keys), return_index=True, return_inverse=True, axis=0)
    block_count = min(len(first) * terms.shape[1] // _BLOCK_SIZE + 1, len(first))
    with np.errstate(all="ignore"):
        parts = [compute_columns(terms[rows]) for rows in np.array_split(first, block_count)]
    return {key: np.concatenate([part[key] for part in parts])[inverse.ravel()] for key in parts[0]}


def compute_log_mean(terms: Floats) -> Floats:
    """Return log mean exp of each row of `terms`."""
    maximum = np.maximum(terms.max(axis=1), -np.finfo(float).max)
    return np.asarray(maximum + np.log(np.exp(terms - maximum[:, None]).mean(axis=1)))


def has_few_effective_draws(terms: Floats) -> Mask:
    """Return whether a few values dominate the mean of exp of each row of `terms`."""
    fractions = np.exp(2 * compute_log_mean(terms) - compute_log_mean(2 * terms))
    return np.asarray(~(fractions * terms.shape[1] >= _MIN_EFFECTIVE_DRAW_COUNT))


def warn_of_few_draws(estimate: Elpd, is_unreliable: Mask) -> None:
    cause, fix = "a few draws give most of the density", "The true score is probably higher."
    warn_of_unreliable_rows(estimate, is_unreliable, cause, fix)


def _estimate_relative_efficiency(log_likelihood: Floats) -> float:
    """Return the likelihood's ESS per draw, averaged over evenly spaced observations."""
    block = log_likelihood[:: max(len(log_likelihood) // _EFFICIENCY_SAMPLE_SIZE, 1)]
    with np.errstate(all="ignore"):
        sizes = compute_mean_ess(np.exp(block - block.max(axis=(1, 2), keepdims=True)))
    finite_ratios = sizes[np.isfinite(sizes)] / block[0].size
    return float(finite_ratios.mean()) if len(finite_ratios) else 1.0


def warn_of_unreliable_rows(estimate: Elpd, is_unreliable: Mask, cause: str, fix: str) -> None:
    """Warn that `cause` holds for the rows `is_unreliable` of `estimate`, the worst first."""
    flagged = estimate.pointwise["elpd"][is_unreliable].sort_values()
    if len(flagged):
        names = format_name_list(list(flagged.index), len(flagged))
        emit_warning(f"{estimate.method} may be unreliable: {cause} for {names}. {fix}")
