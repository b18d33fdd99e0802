"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

The position u has the inverse mass matrix WWᵀ of `metric`. In whitened coordinates y, with
du = W dy, the momentum is p ~ N(0, I) and the energy is H = pᵀp/2 − log π(u). With
g = Wᵀ∇log π(u), a leapfrog step of size ε is
    p ← p + εg/2,    y ← y + εp,    u ← u + εWp,    p ← p + εg/2.
The trajectory doubles in a random direction until it, or a subtree of it, makes a U-turn:
    (y₊ − y₋)·p₋ < 0  or  (y₊ − y₋)·p₊ < 0.
In many dimensions that test misses a tree that spans a whole period, and all its doublings. So each
half of a long tree, with the adjacent point of the other half, is tested too (as in Stan).
Within a new subtree, a point is selected with probability proportional to exp(−H). It replaces the
earlier selection with probability min(1, weight of the subtree / weight of the earlier tree).

A step that changes H too much is split into 2, 4, 8, … substeps, as in WALNUTS (Bou-Rabee,
Carpenter, Kleppe and Liu 2025). A step diverges only if no number of substeps is accurate. In a
density with constraints, a step to a non-finite log density ends the trajectory without diverging.
Each transition multiplies ε by a uniform factor from 0.85 to 1.15.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionInfo, allocate_scalar
from jagslite.mcmc.metric import Metric, advance_position, allocate_metric, whiten_gradient
from jagslite.numerics.vector_operations import add_scaled, dot, simd_helper

MAX_TREE_DEPTH = 10
MAX_SUBSTEPS = 64
MAX_ENERGY_ERROR = 5.0  # over one step
_MAX_LOG_WEIGHT = 500.0  # keeps sums of weights finite
_MIN_HALF_TEST_SIZE, _MIN_HALF_LENGTH = (
    17,
    8,
)  # coordinates, and points, from which halves are tested
# A random factor on the step size prevents resonance with a periodic trajectory.
_MIN_JITTER, _JITTER_RANGE = 0.85, 0.3


class NutsKernel(NamedTuple):
    density: DensityProgram
    rng_stream_id: int
    can_reuse_log_density: bool  # no other kernel changes the density between iterations
    has_constraints: bool  # the density is 0 in some region, and reaching that is no divergence
    initial_step_size: float
    max_metric_rank: int

    def init_state(self, context: KernelContext) -> "NutsState":
        return NutsState(self, context)


class NutsParameters(NamedTuple):
    step_size: Floats
    max_tree_depth: Ints
    metric: Metric


class EvaluatedPoint(NamedTuple):
    position: Floats
    gradient: Floats
    outputs: Floats  # of the density's program, which start with the log density


class NutsTransition(NamedTuple):
    """The result of the latest transition, which adaptation reads."""

    point: EvaluatedPoint
    acceptance_rate: Floats  # the mean of min(1, exp(H₀ − H)), with 0 for a step that was split
    leapfrog_count: Ints
    is_divergent: Ints


class _Integrator(NamedTuple):
    density: DensityFunction
    metric: Metric
    has_constraints: bool
    leapfrog_count: Ints
    scratch_vector: Floats
    scratch_point: Floats  # a phase point


class _Tree(NamedTuple):
    backward_end: Floats  # a phase point
    forward_end: Floats
    # A stack of y and p at the first leaf of each incomplete subtree, and at the point before it.
    checkpoints: Floats
    candidate: EvaluatedPoint  # the selection within the new subtree


class _PhasePoint(NamedTuple):
    """Views of the four consecutive vectors in which a phase point is stored."""

    y: Floats
    momentum: Floats
    gradient: Floats  # g
    position: Floats  # u


class NutsState(KernelState):
    parameters: NutsParameters

    def __init__(self, kernel: NutsKernel, context: KernelContext) -> None:
        density = kernel.density.bind(context)
        size, rank = density.size, min(density.size, kernel.max_metric_rank)
        parameters = NutsParameters(
            step_size=allocate_scalar(kernel.initial_step_size),
            max_tree_depth=allocate_scalar(MAX_TREE_DEPTH),
            metric=allocate_metric(size, rank),
        )
        self.transition = NutsTransition(
            point=_allocate_evaluated_point(density),
            acceptance_rate=allocate_scalar(0.0),
            leapfrog_count=allocate_scalar(0),
            is_divergent=allocate_scalar(False),
        )
        self.invalidate_cache()
        integrator = _Integrator(
            density,
            parameters.metric,
            kernel.has_constraints,
            self.transition.leapfrog_count,
            scratch_vector=allocate_padded_array(size),
            scratch_point=allocate_padded_array(4 * size),
        )
        tree = _Tree(
            backward_end=allocate_padded_array(4 * size),
            forward_end=allocate_padded_array(4 * size),
            checkpoints=allocate_padded_array(4 * size * (MAX_TREE_DEPTH + 1)),
            candidate=_allocate_evaluated_point(density),
        )
        step = _step_nuts.bind(
            kernel.rng_stream_id,
            kernel.can_reuse_log_density,
            parameters,
            integrator,
            tree,
            self.transition,
            context.info,
            context.divergence_count,
        )
        super().__init__([step], parameters=parameters)

    def invalidate_cache(self) -> None:
        """Make the next transition evaluate the density at its initial position."""
        self.transition.point.position[:] = np.nan


def _allocate_evaluated_point(density: DensityFunction) -> EvaluatedPoint:
    position, gradient = allocate_padded_array(2 * density.size).reshape(2, -1)
    return EvaluatedPoint(position, gradient, allocate_padded_array(density.output_count))


@native_function
def _step_nuts(
    rng_stream_id: int,
    can_reuse_log_density: bool,
    parameters: NutsParameters,
    integrator: _Integrator,
    tree: _Tree,
    transition: NutsTransition,
    info: TransitionInfo,
    divergence_count: Ints,
) -> int:
    density, selected = integrator.density, transition.point
    size, rng = density.size, derive_rng(density.context, rng_stream_id)
    if not (load_position(density, selected.position) and can_reuse_log_density):
        run_routine(density.differentiate)
        _save_evaluation(density, selected)
    initial_energy = _start_trajectory(integrator, tree, selected, rng)
    step_size = parameters.step_size[0] * (_MIN_JITTER + _JITTER_RANGE * rng.random())

    backward_energy = forward_energy = selected_energy = candidate_energy = initial_energy
    tree_weight, acceptance_sum, leaf_count, depth = 1.0, 0.0, 0, 0
    is_terminated = is_divergent = False
    transition.leapfrog_count[0] = 0
    while depth < parameters.max_tree_depth[0]:
        direction = 1.0 if rng.random() < 0.5 else -1.0
        end = tree.forward_end if direction > 0 else tree.backward_end
        energy = forward_energy if direction > 0 else backward_energy
        subtree_weight, checkpoint_count = 0.0, 0
        for leaf in range(1 << depth):
            if leaf % _MIN_HALF_LENGTH == 0 and _has_tested_halves(1 << depth, size):
                checkpoint = offset_pointer(tree.checkpoints, 4 * size * checkpoint_count)
                copy_values(end, offset_pointer(checkpoint, 2 * size), 2 * size)
            substep_count, energy = _extend_trajectory(
                integrator, end, direction * step_size, energy
            )
            leaf_count += 1
            if energy == math.inf:
                is_terminated, is_divergent = True, substep_count == 0
                break
            leaf_weight = math.exp(min(initial_energy - energy, _MAX_LOG_WEIGHT))
            acceptance_sum += min(leaf_weight, 1.0) if substep_count == 1 else 0.0
            subtree_weight += leaf_weight
            if leaf == 0 or rng.random() * subtree_weight < leaf_weight:
                _save_evaluation(density, tree.candidate)
                candidate_energy = energy
            checkpoint_count, is_terminated = _check_subtrees(
                tree.checkpoints, checkpoint_count, leaf, end, direction, size
            )
            if is_terminated:
                break
        if is_terminated:  # no point of the new subtree may be selected
            break
        depth += 1
        if rng.random() * tree_weight < subtree_weight:
            copy_values(tree.candidate.position, selected.position, size)
            copy_values(tree.candidate.gradient, selected.gradient, size)
            copy_values(tree.candidate.outputs, selected.outputs, density.output_count)
            selected_energy = candidate_energy
        tree_weight += subtree_weight
        if direction > 0:
            forward_energy = energy
        else:
            backward_energy = energy
        first_leaf = tree.backward_end if direction > 0 else tree.forward_end
        if _is_tree_turning(first_leaf, tree.checkpoints, end, 1 << (depth - 1), direction, size):
            break
    copy_values(selected.outputs, density.outputs, density.output_count)
    run_routine(density.store)

    transition.acceptance_rate[0] = acceptance_sum / leaf_count
    transition.is_divergent[0] = is_divergent
    divergence_count[0] += is_divergent
    info.log_density[0], info.energy[0] = selected.outputs[0], selected_energy
    info.diverging[0], info.tree_depth[0] = is_divergent or info.diverging[0] == 1.0, depth
    return 0


@jit_helper(forceinline=True)
def _start_trajectory(
    integrator: _Integrator, tree: _Tree, point: EvaluatedPoint, rng: np.random.Generator
) -> float:
    """Draw a momentum, set both ends of `tree` to `point`, and return the energy."""
    size = integrator.density.size
    start = _view_phase_point(tree.backward_end, size)
    for i in range(size):
        start.y[i], start.momentum[i] = 0.0, draw_standard_normal(rng)
        start.position[i] = point.position[i]
    whiten_gradient(
        integrator.metric, point.gradient, start.gradient, integrator.scratch_vector, size
    )
    copy_values(tree.backward_end, tree.forward_end, 4 * size)
    return 0.5 * dot(start.momentum, start.momentum, size) - float(point.outputs[0])


@jit_helper(forceinline=True)
def _check_subtrees(
    checkpoints: Floats, checkpoint_count: int, leaf: int, end: Floats, direction: float, size: int
) -> tuple[int, bool]:
    """Return the new `checkpoint_count`, and whether a subtree that ends at `leaf` is turning.

    An even leaf starts subtrees. An odd leaf completes one for each of its trailing 1 bits.
    """
    if leaf % 2 == 0:
        copy_values(end, offset_pointer(checkpoints, 4 * size * checkpoint_count), 2 * size)
        return checkpoint_count + 1, False
    half_length = 1
    while leaf % 2:
        first_leaf = offset_pointer(checkpoints, 4 * size * (checkpoint_count - 1))
        middle = offset_pointer(first_leaf, 4 * size)
        if _is_tree_turning(first_leaf, middle, end, half_length, direction, size):
            return checkpoint_count, True
        leaf, half_length = leaf // 2, 2 * half_length
        checkpoint_count -= leaf % 2  # the largest subtree's first leaf also starts its parent
    return checkpoint_count, False


@jit_helper(forceinline=True)
def _has_tested_halves(half_length: int, size: int) -> bool:
    return half_length >= _MIN_HALF_LENGTH and size >= _MIN_HALF_TEST_SIZE


@jit_helper(forceinline=True)
def _is_tree_turning(
    first: Floats, middle: Floats, last: Floats, half_length: int, direction: float, size: int
) -> bool:
    """`middle` is the checkpoint at which the second half of the tree starts."""
    if _is_turning(first, last, direction, size):
        return True
    return _has_tested_halves(half_length, size) and (
        _is_turning(first, middle, direction, size)
        or _is_turning(offset_pointer(middle, 2 * size), last, direction, size)
    )


@simd_helper
def _is_turning(first_point: Floats, last_point: Floats, direction: float, size: int) -> bool:
    first, last = _view_phase_point(first_point, size), _view_phase_point(last_point, size)
    first_projection = last_projection = 0.0
    for i in range(size):
        first_projection += (last.y[i] - first.y[i]) * first.momentum[i]
        last_projection += (last.y[i] - first.y[i]) * last.momentum[i]
    return direction * first_projection < 0.0 or direction * last_projection < 0.0


@jit_helper(forceinline=True)
def _extend_trajectory(
    integrator: _Integrator, end: Floats, step_size: float, initial_energy: float
) -> tuple[int, float]:
    """Advance the phase point `end` by one step. Returns as `_find_substep_count` does.

    A split step is reversible only if the reverse step needs as many substeps. If it needs fewer,
    the energy is returned as infinite, which terminates the trajectory.
    """
    density, start = integrator.density, integrator.scratch_point
    copy_values(end, start, 4 * density.size)
    count, energy = _find_substep_count(
        integrator, start, end, step_size, initial_energy, MAX_SUBSTEPS
    )
    if count > 1 and energy < math.inf:
        if _find_substep_count(integrator, end, start, -step_size, energy, count // 2)[0]:
            return count, math.inf
        copy_values(_view_phase_point(end, density.size).position, density.inputs, density.size)
        run_routine(density.differentiate)
    return count, energy


@jit_helper(forceinline=False)  # inlining its two calls triples the time to compile NUTS
def _find_substep_count(
    integrator: _Integrator,
    start: Floats,
    end: Floats,
    step_size: float,
    initial_energy: float,
    max_substeps: int,
) -> tuple[int, float]:
    """Integrate from `start` to `end` with 1, 2, 4, …, `max_substeps` leapfrog steps.

    Returns `(substep_count, energy)` for the first count whose energy error is below
    `MAX_ENERGY_ERROR`, `(substep_count, inf)` if `end` violates a constraint, and `(0, inf)` on
    divergence.
    """
    density, count = integrator.density, 1
    while count <= max_substeps:
        copy_values(start, end, 4 * density.size)
        energy = _integrate_leapfrog(integrator, end, step_size / count, count)
        if abs(energy - initial_energy) < MAX_ENERGY_ERROR:
            return count, energy
        if integrator.has_constraints and not abs(density.outputs[0]) < math.inf:
            return count, math.inf
        count *= 2
    return 0, math.inf


@jit_helper(forceinline=True)
def _integrate_leapfrog(
    integrator: _Integrator, phase_point: Floats, step_size: float, step_count: int
) -> float:
    """Advance `phase_point` by `step_count` leapfrog steps, and return its energy."""
    density, metric, scratch = integrator.density, integrator.metric, integrator.scratch_vector
    size = density.size
    y, momentum, gradient, position = _view_phase_point(phase_point, size)
    for _ in range(step_count):
        add_scaled(momentum, 0.5 * step_size, gradient, size)
        add_scaled(y, step_size, momentum, size)
        advance_position(metric, position, step_size, momentum, scratch, size)
        copy_values(position, density.inputs, size)
        run_routine(density.differentiate)
        whiten_gradient(metric, density.gradient, gradient, scratch, size)
        add_scaled(momentum, 0.5 * step_size, gradient, size)
    integrator.leapfrog_count[0] += step_count
    return 0.5 * dot(momentum, momentum, size) - float(density.outputs[0])


@jit_helper(forceinline=True)
def _view_phase_point(point: Floats, size: int) -> _PhasePoint:
    return _PhasePoint(
        point,
        offset_pointer(point, size),
        offset_pointer(point, 2 * size),
        offset_pointer(point, 3 * size),
    )


@jit_helper(forceinline=True)
def _save_evaluation(density: DensityFunction, point: EvaluatedPoint) -> None:
    copy_values(density.inputs, point.position, density.size)
    copy_values(density.gradient, point.gradient, density.size)
    copy_values(density.outputs, point.outputs, density.output_count)
