"""A tiny unknown shape, whose children round to a bound and are updated by another kernel."""

import numpy as np
import pytest

from jagslite.planner.rules import coordinate_slice, rounded_values
from tests.reference_posterior import Case, assert_posterior_differs, assert_posterior_matches

# The mean of v[1] given the shape a, and so the likelihood, is known in each case.
CHILDREN = {
    "beta": ("v[1] ~ dbeta(1, a)", lambda a: 1 / (1 + a)),
    "two_bounds": ("v[1] ~ dbeta(a, 2 * a)", lambda a: np.full_like(a, 1 / 3)),
    "dirichlet": ("v ~ ddirch(c(a, 1, a))", lambda a: a / (1 + 2 * a)),
    "last_component": ("v ~ ddirch(c(1, a, a))", lambda a: 1 / (1 + 2 * a)),
}


def define_shape_case(name, samplers, **plan):
    text, compute_mean = CHILDREN[name]

    def reference(rng):
        a = rng.exponential(0.05, 100_000)
        return np.log(0.1 + 0.8 * compute_mean(a)), {"log_a": np.log(a)}

    text = f"a ~ dexp(20) log_a <- log(a) {text} y ~ dbern(0.1 + 0.8 * v[1])"
    return Case(reference, text, {"y": 1}, plan, {"samplers": samplers}, draws=25_000)


@pytest.mark.parametrize("name", CHILDREN)
def test_separate_slice_updates_match_the_reference(name):
    assert_posterior_matches(define_shape_case(name, "gibbs", a="slice", v="slice"))


def summed_shapes(rng):
    j = rng.integers(3, size=(100_000, 4))
    likelihoods = 0.1 + 0.8 / (1 + np.array([0.002, 0.02, 0.2])[j])
    return np.log(likelihoods).sum(axis=1), {"j": j + 1.0}


SUMMED_SHAPES = Case(
    summed_shapes,
    """for (k in 1:4) { j[k] ~ dcat(c(1, 1, 1)) v[k] ~ dbeta(1, a[j[k]])
      y[k] ~ dbern(0.1 + 0.8 * v[k]) }""",
    {"y": np.ones(4), "a": [0.002, 0.02, 0.2]},
    {"j": "summed out", "v": "NUTS"},
)


def test_summed_out_shapes_match_the_reference():
    assert_posterior_matches(SUMMED_SHAPES)


def test_shapes_that_are_drawn_from_rounded_values_are_detected(monkeypatch):
    monkeypatch.setattr(rounded_values, "find_exact_logs", lambda _: ())
    assert_posterior_differs(SUMMED_SHAPES)


@pytest.mark.parametrize(
    ("function_name", "replacement"),
    [("add_rounded_mass", lambda state, _: state.terms), ("build_distance_draws", lambda *_: [])],
)
def test_missing_correction_is_detected(monkeypatch, function_name, replacement):
    monkeypatch.setattr(coordinate_slice, function_name, replacement)
    assert_posterior_differs(define_shape_case("two_bounds", "gibbs"))


@pytest.mark.parametrize("samplers", ["gibbs", {"a": "slice", "v": "conjugate"}], ids=str)
def test_exact_draws_are_corrected_once_in_either_order(samplers):
    def reference(rng):
        a = rng.exponential(0.05, 100_000)
        return -np.log1p(a), {"log_a": np.log(a)}

    text = "a ~ dexp(20) log_a <- log(a) v ~ dbeta(1, a) y ~ dbern(v)"
    plan = {"a": "slice", "v": "conjugate beta"}
    assert_posterior_matches(Case(reference, text, {"y": 1}, plan, {"samplers": samplers}))


def test_enumerated_shape_matches_the_reference():
    def reference(rng):
        j = rng.integers(3, size=100_000)
        return np.log(0.1 + 0.8 / (1 + np.array([0.002, 0.02, 0.2])[j])), {"j": j + 1.0}

    text = "j ~ dcat(c(1, 1, 1)) v ~ dbeta(1, 0.0002 * pow(10, j)) y ~ dbern(0.1 + 0.8 * v)"
    plan = {"j": "enumeration", "v": "slice"}
    assert_posterior_matches(Case(reference, text, {"y": 1}, plan, {"samplers": "gibbs"}))


@pytest.mark.parametrize("samplers", [{"v": "nuts"}, {"a": "nuts"}], ids=str)
def test_separate_block_updates_match_the_reference(samplers):
    assert_posterior_matches(define_shape_case("two_bounds", samplers))
