"""Credible sets from posterior draws of inclusion indicators.

A set starts from the most probable unused variable, its lead. It grows by the variable that adds
most to the probability that at least one member is included, among the proxies: the variables that
are correlated with the lead, and are included mostly when the set's members are not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jagslite.results.trace import Floats

Indices = NDArray[np.intp]

MIN_CORRELATION = 0.3  # a variable less correlated with the lead is another signal, or noise
MIN_BAYES_FACTOR = 3  # a signal must come from the data, not from high prior odds
_MIN_COVERAGE = 0.5
_MIN_FREQUENCY_RATIO = 2  # of a proxy, between the draws without and with a member of the set
_MIN_LOG_LIKELIHOOD_RATIO = 5  # plus log p: against independence of a proxy and its set
_DUPLICATE_CORRELATION = 1 - 1e-6
_MAX_FAILED_LEADS = 30


@dataclass(frozen=True)
class CredibleSet:
    """The variables that could be the source of one signal, the most probable first.

    Attributes
    ----------
    variables : ndarray of int
        Column indices in X, from 0.
    names : list
        The names of those columns.
    shares : ndarray
        The probability that each variable is the source.
    """

    variables: NDArray[np.intp]
    names: list[object]
    shares: Floats

    @property
    def coverage(self) -> float:
        """The probability that the signal is real and that its source is in this set."""
        return float(self.shares.sum())


class IndicatorDraws(NamedTuple):
    """The pairs (draw, variable) at which an indicator is 1, and the inclusion probabilities."""

    draw_count: int
    draws: Indices
    variables: Indices
    pip: Floats


def find_credible_sets(
    indicators: IndicatorDraws,
    names: Sequence[object],
    level: float,
    compute_correlations: Callable[[int], Floats] | None = None,
    prior: Floats | None = None,
    is_possible_lead: NDArray[np.bool_] | None = None,
) -> list[CredibleSet]:
    """Return disjoint sets for signals of probability at least 0.5, by their lead's `pip`.

    A weak set, whose proxies cannot reach `level`, has `level` times the coverage of them all.
    `compute_correlations` gives a variable's correlations with all variables, and `prior` has the
    prior inclusion probabilities. `is_possible_lead` restricts the leads, to save time.
    """
    pip, sets, failure_count = indicators.pip, list[CredibleSet](), 0
    min_coverage = min(_MIN_COVERAGE, level) * level
    is_unused, can_lead = pip > 0, pip > (0 if prior is None else np.minimum(prior, 0.5))
    if is_possible_lead is not None:
        can_lead &= is_possible_lead
    while can_lead.any() and failure_count < _MAX_FAILED_LEADS + 2 * len(sets):
        lead = int(np.argmax(pip * can_lead))
        correlations = np.abs(compute_correlations(lead)) if compute_correlations else None
        is_candidate = is_unused & (correlations is None or correlations >= MIN_CORRELATION)
        is_candidate[lead] = True
        members, gains = _grow_set(indicators, lead, is_candidate, level)
        if correlations is None:
            members, gains = _remove_independent_members(indicators, members, gains)
        can_lead[members] = False
        size = len(members)
        if gains.sum() < level:
            size = int(np.searchsorted(gains.cumsum(), level * gains.sum())) + 1
        if compute_correlations and gains.sum() >= min_coverage:
            last = int(members[size - 1])
            members, gains = _add_duplicates(
                pip, members[:size], gains[:size], compute_correlations(last) * is_candidate
            )
        coverage = min(gains.sum(), 1)
        prior_coverage = 0 if prior is None else 1 - np.prod(1 - prior[members])
        has_evidence = coverage * (1 - prior_coverage) >= (
            MIN_BAYES_FACTOR * prior_coverage * (1 - coverage)
        )
        if coverage >= min_coverage and has_evidence:
            members = members[np.argsort(-pip[members], kind="stable")]
            shares = pip[members] * (coverage / pip[members].sum())
            sets.append(CredibleSet(members, [names[j] for j in members], shares))
            is_unused[members] = can_lead[members] = False
        else:
            failure_count += 1
        if pip[is_candidate & is_unused].sum() < _MIN_COVERAGE:
            can_lead[is_candidate] = False
    return sets


def order_credible_sets(sets: list[CredibleSet], level: float, weak: bool) -> list[CredibleSet]:
    """Return the `sets` that reach `level`, followed by the others if `weak`."""
    strong = [each for each in sets if each.coverage >= level]
    return strong + [each for each in sets if weak and each.coverage < level]


def _grow_set(
    indicators: IndicatorDraws, lead: int, is_candidate: NDArray[np.bool_], level: float
) -> tuple[Indices, Floats]:
    """Return the members in the order of their addition, and the coverage that each adds."""
    candidates = np.flatnonzero(is_candidate)
    is_relevant = is_candidate[indicators.variables]
    draws = indicators.draws[is_relevant]
    columns = np.searchsorted(candidates, indicators.variables[is_relevant])
    counts, pip = np.bincount(columns, minlength=len(candidates)), indicators.pip[candidates]
    is_covered, is_available = np.zeros(indicators.draw_count, bool), counts > 0
    best = int(np.searchsorted(candidates, lead))
    members, gains = [best], [pip[best]]
    while sum(gains) < level:
        is_covered[draws[columns == best]], is_available[best] = True, False
        is_new = ~is_covered[draws]
        draws, columns, covered_count = draws[is_new], columns[is_new], is_covered.sum()
        new_counts = np.bincount(columns, minlength=len(candidates))
        is_proxy = new_counts * covered_count >= (
            _MIN_FREQUENCY_RATIO * (counts - new_counts) * (len(is_covered) - covered_count)
        )
        candidate_gains = (is_available & is_proxy) * pip * new_counts / np.maximum(counts, 1)
        best = int(candidate_gains.argmax())
        if candidate_gains[best] == 0:
            break
        members.append(best)
        gains.append(candidate_gains[best])
    return candidates[members], np.array(gains)


def _remove_independent_members(
    indicators: IndicatorDraws, members: Indices, gains: Floats
) -> tuple[Indices, Floats]:
    """Keep the lead, and the members that avoid the others by more than chance explains."""
    from scipy.special import rel_entr

    is_relevant = np.isin(indicators.variables, members)
    draws, variables = indicators.draws[is_relevant], indicators.variables[is_relevant]
    sizes = np.bincount(draws, minlength=indicators.draw_count)
    counts = np.bincount(variables, minlength=len(indicators.pip))[members]
    alone = np.bincount(variables, sizes[draws] == 1, len(indicators.pip))[members]
    expected = counts * ((sizes == 0).sum() + alone) / indicators.draw_count
    log_ratio = rel_entr(alone, expected) + rel_entr(counts - alone, counts - expected)
    threshold = _MIN_LOG_LIKELIHOOD_RATIO + np.log(len(indicators.pip))
    is_kept = (alone > expected) & (log_ratio >= threshold)
    is_kept[0] = True
    if is_kept.all():
        return members, gains
    return _remove_independent_members(indicators, members[is_kept], gains[is_kept])


def _add_duplicates(
    pip: Floats, members: Indices, gains: Floats, correlations: Floats
) -> tuple[Indices, Floats]:
    """Add the copies of the last member, whose `correlations` are given: none is more probable."""
    is_copy = (np.abs(correlations) > _DUPLICATE_CORRELATION) & (pip > pip[members[-1]] / 2)
    copies = np.setdiff1d(np.flatnonzero(is_copy), members)
    return np.append(members, copies), np.append(gains, pip[copies])
