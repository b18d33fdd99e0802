"""Families of `hard_cases` in which an indicator selects a model, prior, variance or group."""

import numpy as np
from scipy import special, stats

from tests.random_models.hard_cases import (
    HardCase,
    build_grid,
    build_marginals,
    compute_normal_evidence,
    draw_log_uniform,
)


def generate_model_indicator(rng, resolution):
    count, row_count = int(rng.integers(2, 4)), int(rng.integers(8, 30))
    x = (np.linspace(1, 4, row_count)[:, None] + rng.normal(0, 0.08, (row_count, count))).round(2)
    y, precision = rng.normal(1 + 2 * x[:, 0], 0.5).round(2), draw_log_uniform(rng, 1e-6, 0.1)
    designs = [np.c_[np.ones(row_count), column] for column in x.T]
    evidence = [compute_normal_evidence(y, design, 1 / precision, 0.25) for design in designs]
    mean = rng.choice(["a[m] + b[m] * x[i, m]", "mu[i, m]", "inprod(mu[i, ], selected[])"])
    return HardCase(
        f"""m ~ dcat(w[])
        for (k in 1:{count}) {{ a[k] ~ dnorm(0, {precision})
        b[k] ~ dnorm(0, {precision})
        selected[k] <- equals(m, k)
        for (i in 1:length(y)) {{ mu[i, k] <- a[k] + b[k] * x[i, k] }} }}
        for (i in 1:length(y)) {{ y[i] ~ dnorm({mean}, 4) }}""",
        {"y": y, "x": x, "w": np.ones(count)},
        build_marginals(np.array(evidence), m=np.arange(1, count + 1)),
    )


def generate_prior_indicator(rng, resolution):
    """Two concentrated priors for a rate, between which a few counts hardly discriminate."""
    shape, means = draw_log_uniform(rng, 20, 5000), np.array([2.0, draw_log_uniform(rng, 2.5, 6)])
    y = rng.poisson(means.mean(), rng.integers(1, 5))
    rate = build_grid(0, 16, 8000 * resolution)
    prior, log_prior = [
        (
            f"dgamma({shape}, {shape} / m[z + 1])",
            stats.gamma.logpdf(rate, shape, scale=means[:, None] / shape),
        ),
        (
            f"dlnorm(log(ifelse(z == 1, m[2], m[1])), {shape})",
            stats.lognorm.logpdf(rate, shape**-0.5, scale=means[:, None]),
        ),
    ][rng.integers(2)]
    log_weights = log_prior + y.sum() * np.log(rate) - len(y) * rate
    return HardCase(
        f"z ~ dbern(0.5)\nrate ~ {prior}\nfor (i in 1:n) {{ y[i] ~ dpois(rate) }}",
        {"y": y, "n": len(y), "m": means},
        build_marginals(log_weights, z=np.arange(2), rate=rate),
    )


def generate_variance_indicator(rng, resolution):
    scales = np.array([draw_log_uniform(rng, 0.005, 0.2), 0.5, 1.2])[: rng.integers(2, 4)]
    effects = rng.normal(0, rng.uniform(0.1, 1), rng.integers(4, 20))
    z = build_grid(-7, 7, 400 * resolution)
    b = scales[:, None, None] * z
    if rng.random() < 0.5:
        likelihood, y = "dnorm(b[j], 2)", rng.normal(effects, 0.5**0.5).round(1)
        log_likelihood = stats.norm.logpdf(y[:, None], b, 0.5**0.5)
    else:
        likelihood, y = "dpois(3 * exp(b[j]))", rng.poisson(3 * np.exp(effects))
        log_likelihood = stats.poisson.logpmf(y[:, None], 3 * np.exp(b))
    evidence = special.logsumexp(log_likelihood - z * z / 2, axis=2).sum(axis=1)
    return HardCase(
        f"""k ~ dcat(w[])
        for (j in 1:length(y)) {{ b[j] ~ dnorm(0, pow(s[k], -2))
        y[j] ~ {likelihood} }}""",
        {"y": y, "s": scales, "w": np.ones(len(scales))},
        build_marginals(evidence, k=np.arange(1, len(scales) + 1)),
    )


def generate_group_indicator(rng, resolution):
    """One indicator includes several coefficients. The noise has an unknown scale."""
    size, row_count = int(rng.integers(2, 5)), int(rng.integers(12, 30))
    x, precision = rng.normal(size=(row_count, size)).round(1), draw_log_uniform(rng, 1e-3, 1)
    signal = np.sqrt(np.log(row_count / precision) / row_count)  # near the threshold of inclusion
    y = rng.normal(x.sum(axis=1) * signal * rng.uniform(0.6, 1.2), 1).round(2)
    sigma, log_weights = build_grid(0, 5, 500 * resolution), []
    for included in range(2):
        eigenvalues, vectors = np.linalg.eigh(100 + included * x @ x.T / precision)
        scales = np.sqrt(np.abs(eigenvalues) + sigma[:, None] ** 2)
        log_weights.append(stats.norm.logpdf(y @ vectors, 0, scales).sum(axis=1))
    term = rng.choice(["g * inprod(x[i, ], b[])", "inprod(x[i, ], effect[])"])
    return HardCase(
        f"""g ~ dbern(0.5)
        a ~ dnorm(0, 0.01)
        sigma ~ dunif(0, 5)
        for (k in 1:{size}) {{ b[k] ~ dnorm(0, {precision})
        effect[k] <- g * b[k] }}
        for (i in 1:length(y)) {{ y[i] ~ dnorm(a + {term}, pow(sigma, -2)) }}""",
        {"y": y, "x": x},
        build_marginals(np.array(log_weights), g=np.arange(2), sigma=sigma),
    )


def generate_nonconjugate_indicator(rng, resolution):
    """A choice between a log and an identity link for counts, each with a vague parameter."""
    scale, x = draw_log_uniform(rng, 3, 100), np.linspace(0.5, 1.5, rng.integers(4, 12)).round(2)
    y = rng.poisson((np.exp(2 * x) + 8.5 * x) / 2)
    a, b = build_grid(-3, 6, 3000 * resolution), build_grid(0, 40, 3000 * resolution)
    log_weights = [
        stats.poisson.logpmf(y, np.exp(a[:, None] * x)).sum(axis=1)
        + stats.norm.logpdf(a, 0, scale),
        stats.poisson.logpmf(y, b[:, None] * x).sum(axis=1) + stats.expon.logpdf(b, scale=scale),
    ]
    evidence = special.logsumexp(log_weights, axis=1) + np.log([a[1] - a[0], b[1] - b[0]])
    return HardCase(
        f"""z ~ dbern(0.5)
        a ~ dnorm(0, pow({scale}, -2))
        b ~ dexp(1 / {scale})
        for (i in 1:length(y)) {{ y[i] ~ dpois(ifelse(z, b * x[i], exp(a * x[i]))) }}""",
        {"y": y, "x": x},
        build_marginals(evidence, z=np.arange(2)),
    )


FAMILIES = (
    generate_model_indicator,
    generate_prior_indicator,
    generate_variance_indicator,
    generate_group_indicator,
    generate_nonconjugate_indicator,
)
