"""A latent node is redrawn exactly when its unit is new or its own parents changed."""

import numpy as np
import pandas as pd
import pytest

import jagslite

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.errors.JagsliteWarning")
Y = np.random.default_rng(1).normal(size=(4, 3))


def sample(body, **data):
    text = f"model {{\n{body}\n}}"
    return jagslite.sample(text, data, chains=1, draws=20, warmup=10, seed=1, progress=False)


def find_kept(fit, new_data, name, **options):
    """Return, for each predicted element of `name`, whether it has its posterior draws."""
    fitted, predicted = fit[name], fit.predict(new_data, name, **options)[name]
    fitted, predicted = (x.reshape(20, -1) for x in (fitted, predicted))
    assert np.isfinite(predicted).all()
    return [
        int(k < fitted.shape[1] and np.array_equal(fitted[:, k], column))
        for k, column in enumerate(predicted.T)
    ]


WIDE = """for (i in 1:N) { a[i] ~ dnorm(0, 1)
  for (j in 1:T) { e[i, j] ~ dnorm(0, 1); mu[i, j] <- a[i] + b * (%s) + w[i]
                   y[i, j] ~ dnorm(mu[i, j] + e[i, j], 1) } }
b ~ dnorm(0, 1)"""


@pytest.mark.parametrize("times", [[7.0], [7, 8, 9], [7, 8, 9, 10, 11], [1, 2, 3, 4]])
@pytest.mark.parametrize("is_matrix", [False, True])
def test_new_times_keep_subject_effects(times, is_matrix):
    term, tile = ("t[i, j] - mean(t[i, ])", (4, 1)) if is_matrix else ("t[j] - mean(t)", 1)
    fit = sample(WIDE % term, N=4, T=3, y=Y, w=np.zeros(4), t=np.tile([1, 2, 3], tile))
    predicted = fit.predict({"t": np.tile(times, tile)}, ["mu", "e", "y"])
    expected = fit["a"][..., None] + fit["b"][..., None, None] * (np.array(times) - 2)
    np.testing.assert_allclose(predicted["mu"], expected)
    assert predicted["y"].shape == expected.shape
    assert np.array_equal(predicted["e"][..., 0], fit["e"][..., 0]) == (times[0] == 1)


def test_new_subjects_get_new_effects():
    fit = sample(WIDE % "t[j]", N=4, T=3, y=Y, w=[0, 0, 1, 1], t=[1, 2, 3])
    assert find_kept(fit, {"w": [0, 0]}, "a") == [0, 0]
    assert find_kept(fit, {"w": [0, 0, 1, 2]}, "a") == [0, 0, 0, 0]
    assert find_kept(fit, {"w": [0, 0, 1, 1, 1]}, "a") == [1, 1, 1, 1, 0]
    assert find_kept(fit, {"w": [1, 1, 1, 1]}, "a", resample={"a": False}) == [1, 1, 1, 1]
    assert find_kept(fit, None, "a", resample="a") == [0, 0, 0, 0]
    assert find_kept(fit, {"w": [0, 0]}, "b") == [1]


def test_ragged_loops_follow_their_new_counts():
    body = WIDE.replace("1:T", "1:n[i]") % "j"
    fit = sample(body, N=4, n=[3, 2, 3, 1], y=Y, w=np.zeros(4))
    assert find_kept(fit, {"n": [5, 5, 5, 5]}, "a") == [1, 1, 1, 1]
    assert np.isfinite(fit.predict({"n": [5, 5, 5, 5]})["y"][..., 4]).all()


@pytest.fixture(scope="module")
def nested():
    body = """for (i in 1:N) { y[i] ~ dnorm(v[classroom[i]], 1) }
      for (c in 1:C) { v[c] ~ dnorm(u[school[c]] + r[school[c]], 1) }
      for (s in 1:S) { u[s] ~ dnorm(b * (w[s] - mean(w)), 1); r[s] ~ dnorm(0, 1) }
      b ~ dnorm(0, 1)"""
    columns = {"classroom": [1, 2, 3, 4] * 3, "school": [1, 1, 2, 2], "w": [0, 1]}
    return sample(body, N=12, C=4, S=2, y=Y.ravel(), **columns)


@pytest.mark.parametrize(
    ("new_data", "schools", "classrooms"),
    [
        ({"classroom": [4, 1]}, [1, 1], [1, 1, 1, 1]),
        ({"classroom": [5], "school": [1, 1, 2, 2, 1]}, [1, 1], [1, 1, 1, 1, 0]),
        ({"classroom": [5], "school": [1, 1, 2, 2, 3], "w": [0, 1, 9]}, [1, 1, 0], [1, 1, 1, 1, 0]),
        ({"w": [0, 5]}, [1, 0], [1, 1, 0, 0]),
        ({"school": [1, 2, 2, 2]}, [1, 1], [1, 0, 1, 1]),
    ],
)
def test_nested_effects_are_redrawn_with_their_parents(nested, new_data, schools, classrooms):
    assert find_kept(nested, new_data, "u") == schools
    assert find_kept(nested, new_data, "v") == classrooms


def test_group_with_new_covariates_is_new_unless_the_data_name_it(nested):
    assert find_kept(nested, {"w": [0, 5]}, "r") == [1, 0]
    assert find_kept(nested, {"w": [0, 5]}, "r", resample={"r": False}) == [1, 1]
    assert find_kept(nested, {"w": [0, 5], "school": [1, 1, 2, 2]}, "r") == [1, 1]


def test_components_of_a_multivariate_response_keep_their_parameters():
    body = """for (i in 1:4) { y[i, 1:3] ~ dmnorm(b * age + a, P) }
      P ~ dwish(R, 4); b ~ dnorm(0, 1); for (k in 1:3) { a[k] ~ dnorm(0, 1) }"""
    fit = sample(body, y=Y, age=[1, 2, 3], R=np.eye(3))
    assert all(find_kept(fit, {"age": [2, 3, 4]}, "P") + find_kept(fit, {"age": [2, 3, 4]}, "a"))


def test_different_responses_are_new_cases():
    fit = sample("for (i in 1:N) { e[i] ~ dnorm(0, 1); y[i] ~ dnorm(e[i], 1) }", N=3, y=Y[0])
    assert find_kept(fit, {"y": Y[1]}, "e") == [0, 0, 0]
    assert find_kept(fit, {"y": [*Y[0, :2], None, None]}, "e") == [1, 1, 1, 0]


def test_resample_redraws_descendants(nested):
    assert find_kept(nested, None, "v", resample=["r"]) == [0, 0, 0, 0]
    assert find_kept(nested, None, "u", resample=["r"]) == [1, 1]


def test_new_group_requires_its_covariates(nested):
    with pytest.raises(jagslite.DataError, match="no `school`"):
        nested.predict({"classroom": [5]})


def test_replaced_group_table_is_ambiguous(nested):
    new_data = {"classroom": [1, 2], "school": [1, 3], "w": [4, 5, 6]}
    with pytest.raises(jagslite.UsageError, match="resample='r'"):
        nested.predict(new_data)
    assert find_kept(nested, new_data, "r", resample="r") == [0, 0, 0]


@pytest.mark.parametrize("resample", ["nothing", 3, {"u": "yes"}, [None]])
def test_invalid_resample_raises(nested, resample):
    with pytest.raises(jagslite.UsageError, match="resample"):
        nested.predict(resample=resample)


STATES = [
    "s[1] ~ dnorm(0, 1); for (t in 2:T) { s[t] ~ dnorm(s[t - 1], 1) }; level <- s",
    "s[1] ~ dnorm(0, 1); for (t in 1:(T - 1)) { s[t + 1] ~ dnorm(s[t], 1) }; level <- s",
    "for (t in 1:T) { s[t] ~ dnorm(0, 1); level[t] <- sum(s[1:t]) }",
]
SERIES = "\nfor (t in 1:T) { y[t] ~ dnorm(level[t] + b * %s, 1) }; b ~ dnorm(0, 1)"


@pytest.mark.parametrize("states", STATES)
def test_forecast_keeps_the_fitted_states(states):
    fit = sample(states + SERIES % "t / T", T=4, y=Y[:, 0])
    assert find_kept(fit, {"T": 6}, "s") == [1, 1, 1, 1, 0, 0]
    fit = sample(states + SERIES % "(x[t] - mean(x))", T=4, y=Y[:, 0], x=[1, 2, 3, 4])
    assert find_kept(fit, {"x": [1, 2, 3, 4, 9]}, "s") == [1, 1, 1, 1, 0]
    assert fit.predict({"x": [1, 2, 3, 4, 9]})["y"].shape == (1, 20, 5)
    for x in ([5, 6], [5, 6, 7, 8]):
        with pytest.raises(jagslite.UsageError, match=r"(?s)line 2.*To forecast"):
            fit.predict({"x": x})
        assert not any(find_kept(fit, {"x": x}, "s", resample="s"))


def test_states_are_redrawn_from_the_first_changed_covariate():
    states = STATES[0].replace("s[t - 1]", "s[t - 1] + b * x[t]")
    fit = sample(states + SERIES % "0", T=4, y=Y[:, 0], x=[1, 2, 3, 4])
    assert find_kept(fit, {"x": [1, 2, 0, 4]}, "s") == [1, 1, 0, 0]


def test_forecast_horizon_can_be_a_separate_size():
    body = (STATES[0] + SERIES % "0").replace("T)", "(T + H))")
    fit = sample(body, T=3, H=1, y=[1, 2, 3, None])
    assert fit.predict({"H": 3})["y"].shape == (1, 20, 6)
    assert find_kept(fit, {"H": 3}, "s") == [1, 1, 1, 0, 0, 0]


def test_multivariate_node_is_not_extended_in_part():
    body = """for (i in 1:N) { y[i] ~ dnorm(u[g[i]], 1) }
      for (j in 1:J) { for (k in 1:J) { P[j, k] <- 1 + (j == k) } }
      u[1:J] ~ dmnorm(rep(0, J), P)"""
    fit = sample(body, N=4, J=2, g=[1, 2, 1, 2], y=Y[:, 0])
    assert find_kept(fit, {"g": [2]}, "u") == [1, 1]
    with pytest.raises(jagslite.UsageError, match=r"size of the node `u\[1:2\]`"):
        fit.predict({"g": [3]})


def test_prior_that_reads_the_design_keeps_its_posterior():
    body = """mu <- X %*% b; b ~ dmnorm(c(0, 0), t(X) %*% X / N)
      for (i in 1:N) { e[i] ~ dnorm(0, 1); y[i] ~ dnorm(mu[i] + e[i], 1) }"""
    fit = sample(body, N=4, X=Y[:, :2], y=Y[:, 2])
    for design in (Y[:, 1:], Y[:1, 1:], Y[:2, 1:]):
        assert find_kept(fit, {"X": design}, "b") == [1, 1]
        assert not any(find_kept(fit, {"X": design}, "e"))
    with pytest.raises(jagslite.DataError, match="`b` was fitted to a 4 by 2 matrix"):
        fit.predict({"X": Y})


def test_censored_response_needs_no_new_censoring_times():
    body = """for (i in 1:N) { late[i] ~ dinterval(t[i], limit[i]); t[i] ~ dexp(exp(b * x[i])) }
      b ~ dnorm(0, 1)"""
    fit = sample(body, N=3, late=[0, 1, 0], t=[1, None, 1], limit=[2, 2, 2], x=[1, 2, 3])
    assert (fit.predict({"x": [0, 0]})["t"] > 0).all()


LABELED = """for (i in 1:N) { mu[i] <- u[g[i]]; y[i] ~ dnorm(mu[i], 1) }
  for (j in 1:J) { u[j] ~ dnorm(0, 1) }"""


@pytest.mark.parametrize(
    ("fitted", "new", "codes"),
    [
        (pd.Categorical([308, 309, 310]), [310, 308.0], [3, 1]),
        (pd.Categorical([308, 309, 310]), pd.Categorical([310, 7]), [3, 4]),
        (pd.Categorical([3, 1, 2], categories=[3, 1, 2]), [1, 3, 9], [2, 1, 4]),
        (pd.Categorical([0.5, 1.0, 2.0]), [2, 0.5], [3, 1]),
        ([1, 2, 3], pd.Categorical([3, 2]), [3, 2]),
        (["a", "b", "c"], pd.Categorical(["c", "b"], categories=["z", "c", "b"]), [3, 2]),
    ],
)
def test_categories_are_matched_by_label(fitted, new, codes):
    predicted = sample(LABELED, N=3, J=3, g=fitted, y=Y[0]).predict({"g": new}, ["mu", "u"])
    np.testing.assert_array_equal(predicted["mu"], predicted["u"][..., np.array(codes) - 1])


def test_columns_are_matched_by_name():
    body = """mu <- X %*% b; for (i in 1:4) { y[i] ~ dnorm(mu[i], 1) }
      for (k in 1:2) { b[k] ~ dnorm(0, 1) }"""
    fit = sample(body, X=pd.DataFrame(Y[:, :2], columns=["age", "dose"]), y=Y[:, 2])
    frame = pd.DataFrame({"dose": [2.0], "spare": [1.0], "age": [3.0]})
    for new_data in ({"X": frame}, frame, {"X": [[3, 2]]}):
        np.testing.assert_allclose(fit.predict(new_data, "mu")["mu"], fit["b"] @ [3, 2])
    with pytest.raises(jagslite.DataError, match="no column `age`"):
        fit.predict({"X": frame[["dose", "spare"]]})
