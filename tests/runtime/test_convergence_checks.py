"""The warning of a run names the true cause, and a discrete node may be constant only rightly."""

import warnings

import numpy as np
import pytest

import jagslite
from jagslite.density.checks import stuck_nodes

RNG = np.random.default_rng(3)
X = np.linspace(0, 3, 30)
NOISE = RNG.normal(size=30)


def collect_warning(body, data, inits=None, **options):
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        options = {"samplers": "gibbs", "seed": 1, "chains": 2} | options
        jagslite.sample(f"model {{ {body} }}", data, inits=inits, **options)
    return " ".join(str(r.message) for r in records if r.category is jagslite.ConvergenceWarning)


TWO_MODELS = """m ~ dcat(c(1, 1)) for (k in 1:2) { b[k] ~ dnorm(0, 1.0E-10) }
for (i in 1:30) { y[i] ~ dnorm(b[m] * w[i, m], 4) }"""
SCALE_INDICATOR = """m ~ dcat(c(1, 1)) v <- c(1.0E6, 0.25)
for (i in 1:30) { b[i] ~ dnorm(0, v[m]) y[i] ~ dnorm(b[i], 1) }"""
INTERVALS = "m ~ dcat(c(1, 1)) b ~ dunif(3 * m, 3 * m + 1) y ~ dnorm(b, %g)"
# In each, m = 2 has a posterior probability of about a half or more.
STUCK = {
    "model indicator": (TWO_MODELS, {"y": X + NOISE / 2, "w": np.column_stack([X, -X])}),
    "separated priors": (
        "m ~ dcat(c(1, 1)) b ~ dnorm(1000 * m, 1) y ~ dnorm(b, 1.0E-6)",
        {"y": 1600},
    ),
    "scale indicator": (SCALE_INDICATOR, {"y": 2.2 * NOISE}),
    "disjoint supports": (INTERVALS % 0.1, {"y": 5}),
    "structural zero": (
        "m ~ dcat(c(1, 1)) b[1:3] ~ ddirch(c(1, 1, 2 - m)) y[1:3] ~ dmulti(b, 5)",
        {"y": [3, 2, 0]},
    ),
}
# In each, m = 2 has a negligible probability.
CONSTANT = {
    "model indicator": (TWO_MODELS, {"y": 5 * X + NOISE / 2, "w": np.column_stack([X, NOISE])}),
    "separated priors": ("m ~ dcat(c(1, 1)) b ~ dnorm(1000 * m, 1) y ~ dnorm(b, 1)", {"y": 1001}),
    "disjoint supports": (INTERVALS % 100, {"y": 3.5}),
    "structural zero": (STUCK["structural zero"][0], {"y": [3, 1, 1]}),
}


@pytest.mark.parametrize("name", STUCK)
def test_stuck_node_is_named_even_if_it_is_not_monitored(name):
    inits = {"m": 1, "b": [1, 1e5]} if name == "model indicator" else {"m": 1}
    message = collect_warning(*STUCK[name], inits, monitor="b")
    assert "`m` never changes, although the value 2 is plausible" in message


def test_stuck_node_is_missed_without_laplace_integration(monkeypatch):
    monkeypatch.setattr(stuck_nodes, "is_probable_change", lambda *_: False)
    assert not collect_warning(*STUCK["separated priors"], {"m": 1})


@pytest.mark.parametrize("name", CONSTANT)
def test_node_with_a_certain_value_gives_no_warning(name):
    inits = {"m": 1, "b": [5, 1e5]} if name == "model indicator" else {"m": 1}
    assert not collect_warning(*CONSTANT[name], inits)


def test_states_that_the_data_determine_give_no_warning():
    body = """psi ~ dunif(0, 1) p ~ dunif(0, 1)
    for (i in 1:1000) { z[i] ~ dbern(psi) y[i] ~ dbin(p * z[i], 30) }"""
    y = RNG.binomial(30, 0.6 * (RNG.random(1000) < 0.5))
    assert not collect_warning(body, {"y": y}, warmup=200, draws=200)


@pytest.mark.parametrize("monitor", [None, "c"])
def test_chains_that_disagree_on_a_constant_node_name_it(monitor):
    body, data = STUCK["separated priors"]
    message = collect_warning(
        f"{body} c ~ dnorm(0, 1)", data, [{"m": 1}, {"m": 2}], monitor=monitor
    )
    assert "`m`" in message and message.count("never changes") == 1


@pytest.mark.parametrize(
    ("mean", "is_identified"),
    [("a + b", False), ("a + b + c", False), ("a + b * (1000 + x[i])", True)],
)
def test_only_a_redundant_parameter_is_called_unidentified(mean, is_identified):
    body = f"""a ~ dnorm(0, 1.0E-6) b ~ dnorm(0, 1.0E-6) c ~ dnorm(0, 1.0E-6)
    for (i in 1:30) {{ y[i] ~ dnorm({mean}, 100) fitted[i] <- x[i] }}"""
    message = collect_warning(body, {"y": X, "x": X}, chains=4)
    assert "not converged" in message and ("unidentified" in message) != is_identified


def test_slow_latent_counts_are_not_called_unidentified():
    body = """lambda ~ dunif(0, 1.0E5) p ~ dunif(0, 1)
    for (i in 1:10) { N[i] ~ dpois(lambda) for (j in 1:2) { y[i, j] ~ dbin(p, N[i]) } }"""
    y = RNG.binomial(RNG.poisson(20, (10, 1)), 0.8, (10, 2))
    inits = [{"lambda": n, "N": [n] * 10} for n in (5000, 20_000)]
    message = collect_warning(body, {"y": y}, inits, monitor=["lambda", "p"], warmup=150, draws=400)
    assert "not converged" in message and "unidentified" not in message
