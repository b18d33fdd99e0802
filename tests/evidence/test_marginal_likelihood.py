"""The marginal likelihood against quadrature and closed forms."""

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.runtime.evaluation.bridge_sampling import Estimate
from jagslite.runtime.evidence import (
    annealing,
    effect_quadrature,
    folding,
    integration,
    stepping_stone,
)
from tests.evidence.cases import CASES, NORMAL_DATA, Case, Y, integrate

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
MAX_Z_SCORE = 4.5


def compute_z_score(result, case):
    return abs(result.log_value - case.compute_expected()) / (result.mcse + 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_default_estimate_matches_the_reference(name):
    result = CASES[name].sample().estimate_marginal_likelihood()
    assert result.mcse <= 0.011  # so the error is below 0.05
    assert compute_z_score(result, CASES[name]) < MAX_Z_SCORE


def test_estimate_is_wrong_if_labellings_are_not_counted(monkeypatch):
    monkeypatch.setattr(folding, "_split_by_support", lambda _: [])
    case = CASES["mixture"]
    error = case.sample().estimate_marginal_likelihood().log_value - case.compute_expected()
    assert error == pytest.approx(-np.log(2), abs=0.05)


def test_errors_have_the_size_that_mcse_states():
    case = CASES["normal hierarchy"]
    expected, results = case.compute_expected(), []
    for seed in range(16):
        results.append(case.sample(seed).estimate_marginal_likelihood())
    statistic = sum(((result.log_value - expected) / result.mcse) ** 2 for result in results)
    assert 1e-3 < stats.chi2.cdf(statistic, len(results)) < 1 - 1e-3


@pytest.mark.parametrize("is_broken", [False, True])
def test_annealed_bridge_matches_the_reference(monkeypatch, is_broken):
    monkeypatch.setattr(integration, "_bridge_proposal", lambda *_: Estimate(0.0, 1.0, ""))
    monkeypatch.setattr(integration, "find_independent_effects", lambda _: None)
    if is_broken:
        move = annealing._Particles.move
        monkeypatch.setattr(
            annealing._Particles, "move", lambda self, beta, *rest: move(self, beta**2, *rest)
        )
    case = CASES["Poisson-lognormal, non-centred"]
    result = case.sample().estimate_marginal_likelihood(mcse=0.015)
    assert result.method == annealing.METHOD
    assert (compute_z_score(result, case) > MAX_Z_SCORE) == is_broken


@pytest.mark.parametrize("is_broken", [False, True])
def test_many_independent_effects_are_integrated_by_quadrature(monkeypatch, is_broken):
    rng = np.random.default_rng(3)
    y = rng.poisson(np.exp(rng.normal(-1, 1.5, 300)))
    values, counts = np.unique(y, return_counts=True)
    e, step = np.linspace(-14, 6, 1000, retstep=True)

    def compute_log_density(m, s):
        priors = stats.norm.pdf(e, m[..., None], s[..., None]) * step
        return np.log(priors @ stats.poisson.pmf(values, np.exp(e)[:, None])) @ counts - np.log(12)

    text = """m ~ dunif(-3, 1) s ~ dunif(0, 3)
      for (i in 1:300) { e[i] ~ dnorm(m, 1 / s^2) y[i] ~ dpois(exp(e[i])) }"""
    case = Case(
        text, {"y": y}, lambda: integrate(compute_log_density, (-2.5, 0), (0.7, 2.7), size=40)
    )
    if is_broken:  # Laplace's approximation, without its error
        monkeypatch.setattr(effect_quadrature, "_TOLERANCE", np.inf)
        monkeypatch.setattr(integration.math, "hypot", lambda mcse, _: mcse)
    result = case.sample(monitor=["m", "s"]).estimate_marginal_likelihood()
    assert result.method == "bridge sampling"
    assert result.mcse <= 0.01
    assert (compute_z_score(result, case) > MAX_Z_SCORE) == is_broken


def test_a_success_whose_probability_is_a_percentage_is_not_the_ones_trick():
    fit = jagslite.sample("model { k ~ dunif(0, 100)  y ~ dbern(k / 100) }", {"y": 1}, seed=1)
    assert fit.estimate_marginal_likelihood().log_value == pytest.approx(np.log(0.5), abs=0.03)


@pytest.mark.parametrize("name", ["truncated prior", "prior truncated by dinterval"])
def test_stepping_stones_match_the_reference(name):
    result = CASES[name].sample().estimate_marginal_likelihood(method="stepping_stone", mcse=0.03)
    assert result.method == stepping_stone.METHOD
    assert result.mcse <= 0.03
    assert compute_z_score(result, CASES[name]) < MAX_Z_SCORE


def test_stepping_stones_are_wrong_without_the_mass_of_the_reference(monkeypatch):
    monkeypatch.setattr(stepping_stone, "_estimate_reference_mass", lambda *_: (0.0, 0.0))
    case = CASES["prior truncated by dinterval"]
    result = case.sample().estimate_marginal_likelihood(method="stepping_stone", mcse=0.03)
    assert compute_z_score(result, case) > MAX_Z_SCORE


def test_stepping_stones_are_chosen_if_labellings_are_too_many(monkeypatch):
    monkeypatch.setattr(folding, "_MAX_GROUP_SIZE", 1)
    result = CASES["sign symmetry"].sample().estimate_marginal_likelihood(mcse=0.05)
    assert result.method == stepping_stone.METHOD
    assert compute_z_score(result, CASES["sign symmetry"]) < MAX_Z_SCORE


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 5, "warmup": 0},
        {"chains": 1},
        {"monitor": "deviance"},
        {"samplers": "gibbs", "inits": {"a": -2}},
    ],
)
def test_estimate_does_not_rely_on_the_settings_of_the_fit(options):
    case = CASES["unequal modes"]
    result = case.sample(**options).estimate_marginal_likelihood()
    assert compute_z_score(result, case) < MAX_Z_SCORE


def test_loaded_fit_gives_the_same_estimate(tmp_path):
    fit = CASES["beta-binomial"].sample()
    fit.save(tmp_path / "fit.npz")
    loaded = jagslite.load(tmp_path / "fit.npz")
    assert loaded.estimate_marginal_likelihood() == fit.estimate_marginal_likelihood()


def test_imprecise_estimate_warns(monkeypatch):
    monkeypatch.setattr(integration, "_run_bridge", lambda *_: (Estimate(1.0, 0.3, ""), True))
    fit = CASES["truncated prior"].sample()
    with pytest.warns(jagslite.ConvergenceWarning, match="Monte Carlo error of about"):
        fit.estimate_marginal_likelihood(method="bridge")


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("m ~ dflat()", "`m` has the prior `dflat`"),
        ("b[1] ~ dnorm(0, 1) b[2] ~ dflat() T(0, ) m <- b[1] + b[2]", r"`b\[2\]` has the prior"),
        ("a ~ dnorm(0, 1) m <- cut(a)", "`y` depends on a `cut`"),
    ],
)
def test_model_without_a_marginal_likelihood_raises(prior, message):
    fit = Case(f"{prior} {NORMAL_DATA}", {"y": Y}, None).sample(draws=10)
    with pytest.raises(jagslite.ModelError, match=message):
        fit.estimate_marginal_likelihood()


@pytest.mark.parametrize("options", [{"mcse": 0}, {"mcse": "a"}, {"method": "nested"}])
def test_invalid_argument_raises(options):
    with pytest.raises(jagslite.UsageError, match=next(iter(options))):
        CASES["censoring"].sample().estimate_marginal_likelihood(**options)


@pytest.mark.parametrize(
    "text",
    [
        "p ~ dbeta(0.05, 0.05) y ~ dbern(0.25 + p / 2)",
        "p ~ dgamma(0.001, 0.001) y ~ dbern(0.5 + 1.0E-6 * p / (1 + p))",
        "R[1:2, 1:2] ~ dlkj(0.05, 2) y ~ dbern((1 + R[1, 2]) / 2)",
    ],
)
def test_mass_that_rounds_to_a_bound_is_counted(text):
    """Each prior gives y = 1 the probability 1/2."""
    result = jagslite.sample(f"model {{ {text} }}", {"y": 1}, seed=1).estimate_marginal_likelihood()
    assert abs(result.log_value - np.log(0.5)) < MAX_Z_SCORE * result.mcse < 0.05


@pytest.mark.parametrize(
    ("prior", "slab"),
    [
        ("b ~ dnorm(0, 1)", stats.norm(0, 2**0.5)),
        ("b ~ dnorm(1, 1.0E-6)", stats.norm(1, 1000.0005)),
    ],
)
def test_stepping_stones_are_exact_if_the_tempered_plan_has_no_kernel(prior, slab):
    text = f"model {{ k ~ dbern(0.3) {prior} y ~ dnorm(k * b, 1) }}"
    fit = jagslite.sample(text, {"y": 2}, seed=1, cores=1)
    result = fit.estimate_marginal_likelihood(method="stepping_stone")
    assert result.method == "exact"
    assert result.log_value == pytest.approx(np.log(0.7 * stats.norm.pdf(2) + 0.3 * slab.pdf(2)))
