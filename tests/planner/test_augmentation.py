"""Binary data on normal chains, by Pólya-Gamma and probit augmentation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.ir.expr import concatenate
from jagslite.planner.analysis import gaussian_blocks
from jagslite.planner.rules import augmentation
from tests.planner.configuration import override_config
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_arguments,
    patch_return_value,
)

T = 32
_rng = np.random.default_rng(4)
TRIALS = _rng.integers(1, 3, T)
Y, OTHER = _rng.binomial(TRIALS, np.linspace(0.25, 0.8, T)), _rng.integers(2, size=T)
WALK = "x[1] ~ dnorm(0, 2) sd ~ dunif(0, 0.5) for (t in 2:32) { x[t] ~ dnorm(x[t-1], 1 / sd^2) }"


@pytest.fixture
def short_sequences(monkeypatch):
    """A longer sequence would have no simple reference."""
    override_config(monkeypatch, min_augmented_sequence_length=30, long_sequence_length=30)


def format_model(likelihood):
    return f"{WALK} for (t in 1:32) {{ {likelihood} }}"


def draw_random_walk(rng):
    sd = rng.uniform(0, 0.5, REFERENCE_DRAW_COUNT)
    steps = rng.normal(size=(REFERENCE_DRAW_COUNT, T)) * np.where(
        np.arange(T), sd[:, None], 0.5**0.5
    )
    return sd, steps.cumsum(axis=1)


def binomial(y, trials, probability):
    return stats.binom.logpmf(y, trials, probability).sum(axis=1)


@define_case(
    format_model("y[t] ~ dbin(ilogit(x[t]), n[t])"),
    {"x": "Gaussian block, Pólya-Gamma"},
    y=Y,
    n=TRIALS,
)
def logit(rng):
    sd, x = draw_random_walk(rng)
    return binomial(Y, TRIALS, special.expit(x)), {"sd": sd, "x": x}


@define_case(
    format_model("y[t] ~ dbin(phi(x[t]), n[t])"), {"x": "Gaussian block, probit"}, y=Y, n=TRIALS
)
def probit(rng):
    sd, x = draw_random_walk(rng)
    return binomial(Y, TRIALS, special.ndtr(x)), {"sd": sd, "x": x}


@define_case(
    format_model("y[t] ~ dbin(ilogit(x[t]), n[t]) z[t] ~ dbern(phi(a - 0.3 * x[t]))")
    + "a ~ dnorm(0, 9)",
    {"a": "Gaussian block, Pólya-Gamma and probit"},
    y=Y,
    n=TRIALS,
    z=OTHER,
)
def both(rng):
    (sd, x), a = draw_random_walk(rng), rng.normal(0, 1 / 3, (REFERENCE_DRAW_COUNT, 1))
    other = binomial(OTHER, 1, special.ndtr(a - 0.3 * x))
    return binomial(Y, TRIALS, special.expit(x)) + other, {"sd": sd, "x": x, "a": a}


@define_case(
    """level ~ dnorm(0, 2) rho ~ dunif(0, 1) x[1] ~ dnorm(level, 4)
    for (t in 2:32) { x[t] ~ dnorm(level + rho * (x[t-1] - level), 4) }
    for (t in 1:32) { y[t] ~ dbin(ilogit(x[t]), n[t]) }""",
    {"x": "Gaussian block, Pólya-Gamma"},
    y=Y,
    n=TRIALS,
)
def autoregression(rng):
    level, rho, x = (
        rng.normal(0, 0.5**0.5, (REFERENCE_DRAW_COUNT, 1)),
        rng.random(REFERENCE_DRAW_COUNT),
        rng.normal(0, 0.5, (REFERENCE_DRAW_COUNT, T)),
    )
    for t in range(1, T):
        x[:, t] += rho * x[:, t - 1]
    return binomial(Y, TRIALS, special.expit(level + x)), {"rho": rho, "x": level + x}


@pytest.mark.parametrize("case", [logit, probit, both, autoregression])
def test_posterior_matches_reference(case, short_sequences):
    assert_posterior_matches(case)


@pytest.mark.parametrize(("case", "draw"), [(logit, "_draw_omega"), (probit, "_draw_positive_sum")])
def test_wrong_auxiliary_draw_is_detected(case, draw, short_sequences, monkeypatch):
    patch_arguments(
        monkeypatch, augmentation, draw, lambda stream_ids, n, psi: (stream_ids, n, 0.5 * psi + 2.0)
    )
    assert_posterior_differs(case)


def test_missing_log_determinant_is_detected(short_sequences, monkeypatch):
    patch_return_value(
        monkeypatch, gaussian_blocks, "unpack_vector", lambda x: concatenate([x[:-1], 0.0 * x[-1:]])
    )
    assert_posterior_differs(logit)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dnorm(x[t-1], 1 / sd^2)", "dnorm(x[1], 1 / sd^2)"),
        ("dnorm(x[t-1], 1 / sd^2)", "dt(x[t-1], 1 / sd^2, 4)"),
        ("dnorm(x[t-1], 1 / sd^2)", "dnorm(x[t-1], 1 / sd^2) T(-3, )"),
        ("dnorm(x[t-1], 1 / sd^2)", "dnorm(sin(x[t-1]), 1 / sd^2)"),
        ("ilogit(x[t]), n[t]", "ilogit(x[t]), 40 * n[t]"),
        ("ilogit(x[t])", "ilogit(x[t]^3)"),
        ("ilogit(x[t])", "0.9 * ilogit(x[t])"),
        ("ilogit(x[t])", "icloglog(x[t])"),
    ],
)
def test_near_misses_are_not_augmented(old, new, short_sequences):
    assert old in logit.text
    assert replace(logit, text=logit.text.replace(old, new)).build_model().plan["x"] in (
        "NUTS",
        "Gaussian block, Hamiltonian",
    )


@pytest.mark.parametrize(
    ("nodes", "trials", "log_odds", "is_augmented"),
    [
        (200, 1, lambda t: np.sin(7 * t), True),
        (400, 10, lambda t: np.sin(7 * t) - 1, True),
        (40, 1, lambda t: np.sin(7 * t), False),
        (100, 10, lambda t: np.sin(7 * t), False),
        (200, 1, lambda t: np.sin(7 * t) - 4, False),
        (200, 3, lambda t: 14 * t - 7, False),  # half are successes, but not side by side
    ],
)
def test_augmentation_is_chosen_where_it_mixes_well(nodes, trials, log_odds, is_augmented):
    rng = np.random.default_rng(1)
    node = rng.permutation(nodes)
    y = rng.binomial(trials, special.expit(log_odds(node / nodes)))
    text = f"""model {{ {WALK.replace("32", str(nodes))}
      for (i in 1:{nodes}) {{ y[i] ~ dbin(ilogit(x[node[i]]), {trials}) }} }}"""
    plan = jagslite.Model(text, {"y": y, "node": node + 1}, chains=1).plan
    assert (plan["x"] == "Gaussian block, Pólya-Gamma") == is_augmented
