"""Moves across symmetries. Each is an involution T, so T(T(x)) = x, and is accepted with
probability min(1, π(T(x)) · |det T′(x)| / π(x)) (Tierney 1998).

Sign switch (Frühwirth-Schnatter and Wagner 2010): T negates a group of variables.

Label swap (after Papaspiliopoulos and Roberts 2008): in a mixture with the stick-breaking weights
wⱼ = vⱼ · ∏_{k<j} (1 − vₖ), T exchanges the parameters, allocations and weights of components j and
j + 1. So vⱼ′ = vⱼ₊₁ · (1 − vⱼ), vⱼ₊₁′ = vⱼ / (1 − vⱼ′), and |det T′| = (1 − vⱼ) / (1 − vⱼ′). If
vⱼ₊₁ is the constant 1, then vⱼ′ = 1 − vⱼ and |det T′| = 1.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ADAPTING, derive_rng
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState

_MAX_FRACTION = 1.0 - 1e-12  # no swap starts or ends at a larger v, as 1 − v is lost to rounding


class SignGroups(NamedTuple):
    group_count: int
    starts: Ints  # group k is `indices[starts[k] : starts[k + 1]]`
    indices: Ints


class RandomSignKernel(NamedTuple):
    """Gives random signs to groups under which π is exactly symmetric, once warm-up has ended.

    This runs last in an iteration. A copy with `restores` runs first and undoes it, so that the
    other kernels stay in the mode to which they are adapted. If x ~ π, then T(x) ~ π.
    """

    groups: SignGroups  # as state indices
    flag_indices: Ints  # of the state variables that are 1 while a group is negated
    rng_stream_id: int
    restores: bool = False

    def init_state(self, context: KernelContext) -> KernelState:
        return KernelState([_assign_signs.bind(context.chain.buffer, context.chain.state, self)])


@jit_helper(forceinline=True)
def _negate_group(values: Floats, groups: SignGroups, group: int) -> None:
    for k in range(groups.starts[group], groups.starts[group + 1]):
        values[groups.indices[k]] *= -1.0


@native_function
def _assign_signs(context: Ints, state: Floats, kernel: RandomSignKernel) -> int:
    rng = derive_rng(context, kernel.rng_stream_id)
    for group in range(kernel.groups.group_count):
        flag = 1.0 if not (kernel.restores or context[ADAPTING]) and rng.random() < 0.5 else 0.0
        if flag != state[kernel.flag_indices[group]]:
            state[kernel.flag_indices[group]] = flag
            _negate_group(state, kernel.groups, group)
    return 0


class Components(NamedTuple):
    """A mixture's variables, as indices into the inputs of a density."""

    component_count: int
    parameter_count: int
    parameters: Ints  # (component, parameter)
    stick_count: int  # 0 if the fractions v are integrated out
    sticks: Ints
    allocation_count: int  # 0 if they are summed out
    allocations: Ints


NO_GROUPS = SignGroups(0, np.zeros(1, np.int64), np.zeros(0, np.int64))
NO_COMPONENTS = Components(0, 0, NO_GROUPS.indices, 0, NO_GROUPS.indices, 0, NO_GROUPS.indices)


class Involutions(NamedTuple):
    """A sign switch for each of `groups`, and a label swap for consecutive `components`."""

    groups: SignGroups  # as indices into the inputs of the density
    components: Components
    low: Floats  # the bounds of the inputs, which the density may not check
    high: Floats
    rng_stream_id: int


class InvolutionKernel(NamedTuple):
    density: DensityProgram  # its store routine writes the inputs to the state
    coordinates: Program  # recomputes and stores the coordinates that depend on the inputs
    moves: Involutions

    def init_state(self, context: KernelContext) -> KernelState:
        density, registers = self.density.bind(context), context.get_registers(self.coordinates)
        routines = registers.prologue, registers.store
        step = _step_involutions.bind(density, self.moves, np.zeros(density.size), *routines)
        return KernelState([step])


@native_function
def _step_involutions(
    density: DensityFunction,
    moves: Involutions,
    position: Floats,
    compute_coordinates: Ints,
    store_coordinates: Ints,
) -> int:
    rng, x = derive_rng(density.context, moves.rng_stream_id), density.inputs
    load_position(density, position)
    run_routine(density.body)
    log_density, has_moved = density.outputs[0], False
    group_count = moves.groups.group_count
    for move in range(group_count + max(moves.components.component_count - 1, 0)):
        if rng.random() < 0.5:  # a move that is always accepted would otherwise be periodic
            continue
        log_jacobian = 0.0
        if move < group_count:
            _negate_group(x, moves.groups, move)
        else:
            log_jacobian = _swap_components(x, moves.components, move - group_count)
        is_accepted = True
        for k in range(density.size):
            is_accepted &= moves.low[k] <= x[k] <= moves.high[k]
        if is_accepted:
            run_routine(density.body)
            log_ratio = density.outputs[0] - log_density + log_jacobian
            is_accepted = math.log(rng.random()) < log_ratio < math.inf
        if is_accepted:
            log_density, has_moved = density.outputs[0], True
            run_routine(density.store)
            copy_values(x, position, density.size)
        else:
            copy_values(position, x, density.size)
    if has_moved:
        run_routine(compute_coordinates)
        run_routine(store_coordinates)
    return 0


@jit_helper
def _swap_components(x: Floats, components: Components, j: int) -> float:
    """Exchange components j and j + 1, counted from 0, and return log |det T′|."""
    width = components.parameter_count
    for k in range(j * width, (j + 1) * width):
        first, second = components.parameters[k], components.parameters[k + width]
        x[first], x[second] = x[second], x[first]
    for k in range(components.allocation_count):
        label = x[components.allocations[k]]
        if label == j + 1 or label == j + 2:
            x[components.allocations[k]] = 2 * j + 3 - label
    if j >= components.stick_count:
        return 0.0
    fraction = x[components.sticks[j]]
    if j + 1 == components.stick_count:
        x[components.sticks[j]] = 1.0 - fraction
        return 0.0 if max(fraction, 1.0 - fraction) <= _MAX_FRACTION else -math.inf
    following = x[components.sticks[j + 1]]
    swapped = x[components.sticks[j]] = following * (1.0 - fraction)
    x[components.sticks[j + 1]] = fraction / (1.0 - swapped)
    if max(fraction, following, swapped, x[components.sticks[j + 1]]) > _MAX_FRACTION:
        return -math.inf
    return math.log1p(-fraction) - math.log1p(-swapped)
