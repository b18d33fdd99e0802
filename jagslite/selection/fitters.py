"""How a regression and its priors are fitted by either method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from jagslite.selection.grid import solve_grid
from jagslite.selection.kernels import Matrix
from jagslite.selection.mcmc.hyperpriors import GridHyperprior, Hyperprior
from jagslite.selection.mcmc.posterior import SampledPosterior
from jagslite.selection.mean_field import MeanField
from jagslite.selection.options import FitOptions
from jagslite.selection.posterior import Posterior
from jagslite.selection.problem import Point, Problem, Start


class Fitter(Protocol):
    """The priors of the hyperparameters, which apply to any rows of the data."""

    @property
    def options(self) -> FitOptions: ...

    def build_hyperprior(self, problem: Problem) -> Hyperprior: ...

    def fit_mean_field(self, problem: Problem) -> MeanField: ...

    def select_rows(self, rows: Matrix) -> Fitter:
        """Return the fitter for `problem.select_rows(rows)`."""


def fit_posterior(fitter: Fitter, problem: Problem) -> Posterior:
    """Fit `problem` by the method in `fitter.options`."""
    if fitter.options.method == "mean_field":
        return fitter.fit_mean_field(problem)
    with np.errstate(all="ignore"):  # the chain reports an overflow
        return SampledPosterior(problem, fitter.build_hyperprior(problem), fitter.options)


@dataclass(frozen=True)
class GridFitter:
    """A `Fitter` for a given grid."""

    options: FitOptions
    points: Sequence[Point]
    starts: Sequence[Start]
    two_stage: bool

    def build_hyperprior(self, problem: Problem) -> Hyperprior:
        return GridHyperprior(problem, self.points, self.options.settings)

    def fit_mean_field(self, problem: Problem) -> MeanField:
        method, settings, seed, cores, progress = self.options
        if method == "mcmc":  # the chain's prior of `sa` does not depend on the units of y
            settings = replace(settings, unitless_sa=True)
        return solve_grid(
            problem, self.points, settings, self.starts, self.two_stage, seed, cores, progress
        )

    def select_rows(self, rows: Matrix) -> Fitter:
        starts = [s if s.eta is None else replace(s, eta=s.eta[rows]) for s in self.starts]
        return replace(self, starts=starts)
