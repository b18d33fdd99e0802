"""Runs of the chain, of increasing length, until the inclusion probabilities are precise.

Forward selection gives the first state. Each run then has a plan that is built from the run
before it and stays fixed, so that its transitions are exact. Only the last run is reported.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.errors import ConvergenceWarning
from jagslite.selection.intervals import compute_probability
from jagslite.selection.kernels import Floats
from jagslite.selection.mcmc.chain import (
    Chain,
    Draw,
    allocate_tables,
    compute_conditionals,
    compute_jump_period,
)
from jagslite.selection.mcmc.pairs import find_correlated_pairs, select_pair
from jagslite.selection.mcmc.schedule import (
    Conditionals,
    Correlations,
    Plan,
    build_plan,
    build_search_plan,
    has_unplanned_signal,
)
from jagslite.selection.mcmc.single_site import MAX_PASS_PROBABILITY, Components, add_components
from jagslite.selection.problem import Settings
from jagslite.warning_context import emit_warning

_MAX_SEARCH_STEPS = 100
_WARMUP_LENGTHS = (12, 20)
_FIRST_LENGTH = 192
_MIN_GROWTH, _MAX_GROWTH = 2, 8  # of the length, from one run to the next
_TARGET_ERROR, _WARNING_ERROR = 0.02, 0.05  # the largest standard error of a `pip`
_MAX_SIZE_ERROR = 0.2  # standard error of the number of variables, in standard deviations
_BATCH_COUNT = 16
_MIN_JUMP_COUNT = 16  # of proposals of another mode in a run, however large X is
_MAX_COMPONENTS = 256  # per tracked variable
_ITERATIONS_PER_PASS, _MAX_PASSES, _PASS_BLOCK_SIZE = 16, 32, 4
_MAX_MEAN_COST = 4 * 10**6  # in multiply-adds of a run after the first, per unit of `maxiter`


class Run(NamedTuple):
    """Rao-Blackwellised estimates. `Components` have one row per batch of iterations."""

    plan: Plan
    tracked: Components  # of `plan.variables`
    untracked: Components  # of all variables, from passes over X
    pip: Floats
    beta: Floats
    pip_error: Floats  # Monte Carlo standard error
    draws: list[Draw]

    def compute_size_error(self) -> float:
        """Return the standard error of the mean number of variables, in standard deviations."""
        sizes = np.array([len(draw.included) for draw in self.draws], float)
        return float(_compute_standard_error(sizes) / max(sizes.std(), 1))

    def find_convergence_problem(self) -> str | None:
        """Return the reason why the estimates are not reliable, or None if they are."""
        if (error := self.pip_error.max()) > _WARNING_ERROR:
            return f"the largest `pip_error` is {error:.3f}"
        if len(self.draws) < _FIRST_LENGTH:
            return f"`pip_error` needs at least {_FIRST_LENGTH}"
        if self.compute_size_error() > _MAX_SIZE_ERROR:
            return "the number of included variables mixes slowly, so `model_size()` is imprecise"
        return None


def run_until_precise(
    chain: Chain, correlations: Correlations, max_length: int, report_progress: Callable[[], object]
) -> Run:
    """Return the last run of `chain`, of at most `max_length` iterations."""
    design = chain.design
    conditionals = _run_forward_selection(chain)
    pip = compute_probability(conditionals.logodds + conditionals.compute_log_factor())
    for length in _WARMUP_LENGTHS:
        plan = build_plan(design, correlations, conditionals, pip)
        run, conditionals = _run_plan(chain, plan, length, report_progress)
        pip = run.pip

    length, pip_error = min(_FIRST_LENGTH, max_length), None
    while True:
        plan, chain.cost = build_plan(design, correlations, conditionals, pip, pip_error), 0
        chain.jump_period = min(compute_jump_period(design), -(-length // _MIN_JUMP_COUNT))
        run, conditionals = _run_plan(chain, plan, length, report_progress)
        pip, error = run.pip, run.pip_error.max()
        pip_error = run.pip_error if pip_error is None else np.maximum(pip_error, run.pip_error)
        growth = max(error / _TARGET_ERROR, run.compute_size_error() / _MAX_SIZE_ERROR) ** 2
        if growth <= 1 and not has_unplanned_signal(plan, correlations, conditionals, pip):
            break
        max_cost = _MAX_MEAN_COST * max(max_length, Settings.maxiter)
        limit = min(max_length, length * max_cost // max(chain.cost, 1))
        if limit < _MIN_GROWTH * length:
            break
        # After the first run, the broader plan is often enough.
        max_growth = _MAX_GROWTH if length > _FIRST_LENGTH else _MIN_GROWTH
        length = min(int(length * np.clip(1.5 * growth, _MIN_GROWTH, max_growth)), limit)
    if reason := run.find_convergence_problem():
        emit_warning(
            f"The chain has not converged in {length} iterations (maxiter={max_length}): {reason}. "
            "Increase `maxiter`.",
            ConvergenceWarning,
        )
    return run


def _run_forward_selection(chain: Chain) -> Conditionals:
    """Add variables and pairs with strong evidence until none remains. Return the conditionals."""
    pairs = find_correlated_pairs(chain.design)
    for _ in range(_MAX_SEARCH_STEPS):
        (conditionals,) = compute_conditionals(chain.design, [chain.copy_state()])
        if plan := build_search_plan(conditionals):
            schedule = plan.build_schedule(chain.design)
            chain.step(schedule, *allocate_tables(schedule))
        elif pair := select_pair(conditionals, pairs):
            chain.add_variables(*pair)
        else:
            break
    return conditionals


def _run_plan(
    chain: Chain, plan: Plan, length: int, report_progress: Callable[[], object]
) -> tuple[Run, Conditionals]:
    """Return a run of `length` iterations, and the conditionals at its last state.

    For an untracked variable with indicator γ and conditional inclusion probability f, `pip` is
    E[γ max(1 - c/f, 0)] + E[min(f, c)]. Every iteration estimates the first term, and a few passes
    over X the second, whose variance the bound c limits.
    """
    schedule, variables, p = plan.build_schedule(chain.design), plan.variables, len(plan.rates)
    pass_count = min(-(-length // _ITERATIONS_PER_PASS), _MAX_PASSES) if len(variables) < p else 1
    rows = [
        np.arange(length) * count // length for count in (min(length, _MAX_COMPONENTS), pass_count)
    ]
    tables = [
        np.zeros((indices[-1] + 1, *table.shape))
        for indices, table in zip(rows, allocate_tables(schedule), strict=True)
    ]
    draws, states = [], []
    for tracked_row, untracked_row, is_last in zip(
        *rows, np.diff(rows[1], append=pass_count), strict=True
    ):
        draws.append(chain.step(schedule, tables[0][tracked_row], tables[1][untracked_row]))
        if is_last:
            states.append(chain.copy_state())
        report_progress()
    for table, indices in zip(tables, rows, strict=True):
        table[:, :2] /= np.bincount(indices)[:, None, None]

    for first in range(0, pass_count, _PASS_BLOCK_SIZE):
        block = compute_conditionals(chain.design, states[first : first + _PASS_BLOCK_SIZE])
        for table, conditionals in zip(tables[1][first:], block, strict=False):
            logodds = conditionals.logodds + conditionals.compute_log_factor()
            probability = np.minimum(compute_probability(logodds), MAX_PASS_PROBABILITY)
            add_components(table, probability, *conditionals.compute_moments(), chain.rng)
    tracked, untracked = (Components(*table.transpose(1, 0, 2)) for table in tables)

    def combine(compute: Callable[[Components], Floats]) -> Floats:
        values = compute(untracked)
        values[variables] = compute(tracked)
        return values

    pip = combine(lambda components: components.probability.mean(axis=0))
    beta = combine(lambda components: components.effect.mean(axis=0)) / np.maximum(pip, 1)
    error = combine(lambda components: _compute_standard_error(components.probability))
    return Run(plan, tracked, untracked, np.minimum(pip, 1), beta, error, draws), conditionals


def _compute_standard_error(values: Floats) -> Floats:
    """Return the standard error of the mean over the first axis, by batch means."""
    batches = np.array_split(values, min(_BATCH_COUNT, len(values)))
    means = np.array([batch.mean(axis=0) for batch in batches])
    return np.asarray(means.std(axis=0) / np.sqrt(max(len(means) - 1, 1)))
