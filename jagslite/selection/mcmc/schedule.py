"""Which variables the chain updates, how often, and in which clusters.

The plan affects only the speed of mixing, never the stationary distribution. A lead is a
variable with evidence of an effect. Its cluster has the correlated variables that could replace or
join it. Other probable variables are tracked: updated singly in every iteration. The remainder are
updated with a probability in proportion to their odds.
"""

from typing import NamedTuple

import numpy as np

from jagslite.results.credible_sets import MIN_CORRELATION
from jagslite.selection.intervals import compute_probability
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.clusters import DRAWS_PER_ITERATION, Clusters, allocate_clusters
from jagslite.selection.mcmc.design import Design

_HIGH_CORRELATION = 0.6
_MIN_LEAD_LOGODDS, _MIN_LEAD_LOG_FACTOR, _MIN_PIP_TO_PRIOR = -1.0, 2.0, 3.0
_MAX_LEADS, _MAX_WEAK_LEADS, _MIN_WEAK_LEAD_PIP = 1000, 8, 0.03
_MIN_SLOW_ERROR, _MAX_SLOW_LEADS = 0.015, 32  # a variable that mixes slowly becomes a lead
_MAX_LOG_ODDS_DEFICIT = 8.0  # of a member of a cluster, as a replacement for a lead or an addition
_NEIGHBOR_COUNT = 24  # the most correlated variables, which join a cluster whatever their odds
_MAX_LEADS_PER_CLUSTER, _MAX_CLUSTER_SIZE = 16, 2048
_MAX_DISTANT_MEMBERS = 128  # of a cluster, without a high correlation
_MAX_SINGLE_CLUSTER_SIZE = 64
_MAX_ODDS_PER_ITERATION = 4096  # limits the rounds of a large cluster
_MIN_TRACKED_PIP = 0.01
_MAX_ENTRIES_TO_TRACK_ALL, _MAX_TRACKED_ENTRIES = 2**16, 2**23
# The entries of X that an iteration reads at random, in a first and in a broader plan.
_SAMPLED_ENTRY_COUNTS, _MAX_MIN_PROBABILITY = (2**13, 2**18), 1 / 8
_SEARCH_SIZE, _SEARCH_MOVE_COUNT = 256, 16
_RIDGE = 1e-5  # exceeds the rounding error of the cached correlations


class Conditionals(NamedTuple):
    """The log likelihood and the prior of each coefficient, given all the others."""

    beta: Floats
    gradient: Floats
    curvature: Floats
    logodds: Floats
    precision: Floats

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return the mean and the variance given inclusion."""
        variance = 1 / (self.curvature + self.precision)
        return (self.gradient + self.curvature * self.beta) * variance, variance

    def compute_log_factor(self) -> Floats:
        """Return the log Bayes factor for inclusion."""
        mean, variance = self.compute_moments()
        return np.asarray((mean**2 / variance + np.log(self.precision * variance)) / 2)


class Schedule(NamedTuple):
    """A `Plan`, with the columns and the buffers that the chain needs to follow it."""

    clusters: Clusters
    rates: Floats
    min_probability: float
    max_size: int  # of a cluster


class Plan(NamedTuple):
    variables: Matrix  # the members of each cluster, and then the tracked variables
    sizes: Matrix  # of the clusters
    move_counts: Matrix  # of each cluster, in one round
    rates: Floats  # update probability ÷ prior odds of each variable, or NaN if in `variables`
    min_probability: float  # of an update
    leads: Matrix

    def build_schedule(self, design: Design) -> Schedule:
        max_rounds = _MAX_ODDS_PER_ITERATION / (self.sizes * self.move_counts)
        round_counts = 2 ** np.log2(np.clip(max_rounds, 1, DRAWS_PER_ITERATION)).astype(int)
        columns = design.extract(self.variables)
        return Schedule(
            allocate_clusters(self.variables, columns, self.sizes, self.move_counts, round_counts),
            self.rates,
            self.min_probability,
            int(self.sizes.max(initial=0)),
        )


class Correlations:
    """Partial correlations of the columns of X given Z, cached by column."""

    def __init__(self, design: Design) -> None:
        self._design, self._rows = design, dict[int, Matrix]()
        curvatures = design.compute_curvatures(design.reference_weights)
        self._scale = np.where(curvatures > 0, curvatures, np.inf) ** -0.5

    def compute_rows(self, variables: Matrix) -> Matrix:
        """Return the float32 correlations of each of `variables` with all variables."""
        design, scale = self._design, self._scale
        missing = np.array([j for j in variables.tolist() if j not in self._rows], int)
        for first in range(0, len(missing), 32):
            block = missing[first : first + 32]
            weighted = design.extract(block) * design.reference_weights * scale[block, None]
            rows = (design.multiply_transposed(weighted) * scale).astype(np.float32)
            self._rows.update(zip(block.tolist(), rows, strict=True))
        return np.array([self._rows[j] for j in variables.tolist()]).reshape(-1, len(scale))


def build_search_plan(conditionals: Conditionals) -> Plan | None:
    """Return a step of forward selection, or None if no excluded variable has strong evidence."""
    log_factor, is_included = conditionals.compute_log_factor(), conditionals.beta != 0
    logodds = np.where(is_included, -np.inf, conditionals.logodds + log_factor)
    if not ((logodds > 0) & (log_factor > _MIN_LEAD_LOG_FACTOR)).any():
        return None
    candidates = select_largest(logodds, _SEARCH_SIZE)
    included = np.flatnonzero(is_included)
    weakest = included[select_largest(-log_factor[included], _SEARCH_SIZE)]
    variables = np.append(weakest, candidates)
    sizes, move_counts = np.array([len(variables)]), np.array([_SEARCH_MOVE_COUNT])
    return Plan(variables, sizes, move_counts, np.full(len(logodds), np.nan), 0.0, candidates[:0])


def build_plan(
    design: Design,
    correlations: Correlations,
    conditionals: Conditionals,
    pip: Floats,
    error: Floats | None = None,
) -> Plan:
    """Return the plan for the state of `conditionals`, and earlier estimates `pip`.

    `error` has the largest standard errors of any imprecise runs, after which the plan is broader.
    """
    p, log_factor = len(pip), conditionals.compute_log_factor()
    leads = _select_leads(correlations, conditionals, pip, np.zeros(p) if error is None else error)
    if p <= _MAX_SINGLE_CLUSTER_SIZE:
        groups, lead_counts = [np.arange(p)], np.array([round(pip.sum())])
    else:
        groups, lead_counts = _build_clusters(correlations, conditionals, pip, leads)
    sizes = np.array([len(group) for group in groups], int)
    members = np.concatenate([np.empty(0, int), *groups])

    priority = np.maximum(pip, compute_probability(conditionals.logodds + log_factor))
    if p * design.row_count > _MAX_ENTRIES_TO_TRACK_ALL:
        priority[priority < _MIN_TRACKED_PIP] = -np.inf
    priority[members] = -np.inf
    tracked = np.sort(select_largest(priority, _MAX_TRACKED_ENTRIES // design.row_count))
    variables = np.append(members, tracked)

    prior = compute_probability(conditionals.logodds)
    rates = np.maximum(np.exp(np.minimum(log_factor, 300)), pip / np.maximum(prior, 1e-300))
    rates[variables] = np.nan
    entry_count = _SAMPLED_ENTRY_COUNTS[error is not None]
    min_probability = min(entry_count / design.row_count / p, _MAX_MIN_PROBABILITY)
    return Plan(variables, sizes, lead_counts + 1, rates, min_probability, leads)


def has_unplanned_signal(
    plan: Plan, correlations: Correlations, conditionals: Conditionals, pip: Floats
) -> bool:
    """Return whether a variable with strong evidence is not represented by a lead."""
    is_strong = _find_strong_variables(conditionals, pip) & (pip > 0.5)
    if len(pip) <= _MAX_SINGLE_CLUSTER_SIZE or len(plan.leads) >= _MAX_LEADS:
        return False
    rows = correlations.compute_rows(plan.leads)[:, is_strong]
    return bool((np.abs(rows).max(axis=0, initial=0) < _HIGH_CORRELATION).any())


def select_largest(values: Floats, count: int) -> Matrix:
    """Return the indices of up to `count` of the largest `values` above -inf, the largest first."""
    indices = np.flatnonzero(values > -np.inf)
    # Rounding makes the order of equal columns independent of the units of y.
    return indices[np.argsort(-values[indices].astype(np.float32), kind="stable")[:count]]


def _find_strong_variables(conditionals: Conditionals, pip: Floats) -> Matrix:
    """Return a mask of the included variables that have evidence of an effect.

    Moderate evidence occurs by chance in a dense model, so it needs the support of `pip`.
    """
    log_factor, logodds = conditionals.compute_log_factor(), conditionals.logodds
    is_supported = pip > _MIN_PIP_TO_PRIOR * compute_probability(logodds)
    has_evidence = log_factor > _MIN_LEAD_LOG_FACTOR * np.where(is_supported, 1, 3)
    is_probable = logodds + log_factor > _MIN_LEAD_LOGODDS
    return np.asarray((conditionals.beta != 0) & is_probable & has_evidence)


def _select_leads(
    correlations: Correlations, conditionals: Conditionals, pip: Floats, error: Floats
) -> Matrix:
    """Return the included variables with strong evidence, then some probable or slow ones."""
    strength = np.where(_find_strong_variables(conditionals, pip), pip, -np.inf)
    leads = select_largest(strength, _MAX_LEADS)
    min_pip = np.maximum(
        _MIN_WEAK_LEAD_PIP, _MIN_PIP_TO_PRIOR * compute_probability(conditionals.logodds)
    )
    for values, threshold, count in (
        (pip, min_pip, max(_MAX_WEAK_LEADS, len(leads))),
        (error * (pip > min_pip / 3), _MIN_SLOW_ERROR, max(_MAX_SLOW_LEADS, len(leads))),
    ):
        priority, added = np.where(values > threshold, values, -np.inf), leads
        for _ in range(count):
            rows = correlations.compute_rows(added)
            priority[np.abs(rows).max(axis=0, initial=0) > _HIGH_CORRELATION] = -np.inf
            priority[added] = -np.inf
            if not len(added := select_largest(priority, 1)):
                break
            leads = np.append(leads, added)
    return leads


def _build_clusters(
    correlations: Correlations, conditionals: Conditionals, pip: Floats, leads: Matrix
) -> tuple[list[Matrix], Matrix]:
    """Return the variables of each cluster, and its number of leads."""
    if not len(leads):
        return [], leads
    rows = correlations.compute_rows(leads)
    is_candidate = np.abs(rows).max(axis=0) >= MIN_CORRELATION
    is_candidate[leads] = True
    candidates = np.flatnonzero(is_candidate & (conditionals.curvature > 0))
    leads, rows = leads[np.isin(leads, candidates)], rows[np.isin(leads, candidates)][:, candidates]
    lead_columns = np.searchsorted(candidates, leads)
    replacing, joining = _compare_with_leads(
        Conditionals(*(values[candidates] for values in conditionals)), rows, lead_columns
    )
    strength = np.abs(rows)
    is_proxy = (replacing > -_MAX_LOG_ODDS_DEFICIT) & (strength >= MIN_CORRELATION)
    is_probable = (joining > -_MAX_LOG_ODDS_DEFICIT) | (pip[candidates] > _MIN_TRACKED_PIP)
    thresholds = np.sort(strength, axis=1)[:, -_NEIGHBOR_COUNT:][:, :1]
    is_neighbor = (strength >= _HIGH_CORRELATION) & (is_probable | (strength >= thresholds))
    affinity = np.where(is_proxy | is_neighbor, strength + is_proxy, 0)
    affinity[np.arange(len(leads)), lead_columns] = 3

    # Leads are linked if they are correlated, or if one variable could replace either.
    replaces = (is_proxy & (replacing > -_MAX_LOG_ODDS_DEFICIT / 2)).astype(np.float32)
    labels = _link_leads(strength[:, lead_columns] + (replaces @ replaces.T > 0))
    owners = np.where(affinity.any(axis=0), labels[affinity.argmax(axis=0)], -1)
    priority = np.maximum(np.where(is_proxy, replacing, -np.inf).max(axis=0), joining)
    priority[lead_columns] = np.inf
    cluster_labels, lead_counts = np.unique(labels, return_counts=True)
    groups = []
    for label in cluster_labels:
        members = np.flatnonzero(owners == label)
        is_close = strength[:, members].max(axis=0) >= _HIGH_CORRELATION
        close = select_largest(np.where(is_close, priority[members], -np.inf), _MAX_CLUSTER_SIZE)
        distant = np.where(is_close, -np.inf, priority[members])
        members = members[np.append(close, select_largest(distant, _MAX_DISTANT_MEMBERS))]
        groups.append(candidates[np.sort(members)])
    return groups, lead_counts


def _compare_with_leads(
    conditionals: Conditionals, correlations: Matrix, leads: Matrix
) -> tuple[Floats, Floats]:
    """Return approximate log-odds of each variable replacing each lead, and of joining them all.

    The coefficients of the leads are integrated out. Columns are scaled to a curvature of 1.
    """
    beta, gradient, curvature, logodds, precision = conditionals
    scale, precision = np.sqrt(curvature), precision / curvature + _RIDGE
    covariance = np.linalg.inv(correlations[:, leads] + np.diag(precision[leads]))
    is_other = np.ones(len(beta), bool)
    is_other[leads] = False
    score = gradient / scale + (beta * scale)[leads] @ correlations + is_other * beta * scale
    mean, projections = covariance @ score[leads], covariance @ correlations
    score -= mean @ correlations
    remainder = np.maximum(1 - np.einsum("kj,kj->j", projections, correlations), 0)

    def compute_logodds(score: Floats, curvature: Floats) -> Floats:
        log_factor = score**2 / (curvature + precision) - np.log1p(curvature / precision)
        return np.asarray(np.clip(logodds, -1e6, 1e6) + log_factor / 2)

    variance = covariance.diagonal()[:, None]
    replacing = compute_logodds(
        score + projections * mean[:, None] / variance, remainder + projections**2 / variance
    )
    replacing -= np.maximum(replacing[np.arange(len(leads)), leads], 0)[:, None]
    return replacing, compute_logodds(score, remainder)


def _link_leads(links: Floats) -> Matrix:
    """Return a cluster label for each lead, merging the strongest `links` first."""
    labels = np.arange(len(links))
    first, second = np.nonzero(np.triu(links >= MIN_CORRELATION, 1))
    for edge in select_largest(links[first, second], _MAX_LEADS_PER_CLUSTER * len(links)):
        is_merged = (labels == labels[first[edge]]) | (labels == labels[second[edge]])
        if is_merged.sum() <= _MAX_LEADS_PER_CLUSTER:
            labels[is_merged] = labels[first[edge]]
    return labels
