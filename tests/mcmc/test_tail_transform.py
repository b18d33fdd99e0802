"""Independence proposals with exponential tails, evaluated in SIMD lanes."""

import numpy as np
import pytest

import jagslite
from jagslite.jit.compilation import jit_helper
from jagslite.mcmc import block, independence
from jagslite.mcmc.tail_transform import (
    TailTransform,
    apply_tail_transform,
    fit_tail_transform,
    invert_tail_transform,
)
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
)


@pytest.mark.parametrize("seed", range(20))
def test_inverse_and_derivative_agree_with_the_map(seed):
    rng = np.random.default_rng(seed)
    transform, y = TailTransform(rng.normal(size=3), rng.exponential(size=6)), 3 * rng.normal()
    u, derivative = apply_tail_transform(transform, seed % 3, y)
    assert invert_tail_transform(transform, seed % 3, u) == pytest.approx((y, derivative))
    nearby, _ = apply_tail_transform(transform, seed % 3, y + 1e-7)
    assert (nearby - u) / 1e-7 == pytest.approx(derivative, rel=1e-5)


def test_fit_recovers_each_tail_and_leaves_light_tails_alone():
    rng = np.random.default_rng(0)
    y = rng.normal(size=100_000)
    columns = [5 + y + 0.4 * np.maximum(y, 0) ** 2, y - 0.7 * np.minimum(y, 0) ** 2]
    transform, draws = fit_tail_transform(np.array([*columns, rng.random(len(y))]).T)
    np.testing.assert_allclose(transform.coefficients, [[0, 0.4], [0.7, 0], [0, 0]], atol=0.03)
    np.testing.assert_allclose(draws[:, 0], 5 + y, atol=0.2)


@define_case("a ~ dgamma(1, 1) b ~ dexp(1) y ~ dt(a - b, 1, 4)", {"a": "NUTS"}, draws=20_000, y=0.5)
def exponential_tails(rng):
    a, b = rng.exponential(size=(2, REFERENCE_DRAW_COUNT))
    return -2.5 * np.log1p((0.5 - a + b) ** 2 / 4), {"a": a, "b": b}


@pytest.mark.parametrize("lane_cost", [0.3, None])
def test_proposals_match_reference(lane_cost, block_states, monkeypatch):
    monkeypatch.setattr(block, "estimate_lane_cost", lambda _: lane_cost)
    assert_posterior_matches(exponential_tails)
    for state in block_states:
        assert state.children["nuts"].parameters.period[0] > 1
        assert (state.children["proposals"].proposal.tails.coefficients[:, 0] > 0.1).all()


def test_wrong_jacobian_is_detected(recompile_step, configure_adaptation):
    configure_adaptation(min_replaced_autocorrelation_time=np.inf)

    def drop_jacobian(apply):
        @jit_helper
        def apply_without_jacobian(transform, i, y):
            return apply(transform, i, y)[0], 1.0

        return apply_without_jacobian

    recompile_step(independence, "_step_independence", apply_tail_transform=drop_jacobian)
    assert_posterior_differs(exponential_tails)


@pytest.mark.parametrize(
    ("row_count", "samplers", "uses_lanes"),
    [(5, None, True), (1500, None, False), (5, {"b": "slice"}, False)],
    ids=["short program", "long program", "another kernel changes the density"],
)
def test_lanes_need_a_short_program_and_a_constant_prologue(row_count, samplers, uses_lanes):
    text = """model { a ~ dnorm(0, 1) b ~ dnorm(0, 1)
      for (i in 1:length(y)) { y[i] ~ dt(a + b * x[i], 1, 4) } }"""
    x, y = np.random.default_rng(0).normal(size=(2, row_count))
    model = jagslite.Model(text, {"x": x, "y": y}, chains=1, seed=1, samplers=samplers)
    kernels = model._compiled.planner_state.kernels
    costs = [k.proposals.simd_cost for k in kernels if isinstance(k, block.BlockKernel)]
    assert {cost is not None for cost in costs} == {uses_lanes}
