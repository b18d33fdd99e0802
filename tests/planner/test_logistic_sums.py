"""The fused sum over a logistic Bernoulli node keeps the density and has its gradient."""

import numpy as np
import pytest
from scipy import special, stats

from jagslite.codegen.program import evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.planner.config.individual_effects import IndividualEffectConfig
from jagslite.planner.rules.logistic_sums import log_logistic_sum
from tests.planner.configuration import override_config
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density

X = np.linspace(0.1, 2, 30)
Y = np.resize([0, 0, 1, 0, 3], 30)
# The observation, its log density given z and b, and whether the sum is fused.
OBSERVATIONS = {
    "occupancy": (
        "dbin(z[i] * ilogit(b), 3)",
        lambda z, b: stats.binom.logpmf(Y, 3, z * special.expit(b)),
        True,
    ),
    "zero inflation": (
        "dpois((1 - z[i]) * exp(b))",
        lambda z, b: stats.poisson.logpmf(Y, (1 - z) * np.exp(b)),
        True,
    ),
    "both values informative": (
        "dnorm((z[i] + 1) * b, 1)",
        lambda z, b: stats.norm.logpdf(Y, (z + 1) * b),
        False,
    ),
}


@pytest.mark.parametrize("scale", [0.0, 1.0, 40.0, 1e17])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_density_and_gradient(name, scale, monkeypatch):
    override_config(monkeypatch, individual_effects=IndividualEffectConfig(min_fused_sum_count=5))
    observation, compute_log_likelihood, is_fused = OBSERVATIONS[name]
    x = -X if name == "zero inflation" else X
    compiled = compile_model(
        f"""a ~ dt(0, 1, 1) b ~ dnorm(0, 1)
        for (i in 1:30) {{ z[i] ~ dbern(ilogit(a * x[i])) y[i] ~ {observation} }}""",
        x=x,
        y=Y,
    )

    def compute_expected(a, b):
        absent = special.log_expit(-a * x) + compute_log_likelihood(0, b)
        present = special.log_expit(a * x) + compute_log_likelihood(1, b)
        return np.logaddexp(absent, present).sum() + stats.cauchy.logpdf(a) + stats.norm.logpdf(b)

    terms = compiled.planner_state.terms
    assert (log_logistic_sum.code in terms.codes) == is_fused
    variables = np.concatenate([compiled.graph.arrays[name].refs for name in "ab"])
    for point in np.array([[scale, 0.4], [-min(scale, 40), -1.0]]):
        actual = evaluate_planned_density(compiled, a=point[0], b=point[1])
        assert actual == pytest.approx(compute_expected(*point), rel=1e-12)
        expected = [
            (compute_expected(*point + step) - compute_expected(*point - step)) / 2e-5
            for step in 1e-5 * np.eye(2)
        ]
        gradient = evaluate_gradient(terms.build_sum()[0], Expr(terms.dag, variables), point)
        np.testing.assert_allclose(gradient, expected, atol=1e-6)
