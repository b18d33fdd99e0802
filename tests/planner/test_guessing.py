"""Fused trials with a guessing probability keep the density and its gradient."""

import numpy as np
import pytest
from scipy import special, stats

from jagslite.codegen.program import evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.planner.rules.guessing import log_guessing_probability
from tests.planner.configuration import override_config
from tests.planner.test_normalizing_constants import compile_model, evaluate_terms

X, Y = np.linspace(-2, 2, 30), np.resize([0, 2, 1, 2], 30)
# The formula of p, its value given c and s = ilogit(η), and whether it is fused.
PROBABILITIES = {
    "floor first": ("c + (1 - c) * s[i]", lambda c, s: c + (1 - c) * s, True),
    "floor last": ("s[i] * (1 - c) + c", lambda c, s: c + (1 - c) * s, True),
    "known floor": ("0.25 + 0.75 * s[i]", lambda c, s: 0.25 + 0.75 * s, True),
    "ceiling": ("c + (0.9 - c) * s[i]", lambda c, s: c + (0.9 - c) * s, False),
    "floor above 1": ("2 * c + (1 - 2 * c) * s[i]", lambda c, s: 2 * c + (1 - 2 * c) * s, False),
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_density_and_gradient(name, monkeypatch):
    override_config(monkeypatch, min_fused_guessing_count=5)
    formula, compute_probability, is_fused = PROBABILITIES[name]
    compiled = compile_model(
        f"""a ~ dlogis(0, 1)  c ~ dunif(0, 1)  k ~ dbin(c, 3)
        for (i in 1:30) {{ logit(s[i]) <- a * x[i] + c  y[i] ~ dbin({formula}, 2) }}""",
        x=X,
        y=Y,
        k=1,
    )

    def compute_expected(a, c):
        p = compute_probability(c, special.expit(a * X + c))
        prior = stats.logistic.logpdf(a) + stats.binom.logpmf(1, 3, c)
        return stats.binom.logpmf(Y, 2, p).sum() + prior

    terms = compiled.planner_state.terms
    assert (log_guessing_probability.code in terms.codes) == is_fused
    variables = np.concatenate([compiled.graph.arrays[name].refs for name in "ac"])
    for point in np.random.default_rng(0).uniform([-5, 0.01], [5, 0.45], (5, 2)):
        actual = evaluate_terms(terms, variables, point)
        assert actual == pytest.approx(compute_expected(*point), rel=1e-10)
        expected = [
            (compute_expected(*point + step) - compute_expected(*point - step)) / 2e-5
            for step in 1e-5 * np.eye(2)
        ]
        gradient = evaluate_gradient(terms.build_sum()[0], Expr(terms.dag, variables), point)
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)
