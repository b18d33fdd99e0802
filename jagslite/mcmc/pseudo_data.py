"""The fit of normal pseudo-data to a likelihood, by Laplace's method and then a variational one.

A log likelihood ℓ in linear predictors η is approximated by −Σ hᵢ(ηᵢ − tᵢ)²/2, where
    hᵢ = −∂²ℓ/∂ηᵢ²,    tᵢ = ηᵢ + (∂ℓ/∂ηᵢ)/hᵢ
at the conditional mode of η. Newton's method finds that mode by alternating between these formulas
and the mode under the pseudo-data (Rasmussen and Williams 2006, "Gaussian Processes for Machine
Learning", section 3.4). The derivatives are then replaced by their means under the approximation
(Opper and Archambeau 2009), which suits skewed likelihoods better.

The fit is repeated with the field multiplied by exp(k·`KNOT_SPACING`), for k = ±1, ±2, …. That
gives the knots between which the pseudo-data are interpolated as the field's variance changes.

The pseudo-data only define coordinates, so any values give a valid sampler. They change only at the
ends of warm-up windows.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState

KNOT_SPACING = 0.75
_FIRST_KNOT_ITERATION = 50  # earlier windows are too short to repay more than one fit
_MAX_NEWTON_STEPS, _MAX_STEP_HALVINGS = 40, 60
_CONVERGED_SQUARED_STEP = 0.01  # in standard deviations of a pseudo-observation
_MAX_CURVATURE_GROWTH = 2.0  # along a step, beyond which the step is halved
_RELATIVE_DIFFERENCE_STEP = 1e-5
_MAX_RELATIVE_DISTANCE = 1e6  # of t from η, which bounds h below where ℓ is not concave
_LEAST_SQUARES_TOLERANCE = 1e-12
_SMOOTHING_ROUNDS, _KNOT_SMOOTHING_ROUNDS, _SCALE_DRAW_COUNT = 3, 2, 32
_SCALE_STEP = 0.6  # damps the update of the standard deviations, which would oscillate
_QUADRATURE_NODE_COUNT = 9


class PseudoDataVariables(NamedTuple):
    """Nodes of the graph, or their indices in a chain's state."""

    precisions: Ints  # (knot, predictor): h
    linear_coefficients: Ints  # (knot, predictor): h·t
    references: Ints  # the log standard deviations of the predictors at the central knot
    log_multiplier: Ints  # of the field in η, which is 0 except during a fit


class PseudoDataKernel(NamedTuple):
    """Has no steps: it adapts h and t, which are variables of the chain.

    ℓ is a function of η plus a linear function gᵀx of the variables x, and η = Jx + constant.
    """

    state_indices: PseudoDataVariables
    log_deviations: Program  # the current values for `state_indices.references`
    predictors: Program  # η under the pseudo-data, as a function of standard normal noise
    likelihood: Program  # the function of η, with its gradient
    linear_coefficients: Program  # the entries of J, and then g
    jacobian_indices: tuple[Ints, Ints]  # the predictor and the variable of each entry of J
    density: Program  # the log density of the chain's variables

    def init_state(self, context: KernelContext) -> KernelState:
        return KernelState([], adaptation=_PseudoDataAdaptation(self, context.chain))


class _PseudoDataAdaptation(NamedTuple):
    kernel: PseudoDataKernel
    context: ChainContext

    def update_parameters(self, window: AdaptationWindow) -> None:
        # The other kernels could not adapt to the coordinates of a fit in the final window.
        if window.is_final and window.iteration:
            return
        state, previous = self.context.state, self.context.state.copy()
        with np.errstate(all="ignore"), blas.limit_to_one_thread():
            rng = np.random.default_rng([self.context.key % 2**63, window.iteration])
            self._fit_knots(rng, window.iteration >= _FIRST_KNOT_ITERATION)
        if not np.isfinite(self._evaluate(self.kernel.density)[0]):
            state[:] = previous

    def _evaluate(self, program: Program) -> Floats:
        registers = Registers(program, self.context)
        return registers.run(registers.prologue)

    def _fit_knots(self, rng: np.random.Generator, fits_outer_knots: bool) -> None:
        """Fit the central knot, and then each other one, starting from its inner neighbour."""
        state, indices = self.context.state, self.kernel.state_indices
        fitter = _KnotFitter(self.kernel, self.context, self._compute_linear_gradient(), rng)
        center, radius = fitter.fit_center(), len(indices.precisions) // 2
        knots = [center] * len(indices.precisions)
        for direction in (-1, 1) if fits_outer_knots else ():
            knot = center
            for k in direction * np.arange(1, radius + 1):
                state[indices.log_multiplier] = k * KNOT_SPACING
                knots[radius + k] = knot = fitter.fit_neighbor(knot, direction)
        state[indices.log_multiplier] = 0.0
        state[indices.precisions] = [knot.precisions for knot in knots]
        state[indices.linear_coefficients] = [knot.linear_coefficients for knot in knots]
        state[indices.references] = self._evaluate(self.kernel.log_deviations)

    def _compute_linear_gradient(self) -> Floats:
        """Return the least-squares solution y of Jᵀy = g, for which gᵀx is yᵀη plus a constant."""
        from scipy.sparse import csr_array
        from scipy.sparse.linalg import lsqr

        rows, columns = self.kernel.jacobian_indices
        entries, g = np.split(self._evaluate(self.kernel.linear_coefficients), [len(rows)])
        norms = np.sqrt(np.bincount(columns, entries**2, len(g))) + np.finfo(float).tiny
        shape = len(g), self.kernel.state_indices.precisions.shape[1]
        transposed = csr_array((entries / norms[columns], (columns, rows)), shape)
        g = np.where(np.bincount(columns, entries != 0, len(g)) > 0, g / norms, 0.0)
        tolerance = _LEAST_SQUARES_TOLERANCE
        return np.asarray(lsqr(transposed, g, atol=tolerance, btol=tolerance)[0])


class _Knot(NamedTuple):
    precisions: Floats
    linear_coefficients: Floats
    mean: Floats  # of η under those pseudo-data
    scales: Floats  # the standard deviations of η, over which the derivatives of ℓ were averaged


class _KnotFitter:
    """Fits one set of pseudo-data at a time, which it writes to every knot in the chain's state."""

    def __init__(
        self,
        kernel: PseudoDataKernel,
        context: ChainContext,
        linear_gradient: Floats,
        rng: np.random.Generator,
    ) -> None:
        self._state, self._indices = context.state, kernel.state_indices
        self._likelihood = Registers(kernel.likelihood, context)
        self._predictors = Registers(kernel.predictors, context)
        self._likelihood.run(self._likelihood.prologue)
        self._linear_gradient = linear_gradient
        # All knots use the same draws, so that their differences have little Monte Carlo error.
        self._noise = rng.standard_normal((_SCALE_DRAW_COUNT, kernel.predictors.input_count))
        self._nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODE_COUNT)
        self._weights = weights / weights.sum()

    def fit_center(self) -> _Knot:
        mean = self._compute_mean()
        knot = self._run_newton_method(mean, np.zeros(len(mean)))
        return self._smooth_derivatives(knot, _SMOOTHING_ROUNDS)

    def fit_neighbor(self, inner: _Knot, direction: int) -> _Knot:
        """Return the next knot in `direction`, or `inner` if that fit is not finite."""
        scales = inner.scales * np.exp(0.5 * direction * KNOT_SPACING)
        knot = self._run_newton_method(inner.mean, scales)
        knot = self._smooth_derivatives(knot, _KNOT_SMOOTHING_ROUNDS)
        return knot if np.isfinite(knot).all() else inner

    def _smooth_derivatives(self, knot: _Knot, round_count: int) -> _Knot:
        """Requires that the last call of `_compute_mean` was under the pseudo-data of `knot`."""
        predictors = self._predictors
        for _ in range(round_count):
            squares = np.zeros(len(knot.mean))
            for noise in self._noise:
                predictors.inputs[:] = noise
                squares += (predictors.run(predictors.body) - knot.mean) ** 2
            change = np.sqrt(squares / _SCALE_DRAW_COUNT) - knot.scales
            knot = self._run_newton_method(knot.mean, knot.scales + _SCALE_STEP * change)
        return knot

    def _compute_mean(self) -> Floats:
        predictors = self._predictors
        predictors.inputs[:] = 0.0
        return predictors.run(predictors.prologue, predictors.body).copy()

    def _compute_gradient(self, eta: Floats, scales: Floats) -> Floats:
        gradient, likelihood = self._linear_gradient.copy(), self._likelihood
        for node, weight in zip(self._nodes, self._weights, strict=True):
            likelihood.inputs[:] = eta + node * scales
            likelihood.run(likelihood.differentiate)
            gradient += weight * likelihood.gradient
        return gradient

    def _run_newton_method(self, eta: Floats, scales: Floats) -> _Knot:
        """Update the pseudo-data from `eta` onwards."""
        for _ in range(_MAX_NEWTON_STEPS):
            gradient, magnitude = self._compute_gradient(eta, scales), 1.0 + np.abs(eta)
            increment = _RELATIVE_DIFFERENCE_STEP * magnitude
            curvature = (gradient - self._compute_gradient(eta + increment, scales)) / increment
            curvature = np.fmax(curvature, np.abs(gradient) / (_MAX_RELATIVE_DISTANCE * magnitude))
            coefficients = np.where(curvature > 0, curvature * eta + gradient, 0.0)
            self._state[self._indices.precisions] = curvature
            self._state[self._indices.linear_coefficients] = coefficients
            step = (mean := self._compute_mean()) - eta
            if not np.max(curvature * step**2) > _CONVERGED_SQUARED_STEP:
                break
            for _ in range(_MAX_STEP_HALVINGS):
                decrease = (gradient - self._compute_gradient(eta + step, scales)) * step
                limit = _MAX_CURVATURE_GROWTH * curvature * step**2 + _CONVERGED_SQUARED_STEP
                if (is_safe := decrease <= limit).all():
                    break
                step = np.where(is_safe, step, 0.5 * step)
            eta = eta + step
        return _Knot(curvature, coefficients, mean, scales)
