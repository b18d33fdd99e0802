"""Prior mass beyond the range of floating-point numbers counts in every estimator."""

import numpy as np
import pytest
from scipy import integrate

import jagslite
from jagslite.planner.analysis import rounded_draws
from tests.reference_posterior import MAX_Z_SCORE, MIN_BROKEN_Z_SCORE, patch_return_value

# Each has y = 0. If t ~ dgamma(0.001, 0.001), then E exp(-r t) = (1 + 1000 r)^-0.001.
VAGUE = "~ dgamma(0.001, 0.001)"
THINNED = integrate.quad(lambda r: (1 + 1000 * r) ** -0.001, 0, 1)[0]
COORDINATE = f"t {VAGUE} y ~ dbern(0.7 - 0.4 * exp(-t))", 0.3 + 0.4 * 1001**-0.001
GIBBS = f"t {VAGUE} r ~ dbeta(1, 1) n ~ dpois(t) y ~ dbin(r, n)", THINNED
BETA = "t ~ dbeta(0.01, 0.01) y ~ dbern(0.2 + 0.6 * t)", 0.5
OVERFLOW = "t ~ dlnorm(0, 1.0E-6) y ~ dbern(0.2 + 0.6 / (1 + t))", 0.5
SIMPLEX = "t ~ ddirch(rep(0.002, 3)) y ~ dbern(0.2 + 0.6 * t[1])", 0.6
EXACT_DRAWS = (
    f"""z ~ dcat(c(1, 1)) for (k in 1:2) {{ t[k] {VAGUE} }}
    m ~ dlogis(0, 1) y ~ dpois(t[z] * ilogit(m))""",
    THINNED,
)


def compute_z_score(text, probability, method):
    model = jagslite.Model(f"model {{ {text} }}", {"y": 0}, seed=1, cores=1)
    model.update(1000)
    result = model.sample(1000, check=False).estimate_marginal_likelihood(method=method, mcse=0.03)
    assert result.mcse < 0.03
    return abs(result.log_value - np.log(probability)) / result.mcse


@pytest.mark.parametrize("case", [COORDINATE, GIBBS, BETA], ids=["coordinate", "gibbs", "beta"])
def test_stepping_stones_match_the_closed_form(case):
    assert compute_z_score(*case, "stepping_stone") < MAX_Z_SCORE


@pytest.mark.parametrize(
    "case", [OVERFLOW, SIMPLEX, EXACT_DRAWS], ids=["overflow", "simplex", "exact_draws"]
)
def test_bridge_matches_the_closed_form(case):
    assert compute_z_score(*case, "bridge") < MAX_Z_SCORE


def test_rounded_gibbs_draw_without_its_mass_is_detected(monkeypatch):
    patch_return_value(monkeypatch, rounded_draws, "_build_log_shapes", lambda x: 0.0 * x)
    assert compute_z_score(*GIBBS, "stepping_stone") > MIN_BROKEN_Z_SCORE


def test_tempered_chain_has_the_posterior_mass_below_the_smallest_number():
    text = f"model {{ {COORDINATE[0]} }}"
    fit = jagslite.sample(text, {"y": 0}, samplers="tempering", seed=1, cores=1)
    expected = 0.7 * (1e-3 * 1e-290) ** 0.001 / COORDINATE[1]  # Γ(1.001) is 1 to three digits
    assert (fit["t"] < 1e-290).mean() == pytest.approx(expected, abs=0.04)
