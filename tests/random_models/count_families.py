"""Families of `hard_cases` with latent counts, or latent normals under `step`."""

import numpy as np
from scipy import special, stats

from tests.random_models.hard_cases import HardCase, build_grid, build_marginals, draw_log_uniform


def generate_thinning(rng, resolution):
    """Counts identify only the product q = rate · rho, so the grid is over q and rho."""
    size, site_count = int(draw_log_uniform(rng, 30, 3e5)), int(rng.integers(2, 7))
    y = rng.binomial(size, rng.uniform(0.03, 0.12), site_count)
    rho, margin = build_grid(0, 1, 500 * resolution)[:, None], 9 * np.sqrt(y.sum() + 4)
    q = build_grid(max(y.sum() - margin, 0), y.sum() + margin, 300 * resolution) / site_count / size
    rate = np.minimum(q / rho, 1)
    count, log_likelihood = [
        (f"dbin(rate, {size})", stats.binom.logpmf(y[:, None], size, q)),
        (f"dpois(rate * {size})", stats.poisson.logpmf(y[:, None], size * q)),
        (
            f"dnegbin(1 / (1 + rate), {size})",
            stats.nbinom.logpmf(y[:, None], size, 1 / (1 + q)),
        ),
    ][rng.integers(3)]
    log_weights = log_likelihood.sum(axis=0) + stats.beta.logpdf(rho, 5, 15) - np.log(rho)
    return HardCase(
        f"""rate ~ dbeta(1, 2)
        rho ~ dbeta(5, 15)
        for (i in 1:length(y)) {{ n[i] ~ {count}
        y[i] ~ dbin(rho, n[i]) }}""",
        {"y": y},
        build_marginals(log_weights + np.log(1 - rate), rho=rho[:, 0]),
    )


def generate_open_population(rng, resolution):
    """Survivors and recruits, summed by the forward algorithm at each recruitment rate."""
    length, p, omega = int(rng.integers(3, 7)), rng.choice([0.5, 0.8]), rng.choice([0.4, 0.7])
    sizes, limit = [rng.poisson(5)], rng.choice([20, 1000])
    for _ in range(length - 1):
        sizes.append(rng.binomial(sizes[-1], omega) + rng.poisson(2))
    y, n = rng.binomial(sizes, p), np.arange(40 + 20 * resolution)
    gamma = build_grid(0, 20, 200 * resolution)
    survival, recruits = stats.binom.pmf(n, n[:, None], omega), stats.poisson.pmf(n, gamma[:, None])
    forward = np.tile(stats.poisson.pmf(n, 5) * stats.binom.pmf(y[0], n, p), (len(gamma), 1))
    for count in y[1:]:
        pairs = zip(forward @ survival, recruits, strict=True)
        forward = np.array([np.convolve(*pair)[: len(n)] for pair in pairs])
        forward *= stats.binom.pmf(count, n, p)
    return HardCase(
        f"""gamma ~ dunif(0, {limit})
        N[1] ~ dpois(5)
        for (t in 2:{length}) {{ S[t] ~ dbin({omega}, N[t - 1])
        G[t] ~ dpois(gamma)
        N[t] <- S[t] + G[t] }}
        for (t in 1:{length}) {{ y[t] ~ dbin({p}, N[t]) }}""",
        {"y": y},
        build_marginals(np.log(forward), **{"gamma": gamma, f"N[{length}]": n}),
    )


def generate_epidemic(rng, resolution):
    """A chain-binomial epidemic with observed removals, summed over the cumulative infections."""
    size, length = int(rng.integers(12, 40)), int(rng.integers(4, 9))
    susceptible, infectious, removals, contact_rate = size, 2, [], rng.uniform(0.1, 1.2)
    for _ in range(length):
        infections = rng.binomial(susceptible, -np.expm1(-contact_rate * infectious / size))
        removals.append(rng.binomial(infectious, 0.4))
        susceptible, infectious = susceptible - infections, infectious + infections - removals[-1]
    beta, total = build_grid(0, 3, 100 * resolution), np.arange(size + 1)
    forward, removed = np.tile(1.0 * (total == 0), (len(beta), 1)), 0
    increments = np.maximum(total - total[:, None], 0)
    coefficients = special.comb(size - total[:, None], total - total[:, None])
    for count in removals:
        infectious = np.maximum(2 + total - removed, 0)
        escape = np.exp(-beta[:, None, None] * infectious[:, None] / size)
        transition = coefficients * (1 - escape) ** increments * escape ** (size - total)
        forward = np.einsum(
            "bi,bij->bj", forward * stats.binom.pmf(count, infectious, 0.4), transition
        )
        removed += count
    return HardCase(
        f"""beta ~ dunif(0, 3)
        S[1] <- {size}
        I[1] <- 2
        for (t in 1:{length}) {{ new[t] ~ dbin(1 - exp(-beta * I[t] / {size}), S[t])
        removals[t] ~ dbin(0.4, I[t])
        S[t + 1] <- S[t] - new[t]
        I[t + 1] <- I[t] + new[t] - removals[t] }}""",
        {"removals": np.array(removals)},
        build_marginals(np.log(forward), beta=beta),
    )


def generate_count_classes(rng, resolution):
    """Counts that are known by class, after binomial detection or directly."""
    mean, p = draw_log_uniform(rng, 4, 400), rng.choice([1.0, 0.6])
    cuts = np.unique(np.round(p * mean + np.sqrt(p * mean) * np.array([-0.8, 0.1, 1.0])))
    classes = np.searchsorted(cuts, rng.poisson(p * mean, rng.integers(3, 12)))
    classes[0] = 1  # so that the rate is bounded on both sides
    rate = build_grid(0, 1000, 20_000 * resolution)
    edges = special.pdtr(cuts[:, None], p * rate)
    probabilities = np.maximum(np.diff(edges, axis=0, prepend=0, append=1), 0)
    detection = "seen[i] <- n[i]" if p == 1 else f"seen[i] ~ dbin({p}, n[i])"
    return HardCase(
        f"""rate ~ dunif(0, 1000)
        for (i in 1:length(y)) {{ n[i] ~ dpois(rate)
        {detection}
        y[i] ~ dinterval(seen[i], cuts[]) }}""",
        {"y": classes, "cuts": cuts},
        build_marginals(np.log(probabilities[classes]).sum(axis=0), rate=rate),
    )


def generate_latent_probit(rng, resolution):
    """The sign of a latent normal is observed, or is the occupancy of a site."""
    x = rng.normal(size=rng.integers(6, 25)).round(1)
    is_positive = rng.normal(0.3 + rng.uniform(-1, 1) * x) >= 0
    grid = build_grid(-6, 6, 150 * resolution)
    probability = special.ndtr(grid[:, None, None] + grid[:, None] * x)
    if rng.random() < 0.5:
        likelihood, y = "dbern(step(z[i]))", 1 * is_positive
        pointwise = np.where(y, probability, 1 - probability)
    else:
        likelihood, y = "dbin(0.4 * step(z[i]), 3)", rng.binomial(3, 0.4 * is_positive)
        pointwise = probability * stats.binom.pmf(y, 3, 0.4) + (1 - probability) * (y == 0)
    log_weights = np.log(pointwise).sum(axis=2) - (grid[:, None] ** 2 + grid**2) / 2
    return HardCase(
        f"""a ~ dnorm(0, 1)
        b ~ dnorm(0, 1)
        for (i in 1:length(y)) {{ z[i] ~ dnorm(a + b * x[i], 1)
        y[i] ~ {likelihood} }}""",
        {"y": y, "x": x},
        build_marginals(log_weights, a=grid, b=grid),
    )


FAMILIES = (
    generate_thinning,
    generate_open_population,
    generate_epidemic,
    generate_count_classes,
    generate_latent_probit,
)
