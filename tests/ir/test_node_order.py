"""Sorting like operations by formula shortens a program, and keeps its values and gradient."""

import numpy as np
import pytest

from jagslite.codegen import program
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import softplus, square


@pytest.mark.parametrize("seed", range(3))
def test_short_inner_loop_gets_vector_instructions(seed, monkeypatch):
    rng, dag = np.random.default_rng(seed), ExpressionGraph()
    y, values = rng.normal(size=(1000, 2 + seed)), rng.normal(size=2 + seed)
    means = Expr(dag, dag.add_variables(len(values)))
    total = softplus(square(means - y).dot(means)).sum()

    distances = np.square(values - y) @ values
    expected = ((values - y) * (3 * values - y)).T @ (1 / (1 + np.exp(-distances)))
    np.testing.assert_allclose(program.evaluate_gradient(total, means, values), expected)
    assert program.evaluate(total, means, values) == pytest.approx(np.logaddexp(0, distances).sum())

    reordered = program.Program(total, means.refs, gradient=True).linked
    monkeypatch.setattr(program, "_MIN_REORDERED_NODE_COUNT", np.inf)
    original = program.Program(total, means.refs, gradient=True).linked
    assert 10 * len(reordered.differentiate) < len(original.differentiate)
