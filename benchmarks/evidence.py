"""Time marginal likelihoods, Bayes factors and log densities.

    python -m benchmarks.evidence [KEYWORD ...]

Keywords select the rows whose names contain one of them. Each figure is the processor time of one
call on a new fit, after compilation. The first table has the shipped models.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import jagslite
from benchmarks.measuring import find_examples, format_number, print_heading, print_row

POISSON_LOGNORMAL = """model {
  for (i in 1:length(y)) { e[i] ~ dnorm(m, 1 / s^2)  y[i] ~ dpois(exp(e[i])) }
  m ~ dnorm(0, 0.25)  s ~ dunif(0, 3)
}"""
LOGISTIC = """model {
  for (i in 1:length(y)) { y[i] ~ dbern(ilogit(a + b * x[i])) }
  a ~ dnorm(0, 1)  b ~ dnorm(0, 1)
}"""
MIXTURE = """model {
  for (i in 1:length(y)) { z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], tau) }
  for (k in 1:3) { mu[k] ~ dnorm(0, 0.04) }
  w ~ ddirch(c(1, 1, 1))  tau ~ dgamma(2, 2)
}"""


def simulate_data(text: str, size: int) -> dict[str, Any]:
    rng = np.random.default_rng(1)
    x = rng.normal(size=size)
    if text == LOGISTIC:
        return {"x": x, "y": 1 * (rng.logistic(size=size) < 0.3 * x)}
    if text == MIXTURE:
        return {"y": x + rng.choice([-4, 0, 4], size)}
    return {"y": rng.poisson(np.exp(0.7 + 0.9 * x))}


def sample(text: str, data: dict[str, Any]) -> jagslite.Fit:
    return jagslite.sample(text, data, seed=1, progress=False)


def prepare_estimate(text: str, data: dict[str, Any], **options: Any) -> Callable[[], object]:
    fit = sample(text, data)
    return lambda: fit.estimate_marginal_likelihood(**options)


def prepare_call(name: str, size: int) -> Callable[[], object]:
    """Return the call that the row `name` times, with `size` observations."""
    text = {"mixture": MIXTURE, "random effects": POISSON_LOGNORMAL}.get(name, LOGISTIC)
    data = simulate_data(text, size)
    if name == "stepping stones":
        return prepare_estimate(text, data, method="stepping_stone", mcse=0.05)
    if name in ("mixture", "random effects", "regression"):
        return prepare_estimate(text, data)
    fit = sample(text, data)
    if name == "Savage-Dickey ratio":
        return lambda: fit.estimate_savage_dickey_ratio("b")
    if name == "log density of 4,000 draws":
        model = jagslite.Model.from_fit(fit)
        return lambda: model.compute_log_density(fit)
    null = sample(text.replace("b ~ dnorm(0, 1)", "b <- 0"), data)
    if name == "Bayes factor":
        return lambda: jagslite.compute_bayes_factor(fit, null)
    return lambda: jagslite.compare(fit, null, criterion="marginal_likelihood")


SIZES = {
    "regression": (100, 50_000),
    "mixture": (100, 3000),
    "random effects": (40, 1000),
    "stepping stones": (20, 200),
    "Bayes factor": (100, 50_000),
    "model probabilities": (100, 50_000),
    "Savage-Dickey ratio": (100, 50_000),
    "log density of 4,000 draws": (100, 50_000),
}


def print_timing(name: str, call: Callable[[], object]) -> None:
    start = time.process_time()
    try:
        result = call()
    except jagslite.ModelError:
        print_row([name, "", "", "improper prior"])
        return
    seconds, mcse = time.process_time() - start, getattr(result, "mcse", None)
    error = f"{mcse:.3f}" if isinstance(mcse, float) else ""
    print_row([name, format_number(seconds), error, getattr(result, "method", "")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keywords", nargs="*", default=[""])
    keywords = parser.parse_args().keywords
    warnings.simplefilter("ignore", jagslite.ConvergenceWarning)
    prepare_call("regression", 20)()
    print_heading("Model", "Seconds", "MCSE", "Method")
    for name, example in find_examples().items():
        if any(keyword in f"shipped {name}" for keyword in keywords):
            print_timing(name, prepare_estimate(example.text, example.data))
    print()
    print_heading("Call and observations", "Seconds", "MCSE", "Method")
    for name, sizes in SIZES.items():
        for size in sizes:
            if any(keyword in f"{name}, {size:,}" for keyword in keywords):
                print_timing(f"{name}, {size:,}", prepare_call(name, size))


if __name__ == "__main__":
    main()
