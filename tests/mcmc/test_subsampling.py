"""Subsampled regressions, with so few rows that the Taylor remainders affect the posterior."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, special, stats

import jagslite
from jagslite.ir.functions import exp
from jagslite.ir.operation import OPERATIONS
from jagslite.mcmc import control_variate, subsampling
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_return_value,
)

ROW_COUNT = 240
_rng = np.random.default_rng(3)
X = _rng.normal(size=ROW_COUNT)
BINARY, COUNTS = (
    (_rng.random(ROW_COUNT) < special.expit(X - 1)) * 1,
    _rng.poisson(np.exp(0.4 * X - 1)),
)
PRIORS = "a ~ dnorm(0, 0.1) b ~ dlogis(0.5, 2)"
PLAN = {"a": "subsampling", "b": "subsampling"}


def build_regression(likelihood, priors=PRIORS):
    return f"for (i in 1:length(y)) {{ y[i] ~ {likelihood} }} {priors}"


def draw_importance_sample(rng, log_likelihood):
    """Return log weights and draws from a t distribution around the mode."""

    def compute_log_posterior(theta):
        a, b = np.reshape(theta, (-1, 2)).T
        prior = -0.05 * a**2 + stats.logistic.logpdf(b, 0.5, 0.5)
        return prior + log_likelihood(a[:, None] + b[:, None] * X).sum(axis=1)

    mode = optimize.minimize(lambda theta: -compute_log_posterior(theta)[0], np.zeros(2))
    proposal = stats.multivariate_t(mode.x, mode.hess_inv, df=10)
    theta = proposal.rvs(REFERENCE_DRAW_COUNT // 2, rng)
    log_densities = np.concatenate([compute_log_posterior(part) for part in np.split(theta, 100)])
    return log_densities - proposal.logpdf(theta), {"a": theta[:, 0], "b": theta[:, 1]}


@define_case(build_regression("dbern(ilogit(a + b * x[i]))"), PLAN, draws=60_000, x=X, y=BINARY)
def logit(rng):
    return draw_importance_sample(rng, lambda eta: special.log_expit((2 * BINARY - 1) * eta))


@define_case(build_regression("dbern(phi(a + b * x[i]))"), PLAN, draws=60_000, x=X, y=BINARY)
def probit(rng):
    return draw_importance_sample(rng, lambda eta: special.log_ndtr((2 * BINARY - 1) * eta))


@define_case(build_regression("dpois(exp(a + b * x[i]))"), PLAN, draws=60_000, x=X, y=COUNTS)
def log(rng):
    return draw_importance_sample(rng, lambda eta: COUNTS * eta - np.exp(eta))


@pytest.fixture(params=[np.inf, 1.0, 0.0], ids=["thinned", "either", "all rows"])
def max_remainder(request, monkeypatch):
    monkeypatch.setattr(control_variate, "_MAX_FULL_PASS_FRACTION", 1.0)
    patch_return_value(
        monkeypatch,
        control_variate,
        "_fit_control_variate",
        lambda variate: variate._replace(max_remainder=request.param),
    )


@pytest.mark.parametrize("case", [logit, probit, log])
def test_posterior_matches_reference(case, max_remainder):
    assert_posterior_matches(case)


def clear_weights(variate):
    variate.rows[:, subsampling.WEIGHT] = 0
    return variate


@pytest.mark.parametrize("case", [logit, probit, log])
def test_omitted_remainders_are_detected(case, max_remainder, monkeypatch):
    patch_return_value(monkeypatch, control_variate, "_fit_control_variate", clear_weights)
    assert_posterior_differs(case)


def test_too_low_remainder_bound_is_detected(monkeypatch):
    for code in control_variate.THIRD_DERIVATIVE_BOUNDS:
        monkeypatch.setitem(
            control_variate.THIRD_DERIVATIVE_BOUNDS, code, lambda eta, radius: 1e-4 + 0 * eta
        )
    assert_posterior_differs(logit)


@pytest.mark.parametrize("code", control_variate.THIRD_DERIVATIVE_BOUNDS)
@pytest.mark.parametrize("radius", [0.02, 0.5, 4.0])
def test_third_derivative_bounds_hold(code, radius):
    eta, h = np.linspace(-12, 12, 481), 0.01
    points = eta[:, None] + (radius - 1.5 * h) * np.linspace(-1, 1, 41)
    values = OPERATIONS[code].apply(points[:, :, None] + h * np.array([-1.5, -0.5, 0.5, 1.5]))
    third = np.abs(np.diff(values, 3)).max(axis=(1, 2)) / h**3
    assert (
        third
        <= control_variate.THIRD_DERIVATIVE_BOUNDS[code](eta, np.full(len(eta), radius)) + 1e-6
    ).all()


def test_prior_bound_in_the_tail_is_respected():
    text = build_regression("dbern(ilogit(a + b * x[i]))", "a ~ dnorm(0, 0.1) b ~ dunif(0, 1.6)")
    model = replace(logit, text=text).build_model()
    assert model.plan["b"] == "subsampling"
    assert 1.58 < model.sample(20_000, "b")["b"].max() <= 1.6


@pytest.mark.parametrize(
    ("prior", "is_subsampled"), [("dnorm(0, 0.2)", True), ("dt(0, 0.2, 7)", False)]
)
def test_distant_start_converges_in_direction_identified_only_by_prior(prior, is_subsampled):
    priors = f"a ~ {prior} b ~ {prior} c ~ {prior}"
    text = f"model {{ {build_regression('dbern(ilogit(a + c + b * x[i]))', priors)} }}"
    model = jagslite.Model(text, logit.data, {"a": 30, "c": -31}, seed=1)
    assert (model.plan["a"] == "subsampling") == is_subsampled
    model.update(1000)
    assert np.abs(model.sample(1000, "a")["a"].mean(axis=1)).max() < 1.5


@pytest.mark.parametrize(
    ("likelihood", "priors", "y"),
    [
        ("dbern(ilogit(a + b * x[i]))", PRIORS, BINARY[:100]),
        ("dbern(ilogit(a + b * x[i]))", PRIORS, X > 0),  # separated
        ("dbern(ilogit(a + b * x[i]))", PRIORS, np.arange(ROW_COUNT) == 7),
        ("dbern(ilogit(a + b * x[i]))", "a ~ dnorm(0, 1) b ~ dunif(0, 1)", BINARY),
        ("dbern(ilogit(a + b * x[i]))", "a ~ dnorm(0, 1) b ~ dpois(1)", BINARY),
        ("dbern(ilogit(a + b * x[i]))", "a ~ dnorm(0, 1) b ~ dt(0, 1.0E4, 1)", COUNTS > 0),
        ("dbern(ilogit(a * (b + x[i])))", PRIORS, BINARY),
        ("dbern(ilogit(a + exp(b) * x[i]))", PRIORS, BINARY),
        ("dbern(0.9 * ilogit(a + b * x[i]))", PRIORS, BINARY),
        ("dbern(icloglog(a + b * x[i]))", PRIORS, BINARY),
    ],
)
def test_unsuitable_regressions_are_not_subsampled(likelihood, priors, y):
    text = f"model {{ {build_regression(likelihood, priors)} }}"
    assert jagslite.Model(text, {"x": X, "y": y * 1}, chains=1).plan["a"] != "subsampling"


@pytest.mark.parametrize(
    ("origin", "scale", "degree", "is_accepted"),
    [(1.7e9, 1e7, 1, True), (1.7e9, 1e3, 1, False), (2000, 20, 2, True), (2000, 5, 3, False)],
)
def test_ill_conditioned_design_is_expanded_accurately_or_rejected(
    origin, scale, degree, is_accepted
):
    rng = np.random.default_rng(1)
    z = rng.normal(size=5000)
    y = rng.poisson(np.exp(1 + 0.3 * z))
    design, basis = (np.vander(x, degree + 1) for x in (origin + scale * z, z))
    rows = control_variate.GlmRows.allocate(exp, *design.shape)
    rows.weight[:], rows.offset[:], rows.design[:] = -1.0, 0.0, design
    bounds = np.full(degree + 1, np.inf)
    with np.errstate(all="ignore"):
        variate = control_variate._fit_control_variate(
            rows, lambda theta: (y @ design @ theta, y @ design), -bounds, bounds
        )
    assert (variate is not None) == is_accepted
    if is_accepted:
        means = np.exp(design @ variate.center)
        score = (y - means) @ basis
        assert score @ np.linalg.solve((basis.T * means) @ basis, score) < 0.01
        np.testing.assert_allclose(-2 * variate.half_hessian, np.eye(degree + 1), atol=1e-3)


def test_regression_with_many_coefficients_is_subsampled():
    """In many dimensions, the t proposal falls faster than a normal between 0 and its bulk."""
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(21_000, 45)), "y": rng.integers(2, size=21_000)}
    priors = "for (j in 1:45) { b[j] ~ dnorm(0, 1) }"
    text = build_regression("dbern(ilogit(inprod(X[i, ], b)))", priors)
    assert jagslite.Model(f"model {{ {text} }}", data, chains=1).plan["b"] == "subsampling"


def define_rare_category(event_count):
    """Return a case with 12,000 rows, of which a category of 150 has `event_count` events."""
    rng = np.random.default_rng(0)
    x, is_rare = rng.normal(0, 0.3, 12_000), np.arange(12_000) < 150
    y = np.where(is_rare, np.arange(12_000) < event_count, rng.random(12_000) < 0.1) * 1

    def rare_category(rng):
        """Under flat priors, each group's log odds has its own posterior, on a grid."""
        grid, log_odds = np.linspace(-6, 0, 1501), []
        for rows in (~is_rare, is_rare):
            logs = [special.log_expit((2 * y[rows] - 1) * (g + x[rows])).sum() for g in grid]
            log_odds.append(rng.choice(grid, REFERENCE_DRAW_COUNT, p=special.softmax(logs)))
        return 0.0, {"a": log_odds[0], "b": log_odds[1] - log_odds[0]}

    priors = "a ~ dnorm(0, 1e-6) b ~ dnorm(0, 1e-6)"
    text = build_regression("dbern(ilogit(x[i] + a + b * rare[i]))", priors)
    return define_case(text, PLAN, draws=20_000, x=x, rare=1 * is_rare, y=y)(rare_category)


RARE_CATEGORY = define_rare_category(14)


def test_rare_category_is_subsampled_if_its_measured_remainders_are_small(monkeypatch):
    monkeypatch.setattr(control_variate, "_MAX_FULL_PASS_FRACTION", 0.0)  # no bound suffices
    assert_posterior_matches(RARE_CATEGORY)
    assert define_rare_category(3).build_model().plan["b"] == "NUTS"
    monkeypatch.setattr(control_variate, "_MIN_MEASURED_ROW_COUNT", np.inf)
    assert RARE_CATEGORY.build_model().plan["b"] == "NUTS"


def test_omitted_remainders_of_a_rare_category_are_detected(monkeypatch):
    patch_return_value(monkeypatch, control_variate, "_fit_control_variate", clear_weights)
    assert_posterior_differs(RARE_CATEGORY)


def test_chain_leaves_a_start_in_the_exponential_tail_of_a_rare_category(monkeypatch):
    patch_return_value(
        monkeypatch,
        control_variate,
        "_fit_control_variate",
        lambda variate: variate._replace(degrees_of_freedom=220.0),  # as for 50 coefficients
    )
    text, inits = f"model {{ {RARE_CATEGORY.text} }}", {"a": -2.2, "b": -3.0}
    model = jagslite.Model(text, RARE_CATEGORY.data, inits, chains=4, seed=1, cores=1)
    assert model.plan["b"] == "subsampling"
    assert model.sample(20, "b", check=False)["b"].min() > -2
