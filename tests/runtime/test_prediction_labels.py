import pandas as pd

import jagslite


def test_predictions_keep_the_labels_of_unchanged_dimensions():
    text = """model {
      for (i in 1:length(y)) { y[i] ~ dnorm(inprod(X[i, ], b), 1) }
      for (k in 1:2) { b[k] ~ dnorm(0, 1) }
    }"""
    frame = pd.DataFrame({"dose": [1, 2, 3], "age": [0, 1, 0]}, index=["p", "q", "r"])
    data, columns = {"X": frame, "y": [1, 2, 3]}, {"b": [("dose", "age")]}
    fit = jagslite.sample(text, data, seed=1)
    assert fit.predict().labels == columns | {"y": [("p", "q", "r")]}
    assert jagslite.sample_prior(text, data, seed=1).labels == fit.labels
    assert fit.predict({"X": frame.to_numpy() + 1}).labels == columns
