"""Time leave-one-out, cross-validation and held-out scores.

    python -m benchmarks.predictive_scores [KEYWORD ...]

Keywords select the rows whose names contain one of them. Each figure is the wall-clock time of one
call, after compilation. The simulated models come in a small and a large size.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jagslite
from benchmarks.measuring import (
    find_examples,
    format_number,
    measure_time,
    print_heading,
    print_row,
)

OCCUPANCY = """model {
  for (s in 1:length(x)) {
    z[s] ~ dbern(ilogit(a + b * x[s]))
    for (v in 1:3) { y[s, v] ~ dbern(z[s] * p) }
  }
  a ~ dnorm(0, 0.1)  b ~ dnorm(0, 0.1)  p ~ dbeta(1, 1)
}"""
OVERDISPERSION = """model {
  for (s in 1:length(x)) {
    e[s] ~ dnorm(0, pow(sigma, -2))
    y[s] ~ dpois(exp(a + b * x[s] + e[s]))
  }
  a ~ dnorm(0, 0.1)  b ~ dnorm(0, 0.1)  sigma ~ dunif(0, 3)
}"""
SITE_COUNTS = 50, 2000


def simulate_data(text: str, site_count: int) -> dict[str, Any]:
    rng = np.random.default_rng(site_count)
    x = rng.normal(size=site_count)
    if text == OVERDISPERSION:
        return {"x": x, "y": rng.poisson(np.exp(rng.normal(1 + 0.5 * x, 0.7)))}
    is_occupied = rng.logistic(size=site_count) < x
    return {"x": x, "y": rng.binomial(1, 0.5 * is_occupied[:, None], (site_count, 3))}


def measure_calls(text: str, site_count: int) -> list[str]:
    data, new_data = simulate_data(text, site_count), simulate_data(text, site_count // 2)
    fit, seconds = measure_time(partial(jagslite.sample, text, data, seed=1, progress=False))
    calls: list[Callable[[], object]] = [
        fit.loo,
        partial(fit.loo, group_by="s"),
        fit.waic,
        partial(fit.cross_validate, 5),
        partial(fit.score_data, new_data),
    ]
    return [format_number(x) for x in (seconds, *(measure_time(call)[1] for call in calls))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keywords", nargs="*", default=[""])
    keywords = parser.parse_args().keywords
    warnings.simplefilter("ignore")
    print_heading("Model", "sample (s)", "loo", "loo by site", "waic", "5 folds", "held-out data")
    for name, text in {"occupancy": OCCUPANCY, "overdispersion": OVERDISPERSION}.items():
        if any(keyword in name for keyword in keywords):
            measure_calls(text, 10)
            for site_count in SITE_COUNTS:
                print_row([f"{name}, {site_count:,} sites", *measure_calls(text, site_count)])
    print()
    print_heading("Shipped model", "loo (s)", "Refits")
    for name, example in find_examples().items():
        if any(keyword in name for keyword in keywords):
            fit = jagslite.sample(example.text, example.data, seed=1, progress=False)
            refit_count = fit.loo().pointwise["is_refitted"].sum()
            print_row([name, format_number(measure_time(fit.loo)[1]), str(refit_count)])


if __name__ == "__main__":
    main()
