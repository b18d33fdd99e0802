"""Direct, unoptimised implementations of the method, and simulated data."""

import functools
import itertools

import numpy as np
from scipy.special import expit, log_expit, xlogy

from jagslite import spike_slab

fit_mean_field = functools.partial(spike_slab, method="mean_field")


def simulate_regression(family, n=120, p=11, covariates=2, seed=0):
    """Return X, y and Z (without ones). Columns 0 and 3 of X have effects."""
    rng = np.random.default_rng(seed)
    X, Z = rng.normal(0.5, 1, (n, p)), rng.normal(1, 1, (n, covariates))
    t = 1.2 * X[:, 0] - 0.9 * X[:, 3] + 0.3 * Z.sum(axis=1) - 0.5
    if family == "gaussian":
        return X, t + rng.normal(0, 1.5, n), Z
    return X, (t + rng.logistic(size=n) > 0).astype(float), Z


def compute_negative_divergence(alpha, mu, s, logodds, slab):
    indicators = alpha * log_expit(logodds) + (1 - alpha) * log_expit(-logodds)
    entropy = -xlogy(alpha, alpha) - xlogy(1 - alpha, 1 - alpha)
    return np.sum(indicators + entropy + alpha * (1 + np.log(s / slab) - (s + mu**2) / slab) / 2)


def run_logistic_iterations(X, y, Z, logodds, sa, alpha, mu, count, update_sa, alternate):
    """Return α, μ, η, sa and the bounds, under flat priors on `Z`, which includes the ones."""
    alpha, mu, eta, h, bounds = alpha.copy(), mu.copy(), np.ones(len(y)), y - 0.5, []

    def compute_statistics():
        d = np.tanh(eta / 2) / (2 * eta)
        S = np.linalg.inv(Z.T @ (d[:, None] * Z))
        projected = X - Z @ S @ Z.T @ (d[:, None] * X)
        Xr = X @ (alpha * mu)
        return d, S, projected, d @ projected**2, Z @ S @ Z.T @ (h - d * Xr) + Xr

    for iteration in range(count):
        d, S, projected, c, t = compute_statistics()
        s = sa / (1 + sa * c)
        for j in range(len(mu))[:: -1 if alternate and iteration % 2 else 1]:
            r = alpha[j] * mu[j]
            mu[j] = s[j] * (X[:, j] @ (h - d * t) + c[j] * r)
            alpha[j] = expit(logodds[j] + np.log(s[j] / sa) / 2 + mu[j] ** 2 / (2 * s[j]))
            t = t + (alpha[j] * mu[j] - r) * projected[:, j]
        v = alpha * (s + (1 - alpha) * mu**2)
        eta = np.sqrt(t**2 + np.diag(Z @ S @ Z.T) + projected**2 @ v)
        d, S, projected, c, t = compute_statistics()
        s = sa / (1 + sa * c)
        v = alpha * (s + (1 - alpha) * mu**2)
        fit = np.sum(log_expit(eta) + eta * (d * eta - 1) / 2 + h * t - d * t**2 / 2)
        fit += np.linalg.slogdet(S)[1] / 2 - c @ v / 2
        bounds.append(fit + compute_negative_divergence(alpha, mu, s, logodds, sa))
        if update_sa:
            sa = (10 + alpha @ (s + mu**2)) / (10 + alpha.sum())
    return alpha, mu, eta, sa, bounds


def run_linear_iterations(X, y, Z, logodds, sa, sigma, alpha, mu, count):
    """Return α, μ, sigma, sa and the bounds, under flat priors, with sigma and sa estimated."""
    alpha, mu, n, bounds = alpha.copy(), mu.copy(), len(y), []
    X, y = (a - Z @ np.linalg.lstsq(Z, a)[0] for a in (X, y))
    c = (X**2).sum(axis=0)
    for _ in range(count):
        s = sigma * sa / (1 + sa * c)
        for j in range(len(mu)):
            mu[j] = s[j] / sigma * (X[:, j] @ (y - X @ (alpha * mu)) + c[j] * alpha[j] * mu[j])
            alpha[j] = expit(logodds[j] + np.log(s[j] / (sigma * sa)) / 2 + mu[j] ** 2 / (2 * s[j]))
        E = np.sum((y - X @ (alpha * mu)) ** 2) + c @ (alpha * (s + (1 - alpha) * mu**2))
        fit = -n / 2 * np.log(2 * np.pi * sigma) - E / sigma / 2 - np.linalg.slogdet(Z.T @ Z)[1] / 2
        bounds.append(fit + compute_negative_divergence(alpha, mu, s, logodds, sigma * sa))
        sigma = (E + alpha @ (s + mu**2) / sa) / (n + alpha.sum())
        s = sigma * sa / (1 + sa * c)
        sa = (10 + alpha @ (s + mu**2)) / (10 + sigma * alpha.sum())
    return alpha, mu, sigma, sa, bounds


def enumerate_linear(X, y, Z, u_mean, u_variance, logodds, slab, sigma):
    """Return the exact log evidence, inclusion probabilities and mean of u, over all 2^p models."""
    models = np.array(list(itertools.product([0, 1], repeat=X.shape[1])))
    log_joint, u = [], []
    for model in models:
        covariance = (Z * u_variance) @ Z.T + (X * (model * slab)) @ X.T + sigma * np.eye(len(y))
        weighted_residual = np.linalg.solve(covariance, y - Z @ u_mean)
        log_density = (
            -((y - Z @ u_mean) @ weighted_residual + np.linalg.slogdet(2 * np.pi * covariance)[1])
            / 2
        )
        log_joint.append(log_density + log_expit(np.where(model, logodds, -logodds)).sum())
        u.append(u_mean + u_variance * (Z.T @ weighted_residual))
    evidence = np.logaddexp.reduce(log_joint)
    posterior = np.exp(log_joint - evidence)
    return evidence, posterior @ models, posterior @ np.array(u)
