import numpy as np
import pytest

import jagslite
from jagslite.initialization import initializer
from tests.graph.models import build_model

pytestmark = pytest.mark.filterwarnings("error")
CAPTURES = np.random.default_rng(0).random((30, 8)) < 0.25

# Each has a constraint on its initial values that its support points violate.
CONSTRAINED_MODELS = {
    "latent states": (
        """s ~ dunif(0, 1) for (i in 1:30) { x[i,1] <- 1
        for (t in 2:8) { x[i,t] ~ dbern(s * x[i,t-1] / 2) y[i,t] ~ dbern(0.4 * x[i,t]) } }""",
        {"y": CAPTURES},
        lambda x: (x >= CAPTURES).all() and (np.diff(x) <= 0).all(),
    ),
    "abundances": (
        "r ~ dexp(1) for (i in 1:2) { x[i] ~ dpois(r) y[i] ~ dbin(0.5, x[i] + x[1]) }",
        {"y": [40, 900]},
        lambda x: (x + x[0] >= [40, 900]).all(),
    ),
    "ordered cut points": (
        "for (k in 1:5) { x[k] ~ dnorm(0, 0.01) } y ~ dordered.logit(0, x)",
        {"y": 3},
        lambda x: (np.diff(x) > 0).all(),
    ),
    "a sum": (
        "for (k in 1:4) { x[k] ~ dbin(0.1, 30) } y ~ sum(x)",
        {"y": 111},
        lambda x: x.sum() == 111 and x.max() <= 30,
    ),
    "censored times with a child": (
        "m ~ dnorm(0, 1) x ~ dlnorm(m, 1) d ~ dinterval(2 * x, 500) y ~ dpois(x)",
        {"d": 1, "y": 9},
        lambda x: x > 250,
    ),
    "an identity link": (
        """for (k in 1:2) { x[k] ~ dnorm(0, 1) }
        for (i in 1:3) { y[i] ~ dpois(x[1] + x[2] * w[i] - 5) }""",
        {"y": [1, 2, 3], "w": [-9, 0, 9]},
        lambda x: x[0] - 9 * abs(x[1]) > 5,
    ),
    "a rounded value": (
        "x ~ dnorm(0, 0.01) y ~ dround(x, 1)",
        {"y": 17.3},
        lambda x: abs(x - 17.3) <= 0.05,
    ),
}


@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
@pytest.mark.parametrize("name", CONSTRAINED_MODELS)
def test_initial_position_satisfies_the_constraints(name, samplers):
    body, data, is_valid = CONSTRAINED_MODELS[name]
    model = build_model(body, data, chains=3, samplers=samplers)
    assert all(is_valid(x) for x in model.values("x")["x"])


def test_initialization_fails_without_the_feasibility_search(monkeypatch):
    monkeypatch.setattr(initializer, "find_feasible_position", lambda *_: False)
    with pytest.raises(jagslite.Error, match="give `inits`"):
        build_model(*CONSTRAINED_MODELS["a sum"][:2], samplers="gibbs")


VAGUE = "a ~ dnorm(0, 1e-6) t ~ dgamma(0.001, 0.001) n ~ dpois(20) y ~ dt(a + n, t, 3)"


def test_vague_priors_give_moderate_distinct_initial_values():
    values = build_model(VAGUE, {"y": 20}, chains=8).values()
    assert len(set(values["a"])) == len(set(values["t"])) == 8
    assert np.abs(values["a"]).max() < 10 and np.abs(np.log(values["t"])).max() < 5


@pytest.mark.parametrize("samplers", ["auto", "gibbs"])
def test_chains_start_at_the_given_values(samplers):
    inits = [{"a": 50, "n": 3}, {"a": -7, "t": 0.25}]
    values = build_model(VAGUE, {"y": 20}, inits, chains=2, samplers=samplers).values()
    assert [*values["a"], values["n"][0], values["t"][1]] == pytest.approx([50, -7, 3, 0.25])


def test_missing_initial_value_gets_the_default():
    body, data, is_valid = CONSTRAINED_MODELS["ordered cut points"]
    x = build_model(body, data, {"x": [None, None, 40, None, None]}).values()["x"][0]
    assert x[2] == 40 and is_valid(x)


@pytest.mark.parametrize("sign", [-1, 1])
def test_given_values_do_not_select_a_mode(sign):
    body = "for (i in 1:5) { x[i] ~ dnorm(0.001, 0.01) y[i] ~ dnorm(x[i]^2, 1) }"
    model = build_model(body, {"y": [100] * 5}, {"x": [9 * sign] * 5})
    assert (np.sign(model.values()["x"]) == sign).all()
    model.update(500)
    assert 0.3 < (model.sample(1000, check=False)["x"] > 0).mean() < 0.7


def test_inconsistent_initial_values_are_named():
    body, data, _ = CONSTRAINED_MODELS["ordered cut points"]
    with pytest.raises(jagslite.Error, match=r"(?s)at the initial values.*initial value of `x\["):
        build_model(body, data, {"x": [1, 2, 4, 3, 5]})


def test_asymmetric_initial_matrix_is_named():
    text = "model { W ~ dwish(R, 3)  y ~ dmnorm(c(0, 0), W) }"
    with pytest.raises(jagslite.DataError, match=r"`W\[1:2,1:2\]` must be complete and symmetric"):
        jagslite.Model(text, {"R": np.eye(2), "y": [1, 2]}, {"W": [[2, 1], [0, 2]]})


def test_extreme_support_point_gets_a_fallback():
    text = """model {
      rate ~ dunif(0, 10)
      for (t in 1:20) { y[t] ~ dnorm(pow(rate, t), 1) }
    }"""
    rates = jagslite.Model(text, {"y": np.ones(20)}, seed=1).values()["rate"]
    assert (rates < 1.5).all()


def get_initial_values(body, data, name, chains=4, **options):
    return jagslite.Model(f"model {{ {body} }}", data, chains=chains, **options).values(name)[name]


@pytest.mark.parametrize("prior", ["dnorm(5, 1 / 900)", "dt(-40, 1e-6, 3)", "dunif(-20, 30)"])
def test_initial_values_have_both_signs_under_a_vague_prior(prior):
    x = get_initial_values(f"x ~ {prior} y ~ dnorm(abs(x), 1)", {"y": 15}, "x", 40, seed=1)
    assert min((x < 0).sum(), (x > 0).sum()) >= 4 and np.abs(x).max() < 200


def test_initial_values_respect_an_informative_prior():
    x = get_initial_values("x ~ dnorm(50, 4) y ~ dt(x, 1, 3)", {"y": 50}, "x", 40, seed=1)
    assert np.abs(x - 50).max() < 2.5


def test_model_indicator_starts_at_each_value():
    body = "k ~ dcat(c(1, 1, 1)) x ~ dnorm(0, 1) y ~ dnorm(k * x, 1)"
    k = get_initial_values(body, {"y": 1}, "k", 20, seed=1, samplers="gibbs")
    assert set(k) == {1, 2, 3}


MASKED = """for (i in 1:length(ones)) { east[i] ~ %s north[i] ~ %s
  ones[i] ~ dbern(habitat[max(1, min(100, trunc(east[i]))), max(1, min(100, trunc(north[i])))]) }"""


@pytest.mark.parametrize("prior", ["dunif(1, 101)", "dnorm(50, 1 / 900)"])
@pytest.mark.parametrize(("count", "width"), [(1, 3), (300, 10)])
def test_initial_positions_are_inside_a_small_habitat(prior, count, width):
    habitat = np.zeros((100, 100))
    habitat[80 : 80 + width, 10 : 10 + width] = 1
    data = {"ones": np.ones(count), "habitat": habitat}
    model = jagslite.Model(f"model {{ {MASKED % (prior, prior)} }}", data, chains=2, seed=1)
    east, north = (x.astype(int) - 1 for x in model.values(["east", "north"]).values())
    assert habitat[east, north].all()


def test_initial_position_is_inside_a_small_disc():
    body = """for (k in 1:2) { x[k] ~ dunif(0, 100) }
    one ~ dbern(ifelse((x[1] - 90)^2 + (x[2] - 7)^2 < 9, 0.9, 0))"""
    x = get_initial_values(body, {"one": 1}, "x", seed=1)
    assert (np.linalg.norm(x - [90, 7], axis=1) < 3).all()


CHAINS_OF_CONSTRAINTS = {
    "increasing": ("dnorm(0, 1)", "x[i] - x[i-1]", np.diff),
    "decreasing": ("dunif(0, 1)", "x[i-1] - x[i]", lambda x: -np.diff(x)),
    "nonlinear": ("dgamma(1, 1)", "log(x[i]) - log(x[i-1])", np.diff),
    "gaps": ("dunif(0, 100)", "x[i] - x[i-1] - 0.6", lambda x: np.diff(x) - 0.6),
    "convex": ("dnorm(0, 0.01)", "x[i] - 2 * x[i-1] + x[max(i - 2, 1)]", lambda x: np.diff(x, 2)),
}


@pytest.mark.parametrize("name", CHAINS_OF_CONSTRAINTS)
def test_long_chain_of_constraints_is_satisfied_strictly(name):
    prior, slack, compute_slacks = CHAINS_OF_CONSTRAINTS[name]
    body = f"""for (i in 1:150) {{ x[i] ~ {prior} }}
    for (i in 2:150) {{ ones[i] ~ dbern(step({slack})) }}"""
    x = get_initial_values(body, {"ones": np.ones(150)}, "x", 2, seed=1)
    assert compute_slacks(x).min() > 1e-9


@pytest.mark.parametrize("seed", range(5))
def test_search_does_not_end_near_a_bound(seed):
    body = """s ~ dunif(0, 100) p ~ dunif(0, 1) n ~ dpois(3) x ~ dnorm(0, 1e-4)
    one ~ dbern(step(x * n - s - p - 5000)) y ~ dbin(p, n)"""
    model = jagslite.Model(f"model {{ {body} }}", {"one": 1, "y": 40}, seed=seed, samplers="gibbs")
    values = model.values()
    assert min(values["s"].min(), values["p"].min(), 1 - values["p"].max()) > 1e-4


def test_search_reaches_a_region_that_adjoins_a_bound():
    body = "x ~ dunif(0, 1) z ~ dunif(1, 2) one ~ dbern(step(1e-7 - x * z))"
    x = get_initial_values(body, {"one": 1}, "x", seed=1)
    assert ((x > 0) & (x < 1e-7)).all()


OPEN_POPULATION = """for (i in 1:10) { N[i, 1] ~ dpois(lambda)
  for (t in 2:3) { S[i, t] ~ dbin(omega, N[i, t - 1]) G[i, t] ~ dpois(gamma)
    N[i, t] <- S[i, t] + G[i, t] }
  for (t in 1:3) { y[i, t] ~ dbin(p, N[i, t]) } }
lambda ~ %s gamma ~ dunif(0, 1e5) omega ~ dunif(0, 1) p ~ dunif(0, 1)"""


@pytest.mark.parametrize("mean", [4, 3000])
def test_latent_counts_and_their_rates_start_near_the_data(mean):
    data = {"y": np.random.default_rng(0).poisson(mean, (10, 3))}
    for name in ("lambda", "N"):
        body = OPEN_POPULATION % "dunif(0, 1e5)"
        x = get_initial_values(body, data, name, seed=1, samplers="gibbs")
        assert mean / 5 < x.mean() < 6 * mean


@pytest.mark.parametrize("seed", range(4))
def test_search_raises_counts_no_further_than_the_data_need(seed):
    y = np.random.default_rng(seed).poisson(6, (10, 3))
    body = OPEN_POPULATION % "dunif(0, 1000)"
    assert get_initial_values(body, {"y": y}, "N", seed=1, samplers="gibbs").max() < 3 * y.max()


def test_informative_prior_on_a_rate_is_kept():
    body, data = OPEN_POPULATION % "dgamma(400, 2)", {"y": np.full((10, 3), 4)}
    assert get_initial_values(body, data, "lambda", seed=1, samplers="gibbs").min() > 50
