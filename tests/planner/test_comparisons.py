"""Comparisons that are constraints or cause only a kink leave NUTS its gradient."""

import numpy as np
import pytest

import jagslite
from jagslite.planner.rules import comparisons
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    define_case,
    patch_return_value,
)

SIZE = 14
X = np.linspace(-2, 2, SIZE)
Y = np.abs(X) + np.random.default_rng(0).normal(size=SIZE)


def define_regression(predictor, compute_predictor, extra="", is_feasible=None):
    text = f"""a ~ dnorm(0, 1) b ~ dnorm(0, 1) {extra}
      for (i in 1:14) {{ u[i] ~ dlogis(0, 4) y[i] ~ dnorm(u[i] + {predictor}, 0.5) }}"""
    data = {"y": Y} | ({"x": X} if "x[" in text else {})
    data |= {name: value for name, value in (("one", 1), ("zero", 0)) if name in extra}

    @define_case(text, {"a": "NUTS", "b": "NUTS"}, **data)
    def regression(rng):
        a, b = rng.normal(size=(2, REFERENCE_DRAW_COUNT, 1))
        means = rng.logistic(0, 0.25, (len(a), SIZE)) + compute_predictor(a, b)
        log_weights = compute_normal_log_density(Y, means, 0.5)
        return log_weights + (np.log(is_feasible(a, b)[:, 0]) if extra else 0), {"a": a, "b": b}

    return regression


KINKS = {
    "b * (x[i] - a) * step(x[i] - a)": lambda a, b: b * np.maximum(X - a, 0),
    "ifelse(x[i] < a, b * (x[i] - a), x[i] - a)": lambda a, b: np.where(a > X, b, 1) * (X - a),
    "ifelse(a + b * x[i] > 1, 1, a + b * x[i])": lambda a, b: np.minimum(a + b * X, 1),
}
CONSTRAINTS = {
    "one ~ dbern(step(b - a))": lambda a, b: b >= a,
    "zero ~ dbern(step(a - 0.5))": lambda a, b: a < 0.5,
    "one ~ dbern(b > a && a > 0)": lambda a, b: (b > a) & (a > 0),
    "zero ~ dbern(b > 0 || a > 2 * b + 1)": lambda a, b: (b <= 0) & (a <= 2 * b + 1),
    "one ~ dbern(ifelse(a <= b, 1, 0) * (!(b > 1)))": lambda a, b: (a <= b) & (b <= 1),
}


def define_constrained(constraint):
    arguments = "a + b * x[i]", lambda a, b: a + b * X
    return define_regression(*arguments, constraint, CONSTRAINTS[constraint])


@pytest.mark.parametrize("predictor", KINKS)
def test_kink_gets_nuts_and_matches_reference(predictor):
    assert_posterior_matches(define_regression(predictor, KINKS[predictor]))


def test_reversed_comparison_is_detected(monkeypatch):
    for code, compare in comparisons._KINK_COMPARISONS.items():
        monkeypatch.setitem(comparisons._KINK_COMPARISONS, code, lambda a, b, f=compare: f(b, a))
    assert_posterior_differs(define_regression(*next(iter(KINKS.items()))))


@pytest.mark.parametrize(
    "predictor",
    ["b * step(x[i] - a)", "b * (x[i] - a + 0.01) * step(x[i] - a)", "b * round(a + x[i])"],
)
def test_jump_keeps_its_node_from_nuts(predictor):
    plan = define_regression(predictor, None).build_model().plan
    assert (plan["a"], plan["b"]) == ("slice", "NUTS")


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_constraint_gets_nuts_and_matches_reference(constraint):
    assert_posterior_matches(define_constrained(constraint))


def test_reversed_constraint_is_detected(monkeypatch):
    patch_return_value(monkeypatch, comparisons, "Expr", lambda slacks: -slacks)
    assert_posterior_differs(define_constrained("one ~ dbern(step(b - a))"))


def test_disjunction_is_no_constraint():
    extra = "one ~ dbern(a > 1 || b > 1)"
    case = define_regression("a + b * x[i]", None, extra)
    assert case.build_model().plan["a"] == "slice"


@pytest.mark.parametrize("seed", range(4))
def test_log_binomial_regression_starts_near_its_posterior(seed):
    """The slope alone can also make every probability valid, but only at an absurd value."""
    rng = np.random.default_rng(seed)
    x, groups = rng.uniform(0, 4, 1000), rng.integers(30, size=1000)
    y = rng.random(1000) < np.exp(-2 + 0.2 * x + rng.normal(0, 0.2, 30)[groups])
    text = """model { a ~ dnorm(0, 0.01) b ~ dnorm(0, 0.01) s ~ dunif(0, 5)
      for (j in 1:30) { u[j] ~ dnorm(0, 1 / s^2) }
      for (i in 1:1000) { y[i] ~ dbern(exp(a + b * x[i] + u[g[i]])) } }"""
    data = {"x": x, "g": groups + 1, "y": y}
    model = jagslite.Model(text, data, seed=seed)
    model.update(200)
    fit = model.sample(200, ["b"], check=False)
    assert np.abs(fit["b"].mean(axis=1) - 0.2).max() < 0.25  # five posterior standard deviations
