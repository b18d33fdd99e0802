"""Posterior draws of any variables of a fit. Unmonitored ones are recovered by replaying the run.

A replay can differ from the original run: another processor or BLAS rounds differently, and a
sampler amplifies the difference until the two runs are unrelated. A saved draw of one variable and
a replayed draw of another would then not be a joint draw, and agreement of the monitored nodes
cannot exclude that. So a result comes either entirely from the saved draws or entirely from the
replay. The replay is also compared with the fit, to tell whether their draws pair up.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from jagslite.errors import DataError
from jagslite.jit.pointers import Floats, Ints
from jagslite.results import draw_storage
from jagslite.runtime.chain import Chain, ChainState
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.monitors import (
    Monitors,
    MonitorSpec,
    flatten_refs,
    resolve_monitor,
    split_by_monitor,
)
from jagslite.runtime.scheduler import ChainScheduler
from jagslite.runtime.shared_model import SharedModel
from jagslite.runtime.storage.recording import SHAPE_MISMATCH_MESSAGE, Recording
from jagslite.runtime.storage.run_record import RunRecord
from jagslite.warning_context import emit_warning

T = TypeVar("T")
_RELATIVE_TOLERANCE = 1e-9
_MAX_PREFETCH_BYTES = 100_000_000
_UNMONITORED_KEY = ""  # cannot be the text of a monitor
_MISMATCH_WARNING = (
    "The run of this fit cannot be replayed exactly, as it was made by another build of jagslite, "
    "processor or BLAS. The result needs unmonitored nodes, so all of it comes from new posterior "
    "draws, which do not pair up with the draws of the fit."
)


class _Replay(NamedTuple):
    variables: Ints
    draws: Floats  # (chain, draw, variable)
    matches_fit: bool


class _ReplayRequired(Exception):
    """An evaluation that has read saved draws also needs unmonitored variables."""


class PosteriorDraws:
    """Implements `draw_evaluation.Posterior` within `evaluate_consistently`."""

    def __init__(self, model: SharedModel, record: RunRecord) -> None:
        self._model, self._record = model, record
        self.iterations = record.iterations
        self._replay: _Replay | None = None
        self._uses_saved_draws = self._uses_replay = False  # in the current evaluation

    @property
    def keys(self) -> list[int]:
        return self._record.states.keys

    def evaluate_consistently(self, evaluate: Callable[[CompiledModel, "PosteriorDraws"], T]) -> T:
        """Return `evaluate(compiled, self)`, all of whose draws come from the same chains."""
        with self._model.lock:
            self._uses_saved_draws = self._uses_replay = False
            try:
                result = evaluate(self._model.compiled, self)
            except _ReplayRequired:
                self._uses_saved_draws, self._uses_replay = False, True
                result = evaluate(self._model.compiled, self)
            if self._uses_replay and self._replay and not self._replay.matches_fit:
                emit_warning(_MISMATCH_WARNING)
            return result

    def read_draws(self, variables: Ints) -> Floats:
        """Return joint posterior draws of `variables`, of shape (chain, draw, variable).

        The array is on disk if it is too large for memory.
        """
        traced = self._resolve_monitors(self._record.request.monitor)
        sources = [
            (spec.refs.ravel(), self._record.traces[text].columns) for text, spec in traced.items()
        ]
        if any(len(refs) != columns.shape[2] for refs, columns in sources):
            raise DataError(SHAPE_MISMATCH_MESSAGE)
        if self._uses_replay or not np.isin(variables, flatten_refs(traced)).all():
            if self._uses_saved_draws:
                raise _ReplayRequired
            self._uses_replay = True
            if self._replay is None or not np.isin(variables, self._replay.variables).all():
                self._replay = None  # frees the previous draws first
                self._replay = self._replay_run(traced, self._select_unmonitored(traced, variables))
            sources = [(self._replay.variables, self._replay.draws)]
        elif len(variables):
            self._uses_saved_draws = True
        shape = len(self.keys), len(self.iterations), len(variables)
        draws = draw_storage.allocate_draws(shape, *(columns for _, columns in sources))
        for refs, columns in sources:
            order, is_present = np.argsort(refs), np.isin(variables, refs)
            column_indices = order[np.searchsorted(refs, variables[is_present], sorter=order)]
            draw_storage.copy_columns(columns, column_indices, draws, np.flatnonzero(is_present))
        return draws

    def _select_unmonitored(self, traced: dict[str, MonitorSpec], variables: Ints) -> Ints:
        """Return the variables to add to a replay: all if they are few, to avoid another replay."""
        joint, monitored = self._model.compiled.joint, flatten_refs(traced)
        informed = [f.x.refs[f.x.is_symbolic] for f in joint.latent + joint.censored]
        unmonitored = np.setdiff1d(np.concatenate([variables, *informed]), monitored)
        if 8 * len(unmonitored) * len(self.keys) * len(self.iterations) <= _MAX_PREFETCH_BYTES:
            return unmonitored
        return np.setdiff1d(variables, monitored)

    def _resolve_monitors(self, texts: tuple[str, ...]) -> dict[str, MonitorSpec]:
        compiled = self._model.compiled
        return {text: resolve_monitor(compiled.graph, compiled.joint, text) for text in texts}

    def _replay_run(self, traced: dict[str, MonitorSpec], unmonitored: Ints) -> _Replay:
        """Record `unmonitored` with all the fit's monitors, from the start states if possible."""
        compiled, record = self._model.compiled, self._record
        if start_states := record.states.get_replay_states(compiled):
            chains = [Chain.from_state(compiled, state) for state in start_states]
        else:
            chains = record.states.restore_adapted_chains(compiled)
        traced = traced | {_UNMONITORED_KEY: MonitorSpec("", unmonitored)}
        with np.errstate(all="ignore"):
            averaged = self._resolve_monitors(record.request.moments)
            monitors = Monitors(compiled.planner_state, traced, averaged)
        request = record.request._replace(draws=len(self.iterations))
        recording = Recording(monitors, request, len(chains), keep_statistics=False)
        recording.trailing_sweep_count = record.sweep_count % request.thin
        runner, scheduler = ChainRunner(compiled, chains), ChainScheduler(None, None)
        runner.record(recording, scheduler)
        scheduler.raise_if_interrupted()
        matches_fit = bool(start_states) and self._is_reproduced(recording, runner.copy_states())
        refs = flatten_refs(traced)
        is_variable = np.isin(refs, compiled.graph.dag.variables)
        if recording.is_on_disk or is_variable.all():
            return _Replay(refs, recording.rows, matches_fit)
        return _Replay(refs[is_variable], recording.rows[:, :, is_variable], matches_fit)

    def _is_reproduced(self, recording: Recording, end_states: list[ChainState]) -> bool:
        """Return whether a replay gave the fit's draws, moments and end states, up to rounding."""
        record, monitors = self._record, recording.monitors
        rows = split_by_monitor(monitors.traced, recording.rows)
        moments = split_by_monitor(monitors.averaged, recording.moments)
        for text, trace in record.traces.items():
            if not _are_draws_close(rows[text], trace.values):
                return False
        pairs = [(moments[text], np.stack(pair, axis=1)) for text, pair in record.moments.items()]
        for replayed, saved in zip(end_states, record.states.ends, strict=True):
            pairs += zip(replayed.arrays, saved.arrays, strict=True)
        return all(_are_close(*pair) for pair in pairs)


def _are_draws_close(replayed: Floats, saved: Floats) -> bool:
    blocks = draw_storage.iterate_row_blocks(replayed, saved)
    return replayed.shape == saved.shape and all(_are_close(replayed[k], saved[k]) for k in blocks)


def _are_close(replayed: np.ndarray, saved: np.ndarray) -> bool:
    if replayed.shape != saved.shape:
        return False
    if np.array_equal(replayed, saved):
        return True
    with np.errstate(all="ignore"):
        return np.allclose(replayed, saved, _RELATIVE_TOLERANCE, atol=0, equal_nan=True)
