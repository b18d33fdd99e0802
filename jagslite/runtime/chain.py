"""One Markov chain: its variables, its kernel states and the compiled loop that steps them."""

import contextlib
import functools
import math
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import native_function, pack_record
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array
from jagslite.jit.random_streams import ADAPTING, ChainContext
from jagslite.mcmc.adaptation.config import DEFAULT_ADAPTATION_CONFIG
from jagslite.mcmc.composite import StepTable, build_cycle, build_step_table
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext
from jagslite.planner.state import PlannerState
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.draw_loop import STATISTIC_NAMES, BoundMonitors, DrawBuffers, record_draws
from jagslite.runtime.mixing import MixingArrays, MixingTracker, run_iteration

_STEP_OPERAND_COUNT = 100  # the fixed cost of calling a step and seeding its stream
_EVALUATION_COUNT = 10.0  # of a density in one transition, as is typical of slice sampling
# Adaptation makes many short NumPy calls, so concurrent chains would only contend for the GIL.
_ADAPTATION_LOCK = threading.Lock()


class ChainState(NamedTuple):
    """Everything that determines the future of a chain.

    `arrays` holds copies of the arrays of `Chain.collect_arrays`, in their order. The first is the
    values of the variables.
    """

    key: int
    iteration: int
    arrays: list[np.ndarray]
    is_adapting: bool = False


class Chain:
    def __init__(self, planner_state: PlannerState, key: int) -> None:
        self.context = ChainContext(allocate_padded_array(len(planner_state.dag.variables)), key)
        self._kernel_context = KernelContext(self.context)
        self.kernel_state = build_cycle(
            {
                f"kernel{index}": kernel.init_state(self._kernel_context)
                for index, kernel in enumerate(planner_state.kernels)
            }
        )
        self._steps, self._terms = build_step_table(self.kernel_state), planner_state.terms
        self._states = [state for _, state in self.kernel_state.iterate_states()]
        self.mixing = MixingTracker(planner_state, self.context.state)
        self._packed_records = pack_record(self._steps), pack_record(self.mixing.arrays)
        self._packed_info = pack_record(self._kernel_context.info)
        # Programs that release the GIL let several chains adapt concurrently.
        self.releases_gil = self._kernel_context.releases_gil
        self._adaptation_lock = contextlib.nullcontext() if self.releases_gil else _ADAPTATION_LOCK
        _ = _run_iterations.address, record_draws.address  # compile before any thread starts

    @classmethod
    def from_initial_values(
        cls, compiled: CompiledModel, key: int, initial_values: Mapping[int, float]
    ) -> "Chain":
        """Return a chain at iteration 0. `initial_values` maps variables to values."""
        chain = cls(compiled.planner_state, key)
        if compiled.initializer is None:
            return chain
        with np.errstate(all="ignore"):
            compiled.initializer.initialize_chain(chain.context, initial_values)
            for state in chain._states:
                if state.initialize:
                    state.initialize()
        return chain

    @classmethod
    def from_state(cls, compiled: CompiledModel, state: ChainState) -> "Chain":
        """Return a chain that continues exactly as the one that gave `state`, adapting or not."""
        chain = cls(compiled.planner_state, state.key)
        context = chain.context
        context.iteration, context.buffer[ADAPTING] = state.iteration, state.is_adapting
        arrays = chain.collect_arrays()
        for array, saved in zip(arrays.values(), state.arrays, strict=True):
            array[...] = saved
        if state.is_adapting and arrays["has_central_start"][0]:
            context.central_state = arrays["central_start"]
        for kernel_state in chain._states:
            if kernel_state.restore:
                kernel_state.restore()
        return chain

    @property
    def is_adapting(self) -> bool:
        return bool(self.context.buffer[ADAPTING])

    @property
    def transition_count(self) -> int:
        """The number of transitions in each iteration, which exceeds 1 in a slow chain."""
        return int(self.mixing.repetition.transition_count[0])

    @property
    def sampling_arrays(self) -> list[np.ndarray]:
        """The arrays that determine the chain's future once adaptation has ended."""
        return list(self._named_sampling_arrays.values())

    def collect_arrays(self) -> dict[str, np.ndarray]:
        """Return the `sampling_arrays` by name, followed by those of adaptation while it lasts."""
        arrays, central_start = self._named_sampling_arrays.copy(), self.context.central_state
        if self.is_adapting:
            arrays["has_central_start"] = np.array([central_start is not None], np.int64)
            arrays["central_start"] = (
                np.zeros(len(self.context.state)) if central_start is None else central_start
            )
            arrays["positions"] = self.mixing.history.rows
            arrays["position_count"] = self.mixing.history.row_count
            arrays |= self.kernel_state.collect_warmup_arrays()
        return arrays

    def copy_state(self) -> ChainState:
        arrays = [array.copy() for array in self.collect_arrays().values()]
        return ChainState(self.context.key, self.context.iteration, arrays, self.is_adapting)

    def get_divergence_count(self) -> int:
        """Return the number of divergent transitions since the last adaptation window ended."""
        return int(self._kernel_context.divergence_count[0])

    def run_iterations(self, iteration_count: int) -> None:
        """Run `iteration_count` iterations. Windows end at fixed iterations, whatever the calls."""
        config, end = DEFAULT_ADAPTATION_CONFIG, self.context.iteration + iteration_count
        if not self._steps.step_count:
            self.context.iteration = end
        while (iteration := self.context.iteration) < end:
            stop = end
            if self.is_adapting:
                if config.find_window_end(iteration) == iteration:
                    self._end_window(is_final=False)
                stop = min(end, config.find_window_end(iteration + 1))
            _run_iterations(self.context.buffer, *self._packed_records, stop - iteration)
            self._kernel_context.info.diverging[0] = np.nan  # it belongs to no recorded draw

    def end_adaptation(self) -> None:
        if self.is_adapting:
            if self._steps.step_count:
                self._end_window(is_final=True)
            self.context.buffer[ADAPTING] = False

    def record_draws(
        self,
        monitors: BoundMonitors,
        completed_count: int,
        iteration_count: int,
        thin: int,
        rows: Floats,
        moments: Floats,
        statistics: Floats | None = None,
    ) -> None:
        """Add `iteration_count` iterations to a recording that has `completed_count` already.

        Every `thin` iterations, the first outputs of `monitors` fill a row of `rows`, which is
        (draw, value) from the next draw on. The others update `moments`, which is (mean or
        variance, value). `statistics`, if given, is filled like `rows` with `STATISTIC_NAMES`.
        """
        draw_count = (completed_count + iteration_count) // thin - completed_count // thin
        assert len(rows) >= draw_count
        if statistics is not None:
            assert len(statistics) >= draw_count and statistics.shape[1] == len(STATISTIC_NAMES)
        if not completed_count:
            self._kernel_context.info.diverging[0] = np.nan
        buffers = DrawBuffers(
            rows.shape[1],
            rows,
            moments.shape[1],
            moments,
            statistics is not None,
            rows if statistics is None else statistics,
        )
        records = *self._packed_records, self._packed_info, monitors.lanes
        record_draws(self.context.buffer, *records, completed_count, iteration_count, thin, buffers)

    @functools.cached_property
    def _named_sampling_arrays(self) -> dict[str, np.ndarray]:
        return {
            "variables": self.context.state,
            "divergence_count": self._kernel_context.divergence_count,
            "diverging": self._kernel_context.info.diverging,  # pending until the next kept draw
            **self.mixing.repetition._asdict(),
            **self.mixing.extremes._asdict(),
            **self.kernel_state.collect_parameters(),
        }

    def _end_window(self, is_final: bool) -> None:
        window = AdaptationWindow(self.context.iteration, is_final)
        with self._adaptation_lock, np.errstate(all="ignore"):
            for state in self._states:
                if state.adaptation:
                    state.adaptation.update_parameters(window)
            count = (
                1 if self._kernel_context.has_replaced_kernel else self.mixing.end_window(window)
            )
            if count != self.transition_count:
                self.mixing.set_transition_count(count, self._estimate_operand_count())
        self._kernel_context.divergence_count[0] = 0

    def _estimate_operand_count(self) -> float:
        """Return the approximate number of operands that one transition reads."""
        programs, warmup = self._kernel_context.programs, self.kernel_state.collect_warmup_arrays()
        costs = [array[0] for name, array in warmup.items() if name.endswith(".transition_cost")]
        evaluation_count = max([_EVALUATION_COUNT, *filter(math.isfinite, costs)])
        # A kernel that has no program reads about as much as the density does.
        operand_count = self._terms.count_operands() * (1 if programs else _EVALUATION_COUNT)
        operand_count += sum(
            len(program.linked.prologue) + evaluation_count * program.operand_count
            for program in programs
        )
        # One step may run many copies of a kernel, as tempering does, each with its own state.
        step_count = sum(len(state.steps) for state in self._states if not state.children)
        copy_count = max(step_count / max(self._steps.step_count, 1), 1.0)
        return float(copy_count * operand_count + _STEP_OPERAND_COUNT * (step_count + 1))


@native_function
def _run_iterations(
    context: Ints, steps: StepTable, mixing: MixingArrays, iteration_count: int
) -> int:
    for _ in range(iteration_count):
        run_iteration(context, steps, mixing)
    return 0
