"""The incomplete beta function near 0 and 1, where a short continued fraction is used."""

import numpy as np
import pytest
from scipy import special

from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.library import tails


@pytest.mark.parametrize("upper", [False, True])
def test_beta_tail_near_its_limits_matches_scipy(upper):
    rng, dag = np.random.default_rng(0), ExpressionGraph()
    a, b = 10 ** rng.uniform(-2, 2, (2, 4000))
    log_odds = rng.uniform(3, 12, 4000) * rng.choice([-1, 1], 4000)
    x = Expr(dag, dag.add_variables(4000))
    actual = np.exp(evaluate(tails.LOGIT_BETA.tail(x, upper, a, b), x, log_odds))
    expected = special.betainc(
        *((b, a) if upper else (a, b)), special.expit(log_odds * (-1) ** upper)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-280)
