import itertools

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.data import load
from jagslite.density.checks import support_limits
from jagslite.dialects import nimble
from jagslite.language import parse
from jagslite.planner.rules import partitions
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    define_case,
    inject_density_error,
)

N = REFERENCE_DRAW_COUNT
Y = [-1.2, 0.3, 2.5, 2.0]
ROWS = np.array([[0.5, 1.0], [-1.0, -0.4], [0.2, 0.9]])


@define_case(
    """v ~ dinvgamma(6, scale = 8)  s <- sqrt(v)
    for (i in 1:2) { y[i] ~ dnorm(0, sd = s)  y[i + 2] ~ dnorm(0, var = 2 * v) }""",
    {"v": "integrated out"},
    y=Y,
)
def inverse_gamma_variance(rng):
    v = 8 / rng.gamma(6, size=N)
    return compute_normal_log_density(Y, 0, 1 / np.outer(v, [1, 1, 2, 2])), {"v": v}


@define_case(
    """S[1:2, 1:2] ~ dinvwish(S = 9 * diag(2), df = 12)
    for (i in 1:3) y[i, 1:2] ~ dmnorm(c(0, 0), cov = S[1:2, 1:2])""",
    {"S": "conjugate inverse Wishart"},
    y=ROWS,
)
def inverse_wishart_covariance(rng):
    return 0, {"S": stats.invwishart(15, 9 * np.eye(2) + ROWS.T @ ROWS).rvs(20_000, rng)}


@define_case(
    """a ~ dnorm(0, sd = 1)  b ~ dhalfflat()  y ~ dnorm(b, sd = 1)
    one ~ dconstraint(a < b & a >= -1)  zero ~ dconstraint(a > 1 | b > 3)""",
    {},
    y=0.5,
    one=1,
    zero=0,
)
def constraints(rng):
    a, b = rng.normal(size=N), rng.normal(0.5, size=N)
    return np.log((b > 0) & (a < b) & (a >= -1) & (a <= 1) & (b <= 3)), {"a": a, "b": b}


@define_case("s ~ dnorm(0, 1)  y ~ dnorm(0, sd = s)", {}, y=0.7)
def positive_standard_deviation(rng):
    s = np.abs(rng.normal(size=N))
    return stats.norm.logpdf(0.7, 0, s), {"s": s}


def draw_partitions(rng, conc, count):
    """Return labels from 0, in order of appearance, by seating one customer after another."""
    labels, rows = np.zeros((N, count), int), np.arange(N)
    for i in range(1, count):
        is_new = rng.random(N) < conc / (conc + i)
        joined = labels[rows, rng.integers(i, size=N)]
        labels[:, i] = np.where(is_new, labels[:, :i].max(axis=1) + 1, joined)
    return labels


MIXTURE = """conc ~ dgamma(3, 2)  z[1:4] ~ dCRP(conc, size = 4)
for (k in 1:M) { mu[k] ~ dnorm(%s, sd = 2) }
for (i in 1:4) { m[i] <- mu[z[i]]  y[i] ~ dnorm(m[i], sd = 1)  same[i] <- z[i] == z[3] }"""


def draw_mixture(rng, label_count, prior_mean):
    conc = rng.gamma(3, 0.5, N)
    z = draw_partitions(rng, conc, 4)
    m = np.take_along_axis(rng.normal(prior_mean, 2, (N, 4)), z, axis=1)
    log_weights = compute_normal_log_density(Y, m) + np.log(z.max(axis=1) < label_count)
    return log_weights, {"conc": conc, "m": m, "same": 1.0 * (z == z[:, 2:3])}


@define_case(MIXTURE % "0", {"z": "enumeration"}, y=Y, M=4)
def mixture(rng):
    return draw_mixture(rng, 4, 0)


@define_case(MIXTURE % "0", {"z": "enumeration"}, y=Y, M=2)
def mixture_with_few_labels(rng):
    return draw_mixture(rng, 2, 0)


@define_case(MIXTURE % "k - 2", {}, y=Y, M=4)
def mixture_with_distinct_priors(rng):
    return draw_mixture(rng, 4, np.arange(4) - 1)


@define_case(
    """z[1:4] ~ dCRP(1.5, 4)  u[1:4] ~ dCRP(1.5, 4)  for (k in 1:2) mu[k] ~ dnorm(0, 1)
    for (i in 1:4) { m[i] <- mu[u[i]]  same[i] <- u[i] == u[3] }""",
    {},
)
def partitions_without_data(rng):
    z = draw_partitions(rng, 1.5, 4)
    u = rng.permutation(z[z.max(axis=1) < 2])
    z = z[: len(u)]
    return 0, {"z": z + 1.0, "u": rng.integers(1, 3, u.shape), "same": 1.0 * (u == u[:, 2:3])}


@define_case(
    """for (k in 1:2) { v[k] ~ dbeta(1, 2) }  w[1:3] <- stick_breaking(v[1:2])
    for (i in 1:3) y[i] ~ dcat(w[1:3])""",
    {},
    y=[1, 3, 3],
)
def stick_breaking(rng):
    a, b = rng.beta(2, 4, N), rng.beta(1, 4, N)
    return 0, {"w": np.stack([a, (1 - a) * b, (1 - a) * (1 - b)], axis=1)}


@pytest.mark.parametrize(
    "case",
    [
        inverse_gamma_variance,
        inverse_gamma_variance.with_samplers("gibbs", v="conjugate inverse gamma"),
        inverse_wishart_covariance,
        constraints,
        positive_standard_deviation,
        mixture,
        mixture_with_distinct_priors,
        stick_breaking,
    ],
)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


@pytest.mark.parametrize("case", [mixture_with_few_labels, partitions_without_data])
def test_posterior_at_the_cluster_limit_matches_reference(monkeypatch, case):
    monkeypatch.setattr(support_limits, "MAX_PROBABILITY", 1.0)
    assert_posterior_matches(case)


def test_broken_cluster_update_is_detected(monkeypatch):
    inject_density_error(monkeypatch, partitions, "build_log_weights", 0)
    assert_posterior_differs(mixture)


@pytest.mark.parametrize(
    ("extra_text", "expected"),
    [
        ("largest <- max(z[1:4])  first <- mu[1]", "dcrp"),
        ("largest <- max(z[1:4])  w ~ dpois(largest)", "dcrp.ordered"),
        ("for (k in 1:M) if (k == 1) s[k] <- 1 else s[k] <- 2  w ~ dexp(s[z[1]])", "dcrp.ordered"),
        ("w ~ dnorm(mu[1], 1)", "dcrp.ordered"),
        ("w ~ dnorm(y[z[1]], 1)", "dcrp.ordered"),
    ],
)
def test_labels_are_exchangeable_only_in_symmetric_model(extra_text, expected):
    data = load({"y": Y, "M": 4})
    tree = nimble.translate(parse(f"model {{ {MIXTURE % 0} {extra_text} }}"), data)
    assert tree.model[1].distribution.name == expected


@pytest.mark.parametrize(
    ("likelihood", "expected_reason"),
    [("dnorm(z[1] * z[2], 1)", "several labels"), ("dinterval(z[1], 1.5)", "restricted range")],
)
def test_cluster_rule_rejects_near_miss(likelihood, expected_reason):
    text = f"model {{ z[1:3] ~ dcrp(1, rep(3, 3))  y ~ {likelihood} }}"
    assert expected_reason in jagslite.Model(text, {"y": 1}, chains=1, seed=1).plan.explain("z")


@pytest.mark.parametrize("name", ["dcrp", "dcrp.ordered"])
def test_label_probabilities_sum_to_one(name):
    labels = np.array(list(itertools.product([1, 2, 3], repeat=3)))
    if name == "dcrp.ordered":
        labels = np.array([[1, 1, 1], [1, 1, 2], [1, 2, 1], [1, 2, 2], [1, 2, 3]])
    text = f"for (i in 1:n) {{ p[i] <- logdensity.{name[1:]}(z[i, ], 1.7, rep(3, 3)) }}"
    model = jagslite.Model(f"model {{ {text} }}", {"z": labels, "n": len(labels)}, chains=1)
    assert special.logsumexp(model.values("p")["p"]) == pytest.approx(0, abs=1e-12)
