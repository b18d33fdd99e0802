"""The kernels for linked counts, together and alone, against simulation from the prior."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.planner.analysis import count_moves
from jagslite.planner.config.counts import CountConfig
from jagslite.planner.rules import linked_counts
from tests.planner.configuration import override_config
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    inject_density_error,
    patch_return_value,
)

SIZE, MOVES = REFERENCE_DRAW_COUNT, "count moves"
COUNTS = [[4, 5], [7, 5], [3, 4]]
REMOVALS = [1, 1, 2, 0, 1, 0, 0, 0, 0, 0, 0, 0]


@define_case(
    "N[1] ~ dpois(8) for (t in 2:3) { S[t] ~ dbin(omega, N[t - 1]) G[t] ~ dpois(gamma) "
    "N[t] <- S[t] + G[t] } for (t in 1:3) { for (j in 1:2) { y[t, j] ~ dbin(p, N[t]) } } "
    "omega ~ dbeta(3, 2) gamma ~ dgamma(3, 1) p ~ dbeta(4, 3)",
    {"S": MOVES, "G": MOVES},
    draws=2000,
    y=COUNTS,
)
def open_population(rng):
    omega, gamma, p = rng.beta(3, 2, SIZE), rng.gamma(3, 1, SIZE), rng.beta(4, 3, SIZE)
    sizes = [rng.poisson(8, SIZE)]
    for _ in range(2):
        sizes.append(rng.binomial(sizes[-1], omega) + rng.poisson(gamma))
    sizes = np.stack(sizes, axis=1)
    log_weights = stats.binom.logpmf(COUNTS, sizes[..., None], p[:, None, None]).sum(axis=(1, 2))
    return log_weights, {"omega": omega, "gamma": gamma, "p": p, "N": sizes}


@define_case(
    "S[1] <- 60 I[1] <- 3 for (t in 1:12) { x[t] ~ dbin(1 - exp(-beta * I[t] / 60), S[t]) "
    "y[t] ~ dbin(gamma, I[t]) S[t + 1] <- S[t] - x[t] I[t + 1] <- I[t] + x[t] - y[t] } "
    "beta ~ dunif(0, 3) gamma ~ dbeta(6, 14)",
    {"x": f"{MOVES}, forward"},
    draws=2000,
    y=REMOVALS,
)
def minor_outbreak(rng):
    beta, gamma = rng.uniform(0, 3, SIZE), rng.beta(6, 14, SIZE)
    susceptible, infected, log_weights = np.full(SIZE, 60), np.full(SIZE, 3), 0.0
    for removed in REMOVALS:
        infections = rng.binomial(susceptible, -np.expm1(-beta * infected / 60))
        log_weights += stats.binom.logpmf(removed, infected, gamma)
        susceptible -= infections
        infected = np.maximum(infected + infections - removed, 0)
    return log_weights, {"beta": beta, "gamma": gamma}


@define_case(
    "rate ~ dgamma(8, 0.1) p ~ dbeta(6, 4) n ~ dpois(rate) m ~ dpois(0.5 * n + 10) "
    "y[1] ~ dbin(p, n) y[2] ~ dbin(p, n + m)",
    {"n": MOVES, "m": MOVES},
    draws=2000,
    y=[45, 80],
)
def branching_process(rng):
    rate, p = rng.gamma(8, 10, SIZE), rng.beta(6, 4, SIZE)
    n = rng.poisson(rate)
    m = rng.poisson(0.5 * n + 10)
    log_weights = stats.binom.logpmf(45, n, p) + stats.binom.logpmf(80, n + m, p)
    return log_weights, {"rate": rate, "p": p, "n": n, "m": m}


@pytest.mark.parametrize("case", [open_population, minor_outbreak, branching_process])
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def test_alternation_with_nuts_matches_reference(monkeypatch):
    counts = CountConfig(min_alternated_count=2)
    override_config(monkeypatch, max_small_block_size=1, counts=counts)
    model = assert_posterior_matches(branching_process)
    assert model.plan["rate"] == "NUTS"
    assert "together with the counts" not in str(model.plan)


def test_replicated_counts_of_a_large_size_mix_along_their_ridge():
    text = "model { n ~ dbin(q, 100000) for (j in 1:2) { y[j] ~ dbin(p, n) } "
    text += "q ~ dunif(0, 1) p ~ dbeta(5, 15) }"
    fit = jagslite.sample(text, {"y": [1230, 1270]}, chains=2, seed=1, cores=1)
    p, n = np.linspace(0.013, 0.7, 100)[:, None], np.arange(1270, 100_001, 25)
    log_weights = sum(stats.binom.logpmf(y, n, p) for y in (1230, 1270))  # n is uniform
    weights = np.exp(log_weights).sum(axis=1) * stats.beta.pdf(p[:, 0], 5, 15)
    assert fit["p"].mean() == pytest.approx(weights @ p[:, 0] / weights.sum(), abs=0.015)


def test_lattice_walk_is_exact_without_the_joint_moves(monkeypatch):
    patch_return_value(monkeypatch, linked_counts, "_build_joint_kernels", lambda kernels: [])
    assert_posterior_matches(open_population)


def keep_only_simulation(monkeypatch):
    patch_return_value(monkeypatch, linked_counts, "_build_lattice_kernels", lambda r: ([], r[1]))
    patch_return_value(monkeypatch, linked_counts, "_build_joint_kernels", lambda r: r[-1:])


def test_simulation_is_exact_without_the_other_moves(monkeypatch):
    keep_only_simulation(monkeypatch)
    assert_posterior_matches(replace(branching_process, draws=8000))


def test_wrong_density_of_the_walk_is_detected(monkeypatch):
    inject_density_error(monkeypatch, linked_counts, "_build_lattice_kernels", 0)
    assert_posterior_differs(open_population)


def test_missing_proposal_density_of_the_simulation_is_detected(monkeypatch):
    keep_only_simulation(monkeypatch)
    patch_return_value(monkeypatch, linked_counts, "build_log_densities", lambda r: [0.0 * r[0]])
    assert_posterior_differs(replace(branching_process, draws=8000))


def test_simulation_leaves_an_epidemic_that_infects_everyone(monkeypatch):
    override_config(monkeypatch, counts=CountConfig(descent_iteration_count=0))
    inits = {"beta": 2.5, "gamma": 0.01, "x": [10, 25, 25, *[0] * 8, np.nan]}
    text = f"model {{ {minor_outbreak.text} }}"
    fit = jagslite.sample(text, minor_outbreak.data, inits=inits, chains=2, seed=1, cores=1)
    assert fit["gamma"].mean() == pytest.approx(0.35, abs=0.03)


def test_major_outbreak_does_not_start_in_the_mode_that_infects_everyone():
    removals = [3, 5, 2, 5, 4, 7, 5, 9, 18, 18, 15, 14, 17, 16, 17, 20, 14, 23, 21, 11, 11, 21, 15]
    removals += [19, 15, 12, 10, 13, 7, 11]  # simulated with gamma = 0.3
    text = minor_outbreak.text.replace("60", "500").replace("1:12", "1:30").replace("<- 3", "<- 5")
    fit = jagslite.sample(f"model {{ {text} }}", {"y": removals}, chains=2, seed=1, cores=1)
    assert abs(fit["gamma"].mean() - 0.3) < 2 * fit["gamma"].std()


@pytest.mark.parametrize("case", [open_population, minor_outbreak])
def test_moves_of_a_class_change_disjoint_nodes_and_terms(monkeypatch, case):
    classes = []
    patch_return_value(monkeypatch, count_moves, "color_moves", lambda r: classes.extend(r) or r)
    case.build_model()
    assert len(classes) > 2
    for changes, term_indices, _ in classes:
        nodes = [node for change in changes for node in change]
        assert len(set(nodes)) == len(nodes)
        assert len(set(term_indices)) == len(term_indices)


@pytest.mark.parametrize(
    "text",
    [
        "n ~ dpois(30) y ~ dnorm(n, 1)",
        "n ~ dbin(0.5, 4) m ~ dbin(0.5, n) y ~ dnorm(n + m, 1)",
        "n ~ dbin(0.1, 20) m ~ dpois(n) y ~ dnorm(m + v[n + 1], 1)",
    ],
)
@pytest.mark.filterwarnings("ignore:The model does not use")
def test_unlinked_small_or_index_counts_are_left_to_other_rules(text):
    model = jagslite.Model(f"model {{ {text} }}", {"y": 2, "v": np.arange(21.0)}, chains=1, seed=1)
    assert model.plan["n"] != MOVES
