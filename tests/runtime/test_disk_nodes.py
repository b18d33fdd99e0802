"""Unmonitored and derived nodes go to disk like monitored ones."""

import numpy as np

import jagslite
from tests.runtime.test_disk_draws import DATA, MODEL, OPTIONS, set_thresholds


def test_computed_nodes_on_disk_equal_those_in_memory(monkeypatch):
    def compute_traces():
        fit = jagslite.sample(MODEL, DATA, **OPTIONS | {"monitor": "m"})
        fit = fit.derive_nodes("for (i in 1:6) { v[i] ~ dnorm(u[i, 3], 1) }")
        fit = fit.derive_nodes("w <- v + m")
        return [fit.get_trace(name) for name in ("u", "v", "w")]

    expected = compute_traces()
    set_thresholds(monkeypatch)
    for trace, in_memory in zip(compute_traces(), expected, strict=True):
        assert trace.is_on_disk and not in_memory.is_on_disk
        np.testing.assert_array_equal(trace.values, in_memory.values)
