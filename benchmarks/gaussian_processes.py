"""Time a Gaussian process under binary data and counts, at a small and a large size."""

import argparse
import time

import numpy as np
from scipy import spatial, special

import jagslite
from benchmarks.measuring import format_number, print_heading, print_row

_PROCESS = """
    for (i in 1:n) {
      eta[i] <- beta[1] + beta[2] * x[i] + w[i]
      for (j in 1:n) { Sigma[i, j] <- pow(sigma, 2) * exp(-phi * D[i, j]) }
    }
    w[1:n] ~ dmnorm(rep(0, n), inverse(Sigma))
    for (k in 1:2) { beta[k] ~ dnorm(0, 0.01) }
    sigma ~ dunif(0, 5)
    phi ~ dunif(3, 30)"""
LIKELIHOODS = {
    "Bernoulli": ("dbern(ilogit(eta[i]))", lambda rng, eta: rng.binomial(1, special.expit(eta))),
    "binomial": ("dbin(ilogit(eta[i]), 10)", lambda rng, eta: rng.binomial(10, special.expit(eta))),
    "Poisson": ("dpois(exp(eta[i]))", lambda rng, eta: rng.poisson(np.exp(eta))),
}


def measure_likelihood(name: str, site_count: int) -> list[str]:
    """Return the cells of one table row, for two chains of 1,000 draws."""
    rng, (distribution, draw_data) = np.random.default_rng(1), LIKELIHOODS[name]
    distances = spatial.distance.squareform(spatial.distance.pdist(rng.random((site_count, 2))))
    field = np.linalg.cholesky(np.exp(-6 * distances)) @ rng.normal(size=site_count)
    x = rng.normal(size=site_count)
    data = {"n": site_count, "D": distances, "x": x, "y": draw_data(rng, 0.5 * x + field)}
    text = f"model {{ {_PROCESS} for (i in 1:n) {{ y[i] ~ {distribution} }} }}"
    start = time.process_time()
    fit = jagslite.sample(
        text, data, monitor=["beta", "sigma", "phi"], chains=2, seed=1, cores=1, progress=False
    )
    seconds, summary = time.process_time() - start, fit.summary()
    figures = site_count, seconds, summary["ess_bulk"].min(), summary["r_hat"].max()
    return [name, *map(format_number, figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="+", default=[50, 250])
    options = parser.parse_args()
    print_heading("Data", "Sites", "Total (CPU s)", "Least ESS", "R-hat")
    for site_count in options.sites:
        for name in LIKELIHOODS:
            print_row(measure_likelihood(name, site_count))


if __name__ == "__main__":
    main()
