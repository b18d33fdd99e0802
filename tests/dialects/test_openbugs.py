"""The models and files that OpenBUGS accepts and JAGS does not, or reads differently."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.initialization.initial_values import load_initial_values

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")


def sample_model(body, data=None, monitor=None, draws=2000, **options):
    options |= {"chains": 2, "warmup": 300, "draws": draws, "seed": 1, "cores": 1}
    return jagslite.sample(f"model {{ {body} }}", data, monitor, **options)


def compute_z_scores(fit, expected_means):
    summary = fit.summary().loc[list(expected_means)]
    return np.abs((summary["mean"] - list(expected_means.values())) / summary["mcse"]).to_numpy()


def test_rank_counts_ties_and_ranked_orders_random_vectors():
    body = """for (k in 1:4) { v[k] ~ dpois(2); r[k] <- rank(v[], k); o[k] <- ranked(v[], k) }
        s ~ dcat(c(1, 1, 1, 1)); rs <- rank(v[], s); os <- ranked(v[], s)"""
    fit = sample_model(body, None, ["v", "r", "o", "s", "rs", "os"], draws=50)
    v, index = fit["v"], fit["s"].astype(int)[..., None] - 1
    np.testing.assert_array_equal(fit["r"], stats.rankdata(v, "max", axis=-1))
    np.testing.assert_array_equal(fit["o"], np.sort(v))
    for vector, element in ("r", "rs"), ("o", "os"):
        np.testing.assert_array_equal(
            np.take_along_axis(fit[vector], index, -1)[..., 0], fit[element]
        )


@pytest.mark.parametrize("function", ["rank", "ranked"])
def test_index_outside_the_vector_is_an_error(function):
    with pytest.raises(jagslite.ModelError, match="has no value"):
        sample_model(f"a <- {function}(v[], 3)", {"v": [1, 2]})


@pytest.mark.parametrize("order", [1, -1])
def test_constant_is_a_dummy_observation(order):
    relations = "; ".join(["one[i] <- 1", "one[i] ~ dbern(p)"][::order])
    body = f"for (i in 1:3) {{ {relations} }}; p ~ dbeta(1, 1)"
    fit = sample_model(body)
    assert compute_z_scores(fit, {"p": 0.8}).max() < 4
    assert fit.predict(monitor="p")["p"].shape == (2, 2000)
    with pytest.raises(jagslite.ModelError, match="defined twice"):
        sample_model(body, dialect="jags")


@pytest.mark.parametrize("dialect", ["auto", "openbugs"])
def test_constraint_that_a_loop_overwrites_is_an_error(dialect):
    body = "a[1] <- 0; for (j in 1:3) { a[j] ~ dnorm(0, tau) }; tau ~ dexp(1)"
    with pytest.raises(jagslite.ModelError, match=r"`a\[1\]` is defined twice"):
        sample_model(body, dialect=dialect)


def test_constant_that_the_model_reads_is_an_observation_only_in_openbugs():
    body = "a <- 2; a ~ dnorm(m, 1); m ~ dnorm(0, 1); b <- a + m"
    with pytest.raises(jagslite.ModelError, match=r'(?s)defined twice.*dialect="openbugs"'):
        sample_model(body)
    assert compute_z_scores(sample_model(body, dialect="openbugs"), {"m": 1}).max() < 4


def test_cycle_through_an_observed_node_is_only_apparent():
    body = "for (i in 1:2) { y[i] ~ dbin(p, t[i]); t[i] <- x[i] + y[i] }; p ~ dbeta(1, 1)"
    assert compute_z_scores(sample_model(body, {"x": [1, 2], "y": [3, 2]}), {"p": 0.6}).max() < 4
    for y, dialect in ([3, None], "openbugs"), ([3, 2], "jags"):
        with pytest.raises(jagslite.ModelError, match="cycle"):
            sample_model(body, {"x": [1, 2], "y": y}, dialect=dialect)


def test_prior_computed_from_the_response_allows_prediction():
    body = "for (i in 1:2) { y[i] ~ dnorm(m, 1) }; m ~ dnorm(mean(y[]), 1)"
    fit = sample_model(body, {"y": [1, 3]})
    assert abs(fit.predict()["y"].var() - 4 / 3) < 0.15
    with pytest.raises(jagslite.ModelError, match="cycle"):
        jagslite.sample_prior(f"model {{ {body} }}", {"y": [1, 3]})


def test_response_as_its_own_mean_is_an_error():
    with pytest.raises(jagslite.ModelError, match="depends on itself"):
        sample_model("y ~ dnorm(y, tau); tau ~ dexp(1)", {"y": 1})


UNIFORM_MEANS = {"a[1]": 0.25, "a[2]": 0.5, "a[3]": 0.75}
NORMAL_MEANS = {"a[1]": -1.5 / np.sqrt(np.pi), "a[2]": 0, "a[3]": 1.5 / np.sqrt(np.pi)}


@pytest.mark.parametrize(
    ("prior", "low", "high", "expected_means"),
    [
        ("dunif({}, {})", "0", "1", UNIFORM_MEANS),
        ("dflat() T({}, {})", "0", "1", UNIFORM_MEANS),
        ("dunif(0, 1) I({}, {})", "", "", UNIFORM_MEANS),
        ("dnorm(0, 1) I({}, {})", "", "", NORMAL_MEANS),
        ("dnorm(0, 1) T({}, {})", "", "", NORMAL_MEANS),
    ],
)
def test_mutually_bounded_priors_are_order_statistics(prior, low, high, expected_means):
    ends = [low, "a[1]", "a[2]", "a[3]", high]
    body = "; ".join(f"a[{k}] ~ {prior.format(ends[k - 1], ends[k + 1])}" for k in (1, 2, 3))
    assert compute_z_scores(sample_model(body), expected_means).max() < 4


def test_node_below_mutually_bounded_priors_keeps_its_normalizer():
    body = """a ~ dunif(top, 1); top <- max(b, 0); b ~ dunif(0, a); c ~ dunif(0, b)
        y ~ dbern(c)"""
    fit = sample_model(body, {"y": 1}, ["a", "b", "c", "deviance"])
    # The joint density is c / b on 0 < c < b < a < 1.
    assert compute_z_scores(fit, {"a": 0.75, "b": 0.5, "c": 1 / 3}).max() < 4
    np.testing.assert_allclose(fit["deviance"], -2 * np.log(fit["c"]))
    assert set(np.unique(fit.predict()["y"])) == {0, 1}
    prior = jagslite.sample_prior(f"model {{ {body} }}", {"y": 1}, seed=1)
    assert compute_z_scores(prior, {"a": 2 / 3, "b": 1 / 3, "c": 1 / 6}).max() < 4


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("a ~ dnorm(b, 1); b ~ dnorm(a, 1)", "cyclic full conditionals"),
        ("a ~ dunif(0, b); b ~ dexp(a)", "cycle"),
        ("a ~ dunif(0, a)", "cycle"),
        ("a ~ dunif(0, b); b <- 2 * a", "cycle"),
        ("a ~ dnorm(b, 1) I(0, b); b ~ dunif(a, 9)", "cycle"),
        ("a ~ dunif(b, u); b ~ dunif(0, a); u ~ dexp(1)", "no joint distribution"),
        ("a ~ dstable(1, 0, 0, 1)", "does not have `dstable`"),
        ("a ~ dlike.emp(b); b ~ dexp(1)", "does not have `dlike.emp`"),
        ("a <- co.selection(x[], k, tau)", "reversible jump"),
        ("a <- cubic.spline.d(x[], k, tau)", "reversible jump"),
    ],
)
def test_unsupported_model_is_an_error(body, phrase):
    with pytest.raises(jagslite.ModelError, match=phrase):
        sample_model(body)


def test_hypergeometric_takes_the_arguments_of_each_dialect():
    for dialect, expected in ("openbugs", (20, 6, 8)), ("jags", (36, 6, 20)):
        arguments = "6, 8, 20, 1" if dialect == "openbugs" else "6, 30, 20, 1"
        fit = sample_model(f"a ~ dhyper({arguments})", dialect=dialect)
        assert compute_z_scores(fit, {"a": stats.hypergeom(*expected).mean()}).max() < 4
    with pytest.warns(jagslite.ModelWarning, match=r"`dhyper\(6, 12 - 6, 8, 1\)`"):
        sample_model("a ~ dhyper(6, 8, 12, 1)")
    assert jagslite.Model("model { a ~ dhyper(6, 8, 20, 1) }").plan.dialect.name == "openbugs"


def test_fractional_counts_are_legal_only_in_openbugs():
    body = """for (i in 1:3) { y[i] ~ dpois(m) }; m ~ dgamma(1, 1)
        for (i in 1:2) { r[i] ~ dbin(p, n[i]) }; p ~ dbeta(1, 1)"""
    data = {"y": [2.5, 1, None], "r": [0.5, 2], "n": [3, 4.5]}
    fit = sample_model(body, data, ["m", "p", "y", "deviance"], dialect="openbugs")
    assert compute_z_scores(fit, {"m": 1.5, "p": 3.5 / 9.5, "y[3]": 1.5}).max() < 4
    assert np.all(fit["y"][..., 2] % 1 == 0)
    m, p = fit["m"][0, 0], fit["p"][0, 0]
    y, r, n = np.array([2.5, 1]), np.array(data["r"]), np.array(data["n"])
    log_likelihood = (y * np.log(m) - m - special.gammaln(y + 1)).sum()
    log_likelihood += np.log(special.binom(n, r) * p**r * (1 - p) ** (n - r)).sum()
    assert fit["deviance"][0, 0] == pytest.approx(-2 * log_likelihood)
    with pytest.raises(jagslite.DataError, match=r'(?s)whole number.*dialect="openbugs"'):
        sample_model(body, data)
    with pytest.raises(jagslite.DataError, match="must not exceed the size"):
        sample_model(body, data | {"r": [3.5, 2]}, dialect="openbugs")


def test_data_text_may_have_spaces_and_surplus_brackets(tmp_path):
    path = tmp_path / "data.txt"
    path.write_text("list(a = structure(. Data = c(1, 2, 3, 4), .\n Dim = c(2, 2))))}")
    assert jagslite.data.load(path).values["a"].tolist() == [[1, 2], [3, 4]]
    path.write_text("list(a = 1), b = 2)")
    with pytest.raises(jagslite.DataError):
        jagslite.data.load(path)


@pytest.mark.parametrize(
    "text", ["# chain 1\nlist(a = 1))\n# chain 2\nlist(a = 2)", "list(list(a = 1), list(a = 2))"]
)
def test_one_file_holds_the_initial_values_of_several_chains(tmp_path, text):
    path = tmp_path / "inits.txt"
    path.write_text(text)
    for inits in path, [path]:
        assert [x.values["a"] for x in load_initial_values(inits, 3)] == [1, 2, 1]
    with pytest.warns(jagslite.DataWarning, match="for 2 chains"):
        load_initial_values(path, 1)
    with pytest.raises(jagslite.DataError):  # as data, these would be two different observations
        jagslite.data.load(path)


def test_mutually_bounded_priors_start_spread_over_their_range():
    body = """a[1] ~ dunif(0, a[2]); a[9] ~ dunif(a[8], 10000)
        for (k in 2:8) { a[k] ~ dunif(a[k - 1], a[k + 1]) }"""
    values = jagslite.Model(f"model {{ {body} }}", chains=1, seed=1).values("a")["a"][0]
    np.testing.assert_allclose(values, 1000 * np.arange(1, 10), rtol=0.3)


def test_mutual_bounds_that_cannot_hold_are_an_error():
    with pytest.raises(jagslite.ModelError, match="is impossible"):
        sample_model("a ~ dunif(b, 0); b ~ dunif(1, a)")
