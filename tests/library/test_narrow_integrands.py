"""`integral` finds mass in a tiny part of its interval."""

import math

import pytest

import jagslite


def compute_integral(formula, lower, upper):
    text = f"model {{ F(x) <- {formula} area <- integral(F(x), {lower}, {upper}, 1.0E-8) }}"
    return jagslite.Model(text, chains=1).values("area")["area"].item()


@pytest.mark.parametrize(
    ("formula", "lower", "upper", "expected"),
    [
        ("exp(-x)", 0, 1e9, 1.0),
        ("exp(-x)", 1e9, 0, -1.0),
        ("pow(x, 3) * exp(-x)", 0, 1e7, 6.0),
        ("1 + 1.0E6 * exp(1.0E6 * (x - 1))", 0, 1, 2.0),
        ("step(x - 3.2) * step(3.2001 - x)", 0, 100, 1e-4),
        ("step(x - 7) * exp(-1.0E4 * abs(x - 7))", 0, 100, 1e-4),
        ("1 / sqrt(x)", 0, 4, 4.0),
        ("trunc(x)", 0, 30, 435.0),
        ("sin(x)", 0, math.pi, 2.0),
    ],
)
def test_integral_matches_the_closed_form(formula, lower, upper, expected):
    assert compute_integral(formula, lower, upper) == pytest.approx(expected, rel=1e-6)


PEAKS = [
    "dnorm(x, 37.3, 1.0E8)",
    "exp(-(x - 37.3) * (x - 37.3) * 1.0E8) * 1.0E4 / sqrt(3.141592653589793)",
    "5000 * exp(-1.0E4 * abs(x - 61))",
    "exp(-0.5 * pow((log(x + 1) - 2) * 1.0E5, 2)) * 1.0E5 / (x + 1) / sqrt(6.283185307179586)",
]


@pytest.mark.parametrize("formula", PEAKS)
def test_interior_peak_is_integrated(formula):
    assert compute_integral(f"0.01 + {formula}", 0, 100) == pytest.approx(2.0, rel=1e-6)


@pytest.mark.parametrize("formula", PEAKS)
def test_brief_input_reaches_a_differential_equation(formula):
    text = f"model {{ a[1:2] <- ode.solution(1, t[1:2], D(A, x), 0, 1.0E-6) D(A, x) <- {formula} }}"
    values = jagslite.Model(text, {"t": [1, 100]}, chains=1).values("a")["a"]
    assert values.ravel() == pytest.approx([1.0, 2.0], rel=1e-4)
