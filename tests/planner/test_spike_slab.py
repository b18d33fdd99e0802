import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jagslite import data as data_files
from jagslite.graph.build import build_graph
from jagslite.graph.joint import Joint
from jagslite.language import parse
from jagslite.planner.analysis.spike_slab import NotSpikeSlabError, recognize_regression

X = np.random.default_rng(1).normal(size=(5, 3))
PARTS = dict(
    effect="beta[j] <- g[j] * b[j]",
    indicator="g[j] ~ dbern(0.2)",
    slab="b[j] ~ dnorm(0, 1)",
    predictor="eta[i] <- a + inprod(X[i,], beta)",
    response="y[i] ~ dbern(ilogit(eta[i]))",
    rest="a ~ dnorm(0, 0.01)",
)
TEMPLATE = """model {{ for (j in 1:3) {{ {effect}
  {indicator}
  {slab} }}
  for (i in 1:5) {{ {predictor}
  {response} }}
  {rest}
}}"""


def recognize(X=X, max_covariate_count=10, **parts):
    data = data_files.load(dict(X=X, y=[0, 1, 1, 0, 1], extra=1))
    with np.errstate(all="ignore"):
        graph = build_graph(parse(TEMPLATE.format(**PARTS | parts)), data, 0)
        return recognize_regression(Joint(graph), max_covariate_count)


SPELLINGS = [
    {},
    dict(effect="beta[j] <- ifelse(g[j] == 1, b[j], 0)"),
    dict(effect="beta[j] <- ifelse(g[j] == 0, 0, b[j])"),
    dict(effect="beta[j] <- (4 * b[j]) * equals(g[j], 1) / 4"),
    dict(effect="beta[j] <- step(g[j] - 0.5) * b[j]"),
    dict(indicator="g[j] ~ dbin(0.2, 1)"),
    dict(predictor="eta[i] <- X[i,] %*% (g * b) + a"),
    dict(predictor="eta[i] <- a + sum(X[i,] * g * b)"),
    dict(predictor="eta[i] <- a + sum(ifelse(g, X[i,] * b, 0))"),
    dict(predictor="eta[i] <- a + X[i,1] * beta[1] + b[2] * X[i,2] * g[2] + beta[3] * X[i,3]"),
    dict(response="y[i] ~ dbin(1 / (1 + exp(-eta[i])), 1)"),
    dict(response="y[i] ~ dbern(exp(eta[i]) / (1 + exp(eta[i])))"),
    dict(response="y[i] ~ dnorm(eta[i], 2)"),
    dict(rest="a ~ dflat(); size <- sum(g); next ~ dnorm(b[1], 1)"),
]


@pytest.mark.parametrize("parts", SPELLINGS)
@settings(derandomize=True, max_examples=5, deadline=None, database=None)
@given(arrays(float, (4, 3), elements=st.sampled_from([0, 1, -1, 2, 0.5])))
def test_every_spelling_gives_the_design(parts, rows):
    design = np.vstack([rows, X[0]])
    regression = recognize(design, **parts)
    assert np.array_equal(regression.columns, np.vstack([design.T, np.ones(5)]))
    assert not regression.offset.values.any()
    assert regression.probability.values.tolist() == [0.2] * 3
    assert not regression.others.latent


@pytest.mark.parametrize(
    ("parts", "line", "reason"),
    [
        (dict(response="y[i] ~ dbern(phi(eta[i]))"), 5, "logit link"),
        (dict(response="y[i] ~ dnorm(eta[i], 1) T(-1,)"), 5, "truncation"),
        (dict(response="y[i] ~ dnorm(eta[i], 1 + g[1])"), 5, r"depends on `g\[1\]`"),
        (dict(effect="beta[j] ~ dnorm(0, 100 - 99 * g[j])"), 1, "never exactly zero"),
        (dict(effect="beta[j] <- b[j] * (0.01 + g[j])"), 5, r"depends on `b\[1\]`"),
        (dict(effect="beta[j] <- ifelse(g[j], b[j], 0.1)"), 2, "must multiply one"),
        (dict(effect="beta[j] <- g[j] * exp(b[j])"), 2, "must multiply one"),
        (dict(effect="beta[j] <- g[j] * b[j] * a"), 2, "must multiply one"),
        (dict(effect="beta[j] <- g[1] * b[j]"), 2, "more than one coefficient"),
        (dict(effect="beta[j] <- g[j] * b[1]"), 2, "shares its coefficient"),
        (dict(effect="beta[j] <- g[j] * g[1] * b[j]"), 5, "indicators"),
        (dict(effect="beta[j] <- b[j]"), 5, "no inclusion indicator"),
        (dict(slab="b[j] ~ dnorm(0, 1) T(0,)"), 3, "truncation"),
        (dict(slab="b[j] ~ dt(0, 1, 3)"), 3, "must be `dnorm`"),
        (dict(slab="b[j] ~ dnorm(0, 1 + sum(g))"), 3, r"depends on `g\[1\]`"),
        (dict(rest="a ~ dnorm(b[2], 1)"), 6, r"`a` depends on `b\[2\]`"),
        (dict(rest="a ~ dflat(); extra ~ dpois(1 + sum(g))"), 6, "`extra` depends on `g"),
    ],
)
def test_near_misses_are_rejected_with_the_line_and_the_reason(parts, line, reason):
    with pytest.raises(NotSpikeSlabError, match=reason) as error:
        recognize(**parts)
    assert error.value.position.line == line


@pytest.mark.parametrize(
    "options",
    [
        dict(rest="a ~ dnorm(0, 1) T(0,)"),
        dict(rest="a ~ dnorm(0, 1); extra ~ dnorm(a, 1)"),
        dict(slab="b[j] ~ dnorm(a, 1)"),
        dict(predictor="eta[i] <- a + exp(a * i) + inprod(X[i,], beta)"),
        dict(max_covariate_count=0),
    ],
)
def test_other_coefficients_stay_in_the_offset(options):
    regression = recognize(**options)
    assert not len(regression.covariates)
    assert regression.offset.is_symbolic.all()
