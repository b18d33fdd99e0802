"""Each rewrite and marginalisation keeps the integral of the density, against closed forms."""

import itertools

import numpy as np
import pytest
from scipy import integrate, special, stats

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.density.transform import Transform
from jagslite.ir.expr import Expr
from jagslite.planner.config.indicators import IndicatorConfig
from jagslite.planner.state import PlannerState
from tests.planner.configuration import override_config

X = np.linspace(-1, 2, 12)
Y = np.sin(3 * X) + X


def compile_model(text, **data):
    return jagslite.Model(f"model {{ {text} }}", data, chains=1, seed=1)._compiled


def evaluate_terms(terms, variables, values):
    return evaluate(terms.build_sum(), Expr(terms.dag, variables), values)[0] + terms.offset


def evaluate_planned_density(compiled, **values):
    state = compiled.planner_state
    variables = [compiled.graph.arrays[name].refs.ravel() for name in values]
    variables = np.concatenate([np.zeros(0, np.int64), *variables])
    assert sorted(variables) == sorted(state.chain_variables)
    return evaluate_terms(state.terms, variables, np.hstack([[], *values.values()]))


def compute_normal_evidence(y, design, noise_variance, prior_variance=1.0):
    covariance = prior_variance * design @ design.T + noise_variance * np.eye(len(y))
    return stats.multivariate_normal(cov=covariance).logpdf(y)


def compute_n_mixture_evidence(rate, p, counts):
    n = np.arange(max(counts), 2 * rate + 10 * max(counts) + 200)
    log_terms = stats.poisson.logpmf(n, rate) + stats.binom.logpmf(counts, n[:, None], p).sum(
        axis=1
    )
    return special.logsumexp(log_terms)


N_MIXTURE = "n ~ dpois(rate) for (j in 1:length(y)) { y[j] ~ dbin(p, n) }"
CASES = {
    "gamma": ("r ~ dgamma(2, 3) y ~ dpois(r)", {"y": 4}, {}, stats.nbinom.logpmf(4, 2, 3 / 4)),
    "beta": ("p ~ dbeta(2, 3) y ~ dbin(p, 9)", {"y": 4}, {}, stats.betabinom.logpmf(4, 9, 2, 3)),
    "Dirichlet": (
        "p ~ ddirch(c(1, 2, 3)) y ~ dmulti(p, 6)",
        {"y": [3, 2, 1]},
        {},
        stats.dirichlet_multinomial.logpmf([3, 2, 1], [1, 2, 3], 6),
    ),
    "truncated beta": (
        "p ~ dunif(0.2, 0.7) y ~ dbin(p, 9)",
        {"y": 4},
        {},
        np.log(np.diff(stats.beta.cdf([0.2, 0.7], 5, 6))[0] / 10 / 0.5),
    ),
    "bound from a constraint": (
        "p ~ dunif(0, 2) y ~ dbin(p, 9)", {"y": 4}, {}, np.log(1 / 10 / 2),
    ),
    "Gaussian block and sufficient statistics": (
        "a ~ dnorm(0, 1) b ~ dnorm(0, 1) s ~ dunif(0, 4) "
        "for (i in 1:12) { y[i] ~ dnorm(a + b * x[i], 1 / s^2) }",
        {"x": X, "y": Y},
        {"s": 0.7},
        compute_normal_evidence(Y, np.column_stack([np.ones(12), X]), 0.49) - np.log(4),
    ),
    "sheared Gaussian block": (
        "a ~ dflat() b ~ dflat() for (i in 1:2) { y[i] ~ dnorm(a + b * x[i], 3) }",
        {"x": [1.7e9, 1.7e9 + 4], "y": [1, 2]},
        {},
        -np.log(4),
    ),
    "sufficient statistics alone": (
        "m ~ dexp(1) for (i in 1:12) { y[i] ~ dnorm(m * m * x[i], 4) }",
        {"x": X, "y": Y},
        {"m": 0.9},
        stats.norm.logpdf(Y, 0.81 * X, 0.5).sum() - 0.9,
    ),
    "hidden Markov model": (
        "z[1] ~ dbern(0.3) for (t in 2:4) { z[t] ~ dbern(0.2 + 0.5 * z[t - 1]) } "
        "for (t in 1:4) { y[t] ~ dnorm(z[t], 1) }",
        {"y": Y[:4]},
        {},
        special.logsumexp([
            stats.bernoulli.logpmf(z, [0.3, *(0.2 + 0.5 * np.array(z[:3]))]).sum()
            + stats.norm.logpdf(Y[:4], z).sum()
            for z in itertools.product([0, 1], repeat=4)
        ]),
    ),
    "random index": (
        "k ~ dcat(c(1, 3)) for (j in 1:2) { r[j] ~ dgamma(j, 1) } y ~ dpois(r[k])",
        {"y": 2},
        {"r": [0.5, 2.0]},
        np.log(stats.poisson.pmf(2, [0.5, 2]) @ [0.25, 0.75])
        + stats.gamma.logpdf([0.5, 2], [1, 2]).sum(),
    ),
    "continuous equation": (
        "a ~ dnorm(0, 1) b ~ dnorm(0, 1) y ~ dsum(2 * a, 3 * b)",
        {"y": 1},
        {"b": 0.2},
        stats.norm.logpdf(0.2) + stats.norm.logpdf(1, 0.6, 2),
    ),
    "integer equation": (
        "a ~ dbin(0.3, 4) b ~ dbin(0.3, 5) y ~ dsum(a, b)",
        {"y": 3},
        {},
        stats.binom.logpmf(3, 9, 0.3),
    ),
    "censoring": (
        "t ~ dexp(2) d ~ dinterval(t, 1.5)", {"d": 1}, {}, -3.0,
    ),
    "thinning at a huge rate": (
        "p <- ilogit(eta) eta ~ dt(-40, 1, 1) n ~ dpois(exp(2 - eta)) y ~ dbin(p, n)",
        {"y": 4},
        {"eta": -40},
        stats.poisson.logpmf(4, np.exp(2)) + stats.cauchy.logpdf(0),
    ),
    **{
        f"{name} hierarchy at log concentration {k}": (
            f"k ~ dt({k}, 1, 1) {text}", data, {"k": k},
            stats.cauchy.logpdf(0) + (exact(np.exp(k)) if k < 20 else limit).sum(),
        )
        for k in (1.0, 9.0, 60.0)
        for name, text, data, exact, limit in [
            (
                "gamma", "for (i in 1:2) { r[i] ~ dgamma(exp(k), exp(k) / 3) y[i] ~ dpois(r[i]) }",
                {"y": [1, 5]}, lambda a: stats.nbinom.logpmf([1, 5], a, a / (a + 3)),
                stats.poisson.logpmf([1, 5], 3),
            ),
            (
                "beta", "for (i in 1:2) { p[i] ~ dbeta(exp(k), 3 * exp(k)) y[i] ~ dbin(p[i], 9) }",
                {"y": [1, 5]}, lambda a: stats.betabinom.logpmf([1, 5], 9, a, 3 * a),
                stats.binom.logpmf([1, 5], 9, 0.25),
            ),
            (
                "Dirichlet", "p ~ ddirch(exp(k) * c(1, 1, 2)) y ~ dmulti(p, 6)", {"y": [3, 2, 1]},
                lambda a: stats.dirichlet_multinomial.logpmf([3, 2, 1], [a, a, 2 * a], 6),
                stats.multinomial.logpmf([3, 2, 1], 6, [0.25, 0.25, 0.5]),
            ),
        ]
    },
    **{
        f"N-mixture at rate {rate}": (
            N_MIXTURE, {"rate": rate, "p": p, "y": y}, {}, compute_n_mixture_evidence(rate, p, y),
        )
        for rate, p, y in [
            (4.0, 0.4, [2, 0, 3]), (420.0, 0.01, [2, 6]), (500.0, 0.3, [160, 140, 151]),
            (1e4, 0.5, [5000, 4900, 5080]), (2e5, 1e-4, [25, 14]), (3000.0, 0.97, [2900, 2890]),
        ]
    },
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_planned_density_is_the_exact_marginal(name, monkeypatch):
    override_config(monkeypatch, indicators=IndicatorConfig(max_submodel_count=1))
    text, data, values, expected = CASES[name]
    actual = evaluate_planned_density(compile_model(text, **data), **values)
    assert actual == pytest.approx(expected, abs=1e-6)


def test_spike_and_slab_density_integrates_out_the_excluded_slab():
    text = """for (j in 1:2) { g[j] ~ dbern(0.3) b[j] ~ dnorm(0, 4) }
    for (i in 1:12) { y[i] ~ dnorm(g[1] * b[1] * x[i] + g[2] * b[2] * x[i]^2, 1) }"""
    state = compile_model(text, x=X, y=Y).planner_state
    # The chain holds the indicators, the effects and the predictor, in that order.
    actual = evaluate_terms(state.terms, state.chain_variables, np.hstack([1, 0, 0.8, 0, 0.8 * X]))
    expected = (
        np.log(0.3 * 0.7) + stats.norm.logpdf(0.8, 0, 0.5) + stats.norm.logpdf(Y, 0.8 * X).sum()
    )
    assert actual == pytest.approx(expected)


def test_augmentation_keeps_the_density_of_the_model(monkeypatch):
    override_config(monkeypatch, min_augmented_sequence_length=10, long_sequence_length=10)
    text = """x[1] ~ dnorm(0, 1) for (t in 2:12) { x[t] ~ dnorm(x[t - 1], 1) }
    for (t in 1:12) { y[t] ~ dbern(ilogit(x[t])) }"""
    y = np.arange(12) % 2
    compiled = compile_model(text, y=y)
    assert "Pólya-Gamma" in compiled.planner_state.assignments[0].label
    actual = evaluate_terms(compiled.planner_state.terms, compiled.graph.arrays["x"].refs, Y)
    prior = stats.norm.logpdf(np.diff(Y, prepend=0)).sum()
    assert actual == pytest.approx(prior + stats.bernoulli.logpmf(y, special.expit(Y)).sum())


def transform_prior(text, **data):
    """Return the log density of the coordinates of the prior, as a function."""
    state = PlannerState.from_joint(compile_model(text, y=0, **data).joint)
    prior = state.log_density.log_prior
    transform = Transform(state.latent, prior, state.chain_variables)
    return lambda u: evaluate_terms(transform.terms, transform.u, u) + prior.offset


@pytest.mark.parametrize(
    "prior",
    ["dnorm(1, 2)", "dgamma(3, 2)", "dnorm(0, 1) T(, 1)", "dunif(-2, 5)", "ddirch(c(2, 3))"],
)
def test_transformed_prior_integrates_to_one(prior):
    log_density = transform_prior(f"x ~ {prior} y ~ dnorm(sum(x * x), 1)")
    integral, _ = integrate.quad(lambda u: np.exp(log_density(u)), -20, 20, epsabs=1e-6)
    assert integral == pytest.approx(1, abs=1e-5)


def test_transformed_wishart_prior_has_the_bartlett_density():
    """With the identity as the scale, L₁₁² ~ χ²₄, L₂₂² ~ χ²₃ and L₂₁ ~ N(0, 1)."""
    log_density = transform_prior("x ~ dwish(R, 4) y ~ dnorm(x[1, 2], 1)", R=np.eye(2))
    log_scales, ratio = np.array([0.3, -0.2]), 0.6
    diagonal = stats.chi.logpdf(np.exp(log_scales), [4, 3]) + log_scales
    expected = diagonal.sum() + stats.norm.logpdf(ratio * np.exp(log_scales[1])) + log_scales[1]
    assert log_density([*log_scales, ratio]) == pytest.approx(expected)


@pytest.mark.parametrize("inverse_temperature", [0.0, 0.3, 1.0])
def test_tempered_density_keeps_the_prior_and_the_constraints(inverse_temperature):
    compiled = compile_model("m ~ dnorm(1, 4) for (i in 1:2) { y[i] ~ dpois(m) }", y=[2, 3])
    state = PlannerState.from_joint(compiled.joint)
    dag, m = state.dag, state.chain_variables
    beta = dag.add_variables(1)
    terms = state.log_density.build_tempered_terms(Expr(dag, beta))
    actual = evaluate_terms(terms, np.append(m, beta), [1.5, inverse_temperature])
    likelihood = stats.poisson.logpmf([2, 3], 1.5).sum()
    assert actual == pytest.approx(
        stats.norm.logpdf(1.5, 1, 0.5) + inverse_temperature * likelihood
    )
