"""What a result needs from a method of fitting."""

from typing import NamedTuple, Protocol

import numpy as np

from jagslite.results.credible_sets import CredibleSet
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.problem import Point


class JointDraws(NamedTuple):
    """Joint posterior draws, with β stored sparsely. The first axis is the draw."""

    included: list[Matrix]  # indices
    effects: list[Floats]
    u: Floats
    positions: Floats  # of the hyperparameters; on a grid, the first column is the point's index
    sigma: Floats

    def build_beta(self, variables: Matrix) -> Floats:
        """Return the draws of β for sorted `variables`, which must have all those included."""
        beta = np.zeros((len(self.u), len(variables)))
        for row, included, effects in zip(beta, self.included, self.effects, strict=True):
            row[np.searchsorted(variables, included)] = effects
        return beta


class Mixture(NamedTuple):
    """Normal mixtures for coefficients given inclusion, as arrays (variable, component)."""

    weights: Floats  # given inclusion, so they sum to 1
    probabilities: Floats  # of inclusion and the component, so they sum to `pip`
    mean: Floats
    sd: Floats


class Ensemble(NamedTuple):
    """Weighted values of the coefficients, over which predictions are averaged."""

    weights: Floats
    u: Floats  # (covariate, member)
    variables: Matrix
    beta: Floats  # (variable, member), as differences from the posterior mean


class Posterior(Protocol):
    pip: Floats
    pip_error: Floats | None
    beta: Floats
    beta_cov: Floats
    converged: Matrix

    def find_credible_sets(self, level: float) -> list[CredibleSet]:
        """Return the sets of all signals, weak ones included, the strongest first."""

    def get_points(self) -> tuple[list[Point], Floats]:
        """Return values of the hyperparameters, and their posterior weights."""

    def build_mixture(self, variables: Matrix) -> Mixture: ...

    def build_ensemble(self) -> Ensemble: ...

    def draw(self, size: int, seed: int | None) -> JointDraws: ...
