"""Rank-normalised R-hat and effective sample sizes, for many elements at once.

The estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and give
ArviZ's numbers. ArviZ takes one element at a time, which is too slow for large monitors.
Every array of draws here is (element, chain, draw).
"""

from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jagslite.results.trace import Floats, Indices

MIN_DRAWS = 4  # each half of a chain needs a variance
_TAIL_PROBABILITIES = (0.05, 0.95)
_DIRECT_LAG_COUNT = 16  # Geyer's sequence of a chain that mixes well ends within these
_MIN_DIRECT_VALUES = 1 << 15  # for fewer, the FFT of all lags is as fast


class Diagnostics(NamedTuple):
    """One value per element. R-hat is NaN for a constant, and all are NaN for too few draws."""

    ess_bulk: Floats
    ess_tail: Floats
    r_hat: Floats


def compute_diagnostics(draws: Floats) -> Diagnostics:
    """Return the bulk ESS, tail ESS and rank-normalised split R-hat of each element of `draws`."""
    if draws.shape[2] < MIN_DRAWS:
        return Diagnostics(*np.full((3, len(draws)), np.nan))
    halves = split_chains(draws)
    with np.errstate(all="ignore"):
        order, ordered = _sort_rows(halves.reshape(len(draws), -1))
        scores = _compute_normal_scores(order, ordered).reshape(halves.shape)
        median = compute_sorted_quantiles(ordered, [0.5])[0]
        # The distances fall and then rise, so a stable sort only has to merge two runs.
        merge_order, distances = _sort_rows(np.abs(ordered - median[:, None]), "stable")
        folded = _compute_normal_scores(order.take(merge_order), distances).reshape(halves.shape)
        if halves.size != draws.size:
            ordered = np.sort(draws.reshape(len(draws), -1))
        quantiles = compute_sorted_quantiles(ordered, _TAIL_PROBABILITIES)
        tails = [_compute_ess((halves <= cut[:, None, None]).astype(float)) for cut in quantiles]
        diagnostics = np.array(
            [
                _compute_ess(scores),
                np.minimum(*tails),
                np.fmax(_compute_rhat(scores), _compute_rhat(folded)),
            ]
        )
    diagnostics[:, np.isnan(ordered[:, -1])] = np.nan
    return Diagnostics(*diagnostics)


def compute_mean_ess(draws: Floats) -> Floats:
    """Return each element's effective sample size for its mean, without rank normalisation."""
    if draws.shape[2] < MIN_DRAWS:
        return np.full(len(draws), np.nan)
    with np.errstate(all="ignore"):
        return _compute_ess(split_chains(draws))


def split_chains(draws: Floats) -> Floats:
    """Return each chain as two halves, so that a trend appears as a difference between chains."""
    half = draws.shape[2] // 2
    return np.concatenate([draws[:, :, :half], draws[:, :, -half:]], axis=1)


def compute_sorted_quantiles(ordered: Floats, probabilities: Sequence[float]) -> Floats:
    """Return linearly interpolated quantiles of each row of `ordered`, as (probability, row)."""
    fractional_index = np.asarray(probabilities) * (ordered.shape[1] - 1)
    below = ordered[:, np.floor(fractional_index).astype(int)]
    above = ordered[:, np.ceil(fractional_index).astype(int)]
    weight = fractional_index % 1
    return np.where(below == above, below, (1 - weight) * below + weight * above).T


def compute_rhat_from_moments(mean: Floats, variance: Floats, draws: int) -> Floats:
    """Return Gelman and Rubin's R-hat from each chain's `mean` and `variance`, along axis 0."""
    if len(mean) < 2 or draws < 2:
        return np.full(mean.shape[1:], np.nan)
    with np.errstate(all="ignore"):
        between = (mean - mean[0]).var(axis=0, ddof=1)
        return np.asarray(np.sqrt((draws - 1) / draws + between / variance.mean(axis=0)))


def compute_autocovariance(draws: Floats) -> Floats:
    """Return the autocovariance at every lag, averaged over chains, as (element, lag)."""
    length = draws.shape[2]
    padded = _find_fft_length(2 * length)
    spectrum = np.fft.rfft(draws - draws.mean(axis=2, keepdims=True), padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    return np.asarray(np.fft.irfft(power, padded)[:, :length] / length)


def _find_fft_length(min_length: int) -> int:
    """Return a length of at least `min_length` that has only small prime factors."""
    return min(odd << (-(-min_length // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


def _compute_rhat(draws: Floats) -> Floats:
    variance = (draws - draws[:, :, :1]).var(axis=2, ddof=1)  # exactly 0 for a stuck chain
    return compute_rhat_from_moments(draws.mean(axis=2).T, variance.T, draws.shape[2])


def _compute_ess(draws: Floats) -> Floats:
    """Return N / τ, where τ sums autocorrelations by Geyer's initial monotone sequence."""
    _, chains, length = draws.shape
    total, means = chains * length, draws.mean(axis=2)
    between = means.var(axis=1, ddof=1)
    if draws.size < _MIN_DIRECT_VALUES or length < 2 * _DIRECT_LAG_COUNT:
        tau, _ = _sum_autocorrelations(compute_autocovariance(draws), between, length)
    else:
        centered = draws - means[:, :, None]
        products = [
            np.vecdot(centered[:, :, lag:], centered[:, :, : length - lag]).sum(axis=1)
            for lag in range(_DIRECT_LAG_COUNT)
        ]
        tau, is_truncated = _sum_autocorrelations(np.transpose(products) / total, between, length)
        if is_truncated.any():
            covariance = compute_autocovariance(draws[is_truncated])
            tau[is_truncated], _ = _sum_autocorrelations(covariance, between[is_truncated], length)
    ess: Floats = total / np.maximum(tau, 1 / np.log10(total))
    ess[(draws == draws[:, :1, :1]).all(axis=(1, 2))] = total
    return ess


def _sum_autocorrelations(
    covariance: Floats, between: Floats, length: int
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return each element's τ, and whether its sequence reaches the last lag in `covariance`.

    `between` is the variance of the means of the chains, each of which has `length` draws.
    """
    within = covariance[:, :1] * length / (length - 1)
    variance = covariance[:, :1] + between[:, None]
    rho = 1 - (within - covariance) / variance
    rho[:, 0] = 1

    last = max((covariance.shape[1] - 3) // 2, 0)
    pairs = rho[:, 0 : 2 * last + 1 : 2] + rho[:, 1 : 2 * last + 2 : 2]
    positive = np.logical_and.accumulate(pairs > 0, axis=1)
    is_truncated = positive[:, last].copy()
    positive[:, last] = False
    tau = 2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=positive) - 1
    rows, stop = np.arange(len(rho)), positive.sum(axis=1)
    following = rho[rows, 2 * stop]
    tau += np.where((following > 0) | (pairs[rows, stop] >= 0), following, 0)
    return np.where(np.isfinite(variance[:, 0]), tau, np.nan), is_truncated


def _sort_rows(rows: Floats, kind: Literal["stable"] | None = None) -> tuple[Indices, Floats]:
    """Return the flat indices that sort each of `rows`, and the sorted rows."""
    order = np.argsort(rows, kind=kind)
    order += np.arange(len(rows))[:, None] * rows.shape[1]
    return order, rows.take(order)


def _compute_normal_scores(order: Indices, ordered: Floats) -> Floats:
    """Return the flat rank-normalised draws, given the results of `_sort_rows`."""
    size = ordered.shape[1]
    table, scores = _build_normal_score_table(size), np.empty(ordered.size)
    starts_run = np.ones(ordered.shape, bool)
    starts_run[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    if np.count_nonzero(starts_run) > ordered.size // 2:  # few ties, as in continuous draws
        scores[order] = table[::2]
        positions = np.flatnonzero(~(starts_run & np.roll(starts_run, -1, axis=1)))
    else:
        positions = np.arange(ordered.size)

    # Tied draws get their mean rank, (first rank + last rank) / 2.
    first = np.flatnonzero(starts_run.take(positions))
    lengths = np.diff(first, append=len(positions))
    run_scores = table[2 * (positions[first] % size) + lengths - 1]
    scores[order.take(positions)] = np.repeat(run_scores, lengths)
    return scores


@lru_cache(maxsize=2)
def _build_normal_score_table(size: int) -> Floats:
    """Return Φ⁻¹((rank − 3/8) / (size + 1/4)) for the ranks 1, 1.5, 2, ..., `size`."""
    probabilities = (np.arange(2, size + 2) / 2 - 3 / 8) / (size + 1 / 4)
    lower = np.fromiter(map(NormalDist().inv_cdf, probabilities.tolist()), float)
    return np.concatenate([lower, -lower[-2::-1]])
