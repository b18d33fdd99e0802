"""The mean-field posterior: the solutions at the grid points, and their weighted average."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jagslite.results.credible_sets import CredibleSet
from jagslite.selection.ascent import Solution
from jagslite.selection.intervals import compute_probability
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.posterior import Ensemble, JointDraws, Mixture
from jagslite.selection.problem import Point, Problem
from jagslite.selection.quadratic import build_quadratic
from jagslite.selection.signals import Signal, compute_log_bayes_factor, find_signals


class MeanField:
    """A `Posterior`. `Selection` describes the attributes."""

    pip_error: Floats | None = None

    def __init__(self, problem: Problem, solutions: Sequence[Solution], iterations: Matrix) -> None:
        self.problem, self.solutions, self.iterations = problem, solutions, iterations
        self.converged = np.array([solution.converged for solution in solutions])
        self.logw = np.array([solution.logw[-1] for solution in solutions])
        log_prior = self._stack_point_field("log_weight")
        log_joint = self.logw + log_prior - np.logaddexp.reduce(log_prior)
        self._log_mean_bound = float(np.logaddexp.reduce(log_joint))
        self.w: Floats = np.exp(log_joint - log_joint.max())
        self.w /= self.w.sum()

        self.alpha, self.mu, self.s = (
            self._stack_solution_field("alpha"),
            self._stack_solution_field("mu"),
            self._stack_solution_field("s"),
        )
        self.mu_cov = self._stack_solution_field("u")
        self.log10odds, self.sa = (
            self._stack_point_field("logodds") / np.log(10),
            self._stack_point_field("sa"),
        )
        self.sigma = self._stack_point_field("sigma") if problem.family == "gaussian" else None
        self.eta = self._stack_solution_field("eta") if problem.family == "binomial" else None
        self.pip: Floats = np.minimum(self.alpha @ self.w, 1)
        self.beta: Floats = (self.alpha * self.mu) @ self.w
        self.beta_cov: Floats = self.mu_cov @ self.w

    def _stack_solution_field(self, field: str) -> Floats:
        return np.array([getattr(solution, field) for solution in self.solutions]).T

    def _stack_point_field(self, field: str) -> Floats:
        values = [getattr(solution.point, field) for solution in self.solutions]
        return np.array(np.broadcast_arrays(*values), float).T

    @property
    def log_evidence(self) -> float:
        """A lower bound on the log marginal likelihood, averaged over the grid."""
        return self._log_mean_bound + float(self.problem.flat.sum() * np.log(2 * np.pi) / 2)

    @cached_property
    def _signals(self) -> list[Signal]:
        used = self.w > 0

        def average_field(field: str) -> Any:
            return self._stack_point_field(field)[..., used] @ self.w[used]

        with np.errstate(divide="ignore"):
            inclusion = compute_probability(self._stack_point_field("logodds")) @ self.w
            logodds = np.log(inclusion) - np.log1p(-np.minimum(inclusion, 1))
        point = Point(
            logodds,
            average_field("sa"),
            average_field("sigma"),
            u_precision_scale=average_field("u_precision_scale"),
        )
        return find_signals(
            self.problem, point, self._stack_solution_field("predictor") @ self.w, self.pip
        )

    def find_credible_sets(self, level: float) -> list[CredibleSet]:
        return [signal.build_credible_set(level, self.problem) for signal in self._signals]

    def get_points(self) -> tuple[list[Point], Floats]:
        return [solution.point for solution in self.solutions], self.w

    def build_mixture(self, variables: Matrix) -> Mixture:
        mean = self.mu[variables]
        weights = np.broadcast_to(self.w, mean.shape)
        return Mixture(weights, weights * self.alpha[variables], mean, np.sqrt(self.s[variables]))

    def build_ensemble(self) -> Ensemble:
        differences = self.alpha * self.mu - self.beta[:, None]
        return Ensemble(self.w, self.mu_cov, np.arange(self.problem.p), differences)

    def draw(self, size: int, seed: int | None) -> JointDraws:
        problem, rng = self.problem, np.random.default_rng(seed)
        points = rng.choice(len(self.w), size, p=self.w)
        included, effects = [np.empty(0, int)] * size, [np.empty(0)] * size
        u = np.empty((size, problem.m))
        for k in np.unique(points):
            solution = self.solutions[k]
            quadratic = build_quadratic(problem, solution.point, solution.eta)
            w_at_zero = quadratic.fit_covariates(np.zeros(problem.p), np.zeros(problem.n)).w
            for row in np.flatnonzero(points == k):
                beta = np.zeros(problem.p)
                included[row] = j = np.flatnonzero(rng.random(problem.p) < solution.alpha)
                beta[j] = effects[row] = rng.normal(solution.mu[j], np.sqrt(solution.s[j]))
                w = w_at_zero - beta[j] @ quadratic.b[j]
                u[row] = quadratic.compute_u(w, beta, rng.standard_normal(problem.m))
        sigma = self._stack_point_field("sigma")[points]
        return JointDraws(included, effects, u, points[:, None].astype(float), sigma)

    def compute_single_variable_probabilities(self) -> Floats:
        """Return each variable's inclusion probability with no other variable, by grid point."""
        problem, alpha = self.problem, []
        for solution in self.solutions:
            quadratic = build_quadratic(problem, solution.point, solution.eta)
            score = quadratic.compute_inner_products(quadratic.whiten_response()[None])
            factor = compute_log_bayes_factor(
                score[:, 0], quadratic.c, problem.get_slab_variance(solution.point)
            )
            alpha.append(compute_probability(solution.point.logodds + factor))
        return np.array(alpha).T
