"""Time spatial capture-recapture: `python -m benchmarks.capture_recapture [NAME...]`."""

import argparse
import time
from typing import Any

import numpy as np

import jagslite
from benchmarks.measuring import format_number, print_heading, print_row

_MODEL = """model {
  psi ~ dunif(0, 1)  p0 ~ dunif(0, 1)  sigma ~ dunif(0, 5)
  for (i in 1:M) {
    z[i] ~ dbern(psi)  s[i, 1] ~ dunif(0, width)  s[i, 2] ~ dunif(0, width)
    for (j in 1:J) {
      g[i, j] <- p0 * exp(-((s[i, 1] - X[j, 1])^2 + (s[i, 2] - X[j, 2])^2) / (2 * sigma^2))
      y[i, j] ~ %s
    }
  }
  N <- sum(z)
}"""
OBSERVATIONS = {
    "binomial": "dbin(z[i] * g[i, j], 5)",
    "hazard": "dbin(z[i] * (1 - exp(-g[i, j])), 5)",
    "poisson": "dpois(z[i] * 5 * g[i, j])",
}
_BUFFER_WIDTH = 2.0


def simulate_data(side_length: int) -> dict[str, Any]:
    """Return detections at a square array of `side_length`² traps, with augmented individuals."""
    rng, width = np.random.default_rng(0), side_length - 1 + 2 * _BUFFER_WIDTH
    traps = np.indices((side_length, side_length)).reshape(2, -1).T + _BUFFER_WIDTH
    centers = rng.uniform(0, width, (round(1.5 * width**2), 2))
    squared_distances = np.square(centers[:, None] - traps).sum(axis=2)
    counts = rng.binomial(5, 0.15 * np.exp(-squared_distances / (2 * 0.6**2)))
    y = np.concatenate([counts, np.zeros_like(counts)])
    return {"M": len(y), "J": len(traps), "width": width, "X": traps, "y": y}


def measure_model(name: str, data: dict[str, Any]) -> list[float]:
    """Return the CPU seconds to build and in all, and the least ESS for each of the latter."""
    start = time.process_time()
    model = jagslite.Model(_MODEL % OBSERVATIONS[name], data, chains=2, seed=1, progress=False)
    build_seconds = time.process_time() - start
    model.update(500)
    fit = model.sample(1000, ["N", "p0", "sigma"], check=False)
    seconds = time.process_time() - start
    return [build_seconds, seconds, fit.summary()["ess_bulk"].min() / seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OBSERVATIONS))
    parser.add_argument("--side-lengths", nargs="+", type=int, default=[4, 12])
    arguments = parser.parse_args()
    print_heading("detection", "individuals", "traps", "build seconds", "seconds", "ESS per second")
    for name in arguments.names:
        measure_model(name, simulate_data(3))  # loads the kernels
        for side_length in arguments.side_lengths:
            data = simulate_data(side_length)
            figures = map(format_number, measure_model(name, data))
            print_row([name, str(data["M"]), str(data["J"]), *figures])


if __name__ == "__main__":
    main()
