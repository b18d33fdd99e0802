"""Models whose log marginal likelihood has a closed form, or is found by quadrature."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from scipy.special import logsumexp

import jagslite


class Case(NamedTuple):
    text: str
    data: dict
    compute_expected: Callable[[], float]

    def sample(self, seed=1, **options):
        return jagslite.sample(f"model {{ {self.text} }}", self.data, seed=seed, cores=1, **options)


def integrate(compute_log_density, *ranges, size=120):
    """Return the log integral over a box, by the midpoint rule."""
    axes = [low + (np.arange(size) + 0.5) * (high - low) / size for low, high in ranges]
    values = compute_log_density(*np.meshgrid(*axes, indexing="ij", sparse=True))
    return logsumexp(values) + sum(math.log((high - low) / size) for low, high in ranges)


def compute_normal_evidence(y, mean, covariance):
    return stats.multivariate_normal(np.broadcast_to(mean, len(y)), covariance).logpdf(y)


RNG = np.random.default_rng(7)
SCHOOLS = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "s": [15, 10, 16, 11, 9, 11, 10, 18]}
SUCCESSES = RNG.binomial(20, RNG.beta(3, 5, 15))
COUNTS = RNG.poisson(np.exp(RNG.normal(0.7, 0.9, 40)))
DETECTIONS = RNG.binomial(1, 0.4 * (RNG.random((40, 1)) < 0.6), (40, 3))
TWO_CLUSTERS = RNG.normal(np.repeat([-2.0, 2.0], [12, 18]))
THREE_CLUSTERS = RNG.normal(np.repeat([-4.0, 0.0, 4.0], 6))
ACCIDENTS = RNG.poisson(np.repeat([3.0, 1.5], [20, 30]))
Y = RNG.normal(0.4, 1, 8)
X = RNG.normal(size=(25, 6))
RESPONSE = X[:, 0] + 0.4 * X[:, 1] + RNG.normal(size=25)
NORMAL_DATA = "for (i in 1:length(y)) { y[i] ~ dnorm(m, 1) }"


def compute_normal_log_likelihood(m):
    return sum(stats.norm.logpdf(y, m) for y in Y)


def compute_hierarchy():
    def compute_log_density(m, t):
        pairs = zip(SCHOOLS["y"], SCHOOLS["s"], strict=True)
        total = sum(stats.norm.logpdf(y, m, np.hypot(s, t)) for y, s in pairs)
        return total + stats.norm.logpdf(m, 0, 10) - np.log(30)

    return integrate(compute_log_density, (-40, 50), (0, 30))


def compute_beta_binomial():
    def compute_log_density(m, log_size):
        size = np.exp(log_size)
        total = sum(stats.betabinom.logpmf(y, 20, m * size, (1 - m) * size) for y in SUCCESSES)
        return total + stats.gamma.logpdf(size, 2, scale=10) + log_size

    return integrate(compute_log_density, (0, 1), (-2, 6))


def compute_poisson_lognormal(counts=COUNTS, ranges=((-1, 2), (0, 2))):
    def compute_log_density(m, s):
        z = np.linspace(-7, 7, 401)
        rates = np.exp(m[..., None] + s[..., None] * z)
        weights = stats.norm.pdf(z) * (z[1] - z[0])
        values, repeats = np.unique(counts, return_counts=True)
        masses = np.array([stats.poisson.pmf(y, rates) @ weights for y in values])
        total = np.tensordot(repeats, np.log(masses + 1e-300), 1)
        return total + stats.norm.logpdf(m, 0, 2) - np.log(3)

    return integrate(compute_log_density, *ranges, size=36)


def compute_occupancy():
    def compute_log_density(psi, p):
        totals = DETECTIONS.sum(axis=1)
        return sum(np.log(psi * p**k * (1 - p) ** (3 - k) + (1 - psi) * (k == 0)) for k in totals)

    return integrate(compute_log_density, (0, 1), (0, 1), size=300)


def compute_two_components(means=(0, 0), shapes=(1, 1), y=TWO_CLUSTERS):
    def compute_log_density(a, b, w):
        total = sum(np.log(w * stats.norm.pdf(v, a) + (1 - w) * stats.norm.pdf(v, b)) for v in y)
        total += stats.norm.logpdf(a, means[0], 5) + stats.norm.logpdf(b, means[1], 5)
        return total + stats.beta.logpdf(w, *shapes)

    return integrate(compute_log_density, (-5, 5), (-5, 5), (0, 1), size=50)


def compute_three_components():
    def compute_log_density(*means):
        total = sum(np.log(sum(stats.norm.pdf(y, m) for m in means) / 3) for y in THREE_CLUSTERS)
        return total + sum(stats.norm.logpdf(m, 0, 5) for m in means)

    return integrate(compute_log_density, *[(-8, 8)] * 3, size=50)


def compute_change_point(positions):
    def compute_segment(y):  # with a gamma(2, 1) rate
        shape = 2 + y.sum()
        return special.gammaln(shape) - shape * np.log(1 + len(y)) - special.gammaln(y + 1).sum()

    terms = [compute_segment(ACCIDENTS[:k]) + compute_segment(ACCIDENTS[k:]) for k in positions]
    return logsumexp(terms) - np.log(len(terms))


def compute_two_change_points():
    is_after = np.arange(1, 51) > np.arange(1, 51)[:, None]
    rates = 3 - 0.75 * (1.0 * is_after + is_after[:, None])
    return logsumexp(stats.poisson.logpmf(ACCIDENTS, rates).sum(axis=2)) - np.log(2500)


def compute_sorted_cut_points():
    def compute_log_density(a, b):
        p, q = special.expit(a), special.expit(b)
        total = 20 * np.log(p) + 40 * np.log(np.maximum(q - p, 1e-300)) + 30 * np.log(1 - q)
        total += special.gammaln(91) - special.gammaln([21, 41, 31]).sum()
        return total + np.log(2) + stats.norm.logpdf(a, 0, 2) + stats.norm.logpdf(b, 0, 2)

    return integrate(compute_log_density, (-4, 3), (-4, 3))


def compute_truncated(low=0.0, high=8.0):
    log_mass = np.log(np.diff(stats.norm.cdf([low, high], -0.5))[0])

    def compute_log_density(m):
        return compute_normal_log_likelihood(m) + stats.norm.logpdf(m, -0.5) - log_mass

    return integrate(compute_log_density, (low, high), size=4000)


def compute_ordered_means(compute_log_prior, low, high):
    def compute_log_density(a, b):
        total = sum(stats.norm.logpdf(y, b - a) for y in Y) + compute_log_prior(a, b)
        return total + np.log(np.where(a < b, 2.0, np.where(a == b, 1.0, 1e-300)))

    return integrate(compute_log_density, (low, high), (low, high), size=400)


def compute_selection():
    terms = [
        compute_normal_evidence(RESPONSE, 0, np.eye(25) + (X * g) @ X.T) - 6 * np.log(2)
        for g in itertools.product([0, 1], repeat=6)
    ]
    return logsumexp(terms)


def build_mixture(priors, means="mu[z[i]]", allocation="dcat(w[])"):
    return f"{priors} for (i in 1:length(y)) {{ z[i] ~ {allocation} y[i] ~ dnorm({means}, 1) }}"


MEANS = "for (k in 1:2) { mu[k] ~ dnorm(0, 0.04) }"
RATES = "for (j in 1:2) { r[j] ~ dgamma(2, 1) }"
DIFFERENCE = f"m <- b - a {NORMAL_DATA}"
POISSON_LOGNORMAL = """m ~ dnorm(0, 0.25) s ~ dunif(0, 3)
    for (i in 1:length(y)) { e[i] ~ dnorm(m, 1 / s^2) y[i] ~ dpois(exp(e[i])) }"""
CASES = {
    "normal hierarchy": Case(
        """m ~ dnorm(0, 0.01) t ~ dunif(0, 30)
        for (j in 1:8) { e[j] ~ dnorm(m, 1 / t^2) y[j] ~ dnorm(e[j], 1 / s[j]^2) }""",
        SCHOOLS, compute_hierarchy,
    ),
    "beta-binomial": Case(
        """m ~ dbeta(1, 1) size ~ dgamma(2, 0.1)
        for (i in 1:15) { p[i] ~ dbeta(m * size, (1 - m) * size) y[i] ~ dbin(p[i], 20) }""",
        {"y": SUCCESSES}, compute_beta_binomial,
    ),
    "Poisson-lognormal": Case(POISSON_LOGNORMAL, {"y": COUNTS}, compute_poisson_lognormal),
    "Poisson-lognormal, with dlnorm": Case(
        """m ~ dnorm(0, 0.25) s ~ dunif(0, 3)
        for (i in 1:40) { r[i] ~ dlnorm(m, 1 / s^2) y[i] ~ dpois(r[i]) }""",
        {"y": COUNTS}, compute_poisson_lognormal,
    ),
    "Poisson-lognormal, non-centred": Case(
        """m ~ dnorm(0, 0.25) s ~ dunif(0, 3)
        for (i in 1:40) { e[i] ~ dnorm(0, 1) y[i] ~ dpois(exp(m + s * e[i])) }""",
        {"y": COUNTS}, compute_poisson_lognormal,
    ),
    "occupancy": Case(
        """psi ~ dunif(0, 1) p ~ dbeta(1, 1)
        for (i in 1:40) { z[i] ~ dbern(psi) for (j in 1:3) { y[i, j] ~ dbern(z[i] * p) } }""",
        {"y": DETECTIONS}, compute_occupancy,
    ),
    "mixture": Case(
        build_mixture(f"{MEANS} w ~ ddirch(c(1, 1))"), {"y": TWO_CLUSTERS}, compute_two_components
    ),
    "mixture of scalars": Case(
        build_mixture(
            "a ~ dnorm(0, 0.04) b ~ dnorm(0, 0.04) w ~ dunif(0, 1)",
            "z[i] * a + (1 - z[i]) * b", "dbern(w)",
        ),
        {"y": TWO_CLUSTERS}, compute_two_components,
    ),
    "mixture with a logit weight": Case(
        build_mixture(f"{MEANS} h ~ dlogis(0, 1)", "mu[z[i] + 1]", "dbern(ilogit(h))"),
        {"y": TWO_CLUSTERS}, compute_two_components,
    ),
    "mixture with dnormmix": Case(
        f"{MEANS} w ~ ddirch(c(1, 1)) for (i in 1:30) {{ y[i] ~ dnormmix(mu, c(1, 1), w) }}",
        {"y": TWO_CLUSTERS}, compute_two_components,
    ),
    "mixture with sorted means": Case(
        build_mixture(f"{MEANS} w ~ ddirch(c(1, 1)) s <- sort(mu)", "s[z[i]]"),
        {"y": TWO_CLUSTERS}, compute_two_components,
    ),
    "mixture with an order constraint": Case(
        build_mixture(f"{MEANS} w ~ ddirch(c(1, 1)) one ~ dbern(step(mu[2] - mu[1]))"),
        {"y": TWO_CLUSTERS, "one": 1}, compute_two_components,
    ),
    "mixture with unequal priors": Case(
        build_mixture("mu[1] ~ dnorm(-1, 0.04) mu[2] ~ dnorm(2, 0.04) w ~ ddirch(c(1, 2))"),
        {"y": TWO_CLUSTERS}, lambda: compute_two_components((-1, 2), (1, 2)),
    ),
    "mixture of three": Case(
        build_mixture("for (k in 1:3) { mu[k] ~ dnorm(0, 0.04) w[k] <- 1 }"),
        {"y": THREE_CLUSTERS}, compute_three_components,
    ),
    "discrete change point": Case(
        f"""{RATES} k ~ dcat(rep(1, 50))
        for (i in 1:50) {{ y[i] ~ dpois(r[1 + step(i - k - 0.5)]) }}""",
        {"y": ACCIDENTS}, lambda: compute_change_point(range(1, 51)),
    ),
    "continuous change point": Case(
        f"{RATES} k ~ dunif(1, 50) for (i in 1:50) {{ y[i] ~ dpois(ifelse(i < k, r[1], r[2])) }}",
        {"y": ACCIDENTS}, lambda: compute_change_point(range(1, 50)),
    ),
    "exchangeable change points": Case(
        """for (j in 1:2) { k[j] ~ dcat(rep(1, 50)) }
        for (i in 1:50) { y[i] ~ dpois(3 - 0.75 * ((i > k[1]) + (i > k[2]))) }""",
        {"y": ACCIDENTS}, compute_two_change_points,
    ),
    "sorted cut points": Case(
        """for (j in 1:2) { a[j] ~ dnorm(0, 0.25) } s <- sort(a)
        p <- c(ilogit(s[1]), ilogit(s[2]) - ilogit(s[1]), 1 - ilogit(s[2])) y ~ dmulti(p, 90)""",
        {"y": [20, 40, 30]}, compute_sorted_cut_points,
    ),
    "truncated prior": Case(
        f"m ~ dnorm(-0.5, 1) T(0, ) {NORMAL_DATA}", {"y": Y}, compute_truncated
    ),
    "prior truncated by dinterval": Case(
        f"m ~ dnorm(-0.5, 1) one ~ dinterval(m, c(0, 1)) {NORMAL_DATA}",
        {"y": Y, "one": 1}, lambda: compute_truncated(0, 1),
    ),
    "bounded flat prior": Case(
        f"m ~ dflat() T(-1, 3) {NORMAL_DATA}",
        {"y": Y}, lambda: integrate(compute_normal_log_likelihood, (-1, 3)) - np.log(4),
    ),
    "order constraint": Case(
        f"a ~ dnorm(0, 1) b ~ dnorm(0, 1) one ~ dbern(step(b - a)) {DIFFERENCE}",
        {"y": Y, "one": 1},
        lambda: compute_ordered_means(
            lambda a, b: stats.norm.logpdf(a) + stats.norm.logpdf(b), -6, 6
        ),
    ),
    "priors that bound each other": Case(
        f"a ~ dunif(0, b) b ~ dunif(a, 2) {DIFFERENCE}",
        {"y": Y}, lambda: compute_ordered_means(lambda a, b: -np.log(4), 0, 2),
    ),
    "censoring": Case(
        "r ~ dgamma(2, 1) for (i in 1:3) { t[i] ~ dexp(r) d[i] ~ dinterval(t[i], 2) }",
        {"t": [0.5, 1.0, np.nan], "d": [0, 0, 1]}, lambda: np.log(6 / 4.5**4),
    ),
    "probit with latent values": Case(
        "m ~ dnorm(0, 1) for (i in 1:3) { z[i] ~ dnorm(m, 1) y[i] ~ dbern(step(z[i])) }",
        {"y": [1, 1, 1]}, lambda: -np.log(4),
    ),
    "thresholds of measured values": Case(
        """for (i in 1:2) { u[i] ~ dnorm(0, 1) y[i] ~ dnorm(u[i], 1) d[i] ~ dinterval(u[i], 0) }""",
        {"y": [0, 0], "d": [0, 1]}, lambda: 2 * (stats.norm.logpdf(0, 0, 2**0.5) - np.log(2)),
    ),
    "zeros trick": Case(
        """m ~ dnorm(-0.5, 1) T(0, ) C <- 10000 for (i in 1:8) {
        rate[i] <- 0.5 * (y[i] - m)^2 + 0.9189385 + C zeros[i] ~ dpois(rate[i]) }""",
        {"y": Y, "zeros": np.zeros(8)}, compute_truncated,
    ),
    "ones trick": Case(
        "m ~ dnorm(-0.5, 1) T(0, ) for (i in 1:8) { ones[i] ~ dbern(dnorm(y[i], m, 1) / 1000) }",
        {"y": Y, "ones": np.ones(8)}, compute_truncated,
    ),
    "sign symmetry": Case(
        f"a ~ dnorm(0, 1) b ~ dnorm(0, 1) m <- a * b - 3 {NORMAL_DATA}",
        {"y": Y},
        lambda: integrate(
            lambda a, b: compute_normal_log_likelihood(a * b - 3)
            + stats.norm.logpdf(a) + stats.norm.logpdf(b),
            (-6, 6), (-6, 6), size=300,
        ),
    ),
    "unequal modes": Case(
        f"a ~ dnorm(0.3, 1) m <- (a - 0.1)^2 - 4 {NORMAL_DATA}",
        {"y": Y},
        lambda: integrate(
            lambda a: compute_normal_log_likelihood((a - 0.1) ** 2 - 4) + stats.norm.logpdf(a, 0.3),
            (-4, 4), size=2000,
        ),
    ),
    "variable selection": Case(
        """for (j in 1:6) { g[j] ~ dbern(0.5) s[j] ~ dnorm(0, 1) b[j] <- g[j] * s[j] }
        for (i in 1:25) { y[i] ~ dnorm(inprod(x[i, ], b), 1) }""",
        {"x": X, "y": RESPONSE}, compute_selection,
    ),
    "random walk": Case(
        "x[1:8] ~ drw1(2, 1:8) for (i in 1:8) { y[i] ~ dnorm(x[i], 1) }",
        {"y": Y},
        lambda: compute_normal_evidence(
            Y, 0, np.eye(8) + np.linalg.pinv(2 * np.diff(np.eye(8)) @ np.diff(np.eye(8)).T)
        ),
    ),
    "intrinsic field": Case(
        """x[1:4] ~ car.normal(adj[], w[], num[], 2)
        for (i in 1:4) { y[i] ~ dnorm(x[i], 1) }""",
        {"y": Y[:4], "adj": [2, 3, 1, 3, 1, 2, 4, 3], "w": np.full(8, 1.5), "num": [2, 2, 3, 1]},
        lambda: compute_normal_evidence(Y[:4], 0, np.eye(4) + np.linalg.pinv(
            3 * np.array([[2, -1, -1, 0], [-1, 2, -1, 0], [-1, -1, 3, -1], [0, 0, -1, 1]])
        )),
    ),
}  # fmt: skip
