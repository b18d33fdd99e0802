"""Densities stay right where a parameter underflows but its coordinate does not."""

import numpy as np
import pytest

import jagslite
from jagslite.density.transform import Transform
from jagslite.runtime.evidence.batch_evaluation import BatchProgram


@pytest.mark.parametrize(
    "likelihood",
    [
        "for (i in 1:3) { y[i] ~ dt(0, tau, k) }",
        "y ~ dmt(rep(0, 3), tau * identity, k)",
    ],
)
def test_density_follows_the_prior_where_the_degrees_of_freedom_underflow(likelihood):
    text = f"model {{ tau ~ dgamma(0.001, 0.001) k ~ dgamma(0.001, 0.001) {likelihood} }}"
    data = {"y": [1, 2, -1]} | ({"identity": np.eye(3)} if "identity" in text else {})
    compiled = jagslite.Model(text, data, seed=1)._compiled
    state = compiled.planner_state
    transform = Transform(state.latent, state.terms, state.chain_variables)
    is_degrees = transform.source_variables == compiled.graph.arrays["k"].refs.item()
    points = np.where(is_degrees, np.array([[-1000.0], [-101_000.0]]), -720.0)
    near, far = BatchProgram.from_terms(transform.terms, transform.u).evaluate(points)[:, 0]
    assert near - far == pytest.approx(100)


def test_concentration_of_one_cluster_keeps_its_vague_tail():
    text = "model { conc ~ dgamma(0.001, 0.001) z[1:3] ~ dcrp.ordered(conc, rep(3, 3)) }"
    draws = jagslite.sample(text, {"z": [1, 1, 1]}, seed=1, cores=1)["conc"]
    # The likelihood is 1 for a small concentration, and the prior has half its mass below 1e-300.
    assert (draws < 1e-300).mean() == pytest.approx(0.5, abs=0.06)
