"""A restart of a normal mixture, in warm-up, from the well-separated clusters of its data.

Wide components that each cover several clusters are a stable mode: no split of one component gains
likelihood while the others stay wide. So the sorted data are divided into k intervals by optimal
k-means (Fisher 1958, "On grouping for maximum homogeneity"), with k chosen by BIC. A draw from the
mode of that partition has a log likelihood of about its maximum less χ²/2, with one degree of
freedom for each parameter. If a chain is far below that, its allocations are set to the partition
for a few iterations. The other kernels then merge any clusters that the posterior does not support.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.allocations import (
    AllocationKernel,
    AllocationWorkspace,
    Mixture,
    allocate_workspace,
    store_labels,
)
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar

_MIN_CLUSTER_COUNT = 3
_CUTS_PER_COMPONENT = 3  # candidates at the widest gaps, and as many at quantiles
_FIRST_ITERATION, _LAST_ITERATION = 20, 400  # between which the end of a window may restart a chain
_FORCED_ITERATION_COUNT = 5
_DEFICIT_STANDARD_ERRORS = 4.0


class Partition(NamedTuple):
    sizes: Ints  # of the clusters, in the order of the sorted data
    min_log_likelihood: float  # of a draw from its mode, without the factors of 2π


def find_partition(y: Floats, max_count: int, has_shared_precision: bool) -> Partition | None:
    """Return the clusters of the sorted `y`, or None if it has too few that are well separated."""
    size, cut_count = len(y), min(_CUTS_PER_COMPONENT * max_count, 200)
    gaps = 1 + np.argsort(np.diff(y), kind="stable")[-cut_count:]
    cuts = np.union1d(gaps, np.linspace(0, size, cut_count).astype(int))
    centered = y - y.mean()
    counts, sums, squares = (
        totals - totals[:, None]
        for totals in (np.append(0, np.cumsum(centered**p))[cuts] for p in range(3))
    )
    # The sum of squared deviations of the interval from each cut to each later cut.
    costs = np.where(counts > 0, np.maximum(squares - sums**2 / np.maximum(counts, 1), 0), np.inf)
    totals, paths = costs[0], np.column_stack([np.zeros_like(cuts), np.arange(len(cuts))])
    best_score, best = -math.inf, None
    for count in range(1, min(max_count, size // 2) + 1):
        starts, ends = paths[-1, :-1], paths[-1, 1:]
        if not 0 < totals[-1] < math.inf:
            break
        sizes, variance = counts[starts, ends], totals[-1] / (size - count)
        variances = (costs[starts, ends] + variance) / sizes
        variances = np.full(count, variance) if has_shared_precision else variances
        log_heights = np.log(sizes / size) - 0.5 * np.log(variances)
        parameter_count = (2 if has_shared_precision else 3) * count
        score = sizes @ log_heights - 0.5 * parameter_count * math.log(size)
        if score > best_score:
            means = y.mean() + sums[starts, ends] / sizes
            best_score, best = score, (sizes, np.array([log_heights, means, 1 / variances]))
        extended = totals[:, None] + costs
        totals = extended.min(axis=0)
        paths = np.column_stack([paths[extended.argmin(axis=0)], np.arange(len(cuts))])
    if best is None or len(best[0]) < _MIN_CLUSTER_COUNT:
        return None
    mean_deficit = 0.5 * (2 if has_shared_precision else 3) * len(best[0])
    max_deficit = mean_deficit + _DEFICIT_STANDARD_ERRORS * math.sqrt(mean_deficit)
    return Partition(best[0].astype(int), _compute_log_likelihood(y, best[1]) - max_deficit)


def _compute_log_likelihood(y: Floats, parameters: Floats) -> float:
    """Return the log likelihood for the `parameters` (log(w√τ), μ or τ; component)."""
    log_densities = np.full(len(y), -np.inf)
    for log_height, mean, precision in parameters.T:
        terms = log_height - 0.5 * precision * (y - mean) ** 2
        log_densities = np.logaddexp(log_densities, np.where(np.isnan(terms), -np.inf, terms))
    return float(log_densities.sum())


class RestartKernel(NamedTuple):
    """It must follow the kernel `allocations`, and precede the updates of the components."""

    allocations: AllocationKernel
    partition: Partition

    def init_state(self, context: KernelContext) -> KernelState:
        return _RestartState(self, context)


class _Restart(NamedTuple):
    remaining_count: Ints  # of iterations in which the allocations are set
    labels: Ints  # (observation), counted from 0


class _RestartState(KernelState):
    warmup: _Restart

    def __init__(self, kernel: RestartKernel, context: KernelContext) -> None:
        self._partition, (self._mixture, program) = kernel.partition, kernel.allocations
        self._registers = context.get_registers(program)
        workspace = allocate_workspace(self._mixture)
        restart = _Restart(allocate_scalar(0), workspace.labels)
        step = _step_restart.bind(
            context.chain.state, restart.remaining_count, self._mixture, workspace
        )
        super().__init__([step], warmup=restart, adaptation=self)

    def update_parameters(self, window: AdaptationWindow) -> None:
        self.warmup.remaining_count[0] = 0
        if window.is_final or not _FIRST_ITERATION <= window.iteration <= _LAST_ITERATION:
            return
        parameters = self._registers.run(self._registers.prologue).reshape(3, -1)
        sizes, min_log_likelihood = self._partition
        if _compute_log_likelihood(self._mixture.y, parameters) < min_log_likelihood:
            # The heaviest components keep the order of their means, as their priors may differ.
            log_weights = parameters[0] - 0.5 * np.log(parameters[2])
            labels = np.argsort(-log_weights, kind="stable")[: len(sizes)]
            self.warmup.labels[:] = labels[np.argsort(parameters[1, labels])].repeat(sizes)
            self.warmup.remaining_count[0] = _FORCED_ITERATION_COUNT


@native_function
def _step_restart(
    state: Floats, remaining_count: Ints, mixture: Mixture, workspace: AllocationWorkspace
) -> int:
    if remaining_count[0]:
        remaining_count[0] -= 1
        store_labels(state, mixture, workspace)
    return 0
