"""Finite variables with many values, whose posteriors have isolated modes."""

import numpy as np
import pytest
from scipy import stats

from jagslite.mcmc.finite_gibbs import FiniteGibbsKernel
from jagslite.planner.rules import finite_variables
from tests.planner.configuration import override_config
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    define_case,
    patch_return_value,
)

CURVE = 10 * np.cos(np.arange(1, 701) / 40)


def define_sparse_prior(size):
    values, probabilities = np.array([5, size // 2, size - 3]), [0.3, 0.2, 0.5]
    p = np.bincount(values - 1, probabilities, size)

    def sparse_prior(rng):
        k = rng.choice(values, REFERENCE_DRAW_COUNT, p=probabilities)
        m = rng.normal(size=REFERENCE_DRAW_COUNT)
        return compute_normal_log_density(0.2, m + 2 * k / size), {"k": k, "m": m}

    text = f"k ~ dcat(p) m ~ dt(0, 1, 1.0E9) y ~ dnorm(m + 2 * k / {size}, 1)"
    return Case(sparse_prior, text, {"p": p, "y": 0.2}, {}, draws=1000)


@define_case(
    "for (i in 1:3) { k[i] ~ dcat(rep(1, 700)) y[i] ~ dnorm(curve[k[i]], 25) }",
    {},
    draws=1500,
    curve=CURVE,
    y=[2, -7, 9],
)
def calibration(rng):
    weights = np.exp(-12.5 * (CURVE - np.array([[2], [-7], [9]])) ** 2)
    k = [rng.choice(700, REFERENCE_DRAW_COUNT, p=row / row.sum()) + 1 for row in weights]
    return 0, {"k": np.transpose(k)}


@define_case("k ~ dbetabin(1, 2, 900) y ~ dnorm(cos(k / 50), 400)", {}, draws=20_000, y=0.3)
def smooth_with_many_modes(rng):
    k = stats.betabinom.rvs(900, 1, 2, size=REFERENCE_DRAW_COUNT, random_state=rng)
    return compute_normal_log_density(0.3, np.cos(k / 50), 400), {"k": k}


SPARSE = define_sparse_prior(400)


@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
@pytest.mark.parametrize("case", [SPARSE, calibration, smooth_with_many_modes])
def test_posterior_matches_reference(case, samplers):
    assert_posterior_matches(case.with_samplers(samplers))


@pytest.mark.parametrize("case", [define_sparse_prior(30_000), calibration])
def test_candidates_from_a_table_match_reference(case, monkeypatch):
    override_config(monkeypatch, max_candidate_cost=3000)
    assert_posterior_matches(case)


def test_table_that_differs_from_the_density_of_the_candidates_is_detected(monkeypatch):
    """Values beyond the end of this table are never proposed, so their modes are lost."""
    override_config(monkeypatch, max_candidate_cost=3000)
    patch_return_value(
        monkeypatch, finite_variables, "_tabulate_proposal", lambda table: np.minimum(2 * table, 1)
    )
    assert_posterior_differs(SPARSE)


def test_unbounded_count_gets_no_finite_kernel():
    case = Case(None, "k ~ dpois(300) y ~ dnorm(k, 1)", {"y": 280}, {})
    kernels = case.build_model()._compiled.planner_state.kernels
    assert not any(isinstance(kernel, FiniteGibbsKernel) for kernel in kernels)
