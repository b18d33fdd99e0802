"""The search for a start in the main mode of a bilinear predictor, such as aᵢ + bᵢ·kⱼ.

A constraint such as Σb = 1 or b₁ = 1 removes the symmetry (b, k) → (−b, −k), but leaves a mirror
mode: a very large b of the wrong sign, beside which the constraint is negligible. With informative
data, no path from there has a moderate loss, and about half of all starts lead there.

So warm-up first fits the linear terms, and then all terms from several small values of the factors.
The scales of the priors stay fixed, as the joint density may have no maximum in them. The chain
moves to the first optimum whose mass is near the largest, so chains still start apart if several
modes matter. This kernel has no transition.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.density.transform import Transform
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState
from jagslite.numerics.optimization import maximize_blocks

# Of the factors' coordinates at each start. Which scale succeeds most often depends on the model.
_START_SCALES = 0.02, 0.2, 1.0, 0.1
_MIRROR_FRACTION = 0.1  # of the best optimum's factors, at the start with their signs reversed
# Of a log mass, in all and for each coordinate: early stopping and a diagonal Hessian add errors.
_BASE_TOLERANCE, _COORDINATE_TOLERANCE = 2.0, 0.1


class BilinearStartKernel(NamedTuple):
    search_transform: Transform  # not `transform`, as no other move needs to refresh it
    density: DensityProgram
    blocks: list[Ints]  # the coordinates of each relation
    is_factor: Mask  # for each coordinate: it enters a product
    is_unbounded: Mask
    refresh: Program  # recomputes and stores the coordinates of the other kernels

    def init_state(self, context: KernelContext) -> KernelState:
        return KernelState([], adaptation=BilinearStart(self, context.chain))


class BilinearStart(NamedTuple):
    """The `Adaptation` that moves one chain before its first iteration."""

    kernel: BilinearStartKernel
    chain: ChainContext

    def update_parameters(self, window: AdaptationWindow) -> None:
        if window.iteration or window.is_final:
            return
        kernel, chain = self
        kernel.search_transform.unconstrain_position(chain)
        registers = Registers(kernel.density.program, chain)
        registers.run(registers.prologue)
        with blas.limit_to_one_thread():
            optimum = self._search_optimum(registers, chain.state[kernel.density.state_indices])
        if optimum is None:
            return
        registers.inputs[:] = optimum
        registers.run(registers.body, registers.store)
        refresh = Registers(kernel.refresh, chain)
        refresh.run(refresh.prologue, refresh.store)
        chain.central_state = None  # from which NUTS would optimise again

    def _search_optimum(self, registers: Registers, position: Floats) -> Floats | None:
        """Return the selected optimum, or None if no start has a finite density."""
        kernel, rng = self.kernel, np.random.default_rng([self.chain.key % 2**63, 0])

        def evaluate_density(point: Floats) -> tuple[float, Floats]:
            registers.inputs[:] = point
            registers.run(registers.differentiate)
            return float(registers.outputs[0]), registers.gradient.copy()

        def draw_offsets(scale: float) -> Floats:
            return scale * kernel.is_factor * rng.standard_normal(len(position))

        optima = [maximize_blocks(evaluate_density, position, kernel.blocks)]
        center = np.where(kernel.is_factor & kernel.is_unbounded, 0.0, position)
        center += draw_offsets(_START_SCALES[0])
        if not kernel.is_factor.all():
            linear_blocks = [block[~kernel.is_factor[block]] for block in kernel.blocks]
            center = maximize_blocks(evaluate_density, center, linear_blocks)[0]
        for scale in _START_SCALES:
            start = center + draw_offsets(scale)
            optima.append(maximize_blocks(evaluate_density, start, kernel.blocks))
            start = center - _MIRROR_FRACTION * kernel.is_factor * (optima[-1][0] - center)
            optima.append(maximize_blocks(evaluate_density, start, kernel.blocks))
        log_masses = np.array([log_mass for _, log_mass in optima])
        log_masses[~np.isfinite(log_masses)] = -np.inf
        tolerance = _BASE_TOLERANCE + _COORDINATE_TOLERANCE * len(position)
        is_selected = log_masses > log_masses.max() - tolerance
        return optima[is_selected.argmax()][0] if is_selected.any() else None
