import numpy as np
import pytest
from scipy import special

from jagslite.codegen.program import evaluate
from jagslite.ir import functions
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph

RNG = np.random.default_rng(0)
BOUNDARY_VALUES = [
    0,
    5e-324,
    2.2250738585072014e-308,
    1,
    709.78,
    709.79,
    745.1,
    745.2,
    1e308,
    np.inf,
    np.nan,
]
MAGNITUDES = [
    BOUNDARY_VALUES,
    10 ** RNG.uniform(-323, 308, 9000),
    RNG.uniform(0, 750, 9000),
    3 * RNG.random(9000),
]
POINTS = np.outer([1, -1], np.concatenate([*MAGNITUDES, 1 + RNG.normal(0, 1e-9, 99)])).ravel()


@pytest.mark.parametrize(
    ("compiled", "reference"),
    [
        (functions.exp, np.exp),
        (functions.log_primitive, np.log),
        (
            functions.softplus,
            lambda x: np.logaddexp(0, x),
        ),
        (functions.ilogit, lambda x: np.where(x < -40, np.exp(x), special.expit(x))),
    ],
    ids=["exp", "log", "softplus", "ilogit"],
)
def test_function_is_accurate_to_three_ulps(compiled, reference):
    dag = ExpressionGraph()
    x = Expr(dag, dag.add_variables(len(POINTS)))
    with np.errstate(all="ignore"):
        expected = reference(POINTS)
    actual = evaluate(compiled(x), x, POINTS)
    np.testing.assert_allclose(actual, expected, rtol=7e-16, atol=5e-324)
    # Constants are folded one at a time, and must agree with the vectorised loop to the last bit.
    np.testing.assert_array_equal(compiled(x.wrap_operand(POINTS)).values, actual)
