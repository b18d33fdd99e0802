import pickle

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.runtime.replay import PosteriorDraws

TEXT = """
data { for (i in 1:N) { centered[i] <- x[i] - mean(x[]) } }
model {
  for (i in 1:N) {
    mu[i] <- a[site[i]] + b * centered[i]
    y[i] ~ dnorm(mu[i], tau)
    replicate[i] ~ dnorm(mu[i], tau)
  }
  for (j in 1:J) { a[j] ~ dnorm(0, 0.1); d[j] <- a[j] - a[1] }
  b ~ dnorm(0, 0.01)
  tau ~ dgamma(1, 1)
  sigma <- 1 / sqrt(tau)
  z ~ dcat(c(1, 1, 1))
  gap[2] <- b
}"""
DATA = {
    "N": 12,
    "J": 3,
    "site": ["east", "north", "west"] * 4,
    "x": np.arange(12.0),
    "y": np.random.default_rng(1).normal(size=12),
}
NODES = ["a", "b", "d", "mu", "sigma", "replicate", "z", "gap", "y", "centered", "deviance"]


@pytest.fixture(scope="module")
def monitored():
    return jagslite.sample(TEXT, DATA, NODES, seed=1)


@pytest.fixture(scope="module")
def fit():
    return jagslite.sample(TEXT, DATA, ["tau", "d[2]"], seed=1)


@pytest.fixture
def forbid_replay(monkeypatch):
    monkeypatch.delattr(PosteriorDraws, "_replay_run")


@pytest.mark.parametrize("name", [*NODES, "d[west]", "d[1:2]", "mu[3]", "replicate[]"])
def test_unmonitored_node_equals_the_monitored_one(fit, monitored, name):
    assert fit[name].shape == monitored[name].shape
    np.testing.assert_allclose(fit[name], monitored[name], rtol=1e-12)


def test_part_of_a_large_variable_is_computed_alone(fit, monitored, monkeypatch):
    monkeypatch.setattr("jagslite.runtime.operations.nodes._MAX_CACHED_BYTES", 0)
    for name in "d[west]", "mu[2:4]", "sigma":
        assert fit.summary(name).index.equals(monitored.summary(name).index)
        np.testing.assert_allclose(fit[name], monitored[name], rtol=1e-12)


def test_loaded_fit_computes_nodes_for_every_method(fit, monitored, tmp_path):
    fit.save(tmp_path / "saved.fit")
    loaded = jagslite.load(tmp_path / "saved.fit")
    assert loaded.summary(["sigma", "d"]).equals(monitored.summary(["sigma", "d"]))
    np.testing.assert_allclose(loaded.mean("mu"), monitored.mean("mu"))
    np.testing.assert_allclose(loaded.sd("a[west]"), monitored.sd("a[west]"))


def test_mapping_methods_cover_only_the_stored_draws(forbid_replay):
    fit = jagslite.sample(TEXT, DATA, ["tau", "d"], seed=1)
    np.testing.assert_allclose(fit["sigma"], fit["tau"] ** -0.5)
    assert list(fit) == ["tau", "d"] and "d[west]" in fit
    assert not any(name in fit for name in ["sigma", "a", "unknown", 3])
    assert fit.get("a", 7) == 7 and fit.get("tau") is fit["tau"]
    np.testing.assert_allclose(fit.derive_nodes("r <- exp(d[2])")["r"], np.exp(fit["d[2]"]))


@pytest.mark.parametrize(
    ("name", "message"),
    [("sigm", "Did you mean `sigma`"), ("a[4]", r"`a\[1:3\]`"), ("a[south]", "not within")],
)
def test_invalid_name_is_a_key_error(fit, name, message):
    with pytest.raises(KeyError, match=message):
        fit[name]


def test_chains_are_pooled_in_order(fit):
    assert fit.pool_chains("sigma").shape == (4000,)
    np.testing.assert_array_equal(fit.pool_chains("a"), np.concatenate(list(fit["a"])))


def test_relations_read_loops_data_and_unmonitored_nodes(fit, monitored):
    derived = fit.derive_nodes("""
        total <- sum(residual[])
        for (i in 1:N) { residual[i] <- y[i] - a[site[i]] - b * centered[i] }
        for (j in 1:J) { log(ratio[j]) <- d[j] }
        ranks <- rank(a); selected <- a[z]""")
    residual = DATA["y"] - monitored["mu"]
    np.testing.assert_allclose(derived["residual"], residual, atol=1e-12)
    np.testing.assert_allclose(derived["total"], residual.sum(axis=2), atol=1e-12)
    np.testing.assert_allclose(derived["ratio[west]"], np.exp(monitored["d[3]"]))
    np.testing.assert_array_equal(derived["ranks"], stats.rankdata(monitored["a"], axis=2))
    indices = monitored["z"].astype(int)[..., None] - 1
    expected = np.take_along_axis(monitored["a"], indices, axis=2)[..., 0]
    np.testing.assert_array_equal(derived["selected"], expected)
    assert list(fit) == ["tau", "d[2]"] and list(derived)[:3] == ["tau", "d[2]", "total"]


def test_relations_read_earlier_derived_nodes_and_further_data(fit):
    first = pickle.loads(pickle.dumps(fit.derive_nodes("variance <- sigma^2; K <- J - 1")))
    second = first.derive_nodes("for (k in 1:K) { v[k] <- variance * g[k] }", {"g": [2, 3]})
    np.testing.assert_allclose(second["v"], [2, 3] / fit["tau"][..., None])


def test_stochastic_relations_are_reproducible_and_independent(fit):
    first, second = (fit.derive_nodes(f"{name} ~ dnorm(b, tau)")[name] for name in "uv")
    np.testing.assert_array_equal(first, fit.derive_nodes("u ~ dnorm(b, tau)")["u"])
    errors = [((x - fit["b"]) / fit["sigma"]).ravel() for x in (first, second)]
    assert stats.kstest(errors[0], "norm").pvalue > 1e-3
    assert abs(np.corrcoef(errors)[0, 1]) < 4 / np.sqrt(4000)


def test_relations_are_read_in_the_dialect_of_the_model():
    text = "model { for (j in 1:3) { a[j] ~ dnorm(0, 1) } }"
    fit = jagslite.sample(text, dialect="openbugs", seed=1)
    np.testing.assert_array_equal(fit.derive_nodes("m <- ranked(a[], 3)")["m"], fit["a"].max(2))


@pytest.mark.parametrize(
    ("relations", "data", "error", "message"),
    [
        ("v <- sigm", None, jagslite.ModelError, "Did you mean `sigma`"),
        ("b <- 1", None, jagslite.ModelError, "already a name"),
        ("deviance <- 1", None, jagslite.ModelError, "already a name"),
        ("v <- gap[1]", None, jagslite.ModelError, "never defined"),
        ("v <- 1\nw <- exp(", None, jagslite.ModelSyntaxError, "line 2"),
        ("v <- x[1]", {"x": [1]}, jagslite.DataError, "already a name"),
        ("v <- a[g[1]]", {"g": ["west"]}, jagslite.DataError, "holds text"),
        ("v ~ dnorm(w, 1); w ~ dnorm(0, 1)", {"v": 1}, jagslite.ModelError, "only run forward"),
        ("", None, jagslite.UsageError, "defines no node"),
        (["v <- 1"], None, jagslite.UsageError, "must be BUGS text"),
    ],
)
def test_invalid_relations_are_reported(fit, relations, data, error, message):
    with pytest.raises(error, match=message):
        fit.derive_nodes(relations, data)


def test_resume_computes_the_derived_nodes_of_a_loaded_fit(fit, tmp_path):
    grid = np.array([2.0, 3.0])
    derived = fit.derive_nodes("v <- b * g", {"g": grid}).derive_nodes("u ~ dnorm(v[1] * g[2], 1)")
    grid[:] = 0
    derived.save(tmp_path / "saved.fit")
    longer = jagslite.resume(tmp_path / "saved.fit", 50, checkpoint=tmp_path / "longer.fit")
    assert list(longer) == list(derived) == list(jagslite.load(tmp_path / "longer.fit"))
    np.testing.assert_allclose(longer["v"], longer["b"][..., None] * [2, 3])
    np.testing.assert_array_equal(longer["u"][:, :1000], derived["u"])


def test_predictions_include_a_derived_node(fit):
    derived = fit.derive_nodes("u <- 2 * b").derive_nodes("v <- u + sigma * a[2]")
    np.testing.assert_allclose(derived.predict(monitor="v")["v"], derived["v"])


def test_predictions_and_prior_draws_derive_nodes():
    text = "model { for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1) }  b ~ dnorm(0, 1) }"
    data = {"N": 2, "x": [1, 2], "y": [1, 3]}
    relations = "for (i in 1:N) { rate[i] <- y[i] / x[i] }"
    prediction = jagslite.sample(text, data, seed=1).predict({"x": [4, 5, 6]})
    rates = pickle.loads(pickle.dumps(prediction)).derive_nodes(relations)["rate"]
    np.testing.assert_allclose(rates, prediction["y"] / [4, 5, 6])
    prior = jagslite.sample_prior(text, data, seed=1, labels={"y": ["low", "high"]})
    derived = prior.derive_nodes(relations).derive_nodes("excess <- rate - b")
    np.testing.assert_allclose(derived["excess[high]"], prior["y[2]"] / 2 - prior["b"])
    with pytest.raises(jagslite.ModelError, match="do not include all of `b`"):
        prediction.derive_nodes("v <- b")


def test_function_of_the_deviance_leaves_the_other_prior_draws(fit):
    derived = fit.derive_nodes("half <- deviance / 2")
    assert list(derived.run.sample_prior(["tau", "half"], 10)) == ["tau"]
