"""Slice sampling with stepping out and shrinkage (Neal 2003, figures 3 and 5).

Along a direction v from the position u, with f(t) = log π(u + tv) and a width w:
    1. draw the level h = f(0) + log Uniform(0, 1);
    2. put an interval of width w at random around 0, and extend each end by w while f > h there,
       up to `_MAX_INTERVAL_WIDTHS` widths in all;
    3. draw t uniformly from the interval. If f(t) > h, then u ← u + tv. Otherwise t becomes the
       end of the interval on its side of 0, and this step repeats.
A step does this for each direction in order. A direction is a coordinate, or an axis that warm-up
has fitted to the posterior's covariance. For an irregular posterior, half of the steps take the
reverse order, which makes the kernel reversible, as `mixture_proposals` requires.

Conditionally independent coordinates are updated as a batch. Each element of the batch has a log
density and an interval to itself, and one run of the program evaluates them all.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import ADAPTING, derive_rng
from jagslite.mcmc.adaptation.slice_width import adapt_slice_widths
from jagslite.mcmc.density_function import DensityFunction, DensityProgram, load_position
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionKernel, allocate_scalar

_INITIAL_WIDTH = 2.0
_MAX_INTERVAL_WIDTHS = 16
_MIN_RELATIVE_WIDTH = 1e-15  # at which an interval has shrunk to the initial point
# Some steps follow the coordinates, as the fitted axes may not suit the tails. Some intervals are
# wider, to reach tails and other modes. Each probability is given for a regular posterior, and
# then for one that `is_irregular`.
_COORDINATE_PROBABILITIES = 0.3, 0.9
_WIDE_PROBABILITIES, _WIDE_FACTOR = (0.1, 0.8), 10.0
_EXTENDING_LEFT, _EXTENDING_RIGHT, _SHRINKING, _ACCEPTED = range(4)  # the stages of an interval


class SliceKernel(NamedTuple):
    density: DensityProgram  # its first outputs are the log densities of the batch
    rng_stream_id: int
    coordinates: Ints  # (direction, batch element), as indices into the density's inputs
    uses_axes: bool = False  # requires a batch of one, and a direction for every coordinate
    reports_log_density: bool = False  # the first output is the log density of a whole block
    transform: Transform | None = None  # if given, the kernel initialises its coordinates

    def init_state(self, context: KernelContext) -> "SliceState":
        return SliceState(self, context)


def build_slice_kernel(
    transform: Transform,
    u: Ints,
    terms: Terms,
    batch_indices: Ints | None,
    batch_size: int,
    sets_position: bool,
) -> TransitionKernel:
    """Return a kernel that updates the coordinates `u` in order, `batch_size` at a time.

    `batch_indices` gives the element of the batch on which each of `terms` depends. With
    `sets_position`, the kernel initialises all the coordinates of `transform`.
    """
    program = transform.build_program(u, terms, batch_indices, batch_size)
    return SliceKernel(
        DensityProgram(program, transform.dag.get_state_indices(u)),
        rng_stream_id=int(transform.dag.allocate_stream_ids(1)[0]),
        coordinates=np.arange(len(u)).reshape(-1, batch_size),
        transform=transform if sets_position else None,
    )


class SliceParameters(NamedTuple):
    batch_size: int
    uses_axes: bool
    is_irregular: Ints  # no normal distribution fits the posterior, so neither do the axes
    direction_count: Ints  # how many of the directions are in use
    coordinates: Ints  # (direction, batch element)
    widths: Floats  # (direction, batch element)
    axes: Floats  # (direction, coordinate)


class SliceCounters(NamedTuple):
    step_count: Ints
    evaluation_count: Ints


class _Intervals(NamedTuple):
    """One value for each element of the batch."""

    level: Floats  # h
    width: Floats  # w
    left: Floats
    right: Floats
    left_extensions: Floats  # that remain
    right_extensions: Floats
    offset: Floats  # the t that is being evaluated
    stage: Floats


class SliceState(KernelState):
    parameters: SliceParameters
    warmup: SliceCounters

    def __init__(self, kernel: SliceKernel, context: KernelContext) -> None:
        density, (direction_count, batch_size) = (
            kernel.density.bind(context),
            kernel.coordinates.shape,
        )
        parameters = SliceParameters(
            batch_size,
            kernel.uses_axes,
            is_irregular=allocate_scalar(False),
            direction_count=allocate_scalar(direction_count),
            coordinates=kernel.coordinates.copy(),
            widths=np.full(direction_count * batch_size, _INITIAL_WIDTH),
            axes=np.eye(density.size if kernel.uses_axes else 0),
        )
        counters = SliceCounters(step_count=allocate_scalar(0), evaluation_count=allocate_scalar(0))
        intervals = allocate_padded_array(len(_Intervals._fields) * batch_size)
        step = _step_slice.bind(
            density,
            kernel.rng_stream_id,
            parameters,
            counters,
            _Intervals(*intervals.reshape(-1, batch_size)),
            allocate_padded_array(density.size),
            context.info.log_density if kernel.reports_log_density else allocate_scalar(0.0),
        )
        transform = kernel.transform
        initialize = partial(transform.unconstrain_position, context.chain) if transform else None
        super().__init__([step], parameters=parameters, warmup=counters, initialize=initialize)


@native_function
def _step_slice(
    density: DensityFunction,
    rng_stream_id: int,
    parameters: SliceParameters,
    counters: SliceCounters,
    intervals: _Intervals,
    position: Floats,
    final_log_density: Floats,
) -> int:
    rng, batch_size = derive_rng(density.context, rng_stream_id), parameters.batch_size
    load_position(density, position)
    run_routine(density.body)
    counters.step_count[0] += 1
    follows_coordinates = rng.random() < _COORDINATE_PROBABILITIES[parameters.is_irregular[0]]
    wide_probability = _WIDE_PROBABILITIES[parameters.is_irregular[0]]
    direction_count = parameters.direction_count[0]
    is_reversed = parameters.is_irregular[0] and rng.random() < 0.5
    for index in range(direction_count):
        direction = direction_count - 1 - index if is_reversed else index
        widths = offset_pointer(parameters.widths, direction * batch_size)
        coordinates = offset_pointer(parameters.coordinates, direction * batch_size)
        factor = _WIDE_FACTOR if rng.random() < wide_probability else 1.0
        for k in range(batch_size):
            _start_interval(intervals, k, density.outputs[k], widths[k] * factor, rng)
        is_pending = True
        while is_pending:
            if parameters.uses_axes:
                axis = offset_pointer(parameters.axes, direction * density.size)
                for i in range(density.size):
                    component = axis[i] if i == direction or not follows_coordinates else 0.0
                    density.inputs[i] = position[i] + intervals.offset[0] * component
            else:
                for k in range(batch_size):
                    density.inputs[coordinates[k]] = position[coordinates[k]] + intervals.offset[k]
            run_routine(density.body)
            counters.evaluation_count[0] += 1
            is_pending = False
            for k in range(batch_size):
                if intervals.stage[k] != _ACCEPTED:
                    is_inside = intervals.level[k] < density.outputs[k] < math.inf
                    _advance_interval(intervals, k, is_inside, rng)
                    is_pending |= intervals.stage[k] != _ACCEPTED
        for k in range(density.size if parameters.uses_axes else batch_size):
            i = k if parameters.uses_axes else coordinates[k]
            position[i] = density.inputs[i]
        if density.context[ADAPTING]:
            adapt_slice_widths(widths, intervals.offset, batch_size, counters.step_count[0])
    run_routine(density.store)
    final_log_density[0] = density.outputs[0]
    return 0


@jit_helper(forceinline=True)
def _start_interval(
    intervals: _Intervals, k: int, log_density: float, width: float, rng: np.random.Generator
) -> None:
    intervals.level[k], intervals.width[k] = log_density + math.log(rng.random()), width
    intervals.offset[k] = intervals.left[k] = -width * rng.random()
    intervals.right[k] = intervals.left[k] + width
    left_extensions = int(_MAX_INTERVAL_WIDTHS * rng.random())
    intervals.left_extensions[k] = left_extensions
    intervals.right_extensions[k] = _MAX_INTERVAL_WIDTHS - 1 - left_extensions
    intervals.stage[k] = _EXTENDING_LEFT
    if left_extensions == 0:
        intervals.stage[k], intervals.offset[k] = _EXTENDING_RIGHT, intervals.right[k]


@jit_helper(forceinline=True)
def _advance_interval(
    intervals: _Intervals, k: int, is_inside: bool, rng: np.random.Generator
) -> None:
    """Update interval `k`, given whether its offset `is_inside` the slice. Choose the next one."""
    stage, offset = intervals.stage[k], intervals.offset[k]
    left, right, width = intervals.left[k], intervals.right[k], intervals.width[k]
    if stage == _EXTENDING_LEFT:
        if is_inside:
            left -= width
            intervals.left_extensions[k] -= 1
        if not is_inside or intervals.left_extensions[k] <= 0:
            stage = _EXTENDING_RIGHT if intervals.right_extensions[k] > 0 else _SHRINKING
    elif stage == _EXTENDING_RIGHT:
        if is_inside:
            right += width
            intervals.right_extensions[k] -= 1
        if not is_inside or intervals.right_extensions[k] <= 0:
            stage = _SHRINKING
    elif is_inside or offset == 0.0:
        intervals.stage[k] = _ACCEPTED
        return
    elif offset < 0.0:
        left = offset
    else:
        right = offset
    if stage != _SHRINKING:
        offset = left if stage == _EXTENDING_LEFT else right
    elif right - left > _MIN_RELATIVE_WIDTH * width:
        offset = left + rng.random() * (right - left)
    else:
        offset = 0.0
    intervals.stage[k], intervals.offset[k] = stage, offset
    intervals.left[k], intervals.right[k] = left, right
