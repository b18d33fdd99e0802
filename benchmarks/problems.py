"""Large simulated problems. Each function takes a size and a random generator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator


class Problem(NamedTuple):
    """A model, its data, and the generating value of each node to monitor."""

    model: str
    data: dict[str, Any]
    true_values: dict[str, Any]


def _draw_bernoulli(rng: Generator, log_odds: Any) -> Any:
    return rng.binomial(1, 1 / (1 + np.exp(-log_odds))).astype(float)


def simulate_line(row_count: int, rng: Generator) -> Problem:
    model = """model {
      for (i in 1:N) { y[i] ~ dnorm(level + slope * x[i], pow(sigma, -2)) }
      level ~ dnorm(0, 1.0E-4)
      slope ~ dnorm(0, 1.0E-4)
      sigma ~ dunif(0, 100)
    }"""
    x = rng.uniform(0, 10, row_count)
    data = {"N": row_count, "x": x, "y": rng.normal(2 - 0.4 * x, 3)}
    return Problem(model, data, {"level": 2, "slope": -0.4, "sigma": 3})


def simulate_regression(row_count: int, rng: Generator) -> Problem:
    model = """model {
      fitted <- X %*% b
      for (i in 1:N) { y[i] ~ dnorm(fitted[i], tau) }
      for (k in 1:12) { b[k] ~ dnorm(0, 0.001) }
      tau ~ dgamma(0.1, 0.1)
    }"""
    design, b = rng.normal(1, 1, (row_count, 12)), rng.normal(size=12)
    data = {"N": row_count, "X": design, "y": rng.normal(design @ b, 0.5)}
    return Problem(model, data, {"b": b, "tau": 4})


def simulate_classification(row_count: int, rng: Generator) -> Problem:
    model = """model {
      for (i in 1:N) { y[i] ~ dbern(ilogit(inprod(b, X[i, ]))) }
      for (k in 1:16) { b[k] ~ dnorm(0, 0.25) }
    }"""
    design, b = rng.normal(size=(row_count, 16)), rng.normal(0, 0.4, 16)
    design[:, 0] = 1
    return Problem(
        model, {"N": row_count, "X": design, "y": _draw_bernoulli(rng, design @ b)}, {"b": b}
    )


def simulate_ratings(row_count: int, rng: Generator) -> Problem:
    """Simulate crossed random effects, whose numbers grow with `row_count`."""
    model = """model {
      for (i in 1:N) { score[i] ~ dnorm(level + taste[judge[i]] + merit[item[i]], pow(sd[1], -2)) }
      for (j in 1:judges) { taste[j] ~ dnorm(0, pow(sd[2], -2)) }
      for (k in 1:items) { merit[k] ~ dnorm(0, pow(sd[3], -2)) }
      for (s in 1:3) { sd[s] ~ dunif(0, 10) }
      level ~ dnorm(0, 0.001)
    }"""
    judges, items = row_count // 80 + 2, row_count // 200 + 2
    judge, item = rng.integers(0, judges, row_count), rng.integers(0, items, row_count)
    mean = 3 + rng.normal(0, 0.4, judges)[judge] + rng.normal(0, 0.7, items)[item]
    data = {"N": row_count, "judges": judges, "items": items, "judge": judge + 1, "item": item + 1}
    return Problem(
        model, data | {"score": rng.normal(mean, 0.9)}, {"level": 3, "sd": [0.9, 0.4, 0.7]}
    )


def simulate_claims(row_count: int, rng: Generator) -> Problem:
    """Simulate a Poisson mixed model with an exposure."""
    model = """model {
      for (i in 1:N) { count[i] ~ dpois(years[i] * exp(risk[region[i]] + slope * x[i])) }
      for (r in 1:regions) { risk[r] ~ dnorm(level, pow(spread, -2)) }
      level ~ dnorm(0, 0.01)
      slope ~ dnorm(0, 0.01)
      spread ~ dexp(1)
    }"""
    regions = row_count // 40 + 2
    region = rng.integers(0, regions, row_count)
    x = rng.normal(size=row_count)
    years = rng.uniform(1, 3, row_count)
    count = rng.poisson(years * np.exp(rng.normal(-0.5, 0.6, regions)[region] + 0.25 * x))
    data = {"N": row_count, "regions": regions, "region": region + 1, "x": x, "years": years}
    return Problem(model, data | {"count": count}, {"level": -0.5, "slope": 0.25, "spread": 0.6})


def simulate_occupancy(sites: int, rng: Generator) -> Problem:
    model = """model {
      for (s in 1:sites) {
        present[s] ~ dbern(ilogit(b[1] + b[2] * cover[s]))
        for (v in 1:3) { heard[s, v] ~ dbern(present[s] * ilogit(b[3] + b[4] * noise[s, v])) }
      }
      for (k in 1:4) { b[k] ~ dlogis(0, 1) }
    }"""
    cover, noise = rng.normal(size=sites), rng.normal(size=(sites, 3))
    heard = _draw_bernoulli(rng, 0.8 * cover - 0.2)[:, None] * _draw_bernoulli(
        rng, 0.4 - 0.6 * noise
    )
    heard[::10, -1] = np.nan
    data = {"sites": sites, "cover": cover, "noise": noise, "heard": heard}
    return Problem(model, data, {"b": [-0.2, 0.8, 0.4, -0.6]})


def simulate_recapture(birds: int, rng: Generator) -> Problem:
    """Simulate a Cormack-Jolly-Seber model with a capture probability for each year."""
    model = """model {
      for (b in 1:birds) {
        alive[b, ringed[b]] <- 1
        for (t in (ringed[b] + 1):12) {
          alive[b, t] ~ dbern(survival * alive[b, t - 1])
          seen[b, t] ~ dbern(capture[t - 1] * alive[b, t])
        }
      }
      for (t in 1:11) { capture[t] ~ dbeta(1, 1) }
      survival ~ dbeta(1, 1)
    }"""
    ringed, capture = rng.integers(1, 12, birds), rng.uniform(0.3, 0.7, 11)
    alive, seen = np.zeros(birds, bool), np.zeros((birds, 12))
    for year in range(2, 13):
        alive = (alive | (ringed == year - 1)) & (rng.random(birds) < 0.75)
        seen[:, year - 1] = alive & (rng.random(birds) < capture[year - 2])
    data = {"birds": birds, "ringed": ringed, "seen": seen}
    return Problem(model, data, {"survival": 0.75, "capture": capture})


def simulate_drift(step_count: int, rng: Generator) -> Problem:
    """Simulate a state-space model: a random walk measured with error."""
    model = """model {
      state[1] ~ dnorm(0, 0.001)
      for (t in 1:N) {
        reading[t] ~ dnorm(state[t], pow(error, -2))
        state[t + 1] ~ dnorm(state[t], pow(stride, -2))
      }
      error ~ dunif(0, 10)
      stride ~ dunif(0, 10)
    }"""
    reading = rng.normal(np.cumsum(rng.normal(0, 0.5, step_count)), 2)
    return Problem(model, {"N": step_count, "reading": reading}, {"error": 2, "stride": 0.5})


def simulate_wet_days(days: int, rng: Generator) -> Problem:
    """Simulate a binary series with autoregressive log odds."""
    model = """model {
      state[1] ~ dnorm(0, 0.1)
      for (t in 1:N) {
        wet[t] ~ dbern(ilogit(state[t]))
        state[t + 1] ~ dnorm(0.99 * state[t], pow(stride, -2))
      }
      stride ~ dunif(0, 2)
    }"""
    state = np.zeros(days)
    for t, shock in enumerate(rng.normal(0, 0.1, days - 1)):
        state[t + 1] = 0.99 * state[t] + shock
    return Problem(model, {"N": days, "wet": _draw_bernoulli(rng, state)}, {"stride": 0.1})


def simulate_smoothing(step_count: int, rng: Generator) -> Problem:
    """Simulate exponential smoothing, a deterministic recurrence through the entire series."""
    model = """model {
      forecast[1] <- 0
      for (t in 1:N) {
        sales[t] ~ dnorm(forecast[t], tau)
        forecast[t + 1] <- damping * forecast[t] + gain * (sales[t] - forecast[t])
      }
      damping ~ dbeta(1, 1)
      gain ~ dbeta(1, 1)
      tau ~ dgamma(0.1, 0.1)
    }"""
    shocks, forecast = rng.normal(size=step_count), np.zeros(step_count)
    for t in range(step_count - 1):
        forecast[t + 1] = 0.9 * forecast[t] + 0.4 * shocks[t]
    true_values = {"damping": 0.9, "gain": 0.4, "tau": 1}
    return Problem(model, {"N": step_count, "sales": forecast + shocks}, true_values)


def simulate_selection(column_count: int, rng: Generator) -> Problem:
    """Simulate spike-and-slab selection on 500 rows, with three non-zero coefficients."""
    model = """model {
      for (i in 1:500) { y[i] ~ dbern(ilogit(level + inprod(X[i, ], b))) }
      for (j in 1:P) {
        included[j] ~ dbern(5 / P)
        size[j] ~ dnorm(0, 1)
        b[j] <- included[j] * size[j]
      }
      level ~ dnorm(0, 0.01)
    }"""
    design, b = rng.normal(size=(500, column_count)), [1.3, -1.1, 1.0]
    data = {"P": column_count, "X": design, "y": _draw_bernoulli(rng, 0.2 + design[:, :3] @ b)}
    return Problem(model, data, {"level": 0.2, "b[1:3]": b})


SCALING_PROBLEMS: dict[str, tuple[Callable[[int, Generator], Problem], int]] = {
    simulate.__name__.removeprefix("simulate_"): (simulate, size)
    for simulate, size in [
        (simulate_line, 100_000),
        (simulate_regression, 100_000),
        (simulate_classification, 20_000),
        (simulate_ratings, 50_000),
        (simulate_claims, 20_000),
        (simulate_occupancy, 5_000),
        (simulate_recapture, 2_000),
        (simulate_drift, 10_000),
        (simulate_wet_days, 2_000),
        (simulate_smoothing, 5_000),
        (simulate_selection, 1_000),
    ]
}
