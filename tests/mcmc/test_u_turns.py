"""NUTS stops a trajectory that spans a whole period, and still leaves its target invariant."""

import numpy as np
import pytest

import jagslite
from jagslite.mcmc import nuts
from jagslite.results.diagnostics import compute_mean_ess
from tests.reference_posterior import MAX_Z_SCORE, patch_return_value

RESONANT_STEP_SIZE = 0.21  # 15 steps are about half of a period, and 31 are about a whole one


@pytest.fixture
def run_nuts(monkeypatch):
    """Return a function that samples N(0, I) with a fixed step size and fixed metric scales."""
    states = []
    patch_return_value(monkeypatch, nuts.NutsKernel, "init_state", lambda s: states.append(s) or s)

    def sample_normal(scales, step_size, draw_count):
        text = "model { for (i in 1:length(y)) { x[i] ~ dnorm(0, 0.5)  y[i] ~ dnorm(x[i], 0.5) } }"
        data = {"y": np.zeros(len(scales))}
        inits = {"x": np.random.default_rng(0).normal(size=len(scales))}
        model = jagslite.Model(text, data, inits=inits, chains=1, seed=1, samplers={"x": "nuts"})
        model._runner.chains[0].end_adaptation()
        states[-1].parameters.metric.scales[:] = scales
        states[-1].parameters.step_size[0] = step_size
        return model.sample(draw_count, ["x"], check=False)

    return sample_normal


def test_resonant_trajectory_stops_after_one_period(run_nuts):
    fit = run_nuts(np.ones(300), RESONANT_STEP_SIZE, 300)
    assert fit.sample_statistics["tree_depth"].max() == 5


def test_resonant_trajectory_continues_without_the_tests_of_halves(run_nuts, recompile_step):
    recompile_step(nuts, "_step_nuts", _MIN_HALF_TEST_SIZE=lambda _: 301)
    fit = run_nuts(np.ones(300), RESONANT_STEP_SIZE, 300)
    assert fit.sample_statistics["tree_depth"].max() > 5


@pytest.mark.parametrize("scales", [np.ones(20), np.geomspace(0.3, 3, 20)], ids=["equal", "spread"])
def test_moments_match_the_normal_distribution(run_nuts, scales):
    x = np.moveaxis(run_nuts(scales, RESONANT_STEP_SIZE, 20_000)["x"], 2, 0)
    deviations = np.concatenate([x, x**2 - 1, (x**2 - 1).mean(axis=0, keepdims=True)])
    errors = deviations.std(axis=(1, 2)) / np.sqrt(compute_mean_ess(deviations))
    assert np.abs(deviations.mean(axis=(1, 2)) / errors).max() < MAX_Z_SCORE
