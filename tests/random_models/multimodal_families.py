"""Families of `hard_cases` with multimodal priors or likelihoods."""

import numpy as np
from scipy import special, stats

from tests.random_models.hard_cases import (
    HardCase,
    Marginal,
    build_grid,
    build_marginals,
    draw_log_uniform,
)


def generate_mixture_prior(rng, resolution):
    count, separation = int(rng.integers(2, 5)), draw_log_uniform(rng, 4, 1e4)
    means, weights = separation * rng.permutation(count), rng.integers(1, 6, count)
    scales = np.array([draw_log_uniform(rng, 0.05, 1) for _ in range(count)])
    noise = separation * rng.uniform(0.5, 2)
    y = rng.normal(rng.choice(means), noise)
    x = np.sort(np.concatenate([build_grid(m - 7, m + 7, 1400 * resolution) for m in means]))
    # Overlapping grids have unequal cells, and the gap between two grids has no mass.
    x = np.unique(x.round(9))
    widths = np.minimum(np.gradient(x), 0.01 / resolution)
    log_weights = np.log(weights)[:, None] + stats.norm.logpdf(x, means[:, None], scales[:, None])
    log_weights += stats.norm.logpdf(y, x, noise) + np.log(widths)
    prior = rng.choice(
        [
            "mu ~ dnorm(m[k], pow(s[k], -2))",
            "e ~ dnorm(0, 1)\nmu <- m[k] + s[k] * e",
            "for (j in 1:length(m)) { t[j] ~ dnorm(m[j], 1 / s[j]^2) }\nmu <- t[k]",
        ]
    )
    return HardCase(
        f"k ~ dcat(w[])\n{prior}\ny ~ dnorm(mu, precision)",
        {"w": weights, "m": means, "s": scales, "y": y, "precision": noise**-2},
        build_marginals(log_weights, k=np.arange(1, count + 1), mu=x),
    )


_FOLDS = {
    "x * x": np.square,
    "abs(x - 1)": lambda x: np.abs(x - 1),
    "pow(x, 3) / 4 - 2 * x": lambda x: x**3 / 4 - 2 * x,
    "3 * cos(x)": lambda x: 3 * np.cos(x),
    "max(x, -3 * x)": lambda x: np.maximum(x, -3 * x),
}


def generate_folded_mean(rng, resolution):
    formula, noise = rng.choice(list(_FOLDS)), draw_log_uniform(rng, 0.03, 0.5)
    x, center = build_grid(-25, 25, 50_000 * resolution), int(rng.integers(-2, 3))
    prior, log_weights = [
        (f"dnorm({center}, 1 / 9)", stats.norm.logpdf(x, center, 3)),
        (f"dunif({center - 7}, {center + 7})", stats.uniform.logpdf(x, center - 7, 14)),
    ][rng.integers(2)]
    y = rng.normal(_FOLDS[formula](rng.uniform(-3, 3)), noise, rng.integers(1, 5)).round(2)
    log_weights = log_weights - len(y) * (y.mean() - _FOLDS[formula](x)) ** 2 / (2 * noise**2)
    return HardCase(
        f"x ~ {prior}\nfor (i in 1:n) {{ y[i] ~ dnorm({formula}, pow({noise}, -2)) }}",
        {"y": y, "n": len(y)},
        build_marginals(log_weights, x=x),
    )


def generate_conflicting_data(rng, resolution):
    """A t likelihood has a mode at each cluster of observations."""
    separation, degrees = draw_log_uniform(rng, 6, 200), int(rng.integers(1, 5))
    centers = np.repeat(separation * (np.arange(2) - rng.integers(2)), rng.integers(1, 5))
    y = rng.normal(centers, 0.7).round(1)
    x = build_grid(-600, 600, 24_000 * resolution)
    log_weights = stats.norm.logpdf(x, 0, 100)
    log_weights -= (degrees + 1) / 2 * np.log1p((y[:, None] - x) ** 2 / degrees).sum(axis=0)
    return HardCase(
        f"x ~ dnorm(0, 1.0E-4)\nfor (i in 1:length(y)) {{ y[i] ~ dt(x, 1, {degrees}) }}",
        {"y": y},
        build_marginals(log_weights, x=x),
    )


def generate_frequency(rng, resolution):
    t, noise = np.sort(rng.uniform(0, 12, rng.integers(5, 12))).round(1), 0.5
    y = rng.normal(rng.uniform(0.7, 2) * np.sin(rng.uniform(0.5, 5) * t), noise).round(2)
    w = build_grid(0, 6, 6000 * resolution)
    basis = np.sin(w[:, None] * t)
    precision = 0.25 + (basis**2).sum(axis=1) / noise**2  # of the amplitude, which is integrated
    log_weights = 0.5 * (basis @ y / noise**2) ** 2 / precision - 0.5 * np.log(precision)
    return HardCase(
        """w ~ dunif(0, 6)
        a ~ dnorm(0, 0.25)
        for (i in 1:length(y)) { y[i] ~ dnorm(a * sin(w * t[i]), 4) }""",
        {"y": y, "t": t},
        build_marginals(log_weights, w=w),
    )


def generate_trilateration(rng, resolution):
    """Distances from collinear stations leave the side of their line unknown."""
    stations, center = np.linspace(-6, 6, rng.integers(2, 4)), int(rng.integers(-4, 5))
    noise = draw_log_uniform(rng, 0.15, 0.5)
    distances = rng.normal(np.hypot(rng.uniform(-4, 4) - stations, rng.uniform(3, 9)), noise)
    distances, grid = distances.round(2), build_grid(-15, 15, 500 * resolution)
    log_weights = stats.norm.logpdf(grid, 0, 8)[:, None] + stats.norm.logpdf(grid, center, 8)
    for station, distance in zip(stations, distances, strict=True):
        log_weights -= (distance - np.hypot(grid[:, None] - station, grid)) ** 2 / (2 * noise**2)
    return HardCase(
        f"""east ~ dnorm(0, 1 / 64)
        north ~ dnorm({center}, 1 / 64)
        for (k in 1:length(d)) {{
        d[k] ~ dnorm(sqrt((east - station[k])^2 + north^2), pow({noise}, -2)) }}""",
        {"d": distances, "station": stations},
        build_marginals(log_weights, east=grid, north=grid),
    )


def generate_factor_signs(rng, resolution):
    """One factor with two loadings, whose prior may prefer a sign. The scores are integrated."""
    row_count, center = int(rng.integers(5, 25)), rng.choice([0.0, 0.3, -0.5])
    y = rng.normal(np.outer(rng.normal(size=row_count), rng.uniform(0.8, 2, 2)), 0.5).round(2)
    grid, scatter = build_grid(-5, 5, 400 * resolution), y.T @ y
    a, b = grid[:, None], grid
    precision = 1 + 4 * (a * a + b * b)
    quadratic = scatter[0, 0] * a * a + 2 * scatter[0, 1] * a * b + scatter[1, 1] * b * b
    log_weights = 8 * quadratic / precision - row_count / 2 * np.log(precision)
    log_weights -= ((a - center) ** 2 + b * b) / 2
    return HardCase(
        f"""a ~ dnorm({center}, 1)
        b ~ dnorm(0, 1)
        for (i in 1:{row_count}) {{ f[i] ~ dnorm(0, 1)
        y[i, 1] ~ dnorm(a * f[i], 4)
        y[i, 2] ~ dnorm(b * f[i], 4) }}""",
        {"y": y},
        build_marginals(log_weights, a=grid, b=grid),
    )


def generate_unequal_mixture(rng, resolution):
    """The components have different known weights, so the two labellings have different masses."""
    weight, separation = rng.choice([0.4, 0.45]), draw_log_uniform(rng, 3, 8)
    y = rng.normal(separation * rng.integers(2, size=rng.integers(6, 16)), 1).round(1)
    grid = build_grid(-20, 24, 440 * resolution)
    densities = stats.norm.pdf(y[:, None], grid)
    log_prior = stats.norm.logpdf(grid, 2, 4)
    log_weights = log_prior[:, None] + log_prior
    for density in densities:
        log_weights += np.log(weight * density[:, None] + (1 - weight) * density)
    return HardCase(
        """for (k in 1:2) { mu[k] ~ dnorm(2, 1 / 16) }
        for (i in 1:length(y)) { z[i] ~ dcat(w[])
        y[i] ~ dnorm(mu[z[i]], 1) }""",
        {"y": y, "w": [weight, 1 - weight]},
        {"mu[1]": Marginal(grid, special.logsumexp(log_weights, axis=1))},
    )


FAMILIES = (
    generate_mixture_prior,
    generate_folded_mean,
    generate_conflicting_data,
    generate_frequency,
    generate_trilateration,
    generate_factor_signs,
    generate_unequal_mixture,
)
