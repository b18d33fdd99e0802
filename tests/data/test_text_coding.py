"""Text columns are coded according to how the model uses them."""

import json

import numpy as np
import pandas as pd
import pytest

from jagslite.data import Dataset, load
from jagslite.data.categories import decode_booleans, recode_entry
from jagslite.errors import DataError
from jagslite.graph.text_coding import resolve_text_coding
from jagslite.language import parse_text

BOOLEAN_COLUMNS = [
    ["T", "F", None, "T"],
    ["TRUE", "FALSE", "NA", "TRUE"],
    ["yes", "no", "", "yes"],
    ["Yes", "no", None, "Yes"],
    ["Y", "N", None, "Y"],
    [True, False, None, True],
    pd.array([True, False, None, True], dtype="boolean"),
]
DOSES = ["low", "medium", "high", "low"]
TEAMS = {"home": ["Oslo", "Rome", "Oslo"], "away": ["Rome", "Bern", "Bern"]}


def resolve_model_body(body, data, data_block=""):
    """Return the resolved `data` of a model with `body` on line 3, and check idempotence."""
    prefix = f"data {{ {data_block} }} " if data_block else ""
    tree = parse_text(f"{prefix}model {{\nfor (i in 1:N) {{\n{body}\n}} }}")
    resolved = resolve_text_coding(tree, load(data))
    again = resolve_text_coding(tree, resolved)
    assert again.labels == resolved.labels
    np.testing.assert_equal(again.values, resolved.values)
    return resolved


@pytest.mark.parametrize("column", BOOLEAN_COLUMNS)
@pytest.mark.parametrize(
    "body",
    [
        "y[i] ~ dnorm(b * g[i], 1)",
        "g[i] ~ dbern(p)",
        "y[i] ~ dnorm(a[g[i] + 1], 1)",
        "m[i] <- ifelse(g[i], a, b)",
        "m[i] <- equals(g[i], 1)",
        "h[i] <- g[i]; m[i] <- b * h[i]",
        "for (k in 0:1) { m[i, k + 1] <- g[i] == k }",
    ],
)
def test_boolean_column_as_number_is_zero_or_one(body, column):
    resolved = resolve_model_body(body, {"g": column})
    np.testing.assert_equal(resolved.values["g"], [1, 0, np.nan, 1])
    assert not resolved.labels


@pytest.mark.parametrize("column", BOOLEAN_COLUMNS)
@pytest.mark.parametrize(
    "body",
    [
        "y[i] ~ dnorm(a[g[i]], 1)",
        "g[i] ~ dcat(p[])",
        "m[i] <- a[h[i]] / max(g) / length(g); h[i] <- g[i]",
    ],
)
def test_boolean_column_as_index_is_one_or_two(body, column):
    resolved = resolve_model_body(body, {"g": column})
    np.testing.assert_equal(resolved.values["g"], [2, 1, np.nan, 2])
    assert resolved.labels["g"][1].lower() in ("t", "true", "yes", "y")


def test_boolean_index_with_only_true_values_has_code_two():
    resolved = resolve_model_body("m[i] <- a[g[i]]", {"g": ["yes", "yes"]})
    assert resolved.values["g"].tolist() == [2, 2]
    assert resolved.labels["g"] == ("no", "yes")


def test_boolean_text_compared_with_two_keeps_codes():
    assert resolve_model_body("m[i] <- equals(g[i], 2)", {"g": ["yes", "no"]}).values[
        "g"
    ].tolist() == [2, 1]


def test_boolean_indices_with_different_spellings_share_codes():
    resolved = resolve_model_body(
        "m[i] <- a[g[i]] + a[h[i]]", {"g": ["yes", "no"], "h": ["F", "T"]}
    )
    assert resolved.values["h"].tolist() == [1, 2]
    assert resolved.labels["h"] == resolved.labels["g"] == ("no", "yes")


def test_boolean_column_as_index_and_number_raises():
    with pytest.raises(DataError, match=r"(?s)line 4: `g` is used here as a number.*`g\[i\] \+ 1`"):
        resolve_model_body("m[i] <- a[g[i]]\nn[i] <- b * g[i]", {"g": ["yes", "no"]})


@pytest.mark.parametrize(
    "body",
    [
        "y[i] ~ dnorm(b * g[i], 1)",
        "y[i] ~ dnorm(g[i], 1)",
        "y[i] ~ dnorm(0, 1) T(g[i],)",
        "g[i] ~ dpois(1)",
        "g[i] ~ dordered.logit(0, cuts[])",
        "m[i] <- g[i] > 1",
        "m[i] <- mean(g[])",
        "m[i] <- max(g[i], 2)",
        "m[i] <- a[g[i] + 1]",
        "m[i] <- exp(k[i]); k[i] <- h[i]; h[i] <- ifelse(u[i], g[i], 1)",
        "for (k in 1:g[i]) { m[i, k] <- 0 }",
        "for (k in g[]) { m[i, k] <- k * 2 }",
        "m[i] <- equals(g[i], 0)",
    ],
)
def test_text_as_number_raises_with_line_and_codes(body):
    with pytest.raises(DataError, match=r"line 3: `g` holds text.*high = 1, low = 2, medium = 3"):
        resolve_model_body(body, {"g": DOSES})


def test_text_copied_in_data_block_is_followed_into_model():
    with pytest.raises(DataError, match="`g` holds text"):
        resolve_model_body("h[i] ~ dnorm(0, 1)", {"g": DOSES}, "for (j in 1:N) { h[j] <- g[j] }")


@pytest.mark.parametrize(
    "body",
    [
        "m[i] <- a[g[i]] / max(g[]) / length(g)",
        "g[i] ~ dcat(p[])",
        "m[i] <- b * equals(g[i], 2)",
        "for (k in 1:max(g)) { x[i, k] <- g[i] == k }",
        "for (g in 1:3) { m[i, g] <- 2 * g }",
        "h[i, 1] <- g[i]; h[i, 2] <- x[i]; m[i] <- a[h[i, 1]] * h[i, 2]",
    ],
)
def test_text_as_category_keeps_alphabetical_codes(body):
    resolved = resolve_model_body(body, {"g": DOSES})
    assert resolved.values["g"].tolist() == [2, 3, 1, 2]
    assert resolved.labels["g"] == ("high", "low", "medium")


def test_explicit_categorical_keeps_codes_in_arithmetic():
    data = {
        "g": pd.Categorical(DOSES, categories=["low", "medium", "high"]),
        "h": pd.Categorical(["no", "yes", "no", "no"]),
    }
    resolved = resolve_model_body("m[i] <- g[i] * h[i]", data)
    assert resolved.values["g"].tolist() == [1, 2, 3, 1]
    assert resolved.values["h"].tolist() == [1, 2, 1, 1]


@pytest.mark.parametrize(
    "body",
    [
        "m[i] <- s[home[i]] - s[away[i]]",
        "h[i] <- home[i]; m[i] <- s[1, h[i]] - s[2, away[i]]",
        "m[i] <- s[ifelse(u[i], home[i], away[i])]",
        "m[i] <- home[i] == away[i]",
        "home[i] ~ dcat(p[]); away[i] ~ dcat(p)",
        "home[i] ~ dcat(p[i, 1:3]); m[i] <- p[i, away[i]]",
        "away[i] ~ dmstate(home[i], 1, Q[,])",
        "for (k in 1:3) { x[i, k] <- equals(home[i], k) - equals(away[i], k) }",
        "for (k in 1:3) { x[i, k] <- equals(home[i], k) * s[k] }; m[i] <- s[away[i]]",
        "for (k in 1:3) { d[k] <- s[k] - mean(s) }; m[i] <- d[home[i]] - s[away[i]]",
        "d <- exp(s - mean(s)); m[i] <- d[home[i]] - s[away[i]]",
    ],
)
def test_columns_of_one_axis_share_codes(body):
    resolved = resolve_model_body(body, TEAMS)
    assert resolved.labels["home"] == resolved.labels["away"] == ("Bern", "Oslo", "Rome")
    assert resolved.values["home"].tolist() == [2, 3, 2]
    assert resolved.values["away"].tolist() == [3, 1, 1]


@pytest.mark.parametrize(
    "body",
    [
        "m[i] <- s[home[i], away[i]]",
        "for (k in 1:2) { a[k] ~ dexp(t); b[k] ~ dexp(t) }; m[i] <- a[home[i]] + b[away[i]]",
        "for (k in 1:2) { u[i, k] <- home[i] == k; v[i, k] <- away[i] == k }",
        "a <- sigma * u; b <- sigma * v; m[i] <- a[home[i]] + b[away[i]]",
    ],
)
def test_columns_of_different_axes_keep_separate_codes(body):
    assert resolve_model_body(body, TEAMS).labels == {
        "home": ("Oslo", "Rome"),
        "away": ("Bern", "Rome"),
    }


def test_disjoint_columns_compared_with_one_counter_raise():
    body = "for (k in 1:2) { m[i, k] <- a[k] * (site[i] == k) + b[k] * (crop[i] == k) }"
    with pytest.raises(DataError, match=r"line 3.*no category in common"):
        resolve_model_body(body, {"site": ["east", "west"], "crop": ["oat", "rye"]})


def test_text_adopts_codes_of_explicit_categorical():
    data = TEAMS | {"home": pd.Categorical(TEAMS["home"], categories=["Rome", "Oslo"])}
    resolved = resolve_model_body("m[i] <- s[home[i]] - s[away[i]]", data)
    assert resolved.labels["home"] == resolved.labels["away"] == ("Rome", "Oslo", "Bern")
    assert resolved.values["home"].tolist() == [2, 1, 2]
    assert resolved.values["away"].tolist() == [1, 3, 3]


def test_explicit_categoricals_with_conflicting_codes_raise():
    data = {name: pd.Categorical(column) for name, column in TEAMS.items()}
    with pytest.raises(DataError, match=r"line 3: `away` and `home` must share their codes"):
        resolve_model_body("m[i] <- s[home[i]] - s[away[i]]", data)


def test_resolution_does_not_modify_its_input():
    dataset = load({"g": ["yes", "no"]})
    resolve_model_body("m[i] <- 2 * g[i]", dataset)
    assert dataset.values["g"].tolist() == [2, 1]
    assert dataset.labels["g"] == ("no", "yes")


@pytest.mark.parametrize("seed", range(20))
def test_shared_codes_decode_to_original_text(seed):
    rng = np.random.default_rng(seed)
    names = ["ash", "beech", "cedar", "elm", "fir", "oak"]
    data = {name: rng.choice(rng.choice(names, 3), 8).tolist() for name in "fgh"}
    resolved = resolve_model_body("m[i] <- s[f[i]] + s[g[i]] + t[g[i]] + t[h[i]]", data)
    for name, column in data.items():
        assert [resolved.labels["f"][int(code) - 1] for code in resolved.values[name]] == column


def test_new_data_are_coded_from_saved_labels():
    fitted = resolve_model_body("m[i] <- a[g[i]] * h[i]", {"g": ["no", "yes"], "h": ["no", "yes"]})
    saved = Dataset(fitted.values, json.loads(json.dumps(fitted.labels)))
    new = load({"g": [True], "h": ["yes"]})
    assert recode_entry(new.get_entry("g"), saved.labels["g"]).values.tolist() == [2]
    assert "h" not in saved.labels
    assert decode_booleans(new.get_entry("h")).tolist() == [1]
