"""The parts of Hamiltonian Monte Carlo for a density φ(z)·w(z), where φ is standard normal.

The flow of φ is exact (Shahbaba, Lan, Johnson and Neal 2014). A step of size ε is
    p ← p + (ε/2)∇log w,    (z, p) ← (z cos ε + p sin ε, p cos ε − z sin ε),
    p ← p + (ε/2)∇log w.
The steps add up to about π/2, which gives an independent draw if w is constant. The end is accepted
with probability min(1, exp(H₀ − H)), where H = pᵀp/2 − log φ(z)·w(z).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.numerics.vector_operations import add_scaled

INITIAL_STEP_SIZE = 0.5
_ADAPTATION_RATE = 0.15  # of the log step size, per unit of error in the acceptance rate
_MAX_STEP_COUNT, _MIN_STEP_SIZE, _MAX_STEP_SIZE = 64, 1e-4, 2.0
_ANGLE_JITTER = 0.25
# Some trajectories have smaller steps, to leave regions in which the likelihood is more curved.
_SMALL_STEP_PROBABILITY, _SMALL_STEP_FACTOR = 0.1, 0.3


class Trajectory(NamedTuple):
    step_count: int
    step_size: float  # ε
    has_small_steps: bool


@jit_helper(forceinline=True)
def draw_trajectory(max_step_size: float, rng: np.random.Generator) -> Trajectory:
    angle = 0.5 * math.pi * (1.0 + _ANGLE_JITTER * (2.0 * rng.random() - 1.0))
    is_small = rng.random() < _SMALL_STEP_PROBABILITY
    step_size = max_step_size * (_SMALL_STEP_FACTOR if is_small else 1.0)
    step_count = min(math.ceil(angle / step_size), _MAX_STEP_COUNT)
    return Trajectory(step_count, min(angle / step_count, step_size), is_small)


@jit_helper
def start_step(z: Floats, momentum: Floats, force: Floats, size: int, step_size: float) -> None:
    """Apply the first half of the force ∇log w, and then the flow of φ."""
    cosine, sine = math.cos(step_size), math.sin(step_size)
    add_scaled(momentum, 0.5 * step_size, force, size)
    for i in range(size):
        z[i], momentum[i] = cosine * z[i] + sine * momentum[i], cosine * momentum[i] - sine * z[i]


@jit_helper(forceinline=True)
def compute_acceptance_rate(energy_error: float) -> float:
    return math.exp(min(-energy_error, 0.0)) if abs(energy_error) < math.inf else 0.0


@jit_helper(forceinline=True)
def adapt_step_size(max_step_size: Floats, trajectory: Trajectory, rate_error: float) -> None:
    """`rate_error` is the acceptance rate of `trajectory` minus its target."""
    if not trajectory.has_small_steps:
        factor = math.exp(_ADAPTATION_RATE * rate_error)
        max_step_size[0] = min(max(max_step_size[0] * factor, _MIN_STEP_SIZE), _MAX_STEP_SIZE)
