"""The groups that `group_by` defines."""

import numpy as np
import pandas as pd
import pytest

import jagslite
from jagslite.dialects.detection import read_model
from jagslite.dialects.runjags import load_model_file
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.grouping import NO_GROUP, resolve_grouping

LONG_MODEL = """model {
    for (s in 1:3) { z[s] ~ dbern(0.5) }
    for (i in 1:5) { y[i] ~ dbern(z[site[i]] * 0.4) }
    other ~ dnorm(z[1], 1)
}"""
LONG_DATA = {
    "y": [0, 1, np.nan, 0, 1],
    "site": ["b", "a", "a", "c", "b"],
    "year": [2001, 2003, 2002, 2001, 2003],
    "incomplete": [1, np.nan, 1, 2, 2],
    "other": 0.5,
}
WIDE_MODEL = """model {
    for (r in 1:2) { a[r] ~ dnorm(0, 1) }
    for (i in 1:3) { for (j in 1:2) { y[i, j] ~ dnorm(a[region[i]], 1) } }
    for (k in 1:3) { w[k] ~ dnorm(a[region[k]], 1) }
}"""
WIDE_DATA = {"y": np.ones((3, 2)), "w": np.ones(3), "region": [2, 1, 2], "visit": [7, 5]}


def build_model(text, data):
    _, tree, dataset, graph = read_model(*load_model_file(text, data)[:2], "jags", 1)
    return FittedModel(tree, dataset, 1, graph)


@pytest.mark.parametrize(
    ("group_by", "labels", "expected"),
    [
        ("site", ("a", "b", "c"), [1, 0, NO_GROUP, 2, 1]),
        ("s", ("a", "b", "c"), [1, 0, NO_GROUP, 2, 1]),
        ("i", ("1", "2", "4", "5"), [0, 1, NO_GROUP, 2, 3]),
        ("year", ("2001", "2003"), [0, 1, NO_GROUP, 0, 1]),
    ],
)
def test_groups_of_long_table(group_by, labels, expected):
    grouping = resolve_grouping(build_model(LONG_MODEL, LONG_DATA), group_by)
    assert grouping.labels == labels
    assert grouping.indices["y"].tolist() == expected
    assert grouping.indices["other"].tolist() == [NO_GROUP]


@pytest.mark.parametrize(
    ("group_by", "expected_y", "expected_w"),
    [
        ("i", [[0, 0], [1, 1], [2, 2]], [0, 1, 2]),
        ("j", [[0, 1]] * 3, [NO_GROUP] * 3),
        ("visit", [[1, 0]] * 3, [NO_GROUP] * 3),
        ("region", [[1, 1], [0, 0], [1, 1]], [1, 0, 1]),
        ("r", [[1, 1], [0, 0], [1, 1]], [1, 0, 1]),
    ],
)
def test_groups_of_matrix_and_second_response(group_by, expected_y, expected_w):
    indices = resolve_grouping(build_model(WIDE_MODEL, WIDE_DATA), group_by).indices
    assert (indices["y"].tolist(), indices["w"].tolist()) == (expected_y, expected_w)


@pytest.mark.parametrize(
    ("group_by", "message"), [("stie", "site"), (3, "neither"), ("incomplete", r"y\[2\]")]
)
def test_invalid_group_by(group_by, message):
    with pytest.raises(jagslite.UsageError, match=message):
        resolve_grouping(build_model(LONG_MODEL, LONG_DATA), group_by)


def test_loop_counter_takes_labels_of_data_frame():
    y = pd.DataFrame(np.ones((3, 2)), ["p", "q", "r"], ["May", "June"])
    model = build_model(WIDE_MODEL, WIDE_DATA | {"y": y})
    assert resolve_grouping(model, "i").labels == ("p", "q", "r")
    assert resolve_grouping(model, "j").labels == ("May", "June")
