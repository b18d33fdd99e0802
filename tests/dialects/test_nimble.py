import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.data import load
from jagslite.dialects import nimble, nimble_signatures
from jagslite.dialects.detection import read_model
from jagslite.errors import ModelSyntaxError, ModelWarning
from jagslite.ir.expr import Expr
from jagslite.language import format_expression, parse
from jagslite.language.traversal import iterate_nodes
from jagslite.language.tree import Reference

A = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
B = np.eye(3) + 0.2
INVERSE = np.linalg.inv(A)
V = np.array([0.2, 0.5, 0.3])
# The lower triangle of a Cholesky factor is ignored.
DATA = {"A": A, "B": B, "U": np.linalg.cholesky(A).T + np.tri(3, k=-1), "v": V, "flag": 0}


def build_graph(text, **data):
    return read_model(parse(f"nimbleCode({{\n{text}\n}})"), load(DATA | data), "auto", 0).graph


def compute_value(text, **data):
    graph = build_graph(text, **data)
    return Expr(graph.dag, graph.arrays["result"].refs).values.squeeze()


DENSITIES = [
    ("dbern(p = 0.3)", 1, stats.bernoulli(0.3)),
    ("dbeta(shape2 = 3, 2)", 0.4, stats.beta(2, 3)),
    ("dbeta(sd = 0.2, mean = 0.4)", 0.3, stats.beta(2, 3)),
    ("dbinom(size = 7, prob = 0.3)", 2, stats.binom(7, 0.3)),
    ("dbinom(0.3, 7)", 2, stats.binom(7, 0.3)),
    ("dcat(prob = v)", 2, stats.rv_discrete(values=([1, 2, 3], V))),
    ("dchisq(df = 3)", 2, stats.chi2(3)),
    ("dlaplace(1, 4)", 2, stats.laplace(1, 0.25)),
    ("ddexp(1, scale = 4)", 2, stats.laplace(1, 4)),
    ("ddexp(1, var = 8)", 2, stats.laplace(1, 2)),
    ("ddirch(alpha = 4 * v)", V, stats.dirichlet(4 * V)),
    ("dexp(rate = 4)", 2, stats.expon(0, 0.25)),
    ("dexp(scale = 4)", 2, stats.expon(0, 4)),
    ("dgamma(rate = 4, 3)", 2, stats.gamma(3, 0, 0.25)),
    ("dgamma(3, scale = 4)", 2, stats.gamma(3, 0, 4)),
    ("dgamma(mean = 6, sd = 3)", 2, stats.gamma(4, 0, 1.5)),
    ("dinvgamma(3, 4)", 2, stats.invgamma(3, 0, 4)),
    ("dinvgamma(3, rate = 4)", 2, stats.invgamma(3, 0, 0.25)),
    ("dinvwish(A, 5)", B, stats.invwishart(5, A)),
    ("dinvwish(R = A, df = 5)", B, stats.invwishart(5, INVERSE)),
    ("dinvwish(cholesky = U, df = 5, scale_param = 1)", B, stats.invwishart(5, A)),
    ("dinvwish(cholesky = U, df = 5, scale_param = 0)", B, stats.invwishart(5, INVERSE)),
    ("dlnorm(0, taulog = 4)", 2, stats.lognorm(0.5)),
    ("dlnorm(mean = 0, sd = 4)", 2, stats.lognorm(4)),
    ("dlnorm(0, varlog = 4)", 2, stats.lognorm(2)),
    ("dlogis(1, rate = 4)", 2, stats.logistic(1, 0.25)),
    ("dlogis(1, scale = 4)", 2, stats.logistic(1, 4)),
    ("dmnorm(2 * v, prec = A)", V, stats.multivariate_normal(2 * V, INVERSE)),
    ("dmnorm(2 * v, cov = A)", V, stats.multivariate_normal(2 * V, A)),
    ("dmnorm(2 * v, chol = U, prec_param = TRUE)", V, stats.multivariate_normal(2 * V, INVERSE)),
    ("dmnorm(2 * v, cholesky = U, prec_param = flag)", V, stats.multivariate_normal(2 * V, A)),
    ("dmnorm(2 * v, cholesky = chol(A), prec_param = 0)", V, stats.multivariate_normal(2 * V, A)),
    ("dmulti(size = 4, prob = v)", [1, 2, 1], stats.multinomial(4, V)),
    ("dmvt(2 * v, A, 5)", V, stats.multivariate_t(2 * V, INVERSE, 5)),
    ("dmvt(2 * v, scale = A, df = 5)", V, stats.multivariate_t(2 * V, A, 5)),
    ("dmvt(2 * v, cholesky = U, df = 5, prec_param = 0)", V, stats.multivariate_t(2 * V, A, 5)),
    ("dnbinom(size = 3, prob = 0.4)", 2, stats.nbinom(3, 0.4)),
    ("dnorm(1, 4)", 2, stats.norm(1, 0.5)),
    ("dnorm(sd = 4, 1)", 2, stats.norm(1, 4)),
    ("dnorm(1, var = 4)", 2, stats.norm(1, 2)),
    ("dpois(lambda = 3)", 2, stats.poisson(3)),
    ("dt(df = 5, 1, 4)", 2, stats.t(5, 1, 0.5)),
    ("dt(1, sigma = 4, df = 5)", 2, stats.t(5, 1, 4)),
    ("dt(1, sigma2 = 4, df = 5)", 2, stats.t(5, 1, 2)),
    ("dunif(max = 4, min = 1)", 2, stats.uniform(1, 3)),
    ("dweib(2, lambda = 4)", 2, stats.weibull_min(2, 0, 0.5)),
    ("dweibull(2, scale = 4)", 2, stats.weibull_min(2, 0, 4)),
    ("dweib(2, rate = 4)", 2, stats.weibull_min(2, 0, 0.25)),
    ("dwishart(A, 5)", B, stats.wishart(5, INVERSE)),
    ("dwish(S = A, df = 5)", B, stats.wishart(5, A)),
    ("dwish(cholesky = U, df = 5, scale_param = 1)", B, stats.wishart(5, A)),
    ("dwish(cholesky = U, df = 5, scale_param = 0)", B, stats.wishart(5, INVERSE)),
    ("dpar(c = 1.5, alpha = 3)", 2, stats.pareto(3, 0, 1.5)),
    ("T(dnorm(0, sd = 2), 0, Inf)", 1, stats.halfnorm(0, 2)),
    ("T(dnorm(0, sd = 2), -2, 4)", 1, stats.truncnorm(-1, 2, 0, 2)),
]


@pytest.mark.parametrize(("text", "y", "reference"), DENSITIES, ids=[row[0] for row in DENSITIES])
def test_parameterization_matches_reference(text, y, reference):
    [factor] = build_graph(f"y ~ {text}", y=y).factors
    expected = reference.logpmf(y) if hasattr(reference, "logpmf") else reference.logpdf(y)
    assert evaluate(factor.distribution.log_density(factor.x)) == pytest.approx(float(expected))


VALUES = [
    ("dnorm(1, 2, 4)", stats.norm(2, 4).pdf(1)),
    ("dnorm(1, sd = 4, log = TRUE)", stats.norm(0, 4).logpdf(1)),
    ("pnorm(40, lower.tail = FALSE, log.p = flag)", stats.norm.sf(40)),
    ("pnorm(9, 1, 0.5, FALSE, TRUE)", stats.norm.logsf(16)),
    ("qnorm(log(0.1), 1, 2, lower = 0, log.p = 1)", stats.norm(1, 2).isf(0.1)),
    ("dbinom(2, 7, 0.3)", stats.binom(7, 0.3).pmf(2)),
    ("pnbinom(2, 3, 0.4)", stats.nbinom(3, 0.4).cdf(2)),
    ("pgamma(2, 3)", stats.gamma(3).cdf(2)),
    ("pgamma(2, 3, scale = 4, lower.tail = 0)", stats.gamma(3, 0, 4).sf(2)),
    ("pinvgamma(2, 3, 4)", stats.invgamma(3, 0, 4).cdf(2)),
    ("qinvgamma(0.2, 3, 4)", stats.invgamma(3, 0, 4).ppf(0.2)),
    ("pweibull(2, 3, 4)", stats.weibull_min(3, 0, 4).cdf(2)),
    ("plogis(2, 3, 4) + plnorm(2, 0, 4)", special.expit(-0.25) + stats.lognorm(4).cdf(2)),
    ("pt(2, 3) + dt_nonstandard(2, 3, 1, 4)", stats.t(3).cdf(2) + stats.t(3, 1, 4).pdf(2)),
    ("dmnorm_chol(v, 2 * v, U, 0, 1)", stats.multivariate_normal(2 * V, A).logpdf(V)),
    ("iprobit(1) + cube(2) + lgamma(4) + lfactorial(3)", stats.norm.cdf(1) + 8 + np.log(36)),
    ("gamma(4) + factorial(4) + pow_int(2, 3) + var(v) + pi", 38 + V.var(ddof=1) + np.pi),
    ("chol(A)", np.linalg.cholesky(A).T),
    ("solve(A, v)", INVERSE @ V),
    ("backsolve(A, v)", np.linalg.solve(np.triu(A), V)),
    ("forwardsolve(A, v)", np.linalg.solve(np.tril(A), V)),
    ("asCol(v) %*% asRow(v)", np.outer(V, V)),
    ("rep(1:2, each = 2, times = 2)", [1, 1, 2, 2] * 2),
    ("rep(1:2, length.out = 3)", [1, 2, 1]),
    (
        "c(seq(2, 4), seq(0, 1, length = 3), seq(0, 0.3, by = 0.1))",
        [2, 3, 4, 0, 0.5, 1, 0, 0.1, 0.2, 0.3],
    ),
    ("c(1 > 0 & 0 > 1, 1 > 0 | 0 > 1)", [0, 1]),
    ("1:3 - 1", [0, 1, 2]),
    ("(t(v) %*% A %*% v)[1, 1]", V @ A @ V),
    ("(A %*% v)[2:3, 1]", (A @ V)[1:]),
    ("(A %*% v)[, 1]", A @ V),
    ("(t(v) %*% A)[1, 2]", (V @ A)[1]),
    ("inverse(A)[2, ]", INVERSE[1]),
    ("(A %*% B)[1:2, c(3, 1)]", (A @ B)[:2, [2, 0]]),
    ("(A %*% B)[4]", (A @ B)[0, 1]),
    ("dim(A)[2]", 3),
]


@pytest.mark.parametrize(("text", "expected"), VALUES, ids=[row[0] for row in VALUES])
def test_expression_matches_reference(text, expected):
    np.testing.assert_allclose(compute_value(f"result = {text}"), expected, rtol=1e-10)


def test_every_template_reads_exactly_its_parameters():
    tables = nimble_signatures.DISTRIBUTIONS, nimble_signatures.FUNCTIONS
    for form, template in (f for table in tables for s in table.values() for f in s.forms.items()):
        nodes = iterate_nodes(parse(f"model {{ result <- {template} }}").model)
        names = {node.name for node in nodes if isinstance(node, Reference)}
        assert names == {"result", *form.split()}


def test_indexed_expression_varies_with_counters():
    text = "for (i in 1:3) for (j in 1:3) result[i, j] <- (A %*% B[, j])[i, 1]"
    np.testing.assert_allclose(compute_value(text), A @ B)


def test_if_selects_relations_by_data_and_counters():
    text = """if (flag) { result[1:4] ~ dmissing(absent) } else {
      for (i in 1:4) {
        if (i == 1) result[i] <- 10
        else if (v[i - 1] > 0.25) { result[i] <- result[i - 1] + 1 }
        else result[i] <- -i
      }
    }"""
    assert compute_value(text).tolist() == [10, -2, -1, 0]


def test_model_name_hides_constant():
    assert compute_value("pi <- 2\n result <- pi + TRUE + pnorm(T, lower.tail = F)", T=0) == 3.5


def test_link_on_left_of_tilde_defines_linked_node():
    tree = nimble.translate(parse("model { logit(p[2]) ~ dnorm(0, 1) }"), load({}))
    sides = tree.model[0].target, tree.model[1].target, tree.model[1].value
    assert [*map(format_expression, sides)] == ["logit_p[2]", "p[2]", "ilogit(logit_p[2])"]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("y ~ dnorm(mu = 0, sd = 1)", "no argument `mu`.*`mean`, `tau`, `sd`, `var`"),
        ("y ~ dnorm(0, sd = 1, sd = 2)", "`sd` twice"),
        ("y ~ dnorm(0, 1, sd = 2)", r"\(mean, tau, sd\).*\(mean, sd\) or \(mean, var\)"),
        ("y ~ dgamma(s = 1, 2)", "no argument `s`"),
        ("y ~ dpois(1, 2)", "too many"),
        ("y ~ dpar(alpha = 1)", "needs `c`"),
        ("y ~ dnrom(0, sd = 1)", "no distribution `dnrom`"),
        ("y <- exp(z = 1)", "no argument `z`.*`x`"),
        ("a <- 1; y <- ifelse(a = 1, 2, 3)", "write `==`"),
        ("y <- pnorm(sd = 1)", "needs `q`"),
        ("y <- (A %*% v)[4, 1]", "index 1 is 4"),
        ("k ~ dcat(v); y <- (2 * v)[k]", "index is random"),
        ("x ~ dnorm(0, 1); u <- 2 * x; if (u > 0) y <- 1", "`u` is random"),
        ("for (t in 1:T) y[t] <- t", "`T` is neither defined"),
        ("for (i in 1:2) if (v[1] > 0) y <- 1", "each value of `i`"),
        ("log(flag) ~ dnorm(0, 1)", "left of `~`"),
        ("y ~ dnorm(0, sd = -1)", "not defined at -1"),
    ],
)
def test_invalid_model_raises_error_with_line(text, expected_text):
    with pytest.raises(jagslite.Error, match=f"(?s)^line 2: .*{expected_text}"):
        build_graph(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y ~ dnorm(0, sd = 1)", "the named argument `sd` on line 1"),
        ("y <- expit(0)", "`expit` on line 1"),
        ("if (a) y <- 1", "`if` on line 1"),
        ("y <- (a + b)[1]", "an indexed expression on line 1"),
        ("expit <- gamma + rep(pnorm(0, 1, 2), 2)", None),
    ],
)
def test_evidence_names_construct(text, expected):
    assert nimble.find_evidence(parse(f"model {{ {text} }}")) == expected


def test_jags_dialect_rejects_named_argument():
    with pytest.raises(ModelSyntaxError, match="cannot be named"):
        jagslite.Model("model { y ~ dnorm(0, sd = 1) }", dialect="jags")


def test_function_with_two_meanings_warns_outside_nimble_code():
    with pytest.warns(ModelWarning, match="R's parameters"):
        nimble.translate(parse("model { y <- expit(pnorm(1, 0, 4)) }"), load({}))


def test_long_sum_is_translated():
    assert compute_value("result <- " + " + ".join(["expit(0)"] * 1200)) == 600
