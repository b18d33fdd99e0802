"""The quadratic approximation of a likelihood is unchanged by collecting its dense columns."""

import numpy as np
import pytest

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.planner.analysis import dense_designs

ROW_COUNT, COLUMN_COUNT, GROUP_COUNT = 300, 7, 20


@pytest.mark.parametrize("has_remainder", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_terms_equal_the_sum_over_rows(seed, has_remainder, monkeypatch):
    monkeypatch.setattr(dense_designs, "_MIN_PRODUCT_COUNT", 1)
    rng, dag = np.random.default_rng(seed), ExpressionGraph()
    sizes = COLUMN_COUNT, GROUP_COUNT, 1, ROW_COUNT, ROW_COUNT
    theta, effects, scale, g, h = variables = [Expr(dag, dag.add_variables(n)) for n in sizes]
    values = [rng.normal(size=size) for size in sizes]
    design = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) * rng.integers(2, size=(ROW_COUNT, 1))
    groups, offsets = rng.integers(GROUP_COUNT, size=ROW_COUNT), rng.integers(2, size=ROW_COUNT)
    eta, expected_eta = theta.dot(design), design @ values[0]
    if has_remainder:
        eta = eta + effects[groups] * scale + offsets.astype(float)
        expected_eta += values[1][groups] * values[2] + offsets
    field = np.concatenate([theta.refs, effects.refs])

    terms = dense_designs.build_quadratic_likelihood(eta, g, h, field)

    assert dense_designs._compute_cross_products.code in dag.code[: len(dag)]
    actual = evaluate(terms.build_sum(), concatenate(variables), np.concatenate(values))
    expected = values[3] @ expected_eta - 0.5 * values[4] @ expected_eta**2
    assert actual + terms.offset == pytest.approx(expected, rel=1e-11)


@pytest.mark.filterwarnings("ignore:Too few draws")
def test_spline_has_the_same_draws_as_with_expanded_squares(monkeypatch):
    rng = np.random.default_rng(1)
    x, groups = rng.random(400), rng.integers(GROUP_COUNT, size=400)
    basis = np.exp(-0.5 * ((x[:, None] - np.linspace(0, 1, 24)) / 0.1) ** 2)
    text = """model {
        for (i in 1:400) { y[i] ~ dpois(exp(x[i] + inprod(Z[i, ], b) + u[g[i]])) }
        for (j in 1:20) { u[j] ~ dnorm(0, 9) }
        b[1] ~ dnorm(0, 1)  for (k in 2:24) { b[k] ~ dnorm(b[k - 1], tau) }  tau ~ dgamma(2, 0.1)
    }"""
    data = {"x": x, "Z": basis, "g": groups + 1, "y": rng.poisson(np.exp(np.sin(6 * x)))}

    def draw_coefficients():
        model = jagslite.Model(text, data, chains=1, seed=1)
        dag = model._compiled.planner_state.dag
        model.update(3)
        is_collected = dense_designs._compute_cross_products.code in dag.code[: len(dag)]
        return is_collected, model.sample(3)["b"]

    is_collected, actual = draw_coefficients()
    assert is_collected
    monkeypatch.setattr(dense_designs, "_MIN_PRODUCT_COUNT", np.inf)
    is_collected, expected = draw_coefficients()
    assert not is_collected
    np.testing.assert_allclose(actual, expected, atol=1e-4)
