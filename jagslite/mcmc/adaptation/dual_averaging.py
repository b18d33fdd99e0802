"""Dual averaging of the log step size (Nesterov 2009; Hoffman and Gelman 2014, section 3.2).

After transition t, whose acceptance rate was αₜ, with the target δ:
    H̄ ← H̄ + (δ − αₜ − H̄)/(t + t₀),
    log ε ← μ − √t·H̄/γ,
    log ε̄ ← log ε̄ + (log ε − log ε̄)/t^κ.
Here t₀ = 10, γ = 0.1 and κ = 0.75, and log ε is at most 1. The first window has μ = 0, which suits
a whitened density. Each later one restarts from ε = ε̄ and μ = log ε̄.
"""

import math
from typing import NamedTuple

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.mcmc.kernel import allocate_scalar

_T0, _INVERSE_GAMMA, _KAPPA = 10.0, 10.0, 0.75
_MAX_LOG_STEP_SIZE = 1.0  # leapfrog on a whitened normal density is unstable beyond ε = 2


class DualAveragingState(NamedTuple):
    target_acceptance_rate: Floats  # δ
    mu: Floats
    mean_error: Floats  # H̄
    mean_log_step_size: Floats  # log ε̄


def init_dual_averaging(step_size: float, target_acceptance_rate: float) -> DualAveragingState:
    return DualAveragingState(
        target_acceptance_rate=allocate_scalar(target_acceptance_rate),
        mu=allocate_scalar(0.0),
        mean_error=allocate_scalar(0.0),
        mean_log_step_size=allocate_scalar(math.log(step_size)),
    )


@jit_helper
def update_dual_averaging(state: DualAveragingState, acceptance_rate: float, t: float) -> float:
    """Return the step size ε for the transition after number `t` of the window."""
    error = state.target_acceptance_rate[0] - acceptance_rate
    state.mean_error[0] += (error - state.mean_error[0]) / (t + _T0)
    log_step_size = state.mu[0] - _INVERSE_GAMMA * math.sqrt(t) * state.mean_error[0]
    log_step_size = min(log_step_size, _MAX_LOG_STEP_SIZE)
    state.mean_log_step_size[0] += (log_step_size - state.mean_log_step_size[0]) / t**_KAPPA
    return math.exp(log_step_size)
