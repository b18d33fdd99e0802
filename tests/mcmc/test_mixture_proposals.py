"""Mixture proposals and their restricted slice steps, which replace a poor normal fit."""

import numpy as np
import pytest
from scipy import stats

from jagslite.codegen.batch_interpreter import LANE_COUNT
from jagslite.jit.compilation import jit_helper
from jagslite.mcmc import mixture_proposals
from jagslite.mcmc.adaptation import proposal_adaptation
from jagslite.mcmc.adaptation.mixture_fit import estimate_time_from_weights
from jagslite.mcmc.student_mixture import DEGREES_OF_FREEDOM, build_mixture, copy_mixture
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    compute_normal_log_density,
    define_case,
    patch_return_value,
)


@define_case(
    "a ~ dnorm(0, 1) b ~ dlogis(0, 2) c ~ dlogis(0, 2) y ~ dnorm(b + exp(1.5 * a) * c, 8)",
    {"a": "NUTS"},
    draws=20_000,
    y=1.0,
)
def funnel(rng):
    a, (b, c) = (
        rng.normal(size=REFERENCE_DRAW_COUNT),
        rng.logistic(0, 0.5, (2, REFERENCE_DRAW_COUNT)),
    )
    return compute_normal_log_density([1.0], b + np.exp(1.5 * a) * c, 8), {"a": a, "b": b, "c": c}


def get_proposal_counts(block_states):
    return [s.children["mixture_proposals"].parameters.proposal_count[0] for s in block_states]


def test_funnel_gets_a_mixture_and_matches_reference(block_states):
    model = assert_posterior_matches(funnel)
    assert min(get_proposal_counts(block_states)) > 0
    assert model.sample(5000, ["a"]).summary().ess_bulk.min() > 4000


def test_normal_posterior_keeps_its_single_proposal(block_states):
    text = "a ~ dlogis(0, 1) b ~ dlogis(0, 1) y ~ dnorm(a + b, 50) z ~ dnorm(a, 50)"
    model = define_case(text, {}, y=1, z=0)(None).build_model()
    model.update(1000)
    model.sample(1, check=False)
    assert get_proposal_counts(block_states) == [0, 0]


def test_restored_chain_continues(block_states):
    assert_restored_chain_continues(funnel.build_model(), warmup_steps=(990, 10))
    assert get_proposal_counts(block_states)[-1] > 0


@pytest.fixture
def shifted_mixture(monkeypatch):
    """Shift the fit along `a`, so that the restricted slice steps cover much of one side."""
    fit_mixture_proposal = proposal_adaptation.fit_mixture_proposal

    def fit_and_shift(state, *arguments):
        quality, mixture = fit_mixture_proposal(state, *arguments), state.parameters.mixture
        parts = mixture.weights, np.add(mixture.centers, [1.5, 0, 0]), mixture.cholesky_factors
        copy_mixture(build_mixture(*(x[mixture.weights > 0] for x in parts)), mixture)
        return quality._replace(
            autocorrelation_time=0.5, log_mean_weight=quality.log_mean_weight - 1
        )

    monkeypatch.setattr(proposal_adaptation, "fit_mixture_proposal", fit_and_shift)


def test_restricted_slice_steps_match_reference(shifted_mixture):
    assert_posterior_matches(funnel)


def test_restricted_slice_steps_without_rejection_are_detected(shifted_mixture, recompile_step):
    @jit_helper
    def skip_copy(source, destination, count):
        pass

    recompile_step(mixture_proposals, "_step_mixture", copy_values=lambda _: skip_copy)
    assert_posterior_differs(funnel)


def test_wrong_component_coefficients_are_detected(block_states, monkeypatch):
    def drop_determinants(cost):
        mixture = block_states[0].children["mixture_proposals"].parameters.mixture
        mixture.coefficients[:] = mixture.weights
        return cost

    adaptation_class = proposal_adaptation.ProposalAdaptation
    patch_return_value(monkeypatch, adaptation_class, "select_mixture", drop_determinants)
    assert_posterior_differs(funnel)


@pytest.mark.parametrize("component_count", [1, 3, 8])
def test_draws_and_weights_match_scipy(component_count, block_states):
    rng = np.random.default_rng(component_count)
    weights, centers = rng.dirichlet([3] * component_count), rng.normal(size=(component_count, 3))
    factors = np.linalg.cholesky(stats.wishart(6, np.eye(3) / 9).rvs(component_count, rng))
    factors = factors.reshape(-1, 3, 3)
    funnel.build_model()
    state = block_states[0].children["mixture_proposals"]
    copy_mixture(build_mixture(weights, centers, factors), state.parameters.mixture)
    points, log_weights = state.draw_weighted_sample(1000 * LANE_COUNT, stream_id=1)
    parts = [
        stats.multivariate_t(center, factor @ factor.T, DEGREES_OF_FREEDOM)
        for center, factor in zip(centers, factors, strict=True)
    ]
    a, b, c = points.T
    log_density = stats.norm.logpdf(a) + stats.logistic.logpdf([b, c], 0, 0.5).sum(axis=0)
    log_density += compute_normal_log_density([1.0], b + np.exp(1.5 * a) * c, 8)
    constants = log_weights - log_density + np.log(weights @ [p.pdf(points) for p in parts])
    assert np.ptp(constants[log_density > -100]) < 1e-9
    direction = rng.normal(size=3)
    locations, scales = centers @ direction, np.linalg.norm(direction @ factors, axis=1)
    levels = stats.t.cdf((points @ direction)[:, None], DEGREES_OF_FREEDOM, locations, scales)
    assert stats.kstest(levels @ weights, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("fraction", [0.9, 0.5, 0.1])
def test_time_of_uniform_weights_is_that_of_geometric_holding_times(fraction):
    weights = 1.0 * (np.arange(1000) < 1000 * fraction)
    holding_time = stats.geom(fraction)
    expected = (holding_time.var() + holding_time.mean() ** 2) / holding_time.mean()
    assert estimate_time_from_weights(weights) == pytest.approx(expected)
