"""Convergence checks: a fast one after every run, and a full one against a target ESS."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagslite.results.convergence_causes import (
    RedundancyFinder,
    explain_nonconvergence,
    format_name_list,
)
from jagslite.results.diagnostics import (
    MIN_DRAWS,
    Diagnostics,
    compute_diagnostics,
    compute_rhat_from_moments,
)
from jagslite.results.draw_storage import is_on_disk, iterate_row_blocks
from jagslite.results.draws import Draws, Element
from jagslite.results.trace import Floats, Trace

# Thresholds of the convergence warning.
WARNING_RHAT = 1.05
WARNING_ESS = 100
# The R-hat that sampling to a target ESS must reach.
TARGET_RHAT = 1.01

_BATCH_COUNT = 48  # over all chains
_SCREEN_BLOCK_VALUES = 1 << 20
_SCREEN_DISK_ELEMENTS = 1 << 13  # 64 kB of each draw, so that the file is read about once
_SCREEN_GROUP_BLOCKS = 32  # whose batch sums are in memory together
_MAX_FLAGGED_ELEMENTS = 24
_MAX_CONFIRMATION_DRAWS = 1000  # per chain; thinning to this preserves a low ESS
_RARE_EVENT_FRACTION = 0.01
_MOMENTS_RHAT = 1.1  # looser, as it is the largest of very many noisy values


class Assessment(NamedTuple):
    """The worst diagnostics of a fit, and messages that are empty if the targets are met."""

    min_ess: float
    max_rhat: float
    messages: list[str]


def check_convergence(fit: Draws, find_redundant_nodes: RedundancyFinder = list) -> list[str]:
    """Return warning messages for `fit`, or an empty list if every check passes.

    Reports too few draws, divergent transitions, R-hat above `WARNING_RHAT` and bulk ESS below
    `WARNING_ESS`. Batch means select at most `_MAX_FLAGGED_ELEMENTS` elements for the
    rank-normalised diagnostics. `find_redundant_nodes` is called only if some fail.
    """
    messages = []
    total = fit.chains * fit.draws
    if fit.traces and (total < WARNING_ESS or fit.draws < MIN_DRAWS):
        messages.append(f"Too few draws ({total}) to judge convergence: increase `draws`.")
    elif fit.traces and (flagged_elements := _flag_elements(fit)):
        messages += _confirm_nonconvergence(fit, flagged_elements, find_redundant_nodes)
    for name, moments in fit.moments.items():
        r_hat = compute_rhat_from_moments(*moments, fit.draws)
        if total >= WARNING_ESS and (count := np.count_nonzero(r_hat > _MOMENTS_RHAT)):
            messages.append(
                f"The chains disagree on the means of {count} of the elements of `{name}` "
                f"(R-hat up to {np.nanmax(r_hat):.2f})."
            )
    if divergences := sum(fit.divergences):
        messages.append(
            f"{divergences} transitions diverged, so part of the posterior may have been missed. "
            "This is typical of a scale that can come near 0: give it a less vague prior."
        )
    return messages


def assess_convergence(
    fit: Draws, ess: float, find_redundant_nodes: RedundancyFinder = list
) -> Assessment:
    """Check every element for R-hat ≤ `TARGET_RHAT`, and for bulk and tail ESS ≥ `ess`."""
    if fit.draws < MIN_DRAWS:
        return Assessment(0.0, np.inf, ["Too few draws to judge convergence."])
    min_ess, max_rhat = float(fit.chains * fit.draws), 1.0
    failing: list[tuple[float, Trace, int]] = []
    for trace in fit.traces.values():
        if not len(trace.defined_indices):
            continue
        bulk, tail, r_hat = np.hstack(
            trace.map_blocks(_compute_robust_diagnostics, trace.defined_indices)
        )
        size = np.minimum(bulk, tail)
        min_ess = float(np.fmin.reduce(size, initial=min_ess))
        max_rhat = float(np.fmax.reduce(r_hat, initial=max_rhat))
        threshold_ratio = np.fmax(ess / size, (r_hat - 1) / (TARGET_RHAT - 1))
        failing += [
            (threshold_ratio[k], trace, trace.defined_indices[k])
            for k in np.flatnonzero(threshold_ratio > 1)
        ]
    if not failing:
        return Assessment(min_ess, max_rhat, [])
    failing.sort(key=lambda entry: -entry[0])
    worst = _read_elements(fit, [entry[1:] for entry in failing[:_MAX_FLAGGED_ELEMENTS]])
    message = (
        f"The target of {ess:g} effective draws and R-hat at most {TARGET_RHAT} is not met by "
        f"{format_name_list([name for name, _ in worst], len(failing))}: "
        f"the smallest ESS is {min_ess:.0f} "
        f"and the largest R-hat {max_rhat:.3f}."
    )
    causes = _confirm_nonconvergence(fit, worst, find_redundant_nodes)[1:]
    return Assessment(min_ess, max_rhat, [message, *causes])


def _compute_robust_diagnostics(draws: Floats) -> Floats:
    """Return diagnostics as (kind, element), treating variation by rounding as constant."""
    with np.errstate(all="ignore"):
        is_constant = np.ptp(draws, axis=(1, 2)) < 1e-13 * np.abs(draws[:, 0, 0])
    return np.array(compute_diagnostics(np.where(is_constant[:, None, None], 0.0, draws)))


def _read_elements(fit: Draws, locations: list[tuple[Trace, int]]) -> list[Element]:
    """Return the element at each `(trace, index)` of `locations`, reading each trace once."""
    elements = {}
    for trace in dict.fromkeys(trace for trace, _ in locations):
        indices = np.array([index for owner, index in locations if owner is trace])
        names, values = fit.format_element_names(trace, indices), trace.read_elements(indices)
        for offset, index in enumerate(indices):
            elements[trace, index] = Element(names[offset], values[:, :, offset])
    return [elements[location] for location in locations]


def _flag_elements(fit: Draws) -> list[Element]:
    """Return the elements that fail the batch-means check by the largest margin."""
    traces = list(fit.traces.values())
    batch_count = min(max(_BATCH_COUNT // fit.chains, 2), fit.draws)
    batch_length = fit.draws // batch_count
    parts = (
        part
        for trace in traces
        for part in _iterate_batch_sums(trace.columns, batch_count, batch_length)
    )
    ratios = []
    with np.errstate(all="ignore"):
        while group := list(itertools.islice(parts, _SCREEN_GROUP_BLOCKS)):
            origin, sums, squares = (np.concatenate(x, axis=-1) for x in zip(*group, strict=True))
            mean_squares = squares / (batch_count * batch_length)
            ratios.append(_compute_threshold_ratio(origin, sums / batch_length, mean_squares))
    threshold_ratio = np.concatenate(ratios)
    failing = np.flatnonzero(threshold_ratio > 1)
    if not len(failing):
        return []
    starts = np.cumsum([0, *(trace.columns.shape[2] for trace in traces)])
    worst = np.sort(
        failing[np.argsort(-threshold_ratio[failing], kind="stable")[:_MAX_FLAGGED_ELEMENTS]]
    )
    trace_indices = np.searchsorted(starts, worst, side="right") - 1
    pairs = zip(trace_indices, worst, strict=True)
    elements = _read_elements(fit, [(traces[k], index - starts[k]) for k, index in pairs])
    return list({element.name: element for element in elements}.values())


def _iterate_batch_sums(
    columns: Floats, batch_count: int, batch_length: int
) -> Iterator[tuple[Floats, ...]]:
    """Yield the first draw, the sums per (chain, batch) and the sums of squares per chain.

    The sums are of deviations from that draw. Each item covers a block of elements.
    """
    chains, _, count = columns.shape
    columns = columns[:, -batch_count * batch_length :]
    if is_on_disk(columns):
        for start in range(0, count, _SCREEN_DISK_ELEMENTS):
            block = columns[:, :, start : start + _SCREEN_DISK_ELEMENTS]
            yield _accumulate_batch_sums(np.split(block, batch_count, axis=1))
        return
    step = max(_SCREEN_BLOCK_VALUES // (chains * batch_count * batch_length), 1)
    for start in range(0, count, step):
        block = columns[:, :, start : start + step]
        origin = block[0, 0]
        # NumPy is fast only along a long last axis: the draws of a narrow block.
        if block.shape[2] < 32:
            shifted = np.subtract(block.transpose(2, 0, 1), origin[:, None, None], order="C")
            sums = np.einsum("ecbd->cbe", shifted.reshape(-1, chains, batch_count, batch_length))
            yield origin, sums, np.einsum("ecd,ecd->ce", shifted, shifted)
        else:
            shifted = block - origin
            sums = shifted.reshape(chains, batch_count, batch_length, -1).sum(axis=2)
            yield origin, sums, np.einsum("cde,cde->ce", shifted, shifted)


def _accumulate_batch_sums(batches: list[Floats]) -> tuple[Floats, ...]:
    """Return an item of `_iterate_batch_sums`, reading `batches` from disk in blocks of draws."""
    origin = batches[0][0, 0].copy()
    sums = np.zeros((len(batches[0]), len(batches), len(origin)))
    squares = np.zeros((len(batches[0]), len(origin)))
    for batch_index, batch in enumerate(batches):
        for chain_index, draws in iterate_row_blocks(batch):
            shifted = batch[chain_index, draws] - origin
            sums[chain_index, batch_index] += shifted.sum(axis=0)
            squares[chain_index] += np.einsum("de,de->e", shifted, shifted)
    return origin, sums, squares


def _compute_threshold_ratio(origin: Floats, batch_means: Floats, mean_squares: Floats) -> Floats:
    """Return each element's worst diagnostic divided by its threshold, so above 1 is a failure.

    The diagnostics detect slow mixing, and chains that differ in mean or variance. The thresholds
    are conservative, because batch means overestimate the ESS of a slowly mixing chain.
    """
    chains, batch_count, count = batch_means.shape
    chain_means = batch_means.sum(axis=1) / batch_count
    mean = chain_means.sum(axis=0) / chains
    variance = mean_squares.sum(axis=0) / chains - mean**2

    def compute_between_fraction(means: Floats) -> Floats:
        deviations = means.reshape(-1, count) - mean
        return np.asarray((deviations**2).sum(axis=0) / ((len(deviations) - 1) * variance))

    half = batch_count // 2
    half_means = batch_means[:, -2 * half :].reshape(chains, 2, half, count).sum(axis=2) / half
    ess = chains * batch_count / compute_between_fraction(batch_means)
    rhat_squared_less_one = compute_between_fraction(half_means)
    min_variance_fraction = (mean_squares - chain_means**2).min(axis=0) / variance
    threshold_ratio = np.maximum(2 * WARNING_ESS / ess, rhat_squared_less_one / 0.06)
    threshold_ratio = np.maximum(threshold_ratio, np.where(min_variance_fraction < 0.05, 1.5, 0))
    threshold_ratio[~np.isfinite(variance)] = 1.5  # overflow, which rank-based diagnostics tolerate
    threshold_ratio[
        np.isnan(origin) | (np.sqrt(variance) < 1e-14 * np.abs(origin)) | (variance == 0)
    ] = 0
    return np.asarray(threshold_ratio)


def _confirm_nonconvergence(
    fit: Draws, flagged_elements: list[Element], find_redundant_nodes: RedundancyFinder = list
) -> list[str]:
    """Return a message naming the `flagged_elements` that fail the full check, and its cause."""
    step = max(fit.draws // _MAX_CONFIRMATION_DRAWS, 1)
    thinned = np.stack([values[:, ::step] for _, values in flagged_elements])
    bulk, _, r_hat = _compute_robust_diagnostics(thinned)
    # A rare event has a low ESS even in a chain that mixes well.
    medians = np.median(thinned, axis=(1, 2), keepdims=True)
    is_rare = (thinned != medians).mean(axis=(1, 2)) < _RARE_EVENT_FRACTION
    failing = np.flatnonzero(((r_hat > WARNING_RHAT) | (bulk < WARNING_ESS)) & ~is_rare)
    if not len(failing):
        return []
    unconverged_elements = [flagged_elements[k] for k in failing]
    diagnostics = Diagnostics(
        *np.hstack(
            [_compute_robust_diagnostics(values[None]) for _, values in unconverged_elements]
        )
    )
    names = [unconverged_elements[k].name for k in np.argsort(diagnostics.ess_bulk, kind="stable")]
    message = (
        f"The chains have not converged for {format_name_list(names)}: R-hat is up to "
        f"{diagnostics.r_hat.max():.2f} and the bulk ESS down to {diagnostics.ess_bulk.min():.0f}."
    )
    return [message, *explain_nonconvergence(unconverged_elements, find_redundant_nodes)]
