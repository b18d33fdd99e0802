"""Time stick-breaking mixtures of normals: `python -m benchmarks.mixtures [NAME...]`."""

import argparse
import time

import numpy as np

import jagslite
from benchmarks.measuring import format_number, print_heading, print_row
from jagslite.results.diagnostics import compute_mean_ess

_MODEL = """model {
  for (i in 1:n) { z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], tau[z[i]]) }
  for (k in 1:(K - 1)) { v[k] ~ dbeta(1, alpha) T(, 0.9999) }
  v[K] <- 1  w[1] <- v[1]  alpha ~ dgamma(2, 2)
  for (k in 2:K) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }
  for (k in 1:K) { mu[k] ~ dnorm(0, 0.04) }
  %s
}"""
SCALE_PRIORS = {
    "precisions": "for (k in 1:K) { tau[k] ~ dgamma(2, 1) }",
    "deviations": "for (k in 1:K) { s[k] ~ dunif(0, 5)  tau[k] <- pow(s[k], -2) }",
    "shared": "t ~ dgamma(2, 1)  for (k in 1:K) { tau[k] <- t }",
}
_DRAW_COUNT = 1000


def measure_mixture(name: str, size: int) -> list[float]:
    """Return the CPU seconds, and the ESS of α and of the number of weights above 2%."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-4.0, -0.5, 1.5, 5.0], size, p=[0.2, 0.35, 0.3, 0.15]), 0.8)
    data = {"n": size, "K": 25, "y": y}
    model = jagslite.Model(_MODEL % SCALE_PRIORS[name], data, chains=1, seed=1, progress=False)
    start = time.process_time()
    model.update(200)
    fit = model.sample(_DRAW_COUNT, ["alpha", "w"], check=False)
    seconds = time.process_time() - start
    statistics = np.array([fit["alpha"], (fit["w"] > 0.02).sum(axis=2)])
    return [seconds, *compute_mean_ess(statistics)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SCALE_PRIORS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[200, 5000])
    arguments = parser.parse_args()
    print_heading("scales", "observations", "seconds", "ESS of alpha", "ESS of cluster count")
    for name in arguments.names:
        for size in arguments.sizes:
            print_row([name, str(size), *map(format_number, measure_mixture(name, size))])


if __name__ == "__main__":
    main()
