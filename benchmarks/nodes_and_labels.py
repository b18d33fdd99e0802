"""Time unmonitored and derived nodes, labels and long tables, on a small and a large model.

    python -m benchmarks.nodes_and_labels

Each figure is the shortest processor time of three runs, in milliseconds, after compilation.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import jagslite
from benchmarks.measuring import format_number, print_heading, print_row

TEXT = """model {
  for (s in 1:max(site)) { a[s] ~ dnorm(b * elevation[s], 1) }
  for (i in 1:length(y)) { mu[i] <- a[site[i]] + c * x[i]; y[i] ~ dnorm(mu[i], tau) }
  b ~ dnorm(0, 0.01)
  c ~ dnorm(0, 0.01)
  tau ~ dgamma(1, 1)
  sigma <- 1 / sqrt(tau)
}"""
RESIDUALS = "for (i in 1:length(y)) { e[i] <- y[i] - mu[i] }"
SIZES = (10, 40), (266, 9012)  # sites and rows
REPETITIONS = 3


def measure_processor_time(action: Callable[[], Any]) -> float:
    action()
    durations = []
    for _ in range(REPETITIONS):
        start = time.process_time()
        action()
        durations.append(time.process_time() - start)
    return 1000 * min(durations)


def build_actions(site_count: int, row_count: int) -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(1)
    site = rng.permutation(np.arange(row_count) % site_count)
    elevation, (x, noise) = rng.normal(size=site_count), rng.normal(size=(2, row_count))
    data = {"site": site + 1, "elevation": elevation, "x": x, "y": elevation[site] + x + noise}
    long_data = data | {"elevation": elevation[site]}
    names = [f"site {k}" for k in range(site_count)]
    indexed = data | {"y": pd.Series(data["y"], index=[f"row {k}" for k in range(row_count)])}
    fit = jagslite.sample(TEXT, data, seed=1)
    return {
        "`Model`, for comparison": lambda: jagslite.Model(TEXT, data, seed=1),
        "`Model` with `labels`": lambda: jagslite.Model(TEXT, data, seed=1, labels={"a": names}),
        "`Model` with a pandas index": lambda: jagslite.Model(TEXT, indexed, seed=1),
        "`Model` with a long table": lambda: jagslite.Model(TEXT, long_data, seed=1),
        # Alternating between variables defeats the cache of the last one.
        '`fit["sigma"]` and `fit["mu[1]"]`': lambda: (fit["sigma"], fit["mu[1]"]),
        '`fit["sigma"]` and `fit["mu"]`': lambda: (fit["sigma"], fit["mu"]),
        '`"mu" in fit`': lambda: "mu" in fit,
        '`pool_chains("a")`': lambda: fit.pool_chains("a"),
        "`derive_nodes`, one scalar": lambda: fit.derive_nodes("ratio <- exp(b)"),
        "`derive_nodes`, a node for each row": lambda: fit.derive_nodes(RESIDUALS),
        "`sample_each`, two data sets and a bad one": lambda: jagslite.sample_each(
            TEXT, [data, data | {"x": [1]}, data], seed=1
        ),
    }


def main() -> None:
    warnings.simplefilter("ignore", jagslite.JagsliteWarning)
    columns = [build_actions(*size) for size in SIZES]
    print_heading("Call", *(f"{sites} sites, {rows:,} rows (ms)" for sites, rows in SIZES))
    for name in columns[0]:
        print_row([name, *(format_number(measure_processor_time(x[name])) for x in columns)])


if __name__ == "__main__":
    main()
