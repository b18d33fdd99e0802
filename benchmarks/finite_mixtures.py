"""Time mixtures with a few components: `python -m benchmarks.finite_mixtures [NAME...]`."""

import argparse
import time
from typing import Any

import numpy as np

import jagslite
from benchmarks.measuring import format_number, print_heading, print_row
from jagslite.results.diagnostics import compute_mean_ess

_COMPONENT_COUNT, _COLUMN_COUNT = 4, 3
_MODEL = """model {
  w ~ ddirch(rep(1, K))
  for (i in 1:n) { z[i] ~ dcat(w)  %s }
  for (k in 1:K) { %s }
}"""
# The distribution of a row, and the priors of a component.
FAMILIES = {
    "multivariate": (
        "y[i, ] ~ dmnorm(m[z[i], ], W[, , z[i]])",
        "for (j in 1:3) { m[k, j] ~ dnorm(0, 0.01) }  W[1:3, 1:3, k] ~ dwish(R, 4)",
    ),
    "regressions": (
        "y[i] ~ dnorm(inprod(x[i, ], m[z[i], ]), t[z[i]])",
        "for (j in 1:3) { m[k, j] ~ dnorm(0, 0.01) }  t[k] ~ dgamma(1, 1)",
    ),
    "classes": (
        "for (j in 1:20) { y[i, j] ~ dbern(p[z[i], j]) }",
        "for (j in 1:20) { p[k, j] ~ dbeta(1, 1) }",
    ),
}


def simulate_data(name: str, size: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    labels = rng.integers(_COMPONENT_COUNT, size=size)
    means = rng.normal(0, 4, (_COMPONENT_COUNT, _COLUMN_COUNT))[labels]
    noise = rng.normal(size=means.shape)
    if name == "multivariate":
        return {"y": means + noise, "R": np.eye(_COLUMN_COUNT)}
    if name == "regressions":
        return {"x": noise, "y": rng.normal((means * noise).sum(axis=1))}
    return {"y": rng.binomial(1, rng.random((_COMPONENT_COUNT, 20))[labels])}


def measure_mixture(name: str, size: int) -> list[float]:
    """Return the CPU seconds of one chain, and the smallest ESS of a weight."""
    data = {"n": size, "K": _COMPONENT_COUNT, **simulate_data(name, size)}
    start = time.process_time()
    model = jagslite.Model(_MODEL % FAMILIES[name], data, chains=1, seed=1, progress=False)
    model.update(500)
    weights = model.sample(1000, ["w"], check=False)["w"]
    return [time.process_time() - start, compute_mean_ess(np.moveaxis(weights, 2, 0)).min()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAMILIES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[400, 4000])
    arguments = parser.parse_args()
    print_heading("family", "rows", "seconds", "ESS of a weight")
    for name in arguments.names:
        for size in arguments.sizes:
            print_row([name, str(size), *map(format_number, measure_mixture(name, size))])


if __name__ == "__main__":
    main()
