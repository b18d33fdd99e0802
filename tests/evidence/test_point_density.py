"""`Model.compute_log_density` against SciPy."""

import numpy as np
import pytest
from scipy import stats

import jagslite

Y = np.array([0.3, -1.2, 2.0])
NORMAL = """m ~ dnorm(1, 0.25) s ~ dunif(0, 5) alias <- m
for (i in 1:3) { y[i] ~ dnorm(m, 1 / s^2) } new ~ dnorm(m, 1)"""


def build_model(text, **data):
    return jagslite.Model(f"model {{ {text} }}", data, chains=1, seed=1)


def compute_normal_density(m, s):
    log_likelihood = sum(stats.norm.logpdf(y, m, s) for y in Y)
    return stats.norm.logpdf(m, 1, 2) - np.log(5) + log_likelihood


def test_density_has_every_constant():
    actual = build_model(NORMAL, y=Y).compute_log_density({"m": 0.5, "s": 2, "alias": 7})
    assert actual == pytest.approx(compute_normal_density(0.5, 2))


def test_prediction_counts_only_if_it_has_a_value():
    actual = build_model(NORMAL, y=Y).compute_log_density({"m": 0.5, "s": 2, "new": 1})
    assert actual == pytest.approx(compute_normal_density(0.5, 2) + stats.norm.logpdf(0.5))


def test_leading_axes_give_one_result_for_each_point():
    m = np.random.default_rng(1).normal(size=(2, 5))
    actual = build_model(NORMAL, y=Y).compute_log_density({"m": m, "s": 2})
    np.testing.assert_allclose(actual, compute_normal_density(m, 2))


def test_censored_node_is_integrated_out_unless_it_has_a_value():
    model = build_model("r ~ dexp(1) t ~ dexp(r) d ~ dinterval(t, 1.5)", d=1)
    assert model.compute_log_density({"r": 2}) == pytest.approx(-2 - 3)
    assert model.compute_log_density({"r": 2, "t": 4}) == pytest.approx(-2 + np.log(2) - 8)
    assert model.compute_log_density({"r": 2, "t": 1}) == -np.inf


def test_density_is_zero_outside_the_support():
    model = build_model("p ~ ddirch(c(1, 2)) k ~ dcat(p) s ~ dexp(1) y ~ dnorm(k, s)", y=1)
    valid = {"p": [0.4, 0.6], "k": 2, "s": 1}
    expected = np.log(2 * 0.6 * 0.6) - 1 + stats.norm.logpdf(1)
    assert model.compute_log_density(valid) == pytest.approx(expected)
    for change in {"p": [0.4, 0.7]}, {"k": 1.5}, {"k": 3e9}, {"s": -1}:
        assert model.compute_log_density(valid | change) == -np.inf


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"m": 1}, "no value for `s`"),
        ({"m": 1, "s": 1, "sd": 1}, "no such node"),
        ({"m": 1, "s": "a"}, "not numeric"),
        ({"m": 1, "s": 1, "y": [1, 2]}, "`y` is a vector of length 3"),
        ({"m": [1, 2], "s": [1, 2, 3]}, "different leading axes"),
        ([1, 2], "must map names"),
    ],
)
def test_invalid_values_raise(values, message):
    with pytest.raises(jagslite.UsageError, match=message):
        build_model(NORMAL, y=Y).compute_log_density(values)
