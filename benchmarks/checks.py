"""Time the predictive and prior checks on a small and a large model.

    python -m benchmarks.checks

Each figure is the wall-clock time of one call on 4,000 draws, after compilation.
"""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import jagslite
from benchmarks.measuring import format_number, measure_time, print_heading, print_row

OCCUPANCY = """model {
  for (site in 1:length(x)) {
    z[site] ~ dbern(ilogit(a + b * x[site]))
    for (visit in 1:4) { y[site, visit] ~ dbern(z[site] * p) }
  }
  a ~ dnorm(0, 0.1)
  b ~ dnorm(0, 0.1)
  p ~ dbeta(1, 1)
}"""
POISSON_LOGNORMAL = """model {
  for (i in 1:length(y)) {
    effect[i] ~ dnorm(mu, tau)
    y[i] ~ dpois(exp(effect[i]))
  }
  mu ~ dnorm(0, 0.1)
  tau ~ dgamma(1, 1)
}"""
OBSERVATION_COUNTS = 200, 10_000


def build_calls(observation_count: int, path: Path) -> dict[str, Callable[[], object]]:
    rng, site_count = np.random.default_rng(1), observation_count // 4
    x = rng.normal(size=site_count)
    is_occupied = rng.random(site_count) < 1 / (1 + np.exp(-x))
    y = is_occupied[:, None] & (rng.random((site_count, 4)) < 0.4)
    fit = jagslite.sample(OCCUPANCY, {"x": x, "y": y}, seed=1, progress=False)
    counts = rng.poisson(np.exp(rng.normal(2, 0.5, site_count)))
    count_fit = jagslite.sample(POISSON_LOGNORMAL, {"y": counts}, seed=1, progress=False)
    kinds = (
        "check",
        "calibration",
        "rootogram",
        "prior_predictive",
        "prior_posterior",
        "sensitivity",
    )
    return {
        "check_predictive, by site": partial(fit.check_predictive, "freeman_tukey", "site"),
        "check_predictive, a function": partial(fit.check_predictive, np.std),
        "check_predictive, a lognormal count for each site": count_fit.check_predictive,
        "compute_prior_sensitivity": fit.compute_prior_sensitivity,
        **{f'plot("{kind}")': partial(fit.plot, kind, path=path) for kind in kinds},
        "to_arviz": fit.to_arviz,
    }


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        small, large = (build_calls(n, Path(directory) / "plot.png") for n in OBSERVATION_COUNTS)
        print_heading("Call", *(f"{count:,} observations (s)" for count in OBSERVATION_COUNTS))
        for name, call in small.items():
            call()  # compiles and imports
            print_row([name, *(format_number(measure_time(x)[1]) for x in (call, large[name]))])


if __name__ == "__main__":
    main()
