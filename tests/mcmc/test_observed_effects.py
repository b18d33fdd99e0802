"""Latent variables with one noisy observation each, whose noise the data hardly determine."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.density import noncentering
from jagslite.density.transform import Transform
from jagslite.ir.expr import Expr
from jagslite.mcmc.adaptation import scale_collapse
from jagslite.numerics.optimization import maximize_lbfgs
from jagslite.planner.analysis.coordinates import find_transforms
from tests.reference_posterior import (
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    inject_density_error,
    patch_return_value,
)

RNG = np.random.default_rng(0)
SCALES = "process ~ dunif(0, 1) noise ~ dunif(0, 1) "
RESIDUALS = np.round(0.3 * RNG.standard_normal(12) - RNG.exponential(0.4, 12), 2)
SERIES = np.round(2 + np.cumsum(0.25 * RNG.standard_normal(10)) + 0.2 * RNG.standard_normal(10), 2)


def run_particles(rng, propose_mean):
    """Return importance draws for `SERIES`, whose states follow `propose_mean` from N(2, 1)."""
    process, noise = rng.random((2, 400_000))
    log_weights, states, mean, scale = 0.0, [], 2.0, 1.0
    for y in SERIES:
        variance = scale**2 + noise**2
        log_weights += stats.norm.logpdf(y, mean, np.sqrt(variance))
        gain = scale**2 / variance
        states.append(rng.normal(mean + gain * (y - mean), np.sqrt(gain) * noise))
        mean, scale = propose_mean(states[-1], process)
    return log_weights, {"process": process, "noise": noise, "x": np.transpose(states)}


def ricker(rng):
    return run_particles(rng, lambda x, process: (x + 0.4 - 0.05 * np.exp(x), process))


def growth(rng):
    return run_particles(rng, lambda x, process: (1.02 * x, np.abs(x) * process))


def frontier(rng):
    """A normal less an exponential variable has a density in closed form."""
    process, noise = rng.random((2, 200_000, 1))
    z = -RESIDUALS / noise - noise / process
    log_densities = RESIDUALS / process + 0.5 * (noise / process) ** 2 + special.log_ndtr(z)
    log_weights = (log_densities - np.log(process)).sum(axis=1)
    return log_weights, {"process": process[:, 0], "noise": noise[:, 0]}


def define_series(reference, state, observation, y=SERIES):
    text = f"""{SCALES} x[1] ~ dnorm(2, 1) for (t in 2:10) {{ {state} }}
      for (t in 1:10) {{ y[t] ~ {observation} }}"""
    return Case(reference, text, {"y": y}, {"noise": "NUTS"}, draws=2500)


RICKER_STATE = "x[t] ~ dnorm(x[t - 1] + 0.4 - 0.05 * exp(x[t - 1]), 1 / process^2)"
RICKER = define_series(ricker, RICKER_STATE, "dlnorm(x[t], 1 / noise^2)", np.exp(SERIES))
CASES = {
    "direct": RICKER,
    "innovations": define_series(
        ricker,
        "e[t] ~ dnorm(0, 1) x[t] <- x[t - 1] + 0.4 - 0.05 * exp(x[t - 1]) + process * e[t]",
        "dnorm(x[t], 1 / noise^2)",
    ),
    "multiplicative": define_series(
        growth,
        "rate[t] ~ dnorm(1.02, 1 / process^2) x[t] <- x[t - 1] * rate[t]",
        "dnorm(x[t], 1 / noise^2)",
    ),
    "bounded": Case(
        frontier,
        SCALES + "for (i in 1:12) { u[i] ~ dexp(1 / process) y[i] ~ dnorm(-u[i], 1 / noise^2) }",
        {"y": RESIDUALS},
        {"noise": "NUTS"},
        draws=2500,
    ),
}


def get_effects(model):
    transforms = find_transforms(model._compiled.planner_state.kernels)
    return next(each.noncentering._effects for each in transforms if each.noncentering)


@pytest.mark.parametrize("name", CASES)
def test_posterior_matches_importance_sampling(name):
    assert get_effects(assert_posterior_matches(CASES[name])).observations


def test_wrong_density_is_detected(monkeypatch):
    inject_density_error(monkeypatch, Transform, "build_program", 2)
    assert_posterior_differs(RICKER)


def test_restored_chain_continues():
    assert_restored_chain_continues(RICKER.build_model())


def build_effects(prior, mean, y):
    text = f"""model {{ {SCALES} for (i in 1:{len(y)}) {{ x[i] ~ {prior}(0, 1 / process^2)
        for (j in 1:{y.shape[1]}) {{ y[i, j] ~ dnorm({mean}, 1 / noise^2) }} }} }}"""
    samplers = dict.fromkeys(["x", "process", "noise"], "nuts")
    model = jagslite.Model(text, {"y": y}, chains=1, seed=1, samplers=samplers)
    return model, get_effects(model)


@pytest.mark.parametrize(
    ("prior", "mean", "solve", "differentiate"),
    [
        ("dnorm", "1 - 3 * x[i]", lambda y: (1 - y) / 3, lambda y: 3),
        ("dnorm", "2 * exp(x[i] + 1)", lambda y: np.log(y / 2) - 1, lambda y: y),
        ("dnorm", "log(x[i] + 20)", lambda y: np.exp(y) - 20, lambda y: np.exp(-y)),
        ("dlnorm", "x[i]", np.log, lambda y: y),
        ("dlnorm", "log(4 * x[i])", lambda y: y - np.log(4), lambda y: 1),
    ],
)
def test_approximation_is_centred_where_the_residual_is_zero(prior, mean, solve, differentiate):
    model, effects = build_effects(prior, mean, SERIES[:, None])
    noise = Expr(effects.x.dag, model._compiled.graph.arrays["noise"].refs)
    g, h = (evaluate(each, noise, 0.5) for each in effects.observations[2:])
    np.testing.assert_allclose(h, 4 * differentiate(SERIES) ** 2)
    np.testing.assert_allclose(g / h, solve(SERIES))


@pytest.mark.parametrize(
    ("mean", "replicate_count"), [("x[i]", 2), ("x[i] + exp(x[i])", 1), ("sum(x[])", 1)]
)
def test_replicates_and_residuals_without_a_solution_are_left_out(mean, replicate_count):
    y = np.random.default_rng(1).normal(size=(10, replicate_count))
    assert build_effects("dnorm", mean, y)[1].observations is None


def test_observation_that_an_exponential_cannot_reach_adds_nothing():
    model, _ = build_effects("dnorm", "exp(x[i])", (SERIES - 2)[:, None])
    model.update(300)
    assert np.ptp(np.asarray(model.sample(100, monitor=["x"])["x"]), axis=1).all()


def test_priors_that_run_against_the_ranks_make_no_cycle():
    text = f"""model {{ {SCALES} x[11] <- 0 for (t in 1:10) {{
        x[t] ~ dnorm(sin(x[t + 1]), 1 / process^2)
        y[t] ~ dnorm(x[t] + x[t + 1], 1 / noise^2) }} }}"""
    assert get_effects(jagslite.Model(text, {"y": SERIES}, chains=1)).observations is None


COUNTS, MEASUREMENTS = RNG.poisson(3, 8), np.round(RNG.normal(0, 1.2, 8), 2)


def define_independent_case(name, text, y, draw_x, compute_log_likelihood):
    """Return a case with a, b ~ N(0, 1/4) and noise ~ U(0.5, 2), whose x have a fixed prior."""

    def reference(rng):
        (a, b), noise = rng.normal(0, 0.5, (2, 400_000, 1)), rng.uniform(0.5, 2, (400_000, 1))
        log_weights = compute_log_likelihood(a, b, noise, draw_x(rng, (400_000, 8))).sum(axis=1)
        return log_weights, {"a": a[:, 0], "b": b[:, 0], "noise": noise[:, 0]}

    reference.__name__ = name
    text = f"a ~ dnorm(0, 4) b ~ dnorm(0, 4) noise ~ dunif(0.5, 2) for (i in 1:8) {{ {text} }}"
    return Case(reference, text, {"y": y}, {"x": "NUTS"}, draws=2500)


def define_normal_case(name, prior, mean, draw_x, compute_mean):
    return define_independent_case(
        name,
        f"x[i] ~ {prior} y[i] ~ dnorm({mean}, 1 / noise^2)",
        MEASUREMENTS,
        draw_x,
        lambda a, b, noise, x: stats.norm.logpdf(MEASUREMENTS, compute_mean(a, b, x), noise),
    )


NORMAL = "dnorm(0, 1)", np.random.Generator.standard_normal
EXPONENTIAL = "dexp(1)", np.random.Generator.standard_exponential
VANISHING_CURVATURE_CASES = [
    define_independent_case(
        "coefficient of a square",
        "x[i] ~ dunif(0, 1) y[i] ~ dpois(exp(1 + a - b * x[i]^2))",
        COUNTS + 1,
        np.random.Generator.random,
        lambda a, b, _, x: stats.poisson.logpmf(COUNTS + 1, np.exp(1 + a - b * x**2)),
    ),
    *(
        define_normal_case(mean, prior, mean, draw_x, compute_mean)
        for (prior, draw_x), mean, compute_mean in [
            (NORMAL, "a + exp(x[i])", lambda a, b, x: a + np.exp(x)),
            (NORMAL, "a + b * exp(x[i])", lambda a, b, x: a + b * np.exp(x)),
            (EXPONENTIAL, "a + b * log(x[i])", lambda a, b, x: a + b * np.log(x)),
            (EXPONENTIAL, "a + b * x[i]", lambda a, b, x: a + b * x),
        ]
    ),
]


@pytest.mark.parametrize("case", VANISHING_CURVATURE_CASES)
def test_posterior_matches_where_the_curvature_can_be_zero_or_negative(case):
    assert_posterior_matches(case)


def compute_noise_ess(observation, add_noise):
    """Return the ESS of the noise in a long series, which can fit its observations exactly."""
    rng, x = np.random.default_rng(2), np.full(300, 2.0)
    for t in range(1, len(x)):
        x[t] = x[t - 1] + 0.4 - 0.05 * np.exp(x[t - 1]) + 0.1 * rng.standard_normal()
    text = f"""model {{ {SCALES} x[1] ~ dnorm(2, 1) for (t in 2:300) {{ {RICKER_STATE} }}
      for (t in 1:300) {{ y[t] ~ {observation} }} }}"""
    model = jagslite.Model(text, {"y": add_noise(rng, x)}, chains=2, seed=1)
    model.update(500)
    return model.sample(500, monitor=["noise"]).summary().ess_bulk.min()


SMALL_NOISE = "dnorm(x[t], 1 / noise^2)", lambda rng, x: rng.normal(x, 0.03)
GAMMA_NOISE = (
    "dgamma(1 / noise^2, exp(-x[t]) / noise^2)",
    lambda rng, x: rng.gamma(25, np.exp(x) / 25),
)
IGNORE_WARNINGS = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")


@IGNORE_WARNINGS
def test_small_noise_mixes_only_with_coordinates_that_follow_it(monkeypatch):
    assert compute_noise_ess(*SMALL_NOISE) > 150
    patch_return_value(monkeypatch, noncentering, "find_observations", lambda _: None)
    assert compute_noise_ess(*SMALL_NOISE) < 50


@IGNORE_WARNINGS
def test_noise_that_is_not_normal_mixes_only_if_its_collapse_is_prevented(monkeypatch):
    assert compute_noise_ess(*GAMMA_NOISE) > 150
    patch_return_value(monkeypatch, scale_collapse, "_mark_collapsed_scales", np.zeros_like)
    assert compute_noise_ess(*GAMMA_NOISE) < 50


@pytest.mark.parametrize(
    ("replicate_count", "is_fixed"), [(1, True), (2, False), (5, False)], ids=str
)
def test_scale_is_fixed_only_where_the_effects_can_fit_every_observation(replicate_count, is_fixed):
    """The coordinates are log σ and x, where x ~ N(0, 1), y ~ N(x, σ²) and log σ ~ N(0, 1)."""
    rng = np.random.default_rng(replicate_count)
    y = rng.normal(rng.normal(size=(40, 1)), 0.3, (40, replicate_count))

    def compute_density(position):
        residuals, precision = y - position[1:, None], np.exp(-2 * position[0])
        squares = precision * np.square(residuals).sum()
        gradient = np.append(squares - y.size, precision * residuals.sum(axis=1)) - position
        return -y.size * position[0] - 0.5 * (squares + position @ position), gradient

    start, is_latent = np.zeros(41), np.arange(41) > 0
    optimum = scale_collapse.maximize_without_collapse(
        compute_density, start, is_latent, ~is_latent
    )
    if is_fixed:
        assert np.exp(optimum[0]) == pytest.approx(np.sqrt(np.square(y).mean()), rel=0.1)
    else:
        np.testing.assert_array_equal(optimum, maximize_lbfgs(compute_density, start))


@pytest.mark.parametrize("mean", ["x[i]", "exp(x[i])"], ids=["known h", "h of 0"])
def test_finite_difference_step_suits_observed_variables_without_a_normal_prior(monkeypatch, mean):
    """Their τ is nearly 0, and an exponential adds no curvature for a negative observation."""
    expansions = []

    def record_expansion(expansion):
        expansions.append(expansion)
        return expansion

    owner = noncentering.PartialNoncentering
    patch_return_value(monkeypatch, owner, "_expand_at_draws", record_expansion)
    text = f"""model {{ noise ~ dunif(0.5, 2)
      for (i in 1:8) {{ x[i] ~ dlogis(0, 1) y[i] ~ dnorm({mean}, 1 / noise^2) }} }}"""
    jagslite.Model(text, {"y": -np.abs(MEASUREMENTS)}, chains=1, seed=1).update(100)
    x, curvature = expansions[0].x, expansions[0].curvature
    np.testing.assert_allclose(curvature, 2 * stats.logistic.pdf(x), rtol=1e-3)
