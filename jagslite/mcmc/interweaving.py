"""A second update of a scale, with its standardised effects fixed (Yu and Meng 2011).

Given its J effects x, the logarithm of a scale moves by only about 1/√(2J). Where the data say
little about each effect, that is far less than its posterior spread. If the precision of x is
proportional to sᵖ, the maps
    s ← s·eᵗ,    x − μ ← (x − μ)·e^(−pt/2)
form a group with the Jacobian exp(t − Σ pt/2), and a slice step draws t. It moves far exactly where
the first update does not. Warm-up makes it less frequent if its steps are the shorter ones.

For vectors with the p × p precision Ω, the maps are x − μ ← A(x − μ) and Ω ← A⁻ᵀΩA⁻¹, with the
Jacobian det(A)^(J − p − 1). A is diagonal, or adds multiples of one element to the later ones. The
maps of each kind commute, so a slice step for each element of t is valid (Liu and Sabatti 2000).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Ints
from jagslite.mcmc.composite import PeriodicState, build_cycle
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, TransitionKernel
from jagslite.mcmc.slice import SliceKernel, SliceParameters

_WIDTH_PER_DEVIATION = 4.0  # of an adapted slice, in standard deviations
# The period is a power of the ratio of the two step lengths. The move evaluates the likelihood
# several times, and in tests it gained nothing where its steps were half as long.
_PERIOD_EXPONENT = 5
# Warm-up needs enough steps to judge by. Later, a chain in the neck of the funnel must leave it.
_MAX_WARMUP_PERIOD, _MAX_PERIOD = 16, 64


class InterweavingKernel(NamedTuple):
    moves: list[SliceKernel]  # each draws t and stores the variables; the first rescales them
    refresh: TransitionKernel  # recomputes the coordinates of the other kernels
    centered_deviation: float  # of that first t, in an update of the scale given its effects

    def init_state(self, context: KernelContext) -> KernelState:
        moves = [move.init_state(context) for move in self.moves]
        moves[0].parameters.widths[:] = _WIDTH_PER_DEVIATION * self.centered_deviation
        children: dict[str, KernelState] = {f"move{k}": move for k, move in enumerate(moves)}
        children["refresh"] = self.refresh.init_state(context)
        state = PeriodicState(context, build_cycle(children), period=1)
        state.adaptation = _PeriodAdaptation(self, moves[0].parameters, state.parameters.period)
        return state


class _PeriodAdaptation(NamedTuple):
    kernel: InterweavingKernel
    slice_parameters: SliceParameters
    period: Ints

    def update_parameters(self, window: AdaptationWindow) -> None:
        if window.iteration:
            deviation = self.slice_parameters.widths.max() / _WIDTH_PER_DEVIATION
            period = (self.kernel.centered_deviation / deviation) ** _PERIOD_EXPONENT
            limit = _MAX_PERIOD if window.is_final else _MAX_WARMUP_PERIOD
            self.period[0] = max(math.floor(np.fmin(period, limit)), 1)
