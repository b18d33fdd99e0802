"""Interval probabilities of counts by recursion, against SciPy."""

import numpy as np
import pytest
from scipy import special, stats

from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.library import Distribution, count_intervals, discrete

LOW, HIGH = np.array([[0, 0, 1, 3, 11, 21, 1, 150], [0, np.inf, 2, 10, 20, np.inf, np.inf, 200]])
FAMILIES = {
    "dpois": (discrete.POISSON, lambda rng: [10 ** rng.uniform(-5, 3)], stats.poisson),
    "dnegbin": (
        discrete.NEGATIVE_BINOMIAL,
        lambda rng: [rng.uniform(0.02, 0.99), 10 ** rng.uniform(-2, 2)],
        lambda p, r: stats.nbinom(r, p),
    ),
    "dgampois": (
        discrete.GAMMA_POISSON,
        lambda rng: 10 ** rng.uniform(-1, 1, 2),
        lambda mean, r: stats.nbinom(r, r / (r + mean)),
    ),
    "dbin": (
        discrete.BINOMIAL,
        lambda rng: [rng.uniform(0.01, 0.99), rng.choice([0, 4, 15, 170, 3000])],
        lambda p, n: stats.binom(round(n), p),
    ),
}


def compute_reference(build_reference, values):
    k = np.arange(8000)
    is_inside = (LOW[:, None] <= k) & (k <= HIGH[:, None])
    return special.logsumexp(np.where(is_inside, build_reference(*values).logpmf(k), -np.inf), 1)


def build_log_masses(spec):
    dag = ExpressionGraph()
    variables = Expr(dag, dag.add_variables(len(spec.parameters)))
    distribution = Distribution(spec, [variables[k : k + 1] for k in range(len(spec.parameters))])
    return count_intervals.build_log_mass(distribution, LOW, HIGH), variables


@pytest.mark.parametrize("name", FAMILIES)
def test_log_mass_and_gradient_match_scipy(name):
    spec, draw_parameters, build_reference = FAMILIES[name]
    (log_masses, variables), rng = build_log_masses(spec), np.random.default_rng(1)
    for _ in range(8):
        values = np.array(draw_parameters(rng), float)
        expected = compute_reference(build_reference, values)
        np.testing.assert_allclose(evaluate(log_masses, variables, values), expected, 1e-9, 1e-9)
        is_possible = np.isfinite(expected)
        gradient = evaluate_gradient(log_masses[is_possible].sum(), variables, values)
        for index in range(1 if name == "dbin" else len(values)):
            step = 1e-6 * values * (np.arange(len(values)) == index)
            above, below = (compute_reference(build_reference, values + s) for s in (step, -step))
            derivative = (above[is_possible] - below[is_possible]).sum() / (2 * step[index])
            assert gradient[index] == pytest.approx(derivative, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("rate", [0.0, 1e-300, 1e300, np.inf, np.nan, -1.0])
def test_extreme_rate_terminates_without_a_probability_above_one(rate):
    log_masses, variables = build_log_masses(discrete.POISSON)
    assert not (evaluate(log_masses, variables, [rate]) > 0).any()
