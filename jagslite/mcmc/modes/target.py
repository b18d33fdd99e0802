"""The density whose modes are sought, and dispersed starts for that search."""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, Mask, offset_pointer
from jagslite.jit.random_streams import ITERATION, ChainContext, derive_rng
from jagslite.mcmc.density_function import DensityFunction, DensityProgram, copy_values
from jagslite.mcmc.kernel import KernelContext

MAX_LOG_COORDINATE = 30.0  # of a logarithm or logit, beyond which a variable rounds to its bound
_MAX_INITIAL_LOG_COORDINATE = 12.0
_MODERATE_MAGNITUDE = 3.0
_MAX_OVERDISPERSION = 1000.0
_PRIOR, _MODERATE, _SHRUNK, _OVERDISPERSED, _START_KIND_COUNT = range(5)
_ANCESTRAL_PASS_COUNT = 3


class ModeTarget(NamedTuple):
    """Conditionally independent groups of coordinates. A joint density is a single group."""

    # The inputs are (group, coordinate), and the first outputs are the groups' log densities.
    density: DensityProgram
    group_count: int
    has_gradient: bool
    evaluation_cost: int
    is_conditional: bool  # the density depends on variables that are not among its inputs
    has_mixture: bool
    is_discontinuous: bool
    draw_prior: Program  # draws each variable given its parents
    unconstrain: Program  # sets the coordinates from the variables
    is_logarithmic: Mask  # for each input: it is a logarithm or a logit
    has_parent: Mask  # for each input: its prior depends on other inputs
    rng_stream_id: int
    # Of a large mixture: the density under which each component fits all the data.
    pooled_density: DensityProgram | None = None

    @property
    def group_size(self) -> int:
        return self.density.size // self.group_count


class BoundTarget:
    """A target on a copy of a chain's `state`, with random streams from `key`."""

    def __init__(self, target: ModeTarget, state: Floats, key: int) -> None:
        self.target, self._context = target, KernelContext(ChainContext(state.copy(), key))
        self.density = target.density.bind(self._context)
        self._registers = self._context.get_registers(target.density.program)
        self._registers.run(self._registers.prologue)

    def evaluate_points(self, points: Floats) -> Floats:
        """Return the log densities (..., group) at `points`, which are (..., group, coordinate)."""
        values, group_count = np.empty(points.shape[:-1]), self.target.group_count
        points = np.ascontiguousarray(points)
        _evaluate_points(self.density, group_count, values.size // group_count, points, values)
        return np.where(values < np.inf, values, -np.inf)

    def compute_gradients(self, points: Floats) -> Floats:
        """Return the gradients at `points`, which are (..., coordinate). Needs `has_gradient`."""
        gradients, registers = np.empty(points.shape), self._registers
        for index in np.ndindex(points.shape[:-1]):
            registers.inputs[:] = points[index]
            registers.run(registers.differentiate)
            gradients[index] = registers.gradient
        return gradients

    def bind_density(self, density: DensityProgram) -> "BoundTarget":
        """Return this target with another `density` of the same coordinates."""
        chain = self._context.chain
        return BoundTarget(self.target._replace(density=density), chain.state, chain.key)

    def compute_variables(self, position: Floats) -> Floats:
        """Return the values of the variables at the coordinates `position`."""
        self._registers.inputs[:] = position.ravel()
        outputs = self._registers.run(self._registers.body)
        return outputs[self.target.group_count : -self.density.size].copy()

    def draw_starts(self, count: int) -> Floats:
        """Return `count` positions: prior draws, some shrunk and some overdispersed."""
        target = self.target
        prior, inverse = map(self._context.get_registers, (target.draw_prior, target.unconstrain))
        starts = np.empty((count, target.group_count, target.group_size))
        routines = _PriorRoutines(prior.prologue, prior.store, inverse.prologue, inverse.outputs)
        _draw_starts(
            self.density,
            target.rng_stream_id,
            routines,
            target.is_logarithmic,
            target.has_parent,
            _ANCESTRAL_PASS_COUNT if target.has_parent.any() else 1,
            count,
            starts,
        )
        return starts


class _PriorRoutines(NamedTuple):
    draw: Ints
    store: Ints
    unconstrain: Ints
    coordinates: Floats


@native_function
def _evaluate_points(
    density: DensityFunction, group_count: int, count: int, points: Floats, values: Floats
) -> int:
    for k in range(count):
        copy_values(offset_pointer(points, k * density.size), density.inputs, density.size)
        run_routine(density.body)
        copy_values(density.outputs, offset_pointer(values, k * group_count), group_count)
    return 0


@native_function
def _draw_starts(
    density: DensityFunction,
    rng_stream_id: int,
    prior: _PriorRoutines,
    is_logarithmic: Mask,
    has_parent: Mask,
    pass_count: int,
    count: int,
    starts: Floats,
) -> int:
    """Draw the variables without parents first, and the others given those."""
    for k in range(count):
        for pass_index in range(pass_count):
            density.context[ITERATION] += 1
            run_routine(prior.draw)
            run_routine(prior.store)
            run_routine(prior.unconstrain)
            rng = derive_rng(density.context, rng_stream_id)
            for i in range(density.size):
                if pass_index == 0 or has_parent[i]:
                    kind = _PRIOR if has_parent[i] else k % _START_KIND_COUNT
                    density.inputs[i] = _rescale_draw(
                        prior.coordinates[i], kind, is_logarithmic[i], rng
                    )
            if pass_index < pass_count - 1:
                run_routine(density.body)
                run_routine(density.store)
        copy_values(density.inputs, offset_pointer(starts, k * density.size), density.size)
    return 0


@jit_helper
def _rescale_draw(draw: float, kind: int, is_logarithmic: bool, rng: np.random.Generator) -> float:
    """Vague priors give draws where the likelihood is flat, and narrow ones miss distant modes."""
    moderate, exponent = _MODERATE_MAGNITUDE * (2 * rng.random() - 1), rng.random()
    if not abs(draw) < (_MAX_INITIAL_LOG_COORDINATE if is_logarithmic else 1e100):
        return float(moderate * (_MODERATE_MAGNITUDE if is_logarithmic else 10.0) ** exponent)
    if kind == _OVERDISPERSED:
        if is_logarithmic:
            return draw + moderate
        return float(draw + np.sign(moderate) * _MAX_OVERDISPERSION**exponent * (1 + abs(draw)))
    if kind == _PRIOR or abs(draw) < _MODERATE_MAGNITUDE:
        return draw
    return moderate if kind == _MODERATE else float(np.sign(draw) * abs(draw) ** exponent)
