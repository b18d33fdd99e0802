import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jagslite
from jagslite.data import load

DRUGS = ("placebo", "aspirin", "heparin")
NETWORK = """model {
  for (i in 1:3) {
    for (k in 2:arms[i]) { y[i, k] ~ dnorm(d[t[i, k]] - d[t[i, 1]], 100) }
  }
  d[1] <- 0
  for (k in 2:K) { d[k] ~ dnorm(0, 0.01) }
  for (c in 1:K) { for (k in 1:K) { ratio[c, k] <- exp(d[k] - d[c]) } }
  ranks <- rank(d[])
  sorted <- sort(d)
  for (k in 1:K) {
    ordered[k] <- sorted[k]
    extra[k] ~ dnorm(0, 1)
    for (h in 1:K) { has_rank[k, h] <- equals(ranks[k], h) }
  }
  for (k in 2:K) { step[k - 1] <- d[k] }
  for (k in 1:3) { unrelated[k] ~ dnorm(0, 1) }
}"""
ARMS = [["placebo", "aspirin", None], ["placebo", "heparin", None], list(DRUGS)]
TRIALS = {"K": 3, "arms": [2, 2, 3], "y": [[None, 1, None], [None, 2, None], [None, 1, 2]]}
CODES = {"t": [[1, 2, None], [1, 3, None], [1, 2, 3]]}
SITES = """model {
  for (j in 1:3) { a[j] ~ dnorm(height[j], 1e6) }
  for (i in 1:3) { y[i] ~ dnorm(a[site[i]], 1) }
}"""


def get_network_labels(drugs):
    labels = {name: [drugs] for name in ["d", "ranks", "extra"]}
    return labels | {"ratio": [drugs, drugs], "has_rank": [drugs, None]}


def test_labels_reach_exactly_the_axes_that_share_the_dimension():
    fit = jagslite.sample(NETWORK, TRIALS | CODES, labels={"d": DRUGS}, seed=1)
    assert fit.labels == get_network_labels(DRUGS)
    np.testing.assert_allclose(fit["ratio[placebo,heparin]"], np.exp(fit["d[3]"]))


@pytest.mark.parametrize("convert", [list, pd.DataFrame, lambda x: np.array(x, object)])
def test_text_matrix_labels_what_it_indexes(convert):
    fit = jagslite.sample(NETWORK, TRIALS | {"t": convert(ARMS)}, seed=1)
    assert fit.labels == get_network_labels(tuple(sorted(DRUGS)))
    assert fit.mean("d[placebo]") == pytest.approx(-1, abs=0.02)


def test_requested_labels_give_text_its_order():
    fit = jagslite.sample(NETWORK, TRIALS | {"t": ARMS}, labels={"d": DRUGS}, seed=1)
    np.testing.assert_allclose(fit.mean("d"), [0, 1, 2], atol=0.02)


def test_labels_survive_loading_and_resuming(tmp_path):
    fit = jagslite.sample(NETWORK, TRIALS | CODES, labels={"d": np.array(DRUGS)}, seed=1)
    fit.derive_nodes("odds <- exp(d)").save(tmp_path / "saved.fit")
    loaded = jagslite.load(tmp_path / "saved.fit")
    assert loaded.labels == fit.labels | {"odds": [DRUGS]}
    np.testing.assert_allclose(loaded["odds[heparin]"], loaded["ratio[placebo,heparin]"])
    assert jagslite.resume(loaded, 10).labels == loaded.labels


@pytest.mark.parametrize(
    "predictor",
    [
        "mu <- X %*% b",
        "for (i in 1:4) { mu[i] <- inprod(X[i, 1:2], b[]) }",
        "for (i in 1:4) { mu[i] <- sum(p[i, ]); for (k in 1:2) { p[i, k] <- X[i, k] * b[k] } }",
    ],
)
@pytest.mark.parametrize("convert", [pd.DataFrame, xr.DataArray])
def test_rows_and_columns_of_a_matrix_label_the_model(predictor, convert):
    text = f"""model {{ {predictor}
      for (i in 1:4) {{ y[i] ~ dnorm(mu[i], 1) }}
      b ~ dmnorm(center, precision)
      for (k in 1:2) {{ center[k] ~ dnorm(0, 1) }} }}"""
    frame = pd.DataFrame(np.eye(4, 2), index=list("wxyz"), columns=["dose", "age"])
    data = {"X": convert(frame), "y": [1, 2, 3, 4], "precision": np.eye(2)}
    labels = jagslite.sample(text, data, seed=1).labels
    assert labels["b"] == labels["center"] == [("dose", "age")]
    assert labels["mu"] == labels["y"] == [tuple("wxyz")]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series([1, 2], index=[7, 3]), None),
        (pd.Series([1, 2], index=["a", "a"]), None),
        (pd.Series([1, 2], index=pd.Index([2020, 2021], name="year")), (("2020", "2021"),)),
        (pd.Series([1], index=pd.to_datetime(["2024-01-02"])), (("2024-01-02",),)),
        (pd.DataFrame(np.eye(2)), None),
        (xr.DataArray(np.eye(2), dims=["a", "b"], coords={"b": [0.5, 2]}), (None, ("0.5", "2"))),
    ],
)
def test_only_informative_indexes_become_labels(value, expected):
    assert load({"x": value}).axis_labels.get("x") == expected


def test_r_names_become_labels(tmp_path):
    (tmp_path / "data.R").write_text(
        'v <- c(a = 1, b = 2)\nM <- structure(1:2, dim = 2:1, dimnames = list(c("p", "q"), NULL))'
    )
    assert load(tmp_path / "data.R").axis_labels == {"v": (("a", "b"),), "M": (("p", "q"), None)}


def test_text_is_matched_to_the_index_of_a_covariate():
    height = pd.Series([30, 10, 20], index=["west", "east", "north"])
    data = {"height": height, "site": ["east", "north", "west"], "y": [10, 20, 30]}
    fit = jagslite.sample(SITES, data, seed=1).derive_nodes("fitted <- a[site]")
    np.testing.assert_allclose(fit.mean("fitted"), data["y"], atol=0.01)
    assert fit.mean("a[west]") == pytest.approx(30, abs=0.01)
    with pytest.raises(jagslite.DataError, match="'east' is number 1 in `site` and 2 in `height`"):
        jagslite.Model(SITES, data | {"site": pd.Categorical(data["site"])})


def test_permuted_indexes_give_a_warning():
    text = "model { for (i in 1:2) { y[i] ~ dnorm(b * x[i], 1) }; b ~ dnorm(0, 1) }"
    x = pd.Series([1, 2], index=["p", "q"])
    with pytest.warns(jagslite.DataWarning, match="by position"):
        jagslite.Model(text, {"x": x, "y": x[::-1]})


def test_each_dimension_takes_its_own_labels():
    fit = jagslite.sample(NETWORK, TRIALS | CODES, labels={"has_rank": [None, [5, 6, 7]]}, seed=1)
    assert fit.labels == {"has_rank": [None, ("5", "6", "7")]}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (DRUGS, "must map"),
        ({"rank": DRUGS}, "Did you mean `ranks`"),
        ({"d": "abc"}, "must be a list"),
        ({"d": set(DRUGS)}, "must be a list"),
        ({"d": DRUGS[:2]}, "length 3, but `labels` gives it 2"),
        ({"d": [DRUGS, DRUGS]}, "3 by 3"),
        ({"d": ["a", "b", "a"]}, "'a' 2 times"),
    ],
)
def test_invalid_labels_are_reported(labels, message):
    with pytest.raises(jagslite.UsageError, match=message):
        jagslite.Model(NETWORK, TRIALS | CODES, labels=labels)
