"""Truncated random effects are non-centred within their bounds."""

import math

import pytest
from scipy import stats

from jagslite.density.bounded_effects import BoundedEffects
from tests.mcmc.test_effect_scales import define_effects
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    patch_return_value,
)

HALF_NORMAL = define_effects("half_normal", "b[i] ~ dnorm(1.5, tau) T(1.5,)", stats.norm, low=1.5)
WALK = define_effects("walk", "b[i] ~ dnorm(b[i - 1], tau) T(, 1.6)", stats.norm, True, high=1.6)
CASES = [
    HALF_NORMAL,
    WALK,
    define_effects("interval", "b[i] ~ dt(1.5, tau, 2) T(-40, 2)", stats.t(2), low=-40, high=2),
    define_effects(
        "lognormal",
        "r[i] ~ dlnorm(1.5, tau) T(4,) b[i] <- log(r[i])",
        stats.norm,
        low=math.log(4),
    ),
    define_effects(
        "mean_outside", "b[i] ~ dlogis(1.5, sqrt(tau)) T(, 1.3)", stats.logistic, high=1.3
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_scale_matches_importance_sampling(case):
    assert "non-centred" in str(assert_posterior_matches(case).plan)


def test_wrong_jacobian_is_detected(monkeypatch):
    patch_return_value(
        monkeypatch, BoundedEffects, "standardize_effects", lambda pair: (pair[0], 0.5 * pair[1])
    )
    assert_posterior_differs(HALF_NORMAL)


def test_restored_chain_continues():
    assert_restored_chain_continues(WALK.build_model())
