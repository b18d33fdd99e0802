"""The part of a result that describes the mean-field fit at each grid point."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.selection import inputs
from jagslite.selection.kernels import Floats
from jagslite.selection.mean_field import MeanField
from jagslite.selection.problem import Problem


def _forward_attribute(name: str) -> Any:
    return property(attrgetter(f"_mean_field.{name}"))


class GridAttributes:
    """Attributes of the mean-field fit, which `fit_mean_field` computes on first use."""

    def __init__(self, problem: Problem, fit_mean_field: Callable[[], MeanField]) -> None:
        self.problem, self._fit_mean_field = problem, fit_mean_field

    @cached_property
    def _mean_field(self) -> MeanField:
        return self._fit_mean_field()

    logw = _forward_attribute("logw")
    w = _forward_attribute("w")
    alpha = _forward_attribute("alpha")
    mu = _forward_attribute("mu")
    s = _forward_attribute("s")
    mu_cov = _forward_attribute("mu_cov")
    log10odds = _forward_attribute("log10odds")
    sa = _forward_attribute("sa")
    sigma = _forward_attribute("sigma")
    eta = _forward_attribute("eta")
    iterations = _forward_attribute("iterations")
    solutions = _forward_attribute("solutions")

    @property
    def log_evidence(self) -> float:
        """A lower bound on the log marginal likelihood, averaged over the grid."""
        return self._mean_field.log_evidence

    def bayes_factor(self, other: GridAttributes) -> float:
        """Return the Bayes factor of this fit against `other`, from their bounds.

        Parameters
        ----------
        other : Selection
            A fit of the same y, in the same family and with the same Z.

        Returns
        -------
        float
            The ratio of marginal likelihoods. A value above 1 favours this fit.

        Raises
        ------
        UsageError
            If the fits differ in y, family or Z.
        """
        inputs.require_argument(
            isinstance(other, GridAttributes), "A Bayes factor compares two selections."
        )
        problem, other_problem = self.problem, other.problem
        if problem.family != other_problem.family or not np.array_equal(problem.y, other_problem.y):
            raise UsageError("A Bayes factor needs two fits of the same y in the same family.")
        if not np.array_equal(problem.Z[:, problem.flat], other_problem.Z[:, other_problem.flat]):
            raise UsageError(
                "A Bayes factor needs the same Z in both fits: a flat prior has no scale, so a "
                "covariate in only one of them would make the factor arbitrary."
            )
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_evidence - other.log_evidence))

    def one_at_a_time(self) -> Floats:
        """Return each variable's inclusion probability in a model with no other column of X.

        Returns
        -------
        ndarray, shape (p, G)
            One column per grid point.
        """
        return self._mean_field.compute_single_variable_probabilities()
