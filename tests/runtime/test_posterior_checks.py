"""`check_posterior` raises for posteriors that are improper or truncated, and for no others."""

import contextlib

import numpy as np
import pytest

from jagslite import ModelError, data, sample
from jagslite.density.checks import numerical_limits, recession
from jagslite.language import parse_text
from jagslite.runtime.chain import Chain
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.posterior_checks import check_posterior


def run_chains(text, values, seed=1, chain_count=2, iteration_count=100, samplers=None):
    compiled = CompiledModel(parse_text(f"model {{\n{text}\n}}"), data.load(values), samplers, seed)
    chains = [Chain.from_initial_values(compiled, 100 * seed + k, {}) for k in range(chain_count)]
    for chain in chains:
        chain.run_iterations(iteration_count)
    return compiled, chains


def define_glm(likelihood, size=2):
    return (
        f"for (k in 1:{size}) {{ b[k] ~ dflat() }}\n"
        f"for (i in 1:length(y)) {{ eta[i] <- inprod(X[i,], b) {likelihood} }}"
    )


def define_groups(prior, likelihood, location="m ~ dflat()"):
    return (
        f"{prior}\n{location}\n"
        f"for (j in 1:length(y)) {{ u[j] ~ dnorm(m, pow(s, -2)) y[j] ~ {likelihood} }}"
    )


def build_design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


LOGIT, PROBIT = "y[i] ~ dbern(ilogit(eta[i]))", "y[i] ~ dbern(phi(eta[i]))"
EXPLICIT_LOGIT = "y[i] ~ dbern(exp(eta[i]) / (1 + exp(eta[i])))"
POISSON, CAUCHY = "y[i] ~ dpois(exp(eta[i]))", "y[i] ~ dt(eta[i], 1, 1)"
NORMAL, BINOMIAL = "dnorm(u[j], 1)", "dbin(ilogit(u[j]), 10)"
FLAT_SCALE, FLAT_LOG_SCALE = "s ~ dflat() T(0,)", "ls ~ dflat() s <- exp(ls)"
X = np.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
Z = np.array([0.3, -0.1, 0.7, 0.2, -0.9, 0.4])
SEPARATED, OVERLAPPING = [0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1]
YEARS = np.arange(1995.0, 2025.0)
SOFTMAX = "for (k in 1:3) { w[k] <- exp(a[k]) } for (i in 1:5) { y[i] ~ dcat(w) }"
SAMPLE = "m ~ dflat() for (i in 1:length(y)) { y[i] ~ dnorm(m, pow(s, -2)) }"
FIELD = (
    "a ~ dflat() u[1:4] ~ car.normal(adj, w, num, pow(s, -2))"
    "for (i in 1:4) { y[i] ~ dpois(exp(a + u[i])) }"
)
NONCENTERED = (
    "m ~ dflat() for (j in 1:length(y)) { z[j] ~ dnorm(0, 1) y[j] ~ dnorm(m + s * z[j], 1) }"
)
PATH = {"adj": [2, 1, 3, 2, 4, 3], "w": [1] * 6, "num": [1, 2, 2, 1]}

IMPROPER = {
    "all_successes": ("b ~ dflat()\ny ~ dbin(ilogit(b), 7)", {"y": 7}, r"`b` .* to \+infinity"),
    "zero_counts": (
        "b ~ dflat()\nfor (i in 1:3) { y[i] ~ dpois(exp(b)) }",
        {"y": [0] * 3},
        "`b` .* -inf",
    ),
    "separation": (
        define_glm(LOGIT),
        {"X": build_design(X), "y": SEPARATED},
        r"`b\[1\]` and `b\[2\]`",
    ),
    "probit_separation": (define_glm(PROBIT), {"X": build_design(X), "y": SEPARATED}, "`b"),
    "explicit_link": (define_glm(EXPLICIT_LOGIT), {"X": build_design(X), "y": SEPARATED}, "`b"),
    "quasi_separation": (
        define_glm(LOGIT),
        {"X": build_design([1, 2, 3.3, 3.3, 5, 6]), "y": SEPARATED},
        "`b",
    ),
    "collinear_poisson": (
        define_glm(POISSON, 4),
        {"X": build_design(X, Z, X / 3 + Z), "y": X},
        r"`b\[4\]`",
    ),
    "collinear_cauchy": (define_glm(CAUCHY, 3), {"X": build_design(X, 2 - X), "y": Z}, "`b"),
    "collinear_normal": (
        define_glm("y[i] ~ dnorm(eta[i], 1)", 3),
        {"X": build_design(X, X / 7), "y": Z},
        "`b",
    ),
    "empty_cell": (define_glm(POISSON), {"X": build_design([0, 0, 1, 1]), "y": [0, 0, 3, 5]}, "`b"),
    "softmax": ("for (k in 1:3) { a[k] ~ dflat() }\n" + SOFTMAX, {"y": [1, 2, 3, 1, 2]}, "`a"),
    "bounded_difference": (
        "a ~ dflat() T(0,) b ~ dflat() T(0,)\ny ~ dnorm(a - b, 1)",
        {"y": 1},
        "`a` and `b`",
    ),
    "all_censored": ("b ~ dflat()\nt ~ dweib(2, exp(b)) y ~ dinterval(t, 3)", {"y": 1}, "`b`"),
    "mean_of_effects": (
        define_groups("m ~ dflat()", BINOMIAL, "s ~ dunif(0, 2)"),
        {"y": [10] * 4},
        "`m`",
    ),
    "log_scale": (define_groups(FLAT_LOG_SCALE, NORMAL), {"y": 3 * Z}, "`ls` .* -infinity"),
    "log_scale_binomial": (define_groups(FLAT_LOG_SCALE, BINOMIAL), {"y": X}, "`ls`"),
    "one_group": (define_groups(FLAT_SCALE, NORMAL, "m <- 0"), {"y": [1.0]}, "`s`"),
    "two_groups": (define_groups(FLAT_SCALE, NORMAL), {"y": [1.0, 4.0]}, "`s`"),
    "two_informative_groups": (define_groups(FLAT_SCALE, BINOMIAL), {"y": [3, 6, 0, 10]}, "`s`"),
    "two_observations": (f"{FLAT_SCALE}\n{SAMPLE}", {"y": [1.0, 4.0]}, "`s`"),
    "degrees_of_freedom": (
        "k ~ dflat() T(0,)\nfor (i in 1:6) { y[i] ~ dt(0, 1, k) }",
        {"y": Z},
        "`k`",
    ),
    "asymptote": ("k ~ dflat() T(0,)\ny ~ dnorm(exp(-k), 4)", {"y": 0.5}, "`k`"),
    "field_scale": (f"{FLAT_LOG_SCALE}\n{FIELD}", PATH | {"y": [3, 5, 4, 9]}, "`ls`"),
    "noncentered_groups": (f"{FLAT_SCALE}\n{NONCENTERED}", {"y": [1.0, 4.0]}, "`s`"),
    "empty_island": (
        f"{FIELD}\ns <- 1",
        {"adj": [2, 1, 4, 3], "w": [1] * 4, "num": [1] * 4, "y": [0, 0, 3, 4]},
        r"the level of the island of `u\[3\]`",
    ),
    "occupancy": (
        "a ~ dflat()\nfor (i in 1:5) { z[i] ~ dbern(ilogit(a)) y[i] ~ dbin(0.4 * z[i], 3) }",
        {"y": [0, 1, 0, 2, 0]},
        "`a`",
    ),
}

PROPER = {
    "one_failure": ("b ~ dflat() y ~ dbin(ilogit(b), 7)", {"y": 6}),
    "large_units": ("m ~ dflat() y ~ dnorm(m, 1.0E-30)", {"y": 3e15}),
    "huge_units": ("m ~ dflat() y ~ dnorm(m, 1.0E-200)", {"y": 0}),
    "large_scale": (f"{FLAT_SCALE} {SAMPLE}", {"y": 1e15 * Z[:3]}),
    "small_log_scale": (f"{FLAT_LOG_SCALE} {SAMPLE}", {"y": 1e-30 * Z[:2]}),
    "cauchy": ("m ~ dflat() y ~ dt(m, 1, 1)", {"y": 0}),
    "heavier_than_cauchy": ("m ~ dflat() y ~ dt(m, 1, 0.1)", {"y": 0}),
    "overlap": (define_glm(LOGIT), {"X": build_design(X), "y": OVERLAPPING}),
    "narrow_overlap": (
        define_glm(LOGIT),
        {"X": build_design([1, 2, 3.000001, 3, 5, 6]), "y": SEPARATED},
    ),
    "explicit_link": (define_glm(EXPLICIT_LOGIT), {"X": build_design(1e-12 * X), "y": OVERLAPPING}),
    "unix_times": (define_glm(CAUCHY), {"X": build_design(1.7e9 + X), "y": Z}),
    "quintic": (define_glm(CAUCHY, 6), {"X": np.vander(YEARS, 6), "y": np.sin(YEARS)}),
    "bounded_separation": ("b ~ dflat() T(, 0) y ~ dbin(ilogit(b), 7)", {"y": 7}),
    "bounded_sum": ("a ~ dflat() T(0,) b ~ dflat() T(0,) y ~ dnorm(a + b, 1)", {"y": 1}),
    "random_bound": ("a ~ dnorm(0, 1) b ~ dflat() T(, a) y ~ dbin(ilogit(b), 7)", {"y": 7}),
    "one_proper_prior": ("a ~ dflat() b ~ dnorm(0, 1.0E-12) y ~ dpois(exp(a + b))", {"y": 2}),
    "softmax": ("a[1] <- 0 a[2] ~ dflat() a[3] ~ dflat()" + SOFTMAX, {"y": [1, 2, 3, 1, 2]}),
    "two_groups": (define_groups(FLAT_SCALE, NORMAL, "m <- 0"), {"y": [1.0, 4.0]}),
    "three_groups": (define_groups(FLAT_SCALE, NORMAL), {"y": [1.0, 4.0, 2.0]}),
    "three_informative_groups": (define_groups(FLAT_SCALE, BINOMIAL), {"y": [3, 6, 5, 0]}),
    "uniform_endpoint": (
        "t ~ dflat() T(0,) for (i in 1:2) { y[i] ~ dunif(0, t) }",
        {"y": [1, 9e14]},
    ),
    "beta_shape": ("a ~ dflat() T(0,) p ~ dbeta(a, 1) y ~ dbin(p, 5)", {"y": 3}),
    "noncentered_groups": (f"{FLAT_SCALE} {NONCENTERED}", {"y": [1.0, 4.0, 2.0]}),
    "islands": (
        f"s <- 1 {FIELD}",
        {"adj": [2, 1, 4, 3], "w": [1] * 4, "num": [1] * 4, "y": [0, 1, 3, 0]},
    ),
    "offset": ("a ~ dflat() T(0,) y ~ dpois(exp(a - 1.0E+6))", {"y": 0}),
    "gamma_shape": ("a ~ dflat() for (i in 1:6) { y[i] ~ dgamma(exp(a), exp(a)) }", {"y": X / 3}),
    "field": (f"s ~ dunif(0, 3) {FIELD}", PATH | {"y": [0, 0, 0, 9]}),
}

VECTOR = {"v": np.arange(1.0, 201.0)}
GRID = {"habitat": np.ones((20, 20)), "y": 1}
LEAVING = {
    "zero": ("n ~ dpois(2)\ny ~ dnorm(v[n], 1)", VECTOR | {"y": 4}),
    "upper_end": ("n ~ dpois(195)\ny ~ dnorm(v[n + 1], 0.01)", VECTOR | {"y": 190}),
    "posterior_rate": ("r ~ dexp(0.01) n ~ dpois(r)\ny ~ dnorm(v[n], 100)", VECTOR | {"y": 1}),
    "continuous": ("s ~ dnorm(2, 0.25)\ny ~ dnorm(v[round(s)], 0.01)", VECTOR | {"y": 1}),
    "sum": ("a ~ dbin(0.5, 3) b ~ dbin(0.5, 3)\ny ~ dnorm(v[a + b], 1)", VECTOR | {"y": 1}),
    "forward": ("n ~ dpois(2)\nx ~ dnorm(v[n], 1)", VECTOR),
    "derived": ("n ~ dpois(2) y ~ dnorm(n, 1)\nx <- v[n]", VECTOR | {"y": 1}),
    "wrong_guard": ("n ~ dpois(2)\ny ~ dnorm(ifelse(n < 9, v[n], 0), 1)", VECTOR | {"y": 1}),
    "grid": (
        "for (k in 1:2) { s[k] ~ dunif(0, 20) }\ny ~ dbern(habitat[trunc(s[1]), trunc(s[2])])",
        GRID,
    ),
}
INSIDE = {
    "negligible": ("n ~ dpois(30) y ~ dnorm(v[n], 1)", VECTOR | {"y": 30}),
    "truncated": ("n ~ dpois(2) T(1, 200) y ~ dnorm(v[n], 1)", VECTOR | {"y": 1}),
    "vague_rate": ("r ~ dgamma(0.001, 0.001) n ~ dpois(r) y ~ dnorm(v[n], 1)", VECTOR | {"y": 60}),
    "guard": ("n ~ dpois(2) x <- v[n] y ~ dnorm(ifelse(n > 0, x, 0), 1)", VECTOR | {"y": 1}),
    "forward_guard": ("n ~ dpois(2) x <- v[n] z <- ifelse(n > 0, x, 0)", VECTOR),
    "constraint": ("n ~ dpois(2) c ~ dbin(0.5, n) y ~ dnorm(v[n], 1)", VECTOR | {"y": 1, "c": 1}),
    "vague_position": ("s ~ dnorm(50, 1.0E-6) y ~ dnorm(v[round(s)], 1)", VECTOR | {"y": 60}),
    "state_space": (
        "n[1] ~ dpois(20) T(, 199)"
        "for (t in 2:5) { d[t] ~ dbin(0.4, n[t - 1]) n[t] <- n[t - 1] - d[t] }"
        "for (t in 1:5) { y[t] ~ dnorm(v[n[t] + 1], 1) }",
        VECTOR | {"y": [20, 12, 6, 2, 1]},
    ),
    "grid": (
        "for (k in 1:2) { s[k] ~ dunif(1, 21) } y ~ dbern(habitat[trunc(s[1]), trunc(s[2])])",
        GRID,
    ),
}


@pytest.mark.parametrize("name", IMPROPER)
@pytest.mark.parametrize(("chain_count", "iteration_count"), [(1, 600), (2, 20)])
def test_improper_posterior_names_the_node_and_its_line(name, chain_count, iteration_count):
    text, values, pattern = IMPROPER[name]
    with pytest.raises(ModelError, match=f"line 2: .*not a proper distribution: .*{pattern}"):
        check_posterior(*run_chains(text, values, chain_count, chain_count, iteration_count))


@pytest.mark.parametrize("name", PROPER)
@pytest.mark.parametrize("iteration_count", [1, 100])
def test_proper_posterior_with_flat_priors_passes(name, iteration_count):
    assert check_posterior(*run_chains(*PROPER[name], iteration_count=iteration_count)) is None


@pytest.mark.parametrize("name", LEAVING)
def test_index_that_leaves_its_array_names_the_line_and_suggests_truncation(name):
    with pytest.raises(ModelError, match=r"(?s)line 3: the random index .*`T\(,\)`"):
        check_posterior(*run_chains(*LEAVING[name]))


@pytest.mark.parametrize("name", INSIDE)
def test_index_that_stays_inside_its_array_passes(name):
    assert check_posterior(*run_chains(*INSIDE[name], iteration_count=300)) is None


@pytest.mark.parametrize("case", [PROPER["three_groups"], INSIDE["vague_rate"]])
def test_check_changes_neither_the_chains_nor_their_variables(case):
    compiled, chains = run_chains(*case)
    _, unchecked = run_chains(*case)
    variable_count = len(compiled.graph.dag.variables)
    check_posterior(compiled, chains)
    assert len(compiled.graph.dag.variables) == variable_count
    for chain in chains[0], unchecked[0]:
        chain.run_iterations(10)
    np.testing.assert_array_equal(chains[0].context.state, unchecked[0].context.state)


COUNTS = {"y": [3, 4, 5, 4, 3, 4]}
DISPERSED = "r <- exp(a) for (i in 1:6) { y[i] ~ dnegbin(r / (r + 4), r) }"
EFFECTS = "for (j in 1:6) { u[j] ~ dnorm(0, exp(-2 * a)) y[j] ~ dpois(4 * exp(u[j])) }"
TRUNCATED = {
    "overflowing_size": (f"a ~ dnorm(0, 1.0E-6) {DISPERSED}", COUNTS),
    "overflowing_precision": (f"a ~ dnorm(0, 1.0E-6) {EFFECTS}", COUNTS),
    "overflowing_ratio": (
        "a ~ dnorm(0, 1.0E-6) y ~ dnorm(exp(a) / sqrt(1 + exp(2 * a)), 100)",
        {"y": 1},
    ),
    "user_log_gamma": (
        "a ~ dnorm(30, 0.01) y ~ dnorm(loggam(exp(a) + 1) - loggam(exp(a)) - a, 1)",
        {"y": 0},
    ),
}
UNTRUNCATED = {
    "size": (f"a ~ dnorm(0, 0.001) {DISPERSED}", COUNTS),
    "precision": (f"a ~ dnorm(0, 0.001) {EFFECTS}", COUNTS),
    "underflowing_rate": ("a ~ dnorm(0, 1.0E-6) y ~ dpois(exp(a))", {"y": 0}),
    "harmless_overflow": ("a ~ dnorm(0, 1.0E-6) y ~ dbern(1 / (1 + exp(-a)))", {"y": 0}),
    "vague_gamma": (
        "a ~ dgamma(0.001, 0.001) m ~ dnorm(50, 1) y ~ dnorm(m + pow(a, 0.5), 1)",
        {"y": 50},
    ),
    "vague_shape": ("a ~ dgamma(0.001, 0.001) for (i in 1:6) { y[i] ~ dgamma(a, 1) }", COUNTS),
    "large_units": ("a ~ dnorm(0, 1.0E-6) y ~ dexp(exp(-a))", {"y": 1e200}),
}


@pytest.mark.parametrize("name", TRUNCATED)
@pytest.mark.parametrize("seed", [1, 2])
def test_posterior_that_reaches_a_numerical_limit_names_the_node(name, seed):
    with pytest.raises(ModelError, match="line 2: the posterior of `a` reaches a numerical limit"):
        check_posterior(*run_chains(*TRUNCATED[name], seed, iteration_count=500))


@pytest.mark.parametrize("name", UNTRUNCATED)
def test_posterior_that_decays_before_a_numerical_limit_passes(name):
    assert check_posterior(*run_chains(*UNTRUNCATED[name], iteration_count=500)) is None


@pytest.mark.parametrize("seed", range(30))
def test_logistic_regression_is_rejected_exactly_if_its_data_are_separated(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-2, 3, 7)
    y = rng.random(7) < 1 / (1 + np.exp(-x))
    x[:2] = -2, 2  # the design has full rank
    successes, failures = x[y], x[~y]
    is_separated = successes.min(initial=9) >= failures.max(initial=-9)
    is_separated |= failures.min(initial=9) >= successes.max(initial=-9)
    values = {"X": build_design(x * 10.0 ** rng.integers(-9, 9)), "y": y}
    with pytest.raises(ModelError, match="proper") if is_separated else contextlib.nullcontext():
        check_posterior(*run_chains(define_glm(LOGIT), values, iteration_count=10))


POISSON_DATA = {"y": np.random.default_rng(1).poisson(4, 50), "g": np.repeat(np.arange(1, 11), 5)}
FRAILTY = "for (j in 1:10) { u[j] ~ dgamma(r, r) } for (i in 1:50) { y[i] ~ dpois(4 * u[g[i]]) }"
OVERDISPERSION = "r <- exp(l) for (i in 1:50) { y[i] ~ dnegbin(%s, r) }"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
@pytest.mark.parametrize(
    "text",
    [
        f"r ~ dflat() T(0,) {FRAILTY}",
        f"l ~ dflat() r <- exp(l) {FRAILTY}",
        "a ~ dflat() b ~ dflat() for (i in 1:50) { y[i] ~ dnorm(a * b, 1) }",
        "l ~ dnorm(0, 0.001) " + OVERDISPERSION % "exp(-log(1 + 4 / r))",
        "l ~ dnorm(0, 1.0E-6) " + OVERDISPERSION % "r / (r + 4)",
    ],
)
def test_sample_rejects_an_improper_or_truncated_posterior(text, samplers):
    for seed in (1, 2):
        with pytest.raises(ModelError, match=r"not a proper distribution|numerical limit"):
            sample(f"model {{ {text} }}", POISSON_DATA, seed=seed, samplers=samplers)


def test_screen_skips_the_search_only_far_from_the_limits(monkeypatch):
    searches = []
    monkeypatch.setattr(numerical_limits, "find_reached_limit", lambda *x: searches.append(x))
    text = "l ~ dnorm(%g, 1) " + OVERDISPERSION % "exp(-log(1 + 4 / r))"
    check_posterior(*run_chains(text % 3, POISSON_DATA, iteration_count=300))
    assert not searches
    check_posterior(*run_chains(text % 15, POISSON_DATA, iteration_count=300))
    assert searches


@pytest.mark.parametrize("row_count", [31, 32, 3000, 20_000])
def test_rounding_over_many_rows_does_not_hide_equal_columns(row_count):
    for seed in range(6):
        covariates = np.random.default_rng(seed).normal(size=(row_count, seed % 3))
        intercepts = np.full((row_count, 2), 0.5**0.5 + seed / 7)
        _, null_space = recession._split_space(np.c_[intercepts, covariates])
        expected = np.zeros((2 + seed % 3, 1))
        expected[:2] = 0.5**0.5
        np.testing.assert_allclose(np.abs(null_space), expected, atol=1e-12)
