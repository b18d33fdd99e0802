from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.library import Distribution
from jagslite.planner.analysis import conjugacy
from jagslite.planner.rules import conjugate
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    compute_poisson_log_density,
    define_case,
    draw_categories,
    patch_arguments,
    patch_return_value,
)

INTEGRATED_OUT = "integrated out"


@define_case(
    "b ~ dgamma(3, 2) for (i in 1:3) { r[i] ~ dgamma(2, b) y[i] ~ dpois(r[i] * t[i]) }",
    {"r": INTEGRATED_OUT},
    y=[0, 2, 3],
    t=[1, 2, 0.5],
)
def rates(rng):
    b = rng.gamma(3, 1 / 2, REFERENCE_DRAW_COUNT)
    r = rng.gamma(2, 1 / b[:, None], (REFERENCE_DRAW_COUNT, 3))
    return compute_poisson_log_density([0, 2, 3], r * [1, 2, 0.5]), {"b": b, "r": r}


@define_case(
    "a ~ dunif(1, 5) for (i in 1:3) { p[i] ~ dbeta(a, 2) y[i] ~ dbin(p[i], 4) }",
    {"p": INTEGRATED_OUT},
    y=[0, 1, 3],
)
def proportions(rng):
    a = rng.uniform(1, 5, REFERENCE_DRAW_COUNT)
    p = rng.beta(a[:, None], 2, (REFERENCE_DRAW_COUNT, 3))
    return stats.binom.logpmf([0, 1, 3], 4, p).sum(axis=1), {"a": a, "p": p}


@define_case(
    "s ~ dunif(0.3, 4) p ~ ddirch(s * c(1, 2, 1)) y ~ dmulti(p, 6) k ~ dcat(p)",
    {"p": INTEGRATED_OUT},
    y=[5, 0, 1],
    k=1,
)
def simplex(rng):
    s = rng.uniform(0.3, 4, REFERENCE_DRAW_COUNT)
    p = rng.gamma(s[:, None] * [1, 2, 1])
    p /= p.sum(axis=1, keepdims=True)
    return np.log(p) @ [6, 0, 1], {"s": s, "p": p}


@define_case("p ~ ddirch(c(1, 0, 2, 1)) y ~ dmulti(p, 5)", {"p": INTEGRATED_OUT}, y=[3, 0, 0, 2])
def structural_zero(rng):
    return 0, {"p": np.insert(rng.dirichlet([4, 2, 3], REFERENCE_DRAW_COUNT), 1, 0, axis=1)}


R, Y = np.array([[2, 0.5], [0.5, 1]]), np.array([[1, 2], [-1, 0.5], [0.3, -1]])


@define_case(
    "W ~ dwish(R, 4) for (i in 1:3) { Y[i,] ~ dmnorm(c(0, 0), W) }",
    {"W": "conjugate Wishart"},
    R=R,
    Y=Y,
)
def precision_matrix(rng):
    return 0, {
        "W": stats.wishart(7, np.linalg.inv(R + Y.T @ Y)).rvs(REFERENCE_DRAW_COUNT // 4, rng)
    }


@define_case("b ~ dunif(0.2, 3) r ~ dgamma(2, b) T(1, 3) y ~ dpois(r)", {"r": INTEGRATED_OUT}, y=5)
def truncated_prior(rng):
    b, r = rng.uniform(0.2, 3, REFERENCE_DRAW_COUNT), rng.uniform(1, 3, REFERENCE_DRAW_COUNT)
    distribution = stats.gamma(2, scale=1 / b)
    return distribution.logpdf(r) - np.log(
        distribution.cdf(3) - distribution.cdf(1)
    ) + compute_poisson_log_density(5, r), {
        "b": b,
        "r": r,
    }


@define_case("p ~ dunif(0.2, 0.6) y ~ dnegbin(p, 3)", {"p": INTEGRATED_OUT}, y=1)
def uniform_as_truncated_beta(rng):
    p = rng.uniform(0.2, 0.6, REFERENCE_DRAW_COUNT)
    return stats.nbinom.logpmf(1, 3, p), {"p": p}


@define_case(
    """r[1] ~ dgamma(2, 2) r[2] ~ dgamma(6, 2) w ~ ddirch(c(2, 3))
    for (i in 1:3) { z[i] ~ dcat(w) y[i] ~ dpois(r[z[i]]) }""",
    {"z": "summed out"},
    y=[0, 2, 5],
)
def random_index(rng):
    r, w = (
        rng.gamma([2, 6], 1 / 2, (REFERENCE_DRAW_COUNT, 2)),
        rng.dirichlet([2, 3], REFERENCE_DRAW_COUNT),
    )
    z = draw_categories(rng, np.repeat(w[:, None], 3, axis=1))
    return compute_poisson_log_density([0, 2, 5], np.take_along_axis(r, z, 1)), {
        "r": r,
        "w": w,
        "z": z + 1,
    }


@define_case(
    "t ~ dchisqr(3) for (i in 1:2) { y[i] ~ dnorm(1, 2 * t) } e ~ dexp(t) w ~ dweib(2, t / 3)",
    {"t": INTEGRATED_OUT},
    y=[0, 1.5],
    e=0.4,
    w=1.2,
)
def several_kinds_of_child(rng):
    t = rng.chisquare(3, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density([0, 1.5], 1, 2 * t) + 2 * np.log(t) - t * (
        0.4 + 1.2**2 / 3
    ), {"t": t}


@define_case("p ~ dunif(0, 1.5) y ~ dbin(p, 5)", {"p": INTEGRATED_OUT}, y=5)
def every_trial_succeeds(rng):
    return 0, {"p": rng.beta(6, 1, REFERENCE_DRAW_COUNT)}


GIBBS = {
    "gamma": rates.with_samplers("gibbs", r="conjugate gamma", b="conjugate gamma"),
    "beta": proportions.with_samplers("gibbs", p="conjugate beta", a="slice"),
    "Dirichlet": simplex.with_samplers("gibbs", p="conjugate Dirichlet"),
    "Wishart": precision_matrix,
}
TRUNCATED = truncated_prior.with_samplers("gibbs", r="conjugate gamma")
INDEXED = random_index.with_samplers("gibbs", r="conjugate gamma", w="conjugate Dirichlet")
INTEGRALS = {"gamma": rates, "beta": proportions, "Dirichlet": simplex}


@pytest.mark.parametrize(
    "case",
    [
        *GIBBS.values(),
        *INTEGRALS.values(),
        TRUNCATED,
        INDEXED,
        truncated_prior,
        structural_zero,
        uniform_as_truncated_beta,
        several_kinds_of_child,
        every_trial_succeeds,
        random_index,
        rates.with_samplers({"r": "conjugate"}, r="conjugate gamma"),
    ],
)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def patch_family(monkeypatch, name, **changes):
    def patch(family):
        return replace(family, **{k: f(getattr(family, k)) for k, f in changes.items()})

    families = [patch(f) if f.name == name else f for f in conjugacy.FAMILIES]
    monkeypatch.setattr(conjugacy, "FAMILIES", families)


@pytest.mark.parametrize("family", GIBBS)
def test_wrong_parameters_are_detected(family, monkeypatch):
    patch_family(monkeypatch, family, parameters=lambda f: lambda eta, x: f(1.3 * eta, x))
    assert_posterior_differs(GIBBS[family])


@pytest.mark.parametrize("family", INTEGRALS)
def test_wrong_integral_is_detected(family, monkeypatch):
    def scale(function):
        return lambda *parameters: 0.7 * function(*parameters)

    patch_family(monkeypatch, family, log_integral=scale, log_integral_ratio=scale)
    assert_posterior_differs(INTEGRALS[family])


def test_missing_truncated_mass_is_detected(monkeypatch):
    patch_return_value(monkeypatch, Distribution, "log_mass", lambda mass: 0.0 * mass)
    assert_posterior_differs(truncated_prior)


def test_wrong_index_expansion_is_detected(monkeypatch):
    patch_return_value(
        monkeypatch, conjugacy, "expand_random_indices", lambda t: replace(t, weight=1.3 * t.weight)
    )
    assert_posterior_differs(INDEXED)


@define_case("x ~ dgamma(2, 1) y ~ dpois(x) T(1,)", {}, y=1)
def truncated_child(rng):
    x = rng.gamma(2, 1, REFERENCE_DRAW_COUNT)
    return compute_poisson_log_density(1, x) - np.log(-np.expm1(-x)), {"x": x}


@define_case("x ~ dgamma(2, 1) y ~ dpois(x + 1)", {}, y=4)
def shifted_rate(rng):
    x = rng.gamma(2, 1, REFERENCE_DRAW_COUNT)
    return compute_poisson_log_density(4, x + 1), {"x": x}


@define_case("x ~ dgamma(2, 1) y ~ dnorm(x, x)", {}, y=1)
def also_in_the_mean(rng):
    x = rng.gamma(2, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(1, x, x), {"x": x}


@define_case("for (i in 1:2) { x[i] ~ dgamma(2, 1) } y ~ dpois(x[1] * x[2])", {}, y=2)
def two_of_one_batch(rng):
    x = rng.gamma(2, 1, (REFERENCE_DRAW_COUNT, 2))
    return compute_poisson_log_density(2, x.prod(axis=1)), {"x": x}


@define_case("x ~ dbeta(2, 2) y ~ dbin(x / 2, 6)", {}, y=1)
def scaled_probability(rng):
    x = rng.beta(2, 2, REFERENCE_DRAW_COUNT)
    return stats.binom.logpmf(1, 6, x / 2), {"x": x}


@define_case("x ~ dgamma(1, 1) for (i in 1:3) { y[i] ~ dunif(0, x) }", {}, y=[1, 2, 0.5])
def proper_only_by_its_bound(rng):
    x = 2 + rng.exponential(1, REFERENCE_DRAW_COUNT)
    return -3 * np.log(x), {"x": x}


@define_case("x ~ ddirch(c(1, 2, 1)) y ~ dcat(x[1:2])", {}, y=1)
def part_of_a_simplex(rng):
    x = rng.dirichlet([1, 2, 1], REFERENCE_DRAW_COUNT)
    return np.log(x[:, 0] / x[:, :2].sum(axis=1)), {"x": x}


@define_case("x ~ dwish(R, 4) y ~ dmt(c(0, 0), x, 3)", {}, R=R, y=Y[0])
def heavy_tailed_child(rng):
    x = stats.wishart(4, np.linalg.inv(R)).rvs(REFERENCE_DRAW_COUNT // 2, rng)
    return 0.5 * np.log(np.linalg.det(x)) - 2.5 * np.log1p(x @ Y[0] @ Y[0] / 3), {"x": x}


@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
@pytest.mark.parametrize(
    "case",
    [
        truncated_child,
        shifted_rate,
        also_in_the_mean,
        two_of_one_batch,
        scaled_probability,
        proper_only_by_its_bound,
        part_of_a_simplex,
        heavy_tailed_child,
    ],
)
def test_near_misses_get_a_general_sampler(case, samplers):
    assert (
        assert_posterior_matches(case.with_samplers(samplers))
        .plan["x"]
        .startswith(("slice", "NUTS"))
    )


def test_integrated_gamma_effects_have_no_false_mode_at_the_smallest_shape():
    rng = np.random.default_rng(0)
    text = """model {
      for (i in 1:30) { e[i] ~ dgamma(s, s)
        y[i] ~ dpois(mu * e[i]) }
      s ~ dgamma(0.01, 0.01)
      mu ~ dgamma(0.01, 0.01) }"""
    data, inits = {"y": rng.poisson(5 * rng.gamma(2, 0.5, 30))}, {"s": 1e-300, "mu": 10.0}
    model = jagslite.Model(text, data, inits=inits, seed=1)
    model.update(1000)
    fit = model.sample(50, monitor="s", check=False)
    assert fit["s"].min() > 0.1


@define_case(
    """a ~ dgamma(2, 2) p ~ dbeta(2, 2) b ~ dgamma(2, 2)
    y ~ dpois(5 * a * b) k ~ dbin(p, 6) product <- a * b""",
    {},
    y=9,
    k=1,
)
def two_rates_and_a_probability(rng):
    a, b = rng.gamma(2, 0.5, (2, REFERENCE_DRAW_COUNT))
    p = rng.beta(2, 2, REFERENCE_DRAW_COUNT)
    log_weights = compute_poisson_log_density([9], 5 * a * b) + stats.binom.logpmf(1, 6, p)
    return log_weights, {"a": a, "b": b, "p": p, "product": a * b}


def test_conjugate_updates_share_a_program_unless_one_reads_the_other(monkeypatch):
    updates = []

    def record_update(variables, draws):
        updates.append(variables)
        return variables, draws

    patch_arguments(monkeypatch, conjugate, "build_assignment_kernel", record_update)
    model = assert_posterior_matches(two_rates_and_a_probability.with_samplers("gibbs"))
    a, b = (model._compiled.graph.arrays[name].refs.item() for name in "ab")
    assert sorted(map(len, updates)) == [1, 2]
    assert all((a in variables) != (b in variables) for variables in updates)


def test_dependent_conjugate_updates_in_one_program_are_detected(monkeypatch):
    patch_return_value(monkeypatch, conjugate, "has_any", lambda _: False)
    assert_posterior_differs(two_rates_and_a_probability.with_samplers("gibbs"))
