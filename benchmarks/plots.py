"""Time each plot and the report on a small and a large regression, including the image file."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jagslite
from benchmarks.measuring import format_number, measure_time, print_heading, print_row

MODEL = """model {
  for (i in 1:length(y)) { y[i] ~ dnorm(inprod(X[i, ], b) + u[site[i]], tau) }
  for (j in 1:max(site)) { u[j] ~ dnorm(0, tau_site)  ratio[j] <- exp(u[j]) }
  for (k in 1:10) { b[k] ~ dnorm(0, 0.01) }
  tau ~ dgamma(1, 1)
  tau_site ~ dgamma(1, 1)
}"""
SIZES = (100, 5), (5_000, 50)  # observations and sites
PLOTS: dict[str, dict[str, Any]] = {
    "Histogram": {"kind": "histogram", "names": "b"},
    "Forest, sorted": {"kind": "forest", "names": "ratio", "sort": True, "log_scale": True},
    "Curve, band": {"kind": "curve", "x": "X[,2]"},
    "Curve, 30 lines": {"kind": "curve", "x": "X[,2]", "line_count": 30},
    "Curve, predictive": {"kind": "curve", "x": "X[,2]", "predictive": True},
    "Curve for each site": {"kind": "curve", "x": "X[,2]", "group_by": "site"},
}


def sample_regression(row_count: int, site_count: int) -> jagslite.Fit:
    rng = np.random.default_rng(1)
    design, sites = rng.normal(size=(row_count, 10)), np.arange(row_count) % site_count
    design[:, 0], design[:, 2] = 1, design[:, 1] ** 2
    y = rng.normal(design.sum(axis=1) + rng.normal(size=site_count)[sites])
    data = {"X": design, "site": sites + 1, "y": y}
    return jagslite.sample(MODEL, data, monitor=["b", "u", "ratio", "tau", "tau_site"], seed=1)


def main() -> None:
    warnings.simplefilter("ignore", jagslite.JagsliteWarning)
    fits = [sample_regression(*size) for size in SIZES]
    print_heading("Seconds", *(f"{row_count:,} observations" for row_count, _ in SIZES))
    with tempfile.TemporaryDirectory() as directory:
        actions: dict[str, Callable[[jagslite.Fit], object]] = {
            name: partial(jagslite.Fit.plot, path=Path(directory, "plot.png"), **options)
            for name, options in PLOTS.items()
        }
        actions["Report"] = lambda fit: fit.report(Path(directory, "report.html"), names="b")
        for name, action in actions.items():
            action(fits[0])  # imports and compiles
            seconds = [measure_time(partial(action, fit))[1] for fit in fits]
            print_row([name, *map(format_number, seconds)])


if __name__ == "__main__":
    main()
