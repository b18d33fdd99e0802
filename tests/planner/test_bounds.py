"""Continuous variables never reach their bounds, where rounding can hide an invalid value."""

import numpy as np
import pytest
from scipy import stats

from jagslite.codegen.program import evaluate
from jagslite.density.transform import Transform
from jagslite.ir.expr import Expr
from tests.reference_posterior import REFERENCE_DRAW_COUNT, Case, assert_posterior_matches

EXCESSES = stats.genpareto.ppf((np.arange(25) + 0.5) / 25, -0.3, scale=4)


def generalized_pareto(rng):
    sigma, xi = rng.uniform([[0], [-1]], [[10], [0]], (2, REFERENCE_DRAW_COUNT))
    log_likelihood = stats.genpareto.logpdf(EXCESSES[:, None], xi, scale=sigma).sum(axis=0)
    return log_likelihood, {"sigma": sigma, "xi": xi}


@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
@pytest.mark.parametrize(
    "likelihood",
    [
        "zeros[i] ~ dpois(1000 + log(sigma) + (1 + 1 / xi) * log(1 + xi * x[i] / sigma))",
        "zeros[i] ~ dpois(1000 - log(pow(1 + xi * x[i] / sigma, -1 - 1 / xi) / sigma))",
    ],
)
def test_shape_is_not_absorbed_at_its_bound(likelihood, samplers):
    text = f"sigma ~ dunif(0, 10) xi ~ dunif(-1, 0) for (i in 1:25) {{ {likelihood} }}"
    case = Case(generalized_pareto, text, {"x": EXCESSES, "zeros": np.zeros(25)}, {})
    assert_posterior_matches(case.with_samplers(samplers))


@pytest.mark.parametrize("prior", ["dunif(-1, 0)", "dunif(3, 1.0E9)", "dexp(1)", "dpar(2, 5)"])
@pytest.mark.parametrize("u", [-800.0, -40.0, 40.0])
def test_transform_stays_strictly_inside_the_bounds(prior, u):
    state = (
        Case(None, f"x ~ {prior} y ~ dt(x, 1, 3)", {"y": 1}, {})
        .build_model()
        ._compiled.planner_state
    )
    transform = Transform(state.latent, state.terms, state.chain_variables)
    x = Expr(state.dag, transform._constrained_values)
    low, high = state.dag.get_bounds(state.chain_variables)
    assert low < evaluate(x, Expr(state.dag, transform.u), u) < high


def test_undefined_condition_makes_a_summed_out_value_impossible():
    case = Case(None, "z ~ dbern(0.5) y ~ dnorm(ifelse(sqrt(z - 0.5), 1, 2), 1)", {"y": 1}, {})
    assert (case.build_model().sample(200, "z", check=False)["z"] == 1).all()
