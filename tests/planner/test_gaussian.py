from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_ndtr

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import square
from jagslite.numerics import sparse_cholesky
from jagslite.planner.analysis import gaussian_blocks, quadratic
from jagslite.planner.rules import sufficient_statistics
from tests.planner.configuration import override_config
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    compute_poisson_log_density,
    define_case,
    patch_arguments,
    patch_return_value,
)

BLOCK, INTEGRATED_OUT = "Gaussian block", "Gaussian block, integrated out"
X = np.linspace(-1, 2, 12)
Y = np.array([0.1, -0.8, 0.9, 0.2, 1.6, 0.3, 1.9, 0.8, 1.1, 2.9, 1.5, 2.2])


def draw_exact_normal(rng, precision, shift, count=REFERENCE_DRAW_COUNT // 8):
    covariance = np.linalg.inv(precision)
    return rng.multivariate_normal(covariance @ shift, covariance, count, method="cholesky")


@define_case(
    """a ~ dnorm(0.5, 2) b ~ dnorm(0, 1) s ~ dunif(0.2, 2)
    for (i in 1:12) { y[i] ~ dnorm(a + b * x[i], w[i] / s^2) }""",
    {"a": INTEGRATED_OUT, "b": INTEGRATED_OUT, "s": "slice on learned axes"},
    x=X,
    y=Y,
    w=2 + X / 2,
)
def regression(rng):
    a, b, s = (
        rng.normal(0.5, 0.5**0.5, REFERENCE_DRAW_COUNT),
        rng.normal(0, 1, REFERENCE_DRAW_COUNT),
        rng.uniform(0.2, 2, REFERENCE_DRAW_COUNT),
    )
    mean = a[:, None] + b[:, None] * X
    return compute_normal_log_density(Y, mean, (2 + X / 2) / s[:, None] ** 2), {
        "a": a,
        "b": b,
        "s": s,
    }


OMEGA = np.array([[2, -0.8], [-0.8, 1]])


@define_case(
    "m ~ dmnorm(c(1, 0), Omega) for (i in 1:2) { y[i,] ~ dmnorm(m, Omega * i) }",
    {"m": INTEGRATED_OUT},
    Omega=OMEGA,
    y=[[0, 1], [2, 3]],
)
def multivariate(rng):
    return 0, {"m": draw_exact_normal(rng, 4 * OMEGA, OMEGA @ [1 + 0 + 4, 0 + 1 + 6])}


@define_case("y ~ dmnorm(c(1, 0), Omega)", {"y": INTEGRATED_OUT}, Omega=OMEGA, y=[None, 2])
def partly_missing(rng):
    return 0, {"y[1]": rng.normal(1 + 0.8 / 2 * 2, 0.5**0.5, REFERENCE_DRAW_COUNT)}


OBSERVATIONS = np.where(np.arange(60) % 3, np.nan, np.sin(np.arange(60) / 5))


@define_case(
    """x[1] ~ dnorm(0, 1) for (t in 2:60) { x[t] ~ dnorm(0.9 * x[t - 1], 4) }
    for (t in 1:60) { y[t] ~ dnorm(x[t], 3) }""",
    {"x": f"{INTEGRATED_OUT}, forward"},
    draws=1500,
    y=OBSERVATIONS,
)
def state_space(rng):
    steps = (np.eye(60) - 0.9 * np.eye(60, k=-1)) * np.r_[1, [2] * 59][:, None]
    precision = steps.T @ steps + 3 * np.diag(np.isfinite(OBSERVATIONS))
    return 0, {"x": draw_exact_normal(rng, precision, 3 * np.nan_to_num(OBSERVATIONS))}


ROW, COLUMN = np.random.default_rng(1).integers(20, size=(2, 200))
SCORES = np.sin(ROW) + np.cos(COLUMN) + 1


@define_case(
    """m ~ dnorm(0, 1) for (j in 1:20) { a[j] ~ dnorm(0, 8) b[j] ~ dnorm(0, 6) }
    for (i in 1:200) { y[i] ~ dnorm(m + a[r[i]] + b[c[i]], 1) }""",
    {"a": INTEGRATED_OUT},
    draws=2500,
    y=SCORES,
    r=ROW + 1,
    c=COLUMN + 1,
)
def crossed(rng):
    design = np.hstack([np.ones((200, 1)), np.eye(20)[ROW], np.eye(20)[COLUMN]])
    x = draw_exact_normal(
        rng, design.T @ design + np.diag([1] + [8] * 20 + [6] * 20), design.T @ SCORES
    )
    return 0, {"m": x[:, 0], "a": x[:, 1:21], "b": x[:, 21:]}


@define_case(
    """load ~ dnorm(1, 2)
    for (i in 1:3) { score[i] ~ dnorm(0.5, 1) y[i] ~ dnorm(load * score[i], 2) }""",
    {"score": INTEGRATED_OUT},
    y=[1, 2, -0.5],
)
def bilinear(rng):
    load, score = (
        rng.normal(1, 0.5**0.5, REFERENCE_DRAW_COUNT),
        rng.normal(0.5, 1, (REFERENCE_DRAW_COUNT, 3)),
    )
    return compute_normal_log_density([1, 2, -0.5], load[:, None] * score, 2), {
        "load": load,
        "score": score,
    }


@define_case(
    """for (k in 1:2) { m[k] ~ dnorm(k, 1) }
    for (i in 1:3) { z[i] ~ dcat(c(1, 2)) y[i] ~ dnorm(m[z[i]], 2) }""",
    {},
    y=[0, 1, 3],
)
def random_index(rng):
    m, z = (
        rng.normal([1, 2], 1, (REFERENCE_DRAW_COUNT, 2)),
        rng.choice(2, (REFERENCE_DRAW_COUNT, 3), p=[1 / 3, 2 / 3]),
    )
    return compute_normal_log_density([0, 1, 3], np.take_along_axis(m, z, 1), 2), {
        "m": m,
        "z": z + 1,
    }


GIBBS = regression.with_samplers({"a": "gaussian", "b": "gaussian"}, a=BLOCK, b=BLOCK)
ALTERNATING = bilinear.with_samplers(
    {"load": "gaussian", "score": "gaussian"}, load=BLOCK, score=BLOCK
)
INDEXED = random_index.with_samplers({"m": "gaussian"}, m=BLOCK, z="enumeration")
NORMAL = [
    GIBBS,
    ALTERNATING,
    INDEXED,
    regression,
    multivariate,
    partly_missing,
    state_space,
    crossed,
]


@pytest.mark.parametrize("case", [*NORMAL, bilinear])
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


@pytest.fixture
def excessive_fill(monkeypatch):
    patch_return_value(
        monkeypatch, sparse_cholesky, "analyze_pattern", lambda p: p if p.size < 41 else None
    )
    override_config(monkeypatch, max_small_block_size=0)
    return replace(crossed, plan={"m": BLOCK, "a": BLOCK, "b": BLOCK})


def test_crossed_factors_get_separate_blocks_with_the_intercept(excessive_fill):
    assert sorted(row.names for row in assert_posterior_matches(excessive_fill).plan) == [
        ("m", "a"),
        ("m", "b"),
    ]


def inflate_precision(monkeypatch):
    def change(pattern, precision, shift):
        dag = precision.dag
        entries = dag.get_operands(precision.refs, np.arange(dag.width[precision.refs]))
        return pattern, (1.3 * Expr(dag, entries)).pack_vector(), shift

    patch_arguments(monkeypatch, sparse_cholesky.solve, "call_packed", change)

    def change_unrolled(pattern, entries, heights):
        is_precision = np.arange(entries.shape[0]) < pattern.entry_count
        return pattern, entries * np.where(is_precision, 1.3, 1.0), heights

    patch_arguments(monkeypatch, gaussian_blocks, "UnrolledFactor", change_unrolled)


@pytest.mark.parametrize("case", NORMAL)
def test_wrong_precision_is_detected(case, monkeypatch):
    inflate_precision(monkeypatch)
    assert_posterior_differs(case)


def test_wrong_precision_is_detected_in_separate_blocks(excessive_fill, monkeypatch):
    inflate_precision(monkeypatch)
    assert_posterior_differs(excessive_fill)


@pytest.mark.parametrize("seed", range(12))
def test_monomials_sum_to_the_quadratic(seed):
    """The larger ones have more distinct products than the first table holds."""
    rng, dag = np.random.default_rng(seed), ExpressionGraph()
    size, rows = [3, 12, 150][seed % 3], rng.integers(1, 4)
    x = Expr(dag, dag.add_variables(size + 2))
    scale, weight, theta = x[0], x[1], x[2:]
    a, b = (theta[None].dot(rng.normal(size=(rows, size))) + rng.normal(size=rows) for _ in "ab")
    terms = Terms.from_expressions(
        dag, [scale * square(a), a * (b + weight * theta[0]), weight * b]
    )
    form, *_ = quadratic.expand_monomials(dag, quadratic.match_quadratic(terms, theta.refs))
    values = rng.normal(size=size + 2)
    factors = evaluate(Expr(dag, np.stack([form.factor, form.first, form.second])), x, values)
    at_zero = evaluate(terms.build_sum(), x, values * (np.arange(size + 2) < 2))
    expected = evaluate(terms.build_sum(), x, values) - at_zero
    np.testing.assert_allclose(form.weight @ factors.prod(axis=0), expected, rtol=1e-9)


@pytest.mark.parametrize(("mean", "plan"), [("x[t-1]", INTEGRATED_OUT), ("x[1]", BLOCK)])
def test_only_a_sequence_is_integrated_out_at_any_length(mean, plan):
    text = f"""model {{ x[1] ~ dnorm(0, 1) tau ~ dgamma(1, 1) noise ~ dgamma(1, 1)
      for (t in 2:20000) {{ x[t] ~ dnorm({mean}, tau) y[t] ~ dnorm(x[t], noise) }} }}"""
    y = np.random.default_rng(0).normal(size=20_000)
    assert jagslite.Model(text, {"y": y}, chains=1).plan["x"] == plan


@pytest.mark.parametrize("is_unrolled", [False, True])
def test_missing_log_determinant_is_detected(monkeypatch, is_unrolled):
    if not is_unrolled:
        monkeypatch.setattr(gaussian_blocks, "_MAX_UNROLLED_INTEGRAL_OPERATIONS", 0)
    assert_posterior_matches(regression)
    name = "_stop_gradient" if is_unrolled else "unpack_vector"
    patch_return_value(
        monkeypatch, gaussian_blocks, name, lambda x: concatenate([x[:-1], 0.0 * x[-1:]])
    )
    assert_posterior_differs(regression)


@define_case(
    """a ~ dunif(-1, 2) b ~ dgamma(2, 2) s ~ dunif(0.2, 2)
    for (i in 1:12) { y[i] ~ dnorm(a + b * b * x[i], 1 / s^2) }""",
    {"a": "NUTS"},
    x=X,
    y=Y,
)
def nonlinear_mean(rng):
    a, b, s = (
        rng.uniform(-1, 2, REFERENCE_DRAW_COUNT),
        rng.gamma(2, 1 / 2, REFERENCE_DRAW_COUNT),
        rng.uniform(0.2, 2, REFERENCE_DRAW_COUNT),
    )
    return compute_normal_log_density(Y, a[:, None] + b[:, None] ** 2 * X, s**-2), {
        "a": a,
        "b": b,
        "s": s,
    }


def test_squares_shrink_to_one_for_each_coefficient(monkeypatch):
    sizes = []
    patch_return_value(
        monkeypatch,
        sufficient_statistics,
        "_compress_chunk",
        lambda terms: sizes.append(len(terms)) or terms,
    )
    assert_posterior_matches(nonlinear_mean)
    assert sizes == [3]


def test_squares_are_compressed_in_chunks(monkeypatch):
    monkeypatch.setattr(sufficient_statistics, "_CHUNK_TERM_COUNT", 7)
    assert_posterior_matches(nonlinear_mean)


def test_wrong_compression_is_detected(monkeypatch):
    def scale_weights(t):
        return Terms(t.dag, 1.3 * t.weight, t.left, t.right, t.offset)

    patch_return_value(monkeypatch, sufficient_statistics, "_compress_chunk", scale_weights)
    assert_posterior_differs(nonlinear_mean)


@define_case(
    "a ~ dnorm(0, 1) b ~ dnorm(0, 1) for (i in 1:12) { y[i] ~ dnorm(a, exp(b * x[i])) }",
    {"a": INTEGRATED_OUT},
    x=X,
    y=Y,
)
def separate_precisions(rng):
    a, b = rng.normal(0, 1, (2, REFERENCE_DRAW_COUNT))
    return compute_normal_log_density(Y, a, np.exp(b[:, None] * X)), {"a": a, "b": b}


def test_squares_with_separate_precisions_match_reference():
    assert_posterior_matches(separate_precisions)


@define_case("x ~ dnorm(0, 1) y ~ dnorm(x, 1) T(0,)", {}, y=0.3)
def truncated_child(rng):
    x = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(0.3, x) - log_ndtr(x), {"x": x}


@define_case("x ~ dnorm(0, 1) T(0,) y ~ dnorm(x, 1)", {}, y=-1)
def truncated_prior(rng):
    x = abs(rng.normal(0, 1, REFERENCE_DRAW_COUNT))
    return compute_normal_log_density(-1, x), {"x": x}


@define_case("x ~ dnorm(0.5, 1) y ~ dnorm(x * x, 1)", {}, y=1)
def squared_mean(rng):
    x = rng.normal(0.5, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(1, x * x), {"x": x}


@define_case("x ~ dnorm(0, 1) y ~ dnorm(x, exp(x))", {}, y=1)
def also_in_the_precision(rng):
    x = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(1, x, np.exp(x)), {"x": x}


@define_case("x ~ dnorm(0, 1) y ~ dnorm(x, 1) k ~ dpois(exp(x))", {}, y=1, k=4)
def one_child_that_is_not_normal(rng):
    x = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(1, x) + compute_poisson_log_density(4, np.exp(x)), {"x": x}


@define_case("x ~ dnorm(0, 1) y ~ dnorm(abs(x - 1), 1)", {}, y=1)
def folded_mean(rng):
    x = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(1, abs(x - 1)), {"x": x}


@pytest.mark.parametrize(
    "case",
    [
        truncated_child,
        truncated_prior,
        squared_mean,
        also_in_the_precision,
        one_child_that_is_not_normal,
        folded_mean,
    ],
)
def test_near_misses_get_a_general_sampler(case):
    assert assert_posterior_matches(case).plan["x"] == "slice on learned axes"
