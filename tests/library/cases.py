"""Test cases: the parameters of each distribution, with an independent reference."""

import itertools
import math

import numpy as np
from scipy import linalg, special, stats


def make_finite_distribution(values, weights):
    return stats.rv_discrete(values=(values, np.divide(weights, np.sum(weights))))()


def make_ordinal_distribution(latent, cut_points):
    return make_finite_distribution(
        np.arange(len(cut_points) + 1) + 1, np.diff([0, *latent.cdf(cut_points), 1])
    )


class NormalMixture:
    components = stats.norm([-1, 2], [0.5, 2])

    def logpdf(self, x):
        return special.logsumexp(self.components.logpdf(np.asarray(x)[..., None]), -1, [0.25, 0.75])

    def cdf(self, x):
        return self.components.cdf(np.asarray(x)[..., None]) @ [0.25, 0.75]

    def ppf(self, p):
        grid = np.linspace(-15, 20, 20001)
        return np.interp(p, self.cdf(grid), grid)


INTENSITIES = np.array([[-0.5, 0.3, 0.2], [0.1, -0.4, 0.3], [0.6, 0.1, -0.7]])

# Integer parameters are ints, and those with a gradient are floats.
SCALAR = [
    ("dnorm", [1.5, 4.0], stats.norm(1.5, 0.5)),
    ("dlnorm", [0.3, 4.0], stats.lognorm(0.5, scale=math.exp(0.3))),
    ("dt", [1.5, 4.0, 3.5], stats.t(3.5, 1.5, 0.5)),
    ("dt", [0.0, 1.0, 1.0], stats.cauchy()),
    ("dt", [0.0, 1.0, 5e3], stats.t(5e3)),
    ("dnt", [0.6, 4.0, 5.0], stats.nct(5, 1.2, scale=0.5)),
    ("dlogis", [1.5, 4.0], stats.logistic(1.5, 0.25)),
    ("ddexp", [1.5, 4.0], stats.laplace(1.5, 0.25)),
    ("dunif", [-1.0, 3.0], stats.uniform(-1, 4)),
    ("dbeta", [2.5, 4.0], stats.beta(2.5, 4)),
    ("dbeta", [0.6, 0.9], stats.beta(0.6, 0.9)),
    ("dgamma", [2.5, 4.0], stats.gamma(2.5, scale=0.25)),
    ("dgamma", [0.4, 0.1], stats.gamma(0.4, scale=10)),
    ("dinvgamma", [2.5, 4.0], stats.invgamma(2.5, scale=4)),
    ("dexp", [4.0], stats.expon(scale=0.25)),
    ("dchisqr", [3.0], stats.chi2(3)),
    ("dnchisqr", [3.0, 2.0], stats.ncx2(3, 2)),
    ("dnchisqr", [1.5, 90.0], stats.ncx2(1.5, 90)),
    ("dgen.gamma", [2.5, 4.0, 1.5], stats.gengamma(2.5, 1.5, scale=0.25)),
    ("dweib", [2.0, 4.0], stats.weibull_min(2, scale=0.5)),
    ("dpar", [2.5, 4.0], stats.pareto(2.5, scale=4)),
    ("df", [3.0, 7.0], stats.f(3, 7)),
    ("dscaled.gamma", [2.0, 3.0], stats.f(3, 1, scale=0.25)),
    ("dnormmix", [[-1.0, 2.0], [4.0, 0.25], [1.0, 3.0]], NormalMixture()),
    ("dbern", [0.3], stats.bernoulli(0.3)),
    ("dbin", [0.3, 12], stats.binom(12, 0.3)),
    ("dbin", [0.85, 900], stats.binom(900, 0.85)),
    ("dpois", [3.5], stats.poisson(3.5)),
    ("dpois", [2000.0], stats.poisson(2000)),
    ("dnegbin", [0.3, 2.5], stats.nbinom(2.5, 0.3)),
    ("dgampois", [6.0, 2.0], stats.nbinom(2, 0.25)),
    ("dbetabin", [0.7, 2.5, 12], stats.betabinom(12, 0.7, 2.5)),
    ("dhyper", [9, 7, 10, 1.8], stats.nchypergeom_fisher(16, 9, 10, 1.8)),
    ("dcat", [[1.0, 3.0, 0.5, 2.0]], make_finite_distribution([1, 2, 3, 4], [1, 3, 0.5, 2])),
    (
        "dordered.logit",
        [0.4, [-1.0, 0.5, 2.0]],
        make_ordinal_distribution(stats.logistic(0.4), [-1, 0.5, 2]),
    ),
    (
        "dordered.probit",
        [0.4, [-1.0, 0.5, 2.0]],
        make_ordinal_distribution(stats.norm(0.4), [-1, 0.5, 2]),
    ),
    (
        "dmstate",
        [2, 1.5, INTENSITIES],
        make_finite_distribution([1, 2, 3], linalg.expm(1.5 * INTENSITIES)[1]),
    ),
    ("dpick", [0.3, 2, 5], make_finite_distribution([2, 5], [0.3, 0.7])),
]

MEAN = np.array([1.0, -2.0, 0.5])
MATRIX = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
INVERSE = np.linalg.inv(MATRIX)
POINT = [0.3, -1.1, 1.4]
WEIGHTS = np.array([1.0, 2.0, 3.0])
PAIRS = np.array([x for x in itertools.product([0, 1], repeat=3) if sum(x) == 2])
PAIR_PROBABILITIES = np.prod(WEIGHTS**PAIRS, axis=1) / 11
CENTERING = np.eye(3) - 1 / 3
WALK_COVARIANCE = CENTERING @ np.minimum.outer(np.arange(3), np.arange(3)) @ CENTERING / 4


def compute_wishart_covariance(k, scale):
    both = np.einsum("ik,jl->ijkl", scale, scale) + np.einsum("il,jk->ijkl", scale, scale)
    return k * both.reshape(scale.size, -1)


# name, parameters, a value, its log density, the mean, the covariance
MULTIVARIATE = [
    (
        "dmnorm",
        [MEAN, MATRIX],
        POINT,
        stats.multivariate_normal(MEAN, INVERSE).logpdf(POINT),
        MEAN,
        INVERSE,
    ),
    (
        "dmnorm.vcov",
        [MEAN, MATRIX],
        POINT,
        stats.multivariate_normal(MEAN, MATRIX).logpdf(POINT),
        MEAN,
        MATRIX,
    ),
    (
        "dmt",
        [MEAN, MATRIX, 10.0],
        POINT,
        stats.multivariate_t(MEAN, INVERSE, 10).logpdf(POINT),
        MEAN,
        INVERSE * 1.25,
    ),
    (
        "dwish",
        [MATRIX, 4.5],
        MATRIX + 1,
        stats.wishart(4.5, INVERSE).logpdf(MATRIX + 1),
        4.5 * INVERSE,
        compute_wishart_covariance(4.5, INVERSE),
    ),
    (
        "ddirch",
        [WEIGHTS / 2],
        [0.2, 0.3, 0.5],
        stats.dirichlet(WEIGHTS / 2).logpdf([0.2, 0.3, 0.5]),
        WEIGHTS / 6,
        stats.dirichlet(WEIGHTS / 2).cov(),
    ),
    (
        "dmulti",
        [WEIGHTS, 60],
        [9, 25, 26],
        stats.multinomial(60, WEIGHTS / 6).logpmf([9, 25, 26]),
        WEIGHTS * 10,
        stats.multinomial(60, WEIGHTS / 6).cov(),
    ),
    (
        "dsample",
        [WEIGHTS, 2],
        [1, 0, 1],
        math.log(3 / 11),
        PAIR_PROBABILITIES @ PAIRS,
        np.cov(PAIRS.T, aweights=PAIR_PROBABILITIES, ddof=0),
    ),
    (
        "drw1",
        [4.0, [1, 2, 3]],
        [0.3, -1.1, 0.8],
        stats.norm(0, 0.5).logpdf([-1.4, 1.9]).sum(),
        np.zeros(3),
        WALK_COVARIANCE,
    ),
]
