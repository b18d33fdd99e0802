"""Long batches of sums with indexed operands, which use gathers and partial columns."""

import numpy as np
import pytest

from jagslite.codegen import interpreter
from jagslite.codegen.program import Program, evaluate, evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import exp


def build_indices(rng, row_count):
    """Return random indices below 60, with constant and with consecutive runs among them."""
    indices = rng.integers(60, size=row_count)
    for start in rng.integers(row_count - 30, size=4):
        length = rng.integers(3, 30)
        indices[start : start + length] = rng.integers(2) * np.arange(length) + rng.integers(30)
    return indices


@pytest.mark.parametrize("seed", range(12))
def test_value_and_gradient_match_numpy(seed):
    rng, dag = np.random.default_rng(seed), ExpressionGraph()
    row_count, values = rng.integers(200, 900), rng.normal(0, 0.3, 60)
    first, second = build_indices(rng, row_count), build_indices(rng, row_count)
    group, covariate = np.sort(rng.integers(4, size=row_count)), rng.normal(size=row_count)
    x = Expr(dag, dag.add_variables(60))
    rows = exp(x[first] + x[second] + x[group] * covariate)
    expected = np.exp(values[first] + values[second] + values[group] * covariate)
    np.testing.assert_allclose(evaluate(rows, x, values), expected, rtol=1e-13)
    parts = (first, expected), (second, expected), (group, expected * covariate)
    gradient = sum(np.bincount(indices, weights, 60) for indices, weights in parts)
    np.testing.assert_allclose(evaluate_gradient(rows.sum(), x, values), gradient, atol=1e-10)


def test_random_indices_are_gathered():
    dag = ExpressionGraph()
    x = Expr(dag, dag.add_variables(60))
    indices = np.random.default_rng(0).integers(60, size=300)
    body = Program(x[indices], x.refs).linked.body.tolist()
    start = body.index(interpreter.GATHER)
    assert body[start + 1] == 300
    assert body[start + 3 : start + 303] == indices.tolist()
