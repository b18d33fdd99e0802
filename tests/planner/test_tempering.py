"""`samplers="tempering"`, on posteriors whose modes no local kernel connects."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite import cli
from jagslite.codegen.program import evaluate
from jagslite.density.log_density import scale_terms
from jagslite.density.reference_distribution import ReferenceDistribution
from jagslite.ir.expr import Expr
from jagslite.mcmc.adaptation import tempering_schedule
from jagslite.planner import planner
from jagslite.planner.rules import tempering
from jagslite.planner.state import PlannerState
from jagslite.results.diagnostics import compute_mean_ess
from jagslite.runtime.chain import Chain
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    compute_normal_log_density,
    patch_return_value,
)

COUNT = REFERENCE_DRAW_COUNT


def define_case(text, plan, draws=1500, **data):
    plan = {name: f"{sampler}, tempered" for name, sampler in plan.items()}
    return lambda reference: Case(reference, text, data, plan, {"samplers": "tempering"}, draws)


@define_case(
    "x ~ dnorm(1, 0.25)  y ~ dnorm(x * x, 1.0E6)", {"x": "slice on learned axes"}, 5000, y=9.0
)
def draw_unequal_modes(rng):
    x = rng.choice([-3, 3], COUNT) + rng.uniform(-1e-3, 1e-3, COUNT)
    return stats.norm.logpdf(x, 1, 2) + stats.norm.logpdf(9, x * x, 1e-3), {"x": x}


@define_case(
    "x ~ dflat()  y ~ dnorm(abs(x) * (1 + 2 * step(x)), 4)", {"x": "slice on learned axes"}, y=30.0
)
def draw_flat_prior(rng):
    x = rng.uniform(-40, 20, COUNT)
    return compute_normal_log_density([30.0], np.abs(x) * (1 + 2 * (x >= 0)), 4.0), {"x": x}


EFFECT_COUNTS = [3, 5, 4, 4, 2, 6, 4, 3, 5, 4, 7, 3]
VAGUE_DATA = [8.1, 9.9, 9.4, 8.3, 9.0, 10.2, 8.8, 9.5, 7.9, 9.1]


@define_case(
    """x ~ dnorm(0, 1.0E-4)  tau ~ dgamma(0.001, 0.001)  log_tau <- log(tau)
    for (i in 1:10) { y[i] ~ dnorm(x * x, tau) }""",
    {"x": "slice on learned axes", "tau": "integrated out"},
    y=VAGUE_DATA,
)
def draw_vague_priors(rng):
    x, log_tau = rng.uniform(-4, 4, COUNT), rng.uniform(-3, 3, COUNT)
    log_prior = 0.001 * (log_tau - np.exp(log_tau))
    log_likelihood = compute_normal_log_density(VAGUE_DATA, x * x, np.exp(log_tau))
    return log_prior + log_likelihood, {"x": x, "log_tau": log_tau}


@define_case(
    """x ~ dunif(-1, 11)  n ~ dpois(4)  one ~ dbern(step(abs(x - 5) - 4))
    y ~ dbin(0.3 + 0.4 * step(x - 5), n)""",
    {"x": "slice on learned axes", "n": "slice on learned axes"},
    one=1,
    y=3,
)
def draw_disconnected_support(rng):
    x, n = rng.uniform(-1, 11, COUNT), rng.poisson(4, COUNT)
    log_weights = stats.binom.logpmf(3, n, 0.3 + 0.4 * (x >= 5)) + np.log(np.abs(x - 5) >= 4)
    return log_weights, {"x": x, "n": n}


@define_case(
    """m ~ dnorm(0.5, 0.25)  s ~ dunif(0, 1)
    for (j in 1:12) { b[j] ~ dnorm(m, pow(s, -2))  y[j] ~ dpois(b[j] * b[j]) }""",
    {"b": "NUTS"},
    y=EFFECT_COUNTS,
)
def draw_noncentered_effects(rng):
    m, s = rng.normal(0.5, 2, COUNT), rng.uniform(0, 1, COUNT)
    b = rng.normal(m[:, None], s[:, None], (COUNT, 12))
    return stats.poisson.logpmf(EFFECT_COUNTS, b * b).sum(axis=1), {"m": m, "s": s, "b": b}


@define_case(
    "k ~ dbern(0.3)  x ~ dnorm(200 * k - 100, 100)  y ~ dt(x, 1.0E-4, 3)", {"k": "summed out"}, y=50
)
def draw_separated_prior(rng):
    k = rng.binomial(1, 0.3, COUNT)
    return stats.t.logpdf(50, 3, rng.normal(200 * k - 100, 0.1), 100), {"k": k}


@pytest.fixture(autouse=True)
def limit_replica_count(monkeypatch):
    """The run time is proportional to the number of replicas."""
    config = planner.DEFAULT_CONFIG
    symmetries = replace(config.symmetries, max_replica_count=10, scans_per_iteration=2)
    monkeypatch.setattr(planner, "DEFAULT_CONFIG", replace(config, symmetries=symmetries))


@pytest.mark.parametrize(
    "case",
    [
        draw_separated_prior,
        draw_unequal_modes,
        draw_flat_prior,
        draw_vague_priors,
        draw_disconnected_support,
        draw_noncentered_effects,
    ],
)
def test_posterior_matches_the_reference(case):
    assert_posterior_matches(case)


def test_a_wrong_swap_ratio_is_detected(monkeypatch):
    original = tempering.Program

    def build_program(outputs, *inputs, **options):
        return original(outputs * 0.1 if inputs else outputs, *inputs, **options)

    monkeypatch.setattr(tempering, "Program", build_program)
    assert_posterior_differs(draw_separated_prior)


def test_a_wrong_reference_draw_is_detected(monkeypatch):
    patch_return_value(
        monkeypatch, ReferenceDistribution, "build_draws", lambda x: (x[0], x[1] * x[1] * 0.01)
    )
    assert_posterior_differs(draw_separated_prior)


def test_random_effects_are_noncentered_in_each_replica():
    assert "non-centred" in str(draw_noncentered_effects.build_model().plan)


def test_warmup_equalizes_the_rejection_probabilities():
    model = draw_unequal_modes.build_model()
    chain = Chain.from_initial_values(model._compiled, 5, {})
    chain.run_iterations(790)
    totals, scan_count = chain.kernel_state.children["kernel0"].warmup
    rejections = 2 * totals / scan_count[0]
    assert rejections.max() < 1.5 * rejections.min() < 1.0


@pytest.mark.parametrize("seed", range(10))
def test_a_schedule_stays_increasing_and_keeps_its_ends(seed):
    rng = np.random.default_rng(seed)
    schedule = tempering_schedule.build_initial_schedule(int(rng.integers(3, 30)))
    rejections = np.clip(rng.uniform(-0.3, 1.3, len(schedule) - 1), 0, 1)
    updated = tempering_schedule.equalize_rejection(schedule, rejections)
    assert (np.diff(updated) > 0).all()
    assert updated[[0, -1]].tolist() == schedule[[0, -1]].tolist()
    unchanged = tempering_schedule.equalize_rejection(schedule, np.full_like(rejections, 0.3))
    np.testing.assert_allclose(unchanged, schedule, atol=1e-9)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_path_joins_the_normalized_reference_to_the_posterior(beta):
    text = "model { m ~ dflat()  tau ~ dgamma(0.001, 2)  y ~ dnorm(m, tau) }"
    joint = jagslite.Model(text, {"y": 1.0}, chains=1)._compiled.joint
    state, (m, tau) = PlannerState.from_joint(joint), (0.4, 1.5)
    variable = Expr(joint.dag, joint.dag.add_variables(1))
    terms = state.log_density.build_tempered_terms(variable)
    terms += scale_terms(ReferenceDistribution.from_joint(joint).log_ratio, 1.0 - variable)
    inputs = Expr(joint.dag, np.append(state.chain_variables, variable.refs))
    actual = evaluate(terms.build_sum(), inputs, [m, tau, beta])[0] + terms.offset
    reference = stats.cauchy.logpdf(m, scale=10) + stats.gamma.logpdf(tau, 0.1, scale=0.5)
    posterior = stats.gamma.logpdf(tau, 0.001, scale=0.5) + stats.norm.logpdf(1, m, tau**-0.5)
    assert actual == pytest.approx((1 - beta) * reference + beta * posterior)


def test_restored_chain_continues_identically():
    assert_restored_chain_continues(draw_noncentered_effects.build_model(), (0, 25, 12, 30))


def test_a_saved_fit_replays_its_tempered_chains(tmp_path):
    case = draw_noncentered_effects
    text, options = f"model {{ {case.text} }}", {"warmup": 60, "draws": 40, "seed": 2, "chains": 2}
    with pytest.warns(jagslite.ConvergenceWarning):
        fit = jagslite.sample(text, case.data, "m", samplers="tempering", cores=1, **options)
        both = jagslite.sample(text, case.data, ["m", "b"], samplers="tempering", **options)
    fit.save(tmp_path / "fit.npz")
    loaded = jagslite.load(tmp_path / "fit.npz")
    assert loaded["m"].shape == (2, 40)
    # The log likelihood needs `b`, which only a replay of the tempered chains gives.
    expected = stats.poisson.logpmf(EFFECT_COUNTS, both["b"] ** 2)
    np.testing.assert_allclose(loaded.log_likelihood()["y"], expected)


def test_exact_draws_need_no_replicas():
    model = jagslite.Model(
        "model { p ~ dbeta(1, 1)  y ~ dbin(p, 5) }", {"y": 2}, samplers="tempering"
    )
    assert model.plan["p"] == "integrated out"


def test_a_dirichlet_shape_that_switches_to_zero_keeps_both_submodels():
    text = """model { z ~ dbern(0.5)  p[1:3] ~ ddirch(c(1, 1, z))  y[1:3] ~ dmulti(p[], 5) }"""
    z = jagslite.sample(text, {"y": [3, 2, 0]}, "z", seed=1, samplers="tempering")["z"]
    # The marginal likelihoods are 1/6 and 1/21.
    assert abs(z.mean() - 2 / 9) < 4.5 * np.sqrt(2 / 9 * 7 / 9 / compute_mean_ess(z[None])[0])


def test_the_command_line_accepts_tempering(tmp_path, capsys):
    path = tmp_path / "model.bug"
    path.write_text("data { y <- 9 } model { x ~ dnorm(0, 0.25)  y ~ dnorm(x * x, 25) }")
    assert not cli.main(["check", str(path), "--samplers", "tempering"])
    assert "tempered" in capsys.readouterr().out
