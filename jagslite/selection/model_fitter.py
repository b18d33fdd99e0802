"""Fitting with the priors of a model's text, by either method."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from jagslite.selection.ascent import Solution
from jagslite.selection.grid import solve_grid
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.lattice import Lattice, build_initial_lattice, build_lattice
from jagslite.selection.mcmc.hyperpriors import ContinuousHyperprior, Hyperprior
from jagslite.selection.mean_field import MeanField
from jagslite.selection.options import FitOptions
from jagslite.selection.posterior import JointDraws
from jagslite.selection.priors import Priors
from jagslite.selection.problem import Point, Problem, Settings, Start


class LatticeMeanField(MeanField):
    """A mean-field fit at the points of `lattice` with the given `indices`."""

    def __init__(
        self, priors: Priors, lattice: Lattice, indices: Floats, solutions: list[Solution]
    ) -> None:
        super().__init__(priors.problem, solutions, np.array([[len(s.logw) for s in solutions]]))
        self._priors, self.lattice, self.indices = priors, lattice, indices
        # The weights are absolute prior masses. They are not normalised over the lattice.
        self._log_mean_bound = float(
            np.logaddexp.reduce(self.logw + self._stack_point_field("log_weight"))
        )

    def draw(self, size: int, seed: int | None) -> JointDraws:
        """Jitter the points uniformly within their cells, and rescale to the lattice's variance."""
        draws, rng = super().draw(size, seed), np.random.default_rng(seed).spawn(1)[0]
        mean = self.w @ self.indices
        variance = self.w @ (self.indices - mean) ** 2
        on_lattice = self.indices[draws.positions[:, 0].astype(int)]
        jittered = on_lattice - mean + rng.uniform(-0.5, 0.5, on_lattice.shape)
        rescaled = mean + jittered * np.sqrt(variance / (variance + 1 / 12))
        positions = self.lattice.compute_position(rescaled)
        for row, position in enumerate(positions):
            if not np.isfinite(self._priors.evaluate_prior(position)[0]):
                positions[row] = self.lattice.compute_position(on_lattice[row])
        return draws._replace(positions=positions)


@dataclass(frozen=True)
class ModelFitter:
    """A `Fitter` for the priors of a model."""

    options: FitOptions
    priors: Priors

    def build_hyperprior(self, problem: Problem) -> Hyperprior:
        lattice = build_initial_lattice(self.priors)
        return ContinuousHyperprior(problem, self.priors.build_point, lattice.center, lattice.steps)

    @np.errstate(all="ignore")
    def fit_mean_field(self, problem: Problem) -> LatticeMeanField:
        _, settings, seed, cores, progress = self.options
        rng, priors = np.random.default_rng(seed), copy(self.priors)
        priors.problem = problem

        def solve_points(points: list[Point], settings: Settings, start: Start) -> MeanField:
            starts, seed = [start] * len(points), int(rng.integers(2**63))
            return solve_grid(problem, points, settings, starts, False, seed, cores, progress)

        return LatticeMeanField(priors, *build_lattice(priors, solve_points, settings))

    def select_rows(self, rows: Matrix) -> "ModelFitter":
        return self
