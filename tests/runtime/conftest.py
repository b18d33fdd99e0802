import signal

import numpy as np
import pytest

LINE = """model {
  for (i in 1:N) {
    mu[i] <- a + b * (x[i] - mean(x[]))
    y[i] ~ dnorm(mu[i], tau)
  }
  a ~ dnorm(0, 1.0E-4)
  b ~ dnorm(0, 1.0E-4)
  tau ~ dgamma(1, 1)
}"""
GROUPS = """model {
  for (i in 1:N) { y[i] ~ dnorm(a[site[i]], 4) }
  for (j in 1:J) {
    a[j] ~ dnorm(m, 0.04)
    d[j] <- a[j] - m
  }
  m ~ dnorm(0, 0.01)
}"""


@pytest.fixture
def line():
    x = np.arange(20.0)
    return LINE, {"N": 20, "x": x, "y": np.random.default_rng(1).normal(3 + 2 * x, 1)}


@pytest.fixture
def groups():
    site = ["east", "north", "west"] * 8
    y = np.random.default_rng(2).normal([-5, 0, 5] * 8, 0.5)
    return GROUPS, {"N": 24, "J": 3, "site": site, "y": y}


@pytest.fixture
def assert_same():
    def assert_fits_equal(first, second):
        assert first.keys() == second.keys() and first.iterations == second.iterations
        assert first.moments.keys() == second.moments.keys()
        for name in first:
            np.testing.assert_array_equal(first[name], second[name])
        for name in first.moments:
            np.testing.assert_array_equal(first.moments[name], second.moments[name])
        assert first.divergences == second.divergences
        np.testing.assert_equal(first.sample_statistics, second.sample_statistics)

    return assert_fits_equal


@pytest.fixture
def default_interrupt_handler():
    """Restore the handler of Ctrl-C, which a shell's background job ignores."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
