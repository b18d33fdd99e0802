"""Products with the Hessian find a wide direction exactly, however few the draws."""

import numpy as np
import pytest

import jagslite
from jagslite.mcmc.adaptation import mass_matrix
from jagslite.mcmc.adaptation.curvature import find_ritz_directions, limit_scales
from tests.reference_posterior import assert_posterior_matches, define_case

RESPONSES = np.random.default_rng(0).normal(size=300)
DESIGN = np.column_stack([np.ones(300), np.eye(300, 301) + 0.5 * np.eye(300, 301, k=1)])
PRECISION = 4 * DESIGN.T @ DESIGN + np.eye(302)


@pytest.mark.parametrize("seed", range(3))
def test_wide_direction_is_found_from_few_draws(seed):
    rng, size = np.random.default_rng(seed), 600
    axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
    variances = np.append(25.0, rng.uniform(0.7, 1.4, size - 1))
    precision = axes / variances @ axes.T
    draws = rng.normal(size=(30, size)) * np.sqrt(variances) @ axes.T
    arguments = draws, -draws @ precision, 32, 2.0

    candidates = find_ritz_directions(lambda x: -precision @ x, draws.mean(axis=0), draws[0], 40)
    directions, corrections = mass_matrix.estimate_correction_along(candidates, *arguments)

    assert abs(directions[0] @ axes[:, 0]) == pytest.approx(1)
    assert corrections[0] == pytest.approx(4)
    np.testing.assert_allclose(directions @ directions.T, np.eye(len(directions)), atol=1e-5)


def test_gradient_that_is_not_finite_gives_no_direction():
    candidates = find_ritz_directions(lambda x: x * np.nan, np.zeros(9), np.ones(9), 4)
    assert candidates.shape == (9, 0)
    draws = np.random.default_rng(0).normal(size=(40, 9))
    assert not len(mass_matrix.estimate_correction_along(candidates, draws, -draws, 8, 2.0)[1])


@define_case(
    """c ~ dnorm(0, 1)  for (i in 1:301) { u[i] ~ dnorm(0, 1) }
    for (i in 1:300) { y[i] ~ dnorm(c + u[i] + 0.5 * u[i + 1], 4) }""",
    {"u": "NUTS"},
    draws=500,
    y=RESPONSES,
)
def shifted_effects(rng):
    covariance = np.linalg.inv(PRECISION)
    mean = 4 * covariance[0] @ DESIGN.T @ RESPONSES
    return 0.0, {"c": rng.normal(mean, np.sqrt(covariance[0, 0]), 20_000)}


def test_warmup_finds_the_joint_shift_by_lanczos(configure_adaptation, block_states):
    def compute_alignment():
        """Return the cosine between the first corrected direction and the widest exact one."""
        model = case.build_model()
        model.update(51)
        metric = block_states[-1].adaptation.nuts.metric
        axes = np.linalg.eigh(PRECISION * np.outer(metric.scales, metric.scales))[1]
        return np.abs(metric.directions @ axes[:, 0]).max()

    configure_adaptation(min_expensive_operand_count=10**9)  # no groups, so P = I
    case = shifted_effects.with_samplers({"c": "nuts", "u": "nuts"}, u="NUTS")
    assert compute_alignment() < 0.99
    configure_adaptation(min_lanczos_operand_count=0, min_lanczos_leapfrog_count=0)
    assert compute_alignment() > 0.999
    assert_posterior_matches(case)


@pytest.mark.parametrize("seed", range(3))
def test_limited_scales_make_the_curvature_moderate(seed):
    rng, size = np.random.default_rng(seed), 150
    design = rng.normal(size=(400, size)) * 10 ** rng.uniform(-2, 3, size)
    precision = design.T @ design

    scales = limit_scales(lambda x: -precision @ x, np.zeros(size), np.ones(size))

    assert scales.max() <= 1
    assert np.linalg.eigvalsh(precision * np.outer(scales, scales))[-1] < 20
    assert np.median(scales**2 * precision.diagonal()) > 0.2


def test_common_shift_does_not_inflate_the_scales(block_states):
    """The data fix the differences between 60 effects, and only their prior fixes their mean."""
    text = """model { for (i in 1:60) { u[i] ~ dnorm(0, 1)  y[i] ~ dnorm(u[i] - mean(u), 1e6) }
      for (i in 1:60) { v[i] ~ dnorm(0, 1)  z[i] ~ dnorm(v[i], 1) } }"""
    data = {"y": RESPONSES[:60], "z": RESPONSES[60:120]}
    model = jagslite.Model(text, data, chains=1, seed=1, samplers={"u": "nuts", "v": "nuts"})
    model.update(401)
    scales = block_states[-1].adaptation.nuts.metric.scales
    assert np.sort(scales)[:60] == pytest.approx(1e-3, rel=0.5)
