"""Quadrature over activity centres, against Gauss-Legendre rules on the model's own formulas."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.ir.expr import Expr, unpack_vector
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.library import detection_grid, detection_integrals
from jagslite.library.detection_draws import draw_location
from jagslite.planner.analysis.detection_functions import DetectionIntegrands, build_operands
from jagslite.planner.rules import activity_centers
from tests.planner.test_logistic_effects import is_integrated
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    draw_categories,
    patch_return_value,
)

TRAPS = np.array([[1.0, 1.0], [1.0, 2.2], [2.1, 1.0], [2.0, 2.0], [3.2, 1.4], [3.8, 2.9]])
COUNTS = np.zeros((40, 6))
COUNTS[:14] = np.repeat(
    [
        [1, 0, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 0],
        [0, 1, 0, 2, 0, 0],
        [1, 0, 3, 0, 0, 0],
        [0, 0, 1, 0, 1, 0],
        [0, 0, 0, 0, 0, 2],
    ],
    [4, 3, 2, 1, 2, 2],
    axis=0,
)
LOCATIONS = """s[i, 1] ~ dunif(0, 4) s[i, 2] ~ dunif(0, 3)
    for (j in 1:6) { d2[i, j] <- pow(s[i, 1] - X[j, 1], 2) + pow(s[i, 2] - X[j, 2], 2) }"""


def build_rule(size, width=2.0, height=2.0):
    """Return the points and the weights, which sum to 1, of a rule on [0, width] × [0, height]."""
    nodes, weights = special.roots_sh_legendre(size)
    points = np.stack(np.meshgrid(width * nodes, height * nodes, indexing="ij"), axis=-1)
    return points.reshape(-1, 2), np.outer(weights, weights).ravel()


POINTS, WEIGHTS = build_rule(50, 4, 3)
D2 = np.square(POINTS[:, None] - TRAPS).sum(axis=2)


def build_integrands(seed):
    """Return variables, their values, the operands, and the points and a function of log weights.

    The seeds cover every kind of detector, sparse and saturated data, and detectors at the edges.
    """
    rng, dag, kinds = np.random.default_rng(seed), ExpressionGraph(), np.arange(9) % 3
    a = -rng.uniform(0.5, 1, (9, 2)) * [0.5, 6.0, 40.0][seed % 3]
    centers = rng.uniform(-1, 1, (9, 2)) * [0.3, 1.1][seed // 3 % 2]
    rates = np.where(kinds == detection_grid.BINOMIAL, 0.9, [0.3, 4.0][seed // 6 % 2])
    constants = np.log(rates) + (a * centers**2).sum(axis=1)
    detectors = np.column_stack([np.stack([a, -2 * a * centers], axis=2).reshape(9, 4), constants])
    detections = np.zeros((4, 9))
    detections[[1, 2, 2, 3], [1, 0, 2, 4]] = 1, 2, 1, 5
    counts = np.where(kinds == detection_grid.HAZARD, detections, 5 - detections * (kinds > 0))
    values = np.r_[detectors, detections @ detectors].ravel()
    x = Expr(dag, dag.add_variables(len(values)))
    rows = x.reshape(-1, 5)
    integrands = DetectionIntegrands(x, np.arange(4), rows[9:], rows[:9], kinds, counts)
    points, weights = build_rule(200)
    points -= 1
    design = np.c_[np.stack([points**2, points], axis=2).reshape(-1, 4), np.ones(len(points))]

    def compute_log_weights(values):
        q = values.reshape(-1, 5) @ design.T
        v = np.exp(q[:9])
        terms = [-v, np.log1p(-v * (kinds[:, None] == 1)), np.log(special.exprel(-v))]
        return q[9:] + counts @ np.choose(kinds[:, None], terms) + np.log(weights)

    return x, values, build_operands(integrands, np.arange(4)), points, compute_log_weights


@pytest.mark.parametrize("seed", range(12))
def test_integrals_meet_the_tolerance_and_have_their_gradient(seed):
    x, values, operands, _, compute_log_weights = build_integrands(seed)
    log_means = unpack_vector(detection_integrals.build_log_means(*operands), 4)
    expected = special.logsumexp(compute_log_weights(values), axis=1)
    np.testing.assert_allclose(
        evaluate(log_means, x, values), expected, rtol=0, atol=detection_integrals.TOLERANCE
    )
    step, seeds = 1e-6 * np.random.default_rng(0).normal(size=len(values)), np.arange(1.0, 5.0)
    above, below = (special.logsumexp(compute_log_weights(values + s), 1) for s in (step, -step))
    gradient = evaluate_gradient(log_means.dot(seeds), x, values)
    assert gradient @ step == pytest.approx(seeds @ (above - below) / 2, rel=1e-3)


@pytest.mark.parametrize("seed", [1, 5, 6, 10])
def test_draws_follow_the_integrand(seed):
    x, values, operands, points, compute_log_weights = build_integrands(seed)
    index, result = np.arange(1600) % 4, detection_integrals.build_log_means(*operands)
    draws = draw_location(x.dag.allocate_stream_ids(1600), index, result, *operands, shape=(2,))
    draws = evaluate(draws, x, values)
    assert len(np.unique(draws)) > 0.99 * draws.size
    for m, weights in enumerate(special.softmax(compute_log_weights(values), axis=1)):
        for axis in (0, 1):
            marginal = weights.reshape(200, 200).sum(axis=1 - axis)
            cdf = marginal.cumsum() - marginal / 2
            uniforms = np.interp(draws[index == m, axis], points[:200, 1], cdf)
            assert stats.kstest(uniforms, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_invalid_operands_give_nan(value):
    x, values, operands, *_ = build_integrands(1)
    values[[0, 2]] = value
    log_means = unpack_vector(detection_integrals.build_log_means(*operands), 4)
    assert np.isnan(evaluate(log_means, x, values)).all()


def compile_detection_model(observations, locations=LOCATIONS, priors="", **data):
    text = f"""psi ~ dunif(0, 1) p0 ~ dunif(0, 1) {priors or "a ~ dunif(0, 9)"}
    for (i in 1:40) {{ z[i] ~ dbern(psi) {locations} for (j in 1:6) {{ {observations} }} }}"""
    return compile_model(text, X=TRAPS, **{"y": COUNTS, **data})


def compute_log_marginal(pmf, y=COUNTS, psi=0.6):
    """`pmf` has the probabilities of `y` given presence, as (individual, point, trap)."""
    return np.log(psi * pmf.prod(axis=2) @ WEIGHTS + (1 - psi) * ~y.any(axis=1)).sum()


HALF_NORMAL = 0.3 * np.exp(-1.2 * D2)
BINOMIAL = stats.binom.pmf(COUNTS[:, None], 3, HALF_NORMAL)
HAZARD = stats.binom.pmf(COUNTS[:, None], 3, -np.expm1(-HALF_NORMAL))


@pytest.mark.parametrize(
    ("observations", "pmf"),
    [
        ("y[i, j] ~ dbin(z[i] * p0 * exp(-a * d2[i, j]), 3)", BINOMIAL),
        ("y[i, j] ~ dbin(p0 * exp(-a * d2[i, j]), 3 * z[i])", BINOMIAL),
        (
            "d[i, j] <- sqrt(d2[i, j]) y[i, j] ~ dbin(exp(-a * d[i, j] * d[i, j]) * p0 * z[i], 3)",
            BINOMIAL,
        ),
        (
            "d[i, j] <- pow(d2[i, j], 0.5) y[i, j] ~ dbin(z[i] * p0 * exp(-a * d[i, j]^2), 3)",
            BINOMIAL,
        ),
        ("y[i, j] ~ dbin(z[i] * (1 - exp(-p0 * exp(-a * d2[i, j]))), 3)", HAZARD),
        ("cloglog(p[i, j]) <- log(p0) - a * d2[i, j] y[i, j] ~ dbin(z[i] * p[i, j], 3)", HAZARD),
        (
            "y[i, j] ~ dpois(z[i] * j * p0 * exp(-a * d2[i, j]))",
            stats.poisson.pmf(COUNTS[:, None], np.arange(1, 7) * HALF_NORMAL),
        ),
    ],
    ids=["binomial", "size", "distance", "power", "hazard", "cloglog", "Poisson"],
)
def test_the_marginal_density_for_each_observation_model(observations, pmf):
    actual = evaluate_planned_density(compile_detection_model(observations), psi=0.6, p0=0.3, a=1.2)
    assert actual == pytest.approx(compute_log_marginal(pmf) - np.log(9), abs=1e-4)


def test_an_unbounded_rate_of_decay_and_known_presence():
    compiled = compile_detection_model(
        "y[i, j] ~ dbin(z[i] * p0 * exp(-a * d2[i, j]), 3)",
        priors="a ~ dnorm(0, 1)",
        z=np.where(COUNTS.any(axis=1), 1, np.nan),
    )
    actual = evaluate_planned_density(compiled, psi=0.6, p0=0.3, a=1.2)
    expected = compute_log_marginal(BINOMIAL) + stats.norm.logpdf(1.2)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_partly_observed_class_and_a_behavioral_response():
    sex = np.r_[np.arange(10) % 2, np.full(30, np.nan)]
    y = 1.0 * (COUNTS[:, :, None] > [0, 1])
    previous = np.stack([0 * y[:, :, 0], y[:, :, 0]], axis=2)
    compiled = compile_detection_model(
        """for (k in 1:2) {
          y[i, j, k] ~ dbern(z[i] * p0 * (1 + C[i, j, k]) / 2 * exp(-a[sex[i] + 1] * d2[i, j]))
        }""",
        LOCATIONS + " sex[i] ~ dbern(0.25)",
        "for (k in 1:2) { a[k] ~ dunif(1, 2) }",
        y=y,
        C=previous,
        sex=sex,
    )
    likelihood = 0.0
    for value, (prior, a) in enumerate([(0.75, 1.1), (0.25, 1.9)]):
        p = 0.15 * (1 + previous[:, None]) * np.exp(-a * D2)[:, :, None]
        present = np.where(y[:, None], p, 1 - p).prod(axis=(2, 3)) @ WEIGHTS
        likelihood += prior * (sex != 1 - value) * (0.6 * present + 0.4 * ~COUNTS.any(axis=1))
    actual = evaluate_planned_density(compiled, psi=0.6, p0=0.3, a=[1.1, 1.9])
    assert actual == pytest.approx(np.log(likelihood).sum(), abs=1e-4)


@define_case(
    f"""psi ~ dbeta(6, 4) p0 ~ dbeta(4, 8) sigma ~ dunif(0.4, 0.9)
    for (i in 1:40) {{
      z[i] ~ dbern(psi)
      {LOCATIONS}
      for (j in 1:6) {{ y[i, j] ~ dbin(z[i] * p0 * exp(-d2[i, j] / (2 * sigma^2)), 3) }}
    }}
    total <- sum(z) centers <- c(s[1, 1], s[10, 2], s[40, 1], z[40] * s[40, 2])""",
    {"z": "summed out", "s": "integrated out"},
    draws=1000,
    y=COUNTS,
    X=TRAPS,
)
def spatial_capture(rng, count=4000):
    psi, p0, sigma = rng.beta(6, 4, count), rng.beta(4, 8, count), rng.uniform(0.4, 0.9, count)
    points, weights = build_rule(18, 4, 3)
    d2 = np.square(points[:, None] - TRAPS).sum(axis=2)
    p = p0[:, None, None] * np.exp(-d2 / (2 * sigma[:, None, None] ** 2))
    histories, inverse, repeats = np.unique(COUNTS, axis=0, return_inverse=True, return_counts=True)
    joint = np.exp(np.log(p) @ histories.T + np.log1p(-p) @ (3 - histories.T))
    joint *= psi[:, None, None] * weights[:, None]
    marginals = joint.sum(axis=1) + np.outer(1 - psi, ~histories.any(axis=1))
    missed = 1 - (1 - psi) / marginals[:, 0]
    z = rng.random(count) < missed
    first, tenth = (points[draw_categories(rng, joint[:, :, inverse[i]])] for i in (0, 9))
    last = points[draw_categories(rng, np.where(z[:, None], joint[:, :, 0], weights))]
    return np.log(marginals) @ repeats, {
        "psi": psi,
        "p0": p0,
        "sigma": sigma,
        "total": 14.0 + rng.binomial(26, missed),
        "centers": np.transpose([first[:, 0], tenth[:, 1], last[:, 0], z * last[:, 1]]),
    }


def test_posterior_of_parameters_population_size_and_centers():
    assert_posterior_matches(spatial_capture)


def test_wrong_integrals_are_detected(monkeypatch):
    def halve_counts(integrands):
        return integrands._replace(counts=0.5 * integrands.counts)

    patch_return_value(monkeypatch, activity_centers, "expand_likelihoods", halve_counts)
    assert_posterior_differs(spatial_capture)


@pytest.mark.parametrize(
    ("probability", "locations"),
    [
        ("p0 * exp(-a * sqrt(d2[i, j]))", LOCATIONS),
        ("p0 * exp(-a * d2[i, j] - 1e-3 * s[i, 1] * s[i, 2])", LOCATIONS),
        ("p0 * exp(-a * d2[i, j] - step(a - 8) * sqrt(d2[i, j]))", LOCATIONS),
        ("p0 * exp(-a * d2[i, j]) * step(9 - d2[i, j])", LOCATIONS),
        ("0.01 + 0.9 * p0 * exp(-a * d2[i, j])", LOCATIONS),
        ("2 * p0 * exp(-a * d2[i, j])", LOCATIONS),
        ("p0 * exp(-a * d2[i, j]) * z[1]", LOCATIONS.replace("dunif(0, 3)", "dunif(0, 3 + i)")),
        ("p0 * exp(-a * d2[i, j])", LOCATIONS.replace("dunif(0, 3)", "dnorm(0, 3)")),
        ("p0 * exp(-a * d2[i, j] - d2[1, j])", LOCATIONS),
        ("p0 * exp(-a * d2[i, j] - e[i])", LOCATIONS + " e[i] ~ dexp(1)"),
    ],
    ids=range(10),
)
def test_other_models_are_rejected(probability, locations):
    observations = f"y[i, j] ~ dbin(z[i] * {probability}, 3)"
    assert not is_integrated(compile_detection_model(observations, locations))


@pytest.mark.parametrize("factor", [0, 20])
def test_data_with_no_or_very_many_detections_are_rejected(factor):
    observations = "y[i, j] ~ dbin(z[i] * p0 * exp(-a * d2[i, j]), 90)"
    assert not is_integrated(compile_detection_model(observations, y=factor * COUNTS))


def test_a_chain_leaves_a_scale_that_is_too_small_for_the_grid():
    text, data = f"model {{ {spatial_capture.text} }}", spatial_capture.data
    options = {"monitor": "sigma", "chains": 1, "seed": 1, "draws": 300, "warmup": 100}
    wide, narrow = (text.replace("0.4, 0.9", bounds) for bounds in ("0, 0.9", "0, 1e-4"))
    assert jagslite.sample(wide, data, inits={"sigma": 1e-4}, **options)["sigma"].min() > 0.2
    with pytest.raises(jagslite.ModelError, match="reaches a numerical limit"):
        jagslite.sample(narrow, data, **options)
