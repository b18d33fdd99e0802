"""A Metropolis-Hastings move of continuous variables θ that carries latent counts x along.

Given its counts, a rate is known far more closely than the data determine it, so alternating
updates move both slowly. The ridges of such models are products, which are straight on a log scale.
So let u = log(θ − lower bound), or θ if it has none. Warm-up estimates the principal axes a of u,
and the response b = −H_xx⁻¹ H_xu a/(1 + x) of log(1 + x) to each, where H is the Hessian of log π,
extended to real x by the gamma function. For each axis:
    1. draw v = x + Uniform(0, 1) for every count, and t ~ Normal(0, scale²);
    2. propose u' = u + ta, v' = (v + ½)·exp(tb) − ½ and x' = ⌊v'⌋;
    3. accept with probability min(1, π(θ', x')/π(θ, x) · J).
The map for −t is the inverse of that for t. Its Jacobian J is the product of exp(tb) over the
counts, and of exp(ta) over the variables on a log scale (Liu and Sabatti 2000).

A ridge that is a sum, such as survivors + recruits, is straight on the original scale instead. With
`is_logarithmic` false, u = θ, b = −H_xx⁻¹ H_xu a, v' = v + tb and J = 1.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program, Registers
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import ADAPTING, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar

_GROWTH_FACTOR, _SHRINK_FACTOR = 1.1, 0.95  # these balance at an acceptance rate of 0.35
_MIN_SCALE, _MAX_SCALE = 0.03, 100.0  # in standard deviations along an axis
_MIN_USEFUL_SCALE = 0.5
_MIN_SAMPLES_PER_COORDINATE = 5
_MIN_RELATIVE_VARIANCE = 1e-10  # of an axis, to the largest
_DIFFERENCE_STEP = 1e-5


class CountBounds(NamedTuple):
    """The inputs of a density are `coordinate_count` continuous values, and then the counts."""

    coordinate_count: int
    lower_bounds: Floats  # of each input
    upper_bounds: Floats


class CountShiftParameters(NamedTuple):
    axis_count: Ints
    directions: Floats  # (axis, input): a, and then b
    scales: Floats


class CountShiftMoments(NamedTuple):
    """Sums over the current warm-up window, of the inputs on their scales, minus `origin`."""

    sample_count: Ints
    origin: Floats
    sums: Floats
    products: Floats  # (coordinate, coordinate)


class CountShiftKernel(NamedTuple):
    density: DensityProgram
    gradient: Program  # of the same density
    rng_stream_id: int
    bounds: CountBounds
    is_logarithmic: bool

    def init_state(self, context: KernelContext) -> KernelState:
        shape = self.bounds.coordinate_count, self.density.size
        parameters = CountShiftParameters(allocate_scalar(0), np.zeros(shape), np.ones(shape[0]))
        origin, sums = np.zeros((2, shape[1]))
        moments = CountShiftMoments(allocate_scalar(0), origin, sums, np.zeros((shape[0],) * 2))
        density, position = self.density.bind(context), allocate_padded_array(shape[1])
        zeros = np.full(shape[1], -1.0 if self.is_logarithmic else -np.inf)
        if self.is_logarithmic:
            zeros[: shape[0]] = self.bounds.lower_bounds[: shape[0]]
        step = _step_shift.bind(
            density, self.rng_stream_id, self.bounds, zeros, parameters, moments, position
        )
        adaptation = _DirectionAdaptation(
            parameters, moments, context.get_registers(self.gradient), zeros
        )
        return KernelState([step], parameters=parameters, warmup=moments, adaptation=adaptation)


class _DirectionAdaptation(NamedTuple):
    parameters: CountShiftParameters
    moments: CountShiftMoments
    registers: Registers
    zeros: Floats  # z, for an input on the scale log(value − z); −∞ for the original scale

    def update_parameters(self, window: AdaptationWindow) -> None:
        sample_count, origin, sums, products = self.moments
        count, size = int(sample_count[0]), len(products)
        # A short last window would replace a better estimate.
        if count < max(_MIN_SAMPLES_PER_COORDINATE * size, window.iteration // 4):
            return
        center = origin + sums / count
        covariance = products / count - np.outer(sums[:size], sums[:size]) / count**2
        sample_count[0], sums[:], products[:] = 0, 0.0, 0.0
        is_logarithmic = np.isfinite(self.zeros)
        derivatives = np.where(is_logarithmic, np.exp(center), 1.0)
        center = np.where(is_logarithmic, self.zeros + derivatives, center)
        hessian = self._compute_hessian(center, size)
        hessian[:, :size] *= derivatives[:size]
        if not (np.isfinite(hessian).all() and np.isfinite(covariance).all()):
            return
        variances, axes = np.linalg.eigh(covariance)
        is_used = variances > _MIN_RELATIVE_VARIANCE * abs(variances[-1])
        axes = (axes[:, is_used] * np.sqrt(variances[is_used]))[:, ::-1]
        try:
            responses = -np.linalg.solve(hessian[:, size:], hessian[:, :size] @ axes)
        except np.linalg.LinAlgError:
            return
        directions = np.vstack([axes, responses / derivatives[size:, None]]).T
        self.parameters.axis_count[0] = len(directions)
        self.parameters.directions[: len(directions)] = directions

    def _compute_hessian(self, center: Floats, size: int) -> Floats:
        """Return the rows of the counts, which follow `size` coordinates, by differences."""
        registers = self.registers
        registers.inputs[:] = center
        registers.run(registers.prologue, registers.differentiate)
        gradient, rows = registers.gradient.copy(), []
        for index in range(size, len(center)):
            registers.inputs[index] += (step := _DIFFERENCE_STEP * (1.0 + center[index]))
            registers.run(registers.differentiate)
            rows.append((registers.gradient - gradient) / step)
            registers.inputs[index] = center[index]
        return np.array(rows)


@jit_helper
def is_within_bounds(inputs: Floats, size: int, bounds: CountBounds) -> bool:
    is_inside = True
    for i in range(size):
        low, high = bounds.lower_bounds[i], bounds.upper_bounds[i]
        is_count = i >= bounds.coordinate_count
        is_inside &= low <= inputs[i] <= high if is_count else low < inputs[i] < high
    return is_inside


@jit_helper
def _accumulate_moments(
    moments: CountShiftMoments, position: Floats, size: int, coordinate_count: int, zeros: Floats
) -> None:
    """Add `position` to the sums, and overwrite it with its deviations from the origin."""
    for i in range(size):
        value = math.log(position[i] - zeros[i]) if zeros[i] > -math.inf else position[i]
        if moments.sample_count[0] == 0:
            moments.origin[i] = value
        position[i] = value - moments.origin[i]
        moments.sums[i] += position[i]
    for i in range(coordinate_count):
        for j in range(coordinate_count):
            moments.products[i * coordinate_count + j] += position[i] * position[j]
    moments.sample_count[0] += 1


@native_function
def _step_shift(
    density: DensityFunction,
    rng_stream_id: int,
    bounds: CountBounds,
    zeros: Floats,
    parameters: CountShiftParameters,
    moments: CountShiftMoments,
    position: Floats,
) -> int:
    rng, size = derive_rng(density.context, rng_stream_id), density.size
    load_position(density, position)
    run_routine(density.body)
    log_density = density.outputs[0]
    for axis in range(parameters.axis_count[0]):
        # An axis that allows only short steps, as among small counts, is rarely worth its cost.
        if rng.random() * _MIN_USEFUL_SCALE > parameters.scales[axis]:
            continue
        direction = offset_pointer(parameters.directions, axis * size)
        t, log_jacobian = parameters.scales[axis] * draw_standard_normal(rng), 0.0
        for i in range(size):
            is_count, step = i >= bounds.coordinate_count, t * direction[i]
            value = position[i] + rng.random() - 0.5 if is_count else position[i]  # v − ½
            if zeros[i] > -math.inf:
                value = zeros[i] + (value - zeros[i]) * math.exp(step)
                log_jacobian += step
            else:
                value += step
            density.inputs[i] = np.floor(value + 0.5) if is_count else value
        is_accepted = False
        if is_within_bounds(density.inputs, size, bounds):
            run_routine(density.body)
            log_ratio = density.outputs[0] - log_density + log_jacobian
            is_accepted = -rng.standard_exponential() < log_ratio < math.inf
        if is_accepted:
            log_density = density.outputs[0]
            copy_values(density.inputs, position, size)
            run_routine(density.store)
        if density.context[ADAPTING]:
            scale = parameters.scales[axis] * (_GROWTH_FACTOR if is_accepted else _SHRINK_FACTOR)
            parameters.scales[axis] = min(max(scale, _MIN_SCALE), _MAX_SCALE)
    if density.context[ADAPTING]:
        _accumulate_moments(moments, position, size, bounds.coordinate_count, zeros)
    return 0
