"""Models whose exact predictive densities come from closed forms and grids, without jagslite."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import gammaln, logsumexp


class Case(NamedTuple):
    """`compute_log_evidence(mask)` is log p(y[mask]), up to a constant."""

    text: str
    data: dict
    compute_log_evidence: Callable[[np.ndarray], float]

    def compute_scores(self, sets=None, withheld=None):
        """Return the exact log density of each mask in `sets`, without it and its `withheld`."""
        shape = np.shape(self.data["y"])
        sets = np.eye(np.prod(shape), dtype=bool).reshape(-1, *shape) if sets is None else sets
        return np.array([
            self.compute_log_evidence(~omitted | mask) - self.compute_log_evidence(~omitted)
            for mask, omitted in zip(sets, sets if withheld is None else withheld, strict=True)
        ])  # fmt: skip


def build_grid(*ranges, size=60):
    """Return the midpoints of a product grid, as one column for each range."""
    axes = [low + (high - low) * (np.arange(size) + 0.5) / size for low, high in ranges]
    return [axis.reshape(-1, 1) for axis in np.meshgrid(*axes)]


def build_independent_case(text, data, log_likelihood, log_prior=0.0):
    """`log_likelihood` is (grid point, observation), with the latent nodes integrated out."""
    return Case(
        text,
        data,
        lambda mask: logsumexp(np.ravel(log_prior) + log_likelihood[:, mask].sum(axis=1)),
    )


def build_normal_hierarchy():
    y, s = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([5.0, 3, 6, 4, 3, 4, 3, 6])
    text = """model {
      for (j in 1:8) { theta[j] ~ dnorm(mu, pow(tau, -2))  y[j] ~ dnorm(theta[j], pow(s[j], -2)) }
      mu ~ dnorm(0, 0.01)  tau ~ dunif(0, 30) }"""
    mu, tau = build_grid((-40, 40), (0, 30))
    terms = stats.norm.logpdf(y, mu, np.hypot(tau, s))
    return build_independent_case(text, {"y": y, "s": s}, terms, stats.norm.logpdf(mu, 0, 10))


def build_beta_binomial():
    y = np.array([0, 0, 1, 20, 3, 17, 0, 9, 20, 2, 0, 5])
    text = """model { for (i in 1:12) { p[i] ~ dbeta(a, b)  y[i] ~ dbin(p[i], 20) }
      a ~ dunif(0.1, 3)  b ~ dunif(0.1, 3) }"""
    a, b = build_grid((0.1, 3), (0.1, 3))
    return build_independent_case(text, {"y": y}, stats.betabinom.logpmf(y, 20, a, b))


def build_poisson_lognormal():
    y = np.array([0, 0, 1, 3, 0, 12, 45, 2, 7, 0, 1, 19])
    text = """model { for (i in 1:12) {
      rate[i] ~ dlnorm(mu, pow(sigma, -2))  y[i] ~ dpois(rate[i]) }
      mu ~ dunif(-2, 3)  sigma ~ dunif(0.5, 4) }"""
    mu, sigma = build_grid((-2, 3), (0.5, 4), size=40)
    u, step = np.linspace(-22, 6, 600, retstep=True)
    integrals = stats.norm.pdf(u, mu, sigma) @ stats.poisson.pmf(y, np.exp(u)[:, None]) * step
    return build_independent_case(text, {"y": y}, np.log(integrals))


def build_occupancy():
    rng = np.random.default_rng(1)
    y = rng.binomial(1, 0.4 * rng.binomial(1, 0.6, (20, 1)), (20, 3))
    text = """model { for (s in 1:20) { z[s] ~ dbern(psi)
      for (v in 1:3) { y[s, v] ~ dbern(z[s] * p) } }  psi ~ dbeta(1, 1)  p ~ dbeta(1, 1) }"""
    psi, p = build_grid((0, 1), (0, 1))

    def compute_log_evidence(mask):
        hits, visits = (y * mask).sum(axis=1), mask.sum(axis=1)
        sites = psi * p**hits * (1 - p) ** (visits - hits) + (1 - psi) * (hits == 0)
        return logsumexp(np.log(sites).sum(axis=1))

    return Case(text, {"y": y}, compute_log_evidence)


def build_mixture():
    rng = np.random.default_rng(2)
    y = rng.normal(3 * rng.binomial(1, 0.4, 25))
    text = """model { for (i in 1:25) { k[i] ~ dcat(w[])  y[i] ~ dnorm(mu[k[i]], 1) }
      w[1:2] ~ ddirch(c(1, 1))  mu[1] <- 0  mu[2] ~ dunif(0, 6) }"""
    w, mu = build_grid((0, 1), (0, 6))
    terms = np.log(w * stats.norm.pdf(y) + (1 - w) * stats.norm.pdf(y, mu))
    return build_independent_case(text, {"y": y}, terms)


def build_change_point():
    y = np.array([2, 1, 3, 0, 2, 2, 1, 3, 19, 22, 18, 25, 20, 17])
    text = """model { for (t in 1:14) { y[t] ~ dpois(rate[1 + step(t - k - 0.5)])  w[t] <- 1 }
      k ~ dcat(w[])  for (j in 1:2) { rate[j] ~ dgamma(1, 0.1) } }"""

    def compute_log_evidence(mask):
        is_before = np.tri(14, dtype=bool)
        segments = np.array([is_before & mask, ~is_before & mask])
        shape, rate = 1 + segments @ y, 0.1 + segments.sum(axis=2)
        terms = gammaln(shape) - shape * np.log(rate)
        return logsumexp(terms.sum(axis=0)) - gammaln(y[mask] + 1).sum()

    return Case(text, {"y": y}, compute_log_evidence)


def build_truncated_prior():
    y = np.array([-0.4, 0.3, 2.5, 1.1, 4.0, 0.2, -0.8, 1.9, 3.1, 0.6])
    text = """model { for (i in 1:10) { x[i] ~ dnorm(mu, 0.25) T(0, )  y[i] ~ dnorm(x[i], 4) }
      mu ~ dnorm(0, 0.25) T(-1, ) }"""
    (mu,) = build_grid((-1, 8), size=400)
    terms = stats.norm.logpdf(y, mu, 4.25**0.5) - stats.norm.logcdf(mu / 2)
    terms += stats.norm.logcdf((0.25 * mu + 4 * y) / 4.25**0.5)
    return build_independent_case(text, {"y": y}, terms, stats.norm.logpdf(mu, 0, 2))


def build_gaussian_case(text, y, build_covariance, **data):
    """y is normal with mean 0 and a covariance that depends on `sigma ~ dunif(0.1, 3)`."""
    covariances = np.array([build_covariance(s) for s in build_grid((0.1, 3))[0].ravel()])

    def compute_log_evidence(mask):
        flat, values = mask.ravel(), y[mask]
        parts = 2 * np.pi * covariances[:, flat][:, :, flat]
        quadratic = 2 * np.pi * np.linalg.solve(parts, values[:, None])[:, :, 0] @ values
        return logsumexp(-0.5 * (np.linalg.slogdet(parts)[1] + quadratic))

    return Case(
        f"model {{ {text}  sigma ~ dunif(0.1, 3) }}", {"y": y, **data}, compute_log_evidence
    )


def build_random_slopes():
    rng, x = np.random.default_rng(3), np.array([-1.0, 0.5, 2])
    y = rng.normal(rng.normal(size=(9, 1)) + rng.normal(size=(9, 1)) * x, 0.5)
    text = """for (s in 1:9) { b[s, 1:2] ~ dmnorm(c(0, 0), P[, ])
      for (v in 1:3) { y[s, v] ~ dnorm(b[s, 1] + b[s, 2] * x[v], pow(sigma, -2)) } }"""
    prior, design = np.array([[1.0, 0.3], [0.3, 1]]), np.column_stack([np.ones(3), x])
    block = np.kron(np.eye(9), design @ prior @ design.T)
    return build_gaussian_case(
        text, y, lambda s: block + s**2 * np.eye(27), x=x, P=np.linalg.inv(prior)
    )


def build_nested_effects():
    rng = np.random.default_rng(4)
    y = rng.normal(rng.normal(size=(6, 1)), 1.0, (6, 4))
    text = """for (s in 1:6) { a[s] ~ dnorm(0, pow(sigma, -2))
      for (v in 1:4) { e[s, v] ~ dnorm(a[s], 1)  y[s, v] ~ dnorm(e[s, v], 25) } }"""
    block = np.kron(np.eye(6), np.ones((4, 4)))
    return build_gaussian_case(text, y, lambda s: s**2 * block + 1.04 * np.eye(24))


def build_random_walk():
    y, times = np.random.default_rng(5).normal(size=20).cumsum(), np.arange(1, 21)
    text = """x[1] ~ dnorm(0, pow(sigma, -2))
      for (t in 2:20) { x[t] ~ dnorm(x[t - 1], pow(sigma, -2)) }
      for (t in 1:20) { y[t] ~ dnorm(x[t], 16) }"""
    return build_gaussian_case(
        text, y, lambda s: s**2 * np.minimum.outer(times, times) + np.eye(20) / 16
    )


def build_gross_outlier():
    y = np.append(np.random.default_rng(6).normal(0, 0.3, 14), 9.0)
    text = "for (i in 1:15) { y[i] ~ dnorm(mu, pow(sigma, -2)) }  mu ~ dnorm(0, 1)"
    return build_gaussian_case(text, y, lambda s: 1 + s**2 * np.eye(15))


def build_abundance():
    rng = np.random.default_rng(7)
    y = rng.binomial(rng.poisson(6, (8, 1)), 0.5, (8, 2))
    text = """model { for (s in 1:8) { n[s] ~ dpois(rate)
      for (v in 1:2) { y[s, v] ~ dbin(p, n[s]) } }
      rate ~ dunif(2, 15)  p ~ dunif(0.2, 0.9) }"""
    (rate,), (p,), n = build_grid((2, 15)), build_grid((0.2, 0.9)), np.arange(60)
    detections = stats.binom.pmf(y[:, :, None, None], n[:, None], p.ravel())

    def compute_log_evidence(mask):
        sites = np.where(mask[:, :, None, None], detections, 1).prod(axis=1)
        return logsumexp(np.log(stats.poisson.pmf(n, rate) @ sites).sum(axis=0))

    return Case(text, {"y": y}, compute_log_evidence)


def build_recapture():
    rng = np.random.default_rng(8)
    y = rng.binomial(1, 0.6 * rng.binomial(1, 0.8, (12, 4)).cumprod(axis=1))
    text = """model { for (b in 1:12) { z[b, 1] <- 1  for (t in 1:4) {
      z[b, t + 1] ~ dbern(phi * z[b, t])  y[b, t] ~ dbern(p * z[b, t + 1]) } }
      phi ~ dunif(0, 1)  p ~ dunif(0, 1) }"""
    phi, p = build_grid((0, 1), (0, 1), size=40)

    def compute_log_evidence(mask):
        total = 0.0
        for years in range(5):  # that the animal survives
            hits, visits = (y * mask)[:, :years].sum(axis=1), mask[:, :years].sum(axis=1)
            survival = phi**years * (1 - phi) ** (years < 4) * ~(y * mask)[:, years:].any(axis=1)
            total = total + survival * p**hits * (1 - p) ** (visits - hits)
        return logsumexp(np.log(total).sum(axis=1))

    return Case(text, {"y": y}, compute_log_evidence)


def build_hidden_markov():
    rng = np.random.default_rng(9)
    y = rng.normal(4 * (rng.binomial(1, 0.2, 40).cumsum() % 2))
    text = """model { z[1] ~ dbern(0.5)
      for (t in 2:40) { z[t] ~ dbern(ifelse(z[t - 1] == 1, stay, 1 - stay)) }
      for (t in 1:40) { y[t] ~ dnorm(4 * z[t], 1) }  stay ~ dunif(0, 1) }"""
    (stay,), emissions = build_grid((0, 1)), stats.norm.pdf(y[:, None], [0, 4])

    def compute_log_evidence(mask):
        forward = np.full((len(stay), 2), 0.5)
        for emission in np.where(mask[:, None], emissions, 1):
            forward = (stay * forward + (1 - stay) * forward[:, ::-1]) * emission
        return np.log(forward.sum())

    return Case(text, {"y": y}, compute_log_evidence)


def build_zero_inflated_gamma():
    y = np.array([0, 0, 0, 4, 0, 9, 1, 0, 15, 0, 2, 6])
    text = """model { for (i in 1:12) { z[i] ~ dbern(psi)  rate[i] ~ dgamma(0.7, b)
      y[i] ~ dpois(z[i] * rate[i]) }  psi ~ dunif(0, 1)  b ~ dunif(0.02, 1) }"""
    psi, b = build_grid((0, 1), (0.02, 1))
    terms = np.log(psi * stats.nbinom.pmf(y, 0.7, b / (1 + b)) + (1 - psi) * (y == 0))
    return build_independent_case(text, {"y": y}, terms)


def build_uniform_mixture():
    """The data bound each latent node from below, and the marginal distribution is normal."""
    y = np.random.default_rng(10).normal(size=8)
    text = """for (i in 1:8) { u[i] ~ dgamma(1.5, 0.5 / sigma^2)
      y[i] ~ dunif(-sqrt(u[i]), sqrt(u[i])) }"""
    return build_gaussian_case(text, y, lambda s: s**2 * np.eye(8))


def build_uniform_maximum():
    y = np.array([1.0, 3.2, 0.4, 2.2, 4.9, 2.8])
    text = "model { for (i in 1:6) { y[i] ~ dunif(0, theta) }  theta ~ dpar(1, 0.1) }"
    return Case(text, {"y": y}, lambda m: -np.log(m.sum() + 1) - (m.sum() + 1) * np.log(y[m].max()))


CASES = {
    name.removeprefix("build_"): build
    for name, build in list(globals().items())
    if name.startswith("build_") and not name.endswith(("_case", "_grid"))
}
