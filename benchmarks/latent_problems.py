"""Simulated problems whose latent scores or effects can shift or scale together."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from benchmarks.problems import Problem


def simulate_structural_equations(person_count: int, rng: Generator) -> Problem:
    """Two linked factors with five indicators each, of which the first has a loading of 1."""
    model = """model {
      for (i in 1:N) {
        f[i, 1] ~ dnorm(0, tau.f[1])
        f[i, 2] ~ dnorm(gamma * f[i, 1], tau.f[2])
        for (k in 1:2) {
          for (j in 1:5) { y[i, k, j] ~ dnorm(nu[k, j] + lambda[k, j] * f[i, k], tau[k, j]) }
        }
      }
      for (k in 1:2) {
        lambda[k, 1] <- 1
        for (j in 2:5) { lambda[k, j] ~ dnorm(0, 0.01) }
        for (j in 1:5) {
          nu[k, j] ~ dnorm(0, 0.001)
          tau[k, j] ~ dgamma(1, 0.5)
        }
        tau.f[k] ~ dgamma(1, 0.5)
      }
      gamma ~ dnorm(0, 0.01)
    }"""
    loadings = np.c_[np.ones(2), rng.uniform(0.6, 1.2, (2, 4))]
    first = rng.normal(size=person_count)
    scores = np.c_[first, rng.normal(0.5 * first, 0.8)]
    y = rng.normal(loadings * scores[:, :, None], 0.7)
    true_values = {"gamma": 0.5, "tau.f": np.array([1, 0.8**-2]), "tau": np.full((2, 5), 0.7**-2)}
    return Problem(model, {"N": person_count, "y": y}, true_values)


def simulate_survey(respondent_count: int, rng: Generator) -> Problem:
    """Binary answers with five crossed factors, three of which have only a few levels."""
    model = """model {
      for (i in 1:N) {
        for (k in 1:5) { term[i, k] <- a[k, level[i, k]] }
        y[i] ~ dbern(ilogit(b + sum(term[i, ])))
      }
      for (k in 1:5) {
        for (j in 1:L[k]) { a[k, j] ~ dnorm(0, pow(sigma[k], -2)) }
        sigma[k] ~ dunif(0, 100)
      }
      b ~ dnorm(0, 1.0E-4)
    }"""
    level_counts, sigma = np.array([50, 6, 5, 4, 300]), np.array([0.3, 0.3, 0.2, 0.1, 0.1])
    levels = rng.integers(level_counts, size=(respondent_count, 5))
    effects = rng.normal(0, sigma[:, None], (5, level_counts.max()))
    y = rng.binomial(1, expit(effects[np.arange(5), levels].sum(axis=1)))
    data = {"N": respondent_count, "L": level_counts, "level": levels + 1, "y": y}
    return Problem(model, data, {"b": 0.0, "sigma": sigma})


# The function and the base size of each problem.
LATENT_PROBLEMS: dict[str, tuple[Callable[[int, Generator], Problem], int]] = {
    "structural_equations": (simulate_structural_equations, 2_000),
    "survey": (simulate_survey, 6_000),
}
