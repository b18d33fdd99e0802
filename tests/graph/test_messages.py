"""Error messages for common mistakes: each has the line, the element, its value and a fix."""

import numpy as np
import pytest

import jagslite
from jagslite.errors import DataWarning, ModelWarning
from tests.graph.models import build_model

pytestmark = pytest.mark.filterwarnings("error")
LINE = """for (i in 1:N) {
  y[i] ~ dnorm(mu[i], tau)
  mu[i] <- a + b * x[i] }
a ~ dnorm(0, 0.01)
b ~ dnorm(0, 0.01)
tau ~ dgamma(1, 1)"""
DATA = {"N": 3, "x": [1, 2, 3], "y": [1, 3, 2]}


def assert_raises_at_line(line, phrases, *model):
    with pytest.raises(jagslite.Error) as caught:
        build_model(*model)
    message = str(caught.value)
    assert message.startswith(f"line {line}: ") and "^" in message
    for phrase in phrases.split(" … "):
        assert phrase in message


@pytest.mark.parametrize(
    ("original", "replacement", "line", "phrases"),
    [
        ("mu[i] <-", "mu <-", 3, "again for each value of `i` … `mu[i]`"),
        ("y[i]", "y", 2, "more than once … `y[i]`"),
        ("x[i]", "x", 3, "vector of length 3 … missing index"),
        ("x[i]", "x[j]", 3, "`j` is neither defined"),
        ("x[i]", "X[i]", 3, "Did you mean `x`?"),
        ("x[i]", "x(i)", 3, "no function `x` … `[ ]`"),
        ("x[i]", "x[i-1]", 3, "is 0 when i = 1 … start at 1"),
        ("x[i]", "x[-1]", 3, "it is -1 … as it does in R"),
        ("b *", "b[2] *", 3, "`b[2]`: it is 2, but `b` is a scalar"),
        ("x[i]", "sqrt(x[i] - 2)", 3, "when i = 1 … not defined at -1"),
        ("* x[i]", "/ (x[i] - 2)", 3, "when i = 2: it divides by 0"),
        ("x[i]", "log(x[i] - 1)", 2, "`y[1]` … logarithm of 0"),
        ("x[i]", "ln(x[i])", 3, "`log(x)`"),
        ("x[i]", "pi", 3, "4 * atan(1)"),
        ("1:N", "1:nrow(x)", 1, "`length(x[,1])`"),
        ("1:N", "1:n", 1, "Did you mean `N`?"),
        ("mu[i], tau", "mu[i]", 2, "takes 2 arguments … `dnorm(mu, tau)`"),
        ("dnorm(mu", "normal(mu", 2, "`dnorm(mean, precision)`"),
        ("dnorm(mu", "rnorm(mu", 2, "Did you mean `dnorm`?"),
        ("a ~", "a <-", 4, "use `~`"),
        ("a ~ dnorm(0, 0.01)", "a ~ exp(b)", 4, "follows `<-`"),
        ("a ~ dnorm(0, 0.01)", "a ~ dnorm(0, 0)", 4, "tau = 0 … `dflat()`"),
        ("a ~ dnorm(0,", "a ~ dnorm(x[i],", 4, "only inside its loop"),
        ("a ~ dnorm", "a ~ dcauchy", 4, "`dt("),
        ("tau ~ dgamma(1, 1)", "", 2, "`tau` is neither … a prior"),
        ("dgamma(1, 1)", "dgamma(0, 0)", 6, "must be positive (given r = 0, lambda = 0)"),
        ("dgamma(1, 1)", "dunif(10, 0)", 6, "a = 10, b = 0"),
        ("dgamma(1, 1)", "dunif(-5, -1)", 2, "precision tau must be positive"),
        ("dgamma(1, 1)", "dgamma(1, 1)\ntau <- 1", 7, "twice: here and on line 6"),
        ("dgamma(1, 1)", "dnorm(0, 1) T(0, Inf)", 6, "`T(0,)`"),
        ("dgamma(1, 1)", "dnorm(0, 1) T(2, 1)", 6, "enclose some probability"),
    ],
)
def test_model_mistake_is_reported_with_its_line(original, replacement, line, phrases):
    assert_raises_at_line(line, phrases, LINE.replace(original, replacement), DATA)


@pytest.mark.parametrize(
    ("data", "line", "phrases"),
    [
        ({"N": 4}, 3, "`i` is 4, but `x` is a vector of length 3 … loop's range"),
        ({"N": 2.5}, 1, "whole number … `N` is 2.5"),
        ({"N": [3, 3]}, 1, "single number"),
        ({"x": [1, None, 3]}, 3, "`x[2]` … missing (NA) … imputed"),
        ({"x": [1, np.inf, 3]}, 2, "`y[2]` … infinite value"),
        ({"y": [1, np.inf, 3]}, 2, "`y[2]` = inf … infinite value"),
        ({"x": [[1], [2], [3]]}, 3, "3 by 1 matrix … as a vector"),
        ({"mu": [1, 2, 3]}, 3, "`mu[1]` is computed … leave it out"),
    ],
)
def test_data_mistake_is_reported_with_its_line(data, line, phrases):
    assert_raises_at_line(line, phrases, LINE, DATA | data)


@pytest.mark.parametrize(
    ("inits", "line", "phrases"),
    [
        ({"tau": -1}, 6, "`tau` … -1 … 0 to inf"),
        ({"tau": 0}, 2, "tau = 0 … initial value of `tau`"),
        ({"mu": [1, 2, 3]}, 3, "`mu[1]` … computed"),
        ({"y": [0, 0, 0]}, 2, "`y[1]` … observed"),
        ({"a": [1, 2]}, 4, "vector of length 2 … scalar"),
    ],
)
def test_inits_mistake_is_reported_with_its_line(inits, line, phrases):
    assert_raises_at_line(line, phrases, LINE, DATA, inits)


@pytest.mark.parametrize("parameter", ["p ~ dbeta(1, 1)", "p <- 0.5"])
@pytest.mark.parametrize(
    ("distribution", "y", "phrases"),
    [
        ("dbern(p)", 2, "`y[2]` = 2 … subtract 1"),
        ("dbin(p, 5)", 7, "`y[2]` = 7 … n = 5"),
        ("dbin(p, 5)", 0.4, "whole number … number of successes"),
        ("dbin(5, p)", 1, "probability comes first"),
        ("dpois(p)", -999, "`y[2]` = -999 … make it NA"),
        ("dpois(p)", 1.5, "`y[2]` = 1.5 … whole number"),
        ("dexp(p)", -1, "`y[2]` = -1 … below 0"),
        ("dlnorm(p, 1)", 0, "`y[2]` = 0 … censored"),
        ("dgamma(2 * p - 0.1, 1)", 0, "`y[2]` = 0 … censored"),
        ("dcat(c(p, 1))", 0, "`y[2]` = 0 … add 1"),
        ("dcat(c(p, 1))", 1.7, "`y[2]` = 1.7 … whole number"),
        ("dcat(c(p, 1))", 3, "`y[2]` = 3 … number of categories"),
        ("dunif(0, 1 + p)", 7, "`y[2]` = 7 … upper limit"),
        ("dnorm(p, 1) T(0,)", -1, "`y[2]` = -1 … truncation bound"),
    ],
)
def test_impossible_data_raise_with_or_without_latent_nodes(distribution, y, phrases, parameter):
    body = f"for (i in 1:2) {{ y[i] ~ {distribution} }}\n{parameter}"
    assert_raises_at_line(1, phrases, body, {"y": [1, y]})


GROUPS = "for (i in 1:2) { y[i] ~ dnorm(m[g[i]], 1) }\nfor (k in 1:2) { m[k] ~ dnorm(0, 1) }"
TIMES = "for (i in 1:2) { t[i] ~ dexp(r)\nd[i] ~ dinterval(t[i], c[i]) }\nr ~ dexp(1)"
VISITS = "for (i in 1:2) { for (j in 1:3) { y[i,j] ~ dbern(0.5) } }"
ALIVE = (
    "z[1] <- 1 for (t in 2:3) { z[t] ~ dbern(s * z[t-1]) y[t] ~ dbern(z[t] / 2) } s ~ dunif(0, 1)"
)
X = [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("body", "data", "line", "phrases"),
    [
        (GROUPS, {"g": [0, 1]}, 1, "`g[i]` is 0 when i = 1 … add 1"),
        (GROUPS, {"g": [1, 3]}, 1, "`g[i]` is 3 when i = 2"),
        (GROUPS + " for (i in 1:2) { g[i] ~ dbern(0.5) }", {}, 1, "can be 0 … add 1"),
        ("for (i in 1:2) { m[g[i]] ~ dnorm(0, 1) }", {"g": [2, 2]}, 1, "`m[2]` … over the groups"),
        ("s <- 0\nfor (i in 1:3) { s <- s + i }", {}, 2, "step by step"),
        ("x <- x - 1", {"x": 1}, 1, "a new name"),
        ("a <- b + 1\nb <- 2 * a", {}, 1, "cycle: `a` depends on `b`, which depends on `a`"),
        ("for (t in 2:4) { x[t] ~ dnorm(x[t-1], 1) }", {}, 1, "`x[1]` … never defined"),
        (VISITS, {"y": np.zeros((3, 2))}, 1, "3 by 2 matrix … order of its indices"),
        (ALIVE, {"y": [1, 0, 1], "z": [None, 0, None]}, 1, "[3]` = 1 … probability there is 0"),
        ("n ~ dpois(3)\nfor (i in 1:n) { y[i] ~ dexp(1) }", {}, 2, "random … switch terms off"),
        ("n ~ dunif(1, 30)\ny ~ dbin(0.5, n)", {"y": 3}, 1, "`n` is continuous … `round()`"),
        ("k ~ dunif(1, 3)\na <- x[k]", {"x": [1, 2, 3]}, 2, "not an integer … `round()`"),
        ("m ~ dexp(1)\ny ~ dgamma(m, 1)", {"y": 0}, 2, "`y` = 0 … censored"),
        ("m ~ dexp(1)\ny ~ dweib(m, 1)", {"y": 0}, 2, "`y` = 0 … censored"),
        ("y ~ dmulti(p, 9) p ~ ddirch(c(1, 1))", {"y": [1, 2]}, 1, "(1, 2) … n = 9"),
        ("y ~ ddirch(c(1, 1))", {"y": [0.5, 0.6]}, 1, "(0.5, 0.6) … sum to 1"),
        ("y ~ ddirch(c(1, 1))", {"y": [0.5, None]}, 1, "wholly observed"),
        ("y ~ dcat(p)", {"p": [1.2, -0.2]}, 1, "p = (1.2, -0.2)"),
        ("y ~ dmnorm(c(0, 0), S)", {"S": [[1, 2], [2, 1]]}, 1, "positive definite"),
        ("y ~ dnorm(0, 1)", {"y": [1, 2, 3]}, 1, "Write a loop"),
        ("m <- X * c(1, 2)", {"X": X}, 1, "3 by 2 matrix … `%*%`"),
        ("m ~ dflat()", {}, 1, "no data depend on it"),
        ("a ~ dflat() b ~ dflat() y ~ dnorm(a + b, 1)", {"y": 1}, 1, "not a proper … flat priors"),
        ("t ~ dexp(r) I(2,) r ~ dexp(1)", {"t": 1}, 1, "`t` = 1 … censoring limits"),
        (TIMES, {"t": [1, None], "c": [3, 3], "d": [1, 1]}, 2, "`d[1]` = 1 … t[i] = 1, c[i] = 3"),
        (TIMES, {"t": [1, None], "c": [3, 0], "d": [0, 0]}, 1, "`t[2]` is censored … 0 means"),
        ("a ~ dbern(0.5) b ~ dbern(0.5)\ny ~ dsum(a, b)", {"y": 3}, 2, "`y` = 3 … must sum"),
        ("a ~ dpois(3) b ~ dpois(3) y ~ dsum(a^2, b^2)", {"y": 25}, 1, "no sampler can move `a`"),
        ("a ~ dexp(1) b ~ dexp(1) y ~ dsum(a^2, b^3)", {"y": 3}, 1, "no sampler can move `a`"),
    ],
)
def test_invalid_model_is_reported_with_its_line(body, data, line, phrases):
    assert_raises_at_line(line, phrases, body, data)


@pytest.mark.parametrize(
    ("model", "category", "pattern"),
    [
        ((LINE, DATA | {"taus": 1}), DataWarning, "`taus` is close to `tau`"),
        ((LINE, DATA, {"Tau": 1}), DataWarning, "Did you mean `tau`"),
        ((LINE.replace("1:N", "N"), DATA), ModelWarning, "(?s)line 1: .*one iteration.*`1:N`"),
    ],
)
def test_likely_mistake_warns(model, category, pattern):
    with pytest.warns(category, match=pattern):
        build_model(*model)
