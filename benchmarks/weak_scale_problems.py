"""Simulated problems in which a scale is weakly determined, or far from any default start."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from benchmarks.problems import Problem


def simulate_populations(population_count: int, rng: Generator) -> Problem:
    """Logistic growth over 40 years, with both process and observation error."""
    model = """model {
      for (s in 1:S) {
        N[s, 1] ~ dlnorm(4, 1)
        for (t in 2:40) {
          N[s, t] ~ dlnorm(log(N[s, t - 1]) + r * (1 - N[s, t - 1] / K), pow(process, -2))
        }
        for (t in 1:40) { y[s, t] ~ dnorm(N[s, t], pow(noise, -2)) }
      }
      r ~ dunif(0, 2)
      K ~ dunif(10, 1000)
      process ~ dunif(0, 2)
      noise ~ dunif(0, 100)
    }"""
    size = np.empty((population_count, 40))
    size[:, 0] = rng.lognormal(4, 0.3, population_count)
    for t in range(1, 40):
        size[:, t] = size[:, t - 1] * rng.lognormal(0.3 * (1 - size[:, t - 1] / 200), 0.12)
    data = {"S": population_count, "y": rng.normal(size, 12)}
    return Problem(model, data, {"r": 0.3, "K": 200, "process": 0.12, "noise": 12})


def simulate_growth_curves(animal_count: int, rng: Generator) -> Problem:
    """A Gompertz curve for each animal, in grams and days, under vague priors."""
    model = """model {
      for (i in 1:N) {
        for (k in 1:3) { theta[i, k] ~ dlnorm(mu[k], tau[k]) }
        for (j in 1:10) {
          y[i, j] ~ dnorm(theta[i, 1] * exp(-exp((theta[i, 2] - day[j]) / theta[i, 3])), precision)
        }
      }
      for (k in 1:3) {
        mu[k] ~ dnorm(0, 1.0E-4)
        tau[k] ~ dgamma(0.001, 0.001)
      }
      precision ~ dgamma(0.001, 0.001)
    }"""
    day, mu = np.linspace(10, 200, 10), np.log([2500, 60, 35])
    asymptote, inflection, scale = rng.lognormal(mu, 0.12, (1, animal_count, 3)).T
    y = rng.normal(asymptote * np.exp(-np.exp((inflection - day) / scale)), 50)
    return Problem(model, {"N": animal_count, "day": day, "y": y}, {"mu": mu})


def simulate_penalized_spline(row_count: int, rng: Generator) -> Problem:
    """Binary data with a truncated quadratic spline, whose coefficients are random effects."""
    model = """model {
      for (i in 1:N) {
        y[i] ~ dbern(ilogit(b[1] + b[2] * x[i] + b[3] * x[i]^2 + effect * w[i] + inprod(Z[i, ], u)))
      }
      for (k in 1:20) { u[k] ~ dnorm(0, tau) }
      for (k in 1:3) { b[k] ~ dnorm(0, 1.0E-4) }
      effect ~ dnorm(0, 1.0E-4)
      tau ~ dgamma(0.001, 0.001)
    }"""
    x, w = rng.uniform(0, 6, row_count), rng.normal(size=row_count)
    basis = np.maximum(x[:, None] - np.linspace(0, 6, 22)[1:-1], 0) ** 2
    y = rng.binomial(1, expit(np.sin(1.5 * x) + 0.5 * w))
    return Problem(model, {"N": row_count, "x": x, "w": w, "Z": basis, "y": y}, {"effect": 0.5})


def simulate_trials(trial_count: int, rng: Generator) -> Problem:
    """A meta-analysis of two-arm trials with fixed baselines and little heterogeneity."""
    model = """model {
      for (i in 1:N) {
        control[i] ~ dbin(ilogit(baseline[i]), n[i])
        treated[i] ~ dbin(ilogit(baseline[i] + delta[i]), n[i])
        baseline[i] ~ dnorm(0, 1.0E-4)
        delta[i] ~ dnorm(d, pow(sigma, -2))
      }
      d ~ dnorm(0, 1.0E-4)
      sigma ~ dunif(0, 5)
    }"""
    n, baseline = rng.integers(50, 400, trial_count), rng.normal(-1, 0.5, trial_count)
    treated = rng.binomial(n, expit(baseline + rng.normal(-0.3, 0.15, trial_count)))
    data = {"N": trial_count, "n": n, "control": rng.binomial(n, expit(baseline))}
    return Problem(model, data | {"treated": treated}, {"d": -0.3, "sigma": 0.15})


# The function and the base size of each problem.
WEAK_SCALE_PROBLEMS: dict[str, tuple[Callable[[int, Generator], Problem], int]] = {
    "populations": (simulate_populations, 20),
    "growth_curves": (simulate_growth_curves, 100),
    "penalized_spline": (simulate_penalized_spline, 2_000),
    "trials": (simulate_trials, 100),
}
