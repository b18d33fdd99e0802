"""How well one chain mixes, and the number of transitions in each of its iterations.

During warm-up, every fifth position is stored. At the end of a window, the lag-5 autocorrelation ρ
of the slowest variable gives the autocorrelation time of a first-order autoregression,

    τ = (1 + ρ^(1/5)) / (1 − ρ^(1/5)).

A continuous variable enters by its ranks, as in the bulk ESS (Vehtari et al. 2021). Otherwise one
short excursion into a heavy tail would dominate the variance, and so τ.

If τ is large, each later iteration repeats the chain's kernel K, as Kʳ with r ≈ τ / target. Kʳ
leaves the posterior invariant because K does, and r is constant once warm-up has ended.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, Mask, allocate_padded_array
from jagslite.jit.random_streams import ADAPTING, ITERATION
from jagslite.mcmc.adaptation.history import History, allocate_history, append_row, get_latest_rows
from jagslite.mcmc.composite import StepTable, run_steps
from jagslite.mcmc.kernel import AdaptationWindow, allocate_scalar
from jagslite.planner.state import PlannerState

_STRIDE = 5  # iterations between two stored positions


@dataclass(frozen=True)
class RepetitionConfig:
    """Thresholds that affect efficiency only. Autocorrelation times are in iterations."""

    # Until here the chain may be far from the typical set, so its range is discarded.
    transient_iteration_count: int = 100
    # A window of 200 iterations is the shortest that gives a usable estimate.
    min_row_count: int = 40
    max_row_count: int = 160
    # Elements of each relation, and in total, whose positions are stored.
    max_relation_size: int = 32
    max_variable_count: int = 256
    # Above this, the default 4,000 draws have an ESS below 200, which is close to a warning.
    max_autocorrelation_time: float = 20.0
    # This gives an ESS of 400, and the skipped transitions would have added under 1% to it.
    target_autocorrelation_time: float = 10.0
    # Below this, kernels have improved since the last window, and the count falls.
    min_autocorrelation_time: float = 4.0
    # A chain that needs more is rarely rescued by repetition.
    max_transition_count: int = 64
    # The estimated operands of one iteration, about 0.3 ms, so that a default run adds seconds.
    max_operand_count: int = 300_000


DEFAULT_REPETITION_CONFIG = RepetitionConfig()


class Repetition(NamedTuple):
    transition_count: Ints  # r
    # Transitions so far minus iterations so far. Kernels see their sum as the iteration, so each
    # transition has its own random streams.
    iteration_offset: Ints


class Extremes(NamedTuple):
    """The range of each variable's stored positions, indexed as the chain's state."""

    lowest: Floats
    highest: Floats


class MixingArrays(NamedTuple):
    repetition: Repetition
    extremes: Extremes
    state: Floats
    state_size: int
    state_indices: Ints  # of the columns of `history`
    history: History


@jit_helper(forceinline=True)
def run_iteration(context: Ints, steps: StepTable, mixing: MixingArrays) -> None:
    """Advance the chain by one iteration, which consists of r transitions."""
    iteration, repetition = context[ITERATION] + 1, mixing.repetition
    context[ITERATION] += repetition.iteration_offset[0]
    for _ in range(repetition.transition_count[0]):
        context[ITERATION] += 1
        run_steps(steps)
    repetition.iteration_offset[0] = context[ITERATION] - iteration
    context[ITERATION] = iteration
    if iteration % _STRIDE:
        return
    state, (lowest, highest) = mixing.state, mixing.extremes
    for k in range(mixing.state_size):
        lowest[k], highest[k] = min(lowest[k], state[k]), max(highest[k], state[k])
    if context[ADAPTING]:
        row = append_row(mixing.history)
        for k in range(mixing.history.row_size):
            row[k] = state[mixing.state_indices[k]]


class _Columns(NamedTuple):
    state_indices: Ints
    # The elements of a discrete relation are pooled, as one of them may change only a few times.
    groups: Ints
    is_continuous: Mask


def _select_columns(state: PlannerState, config: RepetitionConfig) -> _Columns:
    """Return evenly spaced variables of each relation, starting with the smallest relations."""
    dag = state.dag
    arrays = sorted(state.latent.split_by_relation(state.chain_variables), key=len)
    arrays = [array[:: math.ceil(len(array) / config.max_relation_size)] for array in arrays]
    sizes = np.array([len(array) for array in arrays], np.int64)
    variables = np.concatenate([sizes[:0], *arrays])[: config.max_variable_count]
    first_columns = (sizes.cumsum() - sizes).repeat(sizes)[: len(variables)]
    is_integer = dag.is_integer[variables] != 0
    groups = np.where(is_integer, first_columns, np.arange(len(variables)))
    return _Columns(dag.get_state_indices(variables), groups, ~is_integer)


def compute_ranks(rows: Floats) -> Floats:
    """Return the rank of each value in its column, from 0. Ties get their lowest rank."""
    columns, row_count = np.ascontiguousarray(rows.T), len(rows)
    order = columns.argsort(axis=1)
    order += np.arange(0, rows.size, row_count)[:, None]  # flat indices
    ordered, ranks = columns.take(order), np.empty(rows.size)
    sorted_ranks = np.zeros(columns.shape)
    sorted_ranks[:, 1:] = (ordered[:, 1:] != ordered[:, :-1]) * np.arange(1.0, row_count)
    ranks[order] = np.maximum.accumulate(sorted_ranks, axis=1)
    return np.ascontiguousarray(ranks.reshape(columns.shape).T)


def estimate_autocorrelation_time(rows: Floats, groups: Ints) -> float:
    """Return τ of the slowest group of columns of `rows`, or 1 if all columns are constant."""
    deviations, jumps = rows - rows[0], rows[1:] - rows[:-1]
    deviations -= deviations.sum(axis=0) / len(rows)
    jump_squares = np.bincount(groups, np.einsum("ij,ij->j", jumps, jumps))
    squares = np.bincount(groups, np.einsum("ij,ij->j", deviations, deviations))
    jump_ratio = float(np.fmin.reduce(jump_squares / (2 * squares), initial=1.0))
    autocorrelation = (1 - max(jump_ratio, 1 / len(rows))) ** (1 / _STRIDE)
    return float((1 + autocorrelation) / (1 - autocorrelation))


class MixingTracker:
    """Holds one chain's `MixingArrays`, and sets its number of transitions per iteration."""

    def __init__(self, planner_state: PlannerState, state: Floats) -> None:
        config = self._config = DEFAULT_REPETITION_CONFIG
        self._columns = planner_state.run_analysis(_select_columns, config)
        indices = self._columns.state_indices
        self.repetition = Repetition(allocate_scalar(1), allocate_scalar(0))
        self.extremes = Extremes(*allocate_padded_array(2 * len(state)).reshape(2, len(state)))
        self.history = allocate_history(config.max_row_count, len(indices))
        self.arrays = MixingArrays(
            self.repetition, self.extremes, state, len(state), indices, self.history
        )

    def end_window(self, window: AdaptationWindow) -> int:
        """Return the number of transitions that the window suggests, before any limit on cost."""
        config, columns, count = self._config, self._columns, self.repetition.transition_count[0]
        has_estimate = self.history.row_count[0] >= config.min_row_count and len(columns.groups)
        rows = get_latest_rows(self.history, config.max_row_count) if has_estimate else None
        self.history.row_count[0] = 0
        if window.iteration <= config.transient_iteration_count:
            self.extremes.lowest[:] = self.extremes.highest[:] = self.arrays.state
        if rows is None:
            return int(count)
        if columns.is_continuous.any():
            rows = np.where(columns.is_continuous, compute_ranks(rows), rows)
        time = estimate_autocorrelation_time(rows, columns.groups)
        # A chain that repeats already is slow, so weaker evidence suffices to repeat more.
        max_time = (
            config.max_autocorrelation_time if count == 1 else config.target_autocorrelation_time
        )
        if config.min_autocorrelation_time <= time <= max_time:
            return int(count)
        # A short window may underestimate τ severely, so it at most halves the count.
        min_ratio = config.min_row_count / (2 * len(rows))
        count = round(count * max(time / config.target_autocorrelation_time, min_ratio))
        return int(min(max(count, 1), config.max_transition_count))

    def set_transition_count(self, count: int, operand_count: float) -> None:
        """Set r to at most `count`, given the `operand_count` of one transition."""
        max_count = int(self._config.max_operand_count / operand_count)
        self.repetition.transition_count[0] = max(min(count, max_count), 1)
