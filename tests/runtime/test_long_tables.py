import numpy as np
import pandas as pd
import pytest

import jagslite

SITE_COUNT, ROW_COUNT = 6, 18
BY_SITE = "for (s in 1:S) { a[s] ~ dnorm(b * elevation[s], 1) }"
BY_ROW = "for (i in 1:N) { y[i] ~ dnorm(a[site[i]], 1) }"


def build_text(*statements):
    return "model {\n" + "\n".join(statements) + "\nb ~ dnorm(0, 1); used <- S + N }"


def build_table(seed=1):
    """Return a long table in random order, and the elevation of each site."""
    rng = np.random.default_rng(seed)
    site = rng.permutation(np.arange(ROW_COUNT) % SITE_COUNT)
    elevation = rng.normal(size=SITE_COUNT)
    table = {"site": site + 1, "elevation": elevation[site], "y": rng.normal(size=ROW_COUNT)}
    return table | {"S": SITE_COUNT, "N": ROW_COUNT}, elevation


def sample(text, data):
    return jagslite.sample(text, data, chains=2, warmup=200, draws=500, seed=1)


@pytest.mark.parametrize(
    "statements",
    [
        (BY_SITE, BY_ROW),
        (BY_SITE.replace("elevation[s]", "(elevation[s] - mean(elevation))"), BY_ROW),
        (BY_SITE.replace("1:S", "1:length(elevation)"), BY_ROW),
        ("m[1:S] <- b * elevation[1:S]; for (s in 1:S) { a[s] ~ dnorm(m[s], 1) }", BY_ROW),
        ("for (i in 1:N) { y[i] ~ dnorm(b * elevation[site[i]], 1) }",),
        ("for (s in 1:S) { elevation[s] ~ dnorm(a[s], 1); a[s] ~ dnorm(b, 1) }", BY_ROW),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_long_column_gives_the_fit_of_one_value_for_each_site(statements, seed):
    (data, elevation), text = build_table(seed), build_text(*statements)
    expected = sample(text, data | {"elevation": elevation})
    np.testing.assert_array_equal(sample(text, data)["b"], expected["b"])


def test_text_groups_nested_groups_and_matrices_are_reduced():
    text = build_text(
        "for (r in 1:2) { c[r] ~ dnorm(b * rain[r], 1) }",
        "for (s in 1:S) { a[s] ~ dnorm(c[region[s]] + b * sum(X[s, ]), 1) }",
        BY_ROW,
    )
    data, elevation = build_table()
    is_south = data["site"] > 2
    data |= {
        "site": np.array(list("pqrstu"))[data["site"] - 1],
        "region": np.where(is_south, "south", "north"),
        "rain": np.where(is_south, 7, 5),
        "X": pd.DataFrame({"elevation": data.pop("elevation"), "one": 1}),
    }
    fit = sample(text, data)
    assert fit["rain"][0, 0].tolist() == [5, 7]
    assert fit["region"][0, 0].tolist() == [1, 1, 2, 2, 2, 2]
    np.testing.assert_array_equal(fit["X[,1]"][0, 0], elevation)


@pytest.mark.parametrize("site", [None, np.arange(ROW_COUNT) % SITE_COUNT + 1])
def test_column_that_varies_within_a_site_is_an_error(site):
    data, _ = build_table()
    data |= {"elevation": np.arange(ROW_COUNT), "site": data["site"] if site is None else site}
    with pytest.raises(jagslite.DataError, match=r"18 rows.* 6 groups.*varies where `site` is 1"):
        jagslite.Model(build_text(BY_SITE, BY_ROW), data)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ((BY_SITE, BY_ROW.replace("1:N", "1:length(elevation)")), "number of rows"),
        (("e <- elevation - 1", BY_SITE.replace("elevation", "e"), BY_ROW), "computed for each"),
        ((BY_SITE,), "gives the groups their order"),
    ],
)
def test_ambiguous_column_is_an_error(statements, message):
    with pytest.raises(jagslite.DataError, match=f"18 rows.*{message}"):
        jagslite.Model(build_text(*statements), build_table()[0])


@pytest.mark.parametrize("padding", [[9, 8], [np.nan] * 12, [0] * 12])
def test_prefix_of_a_longer_array_is_read_as_in_jags(padding):
    (data, elevation), text = build_table(), build_text(BY_SITE, BY_ROW)
    expected = sample(text, data | {"elevation": elevation})
    padded = sample(text, data | {"elevation": [*elevation, *padding]})
    np.testing.assert_array_equal(padded["b"], expected["b"])


@pytest.mark.parametrize(
    "statements",
    [
        # The first rows only, a lag, a baseline in each site's first row, and a pedigree.
        (BY_ROW.replace("1:N", "1:9").replace("a[site[i]]", "b * x[i] + site[i]"),),
        ("for (i in 2:N) { y[i] ~ dnorm(b * y[i - 1] + x[i - 1] + site[i], 1) }",),
        (
            BY_ROW.replace("], 1)", "] + x[i] - x[site[i]], 1)"),
            "for (s in 1:S) { a[s] ~ dnorm(b, 1) }",
        ),
        (
            "for (s in 1:S) { a[s] ~ dnorm(b * x[s], 1) }",
            "for (i in 7:N) { a[i] ~ dnorm(a[site[i]], 1); y[i] ~ dnorm(a[i], 1) }",
        ),
    ],
)
def test_rows_of_one_table_are_not_reduced(statements):
    site, x = np.arange(ROW_COUNT) % SITE_COUNT + 1, np.linspace(0, 1, ROW_COUNT)
    data = {"S": SITE_COUNT, "N": ROW_COUNT, "site": site, "x": x, "y": np.sin(5 * x)}
    model = jagslite.Model(build_text(*statements), data)
    np.testing.assert_array_equal(model.values("x")["x"][0], x)


def test_loaded_fit_predicts_from_a_long_table(tmp_path):
    data, elevation = build_table()
    text = build_text(
        "for (s in 1:S) { a[s] <- b * elevation[s] }",
        "for (i in 1:N) { mu[i] <- a[site[i]]; y[i] ~ dnorm(mu[i], 1) }",
    )
    sample(text, data).save(tmp_path / "saved.fit")
    fit = jagslite.load(tmp_path / "saved.fit")
    new = {"site": [7, 7, 2, 8], "elevation": [3, 3, elevation[1], 5]}
    expected = fit["b"][..., None] * new["elevation"]
    np.testing.assert_allclose(fit.predict(new, "mu")["mu"], expected)
    with pytest.raises(jagslite.DataError, match="varies within a group"):
        fit.predict(new | {"elevation": [1, 2, 3, 4]})


def test_prior_draws_use_the_reduced_column():
    data, elevation = build_table()
    prior = jagslite.sample_prior(build_text(BY_SITE, BY_ROW), data, "elevation", seed=1)
    np.testing.assert_array_equal(prior["elevation"][0, 0], elevation)


@pytest.mark.parametrize(
    ("level", "dose"),
    [
        ([1, 2, 3, 1, 2, 3], [5, 1, 4, 8, 9, 7]),  # no node for each level
        ([1, 1, 2, 3, 4, 5], [0, 0, 1, 0, 1, 1]),  # constant within the levels by chance
    ],
)
def test_lookup_array_as_long_as_its_index_is_read_as_in_jags(level, dose):
    text = "model { for (i in 1:6) { x[i] <- dose[level[i]]; y[i] ~ dnorm(x[i], 1) } }"
    with pytest.warns(jagslite.DataWarning, match="6 rows, as `level` has"):
        model = jagslite.Model(text, {"level": level, "dose": dose})
    assert model.values("x")["x"][0].tolist() == [dose[k - 1] for k in level]


def test_covariate_of_as_many_groups_as_rows_is_read_as_in_jags():
    text = """model {
      for (s in 1:length(x)) { a[s] ~ dnorm(x[s], 1) }
      for (i in 1:6) { y[i] ~ dnorm(a[site[i]], 1) }
    }"""
    data = {"site": [1, 1, 2, 3, 4, 5], "x": [0, 0, 1, 0, 1, 1]}
    assert jagslite.Model(text, data).values("x")["x"][0].tolist() == data["x"]


@pytest.mark.parametrize(
    "statement",
    [
        BY_ROW.replace("], 1)", "] + elevation[i], 1)"),
        "for (i in 1:N) { m[i] <- elevation[i] }" + BY_ROW.replace("], 1)", "] + m[i], 1)"),
    ],
)
def test_column_may_be_read_by_site_and_by_row(statement, tmp_path):
    data, elevation = build_table()
    text = build_text(BY_SITE, statement)
    expected = sample(text.replace("elevation[i]", "row[i]"), {**data, "row": data["elevation"]})
    sample(text, data).save(tmp_path / "saved.fit")
    fit = jagslite.load(tmp_path / "saved.fit")
    np.testing.assert_array_equal(fit["elevation"][0, 0], elevation)
    np.testing.assert_array_equal(fit["b"], expected["b"])
    np.testing.assert_array_equal(fit.predict()["y"], expected.predict()["y"])


def test_missing_values_are_taken_from_other_rows_of_the_site():
    (data, _), text = build_table(), build_text(BY_SITE, BY_ROW)
    expected = sample(text, data)
    data["elevation"][:2] = np.nan
    np.testing.assert_array_equal(sample(text, data)["b"], expected["b"])
    data["elevation"][data["site"] == 3] = np.nan
    with pytest.raises(jagslite.DataError, match=r"elevation\[3\]"):
        sample(text, data)
