"""One Markov chain on the indicators, the coefficients and the hyperparameters."""

from typing import NamedTuple

import numpy as np

from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.clusters import update_clusters
from jagslite.selection.mcmc.design import Design
from jagslite.selection.mcmc.hyperpriors import Hyperprior, Statistics
from jagslite.selection.mcmc.jumps import propose_coefficients
from jagslite.selection.mcmc.schedule import Conditionals, Schedule
from jagslite.selection.mcmc.single_site import Components, Prior, State, update_sampled_variables
from jagslite.selection.problem import Point
from jagslite.selection.quadratic import build_overflow_error

_MAX_LOGODDS = 1e300  # replaces infinity, so that differences are defined
_RATE_MULTIPLIER = 6.0  # an excluded variable's update probability, divided by its odds
_COLUMN_OVERHEAD, _POLYA_GAMMA_COST = 200, 400  # in multiply-adds
_BLOCK_ENTRY_COUNT = 2**16  # of the columns that are extracted at a time
_JUMP_ENTRY_COUNT = 2**16  # of X that jumps between modes read, on average per iteration
_ALL_DRAWS_MASK = 255


class Draw(NamedTuple):
    """One iteration's values."""

    included: Matrix  # indices
    effects: Floats
    v: Floats
    position: Floats  # of the hyperparameters
    variables: Matrix  # included in any of the iteration's indicator draws
    masks: Matrix  # bit r says whether the variable is in indicator draw r


class Chain:
    """A chain that starts from the empty model, or from the draw `start`."""

    def __init__(
        self,
        design: Design,
        hyperprior: Hyperprior,
        rng: np.random.Generator,
        start: Draw | None = None,
    ) -> None:
        self.design, self._hyperprior, self.rng = design, hyperprior, rng
        problem = design.problem
        self._is_logistic = problem.family == "binomial"
        weights = design.reference_weights.copy()
        response = np.zeros(design.row_count)
        response[: problem.n] = (problem.y - 0.5) / weights[0] if self._is_logistic else problem.y
        residual = response.copy()
        residual[: problem.n] -= problem.offset + problem.Z @ problem.u_mean
        self.state = State(np.zeros(problem.p), np.zeros(problem.m), response, residual, weights)
        self._iteration, self._jump_order = 0, None
        self.jump_period = compute_jump_period(design)  # in iterations
        if hyperprior.may_have_separate_modes:  # the strongest variables first
            scores = design.multiply_transposed((weights * residual)[None])[0]
            evidence = scores**2 / design.compute_curvatures(weights)
            self._jump_order = np.argsort(-evidence.astype(np.float32), kind="stable")
        if start:
            self.state.v[:] = start.v
            self.add_variables(start.included, start.effects)
        else:
            self.state.v[:] = design.covariates @ (weights * residual)
        residual -= self.state.v @ design.covariates
        self._position = start.position if start else hyperprior.initial_position
        self._point = hyperprior.build_point(self._position)
        self._masks = np.zeros(problem.p, np.uint8)
        self._u_deviations = np.zeros(problem.m)
        self.cost = 0  # of all iterations, roughly, in multiply-adds
        self._prior = self._apply_point(self._point, weights)

    def add_variables(self, variables: Matrix, effects: Floats) -> None:
        """Include the excluded `variables` in a starting state."""
        self.state.beta[variables] = effects
        self.state.residual[:] -= effects @ self.design.extract(variables)

    def _apply_point(self, point: Point, weights: Floats) -> Prior:
        """Set the `weights` that depend on `point`, and return its prior."""
        problem = self.design.problem
        if not self._is_logistic:
            weights[: problem.n] = 1 / point.sigma
        if len(weights) > problem.n:
            weights[problem.n :] = self.design.get_prior_precisions(point)
        logodds = np.minimum(np.array(point.logodds, float, ndmin=1), _MAX_LOGODDS)
        return Prior(logodds, 1 / np.array(problem.get_slab_variance(point), float, ndmin=1))

    def _jump_between_modes(self, order: Matrix) -> None:
        position, point = self._hyperprior.propose(self._position, self.rng)
        if point is None:
            return
        weights = self.state.weights.copy()
        priors = self._prior, self._apply_point(point, weights)
        state, log_ratio = propose_coefficients(
            self.design, order, self.state, priors, weights, self.rng
        )
        if log_ratio + point.log_weight - self._point.log_weight > -self.rng.exponential():
            self.state, self._prior, self._position, self._point = state, priors[1], position, point

    def step(self, schedule: Schedule, tracked: Floats, untracked: Floats) -> Draw:
        """Run one iteration, and add conditionals to the tables from `allocate_tables`."""
        self._iteration += 1
        if self._jump_order is not None and self._iteration % self.jump_period == 0:
            self._jump_between_modes(self._jump_order)
        design, state, clusters = self.design, self.state, schedule.clusters
        n, masks = design.problem.n, self._masks
        update_clusters(
            state,
            self._prior,
            clusters,
            design.covariates,
            design.problem.y,
            self._is_logistic,
            tracked,
            masks,
            self.rng,
        )
        if len(clusters.variables) < len(masks):
            self._update_sampled_variables(schedule, untracked)
        included = (state.beta != 0).nonzero()[0]
        effects = state.beta[included]
        self._u_deviations[design.proper_indices] = -state.residual[n:]
        squares = 0.0 if self._is_logistic else float(state.residual[:n].dot(state.residual[:n]))
        self._position, self._point = self._hyperprior.update(
            self._position,
            self._point,
            Statistics(included, effects, squares, self._u_deviations),
            self.rng,
        )
        self._prior = self._apply_point(self._point, state.weights)

        members = clusters.variables[: clusters.starts[-1]]
        member_masks = masks[members]
        masks[included] = _ALL_DRAWS_MASK
        masks[members] = member_masks
        variables = (masks != 0).nonzero()[0]
        draw = Draw(included, effects, state.v.copy(), self._position, variables, masks[variables])
        masks[variables] = 0
        # The largest cluster bounds the cost of each included member's row of cross products.
        size, count = schedule.max_size, int(np.count_nonzero(member_masks))
        self.cost += 2 * len(clusters.variables) * (n + _COLUMN_OVERHEAD)
        self.cost += (
            size * count * (_COLUMN_OVERHEAD + 4 * min(size, count) + n * self._is_logistic)
        )
        self.cost += _POLYA_GAMMA_COST * n * self._is_logistic
        return draw

    def _update_sampled_variables(self, schedule: Schedule, table: Floats) -> None:
        """Update a random subset of the variables whose `rates` are not NaN."""
        design, rates = self.design, schedule.rates
        odds = np.exp(np.minimum(self._prior.logodds, 300))
        probabilities = rates * (_RATE_MULTIPLIER * odds) + schedule.min_probability
        uniform = self.rng.random(len(rates))
        uniform[self.state.beta != 0] = 0
        variables = (uniform < probabilities).nonzero()[0]
        block_size = 1 + _BLOCK_ENTRY_COUNT // design.row_count
        for first in range(0, len(variables), block_size):
            block = variables[first : first + block_size]
            update_sampled_variables(
                self.state,
                self._prior,
                design.extract(block),
                block,
                np.minimum(probabilities[block], 1),
                table,
                self.rng,
            )
        self.cost += 4 * len(variables) * (design.row_count + _COLUMN_OVERHEAD)

    def copy_state(self) -> tuple[State, Prior]:
        """Return a copy of the state, for `compute_conditionals`."""
        return State(*(values.copy() for values in self.state)), self._prior


def compute_jump_period(design: Design) -> int:
    """Return the number of iterations per jump at which jumps are a small part of the cost."""
    return 1 + design.problem.columns.size // _JUMP_ENTRY_COUNT


def allocate_tables(schedule: Schedule) -> tuple[Floats, Floats]:
    """Return tables of `Components` for `schedule.clusters.variables`, and for all variables."""
    field_count, tracked_count = len(Components._fields), len(schedule.clusters.variables)
    return np.zeros((field_count, tracked_count)), np.zeros((field_count, len(schedule.rates)))


def compute_conditionals(design: Design, states: list[tuple[State, Prior]]) -> list[Conditionals]:
    """Return the conditionals of all variables at each of `states`, from passes over X."""
    scores = np.array([state.weights * state.residual for state, _ in states])
    conditionals = [
        Conditionals(
            state.beta,
            gradient,
            design.compute_curvatures(state.weights),
            *(np.broadcast_to(values, len(gradient)) for values in prior),
        )
        for (state, prior), gradient in zip(states, design.multiply_transposed(scores), strict=True)
    ]
    if not all(np.isfinite(each.compute_log_factor()).all() for each in conditionals):
        raise build_overflow_error()
    return conditionals
