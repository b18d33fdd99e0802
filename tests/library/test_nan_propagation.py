"""No comparison, selection or ordering turns an undefined value into a number."""

import math

import numpy as np
import pytest

from tests.library.harness import GraphHarness

NAN = math.nan
BINARY_FUNCTIONS = ["<", "<=", ">", ">=", "==", "!=", "equals", "&&", "||", "max", "min", "%%"]
UNARY_FUNCTIONS = ["step", "!", "abs", "round", "trunc", "floor", "ceiling", "ilogit", "phi"]
CALLS = [
    *((name, [NAN]) for name in UNARY_FUNCTIONS),
    *((name, [NAN, other]) for name in BINARY_FUNCTIONS for other in (0.0, 1.0)),
    *((name, [other, NAN]) for name in BINARY_FUNCTIONS for other in (0.0, 1.0)),
    *((name, [[2.0, NAN, 1.0]]) for name in ("sort", "rank", "order", "rank.average", "max")),
    ("^", [1.0, NAN]),
    ("ifelse", [NAN, 1.0, 2.0]),
    ("dinterval", [NAN, [0.0, 1.0]]),
    ("dinterval", [0.5, [0.0, NAN]]),
    ("dround", [NAN, 1.0]),
    ("interp.lin", [NAN, [0.0, 1.0], [3.0, 3.0]]),
    ("dgamma", [NAN, 1.0, 1.0]),
    ("logdensity.pois", [NAN, 1.0]),
    ("pbern", [NAN, 0.5]),
    ("qbern", [NAN, 0.5]),
]


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_function_of_nan_is_nan(name, arguments, is_symbolic):
    harness = GraphHarness()
    if is_symbolic:  # NaN arises at run time, as the square root of a negative variable
        arguments = [
            harness.build_call("sqrt", harness.make_variable(np.nan_to_num(np.square(x), nan=-1.0)))
            for x in arguments
        ]
    assert np.isnan(harness.evaluate(harness.build_call(name, *arguments))).all()


def test_unselected_branch_of_ifelse_may_be_undefined():
    harness = GraphHarness()
    x = harness.make_variable(-1.0)
    result = harness.build_call(
        "ifelse", harness.build_call(">", x, 0.0), harness.build_call("log", x), x * x
    )
    assert harness.evaluate(result)[0] == 1.0
    harness.assert_gradient_matches(result)


def test_normal_mixture_with_undefined_component_has_no_density():
    harness = GraphHarness()
    means = harness.build_call("log", harness.make_variable([-1.0, 2.0]))
    density = harness.make_distribution("dnormmix", [means, [1.0, 1.0], [0.5, 0.5]]).log_density(
        harness.make_constant(0.0)
    )
    assert not harness.evaluate(density)[0] > -math.inf
