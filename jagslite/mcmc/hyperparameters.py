"""Updates of a few coordinates u whose every evaluation needs a matrix factorisation.

The transformation t = (exp(κ(u − c)) − 1)/κ (Box and Cox 1964) removes the skewness of each
coordinate. Let q be the density of u under which t is multivariate Student with centre μ, scale
matrix LLᵀ and ν degrees of freedom. The proposal is reversible with respect to q. It is the
preconditioned Crank-Nicolson proposal (Cotter, Roberts, Stuart and White 2013), given a draw of
the mixing scale. With y = L⁻¹(t − μ) of length d and ε ~ N(0, I),
    s² = (ν + yᵀy)/χ²(ν + d),    y′ = √(1 − δ²)·y + δsε,
and u′ is accepted with probability min(1, π(u′)q(u) / π(u)q(u′)). At δ = 1 this is an independence
proposal, and at a small δ a random walk. Warm-up fits c, κ, μ, L and δ.

Until then, and for a random coordinate in some later steps, slice sampling with shrinkage
(Neal 2003, figure 5) is used, from a randomly placed interval.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import BoundFunction, jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, call_address
from jagslite.jit.random_streams import ADAPTING, derive_rng
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal
from jagslite.mcmc.adaptation.history import History, allocate_history, append_row, get_latest_rows
from jagslite.mcmc.density_function import copy_values
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar
from jagslite.numerics.vector_operations import dot, multiply_cholesky_row, solve_lower_triangular

_DEGREES_OF_FREEDOM = 7.0
_TARGET_ACCEPTANCE_RATE, _ADAPTATION_RATE = 0.3, 0.05
_FIRST_FIT_ITERATION, _HISTORY_LENGTH = 50, 2000
_TRANSIENT_LENGTH = 100  # at most this many of the first draws are left out of a fit
_SLICE_PROBABILITY = 0.1
_INITIAL_WIDTH, _WIDTH_PER_DEVIATION = 3.0, 8.0
_MAX_SHRINKAGE_COUNT = 60
# The candidates for κ. None is 0, at which the formula of the transformation is undefined.
_EXPONENTS = np.linspace(-1.0, 1.0, 20)
_MAX_EXPONENT_PER_DEVIATION = 1.0  # bounds |κ| times the standard deviation of u
_PRIOR_DRAW_COUNT = 3.0  # for each coordinate, by which correlations are shrunk towards 0


class Evaluation(NamedTuple):
    """The arrays through which the update calls its target.

    The target reads `position` and writes `log_density`. It has two buffers for its factorisation,
    and writes to the one that is not `accepted_buffer`.
    """

    position: Floats
    log_density: Floats
    accepted_buffer: Ints  # 0 or 1


def allocate_evaluation(size: int) -> Evaluation:
    return Evaluation(allocate_padded_array(size), allocate_scalar(0.0), allocate_scalar(0))


class HyperparameterProposal(NamedTuple):
    is_fitted: Ints
    origin: Floats  # c
    exponents: Floats  # κ
    center: Floats  # μ
    cholesky_factor: Floats  # L
    step_size: Floats  # δ
    widths: Floats  # of the slice intervals


class _Update(NamedTuple):
    context: Ints
    size: int
    proposal_count: int
    target: Ints  # the addresses of its function and its arguments
    evaluation: Evaluation
    proposal: HyperparameterProposal
    history: History
    position: Floats  # the accepted one
    whitened: Floats  # y


class HyperparameterState(KernelState):
    """Its steps come from `bind_step`. Each starts and ends with `evaluation` at the accepted u."""

    parameters: HyperparameterProposal
    warmup: History

    def __init__(
        self,
        context: KernelContext,
        target: BoundFunction,
        evaluation: Evaluation,
        proposal_count: int | None = None,
    ) -> None:
        size = len(evaluation.position)
        proposal = HyperparameterProposal(
            is_fitted=allocate_scalar(False),
            origin=allocate_padded_array(size),
            exponents=allocate_padded_array(size),
            center=allocate_padded_array(size),
            cholesky_factor=np.eye(size),
            step_size=allocate_scalar(0.7),
            widths=np.full(size, _INITIAL_WIDTH),
        )
        history = allocate_history(_HISTORY_LENGTH, size)
        self._target = target
        self._update = _Update(
            context.chain.buffer,
            size,
            proposal_count or min(size + 1, 3 + size // 4),
            np.array(target.addresses, np.int64),
            evaluation,
            proposal,
            history,
            *allocate_padded_array(2 * size).reshape(2, size),
        )
        super().__init__([], parameters=proposal, warmup=history, adaptation=self)

    def bind_step(self, rng_stream_id: int) -> BoundFunction:
        return _step_hyperparameters.bind(rng_stream_id, self._update)

    def update_parameters(self, window: AdaptationWindow) -> None:
        """Fit the proposal to the later draws."""
        proposal, size = self.parameters, self._update.size
        count = int(self.warmup.row_count[0])
        draws = get_latest_rows(self.warmup, max(count // 2, count - _TRANSIENT_LENGTH))
        if not len(draws) or not size:
            return
        proposal.origin[:], deviations = draws.mean(axis=0), draws.std(axis=0)
        # Rounding can give a constant column a positive standard deviation, but not a range.
        if window.iteration < _FIRST_FIT_ITERATION or not (np.ptp(draws, axis=0) > 0).all():
            return
        proposal.widths[:], proposal.is_fitted[0] = _WIDTH_PER_DEVIATION * deviations, True
        # As the log Jacobian has mean 0, the most likely κ is that of the smallest variance.
        exponents = _EXPONENTS[:, None] * np.minimum(_MAX_EXPONENT_PER_DEVIATION / deviations, 1)
        candidates = np.expm1(exponents * (draws - proposal.origin)[:, None]) / exponents
        best, columns = candidates.var(axis=0).argmin(axis=0), np.arange(size)
        proposal.exponents[:], t = exponents[best, columns], candidates[:, best, columns]
        proposal.center[:] = t.mean(axis=0)
        centered, weight = t - proposal.center, len(t) / (len(t) + _PRIOR_DRAW_COUNT * size)
        covariance = weight * (centered.T @ centered) / len(t)
        np.fill_diagonal(covariance, t.var(axis=0))
        proposal.cholesky_factor[:] = np.linalg.cholesky(covariance)


@native_function
def _step_hyperparameters(rng_stream_id: int, update: _Update) -> int:
    size, evaluation = update.size, update.evaluation
    if size == 0:
        return 0
    rng, log_density = derive_rng(update.context, rng_stream_id), evaluation.log_density[0]
    copy_values(evaluation.position, update.position, size)
    if update.proposal.is_fitted[0]:
        for _ in range(update.proposal_count):
            log_density = _update_by_metropolis(update, log_density, rng)
        if rng.random() < _SLICE_PROBABILITY:
            log_density = _update_by_slice(update, int(size * rng.random()), log_density, rng)
    else:
        for index in range(size):
            log_density = _update_by_slice(update, index, log_density, rng)
    copy_values(update.position, evaluation.position, size)
    evaluation.log_density[0] = log_density
    if update.context[ADAPTING]:
        copy_values(update.position, append_row(update.history), size)
    return 0


@jit_helper(forceinline=True)
def _accept_if_above(update: _Update, threshold: float) -> bool:
    """Evaluate the target, and accept its position if its log density exceeds `threshold`."""
    evaluation = update.evaluation
    call_address(update.target[0], (update.target[1],))
    if not threshold < evaluation.log_density[0] < math.inf:
        return False
    evaluation.accepted_buffer[0] = 1 - evaluation.accepted_buffer[0]
    copy_values(evaluation.position, update.position, update.size)
    return True


@jit_helper(forceinline=True)
def _update_by_metropolis(update: _Update, log_density: float, rng: np.random.Generator) -> float:
    size, proposal, y = update.size, update.proposal, update.whitened
    origin, exponents, candidate = proposal.origin, proposal.exponents, update.evaluation.position
    for i in range(size):
        t = math.expm1(exponents[i] * (update.position[i] - origin[i])) / exponents[i]
        y[i] = t - proposal.center[i]
    solve_lower_triangular(proposal.cholesky_factor, y, size)
    shape, step_size = 0.5 * (_DEGREES_OF_FREEDOM + size), proposal.step_size[0]
    rate = 0.5 * (_DEGREES_OF_FREEDOM + dot(y, y, size))
    noise_scale, log_ratio = step_size * math.sqrt(rate / draw_standard_gamma(rng, shape)), 0.0
    for i in range(size):
        y[i] = math.sqrt(1.0 - step_size**2) * y[i] + noise_scale * draw_standard_normal(rng)
        t = proposal.center[i] + multiply_cholesky_row(proposal.cholesky_factor, y, size, i)
        candidate[i] = origin[i] + math.log1p(exponents[i] * t) / exponents[i]
        log_ratio += exponents[i] * (candidate[i] - update.position[i])
    log_ratio += shape * math.log(2.0 * rate / (_DEGREES_OF_FREEDOM + dot(y, y, size)))
    # log q(u′) − log q(u) is NaN if t′ lies outside the range of the transformation.
    is_accepted = abs(log_ratio) < math.inf and _accept_if_above(
        update, log_density + log_ratio + math.log(rng.random())
    )
    if update.context[ADAPTING]:
        error = is_accepted - _TARGET_ACCEPTANCE_RATE
        proposal.step_size[0] = min(step_size * math.exp(_ADAPTATION_RATE * error), 1.0)
    return float(update.evaluation.log_density[0]) if is_accepted else log_density


@jit_helper
def _update_by_slice(
    update: _Update, index: int, log_density: float, rng: np.random.Generator
) -> float:
    level, width = log_density + math.log(rng.random()), update.proposal.widths[index]
    left = -width * rng.random()
    right = left + width
    copy_values(update.position, update.evaluation.position, update.size)
    for _ in range(_MAX_SHRINKAGE_COUNT):
        offset = left + (right - left) * rng.random()
        update.evaluation.position[index] = update.position[index] + offset
        if _accept_if_above(update, level):
            return float(update.evaluation.log_density[0])
        left, right = (offset, right) if offset < 0.0 else (left, offset)
    return log_density
