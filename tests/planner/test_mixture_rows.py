"""The fused likelihood of a finite mixture keeps the density, its gradient and the posterior."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.library.mixture_likelihood import find_mixture_nodes, pool_components
from jagslite.mcmc.modes import search
from jagslite.mcmc.modes.target import BoundTarget
from jagslite.planner.analysis import mixture_rows
from tests.planner.test_normalizing_constants import compile_model, evaluate_terms
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_arguments,
)

N = 700
WEIGHTS = np.array([0.2, 0.3, 0.5])
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, N, 2))
X[::3, 0] = 0.0
COUNTS = RNG.poisson(3.0, (N, 2)).astype(float)
ANSWERS = RNG.integers(2, size=(N, 12)).astype(float)
INCOMPLETE = np.where(RNG.random((N, 2)) < 0.2, np.nan, Y)
OMEGA = np.array([[2.0, 0.6], [0.6, 1.0]])
# The observations, their data, and their log densities (row, element) given one row of t.
OBSERVATIONS = {
    "multivariate normal": (
        "y[i, 1:2] ~ dmnorm(t[z[i], 1:2], exp(t[z[i], 3]) * Omega)",
        {"y": Y, "Omega": OMEGA},
        lambda t: stats.multivariate_normal(t[:2], np.linalg.inv(np.exp(t[2]) * OMEGA)).logpdf(Y),
    ),
    "missing values": (
        "for (j in 1:2) { y[i, j] ~ dnorm(t[z[i], j], exp(t[z[i], 3])) }",
        {"y": INCOMPLETE},
        lambda t: np.nan_to_num(stats.norm.logpdf(INCOMPLETE, t[:2], np.exp(-t[2] / 2))),
    ),
    "repeated measures": (
        "for (j in 1:2) { y[i, j] ~ dnorm(t[z[i], 1] + t[z[i], 2] * x[i, j], exp(t[z[i], 3])) }",
        {"y": Y, "x": X},
        lambda t: stats.norm.logpdf(Y, t[0] + t[1] * X, np.exp(-t[2] / 2)),
    ),
    "large offset": (
        "y[i] ~ dnorm(1e6 + t[z[i], 1], exp(sum(t[z[i], 2:3])))",
        {"y": Y[:, 0] + 1e6},
        lambda t: stats.norm.logpdf(Y[:, 0], t[0], np.exp(-t[1:].sum() / 2)),
    ),
    "exposures": (
        "for (j in 1:2) { y[i, j] ~ dpois(e[i, j] * exp(t[z[i], j] + t[z[i], 3])) }",
        {"y": COUNTS, "e": np.exp(Y)},
        lambda t: stats.poisson.logpmf(COUNTS, np.exp(Y + t[:2] + t[2])),
    ),
    "repeated answers": (
        "for (j in 1:12) { y[i, j] ~ dbern(ilogit(sum(t[z[i], ]) / j)) }",
        {"y": ANSWERS},
        lambda t: stats.bernoulli.logpmf(ANSWERS, special.expit(t.sum() / np.arange(1, 13))),
    ),
    "impossible answers": (
        """for (j in 1:12) {
            y[i, j] ~ dbern(ilogit(sum(t[z[i], ]) / j) * step(j * t[z[i], 1] + 9))
        }""",
        {"y": ANSWERS},
        lambda t: stats.bernoulli.logpmf(
            ANSWERS, special.expit(t.sum() / np.arange(1, 13)) * (np.arange(1, 13) * t[0] > -9)
        ),
    ),
    "heavy tails": (
        "y[i] ~ dt(t[z[i], 1], exp(sum(t[z[i], 2:3])), 4)",
        {"y": Y[:, 0]},
        lambda t: stats.t.logpdf(Y[:, 0], 4, t[0], np.exp(-t[1:].sum() / 2)),
    ),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_density_and_gradient(name):
    observation, data, compute_log_densities = OBSERVATIONS[name]
    compiled = compile_model(
        f"""for (k in 1:3) {{ for (j in 1:3) {{ t[k, j] ~ dlogis(0, 1) }} }}
        for (i in 1:{N}) {{ z[i] ~ dcat(w)  {observation} }}""",
        w=WEIGHTS,
        **data,
    )
    terms, variables = compiled.planner_state.terms, compiled.graph.arrays["t"].refs.ravel()
    assert bool(len(find_mixture_nodes(terms))) == (name != "heavy tails")

    def compute_expected(point):
        rows = [compute_log_densities(t).reshape(N, -1).sum(axis=1) for t in point.reshape(3, 3)]
        likelihood = special.logsumexp(rows, b=WEIGHTS[:, None], axis=0).sum()
        return likelihood + stats.logistic.logpdf(point).sum()

    for point in np.random.default_rng(1).normal(size=(3, 9)):
        point[0], point[3] = -1.1, abs(point[3])  # some answers are impossible in one component
        actual = evaluate_terms(terms, variables, point)
        assert actual == pytest.approx(compute_expected(point), rel=1e-9)
        expected = [
            (compute_expected(point + step) - compute_expected(point - step)) / 2e-5
            for step in 1e-5 * np.eye(9)
        ]
        gradient = evaluate_gradient(terms.build_sum()[0], Expr(terms.dag, variables), point)
        np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-5)


CONTAMINATED = Y[:400, 0] + 2.0 * (np.arange(400) % 3 == 0)


@define_case(
    """m[1] <- 0  m[2] ~ dunif(0, 4)  p ~ dunif(0, 1)
    for (i in 1:400) { z[i] ~ dbern(p)  y[i] ~ dnorm(m[z[i] + 1], 1) }  shift <- m[2]""",
    {"z": "summed out"},
    draws=2000,
    y=CONTAMINATED,
)
def contaminated_normal(rng):
    shift, p = rng.uniform([1.2, 0.15], [2.8, 0.55], (20_000, 2)).T
    kernels = [np.exp(-0.5 * (CONTAMINATED[:, None] - mean) ** 2) for mean in (0.0, shift)]
    return np.log((1 - p) * kernels[0] + p * kernels[1]).sum(axis=0), {"shift": shift, "p": p}


def test_posterior_matches_importance_sampling():
    model = assert_posterior_matches(contaminated_normal)
    assert len(find_mixture_nodes(model._compiled.planner_state.terms))


def test_wrong_multiplicities_are_detected(monkeypatch):
    patch_arguments(
        monkeypatch, mixture_rows, "build_mixture_likelihood", lambda x, m, cost: (x, 2 * m, cost)
    )
    assert_posterior_differs(contaminated_normal)


def build_cluster_model(seed):
    """Return a mixture with 64 variables, and the means of its first coordinate."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 2, (5, 6))
    y = means[np.arange(500) % 5] + rng.normal(0, 0.7, (500, 6))
    text = """model {
        for (i in 1:500) {
            z[i] ~ dcat(w)  for (j in 1:6) { y[i, j] ~ dnorm(m[z[i], j], t[z[i], j]) }
        }
        for (k in 1:5) { for (j in 1:6) { m[k, j] ~ dnorm(0, 0.01)  t[k, j] ~ dgamma(1, 1) } }
        w ~ ddirch(rep(1, 5))
    }"""
    return jagslite.Model(text, {"y": y}, chains=2, seed=seed, cores=1), means[:, 0]


@pytest.mark.parametrize("seed", range(2))
def test_chains_find_every_cluster_under_one_labeling(seed):
    model, expected = build_cluster_model(seed)
    model.update(100)
    first, second = model.sample(100, ["m"], check=False)["m"].mean(axis=1)
    posterior_deviation = 0.07
    np.testing.assert_allclose(
        np.sort(first[:, 0]), np.sort(expected), atol=4 * posterior_deviation
    )
    np.testing.assert_allclose(first, second, atol=2 * posterior_deviation)


def test_pooled_form_averages_the_log_weights():
    compiled = compile_model(
        f"""for (k in 1:3) {{ m[k] ~ dlogis(0, 1) }}
        for (i in 1:{N}) {{ z[i] ~ dcat(w)  y[i] ~ dnorm(m[z[i]], 1) }}""",
        w=WEIGHTS,
        y=Y[:, 0],
    )
    pooled, point = pool_components(compiled.planner_state.terms), np.array([-1.0, 0.3, 2.0])
    log_weights = np.log(WEIGHTS) + stats.norm.logpdf(Y[:, :1], point)
    expected = log_weights.mean(axis=1).sum() + stats.logistic.logpdf(point).sum()
    actual = evaluate_terms(pooled, compiled.graph.arrays["m"].refs, point)
    assert actual == pytest.approx(expected, rel=1e-12)


def test_hessians_from_gradients_and_from_values_agree():
    state = build_cluster_model(0)[0]._compiled.planner_state
    bound = BoundTarget(state.kernels[0].target, np.zeros(len(state.dag.variables)), key=0)
    position = np.random.default_rng(0).normal(0, 0.3, (1, 1, bound.target.group_size))
    optima = search.Optima(
        position, np.full(position.shape, 0.002), bound.evaluate_points(position)
    )
    expected = search._difference_values(bound, optima)
    actual = np.tril(search._difference_gradients(bound, optima))
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())
