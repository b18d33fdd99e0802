from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.ir import functions
from jagslite.mcmc import single_site_gibbs
from jagslite.planner.config.indicators import IndicatorConfig
from jagslite.planner.rules import discrete, enumeration, poisson_counts
from tests.planner.configuration import override_config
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

SUMMED_OUT = "summed out"
DETECTIONS = np.array([[0, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0]])


@pytest.fixture(autouse=True)
def disable_model_jumps(monkeypatch):
    """Let the rules of this module take the single indicators that would select a submodel."""
    override_config(monkeypatch, indicators=IndicatorConfig(max_submodel_count=1))


@define_case(
    """psi ~ dunif(0, 1) p ~ dbeta(2, 2) total <- sum(z)
    for (i in 1:4) { z[i] ~ dbern(psi) for (j in 1:3) { y[i,j] ~ dbern(z[i] * p) } }""",
    {"z": SUMMED_OUT},
    y=DETECTIONS,
)
def occupancy(rng):
    psi, p = rng.random(REFERENCE_DRAW_COUNT), rng.beta(2, 2, REFERENCE_DRAW_COUNT)
    z = rng.random((REFERENCE_DRAW_COUNT, 4)) < psi[:, None]
    likelihood = stats.binom.logpmf(DETECTIONS.sum(axis=1), 3, z * p[:, None]).sum(axis=1)
    return likelihood, {"psi": psi, "p": p, "z": z * 1.0, "total": z.sum(axis=1)}


CAPTURES = np.array([[1, 0, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0]])


@define_case(
    """phi ~ dbeta(3, 2) p ~ dunif(0, 1) alive <- sum(z[,2])
    for (i in 1:3) { z[i,1] <- 1
      for (t in 2:4) { z[i,t] ~ dbern(phi * z[i,t-1]) y[i,t] ~ dbern(p * z[i,t]) } }""",
    {"z": SUMMED_OUT},
    y=CAPTURES,
)
def recapture(rng):
    phi, p = rng.beta(3, 2, REFERENCE_DRAW_COUNT), rng.random(REFERENCE_DRAW_COUNT)
    z = np.cumprod(rng.random((REFERENCE_DRAW_COUNT, 3, 3)) < phi[:, None, None], axis=2)
    caught = z * p[:, None, None]
    likelihood = np.log(np.where(CAPTURES[:, 1:], caught, 1 - caught)).sum(axis=(1, 2))
    return likelihood, {"phi": phi, "p": p, "z[,2:4]": z, "alive": z[:, :, 0].sum(axis=1)}


SIGNAL = np.repeat([0, 2, 0, 2, 2, 0, 0, 2], 15) + np.random.default_rng(2).normal(0, 1.2, 120)


@define_case(
    """stay ~ dunif(0.6, 1) gap ~ dunif(1, 3) z[1] ~ dbern(0.5)
    switches <- sum(z[2:120] != z[1:119])
    for (t in 2:120) { z[t] ~ dbern(ifelse(z[t-1], stay, 1 - stay)) }
    for (t in 1:120) { y[t] ~ dnorm(gap * z[t], 0.7) }""",
    {"z": SUMMED_OUT},
    draws=2000,
    y=SIGNAL,
)
def hidden_markov(rng):
    """The forward recursion, then sampling backwards."""
    stay, gap = (
        rng.uniform(0.6, 1, REFERENCE_DRAW_COUNT // 8),
        rng.uniform(1, 3, REFERENCE_DRAW_COUNT // 8),
    )
    predicted, likelihood, filtered = 0.5, 0, []
    for y in SIGNAL:
        on, off = (
            predicted * np.exp(compute_normal_log_density(y, gap, 0.7)),
            (1 - predicted) * np.exp(compute_normal_log_density(y, 0 * gap, 0.7)),
        )
        likelihood += np.log(on + off)
        filtered.append(on / (on + off))
        predicted = filtered[-1] * stay + (1 - filtered[-1]) * (1 - stay)
    z = [rng.random(len(gap)) < filtered[-1]]
    for on in filtered[-2::-1]:
        move = np.where(z[-1], stay, 1 - stay)
        z.append(rng.random(len(gap)) < on * move / (on * move + (1 - on) * (1 - move)))
    z = np.array(z[::-1]).T
    values = {"stay": stay, "gap": gap, "switches": np.diff(z).sum(axis=1)}
    return likelihood, values | {f"z[{t + 1}]": z[:, t] * 1.0 for t in (14, 30, 45, 75, 104)}


@define_case(
    """w ~ ddirch(c(1, 2, 2)) m ~ dnorm(1, 2)
    for (i in 1:3) { z[i] ~ dcat(w) y[i] ~ dnorm(m * centre[z[i]], tau[z[i]]) }""",
    {"z": SUMMED_OUT},
    y=[-1, 0.3, 2],
    centre=[-1, 0, 2],
    tau=[1, 4, 2],
)
def mixture(rng):
    w, m = (
        rng.dirichlet([1, 2, 2], REFERENCE_DRAW_COUNT),
        rng.normal(1, 0.5**0.5, REFERENCE_DRAW_COUNT),
    )
    z = draw_categories(rng, np.repeat(w[:, None], 3, axis=1))
    mean, precision = m[:, None] * np.array([-1, 0, 2])[z], np.array([1, 4, 2])[z]
    return compute_normal_log_density([-1, 0.3, 2], mean, precision), {"w": w, "m": m, "z": z + 1}


@define_case("a ~ dnorm(0, 1) x ~ dpick(0.3, a, 2) y ~ dnorm(x, 1)", {"x": SUMMED_OUT}, y=-1)
def latent_pick(rng):
    a = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    x = np.where(rng.random(REFERENCE_DRAW_COUNT) < 0.3, a, 2)
    return compute_normal_log_density(-1, x), {"a": a, "x": x}


@define_case("r ~ dnorm(1, 1) z ~ dbern(0.5) y ~ dpois(z * r + 0.5)", {"z": SUMMED_OUT}, y=0)
def invalid_in_one_branch(rng):
    r, z = rng.normal(1, 1, REFERENCE_DRAW_COUNT), rng.integers(2, size=REFERENCE_DRAW_COUNT)
    return compute_poisson_log_density(0, z * r + 0.5), {"r": r, "z": z}


SUMMED = [occupancy, recapture, hidden_markov, mixture, latent_pick, invalid_in_one_branch]
COUNTS = np.array([4, 3, 5, 2, 3] * 2 + [1, 2, 1, 0, 2] * 2)


@define_case(
    """k ~ dcat(rep(1, 20)) r ~ dgamma(3, 1)
    for (t in 1:20) { y[t] ~ dpois(ifelse(t <= k, r, 1.5)) }""",
    {"k": "enumeration"},
    y=COUNTS,
)
def change_point(rng):
    k, r = rng.integers(1, 21, REFERENCE_DRAW_COUNT), rng.gamma(3, 1, REFERENCE_DRAW_COUNT)
    return compute_poisson_log_density(
        COUNTS, np.where(np.arange(20) < k[:, None], r[:, None], 1.5)
    ), {"k": k, "r": r}


@define_case(
    "for (i in 1:24) { z[i] ~ dbern(0.3) } total <- sum(z) y ~ dnorm(total^1.5, 0.02)",
    {"z": "enumeration"},
    draws=2000,
    y=30,
)
def densely_dependent(rng):
    z = rng.random((REFERENCE_DRAW_COUNT, 24)) < 0.3
    return compute_normal_log_density(30, z.sum(axis=1) ** 1.5, 0.02), {
        "z": z * 1.0,
        "total": z.sum(axis=1),
    }


@define_case(
    "for (i in 1:24) { z[i] ~ dcat(c(3, 1, 1)) } total <- sum(z) y ~ dinterval(total, 36)",
    {"z": "enumeration"},
    draws=2000,
    y=0,
)
def jointly_constrained(rng):
    z = rng.choice([1, 2, 3], (REFERENCE_DRAW_COUNT // 2, 24), p=[0.6, 0.2, 0.2])
    return np.log(z.sum(axis=1) <= 36), {"z": z, "total": z.sum(axis=1)}


SINGLE_SITE = [densely_dependent, jointly_constrained]
ENUMERATED = [
    change_point,
    occupancy.with_samplers("gibbs", z="enumeration"),
    recapture.with_samplers({"z": "enumeration"}, z="enumeration"),
    latent_pick.with_samplers("gibbs", x="enumeration"),
]


@pytest.mark.parametrize("case", SUMMED + ENUMERATED + SINGLE_SITE)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


@pytest.mark.parametrize("case", SINGLE_SITE)
def test_wrong_single_site_weights_are_detected(case, monkeypatch):
    patch_return_value(
        monkeypatch, single_site_gibbs, "build_log_weights", lambda weights: 0.1 * weights
    )
    assert_posterior_differs(case)


def test_coupled_nodes_with_many_values_are_not_enumerated():
    text = densely_dependent.text.replace("dbern(0.3)", "dbin(0.02, 20)")
    assert replace(densely_dependent, text=text).build_model().plan["z"] == "slice"


@pytest.mark.parametrize("case", SUMMED[:5])
def test_wrong_sum_is_detected(case, monkeypatch):
    patch_arguments(monkeypatch, discrete, "log_sum_exp", lambda weights: [0.3 * weights])
    assert_posterior_differs(case)


@pytest.mark.parametrize("case", SUMMED + ENUMERATED)
def test_wrong_draw_is_detected(case, monkeypatch):
    for module in (discrete, enumeration):
        patch_arguments(monkeypatch, module, "build_categorical_draw", lambda w, x: (0.5 * w, x))
    assert_posterior_differs(case)


def format_occupancy_model(probability):
    return f"""psi ~ dunif(0, 1) a ~ dnorm(0, 1)
    for (i in 1:4) {{ z[i] ~ dbern(psi)
      for (j in 1:3) {{ y[i,j] ~ dbern(z[i] * {probability}) }} }}"""


def draw_occupancy_reference(rng, probability):
    psi, a = rng.random(REFERENCE_DRAW_COUNT), rng.normal(size=(REFERENCE_DRAW_COUNT, 1, 1))
    z = rng.random((REFERENCE_DRAW_COUNT, 4)) < psi[:, None]
    likelihood = stats.bernoulli.logpmf(DETECTIONS, z[:, :, None] * probability(a - np.arange(3)))
    return likelihood.sum(axis=(1, 2)), {"psi": psi, "a": a, "z": z * 1.0}


@define_case(format_occupancy_model("ilogit(a - j + 1)"), {"z": SUMMED_OUT}, y=DETECTIONS)
def through_a_link(rng):
    return draw_occupancy_reference(rng, special.expit)


@define_case(format_occupancy_model("0.8 * ilogit(a - j + 1)"), {"z": SUMMED_OUT}, y=DETECTIONS)
def through_part_of_a_link(rng):
    return draw_occupancy_reference(rng, lambda eta: 0.8 * special.expit(eta))


@pytest.mark.parametrize("case", [through_a_link, through_part_of_a_link])
def test_logs_of_links_match_reference(case):
    assert_posterior_matches(case)


def test_wrong_log_of_a_link_is_detected(monkeypatch):
    patch_return_value(monkeypatch, functions, "log", lambda logs: 0.5 * logs)
    assert_posterior_differs(through_a_link)


def compute_binomial_log_density(y, size, p):
    """Counts (site, visit) out of sizes (draw, site)."""
    return stats.binom.logpmf(y, size[:, :, None], p[:, None, None]).sum(axis=(1, 2))


N_MIXTURE = "for (i in 1:2) { n[i] ~ dpois(r) for (j in 1:2) { y[i,j] ~ dbin(p, n[i]) } }"


@define_case(f"r ~ dgamma(4, 1) p ~ dbeta(2, 2) {N_MIXTURE}", {"n": SUMMED_OUT}, y=[[0, 0], [3, 2]])
def small_rate(rng):
    r, p = rng.gamma(4, 1, REFERENCE_DRAW_COUNT), rng.beta(2, 2, REFERENCE_DRAW_COUNT)
    n = rng.poisson(r[:, None], (REFERENCE_DRAW_COUNT, 2))
    return compute_binomial_log_density([[0, 0], [3, 2]], n, p), {"r": r, "p": p, "n": n}


@define_case(
    f"r ~ dunif(4000, 6000) p ~ dunif(0.001, 0.004) {N_MIXTURE}",
    {"n": SUMMED_OUT},
    draws=1000,
    y=[[9, 14], [12, 12]],
)
def large_rate(rng):
    r, p = (
        rng.uniform(4000, 6000, REFERENCE_DRAW_COUNT),
        rng.uniform(0.001, 0.004, REFERENCE_DRAW_COUNT),
    )
    n = rng.poisson(r[:, None], (REFERENCE_DRAW_COUNT, 2))
    return compute_binomial_log_density([[9, 14], [12, 12]], n, p), {"r": r, "p": p, "n": n}


@define_case("n ~ dpois(2000) y ~ dbin(0.3, n)", {"n": SUMMED_OUT}, y=900)
def thinned(rng):
    return 0, {"n": 900 + rng.poisson(1400, REFERENCE_DRAW_COUNT)}


@define_case(
    "l ~ dunif(0, 60) eta ~ dnorm(-l, 1) n ~ dpois(exp(l)) y ~ dbin(ilogit(eta), n)",
    {"n": SUMMED_OUT},
    y=3,
)
def huge_rate(rng):
    log_rate = rng.uniform(0, 60, REFERENCE_DRAW_COUNT)
    p = special.expit(rng.normal(-log_rate))
    return compute_poisson_log_density(3, np.exp(log_rate) * p), {"l": log_rate}


@define_case("r ~ dunif(1, 9) n ~ dpois(r) T(4,) y ~ dbin(0.4, n)", {"n": SUMMED_OUT}, y=1)
def truncated_count(rng):
    r, n = rng.uniform(1, 9, REFERENCE_DRAW_COUNT), rng.integers(4, 25, REFERENCE_DRAW_COUNT)
    prior = (
        compute_poisson_log_density(n[:, None], r)
        - special.gammaln(n + 1)
        - stats.poisson.logsf(3, r)
    )
    return prior + stats.binom.logpmf(1, n, 0.4), {"r": r, "n": n}


@pytest.mark.parametrize(
    "case",
    [
        small_rate,
        large_rate,
        thinned,
        huge_rate,
        truncated_count,
        small_rate.with_samplers("gibbs", n="slice"),
    ],
)
def test_poisson_counts_match_reference(case):
    assert_posterior_matches(case)


@pytest.mark.parametrize("case", [small_rate, large_rate])
def test_wrong_series_is_detected(case, monkeypatch):
    patch_return_value(
        monkeypatch, poisson_counts, "_match_series", lambda match: (match[0] + 0.15, match[1])
    )
    assert_posterior_differs(case)


@define_case("n ~ dpois(5) y ~ dbin(0.5, n) w ~ dnorm(n, 0.5)", {}, y=2, w=8)
def another_child(rng):
    n = rng.poisson(5, REFERENCE_DRAW_COUNT)
    return stats.binom.logpmf(2, n, 0.5) + compute_normal_log_density(8, n, 0.5), {"n": n}


@define_case("n ~ dpois(5) y ~ dbin(0.5, 2 * n)", {}, y=7)
def pairs(rng):
    n = rng.poisson(5, REFERENCE_DRAW_COUNT)
    return stats.binom.logpmf(7, 2 * n, 0.5), {"n": n}


@define_case("n ~ dpois(5) y ~ dbin(1 / (1 + n), n)", {}, y=2)
def size_dependent_probability(rng):
    n = rng.poisson(5, REFERENCE_DRAW_COUNT)
    return stats.binom.logpmf(2, n, 1 / (1 + n)), {"n": n}


@pytest.mark.parametrize(
    "case",
    [
        another_child,
        pairs,
        size_dependent_probability,
    ],
)
def test_other_counts_are_not_summed_out(case):
    assert assert_posterior_matches(case).plan["n"] != SUMMED_OUT


@pytest.mark.parametrize(("concentration", "plan"), [(0.1, "enumeration"), (1.0, "summed out")])
def test_sparse_dirichlet_priors_keep_their_exact_updates(concentration, plan):
    text = """model { for (k in 1:2) { topics[k, 1:40] ~ ddirch(alpha) }
      for (i in 1:60) { z[i] ~ dcat(c(1, 1)) words[i] ~ dcat(topics[z[i], ]) } }"""
    data = {"alpha": np.full(40, concentration), "words": 1 + np.arange(60) % 7}
    assert jagslite.Model(text, data, chains=1, seed=1).plan["z"] == plan
