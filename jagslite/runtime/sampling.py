"""The warm-up and sampling loops of one call, with their stopping criteria and warnings."""

import math
import time
from pathlib import Path
from typing import Any

from jagslite.errors import ConvergenceWarning, Error, LimitError, UsageError
from jagslite.results.convergence import assess_convergence
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace
from jagslite.runtime import arguments, monitors
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.checkpointing import CheckpointWriter
from jagslite.runtime.convergence_checks import check_run, find_redundant_nodes
from jagslite.runtime.labels import find_labels
from jagslite.runtime.posterior_checks import check_posterior
from jagslite.runtime.run import Run
from jagslite.runtime.scheduler import ChainScheduler
from jagslite.runtime.shared_model import SharedModel
from jagslite.runtime.storage.chain_states import ChainStates
from jagslite.runtime.storage.recording import Recording, Request
from jagslite.runtime.storage.run_record import RunRecord, WarmupRecord
from jagslite.warning_context import emit_warning

INTERRUPTED_PREFIX = "Interrupted."
WARMUP_TIME_FRACTION = 0.5  # of `max_seconds`
_MAX_LENGTH_RATIO = 200  # to the draws that an independent sampler would need to reach `ess`
_MAX_EXTENDED_BYTES = 20_000_000_000  # so that chains that never reach `ess` do not fill the disk
_MIN_GROWTH, _MAX_GROWTH = 1.3, 4.0  # of the chains' length between two tests of `ess`


class StoppingCriteria:
    """Holds the `ess` and `max_seconds` arguments. The time counts from construction."""

    def __init__(self, ess: Any, max_seconds: Any) -> None:
        self.ess = arguments.validate_positive_number("ess", ess)
        self._max_seconds = arguments.validate_positive_number("max_seconds", max_seconds)
        self._start_time = time.monotonic()

    def get_deadline(self, fraction: float = 1.0) -> float:
        """Return the value of `time.monotonic` at which `fraction` of `max_seconds` has passed."""
        return self._start_time + fraction * (self._max_seconds or math.inf)


def run_warmup(
    runner: ChainRunner,
    warmup: int,
    request: Request,
    scheduler: ChainScheduler,
    checkpoints: CheckpointWriter,
) -> None:
    """Advance the adapting chains to iteration `warmup`. Checkpoints record `request`."""

    def save_checkpoint(path: Path) -> None:
        from jagslite.runtime.storage.saving import save_warmup

        states = ChainStates(None, runner.copy_states())
        states.create_checkpoint(runner.compiled)
        save_warmup(WarmupRecord(runner.compiled.spec, request, states, warmup), path)

    runner.update(
        warmup - runner.iteration, scheduler, lambda _: checkpoints.write_if_due(save_checkpoint)
    )
    if scheduler.interrupted:
        checkpoints.write_checkpoint(save_checkpoint)
        raise KeyboardInterrupt
    if runner.iteration < warmup:
        emit_warning(
            f"Warm-up took half of `max_seconds`, so it stopped after {runner.iteration:,} of "
            f"{warmup:,} iterations."
        )


def run_sampling(
    model: SharedModel,
    runner: ChainRunner,
    recording: Recording,
    criteria: StoppingCriteria,
    scheduler: ChainScheduler,
    checkpoints: CheckpointWriter,
    check: bool,
) -> Fit:
    """End adaptation and fill `recording`, extending it until `criteria` are met.

    If `check` is true, a fit that fails the convergence checks gives a warning.
    """

    def save_checkpoint(path: Path) -> None:
        _build_fit(model, runner, recording).save(path)

    def write_due_checkpoint(_: int) -> None:
        if recording.draw_count:
            checkpoints.write_if_due(save_checkpoint)

    if runner.is_adapting:
        runner.end_adaptation()
        check_posterior(runner.compiled, runner.chains)
    if not recording.sweep_count:
        recording.start_states = runner.copy_states()
    max_draws = _compute_max_draws(recording, criteria.ess or 1)
    unmet_criteria: list[str] = []
    while True:
        runner.record(recording, scheduler, write_due_checkpoint)
        if not recording.draw_count:
            scheduler.raise_if_interrupted()
            raise UsageError("`max_seconds` ran out before the first draw", fix="Lower `thin`.")
        fit = _build_fit(model, runner, recording)
        if criteria.ess is None or scheduler.interrupted:
            break
        try:
            min_ess, _, unmet_criteria = assess_convergence(
                fit, criteria.ess, lambda: find_redundant_nodes(runner.compiled, runner.chains[0])
            )
        except KeyboardInterrupt:
            scheduler.interrupted = True
        if not unmet_criteria or scheduler.is_stopped or recording.draw_count >= max_draws:
            break
        growth = min(max(1.1 * criteria.ess / max(min_ess, 1.0), _MIN_GROWTH), _MAX_GROWTH)
        try:
            recording.resize(min(math.ceil(growth * recording.draw_count), max_draws))
        except LimitError as error:
            emit_warning(f"The chains were not extended, and the fit keeps its draws: {error}")
            break
        except KeyboardInterrupt:
            scheduler.interrupted = True
            break

    try:
        checkpoints.write_checkpoint(lambda path: _derive_nodes(fit, recording).save(path))
    except KeyboardInterrupt:
        scheduler.interrupted = True
        emit_warning("The last checkpoint was not saved: writing it was interrupted.")
    check_posterior(runner.compiled, runner.chains)
    _warn_of_early_stop(recording, criteria, scheduler, unmet_criteria)
    is_checked = check and not unmet_criteria and not scheduler.interrupted
    try:
        if recording.is_on_disk:
            fit = _build_fit(model, runner, recording, recording.read_small_traces())
        _check_draws(runner, recording, fit, is_checked)
    except KeyboardInterrupt:  # the checks of a large fit take a long time
        emit_warning(f"{INTERRUPTED_PREFIX} The fit holds its draws, but they were not checked.")
    return _derive_nodes(fit, recording)


def _derive_nodes(fit: Fit, recording: Recording) -> Fit:
    """Return `fit` with the derived nodes of the fit that it continues."""
    try:
        for relations, data in recording.derivations:
            fit = fit.derive_nodes(relations, data)
    except (Error, KeyboardInterrupt) as error:  # the new draws must not be lost
        reason = error.cause if isinstance(error, Error) else "that was interrupted"
        emit_warning(f"Some derived nodes were not computed for the longer run: {reason}")
    return fit


def _check_draws(runner: ChainRunner, recording: Recording, fit: Fit, check: bool) -> None:
    """Warn of NaN in the draws and, if `check` is true, of chains that have not converged."""
    graph, traced = runner.compiled.graph, recording.monitors.traced
    monitors.warn_of_nan(graph, traced, recording.rows[:, : recording.draw_count])
    monitors.warn_of_nan(graph, recording.monitors.averaged, recording.moments[:, :1])
    if check and (messages := check_run(runner.compiled, runner.chains, fit)):
        emit_warning(" ".join(messages), ConvergenceWarning)


def _warn_of_early_stop(
    recording: Recording,
    criteria: StoppingCriteria,
    scheduler: ChainScheduler,
    unmet_criteria: list[str],
) -> None:
    length = f"{recording.draw_count:,} draws per chain"
    if scheduler.interrupted:
        emit_warning(f"{INTERRUPTED_PREFIX} The fit holds the {length} that were made.")
    elif unmet_criteria:
        reason = "`max_seconds` ran out" if scheduler.is_stopped else "Sampling gave up"
        advice = [] if scheduler.is_stopped else ["With a larger `thin` it runs for longer."]
        message = " ".join([f"{reason} after {length}.", *unmet_criteria, *advice])
        emit_warning(message, ConvergenceWarning)
    elif recording.remaining_sweep_count and criteria.ess is None:
        requested = recording.request.draws
        emit_warning(f"`max_seconds` ran out after {length}, of the {requested:,} requested.")


def _compute_max_draws(recording: Recording, ess: float) -> int:
    """Return the chain length at which sampling stops without having reached `ess`."""
    capacity = _MAX_EXTENDED_BYTES // (recording.chain_count * max(recording.bytes_per_draw, 1))
    independent_draws = max(recording.request.draws, math.ceil(ess / recording.chain_count))
    return min(capacity, _MAX_LENGTH_RATIO * independent_draws)


def _build_fit(
    model: SharedModel,
    runner: ChainRunner,
    recording: Recording,
    copied_traces: dict[str, Trace] | None = None,
) -> Fit:
    """Return a fit whose traces are views of `recording`, except for `copied_traces`."""
    spec, request, draw_count = model.spec, recording.request, recording.draw_count
    traces = monitors.build_traces(recording.monitors.traced, recording.rows[:, :draw_count])
    traces |= copied_traces or {}
    stacked = monitors.split_by_monitor(recording.monitors.averaged, recording.moments.copy())
    moments = {name: (values[:, 0], values[:, 1]) for name, values in stacked.items()}
    first_iteration = runner.iteration - recording.sweep_count + request.thin
    iterations = range(first_iteration, first_iteration + request.thin * draw_count, request.thin)
    states = ChainStates(recording.start_states, runner.copy_states())
    return Fit(
        traces,
        run=Run(RunRecord(spec, request, states, iterations, traces, moments), model),
        labels=find_labels(runner.compiled.graph, spec.data.labels, spec.data.axis_labels),
        iterations=iterations,
        divergences=recording.divergences,
        moments=moments,
        sample_statistics=recording.get_statistics(),
    )
