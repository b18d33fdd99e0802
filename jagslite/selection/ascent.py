"""The inner loop: coordinate ascent on the variational bound at one grid point.

After Carbonetto and Stephens (2012), Bayesian Analysis 7:73. Under the approximation the βⱼ are
independent: zero with probability 1 - αⱼ, and otherwise normal with mean μⱼ and variance sⱼ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Event
from typing import NamedTuple

import numpy as np

from jagslite.selection import kernels
from jagslite.selection.kernels import Floats, SweepState
from jagslite.selection.problem import Point, Problem, Settings
from jagslite.selection.quadratic import (
    CovariateFit,
    Quadratic,
    build_logistic_bounds,
    build_overflow_error,
    build_quadratic,
)
from jagslite.selection.storage import Sweep

# Once every α is near 0 or 1 it stops moving, though μ and η may be far from their limits.
# So convergence also requires that the bound increases by less than this multiple of `tol`.
_MAX_GAIN_PER_TOL = 10


@dataclass(frozen=True)
class Solution:
    """The variational approximation at one grid point.

    Attributes
    ----------
    point : Point
        The hyperparameters, with the final estimates of `sa` and `sigma`.
    alpha, mu, s : ndarray, shape (p,)
        Inclusion probabilities, and the means and variances of β given inclusion.
    eta : ndarray, shape (n,)
        Parameters of the logistic bound.
    u : ndarray, shape (m,)
        Posterior means of the coefficients of Z.
    predictor : ndarray, shape (n,)
        Posterior mean of offset + Zu + Xβ.
    logw, err : ndarray
        The bound, and the largest change of an `alpha`, at each iteration.
    converged : bool
        Whether the stopping criterion was met within `maxiter` iterations.
    """

    point: Point
    alpha: Floats
    mu: Floats
    s: Floats
    eta: Floats
    u: Floats
    predictor: Floats
    logw: Floats
    err: Floats
    converged: bool


@dataclass(frozen=True)
class _AscentState:
    point: Point
    alpha: Floats
    mu: Floats
    X_beta: Floats  # X̃αμ, for the centred X̃
    eta: Floats
    quadratic: Quadratic
    indicator_divergence: float

    @cached_property
    def slabs(self) -> kernels.SlabTerms:
        problem = self.quadratic.problem
        slab_variance = np.full(problem.p, problem.get_slab_variance(self.point), float)
        return kernels.compute_slab_terms(self.alpha, self.mu, self.quadratic.c, slab_variance)

    @cached_property
    def covariate_fit(self) -> CovariateFit:
        return self.quadratic.fit_covariates(self.alpha * self.mu, self.X_beta)

    @cached_property
    def bound(self) -> float:
        fit, slabs = self.covariate_fit, self.slabs
        log_likelihood = self.quadratic.compute_expected_log_likelihood(fit, slabs.variance)
        return log_likelihood - self.indicator_divergence - slabs.divergence

    @cached_property
    def predictor(self) -> Floats:
        problem = self.quadratic.problem
        return problem.offset + self.covariate_fit.basis_mean @ problem.basis.vectors + self.X_beta


class Task(NamedTuple):
    """A grid point and its starting values."""

    point: Point
    alpha: Floats
    mu: Floats
    eta: Floats


class _Ascent:
    """The iterations at one grid point."""

    def __init__(self, index: int, task: Task, quadratic: Quadratic, settings: Settings) -> None:
        problem, self.index, self._settings = quadratic.problem, index, settings
        logodds = task.point.logodds
        self._log_prior = [np.full(problem.p, -np.logaddexp(0, x)) for x in (-logodds, logodds)]
        alpha, mu = np.array(task.alpha, float), np.array(task.mu, float)
        X_beta = problem.multiply_columns(alpha * mu)
        self.state = self._build_state(task.point, alpha, mu, X_beta, task.eta, quadratic)
        self._logw: list[float] = []
        self._err: list[float] = []
        self._converged = False

    @property
    def step(self) -> int:
        """The direction of the next sweep."""
        return -1 if self._settings.alternate and len(self._logw) % 2 else 1

    @property
    def is_finished(self) -> bool:
        return self._converged or len(self._logw) >= self._settings.maxiter

    def _build_state(
        self,
        point: Point,
        alpha: Floats,
        mu: Floats,
        X_beta: Floats,
        eta: Floats,
        quadratic: Quadratic,
    ) -> _AscentState:
        divergence = kernels.compute_indicator_divergence(alpha, *self._log_prior)
        return _AscentState(point, alpha, mu, X_beta, eta, quadratic, divergence)

    def finish_iteration(self, swept: SweepState, eta: Floats, quadratic: Quadratic) -> None:
        """Record the result of a sweep and of the η update, and update the hyperparameters."""
        state, settings = self.state, self._settings
        X_beta = state.quadratic.response - swept.residual
        updated = self._build_state(state.point, swept.alpha, swept.mu, X_beta, eta, quadratic)
        if not math.isfinite(updated.bound):
            raise build_overflow_error()
        gain = updated.bound - state.bound
        if gain < 0:  # a decrease is rounding error, so the bound is at its maximum
            updated = state
        else:
            self.state = _update_hyperparameters(updated, settings)
        self._logw.append(updated.bound)
        self._err.append(err := np.abs(updated.alpha - state.alpha).max())
        tol = settings.tol
        self._converged = bool(gain < 0 or (err < tol and gain < _MAX_GAIN_PER_TOL * tol))

    def build_solution(self) -> Solution:
        state = self.state
        return Solution(
            state.point,
            state.alpha,
            state.mu,
            state.slabs.s,
            state.eta,
            state.quadratic.compute_u(state.covariate_fit.w, state.alpha * state.mu),
            state.predictor,
            np.array(self._logw),
            np.array(self._err),
            self._converged,
        )


@np.errstate(over="ignore", invalid="ignore", divide="ignore")  # the bound itself is checked
def run_coordinate_ascents(
    problem: Problem,
    settings: Settings,
    take_task: Callable[[], tuple[int, Task] | None],
    put_solution: Callable[[int, Solution], None],
    cancelled: Event,
) -> None:
    """Maximise the bound for each numbered task that `take_task` returns, until it returns None.

    As many tasks run together as can share a pass over X. A solution does not depend on the others.
    """
    ascents: list[_Ascent] = []
    while not cancelled.is_set():
        while len(ascents) < problem.columns.batch_size and (numbered := take_task()):
            index, task = numbered
            quadratic = build_quadratic(problem, task.point, task.eta)
            ascents.append(_Ascent(index, task, quadratic, settings))
        if not ascents:
            return
        # Those that sweep in the other direction wait for one pass, and then agree with the rest.
        batch = [ascent for ascent in ascents if ascent.step == ascents[0].step]
        _run_iteration(problem, batch, bool(settings.optimize_eta) and problem.family == "binomial")
        for ascent in batch:
            if ascent.is_finished:
                ascents.remove(ascent)
                put_solution(ascent.index, ascent.build_solution())


def _run_iteration(problem: Problem, batch: list[_Ascent], optimize_eta: bool) -> None:
    """Update every (αⱼ, μⱼ) and then η. Both are exact ascent steps."""
    states = [ascent.state for ascent in batch]
    sweeps = [_prepare_sweep(state) for state in states]
    terms = problem.columns.run_sweeps(sweeps, problem.basis.vectors, batch[0].step, optimize_eta)
    etas, quadratics = [state.eta for state in states], [state.quadratic for state in states]
    if optimize_eta:
        etas = [_compute_eta(state, sweeps[k][1], terms[k]) for k, state in enumerate(states)]
        quadratics = build_logistic_bounds(problem, [state.point for state in states], etas)
    for k, ascent in enumerate(batch):
        ascent.finish_iteration(sweeps[k][1], etas[k], quadratics[k])


def _prepare_sweep(state: _AscentState) -> Sweep:
    quadratic = state.quadratic
    conditionals = kernels.Conditionals(
        d=quadratic.d,
        g=quadratic.g,
        b=quadratic.b,
        f=quadratic.f,
        projection=quadratic.projection,
        c=quadratic.c,
        s=state.slabs.s,
        base_logodds=state.point.logodds + state.slabs.log_shrinkage / 2,
        couplings=quadratic.couplings,
    )
    return conditionals, SweepState(
        alpha=state.alpha.copy(),
        mu=state.mu.copy(),
        residual=quadratic.response - state.X_beta,
        w=state.covariate_fit.w.copy(),
        prior_residual=state.covariate_fit.prior_residual.copy(),
    )


def _compute_eta(previous: _AscentState, swept: SweepState, variance_terms: Floats) -> Floats:
    """Return the root mean square of the predictor t.

    With S the basis covariance and v the variances of β,
    ηᵢ² = tᵢ² + BᵢᵀS Bᵢ + Σⱼ vⱼ (x̃ᵢⱼ - Bᵢᵀprojectionⱼ)², with the last square expanded.
    """
    quadratic, problem = previous.quadratic, previous.quadratic.problem
    basis, projection = problem.basis.vectors, quadratic.projection
    variance = kernels.compute_variance(swept.alpha, swept.mu, previous.slabs.s)
    covariance = quadratic.basis_covariance + (variance * projection.T).dot(projection)
    predictor_variance = variance_terms + (basis * covariance.dot(basis)).sum(axis=0)
    basis_mean = quadratic.compute_basis_mean(swept.w, swept.prior_residual)
    t = problem.offset + basis_mean @ basis + (quadratic.response - swept.residual)
    return np.asarray(np.sqrt(t**2 + np.maximum(predictor_variance, 0)))


def _update_hyperparameters(state: _AscentState, settings: Settings) -> _AscentState:
    problem = state.quadratic.problem
    if settings.update_sigma and problem.family == "gaussian":
        point = replace(state.point, sigma=_estimate_residual_variance(state))
        state = replace(state, point=point, quadratic=build_quadratic(problem, point, state.eta))
    if settings.update_sa:
        scale = state.point.sigma if problem.scaled_slab else 1
        prior_weight = settings.n0 * (scale if settings.unitless_sa else 1)
        if (total_weight := prior_weight + state.alpha.sum() * scale) > 0:
            sa = (prior_weight * settings.sa0 + state.slabs.second_moment.sum()) / total_weight
            state = replace(state, point=replace(state.point, sa=sa))
    return state


def _estimate_residual_variance(state: _AscentState) -> float:
    """Return the expected residual sum of squares divided by its degrees of freedom."""
    quadratic, problem, sigma = state.quadratic, state.quadratic.problem, state.point.sigma
    column_squares = sigma * quadratic.projected_squares
    squares = (state.covariate_fit.residual**2).sum() + column_squares @ state.slabs.variance
    degrees_of_freedom = problem.n - quadratic.effective_covariate_count
    if problem.scaled_flat:
        degrees_of_freedom += problem.flat.sum()
    if problem.scaled_slab:
        squares += (state.slabs.second_moment / state.point.sa).sum()
        degrees_of_freedom += state.alpha.sum()
    return float(squares / degrees_of_freedom)
