"""Whatever does not belong to one row keeps its fitted value in a prediction."""

import numpy as np
import pytest

import jagslite

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.errors.JagsliteWarning")
X = np.array([3.0, 1.0, 4.0, 1.5, 9.0, 2.6, 5.0, 8.0])
GROUP = np.array([1, 2, 3, 1, 2, 3, 1, 2])


def sample(text, data):
    return jagslite.sample(text, data, chains=1, draws=5, warmup=10, seed=1, progress=False)


def fit_slope(term, definitions="", data_block="", end="N"):
    text = f"""{data_block} model {{
      for (i in 1:{end}) {{ mu[i] <- b * ({term}); y[i] ~ dnorm(mu[i], 1) }}
      {definitions}
      b ~ dnorm(0, 1)
    }}"""
    sizes = {} if "N <-" in text else {"N": 8}
    return sample(text, {"x": X, "g": GROUP, "y": X, "first": [1, 2, 3], **sizes})


# A covariate of row i, and the relations that it needs.
SPELLINGS = [
    ("x[i] - mean(x)", ""),
    ("x[i] - mean(x[1:N])", ""),
    ("x[i] - sum(x[]) / N", ""),
    ("x[i] - sum(x) / length(x)", ""),
    ("x[i] - x[1]", ""),
    ("x[i] / x[N]", ""),
    ("(x[i] - min(x)) / (max(x[]) - min(x[]))", ""),
    ("x[i] / sqrt(inprod(x, x) / N)", ""),
    ("x[i] / sqrt(x %*% x)", ""),
    ("x[i] - mean(log(x) * g)", ""),
    ("x[i] - inprod(rep(1 / N, N), x)", ""),
    ("z1[i]", "z1 <- (x - mean(x)) / sd(x)"),
    ("z2[i]", "z2[1:N] <- x[1:N] - m2; m2 <- mean(x[1:N])"),
    ("x[i] / s3", "for (k in 1:N) { d3[k] <- (x[k] - mean(x))^2 }; s3 <- sqrt(sum(d3) / (N - 1))"),
    ("x[i] - s4[N] / N", "s4[1] <- x[1]; for (k in 2:N) { s4[k] <- s4[k - 1] + x[k] }"),
    ("x[i] - (s5[N / 2] + s5[N / 2 + 1]) / 2", "s5 <- sort(x)"),
    ("r6[i] / N", "r6 <- rank(x)"),
    ("r7[i]", "r7 <- rank.average(g)"),
    ("sum(step(x[i] - x[])) / N", ""),
    ("mean(p8[i, ])", "for (k in 1:N) { for (l in 1:N) { p8[k, l] <- abs(x[k] - x[l]) } }"),
    ("x[i] - sum(x * (g == g[i])) / sum(g == g[i])", ""),
    ("x[i] - m9[g[i]]", "for (j in 1:3) { m9[j] <- sum(x * equals(g, j)) / sum(equals(g, j)) }"),
    ("x[i] - x[first[g[i]]]", ""),
    ("x[i] - m10[g[i]]", "for (j in 1:3) { m10[j] <- x[first[j]] }"),
    ("x[i] - mean(x[first[g[i]]:(first[g[i]] + 1)])", ""),
    ("d13[i]", "d13[1] <- x[1] - x[N]; for (k in 2:N) { d13[k] <- x[k] - x[N] }"),
    ("x[i] - x[o14[3]]", "o14 <- order(x)"),
    ("x[i] * w11", "w11 <- 1 / N"),
    (
        "x[i] - m12[g[i]]",
        """for (j in 1:3) { for (k in 1:N) { e12[k, j] <- g[k] == j }
           m12[j] <- inprod(e12[, j], x) / sum(e12[, j]) }""",
    ),
]


def assert_rows_are_reproduced(fit, rows, data):
    predicted = fit.predict({name: values[rows] for name, values in data.items()}, "mu")["mu"]
    expected = fit.predict(monitor="mu")["mu"][..., rows]
    np.testing.assert_allclose(predicted.reshape(expected.shape), expected, atol=1e-12)


@pytest.mark.parametrize(("term", "definitions"), SPELLINGS)
@pytest.mark.parametrize("is_data_block", [False, True])
def test_predict_reproduces_fitted_rows_for_each_spelling(term, definitions, is_data_block):
    if is_data_block:
        block = f"data {{ N <- length(x); for (i in 1:N) {{ z[i] <- {term} }}; {definitions} }}"
        fit = fit_slope("z[i]", data_block=block)
    else:
        fit = fit_slope(term, definitions)
    for rows in ([4], [6, 1, 1], [7, 6, 5, 4, 3, 2, 2, 2], [*range(8), 4, 4]):
        assert_rows_are_reproduced(fit, rows, {"x": X, "g": GROUP})


@pytest.mark.parametrize("seed", range(30))
def test_predict_reproduces_fitted_rows_of_random_models(seed):
    rng = np.random.default_rng(seed)
    picks = [SPELLINGS[k] for k in rng.choice(len(SPELLINGS), 3, replace=False)]
    effects = ["u[g[i]]", "u[g[i]] - mean(u)", "u[g[i]] - u[1]", "u[g[i]] * x[i]", "eta[i]"]
    effects += ["eta[i] - mean(eta)", "inprod(Z[i, ] - zbar, c)", "sum(Z[i, ] * c) / 2"]
    terms = [f"b[{k}] * ({term})" for k, (term, _) in enumerate(picks, 1)]
    terms += [f"({effect})" for effect in rng.choice(effects, 2, replace=False)]
    mean = terms[0] + "".join(f" {rng.choice(['+', '-', '*'])} {term}" for term in terms[1:])
    definitions = "\n".join(definition for _, definition in picks)
    in_data_block = rng.random() < 0.5
    text = f"""{f"data {{ {definitions}; unused <- 1 }}" if in_data_block else ""}
    model {{
      {"" if in_data_block else definitions}
      for (i in 1:{rng.choice(["N", "length(y)", "length(x)", "8"])}) {{
        mu[i] <- {mean}
        y[i] ~ dnorm(mu[i], 1)
      }}
      eta <- Z %*% c
      for (k in 1:2) {{ c[k] ~ dnorm(0, 1); zbar[k] <- mean(Z[, k]) }}
      for (k in 1:3) {{ b[k] ~ dnorm(0, 1) }}
      for (j in 1:{rng.choice(["J", "max(g)"])}) {{ u[j] ~ dnorm(0, tau) }}
      tau ~ dgamma(2, 2)
    }}""".replace("{ \n\n; ", "{ ")
    covariates = {"x": X, "g": GROUP, "Z": rng.normal(size=(8, 2))}
    fit = sample(text, {**covariates, "y": rng.normal(size=8), "N": 8, "J": 3, "first": [1, 2, 3]})
    for row_count in (1, 3, 8, 11):
        assert_rows_are_reproduced(fit, rng.integers(8, size=row_count), covariates)


NEW_X = np.array([2.0, 7.0, 20.0])
LAG = "d[1] <- x[1]; for (k in 2:N) { d[k] <- x[k] - x[k - 1] }"


@pytest.mark.parametrize(
    ("term", "definitions", "expected"),
    [
        ("d[i]", LAG, [2, 5, 13]),
        ("d[i] - mean(d)", LAG, np.array([2, 5, 13]) - 1),
        ("d[i]", "d <- x - c(0, x[1:(N - 1)])", [2, 5, 13]),
        ("x[i] - x[max(i - 1, 1)]", "", [0, 5, 13]),
        ("sum(x[1:i])", "", [2, 9, 29]),
        ("x[N - i + 1]", "", [20, 7, 2]),
        ("r[i]", "r <- rank(x)", [3, 7, 9]),
        ("x[i] * i / N", "", NEW_X * [1, 2, 3] / 8),
    ],
)
def test_lags_and_ranks_are_computed_for_the_new_rows(term, definitions, expected):
    fit = fit_slope(term, definitions)
    predicted = fit.predict({"x": NEW_X}, "mu")["mu"]
    np.testing.assert_allclose(predicted, fit["b"][..., None] * expected)


def test_derived_summaries_describe_the_new_rows():
    fit = fit_slope("x[i] - mean(x)", "total <- sum(mu); average <- total / N; a <- -b * mean(x)")
    predicted = fit.predict({"x": NEW_X}, ["average", "a"])
    np.testing.assert_allclose(predicted["average"], fit["b"] * (NEW_X.mean() - X.mean()))
    np.testing.assert_allclose(predicted["a"], -fit["b"] * X.mean())


def test_summary_of_a_new_group_comes_from_the_new_rows():
    text = """model {
      for (i in 1:N) { mu[i] <- b * (x[i] - m[g[i]]); y[i] ~ dnorm(mu[i] + u[g[i]], 1) }
      for (j in 1:J) { m[j] <- sum(x * (g == j)) / sum(g == j); u[j] ~ dnorm(0, 1) }
      b ~ dnorm(0, 1)
    }"""
    fit = sample(text, {"x": X, "g": GROUP, "y": X, "N": 8, "J": 3})
    predicted = fit.predict({"x": [1, 2, 6], "g": [3, 4, 4]}, "mu")["mu"]
    np.testing.assert_allclose(predicted, fit["b"][..., None] * [1 - 3.3, -2, 2])


def test_standardized_response_is_not_required_for_new_rows():
    text = """data { d <- dim(X); ym <- mean(y); for (i in 1:d[1]) { z[i] <- y[i] - ym } }
    model { for (i in 1:d[1]) { z[i] ~ dnorm(X[i, ] %*% b, 1.0E12); original[i] <- mu[i] + ym }
            mu <- X %*% b
            for (k in 1:d[2]) { b[k] ~ dnorm(0, 1) } }"""
    fit = sample(text, {"X": np.column_stack([X - X.mean(), GROUP]), "y": 2 * X})
    predicted = fit.predict({"X": [[1, 0], [2, 0], [3, 0]]}, ["z", "original"])
    np.testing.assert_allclose(predicted.mean("z"), [2, 4, 6], atol=1e-4)
    np.testing.assert_allclose(predicted.mean("original") - 2 * X.mean(), [2, 4, 6], atol=1e-4)


def test_covariate_vector_of_one_case_is_not_a_summary():
    text = """model { mu <- inprod(x, b) + x[1]; y ~ dnorm(mu, 1)
                      for (k in 1:2) { b[k] ~ dnorm(0, 1) } }"""
    fit = sample(text, {"x": [1, 2], "y": 1})
    np.testing.assert_allclose(fit.predict({"x": [3, 4]}, "mu")["mu"], fit["b"] @ [3, 4] + 3)


def test_spatial_lag_uses_the_new_covariate():
    text = """model { for (i in 1:8) { mu[i] <- b * (x[i] + inprod(V[i, ], x))
                                       y[i] ~ dnorm(mu[i], 1) }; b ~ dnorm(0, 1); V <- W / 2 }"""
    weights = np.eye(8, k=1)
    fit = sample(text, {"x": X, "y": X, "W": 2 * weights})
    expected = fit["b"][..., None] * (2 * X + weights @ (2 * X))
    np.testing.assert_allclose(fit.predict({"x": 2 * X}, "mu")["mu"], expected)


def test_projection_uses_the_fitted_design():
    text = """model { Z <- %s; b ~ dnorm(0, 1)
                      for (i in 1:N) { mu[i] <- b * sum(Z[i, ]); y[i] ~ dnorm(mu[i], 1) } }"""
    covariates = {"X": np.column_stack([X, GROUP])}
    fit = sample(text % "X %*% inverse(t(X) %*% X)", {**covariates, "y": X, "N": 8})
    for rows in ([3], [5, 0, 2]):
        assert_rows_are_reproduced(fit, rows, covariates)
    fit = sample(text % "X %*% t(X) %*% X", {**covariates, "y": X, "N": 8})
    with pytest.raises(jagslite.ModelError, match="which of its rows are the new ones"):
        fit.predict({"X": covariates["X"][:3]})


def test_constant_nodes_can_be_monitored():
    predicted = fit_slope("z[i]", "z <- x - x[1]").predict({"x": NEW_X}, "z")
    np.testing.assert_allclose(predicted.mean("z"), NEW_X - X[0])
