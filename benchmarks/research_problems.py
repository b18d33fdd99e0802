"""Simulated problems with the structure and size of applied papers, written as textbooks do."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from benchmarks.problems import Problem


def simulate_frailty(patient_count: int, rng: Generator) -> Problem:
    """Censored Weibull survival times, with a gamma frailty for each hospital."""
    model = """model {
      for (i in 1:N) {
        censored[i] ~ dinterval(time[i], limit[i])
        time[i] ~ dweib(shape, frailty[hospital[i]] * exp(inprod(X[i, ], b)))
      }
      for (h in 1:H) { frailty[h] ~ dgamma(kappa, kappa) }
      for (k in 1:5) { b[k] ~ dnorm(0, 0.01) }
      shape ~ dgamma(1, 0.1)
      kappa ~ dgamma(1, 0.1)
    }"""
    hospital_count, b = patient_count // 40, np.array([-1.0, 0.5, -0.3, 0.2, 0.0])
    design = np.c_[np.ones(patient_count), rng.normal(size=(patient_count, 4))]
    hospital = rng.integers(hospital_count, size=patient_count)
    rate = rng.gamma(4, 1 / 4, hospital_count)[hospital] * np.exp(design @ b)
    time, limit = rng.exponential(1 / rate) ** (1 / 1.3), rng.uniform(0.5, 5, patient_count)
    data = {
        "N": patient_count,
        "H": hospital_count,
        "X": design,
        "hospital": hospital + 1,
        "limit": limit,
        "censored": time > limit,
        "time": np.where(time > limit, np.nan, time),
    }
    return Problem(model, data, {"b": b, "shape": 1.3, "kappa": 4})


def simulate_latent_classes(person_count: int, rng: Generator) -> Problem:
    """Twelve imperfect diagnostic tests, and a prevalence that depends on covariates."""
    model = """model {
      for (i in 1:N) {
        ill[i] ~ dbern(ilogit(inprod(X[i, ], b)))
        for (j in 1:12) {
          y[i, j] ~ dbern(ill[i] * sensitivity[j] + (1 - ill[i]) * (1 - specificity[j]))
        }
      }
      for (j in 1:12) {
        sensitivity[j] ~ dbeta(2, 1) T(0.5, )
        specificity[j] ~ dbeta(2, 1) T(0.5, )
      }
      for (k in 1:3) { b[k] ~ dnorm(0, 0.1) }
    }"""
    design = np.c_[np.ones(person_count), rng.normal(size=(person_count, 2))]
    b, (sensitivity, specificity) = np.array([-1.0, 0.8, -0.4]), rng.uniform(0.6, 0.95, (2, 12))
    is_ill = rng.random(person_count) < expit(design @ b)
    y = rng.binomial(1, np.where(is_ill[:, None], sensitivity, 1 - specificity))
    true_values = {"b": b, "sensitivity": sensitivity, "specificity": specificity}
    return Problem(model, {"N": person_count, "X": design, "y": y}, true_values)


def simulate_inflated_counts(site_count: int, rng: Generator) -> Problem:
    """Zero-inflated negative binomial counts, with a correlated intercept and trend by site."""
    model = """model {
      for (s in 1:S) {
        effect[s, 1:2] ~ dmnorm(mu[], Omega[, ])
        for (t in 1:12) {
          suitable[s, t] ~ dbern(psi)
          mean[s, t] <- suitable[s, t] * exp(effect[s, 1] + effect[s, 2] * year[t]) + 1.0E-10
          y[s, t] ~ dnegbin(size / (size + mean[s, t]), size)
        }
      }
      for (k in 1:2) { mu[k] ~ dnorm(0, 0.01) }
      Omega[1:2, 1:2] ~ dwish(R[, ], 3)
      psi ~ dbeta(1, 1)
      size ~ dunif(0, 50)
    }"""
    mu, year = np.array([1.5, -0.2]), np.linspace(-1, 1, 12)
    effects = rng.multivariate_normal(mu, [[0.5, 0.1], [0.1, 0.2]], site_count)
    mean = np.exp(effects[:, :1] + effects[:, 1:] * year)
    y = rng.negative_binomial(3, 3 / (3 + mean)) * rng.binomial(1, 0.75, mean.shape)
    data = {"S": site_count, "year": year, "R": np.eye(2), "y": y}
    return Problem(model, data, {"mu": mu, "psi": 0.75, "size": 3})


def simulate_measurement_error(person_count: int, rng: Generator) -> Problem:
    """Logistic regression on an exposure that is measured twice with error."""
    model = """model {
      for (i in 1:N) {
        exposure[i] ~ dnorm(a[1] + a[2] * age[i], pow(sigma[1], -2))
        for (j in 1:2) { w[i, j] ~ dnorm(exposure[i], pow(sigma[2], -2)) }
        y[i] ~ dbern(ilogit(b[1] + b[2] * exposure[i] + b[3] * age[i]))
      }
      for (k in 1:2) {
        a[k] ~ dnorm(0, 0.01)
        sigma[k] ~ dunif(0, 10)
      }
      for (k in 1:3) { b[k] ~ dnorm(0, 0.01) }
    }"""
    a, b, sigma = np.array([1.0, 0.4]), np.array([-2.0, 0.8, 0.3]), np.array([1.0, 0.9])
    age = rng.normal(size=person_count)
    exposure = rng.normal(a[0] + a[1] * age, sigma[0])
    w = rng.normal(exposure[:, None], sigma[1], (person_count, 2))
    y = rng.binomial(1, expit(b[0] + b[1] * exposure + b[2] * age))
    data = {"N": person_count, "age": age, "w": w, "y": y}
    return Problem(model, data, {"a": a, "b": b, "sigma": sigma})


# The function and the base size of each problem.
RESEARCH_PROBLEMS: dict[str, tuple[Callable[[int, Generator], Problem], int]] = {
    "frailty": (simulate_frailty, 20_000),
    "latent_classes": (simulate_latent_classes, 5_000),
    "inflated_counts": (simulate_inflated_counts, 800),
    "measurement_error": (simulate_measurement_error, 5_000),
}
