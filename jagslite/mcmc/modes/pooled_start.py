"""The start of a nonlinear mixed model, from the fit in which each effect equals its mean.

Under vague priors a growth or dose-response curve has plateaus, where it is constant over the data.
A chain that starts on one stays there. The pooled model has only a few parameters, so a search from
many starts is cheap, and its best fit is near the population's means (Pinheiro and Bates 2000).

A chain moves to the fit that its own start leads to, unless the best is far better, so chains
still start apart if several modes matter. This kernel has no transition.
"""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState
from jagslite.mcmc.modes.config import DEFAULT_SEARCH_CONFIG
from jagslite.mcmc.modes.local_search import Optima, find_optima
from jagslite.mcmc.modes.search import search_highest_optima
from jagslite.mcmc.modes.target import BoundTarget, ModeTarget

_MIN_LOG_DENSITY_GAIN = 20.0
_DEVIATION_FRACTION = 0.1  # of the initial ones, which could reach a plateau again


@dataclass(frozen=True, eq=False)
class PooledStartKernel:
    target: ModeTarget  # the pooled density of the population's parameters
    effect_indices: Ints  # in the chain's state
    effect_bounds: tuple[Floats, Floats]
    is_lognormal: Mask  # for each effect: its mean is that of its logarithm
    means: Program  # each effect's mean, and then the model's log density
    refresh: Program  # recomputes and stores the coordinates of the other kernels
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _shared_optima: list[Optima] = field(default_factory=list)

    def init_state(self, context: KernelContext) -> KernelState:
        return KernelState([], adaptation=PooledStart(self, context.chain))

    def search_optima(self, chain: ChainContext) -> Optima:
        """Return the best pooled fits. Unless they depend on other variables, chains share them."""
        if self.target.is_conditional:
            return self._search_optima(chain.state, chain.key % 2**63)
        with self._lock:
            if not self._shared_optima:
                self._shared_optima.append(self._search_optima(np.zeros(len(chain.state)), 0))
            return self._shared_optima[0]

    def _search_optima(self, state: Floats, seed: int) -> Optima:
        rng = np.random.default_rng([seed, self.target.rng_stream_id])
        bound = BoundTarget(self.target, state, int(rng.integers(2**62)))
        return search_highest_optima(bound, _MIN_LOG_DENSITY_GAIN, rng, DEFAULT_SEARCH_CONFIG)


class PooledStart(NamedTuple):
    """The `Adaptation` that moves one chain before its first iteration."""

    kernel: PooledStartKernel
    chain: ChainContext

    def update_parameters(self, window: AdaptationWindow) -> None:
        if window.iteration or window.is_final:
            return
        kernel, chain = self
        coordinates = Registers(kernel.target.unconstrain, chain)
        start = coordinates.run(coordinates.prologue).reshape(1, 1, -1)
        own, _ = find_optima(BoundTarget(kernel.target, chain.state, key=0), start)
        best = kernel.search_optima(chain)
        is_better = best.log_densities[:1] > own.log_densities + _MIN_LOG_DENSITY_GAIN
        move_to_pooled_fit(kernel, chain, (best if is_better.any() else own).positions[0, 0])


def move_to_pooled_fit(kernel: PooledStartKernel, chain: ChainContext, position: Floats) -> None:
    """Move the parameters to `position`, and each effect near its new mean."""
    original_state, x = chain.state.copy(), chain.state[kernel.effect_indices]
    means, density, refresh = (
        Registers(program, chain)
        for program in (kernel.means, kernel.target.density.program, kernel.refresh)
    )
    np.log(x, out=x, where=kernel.is_lognormal)
    deviations = x - means.run(means.prologue)[:-1]
    density.inputs[:] = position
    density.run(density.prologue, density.body, density.store)
    x = means.run(means.prologue)[:-1] + _DEVIATION_FRACTION * deviations
    chain.state[kernel.effect_indices] = np.exp(x, out=x, where=kernel.is_lognormal)
    low, high = kernel.effect_bounds  # which the log density does not check
    if ((low < x) & (x < high)).all() and np.isfinite(means.run(means.prologue)[-1]):
        refresh.run(refresh.prologue, refresh.store)
        chain.central_state = None  # from which NUTS would optimise again
    else:
        chain.state[:] = original_state
