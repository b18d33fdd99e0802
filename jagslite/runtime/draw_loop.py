"""The compiled loop that advances a chain, and stores its monitored values and their moments.

A short monitor program runs once for several draws, with one draw in each SIMD lane. Its values and
random streams are those that it would have had after each iteration.
"""

import math
from typing import NamedTuple

from jagslite.codegen.batch_interpreter import build_prologue_evaluator
from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program, Registers
from jagslite.jit.compilation import jit_helper, native_function, pack_record
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer
from jagslite.jit.random_streams import ITERATION, LANE_STRIDE, STATE, ChainContext
from jagslite.mcmc.composite import StepTable
from jagslite.mcmc.density_function import copy_values
from jagslite.mcmc.kernel import TransitionInfo
from jagslite.runtime.mixing import MixingArrays, run_iteration

STATISTIC_NAMES = (*TransitionInfo._fields, "transition_count")
_STATISTIC_COUNT = len(STATISTIC_NAMES)


class MonitorLanes(NamedTuple):
    lane_count: int
    routine: Ints
    variable_count: int  # that the caller loads; a routine with one lane loads them itself
    state_indices: Ints
    variables: Floats  # (variable, lane)
    values: Floats  # (value, lane): the traced values, then the averaged ones


class BoundMonitors:
    """The registers in which one chain runs the program of its monitors."""

    def __init__(self, program: Program, context: ChainContext) -> None:
        self._registers = Registers(program, context)
        evaluator, indices = self._evaluator = build_prologue_evaluator(self._registers)
        arrays = indices, evaluator.inputs, evaluator.outputs
        self.lanes: MonitorLanes = pack_record(
            MonitorLanes(evaluator.lane_count, evaluator.body, len(indices), *arrays)
        )


class DrawBuffers(NamedTuple):
    traced_count: int
    rows: Floats  # (draw, value)
    averaged_count: int
    moments: Floats  # (mean or variance, value)
    has_statistics: bool
    statistics: Floats  # (draw, statistic)


@native_function
def record_draws(
    context: Ints,
    steps: StepTable,
    mixing: MixingArrays,
    info: TransitionInfo,
    monitors: MonitorLanes,
    completed_count: int,
    iteration_count: int,
    thin: int,
    buffers: DrawBuffers,
) -> int:
    first_draw, lane_count = completed_count // thin, monitors.lane_count
    row_count = (completed_count + iteration_count) // thin - first_draw
    state, countdown, row, lane = (
        cast_to_floats(context[STATE]),
        thin - completed_count % thin,
        0,
        0,
    )
    for _ in range(iteration_count):
        info.log_density[0] = info.energy[0] = info.tree_depth[0] = math.nan
        run_iteration(context, steps, mixing)
        countdown -= 1
        if countdown:
            continue
        if buffers.has_statistics:
            statistics = offset_pointer(buffers.statistics, row * _STATISTIC_COUNT)
            copy_values(info.log_density, statistics, _STATISTIC_COUNT - 1)  # `info` is contiguous
            statistics[_STATISTIC_COUNT - 1] = mixing.repetition.transition_count[0]
        info.diverging[0] = math.nan
        countdown, row = thin, row + 1
        # The last draw also fills the unused lanes, so that they have valid values.
        for index in range(lane, lane + 1 if row < row_count else lane_count):
            for k in range(monitors.variable_count):
                monitors.variables[k * lane_count + index] = state[monitors.state_indices[k]]
        lane += 1
        if lane == lane_count or row == row_count:
            iteration = context[ITERATION]
            context[ITERATION] = iteration - (lane - 1) * thin
            context[LANE_STRIDE] = thin if lane_count > 1 else 0
            run_routine(monitors.routine)
            context[ITERATION], context[LANE_STRIDE] = iteration, 0
            for index in range(lane):
                _store_lane(monitors, index, buffers, row - lane + index, first_draw)
            lane = 0
    return 0


@jit_helper(forceinline=True)
def _store_lane(
    monitors: MonitorLanes, lane: int, buffers: DrawBuffers, row: int, first_draw: int
) -> None:
    values, stride = offset_pointer(monitors.values, lane), monitors.lane_count
    destination = offset_pointer(buffers.rows, row * buffers.traced_count)
    for k in range(buffers.traced_count):
        destination[k] = values[k * stride]
    means, variances = buffers.moments, offset_pointer(buffers.moments, buffers.averaged_count)
    draw_count = first_draw + row + 1
    for k in range(buffers.averaged_count):  # Welford's algorithm, with the sample variance
        delta = values[(buffers.traced_count + k) * stride] - means[k]
        means[k] += delta / draw_count
        if draw_count > 1:
            variances[k] += delta * delta / draw_count - variances[k] / (draw_count - 1)
