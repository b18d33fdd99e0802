"""Chains that run on an executor.

Each task advances one chain by a short chunk, so that Ctrl-C loses few draws and leaves no worker
busy. A task is a pure function of its arguments, so one that is lost with its worker can be rerun.
"""

import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from jagslite.errors import Error
from jagslite.jit.pointers import Floats
from jagslite.planner.plan import Plan
from jagslite.runtime.chain import Chain, ChainState
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.compiled_model import CompiledModel, ModelSpec
from jagslite.runtime.draw_loop import STATISTIC_NAMES, BoundMonitors
from jagslite.runtime.monitors import Monitors
from jagslite.runtime.scheduler import ChainScheduler, ChunkCallback, compute_chunk_size
from jagslite.runtime.shared_model import SharedModel
from jagslite.runtime.storage.recording import ChainBuffers, Recording, Request
from jagslite.runtime.tasks import run_tasks
from jagslite.runtime.user_definitions import serialize_definitions

_MIN_TASK_SECONDS = 1.0
_MIN_TASK_TO_OVERHEAD_RATIO = 5.0
_worker_cache = threading.local()  # the last model that this thread compiled for a task


class _RemoteModel(NamedTuple):
    """What a worker needs in order to compile the model of one runner."""

    runner_id: str
    spec: ModelSpec
    assignments: list[tuple[str, str]]  # the client's plan

    def get_compiled(self) -> CompiledModel:
        """Return the compiled model, which a worker thread builds once for consecutive tasks."""
        if getattr(_worker_cache, "runner_id", None) != self.runner_id:
            compiled = self.spec.build()
            if _list_assignments(compiled) != self.assignments:
                raise Error(
                    "a worker chose other samplers for this model than the client did",
                    fix="Install the same packages everywhere, or choose with `samplers`.",
                )
            _worker_cache.compiled, _worker_cache.runner_id = compiled, self.runner_id
        cached: CompiledModel = _worker_cache.compiled
        return cached


class _TaskResult(NamedTuple):
    state: ChainState
    seconds: float  # spent on the iterations alone
    buffers: ChainBuffers | None = None


def _list_assignments(compiled: CompiledModel) -> list[tuple[str, str]]:
    return [(row.nodes, row.sampler) for row in Plan(compiled.joint, compiled.planner_state)]


def _advance_chain(model: _RemoteModel, state: ChainState, iteration_count: int) -> _TaskResult:
    compiled = model.get_compiled()
    chain, start_time = Chain.from_state(compiled, state), time.monotonic()
    scheduler = ChainScheduler(cores=1, progress=False)
    ChainRunner(compiled, [chain]).update(iteration_count, scheduler)
    scheduler.raise_if_interrupted()
    return _TaskResult(chain.copy_state(), time.monotonic() - start_time)


def _record_chain(
    model: _RemoteModel,
    state: ChainState,
    request: Request,
    first_sweep: int,
    sweep_count: int,
    moments: Floats,
) -> _TaskResult:
    compiled, thin = model.get_compiled(), request.thin
    chain = Chain.from_state(compiled, state)
    monitors = Monitors.from_names(compiled, request.monitor, request.moments)
    bound_monitors = BoundMonitors(monitors.program, chain.context)
    draw_count = (first_sweep + sweep_count) // thin - first_sweep // thin
    rows, moments = np.empty((draw_count, monitors.traced_count)), moments.copy()
    statistics = np.empty((draw_count, len(STATISTIC_NAMES))) if monitors.traced_count else None
    start_time = time.monotonic()
    chain.record_draws(
        bound_monitors, first_sweep, sweep_count, thin, rows, moments, statistics=statistics
    )
    buffers = ChainBuffers(rows, moments, statistics)
    return _TaskResult(chain.copy_state(), time.monotonic() - start_time, buffers)


class RemoteChainRunner(ChainRunner):
    """Runs the iterations on `executor`. The local chains hold the states that workers return."""

    def __init__(self, model: SharedModel, chains: list[Chain], executor: Executor) -> None:
        compiled = model.compiled
        super().__init__(compiled, chains)
        self._executor = executor
        self._model = _RemoteModel(
            secrets.token_hex(16), compiled.spec, _list_assignments(compiled)
        )
        self._definitions = serialize_definitions(model.user_specs)
        self._overhead_seconds = math.inf  # bounded by the shortest chunk so far

    def _advance_chains(
        self,
        label: str,
        iteration_count: int,
        scheduler: ChainScheduler,
        on_chunk: ChunkCallback | None,
    ) -> int:
        def run_chunk(_: int, count: int) -> int | None:
            results = self._run_chunk(_advance_chain, [(count,)] * len(self.chains), scheduler)
            return self._compute_next_size(count, results) if results else None

        return scheduler.run_chunks(label, iteration_count, run_chunk, on_chunk)

    def _record_chains(
        self, recording: Recording, scheduler: ChainScheduler, on_chunk: ChunkCallback
    ) -> None:
        is_on_disk = recording.is_on_disk  # the results of a chunk must then still fit in memory

        def run_chunk(_: int, count: int) -> int | None:
            argument_lists = [
                (recording.request, recording.sweep_count, count, moments)
                for moments in recording.moments
            ]
            results = self._run_chunk(_record_chain, argument_lists, scheduler)
            for chain_index, result in enumerate(results):
                assert result.buffers
                buffers = recording.get_buffers(chain_index, recording.sweep_count)
                for buffer, values in zip(buffers, result.buffers, strict=True):
                    if buffer is not None and values is not None:
                        buffer[: len(values)] = values
                recording.release_pages()
            if not results:
                return None
            next_size = self._compute_next_size(count, results)
            return min(next_size, recording.count_block_sweeps()) if is_on_disk else next_size

        scheduler.run_chunks("sampling", recording.remaining_sweep_count, run_chunk, on_chunk)

    def _run_chunk(
        self,
        task: Callable[..., _TaskResult],
        argument_lists: Sequence[Sequence[Any]],
        scheduler: ChainScheduler,
    ) -> list[_TaskResult]:
        """Run `task` for each chain and adopt the new states. After Ctrl-C, return no results."""
        start_time = time.monotonic()
        calls = [
            (self._model, state, *arguments)
            for state, arguments in zip(self.copy_states(), argument_lists, strict=True)
        ]
        try:
            results = run_tasks(
                self._executor, task, calls, self._definitions, lambda: scheduler.interrupted
            )
        except KeyboardInterrupt:
            scheduler.interrupted = True
            return []
        self.chains = [Chain.from_state(self.compiled, result.state) for result in results]
        self._overhead_seconds = min(self._overhead_seconds, time.monotonic() - start_time)
        return results

    def _compute_next_size(self, count: int, results: list[_TaskResult]) -> int:
        seconds = max(_MIN_TASK_SECONDS, _MIN_TASK_TO_OVERHEAD_RATIO * self._overhead_seconds)
        return compute_chunk_size(count, max(result.seconds for result in results), seconds)
