"""Narrowed bounds, solved sums, censoring, and sampler overrides."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.density import log_density
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.library import Distribution
from jagslite.planner.rules import discrete, equations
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


@define_case("x ~ dnorm(1, 1) y ~ dpois(2 * x - 1)", {}, y=0)
def rate_stays_positive(rng):
    x = rng.normal(1, 1, REFERENCE_DRAW_COUNT)
    return compute_poisson_log_density(0, 2 * x - 1), {"x": x}


@define_case("x ~ dgamma(2, 0.5) for (i in 1:3) { y[i] ~ dunif(0, x) }", {}, y=[1, 2.5, 0.3])
def above_the_data(rng):
    x = rng.gamma(2, 2, REFERENCE_DRAW_COUNT)
    return np.log((x > 2.5) / x**3), {"x": x}


@define_case("x ~ dnorm(0, 1) y ~ dbern(exp(x))", {}, y=1)
def ones_trick(rng):
    x = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    return x + np.log(x <= 0), {"x": x}


@define_case("x ~ dbin(0.4, 9) y ~ dbin(0.5, x) w ~ dnorm(0, 6 - x)", {}, y=2, w=0.2)
def integer_bounds(rng):
    x = rng.binomial(9, 0.4, REFERENCE_DRAW_COUNT)
    return stats.binom.logpmf(2, x, 0.5) + compute_normal_log_density(0.2, 0, 6.0 - x), {"x": x}


@define_case("x ~ dnorm(1, 1) b ~ dgamma(2, 2) y ~ dpois(x + b)", {}, y=0)
def joint_constraint(rng):
    x, b = rng.normal(1, 1, REFERENCE_DRAW_COUNT), rng.gamma(2, 1 / 2, REFERENCE_DRAW_COUNT)
    return compute_poisson_log_density(0, x + b), {"x": x, "b": b}


@define_case("a ~ dnorm(0, 100) b ~ dnorm(0, 100) y ~ dpois(exp(a + b))", {}, y=100)
def data_far_from_the_prior(rng):
    a, b = rng.uniform(0.4, 1.5, (2, REFERENCE_DRAW_COUNT))
    return compute_normal_log_density(0, a, 100) + compute_normal_log_density(
        0, b, 100
    ) + compute_poisson_log_density(100, np.exp(a + b)), {"a": a, "b": b}


@pytest.mark.parametrize(
    ("case", "bounds"),
    [
        (rate_stays_positive, [0.5, np.inf]),
        (above_the_data, [2.5, np.inf]),
        (integer_bounds, [2, 5]),
        (joint_constraint, [-np.inf, np.inf]),
    ],
)
def test_constraints_narrow_the_bounds(case, bounds):
    graph = assert_posterior_matches(case).graph
    assert np.ravel(graph.dag.get_bounds(graph.arrays["x"].refs)).tolist() == bounds


@pytest.mark.parametrize("case", [rate_stays_positive, above_the_data])
def test_wrong_bound_is_detected(case, monkeypatch):
    patch_arguments(
        monkeypatch,
        ExpressionGraph,
        "narrow_bounds",
        lambda c, x, low, high: (c, x, low + 0.2, high),
    )
    assert_posterior_differs(case)


@define_case("a ~ dgamma(2, 1) b ~ dgamma(3, 1) y ~ dsum(a, b)", {"a": "solved"}, y=4)
def continuous_sum(rng):
    a = 4 * rng.beta(2, 3, REFERENCE_DRAW_COUNT)
    return 0, {"a": a, "b": 4 - a}


@define_case("a ~ dpois(2) b ~ dpois(3) y ~ dsum(2 * a, b)", {"b": "solved"}, y=9)
def sum_of_multiples(rng):
    a, b = rng.poisson([[2], [3]], (2, REFERENCE_DRAW_COUNT))
    return np.log(2 * a + b == 9), {"a": a, "b": b}


@define_case("a ~ dpois(2) b ~ dpois(2) y ~ sum(2 * a, 3 * b)", {}, y=12)
def sum_with_gaps(rng):
    a, b = rng.poisson(2, (2, REFERENCE_DRAW_COUNT))
    return np.log(2 * a + 3 * b == 12), {"a": a, "b": b}


@define_case("s ~ dunif(0.5, 3) a ~ dnorm(0, 1) b ~ dnorm(0, 1) y ~ dsum(s * a, 2 * b)", {}, y=4)
def sum_with_an_unknown_slope(rng):
    s, a = rng.uniform(0.5, 3, REFERENCE_DRAW_COUNT), rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    b = (4 - s * a) / 2
    return compute_normal_log_density(0, b), {"s": s, "a": a, "b": b}


@define_case(
    """for (i in 1:2) { for (j in 1:2) { n[i,j] ~ dpois(i * j) }
    rows[i] ~ sum(n[i,]) columns[i] ~ sum(n[,i]) }""",
    {},
    rows=[3, 6],
    columns=[4, 5],
)
def margins_of_a_table(rng):
    first = rng.integers(4, size=REFERENCE_DRAW_COUNT)
    n = np.stack([first, 3 - first, 4 - first, 2 + first], axis=1)
    return stats.poisson.logpmf(n, [1, 2, 2, 4]).sum(axis=1), {"n": n}


@define_case(
    "for (i in 1:3) { x[i] ~ dnorm(0, 1) } s ~ sum(x) t ~ dsum(3 * x[1], -x[2])", {}, s=1, t=2
)
def two_continuous_sums(rng):
    first = rng.uniform(-2, 3, REFERENCE_DRAW_COUNT)
    x = np.stack([first, 3 * first - 2, 3 - 4 * first], axis=1)
    return compute_normal_log_density(0, x), {"x": x}


@define_case("a ~ dbin(0.4, 5) b ~ dbin(0.6, 5) y ~ dsum(a^2, b^2)", {"a": "summed out"}, y=25)
def sum_of_squares(rng):
    a, b = rng.binomial(5, [[0.4], [0.6]], (2, REFERENCE_DRAW_COUNT))
    return np.log(a * a + b * b == 25), {"a": a, "b": b}


def test_unsolvable_sum_is_summed_out_or_raises():
    assert_posterior_matches(sum_of_squares)
    with pytest.raises(jagslite.Error, match="no sampler can move"):
        sum_of_squares.with_samplers("gibbs").build_model()


@define_case(
    """a ~ dnorm(0.2, 1) w ~ dt(inprod(g, x), 1, 3) for (k in 1:24) { g[k] ~ dbern(0.5) }
    for (i in 1:9) {
      Y[i,1:2] ~ dmulti(c(1, 2), step(a))  y[i] ~ dnorm(Y[i,1] - Y[i,2], 0.3)
    }""",
    {"g": "enumeration"},
    y=np.full(9, -0.8),
    w=1,
    x=np.sqrt(np.arange(2, 26)),
)
def parts_beside_dense_dependencies(rng):
    a = rng.normal(0.2, 1, REFERENCE_DRAW_COUNT)
    parts = rng.multinomial((a >= 0)[:, None] * 1, [1 / 3, 2 / 3], (REFERENCE_DRAW_COUNT, 9))
    return compute_normal_log_density(-0.8, parts[:, :, 0] - parts[:, :, 1], 0.3), {
        "a": a,
        "Y": parts,
    }


def test_the_parts_of_a_total_are_summed_out_when_other_nodes_cannot_be():
    assert "summed out" in assert_posterior_matches(parts_beside_dense_dependencies).plan["Y"]


def test_wrong_sum_over_parts_is_detected(monkeypatch):
    patch_arguments(monkeypatch, discrete, "log_sum_exp", lambda weights: [0.3 * weights])
    assert_posterior_differs(parts_beside_dense_dependencies)


def test_parts_with_many_values_are_not_summed_out():
    text = parts_beside_dense_dependencies.text.replace("step(a)", "40 + 0 * a")
    assert "summed out" not in repr(
        replace(parts_beside_dense_dependencies, text=text).build_model().plan
    )


@define_case("x ~ dmulti(c(1, 2, 3), 8) y ~ dnorm(x[1] - x[3], 1)", {}, y=1)
def latent_multinomial(rng):
    x = rng.multinomial(8, [1 / 6, 2 / 6, 3 / 6], REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(1, x[:, 0] - x[:, 2]), {"x": x}


@define_case("x ~ dmulti(c(1, 2, 3), 8)", {}, x=[None, 3, None])
def partly_missing_multinomial(rng):
    return 0, {
        "x": np.insert(rng.multinomial(5, [1 / 4, 3 / 4], REFERENCE_DRAW_COUNT), 1, 3, axis=1)
    }


@define_case("x ~ dsample(c(6, 1, 2, 3), 2) y ~ dnorm(x[1] + 2 * x[2], 1)", {}, y=2)
def latent_subset(rng):
    subsets = np.array([x for x in itertools.product([0, 1], repeat=4) if sum(x) == 2])
    x = rng.choice(subsets, REFERENCE_DRAW_COUNT)
    return x @ np.log([6, 1, 2, 3]) + compute_normal_log_density(2, x[:, 0] + 2.0 * x[:, 1]), {
        "x": x
    }


SUMS = [continuous_sum, sum_of_multiples, sum_with_gaps, sum_with_an_unknown_slope]
SUMS += [margins_of_a_table, two_continuous_sums]
SUMS += [latent_multinomial, partly_missing_multinomial, latent_subset]


@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
@pytest.mark.parametrize("case", SUMS)
def test_observed_sums_are_solved(case, samplers):
    assert "solved" in repr(
        assert_posterior_matches(case.with_samplers(samplers, **case.plan)).plan
    )


@pytest.mark.parametrize("case", [continuous_sum, latent_multinomial, latent_subset])
def test_wrong_pivot_terms_are_detected(case, monkeypatch):
    """The solved variable keeps its value, but loses its own terms."""

    def scale_pivot_terms(state, sides):
        _, pivots, _ = selection = original(state, sides)
        dependencies = state.dag.find_unique_dependencies(
            state.unassigned_variables, state.terms.left, state.terms.right
        )
        state.terms.weight[
            np.isin(dependencies, np.flatnonzero(np.isin(state.unassigned_variables, pivots)))
        ] *= 0.3
        return selection

    original = equations._select_pivots
    monkeypatch.setattr(equations, "_select_pivots", scale_pivot_terms)
    assert_posterior_differs(case)


def censored_times(rng):
    r = rng.gamma(2, 1 / 2, REFERENCE_DRAW_COUNT)
    early, late = rng.exponential(1 / r, (2, REFERENCE_DRAW_COUNT))
    likelihood = np.log(r) - 0.7 * r + np.log((early > 0.5) & (early < 2) & (late > 1))
    return likelihood, {"r": r, "t[2]": early, "t[3]": late}


TIMES = [0.7, None, None]
with_dinterval = define_case(
    "r ~ dgamma(2, 2) for (i in 1:3) { t[i] ~ dexp(r) d[i] ~ dinterval(t[i], cuts[i,]) }",
    {"t": "censored"},
    t=TIMES,
    d=[0, 1, 2],
    cuts=[[5, 6], [0.5, 2], [0.2, 1]],
)(censored_times)
as_in_winbugs = define_case(
    "r ~ dgamma(2, 2) for (i in 1:3) { t[i] ~ dexp(r) I(low[i], high[i]) }",
    {"t": "censored"},
    t=TIMES,
    low=[0, 0.5, 1],
    high=[99, 2, 99],
)(censored_times)


@define_case("r ~ dgamma(4, 1) n ~ dpois(r) d ~ dinterval(n, c(2, 4))", {"n": "censored"}, d=1)
def censored_count(rng):
    r = rng.gamma(4, 1, REFERENCE_DRAW_COUNT)
    n = rng.poisson(r)
    return np.log((n > 2) & (n <= 4)), {"r": r, "n": n}


@define_case("m ~ dnorm(0, 1) t ~ dnorm(m, 1) T(0,) d ~ dinterval(t, 1)", {"t": "censored"}, d=1)
def truncated_and_censored(rng):
    m = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    t = rng.normal(m, 1)
    return np.log(t > 1) - special.log_ndtr(m), {"m": m, "t": t}


@define_case("m ~ dnorm(0, 1) t ~ dnorm(m, 1) d ~ dinterval(t, 1) y ~ dnorm(t, 1)", {}, d=1, y=0)
def censored_with_a_child(rng):
    m = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    t = rng.normal(m, 1)
    return np.log(t > 1) + compute_normal_log_density(0, t), {"m": m, "t": t}


@define_case("a ~ dnorm(0, 1) b ~ dnorm(1, 1) d ~ dinterval(a, b)", {}, d=1)
def random_cut_point(rng):
    a, b = rng.normal([[0], [1]], 1, (2, REFERENCE_DRAW_COUNT))
    return np.log(a > b), {"a": a, "b": b}


@define_case(
    "a ~ dnorm(0, 1) b ~ dnorm(1, 1) d[1] ~ dinterval(a, b) d[2] ~ dinterval(b, 0)", {}, d=[1, 1]
)
def censored_cut_point(rng):
    a, b = rng.normal([[0], [1]], 1, (2, REFERENCE_DRAW_COUNT))
    return np.log((a > b) & (b > 0)), {"a": a, "b": b}


@define_case("m ~ dnorm(0, 1) t ~ dnorm(m, 1) y ~ dround(t, 0)", {}, y=2)
def rounded(rng):
    m = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    t = rng.normal(m, 1)
    return np.log(np.rint(t) == 2), {"m": m, "t": t}


CENSORED = [with_dinterval, as_in_winbugs, censored_count, truncated_and_censored]
WITH_DEPENDENTS = [censored_with_a_child, random_cut_point, censored_cut_point, rounded]


@pytest.mark.parametrize("case", [*CENSORED, *WITH_DEPENDENTS, ones_trick, data_far_from_the_prior])
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


@pytest.mark.parametrize("case", CENSORED)
def test_wrong_censored_mass_is_detected(case, monkeypatch):
    patch_return_value(monkeypatch, log_density, "build_censored_log_mass", lambda mass: 0.5 * mass)
    assert_posterior_differs(case)


def test_draw_outside_the_interval_is_detected(monkeypatch):
    patch_arguments(
        monkeypatch,
        Distribution,
        "draw",
        lambda distribution, n: (Distribution(distribution.spec, distribution.parameters), n),
    )
    assert_posterior_differs(with_dinterval)


@pytest.mark.parametrize("sampler", ["slice", "nuts"])
def test_override_combines_with_default_rules(sampler):
    plan = assert_posterior_matches(shared_smooth.with_samplers({"x[2]": sampler})).plan
    assert [row.sampler.lower() for row in plan if row.reason == "you asked for it"] == [sampler]


@define_case("for (i in 1:3) { x[i] ~ dnorm(i, 1) } y ~ dnorm(sum(x), 1)", {}, y=2)
def shared_smooth(rng):
    x = rng.normal([1, 2, 3], 1, (REFERENCE_DRAW_COUNT, 3))
    return compute_normal_log_density(2, x.sum(axis=1)), {"x": x}


@pytest.mark.parametrize(
    ("samplers", "message"),
    [
        ({"a": "nuts"}, "`a` cannot be sampled by 'nuts'"),
        ({"b": "conjugate"}, "`b` cannot be sampled by 'conjugate'"),
        ({"a": "gaussian"}, "`a` cannot be sampled by 'gaussian'"),
        ({"a": "enumeration"}, "`a` cannot be sampled by 'enumeration'"),
        ({"a": "slise"}, "Did you mean `slice`"),
        ({"y": "slice"}, "`y` needs no sampler"),
    ],
)
def test_inapplicable_override_raises(samplers, message):
    with pytest.raises(jagslite.Error, match=message):
        jump = "model { a ~ dnorm(0, 1) b ~ dnorm(a, 9) y ~ dnorm(step(a) + b, 1) }"
        jagslite.Model(jump, {"y": 1}, samplers=samplers)
