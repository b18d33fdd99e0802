import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats

from jagslite.ir import functions
from jagslite.ir.expr import reciprocal
from jagslite.library import ShapeError
from jagslite.library.registry import FUNCTION_GROUPS, RESERVED
from tests.library.cases import INTENSITIES, MATRIX
from tests.library.harness import GraphHarness, call_function

X, Y, P = np.array([-1.3, 0.4, 2.5]), np.array([0.7, 3.2, 1.5]), np.array([0.02, 0.4, 0.93])
WIDE = np.array([[1.0, 2, 3], [4, 5, 7]])
SQUARE = np.array([[0.1, 2, 1], [3, -1, 0.5], [1, 1, 4]])

SMOOTH = [
    ("expit", [0.3], 1 / (1 + np.exp(-0.3))),
    ("log1p", [0.3], np.log1p(0.3)),
    ("pmin", [[1.0, 4.0], [2.0, 3.0]], [1.0, 3.0]),
    ("pmax", [[1.0, 4.0], [2.0, 3.0]], [2.0, 4.0]),
    ("pow.scale", [2.0, -1.5], 2**-1.5),
    ("stick_breaking", [[0.2, 0.25]], [0.2, 0.2, 0.6]),
    ("triu", [[[1.0, 2.0], [3.0, 4.0]]], [[1.0, 2.0], [0.0, 4.0]]),
    ("tril", [[[1.0, 2.0], [3.0, 4.0]]], [[1.0, 0.0], [3.0, 4.0]]),
    ("chol", [[[4.0, 2.0], [2.0, 10.0]]], [[2.0, 1.0], [0.0, 3.0]]),
    ("diag", [[[1.0, 2.0], [3.0, 4.0]]], [1.0, 4.0]),
    ("diag", [[1.0, 2.0]], [[1.0, 0.0], [0.0, 2.0]]),
    ("subscript", [[[1.0, 2.0], [3.0, 4.0]], 2, 1], 3.0),
    ("+", [X, Y], X + Y),
    ("-", [X, Y], X - Y),
    ("-", [X], -X),
    ("*", [X, Y], X * Y),
    ("/", [X, Y], X / Y),
    ("^", [Y, X], Y**X),
    ("abs", [X], abs(X)),
    ("sqrt", [Y], np.sqrt(Y)),
    ("exp", [X], np.exp(X)),
    ("log", [Y], np.log(Y)),
    ("logit", [P], special.logit(P)),
    ("ilogit", [X], special.expit(X)),
    ("probit", [P], special.ndtri(P)),
    ("phi", [X], special.ndtr(X)),
    ("cloglog", [P], np.log(-np.log(1 - P))),
    ("icloglog", [X], 1 - np.exp(-np.exp(X))),
    ("loggam", [Y], special.gammaln(Y)),
    ("logfact", [Y], special.gammaln(Y + 1)),
    *[(name, [X], getattr(np, name)(X)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")],
    *[
        (name, [P], getattr(np, name)(P))
        for name in ("arcsin", "arccos", "arctan", "arcsinh", "arctanh")
    ],
    ("arccosh", [Y + 1], np.arccosh(Y + 1)),
    ("besselI", [Y, P, 0], special.iv(P, Y)),
    ("besselI", [Y, P, 1], special.ive(P, Y)),
    ("besselK", [Y, P, 0], special.kv(P, Y)),
    ("besselK", [Y, P, 1], special.kve(P, Y)),
    ("besselJ", [Y, P], special.jv(P, Y)),
    ("besselY", [Y, P], special.yv(P, Y)),
    ("ifelse", [[1, 0, -2], X, Y], [X[0], Y[1], X[2]]),
    ("sum", [WIDE, X, 2.0], WIDE.sum() + X.sum() + 2),
    ("prod", [X, Y], X.prod() * Y.prod()),
    ("max", [X, Y], 3.2),
    ("min", [X, 0.0], -1.3),
    ("mean", [WIDE], WIDE.mean()),
    ("sd", [X], X.std(ddof=1)),
    ("c", [WIDE, 9.0], [1, 4, 2, 5, 3, 7, 9]),
    ("sort", [Y], np.sort(Y)),
    ("rep", [X, 2], np.tile(X, 2)),
    ("rep", [X, [2, 0, 1]], X[[0, 0, 2]]),
    ("inprod", [WIDE, np.arange(6.0)], WIDE.T.ravel() @ np.arange(6)),
    ("interp.lin", [0.9, X, Y], np.interp(0.9, X, Y)),
    ("interp.lin", [3.0, X, Y], Y[-1]),
    ("t", [WIDE], WIDE.T),
    ("t", [X], X[None]),
    ("%*%", [WIDE, SQUARE], WIDE @ SQUARE),
    ("%*%", [WIDE, X], WIDE @ X),
    ("%*%", [X, SQUARE], X @ SQUARE),
    ("%*%", [X, Y], X @ Y),
    ("%*%", [X, Y[None]], np.outer(X, Y)),
    ("%*%", [2.0, 3.0], 6),
    ("inverse", [MATRIX], np.linalg.inv(MATRIX)),
    ("inverse", [4.0], 0.25),
    ("inverse.lu", [SQUARE], np.linalg.inv(SQUARE)),
    ("logdet", [MATRIX], np.log(np.linalg.det(MATRIX))),
    ("det", [SQUARE], np.linalg.det(SQUARE)),
    ("mexp", [SQUARE], linalg.expm(SQUARE)),
    ("mexp", [INTENSITIES * 40], linalg.expm(INTENSITIES * 40)),
]
DISCONTINUOUS = [
    ("<", [[1, 2, 3], 2], [1, 0, 0]),
    ("<=", [[1, 2, 3], 2], [1, 1, 0]),
    (">", [[1, 2, 3], 2], [0, 0, 1]),
    (">=", [[1, 2, 3], 2], [0, 1, 1]),
    ("==", [[0.3, 0.1 + 0.2], 0.3], [1, 0]),
    ("!=", [[1, 2], 2], [1, 0]),
    ("equals", [[0.3, 0.1 + 0.2, 0.31], 0.3], [1, 1, 0]),
    ("&&", [[0, 2, -1, 0], [0, 0.5, 0, 1]], [0, 1, 0, 0]),
    ("||", [[0, 2, -1, 0], [0, 0.5, 0, 1]], [0, 1, 1, 1]),
    ("!", [[0, 1, -0.5]], [1, 0, 0]),
    ("%%", [[7, -7, 7.5, 1], [3, 3, -2, 0]], [1, 2, -0.5, np.nan]),
    ("%/%", [[7, -7, 7.5, 1], [3, 3, -2, 0]], [2, -3, -4, np.nan]),
    ("round", [[2.5, -2.5, 0.4]], [3, -2, 0]),
    ("trunc", [[2.7, -2.7]], [2, -2]),
    ("floor", [[2.7, -2.7, 3]], [2, -3, 3]),
    ("ceiling", [[2.2, -2.7, 3]], [3, -2, 3]),
    ("step", [[-0.1, 0, 2]], [0, 1, 1]),
    ("dround", [[2.5, 0.125, 1250], [0, 2, -2]], [2, 0.12, 1200]),
    ("rank", [[3, 1, 3, 2]], [3, 1, 4, 2]),
    ("order", [[3, 1, 3, 2]], [2, 4, 1, 3]),
    ("rank.average", [[3, 1, 3, 2]], [3.5, 1, 3.5, 2]),
]


def parametrize_cases(rows):
    return pytest.mark.parametrize(
        ("name", "arguments", "expected"), rows, ids=[r[0] for r in rows]
    )


def test_case_tables_cover_every_function():
    names = {function.name for group in FUNCTION_GROUPS.values() for function in group}
    assert names & RESERVED <= {row[0] for row in SMOOTH + DISCONTINUOUS}


@parametrize_cases(SMOOTH)
def test_smooth_function_value_and_gradient_match_reference(name, arguments, expected):
    harness = GraphHarness()
    constant = harness.build_call(name, *arguments)
    assert constant.shape == (1, *np.shape(expected))
    np.testing.assert_allclose(constant.values[0], expected, rtol=1e-12)
    symbolic = harness.build_call(
        name,
        *(
            harness.make_symmetric_variable(x)
            if x is MATRIX
            else x
            if np.asarray(x).dtype == int
            else harness.make_variable(x)
            for x in arguments
        ),
    )
    np.testing.assert_allclose(harness.evaluate(symbolic)[0], expected, rtol=1e-12)
    harness.assert_gradient_matches(symbolic, 1e-5)


@parametrize_cases(DISCONTINUOUS)
def test_discontinuous_function_matches_reference(name, arguments, expected):
    harness = GraphHarness()
    np.testing.assert_array_equal(harness.build_call(name, *arguments).values[0], expected)
    np.testing.assert_array_equal(
        harness.evaluate(harness.build_call(name, *map(harness.make_variable, arguments)))[0],
        expected,
    )


@parametrize_cases(
    [
        ("phi", [-37.5], special.ndtr(-37.5)),
        ("phi", [-40], 0),
        ("probit", [[0, 1e-300, 0.5, 1]], special.ndtri([0, 1e-300, 0.5, 1])),
        ("icloglog", [-40], np.exp(-40)),
        ("cloglog", [[0, 1e-20, 1]], [-np.inf, np.log(1e-20), np.inf]),
        ("logit", [[0, 1]], [-np.inf, np.inf]),
        ("arcsinh", [-1e9], np.arcsinh(-1e9)),
        ("^", [[0, -2, 0], [0, 3, 2.5]], [1, -8, 0]),
        ("logfact", [[0, 5, 2000]], special.gammaln([1, 6, 2001])),
    ]
)
def test_function_is_accurate_at_extreme_arguments(name, arguments, expected):
    np.testing.assert_allclose(call_function(name, *arguments), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("/", [1, 0]),
        ("^", [0, -1]),
        ("^", [0, -3]),
        ("^", [-2, 0.3]),
        *[
            (name, [-1])
            for name in (
                "log",
                "sqrt",
                "logit",
                "probit",
                "cloglog",
                "loggam",
                "logfact",
                "arccosh",
            )
        ],
        *[(name, [2]) for name in ("logit", "probit", "cloglog", "arcsin", "arccos", "arctanh")],
        ("besselJ", [-1, 1]),
        ("inverse", [SQUARE]),
        ("logdet", [-MATRIX]),
        ("inverse.lu", [np.arange(1, 10).reshape(3, 3) / 10]),
        ("interp.lin", [1, Y, X]),
        ("sort", [[1, np.nan]]),
        ("max", [[1, np.nan, 2]]),
    ],
)
def test_argument_outside_domain_gives_nan(name, arguments):
    assert np.isnan(call_function(name, *arguments)).all()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("%*%", [WIDE, WIDE]),
        ("%*%", [X, [1, 2]]),
        ("inprod", [X, [1, 2]]),
        ("inverse", [WIDE]),
        ("sd", [1]),
        ("max", [[]]),
        ("rep", [X, [1, 2]]),
        ("rep", [X, -1]),
        ("interp.lin", [1, X, [1, 2]]),
        ("t", [np.ones((2, 2, 2))]),
    ],
)
def test_invalid_shape_raises_shape_error(name, arguments):
    with pytest.raises(ShapeError, match=name.replace("*", r"\*")):
        call_function(name, *arguments)


def test_equivalent_expressions_build_same_node():
    harness = GraphHarness()
    x = harness.make_variable(0.3)
    for actual, expected in (
        (harness.build_call("/", 1, 1 + functions.exp(-x)), functions.ilogit(x)),
        (harness.build_call("/", functions.exp(x), functions.exp(x) + 1), functions.ilogit(x)),
        (harness.build_call("^", x, 2), functions.square(x)),
        (harness.build_call("^", x, -2), reciprocal(functions.square(x))),
        (harness.build_call("^", x, 0.5), functions.sqrt(x)),
        (
            harness.build_call("^", 10, x),
            functions.exp(x * functions.log(harness.make_constant(10))),
        ),
    ):
        assert actual.refs == expected.refs
    for denominator, expected in (
        (2 + functions.exp(x), 2 + np.exp(0.3)),
        (1 - functions.exp(x), 1 - np.exp(0.3)),
    ):
        assert harness.evaluate(harness.build_call("/", 3, denominator)) == pytest.approx(
            [3 / expected]
        )


def test_integer_results_are_exact():
    harness = GraphHarness()
    k = harness.make_variable(np.arange(1, 16), is_integer=True)
    np.testing.assert_array_equal(
        harness.evaluate(harness.build_call("^", 10, k))[0], 10.0 ** np.arange(1, 16)
    )
    assert harness.evaluate(harness.build_call("mean", k)) == [8]
    for name, other_arguments in (("abs", []), ("%%", [3]), ("sort", []), ("rank", [])):
        assert harness.dag.are_integer(harness.build_call(name, k, *other_arguments).refs).all()


@pytest.mark.parametrize(
    ("link", "x", "y", "expected"),
    [
        ("phi", -50, 1, stats.norm.logcdf(-50)),
        ("phi", 50, 0, stats.norm.logcdf(-50)),
        ("icloglog", -800, 1, -800),
        ("icloglog", 5, 0, -np.exp(5)),
        ("ilogit", 800, 0, -800),
    ],
)
def test_link_log_likelihood_is_accurate_in_tails(link, x, y, expected):
    harness = GraphHarness()
    term = harness.make_distribution(
        "dbern", [harness.build_call(link, harness.make_variable(x))]
    ).log_density(harness.make_constant(y))
    assert harness.evaluate(term) == pytest.approx([expected], rel=1e-12)
    harness.assert_gradient_matches(term)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(-5, 5), min_size=2, max_size=60))
def test_sort_order_and_rank_match_numpy(values):
    np.testing.assert_array_equal(call_function("sort", values), sorted(values))
    np.testing.assert_array_equal(
        call_function("order", values), np.argsort(values, kind="stable") + 1
    )
    np.testing.assert_array_equal(call_function("rank.average", values), stats.rankdata(values))


def test_common_distributions_do_not_load_scipy():
    script = """
import sys
import numpy as np
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.expr import Expr
from jagslite.codegen.program import evaluate
from jagslite.ir.refs import encode_constants
from jagslite.library import Distribution, find_distribution, logdet
from jagslite.library.scipy_kernels import _bind_fortran_symbols
one = Expr(ExpressionGraph(), encode_constants(np.ones(1)))
for name, count in (("dnorm", 2), ("dt", 3), ("dgamma", 2)):
    lower = None if name == "dgamma" else one
    distribution = Distribution(find_distribution(name), [one] * count, lower)
    assert np.isfinite(evaluate(distribution.log_density(distribution.build_support_point())))
matrix = Expr(one.dag, one.dag.add_variables(9).reshape(1, 3, 3))
logdet(matrix)
assert "scipy.special" not in sys.modules
assert _bind_fortran_symbols.cache_info().misses == 0  # Numba may import scipy.linalg itself
"""
    subprocess.run([sys.executable, "-c", script], check=True)
