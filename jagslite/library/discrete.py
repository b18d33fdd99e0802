"""Discrete scalar distributions. A tail is log P(X > x) if `upper`, else log P(X ≤ x)."""

import math
from collections.abc import Callable

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, concatenate, get_operand, primitive, reciprocal
from jagslite.ir.functions import (
    equal,
    exp,
    floor,
    ilogit,
    less,
    log,
    log_primitive,
    maximum,
    minimum,
    require_nonnegative,
    softplus,
    where,
)
from jagslite.jit.pointers import Floats
from jagslite.library import continuous, matrices, random_variates, saddle_point, tails
from jagslite.library.continuous import HAS_POSITIVE_WEIGHT, WEIGHTS
from jagslite.library.cumulative import build_log_weight, require_nonnegative_weights, sum_weights
from jagslite.library.distribution_batch import build_log_interval_mass
from jagslite.library.formulas import (
    absolute,
    build_maximum,
    build_minimum,
    full_like,
    get_element,
    identity,
    less_equal,
)
from jagslite.library.odds import build_odds_against
from jagslite.library.special import (
    MAX_ALGEBRAIC_SIZE,
    limited_size,
    log_choose,
    log_complement,
    log_rising_factorial,
    logfact,
    logit,
)
from jagslite.library.specs import (
    AT_MOST_ONE,
    COUNT,
    INCREASING,
    INTEGER_VALUED,
    NONNEGATIVE,
    POSITIVE,
    PROBABILITY,
    Condition,
    DistributionSpec,
    Parameter,
    StreamIdAllocator,
    SupportBound,
)

_MAX_SUCCESS_ODDS = 1e3  # beyond which a logistic term is written in its failures
# A product with exactly 1 makes no node, so a batch of signs ±1 would not be contiguous in memory,
# and its gradient would take 40% longer. This factor is within the rounding error of a predictor.
_INEXACT_ONE = math.nextafter(1.0, 2.0)
_MAX_ROUNDED_TRIAL_COUNT = 1e11  # times the rounding error of 1 - p, this is 1e-5
_PROBABILITY_PARAMETER = Parameter("p", "probability", PROBABILITY)
SIZE = Parameter("n", "size", COUNT)
_SIZE_BOUND = SupportBound("must not exceed the size n", lambda *parameters: parameters[-1])


def _build_categorical_tail(x: Expr, upper: bool, p: Expr, first: float = 1.0) -> Expr:
    above = less(x[:, None], np.arange(first, first + p.shape[1], dtype=float))
    return log_primitive(p.dot(above if upper else 1.0 - above)) - log_primitive(p.sum())


def _build_logistic_terms(p: Expr, successes: Expr, failures: Expr) -> Expr:
    """Return s log(p) + f log(1 - p) for p = ilogit(η) and constant counts, with one softplus.

    It equals both s η - (s + f) softplus(η) and -f η - (s + f) softplus(-η). Where nearly all the
    trials that share an η are successes, η can be large and the terms of the first form cancel.
    """
    eta, s, f = get_operand(p), successes.values, failures.values
    refs, excess = np.broadcast_arrays(eta.refs, s - _MAX_SUCCESS_ODDS * f)
    indices = refs.ravel() - refs.min()
    is_mirrored = (np.bincount(indices, excess.ravel())[indices] > 0).reshape(refs.shape)
    sign = np.where(is_mirrored, -1.0, _INEXACT_ONE if is_mirrored.any() else 1.0)
    return eta * np.where(is_mirrored, -f, s) - softplus(eta * sign) * (s + f)


def _build_trial_terms(p: Expr, successes: Expr, failures: Expr) -> Expr:
    """Return successes · log(p) + failures · log(1 - p)."""
    is_logistic = ilogit.matches(p)
    if is_logistic.any():
        is_logistic = is_logistic & ~successes.is_symbolic & ~failures.is_symbolic
    return apply_piecewise(
        is_logistic,
        _build_logistic_terms,
        lambda p, s, f: s * log(p) + f * log(1.0 - p),
        p,
        successes,
        failures,
    )


def _build_binomial_density(x: Expr, p: Expr, n: Expr) -> Expr:
    if saddle_point.is_large(n, _MAX_ROUNDED_TRIAL_COUNT):
        may_be_conjugate = (p.dag.get_codes(p.refs) == op.VARIABLE).all()
        if not may_be_conjugate or saddle_point.is_large(n, saddle_point.MAX_ALGEBRAIC_TRIAL_COUNT):
            return saddle_point.log_binomial(x, n - x, p, exp(log_complement(p)))
    return _build_trial_terms(p, x, n - x) + log_choose(n, x)


def _build_poisson_density(x: Expr, lam: Expr) -> Expr:
    if saddle_point.is_large(x) or saddle_point.is_large(lam):
        return saddle_point.log_poisson(x, lam)
    return x * log(lam) - lam - logfact(x)


BERNOULLI = DistributionSpec(
    "dbern",
    "Bernoulli: 1 with probability p",
    (_PROBABILITY_PARAMETER,),
    lambda x, p: _build_trial_terms(p, x, 1.0 - x),
    discrete=True,
    low=0.0,
    high=1.0,
    support_point=lambda p: less(0.5, p),
    draw=lambda allocate_ids, p: random_variates.bernoulli(allocate_ids(), p),
    tail=lambda x, upper, p: _build_categorical_tail(
        x, upper, concatenate([1.0 - p[:, None], p[:, None]]), first=0.0
    ),
    quantile=lambda odds, p: less(-logit(p), odds),
)

BINOMIAL = DistributionSpec(
    "dbin",
    "Binomial: successes in n trials",
    (_PROBABILITY_PARAMETER, SIZE),
    _build_binomial_density,
    aliases=("dbinom",),
    discrete=True,
    low=0.0,
    upper_bound=_SIZE_BOUND,
    support_point=lambda p, n: floor(n * p + 0.5),
    draw=lambda allocate_ids, p, n: random_variates.binomial(allocate_ids(), p, n),
    tail=lambda x, upper, p, n: tails.BINOMIAL.tail(x, upper, logit(p), n),
    quantile=lambda odds, p, n: tails.BINOMIAL.quantile(odds, logit(p), n),
)

POISSON = DistributionSpec(
    "dpois",
    "Poisson",
    (Parameter("lambda", "mean", NONNEGATIVE),),
    _build_poisson_density,
    discrete=True,
    low=0.0,
    support_point=floor,
    draw=lambda allocate_ids, lam: random_variates.poisson(allocate_ids(), lam),
    tail=tails.POISSON.tail,
    quantile=tails.POISSON.quantile,
)


def _build_density_from_odds(x: Expr, odds: Expr, r: Expr) -> Expr:
    """Return the negative binomial log density, given the odds against a success, mu / r."""
    if saddle_point.is_large(x):
        p = reciprocal(1.0 + odds)
        return saddle_point.log_negative_binomial(x, r, p, odds * p)
    # Both terms read log(odds), which stays exact where a positive node is rounded up from 0.
    log_odds = log(odds)
    return log_rising_factorial(r, x) - logfact(x) + x * log_odds - (r + x) * softplus(log_odds)


def _build_density_from_probability(x: Expr, p: Expr, r: Expr) -> Expr:
    """Return the negative binomial log density. A symbolic `r` is limited, as `p` rounds to 1."""
    is_accurate = ilogit.matches(p) | ~p.is_symbolic | ~r.is_symbolic
    is_accurate |= r.dag.get_bounds(r.refs)[1] < MAX_ALGEBRAIC_SIZE
    size = apply_piecewise(is_accurate, identity, limited_size, r)
    if saddle_point.is_large(x):
        return saddle_point.log_negative_binomial(x, size, p, exp(log_complement(p)))
    return log_rising_factorial(size, x) - logfact(x) + _build_trial_terms(p, r, x)


def _build_negative_binomial_density(x: Expr, p: Expr, r: Expr) -> Expr:
    has_exact_odds, odds = build_odds_against(p)
    return apply_piecewise(
        has_exact_odds & ~ilogit.matches(p),
        lambda x, odds, _, r: _build_density_from_odds(x, odds, r),
        lambda x, _, p, r: _build_density_from_probability(x, p, r),
        x,
        odds,
        p,
        r,
    )


def _build_log_odds(p: Expr) -> Expr:
    return -log(build_odds_against(p)[1])


def _build_beta_binomial_density(x: Expr, a: Expr, b: Expr, n: Expr) -> Expr:
    if saddle_point.is_large(n):
        return saddle_point.log_beta_binomial(x, n - x, a, b)
    numerator = log_rising_factorial(a, x) + log_rising_factorial(b, n - x)
    return log_choose(n, x) + numerator - log_rising_factorial(a + b, n)


def _draw_gamma_poisson(allocate_ids: StreamIdAllocator, r: Expr, scale: Expr) -> Expr:
    """Return a negative binomial draw. For r = 0 the gamma draw is NaN, and is multiplied by 0."""
    return random_variates.poisson(
        allocate_ids(), (less(0.0, r) * scale) * random_variates.gamma(allocate_ids(), r, 1.0)
    )


NEGATIVE_BINOMIAL = DistributionSpec(
    "dnegbin",
    "Negative binomial: failures before success number r, with mean r (1 - p)/p",
    (Parameter("p", "probability", POSITIVE + AT_MOST_ONE), Parameter("r", "size", NONNEGATIVE)),
    _build_negative_binomial_density,
    aliases=("dnbinom",),
    discrete=True,
    low=0.0,
    support_point=lambda p, r: floor(r * build_odds_against(p)[1]),
    draw=lambda allocate_ids, p, r: _draw_gamma_poisson(allocate_ids, r, build_odds_against(p)[1]),
    tail=lambda x, upper, p, r: tails.NEGATIVE_BINOMIAL.tail(x, upper, _build_log_odds(p), r),
    quantile=lambda odds, p, r: tails.NEGATIVE_BINOMIAL.quantile(odds, _build_log_odds(p), r),
)

GAMMA_POISSON = DistributionSpec(
    "dgampois",
    "Negative binomial with mean mu and variance mu + mu²/r",
    (Parameter("mu", "mean", NONNEGATIVE), Parameter("r", "shape", POSITIVE)),
    lambda x, mu, r: _build_density_from_odds(x, mu * reciprocal(r), r),
    discrete=True,
    low=0.0,
    support_point=lambda mu, r: floor(mu),
    draw=lambda allocate_ids, mu, r: _draw_gamma_poisson(allocate_ids, r, mu / r),
    tail=lambda x, upper, mu, r: tails.NEGATIVE_BINOMIAL.tail(x, upper, log(r) - log(mu), r),
    quantile=lambda odds, mu, r: tails.NEGATIVE_BINOMIAL.quantile(odds, log(r) - log(mu), r),
)

BETA_BINOMIAL = DistributionSpec(
    "dbetabin",
    "Beta-binomial: dbin(p, n) with p from dbeta(a, b)",
    (*continuous.BETA.parameters, SIZE),
    _build_beta_binomial_density,
    aliases=("dbetabinom",),
    discrete=True,
    low=0.0,
    upper_bound=_SIZE_BOUND,
    support_point=lambda a, b, n: floor(n * a / (a + b) + 0.5),
    draw=lambda allocate_ids, a, b, n: random_variates.binomial(
        allocate_ids(), random_variates.beta(allocate_ids(), a, b), n
    ),
    tail=tails.BETA_BINOMIAL.tail,
    quantile=tails.BETA_BINOMIAL.quantile,
)

HYPERGEOMETRIC = DistributionSpec(
    "dhyper",
    "Fisher's noncentral hypergeometric: ∝ C(n1, x) C(n2, m - x) psi^x",
    (
        Parameter("n1", "group size", COUNT),
        Parameter("n2", "group size", COUNT),
        Parameter("m", "total", COUNT),
        Parameter("psi", "odds ratio", POSITIVE),
    ),
    lambda x, n1, n2, m, psi: (
        (log_choose(n1, x) + log_choose(n2, m - x) + x * log(psi))
        - tails.log_fisher_total(n1, n2, m, psi)
    ),
    discrete=True,
    low=0.0,
    lower_bound=SupportBound(
        "must not be below m - n2", lambda n1, n2, m, psi: build_maximum(m - n2, 0.0)
    ),
    upper_bound=SupportBound(
        "must not exceed n1 or m", lambda n1, n2, m, psi: build_minimum(n1, m)
    ),
    parameter_conditions=(
        Condition(
            "the total m must not exceed n1 + n2",
            lambda n1, n2, m, psi: require_nonnegative(n1 + n2 - m),
        ),
    ),
    support_point=None,
    draw=lambda allocate_ids, *parameters: tails.FISHER.quantile(
        continuous.draw_log_odds(allocate_ids), *parameters
    ),
    tail=tails.FISHER.tail,
    quantile=tails.FISHER.quantile,
)


@primitive(op.ARRAY | op.DISCONTINUOUS | op.INTEGER, low=1.0)
def _categorical_quantile(result: Floats, log_odds: Floats, weights: Floats) -> None:
    """Find the quantile by accumulating from the nearer end, so that small weights count."""
    remaining = 0.0
    for weight in weights:
        remaining += weight / (1.0 + math.exp(abs(log_odds[0])))
    result[0] = math.nan
    for step in range(len(weights)):
        k = len(weights) - 1 - step if log_odds[0] > 0.0 else step
        if weights[k] > 0.0 and remaining >= 0.0:
            result[0] = k + 1
            remaining -= weights[k]


def _build_categorical_density(x: Expr, p: Expr) -> Expr:
    return build_log_weight(get_element(p, x)) - log(sum_weights(p))


def _make_length_bound(description: str, extra: int = 0) -> SupportBound:
    """Return the bound that is the length of the last parameter plus `extra`."""
    return SupportBound(
        f"must not exceed the number of {description}",
        lambda *parameters: parameters[0].wrap_operand(
            np.array([parameters[-1].shape[1] + extra], float)
        ),
    )


_NONNEGATIVE_WEIGHTS = NONNEGATIVE[0]._replace(formula=require_nonnegative_weights)
CATEGORICAL = DistributionSpec(
    "dcat",
    "Categorical: j with probability p[j] / sum(p)",
    (WEIGHTS._replace(domain=(_NONNEGATIVE_WEIGHTS, HAS_POSITIVE_WEIGHT)),),
    _build_categorical_density,
    discrete=True,
    low=1.0,
    upper_bound=_make_length_bound("categories"),
    support_point=None,
    draw=lambda allocate_ids, p: random_variates.categorical(allocate_ids(), p.pack_vector()),
    tail=_build_categorical_tail,
    quantile=lambda odds, p: _categorical_quantile(odds, p.pack_vector()),
)

CUT_POINTS = Parameter("c", "cut points", INCREASING, rank=1)


def count_cut_points_below(t: Expr, cut_points: Expr) -> Expr:
    return less(cut_points, t[:, None]).sum()


def get_cut_point(cut_points: Expr, index: Expr) -> Expr:
    """Return cut point `index`, where the points before the first and after the last are ±inf."""
    infinite = cut_points.wrap_operand(np.array([[-math.inf, math.inf]]))
    return get_element(concatenate([infinite[:, :1], cut_points, infinite[:, 1:]]), index + 1.0)


def _define_ordinal(
    link: str, latent: DistributionSpec, tail: Callable[[Expr, bool], Expr]
) -> DistributionSpec:
    def draw(allocate_ids: StreamIdAllocator, mu: Expr, c: Expr) -> Expr:
        assert latent.draw is not None
        return 1.0 + count_cut_points_below(latent.draw(allocate_ids, mu, full_like(mu, 1.0)), c)

    return DistributionSpec(
        f"dordered.{link}",
        f"Ordered categories: {link} P(X ≤ j) = c[j] - mu",
        (Parameter("mu", "location"), CUT_POINTS),
        lambda x, mu, c: build_log_interval_mass(
            tail, get_cut_point(c, x - 1.0) - mu, get_cut_point(c, x) - mu
        ),
        discrete=True,
        low=1.0,
        upper_bound=_make_length_bound("categories, one more than the cut points", 1),
        support_point=lambda mu, c: 1.0 + count_cut_points_below(mu, c),
        draw=draw,
    )


ORDERED_LOGIT = _define_ordinal("logit", continuous.LOGISTIC, continuous.build_logistic_tail)
ORDERED_PROBIT = _define_ordinal("probit", continuous.NORMAL, continuous.build_normal_tail)


def _build_transition_probabilities(s: Expr, t: Expr, q: Expr) -> Expr:
    """Return row `s` of exp(t Q)."""
    matrix = matrices.exponential(t[:, None, None] * q)
    row = [get_element(matrix[:, :, j], s)[:, None] for j in range(q.shape[1])]
    return maximum(concatenate(row), 0.0)


_INTENSITIES = (
    Condition(
        "must not be negative off the diagonal",
        lambda q: require_nonnegative(q[:, ~np.eye(q.shape[1], dtype=bool)]),
    ),
    Condition(
        "must have rows that sum to 0", lambda q: require_nonnegative(1e-6 - absolute(q.sum()))
    ),
)

MULTISTATE = DistributionSpec(
    "dmstate",
    "The state of a Markov process, a time t after it was in state s: row s of mexp(t Q)",
    (
        Parameter("s", "state", POSITIVE + INTEGER_VALUED),
        Parameter("t", "time", NONNEGATIVE),
        Parameter("Q", "intensity matrix", _INTENSITIES, rank=2),
    ),
    lambda x, s, t, q: log_primitive(get_element(_build_transition_probabilities(s, t, q), x)),
    discrete=True,
    low=1.0,
    upper_bound=_make_length_bound("states"),
    parameter_conditions=(
        Condition(
            "the state s must not exceed the number of states",
            lambda s, t, q: require_nonnegative(q.shape[1] - s),
        ),
    ),
    support_point=lambda s, t, q: s,
    draw=lambda allocate_ids, s, t, q: random_variates.categorical(
        allocate_ids(), _build_transition_probabilities(s, t, q).pack_vector()
    ),
)

PICK = DistributionSpec(
    "dpick",
    "u with probability p, otherwise v",
    (_PROBABILITY_PARAMETER, Parameter("u", "first option"), Parameter("v", "second option")),
    lambda x, p, u, v: log_primitive(p * equal(x, u) + (1.0 - p) * equal(x, v)),
    is_atomic=True,
    lower_bound=SupportBound("must be u or v", lambda p, u, v: minimum(u, v), implied=True),
    upper_bound=SupportBound("must be u or v", lambda p, u, v: maximum(u, v), implied=True),
    value_conditions=(
        Condition(
            "the value must be u or v",
            lambda x, p, u, v: require_nonnegative(equal(x, u) + equal(x, v) - 1.0),
            implied=True,
        ),
    ),
    support_point=lambda p, u, v: where(less_equal(0.5, p), u, v),
    draw=lambda allocate_ids, p, u, v: where(random_variates.bernoulli(allocate_ids(), p), u, v),
)

DISTRIBUTIONS = (
    *(BERNOULLI, BINOMIAL, POISSON, NEGATIVE_BINOMIAL, GAMMA_POISSON, BETA_BINOMIAL),
    *(HYPERGEOMETRIC, CATEGORICAL, ORDERED_LOGIT, ORDERED_PROBIT, MULTISTATE, PICK),
)
