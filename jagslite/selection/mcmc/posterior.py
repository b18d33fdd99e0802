"""The posterior that a run of the chain estimates."""

from functools import cached_property

import numpy as np

from jagslite.results.credible_sets import CredibleSet, IndicatorDraws, find_credible_sets
from jagslite.selection.intervals import compute_probability
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.chain import Chain, Draw, allocate_tables
from jagslite.selection.mcmc.clusters import DRAWS_PER_ITERATION
from jagslite.selection.mcmc.design import Design
from jagslite.selection.mcmc.hyperpriors import Hyperprior
from jagslite.selection.mcmc.runs import Run, run_until_precise
from jagslite.selection.mcmc.schedule import Correlations
from jagslite.selection.options import FitOptions, create_progress_bar
from jagslite.selection.posterior import Ensemble, JointDraws, Mixture
from jagslite.selection.problem import Point, Problem

_MAX_USED_DRAWS = 1024  # of the run's, for credible sets and hyperparameters
_MAX_MEMBERS = 256  # of the ensemble
_MAX_THINNING = 16
_MIN_UNCLUSTERED_LEAD_PIP = 0.05


class SampledPosterior:
    """A `Posterior`. It runs the chain, unless it is given the `run`."""

    def __init__(
        self, problem: Problem, hyperprior: Hyperprior, options: FitOptions, run: Run | None = None
    ) -> None:
        self.hyperprior = hyperprior
        self._design = design = Design(problem, hyperprior.build_point(hyperprior.initial_position))
        self._correlations = Correlations(design)
        if run is None:
            chain = Chain(design, hyperprior, np.random.default_rng(options.seed))
            with create_progress_bar(None, "iteration", options.progress) as progress_bar:
                run = run_until_precise(
                    chain, self._correlations, options.settings.maxiter, progress_bar.update
                )
        self.run, self.pip, self.beta = run, run.pip, run.beta
        self.pip_error: Floats | None = run.pip_error
        self.converged = np.array([run.find_convergence_problem() is None])
        self._used_draws = run.draws[:: -(-len(run.draws) // _MAX_USED_DRAWS)]
        mean_v = np.mean([draw.v for draw in run.draws], axis=0)
        self.beta_cov = design.compute_u(mean_v, np.arange(problem.p), self.beta)

    @cached_property
    def _indicators(self) -> IndicatorDraws:
        draws = self._used_draws
        iterations = np.repeat(np.arange(len(draws)), [len(draw.variables) for draw in draws])
        masks = np.concatenate([draw.masks for draw in draws])
        entries, bits = np.nonzero(np.unpackbits(masks[:, None], axis=1))
        return IndicatorDraws(
            len(draws) * DRAWS_PER_ITERATION,
            iterations[entries] * DRAWS_PER_ITERATION + bits,
            np.concatenate([draw.variables for draw in draws])[entries],
            self.pip,
        )

    def find_credible_sets(self, level: float) -> list[CredibleSet]:
        points = [self.hyperprior.build_point(draw.position) for draw in self._used_draws[::8]]
        prior = sum(compute_probability(point.logodds) for point in points) / len(points)
        plan, is_possible_lead = self.run.plan, self.pip > _MIN_UNCLUSTERED_LEAD_PIP
        is_possible_lead[plan.variables[: plan.sizes.sum()]] = True
        return find_credible_sets(
            self._indicators,
            self._design.problem.names,
            level,
            lambda j: self._correlations.compute_rows(np.array([j]))[0],
            np.broadcast_to(prior, len(self.pip)),
            is_possible_lead,
        )

    def get_points(self) -> tuple[list[Point], Floats]:
        points = [self.hyperprior.build_point(draw.position) for draw in self._used_draws]
        return points, np.full(len(points), 1 / len(points))

    def build_mixture(self, variables: Matrix) -> Mixture:
        run = self.run
        columns = np.full(len(self.pip), -1)
        columns[run.plan.variables] = np.arange(len(run.plan.variables))
        is_tracked = columns[variables] >= 0
        size = len((run.tracked if is_tracked.any() else run.untracked).mean)
        weights, mean, variance = np.zeros((3, len(variables), size))
        for components, rows, indices in (
            (run.untracked, ~is_tracked, variables),
            (run.tracked, is_tracked, columns[variables]),
        ):
            # The smallest weight gives equal weights to a variable that is never included.
            probability = components.probability[:size, indices[rows]] + np.finfo(float).tiny
            weights[rows, : len(probability)] = (probability / probability.sum(axis=0)).T
            repeated = np.arange(size) % len(probability)
            mean[rows] = components.mean[:, indices[rows]][repeated].T
            variance[rows] = components.variance[:, indices[rows]][repeated].T
        return Mixture(weights, weights * self.pip[variables, None], mean, np.sqrt(variance))

    def build_ensemble(self) -> Ensemble:
        draws = self._convert_draws(self._used_draws[:: -(-len(self._used_draws) // _MAX_MEMBERS)])
        variables = np.unique(np.concatenate(draws.included))
        beta, weights = draws.build_beta(variables), np.full(len(draws.u), 1 / len(draws.u))
        u = draws.u + (self.beta_cov - draws.u.mean(axis=0))
        return Ensemble(weights, u.T, variables, (beta - beta.mean(axis=0)).T)

    def draw(self, size: int, seed: int | None) -> JointDraws:
        """Continue the chain. Few draws are thinned, to span as many iterations as the run."""
        run, rng = self.run, np.random.default_rng(seed)
        start = run.draws[rng.integers(len(run.draws))]
        chain = Chain(self._design, self.hyperprior, rng, start)
        schedule = run.plan.build_schedule(self._design)
        tables = allocate_tables(schedule)
        thinning = min(max(len(run.draws) // size, 1), _MAX_THINNING)
        draws = [chain.step(schedule, *tables) for _ in range(size * thinning)]
        return self._convert_draws(draws[thinning - 1 :: thinning])

    def _convert_draws(self, draws: list[Draw]) -> JointDraws:
        return JointDraws(
            [draw.included for draw in draws],
            [draw.effects for draw in draws],
            np.array([self._design.compute_u(d.v, d.included, d.effects) for d in draws]),
            np.array([draw.position for draw in draws]),
            np.array([self.hyperprior.build_point(draw.position).sigma for draw in draws]),
        )
