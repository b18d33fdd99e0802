"""The language's distributions and functions in SciPy's terms.

The last axis of every value runs over points, and has length 1 where the value is fixed.
"""

import functools

import numpy as np
from scipy import special, stats


def _mask_invalid(condition, x):
    return np.where(condition, x, np.nan)


def _mask_nonpositive(x):
    return _mask_invalid((x > 0) & (x < np.inf), x)


# Each gives a SciPy distribution and its arguments, which are NaN where they are invalid.
SCALAR = {
    "dnorm": lambda mu, tau: (stats.norm, mu, _mask_nonpositive(tau) ** -0.5),
    "dt": lambda mu, tau, k: (stats.t, k, mu, _mask_nonpositive(tau) ** -0.5),
    "dlogis": lambda mu, rate: (stats.logistic, mu, 1 / _mask_nonpositive(rate)),
    "ddexp": lambda mu, rate: (stats.laplace, mu, 1 / _mask_nonpositive(rate)),
    "dlnorm": lambda mu, tau: (stats.lognorm, _mask_nonpositive(tau) ** -0.5, 0, np.exp(mu)),
    "dunif": lambda a, b: (stats.uniform, a, b - a),
    "dbeta": lambda a, b: (stats.beta, a, b),
    "dgamma": lambda shape, rate: (stats.gamma, shape, 0, 1 / _mask_nonpositive(rate)),
    "dexp": lambda rate: (stats.expon, 0, 1 / _mask_nonpositive(rate)),
    "dchisqr": lambda k: (stats.chi2, k),
    "dweib": lambda v, rate: (stats.weibull_min, v, 0, _mask_nonpositive(rate) ** (-1 / v)),
    "dpar": lambda alpha, c: (stats.pareto, alpha, 0, c),
    "dbern": lambda p: (stats.bernoulli, p),
    "dbin": lambda p, n: (stats.binom, n, p),
    "dpois": lambda mean: (stats.poisson, _mask_invalid(mean < 1e15, mean)),
    "dnegbin": lambda p, r: (stats.nbinom, r, p),
}


class ScalarDistribution:
    def __init__(self, name, parameters, lower=None, upper=None):
        self.scipy_distribution, *self.arguments = SCALAR[name](*parameters)
        self.is_discrete = isinstance(self.scipy_distribution, stats.rv_discrete)
        self.is_truncated = lower is not None or upper is not None
        self.lower = -np.inf if lower is None else lower
        self.upper = np.inf if upper is None else upper

    def _compute_tails(self, lower, upper):
        """Return the probabilities below and above the closed interval."""
        lower = np.ceil(lower) - 1 if self.is_discrete else lower
        return self.scipy_distribution.cdf(lower, *self.arguments), self.scipy_distribution.sf(
            upper, *self.arguments
        )

    def _compute_mass(self, lower, upper):
        before = np.ceil(lower) - 1 if self.is_discrete else lower
        below, above = self._compute_tails(lower, upper)
        from_left = self.scipy_distribution.cdf(upper, *self.arguments) - below
        from_right = self.scipy_distribution.sf(before, *self.arguments) - above
        return np.maximum(np.where(below < above, from_left, from_right), 0)

    def _compute_log_normalizer(self):
        return (
            np.log(_mask_nonpositive(self._compute_mass(self.lower, self.upper)))
            if self.is_truncated
            else 0.0
        )

    def compute_log_mass(self, lower, upper):
        mass = self._compute_mass(np.maximum(lower, self.lower), np.minimum(upper, self.upper))
        return np.log(mass) - self._compute_log_normalizer()

    def compute_log_density(self, x):
        density = (
            self.scipy_distribution.logpmf if self.is_discrete else self.scipy_distribution.logpdf
        )(x, *self.arguments)
        is_inside = (self.lower <= x) & (x <= self.upper)
        return np.where(is_inside, density - self._compute_log_normalizer(), -np.inf)

    def draw_values(self, rng, count):
        if self.is_truncated:
            below, above = self._compute_tails(self.lower, self.upper)
            probability = rng.random(count) * _mask_nonpositive(
                self._compute_mass(self.lower, self.upper)
            )
            from_left = self.scipy_distribution.ppf(below + probability, *self.arguments)
            from_right = self.scipy_distribution.isf(above + probability, *self.arguments)
            return np.clip(np.where(below < 0.99, from_left, from_right), self.lower, self.upper)
        is_valid = ~np.isnan(self.scipy_distribution.support(*self.arguments)[0]) & np.ones(
            count, bool
        )
        arguments = [np.where(is_valid, argument, 1) for argument in self.arguments]
        if self.scipy_distribution is stats.binom:
            arguments[0] = arguments[0].astype(int)
        return _mask_invalid(
            is_valid, self.scipy_distribution.rvs(*arguments, size=count, random_state=rng)
        )


def _normalize(weights):
    return _mask_invalid((weights >= 0).all(axis=0), weights / weights.sum(axis=0))


def select_option(options, index):
    """Return element `index`, from 1, along the first axis, or NaN for any other index."""
    result = np.full(np.broadcast_shapes(options.shape[1:], index.shape), np.nan)
    for k, option in enumerate(options):
        result = np.where(index == k + 1, option, result)
    return result


class Categorical:
    def __init__(self, weights):
        self.p = _normalize(weights)

    def compute_log_density(self, x):
        return np.log(select_option(self.p, x))

    def draw_values(self, rng, count):
        is_passed = np.cumsum(self.p, axis=0)[:-1] <= rng.random(count)
        return _mask_invalid(~np.isnan(self.p[0]), 1.0 + is_passed.sum(axis=0))


class Multinomial:
    def __init__(self, weights, size):
        self.p, self.size = _normalize(weights), size

    def compute_log_density(self, x):
        terms = special.xlogy(x, self.p) - special.gammaln(x + 1)
        is_possible = (x >= 0).all(axis=0) & (x.sum(axis=0) == self.size) & ~np.isnan(self.p[0])
        return np.where(is_possible, special.gammaln(self.size + 1) + terms.sum(axis=0), -np.inf)

    def draw_values(self, rng, count):
        size = np.broadcast_to(np.nan_to_num(self.size), count).astype(int)
        return _mask_invalid(~np.isnan(self.p[0]), rng.multinomial(size, np.nan_to_num(self.p.T)).T)


class Dirichlet:
    def __init__(self, alpha):
        self.alpha = alpha

    def compute_log_density(self, x):
        terms = special.xlogy(self.alpha - 1, x) - special.gammaln(self.alpha)
        terms = np.where(self.alpha == 0, np.log(x == 0), terms)
        return special.gammaln(self.alpha.sum(axis=0)) + terms.sum(axis=0)

    def draw_values(self, rng, count):
        return _normalize(rng.gamma(self.alpha, size=(len(self.alpha), count)))


def _move_points_first(x):
    return np.moveaxis(x, -1, 0)


def _logdet(x):
    return np.linalg.slogdet(_move_points_first(x))[1]


def _inverse(x):
    return np.moveaxis(np.linalg.inv(_move_points_first(x)), 0, -1)


class MultivariateNormal:
    def __init__(self, mean, precision):
        self.mean, self.precision = mean, precision

    def compute_log_density(self, x):
        r = x - self.mean
        distance = (r[:, None] * self.precision * r).sum(axis=(0, 1))
        return (_logdet(self.precision) - distance - len(r) * np.log(2 * np.pi)) / 2

    def draw_values(self, rng, count):
        cholesky_factor = np.linalg.cholesky(_move_points_first(_inverse(self.precision)))
        return (
            self.mean
            + (cholesky_factor @ rng.standard_normal((count, len(self.mean), 1)))[..., 0].T
        )


class Wishart:
    """A Wishart distribution whose parameters are the same at all points."""

    def __init__(self, rate, k):
        self.scipy_distribution = stats.wishart(k[0], _inverse(rate)[..., 0])

    def compute_log_density(self, x):
        return self.scipy_distribution.logpdf(x)

    def draw_values(self, rng, count):
        return np.moveaxis(self.scipy_distribution.rvs(count, random_state=rng), 0, -1)


NONSCALAR = {
    "dcat": Categorical,
    "dmulti": Multinomial,
    "ddirch": Dirichlet,
    "dmnorm": MultivariateNormal,
    "dwish": Wishart,
}


def _multiply(a, b):
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def _concatenate(*arrays):
    count = max(x.shape[-1] for x in arrays)
    rows = [x.reshape(-1, x.shape[-1]) for x in arrays]
    return np.concatenate([np.broadcast_to(x, (len(x), count)) for x in rows])


FUNCTIONS = {
    "+": np.add,
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": _multiply,
    "/": lambda a, b: a / _mask_invalid(b != 0, b),
    "^": np.power,
    "<": np.less,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "&&": np.logical_and,
    "||": np.logical_or,
    ":": lambda a, b: np.arange(a[0], b[0] + 1)[:, None],
    "%*%": lambda matrix, vector: _multiply(matrix, vector).sum(axis=1),
    "abs": np.abs,
    "c": _concatenate,
    "cos": np.cos,
    "dinterval": lambda t, cuts: (_concatenate(cuts) < t).sum(axis=0),
    "dround": lambda t, digits: np.round(t, int(digits[0])),
    "dsum": lambda *terms: functools.reduce(np.add, terms),
    "equals": np.equal,
    "exp": np.exp,
    "icloglog": lambda x: -np.expm1(-np.exp(x)),
    "ifelse": lambda condition, a, b: np.where(condition != 0, a, b),
    "ilogit": special.expit,
    "inprod": lambda a, b: _multiply(_concatenate(a), _concatenate(b)).sum(axis=0),
    "inverse": _inverse,
    "log": np.log,
    "logit": special.logit,
    "max": lambda *arrays: _concatenate(*arrays).max(axis=0),
    "mean": lambda x: _concatenate(x).mean(axis=0),
    "min": lambda *arrays: _concatenate(*arrays).min(axis=0),
    "phi": special.ndtr,
    "pow": np.power,
    "prod": lambda *arrays: _concatenate(*arrays).prod(axis=0),
    "round": lambda x: np.floor(x + 0.5),
    "sort": lambda x: np.sort(x, axis=0),
    "sqrt": np.sqrt,
    "step": lambda x: x >= 0,
    "sum": lambda *arrays: _concatenate(*arrays).sum(axis=0),
    "trunc": np.trunc,
}
