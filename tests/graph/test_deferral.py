"""Large regressions: their summaries against SciPy's densities, and their deferred nodes."""

import numpy as np
import pytest
from scipy import special, stats

from jagslite import data as data_files
from jagslite.codegen.program import evaluate
from jagslite.density.log_density import LogDensity
from jagslite.errors import Error
from jagslite.graph import arrays
from jagslite.graph.build import build_graph
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.language import parse_text
from jagslite.library.design_matrices import thin_row_sums
from jagslite.planner.large_regressions import summarize_rows

ROW_COUNT = 700
_rng = np.random.default_rng(1)
X, Z = _rng.normal(0.5, 1, (ROW_COUNT, 3)), _rng.normal(size=ROW_COUNT)
W, SIZES = _rng.uniform(0.5, 2, ROW_COUNT), _rng.integers(0, 9, ROW_COUNT)
REAL, BINARY = _rng.normal(2, 1, ROW_COUNT), _rng.integers(0, 2, ROW_COUNT)
COUNTS, ORDER = _rng.binomial(SIZES, 0.4), _rng.permutation(ROW_COUNT)
DATA = {"N": ROW_COUNT, "X": X, "z": Z, "w": W, "n": SIZES, "order": ORDER + 1}
DATA |= {"D": np.column_stack([np.ones(ROW_COUNT), BINARY, 1 - BINARY]), "zero": 0 * Z}
A, B, TAU = 0.3, np.array([0.5, -0.7, 0.2]), 1.7
PRIORS = "a ~ dnorm(0, 1)  for (k in 1:3) { b[k] ~ dnorm(0, 1) }  tau ~ dexp(1)"

# The definition of `mu[i]` or of `mu`, and its value.
PREDICTORS = {
    "mu[i] <- inprod(X[i, ], b)": X @ B,
    "mu[i] <- a + inprod(b[1:2], X[i, 2:3])": A + X[:, 1:] @ B[:2],
    "mu[i] <- b %*% X[i, ] - a * z[i]": X @ B - A * Z,
    "mu[i] <- sum(X[i, ] * b) / tau": X @ B / TAU,
    "mu[i] <- inprod(X[order[i], ], b)": X[ORDER] @ B,
    "mu[i] <- inprod(X[i, 1:3] - 1, b * tau) + 2": (X - 1) @ B * TAU + 2,
    "mu[i] <- inprod(D[i, ], b) + a * zero[i]": DATA["D"] @ B,
    "mu[i] <- a + b[1] * X[i, 1] - (b[2] + b[3] * w[i]) * z[i]": (
        A + B[0] * X[:, 0] - (B[1] + B[2] * W) * Z
    ),
    "mu[i] <- -b[1] * (z[i] - mean(z)) + exp(a) * i / N": (
        -B[0] * (Z - Z.mean()) + np.exp(A) * np.arange(1, ROW_COUNT + 1) / ROW_COUNT
    ),
    "mu[i] <- b[1] * (z[i] - a) / w[i] + log(w[i])": B[0] * (Z - A) / W + np.log(W),
    "mu <- X %*% b": X @ B,
    "mu[1:N] <- a + X[1:N, 1:2] %*% b[2:3] + z * b[1]": A + X[:, :2] @ B[1:] + Z * B[0],
    "f <- X %*% b  mu[] <- f - a * log(w)": X @ B - A * np.log(W),
}
# A distribution, its observations, and their log densities given `mu`.
LIKELIHOODS = {
    "dnorm(mu[i], tau)": (REAL, lambda mu: stats.norm.logpdf(REAL, mu, TAU**-0.5)),
    "dnorm(mu[i] + 1, w[i] / tau)": (
        REAL,
        lambda mu: stats.norm.logpdf(REAL, mu + 1, np.sqrt(TAU / W)),
    ),
    "dnorm(mu[i], pow(w[i], -2))": (REAL, lambda mu: stats.norm.logpdf(REAL, mu, W)),
    "dbern(ilogit(mu[i]))": (BINARY, lambda mu: special.log_expit((2 * BINARY - 1) * mu)),
    "dbern(phi(mu[i]))": (BINARY, lambda mu: special.log_ndtr((2 * BINARY - 1) * mu)),
    "dbin(ilogit(mu[i]), n[i])": (
        COUNTS,
        lambda mu: stats.binom.logpmf(COUNTS, SIZES, special.expit(mu)),
    ),
    "dbin(ilogit(mu[i]), 8)": (COUNTS, lambda mu: stats.binom.logpmf(COUNTS, 8, special.expit(mu))),
    "dpois(w[i] * exp(mu[i]))": (COUNTS, lambda mu: stats.poisson.logpmf(COUNTS, W * np.exp(mu))),
}


@pytest.fixture(autouse=True)
def defer_small_arrays(monkeypatch):
    monkeypatch.setattr(arrays, "MIN_DEFERRED_SIZE", ROW_COUNT)


def build_regression(predictor, likelihood, y, defers_rows=True, **data):
    inside, outside = (predictor, "") if "[i]" in predictor else ("", predictor)
    text = f"model {{ {outside} for (i in 1:N) {{ {inside} y[i] ~ {likelihood} }} {PRIORS} }}"
    return build_graph(parse_text(text), data_files.load(DATA | {"y": y} | data), 0, defers_rows)


def evaluate_at_parameters(graph, x):
    variables = np.concatenate([graph.arrays[name].refs for name in ("a", "b", "tau")])
    return evaluate(x, Expr(graph.dag, variables), np.array([A, *B, TAU]))


def multiply_rows(graph):
    return summarize_rows(graph, keeps_products=True)


def build_log_likelihood(joint):
    terms = LogDensity.from_joint(joint).log_likelihood
    return terms.build_sum() + float(terms.offset)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("predictor", PREDICTORS)
def test_summary_and_rows_have_the_exact_likelihood(predictor, likelihood):
    (y, compute_log_densities), mu = LIKELIHOODS[likelihood], PREDICTORS[predictor]
    graph = build_regression(predictor, likelihood, y)
    assert len(graph.regressions) == 1 and len(graph.dag) < 30
    assert graph.counts()["observed"] == ROW_COUNT
    expected = compute_log_densities(mu).sum()
    for build_joint in (summarize_rows, multiply_rows, Joint):
        total = build_log_likelihood(build_joint(graph))
        np.testing.assert_allclose(evaluate_at_parameters(graph, total), expected, rtol=1e-10)
    means = Expr(graph.dag, graph.arrays["mu"].refs)
    np.testing.assert_allclose(evaluate_at_parameters(graph, means), mu, atol=1e-12)


@pytest.mark.parametrize(
    ("predictor", "likelihood", "y"),
    [
        ("mu[i] <- exp(b[1] * z[i]) + a", "dnorm(mu[i], tau)", REAL),
        ("mu[i] <- (a + b[1] * z[i]) * (a + w[i])", "dnorm(mu[i], tau)", REAL),
        ("mu[i] <- a / (b[1] + z[i])", "dnorm(mu[i], tau)", REAL),
        ("mu[i] <- b[1 + (z[i] > 0)] * w[i]", "dnorm(mu[i], tau)", REAL),
        ("mu[i] <- a * z[i]", "dnorm(mu[order[i]], tau)", REAL),
        ("mu[N + 1 - i] <- a * z[i]", "dnorm(mu[i], tau)", REAL),
        ("mu[i] <- a * z[i]", "dnorm(mu[i], tau + w[i])", REAL),
        ("mu[i] <- a * z[i]", "dnorm(mu[i], tau * z[i])", REAL),
        ("mu[i] <- a * z[i]", "dnorm(mu[i], exp(b[1] * z[i]))", REAL),
        ("mu[i] <- a * z[i]", "dnorm(mu[i], tau) T(-5, )", REAL),
        ("mu[i] <- a * z[i]", "dnorm(mu[i], tau)", np.where(Z < 1, np.nan, REAL)),
        ("mu[i] <- a * z[i]", "dnorm(mu[i], tau)", np.append(REAL, 0.0)),
        ("mu[i] <- a * z[i]", "dnorm(exp(mu[i]), tau)", REAL),
        ("mu[i] <- a * z[i]", "dt(mu[i], tau, 4)", REAL),
        ("mu[i] <- a * z[i]", "dbern(0.9 * ilogit(mu[i]))", BINARY),
        ("mu[i] <- a * z[i]", "dbern(ilogit(mu[i]))", COUNTS),
        ("mu[i] <- a * z[i]", "dbin(ilogit(mu[i]), 2)", COUNTS),
        ("mu[i] <- a * z[i]", "dbin(ilogit(mu[i]), round(9 + tau))", COUNTS),
        ("mu[i] <- a * z[i]", "dpois(exp(mu[i]))", COUNTS + 0.5),
        ("mu[i] <- a * z[i]", "dpois(exp(mu[i]))", COUNTS - 1),
        ("mu[i] <- a * z[i]", "dpois(exp(mu[i]))", COUNTS * 1e12),
        ("mu[i] <- a * z[i]", "dpois(n[i] * exp(mu[i]))", COUNTS),
    ],
)
def test_other_likelihoods_keep_their_rows(predictor, likelihood, y):
    graph = build_regression(predictor, likelihood, y)
    assert not graph.regressions
    assert sum(len(f) for f in graph.factors if f.array.name == "y") == ROW_COUNT


@pytest.mark.parametrize(
    ("predictor", "data"),
    [
        ("mu[i] <- inprod(X[i, ], b)", {"X": np.where(X > 3, np.nan, X)}),
        ("mu[i] <- inprod(X[i, ], b)", {"X": X[:, :2]}),
        ("mu[i] <- inprod(X[i, ], b)", {"X": X[1:]}),
        ("mu[i] <- inprod(X[i, 2:4], b)", {}),
        ("mu[i] <- a * X[i, 1.5]", {}),
        ("mu[i] <- a * X[i]", {}),
        ("mu[i] <- a * X[i, ]", {}),
        ("mu[i] <- a * log(z[i])", {}),
        ("mu[i] <- a * absent[i]", {}),
        ("mu[i] <- a * z[i]", {"mu": Z}),
        ("mu[1:9] <- X %*% b", {}),
        ("mu <- X %*% b[1:2]", {}),
    ],
)
def test_errors_are_those_of_a_small_model(monkeypatch, predictor, data):
    with pytest.raises(Error) as deferred:
        build_regression(predictor, "dnorm(mu[i], tau)", REAL, **data)
    monkeypatch.setattr(arrays, "MIN_DEFERRED_SIZE", 10**9)
    with pytest.raises(Error) as expected:
        build_regression(predictor, "dnorm(mu[i], tau)", REAL, **data)
    assert str(deferred.value) == str(expected.value)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_missing_responses_have_the_distributions_of_their_rows(likelihood):
    (y, compute_log_densities), is_missing = LIKELIHOODS[likelihood], Z > 2
    predictor = "mu[i] <- b %*% X[i, ] - a * z[i]"
    graph = build_regression(predictor, likelihood, np.where(is_missing, np.nan, y))
    assert graph.regressions and graph.counts()["observed"] == (~is_missing).sum()
    expected = compute_log_densities(PREDICTORS[predictor])
    for build_joint in (summarize_rows, Joint):
        joint = build_joint(graph)
        total = evaluate_at_parameters(graph, build_log_likelihood(joint))
        np.testing.assert_allclose(total, expected[~is_missing].sum())
    (missing,) = (factor for factor in joint.forward if factor.array.name == "y")
    np.testing.assert_array_equal(missing.x.refs, graph.arrays["y"].refs[is_missing])
    densities = missing.distribution.log_density(missing.x.wrap_operand(y[is_missing]))
    np.testing.assert_allclose(evaluate_at_parameters(graph, densities), expected[is_missing])


def test_variables_do_not_depend_on_when_rows_are_created():
    predictor = "mu[i] <- a * b[1] * z[i]  copy[i] ~ dnorm(mu[i], 1)"
    deferred, expanded = (
        build_regression(predictor, "dnorm(mu[i], tau)", REAL, flag) for flag in (True, False)
    )
    assert deferred.regressions and not expanded.regressions
    np.testing.assert_array_equal(deferred.dag.variables, expanded.dag.variables)


def test_design_matrix_is_a_view_of_the_data():
    graph = build_regression("mu <- X %*% b", "dnorm(mu[i], tau)", REAL)
    (block,) = graph.regressions[0].predictor.blocks
    assert np.shares_memory(block.values, graph.data["X"])
    assert "refs" not in vars(graph.arrays["X"])


def test_summary_of_normal_rows_is_accurate_far_from_the_origin():
    z, y = 1e9 + Z, A + B[0] * (1e9 + Z) + REAL
    graph = build_regression("mu[i] <- a + b[1] * z[i]", "dnorm(mu[i], tau)", y, z=z)
    total = build_log_likelihood(summarize_rows(graph))
    expected = stats.norm.logpdf(REAL, 0, TAU**-0.5).sum()
    np.testing.assert_allclose(evaluate_at_parameters(graph, total), expected, rtol=1e-5)


def test_thinned_sum_scales_up_every_seventh_row():
    graph = build_regression("mu <- X %*% b", "dbern(ilogit(mu[i]))", BINARY)
    total = thin_row_sums(build_log_likelihood(summarize_rows(graph)), 100)
    expected = 7 * special.log_expit((2 * BINARY - 1) * (X @ B))[::7].sum()
    np.testing.assert_allclose(evaluate_at_parameters(graph, total), expected)
